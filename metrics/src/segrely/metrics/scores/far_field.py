"""The exact Euclidean distance transform, evaluated at chosen points only."""

from itertools import pairwise

import numpy as np

from segrely.core.volume import Array, Spacing

# Keeps each temporary array in the CPU's cache.
_ELEMENTS_AT_ONCE = 2**17


class FarField:
    """Points and spacing are (k, j, i). No coordinate of a query may pass `extent`."""

    def __init__(self, target: Array, spacing_mm: Spacing, extent: int) -> None:
        # With cubic voxels all squares are whole numbers of steps, which float32 holds exactly.
        is_whole = len(set(spacing_mm)) == 1 and max(extent, int(target.max())) < 2**11
        self._kind = np.float32 if is_whole else np.float64
        self._unit = spacing_mm[0] ** 2 if is_whole else 1.0
        self._spacing = [self._kind(1 if is_whole else step) for step in spacing_mm]
        k, j, i = target
        self._rows, self._columns = (np.flatnonzero(np.bincount(axis)) for axis in (j, i))
        self._first, self._last = int(k.min()), int(k.max())
        shape = (self._last - self._first + 1, self._rows.size, self._columns.size)
        self._unreached = 2 * max(extent, self._last) + 1
        kind = np.int16 if self._unreached < 2**14 else np.int32
        heights = np.full(shape, self._unreached, kind)
        row_of, column_of = (np.cumsum(np.bincount(axis) > 0) - 1 for axis in (j, i))
        heights[k - self._first, row_of[j], column_of[i]] = 0
        for planes in (heights, heights[::-1]):
            for before, plane in pairwise(planes):
                np.minimum(plane, before + 1, out=plane)
        self._heights = heights
        self._empty = np.where(heights[0] < self._unreached, 0, np.inf).astype(self._kind)

    def squares(self, points: Array) -> Array:
        """The squared distance in mm² from each of the (3, n) points to the target."""
        k, j, i = points
        width = int(j.max()) + 1
        # Points in one row share the search along k and j.
        keys, row_of = np.unique(k.astype(np.intp) * width + j, return_inverse=True)
        planes, rows = np.divmod(keys, width)
        along_j = self._along(1, width, self._rows)
        best_in_column = np.empty((keys.size, self._columns.size), self._kind)
        at_once = max(_ELEMENTS_AT_ONCE // self._empty.size, 1)
        starts = np.flatnonzero(np.diff(planes, prepend=-1)).tolist()
        for start, stop in zip(starts, [*starts[1:], keys.size], strict=True):
            along_k = self._along_k(int(planes[start]))
            for first in range(start, stop, at_once):
                batch = slice(first, min(first + at_once, stop))
                sums = along_k[:, None] + along_j[rows[batch]].T[:, :, None]
                sums.min(axis=0, out=best_in_column[batch])
        along_i = self._along(2, int(i.max()) + 1, self._columns)
        squares = np.empty(i.size, self._kind)
        at_once = max(_ELEMENTS_AT_ONCE // self._columns.size, 1)
        for first in range(0, i.size, at_once):
            batch = slice(first, first + at_once)
            sums = best_in_column[row_of[batch]]
            sums += along_i[i[batch]]
            sums.min(axis=1, out=squares[batch])
        return squares.astype(np.float64) * self._unit

    def _along(self, axis: int, count: int, occupied: Array) -> Array:
        steps = np.arange(count)[:, None] - occupied
        return np.asarray(np.multiply(steps, self._spacing[axis], dtype=self._kind) ** 2)

    def _along_k(self, plane: int) -> Array:
        inside = min(max(plane, self._first), self._last)
        steps = self._heights[inside - self._first] + abs(plane - inside)
        squares: Array = np.multiply(steps, self._spacing[0], dtype=self._kind)
        squares *= squares
        squares += self._empty
        return squares
