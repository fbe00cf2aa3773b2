"""Telling whether earlier work was made from the same inputs."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from isal import isal_zlib

from segrely.core.errors import InputError

_BLOCK_BYTES = 2**18


def fingerprint(paths: Iterable[Path], *settings: object) -> str:
    """A digest of the files' contents, in order, and of settings that JSON can hold.

    Names and times do not count. It notices accidents, not forgery: each block gives a CRC-32,
    which is several times faster than SHA-256 of the files.
    """
    contents = [_block_checksums(path) for path in paths]
    return hashlib.sha256(json.dumps([contents, settings], sort_keys=True).encode()).hexdigest()


def _block_checksums(path: Path) -> list[tuple[int, int]] | None:
    # A pipe or a device would never end.
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
            return [(len(block), isal_zlib.crc32(block)) for block in blocks]
    except OSError as error:
        raise InputError(
            path, f"it cannot be read ({error.strerror}).", "Make the file readable."
        ) from error
