"""Arrays that keep their geometry. Axes are NIfTI's (i, j, k) throughout."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

Steps = NDArray[np.float64]
# Up to this cosine between two axes, no distance is off by more than 0.1%.
_ROUNDED_COSINE = 1e-3

Array = NDArray[Any]
Mask = NDArray[np.bool_]
Spacing = tuple[float, ...]

# Far above the rounding of a header, far below a voxel.
GRID_TOLERANCE_MM = 0.02


class ShearedSpacing(tuple[float, ...]):
    """A tilted gantry's voxel, as sizes at right angles whose product is still its volume.

    Distances need `steps`, whose columns lead from a voxel to its three neighbours, in mm.
    """

    steps: Steps

    @classmethod
    def of(cls, sizes_mm: Iterable[float], steps: Steps) -> "ShearedSpacing":
        """Join the sizes with their steps."""
        spacing = cls(sizes_mm)
        spacing.steps = steps
        return spacing

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, ShearedSpacing) and np.array_equal(self.steps, other.steps)
        return is_alike and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


def as_spacing(sizes_mm: Iterable[float]) -> tuple[float, ...]:
    """Any three numbers as a spacing, which keeps its shear."""
    return sizes_mm if isinstance(sizes_mm, ShearedSpacing) else tuple(map(float, sizes_mm))


def flat_axis_of(shape: Sequence[int]) -> int | None:
    """The axis across a whole image of one slice. None for a volume. A crop never tells."""
    return next((axis for axis in (2, 1, 0) if shape[axis] == 1), None)


def spanned_axes(flat_axis: int | None) -> list[int]:
    """The two axes of a 2-D image, or the three of a volume."""
    return [axis for axis in range(3) if axis != flat_axis]


def as_one_slice(array: Array) -> Array:
    """A 2-D array as a volume of one slice. Any other stays as it is."""
    return array[:, :, None] if array.ndim == 2 else array


def is_sheared(steps: Steps) -> bool:
    """Whether the axes are not at right angles."""
    axes = steps / np.linalg.norm(steps, axis=0)
    return bool(np.abs(axes.T @ axes - np.eye(3)).max() > _ROUNDED_COSINE)


def upright(steps: Steps, slice_axis: int = 2) -> Steps:
    """The steps of the same slices, stacked at right angles. A voxel keeps its volume."""
    order = sorted(range(3), key=lambda axis: axis == slice_axis)
    axes, sizes = np.linalg.qr(steps[:, order])
    return np.asarray((axes * sizes.diagonal())[:, np.argsort(order)])


@dataclass(frozen=True, eq=False)
class Grid:
    """Where the voxels lie. `affine` maps indices to RAS millimetres."""

    shape: tuple[int, ...]
    affine: Array
    # Its product is a voxel's volume. On a sheared grid, it is a `ShearedSpacing`.
    spacing_mm: Spacing
    # The axis codes of the file, once the grid is reoriented.
    stored_codes: str = ""
    # Those of its qform, where that puts the voxels elsewhere than `affine`.
    qform_codes: str = ""
    # Whether the header gives none, so that `affine` is a guess.
    lacks_orientation: bool = False
    # Whether it is a photograph's, whose pixel has no size but that which a task gives it.
    is_of_photo: bool = False
    # How a 2-D image file was turned upright, from 1 for not at all to 8. 0 for other files.
    exif_orientation: int = 0

    @property
    def box(self) -> tuple[slice, ...]:
        """The box of all its voxels."""
        return tuple(slice(0, length) for length in self.shape)

    @property
    def flat_axis(self) -> int | None:
        """The axis across a 2-D image, which is any grid of one slice. None for a volume."""
        return flat_axis_of(self.shape)

    @cached_property
    def axis_codes(self) -> str:
        """The directions of its axes, such as LPS."""
        return "".join(orientations.aff2axcodes(self.affine))

    def matches(self, other: "Grid") -> bool:
        """Whether both have one shape and put every voxel in the same place."""
        ours = self.with_pixel_mm(other.spacing_mm[0])
        gap_mm = ours.largest_gap_mm(other.with_pixel_mm(ours.spacing_mm[0]))
        return self.shape == other.shape and gap_mm <= GRID_TOLERANCE_MM

    def with_pixel_mm(self, pixel_mm: float | None) -> "Grid":
        """A photograph's grid with that size of pixel, if any. Other grids have their own."""
        if not (self.is_of_photo and pixel_mm):
            return self
        size = float(np.float32(pixel_mm))  # As a header holds it.
        scale = np.diag([size / self.spacing_mm[0]] * 2 + [1, 1])
        return replace(self, affine=scale @ self.affine, spacing_mm=(size, size, 1.0))

    def largest_gap_mm(self, other: "Grid") -> float:
        """The farthest that the two grids put a voxel of this one apart, along any axis."""
        gap = self.affine[:3] - other.affine[:3]
        corners = np.indices((2, 2, 2)).reshape(3, -1) * (np.array(self.shape)[:, None] - 1)
        return float(np.abs(gap[:, :3] @ corners + gap[:, 3:]).max())

    def reoriented(self, axis_codes: str) -> "Grid":
        """The same voxels, with the axes flipped and swapped to those directions."""
        if self.axis_codes == axis_codes:
            return self
        change = axis_change(self.axis_codes, axis_codes)
        source_axes = np.argsort(change[:, 0])
        turn = orientations.inv_ornt_aff(change, self.shape)
        spacing = tuple(self.spacing_mm[axis] for axis in source_axes)
        if isinstance(self.spacing_mm, ShearedSpacing):
            spacing = ShearedSpacing.of(spacing, self.spacing_mm.steps @ turn[:3, :3])
        shape = tuple(self.shape[axis] for axis in source_axes)
        affine, codes = self.affine @ turn, self.stored_codes or self.axis_codes
        return replace(self, shape=shape, affine=affine, spacing_mm=spacing, stored_codes=codes)

    def measured_as(self, scan: "Grid") -> "Grid":
        """This grid with its scan's spacing, if that knows the true steps of a tilted gantry.

        A mask that was saved with just the scan's affine has lost them.
        """
        spacing, steps = scan.spacing_mm, scan.affine[:3, :3]
        if not isinstance(spacing, ShearedSpacing) or np.allclose(spacing.steps, steps, atol=1e-4):
            return self
        return replace(self, spacing_mm=scan.reoriented(self.axis_codes).spacing_mm)

    def part(self, box: tuple[slice, ...]) -> "Grid":
        """A box of it, which a viewer shows in the same place."""
        affine = self.affine.copy()
        affine[:3, 3] += affine[:3, :3] @ [span.start for span in box]
        return replace(self, shape=tuple(span.stop - span.start for span in box), affine=affine)

    def box_of(self, part: "Grid") -> tuple[slice, ...] | None:
        """The inverse of `part`. None for a grid that is no box of this one."""
        first = np.rint(np.linalg.solve(self.affine, part.affine[:, 3])[:3])
        if first.min() < 0 or (first + part.shape > self.shape).any():
            return None
        box = tuple(slice(int(at), int(at) + n) for at, n in zip(first, part.shape, strict=True))
        return box if self.part(box).matches(part) else None

    def __str__(self) -> str:
        if self.is_of_photo:
            return f"{self.shape[0]}×{self.shape[1]} pixels"
        stored = self.reoriented(self.stored_codes or self.axis_codes)
        shape = "×".join(map(str, stored.shape))
        spacing = "×".join(f"{step:g}" for step in stored.spacing_mm)
        origin = ", ".join(f"{round(float(value), 4) + 0:g}" for value in stored.affine[:3, 3])
        return f"{shape} voxels of {spacing} mm, {stored.axis_codes}, origin ({origin})"


def photo_grid(columns: int, rows: int) -> Grid:
    """The grid of a 2-D image file, in LPS order and with pixels of size 1."""
    affine = np.diag([-1.0, -1.0, 1.0, 1.0])
    return Grid((columns, rows, 1), affine, (1.0, 1.0, 1.0), is_of_photo=True)


@dataclass(frozen=True, eq=False)
class Volume:
    """Voxels as a file stores them: a value is `stored * slope + intercept`."""

    stored: Array
    grid: Grid
    slope: float = 1.0
    intercept: float = 0.0

    @property
    def is_scaled(self) -> bool:
        """Whether the values differ from what is stored."""
        return (self.slope, self.intercept) != (1.0, 0.0)

    @np.errstate(over="ignore", invalid="ignore")  # Readers refuse what is not finite.
    def values(self) -> Array:
        """The voxels as float32, which may be `stored` itself."""
        if not self.is_scaled:
            return self.stored.astype(np.float32, copy=False)
        if self.intercept == 0 and self.stored.itemsize <= 2:
            return self.stored * np.float32(self.slope)
        return (self.stored * np.float64(self.slope) + self.intercept).astype(np.float32)

    def reoriented(self, axis_codes: str) -> "Volume":
        """Flip and swap axes by their codes. Nothing is resampled."""
        if self.grid.axis_codes == axis_codes:
            return self
        change = axis_change(self.grid.axis_codes, axis_codes)
        turned = np.asfortranarray(orientations.apply_orientation(self.stored, change))
        return replace(self, stored=turned, grid=self.grid.reoriented(axis_codes))


@cache
def axis_change(start: str, end: str) -> Array:
    """For each axis in the codes `start`, its place and its sign in those of `end`."""
    change: Array = orientations.ornt_transform(*map(orientations.axcodes2ornt, (start, end)))
    return change
