"""The `audit` command: what a cohort without references tells of a model."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from segrely.app.commands.calibration.apply import apply_calibration
from segrely.app.commands.calibration.matching import require_same_model
from segrely.app.commands.clinical.audit_files import write_tables, write_verdict
from segrely.app.commands.flag import signal_and_status
from segrely.app.pipeline.batches import splits_of
from segrely.app.pipeline.options import ModelOptions
from segrely.app.pipeline.origins import origin_of_cohort, stored_origin
from segrely.app.pipeline.predict import predict_folder
from segrely.app.pipeline.prepare import require_apart
from segrely.app.pipeline.stability import measure_stability
from segrely.core.errors import InputError
from segrely.core.runtime.files import write_atomically
from segrely.core.runtime.outputs import OutputFolder, locked
from segrely.core.runtime.timing import StageTimes
from segrely.core.runtime.workers import map_cases
from segrely.core.task.descriptions import task_in_field
from segrely.metrics.decisions.warning import SIGNAL_COLUMNS
from segrely.metrics.recalibration.baseline import NoBaseline, shared_summaries
from segrely.metrics.recalibration.fitting import FALSE_ALARMS
from segrely.metrics.summaries.audit import Audit, judged, random_sample
from segrely.prep.corruptions.corrupter import require_current_version
from segrely.prep.intake.cohort import Findings, RawCase, RawCohort, examine_cohort
from segrely.report.audit import findings_of, mismatch_of, render_audit, verdict_of
from segrely.report.common.rendering import REPORT_FILE
from segrely.report.viewer.page import VIEWER_FILE, viewer_page
from segrely.schemas import audit as files
from segrely.schemas.audit import AuditedCase
from segrely.schemas.calibration import (
    Calibration,
    StabilitySummary,
    read_calibration,
)
from segrely.schemas.conversion import CONVERSION_FILE, StoppedCase, read_conversion, read_stopped
from segrely.schemas.prediction_files import MANIFEST, MAPS, PredictionFolder
from segrely.schemas.predictions import Model
from segrely.schemas.predictors import headline
from segrely.schemas.study import Study
from segrely.schemas.tables import read_table
from segrely.schemas.tasks import require_same_outputs

_JOURNAL, _STORE = ".audited.json", ".work"
_WRITTEN_ANEW = (
    *(REPORT_FILE, VIEWER_FILE, files.VERDICT_FILE, files.CALIBRATED),
    *(files.CASES_FILE, files.STABILITY_FILE, files.TO_LABEL_FILE),
)
_UNLIKE = "no guarantee: the audit finds this cohort unlike the calibration's"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AuditOptions:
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
    require_current_version(study)
    require_apart(out, cohort.root)
    calibration = read_calibration(options.calibration) if options.calibration else None
    if calibration and options.calibration:
        require_same_outputs(
            options.calibration, task_in_field(calibration.task, options.calibration), study.task
        )
        _require_fitted_rate(options.calibration, calibration, options.false_alarms)
    predictions = out / files.PREDICTIONS
    splits = splits_of(model)
    findings = examine_cohort(cohort, workers, references="unread")
    accepted = findings.accept()
    stopped = _stopped_beside(accepted)
    folder = OutputFolder(
        out,
        _JOURNAL,
        origin_of_cohort(findings, accepted, model.folders),
        headline=files.CASES_FILE,
        older_origin=lambda: stored_origin(out / files.CASES_FILE, predictions / MAPS / MANIFEST),
    )
    folder.check(_WRITTEN_ANEW)
    with locked(out):
        with model.opener(study.estimation)(StageTimes()) as engine:
            predictor, unnamed = _predictor(engine, calibration, model.folders[0])
            shared = shared_summaries(calibration, study, predictor)
            if study.conditions[1:] and (why := mismatch_of(calibration, shared)):
                # Now, while the long work can still be stopped.
                log.warning("Stability will not be judged. %s", why)
            predict_folder(
                cohort.root,
                predictions,
                lambda _: nullcontext(engine),
                workers=workers,
                splits=splits,
                task=study.task,
                samples=[case.files for case in accepted],
            )
            clean = PredictionFolder(predictions, [predictor], None, study.task)
            overlaps, films = measure_stability(
                accepted, clean, engine, study, calibration, out / _STORE, workers
            )
        cases = [
            AuditedCase(
                case.info,
                own,
                clean.training_status([case.info.case]),
                _is_doubtful(case, findings),
            )
            for case, own in zip(accepted, overlaps, strict=True)
        ]
        baseline = None if isinstance(shared, NoBaseline) else shared[0]
        audit, ranges = _judged(cases, clean, calibration, baseline, study, options, workers), []
        tests = audit.signal_test, audit.stability_test
        unlike = _UNLIKE * any(test and test.differs for test in tests)
        folder.claim(_WRITTEN_ANEW)
        if options.calibration:
            table = apply_calibration(
                predictions,
                options.calibration,
                out / files.CALIBRATED,
                pred_scheme=None,
                workers=workers,
                note=unlike,
            )
            ranges = read_table(table, ["case", "region"])
        answers = findings_of(audit, calibration, shared)
        write_tables(out, audit, unnamed)
        write_verdict(out, audit, verdict := verdict_of(audit, answers, unnamed, stopped), stopped)
        page = render_audit(
            audit,
            answers,
            study,
            predictor,
            calibration,
            [] if isinstance(shared, NoBaseline) else shared,
            ranges,
            note=unnamed,
            stopped=stopped,
            skipped=sorted(findings.bad),
            synthetic=findings.site.synthetic,
        )
        viewer = viewer_page(
            {"The least stable cases": films},
            study.task,
            synthetic=findings.site.synthetic,
            has_reference=False,
        )
        write_atomically(out / VIEWER_FILE, viewer)
        write_atomically(out / REPORT_FILE, page)
    log.info("%s", verdict)
    return out / REPORT_FILE


def _require_fitted_rate(source: Path, calibration: Calibration, false_alarms: float) -> None:
    """Where the patients were too few for a rate, the verdict says what was not judged."""
    rates = sorted({*FALSE_ALARMS, calibration.alpha})
    if (calibration.signals or calibration.stability) and false_alarms not in rates:
        raise InputError(
            source,
            f"it has no threshold for {false_alarms:g} false alarms, so no case would be judged.",
            f"Give --false-alarms {' or '.join(f'{rate:g}' for rate in rates)}, or calibrate again "
            f"with --alpha {false_alarms:g}.",
        )


def _predictor(engine: Model, calibration: Calibration | None, source: Path) -> tuple[str, str]:
    """With the note of `require_same_model`, before the long work that a mismatch would waste."""
    submitted = headline(engine.inference.passes)
    if calibration is None:
        return submitted, ""
    own = engine.inference.as_fields()
    note = require_same_model(source, own, calibration.predictor, calibration.inference)
    is_offered = calibration.predictor in engine.inference.passes
    return calibration.predictor if is_offered and calibration.signals else submitted, note


def _stopped_beside(cases: Sequence[RawCase]) -> list[StoppedCase]:
    """Those that `convert` could not add to the folders in which these cases lie."""
    folders = (case.files.scans[0].parent for case in cases)
    cohorts = {folder.parent for folder in folders if (folder / CONVERSION_FILE).exists()}
    return [each for raw in sorted(cohorts) for each in read_stopped(raw)]


def _is_doubtful(case: RawCase, findings: Findings) -> bool:
    folder = case.files.scans[0].parent
    of_conversion = (folder / CONVERSION_FILE).exists() and read_conversion(folder).doubts
    return bool(findings.inspections[case.info.case].guesses or of_conversion)


def _judged(
    cases: Sequence[AuditedCase],
    clean: PredictionFolder,
    calibration: Calibration | None,
    baseline: StabilitySummary | None,
    study: Study,
    options: AuditOptions,
    workers: int | None,
) -> Audit:
    """The signal is the calibration's first, as for `flag`. Several would raise more alarms."""
    summaries = calibration.signals if calibration else {}
    if signal := next((name for name in SIGNAL_COLUMNS if name in summaries), None):
        names = [case.info.case for case in cases]
        measured = map_cases("Reading", partial(signal_and_status, clean, signal), names, workers)
        cases = [
            replace(case, signal=value) for case, (value, _) in zip(cases, measured, strict=True)
        ]
    return judged(
        cases,
        random_sample(cases, options.sample, study.seed),
        signal=(signal, summaries[signal]) if signal else None,
        baseline=baseline,
        false_alarms=options.false_alarms,
        site_false_alarms=options.site_false_alarms,
    )
