"""What a corruption is given: one clean channel of a case."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from isal import isal_zlib

from segrely.core.image.boxes import Box, blocks, voxels_in
from segrely.core.image.foreground import AIR_HU, CroppedScans, is_fill, is_measured
from segrely.core.image.volume import Array, Grid, Mask, Spacing, Volume
from segrely.core.runtime.seeds import random_stream
from segrely.core.task.task import CT, MR, Task
from segrely.schemas.conditions import CT_SPREAD_HU, PER_CASE_DRAWS, SHARED_DRAWS

_ALL = slice(None)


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
    def kind(self) -> str:
        return self.task.channels[self.number].kind

    @cached_property
    def measured(self) -> Mask | slice:
        """Index the brain's values that are no padding. Skull-stripped scans have none."""
        if self.task.is_skull_stripped:
            return _ALL
        measured = is_measured(self.scan, is_ct=self.kind == CT)[self.box]
        inside = voxels_in(measured, self.case.foreground.values)
        return inside if inside.any() and not inside.all() else _ALL

    @property
    def has_padding(self) -> bool:
        return not isinstance(self.measured, slice)

    @cached_property
    def fill(self) -> Mask | None:
        """The brain's voxels that hold a scanner's fill value, which no corruption alters."""
        if self.corruptions_version == SHARED_DRAWS or not self.has_padding:
            return None
        fill = is_fill(self.stored_values(), is_ct=self.kind == CT)
        return fill if fill.any() else None

    def counted(self, values: Array) -> Array:
        """Those of the brain's values that a corruption takes its scale from."""
        return values if self.corruptions_version == SHARED_DRAWS else values[self.measured]

    def stored_values(self) -> Array:
        """The brain's values, as the file has them."""
        return self.case.channels[self.number].values()

    @cached_property
    def floor(self) -> float:
        """The value of no signal. Corruptions are given the values above it."""
        values = self.counted(self.stored_values())
        has_floor = self.may_have_floor and self.kind == MR and is_centred(values)
        return float(values.min()) if has_floor else 0.0

    @cached_property
    def clean(self) -> Array:
        """The brain's values, with no signal in place of fill."""
        values = self.stored_values().astype(np.float64) - self.floor
        return values if self.fill is None else np.where(self.fill, self._no_signal, values)

    @cached_property
    def spread(self) -> np.float64:
        return np.float64(CT_SPREAD_HU if self.kind == CT else self.counted(self.clean).std())

    @property
    def _no_signal(self) -> float:
        return AIR_HU if self.kind == CT else 0.0

    @property
    def grid(self) -> Grid:
        """The case's, from which this scan's own header may differ in its last digits."""
        return self.case.grid

    @property
    def box(self) -> Box:
        return self.case.foreground.box

    def values(self, box: Box) -> Array:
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
        """From the voxels of the brain's box."""
        return voxels_in(crop, self.case.foreground.values).astype(np.float64, copy=False)

    def drawn(self, key: object, draw: Callable[[], Array]) -> Array:
        """`in_brain(draw())`, which is kept while the levels of one kind scale it."""
        if key not in self.draws:
            self.draws[key] = self.in_foreground(draw())
        return self.draws[key]


def is_centred(values: Array) -> bool:
    """Whether a brain's values are z-scores. A magnitude's mean is about two SDs, or more."""
    # The squares of a damaged scan's values overflow float32.
    return bool(values.min() < 0 and values.mean(dtype=float) < 0.5 * values.std(dtype=float))


# MERGED draws:
# The random draws behind the corruptions. A seed gives the same pattern at every site.

SPIKE_WAVELENGTHS_MM = (8.0, 24.0)
_POWERS = [powers for powers in itertools.product(range(4), repeat=3) if sum(powers) <= 3]
# The field is scaled on a lattice of its own, so that it is the same on every grid. Version 2
# does that for each case, on fewer points: they find the peak to 2% in a fourteenth of the time.
_LATTICE_POINTS = {SHARED_DRAWS: 129, PER_CASE_DRAWS: 65}
_noise_lock = threading.Lock()


def draw_seed(seed: int, draw: int) -> int:
    """The seed of a condition's second or later draw."""
    return seed if draw == 1 else int(random_stream(seed, f"draw {draw}").randint(2**31))


def content_key(case: CroppedScans) -> int:
    """A CRC-32 of the clean brain's values in LPS order, which is blind to how files store them."""
    key = 0
    for channel in case.channels:
        # The sum turns -0, which no file of integers can hold, into 0.
        values = (channel.values() + np.float32(0)).astype("<f4", copy=False)
        key = isal_zlib.crc32(values.data, key)
    return key


def case_seed(seed: int, key: int) -> int:
    """The seed of one case's own draw, from that of the draw and the case's `content_key`."""
    return int(random_stream(seed, f"case {key}").randint(2**31))


def directions(seed: int, kind: str, shape: tuple[int, ...]) -> Array:
    """Unit vectors in LPS axes, uniform on the sphere."""
    vectors = random_stream(seed, kind).standard_normal((*shape, 3))
    unit: Array = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    return unit


def stripes(seed: int, channel: int, shape: tuple[int, ...], box: Box, spacing: Spacing) -> Array:
    """The `box` of what one spike in k-space gives: a plane wave, with a mean square of 1."""
    wavelength_mm, phase = random_stream(seed, "spike waves").uniform(
        (SPIKE_WAVELENGTHS_MM[0], 0), (SPIKE_WAVELENGTHS_MM[1], 2 * np.pi), (channel + 1, 2)
    )[channel]
    rates = 2 * np.pi / wavelength_mm * directions(seed, "spike", (channel + 1,))[channel]
    i, j, k = (
        (np.arange(length)[part] - (length - 1) / 2) * step * rate
        for length, part, step, rate in zip(shape, box, spacing, rates, strict=True)
    )
    wave: Array = np.sqrt(2) * np.cos(k[:, None, None] + (j[:, None] + i + phase))
    return wave.T


def unit_noise(seed: int, shape: tuple[int, ...], channels: int) -> list[Array]:
    """Per channel, N(0, 1) on the whole grid, in LPS order."""
    with _noise_lock:
        return _unit_noise(seed, shape, channels)


@lru_cache(maxsize=2)
def _unit_noise(seed: int, shape: tuple[int, ...], channels: int) -> list[Array]:
    random = random_stream(seed, "noise")
    in_ras_order = (random.standard_normal(shape) for _ in range(channels))
    return [np.asfortranarray(draw.astype(np.float32)[::-1, ::-1]) for draw in in_ras_order]


def bias_field(seed: int, shape: tuple[int, ...], box: Box, version: int) -> Array:
    """The `box` of a smooth field from -1 to 1, in LPS order."""
    left, posterior, superior = (
        np.linspace(-1, 1, length)[part] for length, part in zip(shape, box, strict=True)
    )
    coefficients = _bias_coefficients(seed, _LATTICE_POINTS[version])
    return np.clip(_cubic(coefficients, -left, -posterior, superior), -1, 1)


@lru_cache(maxsize=32)
def _bias_coefficients(seed: int, points: int) -> Array:
    """N(0, 1), then shifted and scaled to mean 0 and peak 1 within the unit ball."""
    coefficients = random_stream(seed, "bias").standard_normal(len(_POWERS))
    axis, ball = _lattice(points)
    in_ball = _cubic(coefficients, axis, axis, axis)[ball]
    coefficients[_POWERS.index((0, 0, 0))] -= in_ball.mean()
    coefficients /= np.abs(in_ball - in_ball.mean()).max()
    return coefficients


@lru_cache(maxsize=len(_LATTICE_POINTS))
def _lattice(points: int) -> tuple[Array, Mask]:
    """One of its three axes, and which of its points lie within the unit ball."""
    axis = np.linspace(-1, 1, points)
    x, y, z = np.ix_(axis, axis, axis)
    return axis, x**2 + y**2 + z**2 <= 1


def _cubic(coefficients: Array, x: Array, y: Array, z: Array) -> Array:
    """Horner's rule uses only sums and products, which every machine rounds alike."""
    table = np.zeros((4, 4, 4))
    table[*zip(*_POWERS, strict=True)] = coefficients
    field: Array = np.polynomial.polynomial.polygrid3d(z, y, x, table.T)
    return field.T


# MERGED storage:
# The rounding that files apply. In-memory runs apply it too, and so give the same numbers.


def round_intensities(values: Array) -> tuple[Array, float]:
    """A vector as int16 and a slope. Only zero becomes zero, so the brain mask survives."""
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
    """`function(values)` of a vector. Scans mostly hold a few whole numbers, each many times."""
    low, high = values.min(), values.max()
    if high - low < values.size / 4:
        steps = np.subtract(values, low, dtype=np.float64)
        if ((places := steps.astype(np.intp)) == steps).all() and low == np.rint(low):
            return np.asarray(function(np.arange(float(low), float(high) + 1)).take(places))
    return np.asarray(function(values))
