"""The exact Euclidean distance transform, at chosen points or within a box."""

from itertools import pairwise

import numpy as np

from segrely.core.image.boxes import Crop, bounding_box
from segrely.core.image.volume import Array, Spacing

# Keeps each temporary array in the CPU's cache.
_ELEMENTS_AT_ONCE = 2**17
# Three squares of at most this add up within 16 bits.
LARGEST_SHORT = 2**16 // 3


class FarField:
    """Distances to a set of points, in (k, j, i). No coordinate of a query may pass `extent`."""

    def __init__(self, target: Array, spacing_mm: Spacing, extent: int) -> None:
        # Steps along k are swept and the others searched. So one plane of k would be the slowest
        # of targets, and is stood on its edge, which changes no sum.
        self._axes = [1, 0, 2] if target[0].min() == target[0].max() else [0, 1, 2]
        self._spacing = [spacing_mm[axis] for axis in self._axes]
        k, j, i = (target[axis] for axis in self._axes)
        is_occupied = [np.bincount(axis) > 0 for axis in (j, i)]
        self._rows, self._columns = map(np.flatnonzero, is_occupied)
        self._first, self._last = int(k.min()), int(k.max())
        shape = (self._last - self._first + 1, self._rows.size, self._columns.size)
        longest = max(extent, int(target.max()))
        unreached = 2 * longest + 1
        heights = np.full(shape, unreached, np.int16 if unreached < 2**13 else np.int32)
        row_of, column_of = (np.cumsum(occupied) - 1 for occupied in is_occupied)
        rows = (k - self._first) * shape[1] + row_of.take(j)
        heights.ravel()[rows * shape[2] + column_of.take(i)] = 0
        for planes in (heights, heights[::-1]):
            for before, plane in pairwise(planes):
                np.minimum(plane, before + 1, out=plane)
        self._heights, self._steps = heights, np.arange(unreached + longest + 1.0)
        self._steps[unreached:] = np.inf
        self._short = np.minimum(self._steps**2, LARGEST_SHORT).astype(np.uint16)

    def squares(self, points: Array) -> Array:
        """The squared distance in mm² from each of the (3, n) points to the target."""
        found, left = np.empty(points.shape[1]), np.arange(points.shape[1])
        if len(set(self._spacing)) == 1:
            # With cubic voxels squares are whole steps, and short ones are searched much faster.
            short = self._search(points, [self._short] * 3)
            found, left = short * self._spacing[0] ** 2, np.flatnonzero(short >= LARGEST_SHORT)
        if left.size:
            tables = [(self._steps * each) ** 2 for each in self._spacing]
            found[left] = self._search(points.take(left, axis=1), tables)
        return found

    def field(self, area: Crop) -> Crop:
        """The squared steps from at least the points of a mask, or else `LARGEST_SHORT` or more."""
        assert self._axes[0] == 0, "The elements of a surface lie in two planes at least."
        i, j, k = area.box
        along_j = _along(self._short, j.stop, self._rows)[j].T[:, None].copy()
        along_i = _along(self._short, i.stop, self._columns)[i].T[:, None].copy()
        squares = np.full_like(area.values, LARGEST_SHORT, np.uint16)
        for depth in range(k.stop - k.start):
            i, j, _ = bounding_box(area.values[:, :, depth : depth + 1])
            along_k = self._along_k(self._short, k.start + depth)[:, :, None]
            in_columns = (along_k + along_j[:, :, j]).min(axis=0)
            squares[i, j, depth].T[...] = (in_columns[:, :, None] + along_i[:, :, i]).min(axis=0)
        return Crop(squares, area.origin)

    def _along_k(self, square_of: Array, plane: int) -> Array:
        inside = min(max(plane, self._first), self._last)
        return np.asarray(
            square_of[abs(plane - inside) :].take(self._heights[inside - self._first])
        )

    def _search(self, points: Array, square_of: list[Array]) -> Array:
        """Find squared distances. `square_of` has each axis's square of each number of steps."""
        k, j, i = (points[axis] for axis in self._axes)
        width, kind = int(j.max()) + 1, square_of[0].dtype
        # Points in one row share the search along k and j.
        keys, row_of = np.unique(k.astype(np.intp) * width + j, return_inverse=True)
        planes, rows = np.divmod(keys, width)
        along_j = _along(square_of[1], width, self._rows).take(rows, axis=0).T[:, :, None]
        best_in_column = np.empty((keys.size, self._columns.size), kind)
        at_once = max(_ELEMENTS_AT_ONCE // self._heights[0].size, 1)
        starts = np.flatnonzero(np.diff(planes, prepend=-1)).tolist()
        for start, stop in zip(starts, [*starts[1:], keys.size], strict=True):
            along_k = self._along_k(square_of[0], int(planes[start]))[:, None]
            for first in range(start, stop, at_once):
                batch = slice(first, min(first + at_once, stop))
                np.minimum.reduce(along_k + along_j[:, batch], out=best_in_column[batch])
        along_i = _along(square_of[2], int(i.max()) + 1, self._columns)
        squares = np.empty(i.size, kind)
        at_once = max(_ELEMENTS_AT_ONCE // self._columns.size, 1)
        for first in range(0, i.size, at_once):
            batch = slice(first, first + at_once)
            sums = best_in_column.take(row_of[batch], axis=0)
            sums += along_i.take(i[batch], axis=0)
            sums.min(axis=1, out=squares[batch])
        return squares


def _along(square_of: Array, count: int, occupied: Array) -> Array:
    return square_of.take(np.abs(np.arange(count)[:, None] - occupied))
