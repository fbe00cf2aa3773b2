"""Scoring a case under all its conditions. `study` and `evaluate` both come through here."""

import math
from dataclasses import replace
from functools import cached_property, partial
from statistics import fmean

import numpy as np

from segrely.core.image.boxes import Crop
from segrely.core.image.volume import Array
from segrely.core.runtime.timing import StageTimes
from segrely.core.task.annotation import annotated
from segrely.metrics.case.films import FilmMaker
from segrely.metrics.case.records import (
    FIRST_BIN,
    LEADERBOARD,
    LEADERBOARD_NUMBERS,
    CaseResult,
    GroundTruth,
    LeaderboardRow,
    PredictedSample,
    Row,
)
from segrely.metrics.case.sample import RegionScores, score_sample, signal_roots, voxel_counts
from segrely.metrics.case.snapshots import NO_SLICE, CaseSnapshot, select_worst_cases, worst_slice
from segrely.metrics.case.tallies import Tallied, scoring_plan
from segrely.metrics.decisions.evidence import (
    DEFERRAL,
    LOST,
    MEAN,
    Evidence,
    SampleEvidence,
    deferral_evidence,
)
from segrely.metrics.decisions.failures import reference_shape
from segrely.metrics.decisions.review import RAW, RELEVANT, VOXEL
from segrely.metrics.decisions.sensitivity import sensitivity_evidence
from segrely.metrics.decisions.strata import Strata, chow_evidence
from segrely.metrics.scores.masks import region_masks
from segrely.metrics.scores.relabelling import label_overlaps, no_overlaps
from segrely.metrics.scores.relevant import RelevantVoxels
from segrely.metrics.scores.segmentation import averageable_scores, by_voxels_alone
from segrely.metrics.scores.stability import region_overlaps
from segrely.schemas.cohort import CaseInfo
from segrely.schemas.conditions import CLEAN
from segrely.schemas.metrics import CAPTURE_METRICS
from segrely.schemas.predictions import Prediction
from segrely.schemas.predictors import headline
from segrely.schemas.prepared import Strength
from segrely.schemas.results import CASE_NUMBERS
from segrely.schemas.study import FULL, HEADLINE_BUDGET, NONE, PLAIN, Study
from segrely.schemas.totals import ScoringPlan

_MANY_PREDICTIONS = 12


class CaseScorer:
    """Give it the samples one at a time, the clean one first, and then take its `result`."""

    def __init__(self, info: CaseInfo, truth: GroundTruth, study: Study, times: StageTimes) -> None:
        self._info, self._truth, self._study, self._times = info, truth, study, times
        with times("scoring"):
            self._true = region_masks(
                truth.reference, truth.grid.shape, truth.grid.spacing_mm, study.task, truth.ignored
            )
            self._shapes = {region: reference_shape(true) for region, true in self._true.items()}
        is_asked_often = len(study.conditions) * len(study.predictors) >= _MANY_PREDICTIONS
        # Each region's distances then take two bytes for each voxel of the brain.
        if is_asked_often and study.task.is_skull_stripped and truth.near_brain:
            for true in self._true.values():
                true.expect_many_within(truth.near_brain)
        self._has_leaderboard = study.task.is_brats and study.convention != LEADERBOARD
        self._rows: list[Row] = []
        self._numbers: list[list[float]] = []
        self._leaderboard: list[LeaderboardRow] = []
        self._strengths: dict[str, Strength] = {}
        self._snapshots: list[CaseSnapshot] = []
        self._clean_dice: dict[str, float] = {}
        self._clean_labels: Crop | None = None
        self._stability: dict[str, list[float | None]] = {}
        # Of the last sample's headline predictor, by region.
        self.voxel_counts: Array = np.empty(0)
        self._overlaps = no_overlaps(study.task)
        self.film = FilmMaker(info.case, truth, study)

    def plan(self) -> ScoringPlan:
        """For a device that gives totals in place of maps."""
        assert self._truth.brain is not None
        strata = self._strata if self._study.decisions != NONE else {}
        return scoring_plan(self._true, strata, self._truth.brain, self._study)

    def add(self, sample: PredictedSample) -> SampleEvidence:
        """The evidence is not kept, as that of many conditions would fill the memory."""
        condition, pictured = sample.condition.name, headline(sample.predictions)
        self._strengths[condition], evidence = sample.strength, {}
        for predictor, prediction in sample.predictions.items():
            with self._times("scoring"):
                by_region = score_sample(
                    self._true,
                    prediction,
                    self._study,
                    population=self._info.population,
                    brain=self._truth.annotated_brain,
                )
                if sample.condition == CLEAN and self._has_leaderboard:
                    self._add_leaderboard(predictor, by_region)
            if predictor == pictured:
                with self._times("viewer"):
                    self._add_pictures(sample, predictor, by_region)
                with self._times("calibration"):
                    self.voxel_counts = np.array(
                        [
                            voxel_counts(self._true[region], scored.predicted, prediction, region)
                            for region, scored in by_region.items()
                        ]
                    )
                    self._add_stability(condition, prediction)
            for region, scored in by_region.items():
                values = {**scored.values, **self._shapes[region], "member_dice": math.nan}
                if predictor == pictured and values["predicted_volume_mm3"]:
                    values["member_dice"] = fmean(sample.member_dice.get(region) or [math.nan])
                if scored.relevant and self._study.decisions != NONE:
                    with self._times("decisions"):
                        varied = prediction if sample.condition == CLEAN else None
                        evidence[predictor, region] = self._evidence(
                            scored.relevant, region, varied
                        )
                    values |= self._captures(evidence[predictor, region])
                if isinstance(prediction, str):
                    # It counts as sure and wrong in each, since a real one could weigh as much.
                    scored.bin_totals[0, -1] = self._truth.voxels_at_stake
                    evidence[predictor, region] = {(LOST,): np.array(self._truth.voxels_at_stake)}
                self._rows.append(Row(condition, predictor, region, values["status"]))
                bins = scored.bin_totals[:, FIRST_BIN:].ravel()
                self._numbers.append([*(values[name] for name in CASE_NUMBERS), *bins])
        return evidence

    def result(self) -> CaseResult:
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
        )

    @cached_property
    def _strata(self) -> dict[str, Strata]:
        second = self._truth.second_rater
        return {
            region: Strata(
                true.mask,
                second and Crop(self._study.task.mask(second.values, region), second.origin),
            )
            for region, true in self._true.items()
        }

    def _evidence(
        self, relevant: RelevantVoxels | Tallied, region: str, varied: Prediction | str | None
    ) -> Evidence:
        """A full study also scores `varied` under other choices of the protocol."""
        budgets, is_full, true = (
            self._study.budgets,
            self._study.decisions == FULL,
            self._true[region],
        )
        if isinstance(relevant, Tallied):
            return relevant.evidence(self._strata[region], budgets)
        evidence = deferral_evidence(relevant, budgets, full=is_full)
        if is_full:
            evidence |= chow_evidence(relevant)
        if true.ignored:
            return evidence  # The rest asks where the reference's surface lies.
        evidence |= self._strata[region].evidence(relevant, budgets)
        if is_full and isinstance(varied, Prediction):
            probability, roots = varied.maps[0][region], signal_roots(varied, region)
            evidence |= sensitivity_evidence(relevant, true, probability, roots)
        return evidence

    def _captures(self, evidence: Evidence) -> dict[str, float]:
        place = self._study.budgets.index(HEADLINE_BUDGET)
        keys = {m: (MEAN, DEFERRAL, s, RAW, VOXEL, RELEVANT) for m, s in CAPTURE_METRICS.items()}
        return {metric: evidence[key][0, place] for metric, key in keys.items() if key in evidence}

    def _add_stability(self, condition: str, prediction: Prediction | str) -> None:
        """A missing mask counts as the least stable, as it fails every bound of a calibration."""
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

    def _add_leaderboard(self, predictor: str, by_region: dict[str, RegionScores]) -> None:
        population, task = self._info.population, self._study.task
        for region, true in self._true.items():
            predicted = by_region[region].predicted
            scores = averageable_scores(true, predicted, LEADERBOARD, population, task)
            scores = by_voxels_alone(scores) if true.ignored else scores
            numbers = [scores[name] for name in LEADERBOARD_NUMBERS]
            self._leaderboard.append(LeaderboardRow(predictor, region, numbers))

    def _add_pictures(
        self, sample: PredictedSample, predictor: str, by_region: dict[str, RegionScores]
    ) -> None:
        prediction, truth = sample.predictions[predictor], self._truth
        dice = {r: float(np.nan_to_num(s.values["dice"], nan=1.0)) for r, s in by_region.items()}
        if self._study.convention == PLAIN:
            dice = {
                r: dice[r] for r, s in by_region.items() if s.values["status"] != "both_empty"
            } or dice
        if sample.condition == CLEAN:
            self._clean_dice = dice
        region_dice = [scored.values["dice"] for scored in by_region.values()]
        add_frame = partial(
            self.film.add, sample.condition.name, predictor=predictor, region_dice=region_dice
        )
        if isinstance(prediction, str):
            add_frame(None, 0.0)
            return
        if truth.ignored:  # Or the pictures would show errors that are not scored.
            prediction = replace(prediction, labels=annotated(prediction.labels, truth.ignored))
        if sample.condition == CLEAN:
            predicted = prediction.labels.within(truth.reference.box)
            self._overlaps = label_overlaps(truth.reference.values, predicted, self._study.task)
        doubts = [
            s.values["uncertainty"] for s in by_region.values() if s.values["uncertainty"] >= 0
        ]
        add_frame(prediction, fmean(dice.values()), fmean(doubts or [math.nan]))
        names = self._info.case, sample.condition.name, predictor
        snapshot = CaseSnapshot(*names, dice, self._clean_dice, NO_SLICE)
        # Few are kept, so only those are drawn.
        self._snapshots = [
            replace(
                each, picture=worst_slice(truth.reference, truth.grid, prediction, truth.display)
            )
            if each is snapshot
            else each
            for each in select_worst_cases([*self._snapshots, snapshot])
        ]
