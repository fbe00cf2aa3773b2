"""Coarsening what would be one more equation for the patients' values.

A resampled interval, a rank test and a curve that bends at a patient's value each are one. So is a
cell that differs from an earlier one in only a few patients. Arrays are (run, region, case), where
a run is a predictor under a condition. Earlier runs and regions keep their exact values.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array, Mask
from segrely.core.task.task import Task
from segrely.metrics.statistics.intervals import correlation_ends, mean_ends, rise_ends
from segrely.metrics.statistics.significance import sign_test_p
from segrely.metrics.summaries.paired import with_holm
from segrely.schemas.results.metrics import largest_values
from segrely.schemas.results.sections import Section

# How finely one patient's part in a coarsened mean can be told.
SHARE_RESOLUTION, MM_RESOLUTION = 0.1, 10.0
# A mean and an SD can be solved for the values of this many patients.
SOLVABLE = 2
# Differences of the others that are this small, beside the largest, hide nothing.
NEGLIGIBLE = 0.02


def from_moments(table: pd.DataFrame, section: Section, task: Task) -> pd.DataFrame:
    """The table with intervals and tests made anew, from the counts and moments that leave too."""
    if table.empty:
        return table
    names = [name for name in ("n", "patients", *section.numbers) if name in table]
    fields = {name: table[name].to_numpy(float, na_value=np.nan) for name in names}
    if "mean_low" in section.numbers:
        largest = table["metric"].map(largest_values(task)) if section.holds_scores else np.nan
        ends = mean_ends(fields, np.asarray(largest, float))
    elif "percent_low" in section.numbers:
        ends = rise_ends(fields)
    elif "rho_low" in section.numbers:
        ends = correlation_ends(fields)
    else:
        return table
    low, high = (np.where(np.isfinite(end), end, np.nan) for end in ends)
    table = table.assign(**{f"{section.fields[0]}_low": low, f"{section.fields[0]}_high": high})
    if "p" in section.numbers:
        p = np.where(fields["n"] > 0, sign_test_p(fields["wins"], fields["losses"]), np.nan)
        table = with_holm(table.assign(p=p))
    return table


def coarsened(
    table: pd.DataFrame, chosen: pd.Series | bool, columns: list[str], resolution: float
) -> pd.DataFrame:
    """Means of `n` values, rounded in the chosen rows so that their sums move in such steps."""
    if table.empty:
        return table
    step = resolution / table["n"].astype(float).clip(lower=1)
    rounded = {name: (table[name] / step).round() * step for name in columns}
    return table.assign(**{name: np.where(chosen, rounded[name], table[name]) for name in columns})


@dataclass(frozen=True, eq=False)
class Patients:
    """The patients of a cohort. `numbers` has each case's, in rising order."""

    numbers: Array
    min_cases: int

    @cached_property
    def _starts(self) -> Array:
        return np.flatnonzero(np.diff(self.numbers, prepend=-1))

    def sums(self, values: Array) -> Array:
        """Add up each patient's cases, along the last axis."""
        return np.asarray(np.add.reduceat(values, self._starts, axis=-1, dtype=float))

    def count(self, cases: Mask) -> Array:
        """How many patients have any of these cases."""
        return np.asarray((self.sums(cases) > 0).sum(axis=-1))

    def are_few(self, cases: Mask) -> Mask:
        """Whether some patients have these cases, but fewer than `min_cases`."""
        count = self.count(cases)
        return np.asarray((count > 0) & (count < self.min_cases))

    def are_tied(self, differences: Array, negligible: float) -> Mask:
        """Whether all but the solvable few differ by nothing to speak of."""
        squares = np.sort(self.sums(differences**2), axis=-1)
        others = squares[..., : -min(SOLVABLE, self.min_cases - 1) or None].sum(axis=-1)
        return np.asarray(others <= negligible**2 * squares[..., -1] + 1e-24)


@dataclass(frozen=True, eq=False)
class Coarsened:
    """Values whose sums may leave. Where `is_coarse` (run, region), their exact spread may not."""

    values: Array
    is_coarse: Mask


def without_lone_differences(
    values: Array, is_secret: Mask, patients: Patients, step: float, negligible: float
) -> Coarsened:
    """Make sums differ by a multiple of `step`, where a patient or two make all the difference.

    A value is not secret if anyone knows it, as the Dice of an empty mask. Those never move.
    """
    sent, is_coarse = values.copy(), np.zeros(values.shape[:2], bool)
    for at in map(tuple, np.argwhere(is_secret.any(axis=-1))):
        own, secret, earlier = values[at], is_secret[at], _before(*at)
        both = secret & is_secret[earlier]
        # A difference that anyone knows hides no other.
        differences = np.nan_to_num(own - values[earlier]) * (secret | is_secret[earlier])
        is_near = patients.are_tied(differences, negligible)
        # Masks that are emptied while all else stays would give any sum that a model chooses.
        is_near |= np.abs(differences * both).sum(-1) <= negligible * np.abs(differences).max(-1)
        is_near &= patients.count(both) > SOLVABLE
        if is_near.any():
            nearest = np.where(is_near, np.abs(differences).sum(axis=-1), np.inf).argmin()
            other, difference = (earlier[0][nearest], earlier[1][nearest]), differences[nearest]
            shared = secret & is_secret[other]
            if np.abs(difference).sum() < step / 2 and not difference[~shared].any():
                sent[at], is_coarse[at] = np.where(shared, sent[other], own), is_coarse[other]
                continue
            moved = np.where(np.isnan(own), 0, np.nan_to_num(sent[other] - values[other])).sum()
        else:
            # Where all the others have one value, a cell needs no second one to give a patient's.
            count = patients.count(secret)
            is_bare = 2 * count < patients.min_cases
            usual = 0 if is_bare or count <= SOLVABLE else np.median(own[secret])
            shared, difference, moved = secret, np.where(secret, own - usual, 0), 0
            if not difference.any() or not (is_bare or patients.are_tied(difference, 0)):
                continue
        sent[at] += shared * (moved + _rounding(difference.sum(), step)) / shared.sum()
        is_coarse[at] = True
    return Coarsened(sent, is_coarse)


def without_lone_members(
    given: Coarsened,
    is_secret: Mask,
    is_ignored: Mask,
    patients: Patients,
    step: float,
    kin: Array,
) -> Coarsened:
    """Round a sum, where a few patients have a value in one cell and none in another.

    In runs of one `kin`, a region's cells need not be tied: a mild corruption hardly moves them.
    """
    values, is_defined = given.values, ~np.isnan(given.values)
    sent, is_rounded = values.copy(), np.zeros_like(given.is_coarse)
    for at in map(tuple, np.argwhere(is_secret.any(axis=-1))):
        earlier = _before(*at)
        apart = (is_defined[at] != is_defined[earlier]) & (is_secret[at] | is_secret[earlier])
        is_near = patients.are_few(apart & ~is_ignored[at] & ~is_ignored[earlier])
        if not (is_near := is_near & ~is_rounded[earlier]).any():
            continue
        parts = np.nan_to_num(values[at]) - np.nan_to_num(values[earlier])
        is_tied = patients.are_tied(parts * ~is_ignored[at] * ~is_ignored[earlier], NEGLIGIBLE)
        is_alike = (kin[earlier[0]] == kin[at[0]]) & (earlier[1] == at[1])
        if (is_near & (is_tied | is_alike)).any():
            sent[at], is_rounded[at] = in_whole_steps(values[at], is_secret[at], step), True
    return Coarsened(sent, given.is_coarse | is_rounded)


def in_whole_steps(values: Array, is_moved: Mask, step: float) -> Array:
    """Shift the values that `is_moved` alike, so that the sum is a multiple of `step`."""
    return np.asarray(values + is_moved * _rounding(np.nansum(values), step) / is_moved.sum())


def _before(run: int, region: int) -> tuple[Array, Array]:
    """The same region in earlier runs, and the earlier regions of this run."""
    runs, regions = np.arange(run), np.arange(region)
    return np.append(runs, np.full(region, run)), np.append(np.full(run, region), regions)


def _rounding(total: float, step: float) -> float:
    """What takes `total` to the nearest multiple of `step`."""
    return round(total / step) * step - total
