"""The one rule behind every answer: did accuracy fall, did a signal notice, was it silent?

It takes only figures that may leave a site, so a site and `pool` get the same answers.
docs/verdicts.md gives the rule in words, and scripts/simulate_verdicts.py its error rates.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from segrely.core.image.volume import Array, Mask
from segrely.metrics.statistics.intervals import (
    TAIL,
    Fields,
    student_factor,
    variance_of_difference,
)
from segrely.metrics.statistics.significance import holm

FELL, SILENT_FAILURE = "fell", "silent_failure"
UNCERTAINTY_NOTICED, DISAGREEMENT_NOTICED = "uncertainty_noticed", "disagreement_noticed"
NOTICED = (UNCERTAINTY_NOTICED, DISAGREEMENT_NOTICED)
QUESTIONS = (FELL, *NOTICED, SILENT_FAILURE)
YES, SLIGHTLY, NONE_SEEN, UNCLEAR = "yes", "slightly", "none_seen", "unclear"
# Only `overall_notice` gives this: some harmful corruptions were noticed, and others were not.
IN_PART = "in_part"
# Why an answer is unclear, where a wide interval is not the cause, or is not that of the mean.
NOT_MEASURED, TOO_FEW_PATIENTS = "not_measured", "too_few_patients"
MISSING_MASKS, AT_SOME_SITES = "missing_masks", "at_some_sites"

# The smallest effects that count as a fall, and as a signal that noticed.
NOTABLE_FALL_IN_DICE, NOTABLE_RISE_PERCENT = 0.01, 10.0
# A patient who loses more Dice than this is harmed.
HARM_IN_DICE = 0.1
FEWEST_PATIENTS = 5
# The chance of any false claim in a family of one-sided tests. It is half of what we allow, since
# the t test errs more often than it says on skewed values.
LEVEL = TAIL
# Only a condition whose fall has at most this p is tested for silence, and counts in that family.
_SCREEN = 0.25
# Means are rounded, so a smaller error than this share of them is none.
_RESOLUTION = 1e-5
_MOMENTS = ("mean", "se", "clean_mean", "clean_se", "covariance")


@dataclass(frozen=True, eq=False)
class Figures:
    """One model's, by the question that they answer.

    `n` and `patients` are 0 where nothing was measured, and NaN where it is withheld.
    """

    # Arrays are (site, corruption). For `FELL` the `mean` and `se` of the change in Dice, and for
    # a signal also the `clean_mean`, `clean_se` and `covariance` of the same pairs.
    effects: Mapping[str, Fields]
    # By site, the `mean` and `se` of Dice and each signal on clean scans.
    baselines: Mapping[str, Fields]
    # By site, whether the model left out any mask there.
    has_omissions: Mask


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
        return Verdict(*(each[place] for each in vars(self).values()))


Verdicts = dict[str, Verdict]


def site_verdicts(figures: Figures) -> Verdicts:
    """Each site's own answers, as (site, corruption), corrected for the corruptions."""
    tests = {name: _Test.of(name, _alone(each)) for name, each in figures.effects.items()}
    return _judged(tests, figures.has_omissions[:, None], holm)


def federation_verdicts(
    figures: Figures, own: Verdicts, *, is_whole: bool = True
) -> tuple[Verdicts, Verdicts]:
    """The federation's answers by corruption, and each site's, corrected for the sites too.

    The second are (site, 1 + corruption), where the first column sets a site's clean scans against
    those of the others. A claim may rest on all sites' patients together, or on one site's. Each
    way gets half the level, unless there is only one site to judge. A model is not whole if it
    sent nothing from some site, which counts as leaving out masks.
    """
    omits = figures.has_omissions
    is_judged = ~np.isnan(figures.effects[FELL]["mean"]).all(axis=1)
    share = 0.5 if (is_judged | ~np.isnan(figures.baselines[FELL]["mean"])).sum() > 1 else 1.0
    anywhere = {
        name: _Test.of(name, _against_others(figures.baselines[name])).beside(
            _Test.of(name, _alone(effects))
        )
        for name, effects in figures.effects.items()
    }

    def corrected(p: Array) -> Array:
        return np.asarray(np.minimum(holm(p.ravel()).reshape(p.shape) / share, 1))

    by_site = _judged(anywhere, omits[:, None], corrected)
    together = {name: _Test.of(name, _together(each)) for name, each in figures.effects.items()}
    found = _judged(together, omits.any() | (not is_whole), corrected)
    for name in (FELL, SILENT_FAILURE):
        is_claimed = (own[name].answer == YES).any(axis=0)
        is_proven = (by_site[name].answer[:, 1:] == YES).any(axis=0)
        # No reassurance stands beside a site's own yes, though that may be chance.
        found[name] = _changed(found[name], is_claimed & (found[name].answer == NONE_SEEN), UNCLEAR)
        found[name] = _changed(found[name], is_proven & (found[name].answer != YES), YES)
    noticed = found[UNCERTAINTY_NOTICED]
    is_contradicted = (noticed.answer == YES) & (found[SILENT_FAILURE].answer == YES)
    return found | {UNCERTAINTY_NOTICED: _changed(noticed, is_contradicted, UNCLEAR)}, by_site


def at_any_site(answers: Array, reasons: Array, is_whole: bool) -> tuple[str, str]:
    """Whether some site's own scans fail silently, from each site's answer; and the reason."""
    if (answer := overall(answers.tolist())) == NONE_SEEN and not is_whole:
        return UNCLEAR, MISSING_MASKS
    found = set(reasons[answers == answer].tolist())
    return answer, found.pop() if len(found) == 1 else ""


def overall(answers: Sequence[str]) -> str:
    """Whether it fell, or failed silently, under any of these conditions."""
    return next((each for each in (YES, UNCLEAR, SLIGHTLY, NONE_SEEN) if each in answers), UNCLEAR)


def overall_notice(answers: Sequence[str]) -> str:
    """Whether a signal noticed these harmful corruptions. `YES` allows some that are unclear."""
    if YES in answers:
        return IN_PART if {SLIGHTLY, NONE_SEEN} & set(answers) else YES
    return overall(answers)


@dataclass(frozen=True, eq=False)
class _Means:
    """Two means, each a weighted sum over independent sites: the first axis of `parts`."""

    parts: Fields
    patients: Array

    def total(self, name: str) -> Array:
        return np.where(self.patients > 1, self.parts[name].sum(axis=0), np.nan)

    def contrast(self, first: Array | float, second: Array | float) -> tuple[Array, Array, Array]:
        """Of `first` × mean − `second` × clean mean: the value, its error and Welch's freedom."""
        variances = variance_of_difference(self.parts, np.asarray(first), np.asarray(second))
        variance = variances.sum(axis=0)
        squares = (variances**2 / np.maximum(self.parts["patients"] - 1, 1)).sum(axis=0)
        freedom = np.where(squares > 0, variance**2 / squares, self.patients - 1)
        value = first * self.total("mean") - second * self.total("clean_mean")
        return value, np.sqrt(variance), freedom

    def p_below(self, factor: float, sign: int = 1) -> Array:
        """One-sided: that the mean is under `factor` × the clean one, or with sign −1 over it."""
        value, se, freedom = self.contrast(1, factor)
        least = _RESOLUTION * (abs(self.total("mean")) + abs(self.total("clean_mean"))) + 1e-12
        p = special.stdtr(freedom, sign * value / np.maximum(se, least))
        return np.where(self.patients >= FEWEST_PATIENTS, p, np.nan)


def _weighted(fields: Fields, shares: Array, clean_shares: Array) -> dict[str, Array]:
    scales = shares, shares, clean_shares, clean_shares, shares * clean_shares
    parts = {
        name: np.nan_to_num(fields.get(name, 0.0) * scale)
        for name, scale in zip(_MOMENTS, scales, strict=True)
    }
    return parts | {"patients": np.nan_to_num(fields["patients"])}


def _alone(fields: Fields) -> _Means:
    whole = np.ones((1, *fields["n"].shape))
    return _Means(_weighted(fields, whole, whole), fields["patients"])


def _together(fields: Fields) -> _Means:
    """Each case weighs alike, as in the pooled tables."""
    n = np.where(fields["patients"] > 1, fields["n"], 0)
    shares = n / np.maximum(n.sum(axis=0), 1)
    patients = np.where(n > 0, fields["patients"], 0).sum(axis=0)
    is_withheld = (patients == 0) & np.isnan(fields["patients"]).any(axis=0)
    patients = np.where(patients == 0, np.nan_to_num(fields["patients"]).max(axis=0), patients)
    return _Means(_weighted(fields, shares, shares), np.where(is_withheld, np.nan, patients))


def _against_others(fields: Fields) -> _Means:
    """For each site, its mean, and as the clean one that of all other sites' cases."""
    is_known, own = fields["patients"] > 1, np.eye(fields["n"].size)[:, :, None]
    others = np.where(is_known, fields["n"], 0)[:, None, None] * (1 - own)
    parts = {name: each[:, None, None] for name, each in fields.items()}
    parts |= {"clean_mean": parts["mean"], "clean_se": parts["se"]}
    patients = np.where(is_known, fields["patients"], 0)
    return _Means(
        _weighted(parts, own, others / np.maximum(others.sum(axis=0), 1)),
        np.minimum(fields["patients"], patients.sum() - patients)[:, None],
    )


@dataclass(frozen=True, eq=False)
class _Test:
    """Of one effect: a fall in Dice, or the rise of a signal."""

    estimate: Array
    low: Array
    high: Array
    patients: Array
    # That there is an effect, and that it is smaller than a notable one.
    p_effect: Array
    p_small: Array
    is_notable: Mask
    is_small: Mask

    @staticmethod
    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def of(question: str, means: _Means) -> "_Test":
        if question == FELL:
            change, se, freedom = means.contrast(1, 1)
            low, high = (change + sign * student_factor(freedom) * se for sign in (-1, 1))
            p_small = special.stdtr(freedom, -(change + NOTABLE_FALL_IN_DICE) / (se + 1e-12))
            is_notable, is_small = change <= -NOTABLE_FALL_IN_DICE, p_small <= TAIL
            p_effect = means.p_below(1)
            return _Test(change, low, high, means.patients, p_effect, p_small, is_notable, is_small)
        after, before = means.total("mean"), means.total("clean_mean")
        ratio, notable = np.where(before > 0, after / before, np.nan), NOTABLE_RISE_PERCENT / 100
        _, se, freedom = means.contrast(1 / after, 1 / before)
        margin = np.where(after > 0, student_factor(freedom) * se, 0)
        rise, low, high = (100 * (ratio * np.exp(sign * margin) - 1) for sign in (0, -1, 1))
        p_effect = means.p_below(1, sign=-1)
        # A signal that is zero throughout has not risen, whatever it was before.
        p_small = means.p_below(1 + notable) * (after != 0)
        is_notable = after >= (1 + notable - _RESOLUTION) * before
        is_small = (p_small <= TAIL) & ~(high >= NOTABLE_RISE_PERCENT)
        return _Test(rise, low, high, means.patients, p_effect, p_small, is_notable, is_small)

    def beside(self, other: "_Test") -> "_Test":
        return _Test(*map(np.hstack, zip(vars(self).values(), vars(other).values(), strict=True)))


def _judged(
    tests: Mapping[str, _Test], omits: Mask | np.bool_, corrected: Callable[[Array], Array]
) -> Verdicts:
    """`corrected` adjusts one question's p-values for their family."""

    def verdict(test: _Test, p_holm: Array, whole: Array, cautious: Array, p: Array) -> Verdict:
        """`whole` would be the answer if no mask were missing, and `cautious` is it otherwise."""
        answer = np.where(omits, cautious, whole)
        reason = np.select(
            [
                answer != UNCLEAR,
                ~(test.patients >= FEWEST_PATIENTS) & (test.patients != 0),
                omits & (~np.isnan(p) | (tests[FELL].patients == 0)),
                np.isnan(p),
            ],
            ["", TOO_FEW_PATIENTS, MISSING_MASKS, NOT_MEASURED],
            "",
        )
        return Verdict(answer, reason, test.estimate, test.low, test.high, p_holm, test.patients)

    found, is_small = {}, {}
    for name, test in tests.items():
        p_holm = corrected(test.p_effect)
        has_effect, is_small[name] = p_holm <= LEVEL, test.is_small & ~np.isnan(p_holm)
        cases = [has_effect & test.is_notable, has_effect, is_small[name]]
        whole = np.select(cases, [YES, SLIGHTLY, NONE_SEEN], UNCLEAR)
        # The masks that a model left out may be its worst, so it keeps only unfavourable answers.
        unfavourable = (cases[0], YES) if name == FELL else (cases[2], NONE_SEEN)
        cautious = np.where(*unfavourable, UNCLEAR)
        found[name] = verdict(test, p_holm, whole, cautious, test.p_effect)
    fall, signal = tests[FELL], tests[UNCERTAINTY_NOTICED]
    # Both must hold, so the larger p is that of the claim.
    p, is_screened_out = np.maximum(fall.p_effect, signal.p_small), fall.p_effect > _SCREEN
    p_holm = corrected(np.where(is_screened_out, np.nan, p))
    p_holm[is_screened_out & ~np.isnan(p)] = 1
    is_silent = (p_holm <= LEVEL) & (found[FELL].answer == YES)
    is_silent &= is_small[UNCERTAINTY_NOTICED]
    is_ruled_out = is_small[FELL] | (found[UNCERTAINTY_NOTICED].answer == YES)
    whole = np.select([is_silent, is_ruled_out], [YES, NONE_SEEN], UNCLEAR)
    silent = verdict(fall, p_holm, whole, np.where(is_silent, YES, UNCLEAR), p)
    return found | {SILENT_FAILURE: silent}


def _changed(verdict: Verdict, where: Mask, answer: str) -> Verdict:
    """With an answer that rests on single sites, and not on the estimate beside it."""
    return replace(
        verdict,
        answer=np.where(where, answer, verdict.answer),
        reason=np.where(where, AT_SOME_SITES, verdict.reason),
    )
