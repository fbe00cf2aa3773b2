"""Review of single voxels: the errors it reaches by stratum, by Chow's rule, and by protocol."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from segrely.core.image.boxes import Crop, box_around, dilate, erode, grown, widened
from segrely.core.image.probability_codes import as_fractions
from segrely.core.image.volume import Array, Mask
from segrely.metrics.decisions.deferral_statistics import (
    MEAN,
    NEAR_PREDICTION,
    RELEVANT,
    DeferralStatistics,
    measures,
)
from segrely.metrics.scores.masks import RegionMask
from segrely.metrics.scores.reliability import UNCERTAINTY, ErrorHistogram, RelevantVoxels
from segrely.schemas.study import HEADLINE_BUDGET

_BOUNDARY_VOXELS = 2
# The bits of a voxel's mark.
BOUNDARY, THIN, _RATERS_DIFFER = np.uint8(1), np.uint8(2), np.uint8(4)
STRATA, ERROR_SHARES, CHOW = "strata", "error_shares", "chow"
# The cost of reviewing a voxel and of a missed one, where a false one costs 1.
REVIEW_COSTS, MISS_COSTS = (0.05, 0.1, 0.2, 0.4), (1, 3)
SENSITIVITY = "sensitivity"
# Each factor's settings. The others are compared with the first.
SETTINGS = {
    "measure": ("capture", "auroc"),
    "unit": ("voxel", "patch", "component", "case"),
    "target": ("all", "missed", "false"),
    "fix_rate": ("1.0", "0.9", "0.75"),
    "miss_cost": ("1", "3"),
    "threshold": ("0.5", "0.3", "0.7"),
    "boundary_width": ("2", "1", "3"),
    "reference": ("as_drawn", "eroded", "dilated"),
}
# Its value is the errors that are left, so less is better. All others are captures, or AUROC.
FIX_RATE = "fix_rate"


class _VoxelReview:
    """Review of single voxels in the relevant mask, ranked by one signal."""

    def __init__(self, levels: ErrorHistogram, budgets: Sequence[float]) -> None:
        voxels, values = levels.voxels[::-1], levels.values[::-1]
        ends = np.cumsum(voxels)
        spent = np.multiply(budgets, ends[-1])
        last = np.searchsorted(ends, spent)
        self._cuts, self._shares = values[last], 1 - (ends[last] - spent) / voxels[last]

    def captured(self, values: Array) -> Array:
        """At each budget, how many errors with these values of the signal are deferred."""
        above, tied = (
            [np.count_nonzero(test(values, cut)) for cut in self._cuts]
            for test in (np.greater, np.equal)
        )
        return np.asarray(above + self._shares * tied)


def boundary(reference: Crop, width: int, flat_axis: int | None) -> Crop:
    """The voxels within `width` steps of one on the other side of the reference's surface."""
    wide = grown(reference, neighbours=6, passes=width, flat_axis=flat_axis)
    core = erode(reference.within(wide.box), passes=width, flat_axis=flat_axis)
    return Crop(wide.values > core, wide.origin)


class Strata:
    """The strata of one region's reference. `thin`, `boundary` and `rest` divide the errors."""

    def __init__(self, reference: Crop, second_rater: Crop | None, flat_axis: int | None) -> None:
        edge = boundary(reference, _BOUNDARY_VOXELS, flat_axis)
        box = box_around([edge.box, *([second_rater.box] if second_rater else [])])
        true, self._has_raters = reference.within(box), second_rater is not None
        thin = true > dilate(erode(true, passes=1, flat_axis=flat_axis), neighbours=6, passes=1)
        marks = np.maximum(thin * THIN, edge.within(box) * BOUNDARY)
        if second_rater is not None:
            marks |= (true != second_rater.within(box)) * _RATERS_DIFFER
        self.marks = Crop.at(box, marks)

    def statistics(self, relevant: RelevantVoxels, budgets: Sequence[float]) -> DeferralStatistics:
        """Each stratum's share of a prediction's errors, and how many of them review captures."""
        marks = relevant.at_errors(self.marks)
        place = marks & (THIN | BOUNDARY)
        strata = {"thin": place == THIN, "boundary": place == BOUNDARY, "rest": place == 0}
        if self._has_raters:
            strata["raters_differ"] = marks & _RATERS_DIFFER > 0
        found: DeferralStatistics = {}
        for name, signal in relevant.signals.items() if marks.size else ():
            review = _VoxelReview(relevant.levels[name], budgets)
            values = signal.take(relevant.errors)
            for stratum, sought in strata.items():
                count = np.count_nonzero(sought)
                found[MEAN, ERROR_SHARES, stratum] = np.array([[count / marks.size]])
                if count:
                    captured = review.captured(values[sought])
                    found[MEAN, STRATA, name, stratum] = captured[None] / count
        return found


def chow_statistics(relevant: RelevantVoxels) -> DeferralStatistics:
    """Defer where an error's expected cost exceeds that of review. Rows: deferred, capture, ERR."""
    wrong = relevant.wrong
    if not wrong.any():
        return {}
    uncertainty = as_fractions(relevant.signals[UNCERTAINTY])
    could_be_missed = ~relevant.is_predicted
    domains = {RELEVANT: np.ones_like(wrong), NEAR_PREDICTION: relevant.is_near}
    found: DeferralStatistics = {}
    for (domain, inside), miss_cost in itertools.product(domains.items(), MISS_COSTS):
        expected = uncertainty * (1 + (miss_cost - 1) * could_be_missed) * inside
        deferred, captured = (
            np.array([np.count_nonzero(costs > limit) for limit in REVIEW_COSTS], float)
            for costs in (expected, expected[wrong])
        )
        outcome = measures(captured, deferred, int(wrong.sum()), wrong.size)[:2]
        share = deferred / max(int(np.count_nonzero(inside)), 1)
        found[MEAN, CHOW, domain, str(miss_cost)] = np.vstack([share, outcome])
    return found


def sensitivity_statistics(
    relevant: RelevantVoxels, reference: RegionMask, probability: Crop, roots: Mapping[str, Crop]
) -> DeferralStatistics:
    """One sample's captures at the primary budget, as each choice of the protocol changes."""
    true, shape = reference.mask, reference.image_shape
    dilated = grown(true, neighbours=6, passes=1)
    redrawn = {
        "eroded": Crop(erode(true.values, passes=1, flat_axis=reference.flat_axis), true.origin),
        "dilated": dilated.part(widened(dilated.box, 0, shape)),
    }
    variations = {(factor, SETTINGS[factor][0]): relevant for factor in ("threshold", "reference")}
    for level in SETTINGS["threshold"][1:]:
        varied = RelevantVoxels(reference, probability, roots, threshold=float(level))
        variations["threshold", level] = varied
    for name, mask in redrawn.items():
        variations["reference", name] = RelevantVoxels(RegionMask(mask, shape), probability, roots)
    values = {
        (name, *key): _captured(varied, name, np.ones(errors, bool)) / errors
        for key, varied in variations.items()
        if (errors := int(varied.wrong.sum()))
        for name in varied.signals
    }
    for name in relevant.signals:
        by_kind = _by_kind_of_error(relevant, reference, name)
        values |= {(name, *key): value for key, value in by_kind}
    return {(MEAN, SENSITIVITY, *key): np.array([[value]]) for key, value in values.items()}


def _captured(relevant: RelevantVoxels, signal: str, sought: Mask) -> float:
    """How many of the `sought` errors are deferred."""
    values = relevant.signals[signal].take(relevant.errors)[sought]
    return float(_VoxelReview(relevant.levels[signal], [HEADLINE_BUDGET]).captured(values)[0])


def _by_kind_of_error(
    relevant: RelevantVoxels, reference: RegionMask, signal: str
) -> Iterator[tuple[tuple[str, str], float]]:
    if not relevant.wrong.any():
        yield from (((FIX_RATE, rate), 0.0) for rate in SETTINGS[FIX_RATE])
        return
    missed = relevant.is_true[relevant.wrong]
    kinds = {("target", "all"): missed | ~missed, ("target", "missed"): missed}
    kinds["target", "false"] = ~missed
    for width in SETTINGS["boundary_width"]:
        edge = boundary(reference.mask, int(width), reference.flat_axis)
        kinds["boundary_width", width] = relevant.at_errors(edge)
    for key, sought in kinds.items():
        if sought.any():
            yield key, _captured(relevant, signal, sought) / sought.sum()
    captured = np.array([_captured(relevant, signal, sought) for sought in (missed, ~missed)])
    for rate in SETTINGS[FIX_RATE]:
        yield (FIX_RATE, rate), missed.size - float(rate) * captured.sum()
    for cost in SETTINGS["miss_cost"]:
        costs = np.array([float(cost), 1.0])
        yield ("miss_cost", cost), costs @ captured / (costs @ [missed.sum(), (~missed).sum()])
