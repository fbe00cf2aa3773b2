"""Whether predictions come from the model that a calibration is of."""

import logging
from pathlib import Path

from segrely.core.errors import InputError
from segrely.core.task.task import Task
from segrely.schemas.model_identity import Settings, differences, names_weights
from segrely.schemas.tasks import require_same_outputs, task_of_predictions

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
