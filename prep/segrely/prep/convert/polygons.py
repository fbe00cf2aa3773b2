"""The closed contours of one plane, each (n, 2): which are holes, and where lines cross them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segrely.core.image.volume import Array

# Of a contour's area: what must lie in another for it to be nested, or to be its copy.
_NESTED, _SAME = 0.95, 0.999
# How many lines measure an overlap.
_PROBES = 32
# In one plane. A chequerboard of 512×512 pixels has a tenth of these crossings.
_MOST_CROSSINGS, _MOST_POLYGONS, _MOST_PAIRS = 3_000_000, 20_000, 20_000
TANGLED = "are too tangled to fill"


class UnusableContours(ValueError):
    """Contours that give no mask. The message continues "its contours"."""


@dataclass(frozen=True, eq=False)
class Region:
    """A point is inside if the signs of the polygons around it have a positive sum."""

    polygons: Sequence[Array]
    signs: Array
    area: float
    # The area in which contours overlap without being nested, which readers disagree on.
    overlap: float

    @property
    def box(self) -> Array:
        """The lowest and the highest coordinates, as two rows."""
        return _box(np.vstack(self.polygons))


def region_of(polygons: Sequence[Array], is_xor: bool) -> Region:
    """Tell holes from islands by their nesting, and drop copies, which would cancel."""
    if len(polygons) > _MOST_POLYGONS:
        raise UnusableContours(f"number over {_MOST_POLYGONS:,} in one plane")
    polygons = sorted(polygons, key=_area, reverse=True)
    areas, boxes = np.array(list(map(_area, polygons))), np.array(list(map(_box, polygons)))
    signs, overlap, pairs = np.ones(len(polygons), int), 0.0, 0
    for own in range(1, len(polygons)):
        meets = (boxes[:own, 0] < boxes[own, 1]) & (boxes[:own, 1] > boxes[own, 0])
        # The smallest contour around it decides.
        for other in np.flatnonzero(meets.all(axis=1) & (signs[:own] != 0))[::-1]:
            if (pairs := pairs + 1) > _MOST_PAIRS:
                raise UnusableContours(TANGLED)
            common, length, _ = _lengths([polygons[own]], [polygons[other]], boxes[own])
            share = common / length if length else 0.0
            if share >= _NESTED:
                is_copy = min(share, areas[own] / (areas[other] or 1)) >= _SAME
                signs[own] = 0 if is_copy else -signs[other]
                break
            overlap += 0 if is_xor else share * areas[own]
    kept = np.flatnonzero(signs)
    return Region([polygons[at] for at in kept], signs[kept], float(signs @ areas), overlap)


def likeness(first: Region, second: Region) -> float:
    """Estimate the Dice of two regions."""
    box = _box(np.vstack([first.box, second.box]))
    common, *lengths = _lengths(first.polygons, second.polygons, box)
    return 2 * common / (sum(lengths) or 1)


def spans_of(polygons: Sequence[Array], lines: Array) -> tuple[Array, Array, Array]:
    """Cut polygons with level lines, at ascending heights, by the even-odd rule.

    Gives each span's polygon, its line, and its two ends as (2, n).
    """
    sizes = np.array([len(each) for each in polygons])
    points = np.vstack(polygons)
    following = np.arange(1, len(points) + 1)
    following[sizes.cumsum() - 1] -= sizes
    # Each vertex is on one side of each line, so a line crosses a polygon an even number of times.
    above = np.searchsorted(lines, points[:, 1])
    counts = np.abs(above[following] - above)
    if counts.sum() > _MOST_CROSSINGS:
        raise UnusableContours(TANGLED)
    edge = np.repeat(np.arange(len(points)), counts)
    line = (np.minimum(above, above[following]) - counts.cumsum() + counts)[edge]
    line += np.arange(len(edge))
    (x, y), (next_x, next_y) = points[edge].T, points[following[edge]].T
    at = x + (lines[line] - y) / (next_y - y) * (next_x - x)
    owner = np.repeat(np.arange(len(sizes)), sizes)[edge]
    order = np.lexsort((at, line, owner))
    return owner[order[::2]], line[order[::2]], at[order].reshape(-1, 2).T


def _lengths(
    first: Sequence[Array], second: Sequence[Array], box: Array
) -> tuple[float, float, float]:
    """Measure how much of some lines across `box` lies in both, in the first and in the second."""
    # The odd offset keeps them off the rows that vertices lie on.
    lines = box[0, 1] + (np.arange(_PROBES) + 0.4871) / _PROBES * (box[1, 1] - box[0, 1])
    owner, line, ends = spans_of([*first, *second], lines)
    order = np.lexsort((ends.ravel(), np.tile(line, 2)))
    is_first, pieces = np.tile(owner < len(first), 2)[order], np.diff(ends.ravel()[order])
    in_first, in_second = (np.cumsum(which)[:-1] % 2 for which in (is_first, ~is_first))
    return (
        float(pieces @ (in_first * in_second)),
        float(pieces @ in_first),
        float(pieces @ in_second),
    )


def _area(polygon: Array) -> float:
    x, y = (polygon - polygon[0]).T
    return abs(float(x[:-1] @ y[1:] - y[:-1] @ x[1:])) / 2


def _box(points: Array) -> Array:
    return np.array([points.min(axis=0), points.max(axis=0)])
