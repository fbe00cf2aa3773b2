"""What one region of one sample contributes to the deferral study.

Evidence is arrays by key. Keys that start with `MEAN` are averaged over the cases that have them.
The others are for what needs all cases: budgets for the site, and the learned policy.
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

# MERGED learned:
# The learned policy: a logistic regression of error on the logarithms of a signal and of u.

FOLDS = 5
# Voxels are ranked in bins of both features, and the fit uses coarser ones.
RANKING_BINS, FITTING_BINS = 128, 32
# Features run from 0 to 1. Scaled by this, a unit penalty on the weights hardly binds.
_SCALE = 10.0


def feature(signal: str, values: Array) -> Array:
    """The logarithm, from 0 for no signal to 1 for a signal of 1."""
    least = 1e-5 if signal == UNCERTAINTY else 1e-10
    scaled: Array = np.log1p(values / least) / np.log1p(1 / least)
    return scaled


def ranking_bins(signal: str, stored: Array) -> Array:
    if is_coded(stored):
        return _bins_of_codes(signal, stored.dtype).take(stored.view(np.uint16))
    return _binned(feature(signal, signal_values(signal, stored)), RANKING_BINS)


def features_of_bins(joint_bins: Array, bins: int = RANKING_BINS) -> Array:
    """(2, n): the centres of bins that are numbered `signal's bin * bins + u's bin`."""
    centres: Array = (np.stack(np.divmod(joint_bins, bins)) + 0.5) / bins
    return centres


def training_table(features: Array, voxels: Array, errors: Array) -> Array:
    """The voxels and errors in each fitting bin. Tables add up over cases."""
    signal, doubt = _binned(features, FITTING_BINS)
    bins = signal * FITTING_BINS + doubt
    return np.stack([np.bincount(bins, counts, FITTING_BINS**2) for counts in (voxels, errors)])


def cross_fitted(tables: Array) -> list[Array]:
    """From each fold's training table, the weights that were fitted without that fold."""
    return [fit(np.delete(tables, fold, axis=0).sum(axis=0)) for fold in range(len(tables))]


def fit(table: Array) -> Array:
    """Newton's method, with half the squared weights as a penalty."""
    used = np.flatnonzero(table[0])
    design, (voxels, errors) = design_of(features_of_bins(used, FITTING_BINS)), table[:, used]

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
    logits: Array = (weights[:, None] * design_of(features)).sum(axis=0)
    return logits


def design_of(features: Array) -> Array:
    return np.vstack([np.full(features.shape[1], _SCALE), (features - 0.5) * _SCALE])


def _binned(features: Array, bins: int) -> Array:
    return (features * bins).clip(max=bins - 1).astype(np.uint16)


@cache
def _bins_of_codes(signal: str, dtype: np.dtype) -> Array:
    values = signal_values(signal, all_codes(dtype))
    return _binned(feature(signal, values), RANKING_BINS)


# MERGED review:
# Sending the highest-scoring units to review, within a budget.

VOXEL, PATCH, COMPONENT, CASE = "voxel", "patch", "component", "case"
RAW, AWARE, LEARNED, RANDOM, ORACLE = "raw", "confidence_aware", "learned", "random", "oracle"
# The relevant mask, and the dilated prediction alone.
RELEVANT, NEAR_PREDICTION = "relevant", "prediction"
# The scopes: a budget for each case, or one for the site.
EACH_CASE, SITE = "case", "site"
MEASURES = ("capture", "err", "risk")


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
    """The errors and the voxels that are deferred. The last unit or tie counts pro rata."""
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


def review_levels(levels: ErrorHistogram, budgets: Sequence[float]) -> tuple[Array, Array]:
    """`review` of single voxels, whose levels are in order already."""
    voxels, errors = (
        np.append(0, np.cumsum(each[::-1])) for each in (levels.voxels, levels.errors)
    )
    spent = np.multiply(budgets, voxels[-1])
    return np.interp(spent, voxels, errors), spent


def measures(captured: Array, deferred: Array, errors: float, voxels: float) -> Array:
    """A row for each of `MEASURES`. `errors` and `voxels` are those of the relevant mask."""
    accepted = voxels - deferred
    risk = np.divide(errors - captured, accepted, out=np.zeros(accepted.shape), where=accepted > 0)
    return np.stack([captured / errors, 1 - risk * voxels / errors, risk])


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
class DomainTotals:
    """All that review needs to know of the relevant mask, or of its part near the prediction."""

    levels: Mapping[str, ErrorHistogram]
    # For patches and components, the rows voxels and errors, and then the sum of each score.
    units: Mapping[str, Array]
    # Each score's signal and policy.
    scores: Sequence[tuple[str, str]]


def deferral_statistics_of(
    relevant: RelevantVoxels, budgets: Sequence[float], *, full: bool
) -> DeferralStatistics:
    """`full` adds the confidence-aware and the learned policy."""
    totals = relevant.errors.size, relevant.wrong.size
    values = {name: summed_values(name, stored) for name, stored in relevant.signals.items()}
    scores = {(name, RAW): each for name, each in values.items()}
    if full:
        scores |= {(name, AWARE): each * 2 * values[UNCERTAINTY] for name, each in values.items()}
    patches, domains, evidence = _patch_numbers(relevant), {}, DeferralStatistics()
    for domain, mask, chosen, errors, by_signal in _domains(relevant):
        in_domain = {key: each[chosen] for key, each in scores.items()}
        numbers = {PATCH: patches[chosen], COMPONENT: voxels_in(components(mask)[0], mask)}
        units = {unit: _summed(each, errors, in_domain.values()) for unit, each in numbers.items()}
        domains[domain] = DomainTotals(by_signal, units, list(scores))
        for name in by_signal if full else ():
            evidence[JOINT, domain, name] = _joint_levels(relevant, name, chosen, errors)
            if totals[0]:
                reviewed = review_levels(levels_of(in_domain[name, AWARE], errors), budgets)
                evidence[MEAN, DEFERRAL, name, AWARE, VOXEL, domain] = measures(*reviewed, *totals)
    return statistics_of_totals(domains, budgets, full=full) | evidence


def statistics_of_totals(
    domains: Mapping[str, DomainTotals], budgets: Sequence[float], *, full: bool = False
) -> DeferralStatistics:
    whole = domains[RELEVANT].levels[UNCERTAINTY]
    totals = int(whole.errors.sum()), int(whole.voxels.sum())
    evidence: DeferralStatistics = {(TOTALS,): np.array(totals)}

    def add_means(unit: str, domain: str, key: Key, reviewed: tuple[Array, Array]) -> None:
        if totals[0]:
            evidence[MEAN, DEFERRAL, *key, unit, domain] = measures(*reviewed, *totals)

    for domain, found in domains.items():
        for name, levels in found.levels.items():
            add_means(VOXEL, domain, (name, RAW), review_levels(levels, budgets))
            evidence[LEVELS, domain, name] = _in_counts(levels)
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
                evidence[UNITS, domain, unit] = counts
                evidence |= {(SCORES, domain, unit, *key): each for key, each in means.items()}
    return evidence


def errors_and_the_rest(errors: float, voxels: float) -> Units:
    """All that the bounds need to know of single voxels."""
    sizes = np.array([errors, voxels - errors])
    return Units(sizes, sizes, np.array([errors, 0]))


def _domains(
    relevant: RelevantVoxels,
) -> Iterator[tuple[str, Mask, Array | slice, Array, dict[str, ErrorHistogram]]]:
    """Each with its mask, its voxels among the relevant ones, its errors and its levels."""
    yield RELEVANT, relevant.mask, slice(None), relevant.errors, relevant.levels
    near = relevant.near_prediction, relevant.is_near, relevant.near_errors
    yield NEAR_PREDICTION, *near, relevant.near_levels


def _patch_numbers(relevant: RelevantVoxels) -> Array:
    """Patches tile the whole image from its first voxel in LPS order."""
    i, j, k = (np.arange(span.start, span.stop) for span in relevant.box)
    i, j, k = (axis // PATCH_VOXELS - axis[0] // PATCH_VOXELS for axis in (i, j, k))
    of_rows = ((k[:, None] * (j[-1] + 1) + j) * (i[-1] + 1)).ravel()
    rows = relevant.places // i.size
    numbers: Array = of_rows.take(rows) + i.take(relevant.places - rows * i.size)
    return numbers


def _summed(unit_of: Array, errors: Array, scores: Iterable[Array]) -> Array:
    """For the units that have a voxel."""
    voxels = np.bincount(unit_of)
    rows = [voxels, np.bincount(unit_of.take(errors), minlength=voxels.size)]
    rows += [np.bincount(unit_of, each) for each in scores]
    return np.array(rows, np.float64)[:, voxels > 0]


def _in_counts(levels: ErrorHistogram) -> Array:
    """(3, n): steps between the 16-bit levels, which compress well, then voxels and errors."""
    if levels.values.dtype == np.uint16:
        counts, voxels, errors = levels.values.astype(np.int64), levels.voxels, levels.errors
    else:
        counts, level_of = np.unique(
            np.rint(as_fractions(levels.values) * FRACTION_STEPS), return_inverse=True
        )
        voxels, errors = (np.bincount(level_of, each) for each in (levels.voxels, levels.errors))
    rows = np.diff(counts, prepend=0), voxels, errors
    kind = np.min_scalar_type(int(max(row.max(initial=0) for row in rows)))
    return np.array(rows, kind)


def _joint_levels(
    relevant: RelevantVoxels, name: str, chosen: Array | slice, errors: Array
) -> Array:
    signal, doubt = (
        ranking_bins(each, relevant.signals[each][chosen]) for each in (name, UNCERTAINTY)
    )
    return _in_counts(levels_of(signal * RANKING_BINS + doubt, errors))
