"""Small file helpers: whole writes, hashes, and text as people save it."""

import codecs
import errno
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NoReturn

from segrely.core.errors import InputError

PathLike = str | os.PathLike[str]

MOST_TEXT_BYTES = 2**28
_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Each is called with a finished file and the path that it is about to get, and may refuse that.
BEFORE_RENAMING: list[Callable[[Path, Path], None]] = []


def write_atomically(path: Path, content: bytes | str) -> None:
    """A reader sees the whole file or none of it."""
    with atomic_path(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Gives a path to write, which becomes `path` if the block succeeds."""
    partial = partial_of(path)
    with writing(path):
        try:
            partial.unlink(missing_ok=True)
            yield partial
            for watch in tuple(BEFORE_RENAMING):
                watch(partial, path)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def partial_of(path: Path) -> Path:
    """Where `path` is written first. A kill leaves it behind, and no reader looks at it."""
    return path.with_name(f".{path.name}.partial")


def write_in_place(path: Path, content: str) -> None:
    """For a file that is mounted on its own, which can be neither replaced nor given a sibling."""
    # Cut after writing, so that a reader never finds it empty.
    with writing(path), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(content.encode())
        file.truncate()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Makes the folder of `path`, and explains a failure of the block to write there."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        fix = (
            "Make room on that disk, and run the same command again: finished work is kept."
            if error.errno in _OUT_OF_ROOM
            else "Choose an output folder that is writable and has room."
        )
        raise InputError(path, f"it cannot be written ({error.strerror}).", fix) from error


def read_text(path: Path, most_bytes: int = MOST_TEXT_BYTES) -> str:
    try:
        require_plain_file(path)
        if path.stat().st_size > most_bytes:
            cause = f"it is over the limit of {most_bytes:,} bytes."
            raise InputError(path, cause, "Check that it is the file that you meant.")
        return decoded(path.read_bytes())
    except OSError as error:
        raise InputError(
            path, f"it cannot be read ({error.strerror}).", "Check the path."
        ) from error


def decoded(raw: bytes) -> str:
    """UTF-8, UTF-16 with a byte-order mark, or else the Western encoding of Windows."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def parse_json(path: Path, *, fix: str, most_bytes: int = MOST_TEXT_BYTES) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a number")

    try:
        return json.loads(read_text(path, most_bytes), parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise InputError(path, f"it is not valid JSON ({error}).", fix) from error


def require_plain_file(path: Path) -> None:
    """Reading a pipe or a device might never end."""
    if path.exists() and not path.is_file():
        raise InputError(path, "it is a folder, a pipe or a device.", "Put a plain file there.")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


# MERGED walking:
# Listing the files of a folder, without leaving any out in silence.

# What file systems, servers and archivers add, and where BIDS keeps files from before conversion.
_PASSED_OVER = frozenset(
    ("__MACOSX", "lost+found", "System Volume Information", "$RECYCLE.BIN", "@eaDir", "sourcedata")
)


def files_under(root: Path) -> Iterator[Path]:
    """Those that are not hidden, at any depth and through links, in a fixed order."""
    for path in _walk(root):
        if not path.exists():
            raise dead_link(path)
        yield path


def entries_under(root: Path) -> list[Path]:
    """Like `files_under`, with the links that lead nowhere among them."""
    return list(_walk(root))


def _walk(root: Path) -> Iterator[Path]:
    if not root.is_dir():
        raise InputError(root, "it is not a folder.", "Check the path.")
    visited = set()
    for folder, subfolders, names in os.walk(root, onerror=_refuse_folder, followlinks=True):
        real = Path(folder).resolve()
        if real in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(n for n in subfolders if n[0] != "." and n not in _PASSED_OVER)
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def dead_link(path: Path) -> InputError:
    """It may have been a whole case, a member or site.yaml."""
    return InputError(
        path,
        "it is a link that leads nowhere.",
        "Replace it with a copy, or remove it. A container sees only mounted folders.",
    )


def _refuse_folder(error: OSError) -> NoReturn:
    raise InputError(
        error.filename, f"it cannot be listed ({error.strerror}).", "Make the folder readable."
    ) from error


# MERGED scratch:
# Scratch folders for files that name or show a patient.

# A file, since network file systems lock those across machines. It is locked before it is named.
_LOCK, _NEW_LOCK = "lock", "lock.new"


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A hidden folder that only this user can open, and that is gone after the block.

    Those that killed runs left beside `path` go first. A living run holds a lock on its own.
    """
    prefix = f".{path.name}.scratch-"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for left in (each for each in path.parent.iterdir() if each.name.startswith(prefix)):
            with suppress(OSError):
                _clear_if_dead(left)
        folder = Path(mkdtemp(prefix=prefix, dir=path.parent.absolute()))
    except OSError as error:
        cause = f"no scratch files can be written there ({error.strerror})."
        raise InputError(path.parent, cause, f"Keep {path.name} in a writable folder.") from error
    try:
        with (folder / _NEW_LOCK).open("w") as lock:
            with suppress(OSError):  # Without locks, no run clears another's folder.
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (folder / _NEW_LOCK).rename(folder / _LOCK)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _clear_if_dead(folder: Path) -> None:
    """Raises an OSError if its run lives. The kernel lets go of a killed run's lock."""
    if folder.is_symlink() or not {path.name for path in folder.iterdir()} - {_NEW_LOCK}:
        return
    with suppress(FileNotFoundError), (folder / _LOCK).open("r+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    shutil.rmtree(folder)
