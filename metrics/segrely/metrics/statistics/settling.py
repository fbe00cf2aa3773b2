"""What would settle each unclear answer on a fall, a signal or a silent failure."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from scipy import special

from segrely.core.image.volume import Array, Mask
from segrely.metrics.statistics import sizes
from segrely.metrics.statistics import verdicts as rule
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
}
_SIGNAL = rule.UNCERTAINTY_NOTICED


class Need(NamedTuple):
    """What would settle each answer: NaN or empty where it is clear, or no number is known."""

    patients_to_settle: Array
    patients_at_worst: Array
    settled_by: Array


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
    return _needs({name: each_alone(each) for name, each in figures.effects.items()}, own, 1.0)


def federation_needs(figures: rule.SiteMoments, overall: Verdicts) -> dict[str, Need]:
    """By question, for the federation's answers: its patients in all, if all sites grow alike."""
    weights = figures.weights_of_signals(overall[FELL].answer == rule.YES)
    means = {
        name: together(each, np.ones(weights.shape) if name == FELL else weights)
        for name, each in figures.effects.items()
    }
    return _needs(means, overall, figures.share_of_level)


@np.errstate(divide="ignore", invalid="ignore")
def need_between_sites(
    figures: rule.SiteMoments, by_site: Verdicts, answer: str, reason: str
) -> Need:
    """For whether any site's own scans fail silently: one such site settles it, or else all."""
    is_judged = ~np.isnan(by_site[SILENT_FAILURE].estimate[:, 0])
    is_open = is_judged & (by_site[SILENT_FAILURE].answer[:, 0] == UNCLEAR)
    reason = reason or max(_reason_of_silence(by_site)[is_open, 0].tolist(), default="")

    def sizes_of(_: Mask) -> tuple[Array, Array]:
        levels = {
            name: open_level(each.p_holm, axis=None)[:, :1] * figures.share_of_level
            for name, each in by_site.items()
        }
        fall, signal = (
            _evidence(name, against_others(figures.baselines[name]), by_site, levels[name])
            for name in (FELL, _SIGNAL)
        )
        chosen, now = is_judged[:, None], figures.baselines[FELL]["patients"][is_judged].sum()
        tested = fall.where(chosen), signal.where(chosen), levels[SILENT_FAILURE][chosen]

        def is_enough(size: Array) -> Mask:
            yes, none_seen = _chances_of_silence(*tested, size / now)
            return np.array([1 - np.prod(1 - yes) + np.prod(none_seen) >= sizes.CHANCE])

        return sizes.least_size(is_enough, np.array([now])), np.array([np.inf])

    return need_of(np.array([answer]), np.array([reason]), sizes_of)


@np.errstate(divide="ignore", invalid="ignore")
def _needs(means: Mapping[str, Means], verdicts: Verdicts, share: float) -> dict[str, Need]:
    evidence = {
        name: _evidence(name, each, verdicts, share * open_level(verdicts[name].p_holm))
        for name, each in means.items()
    }
    fall, silent = evidence[FELL], verdicts[SILENT_FAILURE]
    is_tested = special.stdtr(fall.freedom, -fall.estimate / fall.se) <= rule.SCREEN
    # One that is screened out today joins the family once its fall shows.
    level = open_level(silent.p_holm, is_tested)
    level = share * np.where(is_tested, level, 1 / (1 / level + 1 / rule.LEVEL))

    def of_effect(own: Evidence) -> Callable[[Mask], tuple[Array, Array]]:
        return lambda chosen: sizes.to_settle(own.where(chosen))

    def of_silence(chosen: Mask) -> tuple[Array, Array]:
        tested = fall.where(chosen), evidence[_SIGNAL].where(chosen), level[chosen]
        now = tested[0].patients
        likely = sizes.least_size(
            lambda size: np.add(*_chances_of_silence(*tested, size / now)) >= sizes.CHANCE, now
        )
        # A true rise of just 10% is never told from one that is a little less.
        return likely, np.full(now.shape, np.inf)

    found = {
        name: need_of(verdicts[name].answer, verdicts[name].reason, of_effect(own))
        for name, own in evidence.items()
    }
    reason = _reason_of_silence(verdicts)
    return found | {SILENT_FAILURE: need_of(silent.answer, reason, of_silence)}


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


def _chances_of_silence(
    fall: Evidence, signal: Evidence, level: Array, growth: Array
) -> tuple[Array, Array]:
    """Those of a yes, and of none seen. Sites do not send how the two effects go together."""
    fell, rose = fall.chances(growth), signal.chances(growth, level)
    noticed, missed = np.nan_to_num(rose.yes), np.nan_to_num(rose.small)
    return fell.yes * missed, fell.small + (1 - fell.small) * noticed


def _reason_of_silence(verdicts: Verdicts) -> Array:
    """Whatever keeps the signal from being judged keeps a silent failure from it too."""
    own, signal = verdicts[SILENT_FAILURE].reason, verdicts[_SIGNAL].reason
    is_lent = np.isin(signal, (rule.EMPTY_MASKS, rule.TOO_FEW_PATIENTS))
    return np.where(is_lent & np.isin(own, ("", rule.NOT_MEASURED)), signal, own)
