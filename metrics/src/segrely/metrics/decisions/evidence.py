"""What one region of one sample contributes to the deferral study.

Evidence is arrays by key. Keys that start with `MEAN` are averaged over the cases that have them.
The others are for what needs all cases: budgets for the site, and the learned policy.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from segrely.core.image.storage import FRACTION_STEPS
from segrely.core.image.volume import Array, Mask
from segrely.metrics.decisions import learned
from segrely.metrics.decisions.review import (
    AWARE,
    CASE,
    COMPONENT,
    NEAR_PREDICTION,
    PATCH,
    RAW,
    RELEVANT,
    VOXEL,
    Units,
    measures,
    review,
)
from segrely.metrics.scores.components import components
from segrely.metrics.scores.detection import Levels, levels_of
from segrely.metrics.scores.relevant import UNCERTAINTY, RelevantVoxels, signal_values

PATCH_VOXELS = 8
MEAN, TOTALS, LEVELS, JOINT, UNITS, SCORES = "mean", "totals", "levels", "joint", "units", "scores"
DEFERRAL = "deferral"
# The signal of the policies that use none.
NO_SIGNAL = "none"

Key = tuple[str, ...]
Evidence = dict[Key, Array]


def deferral_evidence(
    relevant: RelevantVoxels, budgets: Sequence[float], *, full: bool
) -> Evidence:
    """`full` adds the confidence-aware and the learned policy."""
    totals = int(np.count_nonzero(relevant.wrong)), relevant.wrong.size
    evidence: Evidence = {(TOTALS,): np.array(totals)}
    values = {name: signal_values(name, stored) for name, stored in relevant.signals.items()}
    scores = {(name, RAW): each for name, each in values.items()}
    if full:
        scores |= {(name, AWARE): each * 2 * values[UNCERTAINTY] for name, each in values.items()}
    patches = _patch_numbers(relevant)

    def add_means(unit: str, domain: str, key: Key, ranking: Array, units: Units) -> None:
        if totals[0]:
            outcome = measures(*review(ranking, units, budgets), *totals)
            evidence[MEAN, DEFERRAL, *key, unit, domain] = outcome

    for domain, mask, chosen, by_signal in _domains(relevant):
        wrong = relevant.wrong[chosen]
        in_domain = {key: each[chosen] for key, each in scores.items()}
        for name, levels in by_signal.items():
            add_means(VOXEL, domain, (name, RAW), levels.values, units_of(levels))
            evidence[LEVELS, domain, name] = _in_counts(levels)
            if full:
                aware = levels_of(in_domain[name, AWARE], wrong)
                add_means(VOXEL, domain, (name, AWARE), aware.values, units_of(aware))
                evidence[JOINT, domain, name] = _joint_levels(relevant, name, chosen)
        by_outcome = errors_and_the_rest(int(np.count_nonzero(wrong)), wrong.size)
        for policy, ranking in by_outcome.bounds().items():
            add_means(VOXEL, domain, (NO_SIGNAL, policy), ranking, by_outcome)

        numbers = {PATCH: patches[chosen], COMPONENT: relevant.vector(components(mask)[0])[chosen]}
        for unit, unit_of in numbers.items():
            units, sums = _grouped(unit_of.astype(np.intp), wrong, in_domain)
            means = {key: total / units.voxels for key, total in sums.items()}
            if unit == PATCH:
                bounds = {(NO_SIGNAL, policy): each for policy, each in units.bounds().items()}
                for key, ranking in (means | bounds).items():
                    add_means(PATCH, domain, key, ranking, units)
            if unit != PATCH or full:
                evidence[UNITS, domain, unit] = np.stack([units.voxels, units.errors])
                evidence |= {(SCORES, domain, unit, *key): each for key, each in means.items()}
        evidence[UNITS, domain, CASE] = np.array([[wrong.size], [np.count_nonzero(wrong)]])
        for key, each in in_domain.items():
            evidence[SCORES, domain, CASE, *key] = np.array([each.sum() / max(each.size, 1)])
    return evidence


def units_of(levels: Levels) -> Units:
    return Units(levels.voxels, levels.voxels, levels.errors)


def errors_and_the_rest(errors: float, voxels: float) -> Units:
    """All that the bounds need to know of single voxels."""
    sizes = np.array([errors, voxels - errors])
    return Units(sizes, sizes, np.array([errors, 0]))


def _domains(
    relevant: RelevantVoxels,
) -> Iterator[tuple[str, Mask, Array | slice, dict[str, Levels]]]:
    yield RELEVANT, relevant.mask, slice(None), relevant.levels
    near = np.flatnonzero(relevant.is_near)
    yield NEAR_PREDICTION, relevant.near_prediction, near, relevant.near_levels


def _patch_numbers(relevant: RelevantVoxels) -> Array:
    """Patches tile the whole image from its first voxel in LPS order."""
    i, j, k = (np.arange(span.start, span.stop, dtype=np.int32) for span in relevant.box)
    i, j, k = (axis // PATCH_VOXELS - axis[0] // PATCH_VOXELS for axis in (i, j, k))
    numbers = (k[:, None, None] * (j[-1] + 1) + j[:, None]) * (i[-1] + 1) + i
    return relevant.vector(numbers.T)


def _grouped(
    unit_of: Array, wrong: Mask, scores: dict[tuple[str, str], Array]
) -> tuple[Units, dict[tuple[str, str], Array]]:
    voxels = np.bincount(unit_of)
    used = np.flatnonzero(voxels)
    errors = np.bincount(unit_of[wrong], minlength=voxels.size)
    sums = {key: np.bincount(unit_of, values)[used] for key, values in scores.items()}
    return Units(voxels[used], voxels[used], errors[used]), sums


def _in_counts(levels: Levels) -> Array:
    """(3, n): steps between the 16-bit levels, which compress well, then voxels and errors."""
    if levels.values.dtype == np.uint16:
        counts, voxels, errors = levels.values.astype(np.int64), levels.voxels, levels.errors
    else:
        counts, level_of = np.unique(np.rint(levels.values * FRACTION_STEPS), return_inverse=True)
        voxels, errors = (np.bincount(level_of, each) for each in (levels.voxels, levels.errors))
    return np.stack([np.diff(counts, prepend=0), voxels, errors]).astype(np.uint32)


def _joint_levels(relevant: RelevantVoxels, name: str, chosen: Array | slice) -> Array:
    signal, doubt = (
        learned.ranking_bins(each, relevant.signals[each][chosen]) for each in (name, UNCERTAINTY)
    )
    return _in_counts(levels_of(signal * learned.RANKING_BINS + doubt, relevant.wrong[chosen]))
