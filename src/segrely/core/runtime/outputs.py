"""Output folders. A run replaces only its own files, unchanged, of the same cases and model.

A command checks its folder before the long work, and claims it within `locked`. From then until
the lock ends, every file that `atomic_path` writes into the claimed entries is journalled, and
none may land on a file that is not ours.
"""

import filecmp
import logging
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from segrely.core.errors import InputError
from segrely.core.runtime.files import BEFORE_RENAMING, folder_lock, partial_of, writing
from segrely.core.runtime.journal import UNKNOWN, Journal, checksum, is_blank, is_hidden, lineage
from segrely.core.runtime.progress import is_timings
from segrely.core.runtime.resuming import Origin

# Where files go that must make way, and that cannot be shown to be expendable.
REPLACED = ".replaced"
# What stays at a site must stay in this subfolder, also when it is set aside.
_LOCAL = "local"
# Our half-written files, and what macOS leaves in each folder that is opened.
_LITTER = re.compile(r"\..*\.partial|\.DS_Store|\._.*")

log = logging.getLogger(__name__)

# By the folder that is locked or the file that is saved, its claims by journal.
_claims: dict[Path, dict[str, "_Claim"]] = {}


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder and keep other runs out of it. Its claims end with the block."""
    with folder_lock(folder), _claimable(folder):
        yield


@contextmanager
def _claimable(scope: Path) -> Iterator[None]:
    claims = _claims[key := scope.absolute()] = {}
    is_finished = False
    try:
        yield
        is_finished = True
    finally:
        del _claims[key]
        for claim in claims.values():
            BEFORE_RENAMING.remove(claim)
        for claim in claims.values():
            # After a failure, such as a full disk, the log is record enough.
            with suppress(*(() if is_finished else (InputError, OSError))):
                claim.end(is_finished=is_finished)


def in_the_way(path: Path) -> InputError:
    """The error for a file that a run would replace, and that is not its own."""
    cause = "it is in the way, and no earlier run of this command wrote it."
    return InputError(path, cause, "Choose another output folder, or move it away.")


@dataclass(frozen=True)
class OutputFolder:
    """A folder with a journal of the files that one command wrote there.

    `journal` is relative to `root`, or absolute. `origin` is what this run makes its files from.
    `main_file` is the file that users delete to give up an earlier run of another origin. Without
    one, each case has files of its own, named `CASE.*`, which outlast runs of other cases.
    """

    root: Path
    journal: str
    origin: Origin | None = None
    main_file: str | None = None
    # It may hold nothing but the entries.
    exclusive: bool = False
    # Entries that users edit and the command merges, and that are not journalled.
    editable: Collection[str] = ()
    # Entries that are ours though a journal of version 1 did not list them, or there was none.
    presumed: Collection[str] = ()
    # Gives the origin that a journal of version 1 lacks.
    older_origin: Callable[[], Origin] = field(default=Origin, compare=False)
    # For a cube, which MedPerf runs again in its own folder. As after an unfinished run, the work
    # of another origin is then set aside, or cases may leave a folder that is `exclusive`.
    unattended: bool = False

    def check(self, entries: Iterable[str], *, keep: Collection[str] = ()) -> None:
        """Refuse what `claim` would refuse, and change nothing."""
        self._checked(list(entries), keep)

    def claim(self, entries: Iterable[str], *, keep: Collection[str] = ()) -> None:
        """Remove the earlier run's files outside `keep`, in the order of `entries`.

        So two runs never mix. Files that others have added stay.
        """
        self._claim(list(entries), keep, self.root)

    def remove(self, paths: Collection[Path], *, set_aside: bool = False) -> None:
        """Within a claim, remove all these files, or none if one is not ours and unchanged."""
        journal, names = self._current(), self._present(paths)
        if not set_aside:
            _require_expendable(journal, names)
        for name in names:
            _remove(journal, name, set_aside=set_aside)

    def require_removable(self, paths: Iterable[Path]) -> None:
        """Refuse what `remove` would refuse."""
        if names := self._present(paths):
            _require_expendable(self._read(), names)

    @contextmanager
    def adopting(self) -> Iterator[None]:
        """Within a claim, journal what other programs write into the entries during the block."""
        journal = self._current()

        def found() -> set[tuple[str, str]]:
            names = (n for n in journal.on_disk(with_hidden=True) if f"/{REPLACED}/" not in n)
            return {(name, checksum(self.root / name)) for name in names}

        before = found()
        try:
            yield
        finally:
            for name, mark in found() - before:
                journal.add(name, mark)

    def forget(self) -> None:
        """End the claim and leave no journal, for a folder that may hold no hidden file."""
        claim = _claims[self.root.absolute()].pop(self.journal)
        BEFORE_RENAMING.remove(claim)
        claim.end(is_finished=True)
        claim.journal.path.unlink()

    def written(self) -> set[str]:
        """The entries of the earlier run."""
        return Journal.read(self.root, self.root / self.journal).entries

    def _current(self) -> Journal:
        return _claims[self.root.absolute()][self.journal].journal

    def _present(self, paths: Iterable[Path]) -> list[str]:
        return [p.relative_to(self.root).as_posix() for p in paths if os.path.lexists(p)]

    def _read(self) -> Journal:
        journal = Journal.read(self.root, self.root / self.journal)
        if self.presumed and (journal.origin is None or not journal.path.exists()):
            journal.take_unchecked({*journal.entries, *self.presumed})
        if journal.log.exists():
            # A power failure may have cost the log its last lines.
            journal.files = {name: {UNKNOWN} for name in journal.on_disk()} | journal.files
        for name in self.editable:
            journal.files.pop(name, None)
        return journal

    def _checked(
        self, entries: Sequence[str], keep: Collection[str]
    ) -> tuple[Journal, list[str], bool]:
        """The journal, its files that must go, and whether those are of another origin."""
        root = self.root.absolute()
        nearest = next(path for path in (root, *root.parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            cause = "it is not a writable folder."
            raise InputError(nearest, cause, "Choose another output folder.")
        journal, kept = self._read(), {*keep, *self.editable}
        others = [path.name for path in sorted(root.glob("[!.]*"))] if self.exclusive else []
        for entry in (*entries, *others):
            path = self.root / entry
            is_file_to_write = entry not in kept and entry not in journal.files and path.is_file()
            if (entry not in journal.entries or is_file_to_write) and _holds_something(path):
                raise in_the_way(path)
        is_other = self._is_of_other_origin(journal)
        ours = (n for n, marks in journal.files.items() if self.exclusive or marks != {UNKNOWN})
        stale = [name for name in ours if kept.isdisjoint(lineage(name))]
        _require_expendable(journal, stale)
        for entry in journal.entries - set(entries) if self.exclusive else ():
            for path in files_in(self.root / entry):
                if path.relative_to(self.root).as_posix() not in journal.files:
                    raise in_the_way(path)
        return journal, stale, is_other

    def _earlier_origin(self, journal: Journal) -> Origin:
        """Of the work that is still there."""
        origin = journal.origin or self.older_origin()
        if self.main_file:
            proof = [self.main_file] if journal.is_finished else journal.files
            return origin if any((self.root / name).exists() for name in proof) else Origin()
        names = (name for name in journal.files if "/" not in name and (self.root / name).exists())
        stems = {name[:at] for name in names for at, sign in enumerate(name) if sign == "."}
        cases = {case: marks for case, marks in origin.cases.items() if case in stems}
        return replace(origin, cases=cases) if cases else Origin()

    def _is_of_other_origin(self, journal: Journal) -> bool:
        if self.origin is None:
            return False
        earlier, fix = self._earlier_origin(journal), "Choose another output folder"
        if self.main_file is None:
            again = {c: marks for c, marks in earlier.cases.items() if c in self.origin.cases}
            lost = replace(earlier, cases=again).lost_to(self.origin)
            fix += ", or empty this one."
        else:
            # A run that stopped at a bad case is repeated without it.
            is_lenient = self.unattended or not journal.is_finished
            lost = earlier.lost_to(self.origin, may_shrink=is_lenient and self.exclusive)
            if is_lenient and not self.exclusive:
                return lost is not None
            deleting = f". To replace them, delete {self.root / self.main_file} and run again."
            fix += deleting if journal.is_finished else ", or empty this one."
        if lost:
            raise InputError(self.root.absolute(), f"it holds {lost}, which would be lost.", fix)
        return False

    def _claim(self, entries: Sequence[str], keep: Collection[str], scope: Path) -> None:
        claims = _claims[scope.absolute()]
        journal, stale, is_other = self._checked(entries, keep)
        earlier, before = self._earlier_origin(journal), journal.entries
        journal.origin = self.origin or earlier
        # It tells whether a missing main file was deleted, or never written.
        journal.is_finished = self.main_file is None
        if self.main_file is None:
            cases = {**earlier.cases, **journal.origin.cases}
            journal.origin = replace(journal.origin, cases=cases)
        rank = {entry: number for number, entry in enumerate(entries)}
        stale.sort(key=lambda name: min(rank.get(each, len(rank)) for each in lineage(name)))
        with writing(journal.path):
            # The earlier origin stands until its files are gone, so a kill licenses nothing.
            for name in stale:
                _remove(journal, name, set_aside=is_other)
                partial_of(self.root / name).unlink(missing_ok=True)
            for entry in sorted(before - set(keep)):
                prune(self.root / entry)
            left = (entry for entry in before if (self.root / entry).is_dir())
            journal.entries = {*entries, *left}
            journal.save()
            journal.log.touch()
        if self.journal in claims:
            BEFORE_RENAMING.remove(claims[self.journal])
        claims[self.journal] = _Claim(journal, set(entries) - set(self.editable))
        BEFORE_RENAMING.append(claims[self.journal])


def output_file(path: Path, origin: Origin) -> AbstractContextManager[None]:
    """Check now that the file may be replaced. Write it within the block that this returns."""
    folder = OutputFolder(path.parent, f".{path.name}.written.json", origin, path.name)
    folder.check([path.name])

    # Other runs may be writing beside it, so its folder is not locked.
    @contextmanager
    def saving() -> Iterator[None]:
        with _claimable(path):
            folder._claim([path.name], (), path)
            yield

    return saving()


@dataclass(frozen=True, eq=False)
class _Claim:
    """A running command's right to write some entries, which journals each file written there."""

    journal: Journal
    entries: Collection[str]

    def __call__(self, partial: Path, path: Path) -> None:
        """Called before `partial` becomes `path`."""
        journal = self.journal
        name = Path(os.path.relpath(path, journal.root)).as_posix()
        # A folder that must appear whole is filled under a hidden name.
        name = re.sub(r"(^|/)\.([^/]+)\.partial/", r"\1\2/", name)
        if is_hidden(name) or not any(each in self.entries for each in lineage(name)):
            return
        mark, target = checksum(partial), journal.root / name
        if not journal.is_expendable(name) and checksum(target) != mark:
            _require_expendable(journal, [name])
            _remove(journal, name)
        journal.add(name, mark)

    def end(self, *, is_finished: bool) -> None:
        """Record in the journal whether the run finished."""
        journal = Journal.read(self.journal.root, self.journal.path)
        journal.is_finished |= is_finished
        journal.save()
        if is_finished:
            _drop_equal_copies(journal)


def _require_expendable(journal: Journal, names: Iterable[str]) -> None:
    for name in names:
        if journal.is_unchecked(name) or journal.is_expendable(name):
            continue
        if name not in journal.files:
            raise in_the_way(journal.root / name)
        cause = "it is in the way, and has been changed since this command wrote it."
        fix = "Move it away, or delete it to have it made again. Or choose another output folder."
        raise InputError(journal.root / name, cause, fix)


def _remove(journal: Journal, name: str, *, set_aside: bool = False) -> None:
    path = journal.root / name
    if not os.path.lexists(path):
        return
    if not set_aside and not (journal.is_unchecked(name) and not journal.is_expendable(name)):
        path.unlink()
        return
    places = (_replaced(journal) / str(number) / name for number in count(1))
    target = next(place for place in places if not os.path.lexists(place))
    with writing(target):
        shutil.move(path, target)


def _replaced(journal: Journal) -> Path:
    if not journal.path.absolute().is_relative_to(journal.root.absolute()):
        return journal.path.parent / REPLACED
    has_local = any(entry.startswith(f"{_LOCAL}/") for entry in journal.entries)
    return journal.root / (_LOCAL if has_local else "") / REPLACED


def _drop_equal_copies(journal: Journal) -> None:
    """What was set aside and then written again to the byte."""
    folder = _replaced(journal)
    left = {}
    for copy in files_in(folder):
        name = "/".join(copy.relative_to(folder).parts[1:])
        path = journal.root / name
        if name in journal.files and copy.is_file() and filecmp.cmp(copy, path, shallow=False):
            copy.unlink()
        else:
            left[copy] = name
    # No run repeats its timings, and they tell nothing without the work that they timed.
    if all(name in journal.files and is_timings(copy) for copy, name in left.items()):
        for copy in left:
            copy.unlink()
    prune(folder)
    if folder.is_dir():
        log.warning("%s keeps files that had to make way. Delete it if you need none.", folder)


def files_in(folder: Path) -> list[Path]:
    """The files at any depth and hidden ones too, but for litter."""
    found = folder.rglob("*") if folder.is_dir() else ()
    return sorted(p for p in found if not p.is_dir() and not _LITTER.fullmatch(p.name))


def _holds_something(path: Path) -> bool:
    if path.is_dir():
        return bool(files_in(path))
    return not is_blank(path) if path.is_file() else os.path.lexists(path)


def prune(folder: Path) -> None:
    """Remove the folders in which nothing is left."""
    if folder.is_symlink():
        return
    for parent, _, names in os.walk(folder, topdown=False):
        if len([*Path(parent).iterdir()]) == sum(bool(_LITTER.fullmatch(name)) for name in names):
            for name in names:
                Path(parent, name).unlink()
            Path(parent).rmdir()
