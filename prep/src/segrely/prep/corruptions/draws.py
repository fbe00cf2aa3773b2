"""The random draws behind the corruptions. A seed gives the same pattern at every site."""

import itertools
import threading
from functools import lru_cache

import numpy as np
from isal import isal_zlib

from segrely.core.image.boxes import Box
from segrely.core.image.brain import CroppedScans
from segrely.core.image.volume import Array, Mask, Spacing
from segrely.core.runtime.seeds import random_stream
from segrely.schemas.conditions import PER_CASE_DRAWS, SHARED_DRAWS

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
