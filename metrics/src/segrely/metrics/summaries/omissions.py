"""A missing prediction counts as wrong everywhere and sure of it, so that no omission pays."""

import math

import pandas as pd

from segrely.metrics.scores.calibration import LEAST_PROBABILITY
from segrely.metrics.scores.qu_brats import WORST_SCORES
from segrely.metrics.scores.segmentation import NO_PREDICTION
from segrely.schemas.metrics import METRICS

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
_BEST = {
    **dict.fromkeys(("dice", "nsd_1", "nsd", "f1", "auroc"), 1.0),
    **dict.fromkeys(("hd95", "ece", "aurc"), 0.0),
}


def is_missing(cases: pd.DataFrame) -> pd.Series:
    return cases["status"].isin(NO_PREDICTION)


def counting_omissions(cases: pd.DataFrame) -> pd.DataFrame:
    """Missing predictions get the worst of each score of maps that their predictor has."""
    if not (missing := is_missing(cases)).any():
        return cases
    has = cases[list(_WORST)].notna().groupby(cases["predictor"]).transform("any")
    return cases.assign(
        **{name: cases[name].mask(missing & has[name], worst) for name, worst in _WORST.items()}
    )


def as_baseline(counted: pd.DataFrame) -> pd.DataFrame:
    """For the side that a model's other work is measured from, where they count as perfect."""
    if not (missing := is_missing(counted)).any():
        return counted
    names = [name for name in _BEST if name in counted]
    return counted.assign(
        **{n: counted[n].mask(missing & counted[n].notna(), _BEST[n]) for n in names}
    )
