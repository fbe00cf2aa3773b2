"""What any format's header must say for its grid to be usable."""

import io
import logging
import math
from collections.abc import Iterable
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
_SPACING_ROUNDING = 1e-6
# A header beyond the first pair is in other units. One beyond the second is of no clinical scan.
_POSSIBLE_MM, _CLINICAL_MM = (0.01, 100.0), (0.15, 20.0)
_TALLEST_PERSON_MM = 2200.0
CORRECT_UNITS = (
    "Correct the voxel size or its unit in the header: distances and volumes rest on it."
)

log = logging.getLogger(__name__)


class VoxelSizeError(InputError):
    """The file is whole, so this is no failure of the model that wrote it."""


def open_image(path: Path) -> io.BufferedReader:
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
    if len(shape) < 3 or min(shape) < 1 or math.prod(shape[3:]) != volumes:
        expected = "one 3-D volume" if volumes == 1 else f"{volumes} channels of a 3-D volume"
        if volumes == 1 < math.prod(shape[3:]):
            expected += (
                " (save each time frame as a case of its own, or merge a one-hot mask's channels "
                "into one label map)"
            )
        raise InputError(path, f"its shape {shape} is not that of {expected}.", EXPORT_AGAIN)
    if math.prod(shape[:3]) > MAX_VOXELS:
        raise InputError(
            path, f"its shape {shape} is over the limit of {MAX_VOXELS:,} voxels.", "Crop it."
        )


@np.errstate(all="ignore")
def checked_grid(
    shape: tuple[int, ...], affine: Array, spacing_mm: Array, path: Path, steps: Array | None = None
) -> Grid:
    """`steps` are the true ones of a sheared grid, where they are not those of `affine`."""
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
    if not _POSSIBLE_MM[0] <= spacing.min() <= spacing.max() <= _POSSIBLE_MM[1]:
        raise VoxelSizeError(path, f"{_size_of(grid)} is one that no scanner gives.", CORRECT_UNITS)
    if cause := odd_voxel_size(grid):
        log.warning("%s: %s %s", path, cause, CORRECT_UNITS)
    return grid


def is_same_size(first: Array, second: Array | float) -> bool:
    return bool(np.allclose(first, second, rtol=1e-3, atol=0))


def _is_across(spacing_mm: Array, steps: Array) -> bool:
    """Whether those are a sheared voxel's sizes at right angles, from any axis on."""
    return any(
        is_same_size(spacing_mm[order], np.linalg.norm(upright(steps[:, order]), axis=0))
        for order in map(list, permutations(range(3)))
    )


def odd_voxel_size(grid: Grid) -> str:
    """The cause in words, or nothing for a clinical scan's."""
    is_too_long = np.multiply(grid.spacing_mm, grid.shape).max() > _TALLEST_PERSON_MM
    if is_too_long or not _CLINICAL_MM[0] <= max(grid.spacing_mm) <= _CLINICAL_MM[1]:
        return f"{_size_of(grid)} is unlike any clinical scanner's."
    return ""


def _size_of(grid: Grid) -> str:
    return f"its voxel size, {'×'.join(f'{step:g}' for step in grid.spacing_mm)} mm,"


# MERGED dicom:
# Recognising DICOM, which must be converted before the other commands can read it.

CONVERT = (
    "Run `segrely convert DICOM --out RAW`, which converts brain MRI with dcm2niix, aligns the "
    "scans and strips the skull. See docs/dicom.md."
)
_PREAMBLE_BYTES = 128
# Old files lack the preamble, and start with a tag of group 2 or 8.
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00")


def starts_as_dicom(head: bytes) -> bool:
    return head[_PREAMBLE_BYTES:].startswith(b"DICM")


def dicom_folders(files: Iterable[Path]) -> list[Path]:
    """The folders in which one of `files` is DICOM."""
    found: dict[Path, None] = {}
    for path in files:
        # Scanners also name files by a number, or by a dotted identifier.
        may_be = _is_named_as_dicom(path) or not path.suffix or path.suffix[1:].isdigit()
        if path.parent not in found and may_be and is_dicom(path):
            found[path.parent] = None
    return list(found)


def is_dicom(path: Path) -> bool:
    """By its ending, or else by its first bytes."""
    if _is_named_as_dicom(path):
        return True
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            head = file.read(_PREAMBLE_BYTES + 4)
    except OSError:
        return False
    return starts_as_dicom(head) or (head.startswith(_FIRST_GROUPS) and head[3:4] == b"\0")


def _is_named_as_dicom(path: Path) -> bool:
    return path.suffix.lower() in (".dcm", ".dicom", ".ima")
