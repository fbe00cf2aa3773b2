"""What a site declares in its raw folder: `site.yaml` and `cohort.csv`."""

import difflib
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated

from segrely.core.cases import case_files
from segrely.core.cases.case_files import (
    DEFAULT_POPULATION,
    FURTHER_RATERS,
    population_of,
    role_names,
)
from segrely.core.cases.photo_folders import IMAGE
from segrely.core.cases.quality import ACCEPTABLE
from segrely.core.errors import InputError, listed
from segrely.core.runtime.files import dead_link, entries_under
from segrely.core.runtime.resuming import fingerprint
from segrely.core.task.brats import BRATS, CHANNELS
from segrely.core.task.datasets import DATASET_FILE, is_images_folder, numbers_labels, scheme_of
from segrely.core.task.descriptions import folded
from segrely.core.task.schemes import Scheme, parse_scheme, scheme_under
from segrely.core.task.task import Task
from segrely.schemas.cohort.patients import require_distinct_patients
from segrely.schemas.documents import read_settings
from segrely.schemas.records import Keywords, Positive, Record, one_of
from segrely.schemas.tables import read_table

SITE_FILE, COHORT_FILE = "site.yaml", "cohort.csv"
_SITE_NAME = r"site\.ya?ml"
POPULATIONS = tuple(BRATS.lesion_rules)
_NO_PATIENT = ("na", "n/a", "#n/a", "#nv", "#ref!", "nan", "none", "null", "unknown", "-", "?")
_LIKE_PATIENT = (
    r"(pat|patient|subj|subject|participant|person)[-_ ]?(id|no\.?|nr\.?|number|name|code|key)?"
    r"|mrn|pid|pseudonym"
)
# Factors, which only look like a misspelt `patient` or `population`.
_NO_MISSPELLING = r"(in|out)-?patient|patient.?(age|sex|bmi|size|race)|sub-?population"
_PATTERN = {"type": "string", "minLength": 1, "maxLength": 200}
_BRATS_PATTERNS = dict.fromkeys(role_names(BRATS), _PATTERN)
_PATTERNS = Keywords(properties=_BRATS_PATTERNS, additionalProperties=_PATTERN)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Site(Record):
    """site.yaml in a raw cohort."""

    FORMAT, IS_USER_WRITTEN = "site", True
    scheme: Annotated[Scheme | None, Keywords(alone=True, type="string")] = None
    min_cases: Positive = 1
    synthetic: bool = False
    skip_bad: bool = False
    # Of the cases for which `cohort.csv` gives none.
    population: Annotated[str | None, one_of(*POPULATIONS)] = None
    # By role, the site's own file names.
    patterns: Annotated[Mapping[str, str], _PATTERNS] = field(default_factory=dict)
    # The findings that the site has looked into, and that then stop no run.
    accept: tuple[Annotated[str, one_of(*ACCEPTABLE)], ...] = ()


@dataclass(frozen=True)
class CaseInfo:
    """A case's row of cohort.csv, with the defaults filled in."""

    case: str
    patient: str
    group: str
    population: str
    fold: str
    # Each further column's name and cell, in the order of the names.
    factors: tuple[tuple[str, str], ...] = ()

    def as_row(self) -> dict[str, str]:
        """The cells of `COHORT_COLUMNS`."""
        return {name: getattr(self, name) for name in COHORT_COLUMNS}


COHORT_COLUMNS = tuple(column.name for column in fields(CaseInfo) if column.name != "factors")


def read_site(*roots: Path, task: Task, needs_scheme: bool = False) -> Site:
    """Read site.yaml in `roots`: the raw folder and, if it is another, that of the references.

    `needs_scheme` says that references will be read, and that no option gives their scheme.
    """
    path = _own_file(_SITE_NAME, roots)
    # Not through pydantic, which `score` would then import.
    given = read_settings(path, Site) if path else {}
    given.pop("format_version", None)
    source = path or SITE_FILE
    own = parse_scheme(given["scheme"], source) if "scheme" in given else None
    given["scheme"] = scheme_under(task, own, str(source)) or _described(roots[-1], needs_scheme)
    given["patterns"] = _by_role(given.get("patterns", {}), task, source)
    given["min_cases"] = int(given.get("min_cases", 1))
    given["accept"] = tuple(given.get("accept", ()))
    return Site(**given)


def accepted_in(*folders: Path) -> tuple[str, ...]:
    """The findings that the first site.yaml at the top of these accepts."""
    paths = (path for each in folders for path in each.glob("*") if _is_named(_SITE_NAME, path))
    path = next(paths, None)
    return tuple(read_settings(path, Site).get("accept", ())) if path else ()


def declares_brats(*roots: Path) -> bool:
    """Whether `site.yaml` has a key that only that task knows. Its faults are reported later."""
    with suppress(InputError):
        given = read_settings(path, Site) if (path := _own_file(_SITE_NAME, roots)) else {}
        return "scheme" in given or not {*given.get("patterns", ())}.isdisjoint(CHANNELS)
    return False


def _by_role(patterns: Mapping[str, str], task: Task, source: Path | str) -> dict[str, str]:
    """A channel may be given by its name, or by its number."""
    names = [folded(channel.name) for channel in task.channels]
    roles = {n: role for n, role in zip(names, task.roles, strict=True) if names.count(n) == 1}
    if not task.has_named_channels:
        roles |= {str(number): role for number, role in enumerate(task.roles)}
    roles |= {role: role for role in role_names(task)}
    roles |= {IMAGE: task.roles[0]} if task.is_of_photos else {}
    for key in (str(key) for key in patterns if folded(str(key)) not in roles):
        keys, (second, *_, last) = [r for r in roles if r not in FURTHER_RATERS], FURTHER_RATERS
        fix = f"Use only the keys {', '.join(keys)}, and {second} to {last} for further raters."
        is_of_rater = re.fullmatch(r"(?i)(seg|rater)[-_ ]?\d+", key)
        if not is_of_rater and (close := difflib.get_close_matches(key.lower()[:100], keys, 1)):
            fix = f"Did you mean {close[0]!r} for {key!r}?"
        raise InputError(source, f"at patterns: the task has no file {key[:100]!r}.", fix)
    return {roles[folded(str(key))]: pattern for key, pattern in patterns.items()}


def _described(root: Path, is_needed: bool) -> Scheme | None:
    """A `dataset.json` above the cases' folders. Beside nnU-Net's folders, it is of those alone."""
    if not (root / DATASET_FILE).is_file() or any(map(is_images_folder, root.iterdir())):
        return None
    scheme = scheme_of(path := root / DATASET_FILE)
    if is_needed and scheme is None and numbers_labels(path):
        cause = "its labels do not tell the three tissues, so the references' are ambiguous."
        raise InputError(path, cause, "Give --scheme, or `scheme` in site.yaml.")
    return scheme


def read_patterns(root: Path, task: Task) -> Mapping[str, str]:
    """Read only site.yaml's patterns, for a step that may be given several sites' cases."""
    return read_site(root, task=task).patterns if has_site_file(root) else {}


def has_site_file(root: Path) -> bool:
    """Whether a site.yaml lies at the top."""
    return any(_is_named(_SITE_NAME, path) for path in root.glob("*"))


def read_cohort(
    roots: Sequence[Path],
    cases: Sequence[str],
    task: Task,
    population: str | None = None,
    accepted: Collection[str] = (),
    folders_above: Mapping[str, str] | None = None,
    *,
    are_labelled: bool = False,
) -> list[CaseInfo]:
    """One record for each of `cases`, with defaults for what `cohort.csv` leaves out.

    If `are_labelled`, they are only those with a reference, and the table may list the others.
    """
    path = _own_file(r"cohort\.csv", roots) or roots[0] / COHORT_FILE
    rows = _rows_by_case(path, cases, are_labelled) if path.exists() else {}
    given = {c: rows.get(c, {}).get("population") or population or "" for c in cases}
    filled = ({**rows.get(case, {}), "case": case, "population": given[case]} for case in cases)
    further = sorted({name for row in rows.values() for name in row} - {"", *COHORT_COLUMNS})
    infos = [case_info(row, path, task, {n: row.get(n, "") for n in further}) for row in filled]
    if (patients := len({info.patient for info in infos})) < len(infos):
        counts = f"The {len(infos)} cases count as {patients} patients."
        log.info("%s `patient` in %s sets that.", counts, COHORT_FILE)
    if task.has_populations:
        unknown = [case for case in cases if not (given[case] or population_of(case))]
        _require_rows(path, [case for case in unknown if case not in rows], rows)
        case_files.review_lesion_rule(roots[0], unknown)
    undeclared = [case for case in cases if not rows.get(case, {}).get("patient")]
    sides = [*dict.fromkeys(_without_side(case, task) for case in undeclared)]
    require_distinct_patients(path, sides, folders_above or {}, accepted)
    if declared := set(cases) - set(undeclared):
        _require_one_spelling(infos, declared, path)
        if blank := listed([case for case in undeclared if case in rows]):
            what = "these cases have no patient, so their names stand for it"
            log.warning("%s: %s: %s", path, what, blank)
    return infos


def _require_rows(path: Path, cases: Sequence[str], rows: Mapping[str, Mapping[str, str]]) -> None:
    """`cases` have no row, and would be taken for gliomas."""
    others = {row.get("population", "").lower() for row in rows.values()}
    if cases and others and others.isdisjoint(("", DEFAULT_POPULATION)):
        raise InputError(
            path,
            f"it lists no glioma, and these cases have no row, so count as one: {listed(cases)}.",
            "Add their rows, or give `population` in site.yaml.",
        )


def _require_one_spelling(infos: Sequence[CaseInfo], declared: set[str], path: Path) -> None:
    """Only the site knows whether 007 and 7 are one patient, and either guess may be wrong."""
    alike = defaultdict(list)
    for info in infos:
        alike[re.sub(r"(?<!\d)0+(?=\d)", "", _folded(info.patient))].append(info)
    for group in alike.values():
        first, *others = sorted({info.patient for info in group})
        if others and any(info.case in declared for info in group):
            cause = f"the patients {first!r} and {others[0]!r} differ only in letter case or zeros."
            fix = "Spell one patient in one way, and give two patients clearly different IDs."
            raise InputError(path, cause, fix)


def _names_beside(path: Path) -> set[str]:
    """The names of the folders, and of nnU-Net's scans, beside a table."""
    scans = (each.name.rpartition("_0000.")[0] for each in path.parent.glob("images*/*_0000.*"))
    folders = (each.name for each in path.parent.iterdir() if each.is_dir())
    return set(map(_folded, (*scans, *folders)))


def _rows_by_case(
    path: Path, cases: Sequence[str], are_labelled: bool
) -> dict[str, dict[str, str]]:
    table = [_tidied(row) for row in read_table(path, ["case"], _column_of, is_user_written=True)]
    _review_columns(path, table)
    exact = {_folded(case): case for case in cases}
    # A spreadsheet drops the zeros of 007. Where that joins two cases, only the exact name counts.
    numbers = Counter(name.lstrip("0") for name in exact if name.isdecimal())
    shortened = {n.lstrip("0"): case for n, case in exact.items() if numbers[n.lstrip("0")] == 1}
    rows: dict[str, dict[str, str]] = {}
    for row in table:
        if not (name := _folded(row["case"])):
            cause = f"the row {', '.join(filter(None, row.values()))[:200]!r} names no case."
            raise InputError(path, cause, "Fill in its case, or remove the row.")
        case = exact.get(name) or shortened.get(name.lstrip("0")) or row["case"]
        if rows.setdefault(case, row) != row:
            raise InputError(path, f"case {case} has two rows.", "Keep one.")
    if rows and rows.keys().isdisjoint(cases):
        cause = f"none of its rows names a case, such as {cases[0]}; the first is {min(rows)!r}."
        raise InputError(path, cause, "Spell the cases as their files do.")
    unmatched = rows.keys() - set(cases)
    unlabelled = _names_beside(path) if unmatched and are_labelled else ()
    mismatches = {
        "these rows match no case": {name for name in unmatched if _folded(name) not in unlabelled},
        "these cases have no row, and take the defaults": set(cases) - rows.keys(),
    }
    if all(mismatches.values()):
        strays, unlisted = (listed(sorted(names)) for names in mismatches.values())
        raise InputError(
            path,
            f"the rows {strays} match no case, and the cases {unlisted} have no row. If a name is "
            "misspelt, its patient and population would be lost.",
            "Spell the cases as their files do, add their rows, or remove the others.",
        )
    for what, names in mismatches.items():
        if names:
            log.warning("%s: %s: %s", path, what, listed(sorted(names)))
    return rows


def _tidied(row: Mapping[str, str]) -> dict[str, str]:
    cells = {column: _plainly_spaced(cell) for column, cell in row.items()}
    if "subject" in cells and "patient" not in cells:
        cells["patient"] = cells.pop("subject")
    return cells


def _plainly_spaced(text: str) -> str:
    """Text that is pasted into a spreadsheet brings no-break spaces, which look like any other."""
    return re.sub(r"\s", " ", text)


def _column_of(cell: str) -> str:
    """`Case ID` is `case`."""
    match = re.fullmatch(r"(case|patient|subject)[-_\s]?id", cell.lower())
    return match[1] if match else cell.lower()


def _review_columns(path: Path, table: Sequence[Mapping[str, str]]) -> None:
    columns = {column for row in table[:1] for column in row if column}
    further = sorted(
        n for n in columns - set(COHORT_COLUMNS) if not re.fullmatch(_NO_MISSPELLING, n)
    )
    absent = [column for column in COHORT_COLUMNS if column not in columns]
    for name in further:
        cells = [cell for row in table if (cell := row.get(name))]
        repeats = len(set(cells)) < len(cells)
        if "patient" in absent and repeats and re.fullmatch(_LIKE_PATIENT, name):
            cause = f"its column {name!r} seems to tell which cases are of one patient."
            raise InputError(path, cause, "Name it `patient`. If it does not, remove it.")
        for meant in difflib.get_close_matches(name[:100], absent, 1, cutoff=0.8):
            hint = f"Did you mean {meant!r} for {name!r}?"
            # Without these two, the scores or their intervals would be wrong.
            if meant in ("patient", "population"):
                raise InputError(path, f"its column {name!r} is unknown.", hint)
            log.warning("%s: its column %r is a factor like any other. %s", path, name, hint)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", _plainly_spaced(name)).casefold()


def case_info(
    row: Mapping[str, str], source: Path, task: Task, further: Mapping[str, str]
) -> CaseInfo:
    """Check a row of cohort.csv, and fill in its defaults."""
    population = (row.get("population") or population_of(row["case"]) or DEFAULT_POPULATION).lower()
    if not task.has_populations:
        population = ""
    elif population not in POPULATIONS:
        cause = f"case {row['case']} has the unknown population {row['population']!r}."
        raise InputError(source, cause, f"Use one of {', '.join(POPULATIONS)}.")
    given = row.get("patient", "")
    has = f"case {row['case']} has the patient {given!r}"
    if re.fullmatch(r"\d([.,]\d+)?e\+\d+", given.lower()):
        cause = f"{has}, a number that a spreadsheet has shortened."
        raise InputError(source, cause, "Format that column as text, and enter the numbers again.")
    if given.lower() in _NO_PATIENT:
        cause = f"{has}, which would join all such cases into one patient."
        raise InputError(source, cause, "Leave the cell empty.")
    patient = given or case_files.default_patient(_without_side(row["case"], task))
    group, fold = row.get("group", ""), row.get("fold", "")
    return CaseInfo(row["case"], patient, group, population, fold, tuple(sorted(further.items())))


def _without_side(case: str, task: Task) -> str:
    return case_files.without_side(case) if task.is_of_photos else case


def _own_file(pattern: str, roots: Sequence[Path]) -> Path | None:
    """The file at the top of a root. Any other of that name would be ignored, so it must agree."""
    found = [path for root in roots for path in entries_under(root) if _is_named(pattern, path)]
    chosen = next((path for path in found if path.parent in roots), None)
    for path in found:
        if not path.exists():
            raise dead_link(path)
        if chosen is None:
            raise InputError(path, "it is read only at the top.", f"Move it to {roots[0]}.")
        if path != chosen and fingerprint([path]) != fingerprint([chosen]):
            raise InputError(path, f"it differs from {chosen}.", "Keep one.")
    return chosen


def _is_named(pattern: str, path: Path) -> bool:
    # Windows hides the ending that an editor adds.
    return re.fullmatch(rf"{pattern}(\.txt|\.csv|\.ya?ml)?", path.name.lower()) is not None
