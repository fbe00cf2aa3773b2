"""The audit's numbers and words. `test_audit_command.py` runs the command with a calibration."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import distance

from segrely.core.image.boxes import Crop
from segrely.core.task.brats import BRATS
from segrely.core.task.descriptions import task_of
from segrely.metrics.decisions.warning import cuts_of, quantile
from segrely.metrics.recalibration import drift
from segrely.metrics.scores.segmentation import region_overlaps
from segrely.metrics.summaries import audit as numbers
from segrely.metrics.summaries.audit import (
    NoBaseline,
    fit_baseline,
    shared_summaries,
    stability_summary,
)
from segrely.report.audit.findings import NO_ACCURACY, findings_of, mismatch_of, verdict_of
from segrely.report.audit.page import render_audit
from segrely.schemas.cohort.site_files import CaseInfo
from segrely.schemas.results.calibration import Calibration, Cut, SignalSummary, Threshold
from segrely.schemas.results.run_records import AuditedCase
from segrely.schemas.study import PRESETS

CALIBRATED = SignalSummary(
    20, (Threshold(0.1, 19),), 20, tuple(Cut(rank, rank) for rank in (2, 5, 10, 15, 18))
)
CALIBRATION = Calibration(
    *((), "0", "site", 0.1, 20, 1, True, ("clean",), {}, "ensemble", None, "log_odds", {}, 0.7, {})
)
QUICK = ("bias-0.8", "blur-1.0")


def case(name, dice=0.9, *, patient=None, ml=1.0, **fields):
    """`dice` is one stability, or one for each of `QUICK`."""
    overlaps = {"clean": {"R": (1.0 if ml else None, ml)}}
    for condition, value in zip(QUICK, np.broadcast_to(dice, 2).tolist(), strict=True):
        overlaps[condition] = {"R": (value, ml)}
    return AuditedCase(CaseInfo(name, patient or name, "", "gli", ""), overlaps, **fields)


def baseline_of(cases):
    return stability_summary(
        [(c.info.patient, numbers.stabilities(c)) for c in cases], QUICK, [0.1]
    )


def audit_of(cases, *, signals=None, baseline=None, sample=20):
    calibration = signals and replace(CALIBRATION, signals={"disagreement": signals})
    arrivals = [
        drift.Arrival(c.info.case, c.info.patient, c.signal, seen_in_training=c.seen_in_training)
        for c in cases
    ]
    test = "disagreement", drift.baseline_of(calibration), 0.05
    period = drift.continued(None, arrivals, *test).period
    return numbers.judged(
        cases,
        numbers.sample_to_label(cases, period, sample, 0),
        period,
        signals=signals,
        baseline=baseline,
        false_alarms=0.1,
    )


def findings(audit):
    calibration = replace(CALIBRATION, signals={"disagreement": CALIBRATED})
    shared = [audit.baseline] if audit.baseline else NoBaseline.NO_SITE_CALIBRATION
    return findings_of(audit, calibration if audit.has_signals else None, shared)


def verdict(audit):
    return verdict_of(audit, findings(audit))


@given(st.integers(0, 99), st.tuples(*[st.integers(0, 5)] * 3))
def test_stability_is_dice_wherever_the_crops_lie(seed, origin):
    random = np.random.RandomState(seed)
    clean, moved = (
        Crop(random.randint(3, size=(4, 4, 4)), (2, 2, 2)),
        random.randint(3, size=(3,) * 3),
    )
    found = region_overlaps(clean, Crop(moved, origin), (1, 2, 5), BRATS)
    whole = [each.on_grid((9, 9, 9)).ravel() > 0 for each in (clean, Crop(moved, origin))]
    assert found["WT"] == pytest.approx((1 - distance.dice(*whole), whole[1].sum() / 100))
    assert found["ET"] == (None, 0)


def test_a_patient_counts_once_and_an_empty_mask_is_not_stable():
    cases = [
        case("a", 0.2, patient="p"),
        case("b", 0.4, patient="p"),
        case("c"),
        case("d", None, ml=0),
    ]
    mean = numbers.mean_stability(cases, "blur-1.0")
    assert (mean.value, mean.patients) == (pytest.approx(0.6), 2)
    assert [each.info.case for each in audit_of(cases).worst] == ["d", "a", "b", "c"]
    assert "finds nothing in 1 case" in verdict(audit_of(cases))
    assert findings(audit_of(cases[3:]))[1].answer == "Not measured"
    judged = audit_of(cases, baseline=baseline_of([case(f"c{n}", 0.3) for n in range(9)]))
    assert [each.is_unstable for each in judged.cases] == [True, False, False, None]


def test_the_sample_is_blind_fair_and_apart_from_the_cases_to_review():
    cases = [
        case(f"c{n}", n / 12, patient=f"p{n // 2}", seen_in_training=n == 0) for n in range(12)
    ]
    alike = [
        case(c.info.case, patient=c.info.patient, seen_in_training=c.seen_in_training)
        for c in cases
    ]
    drawn = []
    for seed in range(300):
        sample = numbers.random_sample(cases, 2, seed)
        assert [c.info for c in sample] == [c.info for c in numbers.random_sample(alike, 2, seed)]
        assert sample[0].info.patient != sample[1].info.patient
        drawn += [each.info.case for each in sample]
    counts = [drawn.count(each.info.case) for each in cases]
    assert counts[:2] == [0, 0]
    assert 40 < min(counts[2:]) <= max(counts) < 80
    many = [case(f"c{n}", n / 12, seen_in_training=n == 0) for n in range(12)]
    expected = {"c0": "review"} | {f"c{n}": "calibrate" for n in range(1, 12)}
    assert audit_of(many).purposes == expected


@pytest.mark.parametrize(
    ("signals", "differs"),
    [(range(1, 21), False), ([math.inf] * 20, True), ([20.5] * 20, True), ([math.inf], False)],
)
def test_no_verdict_claims_accuracy(signals, differs):
    cases = [case(f"c{n}", signal=signal) for n, signal in enumerate(signals)]
    period, said = (audit := audit_of(cases, signals=CALIBRATED)).period, verdict(audit)
    assert (bool(period.alarm_at), "(drift)" in said, NO_ACCURACY in said) == (
        differs,
        differs,
        True,
    )


def test_many_visits_of_one_patient_raise_no_alarm():
    cases = [case(f"c{n}", patient="p", signal=99.0) for n in range(30)]
    baseline = baseline_of([case(f"b{n}", 0.95 + n / 1000) for n in range(20)])
    audit = audit_of(cases, signals=CALIBRATED, baseline=baseline)
    assert (audit.unstable, audit.stability_test.patients) == (30, 1)
    assert (len(audit.period.tested), audit.period.alarm_at) == (1, None)
    assert "no all-clear" in verdict(audit)


def test_without_a_baseline_stability_is_described_and_not_judged():
    audit = audit_of([case(f"c{n}", (n / 50, 0.9)) for n in range(20)])
    assert (audit.unstable, {each.is_unstable for each in audit.cases}) == (None, {None})
    assert [each.info.case for each in audit.worst] == ["c0", "c1", "c2"]
    said, stability = verdict(audit), findings(audit)[1]
    assert (stability.answer, "(bias-0.8), to a mean Dice of 0.190 " in stability.detail) == (
        "Not judged",
        True,
    )
    assert ("are warning signs" in said, "not judged" in said) == (False, True)
    assert "cannot tell whether the model ever suited" in findings(audit)[0].detail


def drawn_cohort(random, patients, shift=0.0):
    """Two visits each. A harsh corruption takes most masks below 0.7, and some to nothing."""
    frailty = random.normal(shift, size=(patients, 1, 1))
    moves = np.exp([-1.0, -3.0] + 0.5 * frailty + random.normal(0, 0.3, (patients, 2, 2)))
    signals = frailty[:, 0] + random.normal(size=(patients, 2)) + 9
    return [
        case(
            f"c{n}-{visit}",
            (1 - moves[n, visit]).clip(0).round(2),
            patient=f"p{n}",
            signal=signals[n, visit],
        )
        for n in range(patients)
        for visit in range(2)
    ]


def simulated(labelled, audited, shift, runs):
    """The shares of unstable patients, of alarms for stability, and of verdicts that warn."""
    random, found = np.random.RandomState(labelled), []
    for _ in range(runs):
        cases = drawn_cohort(random, labelled)
        highest = np.reshape([each.signal for each in cases], (-1, 2)).max(axis=1)
        limit = Threshold(0.1, quantile(highest, 0.1))
        signals = SignalSummary(labelled, (limit,), labelled, cuts_of(highest))
        audit = audit_of(
            drawn_cohort(random, audited, shift), signals=signals, baseline=baseline_of(cases)
        )
        unstable = {each.info.patient for each in audit.cases if each.is_unstable}
        tests = audit.stability_test.differs, bool(audit.period.alarm_at)
        found.append((len(unstable) / audited, tests[0], any(tests)))
    return np.mean(found, axis=0)


@pytest.mark.slow
@pytest.mark.parametrize(("labelled", "audited"), [(9, 12), (20, 20)])
def test_cohorts_like_the_calibrations_get_no_more_verdicts_than_stated(labelled, audited):
    unstable, alarms, warned = simulated(labelled, audited, 0, runs := 800)
    assert 0.07 < unstable < 0.1 + 2.5 * 0.12 / math.sqrt(runs)
    for share, rate in ((alarms, 0.05 / 2), (warned, 0.05)):
        assert 0 < share < rate + 2.5 * math.sqrt(rate * (1 - rate) / runs)


def test_a_less_stable_cohort_is_found_and_a_more_stable_one_is_no_alarm():
    unstable, alarms, _ = simulated(20, 20, 1.5, 100)
    assert (unstable > 0.4, alarms > 0.85) == (True, True)
    assert simulated(20, 20, -1.5, 20)[1] == 0
    random = np.random.RandomState(0)
    said = verdict(
        audit_of(drawn_cohort(random, 20, 3), baseline=baseline_of(drawn_cohort(random, 20)))
    )
    assert "less stable than the calibration's. Where nothing changes, the chance" in said


@pytest.mark.parametrize("values", [[0.9] * 8, [0.0] * 2 + [0.9] * 18])
def test_a_baseline_that_no_case_could_fall_below_calls_none_stable(values):
    baseline = baseline_of([case(f"b{n}", value) for n, value in enumerate(values)])
    audit = audit_of([case("a", 0.0)], baseline=baseline)
    assert (audit.unstable, audit.cases[0].is_unstable) == (None, None)
    assert "No single case is judged" in findings(audit)[1].detail


def test_only_like_corruptions_are_compared():
    def shared(calibrated, audited, predictor="ensemble", **changed):
        names = [condition.name for condition in calibrated.conditions[1:]]
        cases = [(f"p{n}", dict.fromkeys(names, 0.9)) for n in range(9)]
        fitted = replace(
            CALIBRATION, stability=fit_baseline(cases, names, calibrated, 0.1), **changed
        )
        found = shared_summaries(fitted, audited, predictor)
        return mismatch_of(fitted, found) if isinstance(found, NoBaseline) else found[0].conditions

    standard, quick = (replace(PRESETS[n], corruptions_version=1) for n in ("standard", "quick"))
    assert shared(standard, quick) == shared(quick, standard) == QUICK
    assert len(shared(standard, standard)) == 11
    assert shared(standard, replace(quick, conditions=quick.conditions[::2])) == ("blur-1.0",)
    per_case = replace(quick, corruptions_version=2)
    assert shared(per_case, replace(per_case, seed=1)) == QUICK
    for other in (
        per_case,
        replace(quick, seed=1),
        replace(standard, conditions=standard.conditions[:3]),
    ):
        assert "bias-0.8, blur-1.0, with corruptions_version 1 and seed 0" in shared(quick, other)
    assert "is of the ensemble" in shared(quick, quick, "single")
    assert "has no baseline" in shared(PRESETS["clean"], quick)
    assert shared(quick, quick, guarantee="mixture") == ""


@pytest.mark.parametrize(
    ("patients", "trained_on", "sample", "purposes"),
    [
        (9, 0, 20, {"calibrate"}),
        (6, 0, 20, {"measure"}),
        (12, 4, 20, {"measure"}),
        (12, 0, 8, {"measure"}),
        (12, 12, 20, set()),
    ],
)
def test_only_a_sample_that_is_large_enough_is_for_calibrating(
    patients, trained_on, sample, purposes
):
    cases = [
        case(f"c{n}", 0.5 + n / 50, patient=f"p{n // 2}", seen_in_training=n // 2 < trained_on)
        for n in range(2 * patients)
    ]
    audit = audit_of(cases, sample=sample)
    study = replace(
        PRESETS["quick"], task=task_of({"channels": ["T1"], "labels": {"R": 1}}, "test")
    )
    page = render_audit(
        audit, findings(audit), study, "single", None, [], [], skipped=[], synthetic=True
    ).decode()
    assert set(audit.purposes.values()) - {"review"} == purposes
    assert ("segrely calibrate" in page) == ("calibrate" in purposes)
    assert ("Make one as told" in page) == (patients - trained_on >= 9)
    assert ("raise `--sample`" in verdict(audit)) == (sample < 9)
    assert ("own calibration, which needs 9" in verdict(audit)) == (0 < patients - trained_on < 9)


@pytest.fixture
def unlabelled(raw):
    for path in raw.rglob("*-seg.nii.gz"):
        path.unlink()
    return raw


def test_check_and_preview_need_no_references_but_still_find_faults(cli, unlabelled, tmp_path):
    code, out, err = cli("check", unlabelled)
    assert (code, "None has a reference" in out, "Warning" in out + err) == (0, True, False)
    assert cli("preview", unlabelled, "--out", tmp_path / "a.png", "--study", "quick")[0] == 0
    assert "has no reference" in cli("prepare", unlabelled, "--out", tmp_path / "site")[2]
    first, second = sorted(unlabelled.rglob("*-t2w.nii.gz"))[:2]
    second.write_bytes(first.read_bytes())
    assert "the same scan" in cli("check", unlabelled)[2]


def test_a_reference_is_missed_among_labelled_cases_unless_the_case_was_converted(cli, raw):
    (raw / "Phantom-00001" / "Phantom-00001-seg.nii.gz").unlink()
    assert "Phantom-00001 has no reference" in cli("check", raw, "--study", "clean")[2]
    (raw / "Phantom-00001" / "conversion.json").touch()
    code, out, _ = cli("check", raw, "--study", "clean")
    assert (code, "--skip-bad to leave them out: Phantom-00001" in out) == (0, True)


def test_each_look_at_stability_gets_a_smaller_share_of_the_false_alarms():
    baseline = baseline_of([case(f"b{n}", 0.5 + n / 100) for n in range(20)])
    cases, history, rates = [case(f"c{n}") for n in range(6)], None, []
    for batch in range(1, 4):
        arrivals = [drift.Arrival(f"c{n}", f"c{n}", 1.0, n // 2 + 1) for n in range(2 * batch)]
        history = drift.continued(history, arrivals, "disagreement", None, 0.05)
        options = {"signals": None, "baseline": baseline, "false_alarms": 0.1}
        audit = numbers.judged(cases[: 2 * batch], [], history.period, **options)
        rates.append(audit.stability_test.false_alarms)
    assert np.cumsum(rates) == pytest.approx([0.05 * n / (n + 1) for n in (1, 2, 3)])


def test_a_sign_of_less_stable_masks_stays_though_later_looks_are_stricter():
    baseline = baseline_of([case(f"b{n}", 0.5 + n / 100) for n in range(20)])
    cases = [case(f"c{n}", 0.1) for n in range(4)] + [case(f"c{n}") for n in range(4, 40)]
    arrivals = [drift.Arrival(f"c{n}", f"c{n}", 1.0, n // 4 + 1) for n in range(40)]

    def audited(count, history, baseline=baseline):
        history = drift.continued(history, arrivals[:count], "disagreement", None, 0.05)
        options = {"signals": None, "baseline": baseline, "false_alarms": 0.1}
        audit = numbers.judged(cases[:count], [], history.period, **options)
        return verdict(audit), history.with_period(audit.period)

    said, history = audited(4, None)
    assert "at most 10%: 5% for drift, and 5% for stability" in said
    assert "less stable" not in audited(40, None)[0]
    assert "less stable" in audited(40, history)[0]
    assert "less stable" in audited(40, history, None)[0]
