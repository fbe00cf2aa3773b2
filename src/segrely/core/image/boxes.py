"""Crops, their boxes, and fast operations on them: most of a scan is empty."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from nibabel.orientations import apply_orientation

from segrely.core.image.volume import Array, Grid, Mask, axis_change, flat_axis_of

Box = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Crop:
    """The voxels of a grid from the voxel `origin` on. All others are `fill`."""

    values: Array
    origin: tuple[int, ...] = (0, 0, 0)
    fill: int = 0

    @classmethod
    def at(cls, box: Box, values: Array) -> "Crop":
        """The crop whose `values` fill `box`."""
        return cls(values, tuple(span.start for span in box))

    @cached_property
    def box(self) -> Box:
        """Where it lies on the grid."""
        spans = zip(self.origin, self.values.shape, strict=True)
        return tuple(slice(at, at + length) for at, length in spans)

    def within(self, box: Box) -> Array:
        """The voxels of any box: a view if it lies in the crop, or else a padded copy."""
        shared = overlap(box, self.box)
        own = self.values[relative(shared, self.origin)]
        if shared == box:
            return own
        padded = np.full([s.stop - s.start for s in box], self.fill, own.dtype, order="F")
        padded[relative(shared, [span.start for span in box])] = own
        return padded

    def part(self, box: Box) -> "Crop":
        """The crop of any box, in one piece of memory and in the order of a NIfTI file."""
        return Crop(np.asfortranarray(self.within(box)), tuple(s.start for s in box), self.fill)

    def trimmed(self) -> "Crop":
        """Cut to the voxels that are not 0, or to one voxel without any."""
        return self.part(relative(bounding_box(self.values), [-at for at in self.origin]))

    def in_lps(self, grid: Grid) -> "Crop":
        """This crop of `grid`, as it lies once that grid is in LPS order."""
        change = axis_change(grid.axis_codes, "LPS")
        spans = zip(self.box, change[:, 1], grid.shape, strict=True)
        starts = [span.start if way > 0 else length - span.stop for span, way, length in spans]
        origin = tuple(starts[axis] for axis in np.argsort(change[:, 0]))
        return Crop(apply_orientation(self.values, change), origin, self.fill)

    def on_grid(self, shape: tuple[int, ...]) -> Array:
        """The voxels of a whole grid of that shape."""
        return self.within(tuple(slice(0, length) for length in shape))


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
    """The smallest box that holds all."""
    by_axis = zip(*boxes, strict=True)
    return tuple(slice(min(s.start for s in own), max(s.stop for s in own)) for own in by_axis)


def overlap(first: Box, second: Box) -> Box:
    """The box that both share. Where they do not meet, it is empty along some axis."""
    pairs = zip(first, second, strict=True)
    return tuple(slice(at := max(a.start, b.start), max(min(a.stop, b.stop), at)) for a, b in pairs)


def relative(box: Box, origin: Sequence[int]) -> Box:
    """The box as counted from the voxel `origin`."""
    return tuple(slice(s.start - at, s.stop - at) for s, at in zip(box, origin, strict=True))


def widened(box: Box, margin: int, shape: tuple[int, ...] | None = None) -> Box:
    """The box with a margin, clipped to the grid of `shape` if that is given."""
    wide = tuple(slice(span.start - margin, span.stop + margin) for span in box)
    return wide if shape is None else overlap(wide, tuple(slice(0, length) for length in shape))


def widened_in_plane(box: Box, margin: int, flat_axis: int | None) -> Box:
    """The box with a margin, which in a 2-D image stays in its plane."""
    wide = widened(box, margin)
    return tuple(box[axis] if axis == flat_axis else wide[axis] for axis in range(3))


def joined(crops: Sequence[Crop]) -> Crop:
    """One crop that holds all, with zeros between them. One voxel without any."""
    if not crops:
        return Crop(np.zeros((1, 1, 1), np.uint8))
    outer = box_around(crop.box for crop in crops)
    whole = Crop.at(outer, np.array(crops[0].within(outer), order="F"))
    for crop in crops[1:]:
        whole.within(crop.box)[...] = crop.values
    return whole


def grown(mask: Crop, *, neighbours: int, passes: int, flat_axis: int | None = None) -> Crop:
    """Dilate by the 6-, 18- or 26-neighbour element. The result may reach beyond the grid.

    With a 2-D image's `flat_axis`, the element is its 4, 8 or 8 neighbours in the plane.
    """
    # Shifts of a flat array are many times faster than scipy's general routine.
    # The margin takes what would otherwise wrap into the next row or plane.
    padded = mask.part(widened_in_plane(mask.box, passes, flat_axis))
    flat, (row, rows, _) = padded.values.ravel(order="F"), padded.values.shape
    i, j, k = (step * (axis != flat_axis) for axis, step in enumerate((1, row, row * rows)))
    for _ in range(passes):
        if neighbours == 6:
            flat = _along(flat, i, j, k)
        elif neighbours == 18:  # The union of three 3×3 squares.
            first = _along(flat, i)
            flat = _along(first, j) | _along(first | _along(flat, j), k)
        else:
            flat = _along(_along(_along(flat, i), j), k)
    return Crop(flat.reshape(padded.values.shape, order="F"), padded.origin)


def dilate(mask: Mask, *, neighbours: int, passes: int) -> Mask:
    """`grown`, clipped to the array."""
    # Where the array is one voxel thick, all that leaves its plane would be clipped anyway.
    wide = grown(
        Crop(mask), neighbours=neighbours, passes=passes, flat_axis=flat_axis_of(mask.shape)
    )
    return wide.part(Crop(mask).box).values


def erode(mask: Mask, *, passes: int, flat_axis: int | None) -> Mask:
    """Shrink by the 6-neighbour element, or by 4 in a plane. Beyond the array is background."""
    outside = outside_of(mask, flat_axis)
    wide = Crop(dilate(outside.values, neighbours=6, passes=passes), outside.origin)
    return ~wide.within(Crop(mask).box)


def outside_of(mask: Mask, flat_axis: int | None) -> Crop:
    """The voxels that a mask lacks, with a frame of one more around its array."""
    return Crop(~mask, fill=True).part(widened_in_plane(Crop(mask).box, 1, flat_axis))


def _along(flat: Mask, *steps: int) -> Mask:
    grown = flat.copy()
    for step in filter(None, steps):
        grown[step:] |= flat[:-step]
        grown[:-step] |= flat[step:]
    return grown


def _occupied(array: Array, along: int | tuple[int, int]) -> Array:
    # `any` would first convert each voxel to a boolean, which takes five times longer.
    array = array.view(np.uint8) if array.dtype == bool else array
    return np.asarray(array.max(axis=along) > 0 if array.dtype.kind == "u" else array.any(along))


def _span(occupied: Array, margin: int) -> slice:
    (indices,) = occupied.nonzero()
    first, last = int(indices[0]), int(indices[-1])
    return slice(max(first - margin, 0), min(last + 1 + margin, len(occupied)))


def voxels_in(array: Array, mask: Mask) -> Array:
    """`array[mask]` in the order of a NIfTI file, which is the order in memory and so faster."""
    return array.T[mask.T]


def unravelled(places: Array, shape: tuple[int, ...], origin: Sequence[int]) -> Array:
    """`np.unravel_index` plus `origin`, as one (3, n) array and several times faster."""
    places = places.astype(np.int32)
    rows = places // shape[2]
    planes = rows // shape[1]
    points = np.stack([planes, rows - planes * shape[1], places - rows * shape[2]])
    points += np.array(origin, np.int32)[:, None]
    return points


def blocks(size: int) -> Iterator[slice]:
    """Parts of a long vector that stay in the CPU's cache through several operations."""
    return (slice(start, start + 2**15) for start in range(0, size, 2**15))
