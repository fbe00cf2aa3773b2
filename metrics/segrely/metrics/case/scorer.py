"""Scoring a case under all its conditions. `study` and `evaluate` both come through here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import numpy as np

from segrely.core.image.boxes import Crop
from segrely.core.image.volume import Array
from segrely.core.runtime.progress import StageTimes
from segrely.core.task.raters import RaterMask
from segrely.core.task.task import annotated
from segrely.core.task.unlabelled import UNLABELLED, unscored_regions
from segrely.metrics.case import records
from segrely.metrics.case.records import (
    CaseResult,
    GroundTruth,
    PredictedSample,
    Row,
)
from segrely.metrics.case.viewer_data import ViewerCaseBuilder
from segrely.metrics.case.voxel_counts import voxel_counts_of
from segrely.metrics.case.worst_cases import NO_SLICE, CaseSnapshot, select_worst_cases, worst_slice
from segrely.metrics.decisions.deferral_statistics import (
    DEFERRAL,
    MEAN,
    MISSING,
    RAW,
    RELEVANT,
    VOXEL,
    DeferralStatistics,
    SampleStatistics,
    deferral_statistics_of,
)
from segrely.metrics.decisions.failures import reference_shape
from segrely.metrics.decisions.strata import Strata, chow_statistics, sensitivity_statistics
from segrely.metrics.recalibration.losses import completed
from segrely.metrics.scores.agreement import Panel
from segrely.metrics.scores.masks import RegionMask, region_masks
from segrely.metrics.scores.plausibility import label_overlaps, no_overlaps
from segrely.metrics.scores.qu_brats import qu_brats_of_probability
from segrely.metrics.scores.reliability import (
    BINS,
    DISAGREEMENT,
    INFORMATION,
    RelevantVoxels,
    reliability_of,
)
from segrely.metrics.scores.segmentation import averageable_scores, by_voxels_alone, region_overlaps
from segrely.schemas.cohort.site_files import CaseInfo
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictions.records import Prediction
from segrely.schemas.predictors import primary
from segrely.schemas.prepared import Strength
from segrely.schemas.results.calibration import COUNTS_SHAPE
from segrely.schemas.results.metrics import CAPTURE_METRICS, METRICS, TIE_COLUMNS
from segrely.schemas.results.sections import CASE_NUMBERS
from segrely.schemas.study import FULL, HEADLINE_BUDGET, NONE, PLAIN, Study

_MANY_PREDICTIONS = 12
# The share of a mask that may lie outside the field of view without moving a guarantee.
_NEGLIGIBLE_CUT = 0.01


@dataclass(frozen=True, eq=False)
class _RegionScores:
    """All scores of one region of one prediction."""

    values: dict[str, Any]
    bin_totals: Array
    # The predicted mask, or the status that says why there is none.
    predicted: RegionMask | str
    # None without probabilities.
    relevant: RelevantVoxels | None


def score_sample(
    references: Mapping[str, RegionMask],
    prediction: Prediction | str,
    study: Study,
    *,
    population: str,
    foreground: Crop | None,
) -> dict[str, _RegionScores]:
    """Compute every metric of the regions of `references`; NaN where a needed map is lacking.

    In place of a prediction, give the status that says why there is none.
    """
    masks: Mapping[str, RegionMask | str]
    if isinstance(prediction, str):
        masks = dict.fromkeys(references, prediction)
    else:
        first = next(iter(references.values()))
        frame = first.image_shape, first.spacing_mm
        masks = region_masks(prediction.labels, *frame, study.task, first.ignored, references)
    scores = {}
    for region, true in references.items():
        values = dict.fromkeys((*METRICS, "relevant_voxels"), math.nan)
        predicted = masks[region]
        of_masks = averageable_scores(true, predicted, study.convention, population, study.task)
        values |= by_voxels_alone(of_masks) if true.ignored else of_masks
        totals = np.zeros((3, BINS))
        relevant = None
        if isinstance(prediction, Prediction) and prediction.probabilities:
            probability = prediction.probabilities[region]
            relevant = RelevantVoxels(true, probability, signal_roots(prediction, region))
            maps = reliability_of(relevant, voxels=study.voxels, seed=study.seed)
            values, totals = values | maps.scores, maps.bin_totals
            if foreground is not None and isinstance(predicted, RegionMask):
                values |= qu_brats_of_probability(
                    true.mask, predicted.mask, probability, foreground
                )
        scores[region] = _RegionScores(values, totals, predicted, relevant)
    return scores


def signal_roots(prediction: Prediction, region: str) -> dict[str, Crop]:
    """Give a region's maps of disagreement and mutual information, as their square roots."""
    kinds = {
        DISAGREEMENT: prediction.disagreement_sd,
        INFORMATION: prediction.sqrt_mutual_information,
    }
    return {name: maps[region] for name, maps in kinds.items() if maps}


def _at_hand(prediction: Prediction | str, region: str) -> Prediction | str:
    """The prediction with one region's maps alone, which may have to be unpacked or read."""
    if isinstance(prediction, str) or not prediction.probabilities:
        return prediction
    kinds = (kind and {region: kind[region]} for kind in prediction.maps)
    return Prediction(prediction.labels, *kinds)


class CaseScorer:
    """Scores a case. Give it the samples one at a time, the clean one first, then take `result`."""

    def __init__(self, info: CaseInfo, truth: GroundTruth, study: Study, times: StageTimes) -> None:
        self._info, self._truth, self._study, self._times = info, truth, study, times
        with times("scoring"):
            self._true = region_masks(
                truth.reference, truth.grid.shape, truth.grid.spacing_mm, study.task, truth.ignored
            )
            self._shapes = {region: reference_shape(true) for region, true in self._true.items()}
            raters = {1: RaterMask(truth.reference, truth.ignored), **truth.further_raters}
            self._panel = Panel(raters, truth.grid, study.task)
        is_asked_often = len(study.conditions) * len(study.predictors) >= _MANY_PREDICTIONS
        # Each region's distances then take two bytes for each voxel of the foreground.
        if is_asked_often and study.task.is_skull_stripped and truth.near_foreground:
            for true in self._true.values():
                true.expect_many_within(truth.near_foreground)
        self._unscored = unscored_regions(truth.unlabelled, study.task)
        self._has_leaderboard = study.task.is_brats and study.convention != records.LEADERBOARD
        self._rows: list[Row] = []
        self._numbers: list[list[float]] = []
        self._agreements: list[dict[str, float]] = []
        self._leaderboard: list[records.LeaderboardRow] = []
        self._strengths: dict[str, Strength] = {}
        self._snapshots: list[CaseSnapshot] = []
        self._clean_dice: dict[str, float] = {}
        self._clean_labels: Crop | None = None
        self._was_cut = False
        self._stability: dict[str, list[float | None]] = {}
        # Of the last sample's primary predictor, by region.
        self.voxel_counts: Array = np.empty(0)
        self._overlaps = no_overlaps(study.task)
        self.viewer_case = ViewerCaseBuilder(info.case, truth, study)

    def add(self, sample: PredictedSample) -> SampleStatistics:
        """Score a sample, and return its statistics: those of all would fill the memory."""
        sample = self._in_view(sample)
        condition, pictured = sample.condition.name, primary(sample.predictions)
        self._strengths[condition], statistics = sample.strength, SampleStatistics()
        for predictor, prediction in sample.predictions.items():
            if isinstance(prediction, Prediction):
                with self._times("scoring"):
                    prediction = replace(prediction, labels=prediction.labels.trimmed())
            counts: list[Array] | None = [] if predictor == pictured else None
            # One at a time, since a region's maps and masks may each fill the image.
            by_region = {
                region: self._add_region(sample, predictor, prediction, region, statistics, counts)
                for region in self._true
            }
            if predictor == pictured:
                with self._times("viewer"):
                    self._add_pictures(sample, predictor, by_region)
                with self._times("calibration"):
                    self.voxel_counts = np.array(counts)
                    self._add_stability(condition, prediction)
        return statistics

    def _in_view(self, sample: PredictedSample) -> PredictedSample:
        """Cut a photograph's predictions to its field of view, which is its foreground."""
        if not (self._study.task.is_of_photos and (view := self._truth.foreground)):
            return sample
        cut = {
            n: p if isinstance(p, str) else p.within(view) for n, p in sample.predictions.items()
        }
        given, kept = (each[primary(cut)] for each in (sample.predictions, cut))
        if sample.condition == CLEAN and not isinstance(given, str) and not isinstance(kept, str):
            whole, inside = (np.count_nonzero(each.labels.values) for each in (given, kept))
            self._was_cut = bool(inside < (1 - _NEGLIGIBLE_CUT) * whole)
        return replace(sample, predictions=cut)

    def _add_region(
        self,
        sample: PredictedSample,
        predictor: str,
        prediction: Prediction | str,
        region: str,
        statistics: SampleStatistics,
        counts: list[Array] | None,
    ) -> dict[str, Any]:
        """Add a region's row and `statistics`, and give its scores. `counts` are the primary's."""
        true, is_clean, cell = self._true[region], sample.condition == CLEAN, (predictor, region)
        if region in self._unscored:
            return self._add_unscored(sample, predictor, region, counts)
        with self._times("scoring"):
            scored = score_sample(
                {region: true},
                prediction := _at_hand(prediction, region),
                self._study,
                population=self._info.population,
                foreground=self._truth.annotated_foreground,
            )[region]
            self._agreements.append(self._panel.scores(region, scored.predicted))
            if is_clean and self._has_leaderboard:
                self._add_leaderboard(predictor, region, scored.predicted)
        values = {**scored.values, **self._shapes[region], "member_dice": math.nan}
        if counts is not None:
            with self._times("calibration"):
                counts.append(
                    voxel_counts_of(true, scored.predicted, prediction, region, self._study.task)
                )
            if values["predicted_volume_mm3"]:
                values["member_dice"] = fmean(sample.member_dice.get(region) or [math.nan])
        if scored.relevant and self._study.decisions != NONE:
            with self._times("decisions"):
                varied = prediction if is_clean else None
                statistics[cell] = self._statistics(scored.relevant, region, varied)
            values |= self._captures(statistics[cell])
        if isinstance(prediction, str):
            # It counts as sure and wrong in each, since a real one could weigh as much.
            scored.bin_totals[0, -1] = self._truth.voxels_at_stake
            statistics[cell] = {(MISSING,): np.array(self._truth.voxels_at_stake)}
        self._rows.append(Row(sample.condition.name, predictor, region, values["status"]))
        bins = scored.bin_totals[:, records.FIRST_BIN :].ravel()
        ties = (values.get(name, math.nan) for name in TIE_COLUMNS)
        self._numbers.append([*(values[name] for name in CASE_NUMBERS), *ties, *bins])
        return scored.values

    def _add_unscored(
        self, sample: PredictedSample, predictor: str, region: str, counts: list[Array] | None
    ) -> dict[str, Any]:
        """Add the row of a region that nobody drew. Even a missing prediction does not count."""
        self._rows.append(Row(sample.condition.name, predictor, region, UNLABELLED))
        self._numbers.append([math.nan] * len(records.ROW_NUMBERS))
        self._agreements.append(self._panel.scores(region, UNLABELLED))
        if counts is not None:
            # As of two empty masks, which no calibration counts.
            counts.append(completed(np.zeros(COUNTS_SHAPE, int), self._truth.grid.shape))
        return dict.fromkeys(CASE_NUMBERS, math.nan) | {"status": UNLABELLED}

    def result(self) -> CaseResult:
        """Give the scores of all samples so far."""
        agreements = self._agreements or [{}]
        return CaseResult(
            self._rows,
            np.array(self._numbers, np.float64),
            self._leaderboard,
            self._strengths,
            self._stability,
            self._snapshots,
            self._overlaps,
            self._truth.grid.spacing_mm,
            self._truth.checksum,
            self._truth.ignored_voxels,
            self._truth.grid.flat_axis is not None,
            self._was_cut,
            {name: np.array([own[name] for own in agreements]) for name in agreements[0]},
        )

    @cached_property
    def _strata(self) -> dict[str, Strata]:
        return {
            region: Strata(true.mask, self._panel.dissent(region), true.flat_axis)
            for region, true in self._true.items()
        }

    def _statistics(
        self,
        relevant: RelevantVoxels,
        region: str,
        varied: Prediction | str | None,
    ) -> DeferralStatistics:
        """Compute the deferral statistics. A full study also scores `varied` by other protocols."""
        budgets, true = self._study.budgets, self._true[region]
        is_full = self._study.decisions == FULL
        statistics = deferral_statistics_of(relevant, budgets, full=is_full)
        if is_full:
            statistics |= chow_statistics(relevant)
        if true.ignored:
            return statistics  # The rest asks where the reference's surface lies.
        statistics |= self._strata[region].statistics(relevant, budgets)
        if is_full and isinstance(varied, Prediction):
            probability, roots = varied.maps.probabilities[region], signal_roots(varied, region)
            statistics |= sensitivity_statistics(relevant, true, probability, roots)
        return statistics

    def _captures(self, statistics: DeferralStatistics) -> dict[str, float]:
        place = self._study.budgets.index(HEADLINE_BUDGET)
        keys = {m: (MEAN, DEFERRAL, s, RAW, VOXEL, RELEVANT) for m, s in CAPTURE_METRICS.items()}
        return {name: statistics[key][0, place] for name, key in keys.items() if key in statistics}

    def _add_stability(self, condition: str, prediction: Prediction | str) -> None:
        """Compare with the clean mask. A missing one is the least stable, as it fails any bound."""
        labels = None if isinstance(prediction, str) else prediction.labels
        if condition == CLEAN.name:
            if labels is not None:
                # A copy, since a view would keep the whole prediction in memory.
                trimmed = labels.trimmed()
                self._clean_labels = Crop(trimmed.values.copy(order="F"), trimmed.origin)
        elif labels is None or self._clean_labels is None:
            self._stability[condition] = [0.0] * len(self._study.regions)
        else:
            spacing_mm, task = self._truth.grid.spacing_mm, self._study.task
            overlaps = region_overlaps(self._clean_labels, labels, spacing_mm, task)
            self._stability[condition] = [dice for dice, _ in overlaps.values()]

    def _add_leaderboard(self, predictor: str, region: str, predicted: RegionMask | str) -> None:
        true, population, task = self._true[region], self._info.population, self._study.task
        scores = averageable_scores(true, predicted, records.LEADERBOARD, population, task)
        scores = by_voxels_alone(scores) if true.ignored else scores
        numbers = [scores[name] for name in records.LEADERBOARD_NUMBERS]
        self._leaderboard.append(records.LeaderboardRow(predictor, region, numbers))

    def _add_pictures(
        self, sample: PredictedSample, predictor: str, by_region: dict[str, dict[str, Any]]
    ) -> None:
        condition, truth = sample.condition.name, self._truth
        prediction = sample.predictions[predictor]
        scored = {r: s for r, s in by_region.items() if r not in self._unscored} or by_region
        dice = {r: float(np.nan_to_num(s["dice"], nan=1.0)) for r, s in scored.items()}
        if self._study.convention == PLAIN:
            present = [r for r, s in scored.items() if s["status"] != "both_empty"]
            dice = {region: dice[region] for region in present} or dice
        if sample.condition == CLEAN:
            self._clean_dice = dice
        region_dice = [scores["dice"] for scores in by_region.values()]
        add_frame = partial(self.viewer_case.add, predictor=predictor, region_dice=region_dice)
        if isinstance(prediction, str):
            add_frame(condition, None, 0.0)
            return
        if truth.ignored:  # Or the pictures would show errors that are not scored.
            prediction = replace(prediction, labels=annotated(prediction.labels, truth.ignored))
        if truth.unlabelled:
            values = prediction.labels.values
            drawn = np.asfortranarray(values * ~np.isin(values, truth.unlabelled))
            prediction = replace(prediction, labels=replace(prediction.labels, values=drawn))
        if sample.condition == CLEAN:
            predicted = prediction.labels.within(truth.reference.box)
            self._overlaps = label_overlaps(truth.reference.values, predicted, self._study.task)
        uncertainties = [scores["uncertainty"] for scores in by_region.values()]
        known = [each for each in uncertainties if each >= 0]
        add_frame(condition, prediction, fmean(dice.values()), fmean(known or [math.nan]))
        names = self._info.case, condition, predictor
        snapshot = CaseSnapshot(*names, dice, self._clean_dice, NO_SLICE)
        self._snapshots = select_worst_cases([*self._snapshots, snapshot])
        if snapshot in self._snapshots:  # Few are kept, so only those are drawn.
            picture = worst_slice(truth.reference, truth.grid, prediction, truth.display)
            self._snapshots[self._snapshots.index(snapshot)] = replace(snapshot, picture=picture)
