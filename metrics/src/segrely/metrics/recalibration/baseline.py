"""How stable a calibration's own patients are, which is what an audit's patients are judged by."""

import math
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto

from segrely.metrics.recalibration.conformal import quantile
from segrely.metrics.recalibration.fitting import FALSE_ALARMS, cuts_of
from segrely.metrics.scores.stability import mean_of_defined
from segrely.schemas.calibration import SITE, Baseline, Calibration, StabilitySummary, Threshold
from segrely.schemas.conditions import CLEAN
from segrely.schemas.study import PRESETS, Study

# A case's patient, and its stability by condition. NaN where both masks are empty.
CaseStability = tuple[str, Mapping[str, float]]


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


def overall_stability(by_condition: Mapping[str, float], conditions: Iterable[str]) -> float:
    """One number for a case, so that many conditions need no correction. NaN without any."""
    return mean_of_defined(by_condition[name] for name in conditions)


def patient_stabilities(cases: Iterable[CaseStability], conditions: Sequence[str]) -> list[float]:
    """Each patient's lowest `overall_stability`, for those who have one."""
    lowest: dict[str, float] = {}
    for patient, by_condition in cases:
        if not math.isnan(value := overall_stability(by_condition, conditions)):
            lowest[patient] = min(value, lowest.get(patient, value))
    return list(lowest.values())


def stability_summary(
    cases: Iterable[CaseStability], conditions: Sequence[str], rates: Iterable[float]
) -> StabilitySummary:
    """A new patient like these falls below a threshold with a chance of at most its rate."""
    values = patient_stabilities(cases, conditions)
    limits = (Threshold(rate, -quantile([-v for v in values], rate)) for rate in sorted(rates))
    # Nothing lies below 0, so such a threshold would pass every case as stable.
    thresholds = tuple(each for each in limits if each.value > 0)
    return StabilitySummary(tuple(conditions), len(values), thresholds, cuts_of(values))


def fit_baseline(
    cases: Sequence[CaseStability], conditions: Sequence[str], study: Study, alpha: float
) -> Baseline | None:
    """Summarise all `conditions` together, those of each preset, and each alone.

    A summary cannot be taken apart later, as it has no row for a patient. So there is one for each
    set that an audit is likely to share. None if no patient has a stability.
    """
    presets = ({c.name for c in preset.conditions} for preset in PRESETS.values())
    sets = [
        tuple(conditions),
        *(tuple(name for name in conditions if name in preset) for preset in presets),
        *((name,) for name in conditions),
    ]
    rates = {*FALSE_ALARMS, alpha}
    summaries = (stability_summary(cases, each, rates) for each in dict.fromkeys(sets))
    found = tuple(summary for summary in summaries if summary.patients)
    return Baseline(*corruption_patterns(study), found) if found else None


def shared_summaries(
    calibration: Calibration | None, study: Study, predictor: str
) -> list[StabilitySummary] | NoBaseline:
    """Those whose corruptions `study` makes too. The first has the most conditions."""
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
