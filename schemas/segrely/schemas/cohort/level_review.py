"""What to tell a site of its factors before a run: how they read, and what typos would cost."""

import difflib
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from segrely.core.errors import listed
from segrely.schemas.cohort.levels import (
    BLANKS,
    MOST_CODES,
    Levels,
    columns_of,
    edges_of,
    levels_by_factor,
    numbers_in,
)
from segrely.schemas.cohort.site_files import COHORT_FILE, CaseInfo
from segrely.schemas.factors import GROUP, MOST_LEVELS, POPULATION, Factor, column_key

_NAMES_YEARS_OF_AGE = re.compile(r"(.*_|patient)?age(_(in_)?\(?(y|yrs?|years?)\)?|_at_[a-z]+)?")
_OLDEST = 120
_NAMES_A_BAND = re.compile(r"(?i)([<>≤≥]|under|over).*\d.*|\d.*(\+|[-–] ?\d+|to \d+|over)")
# A misspelling is this like the right word, and this many times rarer.
_LEAST_LIKENESS, _RARER = 0.8, 3

log = logging.getLogger(__name__)


def review_factors(
    infos: Sequence[CaseInfo], factors: Sequence[Factor], min_cases: int
) -> tuple[list[str], list[str]]:
    """Lines that say how each column is read, and warnings of doubtful cells and their cost."""
    columns = columns_of(infos) | {GROUP: [info.group for info in infos]}
    columns[POPULATION] = [info.population for info in infos]
    found = levels_by_factor(columns, len({info.patient for info in infos}), factors)
    lines, carried = [], []
    for name, levels in found.items():
        sizes = Counter(levels.of_cases)
        if not levels.names:
            carried += [name] * any(value.lower() not in BLANKS for value in columns[name])
        elif sizes.keys() - {""} and (name != POPULATION or len(sizes) > 1):
            shown = listed([f"{level} ({sizes[level]})" for level in levels.names if sizes[level]])
            lines.append(
                f"Cases by {name}: {shown}." + f" Without one: {sizes['']}." * ("" in sizes)
            )
    if carried:
        lines.append(f"Kept but not compared, as identifiers, dates or text: {listed(carried)}.")
    patients, warnings = [info.patient for info in infos], [*_warnings(found, factors, columns)]
    warnings += filter(None, (_cost(f, found[f.name], patients, min_cases) for f in factors))
    return lines, [f"{COHORT_FILE}: {each}" for each in warnings]


def warn_of_levels(infos: Sequence[CaseInfo], factors: Sequence[Factor], min_cases: int) -> None:
    """Log the warnings of `review_factors`."""
    for warning in review_factors(infos, factors, min_cases)[1]:
        log.warning("%s", warning)


def _warnings(
    found: Mapping[str, Levels], factors: Sequence[Factor], columns: Mapping[str, Sequence[str]]
) -> Iterator[str]:
    of_study = {factor.name: factor for factor in factors}
    for name, levels in found.items():
        factor, strays = of_study.get(name), _quoted(levels.strays)
        if factor and not (strays or any(levels.of_cases)):
            others = [each for each in columns if each not in of_study and any(columns[each])]
            close = difflib.get_close_matches(name, others, 1)
            yield (
                f"no case has a value for the study's factor {name!r}, so none of its levels can "
                f"leave. {f'Is it the column {close[0]!r}? ' if close else ''}Add that column, and "
                "prepare a prepared cohort again."
            )
        elif factor and not factor.edges and (edges := _edges_meant(factor, levels)):
            yield (
                f"{name} holds numbers, but the study lists names for it "
                f"({listed(factor.levels)}), which they do not match. For bands, the study must "
                f"give their edges, as in `{name}: [{', '.join(f'{e:.12g}' for e in edges)}]`."
            )
        elif strays and factor and not factor.edges:
            yield (
                f"these values of {name} match no level of the study ({listed(factor.levels)}): "
                f"{strays}. Their names stay here, and their cases count among the others. If one "
                "means a listed level, spell it so."
            )
        elif strays:
            sent = ", but a submission counts a few such among the others" * bool(factor)
            yield (
                f"these values of {name} match no level, as they are no plain numbers: {strays}. "
                f"This site's report leaves their cases out of that comparison{sent}. Write "
                "numbers, such as 45 or 1.5."
            )
        elif not factor and (pairs := _near_duplicates(levels)):
            yield (
                f"these values of {name} count as different levels, but look alike: "
                f"{listed(pairs, 20)}. If they mean the same, spell them alike."
            )
    for name, values in columns.items():
        if _NAMES_YEARS_OF_AGE.fullmatch(column_key(name)):
            ages = numbers_in([value.lower() for value in values])
            if odd := sorted(
                (t for t in ages if not 0 <= ages[t] <= _OLDEST), key=ages.__getitem__
            ):
                yield (
                    f"these values of {name} are no age in years: {_quoted(odd)}. They count as "
                    "written. Correct them, or leave an unknown age blank."
                )


def _quoted(values: Sequence[str]) -> str:
    return listed([repr(each[:60]) for each in values], 20)


def _edges_meant(factor: Factor, levels: Levels) -> list[float]:
    """The edges to suggest, if a study names levels for a column of measurements."""
    numbers = sorted(numbers_in([each.lower() for each in levels.strays]).values())
    if 2 * len(numbers) <= len(levels.strays):
        return []
    bands = (level for level in factor.levels if _NAMES_A_BAND.fullmatch(level))
    if edges := {float(re.findall(r"\d+(?:\.\d+)?", band)[0]) for band in bands} - {0}:
        return sorted(edges)
    are_codes = len(numbers) <= MOST_CODES or any(each in levels.of_cases for each in factor.levels)
    return [] if are_codes else edges_of(numbers)


def _near_duplicates(levels: Levels) -> list[str]:
    """Each level that may be another spelling of a larger one. Bands have none."""
    sizes, names = Counter(levels.of_cases), levels.names[: 2 * MOST_LEVELS]
    return [
        f"{rare[:60]!r} beside {usual[:60]!r}"
        for at, rare in enumerate(names)
        for usual in names[:at]
        if _look_alike(rare, usual, is_rare=_RARER * sizes[rare] <= sizes[usual])
    ]


def _look_alike(first: str, second: str, *, is_rare: bool) -> bool:
    """Not so `GE 3T` and `GE 1.5T`, `ER+` and `ER-`, `male` and `female`, or `II` and `III`."""
    if re.findall(r"\d+", first) != re.findall(r"\d+", second):
        return False
    words = [re.split(r"[\s.,_]+|(?<=\w)-(?=\w)", each.casefold()) for each in (first, second)]
    short, long = sorted(map("".join, words), key=len)
    if short == long or (len(short) == 1 and len(long) > 3 and long.isalpha() and long[0] == short):
        return True
    apart = [pair for pair in zip(*words, strict=False) if pair[0] != pair[1]]
    if not (is_rare and len(apart) == 1 and len(words[0]) == len(words[1])):
        return False
    one, other = apart[0]
    is_word = (one + other).isalpha() and min(len(one), len(other)) > 3 and one[0] == other[0]
    return is_word and difflib.SequenceMatcher(None, one, other).ratio() >= _LEAST_LIKENESS


def _cost(factor: Factor, levels: Levels, patients: Sequence[str], min_cases: int) -> str:
    """The level that a submission withholds, since all together would give the few in none."""
    whose = defaultdict(set)
    for level, patient in zip(levels.of_cases, patients, strict=True):
        whose[level].add(patient)
    large = [level for level in factor.levels if len(whose[level]) >= min_cases]
    # So many without a value are set aside, and then hide nobody.
    apart = [*large, *[""] * (len(whose[""]) >= min_cases)]
    few = {patient for level in whose if level not in apart for patient in whose[level]}
    if not (large and 0 < len(few) < min_cases):
        return ""
    last = sorted(large, key=levels.of_cases.count)[-1] if factor.levels[2:] else large[-1]
    return (
        f"expect the submission to withhold {factor.name} {last!r}, or it would single out the "
        f"patients whose {factor.name} is blank, unlisted or rare: {len(few)}, where min_cases is "
        f"{min_cases}. Fill in or correct their cells if you can."
    )
