"""Telling a site how to name the files that were found, but not used."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from segrely.core.cases.file_names import ANY, REFERENCE, as_text
from segrely.core.errors import listed
from segrely.core.image.formats import image_stem
from segrely.core.task.descriptions import folded
from segrely.core.task.task import Task

OFFER = "put this line in site.yaml"
_MOST_LISTED = 12
# Only for the suggestion, which the site must check. The first that fits counts.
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


def patterns_hint(
    case: str, roles: Sequence[str], unused: Sequence[Path], given: Mapping[str, str], task: Task
) -> str:
    """The files and, for BraTS, a line for site.yaml that takes them for the lacking `roles`.

    `given` are the site's patterns, which the line replaces and so must hold.
    """
    if not unused:
        return ""
    stems = [as_text(image_stem(path.name) or "") for path in unused]
    chosen = {role: next((s for s in stems if likely_role(s) == role), None) for role in roles}
    spare = (s for s in stems if s not in chosen.values() and likely_role(s) != "")
    found = {role: each for role, stem in chosen.items() if (each := stem or next(spare, None))}
    patterns = {role: _pattern(stem, case, _TIME + r"_\d+[a-z]?") for role, stem in found.items()}
    if len(set(patterns.values())) < len(patterns):
        patterns = {role: _pattern(stem, case, _TIME) for role, stem in found.items()}
    names = listed([path.name for path in unused], _MOST_LISTED)
    advice = f" To use them, {line_to_paste({**given, **patterns}, task)}"
    is_offered = bool(patterns) and task.has_named_channels
    return f"\n  Images beside it that were not used: {names}.{advice * is_offered}"


def line_to_paste(patterns: Mapping[str, str], task: Task) -> str:
    """The end of a sentence, with the line. A channel goes by its name where that is plain."""
    names = [folded(channel.name) for channel in task.channels]
    keys = {
        channel.role: channel.name if names.count(name) == 1 and _is_key(name) else str(number)
        for number, (channel, name) in enumerate(zip(task.channels, names, strict=True))
        if not task.has_named_channels
    }
    line = ", ".join(
        f"{keys.get(role, role)}: {json.dumps(pattern, ensure_ascii=False)}"
        for role, pattern in patterns.items()
    )
    return f"{OFFER}, once you have checked that each has its right role:\n    patterns: {{{line}}}"


def _is_key(name: str) -> bool:
    """Whether YAML reads it as text, and site.yaml as a channel."""
    return bool(re.fullmatch(r"(?!(seg2?|yes|no|on|off|true|false|null)$)[a-z][a-z\d]*", name))


def likely_role(stem: str) -> str | None:
    return next((role for role, words in _WORDS if re.search(words, stem, re.I)), None)


def _pattern(stem: str, case: str, varying: str) -> str:
    stem = re.sub(varying, f"_{ANY}", stem)
    return re.sub(rf"(?i)(?<![^\W_]){re.escape(case)}(?![^\W_])", "*", stem, count=1)
