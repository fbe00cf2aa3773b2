"""The rule of verdicts for subgroups: does a level's mean differ from that of the other patients?

It takes only figures that may leave a site. docs/subgroups.md gives it in words, and
scripts/simulate_subgroups.py its error rates.
"""

import numpy as np
from scipy import special

from segrely.core.image.volume import Array
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.statistics.intervals import TAIL, Fields, student_factor
from segrely.metrics.statistics.significance import holm

# The test is two-sided, so this is the chance of any false claim, of Dice or of calibration.
LEVEL = 2 * TAIL
# Each score's share of that chance. Dice is the main question, and so keeps most of its power.
SHARES = {"dice": 0.8, "ece": 0.2}
# The smallest difference that counts, in either score.
NOTABLE = rule.NOTABLE_FALL_IN_DICE
# Why there is no comparison: no site has both the level and another, or none sent the level.
NO_OTHER_LEVEL, NOT_SENT = "no_other_level", "withheld"
# A score is stored with seven digits, so a smaller error is none.
_LEAST_ERROR = 1e-7


@np.errstate(divide="ignore", invalid="ignore")
def within_sites(sites: Fields) -> dict[str, Array]:
    """Combine the differences that each site found among its own patients, from (site, level).

    A site weighs by its patients on both sides, as in a regression with a term for each site.
    Weights from the variances would favour the sites whose few failures happened not to show.
    """
    is_compared = ~np.isnan(sites["difference"] + sites["se"])
    own, others = (np.where(is_compared, sites[name], 0) for name in ("patients", "others"))
    weights = own * others / np.maximum(own + others, 1)
    weights = weights / weights.sum(axis=0)
    variances = np.nan_to_num((weights * sites["se"].clip(min=_LEAST_ERROR)) ** 2)
    total = np.where(is_compared.any(axis=0), variances.sum(axis=0), np.nan)
    n = np.where(np.isnan(sites["mean"]), 0, sites["n"])
    return {
        "n": n.sum(axis=0),
        "patients": np.where(n > 0, sites["patients"], 0).sum(axis=0),
        "compared": own.sum(axis=0),
        "others": others.sum(axis=0),
        "sites": is_compared.sum(axis=0),
        "mean": np.nansum(n * sites["mean"], axis=0) / n.sum(axis=0),
        "difference": (weights * np.nan_to_num(sites["difference"])).sum(axis=0),
        "se": np.sqrt(total),
        "freedom": total**2 / np.nansum(variances**2 / sites["freedom"], axis=0),
    }


def judged(levels: Fields, metric: str, lacks: str = "") -> dict[str, Array]:
    """The interval, p and answer of each level of all factors, from what `within_sites` gave.

    `lacks` is what the model left out, if anything. It then gets no favourable answer.
    """
    difference, se, freedom = levels["difference"], levels["se"], levels["freedom"]
    sides = np.sort([levels["compared"], levels["others"]], axis=0)
    is_tested = sides[0] >= rule.FEWEST_PATIENTS
    margin = np.where(is_tested, student_factor(freedom) * se, np.nan)
    p = np.where(is_tested, 2 * special.stdtr(freedom, -np.abs(difference) / se), np.nan)
    p_holm = np.minimum(_holm_of_distinct(p, sides) / SHARES[metric], 1)
    is_established, is_notable = p_holm <= LEVEL, np.abs(difference) >= NOTABLE
    is_small = np.abs(difference) + margin < NOTABLE
    answer = np.select(
        [is_established & is_notable, np.full(p.shape, bool(lacks)), is_established, is_small],
        [rule.YES, rule.UNCLEAR, rule.SLIGHTLY, rule.NONE_SEEN],
        rule.UNCLEAR,
    )
    reason = np.select(
        [answer != rule.UNCLEAR, levels["n"] == 0, levels["others"] == 0, ~is_tested],
        ["", rule.NOT_MEASURED, NO_OTHER_LEVEL, rule.TOO_FEW_PATIENTS],
        lacks,
    )
    ends = {"difference": difference, "low": difference - margin, "high": difference + margin}
    return ends | {"p": p, "p_holm": p_holm, "answer": answer, "reason": reason}


def _holm_of_distinct(p: Array, sides: Array) -> Array:
    """Two levels of one factor are one test, and so are two columns that part the cohort alike."""
    keys = [(f"{each:.9g}", *sizes) for each, sizes in zip(p, sides.T.tolist(), strict=True)]
    distinct = dict(zip(keys, p.tolist(), strict=True))
    adjusted = dict(zip(distinct, holm(np.array([*distinct.values()])).tolist(), strict=True))
    return np.array([adjusted[key] for key in keys], float)
