"""The files that belong to no case. Most are harmless, but one may be a case that would be lost."""

import logging
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from segrely.core.dicom import CONVERT, dicom_folders
from segrely.core.errors import InputError
from segrely.core.file_names import as_text
from segrely.core.layouts import Placed
from segrely.core.nifti import nifti_stem
from segrely.core.walking import dead_link

_OTHER_FORMATS = (".nrrd", ".mha", ".mhd", ".mgz", ".mgh", ".hdr", ".mnc", ".zip", ".tar")
_NO_CASE_ENDINGS = (".txt", ".md", ".pdf", ".png", ".jpg", ".log", ".html", ".xlsx", ".docx")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Leftovers:
    # Each may have been any number of cases, or the site's settings.
    dead_links: list[InputError]
    # One for each case that lies there as DICOM alone.
    unconverted: list[InputError]

    @property
    def problems(self) -> list[InputError]:
        return [*self.dead_links, *self.unconverted]


def account_for(
    entries: Mapping[Path, Sequence[Path]], placed: Sequence[Placed], complete: Collection[str]
) -> Leftovers:
    """`entries` are the files of each tree, and `complete` the cases that have their four scans.

    Warns of images that lie apart from every case.
    """
    used = {each.path for each in placed}
    others = {path: root for root, paths in entries.items() for path in paths if path not in used}
    dead = [p for p in others if not p.exists() and p.suffix.lower() not in _NO_CASE_ENDINGS]
    names = {each.name.case.casefold() for each in placed}
    unread = [
        path
        for path, root in others.items()
        if (nifti_stem(path.name) or path.suffix.lower() in _OTHER_FORMATS)
        and not _names_one_of(path.relative_to(root), names)
    ]
    if unread:
        log.warning(
            "%s: it belongs to no case, and is not read (%d such files). If it is a scan, "
            "save it as NIfTI under a name of docs/cohorts.md, or give `patterns` in site.yaml.",
            *(unread[0], len(unread)),
        )
    converted = {name.casefold() for name in complete}
    occupied = {folder for path in used for folder in path.parents}
    root, *_ = entries
    series = [
        folder
        for folder in dicom_folders(path for path, tree in others.items() if tree == root)
        if folder not in occupied and not _names_one_of(folder.relative_to(root), converted)
    ]
    cause = "it holds DICOM files, and segrely reads NIfTI."
    unconverted = [InputError(f, cause, CONVERT) for f in _case_folders(series, {root, *occupied})]
    return Leftovers([dead_link(path) for path in dead], unconverted)


def _names_one_of(relative: Path, names: Collection[str]) -> bool:
    """Whether a part of the path is one of the names, or starts with one and a separator."""
    for part in (as_text(part).casefold() for part in relative.parts):
        ends = (match.start() for match in re.finditer(r"[-_. ]|$", part))
        if any(part[:end] in names for end in ends):
            return True
    return False


def _case_folders(series: Iterable[Path], shared: Collection[Path]) -> list[Path]:
    """A case is the folder around its series, unless that folder is one that others share."""
    return sorted(
        {f if f in shared or f.parent in shared else f.parent for f in series}, key=os.fspath
    )
