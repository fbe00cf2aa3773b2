"""What a corruption is given: one clean channel of a case."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from segrely.core.image.boxes import Box, voxels_in
from segrely.core.image.brain import CroppedScans
from segrely.core.image.volume import Array, Grid, Volume
from segrely.core.task.task import CT, Task
from segrely.schemas.conditions import CT_SPREAD_HU


@dataclass(frozen=True, eq=False)
class Channel:
    """`scan` is on the whole grid in LPS order, and `number` is its place in the task."""

    scan: Volume
    number: int
    case: CroppedScans
    task: Task
    corruptions_version: int
    # The channels of a case share it.
    draws: dict[object, Array] = field(repr=False)
    may_have_floor: bool = True

    @property
    def is_ct(self) -> bool:
        return self.task.channels[self.number].kind == CT

    @cached_property
    def floor(self) -> float:
        """The value of no signal. Corruptions are given the values above it."""
        values = self.case.channels[self.number].values()
        has_floor = self.may_have_floor and not self.is_ct and is_centred(values)
        return float(values.min()) if has_floor else 0.0

    @cached_property
    def clean(self) -> Array:
        """The brain's values."""
        return self.case.channels[self.number].values().astype(np.float64) - self.floor

    @cached_property
    def spread(self) -> np.float64:
        return np.float64(CT_SPREAD_HU if self.is_ct else self.clean.std())

    @property
    def grid(self) -> Grid:
        """The case's, from which this scan's own header may differ in its last digits."""
        return self.case.grid

    @property
    def box(self) -> Box:
        return self.case.brain.box

    def values(self, box: Box) -> Array:
        values = replace(self.scan, stored=self.scan.stored[box]).values()
        if self.floor:
            whole = tuple(
                slice(*span.indices(n)[:2]) for span, n in zip(box, self.grid.shape, strict=True)
            )
            return values - np.float32(self.floor) * self.case.brain.within(whole)
        return values

    def in_brain(self, crop: Array) -> Array:
        """From the voxels of the brain's box."""
        return voxels_in(crop, self.case.brain.values).astype(np.float64, copy=False)

    def drawn(self, key: object, draw: Callable[[], Array]) -> Array:
        """`in_brain(draw())`, which is kept while the levels of one kind scale it."""
        if key not in self.draws:
            self.draws[key] = self.in_brain(draw())
        return self.draws[key]


def is_centred(values: Array) -> bool:
    """Whether a brain's values are z-scores. A magnitude's mean is about two SDs, or more."""
    # The squares of a damaged scan's values overflow float32.
    return bool(values.min() < 0 and values.mean(dtype=float) < 0.5 * values.std(dtype=float))
