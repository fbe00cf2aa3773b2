"""From a column of `cohort.csv` to its levels: names, bands of numbers, or none at all.

It never sees a score, so no choice here can favour a finding. The prep image has no pandas.
"""

import math
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

from segrely.schemas.cohort.site_files import CaseInfo
from segrely.schemas.factors import GROUP, POPULATION, Factor, band_names, column_key, level_key

BLANKS = {"", "na", "n/a", "n.a.", "#n/a", "#nv", "#ref!", "<na>", "nan", "null", "unknown"}
BLANKS |= {"missing", "-", "--", "?", "."}
_MOST_BANDS, _LEAST_IN_A_BAND = 3, 5
# So few numbers, if each recurs, are codes: sex as 0 and 1, a grade, or a field strength.
MOST_CODES, _CASES_PER_CODE = 6, 3
_LEAST_SHARE_OF_NUMBERS = 0.8
# The numbers in such a column name things, and have no order.
_NAMES_THINGS = re.compile(
    r"(.*[\W_])?(id|uid|mrn|no|nr|code|zip)"
    r"|.*(group|site|cent(er|re)|hospital|institut(e|ion)|scanner|vendor|reader|rater|batch"
    r"|accession|number|patientid|subject)"
)
_NAMES_DATES = re.compile(r"(.*[\W_]|study|series|birth|scan|acquisition)?(date|dob)([\W_].*)?")
_DATE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([ t].*)?")
_NUMBER = re.compile(
    r"(?P<over>>=?|≥)? ?(?P<number>[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d\d?)?)(?P<more>\+)?"
    r" ?(y|yo|yrs?|years?)?"
)
_DICOM_AGE, _IN_A_YEAR = re.compile(r"(\d{3})([dwm])"), {"d": 365.25, "w": 365.25 / 7, "m": 12}
# In English, 1,234 is a thousand times what it is in German.
_AMBIGUOUS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_RENAMED = "cohort_"


@dataclass(frozen=True)
class Levels:
    """A column as a factor. One of identifiers, dates or free text has no `names`."""

    # The study's first, and then the others from the largest down. Bands are in their order.
    names: tuple[str, ...]
    # Each case's level, or "" where it has none.
    of_cases: Sequence[str]
    # The values that match no level of the study's, or are no number among numbers.
    strays: tuple[str, ...] = ()


def levels_by_factor(
    columns: Mapping[str, Sequence[str]], patients: int, factors: Sequence[Factor]
) -> dict[str, Levels]:
    """Each column's levels. The study's `factors` come first, even those that have no column."""
    left, found = dict(columns), {}
    blank = [""] * len(next(iter(columns.values())))
    for factor in factors:
        name = factor.name if factor.name in left else _column_for(factor, left)
        found[factor.name] = _as_listed(left.pop(name, blank), factor)
    return found | {name: _unlisted(name, left[name], patients) for name in sorted(left)}


def _column_for(factor: Factor, columns: Collection[str]) -> str:
    return next((name for name in columns if column_key(name) == column_key(factor.name)), "")


def _as_listed(values: Sequence[str], factor: Factor) -> Levels:
    if factor.edges:
        return _in_bands(values, factor.edges)
    found = _by_name(factor.name, values, factor.levels)
    return Levels(found.names, found.of_cases, found.names[len(factor.levels) :])


def _unlisted(name: str, values: Sequence[str], patients: int) -> Levels:
    given = [value.lower() for value in values if value.lower() not in BLANKS]
    named, none = _by_name(name, values, ()), Levels((), [""] * len(values))
    if name in (GROUP, POPULATION) or not given:
        return named
    if _NAMES_DATES.fullmatch(name) or 2 * sum(bool(_DATE.fullmatch(v)) for v in given) > len(
        given
    ):
        return none
    by_text = numbers_in(given)
    numbers = sorted(by_text[value] for value in given if value in by_text)
    count = len(named.names)
    are_codes = count <= 2 or count <= min(MOST_CODES, len(given) / _CASES_PER_CODE)
    is_numeric = len(numbers) >= _LEAST_SHARE_OF_NUMBERS * sum(v != "none" for v in given)
    if is_numeric and not (are_codes or _NAMES_THINGS.fullmatch(name) or _are_serial(numbers)):
        edges = edges_of(numbers)
        return _in_bands(values, edges) if edges else named
    return named if count <= max(_MOST_BANDS, min(patients, len(given)) / 2) else none


def _are_serial(numbers: Sequence[float]) -> bool:
    """Whether the sorted numbers count the rows, or are as long as a record's number or a date."""
    counts_rows = numbers[0] in (0, 1) and numbers == [numbers[0] + n for n in range(len(numbers))]
    return counts_rows or all(each >= 1e5 and each.is_integer() for each in numbers)


def _by_name(column: str, values: Sequence[str], named: Sequence[str]) -> Levels:
    """A level that the study does not name is spelled as most of its cases spell it."""
    exact, alike = {n.lower(): n for n in named}, {level_key(n): n for n in named}
    # Any text in `group` is a group, as NA may be for North America.
    blanks = {""} if column == GROUP else BLANKS
    level_of, spellings = {}, defaultdict(list)
    for value, count in Counter(values).items():
        if level := exact.get(value.lower()) or alike.get(level_key(value)):
            level_of[value] = level
        elif value.lower() not in blanks:
            spellings[level_key(value)].append((-count, value))
    sizes = {}
    for own in spellings.values():
        sizes[level := min(own)[1]] = sum(count for count, _ in own)
        level_of |= {value: level for _, value in own}
    others = sorted(sizes, key=lambda level: (sizes[level], level.lower()))
    return Levels((*named, *others), [level_of.get(value, "") for value in values])


def _in_bands(values: Sequence[str], edges: Sequence[float]) -> Levels:
    names, numbers = band_names(edges), numbers_in([value.lower() for value in values])
    # An age such as >89 has a band only if no edge lies above it.
    bands = {
        text: names[bisect_right(edges, number)]
        for text, number in numbers.items()
        if number >= edges[-1] or not _is_open(text)
    }
    strays = {v for v in values if v.lower() not in bands and v.lower() not in {*BLANKS, "none"}}
    return Levels(names, [bands.get(value.lower(), "") for value in values], tuple(sorted(strays)))


def _is_open(text: str) -> bool:
    return bool((found := _NUMBER.fullmatch(text)) and (found["over"] or found["more"]))


def numbers_in(texts: Sequence[str]) -> dict[str, float]:
    """Those that are numbers. DICOM's ages, such as 045Y or 006M, become years."""
    found, distinct = {}, set(texts)
    has_commas = any(
        re.fullmatch(r"-?\d+,\d+", t) and not _AMBIGUOUS.fullmatch(t) for t in distinct
    )
    for text in distinct:
        if age := _DICOM_AGE.fullmatch(text):
            found[text] = int(age[1]) / _IN_A_YEAR[age[2]]
        elif (plain := _NUMBER.fullmatch(text.replace("−", "-"))) and (
            has_commas or not _AMBIGUOUS.fullmatch(text)
        ):
            found[text] = float(plain["number"].replace(",", "."))
    return {text: number for text, number in found.items() if math.isfinite(number)}


def edges_of(numbers: Sequence[float]) -> list[float]:
    """Cut the sorted numbers into thirds, or halves if they are few, at edges of few digits."""
    count = _MOST_BANDS if len(numbers) >= _MOST_BANDS * _LEAST_IN_A_BAND else 2
    steps = [at for at in range(1, len(numbers)) if numbers[at] > numbers[at - 1]]
    aims = [len(numbers) * band / count for band in range(1, count) if steps]
    cuts = sorted({min(steps, key=lambda at: abs(at - aim)) for aim in aims})
    return [_shortest_above(numbers[at - 1], numbers[at]) for at in cuts]


def _shortest_above(low: float, high: float) -> float:
    """The number of fewest digits that is over `low` and at most `high`."""
    exact = Decimal(repr(high))
    rounded = (math.floor(exact.scaleb(places)) / Decimal(10) ** places for places in range(-9, 13))
    return next((float(each) for each in rounded if float(each) > low), high)


def columns_of(infos: Sequence[CaseInfo]) -> dict[str, list[str]]:
    """The further columns of these cases' `cohort.csv`, by name."""
    rows = [dict(info.factors) for info in infos]
    names = sorted({name for row in rows for name in row})
    return {name: [row.get(name, "") for row in rows] for name in names}


def renamed(name: str, own: Collection[str]) -> str:
    """A further column's name in a table whose `own` columns may have it: `cohort_status`."""
    return _RENAMED + name if re.sub(f"^({_RENAMED})+", "", name) in own else name


def further_cells(info: CaseInfo, own: Collection[str]) -> dict[str, object]:
    """A case's further cells, to write into a table that has these `own` columns."""
    return {renamed(name, own): as_value(cell) for name, cell in info.factors}


def as_given(name: str, own: Collection[str]) -> str:
    """The inverse of `renamed`, for a header as a table holds it."""
    name = name.removeprefix("'")
    return name.removeprefix(_RENAMED) if renamed(name, own) != name else name


def as_value(text: str) -> str | Decimal:
    """A cell to write. A negative number is no formula, and so gets no apostrophe."""
    is_number = re.fullmatch(r"-[0-9]+(\.[0-9]+)?", text)
    return Decimal(text) if is_number and str(Decimal(text)) == text else text
