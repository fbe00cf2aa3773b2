"""The generalisation gap: target minus source Dice, where a region that both lack is unscored."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from segrely.core.image.volume import Array
from segrely.core.runtime.seeds import random_stream
from segrely.metrics.statistics.intervals import central_interval, resampled_means
from segrely.metrics.summaries.describe import SMALL_COHORT

METRIC = "dice_unless_both_empty"
REGION_MEAN = "mean"

Gap = dict[str, dict[str, Any]]
# By region and for `REGION_MEAN`: `n`, `patients`, `mean` and `se`.
Moments = Mapping[str, Mapping[str, float]]


def gap_of_cases(
    source: pd.DataFrame, target: pd.DataFrame, regions: Sequence[str], *, is_paired: bool = False
) -> Gap:
    """The gap between cases of one predictor and condition, resampling each side's patients.

    With `is_paired` the sides share patients, who are then drawn for both at once.
    """
    paired = _paired_draws(source, target, regions) if is_paired else None
    (before, drawn_before), (after, drawn_after) = _side(source, regions), _side(target, regions)
    gap = {}
    for index, region in enumerate((*regions, REGION_MEAN)):
        differences = np.empty(0)
        if min(before[region]["patients"], after[region]["patients"]) > 1:
            # Sides of one size would otherwise share their draws.
            differences = random_stream(0, "gap").permutation(drawn_after[index])
            differences = differences - drawn_before[index] if paired is None else paired[index]
        gap[region] = _row(before[region], after[region], *central_interval(differences))
    return gap


def gap_of_moments(source: Moments, target: Moments) -> Gap:
    """The gap between two sides' aggregates, with Welch's interval."""
    gap = {}
    for region in source:
        sides = source[region], target[region]
        margin = _welch_margin([s["se"] ** 2 for s in sides], [s["patients"] for s in sides])
        difference = sides[1]["mean"] - sides[0]["mean"]
        gap[region] = _row(*sides, difference - margin, difference + margin)
    return gap


def _welch_margin(variances: list[float], patients: list[float]) -> float:
    """Half the 95% interval of a sum or difference of independent means."""
    total = sum(variances)
    if not total > 0 or min(patients) < 2:
        return 0.0 if total == 0 else math.nan
    freedom = total**2 / sum(v**2 / (n - 1) for v, n in zip(variances, patients, strict=True))
    return float(stats.t.ppf(0.975, freedom) * math.sqrt(total))


def _paired_draws(source: pd.DataFrame, target: pd.DataFrame, regions: Sequence[str]) -> Array:
    """(region, draw): the gap, where one draw of all patients serves both sides."""
    both = pd.concat([_dice_by_case(each, regions) for each in (source, target)], axis=1)
    drawn = resampled_means(list(both.to_numpy(float).T), both.index.codes[0])
    gaps = drawn[len(regions) :] - drawn[: len(regions)]
    return np.vstack([gaps, gaps.mean(axis=0)])


def _dice_by_case(cases: pd.DataFrame, regions: Sequence[str]) -> pd.DataFrame:
    dice = cases["dice"].where(cases["status"] != "both_empty")
    wide = cases.assign(dice=dice).pivot(index=["patient", "case"], columns="region", values="dice")
    return wide.reindex(columns=list(regions))


def _side(cases: pd.DataFrame, regions: Sequence[str]) -> tuple[Moments, Array]:
    wide = _dice_by_case(cases, regions)
    moments = {name: {"n": wide[name].count(), "mean": wide[name].mean()} for name in regions}
    moments[REGION_MEAN] = {"n": len(wide), "mean": wide.mean().mean(skipna=False)}
    for region, found in moments.items():
        scored = wide if region == REGION_MEAN else wide[region].dropna()
        found["patients"] = scored.index.get_level_values("patient").nunique()
    drawn = resampled_means([wide[r].to_numpy(float) for r in regions], wide.index.codes[0])
    return moments, np.vstack([drawn, drawn.mean(axis=0)])


def _row(
    source: Mapping[str, float], target: Mapping[str, float], low: float, high: float
) -> dict[str, Any]:
    return {
        **{"source_n": int(source["n"]), "source": float(source["mean"])},
        **{"target_n": int(target["n"]), "target": float(target["mean"])},
        **{"gap": float(target["mean"] - source["mean"]), "gap_low": low, "gap_high": high},
        "rough": not min(source["patients"], target["patients"]) >= SMALL_COHORT,
    }
