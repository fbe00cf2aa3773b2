"""The commands, as Python functions. See docs/commands.md."""

from segrely.app.api.conversion import convert, export
from segrely.app.api.deployment import apply, audit, calibrate, flag
from segrely.app.api.federation import compare, gap, pool
from segrely.app.api.steps import evaluate, predict, prepare
from segrely.app.api.studying import check, demo, preview, score, study
from segrely.app.api.training import check_gpu, train
from segrely.core.errors import InputError

__all__ = [
    "InputError",
    "apply",
    "audit",
    "calibrate",
    "check",
    "check_gpu",
    "compare",
    "convert",
    "demo",
    "evaluate",
    "export",
    "flag",
    "gap",
    "pool",
    "predict",
    "prepare",
    "preview",
    "score",
    "study",
    "train",
]
