"""One function for each of `schemas.conditions.KINDS`.

It takes a channel, the level and the seed of the draw, and returns the brain's new values. With
None, that channel stays as it is.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from segrely.core.image.boxes import Crop, widened
from segrely.core.image.storage import per_value
from segrely.core.image.volume import Array
from segrely.prep.corruptions import artefacts
from segrely.prep.corruptions.channel import Channel
from segrely.prep.corruptions.draws import bias_field, directions, stripes, unit_noise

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
        return channel.in_brain(
            artefacts.blurred(channel.values(channel.box), level, channel.case.brain.values)
        )
    return _within_scan(
        channel,
        level * artefacts.BLUR_TRUNCATION_SIGMAS,
        partial(artefacts.blurred_to_edges, sigma_voxels=level),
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
    shifts = level * directions(
        seed, "motion", (len(channel.task.roles), len(artefacts.MOTION_BANDS))
    )
    moved = artefacts.moved(
        channel.values(channel.grid.box), shifts[channel.number], channel.grid.spacing_mm
    )
    return channel.in_brain(moved[channel.box])


@corruption
def ghosting(channel: Channel, level: float, seed: int) -> Array:
    i, j, k = channel.box
    return channel.in_brain(artefacts.ghosted(channel.values((i, slice(None), k)), level)[:, j])


@corruption
def spike(channel: Channel, level: float, seed: int) -> Array:
    grid = channel.grid
    wave = stripes(seed, channel.number, grid.shape, channel.box, grid.spacing_mm)
    return channel.clean + level * channel.spread * channel.in_brain(wave)


@corruption
def thick(channel: Channel, level: float, seed: int) -> Array:
    (i, j, k), step_mm = channel.box, channel.grid.spacing_mm[2]
    columns = artefacts.thickened(channel.values((i, j, slice(None))), level, step_mm)
    return channel.in_brain(columns[:, :, k])


@corruption
def misalign(channel: Channel, level: float, seed: int) -> Array | None:
    task, spacing = channel.task, channel.grid.spacing_mm
    if task.roles[channel.number] != (task.enhancing_role or task.roles[-1]):
        return None
    shift = level * directions(seed, "misalign", ())
    if task.is_skull_stripped:
        return channel.in_brain(artefacts.translated(channel.values(channel.box), shift, spacing))
    move = partial(artefacts.translated, shift_mm=shift, spacing_mm=spacing, mode="nearest")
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
    return channel.in_brain(Crop.at(box, change(channel.values(box))).within(channel.box))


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
