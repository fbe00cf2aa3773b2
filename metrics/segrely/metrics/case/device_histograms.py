"""The device path (`--resident`): what a device must be told, and the scores of its totals."""

from collections.abc import Mapping, Sequence

import numpy as np

from segrely.core.image.boxes import Crop, box_around, overlap, widened
from segrely.core.image.probability_codes import all_codes
from segrely.core.image.volume import Array
from segrely.metrics.decisions import deferral_statistics
from segrely.metrics.decisions.deferral_statistics import COMPONENT, NEAR_PREDICTION, PATCH, RAW
from segrely.metrics.decisions.strata import Strata
from segrely.metrics.scores.masks import RegionMask
from segrely.metrics.scores.qu_brats import filter_steps
from segrely.metrics.scores.reliability import (
    DISAGREEMENT,
    INFORMATION,
    RELEVANT_DILATION,
    UNCERTAINTY,
    ErrorHistogram,
    Reliability,
    reliability_of_levels,
    summed_values,
)
from segrely.metrics.scores.surfaces import components
from segrely.schemas.predictions.device_histograms import COUNTED_MARKS, RegionTotals, ScoringPlan
from segrely.schemas.predictions.records import SUMMED_UNIT, Mark
from segrely.schemas.study import NONE, Study

_SIGNALS = (UNCERTAINTY, DISAGREEMENT, INFORMATION)


def scoring_plan(
    references: Mapping[str, RegionMask],
    strata: Mapping[str, Strata],
    foreground: Crop,
    study: Study,
) -> ScoringPlan:
    """Mark a case's voxels, and tabulate what the scores make of each stored value."""
    near = {r: true.grown(neighbours=6, passes=RELEVANT_DILATION) for r, true in references.items()}
    boxes = [
        widened(foreground.box, RELEVANT_DILATION),
        *(each.mask.box for each in near.values() if each.size),
    ]
    box = widened(box_around(boxes), 0, next(iter(references.values())).image_shape)
    in_foreground, marks = foreground.part(box).values * np.uint8(Mark.FOREGROUND), {}
    for region, true in references.items():
        marks[region] = Crop.at(box, in_foreground.copy(order="F"))
        parts = [(true.mask, Mark.TRUE), (near[region].mask, Mark.NEAR_TRUE)]
        for part, factor in [*parts, *([(strata[region].marks, 1)] if strata else [])]:
            shared = overlap(box, part.box)
            marks[region].within(shared)[...] |= part.within(shared) * np.uint8(factor)
    codes = all_codes(np.dtype(np.int16))
    summands = [(summed_values(name, codes) / SUMMED_UNIT).astype(np.int64) for name in _SIGNALS]
    return ScoringPlan(
        marks,
        RELEVANT_DILATION,
        deferral_statistics.PATCH_VOXELS,
        filter_steps(codes),
        summands,
        study.voxels,
        study.seed,
        has_units=study.decisions != NONE,
    )


class DeviceHistograms:
    """A region's totals, which give the scores that `RelevantVoxels` gives on the host."""

    def __init__(self, totals: RegionTotals) -> None:
        self._totals = totals
        self._relevant = _by_signal(totals.histograms)
        self._near = _by_signal(totals.histograms, Mark.NEAR_PREDICTION)

    def reliability(self) -> Reliability:
        """The region's reliability scores."""
        sampled = self._totals.sampled_histograms
        scored = self._relevant if sampled is None else _by_signal(sampled)
        voxels = int(self._relevant[UNCERTAINTY].voxels.sum())
        return reliability_of_levels(scored, self._near, voxels)

    def evidence(
        self, strata: Strata, budgets: Sequence[float]
    ) -> deferral_statistics.DeferralStatistics:
        """The region's statistics of deferral, overall and by stratum."""
        totals, domains, errors = self._totals, {}, {}
        assert totals.domains is not None
        by_domain = {deferral_statistics.RELEVANT: self._relevant, NEAR_PREDICTION: self._near}
        for number, (domain, by_signal) in enumerate(by_domain.items()):
            by_component = _by_component(totals.runs[number], totals.domains, number)
            scale = np.array([1, 1, *[SUMMED_UNIT] * len(by_signal)])[:, None]
            units = {PATCH: totals.patches[number] * scale, COMPONENT: by_component * scale}
            scores = [(name, RAW) for name in by_signal]
            domains[domain] = deferral_statistics.DomainTotals(by_signal, units, scores)
        for name, histogram in zip(_SIGNALS, totals.histograms, strict=False):
            keys, counts = _having(histogram, Mark.WRONG)
            errors[name] = keys // COUNTED_MARKS, keys % COUNTED_MARKS, counts
        found = deferral_statistics.statistics_of_totals(domains, budgets)
        return found | strata.statistics_of_errors(self._relevant, errors, budgets)


def _having(histogram: Array, mark: int) -> Array:
    return np.asarray(histogram[:, histogram[0] & int(mark) == mark])


def _by_signal(histograms: Sequence[Array], mark: int = 0) -> dict[str, ErrorHistogram]:
    by_signal = {}
    for name, histogram in zip(_SIGNALS, histograms, strict=False):
        keys, counts = _having(histogram, mark)
        values, places = np.unique(keys // COUNTED_MARKS, return_inverse=True)
        weights = counts, counts * (keys & int(Mark.WRONG) > 0)
        sums = (np.bincount(places, each).astype(np.int64) for each in weights)
        by_signal[name] = ErrorHistogram(values.astype(np.int16), *sums)
    return by_signal


def _by_component(runs: Array, domains: Crop, above: int) -> Array:
    """Sum the runs by the connected component that each lies in."""
    numbers = components(domains.values > above)[0].ravel(order="F").take(runs[-1])
    return np.array([np.bincount(numbers, row)[1:] for row in runs[:-1]])
