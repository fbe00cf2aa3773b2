"""Handling files safely: whole writes, bounded reads, listings, scratch folders and locks."""

import codecs
import errno
import fcntl
import hashlib
import json
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NoReturn

from segrely.core.errors import InputError, cannot_read

PathLike = str | os.PathLike[str]

MOST_TEXT_BYTES = 2**28
_GO_OUTSIDE = "Choose an output folder outside it."
_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Each is called with a finished file and the path that it is about to get, and may refuse that.
BEFORE_RENAMING: list[Callable[[Path, Path], None]] = []

# What file systems, servers and archivers add, and where BIDS keeps files from before conversion.
_PASSED_OVER = frozenset(
    ("__MACOSX", "lost+found", "System Volume Information", "$RECYCLE.BIN", "@eaDir", "sourcedata")
)

# A scratch folder's lock is a file, since network file systems lock those across machines. It is
# locked before it is named.
_LOCK, _NEW_LOCK = "lock", "lock.new"

# For an output folder that cannot be locked itself.
_LOCK_FILE = ".segrely-lock"

# File systems count time in steps of up to 2 s, so a younger file could change unseen.
_SETTLED_SECONDS = 3
_hashes: dict[tuple[object, ...], str] = {}


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write a file so that a reader sees all of it or none."""
    with atomic_path(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Give a path to write, which becomes `path` if the block succeeds."""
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
    """Write a file that is mounted on its own, so can be neither replaced nor given a sibling."""
    # Cut after writing, so that a reader never finds it empty.
    with writing(path), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(content.encode())
        file.truncate()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Make the folder of `path`, and explain a failure of the block to write there."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        fix = "Choose an output folder that is writable and has room."
        if error.errno in _OUT_OF_ROOM:
            fix = "Make room on that disk, and run the same command again: finished work is kept."
        raise InputError(path, f"it cannot be written ({error.strerror}).", fix) from error


def read_text(path: Path, most_bytes: int = MOST_TEXT_BYTES) -> str:
    """Read a plain file of at most `most_bytes`, as `decoded` does."""
    try:
        require_plain_file(path)
        if path.stat().st_size > most_bytes:
            cause = f"it is over the limit of {most_bytes:,} bytes."
            raise InputError(path, cause, "Check that it is the file that you meant.")
        return decoded(path.read_bytes())
    except OSError as error:
        raise cannot_read(path, error) from error


def decoded(raw: bytes) -> str:
    """Decode UTF-8, UTF-16 with a byte-order mark, or else the Western encoding of Windows."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def parse_json(path: Path, *, fix: str, most_bytes: int = MOST_TEXT_BYTES) -> Any:
    """Read a JSON file. `fix` is the advice for a damaged one."""
    try:
        return json.loads(read_text(path, most_bytes), parse_constant=refuse_constant)
    except (ValueError, RecursionError) as error:
        raise InputError(path, f"it is not valid JSON ({error}).", fix) from error


def refuse_constant(constant: str) -> NoReturn:
    """Keep the JSON parser from taking NaN and Infinity."""
    raise ValueError(f"{constant} is not a number")


def require_outside(
    out: Path, source: Path, cause: str = "", fix: str = _GO_OUTSIDE, *, both_ways: bool = False
) -> None:
    """Refuse an output that lies in the input `source` or, with `both_ways`, holds it."""
    ours, theirs = out.resolve(), source.resolve()
    if ours.is_relative_to(theirs) or (both_ways and theirs.is_relative_to(ours)):
        how = "overlaps" if both_ways else "lies in"
        raise InputError(out, cause or f"it {how} {source}, which is only read.", fix)


def require_plain_file(path: Path) -> None:
    """Refuse a folder, and a pipe or a device, which might never end."""
    if path.exists() and not path.is_file():
        raise InputError(path, "it is a folder, a pipe or a device.", "Put a plain file there.")


def sha256_of(path: Path) -> str:
    """The SHA-256 of a file's content, in hex. It is computed once while the file is unchanged."""
    with path.open("rb") as file:
        seen = os.fstat(file.fileno())
        key = path, seen.st_dev, seen.st_ino, seen.st_size, seen.st_mtime_ns, seen.st_ctime_ns
        is_settled = time.time() - seen.st_ctime > _SETTLED_SECONDS
        digest = _hashes.get(key) or hashlib.file_digest(file, "sha256").hexdigest()
    if is_settled:
        _hashes[key] = digest
    return digest


def files_under(root: Path) -> Iterator[Path]:
    """The files that are not hidden, at any depth and through links, in a fixed order."""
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
    """The error for a link to nowhere, which may have been a whole case, a member or site.yaml."""
    fix = "Replace it with a copy, or remove it. A container sees only mounted folders."
    return InputError(path, "it is a link that leads nowhere.", fix)


def _refuse_folder(error: OSError) -> NoReturn:
    cause = f"it cannot be listed ({error.strerror})."
    raise InputError(error.filename, cause, "Make the folder readable.") from error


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


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """Keep other runs out of a folder. The kernel holds the lock, so a kill frees it."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            if not _lock(descriptor, folder):
                stack.enter_context(_file_lock(folder))
        except OSError as error:
            cause = f"it is not a writable folder ({error.strerror})."
            raise InputError(folder, cause, "Choose another output folder.") from error
        yield


def _lock(descriptor: int, folder: Path) -> bool:
    """False if the file system cannot lock it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise _in_use(folder) from error
    except OSError:
        return False
    return True


@contextmanager
def _file_lock(folder: Path) -> Iterator[None]:
    """NFS locks only what is open for writing. Where nothing locks, the file names its owner."""
    path = folder / _LOCK_FILE
    with path.open("a+") as file:
        if not _lock(file.fileno(), folder):
            file.seek(0)
            if (owner := file.read().split()) and _may_be_running(owner):
                raise _in_use(folder, f" If none is running on {owner[0]}, delete {path}.")
            file.truncate(0)
            print(socket.gethostname(), os.getpid(), _job(), file=file, flush=True)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _may_be_running(owner: list[str]) -> bool:
    if len(owner) != 3 or not owner[1].isdigit():
        return True
    host, process, job = owner
    if host != socket.gethostname():
        # SLURM starts a job again, perhaps on another node, only once it has ended.
        return job == "-" or job != _job()
    try:
        os.kill(int(process), 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _job() -> str:
    return os.environ.get("SLURM_JOB_ID") or "-"


def _in_use(folder: Path, otherwise: str = "") -> InputError:
    fix = f"Wait for that run to end, or choose another output folder.{otherwise}"
    return InputError(folder, "another run is writing to it.", fix)
