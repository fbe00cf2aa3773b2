"""Ranking models by their mean Dice and HD95 in each region, and how stable that is."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from segrely.core.image.volume import Array
from segrely.schemas.metrics import direction

_METRICS = ("dice", "hd95")


def criteria_of(regions: Sequence[str]) -> list[tuple[str, str]]:
    return [(region, metric) for metric in _METRICS for region in regions]


def mean_ranks(means: Array) -> Array:
    """From (..., model, criterion), each model's mean rank. A criterion with a NaN is a tie."""
    losses = -means * np.repeat([*map(direction, _METRICS)], means.shape[-1] // len(_METRICS))
    # Rounded, so that equal models tie in whichever order their scores were added.
    losses = np.where(np.isnan(losses).any(axis=-2, keepdims=True), 0, losses.round(12))
    return np.asarray(stats.rankdata(losses, axis=-2).mean(axis=-1))


def ranks(means: Array) -> Array:
    """1 is best. Tied models share the better rank."""
    return np.asarray(stats.rankdata(mean_ranks(means).round(9), method="min", axis=-1), int)


def ranking(
    names: Sequence[str], means: Array, resampled: Array, regions: Sequence[str]
) -> list[dict[str, Any]]:
    """The best first. `resampled` is (draw, model, criterion), and may have no draws."""
    rows = []
    drawn = ranks(resampled) if len(resampled) else None
    for model, (name, rank) in enumerate(zip(names, ranks(means).tolist(), strict=True)):
        row = {"model": name, "rank": rank, "mean_rank": float(mean_ranks(means)[model])}
        row |= dict.fromkeys(("first_share", "rank_low", "rank_high"))
        if drawn is not None:
            low, high = np.quantile(drawn[:, model], (0.025, 0.975), method="inverted_cdf")
            row |= {"first_share": float(np.mean(drawn[:, model] == 1))}
            row |= {"rank_low": int(low), "rank_high": int(high)}
        for (region, metric), mean in zip(criteria_of(regions), means[model].tolist(), strict=True):
            row[f"{metric}_{region}"] = None if np.isnan(mean) else mean
        rows.append(row)
    return sorted(rows, key=lambda row: row["rank"])
