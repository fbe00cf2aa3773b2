"""What a corruption is given: one clean channel of a case."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from segrely.core.image.boxes import Box, Crop, voxels_in
from segrely.core.image.volume import Array, Volume


@dataclass(frozen=True, eq=False)
class Channel:
    """`scan` is on the whole grid in LPS order, and `number` is its place in `CHANNELS`."""

    scan: Volume
    number: int
    brain: Crop
    # The channels of a case share it.
    draws: dict[object, Array] = field(repr=False)

    @cached_property
    def clean(self) -> Array:
        """The brain's values."""
        stored = voxels_in(self.scan.stored[self.brain.box], self.brain.values)
        return replace(self.scan, stored=stored).values().astype(np.float64)

    @cached_property
    def spread(self) -> np.float64:
        return np.float64(self.clean.std())

    def values(self, box: Box) -> Array:
        return replace(self.scan, stored=self.scan.stored[box]).values()

    def in_brain(self, crop: Array) -> Array:
        """From the voxels of the brain's box."""
        return voxels_in(crop, self.brain.values).astype(np.float64, copy=False)

    def drawn(self, key: object, draw: Callable[[], Array]) -> Array:
        """`in_brain(draw())`, which is kept while the levels of one kind scale it."""
        if key not in self.draws:
            self.draws[key] = self.in_brain(draw())
        return self.draws[key]
