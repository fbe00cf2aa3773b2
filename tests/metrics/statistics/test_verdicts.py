"""The rule behind the answers: its numbers, its error rates, and that a site and `pool` agree."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.multitest import multipletests

from segrely.metrics.disclosure.submission import tabled
from segrely.metrics.pooling.judging import judge_site
from segrely.metrics.summaries.paired import change_table, rise_table
from segrely.schemas.results.sections import results_text
from tests.helpers import (
    federation_of,
    omit,
    results_of,
    score_rows,
    sections_of,
    study_of,
    submission_of_rows,
    summarised,
)

NEAR, APART = "uncertainty_near_prediction", "disagreement_near_prediction"
CONDITIONS = ("clean", "noise-0.1", "bias-0.8", "blur-1.0")
QUESTIONS = ["fell", "uncertainty_noticed", "disagreement_noticed", "silent_failure"]
SIMULATION = runpy.run_path(str(Path(__file__).parents[3] / "scripts/simulate_verdicts.py"))


def cohort(falls, rises, *, cases=12, sd=0.01, seed=0, also=None, predictors=("ensemble",)):
    """`falls` and `rises` are those of each corruption. Every site has the same clean scores."""
    random = np.random.RandomState(seed)
    noise = random.standard_normal((cases, len(CONDITIONS), 3))

    def plant(row, number):
        at = CONDITIONS.index(row["condition"])
        row["dice"] = 0.8 + 0.03 * noise[number, 0, 0]
        row[NEAR], row[APART] = 0.1 * np.exp(0.1 * noise[number, 0, 1:])
        if at:
            row["dice"] += sd * noise[number, at, 0] - falls[at - 1]
            row[NEAR] *= (1 + rises[at - 1]) * np.exp(sd * noise[number, at, 1])
            row[APART] *= (1 + 2 * rises[at - 1]) * np.exp(sd * noise[number, at, 2])
        if also:
            also(row, number)

    return score_rows(cases, CONDITIONS[: len(falls) + 1], plant, seed, predictors)


def judged(rows, **settings):
    return judge_site(submission_of_rows(rows, decisions="none", **settings), study_of(rows))


def answers(table, site=None):
    table = table if site is None else table[table["site"] == site]
    return {name: rows["answer"].tolist() for name, rows in table.groupby("condition")}


def pooled(cohorts):
    sent = {(str(n), "m"): results_of(rows, decisions="none") for n, rows in enumerate(cohorts)}
    return federation_of(sent, study_of(cohorts[0]))


@pytest.mark.parametrize(
    ("fall", "rise", "options", "expected"),
    [
        (0.1, 0.0, {}, "yes none_seen none_seen yes"),
        (0.1, 0.07, {}, "yes slightly yes yes"),
        (0.1, 0.3, {}, "yes yes yes none_seen"),
        (0.005, 0.0, {"sd": 0.001}, "slightly none_seen none_seen none_seen"),
        (-0.05, -0.3, {}, "none_seen none_seen none_seen none_seen"),
        (0.0, 0.0, {"sd": 0.0}, "none_seen none_seen none_seen none_seen"),
        (0.0, 0.0, {"sd": 0.3, "seed": 3}, "unclear unclear unclear unclear"),
        (0.3, 1.0, {"cases": 4}, "unclear unclear unclear unclear"),
    ],
)
def test_answers_follow_the_data(fall, rise, options, expected):
    table = judged(cohort([fall], [rise], **options), min_cases=1).verdicts
    assert table["question"].tolist() == QUESTIONS
    assert table["answer"].tolist() == expected.split()


def test_estimates_intervals_and_tests_are_scipys():
    rows = cohort([0.0, 0.04, 0.08], [0.0, 0.2, 0.0], cases=15, sd=0.05)
    means = pd.DataFrame(rows).groupby(["condition", "patient"])[["dice", NEAR]].mean()
    table = judged(rows).verdicts.set_index(["question", "condition"])
    falls, rises, flats = [], [], []
    for name in CONDITIONS[1:]:
        after, before = means.loc[name], means.loc["clean"]
        change = after["dice"] - before["dice"]
        found, harmed = table.loc["fell", name], int((change < -0.1).sum())
        expected = [change.mean(), *stats.ttest_1samp(change, 0).confidence_interval()]
        assert found[["estimate", "low", "high"]].tolist() == pytest.approx(expected, abs=2e-4)
        assert found[["patients", "harmed", "harmed_low", "harmed_high"]].tolist() == pytest.approx(
            [15, harmed, *stats.binomtest(harmed, 15).proportion_ci()]
        )
        assert table["estimate"]["uncertainty_noticed", name] == pytest.approx(
            100 * (after[NEAR].mean() / before[NEAR].mean() - 1), abs=1e-3
        )
        falls.append(stats.ttest_1samp(change, 0, alternative="less").pvalue)
        rises.append(stats.ttest_rel(after[NEAR], before[NEAR], alternative="greater").pvalue)
        flats.append(stats.ttest_rel(after[NEAR], 1.1 * before[NEAR], alternative="less").pvalue)
    assert harmed > 0
    for question, p in (("fell", falls), ("uncertainty_noticed", rises)):
        expected = multipletests(p, method="holm")[1]
        assert table["p_holm"][question].tolist() == pytest.approx(expected, rel=0.05)
    assert falls[0] > 0.25 > max(falls[1:])
    expected = [1, *multipletests(np.maximum(falls, flats)[1:], method="holm")[1]]
    assert table["p_holm"]["silent_failure"].tolist() == pytest.approx(expected, rel=0.05)


def test_the_submitted_mask_and_the_signal_near_it_are_judged_and_the_papers_apart():
    def only_the_ensemble(row, number):
        if row["condition"] != "clean":
            row["dice"] += 0.2 * (row["predictor"] == "single")
            row["uncertainty"] *= 0.8

    rows = cohort([0.2], [0.3], sd=0.002, also=only_the_ensemble, predictors=("single", "ensemble"))
    found = judged(rows)
    assert answers(found.verdicts)["noise-0.1"] == ["yes", "yes", "yes", "none_seen"]
    assert answers(found.paper)["noise-0.1"][:2] == ["none_seen", "none_seen"]
    assert found.paper["predictor"].tolist()[:3] == ["single", "single", "ensemble"]
    assert set(found.verdicts["predictor"]) == {"ensemble"}


def test_a_model_that_is_never_unsure_fails_silently():
    rows = cohort([0.2], [0.0], also=lambda row, _: row.update({NEAR: 0.0, APART: np.nan}))
    table = judged(rows).verdicts
    assert table["answer"].tolist() == ["yes", "none_seen", "unclear", "yes"]
    assert table["reason"].tolist() == ["", "", "not_measured", ""]


@pytest.mark.parametrize("condition", CONDITIONS[:2])
def test_a_missing_mask_invents_no_effect_and_earns_no_favourable_answer(condition):
    def lose(row, number):
        if (number, row["condition"]) == (7, condition):
            omit(row)

    rows = cohort([0, 0.1, 0.1], [0, 0.3, 0], sd=0, also=lose, predictors=("single", "ensemble"))
    table = judged(rows).verdicts
    assert answers(table) == {
        "noise-0.1": ["unclear", "none_seen", "none_seen", "unclear"],
        "bias-0.8": ["yes", "unclear", "unclear", "unclear"],
        "blur-1.0": ["yes", "none_seen", "none_seen", "yes"],
    }
    assert set(table.query("answer == 'unclear'")["reason"]) == {"missing_masks"}
    tables = summarised(rows, decisions="none")
    place = "condition == 'noise-0.1' and region == 'WT' and metric == 'dice'"
    change = tables.change.query(place).iloc[0]
    assert change[["n", "mean", "missing", "worst_case"]].tolist() == [11, 0, 1, -1 / 12]
    assert set(
        tables.rise.query(f"condition == 'noise-0.1' and metric == '{NEAR}'")["percent"]
    ) == {0}
    assert set(tables.paired.query("metric == 'dice'")["mean"]) == {0}
    assert set(tables.robustness.query("kind == 'noise'")["mean"]) == {0}


def test_a_rare_region_gives_way_and_the_other_regions_are_judged():
    def rare(row, number):
        if row["region"] == "ET":
            row |= dict.fromkeys(("dice", NEAR), np.nan if number else 0.5)
        elif row["region"] == "WT" and row["condition"] != "clean":
            row["dice"] += 0.2

    rows = cohort([0.2], [0.0], sd=0, also=rare)
    fell = judged(rows).verdicts.iloc[0]
    assert fell[["answer", "estimate", "rare_regions"]].tolist() == ["yes", -0.1, 1]
    cells = results_of(rows, decisions="none")["change"]["ensemble"]["noise-0.1"]
    assert (cells["ET"]["dice"]["n"], cells["all"]["dice"]["n"]) == (None, 24)


@pytest.mark.slow
@settings(max_examples=12, phases=[Phase.generate])
@given(
    falls=st.lists(st.sampled_from([0, 0.005, 0.01, 0.03, 0.2]), min_size=2, max_size=2),
    rises=st.lists(st.sampled_from([-0.1, 0, 0.05, 0.1, 0.3]), min_size=2, max_size=2),
    sd=st.sampled_from([0, 0.005, 0.03, 0.1]),
    cases=st.sampled_from([12, 4, 6, 20]),
    with_et=st.sampled_from([20, 0, 2, 6]),
    repeats=st.sampled_from([0, 3]),
    missing=st.sampled_from([None, None, "clean", "bias-0.8"]),
    seed=st.integers(0, 1000),
)
def test_pooling_one_submission_gives_the_sites_own_answers(
    falls, rises, sd, cases, with_et, repeats, missing, seed
):
    def vary(row, number):
        row["patient"] = f"patient-{max(number, repeats)}"
        if row["region"] == "ET" and number >= with_et:
            row |= dict.fromkeys(("dice", NEAR, APART, "uncertainty"), np.nan)
        if (number, row["condition"]) == (1, missing):
            omit(row)

    options = {"cases": cases, "sd": sd, "seed": seed, "predictors": ("single", "ensemble")}
    rows = cohort(falls, rises, also=vary, **options)
    results, study = results_of(rows, decisions="none"), study_of(rows)
    submission = submission_of_rows(rows, decisions="none")
    stored = json.loads(json.dumps(yaml.safe_load(results_text(submission, "submission"))))
    uncoarsened = tabled(results, study.regions, lambda section, place, cell: cell)
    for sent, judged_there in ((stored, submission), (results, uncoarsened)):
        own = judge_site(judged_there, study)
        found = federation_of({("a", "model"): sent}, study).judgements["model"]
        parts = [found.verdicts.query("site == @name") for name in ("a", "all")]
        for table, expected in (
            *((part, own.verdicts) for part in parts),
            (found.paper, own.paper),
        ):
            pd.testing.assert_frame_equal(
                table.drop(columns="site").reset_index(drop=True),
                expected.drop(columns="site"),
                rtol=1e-12,
            )
        silent = own.verdicts.query("question == 'silent_failure' and answer == 'yes'")
        assert [row["condition"] for row in found.silent_failures] == silent["condition"].tolist()


@pytest.mark.slow
def test_sites_too_small_to_tell_give_an_answer_together():
    cohorts = [cohort([0.025], [0.0], cases=10, sd=0.1, seed=seed) for seed in range(10, 30)]
    found = pooled(cohorts)
    table = found.judgements["m"].verdicts.query("question == 'fell'").set_index("site")
    assert (table["answer"].drop("all") == "unclear").mean() > 0.8
    assert (table["answer"]["all"], table["patients"]["all"]) == ("yes", 200)
    assert table["harmed"]["all"] == table["harmed"].drop("all").sum()
    change = found.document["models"]["m"]["change"]["ensemble"]["noise-0.1"]["all"]["dice"]
    assert table.loc["all", ["estimate", "low", "high"]].tolist() == pytest.approx(
        [change[name] for name in ("mean", "mean_low", "mean_high")], abs=1e-4
    )


def test_one_failing_site_is_named_only_if_that_survives_the_correction_for_sites():
    def with_first(sd):
        others = [cohort([-0.02], [0.3], sd=0.002, seed=seed) for seed in range(1, 8)]
        found = pooled([cohort([0.05], [0.0], sd=sd), *others])
        table = found.judgements["m"].verdicts
        named = [row["site"] for row in found.document["silent_failures"]]
        return answers(table, "0")["noise-0.1"][-1], answers(table, "all")["noise-0.1"], named

    assert with_first(0.002) == ("yes", ["yes", "none_seen", "none_seen", "yes"], ["0"])
    assert with_first(0.05) == ("yes", ["unclear", "yes", "yes", "unclear"], [])


def test_sites_where_nothing_fell_neither_dilute_a_rise_nor_lend_one():
    def federation(fallen, sound):
        found = pooled([fallen, cohort([0], [sound], cases=60, seed=1)])
        return answers(found.judgements["m"].verdicts, "all")["noise-0.1"]

    def without_maps(row, number):
        row |= dict.fromkeys((NEAR, APART), np.nan)

    assert federation(cohort([0.2], [0.4]), 0) == ["yes", "yes", "yes", "none_seen"]
    for sound in (0, 0.4):
        assert federation(cohort([0.2], [0], also=without_maps), sound) == ["yes", *["unclear"] * 3]

    def erratic(row, number):
        row[NEAR] *= 1 if row["condition"] == "clean" else 0.5 + number % 2

    assert federation(cohort([0.2], [0], also=erratic), 0.4)[1::2] == ["unclear", "unclear"]


def test_sites_compare_on_the_same_regions_and_an_omission_at_one_accuses_no_other():
    def site(seed, with_et=45, hard_masks=True):
        def plant(row, number):
            row["dice"] -= 0.3 * (number % 3 == 0) + 0.4 * (row["region"] == "ET")
            if row["region"] == "ET" and number >= with_et:
                row |= dict.fromkeys(("dice", NEAR, APART), np.nan)
            if number % 3 == 0 and not hard_masks:
                omit(row)

        return cohort([], [], cases=45, seed=seed, also=plant)

    for other in (site(1, with_et=2), site(1, with_et=0), site(1, hard_masks=False)):
        found = pooled([site(0), other]).document
        assert found["silent_failures"] == found["unjudged_falls"] == []
    assert found["verdicts"][0]["answer"] == "unclear"


@pytest.mark.parametrize(("empty", "answer"), [(1, "yes"), (12, "unclear"), (20, "unclear")])
def test_a_rise_among_the_masks_that_remain_does_not_cover_those_that_vanished(empty, answer):
    def vanish(row, number):
        if number < empty and row["condition"] != "clean":
            row |= {"dice": 0.0, NEAR: np.nan}

    table = judged(cohort([0.1], [0.2], cases=20, also=vanish), min_cases=5).verdicts
    assert table["answer"].tolist()[1::2] == [answer, "none_seen" if answer == "yes" else "unclear"]
    assert table["reason"][1] == "empty_masks" * (answer != "yes")


def test_the_new_figures_give_no_lone_patients_value():
    def lone(row, number):
        if row["region"] == "ET" and number:
            row["dice"] = np.nan
        elif row["region"] == "ET" and row["condition"] != "clean":
            row |= {"dice": 0.2, NEAR: np.nan if row["condition"] == "bias-0.8" else row[NEAR]}

    rows = cohort([0.1, 0.1], [0, 0], also=lone)
    sent = sections_of(submission_of_rows(rows, decisions="none"))
    with_it, without = (sent["rise"]["ensemble"][name]["all"][NEAR] for name in CONDITIONS[1:3])
    assert (with_it["n"], without["n"], with_it["clean_mean"]) == (36, 35, without["clean_mean"])
    change = sent["change"]["ensemble"]["noise-0.1"]["all"]["dice"]["mean"]
    assert sent["robustness"]["ensemble"]["noise"]["mean"] == -change


def test_a_model_that_lacks_a_site_gets_no_favourable_answer():
    sent = [results_of(cohort([0], [0], sd=0.001, seed=n), decisions="none") for n in range(3)]
    names = [("a", "whole"), ("b", "whole"), ("a", "absent")]
    found = federation_of(dict(zip(names, sent, strict=True)), study_of(cohort([0], [0])))
    whole, absent = (answers(each.verdicts, "all") for each in found.judgements.values())
    assert whole["noise-0.1"] == ["none_seen"] * 4
    assert absent["noise-0.1"] == ["unclear", "none_seen", "none_seen", "unclear"]


@pytest.mark.slow
@pytest.mark.parametrize("sites", SIMULATION["SITES"])
def test_false_claims_stay_within_five_percent_and_the_simulations_error(sites):
    runs = 300 if sites == 1 else 50
    for name, (draw, questions) in SIMULATION["NULLS"].items():
        found = [SIMULATION["rates"](draw, sites, n, runs) for n in SIMULATION["PATIENTS"]]
        for question in questions:
            false = runs * sum(each[question] for each in found)
            assert false <= stats.binom.ppf(0.99, runs * len(found), 0.05), (name, question)


@pytest.mark.parametrize("make", [submission_of_rows, results_of])
def test_a_site_is_not_accused_for_contouring_a_hard_organ_more_often(make):
    def sent(seed, contoured, loss=0.0):
        def plant(row, number):
            row["dice"] -= 0.4 * (row["region"] == "ET") + loss * (row["region"] == "TC")
            if row["region"] == "ET" and number >= contoured:
                row |= {"status": "unlabelled"} | dict.fromkeys(("dice", NEAR, APART), np.nan)

        return make(cohort([], [], cases=30, seed=seed, also=plant), decisions="none")

    def accused(*sites):
        documents = {(str(n), "m"): own for n, own in enumerate(sites)}
        found = federation_of(documents, study_of([{"condition": "clean"}])).document
        return [row["site"] for row in (*found["silent_failures"], *found["unjudged_falls"])]

    whole = sent(0, 30)
    assert accused(whole, sent(1, 10)) == []
    assert accused(whole, sent(1, 29, loss=0.3)) == ["1"]


def test_a_small_site_that_lacks_the_few_easy_cases_is_not_accused():
    def draw(random, sites, patients):
        dice, *others = SIMULATION["made_up"](random, sites, patients)
        return 0.55 + 0.1 * dice + 0.3 * (random.uniform(size=dice.shape) < 0.25), *others

    assert SIMULATION["rates"](draw, 30, 10, 100, slice(0, 1))["fell"] <= 0.05


def test_a_silent_fall_at_a_site_of_forty_is_found():
    found = SIMULATION["rates"](SIMULATION["at_one_site"], 1, 40, 400, slice(1, 2))
    assert found["silent_failure"] >= 0.8


def test_one_patient_with_many_scans_is_one_patient():
    def collapse(row, number):
        row["patient"] = f"patient-{max(number, 14)}"
        row["dice"] -= 0.5 * (number <= 14 and row["condition"] != "clean")

    fell = judged(cohort([0.0], [0.0], cases=45, also=collapse)).verdicts.iloc[0]
    assert fell[["answer", "patients", "harmed"]].tolist() == ["unclear", 31, 1]


@pytest.mark.parametrize("scans", [[1] * 6, [12, 3, *[1] * 6]])
def test_intervals_of_changes_and_rises_cover_with_few_patients_and_repeat_scans(scans):
    random, patients = np.random.RandomState(0), np.repeat(range(len(scans)), scans)
    before, rows = random.lognormal(-2, 0.1, len(scans)), []
    for number in range(401):
        change, factor = random.normal(0, (0.03, 0.1), (len(scans), 2)).T * (number > 0)
        rows += [
            {"condition": f"noise-{number}" if number else "clean", "case": case, "patient": of}
            | {"dice": 0.8 + change[of], NEAR: before[of] * (1 + factor[of])}
            for case, of in enumerate(patients)
        ]
    cases = pd.DataFrame(rows).assign(predictor="single", region="WT", status="ok")
    cases = cases.reindex(columns=cases.columns.union(score_rows(1)[0]))
    for table, field in ((change_table, "mean"), (rise_table, "percent")):
        found = table(cases, ["WT"]).query("region == 'WT' and n > 0")
        assert len(found) == 400
        assert ((found[f"{field}_low"] <= 0) & (found[f"{field}_high"] >= 0)).mean() >= 0.92
