"""Output folders: a run replaces what an earlier run wrote, and never touches anything else."""

import fcntl
import json
import logging
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from segrely.core.errors import InputError
from segrely.core.runtime.files import partial_of, read_text, write_atomically

log = logging.getLogger(__name__)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder and keep other runs out of it.

    The kernel holds the lock on the folder itself, so a kill releases it and no file remains.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(
            folder,
            f"it is not a writable folder ({error.strerror}).",
            "Choose another output folder.",
        ) from error
    try:
        _lock(descriptor, folder)
        yield
    finally:
        os.close(descriptor)


def _lock(descriptor: int, folder: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise InputError(
            folder,
            "another run is writing to it.",
            "Wait for that run to end, or choose another output folder.",
        ) from error
    except OSError as error:
        log.warning("%s cannot be locked (%s). Start no second run in it.", folder, error.strerror)


def in_the_way(path: Path) -> InputError:
    return InputError(
        path,
        "it is in the way, and no earlier run of this command wrote it.",
        "Choose another output folder, or move it away.",
    )


@dataclass(frozen=True)
class OutputFolder:
    """A folder with a journal of the entries that segrely wrote there.

    `journal` is relative to `root`, or absolute. An `exclusive` folder may hold nothing else.
    """

    root: Path
    journal: str
    exclusive: bool = False

    def check(self, entries: Iterable[str]) -> None:
        """Refuse to write `entries` where someone else's files lie."""
        root = self.root.absolute()
        nearest = next(path for path in (root, *root.parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(
                nearest, "it is not a writable folder.", "Choose another output folder."
            )
        ours = self.written()
        if self.exclusive:
            entries = [*entries, *(path.name for path in sorted(self.root.glob("[!.]*")))]
        for entry in entries:
            path = self.root / entry
            if entry not in ours and os.path.lexists(path) and not self._is_unused_folder(path):
                raise in_the_way(path)

    def _is_unused_folder(self, path: Path) -> bool:
        """A kill may have come while the first journal was being written."""
        return path.is_dir() and set(path.iterdir()) <= {partial_of(self.root / self.journal)}

    def claim(self, entries: Iterable[str], *, keep: Collection[str] = ()) -> None:
        """Remove the earlier run's entries, so that two runs never mix, and record the new ones."""
        entries = sorted(entries)
        self.check(entries)
        # The entry that holds the journal goes last, so that an interruption orphans nothing.
        for entry in sorted(self.written() - set(keep), key=Path(self.journal).is_relative_to):
            path = self.root / entry
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
                partial_of(path).unlink(missing_ok=True)
        write_atomically(
            self.root / self.journal, json.dumps({"format_version": 1, "entries": entries})
        )

    def written(self) -> set[str]:
        path = self.root / self.journal
        if not path.is_file():
            return set()
        try:
            entries = {str(entry) for entry in json.loads(read_text(path))["entries"]}
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(path, "it is damaged.", "Choose another output folder.") from error
        root = self.root.resolve()
        return {
            entry
            for entry in entries
            if Path(entry).name not in ("", "..")
            and (root / entry).parent.resolve().is_relative_to(root)
        }
