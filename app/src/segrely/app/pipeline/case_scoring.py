"""Scoring a case under all its conditions. `study` and `evaluate` both come through here."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from segrely.app.pipeline.case_store import CaseStore, StoredCase
from segrely.core.image.volume import Array, Mask, Volume
from segrely.core.runtime.timing import StageTimes
from segrely.core.task.regions import REGIONS, region_mask
from segrely.metrics.case.sample import score_sample, signal_roots
from segrely.metrics.case.snapshots import CaseSnapshot, select_worst_cases, worst_slice
from segrely.metrics.decisions.evidence import DEFERRAL, MEAN, Evidence, deferral_evidence
from segrely.metrics.decisions.failures import reference_shapes
from segrely.metrics.decisions.review import RAW, RELEVANT, VOXEL
from segrely.metrics.decisions.sensitivity import sensitivity_evidence
from segrely.metrics.decisions.strata import chow_evidence, strata_evidence
from segrely.metrics.scores.relabelling import label_overlaps
from segrely.metrics.scores.relevant import RelevantVoxels
from segrely.metrics.scores.segmentation import scores_for_tables
from segrely.metrics.summaries.cohort import BIN_COLUMNS, FIRST_BIN
from segrely.schemas.conditions import CLEAN, Condition
from segrely.schemas.metrics import CAPTURE_METRICS, MASK_METRICS, of_convention
from segrely.schemas.predictions import Prediction
from segrely.schemas.predictors import headline
from segrely.schemas.prepared import Strength
from segrely.schemas.results import CASE_NUMBERS
from segrely.schemas.study import FULL, HEADLINE_BUDGET, NONE, Study

# The entry of a stored case that holds its scores. Each condition's evidence has one of its name.
SCORES = "scores"
ROW_NAMES = ("condition", "predictor", "region", "status")
ROW_NUMBERS = (*CASE_NUMBERS, *BIN_COLUMNS)
LEADERBOARD = "leaderboard"
LEADERBOARD_NUMBERS = of_convention(LEADERBOARD, MASK_METRICS[: MASK_METRICS.index("f1") + 1])


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """What a case's predictions are judged by, and shown over."""

    reference: Volume
    brain: Mask | None
    display: Mapping[str, Array]
    second_rater: Volume | None = None


@dataclass(frozen=True, eq=False)
class PredictedSample:
    condition: Condition
    strength: Strength
    # For each predictor its prediction, or the status that says why there is none.
    predictions: Mapping[str, Prediction | str]
    # Per region, between the passes behind the headline predictor.
    member_dice: Mapping[str, Sequence[float]] = field(default_factory=dict)


def score_case(
    case: StoredCase,
    truth: GroundTruth,
    samples: Iterable[PredictedSample],
    study: Study,
    store: CaseStore,
    times: StageTimes,
) -> None:
    """`samples` starts with the clean one, and is consumed one at a time."""
    scorer = _CaseScorer(case, truth, study, times)
    with store.writing(case.key) as add:
        for sample in samples:
            evidence = scorer.add(sample)
            with times("decisions"):
                add(sample.condition.name, evidence)
            del sample  # Or its maps would stay in memory while the next is predicted.
        add(SCORES, scorer.scores())


class _CaseScorer:
    def __init__(
        self, case: StoredCase, truth: GroundTruth, study: Study, times: StageTimes
    ) -> None:
        self._info, self._truth, self._study, self._times = case.info, truth, study, times
        self._shapes = reference_shapes(truth.reference.stored)
        self._names: list[list[str]] = []
        self._numbers: list[list[float]] = []
        self._leaderboard: list[list[Any]] = []
        self._strengths: dict[str, dict[str, Any]] = {}
        self._snapshots: list[CaseSnapshot] = []
        self._clean_dice: dict[str, float] = {}
        self._overlaps = np.zeros((3, 3), int)

    def add(self, sample: PredictedSample) -> dict[str, Any]:
        """Returns the sample's evidence by "PREDICTOR REGION", with its keys joined likewise."""
        condition, pictured = sample.condition.name, headline(sample.predictions)
        self._strengths[condition] = asdict(sample.strength)
        evidence, dice = {}, {}
        for predictor, prediction in sample.predictions.items():
            with self._times("scoring"):
                by_region = score_sample(
                    self._truth.reference,
                    prediction,
                    self._study,
                    population=self._info.population,
                    brain=self._truth.brain,
                )
                if sample.condition == CLEAN and self._study.convention != LEADERBOARD:
                    self._add_leaderboard(predictor, prediction)
            for region, scored in by_region.items():
                values = {**scored.values, **self._shapes[region], "member_dice": math.nan}
                if predictor == pictured:
                    dice[region] = 1.0 if math.isnan(values["dice"]) else values["dice"]
                if predictor == pictured and values["predicted_volume_mm3"]:
                    values["member_dice"] = fmean(sample.member_dice.get(region) or [math.nan])
                if scored.relevant and self._study.decisions != NONE:
                    with self._times("decisions"):
                        found = self._evidence(
                            scored.relevant, prediction, region, sample.condition
                        )
                    values |= self._captures(found)
                    evidence[f"{predictor} {region}"] = {" ".join(k): v for k, v in found.items()}
                self._names.append([condition, predictor, region, values["status"]])
                bins = scored.bin_totals[:, FIRST_BIN:].ravel()
                self._numbers.append([*(values[name] for name in CASE_NUMBERS), *bins])
        self._add_snapshot(sample, pictured, dice)
        return evidence

    def scores(self) -> dict[str, Any]:
        return {
            "names": self._names,
            "numbers": np.array(self._numbers, np.float64),
            "leaderboard": self._leaderboard,
            "strengths": self._strengths,
            "snapshots": [asdict(snapshot) for snapshot in self._snapshots],
            "label_overlaps": self._overlaps,
            "spacing_mm": self._truth.reference.grid.spacing_mm,
        }

    def _evidence(
        self,
        relevant: RelevantVoxels,
        prediction: Prediction | str,
        region: str,
        condition: Condition,
    ) -> Evidence:
        budgets, second = self._study.budgets, self._truth.second_rater
        is_full = self._study.decisions == FULL
        evidence = deferral_evidence(relevant, budgets, full=is_full)
        rated = None if second is None else region_mask(second.stored, region)
        evidence |= strata_evidence(relevant, budgets, rated)
        if is_full:
            evidence |= chow_evidence(relevant)
        if is_full and condition == CLEAN and not isinstance(prediction, str):
            true = region_mask(self._truth.reference.stored, region)
            probability = (prediction.probabilities or {})[region]
            evidence |= sensitivity_evidence(
                relevant, true, probability, signal_roots(prediction, region)
            )
        return evidence

    def _captures(self, evidence: Evidence) -> dict[str, float]:
        place = self._study.budgets.index(HEADLINE_BUDGET)
        keys = {m: (MEAN, DEFERRAL, s, RAW, VOXEL, RELEVANT) for m, s in CAPTURE_METRICS.items()}
        return {metric: evidence[key][0, place] for metric, key in keys.items() if key in evidence}

    def _add_leaderboard(self, predictor: str, prediction: Prediction | str) -> None:
        reference = self._truth.reference
        scores = scores_for_tables(
            reference.stored,
            prediction if isinstance(prediction, str) else prediction.labels,
            spacing_mm=reference.grid.spacing_mm,
            convention=LEADERBOARD,
            population=self._info.population,
        )
        self._leaderboard += [
            [predictor, region, *(scores[region][name] for name in LEADERBOARD_NUMBERS)]
            for region in REGIONS
        ]

    def _add_snapshot(
        self, sample: PredictedSample, predictor: str, dice: dict[str, float]
    ) -> None:
        prediction, reference = sample.predictions[predictor], self._truth.reference
        if sample.condition == CLEAN:
            self._clean_dice = dice
        if isinstance(prediction, str):
            return
        if sample.condition == CLEAN:
            self._overlaps = label_overlaps(reference.stored, prediction.labels)
        picture = worst_slice(reference, prediction, self._truth.display)
        names = self._info.case, sample.condition.name, predictor
        snapshot = CaseSnapshot(*names, dice, self._clean_dice, picture)
        self._snapshots = select_worst_cases([*self._snapshots, snapshot])
