"""Tests that rest on ranks, corrections for making many, and the ranking of models."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import stats

from segrely.core.image.volume import Array
from segrely.core.runtime.seeds import random_stream
from segrely.schemas.results.metrics import direction

# scipy's own limits, fixed here so that a new default of theirs cannot change a published p.
_MOST_FOR_EXACT, _MOST_FOR_EXACT_WITH_TIES = 50, 13
_NULL_DRAWS = 200_000
_RANKED_BY = ("dice", "hd95")


def wilcoxon_p(differences: Array) -> float:
    """Wilcoxon's two-sided p, with zeros dropped: 1 if all are zero, and NaN without pairs."""
    if not differences.size:
        return math.nan
    nonzero = differences[differences != 0]
    has_ties = np.unique(np.abs(nonzero)).size < nonzero.size
    if nonzero.size > (_MOST_FOR_EXACT_WITH_TIES if has_ties else _MOST_FOR_EXACT):
        return float(stats.wilcoxon(nonzero, method="asymptotic", correction=False).pvalue)
    # Count all patterns of signs. scipy's permutation method does the same in seconds per test.
    doubled_ranks = (2 * stats.rankdata(np.abs(nonzero))).astype(int)
    chances = np.ones(1)
    for rank in doubled_ranks:
        chances = (np.pad(chances, (rank, 0)) + np.pad(chances, (0, rank))) / 2
    smaller_sum = min(doubled_ranks[nonzero > 0].sum(), doubled_ranks[nonzero < 0].sum())
    return min(2 * float(chances[: smaller_sum + 1].sum()), 1.0)


def holm(p_values: Array) -> Array:
    """Holm's p-values, for each family along the last axis. A NaN is no test, and stays NaN."""
    tests = np.count_nonzero(~np.isnan(p_values), axis=-1, keepdims=True)
    order, adjusted = np.argsort(p_values, axis=-1), np.empty(p_values.shape)
    stepped = np.take_along_axis(p_values, order, -1) * (tests - np.arange(p_values.shape[-1]))
    np.put_along_axis(adjusted, order, np.maximum.accumulate(stepped, axis=-1), -1)
    return adjusted.clip(max=1)


def benjamini_hochberg(p_values: Array) -> Array:
    """The p-values, adjusted for the false discovery rate. A NaN is no test, and stays NaN."""
    tested, adjusted = ~np.isnan(p_values), np.full(p_values.shape, np.nan)
    adjusted[tested] = stats.false_discovery_control(p_values[tested])
    return adjusted


def sign_test_p(wins: Array, losses: Array) -> Array:
    """The sign test's exact, two-sided p, which is 1 where all are ties."""
    tail: Array = stats.binom.cdf(np.minimum(wins, losses), wins + losses, 0.5)
    return (2 * tail).clip(max=1)


@dataclass(frozen=True)
class Precedence:
    """The outcome of `precedence_test`."""

    p: float
    # The least p that so many values could give.
    least_p: float


def precedence_test(cuts: Mapping[int, float], earlier: int, values: Sequence[float]) -> Precedence:
    """Test whether new values are lower than the `earlier` ones, of which only `cuts` remain.

    Those are by rank from 1, and may be infinite. If all are exchangeable, the counts between them
    follow a Dirichlet-multinomial law, whatever the values' distribution and however few they are.

    The statistic counts the pairs of a cut and a new value above it. A tie counts against the
    finding, so ties only lower the rate of false alarms.
    """
    ranks, new = tuple(sorted(cuts)), np.array(values, float)[:, None]
    edges = np.array([cuts[rank] for rank in ranks])
    null = _null_counts(ranks, earlier, len(values))

    def p_of(as_extreme: Array) -> float:
        return (1 + int(as_extreme.sum())) / (1 + _NULL_DRAWS)

    return Precedence(p_of(null[: (new >= edges).sum() + 1]), p_of(null[:1]))


@lru_cache(maxsize=8)
def _null_counts(ranks: tuple[int, ...], earlier: int, count: int) -> Array:
    """How often each value of the statistic comes up in seeded draws from its law."""
    random = random_stream(0, "precedence")
    above, total = np.full(_NULL_DRAWS, count), np.zeros(_NULL_DRAWS, int)
    for before, rank in zip((0, *ranks), ranks, strict=False):
        above = random.binomial(above, random.beta(earlier + 1 - rank, rank - before, _NULL_DRAWS))
        total += above
    return np.bincount(total, minlength=count * len(ranks) + 1)


def criteria_of(regions: Sequence[str]) -> list[tuple[str, str]]:
    """The regions and metrics by whose means models are ranked."""
    return [(region, metric) for metric in _RANKED_BY for region in regions]


def _mean_ranks(means: Array) -> Array:
    """From (..., model, criterion), each model's mean rank. A criterion with a NaN is a tie."""
    losses = -means * np.repeat([*map(direction, _RANKED_BY)], means.shape[-1] // len(_RANKED_BY))
    # Rounded, so that equal models tie in whichever order their scores were added.
    losses = np.where(np.isnan(losses).any(axis=-2, keepdims=True), 0, losses.round(12))
    return np.asarray(stats.rankdata(losses, axis=-2).mean(axis=-1))


def ranks(means: Array) -> Array:
    """Each model's rank, where 1 is best. Tied models share the better one."""
    return np.asarray(stats.rankdata(_mean_ranks(means).round(9), method="min", axis=-1), int)


def ranking(
    names: Sequence[str], means: Array, resampled: Array, regions: Sequence[str]
) -> list[dict[str, Any]]:
    """A row for each model, the best first. `resampled` is (draw, model, criterion), or empty."""
    rows = []
    drawn = ranks(resampled) if len(resampled) else None
    for model, (name, rank) in enumerate(zip(names, ranks(means).tolist(), strict=True)):
        row = {"model": name, "rank": rank, "mean_rank": float(_mean_ranks(means)[model])}
        row |= dict.fromkeys(("first_share", "rank_low", "rank_high"))
        if drawn is not None:
            low, high = np.quantile(drawn[:, model], (0.025, 0.975), method="inverted_cdf")
            row |= {"first_share": float(np.mean(drawn[:, model] == 1))}
            row |= {"rank_low": int(low), "rank_high": int(high)}
        for (region, metric), mean in zip(criteria_of(regions), means[model].tolist(), strict=True):
            row[f"{metric}_{region}"] = None if np.isnan(mean) else mean
        rows.append(row)
    return sorted(rows, key=lambda row: row["rank"])
