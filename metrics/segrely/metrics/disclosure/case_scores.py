"""A cohort's scores as they may be summed, and the moments that may leave.

Arrays are (run, region, case), or (region, case) for one cell, and NaN where there is no value.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array, Mask
from segrely.core.task.unlabelled import UNLABELLED
from segrely.metrics.disclosure.coarsening import (
    NEGLIGIBLE,
    SHARE_RESOLUTION,
    Coarsened,
    Patients,
    in_whole_steps,
    without_lone_differences,
    without_lone_members,
)
from segrely.metrics.disclosure.differencing import disclosable
from segrely.metrics.statistics.verdicts import NOTABLE_RISE_PERCENT
from segrely.metrics.summaries import missing_predictions
from segrely.metrics.summaries.describe import error_parts, metric_columns, records
from segrely.metrics.summaries.factors import Factors
from segrely.schemas.predictors import in_order, primary
from segrely.schemas.results.metrics import JUDGED_SIGNALS, MASK_METRICS
from segrely.schemas.results.submission import TABLES
from segrely.schemas.study import Study

_DICE = ("dice", "dice_unless_both_empty")
# Lengths here are in the task's `grid_step`s.
DISTANCES, _DISTANCE_STEP = ("hd95", "hd95_capped"), 2.0
# It counts penalties, and a count may be of one patient.
_COUNT = "hd95_penalty"
# Each may equal the other for most patients, as lesion-wise Dice does for a single lesion.
_TWINS = {
    "lesion_dice": "dice",
    "nsd": "nsd_1",
    **{near: whole for whole, near in JUDGED_SIGNALS.items()},
}
# Where the Dice values of a cell add up to less, anyone can guess their sum: the model has failed.
_GUESSABLE_DICE = 1.0
# A few patients with repeat scans count as lying this many variances from the mean, or that and a
# multiple of the step. So only an outlier among them shows, and no standard error is too small.
_REPEATS_DISTANCE, _REPEATS_STEP = 2, 4
# Distances on a grid take few values. With a smaller SD, a finer sum could be solved for them all.
_CLOSE_STEPS = 3.0


@dataclass(frozen=True, eq=False)
class _Metric:
    """One metric's values, exact and as they may be summed."""

    # With the penalties of missing masks, which the other arrays lack.
    exact: Array
    is_secret: Mask
    # For differences between runs, and for the cells of one run.
    paired: Coarsened
    alone: Coarsened
    step: float


class CaseScores:
    """All scores of a cohort. The runs begin with clean scans and the submitted predictor.

    With `models`, the column `predictor` names those, in place of one model's predictors.
    """

    def __init__(self, cases: pd.DataFrame, study: Study, models: Sequence[str] = ()) -> None:
        cases, self._are_models = missing_predictions.counting_missing(cases), bool(models)
        scored = models or in_order(cases["predictor"].unique())
        self.predictors = list(models or dict.fromkeys([primary(scored), *scored]))
        self.regions, conditions = study.regions, [each.name for each in study.conditions]
        runs = itertools.product(conditions, self.predictors)
        self.runs = {(predictor, condition): n for n, (condition, predictor) in enumerate(runs)}
        listed = cases.drop_duplicates("case").sort_values(["patient", "case"])
        self.patients = Patients(pd.factorize(listed["patient"])[0], study.min_cases)
        self._grid_step = study.task.grid_step
        self.factors = Factors(listed, study)
        keys = {"condition": conditions, "predictor": self.predictors, "region": self.regions}
        at = [pd.Index(names).get_indexer(pd.Index(cases[key])) for key, names in keys.items()]
        case = pd.Index(listed["case"]).get_indexer(pd.Index(cases["case"]))
        self._places = at[0] * len(self.predictors) + at[1], at[2], case
        self._shape = len(self.runs), len(self.regions), len(listed)
        self._columns, self._metrics = metric_columns(cases, study), dict[str, _Metric]()
        self.is_missing = self._array(missing_predictions.is_missing(cases).to_numpy()) == 1
        self.is_both_empty, self._is_ok, is_invented = (
            self._array((cases["status"] == status).to_numpy()) == 1
            for status in ("both_empty", "ok", "ref_empty")
        )
        self._is_undrawn = self._array((cases["status"] == UNLABELLED).to_numpy()) == 1
        self.is_predicted = self._is_ok | is_invented

    def grid_step_of(self, metric: str) -> float:
        """The step of the grid on which a distance is measured. 0 for any other metric."""
        return self._grid_step * (metric in DISTANCES)

    def of(self, metric: str) -> _Metric:
        """The values of that metric, which are worked out once."""
        if metric not in self._metrics:
            self._metrics[metric] = self._metric(metric)
        return self._metrics[metric]

    def values_of(self, run: int, metric: str, *, missing: bool = True) -> Coarsened:
        """One run's values by region. With `missing`, a missing mask has its penalty."""
        own = self.of(metric)
        penalties = own.exact[run] if missing else np.nan
        values = np.where(self.is_missing[run], penalties, own.alone.values[run])
        values = np.where(np.isnan(own.exact[run]), np.nan, values)
        return Coarsened(values, own.alone.is_coarse[run])

    def rare_in(self, values: Array, runs: list[int], metric: str) -> Mask:
        """Mark the regions that few have. Rightly empty cases may make up half of `min_cases`."""
        is_defined, is_secret = ~np.isnan(values), self.of(metric).is_secret[runs]
        telling = self.patients.count(is_defined & self.is_telling(runs).any(axis=0))
        has_secret = (is_secret & is_defined).any(axis=(0, 2))
        is_bare = (2 * telling < self.patients.min_cases) & has_secret
        return np.asarray(self.patients.are_few(is_defined) | is_bare)

    def is_telling(self, runs: int | list[int]) -> Mask:
        """Anyone knows the scores of two empty masks or of a missing one, so they hide no other."""
        is_known = self.is_both_empty[runs] | self.is_missing[runs]
        return np.asarray(~is_known & ~self._is_undrawn[runs])

    @cached_property
    def shows_the_missing(self) -> Mask:
        """(run, region): whether its sums, set against others, would give those who lack a mask."""
        is_scored = ~self.is_missing & ~self._is_undrawn
        shows = self.patients.are_few(is_scored) & self.is_missing.any(axis=-1)
        # Only the cases with a score of their own hide each other: one of masks, and one of maps.
        hiding = self._is_ok.any(axis=0), (~self.is_both_empty & is_scored).any(axis=0)
        regions = np.flatnonzero(self.is_missing.any(axis=(0, 2)))
        for region, cases in itertools.product(regions, hiding):
            among = cases[region]
            has_mask = ~self.is_missing[:, region, among]
            runs = np.flatnonzero(~shows[:, region] & has_mask.any(axis=-1))
            if distinct := {has_mask[run].tobytes(): has_mask[run] for run in runs}:
                first, *others = distinct.values()
                numbers, least = self.patients.numbers[among], self.patients.min_cases
                answers = [True, *disclosable(others, numbers, least, first)]
                is_safe = dict(zip(distinct, answers, strict=True))
                shows[runs, region] = [not is_safe[has_mask[run].tobytes()] for run in runs]
        return np.asarray(shows)

    @cached_property
    def changes(self) -> Coarsened:
        """The changes in Dice. Two corruptions may do the same to all who have masks."""
        clean = np.arange(len(self.runs)) % len(self.predictors)
        found = self.differences("dice", np.arange(len(self.runs)), clean)
        moved, none = np.nan_to_num(found.values) != 0, np.zeros(self._shape, bool)
        step, kin = self.of("dice").step, np.arange(len(self.runs))
        return without_lone_members(found, moved, none, self.patients, step, kin)

    def differences(self, metric: str, first: Array | int, second: Array | int) -> Coarsened:
        """The differences between runs, over the complete pairs."""
        own = self.of(metric)
        values = own.paired.values[first] - own.paired.values[second]
        values[np.isnan(own.exact[first]) & np.isnan(own.exact[second])] = np.nan
        is_coarse = own.paired.is_coarse[first] | own.paired.is_coarse[second]
        is_coarse = is_coarse | self._has_bare_scores(values, own, first, second)
        # With the other run's sum, a guess of one's would give those who lack its masks.
        for side, other in ((first, second), (second, first)) if metric in _DICE else ():
            lacks = self.patients.are_few(self.is_missing[side] & own.is_secret[other])
            total = np.nansum(own.paired.values[side] * own.is_secret[side], axis=-1)
            is_shown = lacks & (total < _GUESSABLE_DICE) & ~np.isnan(values).all(axis=-1)
            for at in map(tuple, np.argwhere(is_shown)):
                values[at] = in_whole_steps(values[at], ~np.isnan(values[at]), own.step)
            is_coarse = is_coarse | is_shown
        return Coarsened(values, is_coarse)

    def between_models(self, metric: str, first: int, second: int) -> Coarsened:
        """The differences between runs, where a missing mask keeps its penalty."""
        own, runs = self.of(metric), [first, second]
        sides = np.where(self.is_missing[runs], own.exact[runs], own.alone.values[runs])
        values = np.where(np.isnan(own.exact[runs]).all(axis=0), np.nan, sides[0] - sides[1])
        is_coarse = own.alone.is_coarse[runs].any(axis=0)
        return Coarsened(values, is_coarse | self._has_bare_scores(values, own, first, second))

    def _has_bare_scores(
        self, differences: Array, own: _Metric, first: Array | int, second: Array | int
    ) -> Mask:
        """Whether a few differences are from a known score, such as an emptied mask's.

        Each is then that patient's own score, and so large that it makes nearly all the spread.
        """
        is_bare = own.is_secret[first] != own.is_secret[second]
        return self.patients.are_few(is_bare & ~np.isnan(differences))

    def _metric(self, metric: str) -> _Metric:
        exact = self._array(self._columns[metric])
        if metric == _DICE[1]:
            dice = self.of(_DICE[0])
            return _Metric(exact, dice.is_secret, dice.paired, dice.alone, dice.step)
        step, negligible = _resolution_of(metric, self._grid_step)
        # The twin's cells count as earlier runs.
        names = [name for name in (_TWINS.get(metric, ""), metric) if name in self._columns]
        values, secrets = map(np.concatenate, zip(*map(self._with_secrets, names), strict=True))
        found = without_lone_differences(values, secrets, self.patients, step, negligible)
        # Of one model, the cells that would show a missing mask are withheld instead.
        is_ignored = np.concatenate([self.is_missing & (not self._are_models)] * len(names))
        kin = np.arange(len(self.runs)) % len(self.predictors) * self._are_models
        kin = np.concatenate([-1 - kin, kin][-len(names) :])
        alone = without_lone_members(found, secrets, is_ignored, self.patients, step, kin)
        own = slice(-len(self.runs), None)
        paired, alone = (Coarsened(e.values[own], e.is_coarse[own]) for e in (found, alone))
        return _Metric(exact, secrets[own], paired, alone, step)

    def _with_secrets(self, metric: str) -> tuple[Array, Mask]:
        """The values of the masks that are there, and which of them nobody knows."""
        values = self._array(self._columns[metric])
        if metric in _DICE:
            # Two empty masks agree, even where the convention gives them no Dice.
            values[self.is_both_empty & np.isnan(values)] = 1
        values[self.is_missing] = np.nan
        is_secret = ~np.isnan(values) & (metric != _COUNT)
        if metric in (*MASK_METRICS, *DISTANCES):
            is_secret &= self._is_ok
        return values, is_secret

    def _array(self, column: Array) -> Array:
        values = np.full(self._shape, np.nan)
        values[self._places] = column
        return values


def _resolution_of(metric: str, grid_step: float) -> tuple[float, float]:
    """The step of a coarse sum, and the share of one patient's difference that is negligible."""
    # Distances take few values and jump far, so only equal ones count as tied.
    if metric in DISTANCES:
        return _DISTANCE_STEP * grid_step, 0
    return SHARE_RESOLUTION * missing_predictions.SIGNAL_LIMITS.get(metric, 1), NEGLIGIBLE


def moments(
    values: Array, patients: Patients, step: float | None, *, grid_step: float = 0
) -> dict[str, float]:
    """A cell's count, mean and spreads. With a `step`, the spreads are rounded up to such steps."""
    own = values[~np.isnan(values)]
    n, count = own.size, int(patients.count(_cases_in(values)))
    cell = {"n": n, "mean": math.fsum(own.tolist()) / n}
    if n > 1:
        cell["sd"] = rounded_up(float(own.std(ddof=1)), step and step / math.sqrt(n - 1))
    if patients.min_cases > 1 and 0 < own.std() < _CLOSE_STEPS * grid_step:
        cell["mean"] = round(n * cell["mean"] / grid_step) * grid_step / n
    if count != n:
        cell["patients"] = count
    if 1 < count != n:
        variance = _covariances([values], patients, np.ones((1, 1)))[0, 0]
        cell["se"] = rounded_up(math.sqrt(variance), step and step / n)
    return cell


def with_coarse_error(
    cell: dict[str, float], is_known: Mask, is_secret: Mask, patients: Patients, step: float
) -> dict[str, float]:
    """Round `se` up, where a patient has both a score that anyone knows and a secret one.

    It squares each patient's total. So against a cell with another known score, or without it, it
    would give that patient's secret ones.
    """
    has_known, has_secret = (patients.sums(each).any(axis=0) for each in (is_known, is_secret))
    if "se" not in cell or patients.min_cases == 1 or not (has_known & has_secret).any():
        return cell
    return cell | {"se": rounded_up(cell["se"], step / cell["n"])}


def rise_moments(
    after: Array, before: Array, clean: dict[str, float], patients: Patients, step: float | None
) -> dict[str, float]:
    """The ratio of the pairs' means and its error, on the scale of the `clean` scans' moments.

    The pairs' own clean mean, set against that one, would give the patients whom they lack.
    """
    n, count = int((~np.isnan(after)).sum()), int(patients.count(_cases_in(after)))
    mean, clean_mean = (math.fsum(each[~np.isnan(each)].tolist()) / n for each in (after, before))
    cell = {"n": n, "clean_n": n, "patients": count, "mean": mean, "clean_mean": clean_mean}
    is_scaled = min(clean_mean, clean["mean"]) > 0
    ratio, scale = (mean / clean_mean, clean["mean"] / clean_mean) if is_scaled else (0, 1)
    cell |= {"mean": mean * scale, "clean_mean": clean_mean * scale}
    if count < 2:
        return cell
    # The contrasts that verdicts test, in terms of the residual and the clean signal.
    tested = np.array([(1, ratio - each) for each in (ratio, 1, 1 + NOTABLE_RISE_PERCENT / 100)])
    own = _covariances([after - ratio * before, before], patients, tested)
    residual, clean_se = np.sqrt(own.diagonal()).tolist()
    correlation = own[0, 1] / (residual * clean_se) if residual * clean_se and not step else 0
    residual = rounded_up(residual * scale, step and step / n)
    if is_scaled:
        clean_se = clean.get("se", clean["sd"] / math.sqrt(clean["n"]))
    shared = correlation * residual * clean_se
    variance = residual**2 + 2 * ratio * shared + (ratio * clean_se) ** 2
    spreads = {"se": math.sqrt(max(variance, 0)), "clean_se": clean_se}
    return cell | spreads | {"covariance": shared + ratio * clean_se**2}


def _covariances(sides: list[Array], patients: Patients, contrasts: Array) -> Array:
    """Of the sides' means. Where it is coarse, no contrast of them has too small a variance."""
    is_defined = ~np.isnan(sides[0])
    cases = np.nonzero(is_defined)[1]

    def by(units: Array) -> Array:
        index = np.unique(units, return_inverse=True)[1]
        parts = np.array([error_parts(side[is_defined], index) for side in sides])
        return np.asarray(parts @ parts.T)

    exact, scans = by(patients.numbers[cases]), patients.sums(_cases_in(sides[0]))
    if not 0 < (scans > 1).sum() < patients.min_cases:
        return exact
    plain, share = by(cases), float(scans @ (scans - 1) / scans.sum())
    needed, given = (((contrasts @ each) * contrasts).sum(axis=1) for each in (exact, plain))
    distance = (np.max(needed / given.clip(min=1e-24)) - 1) / share
    steps = max(math.ceil((distance - _REPEATS_DISTANCE) / _REPEATS_STEP), 0)
    return plain * (1 + share * (_REPEATS_DISTANCE + steps * _REPEATS_STEP))


def _cases_in(values: Array) -> Mask:
    return np.asarray(~np.isnan(values).all(axis=0))


def rounded_up(value: float, step: float | None) -> float:
    """The next multiple of `step`, if there is one."""
    return math.ceil(round(value / step, 6)) * step if step else value


def sent_differences(
    tests: pd.DataFrame, models: Mapping[str, pd.DataFrame], study: Study
) -> pd.DataFrame:
    """The `tests` between `models`, with the moments that may leave, and with `may_leave`."""
    cases = [own.assign(predictor=name) for name, own in models.items()]
    scores = CaseScores(pd.concat(cases, ignore_index=True), study, list(models))
    return pd.DataFrame(row | _sent(scores, row) for row in records(tests))


def _sent(scores: CaseScores, row: Mapping[str, Any]) -> dict[str, Any]:
    runs = [scores.runs[row[side], row["condition"]] for side in ("first", "second")]
    metric, region = row["metric"], scores.regions.index(row["region"])
    found = scores.between_models(metric, *runs)
    is_telling = ~np.isnan(found.values[region]) & ~scores.is_both_empty[runs, region].all(axis=0)
    if not is_telling.any():
        return {"may_leave": True}
    step = scores.of(metric).step if found.is_coarse[region] else None
    cell = moments(
        found.values[[region]], scores.patients, step, grid_step=scores.grid_step_of(metric)
    )
    may_leave = 2 * int(scores.patients.count(is_telling)) >= scores.patients.min_cases
    return TABLES["ensemble_less_single"].as_sent(cell, metric) | {"may_leave": may_leave}
