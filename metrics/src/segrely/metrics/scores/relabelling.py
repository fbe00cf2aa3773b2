"""Noticing that a prediction numbers its tissues in another order than declared."""

import itertools
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from segrely.core.errors import listed
from segrely.core.image.boxes import bounding_box, voxels_in
from segrely.core.image.volume import Array
from segrely.core.task.brats import BRATS, CORE, ENHANCING, OEDEMA, WHOLE_TUMOUR
from segrely.core.task.schemes import Scheme
from segrely.core.task.task import Task

_TISSUES = {CORE: "core", OEDEMA: "oedema", ENHANCING: "enhancing"}
# In mean Dice over the regions, within the voxels that both masks call tumour.
_LEAST_GAIN, _LEAST_FIT = 0.1, 0.8


def label_overlaps(reference: Array, prediction: Array, task: Task) -> Array:
    """The voxels of each (reference, predicted) pair of the task's labels. Cases add up.

    A last column counts those of the reference that were not predicted.
    """
    box, width = bounding_box(reference), max(task.labels) + 1
    inside = reference[box] != 0
    true, predicted = (
        voxels_in(each[box], inside).astype(np.intp) for each in (reference, prediction)
    )
    counts = np.bincount(true * width + predicted, minlength=width**2).reshape(width, width)
    return np.asarray(counts[np.ix_([*task.labels], [*task.labels, 0])])


def no_overlaps(task: Task) -> Array:
    return np.zeros((len(task.labels), len(task.labels) + 1), int)


def _swap_hint(overlaps: Array, names: Sequence[str]) -> str | None:
    """Left and right, for one."""
    found = overlaps[:, :-1]
    is_taken = (found > _LEAST_FIT * overlaps.sum(axis=1, keepdims=True)) & ~np.eye(
        len(names), dtype=bool
    )
    if not (pairs := [f"{names[a]!r} as {names[b]!r}" for a, b in np.argwhere(is_taken)]):
        return None
    return (
        f"it mostly predicts {listed(pairs, 4)}. Check that it numbers its labels as the task does."
    )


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
