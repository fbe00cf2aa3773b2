"""Reading MetaImage and NRRD with SimpleITK, and 3D Slicer's segments in them.

SimpleITK ignores a header's units and reads damaged voxels as data, so both are checked here.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from segrely.core.errors import InputError
from segrely.core.image import headers
from segrely.core.image.boxes import Crop
from segrely.core.image.headers import EXPORT_AGAIN, MOST_PADDING_BYTES
from segrely.core.image.volume import Array, Grid, Volume
from segrely.core.runtime.files import decoded

RAW, DEFLATED, TEXT, HEX = "raw", "deflated", "text", "hex"
_MOST_HEADER_BYTES = 2**20
_ENCODINGS = {"gz": DEFLATED, "gzip": DEFLATED, "txt": TEXT, "ascii": TEXT}
_MM_PER_UNIT = {
    r"|\?+|mm|millimet(er|re)s?": 1.0,
    r"m|met(er|re)s?": 1000.0,
    r"dm|decimet(er|re)s?": 100.0,
    r"cm|centimet(er|re)s?": 10.0,
    r"[uµμ]m|microns?|micromet(er|re)s?": 1e-3,
    r"nm|nanomet(er|re)s?": 1e-6,
    r"in|inch(es)?": 25.4,
}
# From each to LPS. ITK turns the spaces without time itself, and takes all others for LPS.
_TIMED_SPACES = {
    "rast|rightanteriorsuperiortime": (-1.0, -1.0, 1.0),
    "last|leftanteriorsuperiortime": (1.0, -1.0, 1.0),
}
_ANATOMICAL = r"(ras|las|lps)t?|(left|right).*superior(time)?"

Triple = tuple[float, ...]
_ONES = (1.0, 1.0, 1.0)

_MOST_OVERLAPPING = 8
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])

_CHUNK_BYTES = 2**18
_DAMAGE: tuple[Any, ...] = (ValueError, isal_zlib.error)
_GZIP_START = b"\x1f\x8b"
_IN_NUMBERS = b"0123456789+-.,eEinfatyINFATY \t\r\n"


@dataclass(frozen=True)
class _Header:
    """What a header declares and SimpleITK does not heed: units, and how the voxels are stored."""

    # The factors from ITK's numbers to LPS millimetres, for each axis of space.
    space_factors: Triple
    # Where the voxels begin.
    start: int
    encoding: str
    # Before the voxels, once they are unpacked. With -1, they are the last bytes of any number.
    skipped_bytes: int = 0
    skipped_lines: int = 0
    # Of those from `start` on, ITK unpacks only so many. 0 stands for all.
    packed_bytes: int = 0
    # Whether ITK reads on where one gzip stream follows another.
    may_have_members: bool = False
    is_big_endian: bool = False
    # As `space_factors`, for each axis of the grid.
    axis_factors: Triple = _ONES
    lacks_orientation: bool = False


@dataclass(frozen=True)
class _Segment:
    """A structure that 3D Slicer lists, and where its voxels are."""

    name: str
    layer: int
    value: int


def header_grid(path: Path, volumes: int) -> Grid:
    """Read the grid of a file that must hold so many volumes."""
    with _opened(path) as (reader, header):
        return _placed(reader, header, path, volumes)[0]


def claimed_shape(path: Path) -> tuple[int, ...]:
    """Read the header's shape, unchecked."""
    with _opened(path) as (reader, _):
        return tuple(reader.GetSize())


def stack(path: Path, volumes: int) -> list[Volume]:
    """Read the file's volumes. Layers of segments are merged into one."""
    with _opened(path) as (reader, header):
        grid, origin = _placed(reader, header, path, volumes)
        voxels = _voxels(reader, header, path)
        if reader.GetNumberOfComponents() > 1:
            voxels = np.moveaxis(voxels, 0, -1)
        layers = list(np.moveaxis(voxels.reshape(*voxels.shape[:3], -1), -1, 0))
        if len(layers) > volumes:
            layers = [_flattened(layers, _segments(reader))]
    return [Volume(Crop(each, origin).part(grid.box).values, grid) for each in layers]


def segment_names(path: Path) -> tuple[dict[int, str], bool]:
    """The segments' names by the value that each is read as, and whether they lay in layers."""
    with _opened(path) as (reader, _):
        segments = _segments(reader)
        if reader.GetNumberOfComponents() > 1:
            return {2**number: each.name for number, each in enumerate(segments)}, True
        return {each.value: each.name for each in segments}, False


def _voxels(reader: Any, header: _Header, path: Path) -> Array:
    import SimpleITK

    dtype = SimpleITK.GetArrayFromImage(SimpleITK.Image([1, 1], reader.GetPixelID())).dtype
    if dtype.kind not in "iuf":
        raise InputError(path, f"its voxels are {dtype}, not plain numbers.", EXPORT_AGAIN)
    size, components = reader.GetSize(), reader.GetNumberOfComponents()
    values = _checked_values(path, header, math.prod(size) * components, dtype)
    # ITK moves an axis of channels, wherever the file has it.
    if values is None or len(size) > 3 or components > 1:
        return np.asarray(SimpleITK.GetArrayFromImage(reader.Execute()).T)
    return values.reshape(size, order="F")


def _segments(reader: Any) -> list[_Segment]:
    """Before Slicer 4.11, each had a layer of its own, with the value 1."""
    segments: list[_Segment] = []
    while reader.HasMetaDataKey(f"Segment{len(segments)}_ID"):
        keys = (f"Segment{len(segments)}_{key}" for key in ("Name", "Layer", "LabelValue"))
        name, layer, value = (_field(reader, key) for key in keys)
        segments.append(_Segment(name, int(layer or len(segments)), int(value or 1)))
    return segments


def _flattened(layers: list[Array], segments: list[_Segment]) -> Array:
    """Each segment sets one bit."""
    if len(segments) > _MOST_OVERLAPPING:
        raise ValueError(f"it has layers, and over {_MOST_OVERLAPPING} segments")
    bits = [(layers[each.layer] == each.value) * np.uint8(2**n) for n, each in enumerate(segments)]
    return np.asfortranarray(np.bitwise_or.reduce(bits))


@np.errstate(all="ignore")
def _placed(reader: Any, header: _Header, path: Path, volumes: int) -> tuple[Grid, tuple[int, ...]]:
    """The grid, and where the file's first voxel lies on it: Slicer may crop a segmentation."""
    size, axes = tuple(reader.GetSize()), reader.GetDimension()
    components = 1 if _segments(reader) else reader.GetNumberOfComponents()
    headers.require_volumes((*size, components) if components > 1 else size, volumes, path)
    spacing, affine = np.array(reader.GetSpacing()[:3]), np.eye(4)
    affine[:3, :3] = np.reshape(reader.GetDirection(), (axes, axes))[:3, :3] * spacing
    affine[:3, 3] = reader.GetOrigin()[:3]
    in_mm = affine * np.outer([*header.space_factors, 1], [*header.axis_factors, 1])
    spacing *= np.linalg.norm(in_mm[:3, :3], axis=0) / np.linalg.norm(affine[:3, :3], axis=0)
    affine, shape = _LPS_TO_RAS @ in_mm, size[:3]
    origin: tuple[int, ...] = (0, 0, 0)

    parameters = _field(reader, "Segmentation_ConversionParameters")
    drawn_on = re.search(r"Reference image geometry\|((?:[^;|]+;){22})", parameters)
    if drawn_on and (offset := _field(reader, "Segmentation_ReferenceImageExtentOffset")):
        numbers = np.array(drawn_on[1].split(";")[:-1], float)
        whole, first, last = numbers[:16].reshape(4, 4), numbers[16::2], numbers[17::2]
        # An empty segmentation is one voxel, whose own geometry means nothing.
        if shape == (1, 1, 1) or np.allclose(whole[:3, :3], affine[:3, :3], atol=1e-4):
            origin = tuple(map(int, np.array(offset.split(), float) - first))
            affine, shape = whole, tuple(map(int, last - first + 1))
            affine[:3, 3] += whole[:3, :3] @ first
            spacing = np.linalg.norm(affine[:3, :3], axis=0)
            headers.require_volumes(shape, 1, path)
    grid = headers.checked_grid(shape, affine, spacing, path)
    return replace(grid, lacks_orientation=header.lacks_orientation), origin


def _field(reader: Any, key: str) -> str:
    return str(reader.GetMetaData(key)) if reader.HasMetaDataKey(key) else ""


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, _Header]]:
    import SimpleITK

    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    reader, is_nrrd = SimpleITK.ImageFileReader(), path.suffix.lower() == ".nrrd"
    try:
        with headers.open_image(path) as file:
            start = file.read(_MOST_HEADER_BYTES)
        header = (_of_nrrd if is_nrrd else _of_metaimage)(start, path)
        reader.SetImageIO("NrrdImageIO" if is_nrrd else "MetaImageIO")
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        yield reader, header
    except (RuntimeError, IndexError, OverflowError, TypeError, ValueError) as error:
        said = " ".join(str(error).split())[-200:]
        raise InputError(path, f"it cannot be read ({said}).", EXPORT_AGAIN) from error


def _of_nrrd(start: bytes, path: Path) -> _Header:
    end = re.search(rb"\r?\n\r?\n", start)
    if not end or re.search(rb"(?i)(^|[\r\n])\s*data ?file\s*:", start[: end.start()]):
        raise _detached(path)
    pairs = re.findall(r"(?m)^([A-Za-z ]+): (.*)", decoded(start[: end.start()]))
    fields = {name.replace(" ", "").lower(): value.strip() for name, value in pairs}
    encoding = fields.get("encoding", "").lower()
    skipped_bytes, skipped_lines = (int(fields.get(name, 0)) for name in ("byteskip", "lineskip"))
    space = re.sub(r"[- ]", "", fields.get("space", "").lower())
    signs = next((s for names, s in _TIMED_SPACES.items() if re.fullmatch(names, space)), _ONES)
    space_units = re.findall(r'"(.*?)"', fields.get("spaceunits", ""))
    units = re.findall(r'"(.*?)"', fields.get("units", ""))
    # An axis of channels has no spacing.
    sized = zip(units, fields.get("spacings", "").lower().split(), strict=False)
    axis_factors = _in_mm([unit for unit, size in sized if size != "nan"], path)
    # ITK can name no space for four axes, and means LPS.
    is_oriented = re.fullmatch(_ANATOMICAL, space) or fields.get("spacedimension") == "4"
    factors = tuple(mm * sign for mm, sign in zip(_in_mm(space_units, path), signs, strict=True))
    return _Header(
        factors,
        *(end.end(), _ENCODINGS.get(encoding, encoding), skipped_bytes, skipped_lines),
        may_have_members=True,
        is_big_endian=fields.get("endian", "").lower() == "big",
        axis_factors=axis_factors,
        lacks_orientation=not is_oriented,
    )


def _of_metaimage(start: bytes, path: Path) -> _Header:
    named = list(re.finditer(rb"(?i)ElementDataFile\s*[=:]\s*([^\r\n]*)\r?\n?", start))
    if {each[1].strip().lower() for each in named} != {b"local"}:
        raise _detached(path)
    end = named[0].end()
    pairs = re.findall(r"(?m)^[ \t]*(\w+)[ \t]*[=:](.*)", decoded(start[:end]))
    fields = {name: value.strip() for name, value in pairs}
    byte_order = fields.get("BinaryDataByteOrderMSB", fields.get("ElementByteOrderMSB", ""))
    is_binary, is_packed, is_big = (
        word.startswith(("T", "t", "1"))
        for word in (fields.get("BinaryData", "True"), fields.get("CompressedData", ""), byte_order)
    )
    skip, size = (int(float(fields.get(name, 0))) for name in ("HeaderSize", "CompressedDataSize"))
    encoding = TEXT if not is_binary else DEFLATED if is_packed else RAW
    factors, first = _in_mm([fields.get("DistanceUnits", "")] * 3, path), skip if skip > 0 else end
    return _Header(factors, first, encoding, min(skip, 0), packed_bytes=size, is_big_endian=is_big)


def _in_mm(units: list[str], path: Path) -> Triple:
    """For the first three axes. Those without a unit are in millimetres."""
    found = []
    for unit in [*units, "", "", ""][:3]:
        known = [mm for name, mm in _MM_PER_UNIT.items() if re.fullmatch(name, unit.lower())]
        if not known:
            cause = f"its header gives lengths in {unit!r}, which is no known unit."
            raise headers.VoxelSizeError(path, cause, "Give them in m, cm, mm or um.")
        found.append(known[0])
    return tuple(found)


def _detached(path: Path) -> InputError:
    """A header may name any other file for its voxels, and so pass a reference for a mask."""
    cause = "it is damaged, or its voxels lie in another file."
    return InputError(path, cause, "Save it as one .mha, .nrrd or .nii.gz file.")


def _checked_values(path: Path, header: _Header, count: int, dtype: np.dtype) -> Array | None:
    """Refuse a file that does not hold that many values. Only compressed ones have a checksum.

    Testing it unpacks them, so those are returned, in the file's order.
    """
    size = count * dtype.itemsize
    expected, unpacked = size + max(header.skipped_bytes, 0), bytearray()
    with headers.open_image(path) as file:
        file.seek(header.start)
        for _ in range(header.skipped_lines):
            if not file.readline():
                break
        try:
            if header.encoding == DEFLATED:
                unpacked = _unpacked(file, header, expected + MOST_PADDING_BYTES)
                spare = len(unpacked) - expected
            elif header.encoding == TEXT:
                file.seek(max(header.skipped_bytes, 0), 1)
                spare = _numbers(file) - count
            elif header.encoding in (RAW, HEX):
                digits = 2 if header.encoding == HEX else 1
                spare = path.stat().st_size - file.tell() - expected * digits
            else:
                cause = f"its encoding, {header.encoding!r}, is not supported."
                raise InputError(path, cause, "Save it raw, or with gzip.")
        except _DAMAGE as error:
            cause = f"it cannot be read: its voxels are damaged ({error})."
            raise InputError(path, cause, EXPORT_AGAIN) from error
    if spare < 0:
        cause = "it cannot be read: it is truncated, and ends before its last voxel."
        raise InputError(path, cause, EXPORT_AGAIN)
    may_be_padded = header.encoding == RAW or header.skipped_bytes < 0
    if header.encoding != HEX and spare > MOST_PADDING_BYTES * may_be_padded:
        cause = "it is damaged: it holds more data than its header declares."
        raise InputError(path, cause, EXPORT_AGAIN)
    if header.encoding != DEFLATED:
        return None
    stored = dtype.newbyteorder(">" if header.is_big_endian else "<")
    return np.frombuffer(unpacked, stored, count, len(unpacked) - size).astype(dtype, copy=False)


def _unpacked(file: BufferedReader, header: _Header, most_bytes: int) -> bytearray:
    """Each stream is read to its end, where its checksum is, unless it passes `most_bytes`."""
    unpacked, first = bytearray(), file.tell()
    while True:
        is_gzip = _goes_on_with_gzip(file)
        stream = isal_zlib.decompressobj(isal_zlib.MAX_WBITS + 16 * is_gzip)
        while not stream.eof:
            packed = stream.unconsumed_tail or file.read(_CHUNK_BYTES)
            unpacked += (more := stream.decompress(packed, _CHUNK_BYTES))
            if len(unpacked) > most_bytes:
                return unpacked
            if not (packed or more or stream.eof):
                raise ValueError("they end before their checksum")
        file.seek(-len(stream.unused_data), 1)
        if 0 < header.packed_bytes < file.tell() - first:
            raise ValueError("they are longer than CompressedDataSize")
        if not (is_gzip and header.may_have_members and _goes_on_with_gzip(file)):
            return unpacked


def _goes_on_with_gzip(file: BufferedReader) -> bool:
    start = file.read(len(_GZIP_START))
    file.seek(-len(start), 1)
    return start == _GZIP_START


def _numbers(file: BufferedReader) -> int:
    count, was_in_number = 0, False
    while chunk := file.read(_CHUNK_BYTES):
        if chunk.translate(None, _IN_NUMBERS):
            raise ValueError("some are no numbers")
        spaced = chunk.replace(b",", b" ")
        count += len(spaced.split()) - (was_in_number and not spaced[:1].isspace())
        was_in_number = not spaced[-1:].isspace()
    return count
