"""95% intervals: from bounds or moments, by the percentile bootstrap, and by random effects.

Those from moments tell nothing more about a patient than the moments do. Where a function takes
`Fields`, each is an array over cells, and NaN gives NaN.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np
from scipy import special, stats

from segrely.core.image.volume import Array
from segrely.core.runtime.seeds import random_stream

Fields = Mapping[str, Array]
Ends = tuple[Array, Array]
TAIL = 0.025
# Fisher's z of a rank correlation varies this much more than that of Pearson's.
RANK_VARIANCE = 1.06
DRAWS = 10_000
Interval = tuple[float, float]
# Values, and the patient of each.
Sample = tuple[Array, Array]
_UNDEFINED = (math.nan, math.nan)
_COUNTS_AT_ONCE = 250_000
_MOST_PATIENTS_KEPT = 300


def gaffke_ends(values: Array) -> Ends:
    """Gaffke's interval of the mean, for (cell, patient) values from 0 to 1.

    It holds however few or skewed they are. On zeros and ones it is Clopper and Pearson's.
    """
    ranked = np.sort(values, axis=1)
    return _gaffke_low(ranked), 1 - _gaffke_low(1 - ranked)


def _gaffke_low(values: Array) -> Array:
    """The quantile of the mean of these values and a 0, under Dirichlet(1, ..., 1) weights.

    It is found by Lugannani and Rice's saddlepoint formula, which errs less than 10,000 draws
    would. Tilting the weights by 1 / (value + shift) moves the mean down as the shift shrinks.
    """
    scale = np.maximum(values.max(axis=1), 1e-300)
    values = np.pad(values / scale[:, None], ((0, 0), (1, 0)))
    low, high = np.full((len(values), 1), -30.0), np.full((len(values), 1), 5.0)
    for _ in range(30):
        shifted = values + (shift := np.exp(middle := (low + high) / 2))
        mean = 1 / (1 / shifted).mean(axis=1, keepdims=True)
        with np.errstate(divide="ignore", invalid="ignore"):
            w = np.sqrt(2 * np.log(shifted / mean).sum(axis=1, keepdims=True))
            u = np.sqrt(((1 - mean / shifted) ** 2).sum(axis=1, keepdims=True))
            tail = special.ndtr(-w) + np.exp(-w * w / 2) / np.sqrt(2 * np.pi) * (1 / u - 1 / w)
        low, high = np.where(tail < TAIL, middle, low), np.where(tail < TAIL, high, middle)
    return np.where(values.any(axis=1), (mean - shift)[:, 0] * scale, 0.0)


def gaffke_ends_by_moments(patients: Array, mean: Array, sd: Array, largest: Array) -> Ends:
    """Gaffke's interval from moments. `sd` is of the patients' values, from 0 to `largest`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        variance = sd**2 * (patients - 1) / patients
        largest = np.maximum(largest, mean)  # A distance passes its bound on a very large grid.
        mean, variance = (mean / largest).clip(0, 1), variance / largest**2
        low, high = _beta_low(patients, mean, variance), 1 - _beta_low(patients, 1 - mean, variance)
    return low * largest, high * largest


def _beta_low(n: Array, mean: Array, variance: Array) -> Array:
    """The Beta distribution with the mean and variance of `_gaffke_low`'s."""
    m = mean * n / (n + 1)
    v = np.minimum((variance + mean**2) * n / (n + 1) - m**2, m * (1 - m))
    c = m * (1 - m) * (n + 2) / v - 1
    return np.asarray(np.where(v <= 0, m, special.betaincinv(m * c, (1 - m) * c, TAIL)))


def mean_ends(fields: Fields, largest: Array) -> Ends:
    """The interval from `patients`, `mean` and `se`: Gaffke's, or Student's without a `largest`."""
    patients, mean, se = fields["patients"], fields["mean"], fields["se"]
    margin = student_factor(patients - 1) * se
    low, high = gaffke_ends_by_moments(patients, mean, se * np.sqrt(patients), largest)
    is_free = np.isnan(largest)
    return np.where(is_free, mean - margin, low), np.where(is_free, mean + margin, high)


def usual_ends(fields: Fields, largest: Array) -> Ends:
    """Student's interval, from `patients`, `mean` and `se`, cut to the range of a bounded score."""
    (low, high), is_free = mean_ends(fields, np.array(np.nan)), np.isnan(largest)
    least = np.where(is_free, -np.inf, 0)
    most = np.where(is_free, np.inf, np.fmax(largest, fields["mean"]))
    return np.maximum(low, least), np.minimum(high, most)


def share_ends(count: Array, total: Array) -> Ends:
    """Clopper and Pearson's interval of a share, which holds at any size."""
    low = np.where(count == 0, 0, special.betaincinv(count, total - count + 1, TAIL))
    return low, np.where(count == total, 1, special.betaincinv(count + 1, total - count, 1 - TAIL))


def rise_ends(fields: Fields) -> Ends:
    """The interval of a rise in percent, by the delta method on log(`mean` / `clean_mean`)."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        above, below = fields["mean"], fields["clean_mean"]
        variance = variance_of_difference(fields, 1 / above, 1 / below)
        factor = np.exp(student_factor(fields["patients"] - 1) * np.sqrt(variance))
        return 100 * (above / below / factor - 1), 100 * (above / below * factor - 1)


def variance_of_difference(fields: Fields, first: Array, second: Array) -> Array:
    """The variance of `first` × `mean` − `second` × `clean_mean`."""
    parts = (first * fields["se"]) ** 2 + (second * fields["clean_se"]) ** 2
    return np.asarray(np.maximum(parts - 2 * first * second * fields["covariance"], 0))


def correlation_ends(fields: Fields) -> Ends:
    """The interval of a rank correlation, from `rho`, `n` and `controls`, by Fisher's z."""
    with np.errstate(divide="ignore", invalid="ignore"):
        z, freedom = np.arctanh(fields["rho"]), fields["n"] - 3 - fields["controls"]
        margin = special.ndtri(1 - TAIL) * np.sqrt(RANK_VARIANCE / freedom)
    return np.tanh(z - margin), np.tanh(z + margin)


def student_factor(freedom: Array) -> Array:
    """How many standard errors make half of Student's interval."""
    return np.asarray(special.stdtrit(freedom, 1 - TAIL))


def resampled_means(columns: Sequence[Array], patients: Array) -> Array:
    """The (column, draw) means of resampled patients, without NaN. Under two have no draws."""
    table = _patient_totals(columns, patients)[1]
    if len(table) < 2:
        return np.empty((len(columns), 0))
    sums, counts = np.split(_exact_products(table.T), 2)
    return np.asarray(np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0))


def median_interval(values: Array, patients: Array) -> Interval:
    """The bootstrap interval of the median. A patient is drawn with all of their values."""
    count = np.unique(patients).size
    if count < 2:
        return _UNDEFINED
    ranked = np.sort(values)
    if ranked[0] == ranked[-1]:
        return float(ranked[0]), float(ranked[0])
    if count == values.size:
        places, ends = _middle_places(count)
        medians = ranked[places].mean(axis=0)
        order = np.argsort(medians)
        low, high = medians[order][np.searchsorted(np.cumsum(ends[order]), (0.025, 0.975))]
        return float(low), float(high)
    index, _ = _patient_totals([values], patients)
    times_drawn = _times_drawn(count)
    size = np.einsum("p,pd->d", np.bincount(index).astype(np.int32), times_drawn)
    # Walk up the sorted values, counting for each draw those that lie before its middle.
    middle = np.stack([(size + 1) // 2, size // 2 + 1])
    seen, position = np.zeros_like(size), np.zeros_like(middle)
    for patient in index[np.argsort(values)]:
        seen += times_drawn[patient]
        position += seen < middle
    return central_interval(ranked[position].mean(axis=0))


@lru_cache(maxsize=256)
def _middle_places(count: int) -> tuple[Array, Array]:
    """The ranks that a resample's middle two values have, and the share of draws with each pair.

    They are order statistics of uniform numbers, so no resample has to be made.
    """
    random, rank = random_stream(0, "bootstrap medians"), (count + 1) // 2
    lower = random.beta(rank, count - rank + 1, DRAWS)
    upper = lower if count % 2 else lower + (1 - lower) * random.beta(1, count - rank, DRAWS)
    drawn = np.minimum(np.stack([lower, upper]) * count, count - 1).astype(np.intp)
    places, times = np.unique(drawn, axis=1, return_counts=True)
    return places, times / DRAWS


def _exact_products(rows: Array) -> Array:
    """Rounded first to some 40 bits, so that BLAS adds exactly, with any number of threads."""
    size = rows.shape[1]
    exponents = np.frexp(np.abs(rows).max(axis=1, keepdims=True))[1] + size.bit_length() - 53
    whole = np.rint(np.ldexp(rows, -exponents))
    products = np.empty((len(rows), DRAWS))
    # A large cohort's counts would outweigh its table of scores, so they are not kept.
    for draws, counts in _kept_draws(size) if size <= _MOST_PATIENTS_KEPT else _draws(size):
        products[:, draws] = whole @ counts.astype(np.float64)
    products *= np.ldexp(1.0, exponents)
    return products


def _patient_totals(columns: Sequence[Array], patients: Array) -> tuple[Array, Array]:
    """Each value's patient, and per patient each column's sum and then each column's count."""
    # Patients are numbered by their values, so that no draw depends on their names.
    _, index = np.unique(patients, return_inverse=True)
    parts = [np.where(np.isnan(c), 0, c) for c in columns] + [~np.isnan(c) for c in columns]
    totals = np.column_stack([np.bincount(index, part) for part in parts])
    order = np.lexsort(totals.T[::-1])
    return np.argsort(order)[index], totals[order]


@lru_cache(maxsize=1)
def _times_drawn(patients: int) -> Array:
    """(patient, draw): how often each patient is in each resample."""
    return np.hstack([counts for _, counts in _draws(patients)])


@lru_cache(maxsize=4)
def _kept_draws(patients: int) -> list[tuple[slice, Array]]:
    return list(_draws(patients))


def _draws(patients: int) -> Iterator[tuple[slice, Array]]:
    random, at_once = random_stream(0, "bootstrap"), max(_COUNTS_AT_ONCE // patients, 1)
    for first in range(0, DRAWS, at_once):
        draws = min(at_once, DRAWS - first)
        drawn = random.randint(patients, size=(draws, patients), dtype=np.int32)
        places = drawn + patients * np.arange(draws)[:, None]
        found = np.bincount(places.ravel(), minlength=draws * patients)
        counts = found.reshape(draws, patients).T.astype(np.uint8, order="C")
        yield slice(first, first + draws), counts


def central_interval(estimates: Array) -> Interval:
    """The central 95% of the estimates that are not NaN."""
    if not (estimates := estimates[~np.isnan(estimates)]).size:
        return _UNDEFINED
    places = np.array([0.025, 0.975]) * (estimates.size - 1)
    low, high = np.interp(places, np.arange(estimates.size), np.sort(estimates))
    return float(low), float(high)


def random_effects(estimates: Array, variances: Array) -> dict[str, Array]:
    """DerSimonian and Laird's estimate, with the modified Hartung-Knapp interval.

    Arrays are (site, ...), and NaN where a site is lacking. The interval needs two sites, and the
    prediction interval for a new site three.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        fit = _random_effects_fit(estimates, variances)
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
            means[site] = _random_effects_fit(*others, mean_only=True)["mean"]
    return np.where(np.isnan(estimates + variances), np.nan, means)


def _random_effects_fit(
    estimates: Array, variances: Array, *, mean_only: bool = False
) -> dict[str, Array]:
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
