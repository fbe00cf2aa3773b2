"""Testing the voxels of a MetaImage or NRRD file for damage, which SimpleITK reads as data."""

from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from segrely.core.errors import InputError
from segrely.core.image.headers import EXPORT_AGAIN, MOST_PADDING_BYTES, open_image
from segrely.core.image.text_headers import DEFLATED, HEX, RAW, TEXT, Body
from segrely.core.image.volume import Array

_CHUNK_BYTES = 2**18
_DAMAGE: tuple[Any, ...] = (ValueError, isal_zlib.error)
_GZIP_START = b"\x1f\x8b"
_IN_NUMBERS = b"0123456789+-.,eEinfatyINFATY \t\r\n"


def checked_values(path: Path, body: Body, count: int, dtype: np.dtype) -> Array | None:
    """Refuse a file that does not hold that many values. Only compressed ones have a checksum.

    Testing it unpacks them, so those are returned, in the file's order.
    """
    size = count * dtype.itemsize
    expected, unpacked = size + max(body.skipped_bytes, 0), bytearray()
    with open_image(path) as file:
        file.seek(body.start)
        for _ in range(body.skipped_lines):
            if not file.readline():
                break
        try:
            if body.encoding == DEFLATED:
                unpacked = _unpacked(file, body, expected + MOST_PADDING_BYTES)
                spare = len(unpacked) - expected
            elif body.encoding == TEXT:
                file.seek(max(body.skipped_bytes, 0), 1)
                spare = _numbers(file) - count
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
    may_be_padded = body.encoding == RAW or body.skipped_bytes < 0
    if body.encoding != HEX and spare > MOST_PADDING_BYTES * may_be_padded:
        cause = "it is damaged: it holds more data than its header declares."
        raise InputError(path, cause, EXPORT_AGAIN)
    if body.encoding != DEFLATED:
        return None
    stored = dtype.newbyteorder(">" if body.is_big_endian else "<")
    return np.frombuffer(unpacked, stored, count, len(unpacked) - size).astype(dtype, copy=False)


def _unpacked(file: BufferedReader, body: Body, most_bytes: int) -> bytearray:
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
        if 0 < body.packed_bytes < file.tell() - first:
            raise ValueError("they are longer than CompressedDataSize")
        if not (is_gzip and body.may_have_members and _goes_on_with_gzip(file)):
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
