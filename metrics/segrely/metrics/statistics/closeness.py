"""Is a model further from the raters than they are from each other? The one rule answers.

A gap is judged as a fall in Dice is, with the regions in the place of the corruptions.
"""

from dataclasses import dataclass

import numpy as np

from segrely.core.image.volume import Array, Mask
from segrely.metrics.statistics import settling
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.statistics.intervals import Fields, student_factor
from segrely.metrics.statistics.verdicts import FELL, NONE_SEEN, SLIGHTLY, UNCLEAR, YES, Verdict

# Why all regions together get no reassurance, though their mean would.
IN_SOME_REGIONS = "in_some_regions"


@dataclass(frozen=True, eq=False)
class Closeness:
    """The answers by region, with all regions together first along the last axis."""

    further: Array
    # Whether the whole interval lies safely below zero. A gap that is merely unproven does not.
    as_close: Mask
    p_holm: Array
    reason: Array
    # What would settle an unclear answer, as in `settling.Need`.
    patients_to_settle: Array
    patients_at_worst: Array
    settled_by: Array


def closeness(
    gaps: Fields, has_missing: Mask, *, is_whole: bool = True
) -> tuple[Closeness, Closeness, Array]:
    """Judge the `n`, `patients`, `mean` and `se` of the gaps, each (site, region).

    Gives each site's own answers, the federation's, and each site's `further` once it is corrected
    for the number of sites. `has_missing` and `is_whole` are as in `verdicts`.
    """
    nothing = {name: np.zeros_like(gaps["n"]) for name in ("n", "patients")}
    nothing |= {name: np.full(gaps["n"].shape, np.nan) for name in ("mean", "se")}
    falls = {name: gaps[name] for name in nothing} | {"mean": -gaps["mean"]}
    effects = dict.fromkeys(rule.NOTICED, nothing) | {FELL: falls}
    no_baseline = {name: each[:, 0] for name, each in nothing.items()}
    figures = rule.SiteMoments(effects, dict.fromkeys(effects, no_baseline), has_missing)
    own = rule.site_verdicts(figures)
    overall, by_site = rule.federation_verdicts(figures, own, is_whole=is_whole)
    return (
        _answers(own[FELL], settling.site_needs(figures, own)[FELL]),
        _answers(overall[FELL], settling.federation_needs(figures, overall)[FELL]),
        by_site[FELL].answer[:, 1:],
    )


def _answers(fall: Verdict, need: settling.Need) -> Closeness:
    """A region in which the model is further may hide in the mean of all."""
    is_hiding = np.zeros(fall.answer.shape, bool)
    is_hiding[..., 0] = np.isin(fall.answer[..., 1:], (YES, SLIGHTLY)).any(axis=-1)
    is_hiding &= fall.answer == NONE_SEEN
    further = np.where(is_hiding, UNCLEAR, fall.answer)
    reason = np.where(is_hiding, IN_SOME_REGIONS, fall.reason)
    as_close = (further == NONE_SEEN) & (fall.low > 0) & _bears_one_more(fall)
    return Closeness(further, as_close, fall.p_holm, reason, *need)


@np.errstate(divide="ignore", invalid="ignore")
def _bears_one_more(fall: Verdict) -> Mask:
    """Whether the interval would stay below zero with one more patient, who is just harmed.

    Real gaps have a long upper tail, and a small cohort that misses it looks sure of itself.
    """
    count, gap, wide = fall.patients, -fall.estimate, rule.HARM_IN_DICE
    se = (fall.high - fall.estimate) / student_factor(count - 1)
    squares = count * (count - 1) * se**2 + count / (count + 1) * (wide - gap) ** 2
    margin = student_factor(count) * np.sqrt(squares / (count * (count + 1)))
    return np.asarray((count * gap + wide) / (count + 1) + margin < 0)
