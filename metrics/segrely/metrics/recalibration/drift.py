"""The running test of a site's cases: which count, in what order, and against which baseline."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pandas as pd

from segrely.core.runtime.resuming import fingerprint
from segrely.metrics.decisions.warning import SIGNAL_COLUMNS
from segrely.metrics.recalibration.martingale import ranks_among_earlier, running_evidence
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results.calibration import (
    CASE_CHECKS,
    BaselineCase,
    Calibration,
    SignalBaseline,
)
from segrely.schemas.results.history import (
    BEFORE_CHANGE,
    OF_CALIBRATION,
    OF_TRAINING,
    REPEAT,
    TESTED,
    Entry,
    History,
    Period,
)

# One scan's signal differs by less than this share between two devices.
_ROUNDING = 2e-3
# And by less than this between two ways of reading one prediction.
_LAST_DIGITS = 1e-12


@dataclass(frozen=True)
class Arrival:
    """A predicted case, with all that places it in the stream."""

    case: str
    patient: str
    signal: float
    batch: int = 1
    # Any number that rises with the scan's date. 0 where none is known.
    day: int = 0
    checksum: int | None = None
    seen_in_training: bool = False


def _lot(*names: object) -> int:
    """A number that is as good as random, and the same in every run."""
    return int(fingerprint([], *names)[:13], 16)


def _stored(signal: float) -> float | None:
    return float(signal) if math.isfinite(signal) else None


def _value(signal: float | None) -> float:
    return math.inf if signal is None else signal


def fit_signal_baseline(samples: pd.DataFrame, conditions: Sequence[str]) -> SignalBaseline | None:
    """Keep each case's signal, from the rows of `sample_signals`. None without a signal.

    One case of each patient is drawn for ranking, as one of each new patient is tested.
    """
    chosen = [CLEAN.name] if CLEAN.name in conditions else conditions
    own = samples[samples["condition"].isin(chosen)].drop_duplicates(["case", "condition"])
    signal = next((n for n in SIGNAL_COLUMNS if len(own) and own[n].notna().all()), None)
    if signal is None:
        return None
    rows = own[["patient", "case", "condition", signal]].to_numpy().tolist()
    drawn, cases = set(), []
    for patient, case, _, value in sorted(rows, key=lambda row: _lot("drawn", *row[1:3])):
        cases.append(BaselineCase(_check_of(case), _stored(value), patient not in drawn))
        drawn.add(patient)
    return SignalBaseline(signal, tuple(sorted(cases, key=lambda c: (_value(c.signal), c.check))))


def _check_of(case: str) -> int:
    return _lot("check", case) % CASE_CHECKS


def baseline_of(calibration: Calibration | None) -> SignalBaseline | None:
    """A calibration's baseline. One that kept only some quantiles gives upper bounds."""
    if calibration is None or calibration.monitoring:
        return calibration.monitoring if calibration else None
    for name in (name for name in SIGNAL_COLUMNS if name in calibration.signals):
        summary = calibration.signals[name]
        bounds = (
            next((cut.value for cut in summary.cuts if cut.rank >= rank), None)
            for rank in range(1, summary.patients + 1)
        )
        return SignalBaseline(name, tuple(BaselineCase(None, each, True) for each in bounds))
    return None


def in_order(arrivals: Iterable[Arrival]) -> list[Arrival]:
    """By batch, then by date, then by lot, since names may be sorted by disease or scanner.

    Each patient has one lot, however many scans. Their further scans follow all first ones.
    """
    visits: dict[tuple[int, int, str], list[Arrival]] = {}
    for each in sorted(arrivals, key=lambda each: _lot("scan", each.case)):
        visits.setdefault((each.batch, each.day, each.patient), []).append(each)
    placed: dict[tuple[int, int, int, int, str], Arrival] = {}
    for (batch, day, _), own in visits.items():
        lot = _lot("order", min(each.case for each in own))
        placed |= {(batch, day, n, lot, each.case): each for n, each in enumerate(own)}
    return [placed[key] for key in sorted(placed)]


def continued(
    history: History | None,
    arrivals: Sequence[Arrival],
    signal: str,
    baseline: SignalBaseline | None,
    false_alarms: float,
) -> History:
    """Add the new cases to the period that this baseline belongs to, or to a new one."""
    periods = list(history.periods) if history else []
    last = history.period if history else None
    earlier = last.entries if last else ()
    arrivals = _after(earlier, arrivals)
    at = _period_for(history, arrivals, signal, baseline) if history else None
    if at is None:
        at = len(periods)
        periods.append(Period(signal, false_alarms, baseline))
    # Only a new baseline answers an alarm, and it is for what came after that.
    answered = last.alarm_at if last and baseline and not periods[at].entries else None
    before = [entry for entry in earlier if entry.role == BEFORE_CHANGE]
    if answered:
        # The change may have come within a batch, and so a later one was labelled.
        fitted_on = _among_baseline(arrivals, baseline)
        start = min((each.batch for each in arrivals if each.case in fitted_on), default=0)
        before += [e for n, e in enumerate(earlier) if n < answered or e.batch < start]
    periods[at] = _extended(periods[at], arrivals, [] if periods[at].entries else before)
    return History(tuple(periods), at)


def _after(earlier: Sequence[Entry], arrivals: Sequence[Arrival]) -> list[Arrival]:
    """In order, where the known ones keep their places, even if all were predicted anew."""
    waiting = {(each.case, each.checksum): each for each in in_order(arrivals)}
    known = [
        replace(each, batch=entry.batch)
        for entry in earlier
        if (each := waiting.pop((entry.case, entry.checksum), None))
    ]
    last = max((entry.batch for entry in earlier), default=0)
    behind = max(last + 1 - min((each.batch for each in waiting.values()), default=1), 0)
    return known + [replace(each, batch=each.batch + behind) for each in waiting.values()]


def _period_for(
    history: History, arrivals: Sequence[Arrival], signal: str, baseline: SignalBaseline | None
) -> int | None:
    numbered = sorted(enumerate(history.periods), key=lambda each: each[0] != history.current)
    alike = [(at, period) for at, period in numbered if period.signal == signal]
    if baseline is None:
        # Leaving out the calibration ends no alarm.
        return next((at for at, period in alike if _has_signals_of(period, arrivals)), None)
    same = [at for at, period in alike if period.baseline == baseline]
    alarmed = [(at, period) for at, period in alike if period.alarm_at]
    # Nor does one that still has patients from before the change, though it had no alarm itself.
    shared = (at for at, period in alarmed if _share_cases(period.baseline, baseline))
    stale = (at for at, period in alarmed if _is_from_before(baseline, period, arrivals))
    return next(chain((at for at, _ in alarmed if at in same), shared, same, stale), None)


def _has_signals_of(period: Period, arrivals: Sequence[Arrival]) -> bool:
    """Whether its cases still have their signals, as they would not under other options."""
    stored = {(entry.case, entry.checksum): _value(entry.signal) for entry in period.entries}
    pairs = ((each.signal, stored.get((each.case, each.checksum))) for each in arrivals)
    same = [
        math.isclose(_value(_stored(now)), then, rel_tol=_ROUNDING)
        for now, then in pairs
        if then is not None
    ]
    return 2 * sum(same) >= len(same)


def _share_cases(old: SignalBaseline | None, new: SignalBaseline) -> bool:
    """Whether two baselines have cases in common, even if another device predicted them."""
    if old is None:
        return False
    if _telling_signals(old) & _telling_signals(new):
        return True
    if old.is_exact and new.is_exact:
        named = _by_check(old)
        count = sum(_is_near(_value(c.signal), named.get(c.check, ())) for c in new.cases)
        # Among many cases, one may match by chance.
        return count > min(len(old.cases), len(new.cases)) / 10
    # Quantiles have no names, so each must be at its own rank.
    bounds, other = ([_value(c.signal) for c in b.cases if c.is_ranked] for b in (old, new))
    bounds, other = (other, bounds) if old.is_exact else (bounds, other)
    ranks = {bound: rank for rank, bound in enumerate(bounds) if math.isfinite(bound)}
    return len(bounds) == len(other) and all(_is_near(b, [other[n]]) for b, n in ranks.items())


def _by_check(baseline: SignalBaseline) -> dict[int | None, list[float]]:
    signals: dict[int | None, list[float]] = {}
    for case in baseline.cases:
        signals.setdefault(case.check, []).append(_value(case.signal))
    return signals


def _is_near(signal: float, others: Iterable[float]) -> bool:
    return any(math.isclose(signal, other, rel_tol=_ROUNDING) for other in others)


def _is_from_before(baseline: SignalBaseline, period: Period, arrivals: Sequence[Arrival]) -> bool:
    """Whether it has cases of batches or dates before that of the period's alarm."""
    days = {each.case: each.day for each in arrivals}
    times = [(entry.batch, days.get(entry.case, 0)) for entry in period.entries[: period.alarm_at]]
    old = {e.case for e, time in zip(period.entries, times, strict=False) if time < times[-1]}
    # Among many cases, one may be taken for the baseline's by chance.
    return len(old & _among_baseline(arrivals, baseline)) > len(baseline.cases) / 10


def _telling_signals(baseline: SignalBaseline) -> set[float]:
    """The signals that tell one scan from all others, as that of an empty mask does not."""
    counts = Counter(case.signal for case in baseline.cases if case.signal)
    is_of_bounds = not baseline.is_exact and len(counts) > 1
    return {signal for signal, count in counts.items() if count == 1 or is_of_bounds}


def _among_baseline(arrivals: Sequence[Arrival], baseline: SignalBaseline | None) -> set[str]:
    """The cases that the calibration was fitted on: by their signal, or by that and their name."""
    if baseline is None or not baseline.is_exact:
        return set()
    named, telling = _by_check(baseline), np.array(sorted(_telling_signals(baseline)))

    def is_among(each: Arrival) -> bool:
        value = _value(_stored(each.signal))
        is_named = _is_near(value, named.get(_check_of(each.case), ()))
        return is_named or bool((np.abs(telling - value) <= _LAST_DIGITS * telling).any())

    return {each.case for each in arrivals if is_among(each)}


def of_calibrated_patients(period: Period | None, baseline: SignalBaseline | None) -> set[str]:
    """The period's cases whose patients this baseline's calibration was fitted on."""
    entries = period.latest.values() if period else ()
    own = _among_baseline([Arrival(e.case, e.patient, _value(e.signal)) for e in entries], baseline)
    patients = {entry.patient for entry in entries if entry.case in own}
    return {entry.case for entry in entries if entry.patient in patients}


def _extended(period: Period, ordered: Sequence[Arrival], before: Sequence[Entry]) -> Period:
    """`before` are entries of another period, from before the change that this one is for."""
    latest = period.latest
    new = [a for a in ordered if a.case not in latest or latest[a.case].checksum != a.checksum]
    if not new:
        return period
    patients = {each.case: each.patient for each in ordered}
    before = [*before, *(entry for entry in period.entries if entry.role == BEFORE_CHANGE)]
    old_scans = {_scan_of(entry) for entry in before}
    trained_on = {each.patient for each in ordered if each.seen_in_training}
    fitted_on = {patients[case] for case in _among_baseline(ordered, period.baseline)}
    # A patient's name may have been corrected since, so both count.
    known = {name for e in period.entries for name in (e.patient, patients.get(e.case))}
    scans, entries = {_scan_of(entry) for entry in period.entries}, list(period.entries)
    for each in new:
        reasons = {
            BEFORE_CHANGE: _scan_of(each) in old_scans,
            OF_TRAINING: each.patient in trained_on,
            OF_CALIBRATION: each.patient in fitted_on,
            REPEAT: each.patient in known or _scan_of(each) in scans,
        }
        role = next((role for role, holds in reasons.items() if holds), TESTED)
        about = each.case, each.patient, each.checksum, each.batch
        entries.append(Entry(*about, _stored(each.signal), role, 1.0, False))
        known.add(each.patient)
        scans.add(_scan_of(each))
    return _with_evidence(replace(period, entries=tuple(entries)), len(period.entries))


def _scan_of(case: Entry | Arrival) -> int | str:
    return case.case if case.checksum is None else case.checksum


def _with_evidence(period: Period, first: int) -> Period:
    """Fill in the evidence and the alarm of the entries from index `first` on."""
    baseline = period.baseline
    values = [_value(c.signal) for c in baseline.cases if c.is_ranked] if baseline else []
    count = len(values)
    lots = [_lot("tie", number) for number in range(count)]
    for entry in period.tested:
        values.append(_value(entry.signal))
        lots.append(_lot("tie", entry.case, entry.checksum))
    ranks = ranks_among_earlier(np.array(values), np.array(lots), count)
    # Upper bounds can hide a rise and never feign one. A fall they could feign.
    only_rises = baseline is not None and not baseline.is_exact
    steps = iter(running_evidence(ranks, count, only_rises=only_rises).tolist())
    entries, evidence, alarm = [], 1.0, False
    for at, entry in enumerate(period.entries):
        evidence = float(f"{next(steps):.6g}") if entry.role == TESTED else evidence
        alarm = entry.alarm if at < first else alarm or evidence >= period.limit
        entries.append(entry if at < first else replace(entry, evidence=evidence, alarm=alarm))
    return replace(period, entries=tuple(entries))


def after_alarm(period: Period, present: Mapping[str, object]) -> list[str]:
    """One case of each patient who came after the alarm, in their order, if it is still present.

    The case that raised the alarm and those before it were picked by their signals. Those after it
    were not, so they are like the cases to come.
    """
    later, latest = period.entries[period.alarm_at or len(period.entries) :], period.latest
    return [e.case for e in later if e.role == TESTED and e.case in present and latest[e.case] is e]
