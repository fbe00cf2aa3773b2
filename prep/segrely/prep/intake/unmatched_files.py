"""The files that belong to no case: warning of them, and proposing `patterns` that would use them.

Most are harmless, but one may be a case that would go missing.
"""

import json
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from segrely.core.cases.case_files import ANY, REFERENCE, as_text
from segrely.core.cases.photo_folders import IMAGE
from segrely.core.errors import InputError, listed
from segrely.core.image.formats import ARCHIVE, OTHER_VOLUME_ENDINGS, image_stem, read_volume
from segrely.core.image.headers import CONVERT, dicom_folders
from segrely.core.runtime.files import dead_link
from segrely.core.task.brats import is_generic_folder
from segrely.core.task.descriptions import folded
from segrely.core.task.task import Task
from segrely.prep.intake.layouts import Layout, Placed, home_of

_OTHER_FORMATS = (*OTHER_VOLUME_ENDINGS, ".tif", ".tiff")
_NO_CASE_ENDINGS = (".txt", ".md", ".pdf", ".png", ".jpg", ".log", ".html", ".xlsx", ".docx")


OFFER = "put this line in site.yaml"
_IF_A_SCAN = "a scan, save it as NIfTI under a name of docs/cohorts.md"
_IF_A_PHOTO = "of a case, move it into images/, labels/ or fov/"
_MOST_LISTED = 12
# Only for the hint, which the site must check. The first that fits counts.
_WORDS = (
    ("", r"brain.?mask|adc|dwi|dti|localizer|scout|subtraction"),
    (REFERENCE, r"seg|mask|label|roi|drawn|gtv|tumou?r"),
    ("t2f", r"(?<!t1.)flair|dark.?fluid|tirm"),
    ("t1c", r"ct1|(t1|mpr|spgr|bravo).*(?<![a-z])(c|ce|gd|gad[a-z]*|km|post|contrast)(?![a-z])"),
    ("t1n", r"t1|mpr|spgr|bravo"),
    ("t2w", r"t2"),
)
# dcm2niix ends a name with the study's time and the series' number, which differ between cases.
_TIME = r"_\d{14}"
# A name that YAML reads as text, and site.yaml as a channel.
_KEY = re.compile(r"(?!(seg[2-9]?|yes|no|on|off|true|false|null)$)[a-z][a-z\d]*")

_MOST_PATTERNS, _MOST_PROPOSALS = 40, 6
# The case's name has a number, and what follows it starts with a separator.
_ENDING = re.compile(r"[-_. ](?=\D)|_(?=\d{4}$)|$")

# A pattern's file of each case.
Matches = Mapping[str, Path]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UnmatchedFiles:
    """Those of the files outside every case that stop a run."""

    # Each may have been any number of cases, or the site's settings.
    dead_links: list[InputError]
    # By the name or else the folder of each case that lies there as DICOM alone.
    unconverted: dict[str, InputError]

    @property
    def problems(self) -> list[InputError]:
        """The errors of both kinds."""
        return [*self.dead_links, *self.unconverted.values()]


def account_for(
    entries: Mapping[Path, Sequence[Path]],
    known: Collection[Path],
    has_scans: Mapping[str, bool],
    task: Task,
) -> UnmatchedFiles:
    """Warn of images that lie apart from every case, and find the files that stop a run.

    `entries` are the files of each tree, the scans' first. `has_scans` is by case.
    """
    others = {path: root for root, paths in entries.items() for path in paths if path not in known}
    dead = [p for p in others if not p.exists() and p.suffix.lower() not in _NO_CASE_ENDINGS]
    cases = {name.casefold(): name for name in has_scans}
    unread = [
        path
        for path, root in others.items()
        if image_stem(path.name, task.is_of_photos)
        or is_of_another_format(path)
        or ARCHIVE.search(path.name)
        if not _is_of_a_case(path.relative_to(root), cases)
    ]
    if unread:
        log.warning(
            "%s: it belongs to no case, and is not read (%d such files). If it is %s, or give "
            "`patterns` in site.yaml.",
            *(unread[0], len(unread), _IF_A_PHOTO if task.is_of_photos else _IF_A_SCAN),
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
    return UnmatchedFiles([dead_link(path) for path in dead], unconverted)


def is_of_another_format(path: Path) -> bool:
    """Whether it is an image that segrely does not read."""
    return path.suffix.lower() in _OTHER_FORMATS


def _is_of_a_case(file: Path, cases: Mapping[str, str]) -> bool:
    """Whether it lies in a case's folder, is that folder packed, or is named like `CASE_ADC`."""
    if ARCHIVE.search(file.name):
        return _case_named_in(file.parent / ARCHIVE.sub("", file.name), cases) is not None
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


def patterns_hint(
    case: str, roles: Sequence[str], unused: Sequence[Path], given: Mapping[str, str], task: Task
) -> str:
    """Word a hint: the unused files and, for BraTS, a line that takes them for `roles`.

    `given` are the site's patterns, which the line replaces and so must hold.
    """
    if not unused:
        return ""
    stems = [as_text(image_stem(path.name, True) or "") for path in unused]
    chosen = {role: next((s for s in stems if _likely_role(s) == role), None) for role in roles}
    spare = (s for s in stems if s not in chosen.values() and _likely_role(s) != "")
    found = {role: each for role, stem in chosen.items() if (each := stem or next(spare, None))}
    patterns = {role: _pattern(stem, case, _TIME + r"_\d+[a-z]?") for role, stem in found.items()}
    if len(set(patterns.values())) < len(patterns):
        patterns = {role: _pattern(stem, case, _TIME) for role, stem in found.items()}
    names = listed([path.name for path in unused], _MOST_LISTED)
    advice = f" To use them, {line_to_paste({**given, **patterns}, task)}"
    is_offered = bool(patterns) and task.has_named_channels
    return f"\n  Images beside it that were not used: {names}.{advice * is_offered}"


def line_to_paste(patterns: Mapping[str, str], task: Task) -> str:
    """Word the end of a sentence, with the line. A channel goes by its name where that is plain."""
    names = [folded(channel.name) for channel in task.channels]
    keys = {
        c.role: c.name if names.count(name) == 1 and _KEY.fullmatch(name) else str(number)
        for number, (c, name) in enumerate(zip(task.channels, names, strict=True))
        if not task.has_named_channels
    }
    if task.is_of_photos and patterns.keys().isdisjoint(task.roles[1:]):
        keys[task.roles[0]] = IMAGE
    quoted = {role: json.dumps(pattern, ensure_ascii=False) for role, pattern in patterns.items()}
    line = ", ".join(f"{keys.get(role, role)}: {pattern}" for role, pattern in quoted.items())
    return f"{OFFER}, once you have checked that each has its right role:\n    patterns: {{{line}}}"


def _likely_role(stem: str) -> str | None:
    return next((role for role, words in _WORDS if re.search(words, stem, re.I)), None)


def _pattern(stem: str, case: str, varying: str) -> str:
    stem = re.sub(varying, f"_{ANY}", stem)
    return re.sub(rf"(?i)(?<![^\W_]){re.escape(case)}(?![^\W_])", "*", stem, count=1)


def tried_patterns(
    place: Callable[[Mapping[str, str]], Sequence[Placed]],
    layouts: Collection[Layout],
    roles: Sequence[str],
    patterns: Mapping[str, str],
    task: Task,
) -> str:
    """Offer a line that gives more whole cases than `patterns`. Empty if there is none.

    `place` gives the files their cases and roles under some patterns.
    """

    def whole_and_broken(tried: Mapping[str, str]) -> tuple[int, int]:
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for each in place(tried):
            counts[each.name.case.casefold()][each.name.role] += 1
        whole = sum(all(own[role] == 1 for role in roles) for own in counts.values())
        return whole, len(counts) - whole

    whole, broken = whole_and_broken(patterns)
    if whole > broken:
        return ""
    images = {each.path for layout in layouts for each in layout.placed if not each.structures}
    images.update(*(layout.unplaced for layout in layouts))
    best, best_score = None, (whole, math.inf)
    for proposed in _proposals(sorted(images), roles, task):
        # The site's own word holds.
        new = {role: each for role, each in proposed.items() if role not in patterns}
        scans = {role: each for role, each in new.items() if role != REFERENCE}
        mask = {role: each for role, each in new.items() if role == REFERENCE}
        for tried in ({**patterns, **part} for part in (scans, mask, new, proposed) if part):
            with suppress(InputError):
                whole, broken = whole_and_broken(tried)
                if (whole, -broken) > best_score:
                    best, best_score = tried, (whole, -broken)
    return f"\n  Or {line_to_paste(best, task)}" if best else ""


def _proposals(paths: Iterable[Path], roles: Sequence[str], task: Task) -> list[dict[str, str]]:
    """Patterns for as many of `roles` as have one, the likeliest first."""
    matches = _shared_patterns(paths)
    is_mask = cache(lambda path: holds_labels(path, task))
    found: list[dict[str, str]] = []
    for leading in matches.values():
        case, fellows, taken = min(leading), [], set()
        for pattern, own in matches.items():
            is_fellow = case in own and 2 * len(own.keys() & leading.keys()) > len(own)
            if is_fellow and own[case] not in taken:
                fellows.append(pattern)
                taken.add(own[case])
        masks = [pattern for pattern in fellows if is_mask(matches[pattern][case])]
        chosen = _channels(sorted({*fellows} - {*masks}), task)
        masks.sort(key=lambda pattern: (bool(re.search("(?i)pred|auto", pattern)), pattern))
        chosen |= {REFERENCE: masks[0]} if masks else {}
        if (own_roles := {r: chosen[r] for r in roles if r in chosen}) and own_roles not in found:
            found.append(own_roles)
        if len(found) == _MOST_PROPOSALS:
            break
    return sorted(found, key=len, reverse=True)


def _shared_patterns(paths: Iterable[Path]) -> dict[str, Matches]:
    """List the patterns that fit one file of each case, with the most cases first."""
    fitting: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        if stem := image_stem(as_text(path.name), True):
            for pattern, case in _patterns_of(path, stem):
                fitting[pattern][case].append(path)
    single = {
        pattern: {case: files[0] for case, files in own.items()}
        for pattern, own in fitting.items()
        if all(len(files) == 1 for files in own.values())
    }
    order = sorted(single, key=lambda p: (-len(single[p]), "/" in p, "*" in p, -len(p), p))
    most = len(single[order[0]]) if order else 0
    return {p: single[p] for p in order[:_MOST_PATTERNS] if len(single[p]) > (most > 1)}


def _patterns_of(path: Path, stem: str) -> Iterator[tuple[str, str]]:
    """Each pattern that would fit the file, with the case that it would give it."""
    yield stem, as_text(home_of(path).name)
    folder = as_text(path.parent.name)
    yield f"{folder}/{stem}", as_text(home_of(path.parent).name)
    if number := re.search(r"\d+", stem):
        words = [m.end() for m in re.finditer("[-_. ]", stem[: number.start()])]
        for start in {0, *words[:1], number.start()}:
            for ending in _ENDING.finditer(stem, number.end()):
                pattern = f"{stem[:start]}*{stem[ending.start() :]}"
                for each in (pattern, f"{folder}/{pattern}"):
                    yield each, stem[start : ending.start()]


def _channels(patterns: Sequence[str], task: Task) -> dict[str, str]:
    """Give patterns to channels by their names. Other tasks than BraTS fill the rest in order."""
    if task.has_named_channels:
        likely = {_likely_role(each): each for each in reversed(patterns)}
        return {role: each for role, each in likely.items() if role and role != REFERENCE}
    chosen: dict[str, str] = {}
    spare = list(patterns)
    for channel in sorted(task.channels, key=lambda channel: -len(channel.name)):
        if named := [each for each in spare if folded(channel.name) in folded(each)]:
            chosen[channel.role] = named[0]
            spare.remove(named[0])
    return chosen | dict(zip((r for r in task.roles if r not in chosen), spare, strict=False))


def holds_labels(path: Path, task: Task) -> bool:
    """Tell whether an image has as few values as a label map."""
    try:
        return len(np.unique(read_volume(path).stored)) <= len(task.labels) + 2
    except InputError:
        return False
