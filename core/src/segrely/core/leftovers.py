"""The files that belong to no case. Most are harmless, but one may be a case that would be lost."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from segrely.core.dicom import CONVERT, dicom_folders
from segrely.core.errors import InputError
from segrely.core.file_names import as_text
from segrely.core.nifti import nifti_stem
from segrely.core.walking import dead_link

_OTHER_FORMATS = (".nrrd", ".mha", ".mhd", ".mgz", ".mgh", ".hdr", ".mnc", ".zip", ".tar")
_NO_CASE_ENDINGS = (".txt", ".md", ".pdf", ".png", ".jpg", ".log", ".html", ".xlsx", ".docx")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Leftovers:
    # Each may have been any number of cases, or the site's settings.
    dead_links: list[InputError]
    # By the name or else the folder of each case that lies there as DICOM alone.
    unconverted: dict[str, InputError]

    @property
    def problems(self) -> list[InputError]:
        return [*self.dead_links, *self.unconverted.values()]


def account_for(
    entries: Mapping[Path, Sequence[Path]], known: Collection[Path], has_scans: Mapping[str, bool]
) -> Leftovers:
    """`entries` are the files of each tree, the scans' first. `has_scans` is by case.

    Warns of images that lie apart from every case.
    """
    others = {path: root for root, paths in entries.items() for path in paths if path not in known}
    dead = [p for p in others if not p.exists() and p.suffix.lower() not in _NO_CASE_ENDINGS]
    cases = {name.casefold(): name for name in has_scans}
    unread = [
        path
        for path, root in others.items()
        if (nifti_stem(path.name) or path.suffix.lower() in _OTHER_FORMATS)
        and not _case_named_in(path.relative_to(root), cases)
    ]
    if unread:
        log.warning(
            "%s: it belongs to no case, and is not read (%d such files). If it is a scan, "
            "save it as NIfTI under a name of docs/cohorts.md, or give `patterns` in site.yaml.",
            *(unread[0], len(unread)),
        )
    root, *_ = entries
    occupied = {folder for path in known for folder in path.parents}
    unconverted: dict[str, InputError] = {}
    for series in dicom_folders(path for path, tree in others.items() if tree == root):
        case = _case_named_in(series.relative_to(root), cases)
        if not has_scans[case] if case else series not in occupied:
            # A case is the folder around its series, unless other cases share that folder.
            is_shared = root in (series, series.parent) or series.parent in occupied
            folder = series if is_shared else series.parent
            cause = "it holds DICOM files, and segrely reads NIfTI."
            unconverted.setdefault(case or folder.as_posix(), InputError(folder, cause, CONVERT))
    return Leftovers([dead_link(path) for path in dead], unconverted)


def _case_named_in(relative: Path, cases: Mapping[str, str]) -> str | None:
    """The case whose name is a part of the path, or starts one and is followed by a separator."""
    for part in (as_text(part).casefold() for part in relative.parts):
        for end in reversed([match.start() for match in re.finditer(r"[-_. ]|$", part)]):
            if part[:end] in cases:
                return cases[part[:end]]
    return None
