"""All scores of one region of one prediction."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from segrely.core.image.boxes import Crop
from segrely.core.image.volume import Array
from segrely.metrics.case.tallies import Tallied
from segrely.metrics.recalibration.counting import (
    completed,
    count_by_distance,
    count_by_probability,
)
from segrely.metrics.scores.calibration import BINS
from segrely.metrics.scores.masks import RegionMask, region_masks
from segrely.metrics.scores.qu_brats import qu_brats_of_counts, qu_brats_of_probability
from segrely.metrics.scores.relevant import DISAGREEMENT, INFORMATION, RelevantVoxels
from segrely.metrics.scores.reliability import reliability_of
from segrely.metrics.scores.segmentation import averageable_scores, by_voxels_alone
from segrely.schemas.metrics import METRICS
from segrely.schemas.predictions import Prediction
from segrely.schemas.study import Study
from segrely.schemas.voxel_counts import COUNTS_SHAPE


@dataclass(frozen=True, eq=False)
class RegionScores:
    values: dict[str, Any]
    bin_totals: Array
    # The predicted mask, or the status that says why there is none.
    predicted: RegionMask | str
    # None without probabilities.
    relevant: RelevantVoxels | Tallied | None


def score_sample(
    references: Mapping[str, RegionMask],
    prediction: Prediction | str,
    study: Study,
    *,
    population: str,
    brain: Crop | None,
) -> dict[str, RegionScores]:
    """Per region, every metric; NaN where a map that it needs is lacking.

    In place of a prediction, give the status that says why there is none.
    """
    masks: Mapping[str, RegionMask | str]
    if isinstance(prediction, str):
        masks = dict.fromkeys(references, prediction)
    else:
        first = next(iter(references.values()))
        frame = first.image_shape, first.spacing_mm
        masks = region_masks(prediction.labels, *frame, study.task, first.ignored)
    scores = {}
    for region, true in references.items():
        values = dict.fromkeys((*METRICS, "relevant_voxels"), math.nan)
        predicted = masks[region]
        of_masks = averageable_scores(true, predicted, study.convention, population, study.task)
        values |= by_voxels_alone(of_masks) if true.ignored else of_masks
        totals = np.zeros((3, BINS))
        relevant: RelevantVoxels | Tallied | None = None
        if isinstance(prediction, Prediction) and prediction.totals:
            maps = (relevant := Tallied(prediction.totals[region])).reliability()
            values |= maps.scores | qu_brats_of_counts(prediction.totals[region].filtered)
            totals = maps.bin_totals
        elif isinstance(prediction, Prediction) and prediction.probabilities:
            probability = prediction.probabilities[region]
            relevant = RelevantVoxels(true, probability, signal_roots(prediction, region))
            maps = reliability_of(relevant, voxels=study.voxels, seed=study.seed)
            values, totals = values | maps.scores, maps.bin_totals
            if brain is not None and isinstance(predicted, RegionMask):
                values |= qu_brats_of_probability(true.mask, predicted.mask, probability, brain)
        scores[region] = RegionScores(values, totals, predicted, relevant)
    return scores


def voxel_counts(
    true: RegionMask, predicted: RegionMask | str, prediction: Prediction | str, region: str
) -> Array:
    """What a calibration is fitted on. A partly annotated case has nothing to give it."""
    if isinstance(prediction, str) or isinstance(predicted, str) or true.ignored:
        return np.zeros(COUNTS_SHAPE, np.uint32)
    if prediction.totals:
        return completed(prediction.totals[region].by_level, true.image_shape)
    if prediction.probabilities:
        return count_by_probability(true, predicted, prediction.probabilities[region])
    return count_by_distance(true, predicted)


def signal_roots(prediction: Prediction, region: str) -> dict[str, Crop]:
    kinds = {DISAGREEMENT: prediction.deviations, INFORMATION: prediction.information_roots}
    return {name: maps[region] for name, maps in kinds.items() if maps}
