"""Arrays that keep their geometry. Axes are NIfTI's (i, j, k) throughout."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from segrely.core.errors import InputError

Array = NDArray[Any]
Mask = NDArray[np.bool_]
Spacing = tuple[float, ...]

# Far above the rounding of a header, far below a voxel.
GRID_TOLERANCE_MM = 0.02


@dataclass(frozen=True, eq=False)
class Grid:
    """Where the voxels lie. `affine` maps indices to RAS millimetres."""

    shape: tuple[int, ...]
    affine: Array
    spacing_mm: Spacing

    @cached_property
    def axis_codes(self) -> str:
        return "".join(orientations.aff2axcodes(self.affine))

    def matches(self, other: "Grid") -> bool:
        """Whether both have one shape and put every voxel in the same place."""
        if self.shape != other.shape:
            return False
        gap = self.affine[:3] - other.affine[:3]
        corners = np.indices((2, 2, 2)).reshape(3, -1) * (np.array(self.shape)[:, None] - 1)
        return bool(np.abs(gap[:, :3] @ corners + gap[:, 3:]).max() <= GRID_TOLERANCE_MM)

    def reoriented(self, axis_codes: str) -> "Grid":
        if self.axis_codes == axis_codes:
            return self
        change = _axis_change(self, axis_codes)
        source_axes = np.argsort(change[:, 0])
        return Grid(
            tuple(self.shape[axis] for axis in source_axes),
            self.affine @ orientations.inv_ornt_aff(change, self.shape),
            tuple(self.spacing_mm[axis] for axis in source_axes),
        )

    def __str__(self) -> str:
        shape = "×".join(map(str, self.shape))
        spacing = "×".join(f"{step:g}" for step in self.spacing_mm)
        origin = ", ".join(f"{value + 0:g}" for value in self.affine[:3, 3])
        return f"{shape} voxels of {spacing} mm, {self.axis_codes}, origin ({origin})"


@dataclass(frozen=True, eq=False)
class Volume:
    """Voxels as a file stores them: a value is `stored * slope + intercept`."""

    stored: Array
    grid: Grid
    slope: float = 1.0
    intercept: float = 0.0

    @property
    def is_scaled(self) -> bool:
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
        turned = orientations.apply_orientation(self.stored, _axis_change(self.grid, axis_codes))
        return replace(
            self, stored=np.asfortranarray(turned), grid=self.grid.reoriented(axis_codes)
        )


def reoriented_crop(
    crop: Array, box: tuple[slice, ...], grid: Grid, axis_codes: str
) -> tuple[Array, tuple[slice, ...]]:
    """A crop of `grid` and its box, as they lie once the grid is reoriented."""
    change = _axis_change(grid, axis_codes)
    spans = [
        span if way > 0 else slice(length - span.stop, length - span.start)
        for span, way, length in zip(box, change[:, 1], grid.shape, strict=True)
    ]
    box = tuple(spans[axis] for axis in np.argsort(change[:, 0]))
    return orientations.apply_orientation(crop, change), box


def _axis_change(grid: Grid, axis_codes: str) -> Array:
    return _change_of_codes(grid.axis_codes, axis_codes)


@cache
def _change_of_codes(start: str, end: str) -> Array:
    change: Array = orientations.ornt_transform(*map(orientations.axcodes2ornt, (start, end)))
    return change


def require_same_grid(path: Path, grid: Grid, other_path: Path, other: Grid) -> None:
    """Refuse two files whose voxels do not coincide once their axes are in one order."""
    if not grid.reoriented("LPS").matches(other.reoriented("LPS")):
        is_reversed = grid.shape == other.shape[::-1] != other.shape
        hint = " Its axes seem to be in reverse order." if is_reversed else ""
        raise InputError(
            path,
            f"its grid ({grid}) differs from that of {other_path} ({other}).{hint}",
            "Put all files of a case on one grid, with headers to match; segrely never resamples.",
        )
