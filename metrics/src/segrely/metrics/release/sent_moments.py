"""The moments of one cell, as they may leave. Values are (region, case), and NaN where none is."""

import math

import numpy as np

from segrely.core.image.volume import Array, Mask
from segrely.metrics.release.near_duplicates import Patients
from segrely.metrics.statistics.verdicts import NOTABLE_RISE_PERCENT
from segrely.metrics.summaries.describe import error_parts

# A few patients with repeat scans count as lying this many variances from the mean, or that and a
# multiple of the step. So only an outlier among them shows, and no standard error is too small.
_REPEATS_DISTANCE, _REPEATS_STEP = 2, 4
# Distances on a grid take few values. With a smaller SD, a finer sum could be solved for them all.
_CLOSE_MM, _SUM_MM = 3.0, 1.0


def moments(
    values: Array, patients: Patients, step: float | None, *, on_grid: bool = False
) -> dict[str, float]:
    """With a `step`, the spreads are rounded up, so that one value moves them in such steps."""
    own = values[~np.isnan(values)]
    n, count = own.size, int(patients.count(_cases_in(values)))
    cell = {"n": n, "mean": math.fsum(own.tolist()) / n}
    if n > 1:
        cell["sd"] = _rounded_up(float(own.std(ddof=1)), step and step / math.sqrt(n - 1))
    if on_grid and patients.min_cases > 1 and 0 < own.std() < _CLOSE_MM:
        cell["mean"] = round(n * cell["mean"] / _SUM_MM) * _SUM_MM / n
    if count != n:
        cell["patients"] = count
    if 1 < count != n:
        variance = _covariances([values], patients, np.ones((1, 1)))[0, 0]
        cell["se"] = _rounded_up(math.sqrt(variance), step and step / n)
    return cell


def rise_moments(
    after: Array, before: Array, clean: dict[str, float], patients: Patients, step: float | None
) -> dict[str, float]:
    """The ratio of the pairs' means and its error, on the scale of the `clean` scans' moments.

    The pairs' own clean mean, set against that one, would give the patients whom they lack.
    """
    n, count = int((~np.isnan(after)).sum()), int(patients.count(_cases_in(after)))
    mean, clean_mean = (math.fsum(each[~np.isnan(each)].tolist()) / n for each in (after, before))
    cell = {"n": n, "clean_n": n, "patients": count, "mean": mean, "clean_mean": clean_mean}
    is_scaled = min(clean_mean, clean["mean"]) > 0
    ratio, scale = (mean / clean_mean, clean["mean"] / clean_mean) if is_scaled else (0, 1)
    cell |= {"mean": mean * scale, "clean_mean": clean_mean * scale}
    if count < 2:
        return cell
    # The contrasts that verdicts test, in terms of the residual and the clean signal.
    tested = np.array([(1, ratio - each) for each in (ratio, 1, 1 + NOTABLE_RISE_PERCENT / 100)])
    own = _covariances([after - ratio * before, before], patients, tested)
    residual, clean_se = np.sqrt(own.diagonal()).tolist()
    correlation = own[0, 1] / (residual * clean_se) if residual * clean_se and not step else 0
    residual = _rounded_up(residual * scale, step and step / n)
    if is_scaled:
        clean_se = clean.get("se", clean["sd"] / math.sqrt(clean["n"]))
    shared = correlation * residual * clean_se
    variance = residual**2 + 2 * ratio * shared + (ratio * clean_se) ** 2
    spreads = {"se": math.sqrt(max(variance, 0)), "clean_se": clean_se}
    return cell | spreads | {"covariance": shared + ratio * clean_se**2}


def _covariances(sides: list[Array], patients: Patients, contrasts: Array) -> Array:
    """Of the sides' means. Where it is coarse, no contrast of them has too small a variance."""
    is_defined = ~np.isnan(sides[0])
    cases = np.nonzero(is_defined)[1]

    def by(units: Array) -> Array:
        index = np.unique(units, return_inverse=True)[1]
        parts = np.array([error_parts(side[is_defined], index) for side in sides])
        return np.asarray(parts @ parts.T)

    exact, scans = by(patients.numbers[cases]), patients.sums(_cases_in(sides[0]))
    if not 0 < (scans > 1).sum() < patients.min_cases:
        return exact
    plain, share = by(cases), float(scans @ (scans - 1) / scans.sum())
    needed, given = (((contrasts @ each) * contrasts).sum(axis=1) for each in (exact, plain))
    distance = (np.max(needed / given.clip(min=1e-24)) - 1) / share
    steps = max(math.ceil((distance - _REPEATS_DISTANCE) / _REPEATS_STEP), 0)
    return plain * (1 + share * (_REPEATS_DISTANCE + steps * _REPEATS_STEP))


def _cases_in(values: Array) -> Mask:
    return np.asarray(~np.isnan(values).all(axis=0))


def _rounded_up(value: float, step: float | None) -> float:
    return math.ceil(round(value / step, 6)) * step if step else value
