"""From planar contours to a mask on any grid.

Each plane of contours stands for a slab, and a voxel is inside if its centre is. So volumes are
unbiased, whatever the planes' spacing and tilt.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from nibabel.orientations import io_orientation

from segrely.core.image.volume import Array, Grid, Mask
from segrely.prep.convert.polygons import (
    TANGLED,
    Region,
    UnusableContours,
    likeness,
    region_of,
    spans_of,
)

# In voxels, along R, A and S. Many contours run through voxel centres. Sampling just beside those
# counts one side of a shape and not the other, even where the coordinates were rounded.
_NUDGE = np.array([0.029, -0.011, 0.019])
# Contours closer than this, in pixels and at most in millimetres, share a plane.
_SAME_PLANE = 0.2
_FLAT_MM = 0.5
# In slices: how far planes may be off a spacing, and up to where two are neighbours.
_OFF_STEP, _NEIGHBOURS = 0.15, 1.5
# Planes farther apart than this are of separate parts.
_WIDEST_GAP_MM = 12.5
# The Dice of the two sides of a gap from which they may be one part, and from which they seem so.
_TOUCHING, _ALIKE = 0.1, 0.8
# Of a structure's volume: less is not worth a doubt.
_NOTABLE = 0.02
# A body's outline in 1,000 slices has under a million runs of voxels.
_LONGEST_MM, _MOST_LINES, _MOST_RUNS = 3000, 4_000_000, 10_000_000


@dataclass(frozen=True, eq=False)
class Drawn:
    """A structure on a grid. Each doubt is a clause, such as "skips 2 slices"."""

    mask: Mask
    doubts: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Drawing:
    """A structure's closed contours, each (n, 3) in RAS millimetres, and what is known of them."""

    contours: Sequence[Array]
    # Whether the contours of a plane are declared to cancel wherever they overlap.
    is_xor: bool = False
    # Whether a slice without a contour is known to be empty.
    is_complete: bool = False
    # The grid of the scan that it was drawn on, if known.
    source: Grid | None = None
    # For each other structure of the set, a point of each contour. They show the planes' spacing.
    others: Sequence[Array] = ()


def rasterised(drawing: Drawing, grid: Grid) -> Drawn:
    """Fill a structure's contours on a grid. Raises `UnusableContours`."""
    if np.ptp(np.vstack(drawing.contours), axis=0).max() > _LONGEST_MM:
        raise UnusableContours(f"span more than {_LONGEST_MM / 1000:g} m")
    source = drawing.source or grid
    tolerance_mm = _SAME_PLANE * min(1.0, *source.spacing_mm)
    normal, slice_mm = _normal(drawing.contours, source, tolerance_mm)
    lines = _Lines(grid, normal)
    placed = [contour @ lines.to_plane.T for contour in drawing.contours]
    levels = np.array([each[:, 2].mean() for each in placed])
    levels, slice_mm = _in_step(levels, slice_mm)
    planes = _planes(levels, tolerance_mm)
    heights = np.array([levels[plane].mean() for plane in planes])
    regions = [region_of([placed[i][:, :2] for i in plane], drawing.is_xor) for plane in planes]

    others = [_gaps(points @ normal, tolerance_mm) for points in drawing.others]
    is_known = drawing.is_complete or drawing.source is not None
    step_mm, doubts = _step(heights, np.concatenate([[], *others]), slice_mm, is_known)
    step_mm = step_mm or float(np.linalg.norm(normal @ source.affine[:3, :3]))
    is_joined = np.diff(heights) < _NEIGHBOURS * step_mm
    if not drawing.is_complete:
        is_joined, more = _bridged(is_joined, np.diff(heights), regions, step_mm)
        doubts += more
    halves = np.where(is_joined, np.diff(heights), step_mm) / 2
    bounds = heights - np.append(step_mm / 2, halves), heights + np.append(halves, step_mm / 2)
    mask, beyond = lines.filled(regions, np.column_stack(bounds), drawing.is_xor)

    if beyond == 1:
        raise UnusableContours("lie wholly outside the scan")
    if beyond > _NOTABLE:
        doubts.append(f"reaches beyond the scan, with {beyond:.0%} of its volume")
    if sum(each.overlap for each in regions) > _NOTABLE * sum(each.area for each in regions):
        doubts.append("has contours that overlap in part, which were joined")
    if not mask.any():
        doubts.append("is too small to hold the centre of a voxel")
    return Drawn(mask, tuple(doubts))


def _normal(contours: Sequence[Array], grid: Grid, tolerance_mm: float) -> tuple[Array, float]:
    """Find the planes' normal, and the spacing of the grid's slices if parallel, or else 0."""
    centred = np.vstack([contour - contour.mean(axis=0) for contour in contours])
    across = np.linalg.inv(grid.affine[:3, :3])
    steps_mm = 1 / np.linalg.norm(across, axis=1)
    normals = across * steps_mm[:, None]
    # The grid's own normal is more exact than one fitted to rounded points.
    misfits = np.abs(centred @ normals.T).max(axis=0)
    axis = 2 - int(misfits[::-1].argmin())
    if misfits[axis] <= tolerance_mm / 2:
        normal, slice_mm = normals[axis], float(steps_mm[axis])
    else:
        normal, slice_mm = np.linalg.eigh(centred.T @ centred)[1][:, 0], 0.0
        if np.abs(centred @ normal).max() > _FLAT_MM:
            raise UnusableContours("do not lie in parallel planes")
    return normal * np.sign(normal[np.abs(normal).argmax()]), slice_mm


def _in_step(levels: Array, slice_mm: float) -> tuple[Array, float]:
    """Even out levels that lie whole slices apart. For any others, the spacing becomes 0."""
    if not slice_mm:
        return levels, 0.0
    slices = levels / slice_mm
    offset = np.angle(np.exp(2j * np.pi * slices).mean()) / (2 * np.pi)
    even = np.rint(slices - offset) + offset
    return (even * slice_mm, slice_mm) if np.abs(slices - even).max() < _OFF_STEP else (levels, 0.0)


def _planes(levels: Array, tolerance_mm: float) -> list[Array]:
    """Group the indices of contours by plane, from the lowest up."""
    order = np.argsort(levels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(levels[order]) > tolerance_mm) + 1)


def _gaps(levels: Array, tolerance_mm: float) -> Array:
    gaps = np.diff(np.sort(levels))
    return gaps[gaps > tolerance_mm]


def _step(
    heights: Array, others: Array, slice_mm: float, is_known: bool
) -> tuple[float, list[str]]:
    """Tell how thick a plane is, by the slices or else by the set's gaps. 0 if nothing tells."""
    own = np.diff(heights)
    own, others = (
        gaps[gaps < max(_WIDEST_GAP_MM, _NEIGHBOURS * slice_mm)] for gaps in (own, others)
    )
    gaps = np.append(own, others)
    if slice_mm:
        if is_known or len(gaps) < 2 or gaps.min() < _NEIGHBOURS * slice_mm:
            return slice_mm, []
        apart = f"{gaps.min():.3g} mm apart, on slices of {slice_mm:.3g} mm"
        return float(gaps.min()), [f"has contours {apart}, so each was taken to be that thick"]
    if not len(gaps):
        return 0.0, ["lies off the slices, and nothing tells how thick its contours are"]
    return float(np.quantile(own if len(own) > 1 else gaps, 0.25, method="lower")), []


def _bridged(
    is_joined: Array, gaps: Array, regions: Sequence[Region], step_mm: float
) -> tuple[Array, list[str]]:
    """Close the gaps of sparse contouring, which come in a row. A single gap may be meant."""
    alike = np.zeros(len(gaps))
    for at in np.flatnonzero(~is_joined & (gaps < _WIDEST_GAP_MM)).tolist():
        alike[at] = likeness(regions[at], regions[at + 1])
    touches = np.pad(alike > _TOUCHING, 1)
    is_sparse = touches[1:-1] & (touches[:-2] | touches[2:])
    doubts = []
    for which, how in (
        (is_sparse, "filled from the nearest contour"),
        (~is_sparse & (alike > _ALIKE), "left empty"),
    ):
        if count := int((np.rint(gaps[which] / step_mm) - 1).sum()):
            skipped = "1 slice, which was" if count == 1 else f"{count} slices, which were"
            doubts.append(f"skips {skipped} {how}")
    return is_joined | is_sparse, doubts


class _Lines:
    """A grid as lines of voxels, along that axis which lies best in the planes.

    Seen along the planes' normal, these are parallel scan lines, however the grid is tilted.
    """

    def __init__(self, grid: Grid, normal: Array) -> None:
        steps = grid.affine[:3, :3]
        tilts = np.abs(normal @ steps) / np.linalg.norm(steps, axis=0)
        self._axes = np.argsort(tilts.round(6), kind="stable")
        self._shape = np.array(grid.shape)[self._axes]
        along = steps[:, self._axes[0]] - normal * (normal @ steps[:, self._axes[0]])
        along /= np.linalg.norm(along)
        # From RAS to millimetres along the lines, across them, and up.
        self.to_plane = np.array([along, np.cross(normal, along), normal])
        nearest, signs = io_orientation(grid.affine).T
        first = grid.affine[:3, 3] + steps @ (_NUDGE[nearest.astype(int)] * signs)
        self._steps, self._first = self.to_plane @ steps[:, self._axes], self.to_plane @ first

    def filled(self, regions: Sequence[Region], slabs: Array, is_xor: bool) -> tuple[Mask, float]:
        """Fill each region between two heights. Also gives the share that lies beyond the grid."""
        parts, count = [], 0
        for part in map(self._runs, regions, slabs):
            parts.append(part)
            if (count := count + part.shape[1]) > _MOST_RUNS:
                raise UnusableContours(TANGLED)
        runs = np.hstack(parts)
        whole = (runs[1] - runs[0]) @ runs[4]
        runs[:2] = runs[:2].clip(0, self._shape[0])
        is_on_grid = ((runs[2:4].T >= 0) & (self._shape[1:] > runs[2:4].T)).all(axis=1)
        start, stop, second, third, signs = runs[:, is_on_grid & (runs[1] > runs[0])]
        mask = np.zeros(self._shape[np.argsort(self._axes)], bool, order="F")
        if len(signs):
            low = start.min(), second.min(), third.min()
            high = stop.max(), second.max() + 1, third.max() + 1
            changes = np.zeros(np.subtract(high, low) + np.array([1, 0, 0]), np.int16, order="F")
            for at, change in ((start, signs), (stop, -signs)):
                np.add.at(changes, (at - low[0], second - low[1], third - low[2]), change)
            depth = np.cumsum(changes, axis=0, out=changes)[:-1]
            box = tuple(map(slice, low, high))
            mask.transpose(self._axes)[box] = depth & 1 if is_xor else depth > 0
        return mask, float(1 - (stop - start) @ signs / whole) if whole > 0 else 0.0

    def _runs(self, region: Region, slab: Array) -> Array:
        """Give a slab's runs of voxels, as columns of start, stop, the line's indices and sign."""
        corners = np.array(list(product(*region.box.T, slab)))
        reach = np.linalg.solve(self._steps, (corners - self._first).T)
        low, high = np.ceil(reach.min(axis=1)), np.floor(reach.max(axis=1)) + 1
        if np.prod((high - low)[1:]) > _MOST_LINES:
            raise UnusableContours("are far larger than the scan")
        lines = np.mgrid[int(low[1]) : int(high[1]), int(low[2]) : int(high[2])].reshape(2, -1)
        along, across, up = self._steps[:, 1:] @ lines + self._first[:, None]
        # Where each line enters and leaves the slab. A level one does so far away.
        rise = self._steps[2, 0] if abs(self._steps[2, 0]) > 1e-12 else 1e-12
        enters, leaves = np.sort((slab[:, None] - up) / rise, axis=0).clip(low[0] - 1, high[0])
        met = np.flatnonzero(np.ceil(enters) < np.ceil(leaves))
        met = met[np.argsort(across[met])]
        owner, line, ends = spans_of(region.polygons, across[met])
        line = met[line]
        ends = ((ends - along[line]) / self._steps[0, 0]).clip(enters[line], leaves[line])
        return np.vstack([np.ceil(ends).astype(int), lines[:, line], region.signs[owner]])
