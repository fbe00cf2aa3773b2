"""Where the errors lie, how well review of single voxels reaches each kind, and Chow's rule."""

import itertools
from collections.abc import Sequence

import numpy as np

from segrely.core.image.morphology import dilate, erode
from segrely.core.image.storage import as_fractions
from segrely.core.image.volume import Array, Mask
from segrely.metrics.decisions.evidence import MEAN, Evidence
from segrely.metrics.decisions.review import NEAR_PREDICTION, RELEVANT, measures
from segrely.metrics.scores.relevant import UNCERTAINTY, RelevantVoxels

BOUNDARY_VOXELS = 2
STRATA, ERROR_SHARES, CHOW = "strata", "error_shares", "chow"
# The cost of reviewing a voxel and of a missed one, where a false one costs 1.
REVIEW_COSTS, MISS_COSTS = (0.05, 0.1, 0.2, 0.4), (1, 3)


class VoxelReview:
    """Review of single voxels in the relevant mask, ranked by one signal."""

    def __init__(self, relevant: RelevantVoxels, signal: str, budgets: Sequence[float]) -> None:
        levels = relevant.levels[signal]
        self._of_errors = relevant.signals[signal][relevant.wrong]
        voxels, values = levels.voxels[::-1], levels.values[::-1]
        ends = np.cumsum(voxels)
        spent = np.multiply(budgets, ends[-1])
        last = np.searchsorted(ends, spent)
        self._cuts, self._shares = values[last], 1 - (ends[last] - spent) / voxels[last]

    def captured(self, sought: Mask) -> Array:
        """At each budget, how many of the `sought` among the errors are deferred."""
        values = self._of_errors[sought]
        above = [np.count_nonzero(values > cut) for cut in self._cuts]
        tied = [np.count_nonzero(values == cut) for cut in self._cuts]
        found: Array = above + self._shares * tied
        return found


def boundary(reference: Mask, width: int) -> Mask:
    """Within `width` steps of a voxel on the other side of the reference's surface."""
    return dilate(reference, neighbours=6, passes=width) & ~erode(reference, passes=width)


def strata_evidence(
    relevant: RelevantVoxels, budgets: Sequence[float], second_rater: Mask | None
) -> Evidence:
    """`thin`, `boundary` and `rest` divide the errors. `raters_differ` overlaps them."""
    if not relevant.wrong.any():
        return {}
    reference = relevant.reference
    thin = reference & ~dilate(erode(reference, passes=1), neighbours=6, passes=1)
    edge = boundary(reference, BOUNDARY_VOXELS)
    masks = {"thin": thin, "boundary": edge & ~thin, "rest": ~(edge | thin)}
    if second_rater is not None:
        masks["raters_differ"] = second_rater[relevant.box] != reference
    reviews = {name: VoxelReview(relevant, name, budgets) for name in relevant.signals}
    evidence: Evidence = {}
    for stratum, mask in masks.items():
        sought = relevant.at_errors(mask)
        evidence[MEAN, ERROR_SHARES, stratum] = np.array([[sought.mean()]])
        for name, each in reviews.items() if sought.any() else ():
            evidence[MEAN, STRATA, name, stratum] = each.captured(sought)[None] / sought.sum()
    return evidence


def chow_evidence(relevant: RelevantVoxels) -> Evidence:
    """Defer where an error's expected cost exceeds that of review. Rows: deferred, capture, ERR."""
    wrong = relevant.wrong
    if not wrong.any():
        return {}
    doubt = as_fractions(relevant.signals[UNCERTAINTY])
    could_be_missed = ~relevant.vector(relevant.predicted)
    domains = {RELEVANT: np.ones_like(wrong), NEAR_PREDICTION: relevant.is_near}
    evidence: Evidence = {}
    for (domain, inside), miss_cost in itertools.product(domains.items(), MISS_COSTS):
        expected = doubt * (1 + (miss_cost - 1) * could_be_missed) * inside
        deferred, captured = (
            np.array([np.count_nonzero(costs > limit) for limit in REVIEW_COSTS], float)
            for costs in (expected, expected[wrong])
        )
        outcome = measures(captured, deferred, int(wrong.sum()), wrong.size)[:2]
        share = deferred / max(int(np.count_nonzero(inside)), 1)
        evidence[MEAN, CHOW, domain, str(miss_cost)] = np.vstack([share, outcome])
    return evidence
