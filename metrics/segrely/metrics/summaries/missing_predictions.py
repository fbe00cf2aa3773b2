"""What a missing prediction counts as, so that leaving one out neither pays nor invents an effect.

In a mean or a rank it is wrong everywhere, and sure of it. An effect is taken from the complete
pairs, and has beside it the worst that the other pairs could make it.
"""

import math

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array
from segrely.core.task.task import Task
from segrely.metrics.scores.qu_brats import WORST_SCORES
from segrely.metrics.scores.reliability import LEAST_PROBABILITY
from segrely.metrics.scores.segmentation import NO_PREDICTION
from segrely.metrics.statistics.intervals import Fields
from segrely.schemas.results.metrics import METRICS, direction, largest_values

# The largest value of each signal.
SIGNAL_LIMITS = {
    **dict.fromkeys(("uncertainty", "uncertainty_near_prediction"), 0.5),
    "entropy": 1.0,
    **dict.fromkeys(("disagreement", "disagreement_near_prediction"), 0.25),
    **dict.fromkeys(("mutual_information", "mutual_information_near_prediction"), 1.0),
}
_WORST = {
    **{"ece": 1.0, "brier": 1.0, "log_loss": -math.log(LEAST_PROBABILITY)},
    **{name: 1.0 for name in METRICS if name.startswith("aurc")},
    **{name: 0.0 for name in METRICS if name.startswith(("auroc", "capture"))},
    **dict.fromkeys(SIGNAL_LIMITS, 0.0),
    **WORST_SCORES,
}


def is_missing(cases: pd.DataFrame) -> pd.Series:
    """Mark the rows that have no prediction, or an unreadable one."""
    return cases["status"].isin(NO_PREDICTION)


def counting_missing(cases: pd.DataFrame) -> pd.DataFrame:
    """Missing predictions get the worst of each score of maps that their predictor has."""
    if not (missing := is_missing(cases)).any():
        return cases
    has = cases[list(_WORST)].notna().groupby(cases["predictor"]).transform("any")
    return cases.assign(
        **{name: cases[name].mask(missing & has[name], worst) for name, worst in _WORST.items()}
    )


def worst_difference(metric: str, task: Task) -> float:
    """The least favourable difference between two scores. NaN for a score without a bound."""
    return -direction(metric) * largest_values(task).get(metric, math.nan)


@np.errstate(divide="ignore", invalid="ignore")
def worst_mean(fields: Fields, worst: Array) -> Array:
    """From `n`, `mean` and `missing`: the mean if each missing pair had the `worst` value."""
    n, missing = fields["n"], fields["missing"]
    mean = (n * np.nan_to_num(fields["mean"]) + missing * worst) / (n + missing)
    return np.where(missing > 0, mean, fields["mean"])


@np.errstate(divide="ignore", invalid="ignore")
def worst_rise(fields: Fields, limit: Array) -> Array:
    """The rise in percent, if in each missing pair the signal fell from its `limit` to nothing."""
    after, before = (fields["n"] * np.nan_to_num(fields[name]) for name in ("mean", "clean_mean"))
    before = before + np.nan_to_num(fields["missing"]) * limit
    return np.where(before > 0, 100 * (after / before - 1), np.nan)
