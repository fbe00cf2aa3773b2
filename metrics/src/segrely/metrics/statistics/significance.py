"""Paired tests, and corrections for making many."""

import math

import numpy as np
from scipy import stats

from segrely.core.image.volume import Array

# scipy's own limits, fixed here so that a new default of theirs cannot change a published p.
MOST_FOR_EXACT, MOST_FOR_EXACT_WITH_TIES = 50, 13


def wilcoxon_p(differences: Array) -> float:
    """Two-sided, zeros dropped; 1 if all are zero, NaN if there are no pairs."""
    if not differences.size:
        return math.nan
    nonzero = differences[differences != 0]
    has_ties = np.unique(np.abs(nonzero)).size < nonzero.size
    if nonzero.size > (MOST_FOR_EXACT_WITH_TIES if has_ties else MOST_FOR_EXACT):
        return float(stats.wilcoxon(nonzero, method="asymptotic", correction=False).pvalue)
    # Count all patterns of signs. scipy's permutation method does the same in seconds per test.
    doubled_ranks = (2 * stats.rankdata(np.abs(nonzero))).astype(int)
    chances = np.ones(1)
    for rank in doubled_ranks:
        chances = (np.pad(chances, (rank, 0)) + np.pad(chances, (0, rank))) / 2
    smaller_sum = min(doubled_ranks[nonzero > 0].sum(), doubled_ranks[nonzero < 0].sum())
    return min(2 * float(chances[: smaller_sum + 1].sum()), 1.0)


def holm(p_values: Array) -> Array:
    """Adjusted p-values, for each family along the last axis. A NaN is no test, and stays NaN."""
    tests = np.count_nonzero(~np.isnan(p_values), axis=-1, keepdims=True)
    order, adjusted = np.argsort(p_values, axis=-1), np.empty(p_values.shape)
    stepped = np.take_along_axis(p_values, order, -1) * (tests - np.arange(p_values.shape[-1]))
    np.put_along_axis(adjusted, order, np.maximum.accumulate(stepped, axis=-1), -1)
    return adjusted.clip(max=1)


def benjamini_hochberg(p_values: Array) -> Array:
    """Adjusted for the false discovery rate. A NaN is no test, and stays NaN."""
    tested, adjusted = ~np.isnan(p_values), np.full(p_values.shape, np.nan)
    adjusted[tested] = stats.false_discovery_control(p_values[tested])
    return adjusted


def sign_test_p(wins: Array, losses: Array) -> Array:
    """Exact and two-sided; 1 where all are ties."""
    tail: Array = stats.binom.cdf(np.minimum(wins, losses), wins + losses, 0.5)
    return (2 * tail).clip(max=1)
