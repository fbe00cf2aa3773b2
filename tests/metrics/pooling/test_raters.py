"""The raters' gap at a site and pooled: its intervals, its answers, and how often they err."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from segrely.metrics.pooling.judging import judge_site
from segrely.metrics.statistics.closeness import closeness
from segrely.metrics.summaries.raters import raters_table
from tests.helpers import federation_of, study_of, submission_of_rows
from tests.raters import rated_rows

SIMULATION = runpy.run_path(str(Path(__file__).parents[3] / "scripts/simulate_raters.py"))
REGIONS = ("WT", "TC", "ET")


def gap_in(table, region="WT", **keys):
    chosen = {"metric": "rater_delta", "region": region, **keys}
    return table[(table[list(chosen)] == list(chosen.values())).all(axis=1)].iloc[0]


def judged(means, *, se=0.002, patients=20, has_missing=False, **options):
    """From the gaps by (site, region)."""
    means = np.array(means, float)
    counts = np.full(means.shape, float(patients))
    gaps = {"n": counts, "patients": counts, "mean": means, "se": np.full(means.shape, se)}
    return closeness(gaps, np.full(len(means), has_missing), **options)


@pytest.mark.parametrize(
    ("gap", "settings", "further", "as_close"),
    [
        (-0.03, {}, "none_seen", True),
        (-0.003, {}, "none_seen", False),
        (-0.008, {}, "none_seen", False),
        (0.006, {}, "slightly", False),
        (0.03, {}, "yes", False),
        (-0.03, {"se": 0.03}, "unclear", False),
        (-0.03, {"patients": 4}, "unclear", False),
        (-0.03, {"has_missing": True}, "unclear", False),
        (0.03, {"has_missing": True}, "yes", False),
    ],
)
def test_only_an_interval_below_zero_is_as_close(gap, settings, further, as_close):
    for found in judged([[gap]], **settings)[:2]:
        assert (found.further.item(), found.as_close.item()) == (further, as_close)


@given(st.integers(5, 60), st.integers(0, 1000))
def test_as_close_is_the_t_test_with_one_more_patient_who_is_harmed(patients, seed):
    gaps = np.random.RandomState(seed).normal(-0.025, 0.03, patients)
    found = judged([[gaps.mean()]], se=stats.sem(gaps), patients=patients)[0]
    tests = (stats.ttest_1samp(each, 0, alternative="less") for each in (gaps, [*gaps, 0.1]))
    assert found.as_close.item() == all(test.pvalue < 0.025 for test in tests)


def test_a_good_mean_hides_no_bad_region_nor_a_bad_or_absent_site():
    own = judged([[-0.03, -0.06, -0.06, 0.03]])[0]
    assert own.further[0].tolist() == ["unclear", "none_seen", "none_seen", "yes"]
    assert (own.as_close[0, 0], own.reason[0, 0]) == (False, "in_some_regions")
    _, overall, among = judged([[-0.06], [-0.06], [0.03]])
    assert (overall.further.item(), overall.as_close.item()) == ("yes", False)
    assert (among == "yes").ravel().tolist() == [False, False, True]
    assert not judged([[-0.06], [-0.06]], is_whole=False)[1].as_close.item()


def test_repeat_scans_count_once():
    rows = rated_rows(20, change=lambda row, n: row.update(patient=f"patient-{n // 2}"))
    cases = pd.DataFrame(rows)
    for region, own in (("TC", cases[cases["region"] == "TC"]), ("all", cases)):
        found, means = (
            gap_in(raters_table(cases, REGIONS), region),
            own.groupby("patient")["rater_delta"].mean(),
        )
        assert (found["n"], found["patients"]) == (len(own), 10)
        assert [found["low"], found["high"]] == pytest.approx(
            stats.ttest_1samp(means, 0).confidence_interval()
        )
        assert found["wald_high"] == pytest.approx(means.mean() + 1.959964 * stats.sem(means))


def test_submissions_pool_to_the_gap_of_all_cases_and_keep_each_sites_answer():
    sites = {
        "a": rated_rows(12, gap=-0.06, seed=1),
        "b": rated_rows(30, dict.fromkeys(range(15), 3), gap=-0.02, seed=2),
        "few": rated_rows(12, {0: 2, 1: 2}, seed=3),
        "none": [{k: v for k, v in r.items() if "rater" not in k} for r in rated_rows(seed=4)],
    }
    sent = {(name, "m"): submission_of_rows(rows, decisions="none") for name, rows in sites.items()}
    study = study_of(sites["a"], decisions="none")
    table = federation_of(sent, study).raters["m"]
    assert set(table["site"]) == {"all", "a", "b", "few"}
    cases = pd.DataFrame(sites["a"] + sites["b"]).dropna(subset="rater_delta")
    values, found = cases.query("region == 'WT'")["rater_delta"], gap_in(table, site="all")
    ends = stats.norm.interval(0.95, values.mean(), stats.sem(values))
    assert [*found[["mean", "wald_low", "wald_high"]]] == pytest.approx(
        [values.mean(), *ends], abs=1e-4
    )
    assert (found["patients"], found["as_close"]) == (27, True)
    between = gap_in(table, "all", site="all", metric="dice_between_raters")
    assert between["mean"] == pytest.approx(cases["dice_between_raters"].mean(), abs=1e-4)
    for name in ("a", "b", "few"):
        own = gap_in(judge_site(sent[name, "m"], study).raters, "all", site="local")
        columns = ["further", "as_close", "reason", "p_holm"]
        assert gap_in(table, "all", site=name)[columns].astype(str).equals(own[columns].astype(str))
    assert gap_in(table, "all", site="few")["reason"] == "too_few_patients"


@pytest.mark.parametrize("draw", ["normal", "two_scans"])
def test_the_interval_holds_and_the_answers_seldom_err(draw):
    assert 93 < SIMULATION["coverage"](SIMULATION[draw], 10, 1000)[0] < 97
    found = SIMULATION["answers"](SIMULATION[draw], 10, 1000, regions=3)
    assert max(found["as close"], found["further"]) < 4
    assert SIMULATION["answers"](SIMULATION[draw], 30, 100, gap=-0.04)["as close"] > 90


def test_only_the_bounded_interval_allows_for_a_collapse_that_has_not_shown():
    student, _, bounded = SIMULATION["coverage"](SIMULATION["collapsing"], 10, 300)
    assert student < 85 < 95 < bounded
