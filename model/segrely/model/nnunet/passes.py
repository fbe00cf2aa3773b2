"""The forward passes that make each predictor. All draws come from the study's seed alone."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from segrely.core.errors import InputError
from segrely.core.runtime.seeds import random_stream
from segrely.model.nnunet.members import Identity
from segrely.schemas.predictors import (
    DROPOUT,
    ENSEMBLE,
    MIRRORED,
    TTA,
    PredictorSettings,
    kind_of,
    passes_in,
)

# Without an ensemble to match: one pass for each flip.
UNMATCHED_PASSES = 8
# Of a channel's gain, and of its shift in SDs of the brain.
LARGEST_INTENSITY_CHANGE = 0.1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pass:
    """One member's view of a sample. Predictors that have an equal one share its output."""

    member: int
    # The logits are averaged over these flips of each tile.
    flips: tuple[tuple[int, ...], ...] = ((),)
    # Per scan, in the task's order.
    gains_and_shifts: tuple[tuple[float, float], ...] | None = None
    dropout_seed: int | None = None


def plan_passes(
    members: Sequence[Identity], predictor_settings: PredictorSettings, *, mirroring: bool
) -> dict[str, list[Pass]]:
    """By predictor. With one member, the ensembles are left out."""
    names = [n for n in predictor_settings.predictors if len(members) > 1 or kind_of(n) != ENSEMBLE]
    if not names:
        cause = "it is the only member, and the study scores only an ensemble."
        raise InputError(members[0].checkpoint, cause, "Give --model for each member.")
    ablated = [name for name in names if name.endswith(MIRRORED)]
    if mirroring and ablated:
        cause = f"the study compares {ablated[0]} with the same predictor unmirrored."
        raise InputError("--mirroring", cause, "Leave the option out.")
    for member in members:
        if ablated and not member.mirror_axes:
            cause = f"its training forbids mirroring, so {ablated[0]} would show no effect."
            raise InputError(member.checkpoint, cause, "Take it out of the study's predictors.")
        if mirroring and not member.mirror_axes:
            log.warning(
                "%s: its training forbids mirroring, so it runs without.", member.checkpoint
            )
    plan = {}
    for name in names:
        count = passes_in(name) or (len(members) if len(members) > 1 else UNMATCHED_PASSES)
        if kind_of(name) == TTA:
            plan[name] = _augmented(members[0], count, predictor_settings.seed)
        elif kind_of(name) == DROPOUT:
            plan[name] = _with_dropout(members[0], count, predictor_settings.seed)
        else:
            chosen = members if kind_of(name) == ENSEMBLE else members[:1]
            plan[name] = [
                Pass(index, _flips(member.mirror_axes if mirroring or name in ablated else ()))
                for index, member in enumerate(chosen)
            ]
    return plan


def _flips(axes: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """No flip first, then each axis alone, then in pairs."""
    sizes = range(len(axes) + 1)
    return tuple(flip for size in sizes for flip in itertools.combinations(axes, size))


def _augmented(member: Identity, count: int, seed: int) -> list[Pass]:
    """The plain pass, and then the flips in turn, each with a small change of intensity."""
    flips, random = _flips(member.mirror_axes), random_stream(seed, "test-time augmentation")
    passes = [Pass(0)]
    for index in range(1, count):
        draws = random.uniform(-1, 1, (len(member.heads.task.roles), 2)) * LARGEST_INTENSITY_CHANGE
        changes = tuple((1 + gain, shift) for gain, shift in draws.tolist())
        passes.append(Pass(0, (flips[index % len(flips)],), changes))
    return passes


def _with_dropout(member: Identity, count: int, seed: int) -> list[Pass]:
    if not member.has_dropout:
        raise InputError(
            member.checkpoint,
            "its network has no dropout, so all passes of MC dropout would be equal.",
            "Take `dropout` out of the study's predictors, or train with dropout.",
        )
    random = random_stream(seed, "dropout")
    return [Pass(0, dropout_seed=int(random.randint(2**31))) for _ in range(count)]
