"""The `flag` command: ranking unlabelled cases for review, by a calibrated threshold."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from segrely.app.federation.local_results import read_local
from segrely.app.origins import origin_of_predictions
from segrely.app.pipeline.evaluate import read_consistent
from segrely.app.scoring.mask_pairs import is_unreadable
from segrely.core.errors import InputError
from segrely.core.image.boxes import Crop
from segrely.core.image.formats import read_grid
from segrely.core.runtime.outputs import output_file
from segrely.core.runtime.workers import map_cases
from segrely.core.task.descriptions import task_in_field
from segrely.core.task.schemes import Scheme
from segrely.core.task.task import Task
from segrely.metrics.case.scorer import signal_roots
from segrely.metrics.decisions import warning
from segrely.metrics.scores.masks import RegionMask
from segrely.metrics.scores.reliability import RelevantVoxels, reliability_of
from segrely.metrics.scores.segmentation import MISSING, UNREADABLE
from segrely.schemas.predictions.folder import (
    DISAGREEMENT,
    PROBABILITY,
    PredictionFolder,
)
from segrely.schemas.predictions.records import Settings, differences, names_weights
from segrely.schemas.records import FORMAT_VERSION
from segrely.schemas.results.calibration import SITE, holds_calibration, read_calibration
from segrely.schemas.results.sections import LOCAL, RESULTS_FILE
from segrely.schemas.tables import write_table
from segrely.schemas.tasks import require_same_outputs, task_of_predictions

# MERGED matching:
# Whether predictions come from the model that a calibration is of.

AS_CALIBRATED = "Predict with the model and options of the calibration."
UNNAMED_WEIGHTS = "no guarantee unless this is the calibration's model: the weights are unnamed"
SEEN_IN_TRAINING = "no guarantee: the model was trained on this case"

log = logging.getLogger(__name__)


def joined(*notes: str) -> str:
    return "; ".join(filter(None, notes))


def require_same_task(predictions: Path, task: Task) -> None:
    """Where the predictions tell theirs."""
    try:
        require_same_outputs(predictions, task_of_predictions(predictions) or task, task)
    except InputError as error:
        if error.source != predictions:
            raise
        cause = f"it is of another task than the calibration: {error.cause}"
        raise InputError(predictions, cause, "Give a calibration of this model.") from error


def require_same_model(source: Path, own: Settings, predictor: str, calibrated: Settings) -> str:
    """Returns the note for each row: empty where both name their weights."""
    if own and calibrated and (unmatched := differences(own, calibrated, predictor)):
        cause = f"it was not made as the calibration was ({', '.join(unmatched)})."
        raise InputError(source, cause, AS_CALIBRATED)
    if names_weights(own) and names_weights(calibrated):
        return ""
    log.warning("%s: nothing shows that the calibration's model made it.", source)
    return UNNAMED_WEIGHTS


CAVEAT = (
    "The bound holds only for cases like the calibration's: the same scanners, kinds of case and "
    "model. It is an average over calibrations, and says nothing of how many failures are missed."
)

_READ = "ok"


@dataclass(frozen=True)
class _Rule:
    """When a case is flagged, and the model that this is for."""

    signal: str
    threshold: float
    p_of: Callable[[float], float]
    patients: int
    good_dice: float
    task: Task
    predictor: str
    inference: dict[str, Any] | None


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
    if not 0 < false_alarms < 1:
        raise InputError("--false-alarms", f"{false_alarms} is no share.", "Give one such as 0.1.")
    if out and (out.is_dir() or out.suffix.lower() != ".csv"):
        raise InputError(out, "it is not the name of a CSV file.", "Give --out FILE.csv.")
    is_results = any((calibration / name).exists() for name in (LOCAL, RESULTS_FILE))
    is_fitted = holds_calibration(calibration) and not is_results
    rule_of = _rule_of_calibration if is_fitted else _rule_of_results
    rule = rule_of(calibration, signal, false_alarms, good_dice)
    signal, threshold = rule.signal, rule.threshold
    require_same_task(predictions, rule.task)
    folder = PredictionFolder(predictions, [rule.predictor], pred_scheme, rule.task)
    unnamed = _require_same_model(predictions, folder, rule)
    saving = output_file(out, origin_of_predictions(predictions, folder)) if out else None
    names = folder.expected_samples()
    measured = map_cases("Reading", partial(signal_and_status, folder, signal), names, workers)
    ranked = sorted(zip(measured, names, strict=True), key=lambda each: (-each[0][0], each[1]))
    about = {"signal": signal, "threshold": threshold, "false_alarms": false_alarms}
    rows = [
        {"rank": rank, "case": name, "flagged": value > threshold}
        | {
            "status": status,
            "value": value,
            "p": rule.p_of(value),
            **about,
            "format_version": FORMAT_VERSION,
            "note": joined(SEEN_IN_TRAINING * (name in folder.seen_in_training), unnamed),
        }
        for rank, ((value, status), name) in enumerate(ranked, start=1)
    ]
    if out and saving:
        with saving:
            write_table(out, list(rows[0]), rows)
    return about | {
        "patients": rule.patients,
        "good_dice": rule.good_dice,
        "caveat": CAVEAT,
        "cases": rows,
    }


def flags_text(found: dict[str, Any]) -> str:
    flagged = [row for row in found["cases"] if row["flagged"]]
    lines = [
        f"{len(flagged)} of {len(found['cases'])} cases are flagged, as their {found['signal']} "
        f"signal is over {found['threshold']:.4g}.",
        *(
            f"{row['rank']:4}  {row['case']}  {row['value']:.4g}  p = {row['p']:.3f}"
            + ("" if row["status"] == _READ else f"  {row['status']}")
            for row in flagged
        ),
        f"The threshold comes from {found['patients']} patients with a mean Dice of at least "
        f"{found['good_dice']:g}. At most {found['false_alarms']:.1%} of such good cases are "
        f"expected to be flagged. {CAVEAT}",
    ]
    notes = Counter(row["note"] for row in found["cases"] if row["note"])
    lines += [f"For {count} of the cases, there is {note}." for note, count in notes.items()]
    return "\n".join(lines)


def _rule_of_results(
    folder: Path, signal: str | None, false_alarms: float, good_dice: float | None
) -> _Rule:
    labelled = read_local(folder)
    labelled.require_whole_references()
    study, samples = labelled.sent.study, warning.sample_signals(labelled.cases)
    offered = [name for name in warning.SIGNAL_COLUMNS if samples[name].notna().any()]
    signal = _chosen(folder, signal, offered)
    if (labelled.cases["seen_in_training"] == "True").any():
        cause = "the model was trained on some of its cases, so new ones would look more suspect."
        raise InputError(folder, cause, "Calibrate on held-out cases.")
    good_dice = study.failed_below if good_dice is None else good_dice
    values = list(warning.calibration_values(samples, signal, good_dice).values())
    _require_enough(folder, len(values), false_alarms, good_dice)
    if math.isinf(threshold := warning.conformal_threshold(values, false_alarms)):
        cause = "so many of its good cases have an empty mask that nothing could be flagged."
        raise InputError(folder, cause, "Calibrate on cases with a region, or raise --good-dice.")
    model = study.task, labelled.predictor, labelled.inference
    p_of = partial(warning.conformal_p, values)
    return _Rule(signal, threshold, p_of, len(values), good_dice, *model)


def _rule_of_calibration(
    path: Path, signal: str | None, false_alarms: float, good_dice: float | None
) -> _Rule:
    """It has a few thresholds, so p is the lowest rate at which a case would be flagged."""
    fitted = read_calibration(path)
    if fitted.guarantee != SITE:
        cause = "`segrely pool` wrote it, and sites send nothing that a threshold could come from."
        raise InputError(path, cause, "Give a calibration of one site's labelled cases.")
    signal = _chosen(path, signal, [n for n in warning.SIGNAL_COLUMNS if n in fitted.signals])
    if good_dice not in (None, fitted.good_dice):
        cause = f"its thresholds are of cases with a mean Dice of at least {fitted.good_dice:g}."
        raise InputError(path, cause, f"Calibrate again with --good-dice {good_dice:g}.")
    patients = fitted.signals[signal].good_patients
    thresholds = {each.false_alarms: each.value for each in fitted.signals[signal].thresholds}
    if false_alarms not in thresholds:
        rates = " or ".join(f"{rate:g}" for rate in thresholds)
        raise InputError(
            path,
            f"it has no threshold for {false_alarms:g} false alarms. That needs "
            f"{warning.fewest_for(false_alarms)} patients with a mean Dice of at least "
            f"{fitted.good_dice:g}, and {patients} had one.",
            (f"Give --false-alarms {rates}. " if rates else "")
            + "For any rate or --good-dice, give --calibration the results folder.",
        )

    def p_of(value: float) -> float:
        return min((rate for rate, limit in thresholds.items() if value > limit), default=1.0)

    model = task_in_field(fitted.task, path), fitted.predictor, fitted.inference
    return _Rule(signal, thresholds[false_alarms], p_of, patients, fitted.good_dice, *model)


def _chosen(source: Path, signal: str | None, offered: Sequence[str]) -> str:
    if not offered:
        cause = "its predictions had no probabilities, so there is no signal."
        raise InputError(source, cause, "Predict without --masks-only, and evaluate again.")
    if signal and signal not in offered:
        cause = f"{source} has no signal {signal!r}."
        raise InputError("--signal", cause, f"Give one of {', '.join(offered)}.")
    return signal or offered[0]


def _require_enough(source: Path, patients: int, false_alarms: float, good_dice: float) -> None:
    if patients < (needed := warning.fewest_for(false_alarms)):
        looser = math.ceil(100 / (patients + 1)) / 100
        raise InputError(
            source,
            f"too few patients: {patients} have a clean case with a mean Dice of at least "
            f"{good_dice:g}, and a bound of {false_alarms:g} on false alarms needs {needed}.",
            "Label more patients, or lower --good-dice"
            + (f", or give --false-alarms {looser:g}." if patients else "."),
        )


def _require_same_model(root: Path, folder: PredictionFolder, rule: _Rule) -> str:
    kind = DISAGREEMENT if rule.signal == "disagreement" else PROBABILITY
    if not folder.masks or (rule.predictor, kind) not in folder.kinds:
        cause = f"it has no {kind} maps of the predictor {rule.predictor}."
        raise InputError(root, cause, AS_CALIBRATED)
    if rule.signal == "member_dice" and not folder.inference:
        raise InputError(root, "it has no manifest, which holds member_dice.", AS_CALIBRATED)
    own = folder.inference.as_fields() if folder.inference else None
    return require_same_model(root, own, rule.predictor, rule.inference)


def signal_and_status(folder: PredictionFolder, signal: str, name: str) -> tuple[float, str]:
    """A case whose mask is lost is the most suspect."""
    if name not in folder.masks:
        return math.inf, MISSING
    try:
        return _signal_of(folder, name, signal), _READ
    except InputError as error:
        if error.source != folder.masks[name] or not is_unreadable(error):
            raise
        return math.inf, UNREADABLE


def _signal_of(folder: PredictionFolder, name: str, signal: str) -> float:
    """Exactly as in `cases.csv`, since no signal looks at the reference."""
    grid = read_grid(path := folder.masks[name]).reoriented("LPS")
    found = read_consistent(folder, name, grid, path) or {}
    (prediction,) = found.values()
    if signal == "member_dice":
        if not all(folder.member_dice(name).get(region) for region in folder.task.regions):
            raise InputError(path, "the manifest lacks it.", "Predict it again.")
        by_region = [
            fmean(folder.member_dice(name)[r])
            if folder.task.mask(prediction.labels.values, r).any()
            else np.nan
            for r in folder.task.regions
        ]
    else:
        nothing = RegionMask(Crop(np.zeros((1, 1, 1), bool)), grid.shape)
        by_region = [
            reliability_of(
                RelevantVoxels(nothing, probability, signal_roots(prediction, region)),
                voxels=None,
                seed=0,
            ).scores[warning.SIGNAL_COLUMNS[signal]]
            for region, probability in (prediction.probabilities or {}).items()
        ]
    # In the order of `cases.csv`, so that the sum is the same to the last bit.
    ordered = [value for _, value in sorted(zip(folder.task.regions, by_region, strict=True))]
    return float(warning.case_signal(signal, np.array(ordered)))
