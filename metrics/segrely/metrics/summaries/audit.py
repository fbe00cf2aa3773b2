"""An unlabelled cohort in numbers: its stability against a baseline, its tests, what to label."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from statistics import fmean

import numpy as np
from scipy.stats import betabinom

from segrely.core.runtime.resuming import fingerprint
from segrely.metrics.decisions import warning
from segrely.metrics.scores.segmentation import mean_of_defined
from segrely.metrics.statistics.intervals import gaffke_ends
from segrely.metrics.statistics.significance import precedence_test
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results.calibration import (
    ALPHA,
    SITE,
    Baseline,
    Calibration,
    SignalSummary,
    StabilitySummary,
    Threshold,
)
from segrely.schemas.results.run_records import CALIBRATE, MEASURE, REVIEW, AuditedCase, SiteTest
from segrely.schemas.study import PRESETS, Study, preset_for

# A case's patient, and its stability by condition. NaN where both masks are empty.
CaseStability = tuple[str, Mapping[str, float]]
# So many are worth a look even where none is suspect.
_FEWEST_TO_REVIEW = 3
FEWEST_TO_CALIBRATE = warning.fewest_for(ALPHA)


class NoBaseline(Enum):
    """Why an audit's stability cannot be judged."""

    NO_SITE_CALIBRATION = auto()
    NOT_RECORDED = auto()
    OTHER_PREDICTOR = auto()
    OTHER_CORRUPTIONS = auto()


def corruption_patterns(study: Study) -> tuple[int, int | None]:
    """The version and seed that two studies must share for a condition to be as hard in both.

    Version 1 gives all cases one random field, so there the seed decides how hard it is.
    """
    return study.corruptions_version, study.seed if study.corruptions_version == 1 else None


def _overall_stability(by_condition: Mapping[str, float], conditions: Iterable[str]) -> float:
    """A case's mean stability: one number, so that many conditions need no correction."""
    return mean_of_defined(by_condition[name] for name in conditions)


def _patient_stabilities(cases: Iterable[CaseStability], conditions: Sequence[str]) -> list[float]:
    """Each patient's lowest overall stability, for those who have one."""
    lowest: dict[str, float] = {}
    for patient, by_condition in cases:
        if not math.isnan(value := _overall_stability(by_condition, conditions)):
            lowest[patient] = min(value, lowest.get(patient, value))
    return list(lowest.values())


def stability_summary(
    cases: Iterable[CaseStability], conditions: Sequence[str], rates: Iterable[float]
) -> StabilitySummary:
    """Fit thresholds that a new patient like these falls below with at most each rate's chance."""
    values = _patient_stabilities(cases, conditions)
    limits = (
        Threshold(rate, -warning.quantile([-v for v in values], rate)) for rate in sorted(rates)
    )
    # Nothing lies below 0, so such a threshold would pass every case as stable.
    thresholds = tuple(each for each in limits if each.value > 0)
    return StabilitySummary(tuple(conditions), len(values), thresholds, warning.cuts_of(values))


def fit_baseline(
    cases: Sequence[CaseStability], conditions: Sequence[str], study: Study, alpha: float
) -> Baseline | None:
    """Summarise all `conditions` together, those of each preset, and each alone.

    A summary cannot be taken apart later, as it has no row for a patient. So there is one for each
    set that an audit is likely to share. None if no patient has a stability.
    """
    task = study.task
    studies = (preset_for(name, task) if task.is_of_photos else PRESETS[name] for name in PRESETS)
    presets = ({c.name for c in preset.conditions} for preset in studies)
    sets = [
        tuple(conditions),
        *(tuple(name for name in conditions if name in preset) for preset in presets),
        *((name,) for name in conditions),
    ]
    rates = {*warning.FALSE_ALARMS, alpha}
    summaries = (stability_summary(cases, each, rates) for each in dict.fromkeys(sets))
    found = tuple(summary for summary in summaries if summary.patients)
    return Baseline(*corruption_patterns(study), found) if found else None


def shared_summaries(
    calibration: Calibration | None, study: Study, predictor: str
) -> list[StabilitySummary] | NoBaseline:
    """The baseline's summaries whose corruptions `study` makes too, the largest set first."""
    if calibration is None or calibration.guarantee != SITE:
        return NoBaseline.NO_SITE_CALIBRATION
    if (baseline := calibration.stability) is None:
        return NoBaseline.NOT_RECORDED
    if calibration.predictor != predictor:
        return NoBaseline.OTHER_PREDICTOR
    made = {condition.name for condition in study.conditions if condition != CLEAN}
    shared = [each for each in baseline.summaries if made.issuperset(each.conditions)]
    if not shared or (baseline.corruptions_version, baseline.seed) != corruption_patterns(study):
        return NoBaseline.OTHER_CORRUPTIONS
    return sorted(shared, key=lambda each: -len(each.conditions))


@dataclass(frozen=True)
class Mean:
    """A mean over patients, with its 95% interval. NaN without any."""

    value: float
    low: float
    high: float
    patients: int
    sd: float = math.nan


def _stability_of(case: AuditedCase, condition: str, region: str | None = None) -> float:
    """The stability of one region, or the mean of those that either mask has. NaN without any."""
    overlaps = case.overlaps[condition]
    return mean_of_defined(dice for r, (dice, _) in overlaps.items() if region in (None, r))


def stabilities(case: AuditedCase) -> dict[str, float]:
    """A case's stability under each corruption."""
    return {name: _stability_of(case, name) for name in case.overlaps if name != CLEAN.name}


def least_stable(case: AuditedCase) -> tuple[float, str]:
    """A case's lowest stability, and the corruption that gave it. NaN and "" without any."""
    found = [(value, name) for name, value in stabilities(case).items()]
    return min((each for each in found if not math.isnan(each[0])), default=(math.nan, ""))


def is_empty(case: AuditedCase) -> bool:
    """Whether the case's clean mask has no region."""
    return not any(ml for _, ml in case.overlaps[CLEAN.name].values())


def mean_over_patients(values: Iterable[tuple[AuditedCase, float]]) -> Mean:
    """Average values from 0 to 1. A patient counts once, by the mean of those that are not NaN."""
    by_patient = defaultdict(list)
    for case, value in values:
        if not math.isnan(value):
            by_patient[case.info.patient].append(value)
    if not by_patient:
        return Mean(math.nan, math.nan, math.nan, 0)
    means = np.array([[fmean(own) for own in by_patient.values()]])
    low, high = gaffke_ends(means)
    sd = float(means.std(ddof=1)) if means.size > 1 else math.nan
    return Mean(float(means.mean()), float(low[0]), float(high[0]), means.size, sd)


def mean_stability(cases: Sequence[AuditedCase], condition: str, region: str | None = None) -> Mean:
    """The cohort's mean stability under one condition."""
    return mean_over_patients((case, _stability_of(case, condition, region)) for case in cases)


def new_patients_stabilities(
    cases: Sequence[AuditedCase], conditions: Sequence[str]
) -> list[float]:
    """The patients' stabilities as in a baseline, less training cases, which look too stable."""
    own = ((c.info.patient, {n: _stability_of(c, n) for n in conditions}) for c in _unseen(cases))
    return _patient_stabilities(own, conditions)


def site_test(
    cases: Sequence[AuditedCase], signal: str, calibrated: SignalSummary, false_alarms: float
) -> SiteTest | None:
    """Test the patients' signals against the calibration's, less the too certain training cases."""
    highest: dict[str, float] = defaultdict(float)
    for case in _unseen(cases):
        highest[case.info.patient] = max(highest[case.info.patient], case.signal)
    return _tested(signal, list(highest.values()), calibrated, false_alarms)


def _tested(
    name: str,
    values: Sequence[float],
    calibrated: SignalSummary | StabilitySummary,
    false_alarms: float,
) -> SiteTest | None:
    """Test patients' values against the calibration's cuts. Of stability, only a fall counts."""
    if not values or not calibrated.cuts:
        return None
    edges = {cut.rank: math.inf if cut.value is None else cut.value for cut in calibrated.cuts}
    only_lower = isinstance(calibrated, StabilitySummary)
    found = precedence_test(edges, calibrated.patients, values, only_lower=only_lower)
    counts, has_power = (len(values), calibrated.patients), found.least_p <= false_alarms
    return SiteTest(name, *counts, false_alarms, found.p, found.is_higher, has_power)


def random_sample(cases: Sequence[AuditedCase], count: int, seed: int) -> list[AuditedCase]:
    """Draw one case each of `count` patients, blind to results, or a calibration would be biased.

    Each patient has a lot of their own, so a cohort that grows keeps most of its sample.
    """
    by_patient: dict[str, AuditedCase] = {}
    for case in sorted(_unseen(cases), key=lambda case: fingerprint([], seed, case.info.case)):
        by_patient.setdefault(case.info.patient, case)
    drawn = sorted(by_patient, key=lambda patient: fingerprint([], seed, "patient", patient))
    return [by_patient[patient] for patient in drawn[:count]]


def _unseen(cases: Sequence[AuditedCase]) -> list[AuditedCase]:
    seen = {case.info.patient for case in cases if case.seen_in_training}
    return [case for case in cases if case.info.patient not in seen]


@dataclass(frozen=True)
class Audit:
    """A cohort's judged cases, the tests of the whole, and the sample to label."""

    cases: Sequence[AuditedCase]
    sample: Sequence[AuditedCase]
    # The chance that a case is flagged by mistake, and likewise that it is called unstable.
    false_alarms: float
    # The chance that any test of the cohort raises a false alarm, and each test's part of it.
    site_false_alarms: float
    false_alarms_per_test: float
    signal_test: SiteTest | None
    # How many good patients the threshold for flags rests on. None without that threshold.
    good_patients: int | None
    baseline: StabilitySummary | None
    unstable_below: float | None
    stability_test: SiteTest | None

    @property
    def new_patients(self) -> int:
        """How many patients the model was not trained on."""
        return len({case.info.patient for case in _unseen(self.cases)})

    @property
    def can_calibrate(self) -> bool:
        """Whether the sample is large enough for a calibration."""
        return len(self.sample) >= FEWEST_TO_CALIBRATE

    @property
    def flagged(self) -> int | None:
        """How many cases are flagged. None without a threshold."""
        count = sum(bool(case.is_flagged) for case in self.cases)
        return None if self.good_patients is None else count

    @property
    def unstable(self) -> int | None:
        """How many cases are unstable. None without a threshold."""
        count = sum(bool(case.is_unstable) for case in self.cases)
        return None if self.unstable_below is None else count

    @property
    def has_many_flags(self) -> bool:
        """Whether more are flagged than among good cases, allowing for the threshold's chance."""
        return self._are_too_many({case.info.patient for case in self.cases if case.is_flagged})

    @property
    def is_tested(self) -> bool:
        """Whether any test of the cohort could have raised an alarm."""
        tests, everyone = (self.signal_test, self.stability_test), self._patients
        return any(test and test.has_power for test in tests) or self._are_too_many(everyone)

    def stability(self, case: AuditedCase) -> float:
        """A case's mean stability over the corruptions of the baseline, or else over all."""
        own = stabilities(case)
        return _overall_stability(own, self.baseline.conditions if self.baseline else own)

    @cached_property
    def worst(self) -> list[AuditedCase]:
        """Empty, flagged and unstable cases, the worst first, and the few least stable."""

        def reasons(case: AuditedCase) -> tuple[bool, ...]:
            return is_empty(case), bool(case.is_flagged), bool(case.is_unstable)

        def urgency(case: AuditedCase) -> tuple[object, ...]:
            signal = case.signal if case.is_flagged else 0
            return *reasons(case), signal, -np.nan_to_num(self.stability(case), nan=1)

        measured = (case for case in self.cases if not math.isnan(self.stability(case)))
        least = sorted(measured, key=self.stability)[:_FEWEST_TO_REVIEW]
        ranked = sorted(self.cases, key=urgency, reverse=True)
        return [case for case in ranked if any(reasons(case)) or case in least]

    @property
    def purposes(self) -> dict[str, str]:
        """By case, why to label it. One that chance chose stays in the sample, however bad."""
        drawn = {c.info.case: CALIBRATE if self.can_calibrate else MEASURE for c in self.sample}
        return drawn | {c.info.case: REVIEW for c in self.worst if c.info.case not in drawn}

    @property
    def _patients(self) -> set[str]:
        return {case.info.patient for case in self.cases}

    def _are_too_many(self, flagged_patients: set[str]) -> bool:
        if self.good_patients is None:
            return False
        rank = warning.rank_of(self.good_patients, self.false_alarms)
        shape = self.good_patients + 1 - rank, rank
        p = betabinom.sf(len(flagged_patients) - 1, len(self._patients), *shape)
        return bool(p <= self.false_alarms_per_test)


def judged(
    cases: Sequence[AuditedCase],
    sample: Sequence[AuditedCase],
    *,
    signal: tuple[str, SignalSummary] | None,
    baseline: StabilitySummary | None,
    false_alarms: float,
    site_false_alarms: float,
) -> Audit:
    """Judge cases and cohort by what a calibration offers: a signal by its name, and a baseline.

    The tests share `site_false_alarms` equally, so that it bounds the verdict as a whole.
    """
    rule = warning.rule_of_summary(signal[1], false_alarms) if signal else None
    unstable_below = warning.threshold_at(baseline.thresholds, false_alarms) if baseline else None
    offered = sum(each is not None for each in (signal, rule, baseline))
    per_test = site_false_alarms / max(offered, 1)
    values = new_patients_stabilities(cases, baseline.conditions) if baseline else []

    def marked(case: AuditedCase) -> AuditedCase:
        if rule:
            case = replace(case, is_flagged=rule.flags(case.signal))
        if baseline and unstable_below is not None:
            own = _overall_stability(stabilities(case), baseline.conditions)
            case = replace(case, is_unstable=None if math.isnan(own) else own < unstable_below)
        return case

    return Audit(
        cases=[marked(case) for case in cases],
        sample=sample,
        false_alarms=false_alarms,
        site_false_alarms=site_false_alarms,
        false_alarms_per_test=per_test,
        signal_test=site_test(cases, *signal, per_test) if signal else None,
        good_patients=rule.patients if rule else None,
        baseline=baseline,
        unstable_below=unstable_below,
        stability_test=_tested("stability", values, baseline, per_test) if baseline else None,
    )
