"""What a corruption is given: one clean channel of a case."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from segrely.core.image.boxes import Box, voxels_in
from segrely.core.image.brain import CroppedScans
from segrely.core.image.volume import Array, Grid, Volume


@dataclass(frozen=True, eq=False)
class Channel:
    """`scan` is on the whole grid in LPS order, and `number` is its place in `CHANNELS`."""

    scan: Volume
    number: int
    case: CroppedScans
    # The channels of a case share it.
    draws: dict[object, Array] = field(repr=False)

    @cached_property
    def clean(self) -> Array:
        """The brain's values."""
        return self.case.channels[self.number].values().astype(np.float64)

    @cached_property
    def spread(self) -> np.float64:
        return np.float64(self.clean.std())

    @property
    def grid(self) -> Grid:
        """The case's, from which this scan's own header may differ in its last digits."""
        return self.case.grid

    @property
    def box(self) -> Box:
        return self.case.brain.box

    def values(self, box: Box) -> Array:
        return replace(self.scan, stored=self.scan.stored[box]).values()

    def in_brain(self, crop: Array) -> Array:
        """From the voxels of the brain's box."""
        return voxels_in(crop, self.case.brain.values).astype(np.float64, copy=False)

    def drawn(self, key: object, draw: Callable[[], Array]) -> Array:
        """`in_brain(draw())`, which is kept while the levels of one kind scale it."""
        if key not in self.draws:
            self.draws[key] = self.in_brain(draw())
        return self.draws[key]
