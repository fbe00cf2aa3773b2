"""Signs that a model wrote its files wrongly, though each can be read. Arrays are in LPS order."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from segrely.core.image.boxes import bounding_box
from segrely.core.image.fractions import stored_threshold
from segrely.core.image.volume import Array, Mask
from segrely.core.task.brats import WHOLE_TUMOUR
from segrely.core.task.task import Task, dice_score

Fault = tuple[str, str]  # The cause, and the fix.

_TOLERATED_SHARE = 0.25
# Post-processing may drop or relabel this much of a region.
_TOLERATED_MM3 = 1000.0
_FEWEST_LEVELS_TO_JUDGE = 20
# Stored log-odds may make an SD larger by the inverse of this.
_ROUNDED_UP = 0.94

_TURNS: dict[str, Callable[[Array], Array]] = {
    "with its axes in reverse order": np.transpose,
    "with its first two axes swapped": lambda array: array.swapaxes(0, 1),
    "flipped left to right": lambda array: array[::-1],
    "flipped front to back": lambda array: array[:, ::-1],
    "flipped top to bottom": lambda array: array[:, :, ::-1],
    "flipped between RAS and LPS": lambda array: array[::-1, ::-1],
}
_KEEP_AXES = "Write each array in the axis order of the input file, with that file's affine."


def contradictions(
    labels: Array, probabilities: Mapping[str, Array], voxel_mm3: float, task: Task
) -> Iterator[tuple[str, Fault, bool]]:
    """By region, each map that disagrees with the mask by more than any decision rule would.

    The last value says that no post-processing could explain it either.
    """
    masks = {region: task.mask(labels, region) for region in task.regions}
    # An argmax of n classes leaves its region a probability from 1/n.
    least = 0.8 / max(len(task.labels) + 1, 4)
    for region, probability in probabilities.items():
        count, share = _at_odds(masks[region], probability, least)
        if share <= _TOLERATED_SHARE:
            continue
        cause = f"it contradicts the mask in {share:.0%} of the region's voxels"
        is_large = count * voxel_mm3 > _TOLERATED_MM3
        others = [r for r in masks if masks[r].any() and _fits(masks[r], probability, least)]
        turns = [
            name for name, turned in _turned(probability) if _fits(masks[region], turned, least)
        ]
        is_whole = task.is_brats and region == WHOLE_TUMOUR
        if turns:
            yield region, (f"{cause}, but fits it {turns[0]}.", _KEEP_AXES), True
        elif not is_whole and not is_large:
            continue
        elif others:
            fault = f"{cause}, but fits its {others[0]}.", "Check the order of the heads."
            yield region, fault, is_whole and is_large
        else:
            fix = "Write the probability of the whole region, and the mask in the task's labels."
            yield region, (f"{cause}.", fix), is_whole and is_large


def impossible_spread(probability: Array, deviation: Array) -> Fault | None:
    """Values from 0 to 1 with the mean P have a variance of at most P(1 - P)."""
    wide = deviation > 0.05
    excess = (_ROUNDED_UP * deviation[wide]) ** 2 - probability[wide] * (1 - probability[wide])
    if wide.any() and np.mean(excess > 0.001) > _TOLERATED_SHARE:
        cause = "it is larger than the probabilities allow, so it is flipped or no SD of them."
        return cause, f"Write the SD with the divisor K. {_KEEP_AXES}"
    return None


def coarseness(probability: Array) -> Fault | None:
    """For a map that passed through 8 bits before it was saved in more."""
    levels = np.unique(probability[(probability > 0) & (probability < 1)])
    for steps in (100, 255, 256):
        is_on_steps = np.allclose(levels * steps, np.rint(levels * steps), rtol=0, atol=0.01)
        if len(levels) >= _FEWEST_LEVELS_TO_JUDGE and is_on_steps:
            cause = f"its values are steps of 1/{steps}: 8 bits, too few to rank voxels by."
            return cause, "Keep the probabilities in float32 throughout."
    if not levels.size and probability.any():
        return "it holds only 0 and 1.", "Save the probabilities, or write masks alone."
    return None


def misplacement(labels: Array, brain: Mask) -> Fault | None:
    """For a mask that lies outside the brain, but would lie in it if it were turned."""

    def share_outside(tumour: Mask) -> float:
        return float(np.mean(~brain[tumour])) if tumour.any() else 0.0

    outside = share_outside(labels > 0)
    if outside <= _TOLERATED_SHARE:
        return None
    turns = [name for name, turned in _turned(labels > 0) if share_outside(turned) < outside / 10]
    hint = f", but it fits {turns[0]}" if turns else ""
    return f"{outside:.0%} of its tumour lies outside the brain{hint}.", _KEEP_AXES


def _at_odds(mask: Mask, probability: Array, least: float) -> tuple[int, float]:
    low, high = (stored_threshold(p, probability) for p in (least, 1 - least))
    outside = int(np.count_nonzero((probability > high) > mask))
    box = bounding_box(mask)
    count = outside + int(np.count_nonzero(mask[box] & (probability[box] < low)))
    return count, count / max(int(np.count_nonzero(mask[box])) + outside, 1)


def _fits(mask: Mask, probability: Array, least: float) -> bool:
    """A map of one half everywhere would be at odds with no mask, and fits none."""
    is_clear = dice_score(mask, probability > stored_threshold(0.501, probability)) > 0.5
    return is_clear and _at_odds(mask, probability, least)[1] <= _TOLERATED_SHARE / 10


def _turned(array: Array) -> Iterator[tuple[str, Array]]:
    for name, turn in _TURNS.items():
        if turn(array).shape == array.shape:
            yield name, turn(array)
