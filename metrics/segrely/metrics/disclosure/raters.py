"""Which of the raters' figures may leave a site. They are exact, or withheld.

The patients with a second rater are a subgroup, and the model's Dice with the raters is nearly
its Dice with the reference. So set against the Dice that leaves anyway, it could give the others'.
The gap alone does not, while the raters' own agreement stays at the site and cannot be guessed.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array, Mask
from segrely.metrics.disclosure.case_scores import CaseScores, moments, with_coarse_error
from segrely.metrics.disclosure.coarsening import (
    NEGLIGIBLE,
    SHARE_RESOLUTION,
    Patients,
    without_lone_differences,
    without_lone_members,
)
from segrely.metrics.disclosure.sent_subgroups import release_of
from segrely.metrics.summaries.describe import ALL_REGIONS
from segrely.metrics.summaries.raters import judged_regions, patient_moments
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results.raters import (
    BETWEEN,
    COUNT,
    DELTA,
    SENT_RATER_METRICS,
    WITH_ALL,
    WITH_FIRST,
    WITH_FURTHER,
)
from segrely.schemas.study import Study

# Anyone can guess the sum of the raters' Dice, if it is nearer than this to none or to perfect.
_GUESSABLE = 1.0
# The Dice with the reference, which leaves anyway.
_DICE = "dice"


@dataclass(frozen=True, eq=False)
class _Scores:
    """Arrays of (region, case) by metric, and which of their values nobody knows."""

    values: Mapping[str, Array]
    is_secret: Mapping[str, Mask]
    patients: Patients

    def summed(self) -> "_Scores":
        """Each case's sum over the regions, as one region."""
        values = {
            name: np.where(np.isnan(own).all(axis=0), np.nan, np.nansum(own, axis=0))[None]
            for name, own in self.values.items()
        }
        secrets = {name: np.asarray(own.any(axis=0))[None] for name, own in self.is_secret.items()}
        return _Scores(values, secrets, self.patients)

    def are_shared(self, *metrics: str) -> bool:
        """Whether no cell of these rests on a patient or two, alone or set against another."""
        values = np.array([self.values[name] for name in metrics])
        secrets, step = np.array([self.is_secret[name] for name in metrics]), SHARE_RESOLUTION
        found = without_lone_differences(values, secrets, self.patients, step, NEGLIGIBLE)
        none, kin = np.zeros_like(secrets), np.arange(len(metrics))
        found = without_lone_members(found, secrets, none, self.patients, step, kin)
        return not found.is_coarse.any() and np.allclose(found.values, values, 0, 1e-12, True)


def rater_cells(cohort: CaseScores, cases: pd.DataFrame, study: Study) -> pd.DataFrame:
    """The rows of the section `raters`, for the submitted mask on clean scans."""
    clean = cases[(cases["condition"] == CLEAN.name) & (cases["predictor"] == cohort.predictors[0])]
    clean = clean.assign(place=pd.Categorical(clean["region"], study.regions))
    clean = clean.sort_values(["place", "patient", "case"])
    scores = _scores_of(clean, cohort)
    counts = clean[COUNT].to_numpy(int)[: cohort.patients.numbers.size]
    regions = {
        region: np.array([region in (each, ALL_REGIONS) for each in study.regions])
        for region in judged_regions(study.regions)
    }
    # They come last, so no other figure gives way to them.
    release = release_of(cohort, study, _DICE)
    is_separable = [
        release.is_exact and release.admits(chosen[:, None] & (counts > 1))
        for chosen in regions.values()
    ]
    between = np.where(scores.is_secret[BETWEEN], scores.values[BETWEEN], np.nan)
    cover = np.nansum([between, 1 - between], axis=-1)
    overall = _allowed(scores.summed(), is_separable[0], cover.sum(axis=1))
    # With the other means, it would give those few patients who have another number of raters.
    overall -= {WITH_FURTHER} if np.unique(counts[counts > 1]).size > 1 else set()
    # All regions less the others would give a withheld one, so each leaves or none does.
    is_marked = ~np.isnan(scores.values[DELTA]).all(axis=1)
    by_region = _allowed(scores, all(is_separable), cover[:, is_marked]) & overall
    rows = []
    for region, chosen in regions.items():
        allowed = overall if region == ALL_REGIONS else by_region
        rows += [
            {"region": region, "metric": name, "may_leave": name in allowed}
            | _cell(scores, name, chosen)
            for name in SENT_RATER_METRICS
        ]
    return pd.DataFrame(rows)


def _scores_of(clean: pd.DataFrame, cohort: CaseScores) -> _Scores:
    def array(name: str) -> Array:
        return np.asarray(clean[name].to_numpy(float).reshape(len(cohort.regions), -1))

    values, counts = {name: array(name) for name in SENT_RATER_METRICS}, array(COUNT)
    # Means of the zeros and ones of empty masks are whole multiples of 1 / (k × (k − 1)).
    scaled = {name: own * counts * (counts - 1) for name, own in values.items()}
    secrets = {name: np.abs(own - own.round()) > 1e-9 for name, own in scaled.items()}
    is_rated = ~np.isnan(values[DELTA])
    values[_DICE] = np.where(is_rated, np.nan_to_num(array(_DICE), nan=1), np.nan)
    secrets[_DICE] = is_rated & cohort.of(_DICE).is_secret[0]
    return _Scores(values, secrets, cohort.patients)


def _allowed(scores: _Scores, is_separable: bool, cover: Array) -> set[str]:
    """The metrics that may leave for each of these regions. `cover` is what hides a lone gap."""
    if scores.patients.min_cases == 1:
        return set(SENT_RATER_METRICS)
    if scores.patients.are_few(~np.isnan(scores.values[DELTA])).any():
        return set()
    if not scores.are_shared(DELTA):
        return set()
    of_model = _DICE, WITH_FIRST, WITH_ALL, WITH_FURTHER
    if is_separable and scores.are_shared(BETWEEN) and scores.are_shared(*of_model):
        return set(SENT_RATER_METRICS)
    return {DELTA} if (cover >= _GUESSABLE).all() else set()


def _cell(scores: _Scores, metric: str, regions: Mask) -> dict[str, float]:
    values, patients = scores.values[metric][regions], scores.patients
    if np.isnan(values).all():
        return {"n": 0, "patients": 0, "mean": math.nan, "se": math.nan}
    cell = moments(values, patients, None)
    if metric == DELTA:
        numbers = np.broadcast_to(patients.numbers, values.shape)
        cell["harmed"] = patient_moments(values.ravel(), numbers.ravel())["harmed"]
    elif metric != BETWEEN:
        # The cohort's own Dice weighs a patient with an absent region otherwise.
        is_secret = scores.is_secret[metric][regions]
        cell = with_coarse_error(cell, ~is_secret, is_secret, patients, SHARE_RESOLUTION)
    return {"patients": cell["n"], "se": cell.get("sd", math.nan) / math.sqrt(cell["n"])} | cell
