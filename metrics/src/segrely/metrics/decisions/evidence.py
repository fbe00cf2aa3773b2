"""What one region of one sample contributes to the deferral study.

Evidence is arrays by key. Keys that start with `MEAN` are averaged over the cases that have them.
The others are for what needs all cases: budgets for the site, and the learned policy.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from segrely.core.image.boxes import voxels_in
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
    review_levels,
)
from segrely.metrics.scores.components import components
from segrely.metrics.scores.detection import Levels, levels_of
from segrely.metrics.scores.relevant import UNCERTAINTY, RelevantVoxels, signal_values

PATCH_VOXELS = 8
MEAN, TOTALS, LEVELS, JOINT, UNITS, SCORES = "mean", "totals", "levels", "joint", "units", "scores"
DEFERRAL = "deferral"
# Of a missing prediction: the voxels that count as errors which no review finds.
LOST = "lost"
# The signal of the policies that use none.
NO_SIGNAL = "none"

Key = tuple[str, ...]
Evidence = dict[Key, Array]
# By predictor and region.
SampleEvidence = dict[tuple[str, str], Evidence]


def deferral_evidence(
    relevant: RelevantVoxels, budgets: Sequence[float], *, full: bool
) -> Evidence:
    """`full` adds the confidence-aware and the learned policy."""
    totals = relevant.errors.size, relevant.wrong.size
    evidence: Evidence = {(TOTALS,): np.array(totals)}
    values = {name: signal_values(name, stored) for name, stored in relevant.signals.items()}
    scores = {(name, RAW): each for name, each in values.items()}
    if full:
        scores |= {(name, AWARE): each * 2 * values[UNCERTAINTY] for name, each in values.items()}
    patches = _patch_numbers(relevant)

    def add_means(unit: str, domain: str, key: Key, reviewed: tuple[Array, Array]) -> None:
        if totals[0]:
            evidence[MEAN, DEFERRAL, *key, unit, domain] = measures(*reviewed, *totals)

    for domain, mask, chosen, errors, by_signal in _domains(relevant):
        in_domain = {key: each[chosen] for key, each in scores.items()}
        patch_of = patches[chosen]
        for name, levels in by_signal.items():
            add_means(VOXEL, domain, (name, RAW), review_levels(levels, budgets))
            evidence[LEVELS, domain, name] = _in_counts(levels)
            if full:
                aware = levels_of(in_domain[name, AWARE], errors)
                add_means(VOXEL, domain, (name, AWARE), review_levels(aware, budgets))
                evidence[JOINT, domain, name] = _joint_levels(relevant, name, chosen, errors)
        by_outcome = errors_and_the_rest(errors.size, patch_of.size)
        for policy, ranking in by_outcome.bounds().items():
            add_means(VOXEL, domain, (NO_SIGNAL, policy), review(ranking, by_outcome, budgets))

        numbers = {PATCH: patch_of, COMPONENT: voxels_in(components(mask)[0], mask)}
        for unit, unit_of in numbers.items():
            units, means = _grouped(unit_of, errors, in_domain)
            if unit == PATCH:
                bounds = {(NO_SIGNAL, policy): each for policy, each in units.bounds().items()}
                for key, ranking in (means | bounds).items():
                    add_means(PATCH, domain, key, review(ranking, units, budgets))
            if unit != PATCH or full:
                evidence[UNITS, domain, unit] = np.stack([units.voxels, units.errors])
                evidence |= {(SCORES, domain, unit, *key): each for key, each in means.items()}
        evidence[UNITS, domain, CASE] = np.array([[patch_of.size], [errors.size]])
        for key, each in in_domain.items():
            evidence[SCORES, domain, CASE, *key] = np.array([each.sum() / max(each.size, 1)])
    return evidence


def errors_and_the_rest(errors: float, voxels: float) -> Units:
    """All that the bounds need to know of single voxels."""
    sizes = np.array([errors, voxels - errors])
    return Units(sizes, sizes, np.array([errors, 0]))


def _domains(
    relevant: RelevantVoxels,
) -> Iterator[tuple[str, Mask, Array | slice, Array, dict[str, Levels]]]:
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


def _grouped(
    unit_of: Array, errors: Array, scores: dict[tuple[str, str], Array]
) -> tuple[Units, dict[tuple[str, str], Array]]:
    """The units that have a voxel, and their mean scores."""
    errors, voxels = unit_of.take(errors), np.bincount(unit_of)
    used = np.flatnonzero(voxels)
    means = {key: np.bincount(unit_of, each)[used] / voxels[used] for key, each in scores.items()}
    return Units(
        voxels[used], voxels[used], np.bincount(errors, minlength=voxels.size)[used]
    ), means


def _in_counts(levels: Levels) -> Array:
    """(3, n): steps between the 16-bit levels, which compress well, then voxels and errors."""
    if levels.values.dtype == np.uint16:
        counts, voxels, errors = levels.values.astype(np.int64), levels.voxels, levels.errors
    else:
        counts, level_of = np.unique(np.rint(levels.values * FRACTION_STEPS), return_inverse=True)
        voxels, errors = (np.bincount(level_of, each) for each in (levels.voxels, levels.errors))
    rows = np.diff(counts, prepend=0), voxels, errors
    kind = np.min_scalar_type(int(max(row.max(initial=0) for row in rows)))
    return np.array(rows, kind)


def _joint_levels(
    relevant: RelevantVoxels, name: str, chosen: Array | slice, errors: Array
) -> Array:
    signal, doubt = (
        learned.ranking_bins(each, relevant.signals[each][chosen]) for each in (name, UNCERTAINTY)
    )
    return _in_counts(levels_of(signal * learned.RANKING_BINS + doubt, errors))
