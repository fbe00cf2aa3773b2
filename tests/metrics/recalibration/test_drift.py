"""The running test for drift: its validity, its order, and what becomes of its periods."""

import itertools
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from segrely.metrics.decisions.warning import cuts_of
from segrely.metrics.recalibration import drift
from segrely.metrics.recalibration.drift import Arrival
from segrely.metrics.recalibration.martingale import ranks_among_earlier, running_evidence
from segrely.report.audit.history import DRIFT, NEAR_ALARM, SUPERSEDED, drift_notes
from segrely.schemas.results.calibration import SignalSummary


def cases(prefix, signals, batch=1, **fields):
    names = [f"{prefix}{n}" for n in range(len(signals))]
    return [Arrival(n, n, float(s), batch, **fields) for n, s in zip(names, signals, strict=True)]


def baseline_of(arrivals):
    rows = [(each.patient, each.case, "clean", each.signal) for each in arrivals]
    samples = pd.DataFrame(rows, columns=["patient", "case", "condition", "uncertainty"])
    return drift.fit_signal_baseline(samples.assign(disagreement=math.nan), ["clean"])


def run(arrivals, baseline, history=None):
    return drift.continued(history, arrivals, "uncertainty", baseline, 0.05)


def first_alarms(values, first):
    ranks = ranks_among_earlier(values, np.random.RandomState(1).rand(*values.shape), first)
    is_over = running_evidence(ranks, first) >= 20
    return np.where(is_over.any(axis=1), is_over.argmax(axis=1) + 1, np.inf)


RANDOM = np.random.RandomState(0)
OLD = baseline_of(cases("old", 1 + RANDOM.rand(20)))
MONTHS = cases("a", 1 + RANDOM.rand(30)) + cases("b", 5 + RANDOM.rand(40), 2)


@pytest.mark.parametrize("only_rises", [False, True])
def test_the_bet_is_fair_over_every_order_of_seven_values(only_rises):
    orders = np.array(list(itertools.permutations(range(7))))
    ranks = ranks_among_earlier(orders, orders, 2)
    assert (ranks[:, -1] == 7 - stats.rankdata(orders, axis=1)[:, -1]).all()
    evidence = running_evidence(ranks, 2, only_rises=only_rises)
    assert evidence.mean(axis=0) == pytest.approx(1)
    assert evidence.max() > 5


@pytest.mark.slow
@pytest.mark.parametrize("has_ties", [False, True])
def test_at_most_one_in_twenty_unchanged_streams_of_a_thousand_raises_the_alarm(has_ties):
    values = np.random.RandomState(0).normal(size=(300, 1020))
    values = np.where(values > 1, np.inf, values.round()) if has_ties else values
    assert 0 < np.isfinite(first_alarms(values, 20)).mean() <= 0.05


def test_a_change_after_five_hundred_cases_is_found_soon():
    values = np.random.RandomState(0).normal(size=(100, 560)) + np.repeat([0, 3], [520, 40])
    assert 500 < np.median(first_alarms(values, 20)) <= 508


@pytest.mark.slow
def test_repeat_scans_sorted_names_and_empty_masks_raise_no_more_alarms():
    random, alarms, naive = np.random.RandomState(0), 0, []
    for draw in range(150):
        # Suspect patients come back more often, and the names are sorted by the signal.
        own = np.exp(random.normal(size=45))
        own[own > 4] = math.nan
        arrivals = [
            Arrival(f"{draw}-{number:02}-{visit}", f"p{number}", signal)
            for number, signal in enumerate([*own[:15], *np.sort(own[15:])])
            for visit in range(1 if signal < 1.5 else 5)
        ]
        labelled = [each for each in arrivals if int(each.patient[1:]) < 15]
        known = [replace(e, signal=np.nan_to_num(e.signal, nan=np.inf)) for e in labelled]
        alarms += bool(run(arrivals[len(labelled) :], baseline_of(known)).period.alarm_at)
        naive.append([each.signal for each in arrivals][:45])
    assert alarms <= 0.05 * 150
    assert np.isfinite(first_alarms(np.array(naive), 15)).mean() > 0.3


@settings(max_examples=15)
@given(
    st.lists(st.lists(st.sampled_from([0, 1.5, 9, math.inf]), min_size=1), min_size=1, max_size=4)
)
def test_rows_never_change_and_do_not_depend_on_how_often_one_looks(months):
    arrivals, history = [], None
    for batch, signals in enumerate(months, start=1):
        arrivals += cases(f"{9 - batch}-", signals, batch)
        before, history = history.period.entries if history else (), run(arrivals, OLD, history)
        assert history.period.entries[: len(before)] == before
    assert history == run(arrivals[::-1], OLD)
    entries = history.period.entries
    highest = np.maximum.accumulate([entry.evidence for entry in entries])
    assert [entry.alarm for entry in entries] == list(highest >= 20)


def test_dates_come_before_lots_and_first_scans_before_repeats():
    arrivals = [Arrival(f"c{n}", f"p{n // 2}", 1, day=2 - n // 10) for n in range(20)]
    ordered = drift.in_order(arrivals)
    assert [each.day for each in ordered] == [1] * 10 + [2] * 10
    assert len({each.patient for each in ordered[:5]}) == 5
    assert ordered[:5] != sorted(ordered[:5], key=lambda each: each.case)


def test_removed_renamed_and_replaced_cases_keep_their_rows_and_count_once():
    first = [replace(each, checksum=n) for n, each in enumerate(MONTHS[:5])]
    before = run(first, OLD)
    changed = [replace(first[1], case="x", patient="x"), replace(first[2], checksum=99), *first[3:]]
    entries = run(changed, OLD, before).period.entries
    assert entries[:5] == before.period.entries
    assert {(e.case, e.role, e.evidence) for e in entries[5:]} == {
        (name, "repeat", entries[4].evidence) for name in ("x", "a2")
    }


def test_patients_of_the_training_and_the_calibration_are_not_tested():
    labelled = cases("old", RANDOM.rand(9))
    arrivals = [
        replace(labelled[0], case="renamed", patient="p"),
        Arrival("follow-up", "p", 7),
        replace(labelled[1], signal=labelled[1].signal * 1.0005),
        replace(labelled[2], signal=3),
        Arrival("seen", "q", 0, seen_in_training=True),
    ]
    roles = {e.case: e.role for e in run(arrivals, baseline_of(labelled)).period.entries}
    assert [roles[each.case] for each in arrivals] == [*["calibration"] * 3, "tested", "training"]


def test_only_a_calibration_on_the_changed_cases_ends_the_alarm():
    alarmed = run(MONTHS, OLD)
    at, by_name = alarmed.period.alarm_at, {each.case: each for each in MONTHS}
    assert 30 < at < 38
    notes = drift_notes(alarmed.period)
    expected = [""] * 30 + [NEAR_ALARM] * (at - 31) + [DRIFT] * (71 - at)
    assert [notes.get(entry.case, "") for entry in alarmed.period.entries] == expected
    asked = drift.after_alarm(alarmed.period, by_name)
    assert asked == [entry.case for entry in alarmed.period.entries[at:]]

    labelled = [by_name[name] for name in asked[:20]]
    mixed = cases("old", [each.signal for each in OLD.cases]) + labelled
    for other in (None, OLD, baseline_of(mixed), baseline_of(MONTHS[:20])):
        assert run(MONTHS, other, alarmed) == alarmed
    mended = run(MONTHS, new := baseline_of(labelled), alarmed)
    assert (mended.periods[0], mended.period.alarm_at) == (alarmed.period, None)
    assert drift_notes(mended.period) == {e.case: SUPERSEDED for e in alarmed.period.entries[:at]}
    assert [entry.case for entry in mended.period.tested] == asked[20:]
    # Going back finds the alarm again, and going on finds the next change.
    assert run(MONTHS, OLD, mended).period == alarmed.period
    assert run(MONTHS + cases("c", 9 + RANDOM.rand(9), 3), new, mended).period.alarm_at > 70


def test_the_old_patients_end_no_alarm_though_another_device_predicted_them():
    old = cases("old", np.sort(1 + np.random.RandomState(1).rand(20)))
    summary = SignalSummary(20, (), 20, cuts_of([each.signal for each in old]))
    stored = drift.baseline_of(SimpleNamespace(monitoring=None, signals={"uncertainty": summary}))
    again = baseline_of([replace(each, signal=each.signal * 1.0001) for each in old])
    for first in (baseline_of(old), stored):
        alarmed = run(MONTHS, first)
        assert run(MONTHS, again, alarmed) == alarmed
        # Other patients under the same names are a new baseline.
        assert run(MONTHS, baseline_of(cases("old", 5 + np.arange(20) / 20)), alarmed).current == 1
    alarmed = run(MONTHS, again)
    assert run(MONTHS, stored, alarmed) == alarmed


def test_patients_of_earlier_dates_in_the_same_batch_end_no_alarm():
    dated = [replace(each, batch=1, day=each.batch) for each in MONTHS]
    alarmed = run(dated, None)
    assert run(dated, baseline_of(dated[:20]), alarmed) == alarmed
    assert run(dated, baseline_of(dated[30:]), alarmed).current == 1


def test_going_back_to_a_slower_test_of_the_same_patients_ends_no_alarm():
    old = cases("old", 1 + np.arange(60) / 60)
    new, few = cases("new", [5, 6, 7]), baseline_of(old[:3])
    slow = run(new, few)
    alarmed = run(new, baseline_of(old), slow)
    assert (slow.period.alarm_at, bool(alarmed.period.alarm_at)) == (None, True)
    assert run(new, few, alarmed) == alarmed


def test_a_calibration_on_a_later_batch_is_not_for_the_batch_of_the_alarm():
    later = cases("c", 5 + RANDOM.rand(12), 3)
    mended = run(MONTHS + later, baseline_of(later[:9]), run(MONTHS + later, OLD))
    assert drift_notes(mended.period) == {each.case: SUPERSEDED for each in MONTHS}


def test_without_a_calibration_the_first_cases_serve_until_the_signals_are_others():
    history = run(MONTHS, None)
    assert 30 < history.period.alarm_at < 38
    again = run([replace(each, signal=2 * each.signal) for each in MONTHS], None, history)
    assert (again.current, again.period.alarm_at) == (1, history.period.alarm_at)
