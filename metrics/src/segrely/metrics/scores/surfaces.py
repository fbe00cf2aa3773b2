"""The two kinds of surface, as points with weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from segrely.core.image.boxes import Crop, unravelled
from segrely.core.image.volume import Array, Mask, Spacing
from segrely.metrics.scores.components import Components
from segrely.metrics.scores.far_field import FarField
from segrely.metrics.scores.surface_elements import element_areas

# For each corner code, the step from the corner to one of the mask's voxels there, as (k, j, i).
_TO_A_VOXEL = np.array(
    [[-(max(code.bit_length() - 1, 0) >> axis & 1) for code in range(256)] for axis in range(3)],
    np.int32,
)


@dataclass(frozen=True, eq=False)
class Surface:
    """`points` is (3, n), as (k, j, i) on the grid: the order of a NIfTI file's memory."""

    points: Array
    weights: Array
    # Of surface elements only.
    codes: Array | None = None
    # Set where the voxels are cubes, and many other surfaces within this mask will be measured.
    asked_within: Crop | None = None

    @cached_property
    def field(self) -> Crop | None:
        """The squared steps to this surface. It costs as much as searching for about eight."""
        if (area := self.asked_within) is None:
            return None
        return FarField(self.points, (1.0,) * 3, max(span.stop for span in area.box)).field(area)

    def voxels(self) -> Array:
        """A voxel of the mask at each point. All voxels at a point are of one component."""
        if self.codes is None:
            return self.points
        voxels: Array = self.points + _TO_A_VOXEL.take(self.codes, axis=1)
        return voxels

    def part(self, indices: Array) -> "Surface":
        if indices.size == self.weights.size:
            return self
        # A field for each of many small lesions would not pay.
        area = self.asked_within if 4 * indices.size > self.weights.size else None
        return Surface(self.points.take(indices, axis=1), self.weights.take(indices), None, area)


class SurfaceParts:
    """A surface split by its mask's component numbers."""

    def __init__(self, surface: Surface, components: Components) -> None:
        numbers = components.at(surface.voxels())
        self._surface, self._order = surface, np.argsort(numbers, kind="stable")
        self._ends = np.cumsum(np.bincount(numbers))
        self._made: dict[tuple[int, ...], Surface] = {}

    def of(self, numbers: Sequence[int]) -> Surface:
        if (key := tuple(numbers)) not in self._made:
            runs = [self._order[self._ends[number - 1] : self._ends[number]] for number in numbers]
            self._made[key] = self._surface.part(np.concatenate(runs))
        return self._made[key]


def voxel_surface(mask: Crop) -> Surface:
    """The voxels with a face neighbour outside the mask or the image."""
    flat, shape = _padded(mask.values)
    # Eight voxels to a byte, so that all the work stays in the CPU's cache.
    packed = np.packbits(flat, bitorder="little")
    row, plane = shape[2] // 8, shape[1] * shape[2] // 8

    def moved(step: int) -> Array:
        return packed[plane + step : packed.size - plane + step]

    centre = moved(0)
    inner = (centre << 1 | moved(-1) >> 7) & (centre >> 1 | moved(1) << 7)
    for step in (row, -row, plane, -plane):
        inner &= moved(step)
    border = centre & ~inner
    occupied = np.flatnonzero(border != 0)
    bits = np.flatnonzero(np.unpackbits(border.take(occupied), bitorder="little").view(bool))
    i, j, k = mask.origin
    points = unravelled(occupied.take(bits >> 3) * 8 + (bits & 7), shape, (k, j - 1, i - 1))
    return Surface(points, np.ones(points.shape[1]))


def element_surface(mask: Crop, spacing_mm: Spacing) -> Surface:
    """The voxel corners where inside and outside meet, weighted by their area in mm²."""
    flat, shape = _padded(mask.values)
    codes = flat.view(np.uint8)
    for step, weight in ((1, 16), (shape[2], 4), (shape[1] * shape[2], 2)):
        shifted = codes[:-step] * np.uint8(weight)
        codes = np.add(shifted, codes[step:], out=shifted)
    # Adding one turns the codes of no voxel and of all eight into 1 and 0.
    places = np.flatnonzero(codes + np.uint8(1) > 1)
    codes = codes[places]
    return Surface(
        unravelled(places, shape, mask.origin[::-1]), element_areas(spacing_mm).take(codes), codes
    )


def _padded(mask: Mask) -> tuple[Mask, tuple[int, ...]]:
    """Flat, so that a neighbour is one contiguous shift away. A row packs into whole bytes."""
    depth, rows, row = mask.T.shape
    padded = np.zeros((depth + 2, rows + 2, row + 2 + -(row + 2) % 8), bool)
    padded[1:-1, 1:-1, 1 : row + 1] = mask.T
    return padded.ravel(), padded.shape
