"""The factors that a study lists: columns of `cohort.csv` whose levels may leave a site."""

import itertools
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from segrely.core.errors import InputError

GROUP, POPULATION = "group", "population"
MOST_FACTORS, MOST_LEVELS, MOST_LETTERS = 8, 50, 60
_NO_FACTORS = ("case", "patient", "fold")
# YAML reads all of these as true or false, so a study file cannot tell them apart.
_YES_OR_NO = {
    **dict.fromkeys(("true", "y", "on"), "yes"),
    **dict.fromkeys(("false", "n", "off"), "no"),
}

# As a study file gives a factor: the names of its levels, or the edges of its bands.
Listed = tuple[str | int | float, ...]


@dataclass(frozen=True)
class Factor:
    """A column, with the levels that a study names. With `edges`, those are bands of numbers."""

    name: str
    levels: tuple[str, ...]
    edges: tuple[float, ...] = ()

    @staticmethod
    def of(name: str, listed: Sequence[str | float]) -> "Factor":
        """The factor that a resolved study lists so."""
        edges = tuple(float(each) for each in listed if not isinstance(each, str))
        return Factor(name, band_names(edges) if edges else tuple(map(str, listed)), edges)


def subset_name(factor: str, level: str) -> str:
    """What `summary.csv` calls the cases of a level, such as `sex:f`."""
    return f"{factor}:{level.lower()}"


def sent_name(factor: str, level: str) -> str:
    """What results call a level. Stored ones have those of `group` under their bare names."""
    return subset_name(factor, level).removeprefix(f"{GROUP}:")


def band_names(edges: Sequence[float]) -> tuple[str, ...]:
    """A name for each band. A value on an edge lies in the band above it."""
    ends = [f"{edge:.12g}" for edge in edges]
    between = (f"{low} to under {high}" for low, high in itertools.pairwise(ends))
    return f"under {ends[0]}", *between, f"{ends[-1]} and over"


def column_key(name: str) -> str:
    """The same for all spellings of a column, such as `Field strength` and `field_strength`."""
    return re.sub(r"[-_\s]+", "_", unicodedata.normalize("NFC", name).strip().lower())


def level_key(text: str) -> str:
    """The same for all spellings of a level: `F` and `f`, `3` and `3,0`, or `yes` and `TRUE`."""
    text = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    if re.fullmatch(r"-?\d{1,12}([.,]\d{1,2})?", text):
        return f"{float(text.replace(',', '.')):.14g}"
    return _YES_OR_NO.get(text, text)


def resolved_factors(
    groups: Iterable[object], factors: Mapping[object, Sequence[object]], source: Path | str
) -> tuple[Listed, dict[str, Listed]]:
    """A study file's `groups` and `factors`, in one order. The factor `group` joins the first."""
    resolved: dict[str, Listed] = {}
    groups = list(groups)
    for typed, given in factors.items():
        if not isinstance(typed, str):
            cause = f"at factors: YAML reads a column's name as {typed!r}."
            raise InputError(source, cause, "Put the name in quotes.")
        name, at = " ".join(typed.lower().split()), f"at factors.{typed}:"
        if name in _NO_FACTORS or not name or ":" in name:
            fix = "Name another column of cohort.csv, without a colon in its name."
            raise InputError(source, f"{at} that cannot be a factor.", fix)
        if column_key(name) in map(column_key, resolved):
            raise InputError(source, f"{at} it is given twice.", "Keep one.")
        numbers = [e for e in given if isinstance(e, int | float) and not isinstance(e, bool)]
        if name == GROUP:
            groups += given
        elif len(numbers) < len(given):
            if not all(names := [_as_text(each) for each in given]):
                raise InputError(source, f"{at} a level is blank.", "Remove it.")
            resolved[name] = _in_order({level_key(each): each for each in names}.values())
        elif all(abs(each) < 1e12 for each in numbers):
            edges = sorted({float(f"{each:.12g}") + 0.0 for each in numbers})
            resolved[name] = tuple(int(e) if e == math.floor(e) else e for e in edges)
        else:
            raise InputError(source, f"{at} an edge is out of range.", "Give ordinary numbers.")
    named = _in_order({name.lower(): name for name in map(_as_text, groups)}.values())
    count = len(named) + sum(len(Factor.of(*each).levels) for each in resolved.items())
    if count > MOST_LEVELS:
        cause = f"its factors and groups have {count} levels, over the limit of {MOST_LEVELS}."
        raise InputError(source, cause, "List fewer. A site compares the others by itself.")
    return named, dict(sorted(resolved.items()))


def _as_text(level: object) -> str:
    return ("no", "yes")[level] if isinstance(level, bool) else str(level).strip()


def _in_order(levels: Iterable[str]) -> Listed:
    return tuple(sorted(levels, key=str.lower))
