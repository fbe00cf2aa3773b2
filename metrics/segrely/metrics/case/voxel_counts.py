"""A region's voxels by level, from whichever form its prediction has."""

import numpy as np

from segrely.core.image.volume import Array
from segrely.core.task.task import Task
from segrely.metrics.recalibration.losses import count_by_distance, count_by_probability
from segrely.metrics.scores.masks import RegionMask
from segrely.schemas.predictions.records import Prediction
from segrely.schemas.results.calibration import COUNTS_SHAPE


def voxel_counts_of(
    true: RegionMask,
    predicted: RegionMask | str,
    prediction: Prediction | str,
    region: str,
    task: Task,
) -> Array:
    """Count what a calibration is fitted on. A partly annotated case has nothing to give it."""
    if isinstance(prediction, str) or isinstance(predicted, str) or true.ignored:
        return np.zeros(COUNTS_SHAPE, np.uint32)
    if prediction.probabilities:
        return count_by_probability(true, predicted, prediction.probabilities[region])
    return count_by_distance(true, predicted, task.grid_step)
