"""An unlabelled cohort in numbers: its stability against a baseline, its tests, what to label."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from statistics import fmean

import numpy as np

from segrely.core.runtime.resuming import fingerprint
from segrely.metrics.decisions import warning
from segrely.metrics.recalibration.drift import after_alarm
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
from segrely.schemas.results.history import BEFORE_CHANGE, OF_CALIBRATION, Period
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


def _stability_test(
    cases: Sequence[AuditedCase], period: Period, baseline: StabilitySummary
) -> SiteTest | None:
    """Test whether the patients that the baseline is for are less stable than its own."""
    own = {n: e for n, e in period.latest.items() if e.role not in (BEFORE_CHANGE, OF_CALIBRATION)}
    values = new_patients_stabilities([c for c in cases if c.info.case in own], baseline.conditions)
    if not values:
        return None
    # Each batch is another look. These shares of the rate sum to 1 over any number of them.
    looks = len({entry.batch for entry in own.values()})
    false_alarms = period.false_alarms / (looks * (looks + 1))
    edges = {cut.rank: math.inf if cut.value is None else cut.value for cut in baseline.cuts}
    found = precedence_test(edges, baseline.patients, values)
    counts, has_power = (len(values), baseline.patients), found.least_p <= false_alarms
    return SiteTest("stability", *counts, false_alarms, found.p, has_power)


def random_sample(cases: Sequence[AuditedCase], count: int, seed: int) -> list[AuditedCase]:
    """Draw one case each of `count` patients, blind to results, or a calibration would be biased.

    Each patient has a lot of their own, so a cohort that grows keeps most of its sample.
    """
    by_patient: dict[str, AuditedCase] = {}
    for case in sorted(_unseen(cases), key=lambda case: fingerprint([], seed, case.info.case)):
        by_patient.setdefault(case.info.patient, case)
    drawn = sorted(by_patient, key=lambda patient: fingerprint([], seed, "patient", patient))
    return [by_patient[patient] for patient in drawn[:count]]


def sample_to_label(
    cases: Sequence[AuditedCase], period: Period, count: int, seed: int
) -> list[AuditedCase]:
    """One case each of up to `count` patients who are like those to come."""
    by_name = {case.info.case: case for case in cases}
    if period.alarm_at:
        return [by_name[name] for name in after_alarm(period, by_name)[:count]]
    return random_sample(_new_to_baseline(cases, period), count, seed)


def _new_to_baseline(cases: Sequence[AuditedCase], period: Period) -> list[AuditedCase]:
    old = {n for n, e in period.latest.items() if e.role in (BEFORE_CHANGE, OF_CALIBRATION)}
    return [case for case in cases if case.info.case not in old]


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
    # The running test for drift.
    period: Period
    # How many patients a calibration needs.
    needed: int
    # Whether the calibration has signals to flag by.
    has_signals: bool
    # How many good patients the threshold for flags rests on. None without that threshold.
    good_patients: int | None
    baseline: StabilitySummary | None
    unstable_below: float | None
    stability_test: SiteTest | None

    @property
    def new_patients(self) -> int:
        """How many patients a sample can be drawn from, who are new to model and calibration."""
        return len({c.info.patient for c in _unseen(_new_to_baseline(self.cases, self.period))})

    @property
    def is_guaranteed(self) -> bool:
        """Whether the site has a calibration that no test has ended, so none need be made."""
        period = self.period
        return bool(period.baseline) and not (period.alarm_at or period.less_stable)

    @property
    def can_calibrate(self) -> bool:
        """Whether the sample is large enough for a calibration."""
        return len(self.sample) >= self.needed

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
        # After an alarm, the next patients complete a sample that is too small.
        is_of_use = self.period.alarm_at or (self.can_calibrate and not self.is_guaranteed)
        purpose = CALIBRATE if is_of_use else MEASURE
        drawn = {case.info.case: purpose for case in self.sample}
        return drawn | {c.info.case: REVIEW for c in self.worst if c.info.case not in drawn}


def judged(
    cases: Sequence[AuditedCase],
    sample: Sequence[AuditedCase],
    period: Period,
    *,
    signals: SignalSummary | None,
    baseline: StabilitySummary | None,
    false_alarms: float,
    needed: int = FEWEST_TO_CALIBRATE,
) -> Audit:
    """Judge cases and cohort by what a calibration offers: `period`'s signal, and a baseline."""
    rule = warning.rule_of_summary(signals, false_alarms) if signals else None
    unstable_below = warning.threshold_at(baseline.thresholds, false_alarms) if baseline else None
    test = period.less_stable or (_stability_test(cases, period, baseline) if baseline else None)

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
        period=replace(period, less_stable=test) if test and test.differs else period,
        needed=needed,
        has_signals=signals is not None,
        good_patients=rule.patients if rule else None,
        baseline=baseline,
        unstable_below=unstable_below,
        stability_test=test,
    )
