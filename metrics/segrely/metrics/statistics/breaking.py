"""Where on a ladder of levels a model breaks, and where a signal is blind to that.

Every claim is one of `verdicts`, asked of the part of a fall that exceeds `BREAK_IN_DICE`.
docs/breaking-point.md gives it in words, and scripts/simulate_breaking.py its error rates.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from segrely.core.image.volume import Array, Mask
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.statistics.verdicts import (
    FELL,
    NONE_SEEN,
    NOTICED,
    SILENT_FAILURE,
    UNCLEAR,
    YES,
    SiteMoments,
    Verdicts,
)

# A model is broken where its mean Dice has fallen by more.
BREAK_IN_DICE = 0.05
# What a signal does at a level, unless it is unclear or not measured. `SPARED` is no warning where
# none is due, and `VANISHED` is unclear because masks went empty.
WARNS, BLIND, SPARED, VANISHED = "warns", "blind", "not_needed", "empty_masks"
# The rule claims only a notable effect. So magnified, any excess over the break is one.
_MAGNIFIED = 1e6
# Nothing is measured between two rungs. An interval's mild end lets the fall grow there as the
# logarithm of the dose, the estimate in a straight line, and the severe end as the eighth power.
# Real models have reached the fifth.
_MILD_POWER, _SEVERE_POWER = 1e-6, 8.0


@dataclass(frozen=True, eq=False)
class Rungs:
    """What is known under each corruption. Arrays are (site, corruption)."""

    # The change in Dice with its 95% interval, or NaN with too few patients.
    change: Array
    low: Array
    high: Array
    # Whether the model is broken: `YES`, `NONE_SEEN` or `UNCLEAR`.
    broken: Array
    # Whether the model left out masks or a site, and so gets no favourable answer.
    is_partial: Mask
    # By the question of noticing: what the signal does, and whether it rose by under 10%.
    signals: Mapping[str, Array]
    is_quiet: Mapping[str, Mask]
    # By `FELL` and those questions: whether a finding rests on some sites, and not on the mean.
    is_local: Mapping[str, Mask]


class Point(NamedTuple):
    """By site, the dose at which the model breaks, and the ends of its 95% interval.

    0 stands for anything before the first rung, and infinity for beyond the last. An estimate is
    NaN where it cannot be told.
    """

    estimate: Array
    mild: Array
    severe: Array


def site_rungs(figures: SiteMoments, own: Verdicts) -> Rungs:
    """Each site's own findings, from its figures and its `own` verdicts."""
    beyond = {name: rule.site_verdicts(beyond_break(figures, name)) for name in NOTICED}
    return _rungs(own, beyond, figures.has_missing[:, None])


def federation_rungs(
    figures: SiteMoments, overall: Verdicts, own: Rungs, *, is_whole: bool = True
) -> tuple[Rungs, Mask, dict[str, Mask]]:
    """The federation's findings as one row, from its `overall` verdicts and the sites' `own`.

    With them, as (site, corruption) and corrected for the sites: where a site is broken, and by
    signal where it is blind. Either makes the federation so, whatever the mean of all cases.
    """
    beyond, by_site = {}, {}
    for name in NOTICED:
        excess = beyond_break(figures, name)
        found, by_site[name] = rule.federation_verdicts(
            excess, rule.site_verdicts(excess), is_whole=is_whole
        )
        beyond[name] = _as_row(found)
    is_partial = np.array([[figures.has_missing.any() or not is_whole]])
    # Sound sites must not vouch for one that seems broken, or that finds itself blind.
    is_doubted = np.asarray((own.change <= -BREAK_IN_DICE).any(axis=0))
    rungs = _rungs(_as_row(overall), beyond, is_partial, is_doubted)
    signals = {
        name: np.where((own.signals[name] == BLIND).any(axis=0) & (state != BLIND), UNCLEAR, state)
        for name, state in rungs.signals.items()
    }
    is_broken = by_site[NOTICED[0]][FELL].answer[:, 1:] == YES
    is_blind = {
        name: (each[SILENT_FAILURE].answer[:, 1:] == YES) & (signals[name] == BLIND)
        for name, each in by_site.items()
    }
    return replace(rungs, signals=signals), is_broken, is_blind


def breaking_point(rungs: Rungs, columns: Array, doses: Array) -> Point:
    """Where the mean Dice first has fallen by `BREAK_IN_DICE`, on the ladder of those `columns`.

    The interval spans every dose at which a fall of just that size is not ruled out, so it needs no
    correction for the rungs, and a curve may bend back. It joins the rungs' intervals, which is
    as wide as if each patient's changes at two rungs were wholly correlated.
    """
    fall, most, least = (-each[:, columns] for each in (rungs.change, rungs.low, rungs.high))
    estimate = _crossing(fall, doses, first_of(~(fall < BREAK_IN_DICE)), 1, np.nan)
    at = first_of(~(most < BREAK_IN_DICE))
    mild = _crossing(most, doses, at, _MILD_POWER, np.append(0, doses)[at])
    at = len(doses) - first_of(~(least[:, ::-1] >= BREAK_IN_DICE))
    rung_doses = np.append(doses, np.inf)
    severe = _crossing(least, doses, at, _SEVERE_POWER, rung_doses[at]).clip(min=doses[0])
    # A model that is shown to break has done so, even if it recovers.
    is_shown = (rungs.broken == YES) & ~rungs.is_local[FELL]
    severe = np.minimum(severe, rung_doses[first_of(is_shown[:, columns])])
    is_partial = rungs.is_partial[:, 0]
    return Point(np.where(is_partial, np.nan, estimate), np.where(is_partial, 0, mild), severe)


def blind_range(states: Array) -> Array:
    """By site, whether a signal has one, from its (site, rung) states on one ladder."""
    is_covered = np.isin(states, (WARNS, SPARED)).all(axis=1)
    return np.select([(states == BLIND).any(axis=1), is_covered], [YES, NONE_SEEN], UNCLEAR)


def first_of(holds: Mask) -> Array:
    """By row, the first column that is true, or else the number of columns."""
    return np.asarray(np.where(holds.any(axis=1), holds.argmax(axis=1), holds.shape[1]))


def _crossing(
    falls: Array, doses: Array, at: Array, power: float, otherwise: Array | float
) -> Array:
    """The dose between the rung `at` and the one before, or `otherwise` if either has no fall."""
    after = at.clip(1, len(doses) - 1)
    lower, upper = (falls[np.arange(len(falls)), each] for each in (after - 1, after))
    with np.errstate(divide="ignore", invalid="ignore"):
        share = ((BREAK_IN_DICE - lower) / (upper - lower)).clip(0, 1)
    ratio = doses[after] / doses[after - 1]
    between = doses[after - 1] * (1 + share * (ratio**power - 1)) ** (1 / power)
    is_first = (at == 0) & ~np.isnan(falls[:, 0])
    cases = [is_first, at == len(doses), (at == 0) | np.isnan(between)]
    return np.select(cases, [0, np.inf, otherwise], between)


def beyond_break(figures: SiteMoments, signal: str) -> SiteMoments:
    """The figures in which a fall counts only beyond the break, and silence is that `signal`'s."""
    fall = figures.effects[FELL]
    excess = {"mean": (fall["mean"] + BREAK_IN_DICE) * _MAGNIFIED, "se": fall["se"] * _MAGNIFIED}
    effects = {FELL: {**fall, **excess}} | dict.fromkeys(NOTICED, figures.effects[signal])
    # A change of site is no rung.
    baselines = {q: {k: v * np.nan for k, v in f.items()} for q, f in figures.baselines.items()}
    return replace(figures, effects=effects, baselines=baselines)


def _as_row(verdicts: Verdicts) -> Verdicts:
    return {
        name: rule.Verdict(*map(np.atleast_2d, vars(each).values()))
        for name, each in verdicts.items()
    }


def _rungs(
    usual: Verdicts,
    beyond: Mapping[str, Verdicts],
    is_partial: Mask,
    is_doubted: Mask | bool = False,
) -> Rungs:
    """`beyond` are, by signal, the verdicts on `beyond_break`."""
    fall, excess = usual[FELL], beyond[NOTICED[0]][FELL]
    is_known, is_broken = fall.patients >= rule.FEWEST_PATIENTS, excess.answer == YES
    holds = (excess.answer == NONE_SEEN) & np.logical_not(is_doubted)
    signals, is_quiet, is_local = {}, {}, {FELL: is_broken & (excess.reason == rule.AT_SOME_SITES)}
    for name in NOTICED:
        signal, silent = usual[name], beyond[name][SILENT_FAILURE]
        is_blind = silent.answer == YES
        if name == rule.UNCERTAINTY_NOTICED:
            # It implies a silent failure, which is corrected over more corruptions.
            is_blind &= usual[SILENT_FAILURE].answer == YES
        # Where Dice has enough patients and the signal has not, the others' masks are empty.
        is_few = (signal.reason == rule.TOO_FEW_PATIENTS) & is_known & ~is_partial
        states = {
            rule.NOT_MEASURED: (signal.reason == rule.NOT_MEASURED).all(axis=1, keepdims=True),
            BLIND: is_blind,
            WARNS: signal.answer == YES,
            SPARED: holds,
            VANISHED: is_few | (signal.reason == rule.EMPTY_MASKS),
        }
        signals[name] = np.select(list(states.values()), list(states), UNCLEAR)
        is_slight = (signal.answer == rule.SLIGHTLY) & (signal.high < rule.NOTABLE_RISE_PERCENT)
        is_quiet[name] = is_blind | is_slight | (signal.answer == NONE_SEEN)
        is_local[name] = np.where(is_blind, silent.reason, signal.reason) == rule.AT_SOME_SITES
    change, low, high = np.where(is_known, [fall.estimate, fall.low, fall.high], np.nan)
    broken = np.select([is_broken, holds], [YES, NONE_SEEN], UNCLEAR)
    return Rungs(change, low, high, broken, is_partial, signals, is_quiet, is_local)
