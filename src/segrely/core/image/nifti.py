"""Reading and writing NIfTI: nibabel for headers, isal and zlib-ng for speed."""

import io
import logging
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.spatialimages import HeaderDataError
from zlib_ng import zlib_ng

from segrely.core.errors import InputError
from segrely.core.image import headers
from segrely.core.image.boxes import Crop, box_in_plane, joined
from segrely.core.image.headers import EXPORT_AGAIN, MOST_PADDING_BYTES
from segrely.core.image.volume import Array, Grid, ShearedSpacing, Volume, is_sheared, upright
from segrely.core.runtime.files import write_atomically

_MM_PER_UNIT_CODE = {1: 1000.0, 3: 0.001}
_SCANNER_CODE = 1
# Marks a sample, mask or map of a photograph.
_PHOTO = b"photograph"
# Far above the rounding of a quaternion, below the least shear that counts.
_SAME_AXIS = 3e-4

_Stream = io.BufferedIOBase
MAX_HEADER_BYTES = 2**26
# A larger claim is tested before memory is spent on it.
_TRUSTED_BYTES = 2**28
_SLAB_BYTES = 2**20
_COMMENT_CODE, _MOST_TEXT_BYTES = 6, 2**20
_GZIP_WINDOW = 16 + zlib_ng.MAX_WBITS
_DAMAGE: Any = (OSError, KeyError, OverflowError, ValueError, isal_zlib.error, HeaderDataError)

log = logging.getLogger(__name__)


def header_grid(path: Path, volumes: int) -> Grid:
    """Read the grid of a file that must hold so many volumes."""
    with _opened(path) as (_, header):
        if not (header["qform_code"] or header["sform_code"]):
            log.warning("%s: the header gives no orientation; it is read as LAS.", path)
        return _grid_of(header, path, volumes)


def claimed_shape(path: Path) -> tuple[int, ...]:
    """Read the header's shape, unchecked."""
    with _opened(path) as (_, header):
        return tuple(map(int, header.get_data_shape()))


def claimed_type(path: Path) -> np.dtype:
    """Read the header's data type."""
    with _opened(path) as (_, header):
        stored: np.dtype = header.get_data_dtype()
        return stored


def claimed_voxel_mm3(path: Path) -> float:
    """A voxel's volume by pixdim alone, in a file whose unit is the millimetre."""
    with _opened(path) as (_, header):
        return math.prod(map(float, header.get_zooms()[:3]))


def header_texts(path: Path) -> tuple[str, str]:
    """The header's description, and all that lies between the header and the voxels."""
    with _opened(path) as (stream, header):
        between = min(max(header.get_data_offset() - header.sizeof_hdr, 0), _MOST_TEXT_BYTES)
        return header["descrip"].item().decode("latin-1"), stream.read(between).decode("latin-1")


def stack(path: Path, volumes: int) -> list[Volume]:
    """Read the file's volumes."""
    with _opened(path) as (stream, header):
        grid = _grid_of(header, path, volumes)
        return list(_slabs(stream, header, grid, path, depth=grid.shape[2]))


def occupied(path: Path) -> tuple[Crop, Grid]:
    """Read a crop around a mask, and the grid. Each slab is searched while it is in the cache."""
    crops: list[Crop] = []
    with _opened(path) as (stream, header):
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


def write_volume(path: Path, volume: Volume, *, is_smooth: bool = False) -> None:
    """Write a `.nii.gz` file, as `packed` makes it."""
    write_atomically(path, packed(volume, is_smooth=is_smooth))


def packed(
    volume: Volume, *, is_smooth: bool = False, description: str = "", comment: str = ""
) -> bytes:
    """A `.nii.gz` file with a fresh header. It has no time, so equal volumes give equal bytes.

    Only in a smooth volume does a search for repeated rows pay. isal is faster, but about one time
    in fifty it gives other bytes for the same voxels.
    """
    header = nib.Nifti1Header()
    header.set_data_shape(volume.grid.shape)
    header.set_data_dtype(volume.stored.dtype)
    _set_forms(header, volume.grid)
    header.set_slope_inter(volume.slope, volume.intercept)
    header["descrip"], extension = description.encode(), bytes(4)
    if text := comment.encode():
        size = (8 + len(text)) // 16 * 16 + 16
        extension = struct.pack(f"=4Bii{size - 8}s", 1, 0, 0, 0, size, _COMMENT_CODE, text)
    header.set_data_offset(header.sizeof_hdr + len(extension))
    packer = (
        zlib_ng.compressobj(5, wbits=_GZIP_WINDOW)
        if is_smooth
        else zlib_ng.compressobj(1, wbits=_GZIP_WINDOW, strategy=zlib_ng.Z_RLE)
    )
    head = packer.compress(header.binaryblock + extension)
    body = packer.compress(volume.stored.ravel(order="F").view(np.uint8).data)
    return head + body + packer.flush()


def _slabs(stream: _Stream, header: Any, grid: Grid, path: Path, *, depth: int) -> Iterator[Volume]:
    """The voxels, `depth` slices at a time. Each slab carries the whole file's grid."""
    dtype = header.get_data_dtype()
    if dtype.kind not in "iuf" or dtype.itemsize > 8:
        raise InputError(path, f"its voxels are {dtype}, not plain numbers.", EXPORT_AGAIN)
    slope, intercept = header.get_slope_inter()
    offset = max(header.get_data_offset(), header.single_vox_offset)
    if offset > MAX_HEADER_BYTES:
        cause = f"its header is over the limit of {MAX_HEADER_BYTES:,} bytes."
        raise InputError(path, cause, EXPORT_AGAIN)
    slices = math.prod(map(int, header.get_data_shape()[2:]))
    claimed = math.prod(grid.shape[:2]) * slices * dtype.itemsize
    # gzip passes over any length of zeros after its end. No compressor doubles a file.
    if path.stat().st_size > 2 * (offset + claimed + MOST_PADDING_BYTES):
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


def _skip(stream: _Stream, count: int) -> None:
    while count > 0:
        if not (passed := len(stream.read(min(count, _SLAB_BYTES)))):
            raise EOFError("it ends before its last voxel")
        count -= passed


def _require_end(stream: _Stream, path: Path) -> None:
    # Reading to the end also makes gzip verify its checksum.
    if len(stream.read(MOST_PADDING_BYTES + 1)) > MOST_PADDING_BYTES:
        raise _overfull(path)


def _overfull(path: Path) -> InputError:
    return InputError(path, "it holds more data than its header declares.", EXPORT_AGAIN)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[_Stream, Any]]:
    """Open the file and read its header. Damage that the block meets is explained."""
    try:
        with headers.open_image(path) as file:
            if file.peek(2)[:2] != b"\x1f\x8b":
                yield file, _read_header(file, path)
                return
            with igzip.IGzipFile(fileobj=file, mode="rb") as unpacked:  # type: ignore[no-untyped-call]
                yield unpacked, _read_header(unpacked, path)
    except EOFError as error:
        cause = "it cannot be read: it is truncated, and ends before its last voxel."
        raise InputError(path, cause, EXPORT_AGAIN) from error
    except _DAMAGE as error:
        raise InputError(path, f"it cannot be read as NIfTI ({error}).", EXPORT_AGAIN) from error


def _read_header(stream: _Stream, path: Path) -> Any:
    block = stream.read(nib.Nifti1Header.sizeof_hdr)
    if block[344:347] == b"n+1":
        return nib.Nifti1Header(block, check=False)
    if block[4:7] == b"n+2":
        block += stream.read(nib.Nifti2Header.sizeof_hdr - len(block))
        if len(block) == nib.Nifti2Header.sizeof_hdr:
            return nib.Nifti2Header(block, check=False)
    if headers.starts_as_dicom(block):
        raise InputError(path, "it is a DICOM file under a NIfTI name.", headers.CONVERT)
    raise InputError(path, "it does not start with a NIfTI header.", EXPORT_AGAIN)


@np.errstate(all="ignore")
def _grid_of(header: Any, path: Path, volumes: int = 1) -> Grid:
    """The grid that a header's sform, qform and pixdim declare together."""
    if header["dim"][0] == 2:
        _add_third_axis(header)
    shape = tuple(int(length) for length in header.get_data_shape())
    headers.require_volumes(shape, volumes, path)
    if header["pixdim"][0] not in (-1, 1):
        header["pixdim"][0] = 1  # NIfTI reads a qfac of 0 as 1.
    in_mm = np.diag([_MM_PER_UNIT_CODE.get(int(header["xyzt_units"]) % 8, 1.0)] * 3 + [1])
    affine, qform = np.array(header.get_best_affine(), np.float64), _qform_of(header)
    pixdim = np.abs(np.array(header.get_zooms()[:3], np.float64))
    if _lacks_sizes(affine, pixdim, has_qform=qform is not None):
        # As ITK, and so nnU-Net, reads it.
        keeps_sform = qform is None or header["sform_code"] == _SCANNER_CODE
        affine = affine * [*pixdim, 1] if keeps_sform else np.asarray(qform)
    steps = None if qform is None else _tilted_steps(affine[:3, :3], qform[:3, :3])
    unit_mm, affine = in_mm[0, 0], affine * in_mm.diagonal()[:, None]
    steps_mm = None if steps is None else steps * unit_mm
    grid = headers.checked_grid(shape[:3], affine, pixdim * unit_mm, path, steps_mm)
    if header["intent_name"] == _PHOTO and shape[2] == 1:
        grid = replace(grid, is_of_photo=True)
    if qform is None or not header["sform_code"]:
        return replace(grid, lacks_orientation=not (header["qform_code"] or header["sform_code"]))
    return _compared(grid, replace(grid, affine=in_mm @ qform), path)


def _add_third_axis(header: Any) -> None:
    """Make a header of two axes one of one slice. Programs leave its third step at will."""
    header["dim"][[0, 3]] = 3, 1
    sform = header.get_sform()
    if not sform[:3, 2].any():
        across = np.cross(sform[:3, 0], sform[:3, 1])
        for row, step in zip("xyz", across / np.linalg.norm(across), strict=True):
            header[f"srow_{row}"][2] = step
    thickness = np.linalg.norm(header.get_sform()[:3, 2]) if header["sform_code"] else 0
    header["pixdim"][3] = thickness or header["pixdim"][3] or 1


def _set_forms(header: Any, grid: Grid) -> None:
    """Put the grid into a header so that `_grid_of` gives it back, with its shear."""
    qform, spacing = grid.affine.copy(), grid.spacing_mm
    if isinstance(spacing, ShearedSpacing):
        slice_axis = int(np.argmax(np.linalg.norm(spacing.steps, axis=0) / spacing))
        qform[:3, :3] = upright(spacing.steps, slice_axis)
    header.set_qform(qform, code=_SCANNER_CODE)
    header.set_sform(grid.affine, code=_SCANNER_CODE)
    header.set_zooms(spacing)
    header.set_xyzt_units("mm")
    if grid.is_of_photo:
        header["intent_name"] = _PHOTO


def _qform_of(header: Any) -> Array | None:
    try:
        qform: Array | None = header.get_qform(coded=True)[0]
    except (ValueError, HeaderDataError):
        return None
    return qform if qform is not None and np.isfinite(qform).all() else None


def _lacks_sizes(sform: Array, pixdim: Array, *, has_qform: bool) -> bool:
    """Whether it holds directions alone, as ACDC's does.

    Where no qform bears pixdim out, only a sform without an origin gives way, and only to the
    sizes of a stack of slices. Of two sizes of cubes, either may be true.
    """
    lengths = np.linalg.norm(sform[:3, :3], axis=0)
    is_unit = headers.is_same_size(lengths, 1.0) and not is_sheared(sform[:3, :3])
    is_borne_out = has_qform or not (sform[:3, 3].any() or headers.is_same_size(pixdim, pixdim[0]))
    return is_unit and is_borne_out and not headers.is_same_size(lengths, pixdim)


def _tilted_steps(sform: Array, qform: Array) -> Array | None:
    """The true steps, where the qform has the sform's slices and stacks them at right angles.

    So dcm2niix writes a tilted gantry. Its sform's step from slice to slice has the right
    direction, but only the length that lies across the slices.
    """
    if not is_sheared(sform):
        return None
    lengths = np.linalg.norm(qform, axis=0)
    differs = np.linalg.norm(sform - qform, axis=0) > _SAME_AXIS * lengths
    stretch = np.where(differs, lengths**2 / (sform * qform).sum(axis=0), 1)
    is_tilt = differs.sum() == 1 and (stretch > 0).all() and np.isfinite(stretch).all()
    return np.asarray(sform * stretch) if is_tilt else None


def _compared(grid: Grid, by_qform: Grid, path: Path) -> Grid:
    """The grid, with a qform that contradicts it on record."""
    gap_mm = grid.largest_gap_mm(by_qform)
    if isinstance(grid.spacing_mm, ShearedSpacing) and grid.axis_codes == by_qform.axis_codes:
        # A qform cannot hold a shear, so only its first voxel must agree.
        gap_mm = float(np.abs(grid.affine - by_qform.affine)[:, 3].max())
    if gap_mm < min(grid.spacing_mm) / 2:
        return grid
    log.warning(
        "%s: its qform (%s) contradicts its sform (%s), which is the one that is read, by up to "
        "%.3g mm. %s",
        *(path, by_qform.axis_codes, grid.axis_codes, gap_mm, headers.ONE_FORM),
    )
    return replace(grid, qform_codes=by_qform.axis_codes)
