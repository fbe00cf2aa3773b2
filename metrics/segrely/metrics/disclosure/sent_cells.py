"""Each cell of a submission, so that no sum or difference of cells gives one patient's value.

Most are those of `results.yaml`. The others are coarser, or withheld.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array, Mask
from segrely.metrics.case.records import BIN_ROWS, FIRST_BIN
from segrely.metrics.disclosure.case_scores import (
    CaseScores,
    moments,
    rise_moments,
    with_coarse_error,
)
from segrely.metrics.disclosure.coarsening import Coarsened, in_whole_steps
from segrely.metrics.disclosure.sent_subgroups import release_of
from segrely.metrics.scores.reliability import BINS, calibration_error
from segrely.metrics.statistics.verdicts import HARM_IN_DICE
from segrely.metrics.summaries.describe import ALL_REGIONS
from segrely.metrics.summaries.paired import ALL_KINDS, severity_weights
from segrely.schemas.conditions import CLEAN
from segrely.schemas.factors import POPULATION, subset_name
from segrely.schemas.predictors import ENSEMBLE, MIRRORED, SINGLE
from segrely.schemas.results.metrics import largest_values
from segrely.schemas.results.sections import RARE_REGIONS, Place
from segrely.schemas.study import Study

# With more of a bin's voxels, its totals are nearly that patient's own.
_LARGEST_SHARE = 0.9
Cell = dict[str, Any]
_WITHHELD: Cell = {"n": None}
_MOMENTS = ("n", "mean", "sd", "patients", "se", "clean_mean", "clean_se", "covariance")


class SentCells:
    """Gives what a submission may hold of each cell of the results."""

    def __init__(self, scores: CaseScores, calibration: pd.DataFrame, study: Study) -> None:
        self._calibration = calibration
        self._scores, self._patients, self._study = scores, scores.patients, study
        self._largest = largest_values(study.task)
        levels, self._release = study.sent_levels, cache(partial(release_of, scores, study))
        # By section, what takes a cell and its place.
        self._rules: dict[str, Callable[..., Cell]] = {
            "scores": self._score,
            "scores_all_regions": lambda cell, p, c, m: self._score(cell, p, c, ALL_REGIONS, m),
            "scores_by_group": lambda cell, name, *at: self._subgroup(cell, levels[name], *at),
            "scores_by_population": lambda cell, n, *at: self._subgroup(cell, (POPULATION, n), *at),
            "subgroups": lambda cell, *_: cell,
            "raters": lambda cell, *_: cell,
            "baseline": self._baseline,
            "pooled_ece": self._bins,
            "deferral": lambda cell, *place: self._of_voxels(cell, "capture", *place),
            "change": self._change,
            "paired": lambda cell, *at: self._between(cell, ENSEMBLE, SINGLE, *at),
            "mirroring": lambda cell, name, *at: self._between(cell, name + MIRRORED, name, *at),
            "rise": self._rise,
            "robustness": self._robustness,
            # Its error would tell how far a lone patient with repeat scans lies from the mean.
            "strength": lambda cell, *_: {k: cell[k] for k in ("n", "mean", "sd") if k in cell},
            # It counts pairs of cases by their ranks.
            "warning": lambda cell, *_: cell,
        }

    def __call__(self, section: str, place: Place, cell: Cell) -> Cell | None:
        """None where even a withheld cell would show that the site has such a patient."""
        sent = self._rules[section](cell, *place) if cell["n"] else cell
        return None if section.startswith("scores_by_") and not sent["n"] else sent

    def _score(self, cell: Cell, predictor: str, condition: str, region: str, metric: str) -> Cell:
        run, chosen = self._scores.runs[predictor, condition], self._regions(region)
        if self._is_hidden(run, chosen, metric):
            return _WITHHELD
        exact = self._scores.of(metric).exact[run, chosen]
        # The capped distance may be coarse already, to hide the few over the cap.
        if metric == "hd95_capped" and not _has_moments_of(cell, exact):
            return cell
        has_secret = np.asarray(self._scores.of(metric).is_secret[run, chosen].any(axis=0))
        if self._rests_on_few(run, chosen) or self._patients.are_few(has_secret):
            cell = cell | {"histogram": None}
        return self._restated(cell, self._scores.values_of(run, metric), chosen, metric, run)

    def _baseline(self, cell: Cell, predictor: str, region: str, metric: str) -> Cell:
        run, chosen = self._scores.runs[predictor, CLEAN.name], self._regions(region)
        if self._is_hidden(run, chosen, metric):
            return _WITHHELD
        return self._restated(
            cell, self._scores.values_of(run, metric, missing=False), chosen, metric, run
        )

    def _subgroup(self, cell: Cell, level: tuple[str, str], *place: str) -> Cell:
        predictor, condition, region, metric = place
        run, chosen = self._scores.runs[predictor, condition], self._regions(region)
        own = self._scores.values_of(run, metric)
        allowed = self._release("ece" if metric == "ece" else "dice").by_region
        if self._is_hidden(run, chosen, metric) or (subset_name(*level), region) not in allowed:
            return _WITHHELD
        values = np.where(self._scores.factors.rows(*level), own.values, np.nan)
        return self._restated(cell, Coarsened(values, own.is_coarse), chosen, metric, run)

    def _bins(self, cell: Cell, predictor: str, condition: str, region: str) -> Cell:
        if not self._of_voxels(cell, "ece", predictor, condition, region)["n"]:
            return _WITHHELD
        if not any(cell["voxels"]):
            return cell
        keys = self._calibration[["predictor", "condition", "region"]]
        bins = self._calibration[(keys == [predictor, condition, region]).all(axis=1)]
        return _merged_bins(cell, bins, self._patients.min_cases)

    def _of_voxels(self, cell: Cell, metric: str, *place: str) -> Cell:
        """Totals that cannot be made coarse, and in which a missing mask counts by its size."""
        predictor, condition, region, *_ = place
        run, chosen = self._scores.runs[predictor, condition], self._regions(region)
        own, lacks = self._scores.of(metric), self._scores.is_missing[run, chosen].any(axis=0)
        is_changed = ~np.isclose(own.alone.values, own.exact, rtol=0, atol=1e-12)[run, chosen]
        predicted = self._patients.count(self._scores.is_predicted[run, chosen].any(axis=0))
        is_hidden = (
            self._is_hidden(run, chosen, metric)
            or 0 < 2 * predicted < self._patients.min_cases
            or self._patients.are_few(lacks)
            or own.alone.is_coarse[run, chosen].any()
            or (is_changed & own.is_secret[run, chosen]).any()
        )
        return _WITHHELD if is_hidden else cell

    def _change(self, cell: Cell, predictor: str, condition: str, region: str, metric: str) -> Cell:
        own, run = self._scores.changes, self._scores.runs[predictor, condition]
        rare = self._rare_in_change(predictor, condition)
        if not (chosen := self._regions(region) & ~rare).any():
            return _WITHHELD
        changes = Coarsened(own.values[run], own.is_coarse[run])
        if region == ALL_REGIONS and rare.any():
            by_patient = self._patients.sums(np.nansum(changes.values[chosen], axis=0))
            counts = self._patients.sums((~np.isnan(changes.values[chosen])).sum(axis=0))
            clean = self._scores.runs[predictor, CLEAN.name]
            lacking = self._scores.is_missing[[run, clean]].any(axis=0)[chosen].sum()
            harmed = (by_patient < -HARM_IN_DICE * counts).sum()
            cell = cell | {"harmed": harmed, "missing": lacking or None, RARE_REGIONS: rare.sum()}
        return self._restated(cell, changes, chosen, metric)

    def _between(
        self, cell: Cell, first: str, second: str, condition: str, region: str, metric: str
    ) -> Cell:
        runs = [self._scores.runs[each, condition] for each in (first, second)]
        found, chosen = self._scores.differences(metric, *runs), self._regions(region)
        if (self._scores.rare_in(found.values, runs, metric) & chosen).any():
            return _WITHHELD
        return self._restated(cell, found, chosen, metric)

    def _rise(self, cell: Cell, predictor: str, condition: str, region: str, metric: str) -> Cell:
        own = self._scores.of(metric)
        runs = [self._scores.runs[predictor, each] for each in (condition, CLEAN.name)]
        sides = own.paired.values[runs]
        sides[:, np.isnan(sides).any(axis=0)] = np.nan
        chosen = self._regions(region) & ~self._patients.are_few(~np.isnan(sides[0]))
        if np.isnan(sides[0, chosen]).all():
            return _WITHHELD
        clean = self._scores.values_of(runs[1], metric, missing=False)
        step = own.step if clean.is_coarse[chosen].any() else None
        of_clean = moments(clean.values[chosen], self._patients, step)
        step = own.step if own.paired.is_coarse[runs][:, chosen].any() else None
        found = rise_moments(sides[0, chosen], sides[1, chosen], of_clean, self._patients, step)
        return _with(cell, found)

    def _robustness(self, cell: Cell, predictor: str, kind: str) -> Cell:
        kinds, changes = severity_weights(self._study.conditions), self._scores.changes
        parts = list(kinds.values()) if kind == ALL_KINDS else [kinds[kind]]
        weights = {name: weight / len(parts) for part in parts for name, weight in part.items()}
        conditions = [name for own in kinds.values() for name in own]
        rare = np.any([self._rare_in_change(predictor, name) for name in conditions], axis=0)
        runs = [self._scores.runs[predictor, name] for name in weights]
        values = changes.values[runs][:, ~rare]
        counts = (~np.isnan(values)).sum(axis=1)
        if not (is_whole := counts.all(axis=0)).any() or self._patients.are_few(is_whole):
            return _WITHHELD
        means = np.nansum(values, axis=1) / counts.clip(min=1)
        losses = np.where(is_whole, -np.array(list(weights.values())) @ means, np.nan)
        # The changes weigh a case that lacks a level or a region otherwise, and so single it out.
        lacks = (counts < counts.max(axis=1, keepdims=True)).any(axis=0) & counts.any(axis=0)
        step, is_coarse = self._scores.of("dice").step, changes.is_coarse[runs][:, ~rare].any()
        if is_singled_out := bool(self._patients.are_few(lacks)):
            losses = in_whole_steps(losses, is_whole, step)
        found = moments(losses[None], self._patients, step if is_coarse or is_singled_out else None)
        return _with(cell, found) | {RARE_REGIONS: rare.sum() or None}

    def _restated(
        self, cell: Cell, own: Coarsened, chosen: Mask, metric: str, run: int | None = None
    ) -> Cell:
        """The cell with the moments of `own`: the scores of `run`, or else an effect."""
        values, scores = own.values[chosen], self._scores.of(metric)
        if not (is_defined := ~np.isnan(values)).any():
            return _WITHHELD
        step = scores.step if own.is_coarse[chosen].any() else None
        found = moments(values, self._patients, step, grid_step=self._scores.grid_step_of(metric))
        if run is None:
            return _with(cell, found)
        if step:
            found["mean"] = min(max(found["mean"], 0), self._largest.get(metric, math.inf))
        is_secret = is_defined & scores.is_secret[run, chosen]
        kinds = is_defined & ~is_secret, is_secret
        return _with(cell, with_coarse_error(found, *kinds, self._patients, scores.step))

    def _is_hidden(self, run: int, chosen: Mask, metric: str) -> bool:
        """The cell of all regions, less the others, gives the rare ones together."""
        if self._scores.shows_the_missing[run, chosen].any():
            return True
        rare = chosen & self._scores.rare_in(self._scores.of(metric).exact[run], [run], metric)
        return self._rests_on_few(run, rare)

    def _rests_on_few(self, run: int, regions: Mask) -> bool:
        return bool(
            self._patients.are_few(np.asarray(self._scores.is_telling(run)[regions].any(axis=0)))
        )

    def _rare_in_change(self, predictor: str, condition: str) -> Mask:
        runs = [self._scores.runs[predictor, each] for each in (condition, CLEAN.name)]
        return self._scores.rare_in(self._scores.changes.values[runs[0]], runs, "dice")

    def _regions(self, region: str) -> Mask:
        return np.array([region in (each, ALL_REGIONS) for each in self._scores.regions])


def _merged_bins(cell: Cell, bins: pd.DataFrame, min_cases: int) -> Cell:
    """Join each bin that few patients fill to the nearest that many do, or else withhold all.

    `bins` are the cell's rows of `calibration.csv`.
    """
    places = (bins["bin_low"] * BINS).round().to_numpy(int) - FIRST_BIN
    is_shared = (bins["patients"] >= min_cases) & (bins["largest_share"] <= _LARGEST_SHARE)
    if is_shared.all() or min_cases == 1:
        return cell
    if not (shared := places[is_shared]).size:
        return _WITHHELD
    totals = np.array([cell[name] for name in BIN_ROWS], float)
    for place in places[~is_shared]:
        totals[:, shared[np.abs(shared - place).argmin()]] += totals[:, place]
        totals[:, place] = 0
    missing = cell.get("lost", 0)
    ece = calibration_error(np.column_stack([totals, (missing, missing, 0)]))
    return cell | dict(zip(BIN_ROWS, totals.tolist(), strict=True)) | {"ece": ece}


def _with(cell: Cell, found: dict[str, float]) -> Cell:
    return {name: value for name, value in cell.items() if name not in _MOMENTS} | found


def _has_moments_of(cell: Cell, values: Array) -> bool:
    own = values[~np.isnan(values)]
    return own.size < 2 or np.allclose([cell["mean"], cell["sd"]], [own.mean(), own.std(ddof=1)])
