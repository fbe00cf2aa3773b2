"""The page of `segrely audit`. Without references, none of its words may speak for accuracy."""

import math
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from statistics import median_low

import pandas as pd

from segrely.core.errors import listed
from segrely.metrics.recalibration.bounds import RangesRow
from segrely.metrics.summaries.audit import (
    FEWEST_TO_CALIBRATE,
    Audit,
    Mean,
    NoBaseline,
    is_empty,
    least_stable,
    mean_over_patients,
    mean_stability,
    new_patients_stabilities,
)
from segrely.report.common import guarantees
from segrely.report.common.drawing import data_uri, put_in_words, saved
from segrely.report.common.figures import severity_figure
from segrely.report.common.rendering import Cell, Finding, Table, rendered_for
from segrely.report.common.wording import (
    UNDEFINED,
    WARNING_NAMES,
    condition_in_words,
    counted,
    number,
    p_value,
    predictor_name,
    region_title,
)
from segrely.schemas.cohort.conversion import StoppedCase
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results.calibration import SITE, Calibration, StabilitySummary
from segrely.schemas.results.run_records import AuditedCase, SiteTest
from segrely.schemas.study import Study

# What of the calibration's baseline an audit shares, or why nothing.
Shared = Sequence[StabilitySummary] | NoBaseline

NO_ACCURACY = (
    "Accuracy was not measured. A model can be stable, confident and wrong, and only labelled "
    "cases can show that."
)
_LIKENESS, _FLAGS = "Do the signals differ from the calibration's?", "Which cases look suspect?"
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
    stopped: Sequence[StoppedCase] = (),
) -> bytes:
    """The audit's page. `shared` are the calibration's summaries of the audit's corruptions."""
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
        figure=has_corruptions and _figure(audit, study, predictor),
        stability=_stability_table(audit, study),
        baseline=_baseline_table(audit, shared),
        corruptions=len(study.conditions) - 1,
        too_few=_too_few_to_calibrate(audit),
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


def findings_of(audit: Audit, calibration: Calibration | None, shared: Shared) -> list[Finding]:
    """The audit's three cards: the masks' stability, the cohort's signals, and suspect cases."""
    has_signals = bool(calibration and calibration.signals)
    why = "That needs a calibration from one site's probabilities." if calibration else _lack(audit)
    return [
        _stability(audit, mismatch_of(calibration, shared)),
        _likeness(audit) if has_signals else Finding(_LIKENESS, "Not tested", why),
        _flags(audit) if has_signals else Finding(_FLAGS, "Not tested", why),
    ]


def verdict_of(
    audit: Audit, findings: Sequence[Finding], note: str = "", stopped: Sequence[StoppedCase] = ()
) -> str:
    """The verdict in a paragraph. `note` says why the calibration may not be of this model."""
    alarms, empty = [each.sign for each in findings if each.sign], sum(map(is_empty, audit.cases))
    if signs := alarms + [f"the model finds nothing in {counted(empty, 'case')}"] * bool(empty):
        said = [f"There are warning signs: {'; '.join(signs)}."]
    elif audit.is_tested:
        said = ["The tests that could be made found no warning sign for the cohort as a whole."]
    else:
        said = ["No test of the cohort could be made, so this is no all-clear."]
    if alarms:
        said.append(
            f"At most {_share(audit.site_false_alarms)} of cohorts like the calibration's get a "
            "false alarm from its tests."
        )
    if audit.baseline is None and any(least_stable(case)[1] for case in audit.cases):
        said.append("Stability is described and not judged, as no calibration gives it a baseline.")
    unjudged = {
        "flagged": audit.signal_test and audit.flagged is None,
        "called unstable": audit.baseline and audit.unstable is None,
    }
    if any(unjudged.values()):
        said.append(
            f"No case could be {' or '.join(word for word, holds in unjudged.items() if holds)}, "
            f"as the calibration has no threshold for {_share(audit.false_alarms)} false alarms."
        )
    said += [f"There is {note}."] if note else []
    if stopped:
        patients = counted(len({each.patient for each in stopped}), "patient")
        said.append(
            f"The audit lacks {counted(len(stopped), 'case')} of {patients}, which `convert` "
            f"stopped: {listed([each.case for each in stopped])}."
        )
    return " ".join([*said, NO_ACCURACY, _next_step(audit)])


def mismatch_of(calibration: Calibration | None, shared: Shared) -> str:
    """Why a site's calibration gives this audit no baseline, and what to do. Empty otherwise."""
    again = "run `segrely study` on its patients again, with these corruptions, and fit it anew"
    if shared is NoBaseline.NOT_RECORDED:
        return f"The calibration has no baseline. For one, {again}."
    if calibration and shared is NoBaseline.OTHER_PREDICTOR:
        of = predictor_name(calibration.predictor)
        return f"The calibration's baseline is of the {of}. For one of these masks, {again}."
    if calibration and (own := calibration.stability) and shared is NoBaseline.OTHER_CORRUPTIONS:
        seed = "" if own.seed is None else f" and seed {own.seed}"
        return (
            "The calibration's baseline is of other corruptions: "
            f"{listed(own.summaries[0].conditions)}, with corruptions_version "
            f"{own.corruptions_version}{seed}. Give a `--study` with those, or {again}."
        )
    return ""


def _too_few_to_calibrate(audit: Audit) -> str:
    """Why the random sample is not for a calibration."""
    if audit.new_patients >= FEWEST_TO_CALIBRATE:
        return f"A calibration needs {FEWEST_TO_CALIBRATE} patients: for one, raise `--sample`."
    return f"This cohort is too small for its own calibration, which needs {FEWEST_TO_CALIBRATE}."


def _next_step(audit: Audit) -> str:
    if not audit.sample:
        return "The model was trained on all these patients, so audit others."
    patients = counted(len(audit.sample), "patient")
    if audit.can_calibrate:
        return f"Label the random sample of {patients} before you rely on these masks."
    return (
        f"Label the random sample of {patients}, and score the model on it with `segrely study`, "
        f"before you rely on these masks. {_too_few_to_calibrate(audit)}"
    )


def _lack(audit: Audit, what: str = "That needs a calibration") -> str:
    """The advice to make a calibration, or why this cohort is too small for one."""
    if audit.new_patients >= FEWEST_TO_CALIBRATE:
        # Against their own calibration, patients would pass every test.
        return (
            f"{what}. Make one as told under “Which cases to label”, for audits of other patients."
        )
    return (
        f"{what}, which takes at least {FEWEST_TO_CALIBRATE} labelled patients who are new to the "
        f"model. This cohort has {audit.new_patients or 'none'} to label."
    )


def _stability(audit: Audit, mismatch: str) -> Finding:
    question, cases = "Are the masks less stable than the calibration's?", audit.cases
    means = {c: mean_stability(cases, c) for c in cases[0].overlaps if c != CLEAN.name}
    if not (measured := [condition for condition, mean in means.items() if mean.patients]):
        why = "Every mask is empty." if means else "The study has no corruption."
        return Finding(question, "Not measured", why)
    if audit.baseline is None:
        worst = min(measured, key=lambda condition: means[condition].value)
        detail = (
            f"They move most under {condition_in_words(worst)}, to a mean Dice of "
            f"{number(means[worst].value, 3)} with the clean mask. Good masks move too, so only a "
            "baseline can tell if that is unusual. "
        )
        lack = mismatch or _lack(audit, "A baseline needs a site's own calibration")
        return Finding(question, "Not judged", detail + lack)
    test, of_cases = audit.stability_test, _unstable_cases(audit)
    if test is None or not test.has_power:
        return Finding(question, "Not tested", f"{_untested(test)} {of_cases}")
    if not test.differs:
        detail = f"Their stability is not clearly lower {_evidence(test)} {of_cases}"
        return Finding(question, "Not clearly", detail)
    detail = f"Their stability is lower here {_evidence(test)} {of_cases}"
    return Finding(question, "Yes", detail, sign="the masks are less stable than the calibration's")


def _unstable_cases(audit: Audit) -> str:
    if audit.unstable is None:
        return "No single case is judged, as the baseline has no threshold for this rate."
    return (
        f"Unstable cases: {audit.unstable} of {len(audit.cases)}. Cohorts like the calibration's "
        f"have up to {_share(audit.false_alarms)} on average, and by chance sometimes more."
    )


def _likeness(audit: Audit) -> Finding:
    if (test := audit.signal_test) is None or not test.has_power:
        return Finding(_LIKENESS, "Not tested", _untested(test))
    name, evidence = WARNING_NAMES[test.signal], _evidence(test)
    if not test.differs:
        detail = f"{name} is not clearly different {evidence} The test can miss a silent failure."
        return Finding(_LIKENESS, "None found", detail)
    way = "higher" if test.is_higher else "lower"
    detail = f"{name} is {way} here {evidence} Do not rely on the calibration's ranges and flags."
    return Finding(
        _LIKENESS, f"Yes, {way}", detail, sign="the signals differ from the calibration's"
    )


def _flags(audit: Audit) -> Finding:
    if (flagged := audit.flagged) is None:
        why = "The calibration has no threshold for this rate of false alarms."
        return Finding(_FLAGS, "Not tested", why)
    detail = (
        f"Of good cases like the calibration's, at most {_share(audit.false_alarms)} are flagged "
        "on average, and by chance sometimes more. A case that is not flagged can still be wrong."
    )
    sign = f"{flagged} of {counted(len(audit.cases), 'case')} are flagged" * audit.has_many_flags
    return Finding(_FLAGS, f"{flagged} of {len(audit.cases)}", detail, sign=sign)


def _untested(test: SiteTest | None) -> str:
    if test is None:
        return "The test needs masks of patients who are new to the model."
    return f"No alarm is possible with only {_counts(test)}."


def _counts(test: SiteTest) -> str:
    return f"{counted(test.patients, 'patient')} against {test.calibration_patients}"


def _evidence(test: SiteTest) -> str:
    return (
        f"({_counts(test)}, p {'' if test.p < 0.001 else '= '}{p_value(test.p)}; an alarm needs "
        f"{test.false_alarms:.3g} or less)."
    )


def _share(rate: float) -> str:
    return f"{100 * rate:g}%"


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
    drawn, test = {case.info.case for case in audit.sample}, audit.signal_test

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
            *([[f"{case.signal:.3g}" if math.isfinite(case.signal) else UNDEFINED]] * bool(test)),
            ["yes" if case.info.case in drawn else "no"],
        ]

    signal = [WARNING_NAMES[test.signal]] if test else []
    header = ["", "Why", "Mean stability", "Lowest stability", *signal, "In the random sample"]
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
