"""The `flag` command: ranking unlabelled cases for review, by a calibrated threshold."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from segrely.app.deployment.monitoring import period_of
from segrely.app.deployment.new_predictions import (
    AS_CALIBRATED,
    READ,
    SEEN_IN_TRAINING,
    joined,
    require_same_bits,
    require_same_model,
    require_same_task,
    signal_and_status,
)
from segrely.app.federation.local_results import read_local
from segrely.app.origins import origin_of_predictions
from segrely.core.errors import InputError
from segrely.core.runtime.outputs import output_file
from segrely.core.runtime.workers import map_cases
from segrely.core.task.descriptions import task_in_field
from segrely.core.task.schemes import Scheme
from segrely.core.task.task import Task
from segrely.metrics.decisions import warning
from segrely.metrics.recalibration.drift import baseline_of, fit_signal_baseline
from segrely.report.audit.history import alarm_in_words, drift_notes
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictions.folder import (
    DISAGREEMENT,
    PROBABILITY,
    PredictionFolder,
)
from segrely.schemas.predictions.records import Settings
from segrely.schemas.records import FORMAT_VERSION
from segrely.schemas.results.calibration import (
    SITE,
    SignalBaseline,
    holds_calibration,
    read_calibration,
)
from segrely.schemas.results.sections import LOCAL, RESULTS_FILE
from segrely.schemas.tables import write_table

_CAVEAT = (
    "The bound holds only for cases like the calibration's: the same scanners, kinds of case and "
    "model. It is an average over calibrations, and says nothing of how many failures are missed."
)


@dataclass(frozen=True)
class _Calibrated:
    """A rule for one signal, and the model that it is for."""

    signal: str
    rule: warning.FlagRule
    good_dice: float
    task: Task
    predictor: str
    inference: Settings
    has_8_bit_maps: bool
    baseline: SignalBaseline | None


def flag_cases(
    predictions: Path,
    calibration: Path,
    out: Path | None,
    *,
    signal: str | None,
    false_alarms: float,
    good_dice: float | None,
    pred_scheme: Scheme | None,
    workers: int | None,
) -> dict[str, Any]:
    """Rank unlabelled cases for review, and flag those over a calibrated threshold."""
    if not 0 < false_alarms < 1:
        raise InputError("--false-alarms", f"{false_alarms} is no share.", "Give one such as 0.1.")
    if out and (out.is_dir() or out.suffix.lower() != ".csv"):
        raise InputError(out, "it is not the name of a CSV file.", "Give --out FILE.csv.")
    is_results = any((calibration / name).exists() for name in (LOCAL, RESULTS_FILE))
    is_fitted = holds_calibration(calibration) and not is_results
    read = _of_calibration if is_fitted else _of_results
    calibrated = read(calibration, signal, false_alarms, good_dice)
    signal, rule = calibrated.signal, calibrated.rule
    require_same_task(predictions, calibrated.task)
    folder = PredictionFolder(predictions, [calibrated.predictor], pred_scheme, calibrated.task)
    unnamed = _require_as_calibrated(predictions, folder, calibrated)
    saving = output_file(out, origin_of_predictions(predictions, folder)) if out else None
    names = folder.expected_samples()
    measured = map_cases("Reading", partial(signal_and_status, folder, signal), names, workers)
    ranked = sorted(zip(measured, names, strict=True), key=lambda each: (-each[0][0], each[1]))
    values = {signal: {name: value for (value, _), name in ranked}}
    period = period_of(predictions, folder, calibrated.baseline, workers, values)
    drift = drift_notes(period)

    def note(case: str) -> str:
        seen = SEEN_IN_TRAINING * (case in folder.seen_in_training)
        return joined(drift.get(case, ""), seen, unnamed)

    about = {"signal": signal, "threshold": rule.threshold, "false_alarms": false_alarms}
    rows = [
        {"rank": rank, "case": name, "flagged": rule.flags(value), "status": status}
        | {"value": value, "p": rule.p_of(value), **about, "format_version": FORMAT_VERSION}
        | {"note": note(name)}
        for rank, ((value, status), name) in enumerate(ranked, start=1)
    ]
    if out and saving:
        with saving:
            write_table(out, list(rows[0]), rows)
    about |= {"patients": rule.patients, "good_dice": calibrated.good_dice}
    about["alarm"] = alarm_in_words(period) if period and period.alarm_at else None
    return about | {"caveat": calibrated.task.worded(_CAVEAT), "cases": rows}


def flags_text(found: dict[str, Any]) -> str:
    """Put what `flag_cases` found into lines for the terminal."""
    flagged = [row for row in found["cases"] if row["flagged"]]
    lines = [
        f"{len(flagged)} of {len(found['cases'])} cases are flagged, as their {found['signal']} "
        f"signal is over {found['threshold']:.4g}.",
        *(
            f"{row['rank']:4}  {row['case']}  {row['value']:.4g}  p = {row['p']:.3f}"
            + ("" if row["status"] == READ else f"  {row['status']}")
            for row in flagged
        ),
        f"The threshold comes from {found['patients']} patients with a mean Dice of at least "
        f"{found['good_dice']:g}. At most {found['false_alarms']:.1%} of such good cases are "
        f"expected to be flagged. {found['caveat']}",
    ]
    notes = Counter(row["note"] for row in found["cases"] if row["note"])
    lines += [f"For {count} of the cases, there is {note}." for note, count in notes.items()]
    if found["alarm"]:
        lines.append(f"{found['alarm']} The bound on false flags is void there too.")
    return "\n".join(lines)


def _of_results(
    folder: Path, signal: str | None, false_alarms: float, good_dice: float | None
) -> _Calibrated:
    labelled = read_local(folder)
    labelled.require_whole_references()
    study, samples = labelled.sent.study, warning.sample_signals(labelled.cases)
    offered = [name for name in warning.SIGNAL_COLUMNS if samples[name].notna().any()]
    signal = _chosen(folder, signal, offered)
    if (labelled.cases["seen_in_training"] == "True").any():
        cause = "the model was trained on some of its cases, so new ones would look more suspect."
        raise InputError(folder, cause, "Calibrate on held-out cases.")
    good_dice = study.failed_below if good_dice is None else good_dice
    values = warning.good_signals(samples, signal, good_dice)
    if len(values) < (needed := warning.fewest_for(false_alarms)):
        looser = math.ceil(100 / (len(values) + 1)) / 100
        raise InputError(
            folder,
            f"too few patients: {len(values)} have a clean case with a mean Dice of at least "
            f"{good_dice:g}, and a bound of {false_alarms:g} on false alarms needs {needed}.",
            "Label more patients, or lower --good-dice"
            + (f", or give --false-alarms {looser:g}." if values else "."),
        )
    rule = warning.rule_of_values(values, false_alarms)
    if math.isinf(rule.threshold):
        cause = "so many of its good cases have an empty mask that nothing could be flagged."
        raise InputError(folder, cause, "Calibrate on cases with a region, or raise --good-dice.")
    model = labelled.predictor, labelled.inference, labelled.has_8_bit_maps
    return _Calibrated(
        signal, rule, good_dice, study.task, *model, fit_signal_baseline(samples, [CLEAN.name])
    )


def _of_calibration(
    path: Path, signal: str | None, false_alarms: float, good_dice: float | None
) -> _Calibrated:
    fitted = read_calibration(path)
    if fitted.guarantee != SITE:
        cause = "`segrely pool` wrote it, and sites send nothing that a threshold could come from."
        raise InputError(path, cause, "Give a calibration of one site's labelled cases.")
    signal = _chosen(path, signal, [n for n in warning.SIGNAL_COLUMNS if n in fitted.signals])
    if good_dice not in (None, fitted.good_dice):
        cause = f"its thresholds are of cases with a mean Dice of at least {fitted.good_dice:g}."
        raise InputError(path, cause, f"Calibrate again with --good-dice {good_dice:g}.")
    summary = fitted.signals[signal]
    if not (rule := warning.rule_of_summary(summary, false_alarms)):
        rates = " or ".join(f"{each.false_alarms:g}" for each in summary.thresholds)
        raise InputError(
            path,
            f"it has no threshold for {false_alarms:g} false alarms. That needs "
            f"{warning.fewest_for(false_alarms)} patients with a mean Dice of at least "
            f"{fitted.good_dice:g}, and {summary.good_patients} had one.",
            (f"Give --false-alarms {rates}. " if rates else "")
            + "For any rate or --good-dice, give --calibration the results folder.",
        )
    task = task_in_field(fitted.task, path)
    model = fitted.predictor, fitted.inference, fitted.eight_bit_maps
    return _Calibrated(signal, rule, fitted.good_dice, task, *model, baseline_of(fitted))


def _chosen(source: Path, signal: str | None, offered: Sequence[str]) -> str:
    if not offered:
        cause = "its predictions had no probabilities, or no case had every region contoured."
        fix = "Predict without --masks-only, or take undrawn `regions` out of the task."
        raise InputError(source, f"{cause} So there is no signal.", f"{fix} Then evaluate again.")
    if signal and signal not in offered:
        cause = f"{source} has no signal {signal!r}."
        raise InputError("--signal", cause, f"Give one of {', '.join(offered)}.")
    return signal or offered[0]


def _require_as_calibrated(root: Path, folder: PredictionFolder, calibrated: _Calibrated) -> str:
    kind = DISAGREEMENT if calibrated.signal == "disagreement" else PROBABILITY
    if not folder.masks or (calibrated.predictor, kind) not in folder.kinds:
        cause = f"it has no {kind} maps of the predictor {calibrated.predictor}."
        raise InputError(root, cause, AS_CALIBRATED)
    if calibrated.signal == "member_dice" and not folder.inference:
        raise InputError(root, "it has no manifest, which holds member_dice.", AS_CALIBRATED)
    require_same_bits(
        root, has_8_bits=folder.has_8_bit_maps, was_fitted_on_8_bits=calibrated.has_8_bit_maps
    )
    own = folder.inference.as_fields() if folder.inference else None
    return require_same_model(root, own, calibrated.predictor, calibrated.inference)
