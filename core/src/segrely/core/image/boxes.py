"""Bounding boxes: most of a scan is empty, so work is done on crops."""

from collections.abc import Iterable, Sequence

import numpy as np

from segrely.core.image.volume import Array, Mask

Box = tuple[slice, ...]


def bounding_box(*arrays: Array, margin: int = 0) -> Box:
    """The box around all non-zero voxels, widened and clipped. One voxel if there are none."""
    planes = [_occupied(array, (0, 1)) for array in arrays]
    depths = np.logical_or.reduce(planes)
    if not depths.any():
        return (slice(0, 1),) * 3
    deep = _span(depths, 0)
    in_plane = np.logical_or.reduce([_occupied(array[:, :, deep], 2) for array in arrays])
    rows, columns = _span(in_plane.any(axis=1), margin), _span(in_plane.any(axis=0), margin)
    return rows, columns, _span(depths, margin)


def box_in_plane(slab: Array) -> Box | None:
    """The box of a few slices along i and j alone. None if they are empty."""
    plane = _occupied(slab if slab.dtype.kind == "u" else slab != 0, 2)
    if not (columns := _occupied(plane, 0)).any():
        return None
    along_j = _span(columns, 0)
    return _span(_occupied(plane[:, along_j], 1), 0), along_j


def box_around(boxes: Iterable[Box]) -> Box:
    return tuple(
        slice(min(span.start for span in spans), max(span.stop for span in spans))
        for spans in zip(*boxes, strict=True)
    )


def widened(box: Box, margin: int, shape: tuple[int, ...]) -> Box:
    return tuple(
        slice(max(span.start - margin, 0), min(span.stop + margin, length))
        for span, length in zip(box, shape, strict=True)
    )


def _occupied(array: Array, along: int | tuple[int, int]) -> Array:
    # `any` would first convert each voxel to a boolean, which takes five times longer.
    array = array.view(np.uint8) if array.dtype == bool else array
    return np.asarray(array.max(axis=along) > 0 if array.dtype.kind == "u" else array.any(along))


def _span(occupied: Array, margin: int) -> slice:
    (indices,) = occupied.nonzero()
    return slice(
        max(int(indices[0]) - margin, 0), min(int(indices[-1]) + 1 + margin, len(occupied))
    )


def uncrop(crop: Array, box: Box, shape: tuple[int, ...]) -> Array:
    """Put a crop back among zeros, in the memory order of a NIfTI file."""
    whole = np.zeros(shape, crop.dtype, order="F")
    whole[box] = crop
    return whole


def joined(crops: Sequence[tuple[Array, Box]]) -> tuple[Array, Box]:
    """One crop that holds all, with zeros between them, and its box. One voxel without any."""
    if not crops:
        return np.zeros((1, 1, 1), np.uint8), (slice(0, 1),) * 3
    outer = box_around(box for _, box in crops)
    return placed(crops, outer), outer


def placed(crops: Sequence[tuple[Array, Box]], outer: Box) -> Array:
    """The voxels of `outer`, with zeros around the crops."""
    whole = np.zeros([span.stop - span.start for span in outer], crops[0][0].dtype, order="F")
    for crop, box in crops:
        spans = zip(box, outer, strict=True)
        whole[*(slice(own.start - at.start, own.stop - at.start) for own, at in spans)] = crop
    return whole


def voxels_in(array: Array, mask: Mask) -> Array:
    """`array[mask]` in the order of a NIfTI file, which is the order in memory and so faster."""
    return array.T[mask.T]


def unravelled(places: Array, shape: tuple[int, ...]) -> Array:
    """`np.unravel_index` in three dimensions, as one (3, n) array and several times faster."""
    places = places.astype(np.int32)
    rows = places // shape[2]
    planes = rows // shape[1]
    return np.stack([planes, rows - planes * shape[1], places - rows * shape[2]])
