"""Noticing cases that would count as different patients, though their names suggest one."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path

from segrely.core.cases.case_files import CaseFiles, default_patient, without_phase
from segrely.core.cases.quality import DATED_NAMES, REPEATED_IDS, how_to_accept
from segrely.core.errors import InputError, listed

_DATED = r"(.+?)[-_ ]((?:19|20)\d\d(?:[-_.]?(?:0\d|1[0-2])(?:[-_.]?[0-3]\d)?)?)"
# A name up to the end of its first word with a digit, or with three.
_LEADING_IDS = (r"\D*\d[^-_. ]*", r".*?\d{3}[^-_. ]*")
# So a hospital or a data set numbers its patients. Visits have fewer digits, and studies more.
_SERIAL_NUMBER = r".*\d.*[-_. ]\d{3,4}"
_NO_PATIENT = (
    r"(?i)brats.*|(site|cent(er|re)|hospital|data.?set|task|vendor|scanner|fold|batch|part|set"
    r"|group|cohort)[-_. ]?\d+|\D*\d\D+|(19|20)\d\d(\d{4})?"
)
# More cases with one ID are rather a hospital's than a patient's.
_FEW_VISITS = 6
_DECLARE = "Give each case its `patient` in this file. Or are they different patients? "


def require_distinct_patients(
    source: Path, cases: Sequence[str], above: Mapping[str, str], accepted: Collection[str]
) -> None:
    """Stop where `cases`, which have no declared patient, may share one.

    `above` are `folders_above` them.
    """
    if DATED_NAMES in accepted:
        return
    plain = {without_phase(case) for case in cases}
    _require_undated(source, sorted(c for c in plain if default_patient(c) == c), accepted)
    own = {case: case for case in cases if not re.fullmatch(_SERIAL_NUMBER, case)}
    folders = {case: above[case] for case in cases if case in above}
    for names, start in () if REPEATED_IDS in accepted else product((own, folders), _LEADING_IDS):
        if repeated := _repeated_ids(names, start):
            raise InputError(
                source,
                f"several cases share each of the IDs {listed(repeated)}, and would count as "
                "different patients. If they are not, intervals would be too narrow, and groups "
                "smaller than they seem.",
                _DECLARE + how_to_accept([REPEATED_IDS], accepted),
            )


def folders_above(cases: Iterable[CaseFiles], root: Path) -> dict[str, str]:
    """Name the folder above each case's own, as the patient's in PATIENT/STUDY/scan.nii.gz."""
    found = {}
    for case in cases:
        path = next(iter(case.paths.values()))
        parts = path.parent.relative_to(root).parts if path.is_relative_to(root) else ()
        if case.name in parts[1:]:
            found[case.name] = parts[parts.index(case.name, 1) - 1]
    return found


def _repeated_ids(names: Mapping[str, str], start: str) -> list[str]:
    """`names` are by case. They start with a patient's ID if most IDs have few cases."""
    patients = defaultdict(set)
    for case, name in names.items():
        if (match := re.match(start, name)) and not re.fullmatch(_NO_PATIENT, match[0]):
            patients[match[0]].add(default_patient(case))
    mean = sum(map(len, patients.values())) / max(len(patients), 1)
    are_patients = len(patients) > 1 and mean <= max(_FEW_VISITS, len(patients))
    return sorted(key for key, own in patients.items() if are_patients and len(own) > 1)


def _require_undated(path: Path, cases: Sequence[str], accepted: Collection[str]) -> None:
    """A date may mark a patient's visit, or a hospital's patient."""
    dated = [match for case in cases if (match := re.fullmatch(_DATED, case))]
    # Beside case_1899, case_1900 and case_1901 are numbers.
    numbered = (re.fullmatch(r"(.+)[-_ ](\d+)", c) for c in cases if not re.fullmatch(_DATED, c))
    serial = {(match[1], len(match[2])) for match in numbered if match}
    stems = Counter(match[1] for match in dated if (match[1], len(match[2])) not in serial)
    if repeated := [stem for stem, count in stems.items() if count > 1]:
        raise InputError(
            path,
            f"the cases that start with {listed(repeated)} differ only in a date, and would count "
            "as different patients. If they are visits, intervals would be too narrow, and groups "
            "smaller than they seem.",
            _DECLARE + how_to_accept([DATED_NAMES], accepted),
        )
