"""Reading new predictions as a calibration expects them, for `flag`, `apply` and `audit`."""

import logging
import math
from pathlib import Path
from statistics import fmean

import numpy as np

from segrely.app.pipeline.evaluate import read_consistent
from segrely.app.scoring.mask_pairs import is_unreadable
from segrely.core.errors import InputError
from segrely.core.image.boxes import Crop
from segrely.core.image.formats import read_grid
from segrely.core.image.volume import Grid
from segrely.core.task.task import Task
from segrely.metrics.case.scorer import signal_roots
from segrely.metrics.decisions import warning
from segrely.metrics.scores.masks import RegionMask
from segrely.metrics.scores.reliability import RelevantVoxels, reliability_of
from segrely.metrics.scores.segmentation import MISSING, UNREADABLE
from segrely.schemas.predictions.folder import (
    PredictionFolder,
)
from segrely.schemas.predictions.records import Prediction, Settings, differences, names_weights
from segrely.schemas.tasks import require_same_outputs, task_of_predictions

AS_CALIBRATED = "Predict with the model and options of the calibration."
UNNAMED_WEIGHTS = "no guarantee unless this is the calibration's model: the weights are unnamed"
SEEN_IN_TRAINING = "no guarantee: the model was trained on this case"
IN_CALIBRATION = "no guarantee: the calibration was fitted on this patient"
READ = "ok"

log = logging.getLogger(__name__)


def joined(*notes: str) -> str:
    """Join the notes that are not empty."""
    return "; ".join(filter(None, notes))


def require_same_task(predictions: Path, task: Task) -> None:
    """Stop if the predictions tell their task, and it is not the calibration's."""
    try:
        require_same_outputs(predictions, task_of_predictions(predictions) or task, task)
    except InputError as error:
        if error.source != predictions:
            raise
        cause = f"it is of another task than the calibration: {error.cause}"
        raise InputError(predictions, cause, "Give a calibration of this model.") from error


def require_same_model(source: Path, own: Settings, predictor: str, calibrated: Settings) -> str:
    """Stop if the settings differ. Return each row's note: empty if both name their weights."""
    if own and calibrated and (unmatched := differences(own, calibrated, predictor)):
        cause = f"it was not made as the calibration was ({', '.join(unmatched)})."
        raise InputError(source, cause, AS_CALIBRATED)
    if names_weights(own) and names_weights(calibrated):
        return ""
    log.warning("%s: nothing shows that the calibration's model made it.", source)
    return UNNAMED_WEIGHTS


def require_same_bits(source: Path, *, has_8_bits: bool, was_fitted_on_8_bits: bool) -> None:
    """Stop if the maps are rounded otherwise than the calibration's, which voids its guarantees."""
    if has_8_bits != was_fitted_on_8_bits:
        own, fitted = ("8", "more") if has_8_bits else ("more than 8", "8")
        raise InputError(
            source,
            f"its maps have {own} bits, and the calibration's had {fitted}. In 8 bits, a "
            "probability under 0.002 becomes 0, so margins and thresholds mean something else.",
            "Calibrate on maps that are saved as these are.",
        )


def read_prediction(folder: PredictionFolder, case: str) -> tuple[Prediction, Grid] | str:
    """Read a case's one prediction and its file's grid, or say that it is missing or unreadable."""
    if (path := folder.masks.get(case)) is None:
        return MISSING
    try:
        stored = read_grid(path).with_pixel_mm(folder.task.pixel_mm)
        found = read_consistent(folder, case, stored.reoriented("LPS"), path) or {}
    except InputError as error:
        if error.source != path or not is_unreadable(error):
            raise
        return UNREADABLE
    (prediction,) = found.values()
    return prediction, stored


def signal_and_status(folder: PredictionFolder, signal: str, case: str) -> tuple[float, str]:
    """Read a case's signal. One without a readable mask is the most suspect."""
    if isinstance(found := read_prediction(folder, case), str):
        return math.inf, found
    return signal_of(folder, signal, case, found[0], found[1].reoriented("LPS")), READ


def signal_of(
    folder: PredictionFolder, signal: str, case: str, prediction: Prediction, grid: Grid
) -> float:
    """Compute a case's signal exactly as in `cases.csv`: no signal looks at the reference."""
    task = folder.task
    if signal == "member_dice":
        dice, labels = folder.member_dice(case), prediction.labels.values
        if not all(dice.get(region) for region in task.regions):
            raise InputError(folder.masks[case], "the manifest lacks it.", "Predict it again.")
        by_region = [fmean(dice[r]) if task.mask(labels, r).any() else np.nan for r in task.regions]
    else:
        nothing, by_region = RegionMask(Crop(np.zeros((1, 1, 1), bool)), grid.shape), []
        for region, probability in (prediction.probabilities or {}).items():
            relevant = RelevantVoxels(nothing, probability, signal_roots(prediction, region))
            scores = reliability_of(relevant, voxels=None, seed=0).scores
            by_region.append(scores[warning.SIGNAL_COLUMNS[signal]])
    # In the order of `cases.csv`, so that the sum is the same to the last bit.
    ordered = [value for _, value in sorted(zip(task.regions, by_region, strict=True))]
    return float(warning.case_signal(signal, np.array(ordered)))
