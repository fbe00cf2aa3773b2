"""What one region of one sample contributes to the deferral study, and the policies of review.

Statistics are arrays by key. Keys that start with `MEAN` are averaged over the cases that have
them. The others are for what needs all cases: budgets for the site, and the learned policy, which
is a logistic regression of error on the logarithms of a signal and of the uncertainty u.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import special

from segrely.core.image.boxes import voxels_in
from segrely.core.image.probability_codes import FRACTION_STEPS, all_codes, as_fractions, is_coded
from segrely.core.image.volume import Array, Mask
from segrely.metrics.scores.reliability import (
    UNCERTAINTY,
    ErrorHistogram,
    RelevantVoxels,
    levels_of,
    signal_values,
    summed_values,
)
from segrely.metrics.scores.surfaces import components

FOLDS = 5
# Voxels are ranked in bins of both features, and the fit uses coarser ones.
_RANKING_BINS, _FITTING_BINS = 128, 32
# Features run from 0 to 1. Scaled by this, a unit penalty on the weights hardly binds.
_SCALE = 10.0
VOXEL, PATCH, COMPONENT, CASE = "voxel", "patch", "component", "case"
RAW, AWARE, LEARNED, RANDOM, ORACLE = "raw", "confidence_aware", "learned", "random", "oracle"
# The relevant mask, and the dilated prediction alone.
RELEVANT, NEAR_PREDICTION = "relevant", "prediction"
# The scopes: a budget for each case, or one for the site.
EACH_CASE, SITE = "case", "site"
MEASURES = ("capture", "err", "risk")

PATCH_VOXELS = 8
MEAN, TOTALS, LEVELS, JOINT, UNITS, SCORES = "mean", "totals", "levels", "joint", "units", "scores"
DEFERRAL = "deferral"
# Of a missing prediction: the voxels that count as errors which no review finds.
MISSING = "lost"
# The signal of the policies that use none.
NO_SIGNAL = "none"

Key = tuple[str, ...]
DeferralStatistics = dict[Key, Array]
# By predictor and region.
SampleStatistics = dict[tuple[str, str], DeferralStatistics]


@dataclass(frozen=True, eq=False)
class Units:
    """What each unit costs to review, and the voxels and errors that it holds."""

    costs: Array
    voxels: Array
    errors: Array

    def bounds(self) -> dict[str, Array]:
        """The scores of a policy that knows nothing, and of one that knows the errors."""
        return {RANDOM: np.zeros(self.costs.size), ORACLE: self.errors / np.maximum(self.costs, 1)}


def review(scores: Array, units: Units, budgets: Sequence[float]) -> tuple[Array, Array]:
    """Defer the highest scores, and count their errors and voxels. The last tie counts pro rata."""
    if not scores.size:
        return np.zeros(len(budgets)), np.zeros(len(budgets))
    order = np.argsort(scores, kind="stable")[::-1]
    ranked = scores[order]
    ends = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))
    costs, voxels, errors = (
        np.append(0, np.cumsum(values[order], dtype=np.float64)[ends])
        for values in (units.costs, units.voxels, units.errors)
    )
    spent = np.multiply(budgets, costs[-1])
    return np.interp(spent, costs, errors), np.interp(spent, costs, voxels)


def _review_levels(levels: ErrorHistogram, budgets: Sequence[float]) -> tuple[Array, Array]:
    """`review` of single voxels, whose levels are in order already."""
    voxels, errors = (np.append(0, np.cumsum(n[::-1])) for n in (levels.voxels, levels.errors))
    spent = np.multiply(budgets, voxels[-1])
    return np.interp(spent, voxels, errors), spent


def measures(captured: Array, deferred: Array, errors: float, voxels: float) -> Array:
    """Compute a row for each of `MEASURES`, given the relevant mask's `errors` and `voxels`."""
    accepted = voxels - deferred
    risk = np.divide(errors - captured, accepted, out=np.zeros(accepted.shape), where=accepted > 0)
    return np.stack([captured / errors, 1 - risk * voxels / errors, risk])


@dataclass(frozen=True, eq=False)
class _DomainTotals:
    """All that review needs to know of the relevant mask, or of its part near the prediction."""

    levels: Mapping[str, ErrorHistogram]
    # For patches and components, the rows voxels and errors, and then the sum of each score.
    units: Mapping[str, Array]
    # Each score's signal and policy.
    scores: Sequence[tuple[str, str]]


def deferral_statistics_of(
    relevant: RelevantVoxels, budgets: Sequence[float], *, full: bool
) -> DeferralStatistics:
    """Compute one region's statistics. `full` adds the confidence-aware and the learned policy."""
    totals = relevant.errors.size, relevant.wrong.size
    values = {name: summed_values(name, s) for name, s in relevant.signals.items()}
    scores = {(name, RAW): each for name, each in values.items()}
    if full:
        scores |= {(name, AWARE): each * 2 * values[UNCERTAINTY] for name, each in values.items()}
    patches, domains, statistics = _patch_numbers(relevant), {}, DeferralStatistics()
    for domain, mask, chosen, errors, by_signal in _domains(relevant):
        in_domain = {key: each[chosen] for key, each in scores.items()}
        numbers = {PATCH: patches[chosen], COMPONENT: voxels_in(components(mask)[0], mask)}
        units = {unit: _summed(each, errors, in_domain.values()) for unit, each in numbers.items()}
        domains[domain] = _DomainTotals(by_signal, units, list(scores))
        for name in by_signal if full else ():
            statistics[JOINT, domain, name] = _joint_levels(relevant, name, chosen, errors)
            if totals[0]:
                reviewed = _review_levels(levels_of(in_domain[name, AWARE], errors), budgets)
                outcome = measures(*reviewed, *totals)
                statistics[MEAN, DEFERRAL, name, AWARE, VOXEL, domain] = outcome
    return _statistics_of_totals(domains, budgets, full=full) | statistics


def _statistics_of_totals(
    domains: Mapping[str, _DomainTotals], budgets: Sequence[float], *, full: bool = False
) -> DeferralStatistics:
    """Compute the statistics that need only each domain's totals, and no voxels."""
    whole = domains[RELEVANT].levels[UNCERTAINTY]
    totals = int(whole.errors.sum()), int(whole.voxels.sum())
    statistics: DeferralStatistics = {(TOTALS,): np.array(totals)}

    def add_means(unit: str, domain: str, key: Key, reviewed: tuple[Array, Array]) -> None:
        if totals[0]:
            statistics[MEAN, DEFERRAL, *key, unit, domain] = measures(*reviewed, *totals)

    for domain, found in domains.items():
        for name, levels in found.levels.items():
            add_means(VOXEL, domain, (name, RAW), _review_levels(levels, budgets))
            statistics[LEVELS, domain, name] = _in_counts(levels)
        case = found.units[PATCH].sum(axis=1, keepdims=True)
        by_outcome = errors_and_the_rest(case[1, 0], case[0, 0])
        for policy, ranking in by_outcome.bounds().items():
            add_means(VOXEL, domain, (NO_SIGNAL, policy), review(ranking, by_outcome, budgets))

        for unit, rows in {**found.units, CASE: case}.items():
            counts = rows[:2].astype(np.int64)
            means = dict(zip(found.scores, rows[2:] / np.maximum(rows[0], 1), strict=True))
            if unit == PATCH:
                units = Units(counts[0], counts[0], counts[1])
                bounds = {(NO_SIGNAL, policy): each for policy, each in units.bounds().items()}
                for key, ranking in (means | bounds).items():
                    add_means(PATCH, domain, key, review(ranking, units, budgets))
            if unit != PATCH or full:
                statistics[UNITS, domain, unit] = counts
                statistics |= {(SCORES, domain, unit, *key): each for key, each in means.items()}
    return statistics


def errors_and_the_rest(errors: float, voxels: float) -> Units:
    """Single voxels as two units, wrong and right, which is all that the bounds need."""
    sizes = np.array([errors, voxels - errors])
    return Units(sizes, sizes, np.array([errors, 0]))


def _domains(
    relevant: RelevantVoxels,
) -> Iterator[tuple[str, Mask, Array | slice, Array, dict[str, ErrorHistogram]]]:
    """Each domain with its mask, its voxels among the relevant ones, its errors and its levels."""
    yield RELEVANT, relevant.mask, slice(None), relevant.errors, relevant.levels
    near = relevant.near_prediction, relevant.is_near, relevant.near_errors
    yield NEAR_PREDICTION, *near, relevant.near_levels


def _patch_numbers(relevant: RelevantVoxels) -> Array:
    """Number each voxel's patch. Patches tile the image from its first voxel in LPS order."""
    i, j, k = (np.arange(span.start, span.stop) for span in relevant.box)
    i, j, k = (axis // PATCH_VOXELS - axis[0] // PATCH_VOXELS for axis in (i, j, k))
    of_rows = ((k[:, None] * (j[-1] + 1) + j) * (i[-1] + 1)).ravel()
    rows = relevant.places // i.size
    return np.asarray(of_rows.take(rows) + i.take(relevant.places - rows * i.size))


def _summed(unit_of: Array, errors: Array, scores: Iterable[Array]) -> Array:
    """Sum the voxels, errors and scores of each unit that has a voxel."""
    voxels = np.bincount(unit_of)
    rows = [voxels, np.bincount(unit_of.take(errors), minlength=voxels.size)]
    rows += [np.bincount(unit_of, each) for each in scores]
    return np.array(rows, np.float64)[:, voxels > 0]


def _in_counts(levels: ErrorHistogram) -> Array:
    """(3, n): steps between the 16-bit levels, which compress well, then voxels and errors."""
    if levels.values.dtype == np.uint16:
        counts, voxels, errors = levels.values.astype(np.int64), levels.voxels, levels.errors
    else:
        rounded = np.rint(as_fractions(levels.values) * FRACTION_STEPS)
        counts, level_of = np.unique(rounded, return_inverse=True)
        voxels, errors = (np.bincount(level_of, each) for each in (levels.voxels, levels.errors))
    rows = np.diff(counts, prepend=0), voxels, errors
    kind = np.min_scalar_type(int(max(row.max(initial=0) for row in rows)))
    return np.array(rows, kind)


def _joint_levels(
    relevant: RelevantVoxels, name: str, chosen: Array | slice, errors: Array
) -> Array:
    signal, u = (_ranking_bins(n, relevant.signals[n][chosen]) for n in (name, UNCERTAINTY))
    return _in_counts(levels_of(signal * _RANKING_BINS + u, errors))


def feature(signal: str, values: Array) -> Array:
    """A signal's logarithm, scaled from 0 for no signal to 1 for a signal of 1."""
    least = 1e-5 if signal == UNCERTAINTY else 1e-10
    return np.asarray(np.log1p(values / least) / np.log1p(1 / least))


def _ranking_bins(signal: str, stored: Array) -> Array:
    if is_coded(stored):
        return _bins_of_codes(signal, stored.dtype).take(stored.view(np.uint16))
    return _binned(feature(signal, signal_values(signal, stored)), _RANKING_BINS)


def features_of_bins(joint_bins: Array, bins: int = _RANKING_BINS) -> Array:
    """The centres (2, n) of bins that are numbered `signal's bin * bins + u's bin`."""
    return np.asarray((np.stack(np.divmod(joint_bins, bins)) + 0.5) / bins)


def training_table(features: Array, voxels: Array, errors: Array) -> Array:
    """The voxels and errors in each fitting bin. Tables add up over cases."""
    signal, uncertainty = _binned(features, _FITTING_BINS)
    bins = signal * _FITTING_BINS + uncertainty
    return np.stack([np.bincount(bins, counts, _FITTING_BINS**2) for counts in (voxels, errors)])


def cross_fitted(tables: Array) -> list[Array]:
    """From each fold's training table, the weights that were fitted without that fold."""
    return [fit_weights(np.delete(tables, n, axis=0).sum(axis=0)) for n in range(len(tables))]


def fit_weights(table: Array) -> Array:
    """Fit the learned policy by Newton's method, with half the squared weights as a penalty."""
    used = np.flatnonzero(table[0])
    design, (voxels, errors) = design_of(features_of_bins(used, _FITTING_BINS)), table[:, used]

    def loss(weights: Array) -> float:
        logits = weights @ design
        fitted = voxels * np.logaddexp(0, logits) - errors * logits
        return float(fitted.sum() + weights @ weights / 2)

    weights = np.zeros(3)
    for _ in range(50):
        chance = special.expit(weights @ design)
        curvature = (design * (voxels * chance * (1 - chance))) @ design.T + np.eye(3)
        step = np.linalg.solve(curvature, design @ (voxels * chance - errors) + weights)
        if np.abs(step).max() < 1e-5:
            break
        before = loss(weights)
        while loss(weights - step) > before and np.abs(step).max() > 1e-9:
            step /= 2
        weights -= step
    return weights


def error_logits(weights: Array, features: Array) -> Array:
    """The learned policy's log-odds that each unit is wrong."""
    return np.asarray((weights[:, None] * design_of(features)).sum(axis=0))


def design_of(features: Array) -> Array:
    """The regression's design: a constant row, and the centred features."""
    return np.vstack([np.full(features.shape[1], _SCALE), (features - 0.5) * _SCALE])


def _binned(features: Array, bins: int) -> Array:
    return (features * bins).clip(max=bins - 1).astype(np.uint16)


@cache
def _bins_of_codes(signal: str, dtype: np.dtype) -> Array:
    values = signal_values(signal, all_codes(dtype))
    return _binned(feature(signal, values), _RANKING_BINS)
