"""Checking what a network behind a card returns, and telling what its heads mean."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from segrely.core.errors import InputError
from segrely.core.image.volume import Array
from segrely.core.task.brats import tissue_named
from segrely.core.task.descriptions import folded
from segrely.core.task.task import Task
from segrely.model.cards.inputs import Inputs
from segrely.model.passes.heads import Heads
from segrely.schemas.predictions.records import LOGITS

_SUM_TOLERANCE, _ROUNDING = 0.01, 1e-6
# With more distinct values, two outputs are not equal by chance.
FEW_VALUES = 100
_BACKGROUND, _UNNAMED = ("background", "bg"), "foreground"


def checked(returned: Any, inputs: Inputs, lengths: tuple[int, ...], count: int | None) -> Array:
    """A new float32 array of (head, *lengths), with `count` heads if that is known."""
    name, card, task = inputs.name, inputs.network.card, inputs.task
    # A tensor may lie on a GPU, and belong to a graph of gradients.
    output = np.asarray(returned.detach().cpu() if hasattr(returned, "detach") else returned)
    shape, is_last = output.shape, inputs.axes.endswith("c")
    output = (
        output[None] if shape == lengths else np.moveaxis(output, -is_last, 0) if shape else output
    )
    counts = [count] if count else [len(card.heads)] if card.heads else _head_counts(task)
    if output.shape not in [(each, *lengths) for each in counts]:
        shapes = ((*lengths, each) if is_last else (each, *lengths) for each in counts)
        fix = f"Return {' or '.join(map(str, shapes))}, with the axes in the order of the input's."
        raise InputError(name, f"it returned the shape {shape}.", fix)
    if output.dtype.kind != "f" or (output.itemsize < 4 and card.output != LOGITS):
        cause = f"it returned {output.dtype}, which is too coarse to rank voxels by."
        raise InputError(name, cause, "Apply the softmax or sigmoid in float32.")
    if not np.isfinite(output).all():
        raise InputError(name, "it returned NaN or infinite values.", "Mend the model.")
    output = np.array(output, np.float32, order="C")
    if card.output == LOGITS:
        return output
    if not _are_fractions(output):
        cause = f"it returned values from {output.min():.3g} to {output.max():.3g}"
        raise inputs.fault(
            f"{cause}, and must return probabilities, not logits.", "`output: logits`"
        )
    return output.clip(0, 1, out=output)


def require_softmax(output: Array, inputs: Inputs) -> None:
    """Stop for probabilities of classes that do not add up."""
    if not _adds_up(output):
        cause = "its classes do not add up to 1 in every voxel."
        raise InputError(inputs.name, cause, "Return a softmax, with background 1 outside a crop.")


def heads_of(output: Array, inputs: Inputs) -> tuple[Heads, tuple[int, ...]]:
    """The heads behind a first output, and for each the index of the output that gives it."""
    card, task = inputs.network.card, inputs.task
    labels, are_logits = (0, *task.labels), card.output == LOGITS
    may_be_regions = len(output) == len(task.regions) and task.can_be_painted
    if card.heads:
        are_regions = not any(folded(name) in _BACKGROUND for name in card.heads)
        order = _named_order(card.heads, are_regions, inputs)
    elif may_be_regions and len(output) == len(labels) and are_logits:
        raise inputs.fault("its outputs could be classes or regions.", _heads_line(task))
    else:
        are_regions = may_be_regions and not (len(output) == len(labels) and _adds_up(output))
        order = tuple(range(len(output)))
    looks_squashed = _are_fractions(output) and (are_regions or _adds_up(output))
    if are_logits and looks_squashed and output.min() < 0.01 and output.max() > 0.01:
        cause = "it returned only values from 0 to 1, which are no logits."
        raise inputs.fault(cause, "`output: probabilities`")
    if not are_regions:
        return Heads(False, labels, task), order
    if not card.heads:
        if len(output) > 1 and not are_logits and _adds_up(output):
            cause = (
                f"its {len(output)} outputs add up to 1, but the task has {len(labels)} classes."
            )
            raise inputs.fault(cause, _heads_line(task))
        _require_nested(output > (0 if are_logits else 0.5), inputs)
    painted = list(task.painted)
    heads = Heads(True, (*task.painted.values(),), task, (*map(painted.index, task.regions),))
    return heads, tuple(order[task.regions.index(region)] for region in painted)


def _head_counts(task: Task) -> list[int]:
    return sorted({len(task.labels) + 1, *[len(task.regions)] * task.can_be_painted})


def _named_order(names: Sequence[str], are_regions: bool, inputs: Inputs) -> tuple[int, ...]:
    """For each region, or else each label from 0 on, the place of its name."""
    task = inputs.task
    wanted = task.regions if are_regions else (_BACKGROUND[0], *task.labels.values())
    known = {folded(name): at for at, name in enumerate(wanted)}
    if not are_regions:
        known |= dict.fromkeys(_BACKGROUND, 0)
        known |= {folded(n): tissue_named(n) or 0 for n in names if task.has_schemes}
    # The one label of images without a task file has no name to contradict.
    other = len(wanted) - 1 if [*task.labels.values()] == [_UNNAMED] else -1
    places = [known.get(folded(name), other) for name in names]
    if sorted(places) != list(range(len(wanted))) or (are_regions and not task.can_be_painted):
        raise inputs.fault(f"its heads {list(names)} are not the task's.", _heads_line(task))
    return tuple(map(places.index, range(len(wanted))))


def _heads_line(task: Task) -> str:
    classes = f"`heads: [{', '.join([_BACKGROUND[0], *task.labels.values()])}]` for a softmax"
    regions = f", or `heads: [{', '.join(task.regions)}]` for sigmoids" * task.can_be_painted
    return f"{classes}{regions}, in the network's order"


def _require_nested(masks: Array, inputs: Inputs) -> None:
    """Stop if a region clearly holds one that should hold it, as in the order TC, WT, ET."""
    task = inputs.task
    by_region = zip(task.regions, map(set, task.region_labels.values()), masks, strict=True)
    for (inner, small, ours), (outer, large, theirs) in itertools.permutations(by_region, 2):
        is_larger = small < large and FEW_VALUES < theirs.sum() < ours.sum() / 1.2
        if is_larger and (theirs & ours).sum() > 0.95 * theirs.sum():
            cause = f"in the task's order of heads, its {inner} would enclose its {outer}."
            raise inputs.fault(cause, _heads_line(task))


def _are_fractions(output: Array) -> bool:
    return bool(output.min() >= -_ROUNDING and output.max() <= 1 + _ROUNDING)


def _adds_up(output: Array) -> bool:
    return bool(np.abs(output.sum(axis=0) - 1).max() <= _SUM_TOLERANCE)
