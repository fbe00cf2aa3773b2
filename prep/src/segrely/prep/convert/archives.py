"""Archives in an export. They are never unpacked, so their patients would be left out."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO

from segrely.core.image.dicom import starts_as_dicom
from segrely.core.image.formats import image_stem

_ENDINGS = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".dcm.gz", ".7z", ".rar")
_UNREADABLE = (
    *(OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError),
    *(zipfile.BadZipFile, tarfile.TarError),
)
_START_BYTES = 512


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_ENDINGS) and path.is_file()


def still_packed(archives: Sequence[Path], export: Iterable[Path]) -> list[Path]:
    """Those that may hold a scan which is not among the `export`'s files, by name and size."""
    unpacked = {(path.name, path.stat().st_size) for path in export} if archives else set()
    return [archive for archive in archives if _holds_more(archive, unpacked)]


def _holds_more(archive: Path, unpacked: set[tuple[str, int]]) -> bool:
    try:
        for member, size, opened in _members(archive):
            name = member.replace("\\", "/").rpartition("/")[2]
            if name.startswith(".") or (name, size) in unpacked or not (file := opened()):
                continue
            with file:
                is_packed = name.lower().endswith(_ENDINGS)
                if is_packed or image_stem(name) or starts_as_dicom(file.read(_START_BYTES)):
                    return True
    except _UNREADABLE:
        return not archive.with_suffix("").exists()
    return False


def _members(archive: Path) -> Iterator[tuple[str, int, Callable[[], IO[bytes] | None]]]:
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                yield info.filename, info.file_size, partial(zipped.open, info)
    else:
        with tarfile.open(archive) as tar:
            for entry in (each for each in tar if each.isfile()):
                yield entry.name, entry.size, partial(tar.extractfile, entry)
