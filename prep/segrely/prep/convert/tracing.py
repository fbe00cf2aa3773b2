"""From a slice of a mask to closed contours, which readers of any kind fill to the same pixels."""

import numpy as np
from contourpy import FillType, contour_generator

from segrely.core.image.boxes import bounding_box
from segrely.core.image.volume import Array, Mask

# Just inside the halfway line. Some readers round vertices to pixels and count the outline, and
# would grow the mask otherwise.
_LEVEL = 0.52
# In pixels: keeps a keyhole's channel off the centres, where readers break ties differently.
_BEND = 0.25


def traced(plane: Mask) -> list[Array]:
    """Outline each part of a 2-D mask, as (n, 2) rows and columns.

    A hole is joined to the outline by a channel of no width, since many readers would fill it if
    it had a contour of its own. That is DICOM's keyhole technique.
    """
    if not plane.any():
        return []
    box = bounding_box(plane[:, :, None])[:2]
    generator = contour_generator(z=np.pad(plane[box], 1), fill_type=FillType.OuterOffset)
    outlines = []
    for points, offsets in zip(*generator.filled(_LEVEL, 2), strict=True):
        # Each ring repeats its first point.
        outer, *holes = (ring[:-1] for ring in np.split(points[:, ::-1].round(2), offsets[1:-1]))
        for hole in sorted(holes, key=lambda ring: ring[:, 1].min()):
            outer = _joined(outer, hole)
        outlines.append(_corners(outer) + np.array([span.start - 1 for span in box]))
    return outlines


def _joined(outline: Array, hole: Array) -> Array:
    """Cut from the hole's leftmost vertex to the next one to its left, which is already joined."""
    hole = np.roll(hole, -hole[:, 1].argmin(), axis=0)
    row, column = hole[0]
    is_left = (outline[:, 0] == row) & (outline[:, 1] < column)
    at = int(np.where(is_left, outline[:, 1], -np.inf).argmax())
    columns = np.unique(np.rint([outline[at, 1], column]))
    channel = np.column_stack([np.full(len(columns), row + _BEND), columns])
    return np.vstack([outline[: at + 1], channel, hole, hole[:1], channel[::-1], outline[at:]])


def _corners(ring: Array) -> Array:
    """Drop the vertices at which the outline goes straight on."""
    before, after = ring - np.roll(ring, 1, axis=0), np.roll(ring, -1, axis=0) - ring
    turns = before[:, 0] * after[:, 1] - before[:, 1] * after[:, 0]
    corners: Array = ring[(np.abs(turns) > 1e-6) | ((before * after).sum(axis=1) < 0)]
    return corners
