"""A warning for a whole case, from its prediction alone."""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array, Mask
from segrely.metrics.scores.reliability import ErrorHistogram, aurc, auroc, levels_of
from segrely.metrics.scores.segmentation import NO_PREDICTION
from segrely.schemas.conditions import CLEAN

# Each signal's column in `cases.csv`.
SIGNAL_COLUMNS = {
    "disagreement": "disagreement_near_prediction",
    "uncertainty": "uncertainty_near_prediction",
    "member_dice": "member_dice",
}
ALL_CONDITIONS = "all"
# What a signal should tell apart: corrupted from clean, and failed from good.
CORRUPTED, FAILED = "corrupted", "failed"


def case_signal(name: str, by_region: Array) -> Array:
    """From (..., region), the mean over the predicted regions; higher is more suspect.

    A prediction without any region is the most suspect of all.
    """
    values = 1 - by_region if name == "member_dice" else by_region
    counts = np.count_nonzero(~np.isnan(values), axis=-1)
    return np.where(counts > 0, np.nansum(values, axis=-1) / np.maximum(counts, 1), np.inf)


def sample_signals(cases: pd.DataFrame) -> pd.DataFrame:
    """A row for each sample and each predictor with maps: its mean Dice and its signals."""
    keys = ["predictor", "condition", "patient", "case", "missing"]
    columns = [*keys, "region", "dice", *SIGNAL_COLUMNS.values()]
    has_maps = cases["relevant_voxels"].notna().groupby(cases["predictor"]).transform("any")
    cases = cases.assign(missing=cases["status"].isin(NO_PREDICTION))
    cases = cases.loc[has_maps, columns].sort_values([*keys, "region"])
    samples = cases.groupby(keys, as_index=False)["dice"].mean()
    # Dice is undefined only where both masks are rightly empty.
    samples["dice"] = samples["dice"].fillna(1.0)
    for name, column in SIGNAL_COLUMNS.items():
        values = case_signal(
            name, cases[column].to_numpy(float).reshape(len(samples), -1 if len(samples) else 1)
        )
        offered = cases.loc[cases[column].notna(), "predictor"].unique()
        samples[name] = np.where(samples["predictor"].isin(offered), values, np.nan)
    return samples


def warning_table(cases: pd.DataFrame, failed_below: float) -> pd.DataFrame:
    rows = []
    for predictor, samples in sample_signals(cases).groupby("predictor"):
        for name in (name for name in SIGNAL_COLUMNS if samples[name].notna().all()):
            rows += [
                {"predictor": predictor, "condition": condition, "signal": name, "task": task}
                | _separation(chosen, name, positive, with_aurc=task == FAILED)
                for condition, task, chosen, positive in _tasks(samples, failed_below)
            ]
    return pd.DataFrame(rows)


def _tasks(samples: pd.DataFrame, limit: float) -> Iterator[tuple[str, str, pd.DataFrame, Mask]]:
    conditions = samples["condition"]
    several = [ALL_CONDITIONS] if conditions.nunique() > 1 else []
    for condition in (*conditions.unique(), *several):
        chosen = (conditions == condition) | (condition == ALL_CONDITIONS)
        yield condition, FAILED, samples[chosen], (samples.loc[chosen, "dice"] < limit).to_numpy()
        if condition != CLEAN.name:
            both = samples[chosen | (conditions == CLEAN.name)]
            yield condition, CORRUPTED, both, (both["condition"] != CLEAN.name).to_numpy()


def _separation(
    samples: pd.DataFrame, name: str, positive: Mask, *, with_aurc: bool
) -> dict[str, Any]:
    signal, patients = samples[name].to_numpy(), samples["patient"]
    # A missing prediction is ranked as badly as it can be.
    signal = np.where(samples["missing"], np.where(positive, -np.inf, np.inf), signal)
    levels = levels_of(signal, positive)
    row = {
        "n": len(samples),
        "patients": patients.nunique(),
        "positives": int(positive.sum()),
        "pairs": int(positive.sum()) * int((~positive).sum()),
        "fewest_patients": min(patients[side].nunique() for side in (positive, ~positive)),
        "auroc": auroc(levels),
    }
    risks = np.bincount(np.searchsorted(levels.values, signal), 1 - samples["dice"].to_numpy())
    by_risk = ErrorHistogram(levels.values, levels.voxels, risks)
    if with_aurc and (lost := int(samples["missing"].sum())):
        # It may have been a false alarm, so it counts among the good cases too.
        both = np.append(signal, [np.inf] * lost), np.append(positive, [False] * lost)
        row |= {"auroc": auroc(levels_of(*both)), "pairs": int(positive.sum() * (~both[1]).sum())}
    return row | {
        "aurc": aurc(by_risk) if with_aurc else math.nan,
        "aurc_random": float(risks.sum()) / len(samples) if with_aurc else math.nan,
    }


def fewest_for(false_alarms: float) -> int:
    """The patients that a split-conformal threshold needs for that bound."""
    return math.ceil(1 / Fraction(str(false_alarms))) - 1


def conformal_threshold(calibration: Sequence[float], false_alarms: float) -> float:
    """A new value like these is larger with a chance of at most `false_alarms`."""
    if len(calibration) < fewest_for(false_alarms):
        raise ValueError(f"{len(calibration)} values are too few for {false_alarms}")
    rank = math.ceil((len(calibration) + 1) * (1 - Fraction(str(false_alarms))))
    return sorted(calibration)[rank - 1]


def conformal_p(calibration: Sequence[float], value: float) -> float:
    return (1 + sum(each >= value for each in calibration)) / (len(calibration) + 1)


def calibration_values(
    samples: pd.DataFrame, name: str, failed_below: float
) -> Mapping[str, float]:
    """For each patient with a good clean case, the highest signal among those cases."""
    good = samples[(samples["condition"] == CLEAN.name) & (samples["dice"] >= failed_below)]
    good = good[~good["missing"]]
    return dict(good.groupby("patient")[name].max())
