"""What the header of a MetaImage or NRRD file declares, and SimpleITK does not heed."""

import re
from dataclasses import dataclass
from pathlib import Path

from segrely.core.errors import InputError
from segrely.core.image.headers import VoxelSizeError, open_image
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


@dataclass(frozen=True)
class Body:
    """Where the voxels lie in the file, and how."""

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


@dataclass(frozen=True)
class TextHeader:
    body: Body
    # The factors from ITK's numbers to LPS millimetres: for each axis of space, and of the grid.
    space_factors: Triple
    axis_factors: Triple = _ONES
    lacks_orientation: bool = False


def is_nrrd(path: Path) -> bool:
    return path.suffix.lower() == ".nrrd"


def read_text_header(path: Path) -> TextHeader:
    with open_image(path) as file:
        start = file.read(_MOST_HEADER_BYTES)
    return (_of_nrrd if is_nrrd(path) else _of_metaimage)(start, path)


def _of_nrrd(start: bytes, path: Path) -> TextHeader:
    end = re.search(rb"\r?\n\r?\n", start)
    if not end or re.search(rb"(?i)(^|[\r\n])\s*data ?file\s*:", start[: end.start()]):
        raise _detached(path)
    pairs = re.findall(r"(?m)^([A-Za-z ]+): (.*)", decoded(start[: end.start()]))
    fields = {name.replace(" ", "").lower(): value.strip() for name, value in pairs}
    encoding = fields.get("encoding", "").lower()
    skipped_bytes, skipped_lines = (int(fields.get(name, 0)) for name in ("byteskip", "lineskip"))
    body = Body(
        end.end(),
        _ENCODINGS.get(encoding, encoding),
        skipped_bytes,
        skipped_lines,
        may_have_members=True,
        is_big_endian=fields.get("endian", "").lower() == "big",
    )

    space = re.sub(r"[- ]", "", fields.get("space", "").lower())
    signs = next((s for names, s in _TIMED_SPACES.items() if re.fullmatch(names, space)), _ONES)
    space_units, units = (
        re.findall(r'"(.*?)"', fields.get(k, "")) for k in ("spaceunits", "units")
    )
    # An axis of channels has no spacing.
    sized = zip(units, fields.get("spacings", "").lower().split(), strict=False)
    axis_factors = _in_mm([unit for unit, size in sized if size != "nan"], path)
    # ITK can name no space for four axes, and means LPS.
    is_oriented = re.fullmatch(_ANATOMICAL, space) or fields.get("spacedimension") == "4"
    factors = tuple(mm * sign for mm, sign in zip(_in_mm(space_units, path), signs, strict=True))
    return TextHeader(body, factors, axis_factors, not is_oriented)


def _of_metaimage(start: bytes, path: Path) -> TextHeader:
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
    body = Body(
        skip if skip > 0 else end, encoding, min(skip, 0), packed_bytes=size, is_big_endian=is_big
    )
    return TextHeader(body, _in_mm([fields.get("DistanceUnits", "")] * 3, path))


def _in_mm(units: list[str], path: Path) -> Triple:
    """For the first three axes. Those without a unit are in millimetres."""
    found = []
    for unit in [*units, "", "", ""][:3]:
        known = [mm for name, mm in _MM_PER_UNIT.items() if re.fullmatch(name, unit.lower())]
        if not known:
            cause = f"its header gives lengths in {unit!r}, which is no known unit."
            raise VoxelSizeError(path, cause, "Give them in m, cm, mm or um.")
        found.append(known[0])
    return tuple(found)


def _detached(path: Path) -> InputError:
    """A header may name any other file for its voxels, and so pass a reference for a mask."""
    cause = "it is damaged, or its voxels lie in another file."
    return InputError(path, cause, "Save it as one .mha, .nrrd or .nii.gz file.")
