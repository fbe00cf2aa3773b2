"""Signs that a model wrote its files wrongly, though each can be read. Arrays are in LPS order."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean

import numpy as np

from segrely.core.errors import listed
from segrely.core.image.boxes import bounding_box, voxels_in
from segrely.core.image.many_maps import OnDemand
from segrely.core.image.probability_codes import stored_threshold
from segrely.core.image.volume import Array, Mask
from segrely.core.task.brats import BRATS, CORE, ENHANCING, OEDEMA, WHOLE_TUMOUR
from segrely.core.task.schemes import Scheme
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
_TISSUES = {CORE: "core", OEDEMA: "oedema", ENHANCING: "enhancing"}
# In mean Dice over the regions, within the voxels that both masks call tumour.
_LEAST_GAIN, _LEAST_FIT = 0.1, 0.8

# Masks that find less of the references say nothing of their labels.
_LEAST_FOUND = 0.25
# A label of fewer of the voxels that both masks have is a stray, and no witness.
_LEAST_SHARE = 0.02
_MOSTLY = 2 / 3


def contradictions(
    labels: Array, probabilities: Mapping[str, Array], voxel_mm3: float, task: Task
) -> Iterator[tuple[str, Fault, bool]]:
    """Find each region whose map disagrees with the mask by more than any decision rule would.

    The last value says that no post-processing could explain it either.
    """
    masks = OnDemand({region: partial(task.mask, labels, region) for region in task.regions})
    # An argmax of n classes leaves its region a probability from 1/n.
    least = 0.8 / max(len(task.labels) + 1, 4)
    for region, probability in probabilities.items():
        count, share = _at_odds(mask := masks[region], probability, least)
        if share <= _TOLERATED_SHARE:
            continue
        cause = f"it contradicts the mask in {share:.0%} of the region's voxels"
        is_large = count * voxel_mm3 > _TOLERATED_MM3
        others = [r for r, own in masks.items() if own.any() and _fits(own, probability, least)]
        turns = [name for name, own in _turned(probability) if _fits(mask, own, least)]
        is_whole = task.is_brats and region == WHOLE_TUMOUR
        copies = (
            np.array_equal(probability, probabilities[r]) for r in others if r in probabilities
        )
        is_certain = is_large and (is_whole or not probability.any() or any(copies))
        if turns:
            yield region, (f"{cause}, but fits it {turns[0]}.", _KEEP_AXES), True
        elif not is_whole and not is_large:
            continue
        elif others:
            fault = f"{cause}, but fits its {others[0]}.", "Check the order of the heads."
            yield region, fault, is_certain
        else:
            fix = "Write the probability of the whole region, and the mask in the task's labels."
            yield region, (f"{cause}.", fix), is_certain


def impossible_spread(probability: Array, deviation: Array) -> Fault | None:
    """Find an SD that is too large: values from 0 to 1 with the mean P vary by at most P(1 - P)."""
    wide = deviation > 0.05
    excess = (_ROUNDED_UP * deviation[wide]) ** 2 - probability[wide] * (1 - probability[wide])
    if wide.any() and np.mean(excess > 0.001) > _TOLERATED_SHARE:
        cause = "it is larger than the probabilities allow, so it is flipped or no SD of them."
        return cause, f"Write the SD with the divisor K. {_KEEP_AXES}"
    return None


def coarseness(probability: Array, *, has_8_bits: bool = False) -> Fault | None:
    """Find a map that passed through 8 bits before it was saved in more, or holds only 0 and 1."""
    levels = np.unique(probability[(probability > 0) & (probability < 1)])
    for steps in () if has_8_bits else (100, 255, 256):
        is_on_steps = np.allclose(levels * steps, np.rint(levels * steps), rtol=0, atol=0.01)
        if len(levels) >= _FEWEST_LEVELS_TO_JUDGE and is_on_steps:
            cause = f"its values are steps of 1/{steps}: 8 bits, which its type hides."
            fix = "Keep it in float32 throughout, or save it as uint8, whose ties are reported."
            return cause, fix
    if not levels.size and probability.any():
        return "it holds only 0 and 1.", "Save the probabilities, or write masks alone."
    return None


def misplacement(labels: Array, foreground: Mask) -> Fault | None:
    """Find a mask that lies outside the foreground, and a turn that would bring it in."""

    def share_outside(mask: Mask) -> float:
        return float(np.mean(~foreground[mask])) if mask.any() else 0.0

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
    """Whether a map clearly shows a mask. One half everywhere contradicts none, and fits none."""
    is_clear = dice_score(mask, probability > stored_threshold(0.501, probability)) > 0.5
    return is_clear and _at_odds(mask, probability, least)[1] <= _TOLERATED_SHARE / 10


def _turned(array: Array) -> Iterator[tuple[str, Array]]:
    for name, turn in _TURNS.items():
        if turn(array).shape == array.shape:
            yield name, turn(array)


def label_overlaps(reference: Array, prediction: Array, task: Task) -> Array:
    """The voxels of each (reference, predicted) pair of the task's labels. Cases add up.

    A last column counts those of the reference that were not predicted.
    """
    box, width = bounding_box(reference), max(task.labels) + 1
    inside = reference[box] != 0
    true, predicted = (voxels_in(a[box], inside).astype(np.intp) for a in (reference, prediction))
    counts = np.bincount(true * width + predicted, minlength=width**2).reshape(width, width)
    return np.asarray(counts[np.ix_([*task.labels], [*task.labels, 0])])


def no_overlaps(task: Task) -> Array:
    """The `label_overlaps` of no case, to add others to."""
    return np.zeros((len(task.labels), len(task.labels) + 1), int)


def _swap_hint(overlaps: Array, names: Sequence[str]) -> str | None:
    """A warning, if a label is mostly predicted as another, such as left as right."""
    is_taken = overlaps[:, :-1] > _LEAST_FIT * overlaps.sum(axis=1, keepdims=True)
    np.fill_diagonal(is_taken, False)
    if not (pairs := [f"{names[a]!r} as {names[b]!r}" for a, b in np.argwhere(is_taken)]):
        return None
    fix = "Check that it numbers its labels as the task does."
    return f"it mostly predicts {listed(pairs, 4)}. {fix}"


def relabelling_hint(overlaps: Array, scheme: Scheme) -> str | None:
    """A warning, if the labels seem to mean something else than `scheme` says."""
    if scheme.names:
        return _swap_hint(overlaps, list(scheme.names.values()))
    has_true, overlaps = np.asarray(overlaps.any(axis=1)), overlaps[:, :-1]
    has_predicted = np.asarray(overlaps.any(axis=0))
    if has_predicted.sum() == 1 and has_predicted[scheme.meaning.get(1, 0) - 1]:
        tissue = _TISSUES[int(has_predicted.argmax()) + 1]
        return (
            f"it has only one label within the reference's tumour, which is read as {tissue}. If "
            f"it is a binary mask of the whole tumour, only the scores of {WHOLE_TUMOUR} hold."
        )
    if has_true.tolist() == [label == CORE for label in _TISSUES]:
        return (
            f"the reference has only one label. If it is a binary mask, only {WHOLE_TUMOUR}'s "
            "scores hold."
        )
    if scheme.meaning.get(4) == 0 and has_true[ENHANCING - 1] > has_predicted[ENHANCING - 1]:
        return (
            f"read as {scheme.name}, where 4 is the cavity, it finds no enhancing tumour. If that "
            "is what its 4 means, give --pred-scheme brats2021."
        )
    cells = list(zip(itertools.product(_TISSUES, repeat=2), overlaps.ravel().tolist(), strict=True))

    def fit(meanings: tuple[int, ...]) -> float:
        dice = []
        for labels in BRATS.region_labels.values():
            sides = [((a in labels) + (meanings[b - 1] in labels), n) for (a, b), n in cells]
            total = sum(count * n for count, n in sides)
            dice.append(2 * sum(n for count, n in sides if count == 2) / total if total else 1.0)
        return fmean(dice)

    declared, best = fit(tuple(_TISSUES)), max(itertools.permutations(_TISSUES), key=fit)
    if fit(best) < max(declared + _LEAST_GAIN, _LEAST_FIT):
        return None
    meanings = sorted((best[label - 1], value) for value, label in scheme.meaning.items() if label)
    spelled = ",".join(f"{_TISSUES[label]}={value}" for label, value in meanings)
    return (
        f"another assignment of the predicted labels fits far better than {scheme.name}: where "
        f"both masks have tumour, mean Dice would be {fit(best):.2f} and not {declared:.2f}. "
        f"If the model numbers its labels so, give --pred-scheme {spelled}."
    )


def shows_other_labels(overlaps: Array, scheme: Scheme, *, is_declared: bool) -> bool:
    """Whether `relabelling_hint` has a hint that bad segmentation does not explain.

    A model that has said what its labels mean, `is_declared`, may well never predict some of them.
    """
    both = overlaps[:, :-1]
    if not relabelling_hint(overlaps, scheme):
        return False
    if scheme.names:
        return _are_exchanged(both)
    if both.sum() < _LEAST_FOUND * overlaps.sum():
        return False
    true, predicted = (np.flatnonzero(each) + 1 for each in (overlaps.sum(1), both.sum(0)))
    if has_core_alone(overlaps):
        return int(_witnesses(both.sum(axis=0)).sum()) > 1
    if _are_exchanged(both):
        return True
    # Enhancing tumour that was read as a cavity, and so as background.
    missed = overlaps[:, -1] > _MOSTLY * overlaps.sum(axis=1)
    is_cavity = scheme.has_cavity and ENHANCING not in predicted and missed[ENHANCING - 1]
    is_binary = predicted.tolist() == [scheme.meaning.get(1)] and true.tolist() != [*predicted]
    return not is_declared and bool(is_cavity or is_binary)


def has_core_alone(overlaps: Array) -> bool:
    """Whether the references have only the core, which is how a binary mask is read."""
    return bool((np.flatnonzero(overlaps.sum(axis=1)) + 1).tolist() == [CORE])


def misnested(maps: Mapping[str, Array], voxel_mm3: float, task: Task) -> bool:
    """Whether one map is sure of voxels that the map of a region around it is sure to lack.

    Post-processing changes masks, and not maps. So these are maps of other regions.
    """
    for inner, outer in itertools.permutations(maps, 2):
        if set(task.region_labels[inner]) < set(task.region_labels[outer]):
            small, large = maps[inner], maps[outer]
            lacking = large[small > stored_threshold(0.8, small)] < stored_threshold(0.2, large)
            if lacking.sum() > max(_TOLERATED_MM3 / voxel_mm3, lacking.size / 4):
                return True
    return False


def _are_exchanged(both: Array) -> bool:
    """Whether a predicted label mostly lies on another, and a second is mostly wrong too.

    One alone is what a model does that cannot tell two tissues apart.
    """
    sizes, homes = both.sum(axis=0), both.argmax(axis=0)
    # Among many organs, a small one is no stray.
    is_witness = _witnesses(sizes) | (both.max(axis=0) > _MOSTLY * both.sum(axis=1)[homes])
    is_wrong = is_witness & (2 * both.diagonal() < sizes)
    return bool(is_wrong.sum() > 1 and (is_wrong & (both.max(axis=0) > _MOSTLY * sizes)).any())


def _witnesses(sizes: Array) -> Array:
    return np.asarray(sizes > _LEAST_SHARE * sizes.sum())
