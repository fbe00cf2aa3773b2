"""Which prediction belongs to which reference, by their names as people write them."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from segrely.core.cases.structure_folders import case_of
from segrely.core.errors import InputError, raise_together
from segrely.core.image.formats import image_stem, is_folder_of_images

# Words that say what kind of file it is, and not whose.
_ROLES = "seg|segm|segmentation|pred|prediction|predicted|mask|label|labels|gt|ref|output|result"
_FILLERS = {*_ROLES.split("|"), "brats", "case", "sub", "subject", "patient"}
# Words that tell cohorts with equal numbers apart, though a prediction may leave them out.
_POPULATIONS = {"gli", "ssa", "ped", "men", "menrt", "met", "goat"}
_SPLITS = {"training", "validation", "testing"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Name:
    """The name of a case or a file, in the parts by which it is compared."""

    tokens: tuple[str, ...]
    # The year that follows "BraTS", as two digits.
    edition: str
    numbers: tuple[str, ...]
    words: frozenset[str]


def pair_files(
    references: Mapping[str, Path], predictions: Sequence[Path], root: Path | None = None
) -> tuple[dict[str, Path], list[Path]]:
    """Find each case's prediction, if it has one, and the predictions that belong to no case.

    Equal names pair, whatever their separators, words such as `seg`, and what all predictions add
    at either end. Other names pair by their numbers, unless their words name another case.
    Where `root`, the folder of predictions, is itself one mask, it pairs with a lone reference.
    """
    if len(references) == 1 and root and [*predictions] in ([root], [root / "segmentations"]):
        return dict.fromkeys(references, predictions[0]), []
    cases = {case: _parsed(case) for case in references}
    names = {path: _name_of(path) for path in predictions}
    by_tokens, by_numbers = defaultdict(list), defaultdict(list)
    for case, name in cases.items():
        by_tokens[name.tokens].append(case)
        by_numbers[tuple(map(int, name.numbers))].append(case)
    in_all = frozenset.intersection(*(name.words for name in names.values())) if names else set()
    # Such as the model's name.
    shared = in_all - _POPULATIONS - _SPLITS - {w for name in cases.values() for w in name.words}
    ends = [_common_length([name.tokens[::way] for name in names.values()]) for way in (1, -1)]

    def candidates(name: _Name) -> list[str]:
        if name.tokens in by_tokens:
            return by_tokens[name.tokens]
        for tokens in _trimmed(name.tokens, *ends):
            if fits := [c for c in by_tokens.get(tokens, ()) if _one_cohort(cases[c], name)]:
                return fits
        count = len(name.numbers)
        for length in range(count, 0, -1):
            runs = {name.numbers[start : start + length] for start in range(count - length + 1)}
            found = {
                case
                for run in runs
                for case in by_numbers.get(tuple(map(int, run)), ())
                # Among other numbers, only its leading zeros tell a case's from a fold's.
                if (length == count or (cases[case].numbers == run and len("".join(run)) > 2))
                and _agree(cases[case], name, shared, is_whole=length == count)
            }
            if found:
                return sorted(found)
        return []

    paired: dict[str, Path] = {}
    unpaired, problems = [], []
    for path, name in names.items():
        found = candidates(name)
        if len(found) > 1:
            cause = f"its name is ambiguous: it fits the cases {', '.join(found[:5])}."
            problems.append(InputError(path, cause, "Give it the full name of its case."))
        elif not found:
            unpaired.append(path)
        elif paired.setdefault(found[0], path) != path:
            cause = f"the pairing is ambiguous: it and {paired[found[0]]} both fit {found[0]}."
            problems.append(InputError(path, cause, "Keep one prediction for each case."))
    if problems:
        raise_together(predictions[0].parent, problems)
    if loose := [case for case, path in paired.items() if is_loose(case, path)]:
        log.warning(
            "Paired by a part of the name, so check the table: %s with %s%s",
            *(paired[loose[0]].name, loose[0], f", and {len(loose) - 1} more" * (len(loose) > 1)),
        )
    return paired, unpaired


def is_loose(case: str, path: Path) -> bool:
    """Whether the two pair by a part of their names only."""
    return _name_of(path).tokens != _parsed(case).tokens


def _name_of(path: Path) -> _Name:
    if is_folder_of_images(path):
        return _parsed(case_of(path))
    own = _parsed(image_stem(path.name, True) or "")
    return own if own.tokens else _parsed(path.parent.name)  # CASE/seg.nii.gz


def _common_length(names: Sequence[tuple[str, ...]]) -> int:
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*names, strict=False))))


def _trimmed(tokens: tuple[str, ...], front: int, back: int) -> list[tuple[str, ...]]:
    """Cut up to so many tokens off each end. Bare numbers stay: they may be a time point."""
    count = len(tokens)
    starts = [0, *(n for n in range(1, front + 1) if not tokens[0].isdecimal())]
    stops = [count, *(n for n in range(count - back, count) if not tokens[n].isdecimal())]
    spans = [tokens[start:stop] for start in starts for stop in stops if start < stop]
    return sorted(spans, key=len, reverse=True)


def _parsed(stem: str) -> _Name:
    text = re.sub(r"men[-_]rt", "menrt", stem.lower())
    edition = re.search(r"brats(?:20)?(1[2-9]|2\d)(?!\d)", text)
    rest = text.replace(edition[0], "brats", 1) if edition else text
    parts = re.findall(r"\d+|[^\W\d_]+", rest)
    return _Name(
        tokens=tuple(t for t in re.findall(r"\d+|[^\W\d_]+", text) if not re.fullmatch(_ROLES, t)),
        edition=edition[1] if edition else "",
        numbers=tuple(part for part in parts if part.isdecimal()),
        words=frozenset(part for part in parts if not part.isdecimal()) - _FILLERS,
    )


def _agree(case: _Name, name: _Name, shared: Set[str], *, is_whole: bool) -> bool:
    # A word of all predictions may be added to a case's words, but not replace one.
    has_own = case.words - _POPULATIONS - _SPLITS <= name.words
    words = name.words - shared if has_own else name.words
    fits = _one_cohort(case, name) and (words <= case.words or case.words <= words)
    # Further numbers need further words, as in `_fold2`, or they may be another time point.
    return fits and (is_whole or bool(name.words - case.words))


def _one_cohort(case: _Name, name: _Name) -> bool:
    """If both name an edition, population or split, they must share one and differ in none."""
    marks = [
        (each.edition, each.words & _POPULATIONS, each.words & _SPLITS) for each in (case, name)
    ]
    equal = [ours == theirs for ours, theirs in zip(*marks, strict=True) if ours and theirs]
    return all(equal) if equal else not all(map(any, marks))
