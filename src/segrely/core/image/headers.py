"""The checks that all formats share: a usable file, a usable grid, and no unconverted DICOM."""

import io
import logging
import math
from collections.abc import Iterable
from contextlib import suppress
from itertools import permutations
from pathlib import Path

import numpy as np

from segrely.core.errors import InputError
from segrely.core.image.volume import Array, Grid, ShearedSpacing, is_sheared, upright
from segrely.core.runtime.files import dead_link, require_plain_file

MAX_VOXELS, MAX_FILE_BYTES = 2**28, 2**33
# Some writers pad a file to a whole block.
MOST_PADDING_BYTES = 2**16
EXPORT_AGAIN = "Copy or export the file again as a 3-D NIfTI volume."
ONE_FORM = "Copy the right one over the other, as `fslorient -copyqform2sform` does."
_SPACING_ROUNDING = 1e-6
# A header beyond the first pair is in other units. One beyond the second is of no clinical scan.
_POSSIBLE_MM, _CLINICAL_MM = (0.01, 100.0), (0.15, 20.0)
_TALLEST_PERSON_MM = 2200.0
# From this EXIF orientation on, rows and columns change places.
FIRST_TRANSPOSED = 5
CORRECT_UNITS = (
    "Correct the voxel size or its unit in the header: distances and volumes rest on it."
)

CONVERT = (
    "Run `segrely convert DICOM --out RAW`, which converts brain MRI with dcm2niix, aligns the "
    "scans and strips the skull. See docs/dicom.md."
)
_DICOM_ENDINGS, _PREAMBLE_BYTES = (".dcm", ".dicom", ".ima"), 128
# Old files lack the preamble, and start with a tag of group 2 or 8.
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00")

log = logging.getLogger(__name__)


class VoxelSizeError(InputError):
    """An impossible voxel size. The file is whole, so the model that wrote it has not failed."""


def open_image(path: Path) -> io.BufferedReader:
    """Open a plain file within the limit of size."""
    try:
        require_plain_file(path)
        if path.stat().st_size > MAX_FILE_BYTES:
            cause = f"it is over the limit of {MAX_FILE_BYTES:,} bytes."
            raise InputError(path, cause, EXPORT_AGAIN)
        return path.open("rb")
    except FileNotFoundError as error:
        absent = InputError(path, "no such file.", "Check the path.")
        raise (dead_link(path) if path.is_symlink() else absent) from error
    except OSError as error:
        raise InputError(path, "you may not read it.", "Make the file readable.") from error


def require_volumes(shape: tuple[int, ...], volumes: int, path: Path) -> None:
    """Refuse a shape that is not that of so many 3-D volumes, or is too large."""
    if len(shape) < 3 or min(shape) < 1 or math.prod(shape[3:]) != volumes:
        expected = "one 3-D volume" if volumes == 1 else f"{volumes} channels of a 3-D volume"
        if volumes == 1 < math.prod(shape[3:]):
            expected += (
                " (save each time frame as a case of its own, or merge a one-hot mask's channels "
                "into one label map)"
            )
        raise InputError(path, f"its shape {shape} is not that of {expected}.", EXPORT_AGAIN)
    if math.prod(shape[:3]) > MAX_VOXELS:
        cause = f"its shape {shape} is over the limit of {MAX_VOXELS:,} voxels."
        raise InputError(path, cause, "Crop it.")


@np.errstate(all="ignore")
def checked_grid(
    shape: tuple[int, ...], affine: Array, spacing_mm: Array, path: Path, steps: Array | None = None
) -> Grid:
    """Check a header's grid. `steps` are a sheared one's, where they are not those of `affine`."""
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise InputError(path, "its header has no usable voxel-to-world matrix.", EXPORT_AGAIN)
    steps = affine[:3, :3] if steps is None else steps
    lengths, has_shear = np.linalg.norm(steps, axis=0), is_sheared(steps)
    is_across = has_shear and _is_across(spacing_mm, steps)
    if not (is_across or is_same_size(spacing_mm, lengths)):
        raise InputError(
            path,
            f"its header gives two voxel sizes: {spacing_mm.astype(np.float32)} mm (pixdim) and "
            f"{lengths} mm (affine).",
            "Correct the one that is wrong.",
        )
    if has_shear and not is_across:
        spacing_mm = np.linalg.norm(upright(steps), axis=0)
    spacing = spacing_mm.astype(np.float32)
    # A tool's 1.0000001 would put every neighbour beyond a tolerance of 1 mm.
    tidy = np.round(spacing.astype(np.float64), 3).astype(np.float32)
    spacing = np.where(np.abs(spacing - tidy) <= _SPACING_ROUNDING * tidy, tidy, spacing)
    sizes = tuple(map(float, spacing))
    grid = Grid(shape, affine, ShearedSpacing.of(sizes, steps) if has_shear else sizes)
    is_possible = _POSSIBLE_MM[0] <= spacing.min() <= spacing.max() <= _POSSIBLE_MM[1]
    if not is_possible and grid.flat_axis is None:
        raise VoxelSizeError(path, f"{_size_of(grid)} is one that no scanner gives.", CORRECT_UNITS)
    if cause := odd_voxel_size(grid):
        log.warning("%s: %s %s", path, cause, CORRECT_UNITS)
    return grid


def is_same_size(first: Array, second: Array | float) -> bool:
    """Whether voxel sizes agree within 0.1%."""
    return bool(np.allclose(first, second, rtol=1e-3, atol=0))


def _is_across(spacing_mm: Array, steps: Array) -> bool:
    """Whether those are a sheared voxel's sizes at right angles, from any axis on."""
    return any(
        is_same_size(spacing_mm[order], np.linalg.norm(upright(steps[:, order]), axis=0))
        for order in map(list, permutations(range(3)))
    )


def odd_voxel_size(grid: Grid) -> str:
    """Say how the voxel size is unlike a clinical scan's. Empty if it is usual."""
    if grid.flat_axis is not None:
        return ""  # A 2-D image may be of a cell or of a body, and its thickness means nothing.
    is_too_long = np.multiply(grid.spacing_mm, grid.shape).max() > _TALLEST_PERSON_MM
    if is_too_long or not _CLINICAL_MM[0] <= max(grid.spacing_mm) <= _CLINICAL_MM[1]:
        return f"{_size_of(grid)} is unlike any clinical scanner's."
    return ""


def _size_of(grid: Grid) -> str:
    return f"its voxel size, {'×'.join(f'{step:g}' for step in grid.spacing_mm)} mm,"


def require_same_grid(path: Path, grid: Grid, other_path: Path, other: Grid) -> None:
    """Refuse two files whose voxels do not coincide once their axes are in one order."""
    stored = [each.reoriented(each.stored_codes or each.axis_codes) for each in (grid, other)]
    if grid.is_of_photo or other.is_of_photo:
        _require_same_pixels(path, grid, other_path, other)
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


def _require_same_pixels(path: Path, grid: Grid, other_path: Path, other: Grid) -> None:
    """Some programs heed EXIF and some do not, so only its shape can show how a mask was drawn."""
    turns, (columns, rows, _) = (grid.exif_orientation, other.exif_orientation), grid.shape
    turned = f"{path.name if turns[0] > 1 else other_path.name} is turned by its EXIF orientation"
    upright = "Save both upright, without that tag, and check that they line up."
    if grid.shape != other.shape:
        cause = f"its size ({grid}) differs from that of {other_path} ({other})."
        if max(turns) > 1:
            raise InputError(path, f"{cause} {turned}.", upright)
        raise InputError(path, cause, "Give all files of a case one size; segrely never resamples.")
    is_shown_by_shape = min(turns) == 1 and max(turns) >= FIRST_TRANSPOSED and columns != rows
    if min(turns) > 0 and turns[0] != turns[1] and not is_shown_by_shape:
        raise InputError(path, f"it may not line up with {other_path}: {turned}.", upright)
    if not grid.reoriented("LPS").matches(other.reoriented("LPS")):
        cause = f"it does not lie as {other_path} does, and may be mirrored against it."
        raise InputError(path, cause, "Save masks as PNG, or with the header of a prepared sample.")


def _difference(grid: Grid, other: Grid) -> str:
    """What the printed grids do not show."""
    ours, theirs = (each.reoriented("LPS") for each in (grid, other))
    steps = (ours.affine[:3, :3], theirs.affine[:3, :3])
    axes = [each / np.linalg.norm(each, axis=0) for each in steps]
    degrees = np.degrees(2 * np.arcsin(np.linalg.norm(axes[0] - axes[1], axis=0).max() / 2))
    is_part = ours.spacing_mm == theirs.spacing_mm and np.less(ours.shape, theirs.shape).all()
    is_bare = any(np.array_equal(each.affine, np.eye(4)) for each in (grid, other))
    has_two_forms = grid.qform_codes or other.qform_codes
    hints = {
        "Its axes seem to be in reverse order.": grid.shape == other.shape[::-1] != other.shape,
        f"Their axes are tilted against each other by {degrees:.2g}°.": degrees > 1e-3,
        f"A voxel moves by up to {ours.largest_gap_mm(theirs):.3g} mm.": ours.shape == theirs.shape,
        'It may be cropped, as by "Crop to minimum extent" when 3D Slicer saves .seg.nrrd files.': (
            is_part
        ),
        "One has the identity matrix, as an array that was saved without its header has.": is_bare,
        "One has a qform that contradicts its sform, which is the one that is read.": has_two_forms,
    }
    return "".join(f" {hint}" for hint, applies in hints.items() if applies)


def starts_as_dicom(head: bytes) -> bool:
    """Whether DICOM's mark follows the preamble."""
    return head[_PREAMBLE_BYTES:].startswith(b"DICM")


def dicom_folders(files: Iterable[Path]) -> list[Path]:
    """The folders in which one of `files` is DICOM."""
    found: dict[Path, None] = {}
    for path in files:
        # Scanners also name files by a number, or by a dotted identifier.
        may_be = path.suffix.lower() in ("", *_DICOM_ENDINGS) or path.suffix[1:].isdigit()
        if path.parent not in found and may_be and is_dicom(path):
            found[path.parent] = None
    return list(found)


def is_dicom(path: Path) -> bool:
    """Whether a file is DICOM, by its ending or else by its first bytes."""
    if path.suffix.lower() in _DICOM_ENDINGS:
        return True
    head = b""
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            head = file.read(_PREAMBLE_BYTES + 4)
    return starts_as_dicom(head) or (head.startswith(_FIRST_GROUPS) and head[3:4] == b"\0")
