"""Testing the voxels of a MetaImage or NRRD file for damage, which SimpleITK reads as data."""

from io import BufferedReader
from pathlib import Path
from typing import Any

from isal import isal_zlib

from segrely.core.errors import InputError
from segrely.core.image.headers import EXPORT_AGAIN, MOST_PADDING_BYTES, open_image
from segrely.core.image.text_headers import DEFLATED, HEX, RAW, TEXT, Body

_CHUNK_BYTES = 2**18
_DAMAGE: tuple[Any, ...] = (ValueError, isal_zlib.error)
_GZIP_START = b"\x1f\x8b"
_IN_NUMBERS = b"0123456789+-.,eEinfatyINFATY \t\r\n"


def require_whole(path: Path, body: Body, values: int, value_bytes: int) -> None:
    """The file must hold that many values. Only compressed ones have a checksum."""
    expected = values * value_bytes + max(body.skipped_bytes, 0)
    with open_image(path) as file:
        file.seek(body.start)
        for _ in range(body.skipped_lines):
            if not file.readline():
                break
        try:
            if body.encoding == DEFLATED:
                spare = _unpacked_bytes(file, body, expected + MOST_PADDING_BYTES) - expected
            elif body.encoding == TEXT:
                file.seek(max(body.skipped_bytes, 0), 1)
                spare = _numbers(file) - values
            elif body.encoding in (RAW, HEX):
                spare = path.stat().st_size - file.tell() - expected * (1 + (body.encoding == HEX))
            else:
                cause = f"its encoding, {body.encoding!r}, is not supported."
                raise InputError(path, cause, "Save it raw, or with gzip.")
        except _DAMAGE as error:
            cause = f"it cannot be read: its voxels are damaged ({error})."
            raise InputError(path, cause, EXPORT_AGAIN) from error
    if spare < 0:
        cause = "it cannot be read: it is truncated, and ends before its last voxel."
        raise InputError(path, cause, EXPORT_AGAIN)
    most_spare = MOST_PADDING_BYTES if body.encoding == RAW else 0
    if spare > most_spare and body.encoding != HEX and body.skipped_bytes >= 0:
        raise InputError(
            path, "it is damaged: it holds more data than its header declares.", EXPORT_AGAIN
        )


def _unpacked_bytes(file: BufferedReader, body: Body, most: int) -> int:
    """Each stream is read to its end, where its checksum is, unless it passes `most`."""
    count, first = 0, file.tell()
    while True:
        is_gzip = _goes_on_with_gzip(file)
        stream = isal_zlib.decompressobj(isal_zlib.MAX_WBITS + 16 * is_gzip)
        while not stream.eof:
            packed = stream.unconsumed_tail or file.read(_CHUNK_BYTES)
            count += (more := len(stream.decompress(packed, _CHUNK_BYTES)))
            if count > most:
                return count
            if not (packed or more or stream.eof):
                raise ValueError("they end before their checksum")
        file.seek(-len(stream.unused_data), 1)
        if 0 < body.packed_bytes < file.tell() - first:
            raise ValueError("they are longer than CompressedDataSize")
        if not (is_gzip and body.may_have_members and _goes_on_with_gzip(file)):
            return count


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
