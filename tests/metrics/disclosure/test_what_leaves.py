"""What leaves a site: its size, and that it tells no more than counts, moments and histograms."""

import itertools
import json
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from segrely.core.task.brats import BRATS
from segrely.core.task.descriptions import task_of
from segrely.metrics.disclosure.coarsening import coarsened
from segrely.metrics.disclosure.results_document import disclose
from segrely.metrics.disclosure.submission import tabled
from segrely.metrics.pooling.federation import pool_results
from segrely.metrics.pooling.reading import site_file_of
from segrely.metrics.statistics.intervals import gaffke_ends, gaffke_ends_by_moments
from segrely.schemas.cohort.site_files import POPULATIONS
from segrely.schemas.predictions.records import Inference
from segrely.schemas.results.metrics import JUDGED_SIGNALS
from segrely.schemas.results.sections import RESULT_SECTIONS, Provenance, put, results_text
from segrely.schemas.results.submission import GRIDS, TABLES, Curve, curves_table
from segrely.schemas.study import MOST_REGIONS_WITH_CURVES, preset_for
from tests.helpers import (
    results_of,
    score_rows,
    sections_of,
    study_of,
    submission_of_rows,
    summarised,
)

REGIONS = ("WT", "TC", "ET")


def by_moments(values, largest=1.0):
    moments = np.array(len(values)), np.mean(values), np.std(values, ddof=1)
    return [float(end) for end in gaffke_ends_by_moments(*moments, largest)]


def test_gaffkes_interval_has_the_published_values_and_is_clopper_pearsons_on_counts():
    values = np.array([0.95, 0.93, 0.91, 0.90, 0.88, 0.86, 0.85, 0.80, 0.70, 0.20])
    assert np.ravel(gaffke_ends(values[None])) == pytest.approx([0.5192, 0.8994], abs=5e-4)
    assert by_moments(values) == pytest.approx([0.5378, 0.9185], abs=5e-5)
    for count in (0, 1, 27, 30):
        values, exact = np.arange(30) < count, [*stats.binomtest(count, 30).proportion_ci()]
        assert np.ravel(gaffke_ends(values[None] * 1.0)) == pytest.approx(exact, abs=5e-4)
        assert by_moments(values * 374.0, 374.0) == pytest.approx(np.multiply(exact, 374))


@given(st.lists(st.floats(0, 1, width=16), min_size=5, max_size=40))
def test_gaffkes_interval_is_that_of_dirichlet_draws(values):
    weights = np.random.RandomState(0).dirichlet(np.ones(len(values) + 1), 20_000)
    drawn = np.quantile(weights @ [*values, 0], 0.025), np.quantile(weights @ [*values, 1], 0.975)
    assert np.ravel(gaffke_ends(np.array([values]))) == pytest.approx(drawn, abs=0.015)


def test_two_cohorts_with_the_same_counts_and_moments_send_the_same_intervals_and_tests():
    """Every score varies with the patient by one of two patterns, of equal mean and SD."""

    def sent(pattern):
        pattern = np.array(pattern) - np.mean(pattern)
        pattern = 0.002 * pattern / pattern.std()

        def plant(row, number):
            factor = 1 + (row["condition"] != "clean") + 2 * (row["predictor"] == "single")
            for name in ("dice", "ece", "uncertainty"):
                row[name] = 0.63 + factor * pattern[number]

        return results_of(score_rows(10, change=plant), decisions="none")

    first, second = sent([-9, -8, -7, -6, -1, -1, -1, 10, 11, 12]), sent([*[-3] * 7, 1, 1, 19])
    compared = set()
    for name, section in RESULT_SECTIONS.items():
        cells = dict(section.cells(second[name]))
        for place, cell in section.cells(first[name]):
            if place[-1] in ("dice", "ece", "uncertainty") or name == "robustness":
                for field in cell.keys() - {"p_holm"}:
                    assert cells[place][field] == pytest.approx(cell[field], abs=1e-9), place
                    compared.add(field)
    assert {"mean_low", "percent_high", "p"} <= compared


def test_the_capped_mean_does_not_give_the_one_distance_over_the_cap():
    def sent(far, count, cases):
        def plant(row, number):
            row["hd95"] = far if number < count else 3.0

        rows = score_rows(cases, ["clean"], plant, predictors=["single"])
        return results_of(rows, decisions="none")["scores"]["single"]["clean"]["WT"]["hd95_capped"]

    assert (sent(80.0, 1, 10)["mean"], sent(80.0, 1, 10)["sd"]) == (8, 15)
    assert sent(80.0, 10, 21)["mean"] == pytest.approx(533 / 21)


def test_a_coarsened_mean_moves_in_steps_of_one_patients_resolution():
    table = pd.DataFrame({"n": [10, 10, 1000], "capture": 0.98761})
    found = coarsened(table, pd.Series([False, True, True]), ["capture"], 0.1)
    assert found["capture"].tolist() == pytest.approx([0.98761, 0.99, 0.9876])


def test_of_a_models_numbers_only_those_of_scored_predictors_and_of_a_few_values_leave():
    rows = score_rows(5, ["clean"])
    passes = {"single": 77, "ensemble": 24, "tta-9": 65}
    provenance = Provenance(study_of(rows), Inference(3, passes, True, "cpu", seed=4), False)
    sent = disclose(summarised(rows, decisions="none"), provenance, ())[1]["inference"]
    assert sent["passes"] == {"single": None, "ensemble": 24}
    assert sent.keys() == {"members", "passes", "mirroring", "device", "average", "variant"}


def fullest(preset, task=BRATS, factors=None):
    """Results in which every cell that a submission can hold has its longest numbers."""
    study = replace(preset_for(preset, task), factors=factors or {})
    results = results_of(score_rows(10, ["clean"]), decisions="none") | {
        "study": study.as_document()
    }
    results |= {} if task == BRATS else {name: {} for name in RESULT_SECTIONS}
    results["inference"] = Inference(
        3, dict.fromkeys(study.predictors, 1), False, "cpu"
    ).as_fields()
    conditions = [each.name for each in study.conditions]
    names = {
        **{
            "predictor": study.predictors,
            "population": POPULATIONS * task.has_populations,
            "task": "ab",
        },
        "kind": ["all", *{each.kind for each in study.conditions[1:]}],
    }
    for table in TABLES.values():
        name, section = table.section_name, table.section
        names["metric"] = ("dice", "nsd_1", "hd95", "ece", "auroc", "aurc")
        names["metric"] = (
            ("dice", *JUDGED_SIGNALS.values()) if name == "baseline" else names["metric"]
        )
        names["group"] = list(study.sent_levels)
        names["condition"] = conditions[1:] if name in ("change", "rise") else conditions
        names["condition"] = [*names["condition"], *["all"] * (name == "warning")]
        names["region"] = [
            *task.regions,
            *["all"] * (name in ("change", "rise", "baseline", "raters")),
        ]
        names["signal"] = "abc" if name == "warning" else "a"
        choices = [
            table.only[level]
            if level in table.only and level not in ("predictor", "region")
            else names[level]
            for level in section.levels
        ]
        cell = dict.fromkeys(section.numbers, 1000 / 7e6) | {"n": 3000}
        cell |= {field: [1e9 / 7] * 10 for field in section.lists}
        for place in itertools.product(*choices) if name != "mirroring" else ():
            if not (place[0] == "single" and place[-1] == "disagreement"):
                put(results[name], place, cell)
    return tabled(results, task.regions, lambda section, place, cell: cell)


@pytest.mark.parametrize("count", [0, 3, MOST_REGIONS_WITH_CURVES])
def test_a_submission_with_curves_fits_too(count):
    labels = {f"{n:_<60}": n for n in range(1, count + 1)}
    task = task_of({"channels": ["T2"], "labels": labels}, "test") if count else BRATS
    longest = {
        name: Curve(3000, np.full(len(at), 2999.125)) for name, at in GRIDS["log_odds"].items()
    }
    curves = curves_table(dict.fromkeys(task.regions, longest), "log_odds")
    sent = fullest("standard", task) | {"curves": curves}
    assert len(yaml.dump(sent).splitlines()) + 8 <= 600
    assert len(json.dumps(sent)) <= 100_000


@pytest.mark.parametrize("count", [3, 4, 120])
def test_a_submission_of_many_labels_fits_too(count):
    labels = {f"{n:_<60}": n for n in range(1, count + 1)}
    sent = fullest("standard", task_of({"channels": ["T2"], "labels": labels}, "test"))
    assert len(yaml.dump(sent).splitlines()) + 7 <= 600
    assert len(json.dumps(sent)) <= 100_000
    cells = sections_of(sent)["scores"]["ensemble"]["clean"]
    assert all("mean" in cells[name]["dice"] for name in labels)


def test_the_largest_submission_fits_medperf():
    standard = fullest("standard")
    # MedPerf prints `yaml.dump` of it, with seven lines around.
    shown = yaml.dump(standard).splitlines()
    assert 450 < len(shown) + 7 <= 600
    assert shown[:2] == ["about:", "- This file is all that this site sends about one model."]
    assert len(json.dumps(standard)) <= 100_000
    assert len(json.dumps(fullest("extended"))) <= 400_000


def test_a_submission_with_three_factors_and_raters_fits_too():
    scanners = tuple(f"Maker and model number {n} at 1.5 T" for n in range(10))
    factors = {"sex": ("f", "m"), "age": (18, 30, 40, 50, 60, 70, 80), "scanner": scanners}
    sent = fullest("standard", factors=factors)
    assert (len(sent["subgroups"]["rows"]), len(sent["by_group"]["rows"])) == (20, 60)
    assert len(sent["raters"]["rows"]) == 4
    assert len(yaml.dump(sent).splitlines()) + 7 <= 700
    assert len(json.dumps(sent)) <= 100_000


def test_medperfs_prompt_begins_and_ends_with_how_to_read_first():
    sent = fullest("standard") | {"curves": curves_table({"WT": {"outer": None}}, "mm")}
    shown = yaml.dump(sent).splitlines()
    for lines in (shown[1:13], shown[-3:]):
        # A sentence that is too long would be folded.
        assert all(line.startswith("- ") for line in lines)
        for words in ("nswer n", "privacy.html", "local_outputs", "benchmark's owner"):
            assert words in " ".join(lines)


def test_a_submission_without_the_closing_lines_is_the_same_result():
    new = submission_of_rows(score_rows(), decisions="none")
    old = {key: new[key] for key in new if key != "your_choice"} | {"format_version": 2}
    found = [site_file_of(each, "test", "site", "model") for each in (old, new)]
    assert len({(each.digest, each.format_version) for each in found}) == 1


def test_the_noise_of_a_sum_does_not_leave():
    sent = TABLES["review"].as_sent({"err": [5.551e-18, -1.665e-17, 0.012345]}, "none")
    assert json.dumps(sent["err"]) == "[0.0, 0.0, 0.01235]"


@cache
def site_results(seed):
    def plant(row, number):
        row["patient"] = f"patient-{number // 2 if number < 2 * seed else number}"
        row["hd95"] *= 40 if number else 200
        row["group"] = 'a "b", c'

    return results_of(
        score_rows(12, change=plant, seed=seed), groups=('a "b", c',), decisions="none"
    )


def test_submissions_pool_to_the_figures_of_the_results():
    def pooled(convert):
        results = [site_file_of(convert(site_results(n)), "test", str(n), "m") for n in range(3)]
        return pool_results(results, {}, study_of(score_rows(1))).document["models"]["m"]

    def as_stored(results):
        text = results_text(
            tabled(results, REGIONS, lambda section, place, cell: cell), "submission"
        )
        return json.loads(json.dumps(yaml.safe_load(text)))

    small, full, compared = pooled(as_stored), pooled(dict), 0
    for name, section in RESULT_SECTIONS.items():
        expected = dict(section.cells(full[name]))
        for place, cell in section.cells(small[name]):
            main = section.fields[0]
            for field in cell.keys() & {"n", "wins", "p", main, f"{main}_low", f"{main}_high"}:
                whole = expected[place]
                # A spread of distances has two digits.
                is_end = field.endswith(("_low", "_high")) and place[-1].startswith("hd95")
                slack = 0.03 * (whole["mean_high"] - whole["mean_low"]) if is_end else 1e-3
                assert cell[field] == pytest.approx(whole[field], rel=1e-3, abs=slack)
                compared += 1
    assert compared > 600
    assert list(small["scores_by_group"]) == ['a "b", c']


def test_the_distances_of_ten_patients_do_not_follow_from_their_rounded_moments():
    squares = np.array([1, 1, 2, 2, 3, 4, 5, 5, 6, 9])

    def plant(row, number):
        row["hd95"] = np.sqrt(squares[number])

    rows = score_rows(10, ["clean"], plant, predictors=["single"])
    mean, sd = submission_of_rows(rows, decisions="none")["accuracy"]["rows"][0].split(",")[-2:]
    sets = np.sqrt([*itertools.combinations_with_replacement((1, 2, 3, 4, 5, 6, 8, 9, 10), 10)])
    fits = abs(sets.mean(axis=1) - float(mean)) <= 0.05
    assert (fits & (abs(sets.std(axis=1, ddof=1) - float(sd)) <= 5e-3)).sum() >= 50
    assert (mean, sd) == ("1.8", "0.65")


def test_too_few_patients_send_a_few_lines_and_no_score():
    sent = submission_of_rows(score_rows(9), decisions="none")
    assert len(json.dumps(sent)) < 2500
    assert {row.rpartition(",")[2] for row in sent["accuracy_histograms"]["rows"]} == {"withheld"}
    assert (sent.keys() & TABLES.keys(), sent["cohort_check"]) == ({"accuracy_histograms"}, None)
