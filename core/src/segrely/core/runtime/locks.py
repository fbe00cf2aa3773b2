"""Keeping a second run out of a folder, also where the file system has no locks."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from segrely.core.errors import InputError

_LOCK_FILE = ".segrely-lock"


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """The kernel holds the lock on the folder itself, so a kill releases it and no file remains."""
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
