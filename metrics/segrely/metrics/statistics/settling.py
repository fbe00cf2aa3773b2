"""What would settle each unclear answer on a fall, a signal, a silent failure or a subgroup."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from scipy import special

from segrely.core.image.volume import Array, Mask
from segrely.metrics.statistics import sizes, subgroups
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.statistics.intervals import Fields, student_factor
from segrely.metrics.statistics.means import Means, against_others, each_alone, together
from segrely.metrics.statistics.sizes import Evidence
from segrely.metrics.statistics.verdicts import FELL, SILENT_FAILURE, UNCLEAR, Verdicts

MORE_PATIENTS, TOO_MANY_PATIENTS = "more_patients", f"over_{sizes.MOST}_patients"
# By the reason for an unclear answer, what to get where no number of patients can be given.
REMEDIES = {
    rule.TOO_FEW_PATIENTS: "enough_patients",
    rule.MISSING_MASKS: "all_masks",
    rule.MISSING_SITES: "all_sites",
    rule.NOT_MEASURED: "measuring",
    rule.EMPTY_MASKS: "reading_cases",
    rule.AT_SOME_SITES: "single_sites",
    subgroups.NO_OTHER_LEVEL: "other_levels",
}
# Few subgroups truly differ by more in Dice, so a large but unclear difference is mostly chance.
_TYPICAL_OF_SUBGROUPS = 0.03
_SIGNAL = rule.UNCERTAINTY_NOTICED


class Need(NamedTuple):
    """What would settle each answer: NaN or empty where it is clear, or no number is known."""

    patients_to_settle: Array
    patients_at_worst: Array
    settled_by: Array


class Outlook(NamedTuple):
    """The evidence on each effect, and the p that a silent failure must reach."""

    evidence: Mapping[str, Evidence]
    level: Array

    def where(self, chosen: Mask | tuple[Array, ...]) -> "Outlook":
        """That of the chosen answers, in a row."""
        return Outlook({q: e.where(chosen) for q, e in self.evidence.items()}, self.level[chosen])

    def chances(self, question: str, growth: Array) -> tuple[Array, Array]:
        """Those of a yes and of none seen, on a fall or a silent failure, in a larger cohort."""
        fell = self.evidence[FELL].chances(growth)
        if question == FELL:
            return fell.yes, fell.small
        # Sites do not send how the two effects go together, so they count as unrelated.
        rose = self.evidence[_SIGNAL].chances(growth, self.level)
        noticed, missed = np.nan_to_num(rose.yes), np.nan_to_num(rose.small)
        return fell.yes * missed, fell.small + (1 - fell.small) * noticed


def need_of(answer: Array, reason: Array, sizes_of: Callable[[Mask], tuple[Array, Array]]) -> Need:
    """`sizes_of` gives those of `sizes.to_settle` for the answers that only lack patients."""
    is_unclear = answer == UNCLEAR
    lacks_patients = is_unclear & (reason == "")
    found = np.full((2, *answer.shape), np.nan)
    if lacks_patients.any():
        found[:, lacks_patients] = sizes_of(lacks_patients)
    cases = [np.isfinite(found[0]), lacks_patients, *(is_unclear & (reason == r) for r in REMEDIES)]
    by = np.select(cases, [MORE_PATIENTS, TOO_MANY_PATIENTS, *REMEDIES.values()], "")
    likely, at_worst = np.where(np.isinf(found), np.nan, found)
    return Need(likely, at_worst, by)


def open_level(p_holm: Array, among: Mask | bool = True, axis: int | None = -1) -> Array:
    """The p that Holm's correction asks of a test, while the others along `axis` stay open."""
    tests = ((p_holm > rule.LEVEL) & among).sum(axis=axis, keepdims=True)
    return np.broadcast_to(rule.LEVEL / np.maximum(tests, 1), p_holm.shape)


def site_needs(figures: rule.SiteMoments, own: Verdicts) -> dict[str, Need]:
    """By question, for each site's own answers."""
    return _needs(site_outlook(figures, own), own)


def federation_needs(figures: rule.SiteMoments, overall: Verdicts) -> dict[str, Need]:
    """By question, for the federation's answers: its patients in all, if all sites grow alike."""
    return _needs(federation_outlook(figures, overall), overall)


def site_outlook(figures: rule.SiteMoments, own: Verdicts) -> Outlook:
    """That of each site, as (site, corruption)."""
    return _outlook({name: each_alone(each) for name, each in figures.effects.items()}, own, 1.0)


def federation_outlook(figures: rule.SiteMoments, overall: Verdicts) -> Outlook:
    """That of all sites together, by corruption."""
    weights = figures.weights_of_signals(overall[FELL].answer == rule.YES)
    means = {
        name: together(each, np.ones(weights.shape) if name == FELL else weights)
        for name, each in figures.effects.items()
    }
    return _outlook(means, overall, figures.share_of_level)


@np.errstate(divide="ignore", invalid="ignore")
def need_of_any(
    outlook: Outlook, question: str, is_open: Mask, answer: Array, reason: Array
) -> Need:
    """For whether it fell, or did so silently, under any of some corruptions, as (site, family).

    One yes settles that, or else none seen under all. `is_open` is (site, family, corruption).
    """

    def sizes_of(chosen: Mask) -> tuple[Array, Array]:
        family, corruption = np.nonzero(is_open[chosen])
        places = np.nonzero(chosen)[0][family], corruption
        own = outlook.where(places[-outlook.level.ndim :])
        now = np.ones(chosen.sum())
        np.fmax.at(now, family, own.evidence[FELL].patients)

        def is_enough(size: Array) -> Mask:
            yes, none_seen = own.chances(question, (size / now)[family])
            return np.asarray(_any_or_all(yes, none_seen, family, now.size) >= sizes.AIM)

        return sizes.least_size(is_enough, now), np.full(now.shape, np.inf)

    return need_of(answer, reason, sizes_of)


@np.errstate(divide="ignore", invalid="ignore")
def need_between_sites(
    figures: rule.SiteMoments, by_site: Verdicts, answer: str, reason: str
) -> Need:
    """For whether any site's own scans fail silently: one such site settles it, or else all."""
    is_judged = ~np.isnan(by_site[SILENT_FAILURE].estimate[:, 0])
    is_open = is_judged & (by_site[SILENT_FAILURE].answer[:, 0] == UNCLEAR)
    reason = reason or max(reason_of_silence(by_site)[is_open, 0].tolist(), default="")

    def sizes_of(_: Mask) -> tuple[Array, Array]:
        levels = {
            name: open_level(each.p_holm, axis=None)[:, :1] * figures.share_of_level
            for name, each in by_site.items()
        }
        evidence = {
            name: _evidence(name, against_others(figures.baselines[name]), by_site, levels[name])
            for name in (FELL, _SIGNAL)
        }
        own = Outlook(evidence, levels[SILENT_FAILURE]).where(is_judged[:, None])
        now = figures.baselines[FELL]["patients"][is_judged].sum()

        def is_enough(size: Array) -> Mask:
            yes, none_seen = own.chances(SILENT_FAILURE, size / now)
            return np.asarray(_any_or_all(yes, none_seen, np.zeros(yes.size, int), 1) >= sizes.AIM)

        return sizes.least_size(is_enough, np.array([now])), np.array([np.inf])

    return need_of(np.array([answer]), np.array([reason]), sizes_of)


@np.errstate(divide="ignore", invalid="ignore")
def subgroup_needs(levels: Fields, judged: Mapping[str, Array]) -> Need:
    """For each level's Dice: the patients on both sides together, if their mix stays."""
    # Levels that are too small today join the family as the cohort grows.
    tests = (
        (judged["p_holm"] > subgroups.LEVEL) | (judged["reason"] == rule.TOO_FEW_PATIENTS)
    ).sum()
    way = np.where(judged["difference"] < 0, subgroups.SHARE_OF_WORSE, 1 - subgroups.SHARE_OF_WORSE)
    level = subgroups.LEVEL * subgroups.SHARES["dice"] * way / max(tests, 1)
    sides = np.array([levels["compared"], levels["others"]])
    freedom = sides.min(axis=0) - 1
    # The interval knows that a few patients may be alike by chance, and their error does not.
    se = np.maximum(levels["se"], (judged["high"] - judged["low"]) / 2 / student_factor(freedom))
    figures = judged["difference"], se, se, freedom, sides.sum(axis=0), level
    own = Evidence(*figures, subgroups.NOTABLE, is_two_sided=True, typical=_TYPICAL_OF_SUBGROUPS)
    return need_of(judged["answer"], judged["reason"], lambda at: sizes.to_settle(own.where(at)))


def _any_or_all(yes: Array, none_seen: Array, family: Array, families: int) -> Array:
    """By family, the chance that one answer is yes or all are none seen, if they are unrelated."""
    no_yes, all_none = np.ones((2, families))
    np.multiply.at(no_yes, family, 1 - yes)
    np.multiply.at(all_none, family, none_seen)
    return np.asarray(1 - no_yes + all_none)


@np.errstate(divide="ignore", invalid="ignore")
def _outlook(means: Mapping[str, Means], verdicts: Verdicts, share: float) -> Outlook:
    evidence = {
        name: _evidence(name, each, verdicts, share * open_level(verdicts[name].p_holm))
        for name, each in means.items()
    }
    fall = evidence[FELL]
    is_tested = special.stdtr(fall.freedom, -fall.estimate / fall.se) <= rule.SCREEN
    # One that is screened out today joins the family once its fall shows.
    level = open_level(verdicts[SILENT_FAILURE].p_holm, is_tested)
    return Outlook(evidence, share * np.where(is_tested, level, 1 / (1 / level + 1 / rule.LEVEL)))


@np.errstate(divide="ignore", invalid="ignore")
def _needs(outlook: Outlook, verdicts: Verdicts) -> dict[str, Need]:
    def of_effect(own: Evidence) -> Callable[[Mask], tuple[Array, Array]]:
        return lambda chosen: sizes.to_settle(own.where(chosen))

    def of_silence(chosen: Mask) -> tuple[Array, Array]:
        own = outlook.where(chosen)
        now = own.evidence[FELL].patients
        likely = sizes.least_size(
            lambda size: np.add(*own.chances(SILENT_FAILURE, size / now)) >= sizes.AIM, now
        )
        # A true rise of just 10% is never told from one that is a little less.
        return likely, np.full(now.shape, np.inf)

    found = {
        name: need_of(verdicts[name].answer, verdicts[name].reason, of_effect(own))
        for name, own in outlook.evidence.items()
    }
    silent = need_of(verdicts[SILENT_FAILURE].answer, reason_of_silence(verdicts), of_silence)
    return found | {SILENT_FAILURE: silent}


def _evidence(question: str, means: Means, verdicts: Verdicts, level: Array) -> Evidence:
    """A fall counts as positive, and a rise as a share of the clean signal."""
    change, se, freedom = means.contrast(1, 1)
    if question == FELL:
        found, notable = [-change, se, se], rule.NOTABLE_FALL_IN_DICE
    else:
        notable = rule.NOTABLE_RISE_PERCENT / 100
        found = [change, se, means.contrast(1, 1 + notable)[1]]
        found = [each / means.total("clean_mean") for each in found]
    # A signal may be judged at some sites only. Sizes still count all patients of its row.
    patients = verdicts[question].patients[..., : change.shape[-1]]
    se, notable_se = np.maximum(found[1:], 1e-12)
    return Evidence(found[0], se, notable_se, freedom, patients, level, notable)


def reason_of_silence(verdicts: Verdicts) -> Array:
    """Whatever keeps the signal from being judged keeps a silent failure from it too."""
    own, signal = verdicts[SILENT_FAILURE].reason, verdicts[_SIGNAL].reason
    is_lent = np.isin(signal, (rule.EMPTY_MASKS, rule.TOO_FEW_PATIENTS))
    return np.where(is_lent & np.isin(own, ("", rule.NOT_MEASURED)), signal, own)
