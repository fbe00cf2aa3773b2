"""Predictors: the ways to turn a model's passes into a mask and its maps.

Their names are a closed set, so that no text of a model's can reach the results.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Le, Len

from segrely.schemas.records import Keywords

SINGLE, ENSEMBLE, TTA, DROPOUT = "single", "ensemble", "tta", "dropout"
MIRRORED = "_mirrored"
DEFAULT_PREDICTORS = (SINGLE, ENSEMBLE)
# `tta-8` makes eight passes, and plain `tta` as many as the ensemble.
PATTERN = r"^((single|ensemble)(_mirrored)?|(tta|dropout)(-([2-9]|[1-5][0-9]|6[0-4]))?)$"
_ORDER = (SINGLE, ENSEMBLE, SINGLE + MIRRORED, ENSEMBLE + MIRRORED, TTA, DROPOUT)

Predictor = Annotated[str, Keywords(pattern=PATTERN)]
Predictors = Annotated[tuple[Predictor, ...], Len(1, 12)]
Seed = Annotated[int, Ge(0), Le(2**32 - 1)]


@dataclass(frozen=True)
class PredictorSettings:
    """What a study asks of a model."""

    predictors: Predictors = DEFAULT_PREDICTORS
    seed: Seed = 0
    mutual_information: bool = False


def is_predictor(name: str) -> bool:
    """Whether the name is one of the closed set."""
    return re.fullmatch(PATTERN, name) is not None


def kind_of(name: str) -> str:
    """The name without its mirroring or number of passes."""
    return name.partition("-")[0].removesuffix(MIRRORED)


def passes_in(name: str) -> int | None:
    """The number of passes that the name asks for, if any."""
    return int(name.partition("-")[2] or 0) or None


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """The distinct names in the order of tables."""
    by_passes = sorted(set(names), key=lambda name: passes_in(name) or 0)
    return tuple(sorted(by_passes, key=lambda name: _ORDER.index(name.partition("-")[0])))


def primary(names: Iterable[str]) -> str:
    """The predictor whose mask is `SAMPLE.nii.gz`: the ensemble where there is one."""
    return min(in_order(names), key=lambda name: kind_of(name) != ENSEMBLE)
