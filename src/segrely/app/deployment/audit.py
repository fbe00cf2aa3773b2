"""The `audit` command: what a cohort without references tells of a model."""

import json
import logging
import math
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

from segrely.app.deployment import kept_calibration, monitoring
from segrely.app.deployment.apply import apply_calibration
from segrely.app.deployment.new_predictions import joined, require_same_bits, require_same_model
from segrely.app.deployment.stability import measure_stability
from segrely.app.origins import origin_of_cohort, stored_origin
from segrely.app.pipeline.arrivals import batches_in
from segrely.app.pipeline.case_store import ViewerCase
from segrely.app.pipeline.options import ModelOptions
from segrely.app.pipeline.predict import predict_folder
from segrely.app.pipeline.prepare import require_apart
from segrely.app.pipeline.training_cases import splits_of
from segrely.core.errors import InputError
from segrely.core.runtime.files import read_text, write_atomically
from segrely.core.runtime.outputs import OutputFolder, locked
from segrely.core.runtime.progress import StageTimes
from segrely.core.task.descriptions import task_in_field
from segrely.core.task.units import Units
from segrely.metrics.decisions.warning import FALSE_ALARMS, fewest_for
from segrely.metrics.recalibration.drift import baseline_of
from segrely.metrics.summaries.audit import (
    Audit,
    NoBaseline,
    is_empty,
    judged,
    least_stable,
    sample_to_label,
    shared_summaries,
)
from segrely.model.opening import marks_of
from segrely.prep.corruptions.corrupter import require_current_version
from segrely.prep.intake.cohort import Findings, RawCase, RawCohort, examine_cohort
from segrely.report.audit.findings import findings_of, mismatch_of, verdict_of
from segrely.report.audit.history import drift_notes, has_power, without_bounds
from segrely.report.audit.page import render_audit
from segrely.report.common.rendering import REPORT_FILE
from segrely.report.viewer.page import VIEWER_FILE, viewer_page
from segrely.schemas.cohort.conversion import (
    CONVERSION_FILE,
    StoppedCase,
    folder_of,
    read_conversion,
    read_stopped,
)
from segrely.schemas.cohort.levels import further_cells
from segrely.schemas.cohort.training import UNKNOWN
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictions.folder import MANIFEST, MAPS, PredictionFolder
from segrely.schemas.predictions.records import Model
from segrely.schemas.predictors import primary
from segrely.schemas.records import FORMAT_VERSION
from segrely.schemas.results.calibration import ALPHA, Calibration, read_calibration
from segrely.schemas.results.run_records import (
    AUDIT_VERSION,
    CALIBRATED,
    CASES_FILE,
    PREDICTIONS,
    STABILITY_COLUMNS,
    STABILITY_FILE,
    TO_LABEL_FILE,
    VERDICT_FILE,
    AuditedCase,
)
from segrely.schemas.study import Study
from segrely.schemas.tables import write_table
from segrely.schemas.tasks import require_same_outputs

_JOURNAL, _STORE = ".audited.json", ".work"
_TRIAL = f"{_STORE}/trial"
_WRITTEN_ANEW = (
    *(REPORT_FILE, VIEWER_FILE, VERDICT_FILE, CALIBRATED),
    *(CASES_FILE, STABILITY_FILE, TO_LABEL_FILE),
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AuditOptions:
    """What `audit` judges by, and how many patients it draws for labelling."""

    calibration: Path | None
    false_alarms: float
    site_false_alarms: float
    sample: int

    def __post_init__(self) -> None:
        rates = {"--false-alarms": self.false_alarms, "--site-false-alarms": self.site_false_alarms}
        for option, rate in rates.items():
            if not 0 < rate < 1:
                raise InputError(option, f"{rate} is no share.", "Give one such as 0.05.")
        if self.sample < 1:
            raise InputError("--sample", f"{self.sample} is too few.", "Give one such as 20.")


def audit_cohort(
    cohort: RawCohort,
    out: Path,
    model: ModelOptions,
    study: Study,
    options: AuditOptions,
    workers: int | None,
) -> Path:
    """Predict, corrupt and judge a cohort without references. Return the path of the report."""
    require_current_version(study)
    require_apart(out, cohort.root)
    source = kept_calibration.calibration_to_use(out, options.calibration)
    calibration = read_calibration(source) if source else None
    text = kept_calibration.calibration_bytes(source) if source else b""
    if calibration and source:
        require_same_outputs(source, task_in_field(calibration.task, source), study.task)
        _require_fitted_rate(source, calibration, options.false_alarms)
    predictions = out / PREDICTIONS
    splits, signals = splits_of(model), baseline_of(calibration)
    findings = examine_cohort(cohort, workers, references="unread")
    accepted = findings.accept()
    stopped = _stopped_beside(accepted)
    # A function is known by its output on one case, which must stay the same as the cohort grows.
    batches = batches_in(predictions)
    first = min(accepted, key=lambda case: batches.get(case.info.case, math.inf)).files
    folder = OutputFolder(
        out,
        _JOURNAL,
        origin_of_cohort(findings, accepted, marks_of(model.sources, model.task, first)),
        main_file=CASES_FILE,
        older_origin=lambda: stored_origin(out / CASES_FILE, predictions / MAPS / MANIFEST),
    )
    folder.check(_WRITTEN_ANEW)
    with locked(out):
        earlier = monitoring.read_history(out)
        monitoring.require_same_rate(out, earlier, options.site_false_alarms)
        with model.opener(study.predictor_settings)(StageTimes(), first) as engine:
            predictor, unnamed = _predictor(engine, calibration, model.name)
            shared = shared_summaries(calibration, study, predictor)
            if study.conditions[1:] and (why := mismatch_of(calibration, shared)):
                # Now, while the long work can still be stopped.
                log.warning("Stability will not be judged. %s", why)
            is_same = (out / _TRIAL).exists() and read_text(out / _TRIAL) == engine.trial
            predict_folder(
                cohort.root,
                predictions,
                lambda *_: nullcontext(engine),
                workers=workers,
                splits=splits,
                task=study.task,
                samples=[case.files for case in accepted],
                infos=[case.info for case in accepted],
                is_same_function=is_same,
            )
            if engine.fingerprint is None:
                write_atomically(out / _TRIAL, engine.trial)
            clean = PredictionFolder(predictions, [predictor], None, study.task)
            signals = signals if calibration and calibration.predictor == predictor else None
            signal = monitoring.signal_to_test(clean, signals)
            measured, viewer_cases = measure_stability(
                accepted, clean, engine, study, calibration, signal, out / _STORE, workers
            )
        cases, ranges = [], []
        for case, (overlaps, value) in zip(accepted, measured, strict=True):
            known = clean.training_status([case.info.case]), _has_warnings(case, findings)
            cases.append(AuditedCase(case.info, overlaps, *known, value))
        values = {case.info.case: case.signal for case in cases}
        patients = {case.info.case: case.info.patient for case in cases}
        arrivals = monitoring.arrivals_of(predictions, clean, values, patients)
        history = monitoring.advanced(earlier, arrivals, signal, signals, options.site_false_alarms)
        baselines, period = [] if isinstance(shared, NoBaseline) else shared, history.period
        needed = fewest_for(calibration.alpha if calibration else ALPHA)
        wanted = max(options.sample, needed) if period.alarm_at else options.sample
        audit = judged(
            cases,
            sample_to_label(cases, period, wanted, study.seed),
            period,
            signals=calibration.signals.get(signal) if calibration and signals else None,
            baseline=baselines[0] if baselines else None,
            false_alarms=options.false_alarms,
            needed=needed if period.alarm_at else fewest_for(ALPHA),
        )
        history = history.with_period(audit.period)
        monitoring.keep_earlier(out, earlier, history)
        if source:
            kept_calibration.keep_calibration(out, text, earlier, history)
        folder.claim(_WRITTEN_ANEW)
        monitoring.write_history(out, history)
        if source:
            # It reads each case again, as a mask's header holds the verdict on all.
            paths = predictions, source, out / CALIBRATED
            ranges = apply_calibration(
                *paths, pred_scheme=None, workers=workers, period=audit.period
            )
        answers = findings_of(audit, calibration, shared)
        _write_tables(out, audit, unnamed, study.task.units)
        verdict = verdict_of(audit, answers, unnamed, stopped)
        _write_verdict(out, audit, verdict, stopped)
        page = render_audit(
            audit,
            answers,
            study,
            predictor,
            calibration,
            baselines,
            ranges,
            note=unnamed,
            wanted=wanted,
            earlier=[(n + 1, p) for n, p in enumerate(history.periods) if n != history.current],
            earlier_bounds=kept_calibration.earlier_bounds(out),
            stopped=stopped,
            skipped=sorted(findings.bad),
            synthetic=findings.site.synthetic,
        )
        viewer_cases = [_shown(each, without_bounds(period)) for each in viewer_cases]
        heading = "The least stable cases" if study.conditions[1:] else "Some of the cases"
        shown, synthetic = {heading: viewer_cases}, findings.site.synthetic
        viewer = viewer_page(shown, study.task, synthetic=synthetic, has_reference=False)
        write_atomically(out / VIEWER_FILE, viewer)
        write_atomically(out / REPORT_FILE, page)
    log.info("%s", verdict)
    return out / REPORT_FILE


def _shown(case: ViewerCase, unbounded: Collection[str]) -> ViewerCase:
    """A case of the viewer, less any bounds that it has lost since it was stored."""
    if case["case"] not in unbounded:
        return case
    frames = [
        frame | {"volumes": {k: v for k, v in frame["volumes"].items() if k != "bounds"}}
        for frame in case["frames"]
    ]
    return {**case, "frames": frames}


def _require_fitted_rate(source: Path, calibration: Calibration, false_alarms: float) -> None:
    """Stop at a rate that was not fitted. If the patients were too few, the verdict says so."""
    rates = sorted({*FALSE_ALARMS, calibration.alpha})
    if (calibration.signals or calibration.stability) and false_alarms not in rates:
        raise InputError(
            source,
            f"it has no threshold for {false_alarms:g} false alarms, so no case would be judged.",
            f"Give --false-alarms {' or '.join(f'{rate:g}' for rate in rates)}, or calibrate again "
            f"with --alpha {false_alarms:g}.",
        )


def _predictor(engine: Model, calibration: Calibration | None, source: Path) -> tuple[str, str]:
    """Choose the predictor, with the note of `require_same_model`, before the long work."""
    submitted = primary(engine.inference.passes)
    if calibration is None:
        return submitted, ""
    own = engine.inference.as_fields()
    require_same_bits(source, has_8_bits=False, was_fitted_on_8_bits=calibration.eight_bit_maps)
    note = require_same_model(source, own, calibration.predictor, calibration.inference)
    is_offered = calibration.predictor in engine.inference.passes
    return calibration.predictor if is_offered and calibration.signals else submitted, note


def _stopped_beside(cases: Sequence[RawCase]) -> list[StoppedCase]:
    """The cases that `convert` could not add to the folders in which these lie."""
    folders = (folder_of(case.files.scans[0]) for case in cases)
    cohorts = {folder.parent for folder in folders if (folder / CONVERSION_FILE).exists()}
    return [each for raw in sorted(cohorts) for each in read_stopped(raw)]


def _has_warnings(case: RawCase, findings: Findings) -> bool:
    folder = folder_of(case.files.scans[0])
    of_conversion = (folder / CONVERSION_FILE).exists() and read_conversion(folder).doubts
    return bool(findings.inspections[case.info.case].warnings or of_conversion)


def _write_tables(out: Path, audit: Audit, note: str, units: Units) -> None:
    """Write the cases, each with `note`, those to label, and their stabilities."""
    why, drift = audit.purposes, drift_notes(audit.period)
    ranks = {case.info.case: rank for rank, case in enumerate(audit.worst, start=1)}
    cases = {
        case.info.case: {
            **{column: getattr(case.info, column) for column in ("case", "patient", "group")},
            "purpose": why.get(case.info.case),
            "review_rank": ranks.get(case.info.case),
            "empty": is_empty(case),
            "lowest_stability": least_stable(case)[0],
            "lowest_under": least_stable(case)[1],
            "unstable": case.is_unstable,
            "signal": case.signal,
            "flagged": case.is_flagged,
            "seen_in_training": UNKNOWN if case.seen_in_training is None else case.seen_in_training,
            "mean_stability": audit.stability(case),
            "note": joined(drift.get(case.info.case, ""), note),
            "format_version": AUDIT_VERSION,
        }
        for case in audit.cases
    }
    for case in audit.cases:
        cases[case.info.case] |= further_cells(case.info, cases[case.info.case])
    write_table(out / CASES_FILE, list(cases[audit.cases[0].info.case]), cases.values())
    columns = ["case", "patient", "purpose", "review_rank", "format_version"]
    write_table(out / TO_LABEL_FILE, columns, (cases[name] for name in why))
    columns = [*STABILITY_COLUMNS, *map(units.column, ("volume_ml", "clean_volume_ml"))]
    cells = (
        (case.info.case, condition, region, dice, *map(units.sized, (ml, clean[region][1])))
        for case in audit.cases
        for clean in [case.overlaps[CLEAN.name]]
        for condition, regions in case.overlaps.items()
        for region, (dice, ml) in regions.items()
    )
    rows = (dict(zip(columns, row, strict=True), format_version=FORMAT_VERSION) for row in cells)
    write_table(out / STABILITY_FILE, [*columns, "format_version"], rows)


def _write_verdict(out: Path, audit: Audit, verdict: str, stopped: Sequence[StoppedCase]) -> None:
    period, test = audit.period, audit.stability_test
    document = {
        "format_version": AUDIT_VERSION,
        "verdict": verdict,
        "cases": len(audit.cases),
        "stopped": [each.case for each in stopped],
        "empty": sum(map(is_empty, audit.cases)),
        "unstable": audit.unstable,
        "unstable_below": audit.unstable_below,
        "baseline_conditions": audit.baseline and audit.baseline.conditions,
        "flagged": audit.flagged,
        "site_test": {
            "signal": period.signal,
            "patients": len(period.tested),
            "calibration_patients": period.baseline_patients,
            "false_alarms": period.false_alarms,
            "evidence": period.entries[-1].evidence,
            # Valid at any look, as the evidence is.
            "p": 1 / max(1.0, *(entry.evidence for entry in period.entries)),
            "has_power": has_power(period),
            "differs": period.alarm_at is not None,
            "alarm_at": period.alarm_at,
        },
        "stability_test": test and asdict(test) | {"differs": test.differs},
    }
    write_atomically(out / VERDICT_FILE, json.dumps(document, indent=1, allow_nan=False) + "\n")
