"""Telling labels and maps that mean something else from a model that is merely bad."""

from collections.abc import Mapping
from itertools import permutations

import numpy as np

from segrely.core.image.fractions import stored_threshold
from segrely.core.image.volume import Array
from segrely.core.task.brats import CORE, ENHANCING
from segrely.core.task.schemes import Scheme
from segrely.core.task.task import Task
from segrely.metrics.scores.relabelling import relabelling_hint

# Masks that find less of the references say nothing of their labels.
_LEAST_FOUND = 0.25
# A label of fewer of the voxels that both masks have is a stray, and no witness.
_LEAST_SHARE = 0.02
_MOSTLY = 2 / 3
_TOLERATED_MM3 = 1000.0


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
    """Of the references. That is how a binary mask is read."""
    return bool((np.flatnonzero(overlaps.sum(axis=1)) + 1).tolist() == [CORE])


def misnested(maps: Mapping[str, Array], voxel_mm3: float, task: Task) -> bool:
    """Whether one map is sure of voxels that the map of a region around it is sure to lack.

    Post-processing changes masks, and not maps. So these are maps of other regions.
    """
    for inner, outer in permutations(maps, 2):
        if set(task.region_labels[inner]) < set(task.region_labels[outer]):
            inside = maps[inner] > stored_threshold(0.8, maps[inner])
            lacking = maps[outer][inside] < stored_threshold(0.2, maps[outer])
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
