"""Scratch folders for files that name or show a patient."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

from segrely.core.errors import InputError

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
