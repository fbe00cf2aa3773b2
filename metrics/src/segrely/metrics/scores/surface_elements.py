"""Surface elements: voxel corners where inside and outside meet, weighted by their area.

The areas are those of marching cubes, derived here from the cube's geometry.
"""

import itertools
import math
from collections.abc import Iterator
from functools import cache, lru_cache

import numpy as np

from segrely.core.image.shear import ShearedSpacing
from segrely.core.image.volume import Array, Spacing

Vertex = tuple[int, ...]
Vector = tuple[float, ...]
# An edge of the cube that the surface cuts: its enclosed end, then its other end.
Cut = tuple[Vertex, Vertex]

# A corner's code has a bit for each voxel that meets there: bit 7 for the first of these (i, j, k).
_VERTICES: list[Vertex] = list(itertools.product((0, 1), repeat=3))


@lru_cache
def element_areas(spacing_mm: Spacing) -> Array:
    """The area in mm² of each of the 256 codes."""
    # Each row is the area vector of one of a voxel's faces.
    faces = np.diag(np.prod(spacing_mm) / np.array(spacing_mm))
    if isinstance(spacing_mm, ShearedSpacing):
        faces = np.linalg.det(spacing_mm.steps) * np.linalg.inv(spacing_mm.steps)
    return np.array(
        [np.linalg.norm(_area_vectors(code) @ faces, axis=1).sum() for code in range(256)]
    )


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


def _polygons(enclosed: list[Vertex]) -> Iterator[list[Vector]]:
    """Rings through the midpoints of the cut edges. Diagonal vertices are cut off separately."""
    cuts = [(a, b) for a in enclosed for b in _VERTICES if b not in enclosed and _adjacent(a, b)]
    while cuts:
        ring = [cuts.pop()]
        while following := [cut for cut in cuts if _joined(ring[-1], cut, enclosed)]:
            ring.append(following[0])
            cuts.remove(following[0])
        yield [tuple((a + b) / 2 for a, b in zip(*cut, strict=True)) for cut in ring]


def _joined(first: Cut, second: Cut, enclosed: list[Vertex]) -> bool:
    """Whether the surface runs from one cut to the other across a face of the cube."""
    if all(len(set(axis)) > 1 for axis in zip(*first, *second, strict=True)):
        return False
    (a, a_end), (b, b_end) = first, second
    bridged = any(_adjacent(a, vertex) and _adjacent(b, vertex) for vertex in enclosed)
    return a == b or _adjacent(a, b) or (a_end == b_end and bridged)


@cache
def _adjacent(a: Vertex, b: Vertex) -> bool:
    return sum(x != y for x, y in zip(a, b, strict=True)) == 1


def _triangulations(polygon: list[Vector]) -> Iterator[list[Vector]]:
    if len(polygon) < 3:
        yield []
    for apex in range(1, len(polygon) - 1):
        triangle = _area_vector(polygon[0], polygon[apex], polygon[-1])
        sides = _triangulations(polygon[: apex + 1]), _triangulations(polygon[apex:])
        for before, after in itertools.product(*sides):
            yield [*before, triangle, *after]


def _area_vector(a: Vector, b: Vector, c: Vector) -> Vector:
    # `np.cross` would add a fifth of a second to every start.
    u, v = ([end - start for start, end in zip(a, other, strict=True)] for other in (b, c))
    return tuple((u[n - 2] * v[n - 1] - u[n - 1] * v[n - 2]) / 2 for n in range(3))
