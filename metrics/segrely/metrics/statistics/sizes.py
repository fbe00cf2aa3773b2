"""How many patients would settle an unclear answer, or halve an interval.

It takes only estimates, their errors and counts, so a site and `pool` get the same numbers.
docs/verdicts.md says what they mean, and scripts/simulate_sizes.py how well they hold.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from segrely.core.image.volume import Array, Mask
from segrely.metrics.statistics.intervals import gaffke_ends_by_moments, student_factor

# The chance with which an answer is settled, and with which a range holds the size needed.
CHANCE = 0.8
# Real effects lie nearer to the thresholds than a cohort alone suggests, and real spreads hide in
# a few patients. So a size must promise this much to deliver `CHANCE`.
AIM = 0.86
# That of the two-sided tests between models.
PAIRED_LEVEL = 0.05
# No size is given beyond this, or beyond ten times the present one.
MOST = 10_000
_STEPS = (10, 12, 14, 16, 18, 20, 25, 30, 35, 40, 45, 50, 60, 70, 80, 90)
# Sizes are rounded up to these, since none is known more finely.
ROUND_SIZES = np.array([*range(2, 10), *(s * 10**k for k in range(6) for s in _STEPS)], float)
_QUANTILES = (np.arange(16) + 0.5) / 16

# The shapes of interval: Student's, the same cut to a score's range of 0 to 1, Gaffke's, and
# Student's on the logarithm of a rise in percent.
DIFFERENCE, USUAL, BOUNDED, RISE = "difference", "usual", "bounded", "rise"
# A few patients carry most of a spread, so it is less sure than that of normal values. Sites send
# no kurtosis; these are typical of real scores, and of differences between them.
_KURTOSIS = {USUAL: 7.0, BOUNDED: 7.0, DIFFERENCE: 15.0, RISE: 15.0}


class Chances(NamedTuple):
    """The chances of what a larger cohort shows."""

    # That a notable effect is established; that one is ruled out; and that the answer is unclear.
    yes: Array
    small: Array
    unclear: Array


@dataclass(frozen=True, eq=False)
class Evidence:
    """What cohorts show of an effect, which counts as positive. All arrays have one shape.

    An answer is clear once the effect's one-sided p reaches `level`, or its 95% interval excludes
    the `notable` size.
    """

    estimate: Array
    # The estimate's error in the test against no effect, and in that against a notable one.
    se: Array
    notable_se: Array
    freedom: Array
    patients: Array
    level: Array
    notable: float
    # Whether an effect of either sign counts, and both must be ruled out.
    is_two_sided: bool = False
    # The SD of true effects around 0, where most are known to be small.
    typical: float = math.inf

    def where(self, chosen: Mask | tuple[Array, ...]) -> "Evidence":
        """That of the chosen cohorts, in a row."""
        names = "estimate", "se", "notable_se", "freedom", "patients", "level"
        return replace(self, **{name: getattr(self, name)[chosen] for name in names})

    @cached_property
    def _spreads(self) -> Array:
        """(quantile, ...): equally likely values of the true SD over the observed one."""
        quantiles = _QUANTILES.reshape(-1, *[1] * self.freedom.ndim)
        return _spread_ratio(self.freedom, quantiles)

    def _limits(self, growth: Array) -> tuple[Array, Array]:
        """The errors by which a larger cohort must clear no effect, and a notable one."""
        freedom = (self.freedom + 1) * growth - 1
        return -special.stdtrit(freedom, self.level), student_factor(freedom)

    def chances(self, growth: Array, small_level: Array | None = None) -> Chances:
        """Those of the cohort once it has grown by that factor, with its present patients in it.

        They average over the effects and spreads that the cohort leaves open. To take its estimate
        for the truth would promise too much. `small_level` is a stricter level for `small`.
        """
        kept, ratios = 1 / growth, self._spreads
        # In present errors: how far the estimate may yet move, its pull to 0, and its error then.
        trust = 1 / (1 + (ratios * self.se / self.typical) ** 2)
        drift = ratios * np.sqrt((1 - kept) * (kept + (1 - kept) * trust))
        pull = (1 - kept) * (1 - trust) * self.estimate / self.se
        error = np.sqrt(kept * (kept + (1 - kept) * ratios**2))

        def above(move: Array) -> Array:
            return np.asarray(special.ndtr(-(move + pull) / drift))

        lead, room = self.estimate / self.se, (self.notable - self.estimate) / self.notable_se
        to_claim, to_exclude = self._limits(growth)
        claimed, excluded = to_claim * error - lead, room - to_exclude * error
        if self.is_two_sided:
            excluded = np.maximum(excluded, -lead)
        unclear = np.maximum(above(excluded) - above(claimed), 0)
        if self.is_two_sided:
            unclear += np.maximum(above(-2 * lead - claimed) - above(-2 * lead - excluded), 0)
        if small_level is not None:
            excluded = room - replace(self, level=small_level)._limits(growth)[0] * error
        found = above(np.maximum(claimed, room)), 1 - above(excluded), unclear
        return Chances(*(each.mean(axis=0) for each in found))

    def least_chance(self, growth: Array) -> Array:
        """The chance of a clear answer, were the true effect the hardest to settle.

        That one lies between no effect and a notable one, so the estimate plays no part.
        """
        to_claim, to_exclude = self._limits(growth)
        apart = self.notable * np.sqrt(growth) / self._spreads
        open_width = (to_claim * self.se + to_exclude * self.notable_se - apart) / self.se
        return np.asarray((2 * special.ndtr(-np.maximum(open_width, 0) / 2)).mean(axis=0))


def to_settle(evidence: Evidence) -> tuple[Array, Array]:
    """The patients in all that make each answer clear with `CHANCE`: as expected, and at worst."""
    now = evidence.patients
    likely = least_size(lambda size: evidence.chances(size / now).unclear <= 1 - AIM, now)
    at_worst = least_size(lambda size: evidence.least_chance(size / now) >= CHANCE, now)
    return likely, np.maximum(likely, at_worst)


def to_tell_apart(p: Array, now: Array, tests: int) -> Array:
    """The patients in all with whom a test of ranks or signs would likely reach Holm's level.

    Its normal score grows as a mean's does. Nothing can show that two models are equal.
    """
    one = np.ones(p.shape)
    level = one * PAIRED_LEVEL / 2 / max(tests, 1)
    return to_settle(Evidence(-special.ndtri(p / 2), one, one, now - 1, now, level, 0, True))[0]


def least_size(is_enough: Callable[[Array], Mask], now: Array) -> Array:
    """For each present size, the least larger round one that is enough. Infinite if absurd."""
    low = np.searchsorted(ROUND_SIZES, now, "right")
    high = end = np.searchsorted(ROUND_SIZES, np.maximum(MOST, 10 * now), "right")
    sizes = np.append(ROUND_SIZES, np.inf)
    while (low < high).any():
        middle = np.minimum((low + high) // 2, end - 1)
        enough = is_enough(sizes[middle])
        low, high = np.where(enough, low, middle + 1), np.where(enough, middle, high)
    return np.where(high < end, sizes[high], np.inf)


def spread_behind(shape: str, estimate: Array, low: Array, high: Array, size: Array) -> Array:
    """The SD of one patient's or site's part in Student's interval, even if one end is cut."""
    if shape == RISE:
        estimate, low, high = (np.log1p(each / 100) for each in (estimate, low, high))
    margin = np.maximum(estimate - low, high - estimate)
    return np.asarray(margin / student_factor(size - 1) * np.sqrt(size))


def width_at(shape: str, estimate: Array, sd: Array, size: Array) -> Array:
    """The width of a 95% interval from so many patients or sites, who have that mean and SD."""
    if shape == BOUNDED:
        low, high = gaffke_ends_by_moments(size, estimate, sd, np.ones(1))
        return np.asarray(high - low)
    margin = student_factor(size - 1) * sd / np.sqrt(size)
    if shape == RISE:
        return np.asarray((100 + estimate) * 2 * np.sinh(np.minimum(margin, 100)))
    if shape == USUAL:
        return np.asarray(np.minimum(estimate + margin, 1) - np.maximum(estimate - margin, 0))
    return np.asarray(2 * margin)


def to_halve(shape: str, estimate: Array, sd: Array, now: Array, *, of_sites: bool) -> Array:
    """(3, ...): the size that halves each interval, and the ends of that size's range.

    The first takes the spread as it is, and the ends take the least and most that it may be.
    """
    # Sites' figures are means, and so nearer to normal.
    freedom = (now - 1) * (1 if of_sites else 2 / (_KURTOSIS[shape] - 1))
    tail = (1 - CHANCE) / 2
    ratios = [np.ones(now.shape), *(_spread_ratio(freedom, q) for q in (tail, 1 - tail))]
    spreads, half = sd * np.array(ratios), width_at(shape, estimate, sd, now) / 2
    present = np.broadcast_to(now, spreads.shape)
    return least_size(lambda size: width_at(shape, estimate, spreads, size) <= half, present)


def _spread_ratio(freedom: Array, quantile: Array | float) -> Array:
    """That quantile of the true SD over one observed with so many degrees of freedom."""
    return np.asarray(np.sqrt(freedom / special.chdtri(freedom, quantile)))
