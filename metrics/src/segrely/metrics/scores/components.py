"""The connected components of a mask."""

import cc3d
import numpy as np

from segrely.core.boxes import bounding_box, voxels_in
from segrely.core.volume import Array, Mask


class Components:
    """Numbered within the mask's own box, since a stray voxel of the other mask widens theirs."""

    def __init__(self, mask: Mask) -> None:
        self._box = bounding_box(mask)
        self._numbers, self.count = components(mask[self._box])

    def under(self, part: Mask) -> Array:
        """The number at each voxel of a part of the mask, in the order of memory."""
        return voxels_in(self._numbers, part[self._box])

    def sizes_of(self, part: Mask) -> Array:
        return component_sizes(self.under(part), self.count)

    def at(self, voxels: Array) -> Array:
        """The number at each of the mask's voxels in a (3, n) array of (k, j, i)."""
        i, j, k = (axis - span.start for axis, span in zip(voxels[::-1], self._box, strict=True))
        row, rows, _ = self._numbers.shape
        numbers: Array = self._numbers.ravel(order="F").take((k * rows + j) * row + i)
        return numbers


def components(mask: Mask) -> tuple[Array, int]:
    """The 26-connected components, numbered from 1, and their count."""
    mask = np.asfortranarray(mask)
    flat = mask.ravel(order="F")
    most_runs = np.count_nonzero(flat[1:] > flat[:-1]) + mask[0].size
    # cc3d's faster way for booleans has room for one label in eight voxels, and fails beyond it.
    values = mask if 8 * (most_runs + 1) < mask.size else mask.view(np.uint8)
    numbers, count = cc3d.connected_components(values, connectivity=26, return_N=True)
    return numbers, int(count)


def distinct_pairs(first: Array, second: Array) -> tuple[Array, Array, Array]:
    """Each pair of component numbers that occurs, sorted, and how often it does."""
    width = int(second.max(initial=0)) + 1
    keys = first.astype(np.int64) * width + second
    # Neighbouring voxels nearly always share their pair, so count the runs and not the voxels.
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    pairs, run_of = np.unique(keys[starts], return_inverse=True)
    counts = np.bincount(run_of, np.diff(starts, append=keys.size)).astype(np.int64)
    return pairs // width, pairs % width, counts


def component_sizes(numbers: Array, count: int) -> Array:
    """From the component number of each voxel, the voxels of each number."""
    starts = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
    starts = np.append(0, starts)[: numbers.size]
    lengths = np.diff(starts, append=numbers.size)
    return np.bincount(numbers[starts], lengths, count + 1).astype(np.int64)
