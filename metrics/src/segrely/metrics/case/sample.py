"""All scores of one predictor on one sample."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from segrely.core.image.volume import Array, Mask, Volume
from segrely.core.task.regions import region_mask
from segrely.metrics.scores.calibration import BINS
from segrely.metrics.scores.qu_brats import qu_brats_of_probability
from segrely.metrics.scores.relevant import DISAGREEMENT, INFORMATION, RelevantVoxels
from segrely.metrics.scores.reliability import reliability_of
from segrely.metrics.scores.segmentation import scores_for_tables
from segrely.schemas.metrics import METRICS
from segrely.schemas.predictions import Prediction
from segrely.schemas.study import Study


@dataclass(frozen=True, eq=False)
class RegionScores:
    values: dict[str, Any]
    bin_totals: Array
    # None without probabilities.
    relevant: RelevantVoxels | None


def score_sample(
    reference: Volume,
    prediction: Prediction | str,
    study: Study,
    *,
    population: str,
    brain: Mask | None,
) -> dict[str, RegionScores]:
    """Per region, every metric; NaN where a map that it needs is lacking.

    In place of a prediction, give the status that says why there is none.
    """
    masks = scores_for_tables(
        reference.stored,
        prediction if isinstance(prediction, str) else prediction.labels,
        spacing_mm=reference.grid.spacing_mm,
        convention=study.convention,
        population=population,
    )
    scores = {}
    for region, mask_scores in masks.items():
        values = dict.fromkeys((*METRICS, "relevant_voxels"), math.nan) | mask_scores
        totals, relevant = np.zeros((3, BINS)), None
        if isinstance(prediction, Prediction) and prediction.probabilities:
            true, probability = (
                region_mask(reference.stored, region),
                prediction.probabilities[region],
            )
            relevant = RelevantVoxels(true, probability, signal_roots(prediction, region))
            maps = reliability_of(relevant, voxels=study.voxels, seed=study.seed)
            values, totals = values | maps.scores, maps.bin_totals
            if brain is not None:
                predicted = region_mask(prediction.labels, region)
                values |= qu_brats_of_probability(true, predicted, probability, brain)
        scores[region] = RegionScores(values, totals, relevant)
    return scores


def signal_roots(prediction: Prediction, region: str) -> dict[str, Array]:
    kinds = {DISAGREEMENT: prediction.deviations, INFORMATION: prediction.information_roots}
    return {name: maps[region] for name, maps in kinds.items() if maps}
