"""Which prediction belongs to which reference, by their names as people write them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from segrely.core.errors import InputError, raise_together
from segrely.core.nifti import nifti_stem

# Words that say what kind of file it is, and not whose.
_ROLES = "seg|segm|segmentation|pred|prediction|predicted|mask|label|labels|gt|ref|output|result"
_FILLERS = {*_ROLES.split("|"), "brats", "case", "sub", "subject", "patient"}
_POPULATIONS = {"gli", "ssa", "ped", "men", "met", "goat"}


@dataclass(frozen=True)
class _Name:
    tokens: tuple[str, ...]
    # The year that follows "BraTS", as two digits.
    edition: str
    numbers: tuple[str, ...]
    words: frozenset[str]


def pair_files(
    references: Mapping[str, Path], predictions: Sequence[Path]
) -> tuple[dict[str, Path], list[Path]]:
    """Each case's prediction, if it has one, and the predictions that belong to no case.

    Equal names pair, whatever their separators and words such as `seg`. Other names pair by their
    numbers, unless their words name another case.
    """
    cases = {case: _parsed(case) for case in references}
    names = {path: _parsed(nifti_stem(path.name) or "") for path in predictions}
    for path in predictions:
        if not names[path].tokens:  # CASE/seg.nii.gz
            names[path] = _parsed(path.parent.name)
    by_tokens, by_numbers = defaultdict(list), defaultdict(list)
    for case, name in cases.items():
        by_tokens[name.tokens].append(case)
        by_numbers[tuple(map(int, name.numbers))].append(case)
    in_all = frozenset.intersection(*(name.words for name in names.values())) if names else set()
    # Such as the model's name.
    shared = in_all - _POPULATIONS - {word for name in cases.values() for word in name.words}

    def candidates(name: _Name) -> list[str]:
        if name.tokens in by_tokens:
            return by_tokens[name.tokens]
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
    return paired, unpaired


def _parsed(stem: str) -> _Name:
    text = stem.lower()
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
    if case.edition and name.edition and case.edition != name.edition:
        return False
    words = name.words - shared
    if is_whole:
        return words <= case.words or case.words <= words
    # Further numbers need further words, as in `_fold2`, or they may be another time point.
    return bool(name.words - case.words) and (words <= case.words or case.words <= words)
