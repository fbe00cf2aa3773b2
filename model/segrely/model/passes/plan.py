"""The forward passes that make each predictor."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from segrely.core.errors import InputError
from segrely.core.runtime.seeds import random_stream
from segrely.model.passes.members import Identity
from segrely.schemas import predictors
from segrely.schemas.predictors import DROPOUT, ENSEMBLE, MIRRORED, TTA, PredictorSettings, kind_of

# Without an ensemble to match: one pass for each flip.
_UNMATCHED_PASSES = 8
# Of a channel's gain, and of its shift in SDs of the foreground.
_LARGEST_INTENSITY_CHANGE = 0.1
Flips = tuple[tuple[int, ...], ...]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pass:
    """One member's view of a sample. Predictors that have an equal one share its output."""

    member: int
    # The logits are averaged over these flips of each tile.
    flips: Flips = ((),)
    # Per scan, in the task's order.
    gains_and_shifts: tuple[tuple[float, float], ...] | None = None
    dropout_seed: int | None = None


def plan_passes(
    members: Sequence[Identity], predictor_settings: PredictorSettings, *, mirroring: bool
) -> dict[str, list[Pass]]:
    """Each predictor's passes, drawn from the study's seed. One member makes no ensemble."""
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
            cause = f"{_no_flips(member)}, so {ablated[0]} would show no effect."
            raise InputError(member.checkpoint, cause, "Take it out of the study's predictors.")
        if mirroring and not member.mirror_axes:
            log.warning("%s: %s, so it runs without.", member.checkpoint, _no_flips(member))
    plan, usual_count = {}, len(members) if len(members) > 1 else _UNMATCHED_PASSES
    for name in names:
        count = predictors.passes_in(name) or usual_count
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


def _no_flips(member: Identity) -> str:
    return "its card allows no `mirroring`" if member.has_card else "its training forbids mirroring"


def _flips(axes: Sequence[int]) -> Flips:
    """All flips of those axes: none first, then each axis alone, then in pairs."""
    sizes = range(len(axes) + 1)
    return tuple(flip for size in sizes for flip in itertools.combinations(axes, size))


def _augmented(member: Identity, count: int, seed: int) -> list[Pass]:
    """The plain pass, and then the flips in turn, each with a small change of intensity."""
    flips, random = _flips(member.mirror_axes), random_stream(seed, "test-time augmentation")
    passes = [Pass(0)]
    for index in range(1, count):
        draws = random.uniform(-1, 1, (len(member.heads.task.roles), 2)) * _LARGEST_INTENSITY_CHANGE
        changes = tuple((1 + gain, shift) for gain, shift in draws.tolist())
        passes.append(Pass(0, (flips[index % len(flips)],), changes))
    return passes


def _with_dropout(member: Identity, count: int, seed: int) -> list[Pass]:
    if not member.has_dropout:
        cause = "its network has no dropout, so all passes of MC dropout would be equal."
        fix = "Take `dropout` out of the study's predictors, or train with dropout."
        if member.has_card:
            cause = "segrely cannot switch on its dropout."
            fix = "Take `dropout` out of the study's predictors, and give each pass as a member."
        raise InputError(member.checkpoint, cause, fix)
    random = random_stream(seed, "dropout")
    return [Pass(0, dropout_seed=int(random.randint(2**31))) for _ in range(count)]
