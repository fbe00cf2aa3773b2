"""Packing and unpacking a kit's tarballs: the weights and the demo data."""

import gzip
import tarfile
from collections.abc import Mapping
from pathlib import Path

from segrely.core.runtime.files import atomic_path


def write_tarball(tarball: Path, files: Mapping[str, Path]) -> None:
    """Pack `files`. The same content gives the same bytes, and so the same hash."""
    with (
        atomic_path(tarball) as partial,
        partial.open("wb") as file,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w") as tar,
    ):
        for name, path in sorted(files.items()):
            # A fresh entry has no owner and no time, and everyone may read it.
            entry = tarfile.TarInfo(name)
            entry.size = path.stat().st_size
            with path.open("rb") as content:
                tar.addfile(entry, content)


def unpack(tarball: Path, folder: Path) -> None:
    """Unpack one of a kit's tarballs into `folder`."""
    with tarfile.open(tarball) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # New in Python 3.11.4.
        tar.extractall(folder)
