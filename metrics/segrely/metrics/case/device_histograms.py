"""Scoring from a device's totals: what it must be told, and what its totals mean."""

from collections.abc import Mapping, Sequence

import numpy as np

from segrely.core.image.boxes import Crop, box_around, overlap, widened
from segrely.core.image.probability_codes import all_codes
from segrely.core.image.volume import Array
from segrely.metrics.decisions.deferral_statistics import (
    COMPONENT,
    NEAR_PREDICTION,
    PATCH,
    PATCH_VOXELS,
    RAW,
    RELEVANT,
    DeferralStatistics,
    DomainTotals,
    statistics_of_totals,
)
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
from segrely.schemas.predictions.device_histograms import (
    SUMMED_UNIT,
    TALLIED_MARKS,
    Mark,
    RegionTotals,
    ScoringPlan,
)
from segrely.schemas.study import NONE, Study

SIGNALS = (UNCERTAINTY, DISAGREEMENT, INFORMATION)


def scoring_plan(
    references: Mapping[str, RegionMask],
    strata: Mapping[str, Strata],
    foreground: Crop,
    study: Study,
) -> ScoringPlan:
    near = {r: true.grown(neighbours=6, passes=RELEVANT_DILATION) for r, true in references.items()}
    boxes = [
        widened(foreground.box, RELEVANT_DILATION),
        *(each.mask.box for each in near.values() if each.size),
    ]
    box = widened(box_around(boxes), 0, next(iter(references.values())).image_shape)
    in_foreground, marks = foreground.part(box).values * np.uint8(Mark.BRAIN), {}
    for region, true in references.items():
        marks[region] = Crop.at(box, in_foreground.copy(order="F"))
        parts = [(true.mask, Mark.TRUE), (near[region].mask, Mark.NEAR_TRUE)]
        for part, factor in [*parts, *([(strata[region].marks, 1)] if strata else [])]:
            shared = overlap(box, part.box)
            marks[region].within(shared)[...] |= part.within(shared) * np.uint8(factor)
    codes = all_codes(np.dtype(np.int16))
    summands = [(summed_values(name, codes) / SUMMED_UNIT).astype(np.int64) for name in SIGNALS]
    return ScoringPlan(
        marks,
        RELEVANT_DILATION,
        PATCH_VOXELS,
        filter_steps(codes),
        summands,
        study.voxels,
        study.seed,
        has_units=study.decisions != NONE,
    )


class DeviceHistograms:
    """Stands in for `RelevantVoxels`."""

    def __init__(self, totals: RegionTotals) -> None:
        self._totals = totals
        self._levels, self._near = (
            _levels(totals.tallies),
            _levels(totals.tallies, Mark.NEAR_PREDICTION),
        )

    def reliability(self) -> Reliability:
        sampled = self._totals.sampled_tallies
        scored = self._levels if sampled is None else _levels(sampled)
        return reliability_of_levels(
            scored, self._near, int(self._levels[UNCERTAINTY].voxels.sum())
        )

    def evidence(self, strata: Strata, budgets: Sequence[float]) -> DeferralStatistics:
        totals, domains, errors = self._totals, {}, {}
        assert totals.domains is not None
        for number, (domain, levels) in enumerate(
            ((RELEVANT, self._levels), (NEAR_PREDICTION, self._near))
        ):
            by_component = _by_component(totals.runs[number], totals.domains, number)
            scale = np.array([1, 1, *[SUMMED_UNIT] * len(levels)])[:, None]
            units = {PATCH: totals.patches[number] * scale, COMPONENT: by_component * scale}
            domains[domain] = DomainTotals(levels, units, [(name, RAW) for name in levels])
        for name, tally in zip(SIGNALS, totals.tallies, strict=False):
            keys, counts = _having(tally, Mark.WRONG)
            errors[name] = keys // TALLIED_MARKS, keys % TALLIED_MARKS, counts
        found = statistics_of_totals(domains, budgets)
        return found | strata.statistics_of_errors(self._levels, errors, budgets)


def _having(tally: Array, mark: int) -> Array:
    return np.asarray(tally[:, tally[0] & int(mark) == mark])


def _levels(tallies: Sequence[Array], mark: int = 0) -> dict[str, ErrorHistogram]:
    levels = {}
    for name, tally in zip(SIGNALS, tallies, strict=False):
        keys, counts = _having(tally, mark)
        values, level_of = np.unique(keys // TALLIED_MARKS, return_inverse=True)
        weights = counts, counts * (keys & int(Mark.WRONG) > 0)
        sums = (np.bincount(level_of, each).astype(np.int64) for each in weights)
        levels[name] = ErrorHistogram(values.astype(np.int16), *sums)
    return levels


def _by_component(runs: Array, domains: Crop, above: int) -> Array:
    """A run lies in one component."""
    numbers = components(domains.values > above)[0].ravel(order="F").take(runs[-1])
    return np.array([np.bincount(numbers, row)[1:] for row in runs[:-1]])
