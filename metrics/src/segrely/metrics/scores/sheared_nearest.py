"""Distances between surfaces on a sheared grid, where `nearest`'s searches along axes fail."""

import numpy as np

from segrely.core.image.shear import ShearedSpacing
from segrely.metrics.scores.nearest import Direction
from segrely.metrics.scores.surfaces import Surface

# Decimals of a millimetre that are kept, so that a rounded header's step of 1 mm is within 1 mm.
_DECIMALS = 5


class ShearedDirection(Direction):
    """Every point is measured at once, so nothing is left to search."""

    def __init__(self, source: Surface, target: Surface, spacing_mm: ShearedSpacing) -> None:
        from scipy.spatial import KDTree

        super().__init__(source, target, spacing_mm)
        ours, theirs = ((spacing_mm.steps @ each.points[::-1]).T for each in (source, target))
        self.squares = np.round(KDTree(theirs).query(ours)[0], _DECIMALS) ** 2
        self._pending, self.floor = self._pending[:0], np.inf
