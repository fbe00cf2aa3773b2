"""Proposing `patterns` from the names that a cohort's files share."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from segrely.core.cases.file_names import REFERENCE, as_text
from segrely.core.errors import InputError
from segrely.core.image.formats import image_stem, read_volume
from segrely.core.task.descriptions import folded
from segrely.core.task.task import Task
from segrely.prep.intake.hints import likely_role, line_to_paste
from segrely.prep.intake.layouts import Layout, Placed, home_of

_MOST_PATTERNS, _MOST_PROPOSALS = 40, 6
# The case's name has a number, and what follows it starts with a separator.
_ENDING = re.compile(r"[-_. ](?=\D)|_(?=\d{4}$)|$")

# A pattern's file of each case.
Matches = Mapping[str, Path]


def tried_patterns(
    place: Callable[[Mapping[str, str]], Sequence[Placed]],
    layouts: Collection[Layout],
    roles: Sequence[str],
    patterns: Mapping[str, str],
    task: Task,
) -> str:
    """The offer of a line that gives more whole cases than `patterns`. Empty without any.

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
    """Those that fit one file of each case, with the most cases first."""
    fitting: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        if stem := image_stem(as_text(path.name)):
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
    """By a channel's name in the pattern. Other tasks than BraTS fill the rest in order."""
    if task.has_named_channels:
        return {
            role: each
            for each in reversed(patterns)
            if (role := likely_role(each)) and role != REFERENCE
        }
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
