"""Where the errors lie, how well review of single voxels reaches each kind, and Chow's rule."""

import itertools
from collections.abc import Sequence

import numpy as np

from segrely.core.image.boxes import Crop, box_around
from segrely.core.image.morphology import dilate, erode, grown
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
        self._of_errors = relevant.signals[signal].take(relevant.errors)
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


def boundary(reference: Crop, width: int) -> Crop:
    """Within `width` steps of a voxel on the other side of the reference's surface."""
    wide = grown(reference, neighbours=6, passes=width)
    return Crop(wide.values > erode(reference.within(wide.box), passes=width), wide.origin)


class Strata:
    """Of one region's reference. `thin`, `boundary` and `rest` divide the errors."""

    def __init__(self, reference: Crop, second_rater: Crop | None) -> None:
        edge = boundary(reference, BOUNDARY_VOXELS)
        true = reference.within(edge.box)
        thin = true > dilate(erode(true, passes=1), neighbours=6, passes=1)
        self._codes = Crop(np.maximum(thin * np.uint8(2), edge.values), edge.origin)
        self._differ = None
        if second_rater is not None:
            box = box_around([reference.box, second_rater.box])
            self._differ = Crop.at(box, reference.within(box) != second_rater.within(box))

    def evidence(self, relevant: RelevantVoxels, budgets: Sequence[float]) -> Evidence:
        if not relevant.wrong.any():
            return {}
        codes = relevant.at_errors(self._codes)
        strata = {"thin": codes == 2, "boundary": codes == 1, "rest": codes == 0}
        if self._differ is not None:
            strata["raters_differ"] = relevant.at_errors(self._differ)
        reviews = {name: VoxelReview(relevant, name, budgets) for name in relevant.signals}
        evidence: Evidence = {}
        for stratum, sought in strata.items():
            count = np.count_nonzero(sought)
            evidence[MEAN, ERROR_SHARES, stratum] = np.array([[count / sought.size]])
            for name, each in reviews.items() if count else ():
                evidence[MEAN, STRATA, name, stratum] = each.captured(sought)[None] / count
        return evidence


def chow_evidence(relevant: RelevantVoxels) -> Evidence:
    """Defer where an error's expected cost exceeds that of review. Rows: deferred, capture, ERR."""
    wrong = relevant.wrong
    if not wrong.any():
        return {}
    doubt = as_fractions(relevant.signals[UNCERTAINTY])
    could_be_missed = ~relevant.is_predicted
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
