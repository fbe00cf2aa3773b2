"""HD95 and NSD between two surfaces, from distances that are computed only as far as needed.

NSD needs those within its tolerance, and HD95 one order statistic. So the search widens in rings
until they are settled. If it would grow too wide, distances on a coarse lattice bound the rest, and
only the points whose bounds hold the order statistic are measured. Distances are kept squared.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np

from segrely.core.image.boxes import Crop
from segrely.core.image.volume import Array, ShearedSpacing, Spacing
from segrely.metrics.scores.distance_transform import LARGEST_SHORT, FarField
from segrely.metrics.scores.surfaces import Surface

_RING_RADII = (0, 1, 2, 3, 5, 7, 10, 14)
_COLUMN_REACH, _UNREACHED = 15, 128
# Past this many look-ups in one ring, the far field is cheaper.
_MOST_LOOKUPS = 1_000_000
# Below this many pairs of points, measuring all of them is.
_MOST_PAIRS = 20_000
_LATTICE_STEP = 5
_BOUND_SLACK_MM = 1e-6
# Decimals of a millimetre that are kept, so that a rounded header's step of 1 mm is within 1 mm.
_DECIMALS = 5

_PERCENTILE = 0.95
# So that a share of exactly 95% counts as reached, in whichever order the areas were added.
_ROUNDING = 1 - 1e-11

# A squared length, and the steps (j, i) of that length.
_Steps = tuple[float, list[tuple[int, int]]]


class _Direction:
    """The search from each point of `source` for the nearest of `target`. Spacing is (i, j, k)."""

    def __init__(self, source: Surface, target: Surface, spacing_mm: Spacing) -> None:
        self.weights, self.counts_points = source.weights, bool((source.weights == 1).all())
        self._source, self._target, self._spacing = source.points, target.points, spacing_mm[::-1]
        # Exact but for the pending points, which are at least `floor` away.
        self.squares = np.full(self.weights.size, np.inf)
        self._pending, self.floor = np.arange(self.weights.size), 0.0
        # The pending points that lie close enough to the target's box for a ring to reach it.
        self._searched = self._pending
        self._total, self._beyond_reach = float(self.weights.sum()), 0.0
        self._rings: Iterator[tuple[list[_Steps], float]] = iter(_rings(self._spacing[1:]))
        if self.weights.size * target.weights.size <= _MOST_PAIRS:
            axes = zip(self._source, self._target, self._spacing, strict=True)
            squares = np.sum([((a[:, None] - b) * step) ** 2 for a, b, step in axes], axis=0)
            self.squares, self._pending, self.floor = squares.min(axis=1), self._pending[:0], np.inf
        elif target.field:
            self._look_up(target.field)

    def _look_up(self, field: Crop) -> None:
        first, shape = np.array(field.origin[::-1], np.int32), field.values.T.shape
        (k, j, i), (_, rows, row) = self._source - first[:, None], shape
        steps = field.values.T.take((k * rows + j) * row + i, mode="clip")
        self.squares = steps * self._spacing[0] ** 2
        is_beyond = ~_between(self._source, first, first + shape - 1)
        self._keep_pending(is_beyond | (steps >= LARGEST_SHORT))
        self.measure(np.ones(steps.size, bool))

    def weight_within(self, tolerance_mm: float) -> float:
        """The weight of the points within this distance of the target."""
        while math.sqrt(self.floor) <= tolerance_mm:
            if not self.widen(at_any_cost=True):
                self.measure(np.ones(self.weights.size, bool))
        return self.weight_of(np.sqrt(self.squares) <= tolerance_mm)

    def weight_of(self, chosen: Array) -> float:
        """The weight of the chosen points."""
        weight = np.count_nonzero(chosen) if self.counts_points else (self.weights * chosen).sum()
        return float(weight)

    def widen(self, *, at_any_cost: bool = False) -> bool:
        """Search the next ring of columns. False if there is none worth searching."""
        ring, beyond = next(self._rings, ([], 0.0))
        heights, places, row = self._columns
        lookups = self._searched.size * sum(len(steps) for _, steps in ring)
        if not ring or (lookups > _MOST_LOOKUPS and not at_any_cost):
            self._rings = iter(())
            return False
        places, best = places.take(self._searched), self.squares.take(self._searched)
        origin = _RING_RADII[-1] * (row + 1)
        for square, steps in ring:
            height = heights[origin + steps[0][0] * row + steps[0][1] :].take(places)
            for j, i in steps[1:]:
                np.minimum(height, heights[origin + j * row + i :].take(places), out=height)
            np.minimum(best, (_squared_heights(self._spacing[0]) + square).take(height), out=best)
        self.squares[self._searched] = best
        self.floor = min(beyond, ((_COLUMN_REACH + 1) * self._spacing[0]) ** 2)
        self._searched = self._searched.compress(best > self.floor)
        self._keep_pending(self.squares.take(self._pending) > self.floor)
        return True

    def weight_in_reach(self) -> float:
        """The weight of the points that a ring may still settle."""
        return self._total - self._beyond_reach

    def bounds(self) -> tuple[Array, Array]:
        """Squares below and above each point's own, by the triangle inequality."""
        low, high = self.squares.copy(), self.squares.copy()
        if self._pending.size:
            points = self._source.take(self._pending, axis=1)
            cells = points // _LATTICE_STEP
            offsets = points - (cells * _LATTICE_STEP + _LATTICE_STEP // 2)
            radius = np.sqrt(sum((o * s) ** 2 for o, s in zip(offsets, self._spacing, strict=True)))
            radius += _BOUND_SLACK_MM
            shape = cells.max(axis=1) + 1
            numbers = np.ravel_multi_index(tuple(cells), shape)
            occupied = np.flatnonzero(np.bincount(numbers))
            centres = np.stack(np.unravel_index(occupied, shape)) * _LATTICE_STEP
            at_centre = np.zeros(occupied[-1] + 1)
            at_centre[occupied] = np.sqrt(self._far.squares(centres + _LATTICE_STEP // 2))
            centre = at_centre[numbers]
            low[self._pending] = np.maximum(np.maximum(centre - radius, 0) ** 2, self.floor)
            high[self._pending] = np.minimum((centre + radius) ** 2, high[self._pending])
        return low, high

    def measure(self, chosen: Array) -> None:
        """Make the squares of these points exact."""
        now = chosen[self._pending]
        if now.any():
            points = self._pending[now]
            self.squares[points] = self._far.squares(self._source.take(points, axis=1))
        self._keep_pending(~now)

    def _keep_pending(self, kept: Array) -> None:
        self._pending = self._pending.compress(kept)
        if not self._pending.size:
            self.floor = math.inf

    @cached_property
    def _far(self) -> FarField:
        return FarField(self._target, self._spacing, int(self._source.max()) + _LATTICE_STEP)

    @cached_property
    def _columns(self) -> tuple[Array, Array, int]:
        """Each place's steps along k to the target, the source's places, and the row length."""
        first, last = self._target.min(axis=1), self._target.max(axis=1)
        low = np.clip(self._source.min(axis=1), first - _COLUMN_REACH, first)
        high = np.clip(self._source.max(axis=1), last, last + _COLUMN_REACH)
        is_near = _between(self._source, low, high)
        self._searched = np.flatnonzero(is_near)
        # No ring finds a point of the target that is out of every source's reach.
        low = np.maximum(low, np.minimum(self._source.min(axis=1) - _COLUMN_REACH, high))
        high = np.minimum(high, np.maximum(self._source.max(axis=1) + _COLUMN_REACH, low))
        target = self._target.compress(_between(self._target, low, high), axis=1)
        self._beyond_reach = self.weight_of(~is_near)
        # A gap as wide as the last ring keeps a step from wrapping into the next row or plane.
        gap = _RING_RADII[-1]
        depth, rows, row = map(int, high - low + (1, 1 + gap, 1 + gap))
        plane, origin = rows * row, gap * (row + 1)

        def places(points: Array) -> Array:
            k, j, i = points - low[:, None]
            return np.asarray(k * np.intp(plane) + (j * row + i))

        heights = np.full(origin + depth * plane, _UNREACHED, np.uint8)
        volume = heights[origin:]
        volume[places(target)] = 0
        further = np.empty_like(volume)
        for step in (step for step in (1, 2, 4, 8) if step < depth):
            np.add(volume, step, out=further)
            shift = step * plane
            np.minimum(volume[shift:], further[:-shift], out=volume[shift:])
            np.minimum(volume[:-shift], further[shift:], out=volume[:-shift])
        return heights, places(self._source), row


def _between(points: Array, low: Array, high: Array) -> Array:
    return np.asarray(((points >= low[:, None]) & (points <= high[:, None])).all(axis=0))


def _covering_distances(directions: Sequence[_Direction], needed: Sequence[float]) -> list[float]:
    """For each weight, the shortest distance within which the points of all directions reach it."""
    while True:
        least = min(directions, key=lambda direction: direction.floor)
        settled = sum(d.weight_of(d.squares <= least.floor) for d in directions)
        if settled >= max(needed) or least.floor == math.inf:
            squares = [direction.squares for direction in directions]
            return _order_statistics(directions, squares, needed)
        # Rings are futile once the points beyond their reach weigh more than may be left out.
        if sum(d.weight_in_reach() for d in directions) < min(needed) or not least.widen():
            break
    lows, highs = zip(*(direction.bounds() for direction in directions), strict=True)
    (shortest,) = _order_statistics(directions, lows, [min(needed)])
    (longest,) = _order_statistics(directions, highs, [max(needed)])
    for direction, low, high in zip(directions, lows, highs, strict=True):
        is_open = (np.sqrt(high) >= shortest) & (np.sqrt(low) <= longest)
        direction.measure(is_open)
        # The others stay on their side of the answer.
        np.copyto(high, direction.squares, where=is_open)
    return _order_statistics(directions, highs, needed)


def _order_statistics(
    directions: Sequence[_Direction], by_direction: Sequence[Array], needed: Sequence[float]
) -> list[float]:
    squares = np.concatenate(by_direction)
    if all(direction.counts_points for direction in directions):
        squares.sort()
        return [math.sqrt(squares[math.ceil(count) - 1]) for count in needed]
    weights = np.concatenate([direction.weights for direction in directions])
    # The answer lies near the top, so try to sort only those above a sample's upper quintile.
    sample = np.sort(squares[::61])
    pivot = sample[len(sample) * 4 // 5]
    above = squares > pivot
    if (weights * (squares < pivot)).sum() < min(needed):
        rest = np.flatnonzero(above)
        squares = np.append(squares[rest], pivot)
        weights = np.append(weights[rest], (weights * ~above).sum())
    order = np.argsort(squares)
    places = np.searchsorted(np.cumsum(weights[order]), needed)
    return [math.sqrt(squares[order[place]]) for place in places]


@lru_cache
def _squared_heights(step_mm: float) -> Array:
    heights = np.arange(256)
    return np.where(heights <= _COLUMN_REACH, (heights * step_mm) ** 2, np.inf)


@lru_cache
def _rings(spacing_mm: Spacing) -> list[tuple[list[_Steps], float]]:
    """Each ring's steps by length, and the squared length of the first step beyond it."""
    span = range(-_RING_RADII[-1] - 1, _RING_RADII[-1] + 2)
    by_square: dict[float, list[tuple[int, int]]] = {}
    for j in span:
        for i in span:
            square = (j * spacing_mm[0]) ** 2 + (i * spacing_mm[1]) ** 2
            by_square.setdefault(square, []).append((j, i))
    rings, waiting = [], sorted(by_square.items())
    for radius in _RING_RADII:
        count = sum(square <= (radius * min(spacing_mm)) ** 2 for square, _ in waiting)
        ring, waiting = waiting[:count], waiting[count:]
        rings.append((ring, waiting[0][0]))
    return rings


class _ShearedDirection(_Direction):
    """A direction on a sheared grid, where searches along axes fail: all is measured at once."""

    def __init__(self, source: Surface, target: Surface, spacing_mm: Spacing) -> None:
        from scipy.spatial import KDTree  # Slow to import, and few grids are sheared.

        assert isinstance(spacing_mm, ShearedSpacing)
        super().__init__(source, target, spacing_mm)
        ours, theirs = ((spacing_mm.steps @ each.points[::-1]).T for each in (source, target))
        self.squares = np.round(KDTree(theirs).query(ours)[0], _DECIMALS) ** 2
        self._pending, self.floor = self._pending[:0], np.inf


class SurfaceDistances:
    """The scores of two surfaces, neither empty. Ask NSD first: HD95 goes on from its search."""

    def __init__(self, first: Surface, second: Surface, spacing_mm: Spacing) -> None:
        kind = _ShearedDirection if isinstance(spacing_mm, ShearedSpacing) else _Direction
        self._both = kind(first, second, spacing_mm), kind(second, first, spacing_mm)
        self._totals = [float(direction.weights.sum()) for direction in self._both]
        self._covering: dict[int, float] = {}

    def directed_hd95(self, first_at_most: float = math.inf) -> float:
        """The larger of the two distances that cover 95% of a surface's weight.

        A known bound on that of the first surface may spare its search.
        """

        def covering(side: int) -> float:
            if side not in self._covering:
                needed = _PERCENTILE * _ROUNDING * self._totals[side]
                (self._covering[side],) = _covering_distances([self._both[side]], [needed])
            return self._covering[side]

        second = covering(1)
        return second if first_at_most <= second else max(covering(0), second)

    def pooled_hd95(self) -> float:
        """The interpolated percentile of both directions' distances, each of weight 1."""
        between, below = math.modf(_PERCENTILE * (sum(self._totals) - 1))
        low, high = _covering_distances(self._both, [below + 1, below + 2])
        return low + (high - low) * between

    def pooled_nsd(self, tolerance_mm: float) -> float:
        """The share of both surfaces' weight that lies within the tolerance of the other."""
        return sum(each.weight_within(tolerance_mm) for each in self._both) / sum(self._totals)

    def balanced_nsd(self, tolerance_mm: float) -> float:
        """The mean of each surface's share."""
        pairs = zip(self._both, self._totals, strict=True)
        return sum(each.weight_within(tolerance_mm) / total for each, total in pairs) / 2
