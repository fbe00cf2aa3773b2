"""Packing the viewer's smooth volumes, its scans and maps, as finely as their room allows."""

import gzip
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from segrely.core.image.boxes import Crop
from segrely.core.image.nifti import packed
from segrely.core.image.volume import Array, Grid, Spacing, Volume


class Grain(NamedTuple):
    """Values are multiples of `unit`, at every `stride`-th voxel along each axis."""

    unit: int = 1
    stride: int = 1


def packed_bytes(values: Array, spacing_mm: Spacing = (1, 1, 1)) -> Array:
    """A `.nii.gz` file without the grid's tilt, so that the planes are those of the voxels."""
    grid = Grid(values.shape, np.diag([*np.multiply(spacing_mm, (-1, -1, 1)), 1]), spacing_mm)
    return np.frombuffer(packed(Volume(values.astype(np.uint8, copy=False), grid)), np.uint8)


def unpacked_bytes(file: Array, shape: Sequence[int]) -> Array:
    voxels = np.frombuffer(gzip.decompress(file.data), np.uint8)
    return voxels[-math.prod(shape) :].reshape(shape, order="F")


def thinned(values: Array, stride: int) -> Array:
    return np.asfortranarray(values[::stride, ::stride, ::stride])


def packed_smooth(values: Array, grain: Grain) -> Array:
    """As differences along the first two axes, modulo 256, which take a third less room."""
    half = grain.unit // 2
    units = (np.minimum(thinned(values, grain.stride), 255 - half) + half) // grain.unit
    for axis in (0, 1):
        units = np.diff(units, axis=axis, prepend=np.uint8(0))
    return packed_bytes(units)


def unpacked_smooth(file: Array, shape: Sequence[int], grain: Grain) -> Array:
    """Each voxel takes the value of the nearest that was kept. `viewer.js` does the same."""
    kept = [math.ceil(length / grain.stride) for length in shape]
    units = unpacked_bytes(file, kept).cumsum(0, np.uint8).cumsum(1, np.uint8)
    for axis, length in enumerate(shape):
        nearest = (np.arange(length) + (grain.stride - 1) // 2) // grain.stride
        units = units.take(nearest, axis, mode="clip")
    return np.asarray(units * np.uint8(grain.unit))


def fitted(
    volumes: Sequence[Crop], shape: Sequence[int], step: int, rooms: Mapping[Grain, float]
) -> tuple[Grain, list[Array]]:
    """Pack every `step`-th voxel of all `volumes` at the first grain that fits in its room.

    After the last, the stride grows.
    """
    box, ((grain, room), *coarser) = tuple(slice(0, length) for length in shape), rooms.items()
    files: list[Array] = []
    for volume in volumes:
        files.append(packed_smooth(volume.within(box)[::step, ::step, ::step], grain))
        # The volumes are alike, so the first few tell when the rest is not worth packing.
        expected = sum(file.size for file in files) * max(0.8 * len(volumes) / len(files), 1)
        if expected > room and step * grain.stride < max(shape):
            wider = grain._replace(stride=math.ceil(grain.stride * 1.3))
            return fitted(volumes, shape, step, dict(coarser) or {wider: room})
    return grain, files
