"""A mask's connected components, and its two kinds of surface as points with weights.

The areas of surface elements are those of marching cubes, derived here from the cube's geometry.
In a 2-D image a surface is a contour, whose elements have the lengths of marching squares.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Literal

import cc3d
import numpy as np

from segrely.core.image.boxes import Crop, erode, unravelled
from segrely.core.image.volume import Array, Mask, ShearedSpacing, Spacing, spanned_axes
from segrely.metrics.scores.distance_transform import FarField

_Vertex = tuple[int, ...]
_Vector = tuple[float, ...]
# An edge of the cube that the surface cuts: its enclosed end, then its other end.
_Cut = tuple[_Vertex, _Vertex]

# A corner's code has a bit for each voxel that meets there: bit 7 for the first of these (i, j, k).
_VERTICES: list[_Vertex] = list(itertools.product((0, 1), repeat=3))
# What a step back along i, j or k multiplies a voxel's bit by.
_SHIFTS = (16, 4, 2)
# For each corner code, the step from the corner to one of the mask's voxels there, as (k, j, i).
_TO_A_VOXEL = np.array(
    [[-(max(code.bit_length() - 1, 0) >> axis & 1) for code in range(256)] for axis in range(3)],
    np.int32,
)


class Components:
    """A mask's numbered components. Voxels are given as (3, n) arrays of (k, j, i) on the grid."""

    def __init__(self, mask: Crop, neighbours: Literal[6, 26] = 26) -> None:
        self._mask = mask
        self._numbers, self.count = components(mask.values, neighbours)

    @cached_property
    def sizes(self) -> Array:
        """Each number's voxels."""
        return self.sizes_of(self._mask)

    def sizes_of(self, part: Crop) -> Array:
        """For each number, its voxels in a part of the mask."""
        if self.count == 1:
            return np.array([0, np.count_nonzero(part.values)])
        starts, lengths = _runs(part)
        return np.bincount(self.at(starts), lengths, self.count + 1).astype(np.int64)

    def at(self, voxels: Array) -> Array:
        """The number at each of some voxels of the mask."""
        k, j, i = (axis - at for axis, at in zip(voxels, self._mask.origin[::-1], strict=True))
        row, rows, _ = self._numbers.shape
        return np.asarray(self._numbers.ravel(order="F").take((k * rows + j) * row + i))


def components(mask: Mask, neighbours: Literal[6, 26] = 26) -> tuple[Array, int]:
    """The 26- or 6-connected components, which is 8 or 4 in a plane, from 1, and their count."""
    mask = np.asfortranarray(mask)
    flat = mask.ravel(order="F")
    most_runs = np.count_nonzero(flat[1:] > flat[:-1]) + mask[0].size
    # cc3d's faster way for booleans has room for one label in eight voxels, and fails beyond it.
    values = mask if 8 * (most_runs + 1) < mask.size and neighbours == 26 else mask.view(np.uint8)
    numbers, count = cc3d.connected_components(values, connectivity=neighbours, return_N=True)
    return numbers, int(count)


def meeting_pairs(
    first: Components, second: Components, shared: Crop
) -> tuple[Array, Array, Array]:
    """Each pair of numbers that meets in a part of both masks, sorted, and in how many voxels."""
    starts, lengths = _runs(shared)
    width = second.count + 1
    keys = first.at(starts).astype(np.int64) * width + second.at(starts)
    pairs, pair_of_run = np.unique(keys, return_inverse=True)
    return pairs // width, pairs % width, np.bincount(pair_of_run, lengths).astype(np.int64)


def _runs(mask: Crop) -> tuple[Array, Array]:
    """The first voxel and the length of each unbroken line along i, which is of one component."""
    flat, row = mask.values.ravel(order="F"), max(mask.values.shape[0], 1)
    is_break = np.zeros(flat.size + 1, bool)
    np.not_equal(flat[1:], flat[:-1], out=is_break[1:-1])
    is_break[:-1:row] |= flat[::row]
    is_break[-1] = True
    breaks = np.flatnonzero(is_break)
    inside = flat.take(breaks[:-1])
    starts = unravelled(breaks[:-1][inside], mask.values.shape[::-1], mask.origin[::-1])
    return starts, np.diff(breaks)[inside]


@dataclass(frozen=True, eq=False)
class Surface:
    """Weighted points, as (3, n) of (k, j, i) on the grid: the order of a NIfTI file's memory."""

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
        return np.asarray(self.points + _TO_A_VOXEL.take(self.codes, axis=1))

    def part(self, indices: Array) -> "Surface":
        """The surface of these points alone."""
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
        """The surface of these components together."""
        if (key := tuple(numbers)) not in self._made:
            runs = [self._order[self._ends[number - 1] : self._ends[number]] for number in numbers]
            self._made[key] = self._surface.part(np.concatenate(runs))
        return self._made[key]


def voxel_surface(mask: Crop, flat_axis: int | None = None) -> Surface:
    """The voxels with a face neighbour outside the mask or the image, or within its plane."""
    if flat_axis is not None:
        border = mask.values > erode(mask.values, passes=1, flat_axis=flat_axis)
        points = unravelled(np.flatnonzero(border.T), border.T.shape, mask.origin[::-1])
        return Surface(points, np.ones(points.shape[1]))
    flat, shape = _padded(mask.values)
    # Eight voxels to a byte, so that all the work stays in the CPU's cache.
    packed = np.packbits(flat, bitorder="little")
    row, plane = shape[2] // 8, shape[1] * shape[2] // 8

    def shifted(step: int) -> Array:
        return packed[plane + step : packed.size - plane + step]

    centre = shifted(0)
    inner = (centre << 1 | shifted(-1) >> 7) & (centre >> 1 | shifted(1) << 7)
    for step in (row, -row, plane, -plane):
        inner &= shifted(step)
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
    for step, weight in zip((1, shape[2], shape[1] * shape[2]), _SHIFTS, strict=True):
        shifted = codes[:-step] * np.uint8(weight)
        codes = np.add(shifted, codes[step:], out=shifted)
    # Adding one turns the codes of no voxel and of all eight into 1 and 0.
    places = np.flatnonzero(codes + np.uint8(1) > 1)
    codes = codes[places]
    points = unravelled(places, shape, mask.origin[::-1])
    return Surface(points, element_areas(spacing_mm).take(codes), codes)


def element_contour(mask: Crop, spacing_mm: Spacing, flat_axis: int) -> Surface:
    """The pixel corners of a 2-D image where inside and outside meet, weighted by length in mm."""
    codes = np.pad(mask.values.T, [(int(axis != flat_axis),) * 2 for axis in (2, 1, 0)])
    codes = codes.view(np.uint8)
    for axis in spanned_axes(flat_axis):
        along = codes.swapaxes(0, 2 - axis)
        codes = (along[:-1] * np.uint8(_SHIFTS[axis]) + along[1:]).swapaxes(0, 2 - axis)
    lengths = _element_lengths(spacing_mm, flat_axis)
    places = np.flatnonzero((codes != 0) & (codes != len(lengths) - 1))
    points = unravelled(places, codes.shape, mask.origin[::-1])
    return Surface(points, lengths.take(codes := codes.take(places)), codes)


def _element_lengths(spacing_mm: Spacing, flat_axis: int) -> Array:
    """The length in mm of each code, up to that of all four pixels."""
    steps = spacing_mm.steps if isinstance(spacing_mm, ShearedSpacing) else np.diag(spacing_mm)
    u, v = steps.T[spanned_axes(flat_axis)]
    along_u, along_v, rising, falling = np.linalg.norm([u, v, (u + v) / 2, (u - v) / 2], axis=1)
    # The bits of a corner's pixels: the one after it along both axes, and those a step back.
    back_u, back_v = (_SHIFTS[axis] for axis in spanned_axes(flat_axis))
    last, first = 1, back_u * back_v
    lengths = np.zeros(last + back_u + back_v + first + 1)
    for code, length in (
        *((last, falling), (first, falling), (back_u, rising), (back_v, rising)),
        *((last + back_u, along_u), (last + back_v, along_v), (last + first, 2 * falling)),
    ):
        lengths[code] = lengths[-1 - code] = length
    # Two pixels that meet at a corner are cut off separately, whichever two they are.
    lengths[back_u + back_v] = 2 * rising
    return lengths


def _padded(mask: Mask) -> tuple[Mask, tuple[int, ...]]:
    """Pad and flatten a mask, so that a neighbour is one shift away and a row is whole bytes."""
    depth, rows, row = mask.T.shape
    padded = np.zeros((depth + 2, rows + 2, row + 2 + -(row + 2) % 8), bool)
    padded[1:-1, 1:-1, 1 : row + 1] = mask.T
    return padded.ravel(), padded.shape


@lru_cache
def element_areas(spacing_mm: Spacing) -> Array:
    """The area in mm² of each of the 256 codes."""
    # Each row is the area vector of one of a voxel's faces.
    faces = np.diag(np.prod(spacing_mm) / np.array(spacing_mm))
    if isinstance(spacing_mm, ShearedSpacing):
        faces = np.linalg.det(spacing_mm.steps) * np.linalg.inv(spacing_mm.steps)
    return np.array([np.linalg.norm(_area_vectors(n) @ faces, axis=1).sum() for n in range(256)])


@cache
def _area_vectors(code: int) -> Array:
    """One vector per triangle, normal to it and as long as its area, in a unit cube."""
    if code.bit_count() > 4:
        return _area_vectors(255 - code)
    enclosed = [vertex for bit, vertex in enumerate(_VERTICES) if code & 128 >> bit]
    vectors = []
    for polygon in _polygons(enclosed):
        # Where a polygon is not flat, the classic table has its largest triangulation.
        vectors += max(_triangulations(polygon), key=lambda ts: sum(math.hypot(*t) for t in ts))
    return np.reshape(vectors, (-1, 3))


def _polygons(enclosed: list[_Vertex]) -> Iterator[list[_Vector]]:
    """Rings through the midpoints of the cut edges. Diagonal vertices are cut off separately."""
    cuts = [(a, b) for a in enclosed for b in _VERTICES if b not in enclosed and _adjacent(a, b)]
    while cuts:
        ring = [cuts.pop()]
        while following := [cut for cut in cuts if _joined(ring[-1], cut, enclosed)]:
            ring.append(following[0])
            cuts.remove(following[0])
        yield [tuple((a + b) / 2 for a, b in zip(*cut, strict=True)) for cut in ring]


def _joined(first: _Cut, second: _Cut, enclosed: list[_Vertex]) -> bool:
    """Whether the surface runs from one cut to the other across a face of the cube."""
    if all(len(set(axis)) > 1 for axis in zip(*first, *second, strict=True)):
        return False
    (a, a_end), (b, b_end) = first, second
    bridged = any(_adjacent(a, vertex) and _adjacent(b, vertex) for vertex in enclosed)
    return a == b or _adjacent(a, b) or (a_end == b_end and bridged)


@cache
def _adjacent(a: _Vertex, b: _Vertex) -> bool:
    return sum(x != y for x, y in zip(a, b, strict=True)) == 1


def _triangulations(polygon: list[_Vector]) -> Iterator[list[_Vector]]:
    if len(polygon) < 3:
        yield []
    for apex in range(1, len(polygon) - 1):
        triangle = _area_vector(polygon[0], polygon[apex], polygon[-1])
        sides = _triangulations(polygon[: apex + 1]), _triangulations(polygon[apex:])
        for before, after in itertools.product(*sides):
            yield [*before, triangle, *after]


def _area_vector(a: _Vector, b: _Vector, c: _Vector) -> _Vector:
    # `np.cross` would add a fifth of a second to every start.
    u, v = ([end - start for start, end in zip(a, other, strict=True)] for other in (b, c))
    return tuple((u[n - 2] * v[n - 1] - u[n - 1] * v[n - 2]) / 2 for n in range(3))
