"""Reading and writing NIfTI: nibabel for headers, isal and zlib-ng for speed."""

import io
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.spatialimages import HeaderDataError
from zlib_ng import zlib_ng

from segrely.core.errors import InputError
from segrely.core.image.boxes import Crop, box_in_plane, joined
from segrely.core.image.dicom import CONVERT, starts_as_dicom
from segrely.core.image.volume import Grid, Volume
from segrely.core.runtime.files import require_plain_file, write_atomically
from segrely.core.runtime.walking import dead_link

MAX_VOXELS = 2**28
MAX_HEADER_BYTES, MAX_FILE_BYTES = 2**26, 2**33
# Some writers pad a file to a whole block.
_MOST_PADDING_BYTES = 2**16
# A larger claim is tested before memory is spent on it.
_TRUSTED_BYTES = 2**28
_SLAB_BYTES = 2**20
_GZIP_WINDOW = 16 + zlib_ng.MAX_WBITS
_SPACING_ROUNDING = 1e-6
_MM_PER_UNIT_CODE = {1: 1000.0, 3: 0.001}
_DAMAGE: tuple[Any, ...] = (
    OSError,
    EOFError,
    KeyError,
    OverflowError,
    ValueError,
    isal_zlib.error,
    HeaderDataError,
)
_EXPORT_AGAIN = "Copy or export the file again as a 3-D NIfTI volume."

log = logging.getLogger(__name__)


def nifti_stem(name: str) -> str | None:
    """A file name without `.nii` or `.nii.gz`; None for other files and for hidden ones."""
    for ending in (".nii.gz", ".nii"):
        if name.lower().endswith(ending) and not name.startswith("."):
            return name[: -len(ending)]
    return None


def read_grid(path: Path, *, volumes: int = 1) -> Grid:
    """The geometry alone, without reading the voxels."""
    with _opened(path) as stream:
        header = _read_header(stream, path)
        if not (header["qform_code"] or header["sform_code"]):
            log.warning("%s: the header gives no orientation; it is read as LAS.", path)
        return _grid_of(header, path, volumes)


def read_shape(path: Path) -> tuple[int, ...]:
    """As the header claims it, unchecked."""
    with _opened(path) as stream:
        return tuple(map(int, _read_header(stream, path).get_data_shape()))


def read_volume(path: Path) -> Volume:
    """The volume in the file's own axis order and data type."""
    return read_stack(path, 1)[0]


def read_stack(path: Path, volumes: int) -> list[Volume]:
    """The volumes of a 4-D file, which must number `volumes`."""
    with _opened(path) as stream:
        header = _read_header(stream, path)
        grid = _grid_of(header, path, volumes)
        return list(_slabs(stream, header, grid, path, depth=grid.shape[2]))


def read_occupied(path: Path) -> tuple[Crop, Grid]:
    """A crop around the values that are not zero, and the whole grid.

    A mask is nearly empty, so it is searched slab by slab, while each is in the CPU's cache.
    """
    crops: list[Crop] = []
    with _opened(path) as stream:
        header = _read_header(stream, path)
        grid = _grid_of(header, path)
        slice_bytes = grid.shape[0] * grid.shape[1] * header.get_data_dtype().itemsize
        depth = max(_SLAB_BYTES // max(slice_bytes, 1), 1)
        for number, slab in enumerate(_slabs(stream, header, grid, path, depth=depth)):
            if slab.intercept or slab.stored.T.view(np.uint8).max():
                values = slab.values() if slab.is_scaled else slab.stored
                if in_plane := box_in_plane(values):
                    deep = slice(number * depth, number * depth + values.shape[2])
                    crops.append(Crop.at((*in_plane, deep), values[in_plane].copy(order="F")))
    return joined(crops), grid


def _slabs(
    stream: io.BufferedIOBase, header: Any, grid: Grid, path: Path, *, depth: int
) -> Iterator[Volume]:
    """The voxels, `depth` slices at a time. Each slab carries the whole file's grid."""
    dtype = header.get_data_dtype()
    if dtype.kind not in "iuf" or dtype.itemsize > 8:
        raise InputError(path, f"its voxels are {dtype}, not plain numbers.", _EXPORT_AGAIN)
    slope, intercept = header.get_slope_inter()
    offset = max(header.get_data_offset(), header.single_vox_offset)
    if offset > MAX_HEADER_BYTES:
        cause = f"its header is over the limit of {MAX_HEADER_BYTES:,} bytes."
        raise InputError(path, cause, _EXPORT_AGAIN)
    slices = math.prod(map(int, header.get_data_shape()[2:]))
    claimed = math.prod(grid.shape[:2]) * slices * dtype.itemsize
    # gzip passes over any length of zeros after its end. No compressor doubles a file.
    if path.stat().st_size > 2 * (offset + claimed + _MOST_PADDING_BYTES):
        raise _overfull(path)
    if claimed > _TRUSTED_BYTES:
        _skip(stream, offset + claimed - stream.tell())
        _require_end(stream, path)
    stream.seek(offset)
    for start in range(0, slices, depth):
        shape = (*grid.shape[:2], min(depth, slices - start))
        raw = stream.read(size := math.prod(shape) * dtype.itemsize)
        if len(raw) < size:
            raise EOFError("it ends before its last voxel")
        stored = np.frombuffer(raw, dtype).reshape(shape, order="F")
        stored = stored.astype(dtype.newbyteorder("="), copy=False)
        yield Volume(stored, grid) if slope is None else Volume(stored, grid, slope, intercept)
    _require_end(stream, path)


def _skip(stream: io.BufferedIOBase, count: int) -> None:
    while count > 0:
        if not (passed := len(stream.read(min(count, _SLAB_BYTES)))):
            raise EOFError("it ends before its last voxel")
        count -= passed


def _require_end(stream: io.BufferedIOBase, path: Path) -> None:
    # Reading to the end also makes gzip verify its checksum.
    if len(stream.read(_MOST_PADDING_BYTES + 1)) > _MOST_PADDING_BYTES:
        raise _overfull(path)


def _overfull(path: Path) -> InputError:
    return InputError(path, "it holds more data than its header declares.", _EXPORT_AGAIN)


def write_volume(path: Path, volume: Volume, *, repeatable: bool = True) -> None:
    write_atomically(path, packed(volume, repeatable=repeatable))


def packed(volume: Volume, *, repeatable: bool = True) -> bytes:
    """A `.nii.gz` file with a fresh header: no text, no time, so equal volumes give equal bytes.

    Without `repeatable`, isal compresses it twice as fast, but about one time in fifty it
    gives other bytes for the same voxels.
    """
    header = nib.Nifti1Header()
    header.set_data_shape(volume.grid.shape)
    header.set_data_dtype(volume.stored.dtype)
    header.set_qform(volume.grid.affine, code="scanner")
    header.set_sform(volume.grid.affine, code="scanner")
    header.set_zooms(volume.grid.spacing_mm)
    header.set_xyzt_units("mm")
    header.set_slope_inter(volume.slope, volume.intercept)
    header.set_data_offset(header.single_vox_offset)
    packer = (
        zlib_ng.compressobj(1, wbits=_GZIP_WINDOW, strategy=zlib_ng.Z_RLE)
        if repeatable
        else isal_zlib.compressobj(1, wbits=_GZIP_WINDOW)
    )
    head = packer.compress(header.binaryblock.ljust(header.single_vox_offset, b"\0"))
    body = packer.compress(volume.stored.ravel(order="F").view(np.uint8).data)
    return head + body + packer.flush()


@contextmanager
def _opened(path: Path) -> Iterator[io.BufferedIOBase]:
    try:
        require_plain_file(path)
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(
                path, f"it is over the limit of {MAX_FILE_BYTES:,} bytes.", _EXPORT_AGAIN
            )
        with path.open("rb") as file:
            if file.peek(2)[:2] != b"\x1f\x8b":
                yield file
                return
            with igzip.IGzipFile(fileobj=file, mode="rb") as unpacked:  # type: ignore[no-untyped-call]
                yield unpacked
    except FileNotFoundError as error:
        absent = InputError(path, "no such file.", "Check the path.")
        raise (dead_link(path) if path.is_symlink() else absent) from error
    except PermissionError as error:
        raise InputError(path, "you may not read it.", "Make the file readable.") from error
    except EOFError as error:
        cause = "it cannot be read: it is truncated, and ends before its last voxel."
        raise InputError(path, cause, _EXPORT_AGAIN) from error
    except _DAMAGE as error:
        raise InputError(path, f"it cannot be read as NIfTI ({error}).", _EXPORT_AGAIN) from error


def _read_header(stream: io.BufferedIOBase, path: Path) -> Any:
    block = stream.read(nib.Nifti1Header.sizeof_hdr)
    if block[344:347] == b"n+1":
        return nib.Nifti1Header(block, check=False)
    if block[4:7] == b"n+2":
        block += stream.read(nib.Nifti2Header.sizeof_hdr - len(block))
        if len(block) == nib.Nifti2Header.sizeof_hdr:
            return nib.Nifti2Header(block, check=False)
    if starts_as_dicom(block):
        raise InputError(path, "it is a DICOM file under a NIfTI name.", CONVERT)
    raise InputError(path, "it does not start with a NIfTI header.", _EXPORT_AGAIN)


@np.errstate(all="ignore")
def _grid_of(header: Any, path: Path, volumes: int = 1) -> Grid:
    shape = tuple(int(length) for length in header.get_data_shape())
    if len(shape) < 3 or min(shape) < 1 or math.prod(shape[3:]) != volumes:
        expected = "one 3-D volume" if volumes == 1 else f"{volumes} channels of a 3-D volume"
        raise InputError(path, f"its shape {shape} is not that of {expected}.", _EXPORT_AGAIN)
    if math.prod(shape[:3]) > MAX_VOXELS:
        raise InputError(
            path, f"its shape {shape} is over the limit of {MAX_VOXELS:,} voxels.", "Crop it."
        )
    if header["pixdim"][0] not in (-1, 1):
        header["pixdim"][0] = 1  # NIfTI reads a qfac of 0 as 1.
    unit_mm = _MM_PER_UNIT_CODE.get(int(header["xyzt_units"]) % 8, 1.0)
    affine = np.array(header.get_best_affine(), np.float64)
    affine[:3] *= unit_mm
    spacing = np.abs(np.array(header.get_zooms()[:3], np.float64) * unit_mm).astype(np.float32)
    # A tool's 1.0000001 would put every neighbour beyond a tolerance of 1 mm.
    tidy = np.round(spacing.astype(np.float64), 3).astype(np.float32)
    spacing = np.where(np.abs(spacing - tidy) <= _SPACING_ROUNDING * tidy, tidy, spacing)
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise InputError(path, "its header has no usable voxel-to-world matrix.", _EXPORT_AGAIN)
    steps = np.linalg.norm(affine[:3, :3], axis=0)
    if not np.allclose(spacing, steps, rtol=1e-3, atol=0):
        raise InputError(
            path,
            f"its header gives two voxel sizes: {spacing} mm (pixdim) and {steps} mm (affine).",
            "Correct the one that is wrong.",
        )
    return Grid(shape[:3], affine, tuple(map(float, spacing)))
