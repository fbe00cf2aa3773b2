"""Listing the series of an export, in any shape of folders."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydicom.uid import MediaStorageDirectoryStorage

from segrely.core.errors import InputError
from segrely.core.image.dicom import is_dicom
from segrely.core.image.formats import image_stem
from segrely.core.runtime.progress import Progress
from segrely.prep.convert.archives import is_archive
from segrely.prep.convert.dicom_files import positions_of, read_header, reading, series_of
from segrely.prep.convert.series import Series

log = logging.getLogger(__name__)


class Inventory:
    """Each series' list of files lies on disk, so that a large export takes little memory."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._series: dict[str, Series] = {}
        self._digests_in: dict[Path, set[str]] = defaultdict(set)
        self._unreadable: dict[Path, InputError] = {}
        # NIfTI and the like.
        self.images: list[Path] = []
        self.archives: list[Path] = []

    def add(self, path: Path) -> None:
        if image_stem(path.name):
            self.images.append(path)
        elif is_archive(path):
            self.archives.append(path)
        elif is_dicom(path) or _may_be_a_lost_slice(path):
            try:
                self._add_dicom(path)
            except InputError as problem:
                self._unreadable.setdefault(path.parent, InputError(*problem.args))

    def _add_dicom(self, path: Path) -> None:
        with reading(path):
            header = read_header(path)
            if header.file_meta.get("MediaStorageSOPClassUID") == MediaStorageDirectoryStorage:
                return
            series = series_of(header, path)
            entry = [str(header.SOPInstanceUID), positions_of(header), str(path)]
            # A header that was cut short would pass for a series of its own.
            if "MR Image" in header.SOPClassUID.name and "BitsAllocated" not in header:
                raise EOFError
        with (self._scratch / series.digest).open("a") as file:
            print(json.dumps(entry), file=file)
        first = self._series.setdefault(series.digest, series)
        if not path.is_relative_to(first.source):
            around = Path(os.path.commonpath([first.source, path]))
            self._series[series.digest] = replace(first, source=around)
        self._digests_in[path.parent].add(series.digest)

    def dicom_series(self) -> list[Series]:
        """A damaged file counts against the series of its folder, if those are of one visit."""
        damaged: dict[str, Path] = {}
        for folder, problem in self._unreadable.items():
            digests = self._digests_in[folder]
            if len({self._series[digest].visit_code for digest in digests}) == 1:
                damaged |= dict.fromkeys(digests, Path(problem.source))
            else:
                log.warning("%s\n  It is not known whose it is, so a case may lack it.", problem)
        found = []
        for digest, series in self._series.items():
            positions = [tuple(at) for _, frames, _ in self._entries(digest) for at in frames]
            repeats = len(set(positions)) < len(positions)
            counts: dict[str, Any] = {"slices": len(set(positions)), "repeats_positions": repeats}
            found.append(replace(series, damaged=damaged.get(digest), **counts))
        return found

    def unowned(self, root: Path) -> list[InputError]:
        """Of folders in which nothing can be read, and that lie in no one visit's own folder."""
        visits: dict[Path, set[str]] = defaultdict(set)
        for folder, digests in self._digests_in.items():
            for around in (folder, *folder.parents):
                visits[around] |= {self._series[digest].visit_code for digest in digests}
        return [
            problem
            for folder, problem in self._unreadable.items()
            if not self._digests_in[folder]
            and not any(len(visits[at]) == 1 for at in folder.parents if root in at.parents)
        ]

    def files_of(self, series: Series) -> list[Path]:
        """In an order that does not depend on their names."""
        if not series.is_dicom:
            return [series.source]
        return [Path(path) for *_, path in self._entries(series.digest)]

    def _entries(self, digest: str) -> list[Any]:
        """A file that was exported twice counts once."""
        entries = map(json.loads, (self._scratch / digest).read_text().splitlines())
        return sorted({json.dumps(entry[:2]): entry for entry in entries}.values())


def _may_be_a_lost_slice(path: Path) -> bool:
    """A failed copy leaves an empty file, and nothing in it says DICOM."""
    is_numbered = path.name[-1].isdigit() and path.is_file()
    return is_numbered and not (path.stat().st_size and os.access(path, os.R_OK))


def inventory_of(files: Callable[[], Iterable[Path]], scratch: Path) -> Inventory:
    """`files` is called twice: to count them, and to read them. It lasts as long as `scratch`."""
    inventory = Inventory(scratch)
    with Progress("Reading headers", sum(1 for _ in files()), "files") as progress:
        for path in progress.counting(files()):
            inventory.add(path)
    return inventory
