"""The files that belong to no case. Most are harmless, but one may be a case that would be lost."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from segrely.core.cases.file_names import as_text
from segrely.core.errors import InputError
from segrely.core.image.dicom import CONVERT, dicom_folders
from segrely.core.image.formats import image_stem
from segrely.core.runtime.walking import dead_link
from segrely.core.task.spellings import is_generic_folder

_OTHER_FORMATS = (".nhdr", ".mhd", ".mgz", ".mgh", ".hdr", ".mnc", ".tif", ".tiff")
_ARCHIVE = re.compile(r"\.(zip|7z|rar|tgz|tbz2?|txz|tar(\.(gz|bz2|xz|zst))?)$", re.IGNORECASE)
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
        if (image_stem(path.name) or is_of_another_format(path) or _ARCHIVE.search(path.name))
        and not _is_of_a_case(path.relative_to(root), cases)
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


def is_of_another_format(path: Path) -> bool:
    """Whether it is an image that segrely does not read."""
    return path.suffix.lower() in _OTHER_FORMATS


def _is_of_a_case(file: Path, cases: Mapping[str, str]) -> bool:
    """Whether it lies in a case's folder, is that folder packed, or is named like `CASE_ADC`."""
    if _ARCHIVE.search(file.name):
        return _case_named_in(file.parent / _ARCHIVE.sub("", file.name), cases) is not None
    # A number after the name, as in P0_2_mprage, makes it another case.
    is_named = any(not rest[:1].isdecimal() for _, rest in _readings(file.name, cases))
    return is_named or _case_named_in(file.parent, cases) is not None


def _case_named_in(folder: Path, cases: Mapping[str, str]) -> str | None:
    """The case that a level is named after. `P1_nifti` is P1's, but `P1_followup` is not."""
    for part in folder.parts:
        for case, rest in _readings(part, cases):
            if rest in ("", "dicom", "dcm") or is_generic_folder(rest):
                return case
    return None


def _readings(name: str, cases: Mapping[str, str]) -> list[tuple[str, str]]:
    """Each case that starts the name, the longest first, with what follows the separator."""
    name = as_text(name).casefold()
    ends = reversed([match.start() for match in re.finditer(r"[-_. ]|$", name)])
    return [(cases[name[:end]], name[end + 1 :]) for end in ends if name[:end] in cases]
