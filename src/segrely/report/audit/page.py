"""The page of an audit, with its figure and tables."""

import math
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from statistics import median_low

import pandas as pd

from segrely.metrics.recalibration.bounds import RangesRow
from segrely.metrics.summaries.audit import (
    Audit,
    Mean,
    is_empty,
    least_stable,
    mean_over_patients,
    mean_stability,
    new_patients_stabilities,
)
from segrely.report.audit import history
from segrely.report.audit.findings import too_few_to_calibrate, verdict_of
from segrely.report.common import guarantees, sizes
from segrely.report.common.drawing import data_uri, put_in_words, saved
from segrely.report.common.figures import severity_figure
from segrely.report.common.rendering import Cell, Finding, Table, rendered_for
from segrely.report.common.wording import (
    UNDEFINED,
    WARNING_NAMES,
    number,
    region_title,
)
from segrely.schemas.cohort.conversion import StoppedCase
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results.calibration import ALPHA, SITE, Calibration, StabilitySummary
from segrely.schemas.results.history import Period
from segrely.schemas.results.run_records import AuditedCase
from segrely.schemas.study import Study

# The CSV files have all.
_MOST_REGIONS, _MOST_ROWS = 6, 200


def render_audit(
    audit: Audit,
    findings: Sequence[Finding],
    study: Study,
    predictor: str,
    calibration: Calibration | None,
    shared: Sequence[StabilitySummary],
    ranges: Sequence[RangesRow],
    *,
    skipped: Sequence[str],
    synthetic: bool,
    note: str = "",
    wanted: int = 0,
    earlier: Sequence[tuple[int, Period]] = (),
    earlier_bounds: Sequence[str] = (),
    stopped: Sequence[StoppedCase] = (),
) -> bytes:
    """The audit's page. `shared` are the calibration's summaries of the audit's corruptions.

    After an alarm, `wanted` patients are to be labelled. `earlier` are the other periods, numbered,
    and `earlier_bounds` the links to the ranges of other calibrations.
    """
    has_corruptions = len(study.conditions) > 1
    widths = guarantees.stated_widths(calibration) if calibration else {}
    names = [name for case in audit.cases for name in (case.info.case, case.info.group or "")]
    return rendered_for(
        study.task,
        [*names, *skipped],
        "audit.html",
        audit=audit,
        patients=len({case.info.patient for case in audit.cases}),
        predictor=predictor,
        findings=findings,
        verdict=verdict_of(audit, findings, note, stopped),
        stopped=stopped,
        period=audit.period,
        history=history,
        earlier=earlier,
        earlier_bounds=earlier_bounds,
        wanted=wanted,
        alpha=calibration.alpha if calibration else ALPHA,
        figure=has_corruptions and _figure(audit, study, predictor),
        stability=_stability_table(audit, study),
        halving=sizes.of_stability(
            mean_stability(audit.cases, c.name) for c in study.conditions[1:]
        ),
        baseline=_baseline_table(audit, shared),
        corruptions=len(study.conditions) - 1,
        too_few=too_few_to_calibrate(audit),
        groups=_groups_table(audit),
        worst=_worst_table(audit),
        ranges=_ranges_table(ranges, audit, study),
        meanings=guarantees.MEANINGS,
        weaknesses=guarantees.weaknesses(widths),
        statements=guarantees.statements(calibration) if calibration else [],
        pooled_scope=calibration
        and calibration.guarantee != SITE
        and guarantees.scope(calibration),
        study=study,
        is_training_unknown=any(case.seen_in_training is None for case in audit.cases),
        seen=[case.info.case for case in audit.cases if case.seen_in_training],
        doubtful=[case.info.case for case in audit.cases if case.is_doubtful],
        sample=sorted(case.info.case for case in audit.sample),
        skipped=skipped,
        synthetic=synthetic,
    )


def _figure(audit: Audit, study: Study, predictor: str) -> str:
    rows = [{"condition": CLEAN.name, "value": 1.0, "low": math.nan, "high": math.nan}]
    for condition in study.conditions[1:]:
        rows.append(
            {"condition": condition.name, **vars(mean_stability(audit.cases, condition.name))}
        )
    data = pd.DataFrame(rows).assign(predictor=predictor, metric="dice")
    figure = severity_figure(study.conditions, data, "Dice with the clean mask")
    put_in_words(figure, study.task)
    return data_uri(saved(figure, "png", dpi=160), "png")


def _mean_cell(mean: Mean) -> Cell:
    if not mean.patients:
        return [UNDEFINED]
    return [number(mean.value, 3), f"{number(mean.low, 3)} to {number(mean.high, 3)}"]


def _stability_table(audit: Audit, study: Study) -> Table:
    regions = study.regions[:_MOST_REGIONS]
    rows = [
        [
            [name],
            *(_mean_cell(mean_stability(audit.cases, name, r)) for r in (None, *regions)),
        ]
        for name in (condition.name for condition in study.conditions[1:])
    ]
    titles = (region_title(region, study.task) for region in regions)
    header = ["", "All regions", *titles]
    title = "Mean Dice with the clean mask, and its 95% interval"
    return Table(title + _regions_shown(study), header, rows)


def _baseline_table(audit: Audit, shared: Sequence[StabilitySummary]) -> Table:
    def row(summary: StabilitySummary) -> list[Cell]:
        names = summary.conditions
        here = new_patients_stabilities(audit.cases, names)
        medians = median_low(here) if here else None, summary.median
        title = f"Mean of these {len(names)}" if names[1:] else names[0]
        return [[title], *([UNDEFINED if m is None else number(m, 3)] for m in medians)]

    alone = [each for each in shared if len(each.conditions) == 1]
    compared = [each for each in alone if each.conditions[0] in shared[0].conditions]
    rows = [row(each) for each in dict.fromkeys([*compared, *shared[:1]])]
    title = "The median patient's Dice with the clean mask; of two middle patients, the lower"
    return Table(title, ["", "Here", "Calibration"], rows)


def _groups_table(audit: Audit) -> Table:
    judged = {"Unstable": attrgetter("is_unstable")} if audit.unstable is not None else {}
    judged |= {"Flagged": attrgetter("is_flagged")} if audit.flagged is not None else {}
    groups = defaultdict(list)
    for case in audit.cases:
        groups[case.info.group or "no group"].append(case)
    rows = [
        [
            [name],
            [str(len(cases))],
            _mean_cell(mean_over_patients((case, audit.stability(case)) for case in cases)),
            *([str(sum(bool(holds(case)) for case in cases))] for holds in judged.values()),
        ]
        for name, cases in sorted(groups.items())
    ]
    header = ["", "Cases", "Mean stability", *judged]
    return Table("By group", header, rows if len(rows) > 1 else [])


def _worst_table(audit: Audit) -> Table:
    drawn = {case.info.case for case in audit.sample}

    def row(case: AuditedCase) -> list[Cell]:
        reasons = {
            "nothing found": is_empty(case),
            "flagged": case.is_flagged,
            "unstable": case.is_unstable,
        }
        dice, condition = least_stable(case)
        return [
            [case.info.case],
            [
                ", ".join(word for word, holds in reasons.items() if holds)
                or "among the least stable"
            ],
            [number(audit.stability(case), 3)],
            [number(dice, 3), condition],
            [f"{case.signal:.3g}" if math.isfinite(case.signal) else UNDEFINED],
            ["yes" if case.info.case in drawn else "no"],
        ]

    signal = WARNING_NAMES[audit.period.signal]
    header = ["", "Why", "Mean stability", "Lowest stability", signal, "In the sample"]
    return Table(
        _first("The worst cases", len(audit.worst)),
        header,
        list(map(row, audit.worst[:_MOST_ROWS])),
    )


def _ranges_table(ranges: Sequence[RangesRow], audit: Audit, study: Study) -> Table:
    regions, cells = study.regions[:_MOST_REGIONS], {}
    units = study.task.units
    # Down to a tenth of the small volume, but for whole pixels.
    places = max(math.ceil(1 - math.log10(units.sized(study.task.small_volume_ml))), 0)
    for name, region, own, note in ranges:
        *sizes, floor = own.in_units(units)
        size, low, high = (number(each, places) for each in sizes)
        bounds = [f"{low} to {high} {units.size}"] if math.isfinite(own.volume_high_ml) else []
        bounds += [f"Dice floor {number(floor, 2)}"] if floor > 0 else []
        cells[name, region] = [f"{size} {units.size}", *bounds, note]
    rows = [
        [[case.info.case], *(cells[case.info.case, region] for region in regions)]
        for case in (audit.cases[:_MOST_ROWS] if ranges else ())
    ]
    header = ["", *(region_title(region, study.task) for region in regions)]
    title = _first("Predicted volumes on clean scans, with their ranges", len(audit.cases))
    return Table(title + _regions_shown(study), header, rows)


def _regions_shown(study: Study) -> str:
    count = len(study.regions)
    return f" (the first {_MOST_REGIONS} of {count} regions)" if count > _MOST_REGIONS else ""


def _first(title: str, count: int) -> str:
    return title + (f": the first {_MOST_ROWS} of {count}" if count > _MOST_ROWS else "")
