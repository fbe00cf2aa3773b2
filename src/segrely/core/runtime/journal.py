"""The hidden list of the files that a command wrote, each with a checksum of its content.

It holds no time and no absolute path, so a folder may be copied, and equal runs give equal bytes.
"""

import gzip
import json
import os
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from segrely.core.errors import InputError
from segrely.core.runtime.files import read_text, write_atomically
from segrely.core.runtime.resuming import Origin, fingerprint

# In place of a checksum. Version 1 of the format has none: a file that it lists is ours but may
# have been changed, and one in a folder that it lists may be anyone's.
LISTED, UNKNOWN = "listed", "unknown"
_BLOCK_BYTES = 2**20


def checksum(path: Path) -> str:
    """A short fingerprint of one file's content."""
    return fingerprint([path])[:16]


@dataclass
class Journal:
    """What one command wrote. `entries` are the files and folders under `root` that it may write.

    During a run, each file is added to a log before it gets its name, so a kill orphans none.
    Until the next `save`, a file may therefore have several checksums.
    """

    root: Path
    path: Path
    entries: set[str] = field(default_factory=set)
    files: dict[str, set[str]] = field(default_factory=dict)
    # None in version 1.
    origin: Origin | None = field(default_factory=Origin)
    is_finished: bool = True

    @property
    def log(self) -> Path:
        """The file that lists what was written since the last `save`."""
        return self.path.with_suffix(".log")

    @classmethod
    def read(cls, root: Path, path: Path) -> "Journal":
        """Read the journal at `path` with its log. Without that file, it is empty."""
        journal = cls(root, path)
        if not path.is_file():
            return journal
        try:
            journal._take(json.loads(read_text(path)))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(path, "it is damaged.", "Choose another output folder.") from error
        for line in read_text(journal.log).splitlines() if journal.log.exists() else ():
            with suppress(ValueError, TypeError):  # A kill may have cut the last line.
                name, mark = map(str, json.loads(line))
                if _is_inside(name):
                    journal.files.setdefault(name, set()).add(mark)
        return journal

    def _take(self, document: Any) -> None:
        self.entries = set(filter(_is_inside, map(str, document["entries"])))
        if "files" not in document:
            self.take_unchecked(self.entries)
            return
        self.files = {n: {str(mark)} for n, mark in document["files"].items() if _is_inside(n)}
        self.is_finished, origin = bool(document["finished"]), document["origin"]
        cases = {n: {k: str(v) for k, v in marks.items()} for n, marks in origin["cases"].items()}
        self.origin = Origin(cases, [*map(str, origin["models"])], str(origin["place"]))

    def take_unchecked(self, entries: Collection[str]) -> None:
        """Count the files in `entries` as written, though no checksum is known."""
        self.entries, self.origin = set(entries), None
        self.files = {name: {LISTED if name in entries else UNKNOWN} for name in self.on_disk()}

    def on_disk(self, *, with_hidden: bool = False) -> Iterator[str]:
        """The files that are or lie in the entries, whoever wrote them."""
        real = self.root.resolve()
        for entry in sorted(self.entries):
            path = self.root / entry
            if not path.parent.resolve().is_relative_to(real) or not os.path.lexists(path):
                continue
            is_folder = path.is_dir() and not path.is_symlink()
            for file in (p for p in path.rglob("*") if not p.is_dir()) if is_folder else [path]:
                name = file.relative_to(self.root).as_posix()
                if with_hidden or not is_hidden(name):
                    yield name

    def add(self, name: str, mark: str) -> None:
        """Log a file with its checksum. Any thread or forked worker may call this."""
        self.files.setdefault(name, set()).add(mark)
        with self.log.open("ab", buffering=0) as file:
            file.write(f"{json.dumps([name, mark])}\n".encode())

    def save(self) -> None:
        """Write the journal, with the log folded in and without the files that are gone."""
        files = {}
        for name, marks in sorted(self.files.items()):
            if os.path.lexists(path := self.root / name):
                now = checksum(path) if len(marks) > 1 else None
                files[name] = now if now in marks else min(marks)
        self.files = {name: {mark} for name, mark in files.items() if mark}
        document = {
            "format_version": 2,
            "entries": sorted(self.entries),
            "files": files,
            "origin": asdict(self.origin or Origin()),
            "finished": self.is_finished,
        }
        write_atomically(self.path, json.dumps(document, sort_keys=True))
        self.log.unlink(missing_ok=True)

    def is_unchecked(self, name: str) -> bool:
        """Whether the file is listed without a checksum."""
        return not self.files.get(name, set()).isdisjoint((LISTED, UNKNOWN))

    def is_expendable(self, name: str) -> bool:
        """Whether the file is absent, as it was written, or holds nothing."""
        path, marks = self.root / name, self.files.get(name, set())
        if not path.is_file():
            return not os.path.lexists(path)
        is_known = bool(marks - {LISTED, UNKNOWN}) and checksum(path) in marks
        return is_known or is_blank(path) or (bool(marks) and _is_cut_short(path))


def is_hidden(name: str) -> bool:
    """Whether it is or lies under a dot name, as receipts do, whose own code looks after them."""
    return name.startswith(".") or "/." in name


def lineage(name: str) -> Iterable[str]:
    """The name, and those of the folders that it lies in."""
    while name:
        yield name
        name = name.rpartition("/")[0]


def is_blank(path: Path) -> bool:
    """Whether a file is empty or all zeros, as a power failure leaves it."""
    with path.open("rb") as file:
        return not any(block.strip(b"\0") for block in iter(lambda: file.read(_BLOCK_BYTES), b""))


def _is_cut_short(path: Path) -> bool:
    """No editor saves a compressed file that ends too soon."""
    try:
        with suppress(OSError, zlib.error), gzip.open(path) as file:
            while file.read(_BLOCK_BYTES):
                pass
    except EOFError:
        return True
    return False


def _is_inside(name: str) -> bool:
    return "\0" not in name and {"", ".", ".."}.isdisjoint(name.split("/"))
