"""The rule of verdicts for subgroups: does a level's mean differ from that of the other patients?

It takes only figures that may leave a site, as arrays of (site, level). docs/subgroups.md gives it
in words, and scripts/simulate_subgroups.py its error rates.
"""

import numpy as np
from scipy import special

from segrely.core.image.volume import Array
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.statistics.intervals import TAIL, Fields, student_factor
from segrely.metrics.statistics.significance import holm

# The tests are two-sided, so this is the chance of any false claim, of Dice or of calibration.
LEVEL = 2 * TAIL
# Each score's share of that chance, and the share of a difference for the worse in either.
SHARES, SHARE_OF_WORSE = {"dice": 0.8, "ece": 0.2}, 0.8
# The sign of a difference for the worse.
WORSE = {"dice": -1, "ece": 1}
# The smallest difference that counts, in either score.
NOTABLE = rule.NOTABLE_FALL_IN_DICE
# A level's loss of Dice is tested by everyone's spread up to the first size, and by its own from
# the second. Failures widen a level's own spread, and in a small one would hide themselves in it.
SMALL, LARGE = 20, 40
# Why there is no comparison: no site has both the level and another, or none sent the level.
NO_OTHER_LEVEL, NOT_SENT = "no_other_level", "withheld"
# A score is stored with seven digits, so a smaller error is none.
_LEAST_ERROR = 1e-7


class _Difference:
    """Each level's difference from the others, found within each site and then combined.

    A site weighs by its patients on both sides, as in a regression with a term for each site.
    Weights from the variances would favour the sites whose few failures happened not to show.
    """

    def __init__(self, sites: Fields) -> None:
        self.is_compared = ~np.isnan(sites["difference"] + sites["se"] + sites["others_se"])
        # These have the level and its others along their first axis.
        counts = np.where(self.is_compared, [sites["patients"], sites["others"]], np.nan)
        means = np.array([sites["mean"], sites["mean"] - sites["difference"]]).clip(0, 1)
        variances = np.array([sites["se"], sites["others_se"]]).clip(min=_LEAST_ERROR) ** 2
        self.patients, self.others = np.nansum(counts, axis=1)
        everyone = counts.sum(axis=0)
        weights = counts.prod(axis=0) / everyone
        self._weights = weights / np.nansum(weights, axis=0)
        self.estimate = self._total(sites["difference"], 1)
        self.variance = self._total(variances.sum(axis=0), 2)

        # Welch and Satterthwaite's, but a patient on both sides counts once.
        distinct = everyone - np.nan_to_num(sites["both"])
        noise = (variances**2 / (counts - 1)).sum(axis=0)
        noise = np.maximum(noise, variances.sum(axis=0) ** 2 / (distinct - 1))
        self.freedom = self.variance**2 / self._total(noise, 4)

        # Were the level's patients like the others, they would have one variance, as in Student's
        # test, and one skew. No site sends that, so it is a beta distribution's.
        spread = ((counts - 1) * counts * variances).sum(axis=0) / (everyone - 2)
        mean = (counts * means).sum(axis=0) / everyone
        third = 2 * (1 - 2 * mean) * spread**2 / (mean * (1 - mean) + spread)
        self._alike = self._total(spread * (1 / counts).sum(axis=0), 2)
        self._skew = self._total(third * (counts[0] ** -2 - counts[1] ** -2), 3) / self._alike**1.5
        self._alike_freedom = np.nansum(np.minimum(everyone - 2, distinct - 1), axis=0)

        # A score from 0 to 1 varies as mean × (1 − mean), as in Wilson's interval. So were the true
        # difference the estimate + x, the variance would be its own + slope × x − bend × x².
        moves = np.array([counts[1], -counts[0]]) / everyone
        scales = variances / np.maximum(means * (1 - means), variances)
        self._slope = self._total((scales * (1 - 2 * means) * moves).sum(axis=0), 2)
        self._bend = self._total((scales * moves**2).sum(axis=0), 2)

    def _total(self, values: Array, power: int) -> Array:
        total = np.nansum(self._weights**power * values, axis=0)
        return np.where(self.is_compared.any(axis=0), total, np.nan)

    def interval(self) -> tuple[Array, Array]:
        """The differences that `errors_from_zero` would not reject, in place of zero."""
        square = student_factor(self.freedom) ** 2
        flat = 1 + square * self._bend
        centre = square * self._slope / (2 * flat)
        reach = np.sqrt(centre**2 + square * self.variance / flat)
        least = np.sqrt(square * self._alike)
        low, high = np.minimum(centre - reach, -least), np.maximum(centre + reach, least)
        return (self.estimate + low).clip(min=-1), (self.estimate + high).clip(max=1)

    def errors_from_zero(self) -> Array:
        """The t of a test that allows each side its own spread, but no less error than Student's.

        A few patients are often alike by chance, as their rare failures have not shown.
        """
        own = self.variance - self._slope * self.estimate - self._bend * self.estimate**2
        return np.asarray(self.estimate / np.sqrt(np.maximum(own, self._alike)))

    def p_of_loss_if_alike(self) -> Array:
        """One-sided: Student's test, with Wilson and Hilferty's allowance for a long lower tail."""
        loss, skew = -self.estimate / np.sqrt(self._alike), (-self._skew).clip(min=1e-6)
        normal = 6 / skew * (np.cbrt(1 + skew * loss / 2) - 1) + skew / 6
        return np.asarray(special.stdtr(self._alike_freedom, -normal))


@np.errstate(divide="ignore", invalid="ignore")
def within_sites(sites: Fields) -> dict[str, Array]:
    """Each level's counts and mean over all sites, and its difference within them."""
    found, n = _Difference(sites), np.where(np.isnan(sites["mean"]), 0, sites["n"])
    return {
        "n": n.sum(axis=0),
        "patients": np.where(n > 0, sites["patients"], 0).sum(axis=0),
        "compared": found.patients,
        "others": found.others,
        "sites": found.is_compared.sum(axis=0),
        "mean": np.nansum(n * sites["mean"], axis=0) / n.sum(axis=0),
        "difference": found.estimate,
        "se": np.sqrt(found.variance),
    }


@np.errstate(divide="ignore", invalid="ignore")
def judged(sites: Fields, metric: str, lacks: str = "") -> dict[str, Array]:
    """The difference, interval, p and answer of each level. All of them are one family.

    `lacks` is what the model left out, if anything. It then gets no favourable answer.
    """
    found = _Difference(sites)
    is_tested = np.minimum(found.patients, found.others) >= rule.FEWEST_PATIENTS
    low, high = np.where(is_tested, found.interval(), np.nan)
    p, p_by_own_spread = np.where(is_tested, _p_values(found, metric), np.nan)
    p_holm = np.minimum(np.maximum(holm(p), p_by_own_spread) / SHARES[metric], 1)
    is_established, is_notable = p_holm <= LEVEL, np.abs(found.estimate) >= NOTABLE
    is_small = np.maximum(-low, high) < NOTABLE
    answer = np.select(
        [is_established & is_notable, np.full(p.shape, bool(lacks)), is_established, is_small],
        [rule.YES, rule.UNCLEAR, rule.SLIGHTLY, rule.NONE_SEEN],
        rule.UNCLEAR,
    )
    is_absent = np.isnan(sites["mean"]).all(axis=0)
    is_alone = np.nansum(sites["others"], axis=0) == 0
    reason = np.select(
        [answer != rule.UNCLEAR, is_absent, is_alone, ~is_tested],
        ["", rule.NOT_MEASURED, NO_OTHER_LEVEL, rule.TOO_FEW_PATIENTS],
        lacks,
    )
    ends = {"difference": found.estimate, "low": low, "high": high}
    return ends | {"p": p, "p_holm": p_holm, "answer": answer, "reason": reason}


def _p_values(found: _Difference, metric: str) -> Array:
    """(2, level): the p to correct, and that by each side's own spread, which must pass too."""
    for_worse = WORSE[metric] * found.errors_from_zero()
    better, own = special.stdtr(found.freedom, np.array([for_worse, -for_worse]))
    may_borrow = (metric == "dice") & (found.patients < found.others)
    borrowed = may_borrow * np.interp(found.patients, (SMALL, LARGE), (1, 0))
    worse = np.array([found.p_of_loss_if_alike() ** borrowed * own ** (1 - borrowed), own])
    return np.asarray(np.minimum(worse / SHARE_OF_WORSE, better / (1 - SHARE_OF_WORSE)).clip(max=1))
