import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import stats
from statsmodels.stats.multitest import multipletests

from segrely.core.errors import InputError
from segrely.schemas.results.sections import results_text
from tests.helpers import results_of, score_rows, summarised


def first_case_lacks_et(row, number):
    if number == 0 and row["region"] == "ET":
        row |= {"reference_volume_mm3": 0.0, "dice": 1.0, "auroc": np.nan}


@pytest.fixture(scope="module")
def rows():
    return score_rows(change=first_case_lacks_et)


@pytest.fixture(scope="module")
def tables(rows):
    return summarised(rows)


def pick(table, **keys):
    table = pd.DataFrame(table)
    return table[(table[list(keys)] == pd.Series(keys)).all(axis=1)]


@pytest.mark.parametrize(
    ("metric", "subset", "skip"),
    [("dice", "all", 0), ("dice", "reference_present", 1), ("auroc", "all", 1)],
)
def test_summaries_use_the_right_cases(rows, tables, metric, subset, skip):
    cell = {"predictor": "single", "condition": "clean", "region": "ET"}
    values = pick(rows, **cell)[metric][skip:]
    summary = pick(tables.summary, **cell, metric=metric, subset=subset).iloc[0]
    assert summary[["n", "mean", "median", "sd"]].tolist() == pytest.approx(
        [12 - skip, values.mean(), values.median(), values.std()]
    )


def test_pooled_ece_adds_bins_before_taking_the_gap(rows, tables):
    cell = {"predictor": "ensemble", "condition": "clean", "region": "WT"}
    correct = pick(rows, **cell)["correct 13"] / 100
    pooled = pick(tables.pooled_ece, **cell)["ece"].item()
    assert pooled == pytest.approx(abs(correct.mean() - 0.9))
    assert pooled < np.abs(correct - 0.9).mean()


def test_paired_tests_are_scipys_with_holm_over_a_conditions_eighteen(rows, tables):
    tests = pick(tables.paired, condition="blur-1.0")
    assert len(tests) == 18
    for test in tests.itertuples():
        single, ensemble = (
            pick(rows, predictor=name, condition="blur-1.0", region=test.region)[
                test.metric
            ].to_numpy()
            for name in ("single", "ensemble")
        )
        differences = (ensemble - single)[~np.isnan(single)]
        better = differences > 0 if test.metric in ("dice", "nsd_1", "auroc") else differences < 0
        assert (test.n, test.dropped, test.wins) == (len(differences), 12 - test.n, better.sum())
        assert test.mean == pytest.approx(differences.mean())
        assert test.p == pytest.approx(stats.wilcoxon(differences).pvalue)
    np.testing.assert_allclose(tests["p_holm"], multipletests(tests["p"], method="holm")[1])


def test_repeat_scans_are_tested_as_one_patient():
    def always_better(row, number):
        row["patient"] = f"patient-{number // 3}"
        row["dice"] += 0.1 * (row["predictor"] == "ensemble")

    paired = summarised(score_rows(conditions=["clean"], change=always_better)).paired
    test = pick(paired, region="WT", metric="dice").iloc[0]
    assert (test["n"], test["wins"], test["p"]) == (12, 4, 2 / 2**4)


def test_rise_is_a_ratio_of_means_and_change_a_mean_difference(rows, tables):
    clean, blurred = (pick(rows, predictor="ensemble", condition=c) for c in ("clean", "blur-1.0"))
    cell = {"predictor": "ensemble", "region": "all"}
    rise = pick(tables.rise, **cell, metric="disagreement")["percent"].item()
    ratio = blurred["disagreement"].mean() / clean["disagreement"].mean()
    assert rise == pytest.approx(100 * (ratio - 1))
    change = pick(tables.change, **cell, metric="dice")["mean"].item()
    assert change == pytest.approx(blurred["dice"].mean() - clean["dice"].mean())


def test_the_order_of_work_changes_no_number(rows):
    assert results_of(rows[::-1], min_cases=1) == results_of(rows, min_cases=1)


def test_results_hold_no_name_no_median_and_no_patients_value(rows):
    text = results_text(results_of(rows), "results")
    for marker in ("case-", "patient-", "median", "nan", *(repr(float(r["ece"])) for r in rows)):
        assert marker not in text
    scores = yaml.safe_load(text)["scores"]["single"]["clean"]["WT"]
    assert scores["dice"]["n"] == 12
    assert scores["disagreement"] == {"n": 0, "mean": None, "reason": "no_disagreement_map"}


def test_the_schema_of_results_is_closed(rows):
    document = results_of(rows)
    document["scores"]["single"]["clean"]["WT"]["dice"]["worst"] = 0.2
    with pytest.raises(InputError, match="worst"):
        results_text(document, "results")


@pytest.mark.parametrize(
    ("min_cases", "everyone", "with_wt", "with_et"),
    [(1, 12, 12, 11), (5, 12, 12, None), (13, None, None, None)],
)
def test_small_groups_are_withheld_even_by_subtraction(rows, min_cases, everyone, with_wt, with_et):
    document = results_of(rows, min_cases=min_cases)
    present = document["scores_reference_present"]["single"]["clean"]
    assert document["scores"]["single"]["clean"]["ET"]["dice"]["n"] == everyone
    assert (present["WT"]["dice"]["n"], present["ET"]["dice"]["n"]) == (with_wt, with_et)
    assert (present["ET"]["dice"]["mean"] is None) == (with_et is None)
