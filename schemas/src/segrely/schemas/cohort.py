"""What a site declares in its raw folder: `site.yaml` and `cohort.csv`."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from segrely.core.cases import default_patient, population_of
from segrely.core.errors import InputError
from segrely.core.files import read_text
from segrely.core.schemes import Scheme, parse_scheme
from segrely.core.walking import files_under
from segrely.schemas.documents import read_yaml
from segrely.schemas.tables import read_table

SITE_FILE, COHORT_FILE = "site.yaml", "cohort.csv"
POPULATIONS = ("gli", "ssa", "ped", "men", "met")
_NO_PATIENT = ("na", "n/a", "#n/a", "#nv", "#ref!", "nan", "none", "null", "unknown", "-", "?")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Site:
    scheme: Scheme | None = None
    min_cases: int = 1
    synthetic: bool = False


@dataclass(frozen=True)
class CaseInfo:
    case: str
    patient: str
    group: str
    population: str
    fold: str


COHORT_COLUMNS = tuple(field.name for field in fields(CaseInfo))


def read_site(*roots: Path) -> Site:
    """`roots` are the raw folder and, if it is another, that of the references."""
    path = _own_file(r"site\.ya?ml", roots)
    if path is None:
        return Site()
    document = read_yaml(path, "site")
    return Site(
        scheme=parse_scheme(document["scheme"], path) if "scheme" in document else None,
        min_cases=int(document.get("min_cases", 1)),
        synthetic=document.get("synthetic", False),
    )


def read_cohort(roots: Sequence[Path], cases: Sequence[str]) -> list[CaseInfo]:
    """One record for each of `cases`, with defaults for what `cohort.csv` leaves out."""
    path = _own_file(r"cohort\.csv", roots) or roots[0] / COHORT_FILE
    rows: dict[str, dict[str, str]] = {}
    if path.exists():
        for row in read_table(path, ["case"]):
            if rows.setdefault(row["case"], row) != row:
                raise InputError(path, f"case {row['case']} has two rows.", "Keep one.")
        mismatches = {
            "these columns are ignored": {c for row in rows.values() for c in row if c}
            - set(COHORT_COLUMNS),
            "these rows match no case": rows.keys() - set(cases),
            "these cases have no row, and take the defaults": set(cases) - rows.keys(),
        }
        for what, names in mismatches.items():
            if names:
                log.warning("%s: %s: %s", path, what, ", ".join(sorted(names)))
    return [case_info(rows.get(case, {"case": case}), path) for case in cases]


def case_info(row: Mapping[str, str], source: Path) -> CaseInfo:
    population = (row.get("population") or population_of(row["case"])).lower()
    if population not in POPULATIONS:
        raise InputError(
            source,
            f"case {row['case']} has the unknown population {row['population']!r}.",
            f"Use one of {', '.join(POPULATIONS)}.",
        )
    if row.get("patient", "").lower() in _NO_PATIENT:
        raise InputError(
            source,
            f"case {row['case']} has the patient {row['patient']!r}, which would join all such "
            "cases into one patient.",
            "Leave the cell empty.",
        )
    return CaseInfo(
        case=row["case"],
        patient=row.get("patient") or default_patient(row["case"]),
        group=row.get("group", ""),
        population=population,
        fold=row.get("fold", ""),
    )


def _own_file(pattern: str, roots: Sequence[Path]) -> Path | None:
    """The file at the top of a root. Any other of that name would be ignored, so it must agree."""
    found = [
        p for root in roots for p in files_under(root) if re.fullmatch(pattern, p.name.lower())
    ]
    chosen = next((path for path in found if path.parent in roots), None)
    for path in found:
        if chosen is None:
            raise InputError(path, "it is read only at the top.", f"Move it to {roots[0]}.")
        if read_text(path) != read_text(chosen):
            raise InputError(path, f"it differs from {chosen}.", "Keep one.")
    return chosen
