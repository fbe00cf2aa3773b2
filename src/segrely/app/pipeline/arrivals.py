"""When each case came into a folder of predictions, and which cases are of one patient.

`predict` notes it, so that `apply`, `flag` and `audit` all test the cases in one order.
"""

import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import NamedTuple

from segrely.app.origins import checksums_in
from segrely.core.cases import case_files
from segrely.core.errors import InputError, collect_errors
from segrely.core.runtime.files import parse_json, write_atomically
from segrely.core.task.task import Task
from segrely.schemas.cohort.site_files import COHORT_FILE, CaseInfo, accepted_in, read_cohort
from segrely.schemas.predictions.folder import MAPS
from segrely.schemas.records import FORMAT_VERSION, adapter_of

_FILE = f"{MAPS}/.arrivals.json"
_DATE_COLUMN = re.compile(r"(study|scan|series|acquisition)?[\W_]?date")
_YEAR_FIRST = re.compile(r"(\d{4})[-/.]?(\d\d)[-/.]?(\d\d)([ T].*)?")
_DAY_FIRST = re.compile(r"(\d\d?)\.(\d\d?)\.(\d{4})( .*)?")

log = logging.getLogger(__name__)


class Place(NamedTuple):
    """A case's run, the rank of its date in that run, and a name for its patient."""

    batch: int
    day: int
    # That of one of their cases, so that no patient's name leaves the cohort.
    patient: str


def read_places(predictions: Path, cases: Iterable[str], task: Task) -> dict[str, Place]:
    """The cases' places. Without a note, all came at once, and their names tell the patients."""
    stored = _stored(predictions)
    return {case: stored.get(case) or Place(1, 0, _by_name(case, task)) for case in cases}


def batches_in(predictions: Path) -> dict[str, int]:
    """The run in which each case came, for those that a folder has had."""
    stored = {case: place.batch for case, place in _stored(predictions).items()}
    return dict.fromkeys(checksums_in(predictions), 1) | stored


def note_arrivals(
    predictions: Path,
    data: Path,
    cases: Sequence[str],
    task: Task,
    batches: Mapping[str, int],
    infos: Sequence[CaseInfo] = (),
) -> None:
    """Note a run's cases. `batches` are the earlier runs', and `infos` any rows of `cohort.csv`."""
    stored = _stored(predictions)
    infos, newest = infos or _infos(data, cases, task), max(batches.values(), default=0) + 1
    patients = {case: _by_name(case, task) for case in cases}
    if any(info.patient != patients[info.case] for info in infos):
        first = {info.patient: info.case for info in sorted(infos, key=lambda i: i.case)[::-1]}
        patients = {info.case: first[info.patient] for info in infos}
    days = _days([info for info in infos if info.case not in batches])
    days |= {case: place.day for case, place in stored.items()}
    places = {c: Place(batches.get(c, newest), days.get(c, 0), patients[c]) for c in cases}
    if places != read_places(predictions, cases, task):
        document = {"format_version": FORMAT_VERSION, "cases": places}
        write_atomically(predictions / _FILE, json.dumps(document, sort_keys=True))


def _stored(predictions: Path) -> dict[str, Place]:
    if not (path := predictions / _FILE).exists():
        return {}
    fix = "Restore it. Without it, all cases count as one batch."
    try:
        places: dict[str, Place] = adapter_of(dict[str, Place]).validate_python(
            parse_json(path, fix=fix)["cases"]
        )
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(path, "it is damaged.", fix) from error
    return places


def _by_name(case: str, task: Task) -> str:
    return case_files.default_patient(case_files.without_side(case) if task.is_of_photos else case)


def _infos(data: Path, cases: Sequence[str], task: Task) -> Sequence[CaseInfo]:
    """A prediction needs no `cohort.csv`, so a fault in that stops none."""
    problems: list[InputError] = []
    if any(path.name.lower() == COHORT_FILE for path in data.glob("*")):
        with collect_errors(problems):
            return read_cohort([data], cases, task, accepted=accepted_in(data))
    for problem in problems:
        log.warning("The test for drift will tell patients by their cases' names. %s", problem)
    return ()


def _days(infos: Sequence[CaseInfo]) -> dict[str, int]:
    """Each case's rank by date, if all have one."""
    cells = {
        info.case: next((cell for name, cell in info.factors if _DATE_COLUMN.fullmatch(name)), "")
        for info in infos
    }
    dates = {case: day for case, cell in cells.items() if (day := _date_in(cell))}
    if any(cells.values()) and (lacking := sorted(cells.keys() - dates.keys())):
        message = "%s: %s has no date such as 2027-01-31, so the new cases are ordered by lot."
        log.warning(message, COHORT_FILE, lacking[0])
        return {}
    ranks = {day: rank for rank, day in enumerate(sorted(set(dates.values())), start=1)}
    return {case: ranks[day] for case, day in dates.items()}


def _date_in(cell: str) -> date | None:
    """Not 1/2/2027, which is in January or in February."""
    with suppress(ValueError):
        if found := _YEAR_FIRST.fullmatch(cell):
            return date(int(found[1]), int(found[2]), int(found[3]))
        if found := _DAY_FIRST.fullmatch(cell):
            return date(int(found[3]), int(found[2]), int(found[1]))
    return None
