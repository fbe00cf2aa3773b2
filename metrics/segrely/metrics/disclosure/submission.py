"""What a site sends: `submission.yaml` with its curves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from segrely.metrics.disclosure.case_scores import CaseScores
from segrely.metrics.disclosure.coarsening import SHARE_RESOLUTION
from segrely.metrics.disclosure.sent_cells import Cell, SentCells
from segrely.metrics.recalibration.fitting import summed_curves
from segrely.metrics.recalibration.losses import PatientLosses
from segrely.metrics.summaries.cohort import CohortTables
from segrely.schemas.conditions import CLEAN, parse_condition
from segrely.schemas.ladders import climbs
from segrely.schemas.predictors import primary
from segrely.schemas.results import submission
from segrely.schemas.results.sections import OF_EVERY_CASE, WITHHELD, Place, digest_of
from segrely.schemas.results.submission import (
    CURVES,
    FIRST_REGION,
    TABLES,
    Curve,
    Table,
    csv_line,
)
from segrely.schemas.study import Study

# From a section's name, a place and its cell to what is sent of it, if anything.
Sending = Callable[[str, Place, Cell], Cell | None]


def submission_document(
    results: dict[str, Any], tables: CohortTables, study: Study
) -> dict[str, Any]:
    """The content of `submission.yaml`. The `tables` tell what a cell could give away."""
    sending = SentCells(CaseScores(tables.cases, study), tables.calibration, study)
    return tabled(results, study.regions, sending)


def tabled(results: dict[str, Any], regions: Sequence[str], sending: Sending) -> dict[str, Any]:
    """The results as a submission, with its keys in the order in which MedPerf shows them."""
    document: dict[str, Any] = {key: results[key] for key in submission.HEAD_KEYS} | {
        "about": list(submission.ABOUT),
        submission.CHOICE_KEY: list(submission.CHOICE),
        "format_version": submission.SUBMISSION_VERSION,
        # By these, `pool` knows a result in either form, and in a comparison.
        "digests": {"all": digest_of(results), "masks": digest_of(results, OF_EVERY_CASE)},
    }
    further = regions[1:] if len(regions) > submission.MOST_REGIONS_IN_FULL else ()
    meant = {FIRST_REGION: regions[:1], submission.FURTHER_REGIONS: further}
    meant[submission.PRIMARY] = [primary(results["scores"])]
    is_climb = climbs(map(parse_condition, results["study"]["conditions"]))
    # One table says that all is withheld.
    names = list(TABLES) if results["cohort"]["patients"] else ["accuracy_histograms"]
    for name in names:
        if rows := _rows(TABLES[name], results, meant, sending, is_climb):
            document[name] = _as_text(TABLES[name], rows)
    if CURVES in results:
        document[CURVES] = results[CURVES]
    return dict(sorted(document.items()))


def _rows(
    table: Table,
    results: Mapping[str, Any],
    meant: Mapping[str, Sequence[str]],
    sending: Sending,
    is_climb: bool,
) -> dict[Place, dict[str, str]]:
    """A cell that lacks its map is left out."""
    is_cut = meant[submission.FURTHER_REGIONS] and "region" in table.section.levels
    chosen: dict[str, tuple[str, ...]] = {"region": ("all", FIRST_REGION)} if is_cut else {}
    if is_cut and table.section_name in ("scores", "deferral"):
        chosen["predictor"] = (submission.PRIMARY,)
    limits = {**chosen, **table.only}
    if is_cut and table.section_name == "rise":
        limits["region"] = ("all",)
    only = {
        table.section.levels.index(level): {each for n in names for each in meant.get(n, [n])}
        for level, names in limits.items()
    }
    rows: dict[Place, dict[str, str]] = {}
    for place, cell in table.section.cells(results[table.section_name]):
        if cell.get("reason", "").startswith("no_") or any(place[i] not in only[i] for i in only):
            continue
        # A climb has so many conditions that a site could not read it all.
        if is_climb and _is_of_one_region_corrupted(table, place):
            continue
        if (allowed := sending(table.section_name, place, cell)) is None:
            continue
        sent = table.as_sent(allowed, place[-1])
        texts = {"n": WITHHELD if sent["n"] is None else str(sent["n"])} | {
            name: _as_cell(sent[name], name) for name in table.fields if sent.get(name) is not None
        }
        prefix = f"{place[-1]}." if table.is_wide else ""
        row = rows.setdefault(place[: len(table.keys)], {})
        row |= {prefix + name: text for name, text in texts.items()}
    return rows


def _is_of_one_region_corrupted(table: Table, place: Place) -> bool:
    at = dict(zip(table.section.levels, place, strict=True))
    return at.get("condition", CLEAN.name) != CLEAN.name and at.get("region", "all") != "all"


def _as_cell(value: Any, name: str) -> str:
    if isinstance(value, list):
        return submission.LIST_SEPARATOR.join(_as_cell(each, name) for each in value)
    return str(int(value)) if name in submission.COUNTS else f"{value:.12g}"


def _as_text(table: Table, rows: Mapping[Place, Mapping[str, str]]) -> dict[str, Any]:
    prefixes = [f"{metric}." for metric in table.only["metric"]] if table.is_wide else [""]
    used = {name for row in rows.values() for name in row}
    columns = [p + name for p in prefixes for name in ("n", *table.fields) if p + name in used]
    lines = [csv_line([*keys, *(row.get(c, "") for c in columns)]) for keys, row in rows.items()]
    return {"about": table.about, "columns": csv_line([*table.keys, *columns]), "rows": lines}


def curves_to_send(
    losses: Mapping[str, PatientLosses], unit: str, min_cases: int
) -> dict[str, Any]:
    """The curves that leave where the study asks for them, from the clean `losses` by region."""
    curves = {}
    for region, own in losses.items():
        summed = summed_curves(own, unit)
        # A missing mask fails every bound, as anyone knows, and so hides no other.
        hiding = summed_curves(own.of(np.flatnonzero(~np.isinf(own.volume))), unit)
        few = {name for name, curve in hiding.items() if 0 < curve.patients < min_cases}
        curves[region] = {
            name: None if name in few else _coarsened(summed[name], min_cases) for name in summed
        }
    return submission.curves_table(curves, unit)


def _coarsened(curve: Curve, min_cases: int) -> Curve | None:
    if 0 < curve.patients < min_cases:
        return None
    # A tail may be one patient's. It is rounded up, which keeps the guarantees.
    steps = np.ceil((curve.sums / SHARE_RESOLUTION).round(10))
    return Curve(curve.patients, (steps * SHARE_RESOLUTION).round(10))
