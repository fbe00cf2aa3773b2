"""The one rule behind every answer: did accuracy fall, did a signal notice, was it silent?

It takes only figures that may leave a site, so a site and `pool` get the same answers.
docs/verdicts.md gives the rule in words, and scripts/simulate_verdicts.py its error rates.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from segrely.core.image.volume import Array, Mask
from segrely.metrics.statistics.intervals import TAIL, Fields, student_factor
from segrely.metrics.statistics.means import Means, against_others, each_alone, together
from segrely.metrics.statistics.significance import holm

FELL, SILENT_FAILURE = "fell", "silent_failure"
UNCERTAINTY_NOTICED, DISAGREEMENT_NOTICED = "uncertainty_noticed", "disagreement_noticed"
NOTICED = (UNCERTAINTY_NOTICED, DISAGREEMENT_NOTICED)
QUESTIONS = (FELL, *NOTICED, SILENT_FAILURE)
YES, SLIGHTLY, NONE_SEEN, UNCLEAR = "yes", "slightly", "none_seen", "unclear"
_MISSED = (SLIGHTLY, NONE_SEEN)
# Only `overall_notice` gives this: some harmful corruptions were noticed, and others were not.
IN_PART = "in_part"
# Why an answer is unclear, where a wide interval is not the cause, or is not that of the mean.
NOT_MEASURED, TOO_FEW_PATIENTS = "not_measured", "too_few_patients"
MISSING_MASKS, MISSING_SITES, EMPTY_MASKS = "missing_masks", "missing_sites", "empty_masks"
AT_SOME_SITES = "at_some_sites"

# The smallest effects that count as a fall, and as a signal that noticed.
NOTABLE_FALL_IN_DICE, NOTABLE_RISE_PERCENT = 0.01, 10.0
# A patient who loses more Dice than this is harmed.
HARM_IN_DICE = 0.1
FEWEST_PATIENTS = 5
# The chance of any false claim in a family of one-sided tests. It is half of what we allow, since
# the t test errs more often than it says on skewed values.
LEVEL = TAIL
# Only a condition whose fall has at most this p is tested for silence, and counts in that family.
SCREEN = 0.25
# Means are rounded, so a smaller error than this share of them is none.
_RESOLUTION = 1e-5


@dataclass(frozen=True, eq=False)
class SiteMoments:
    """One model's figures at each site, by the question that they answer.

    `n` and `patients` are 0 where nothing was measured, and NaN where it is withheld.
    """

    # Arrays are (site, corruption). For `FELL` the `mean` and `se` of the change in Dice, and for
    # a signal also the `clean_mean`, `clean_se` and `covariance` of the same pairs, and the
    # patients whose prediction `vanished`.
    effects: Mapping[str, Fields]
    # By site, the `mean` and `se` of Dice and each signal on clean scans.
    baselines: Mapping[str, Fields]
    # By site, whether the model left out any mask there.
    has_missing: Mask

    @property
    def share_of_level(self) -> float:
        """What each way to a federation's claim gets: half, unless only one site can be judged."""
        falls, dice = self.effects[FELL]["mean"], self.baselines[FELL]["mean"]
        return 0.5 if (~np.isnan(falls).all(axis=1) | ~np.isnan(dice)).sum() > 1 else 1.0

    def weights_of_signals(self, is_harmful: Mask) -> Array:
        """Under a harmful corruption each site weighs by its fall, and under any other alike.

        Sites where nothing went wrong would dilute a rise, or lend one.
        """
        falls = self.effects[FELL]["mean"]
        return np.where(is_harmful, np.where(falls <= -NOTABLE_FALL_IN_DICE, -falls, 0), 1)


@dataclass(frozen=True, eq=False)
class Verdict:
    """The answers to one question. Estimates are changes in Dice, or rises in percent."""

    answer: Array
    reason: Array
    estimate: Array
    low: Array
    high: Array
    p_holm: Array
    patients: Array

    def at(self, *place: int) -> "Verdict":
        """The part of the answers at that index."""
        return Verdict(*(each[place] for each in vars(self).values()))


Verdicts = dict[str, Verdict]


def site_verdicts(figures: SiteMoments) -> Verdicts:
    """Each site's own answers, as (site, corruption), corrected for the corruptions."""
    tests = {name: _Test.of(name, each_alone(each)) for name, each in figures.effects.items()}
    return _judged(tests, figures.has_missing[:, None], holm)


def federation_verdicts(
    figures: SiteMoments, own: Verdicts, *, is_whole: bool = True
) -> tuple[Verdicts, Verdicts]:
    """The federation's answers by corruption, and each site's, corrected for the sites too.

    The second are (site, 1 + corruption), where the first column sets a site's clean scans against
    those of the others. A claim may rest on all sites' patients together, or on one site's. Each
    way gets half the level, unless there is only one site to judge. A model is not whole if it
    sent nothing from some site, which counts as leaving out masks.
    """
    has_missing, share = figures.has_missing, figures.share_of_level

    def corrected(p: Array) -> Array:
        return np.asarray(np.minimum(holm(p.ravel()).reshape(p.shape) / share, 1))

    def of_sites(weights: Array) -> Verdicts:
        tests = {q: _Test.of(q, together(each, weights)) for q, each in figures.effects.items()}
        lacks = MISSING_MASKS if has_missing.any() else MISSING_SITES
        return _judged(tests, has_missing.any() | (not is_whole), corrected, lacks)

    anywhere = {
        name: _Test.of(name, against_others(figures.baselines[name])).beside(
            _Test.of(name, each_alone(effects))
        )
        for name, effects in figures.effects.items()
    }
    by_site = _judged(anywhere, has_missing[:, None], corrected)
    is_proven = {name: each.answer[:, 1:] == YES for name, each in by_site.items()}
    everywhere = of_sites(np.ones(figures.effects[FELL]["mean"].shape))
    answers = {FELL: np.where(is_proven[FELL].any(axis=0), YES, everywhere[FELL].answer)}
    is_harmful = answers[FELL] == YES
    where_it_fell = of_sites(figures.weights_of_signals(is_harmful))
    is_silent = is_proven[SILENT_FAILURE].any(axis=0) | np.all(
        [each[SILENT_FAILURE].answer == YES for each in (everywhere, where_it_fell)], axis=0
    )
    for name in NOTICED:
        usual, there = everywhere[name].answer, where_it_fell[name].answer
        is_unsure = (is_proven[FELL] & np.isnan(own[name].p_holm)).any(axis=0)
        is_unsure |= is_silent & (name == UNCERTAINTY_NOTICED)
        is_missed = np.isin(there, _MISSED) & (np.isin(usual, _MISSED) | is_silent)
        cases = [~is_harmful, is_missed, (there == YES) & ~is_unsure]
        answers[name] = np.select(cases, [usual, there, YES], UNCLEAR)
    answers[SILENT_FAILURE] = np.select(
        [is_silent, ~is_harmful, answers[UNCERTAINTY_NOTICED] == YES],
        [YES, everywhere[SILENT_FAILURE].answer, NONE_SEEN],
        UNCLEAR,
    )
    for name in (FELL, SILENT_FAILURE):
        # No reassurance stands beside a site's own yes, though that may be chance.
        is_claimed = (own[name].answer == YES).any(axis=0)
        answers[name] = np.where(is_claimed & (answers[name] == NONE_SEEN), UNCLEAR, answers[name])
    return {name: _answering(everywhere[name], answers[name]) for name in QUESTIONS}, by_site


def at_any_site(answers: Array, reasons: Array, lacks: str) -> tuple[str, str]:
    """Whether some site's own scans fail silently, from each site's answer; and the reason.

    `lacks` is what the model left out anywhere, if anything.
    """
    if (answer := overall(answers.tolist())) == NONE_SEEN and lacks:
        return UNCLEAR, lacks
    found = set(reasons[answers == answer].tolist())
    return answer, found.pop() if len(found) == 1 else ""


def overall(answers: Sequence[str]) -> str:
    """Whether it fell, or failed silently, under any of these conditions."""
    return next((each for each in (YES, UNCLEAR, SLIGHTLY, NONE_SEEN) if each in answers), UNCLEAR)


def overall_notice(answers: Sequence[str]) -> str:
    """Whether a signal noticed these harmful corruptions. `YES` allows some that are unclear."""
    if YES in answers:
        return IN_PART if set(_MISSED) & set(answers) else YES
    return overall(answers)


def _p_below(means: Means, factor: float, sign: int = 1) -> Array:
    """One-sided: that the mean is under `factor` × the clean one, or with sign −1 over it."""
    value, se, freedom = means.contrast(1, factor)
    least = _RESOLUTION * (abs(means.total("mean")) + abs(means.total("clean_mean"))) + 1e-12
    p = special.stdtr(freedom, sign * value / np.maximum(se, least))
    return np.where(means.patients >= FEWEST_PATIENTS, p, np.nan)


@dataclass(frozen=True, eq=False)
class _Test:
    """The test of one effect: a fall in Dice, or the rise of a signal."""

    estimate: Array
    low: Array
    high: Array
    patients: Array
    # That there is an effect, and that it is smaller than a notable one.
    p_effect: Array
    p_small: Array
    is_notable: Mask
    is_small: Mask
    # Whether a notable rise, or any value at all, is gone if the vanished masks count as sure.
    is_undone: Mask

    @staticmethod
    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def of(question: str, means: Means) -> "_Test":
        """Test the effect that the question asks about."""
        if question == FELL:
            change, se, freedom = means.contrast(1, 1)
            low, high = (change + sign * student_factor(freedom) * se for sign in (-1, 1))
            p_small = special.stdtr(freedom, -(change + NOTABLE_FALL_IN_DICE) / (se + 1e-12))
            is_notable, is_small = change <= -NOTABLE_FALL_IN_DICE, p_small <= TAIL
            flags = is_notable, is_small, np.zeros_like(is_small)
            return _Test(change, low, high, means.patients, _p_below(means, 1), p_small, *flags)
        after, before = means.total("mean"), means.total("clean_mean")
        ratio, notable = np.where(before > 0, after / before, np.nan), NOTABLE_RISE_PERCENT / 100
        _, se, freedom = means.contrast(1 / after, 1 / before)
        margin = np.where(after > 0, student_factor(freedom) * se, 0)
        rise, low, high = (100 * (ratio * np.exp(sign * margin) - 1) for sign in (0, -1, 1))
        p_effect = _p_below(means, 1, sign=-1)
        # A signal that is zero throughout has not risen, whatever it was before.
        p_small = _p_below(means, 1 + notable) * (after != 0)
        needed = (1 + notable - _RESOLUTION) * before
        is_notable, is_small = after >= needed, (p_small <= TAIL) & ~(high >= NOTABLE_RISE_PERCENT)
        is_kept = after * means.patients >= needed * (means.patients + means.vanished)
        is_undone = (means.vanished > 0) & (is_notable | np.isnan(p_effect)) & ~is_kept
        flags = is_notable, is_small, is_undone
        return _Test(rise, low, high, means.patients, p_effect, p_small, *flags)

    def beside(self, other: "_Test") -> "_Test":
        """The two tests' columns, side by side."""
        return _Test(*map(np.hstack, zip(vars(self).values(), vars(other).values(), strict=True)))


def _judged(
    tests: Mapping[str, _Test],
    has_missing: Mask | np.bool_,
    corrected: Callable[[Array], Array],
    lacks: str = MISSING_MASKS,
) -> Verdicts:
    """`corrected` adjusts one question's p-values for their family. `lacks` is what is missing."""

    def verdict(test: _Test, p_holm: Array, whole: Array, cautious: Array, p: Array) -> Verdict:
        """`whole` would be the answer if no mask were missing, and `cautious` is it otherwise."""
        answer = np.where(has_missing, cautious, whole)
        reason = np.select(
            [
                answer != UNCLEAR,
                test.is_undone,
                ~(test.patients >= FEWEST_PATIENTS) & (test.patients != 0),
                has_missing & (~np.isnan(p) | (tests[FELL].patients == 0)),
                np.isnan(p),
            ],
            ["", EMPTY_MASKS, TOO_FEW_PATIENTS, lacks, NOT_MEASURED],
            "",
        )
        return Verdict(answer, reason, test.estimate, test.low, test.high, p_holm, test.patients)

    found, is_small = {}, {}
    for name, test in tests.items():
        p_holm = corrected(test.p_effect)
        has_effect, is_small[name] = p_holm <= LEVEL, test.is_small & ~np.isnan(p_holm)
        cases = [has_effect & test.is_notable, has_effect, is_small[name]]
        whole = np.select([test.is_undone, *cases], [UNCLEAR, YES, SLIGHTLY, NONE_SEEN], UNCLEAR)
        # The masks that a model left out may be its worst, so it keeps only unfavourable answers.
        unfavourable = (cases[0], YES) if name == FELL else (cases[2], NONE_SEEN)
        cautious = np.where(*unfavourable, UNCLEAR)
        found[name] = verdict(test, p_holm, whole, cautious, test.p_effect)
    fall, signal = tests[FELL], tests[UNCERTAINTY_NOTICED]
    # Both must hold, so the larger p is that of the claim.
    p, is_screened_out = np.maximum(fall.p_effect, signal.p_small), fall.p_effect > SCREEN
    p_holm = corrected(np.where(is_screened_out, np.nan, p))
    p_holm[is_screened_out & ~np.isnan(p)] = 1
    is_silent = (p_holm <= LEVEL) & (found[FELL].answer == YES)
    is_silent &= is_small[UNCERTAINTY_NOTICED]
    is_ruled_out = is_small[FELL] | (found[UNCERTAINTY_NOTICED].answer == YES)
    whole = np.select([is_silent, is_ruled_out], [YES, NONE_SEEN], UNCLEAR)
    silent = verdict(fall, p_holm, whole, np.where(is_silent, YES, UNCLEAR), p)
    return found | {SILENT_FAILURE: silent}


def _answering(verdict: Verdict, answer: Array) -> Verdict:
    """Where the answer is another, it rests on some sites, and not on the estimate beside it."""
    is_other = answer != verdict.answer
    reason = np.where(is_other, AT_SOME_SITES, verdict.reason)
    p_holm = np.where(is_other, np.nan, verdict.p_holm)
    return replace(verdict, answer=answer, reason=reason, p_holm=p_holm)
