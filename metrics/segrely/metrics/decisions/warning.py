"""A warning for a whole case from its prediction alone: its signals, and when they flag it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array, Mask
from segrely.core.task.unlabelled import UNLABELLED
from segrely.metrics.scores.reliability import ErrorHistogram, aurc, auroc, levels_of
from segrely.metrics.scores.segmentation import NO_PREDICTION
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results.calibration import Cut, SignalSummary, Threshold

# Each signal's column in `cases.csv`. The first that is on offer is the one to flag by.
SIGNAL_COLUMNS = {
    "disagreement": "disagreement_near_prediction",
    "uncertainty": "uncertainty_near_prediction",
    "member_dice": "member_dice",
}
ALL_CONDITIONS = "all"
# What a signal should tell apart: corrupted from clean, and failed from good.
CORRUPTED, FAILED = "corrupted", "failed"
# Few, since each threshold and cut is one patient's value.
FALSE_ALARMS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
_CUT_SHARES = (0.1, 0.25, 0.5, 0.75, 0.9)


def case_signal(name: str, by_region: Array) -> Array:
    """Average a signal of (..., region) over the predicted regions. Higher is more suspect.

    A prediction without any region is the most suspect of all.
    """
    values = 1 - by_region if name == "member_dice" else by_region
    counts = np.count_nonzero(~np.isnan(values), axis=-1)
    return np.where(counts > 0, np.nansum(values, axis=-1) / np.maximum(counts, 1), np.inf)


def sample_signals(cases: pd.DataFrame) -> pd.DataFrame:
    """A row for each sample and each predictor with maps: its mean Dice and its signals.

    A case with an unlabelled region has none, since a new case's signals are over all regions.
    """
    if (is_unlabelled := cases["status"] == UNLABELLED).any():
        cases = cases[~cases["case"].isin(cases.loc[is_unlabelled, "case"])]
    keys = ["predictor", "condition", "patient", "case", "missing"]
    columns = [*keys, "region", "dice", *SIGNAL_COLUMNS.values()]
    has_maps = cases["relevant_voxels"].notna().groupby(cases["predictor"]).transform("any")
    cases = cases.assign(missing=cases["status"].isin(NO_PREDICTION))
    cases = cases.loc[has_maps, columns].sort_values([*keys, "region"])
    samples = cases.groupby(keys, as_index=False)["dice"].mean()
    # Dice is undefined only where both masks are rightly empty.
    samples["dice"] = samples["dice"].fillna(1.0)
    for name, column in SIGNAL_COLUMNS.items():
        by_region = cases[column].to_numpy(float).reshape(len(samples), -1 if len(samples) else 1)
        offered = cases.loc[cases[column].notna(), "predictor"].unique()
        is_offered = samples["predictor"].isin(offered)
        samples[name] = np.where(is_offered, case_signal(name, by_region), np.nan)
    return samples


def warning_table(cases: pd.DataFrame, failed_below: float) -> pd.DataFrame:
    """How well each signal tells failed from good samples, and corrupted from clean."""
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
    if with_aurc and (missing := int(samples["missing"].sum())):
        # It may have been a false alarm, so it counts among the good cases too.
        both = np.append(signal, [np.inf] * missing), np.append(positive, [False] * missing)
        row |= {"auroc": auroc(levels_of(*both)), "pairs": int(positive.sum() * (~both[1]).sum())}
    return row | {
        "aurc": aurc(by_risk) if with_aurc else math.nan,
        "aurc_random": float(risks.sum()) / len(samples) if with_aurc else math.nan,
    }


def fewest_for(false_alarms: float) -> int:
    """The patients that a split-conformal threshold needs for that bound."""
    return math.ceil(1 / Fraction(str(false_alarms))) - 1


def rank_of(count: int, alpha: float) -> int:
    """The rank, from 1, of the split-conformal quantile among `count` scores."""
    return math.ceil((count + 1) * (1 - Fraction(str(alpha))))


def quantile(scores: Sequence[float] | Array, alpha: float) -> float:
    """Find the split-conformal quantile, which a new score passes with a chance of at most `alpha`.

    There is one score for each patient. Where they are too few, it is infinite.

    >>> quantile(range(1, 21), 0.1)
    19.0
    """
    return float([*sorted(scores), math.inf][rank_of(len(scores), alpha) - 1])


@dataclass(frozen=True)
class FlagRule:
    """When a case is flagged for review, and the good patients that this rests on."""

    threshold: float
    patients: int
    p_of: Callable[[float], float]

    def flags(self, signal: float) -> bool:
        """Whether a case with this signal is flagged."""
        return signal > self.threshold


def rule_of_values(good: Sequence[float], false_alarms: float) -> FlagRule:
    """The rule from each good patient's signal, with the conformal p-value."""
    if len(good) < fewest_for(false_alarms):
        raise ValueError(f"{len(good)} values are too few for {false_alarms}")

    def p_of(value: float) -> float:
        return (1 + sum(each >= value for each in good)) / (len(good) + 1)

    return FlagRule(quantile(good, false_alarms), len(good), p_of)


def rule_of_summary(summary: SignalSummary, false_alarms: float) -> FlagRule | None:
    """The rule from a calibration's few thresholds, or None if it has none for this rate."""

    def lowest_rate(value: float) -> float:
        return min((t.false_alarms for t in summary.thresholds if value > t.value), default=1.0)

    threshold = threshold_at(summary.thresholds, false_alarms)
    return None if threshold is None else FlagRule(threshold, summary.good_patients, lowest_rate)


def threshold_at(thresholds: Sequence[Threshold], false_alarms: float) -> float | None:
    """The threshold that was fitted for this rate, if one was."""
    return next((each.value for each in thresholds if each.false_alarms == false_alarms), None)


def good_signals(samples: pd.DataFrame, name: str, good_dice: float) -> list[float]:
    """For each patient with a good clean case, the highest signal among those cases."""
    good = samples[(samples["condition"] == CLEAN.name) & (samples["dice"] >= good_dice)]
    return list(good[~good["missing"]].groupby("patient")[name].max())


def signal_summaries(
    samples: pd.DataFrame, good_dice: float, alpha: float
) -> dict[str, SignalSummary]:
    """What a calibration keeps of each signal, from the rows of `sample_signals`."""
    clean, summaries = samples[(samples["condition"] == CLEAN.name) & ~samples["missing"]], {}
    for name in (name for name in SIGNAL_COLUMNS if len(clean) and clean[name].notna().all()):
        good = good_signals(clean, name, good_dice)
        limits = (Threshold(rate, quantile(good, rate)) for rate in sorted({*FALSE_ALARMS, alpha}))
        thresholds = tuple(each for each in limits if math.isfinite(each.value))
        everyone = clean.groupby("patient")[name].max().tolist()
        summaries[name] = SignalSummary(len(good), thresholds, len(everyone), cuts_of(everyone))
    return summaries


def cuts_of(values: Sequence[float]) -> tuple[Cut, ...]:
    """The few order statistics that a calibration keeps of its patients' values."""
    ascending = [float(value) if math.isfinite(value) else None for value in sorted(values)]
    ranks = {math.ceil(share * len(values)) for share in _CUT_SHARES}
    return tuple(Cut(rank, ascending[rank - 1]) for rank in sorted(ranks - {0}))
