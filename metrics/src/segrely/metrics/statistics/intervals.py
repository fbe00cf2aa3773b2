"""95% intervals of a mean that need no resampling.

Gaffke's holds for any independent values within known bounds, however few or skewed. The others
use moments alone, and so tell nothing more about a patient than those do. Where a function takes
`Fields`, each is an array over cells, and NaN gives NaN.
"""

from collections.abc import Mapping

import numpy as np
from scipy import special

from segrely.core.image.volume import Array

Fields = Mapping[str, Array]
Ends = tuple[Array, Array]
TAIL = 0.025
# Fisher's z of a rank correlation varies this much more than that of Pearson's.
RANK_VARIANCE = 1.06


def gaffke_ends(values: Array) -> Ends:
    """For (cell, patient) values from 0 to 1. On zeros and ones it is Clopper and Pearson's."""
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
    """`sd` is that of the patients' values, which lie from 0 to `largest`."""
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
    """From `patients`, `mean` and `se`: Gaffke's, or Student's where `largest` is NaN."""
    patients, mean, se = fields["patients"], fields["mean"], fields["se"]
    margin = student_factor(patients - 1) * se
    low, high = gaffke_ends_by_moments(patients, mean, se * np.sqrt(patients), largest)
    is_free = np.isnan(largest)
    return np.where(is_free, mean - margin, low), np.where(is_free, mean + margin, high)


def usual_ends(fields: Fields, largest: Array) -> Ends:
    """Student's, from `patients`, `mean` and `se`, and cut to the range of a bounded score."""
    (low, high), is_free = mean_ends(fields, np.array(np.nan)), np.isnan(largest)
    least, most = (
        np.where(is_free, -np.inf, 0),
        np.where(is_free, np.inf, np.fmax(largest, fields["mean"])),
    )
    return np.maximum(low, least), np.minimum(high, most)


def share_ends(count: Array, total: Array) -> Ends:
    """Clopper and Pearson's, which holds at any size."""
    low = np.where(count == 0, 0, special.betaincinv(count, total - count + 1, TAIL))
    return low, np.where(count == total, 1, special.betaincinv(count + 1, total - count, 1 - TAIL))


def rise_ends(fields: Fields) -> Ends:
    """In percent, by the delta method on the logarithm of `mean` / `clean_mean`."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        above, below = fields["mean"], fields["clean_mean"]
        variance = variance_of_difference(fields, 1 / above, 1 / below)
        factor = np.exp(student_factor(fields["patients"] - 1) * np.sqrt(variance))
        return 100 * (above / below / factor - 1), 100 * (above / below * factor - 1)


def variance_of_difference(fields: Fields, first: Array, second: Array) -> Array:
    """Of `first` × `mean` − `second` × `clean_mean`."""
    parts = (first * fields["se"]) ** 2 + (second * fields["clean_se"]) ** 2
    return np.asarray(np.maximum(parts - 2 * first * second * fields["covariance"], 0))


def correlation_ends(fields: Fields) -> Ends:
    """From `rho`, `n` and `controls`, by Fisher's z."""
    with np.errstate(divide="ignore", invalid="ignore"):
        z, freedom = np.arctanh(fields["rho"]), fields["n"] - 3 - fields["controls"]
        margin = special.ndtri(1 - TAIL) * np.sqrt(RANK_VARIANCE / freedom)
    return np.tanh(z - margin), np.tanh(z + margin)


def student_factor(freedom: Array) -> Array:
    return np.asarray(special.stdtrit(freedom, 1 - TAIL))
