"""One function for each of `schemas.conditions.CORRUPTION_KINDS`.

It takes a channel, the level and the seed of the draw, and returns the brain's new values. With
None, that channel stays as it is.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import fft, ndimage

from segrely.core.image.boxes import Crop, bounding_box, widened
from segrely.core.image.volume import Array, Mask, Spacing
from segrely.prep.corruptions.channel import (
    Channel,
    bias_field,
    directions,
    per_value,
    stripes,
    unit_noise,
)

# MERGED artefacts:
# Corruptions that move signal between voxels. Each takes one whole channel in LPS order.

BLUR_TRUNCATION_SIGMAS = 4.0
# In cycles per mm from front to back: where each band of k-space starts that sees a moved head.
MOTION_BANDS = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4)
GHOSTS = 3


def blurred(crop: Array, sigma_voxels: float, foreground: Mask) -> Array:
    """It is right within the brain. All beyond that is zero, as on the whole grid."""
    options = {"sigma": sigma_voxels, "mode": "constant", "truncate": BLUR_TRUNCATION_SIGMAS}
    smooth: Array = ndimage.gaussian_filter(crop.T, output=np.float64, axes=0, **options).T
    reach = math.ceil(BLUR_TRUNCATION_SIGMAS * sigma_voxels)
    # A third of the box lies beyond the reach of each slab's own part of the brain.
    for slab in (slice(start, start + 8) for start in range(0, crop.shape[2], 8)):
        part = smooth[:, :, slab][bounding_box(foreground[:, :, slab], margin=reach)].T
        ndimage.gaussian_filter(part, output=part, axes=(1, 2), **options)
    return smooth


def blurred_to_edges(crop: Array, sigma_voxels: float) -> Array:
    """The outermost voxels are taken to go on."""
    options = {"mode": "nearest", "truncate": BLUR_TRUNCATION_SIGMAS}
    return np.asarray(ndimage.gaussian_filter(crop.T, sigma_voxels, output=np.float64, **options).T)


def blur_weights(sigma_voxels: float) -> Array:
    """Those of `blurred`, along one axis."""
    reach = int(BLUR_TRUNCATION_SIGMAS * sigma_voxels + 0.5)
    weights: Array = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma_voxels) ** 2)
    return np.asarray(weights / weights.sum())


def moved(values: Array, shifts_mm: Array, spacing_mm: Spacing) -> Array:
    """Each of `MOTION_BANDS` is acquired with the head translated by one row of `shifts_mm`."""
    spectrum = fft.rfftn(values.T)
    along_i = fft.rfftfreq(values.shape[0], spacing_mm[0])
    along_j, along_k = (fft.fftfreq(values.shape[axis], spacing_mm[axis]) for axis in (1, 2))
    bands = np.searchsorted(MOTION_BANDS, np.abs(along_j), side="right")
    for band, shift in enumerate(shifts_mm, start=1):
        lines = bands == band
        for axis, frequencies in ((2, along_i), (1, along_j[lines]), (0, along_k)):
            ramp = np.exp(-2j * np.pi * frequencies * shift[2 - axis]).astype(spectrum.dtype)
            spectrum[:, lines] *= ramp.reshape([-1 if each == axis else 1 for each in range(3)])
    image: Array = fft.irfftn(spectrum, values.T.shape)
    return image.T


def ghosted(values: Array, share: float) -> Array:
    """That share of the signal goes to copies spread evenly from front to back."""
    steps = (round(values.shape[1] * number / (GHOSTS + 1)) for number in range(1, GHOSTS + 1))
    copies = sum(np.roll(values, step, axis=1) for step in steps)
    return (1 - share) * values + share / GHOSTS * copies


def thickened(values: Array, thickness_mm: float, step_mm: float) -> Array:
    """Averaged within axial slabs from the bottom, and interpolated linearly between them."""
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


def translated(
    crop: Array, shift_mm: Array, spacing_mm: Spacing, mode: str = "grid-constant"
) -> Array:
    """By linear interpolation, and by default with zeros beyond the crop."""
    shifted: Array = ndimage.shift(
        crop.T, (shift_mm / spacing_mm)[::-1], np.float64, order=1, mode=mode
    )
    return shifted.T


Corruption = Callable[[Channel, float, int], Array | None]

CORRUPTIONS: dict[str, Corruption] = {}


def corruption(function: Corruption) -> Corruption:
    CORRUPTIONS[function.__name__] = function
    return function


@corruption
def noise(channel: Channel, level: float, seed: int) -> Array:
    return channel.clean + level * channel.spread * _noise_of(channel, seed)


@corruption
def bias(channel: Channel, level: float, seed: int) -> Array:
    return channel.clean * (1 + level * field_of(channel, seed))


@corruption
def blur(channel: Channel, level: float, seed: int) -> Array:
    if channel.task.is_skull_stripped:
        return channel.in_foreground(
            blurred(channel.values(channel.box), level, channel.case.foreground.values)
        )
    return _within_scan(
        channel,
        level * BLUR_TRUNCATION_SIGMAS,
        partial(blurred_to_edges, sigma_voxels=level),
    )


@corruption
def gamma(channel: Channel, level: float, seed: int) -> Array:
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
    real = np.abs(channel.clean) + level * channel.spread * _noise_of(channel, seed)
    imaginary = level * channel.spread * _noise_of(channel, seed, imaginary=True)
    return np.where(channel.clean < 0, -1, 1) * np.hypot(real, imaginary)


@corruption
def motion(channel: Channel, level: float, seed: int) -> Array:
    shifts = level * directions(seed, "motion", (len(channel.task.roles), len(MOTION_BANDS)))
    shaken = moved(
        channel.values(channel.grid.box), shifts[channel.number], channel.grid.spacing_mm
    )
    return channel.in_foreground(shaken[channel.box])


@corruption
def ghosting(channel: Channel, level: float, seed: int) -> Array:
    i, j, k = channel.box
    return channel.in_foreground(ghosted(channel.values((i, slice(None), k)), level)[:, j])


@corruption
def spike(channel: Channel, level: float, seed: int) -> Array:
    grid = channel.grid
    wave = stripes(seed, channel.number, grid.shape, channel.box, grid.spacing_mm)
    return channel.clean + level * channel.spread * channel.in_foreground(wave)


@corruption
def thick(channel: Channel, level: float, seed: int) -> Array:
    (i, j, k), step_mm = channel.box, channel.grid.spacing_mm[2]
    columns = thickened(channel.values((i, j, slice(None))), level, step_mm)
    return channel.in_foreground(columns[:, :, k])


@corruption
def misalign(channel: Channel, level: float, seed: int) -> Array | None:
    task, spacing = channel.task, channel.grid.spacing_mm
    if task.roles[channel.number] != (task.enhancing_role or task.roles[-1]):
        return None
    shift = level * directions(seed, "misalign", ())
    if task.is_skull_stripped:
        return channel.in_foreground(translated(channel.values(channel.box), shift, spacing))
    move = partial(translated, shift_mm=shift, spacing_mm=spacing, mode="nearest")
    return _within_scan(channel, level / min(spacing), move)


@corruption
def rangenoise(channel: Channel, level: float, seed: int) -> Array:
    span = np.float64(np.ptp(channel.counted(channel.clean)))
    return channel.clean + level * span * _noise_of(channel, seed)


@corruption
def missing(channel: Channel, level: float, seed: int) -> Array | None:
    return np.zeros_like(channel.clean) if channel.number == level - 1 else None


def _within_scan(channel: Channel, reach: float, change: Callable[[Array], Array]) -> Array:
    """A scan may end inside the body, so nothing beyond its edge may be taken for 0."""
    box = widened(channel.box, math.ceil(reach), channel.grid.shape)
    return channel.in_foreground(Crop.at(box, change(channel.values(box))).within(channel.box))


def field_of(channel: Channel, seed: int) -> Array:
    shape, version = channel.grid.shape, channel.corruptions_version
    return channel.drawn("bias", lambda: bias_field(seed, shape, channel.box, version))


def _noise_of(channel: Channel, seed: int, *, imaginary: bool = False) -> Array:
    """The imaginary part is the next channel's draw, reversed, which saves holding a second."""

    def draw() -> Array:
        draws, number = (
            unit_noise(seed, channel.grid.shape, len(channel.task.roles)),
            channel.number,
        )
        whole = np.flip(draws[(number + 1) % len(draws)]) if imaginary else draws[number]
        return whole[channel.box]

    return channel.drawn((channel.number, imaginary), draw)
