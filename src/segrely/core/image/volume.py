"""Arrays that keep their geometry. Axes are NIfTI's (i, j, k) throughout."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from segrely.core.errors import InputError

# MERGED shear:
# Grids whose axes are not at right angles, as a tilted CT gantry leaves them.

Steps = NDArray[np.float64]
# Up to this cosine between two axes, no distance is off by more than 0.1%.
_ROUNDED_COSINE = 1e-3


class ShearedSpacing(tuple[float, ...]):
    """Sizes at right angles to each other, so that their product is still a voxel's volume.

    Distances need `steps`, whose columns lead from a voxel to its three neighbours, in mm.
    """

    steps: Steps

    @classmethod
    def of(cls, sizes_mm: Iterable[float], steps: Steps) -> "ShearedSpacing":
        spacing = cls(sizes_mm)
        spacing.steps = steps
        return spacing

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, ShearedSpacing) and np.array_equal(self.steps, other.steps)
        return is_alike and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()


def as_spacing(sizes_mm: Iterable[float]) -> tuple[float, ...]:
    """Any three numbers as a spacing, which keeps its shear."""
    return sizes_mm if isinstance(sizes_mm, ShearedSpacing) else tuple(map(float, sizes_mm))


def is_sheared(steps: Steps) -> bool:
    axes = steps / np.linalg.norm(steps, axis=0)
    return bool(np.abs(axes.T @ axes - np.eye(3)).max() > _ROUNDED_COSINE)


def upright(steps: Steps, slice_axis: int = 2) -> Steps:
    """The steps of the same slices, stacked at right angles. A voxel keeps its volume."""
    order = sorted(range(3), key=lambda axis: axis == slice_axis)
    axes, sizes = np.linalg.qr(steps[:, order])
    return np.asarray((axes * sizes.diagonal())[:, np.argsort(order)])


Array = NDArray[Any]
Mask = NDArray[np.bool_]
Spacing = tuple[float, ...]

# Far above the rounding of a header, far below a voxel.
GRID_TOLERANCE_MM = 0.02
ONE_FORM = "Copy the right one over the other, as `fslorient -copyqform2sform` does."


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

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(0, length) for length in self.shape)

    @cached_property
    def axis_codes(self) -> str:
        return "".join(orientations.aff2axcodes(self.affine))

    def matches(self, other: "Grid") -> bool:
        """Whether both have one shape and put every voxel in the same place."""
        return self.shape == other.shape and self.largest_gap_mm(other) <= GRID_TOLERANCE_MM

    def largest_gap_mm(self, other: "Grid") -> float:
        """Along any axis, between the places that the two give to a voxel of this one."""
        gap = self.affine[:3] - other.affine[:3]
        corners = np.indices((2, 2, 2)).reshape(3, -1) * (np.array(self.shape)[:, None] - 1)
        return float(np.abs(gap[:, :3] @ corners + gap[:, 3:]).max())

    def reoriented(self, axis_codes: str) -> "Grid":
        if self.axis_codes == axis_codes:
            return self
        change = _axis_change(self, axis_codes)
        source_axes = np.argsort(change[:, 0])
        turn = orientations.inv_ornt_aff(change, self.shape)
        spacing = tuple(self.spacing_mm[axis] for axis in source_axes)
        if isinstance(self.spacing_mm, ShearedSpacing):
            spacing = ShearedSpacing.of(spacing, self.spacing_mm.steps @ turn[:3, :3])
        return Grid(
            tuple(self.shape[axis] for axis in source_axes),
            self.affine @ turn,
            spacing,
            self.stored_codes or self.axis_codes,
            self.qform_codes,
            self.lacks_orientation,
        )

    def measured_as(self, scan: "Grid") -> "Grid":
        """With the spacing of its scan, if that knows the true steps of a tilted gantry.

        A mask that was saved with just the scan's affine has lost them.
        """
        spacing = scan.spacing_mm
        is_tilted = isinstance(spacing, ShearedSpacing) and not np.allclose(
            spacing.steps, scan.affine[:3, :3], atol=1e-4
        )
        return (
            replace(self, spacing_mm=scan.reoriented(self.axis_codes).spacing_mm)
            if is_tilted
            else self
        )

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
        stored = self.reoriented(self.stored_codes or self.axis_codes)
        shape = "×".join(map(str, stored.shape))
        spacing = "×".join(f"{step:g}" for step in stored.spacing_mm)
        origin = ", ".join(f"{round(float(value), 4) + 0:g}" for value in stored.affine[:3, 3])
        return f"{shape} voxels of {spacing} mm, {stored.axis_codes}, origin ({origin})"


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
    stored = [each.reoriented(each.stored_codes or each.axis_codes) for each in (grid, other)]
    if not grid.reoriented("LPS").matches(other.reoriented("LPS")):
        raise InputError(
            path,
            f"its grid ({grid}) differs from that of {other_path} ({other}).{_difference(*stored)}",
            "Put all files of a case on one grid, with headers to match; segrely never resamples.",
        )
    for source, one, two in zip((path, other_path), stored, stored[::-1], strict=True):
        if one.qform_codes not in ("", one.axis_codes) and one.axis_codes != two.axis_codes:
            cause = (
                f"its sform ({one.axis_codes}) contradicts its qform ({one.qform_codes}), so it is "
                f"unknown how it lies against the case's files in {two.axis_codes}."
            )
            raise InputError(source, cause, ONE_FORM)


def _difference(grid: Grid, other: Grid) -> str:
    """What the printed grids do not show."""
    ours, theirs = (each.reoriented("LPS") for each in (grid, other))
    axes = [
        each.affine[:3, :3] / np.linalg.norm(each.affine[:3, :3], axis=0) for each in (ours, theirs)
    ]
    degrees = np.degrees(2 * np.arcsin(np.linalg.norm(axes[0] - axes[1], axis=0).max() / 2))
    hints = {
        "Its axes seem to be in reverse order.": grid.shape == other.shape[::-1] != other.shape,
        f"Their axes are tilted against each other by {degrees:.2g}°.": degrees > 1e-3,
        f"A voxel moves by up to {ours.largest_gap_mm(theirs):.3g} mm.": ours.shape == theirs.shape,
        'It may be cropped, as by "Crop to minimum extent" when 3D Slicer saves .seg.nrrd files.': (
            ours.spacing_mm == theirs.spacing_mm and bool(np.less(ours.shape, theirs.shape).all())
        ),
        "One has the identity matrix, as an array that was saved without its header has.": any(
            np.array_equal(each.affine, np.eye(4)) for each in (grid, other)
        ),
        "One has a qform that contradicts its sform, which is the one that is read.": bool(
            grid.qform_codes or other.qform_codes
        ),
    }
    return "".join(f" {hint}" for hint, applies in hints.items() if applies)
