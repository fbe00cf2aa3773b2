"""Telling whether earlier work was made from the same inputs."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from isal import isal_zlib

from segrely.core.errors import InputError

_BLOCK_BYTES = 2**18
_IMAGE_SUFFIXES = (".gz", ".nii", ".nrrd", ".mha")


def fingerprint(paths: Iterable[Path], *settings: object) -> str:
    """A digest of the files' contents, in order, and of settings that JSON can hold.

    Names count only within a folder, and times never. It notices accidents, not forgery: each
    block gives a CRC-32, which is several times faster than SHA-256 of the files.
    """
    contents = [_of_folder(path) if path.is_dir() else _block_checksums(path) for path in paths]
    return hashlib.sha256(json.dumps([contents, settings], sort_keys=True).encode()).hexdigest()


def _of_folder(folder: Path) -> dict[str, object] | None:
    """Of its images, since in a mask with a file for each structure their names are the labels."""
    images = (path for path in folder.glob("[!.]*") if path.suffix.lower() in _IMAGE_SUFFIXES)
    return {path.name: _block_checksums(path) for path in images} or None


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
