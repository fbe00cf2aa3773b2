"""One function for each of `schemas.conditions.CORRUPTION_KINDS` of scans, and then their parts.

Each takes a channel, the level and the seed of the draw, and returns the foreground's new values.
With None, that channel stays as it is. A seed gives the same pattern at every site.
In a scan of one slice, each stays in its plane.
"""

import itertools
import math
import threading
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
from scipy import fft, ndimage

from segrely.core.image.boxes import Box, Crop, bounding_box, widened
from segrely.core.image.volume import Array, Grid, Mask, Spacing, flat_axis_of
from segrely.core.runtime.seeds import random_stream
from segrely.prep.corruptions.channel import Channel, per_value
from segrely.schemas.conditions import PER_CASE_DRAWS, SHARED_DRAWS

BLUR_REACH_SIGMAS = 4.0
# In cycles per mm from front to back: where each band of k-space starts that sees a moved head.
MOTION_BANDS = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4)
_GHOSTS = 3


Corruption = Callable[[Channel, float, int], Array | None]

CORRUPTIONS: dict[str, Corruption] = {}

_SPIKE_WAVELENGTHS_MM = (8.0, 24.0)
_POWERS = [powers for powers in itertools.product(range(4), repeat=3) if sum(powers) <= 3]
# The field is scaled on a lattice of its own, so that it is the same on every grid. Version 2
# does that for each case, on fewer points: they find the peak to 2% in a fourteenth of the time.
_LATTICE_POINTS = {SHARED_DRAWS: 129, PER_CASE_DRAWS: 65}
_noise_lock = threading.Lock()


def corruption(function: Corruption) -> Corruption:
    """Register a function as the corruption of its name."""
    CORRUPTIONS[function.__name__] = function
    return function


@corruption
def noise(channel: Channel, level: float, seed: int) -> Array:
    """Add Gaussian noise of `level` SDs."""
    return channel.clean + level * channel.spread * noise_of(channel, seed)


@corruption
def bias(channel: Channel, level: float, seed: int) -> Array:
    """Multiply by a smooth field whose gain swings by up to `level`."""
    return channel.clean * (1 + level * field_of(channel, seed))


@corruption
def blur(channel: Channel, level: float, seed: int) -> Array:
    """Blur with a Gaussian whose σ is `level` voxels."""
    sigmas = [level * (axis != channel.grid.flat_axis) for axis in (2, 1, 0)]
    if channel.task.is_skull_stripped:
        crop, brain = channel.values(channel.box), channel.case.foreground.values
        return channel.in_foreground(_blurred(crop, sigmas, brain))
    # The outermost voxels are taken to go on.
    options = {"output": np.float64, "mode": "nearest", "truncate": BLUR_REACH_SIGMAS}
    smooth = partial(ndimage.gaussian_filter, sigma=sigmas, **options)
    return _within_scan(channel, level * BLUR_REACH_SIGMAS, lambda crop: smooth(crop.T).T)


@corruption
def gamma(channel: Channel, level: float, seed: int) -> Array:
    """Raise the values, scaled to their range, to the power `level`."""
    values = channel.clean
    low, span = channel.counted(values).min(), np.ptp(channel.counted(values))
    if not span:
        return values

    def curve(x: Array) -> Array:
        # Padding may lie below the darkest tissue.
        return np.asarray(np.minimum(x, low) + span * (np.maximum(x - low, 0) / span) ** level)

    return per_value(curve, values)


@corruption
def rician(channel: Channel, level: float, seed: int) -> Array:
    """Add noise of `level` SDs to both parts of a complex signal, and take its magnitude."""
    real = np.abs(channel.clean) + level * channel.spread * noise_of(channel, seed)
    imaginary = level * channel.spread * noise_of(channel, seed, imaginary=True)
    return np.where(channel.clean < 0, -1, 1) * np.hypot(real, imaginary)


@corruption
def motion(channel: Channel, level: float, seed: int) -> Array:
    """Move the patient by `level` mm between bands of k-space."""
    grid, count = channel.grid, len(channel.task.roles)
    shifts = level * _directions(seed, "motion", (count, len(MOTION_BANDS)), grid)[channel.number]
    axes = _phase_second(grid)
    spacing_mm = tuple(grid.spacing_mm[axis] for axis in axes)
    shaken = moved(channel.values(grid.box).transpose(axes), shifts[:, axes], spacing_mm)
    return channel.in_foreground(shaken.transpose(axes)[channel.box])


@corruption
def ghosting(channel: Channel, level: float, seed: int) -> Array:
    """Turn the share `level` of the signal into ghost images."""
    axes = _phase_second(channel.grid)
    lines = tuple(slice(None) if a == axes[1] else span for a, span in enumerate(channel.box))
    haunted = ghosted(channel.values(lines).transpose(axes), level)
    return channel.in_foreground(haunted[:, channel.box[axes[1]]].transpose(axes))


@corruption
def spike(channel: Channel, level: float, seed: int) -> Array:
    """Add the plane wave of one spike in k-space, with a root mean square of `level` SDs."""
    grid, count = channel.grid, channel.number + 1
    lowest, highest = zip(_SPIKE_WAVELENGTHS_MM, (0, 2 * np.pi), strict=True)
    waves = random_stream(seed, "spike waves").uniform(lowest, highest, (count, 2))
    wavelength_mm, phase = waves[-1]
    rates = 2 * np.pi / wavelength_mm * _directions(seed, "spike", (count,), grid)[-1]
    axes = zip(grid.shape, channel.box, grid.spacing_mm, rates, strict=True)
    i, j, k = ((np.arange(n)[part] - (n - 1) / 2) * step * rate for n, part, step, rate in axes)
    wave = np.sqrt(2) * np.cos(k[:, None, None] + (j[:, None] + i + phase))
    return channel.clean + level * channel.spread * channel.in_foreground(wave.T)


@corruption
def thick(channel: Channel, level: float, seed: int) -> Array:
    """Thicken the axial slices to `level` mm."""
    (i, j, k), step_mm = channel.box, channel.grid.spacing_mm[2]
    columns = thickened(channel.values((i, j, slice(None))), level, step_mm)
    return channel.in_foreground(columns[:, :, k])


@corruption
def misalign(channel: Channel, level: float, seed: int) -> Array | None:
    """Shift the contrast scan, or else the last one, by `level` mm against the others."""
    task, spacing = channel.task, channel.grid.spacing_mm
    if task.roles[channel.number] != (task.enhancing_role or task.roles[-1]):
        return None
    steps = (level * _directions(seed, "misalign", (), channel.grid) / spacing)[::-1]
    move = partial(ndimage.shift, shift=steps, output=np.float64, order=1)
    if task.is_skull_stripped:
        return channel.in_foreground(move(channel.values(channel.box).T, mode="grid-constant").T)
    return _within_scan(channel, level / min(spacing), lambda crop: move(crop.T, mode="nearest").T)


@corruption
def rangenoise(channel: Channel, level: float, seed: int) -> Array:
    """Add Gaussian noise whose SD is the share `level` of the values' range."""
    span = np.float64(np.ptp(channel.counted(channel.clean)))
    return channel.clean + level * span * noise_of(channel, seed)


@corruption
def missing(channel: Channel, level: float, seed: int) -> Array | None:
    """Empty the channel whose number, from 1, is `level`."""
    return np.zeros_like(channel.clean) if channel.number == level - 1 else None


def _phase_second(grid: Grid) -> list[int]:
    """The axes, with that of phase encoding second: front to back, or up a coronal slice."""
    return [0, 2, 1] if grid.flat_axis == 1 else [0, 1, 2]


def _blurred(crop: Array, sigmas: list[float], foreground: Mask) -> Array:
    """Blur a stripped scan's crop by σ along (k, j, i), exactly within the brain. All else is 0."""
    options = {"mode": "constant", "truncate": BLUR_REACH_SIGMAS}
    smooth: Array = ndimage.gaussian_filter(crop.T, sigmas[0], 0, np.float64, axes=0, **options).T
    reach = math.ceil(BLUR_REACH_SIGMAS * max(sigmas))
    # A third of the box lies beyond the reach of each slab's own part of the brain.
    for slab in (slice(start, start + 8) for start in range(0, crop.shape[2], 8)):
        part = smooth[:, :, slab][bounding_box(foreground[:, :, slab], margin=reach)].T
        ndimage.gaussian_filter(part, sigmas[1:], output=part, axes=(1, 2), **options)
    return smooth


def moved(values: Array, shifts_mm: Array, spacing_mm: Spacing) -> Array:
    """Acquire each of `MOTION_BANDS` with the patient translated by one row of `shifts_mm`."""
    spectrum = fft.rfftn(values.T)
    along_i = fft.rfftfreq(values.shape[0], spacing_mm[0])
    along_j, along_k = (fft.fftfreq(values.shape[axis], spacing_mm[axis]) for axis in (1, 2))
    bands = np.searchsorted(MOTION_BANDS, np.abs(along_j), side="right")
    for band, shift in enumerate(shifts_mm, start=1):
        lines = bands == band
        for axis, frequencies in ((2, along_i), (1, along_j[lines]), (0, along_k)):
            ramp = np.exp(-2j * np.pi * frequencies * shift[2 - axis]).astype(spectrum.dtype)
            spectrum[:, lines] *= ramp.reshape([-1 if each == axis else 1 for each in range(3)])
    return np.asarray(fft.irfftn(spectrum, values.T.shape)).T


def ghosted(values: Array, share: float) -> Array:
    """Move that share of the signal to copies spread evenly from front to back."""
    steps = (round(values.shape[1] * number / (_GHOSTS + 1)) for number in range(1, _GHOSTS + 1))
    copies = sum(np.roll(values, step, axis=1) for step in steps)
    return (1 - share) * values + share / _GHOSTS * copies


def thickened(values: Array, thickness_mm: float, step_mm: float) -> Array:
    """Average within axial slabs from the bottom, and interpolate linearly between them."""
    depth, slab = values.shape[2], thickness_mm / step_mm
    if slab <= 1:
        return values
    edges, slices = np.append(np.arange(0, depth - 1e-6, slab), depth), np.arange(depth)
    shares = np.clip(edges[:, None] - slices, 0, 1)
    weights = np.diff(shares, axis=0) / np.diff(edges)[:, None]
    slabs = [sum(row[k] * values[:, :, k] for k in np.flatnonzero(row)) for row in weights]
    places = np.interp(slices + 0.5, (edges[:-1] + edges[1:]) / 2, np.arange(len(slabs)))
    thick = np.empty(values.shape, order="F")
    for k, place in enumerate(places):
        below, above = slabs[int(place)], slabs[int(np.ceil(place))]
        thick[:, :, k] = below + (place % 1) * (above - below)
    return thick


def _within_scan(channel: Channel, reach: float, change: Callable[[Array], Array]) -> Array:
    """Change a widened box: a scan may end inside the body, so nothing beyond it counts as 0."""
    box = widened(channel.box, math.ceil(reach), channel.grid.shape)
    return channel.in_foreground(Crop.at(box, change(channel.values(box))).within(channel.box))


def field_of(channel: Channel, seed: int) -> Array:
    """Give the bias field at the foreground's voxels."""
    shape, version = channel.grid.shape, channel.corruptions_version
    return channel.drawn("bias", lambda: bias_field(seed, shape, channel.box, version))


def noise_of(channel: Channel, seed: int, *, imaginary: bool = False) -> Array:
    """Give unit noise. Its imaginary part is the next channel's, reversed, to save a draw."""
    number = channel.number

    def draw() -> Array:
        draws = unit_noise(seed, channel.grid.shape, len(channel.task.roles))
        whole = np.flip(draws[(number + 1) % len(draws)]) if imaginary else draws[number]
        return whole[channel.box]

    return channel.drawn((number, imaginary), draw)


def _directions(seed: int, kind: str, shape: tuple[int, ...], grid: Grid) -> Array:
    """Draw unit vectors in LPS axes, uniform on the sphere, or on the circle in one slice."""
    vectors = random_stream(seed, kind).standard_normal((*shape, 3))
    vectors *= np.arange(3) != grid.flat_axis
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


def unit_noise(seed: int, shape: tuple[int, ...], channels: int) -> list[Array]:
    """Draw N(0, 1) for each channel on the whole grid, in LPS order."""
    with _noise_lock:
        return _unit_noise(seed, shape, channels)


@lru_cache(maxsize=2)
def _unit_noise(seed: int, shape: tuple[int, ...], channels: int) -> list[Array]:
    random = random_stream(seed, "noise")
    in_ras_order = (random.standard_normal(shape) for _ in range(channels))
    return [np.asfortranarray(draw.astype(np.float32)[::-1, ::-1]) for draw in in_ras_order]


def bias_field(seed: int, shape: tuple[int, ...], box: Box, version: int) -> Array:
    """Draw the `box` of a smooth field from -1 to 1, in LPS order."""
    flat_axis = flat_axis_of(shape)
    left, posterior, superior = (a[s] for a, s in zip(_axes(shape, flat_axis), box, strict=True))
    coefficients = _bias_coefficients(seed, _LATTICE_POINTS[version], flat_axis)
    return np.clip(_cubic(coefficients, -left, -posterior, superior), -1, 1)


@lru_cache(maxsize=32)
def _bias_coefficients(seed: int, points: int, flat_axis: int | None) -> Array:
    """Draw from N(0, 1), then shift and scale to mean 0 and peak 1 in the unit ball or disc."""
    coefficients = random_stream(seed, "bias").standard_normal(len(_POWERS))
    axes, ball = _lattice(points, flat_axis)
    in_ball = _cubic(coefficients, *axes)[ball]
    coefficients[_POWERS.index((0, 0, 0))] -= in_ball.mean()
    coefficients /= np.abs(in_ball - in_ball.mean()).max()
    return coefficients


@lru_cache(maxsize=len(_LATTICE_POINTS))
def _lattice(points: int, flat_axis: int | None) -> tuple[list[Array], Mask]:
    """Its three axes, and which of its points lie within the unit ball."""
    axes = _axes((points,) * 3, flat_axis)
    x, y, z = np.ix_(*axes)
    return axes, x**2 + y**2 + z**2 <= 1


def _axes(shape: tuple[int, ...], flat_axis: int | None) -> list[Array]:
    """Each axis from -1 to 1. One slice lies at 0."""
    return [np.zeros(1) if a == flat_axis else np.linspace(-1, 1, n) for a, n in enumerate(shape)]


def _cubic(coefficients: Array, x: Array, y: Array, z: Array) -> Array:
    """Evaluate it by Horner's rule: only sums and products, which every machine rounds alike."""
    table = np.zeros((4, 4, 4))
    table[*zip(*_POWERS, strict=True)] = coefficients
    return np.asarray(np.polynomial.polynomial.polygrid3d(z, y, x, table.T)).T
