"""Random-effects estimates: DerSimonian and Laird's, with the modified Hartung-Knapp interval.

Arrays are (site, ...), so that many cells are estimated at once. NaN is a site that is lacking.
"""

import numpy as np
from scipy import stats

from segrely.core.image.volume import Array


def random_effects(estimates: Array, variances: Array) -> dict[str, Array]:
    """The interval needs two sites, and the prediction interval for a new site three."""
    with np.errstate(divide="ignore", invalid="ignore"):
        fit = _fit(estimates, variances)
        sites, mean, se, tau = fit["sites"], fit["mean"], fit["se"], fit["tau"]
        margin = stats.t.ppf(0.975, sites - 1) * se
        # Higgins, Thompson and Spiegelhalter's.
        spread = np.hypot(tau, se)
        reach = stats.t.ppf(0.975, sites - 2) * spread
        p = 2 * stats.t.sf(np.where(mean == 0, 0, np.abs(mean) / se), sites - 1)
        left_out = leave_one_out(estimates, variances)
    return {
        "mean": mean,
        "low": mean - margin,
        "high": mean + margin,
        "p": p,
        "tau": tau,
        "i2": fit["i2"],
        "prediction_low": mean - reach,
        "prediction_high": mean + reach,
        "leave_one_out_low": np.fmin.reduce(left_out),
        "leave_one_out_high": np.fmax.reduce(left_out),
    }


def leave_one_out(estimates: Array, variances: Array) -> Array:
    """For each site that has a value, the estimate without it."""
    means = np.full(estimates.shape, np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        for site in range(len(estimates)):
            others = np.delete(estimates, site, axis=0), np.delete(variances, site, axis=0)
            means[site] = _fit(*others, mean_only=True)["mean"]
    return np.where(np.isnan(estimates + variances), np.nan, means)


def _fit(estimates: Array, variances: Array, *, mean_only: bool = False) -> dict[str, Array]:
    present = ~np.isnan(estimates + variances)
    sites = present.sum(axis=0)
    values, variances = np.where(present, estimates, 0), np.where(present, variances, np.inf)
    weights = 1 / variances
    total = weights.sum(axis=0)
    q = (weights * (values - (weights * values).sum(axis=0) / total) ** 2).sum(axis=0)
    excess = np.maximum(q - (sites - 1), 0)
    tau_squared = np.where(sites > 1, excess / (total - (weights**2).sum(axis=0) / total), 0)
    weights = 1 / (variances + tau_squared)
    total = weights.sum(axis=0)
    mean = (weights * values).sum(axis=0) / total
    if mean_only:
        return {"mean": mean}
    factor = (weights * (values - mean) ** 2).sum(axis=0) / (sites - 1)
    return {
        "sites": sites,
        "mean": mean,
        # Sites that happen to agree must not make the mean surer than their own errors allow.
        "se": np.sqrt(np.maximum(factor, 1) / total),
        "tau": np.where(sites > 1, np.sqrt(tau_squared), np.nan),
        "i2": np.where(sites > 1, np.where(excess > 0, excess / q, 0), np.nan),
    }
