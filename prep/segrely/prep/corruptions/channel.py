"""One clean channel of a case, as a corruption is given it, and work on its vector of values."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from segrely.core.image.boxes import Box, blocks, voxels_in
from segrely.core.image.foreground import AIR_HU, CroppedScans, is_fill, is_measured
from segrely.core.image.volume import Array, Grid, Mask, Volume
from segrely.core.task.task import CT, MR, Task
from segrely.schemas.conditions import CT_SPREAD_HU, SHARED_DRAWS

_ALL = slice(None)


@dataclass(frozen=True, eq=False)
class Channel:
    """A clean scan on the whole grid in LPS order. `number` is its place in the task."""

    scan: Volume
    number: int
    case: CroppedScans
    task: Task
    corruptions_version: int
    # The channels of a case share it.
    draws: dict[object, Array] = field(repr=False)
    may_have_floor: bool = True

    @property
    def kind(self) -> str:
        """Whether it is MR, CT or PET."""
        return self.task.channels[self.number].kind

    @cached_property
    def measured(self) -> Mask | slice:
        """An index of the foreground's values that are no padding. Stripped scans have none."""
        if self.task.is_skull_stripped:
            return _ALL
        measured = is_measured(self.scan, is_ct=self.kind == CT)[self.box]
        inside = voxels_in(measured, self.case.foreground.values)
        return inside if inside.any() and not inside.all() else _ALL

    @property
    def has_padding(self) -> bool:
        """Whether some of the foreground was not measured."""
        return not isinstance(self.measured, slice)

    @cached_property
    def fill(self) -> Mask | None:
        """The foreground's voxels that hold a scanner's fill value, which no corruption alters."""
        if self.corruptions_version == SHARED_DRAWS or not self.has_padding:
            return None
        fill = is_fill(self.stored_values(), is_ct=self.kind == CT)
        return fill if fill.any() else None

    def counted(self, values: Array) -> Array:
        """Pick those of the foreground's values that a corruption takes its scale from."""
        return values if self.corruptions_version == SHARED_DRAWS else values[self.measured]

    def stored_values(self) -> Array:
        """Give the foreground's values, as the file has them."""
        return self.case.channels[self.number].values()

    @cached_property
    def floor(self) -> float:
        """The value of no signal. Corruptions are given the values above it."""
        values = self.counted(self.stored_values())
        has_floor = self.may_have_floor and self.kind == MR and is_centred(values)
        return float(values.min()) if has_floor else 0.0

    @cached_property
    def clean(self) -> Array:
        """The foreground's values above the floor, with no signal in place of fill."""
        values = self.stored_values().astype(np.float64) - self.floor
        return values if self.fill is None else np.where(self.fill, self._no_signal, values)

    @cached_property
    def spread(self) -> np.float64:
        """The unit of added noise: the values' SD, or for CT a fixed stand-in."""
        return np.float64(CT_SPREAD_HU if self.kind == CT else self.counted(self.clean).std())

    @property
    def _no_signal(self) -> float:
        return AIR_HU if self.kind == CT else 0.0

    @property
    def grid(self) -> Grid:
        """The case's grid, from which this scan's own header may differ in its last digits."""
        return self.case.grid

    @property
    def box(self) -> Box:
        """The box around the foreground."""
        return self.case.foreground.box

    def values(self, box: Box) -> Array:
        """Give the voxels of any box, with the floor and the fill treated as in `clean`."""
        values = replace(self.scan, stored=self.scan.stored[box]).values()
        whole = tuple(
            slice(*span.indices(n)[:2]) for span, n in zip(box, self.grid.shape, strict=True)
        )
        if self.floor:
            values = values - np.float32(self.floor) * self.case.foreground.within(whole)
        if self.fill is not None:
            fill = self.case.crop(self.fill).within(whole)
            values = np.where(fill, np.float32(self._no_signal), values)
        return values

    def in_foreground(self, crop: Array) -> Array:
        """Pick the foreground's values from the voxels of its box."""
        return voxels_in(crop, self.case.foreground.values).astype(np.float64, copy=False)

    def drawn(self, key: object, draw: Callable[[], Array]) -> Array:
        """Give `in_foreground(draw())`, which is kept while the levels of one kind scale it."""
        if key not in self.draws:
            self.draws[key] = self.in_foreground(draw())
        return self.draws[key]


def is_centred(values: Array) -> bool:
    """Whether a foreground's values are z-scores. A magnitude's mean is about two SDs, or more."""
    # The squares of a damaged scan's values overflow float32.
    return bool(values.min() < 0 and values.mean(dtype=float) < 0.5 * values.std(dtype=float))


def round_intensities(values: Array) -> tuple[Array, float]:
    """Round a vector to int16 and a slope, as files do. Only 0 becomes 0, so the mask survives."""
    peak = float(max(values.max(), -values.min()))
    slope = float(np.float32(peak / np.iinfo(np.int16).max)) or 1.0
    steps = np.empty(values.size, np.int16)
    for block in blocks(values.size):
        scaled = values[block] / slope
        steps[block] = np.rint(scaled, out=scaled)
    vanished = np.flatnonzero(steps == 0)
    steps[vanished] = np.sign(values[vanished])
    return steps, slope


def per_value(function: Callable[[Array], Any], values: Array) -> Array:
    """Apply a function to a vector. Scans mostly hold a few whole numbers, each many times."""
    low, high = values.min(), values.max()
    if high - low < values.size / 4:
        steps = np.subtract(values, low, dtype=np.float64)
        if ((places := steps.astype(np.intp)) == steps).all() and low == np.rint(low):
            return np.asarray(function(np.arange(float(low), float(high) + 1)).take(places))
    return np.asarray(function(values))
