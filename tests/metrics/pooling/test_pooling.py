import itertools
import runpy
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.meta_analysis import combine_effects

from segrely.metrics.disclosure.differencing import disclosable
from segrely.metrics.statistics.intervals import leave_one_out, random_effects
from segrely.schemas.results.sections import RESULT_SECTIONS
from tests.helpers import (
    assert_pooled_exactly,
    federation_of,
    omit,
    results_of,
    score_rows,
    study_of,
    summarised,
)

SCRIPTS = Path(__file__).parents[3] / "scripts"


def pooled(documents, study):
    return federation_of(documents, study).document


def vary(row, number):
    row["patient"] = f"patient-{number // 2 if number < 4 else number}"
    row["population"] = "ssa" if number % 3 else "gli"
    if number % 4 == 1 and row["region"] == "ET":
        row |= {"reference_volume_mm3": 0.0, "auroc": np.nan, "disagreement": np.nan}


NEAR = "uncertainty_near_prediction"
ROWS = score_rows(9, change=vary)


@cache
def whole():
    return results_of(ROWS, min_cases=1, decisions="none")


@pytest.mark.slow
@settings(max_examples=4)
@given(st.lists(st.integers(0, 2), min_size=9, max_size=9))
def test_any_split_pools_to_the_results_of_one_site(site_of):
    parts = {
        site: [row for row in ROWS if site_of[int(row["patient"][8:])] == site]
        for site in set(site_of)
    }
    sent = {
        (str(site), "m"): results_of(rows, min_cases=1, decisions="none")
        for site, rows in parts.items()
        if rows
    }
    assert assert_pooled_exactly(pooled(sent, study_of(ROWS))["models"]["m"], whole()) > 1000


def test_random_effects_equal_statsmodels():
    random = np.random.RandomState(0)
    variances = random.uniform(0.01, 0.2, 7)
    estimates = random.normal(1, np.sqrt(variances + 0.3))
    peer = combine_effects(estimates, variances, method_re="dl", use_t=True)
    with_gap = [np.append(each, np.nan)[:, None] for each in (estimates, variances)]
    found = {name: value.item() for name, value in random_effects(*with_gap).items()}
    assert [found["mean"], found["tau"] ** 2, found["i2"]] == pytest.approx(
        [peer.mean_effect_re, peer.tau2, peer.i2]
    )
    se = max(peer.sd_eff_w_re, peer.sd_eff_w_re_hksj)
    assert [found["low"], found["high"]] == pytest.approx(
        stats.t.interval(0.95, 6, peer.mean_effect_re, se)
    )
    assert found["prediction_high"] - found["mean"] == pytest.approx(
        stats.t.ppf(0.975, 5) * np.sqrt(peer.tau2 + se**2)
    )
    others = [
        combine_effects(
            np.delete(estimates, n), np.delete(variances, n), method_re="dl"
        ).mean_effect_re
        for n in range(7)
    ]
    np.testing.assert_allclose(leave_one_out(*with_gap)[:, 0], [*others, np.nan])
    assert np.isnan(random_effects(estimates[:2], variances[:2])["prediction_low"])


def test_sites_that_happen_to_agree_make_a_typical_site_no_surer_than_all_their_cases():
    found = random_effects(np.array([0.784, 0.786, 0.788]), np.full(3, 0.01**2))
    assert found["high"] - found["mean"] == pytest.approx(stats.t.ppf(0.975, 2) * 0.01 / 3**0.5)
    unlike = np.array([0.7, 0.9, 0.8, 0.5]), np.array([1e-3, 1e-3, 1e-3, 1e-2])
    assert [random_effects(*unlike)[end] for end in ("low", "high")] == pytest.approx(
        combine_effects(*unlike, method_re="dl", use_t=True).conf_int()[3]
    )


def test_intervals_cover_and_tests_keep_their_error_rate():
    simulation = runpy.run_path(str(SCRIPTS / "simulate_coverage.py"))
    for name, size in itertools.product(simulation["DISTRIBUTIONS"], (11, 30, 100)):
        for share, width in simulation["coverage"](name, size, 300).values():
            assert share >= 0.94
            assert width < (1 if name.startswith("Dice") else 400) * 1.5 / size**0.5
    assert all(0.015 < rate < 0.065 for rate in simulation["false_positives"](30, 2, 1000).values())


def site(seed, cases=12, quality=0.0, fall=0.0, rise=1.0):
    def plant(row, number):
        row["dice"] = 0.7 + quality + (row["dice"] - 0.6) / 10
        row["hd95"] = 5 - 10 * quality + row["hd95"]
        row[NEAR] = 0.1 + row[NEAR] / 100
        if row["condition"] != "clean":
            row["dice"] -= fall
            row[NEAR] *= rise

    return results_of(
        score_rows(cases, change=plant, seed=seed, predictors=["single"]), decisions="none"
    )


def test_silent_sites_lacking_sites_and_the_ranking_are_named():
    sent = {
        ("quiet", "a"): site(0, fall=0.1),
        ("loud", "a"): site(1, fall=0.1, rise=1.5),
        ("odd scanner", "a"): site(2, quality=-0.2),
        ("tiny", "a"): site(3, cases=3),
        ("quiet", "b"): site(4, quality=0.1),
        ("loud", "b"): site(5, quality=0.1),
    }
    found = pooled(sent, study_of(ROWS))
    silent = {(row["model"], row["site"], row["condition"]) for row in found["silent_failures"]}
    assert silent == {("a", "quiet", "blur-1.0"), ("a", "odd scanner", "clean")}
    cells = {
        name: model["scores"]["single"]["clean"]["WT"]["dice"]
        for name, model in found["models"].items()
    }
    assert (cells["a"]["n"], cells["a"]["lacking"]) == (36, ["tiny"])
    assert cells["b"]["lacking"] == ["odd scanner", "tiny"]
    assert cells["b"]["approximate_median"] == pytest.approx(0.8, abs=0.05)
    assert found["ranking"]["incomplete"] == {"b": ["odd scanner"]}
    assert [row["model"] for row in found["ranking"]["models"]] == ["a"]
    found = pooled(sent | {("odd scanner", "b"): site(6, quality=-0.1)}, study_of(ROWS))["ranking"]
    assert (found["sites"], found["changes_without"], found["lacking"]) == (3, [], ["tiny"])
    best = found["models"][0]
    assert (best["model"], best["first_share"], best["first_at_sites"]) == ("b", 1, 3)


def test_a_region_that_only_one_model_must_withhold_unranks_nobody():
    def sent(seed, invents):
        def plant(row, number):
            if row["region"] == "ET" and number > 2:
                row |= {"dice": 0.0, "hd95": 374.0} if invents else {"dice": np.nan, "hd95": np.nan}
            row["dice"] -= 0.2 * invents

        return results_of(score_rows(change=plant, seed=seed), decisions="none")

    found = pooled({("a", "m"): sent(0, True), ("a", "n"): sent(0, False)}, study_of(ROWS))
    assert [(row["model"], row["rank"]) for row in found["ranking"]["models"]] == [
        ("n", 1),
        ("m", 2),
    ]


def test_a_silent_failure_is_found_where_few_have_et_and_unjudged_without_maps():
    def falling(defined):
        def plant(row, number):
            row["dice"] -= 0.3 * (row["condition"] != "clean")
            row[NEAR] = row[NEAR] if defined(row, number) else np.nan

        return results_of(score_rows(change=plant, predictors=["single"]), decisions="none")

    sent = {
        ("few", "m"): falling(lambda row, number: row["region"] != "ET" or number < 3),
        ("masks", "m"): falling(lambda *_: False),
    }
    found = pooled(sent, study_of(ROWS))
    assert [[row["site"] for row in found[k]] for k in ("silent_failures", "unjudged_falls")] == [
        ["few"],
        ["masks"],
    ]


def test_cases_with_two_empty_masks_hide_no_others_scores():
    def plant(row, number):
        row["population"] = "ped" if number < 12 else "gli"
        if number < 10 and row["region"] == "ET":
            row |= {"status": "both_empty", "dice": 1.0}

    sent = results_of(score_rows(24, ["clean"], plant, predictors=["single"]), decisions="none")
    cells = sent["scores_by_population"]["ped"]["single"]["clean"]
    assert (cells["WT"]["dice"]["n"], cells["ET"]["dice"]["n"]) == (12, None)


def test_one_sites_pooled_intervals_are_its_own_and_near_its_local_ones():
    rows = score_rows(
        40, change=lambda row, _: row.update(entropy=row["entropy"] ** len(row["condition"]))
    )
    sent = results_of(rows, decisions="none")
    found = pooled({("a", "m"): sent}, study_of(rows))["models"]["m"]
    signal = [
        r["uncertainty"]
        for r in rows
        if (r["predictor"], r["condition"], r["region"]) == ("single", "clean", "WT")
    ]
    cell = found["scores"]["single"]["clean"]["WT"]["uncertainty"]
    assert [cell["mean_low"], cell["mean_high"]] == pytest.approx(
        [*stats.ttest_1samp(signal, 0).confidence_interval()]
    )
    local = summarised(rows, decisions="none")
    place = "predictor == 'single' and condition == 'blur-1.0' and region == 'all'"
    own = local.summary.query(f"{place} and metric == 'dice'").iloc[0]
    cell, its = (each["scores_all_regions"]["single"]["blur-1.0"]["dice"] for each in (found, sent))
    for end in ("mean_low", "mean_high"):
        assert cell[end] == pytest.approx(its[end])
        assert cell[end] == pytest.approx(own[end], abs=0.01)
    for end in ("usual_low", "usual_high"):
        assert cell[end] == pytest.approx(own[end])
    ours = found["rise"]["single"]["blur-1.0"]["all"]["entropy"]
    theirs = local.rise.query(f"{place} and metric == 'entropy'").iloc[0]
    for end in ("percent_low", "percent_high"):
        assert ours[end] == pytest.approx(theirs[end])
    other = score_rows(20, seed=1, change=lambda row, _: row.update(dice=row["dice"] - 0.3))
    both = pooled(
        {("a", "m"): sent, ("b", "m"): results_of(other, decisions="none")}, study_of(rows)
    )
    cell = both["scores"]["single"]["clean"]["WT"]["dice"]
    dice = [row["dice"] for row in rows[::12] + other[::12]]
    assert [cell["usual_low"], cell["usual_high"]] == pytest.approx(
        [*stats.ttest_1samp(dice, 0).confidence_interval()]
    )
    test = found["paired"]["clean"]["WT"]["dice"]
    assert test["p"] == pytest.approx(stats.binomtest(test["wins"], 40).pvalue)


@pytest.mark.parametrize(
    ("groups", "disclosed"),
    [
        ([range(6), range(6, 12)], [True, True]),
        ([range(6), range(6, 11), [11]], [True, False, False]),
        ([range(6), range(5)], [True, False]),
        ([range(6), range(3, 9)], [True, True]),
        ([range(11)], [False]),
        ([[]], [True]),
    ],
)
def test_which_subgroups_of_twelve_may_leave(groups, disclosed):
    assert disclosable([np.isin(np.arange(12), g) for g in groups], np.arange(12), 5) == disclosed


def test_a_subgroup_is_counted_in_patients():
    assert disclosable([np.arange(12) < 6], np.array([0, 0, 1, 2, 3, 3, *range(4, 10)]), 5) == [
        False
    ]


@settings(max_examples=6)
@given(st.integers(0, 10_000))
def test_no_combination_of_what_leaves_gives_the_scores_of_a_few(seed):
    random = np.random.RandomState(seed)
    population, group = (
        random.choice(["gli", "ssa"], 14, p=[0.6, 0.4]),
        random.choice([*"abc"], 14, p=[0.5, 0.4, 0.1]),
    )
    has_et, is_far = random.uniform(size=14) < 0.7, random.uniform(size=14) < 0.2

    def plant(row, number):
        row |= {"population": population[number], "group": group[number].upper()}
        row |= {
            "reference_volume_mm3": 1000.0 * has_et[number],
            "hd95": row["hd95"] + 90 * is_far[number],
        }

    rows = score_rows(14, ["clean"], plant, predictors=["single"])
    sent = results_of(rows, groups=("a", "b"), decisions="none")
    assert set(sent["scores_by_group"]) <= {"a", "b"}
    members = {
        ("scores",): np.ones(14),
        ("scores_reference_present",): has_et,
        ("scores_without_tail",): ~is_far,
    }
    members |= {("scores_by_population", name): population == name for name in set(population)}
    members |= {("scores_by_group", name): group == name for name in sent["scores_by_group"]}
    known = []
    for (section, *name), mask in members.items():
        cell = dict(RESULT_SECTIONS[section].cells(sent[section]))[
            *name, "single", "clean", "ET", "hd95"
        ]
        assert cell["n"] in (None, mask.sum())
        known += [mask] * (cell["n"] is not None)
    # A combination that is zero on all but four cases would survive their removal as zero.
    known, rank = np.array(known, float).T, np.linalg.matrix_rank(np.array(known, float))
    rests = [np.delete(known, few, axis=0) for few in itertools.combinations(range(14), 4)]
    assert known[:, 0].all()
    assert (np.linalg.matrix_rank(np.array(rests)) == rank).all()


def test_the_committed_schemas_follow_the_sections():
    script = runpy.run_path(str(SCRIPTS / "write_schemas.py"))
    for name, text in script["schemas"]().items():
        assert (script["FOLDER"] / name).read_text() == text, "run scripts/write_schemas.py"


@pytest.mark.slow
@settings(max_examples=6)
@given(
    st.sets(
        st.tuples(st.integers(0, 11), st.sampled_from(["clean", "blur-1.0"])),
        min_size=1,
        max_size=5,
    )
)
def test_no_omission_improves_a_figure_a_rank_or_a_silent_failure(omitted):
    def plant(row, number):
        is_blurred, is_hard = row["condition"] != "clean", number < 4
        row["dice"] -= 0.03 * is_blurred
        for signal in ("uncertainty", "disagreement"):
            row[signal] *= 0.2 * ((0.8 if is_hard else 1.1) if is_blurred else 1)

    def omitting(row, number):
        plant(row, number)
        if (number, row["condition"]) in omitted:
            omit(row)

    sent = {
        ("site", name): results_of(score_rows(change=change), decisions="none", min_cases=5)
        for name, change in {"whole": plant, "omitting": omitting}.items()
    }
    found = pooled(sent, study_of(ROWS, min_cases=5))
    better = dict.fromkeys(
        ("dice", "auroc", "auroc_disagreement", "uncertainty", "disagreement"), 1
    )
    better |= dict.fromkeys(("hd95", "hd95_capped", "hd95_penalty", "ece", "aurc", "brier"), -1)
    compared = 0
    for name in ("scores", "scores_all_regions", "change", "rise", "paired", "robustness"):
        section = RESULT_SECTIONS[name]
        whole, less = (dict(section.cells(model[name])) for model in found["models"].values())
        for place in (p for p in whole if p[-1] in better or name == "robustness"):
            if not whole[place]["n"]:
                continue
            # An effect is of the complete pairs, and has the figure with the penalty beside it.
            field = section.fields[0] if section.holds_scores else "worst_case"
            gain = less[place][field] - whole[place][section.fields[0]]
            # A site with a few far cases rounds its capped mean.
            slack = 0.5 if place[-1] == "hd95_capped" else 0
            assert gain * better.get(place[-1], -1) <= slack, (name, place)
            compared += 1
    assert compared > 90
    assert {row["model"] for row in found["silent_failures"]} == {"whole", "omitting"}
    assert found["ranking"]["models"][0]["model"] == "whole"


def test_a_rise_compares_the_same_cases():
    def plant(row, number):
        row["uncertainty"] = 0.4 if number else 0.1 if row["condition"] == "clean" else np.nan

    rise = summarised(score_rows(change=plant), decisions="none").rise
    assert set(rise.query("metric == 'uncertainty'")["percent"]) == {0}


def test_a_sites_silent_failure_stays_whatever_is_omitted_elsewhere():
    def sent(seed, dice, omitted=(), fall=0.0, predictors=("single", "ensemble")):
        def plant(row, number):
            row["dice"] = dice + (row["dice"] - 0.6) / 10 - fall * (row["condition"] != "clean")
            row[NEAR] = 0.1 + row[NEAR] / 100
            if (number, row["condition"]) in omitted:
                omit(row)

        rows = score_rows(change=plant, seed=seed, predictors=predictors)
        return results_of(rows, decisions="none")

    def silent(first, second):
        found = pooled({("a", "m"): first, ("b", "m"): second}, study_of(ROWS))["silent_failures"]
        return {(row["site"], row["condition"]) for row in found}

    assert ("a", "clean") in silent(sent(0, 0.8), sent(1, 0.9, [(0, "clean")]))
    assert silent(sent(0, 0.8, fall=0.2, predictors=["single"]), sent(1, 0.8)) == {
        ("a", "blur-1.0")
    }


def test_an_omission_neither_cancels_too_low_a_confidence_nor_removes_a_false_alarm():
    def tables(omitted):
        def plant(row, number):
            row |= {"voxels 14": 1000, "confidence 14": 950, "correct 14": 990}
            row |= {"voxels 13": 0, "confidence 13": 0, "correct 13": 0}
            row |= {"dice": 0.9 if number < 5 else 0.3}
            row["uncertainty_near_prediction"] = 0.4 if number == 0 else number / 100
            if number == omitted:
                omit(row)

        rows = score_rows(30, ["clean"], plant, predictors=["single"])
        found = summarised(rows)
        whole = pooled({("a", "m"): results_of(rows)}, study_of(rows))["models"]["m"]
        assert whole["pooled_ece"]["single"]["clean"]["WT"]["ece"] == pytest.approx(
            found.pooled_ece["ece"][0]
        )
        return found.pooled_ece["ece"][0], found.warning.query("signal == 'uncertainty'")[
            "auroc"
        ].item()

    assert tables(None) == pytest.approx((0.04, 0.8))
    assert tables(0) == pytest.approx(((29 * 40 + 1000) / 30_000, 25 * 4 / (26 * 5)))


def test_intervals_stay_within_a_scores_bounds_and_hold_its_mean_with_many_repeat_scans():
    def plant(row, number):
        row |= {"patient": "one", "dice": 0.0} if number < 5 else {"dice": 0.95}

    rows = score_rows(15, ["clean"], plant, predictors=["single"])
    local = summarised(rows, decisions="none").summary.query("metric == 'dice'").iloc[0]
    sent = results_of(rows, decisions="none")["scores"]["single"]["clean"]["WT"]["dice"]
    for cell in (local, sent):
        assert (
            0 < cell["mean_low"] < cell["mean"] - 0.2 < cell["mean"] + 0.2 < cell["mean_high"] < 1
        )
