"""The connected components of a mask."""

from functools import cached_property

import cc3d
import numpy as np

from segrely.core.image.boxes import Crop, unravelled
from segrely.core.image.volume import Array, Mask


class Components:
    """Voxels are given as (3, n) arrays of (k, j, i) on the grid."""

    def __init__(self, mask: Crop) -> None:
        self._mask = mask
        self._numbers, self.count = components(mask.values)

    @cached_property
    def sizes(self) -> Array:
        return self.sizes_of(self._mask)

    def sizes_of(self, part: Crop) -> Array:
        """For each number, its voxels in a part of the mask."""
        if self.count == 1:
            return np.array([0, np.count_nonzero(part.values)])
        starts, lengths = _runs(part)
        return np.bincount(self.at(starts), lengths, self.count + 1).astype(np.int64)

    def at(self, voxels: Array) -> Array:
        """The number at each of some voxels of the mask."""
        k, j, i = (axis - at for axis, at in zip(voxels, self._mask.origin[::-1], strict=True))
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


def meeting_pairs(
    first: Components, second: Components, shared: Crop
) -> tuple[Array, Array, Array]:
    """Each pair of numbers that meets in a part of both masks, sorted, and in how many voxels."""
    starts, lengths = _runs(shared)
    width = second.count + 1
    keys = first.at(starts).astype(np.int64) * width + second.at(starts)
    pairs, pair_of_run = np.unique(keys, return_inverse=True)
    return pairs // width, pairs % width, np.bincount(pair_of_run, lengths).astype(np.int64)


def _runs(mask: Crop) -> tuple[Array, Array]:
    """The first voxel and the length of each unbroken line along i, which is of one component."""
    flat, row = mask.values.ravel(order="F"), max(mask.values.shape[0], 1)
    is_break = np.zeros(flat.size + 1, bool)
    np.not_equal(flat[1:], flat[:-1], out=is_break[1:-1])
    is_break[:-1:row] |= flat[::row]
    is_break[-1] = True
    breaks = np.flatnonzero(is_break)
    inside = flat.take(breaks[:-1])
    starts = unravelled(breaks[:-1][inside], mask.values.shape[::-1], mask.origin[::-1])
    return starts, np.diff(breaks)[inside]
