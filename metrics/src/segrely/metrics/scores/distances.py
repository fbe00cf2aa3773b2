"""HD95 and NSD between two surfaces, in each of their definitions."""

import math

from segrely.core.image.shear import ShearedSpacing
from segrely.core.image.volume import Spacing
from segrely.metrics.scores.nearest import Direction, covering_distances
from segrely.metrics.scores.sheared_nearest import ShearedDirection
from segrely.metrics.scores.surfaces import Surface

PERCENTILE = 0.95
# So that a share of exactly 95% counts as reached, in whichever order the areas were added.
_ROUNDING = 1 - 1e-11


class SurfaceDistances:
    """Neither surface may be empty. Ask for NSD first: HD95 goes on from its search."""

    def __init__(self, first: Surface, second: Surface, spacing_mm: Spacing) -> None:
        self._both = _direction(first, second, spacing_mm), _direction(second, first, spacing_mm)
        self._totals = [float(direction.weights.sum()) for direction in self._both]
        self._covering: dict[int, float] = {}

    def directed_hd95(self, first_at_most: float = math.inf) -> float:
        """The larger of the two distances that cover 95% of a surface's weight.

        A known bound on that of the first surface may spare its search.
        """

        def covering(side: int) -> float:
            if side not in self._covering:
                needed = PERCENTILE * _ROUNDING * self._totals[side]
                (self._covering[side],) = covering_distances([self._both[side]], [needed])
            return self._covering[side]

        second = covering(1)
        return second if first_at_most <= second else max(covering(0), second)

    def pooled_hd95(self) -> float:
        """The interpolated percentile of both directions' distances, each of weight 1."""
        between, below = math.modf(PERCENTILE * (sum(self._totals) - 1))
        low, high = covering_distances(self._both, [below + 1, below + 2])
        return low + (high - low) * between

    def pooled_nsd(self, tolerance_mm: float) -> float:
        """The share of both surfaces' weight that lies within the tolerance of the other."""
        return sum(each.weight_within(tolerance_mm) for each in self._both) / sum(self._totals)

    def balanced_nsd(self, tolerance_mm: float) -> float:
        """The mean of each surface's share."""
        pairs = zip(self._both, self._totals, strict=True)
        return sum(each.weight_within(tolerance_mm) / total for each, total in pairs) / 2


def _direction(source: Surface, target: Surface, spacing_mm: Spacing) -> Direction:
    if isinstance(spacing_mm, ShearedSpacing):
        return ShearedDirection(source, target, spacing_mm)
    return Direction(source, target, spacing_mm)
