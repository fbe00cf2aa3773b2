"""No crossing of factors, with each other or any other table, isolates a few patients."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from segrely.metrics.disclosure.differencing import disclosable
from segrely.metrics.disclosure.isolation import Sums
from segrely.schemas.results.metrics import METRICS
from segrely.schemas.results.raters import COPIES, COUNT, WITH_FIRST
from tests.factors import FACTORS, ordinary_columns, rows_with
from tests.helpers import results_of, sections_of, submission_of_rows
from tests.metrics.disclosure.test_single_patients import empty
from tests.raters import set_raters


def isolates(sums, patients, least):
    """Whether some combination of the rows is zero for all but under `least` patients.

    It is, exactly if the rank falls without those patients' values. Every such set is tried.
    """
    sums, everyone = np.array(sums, float), np.unique(patients)
    few = itertools.combinations(everyone, min(least - 1, everyone.size))
    without = np.array([sums * ~np.isin(patients, each) for each in few])
    return bool((np.linalg.matrix_rank(without) < np.linalg.matrix_rank(sums)).any())


@given(st.integers(0, 10**6), st.integers(2, 4), st.integers(10, 14))
def test_a_sum_is_withheld_exactly_where_it_would_isolate_a_few(seed, least, cases):
    random = np.random.RandomState(seed)
    patients, subgroups = np.arange(cases) % 11, random.rand(6, cases) < 0.5
    released = [np.ones(cases, bool)]
    for own, is_safe in zip(subgroups, disclosable(subgroups, patients, least), strict=True):
        assert is_safe != isolates([*released, own], patients, least)
        released += [own] * is_safe


def clean_sums(submission, rows, metric):
    """For each mean of clean scans that a submission gives, the rows of which it is the mean."""
    table, trees, sums = pd.DataFrame(rows), sections_of(submission), []
    values, is_defined = table[metric].to_numpy(), table[metric].notna()

    def add(mean, *candidates):
        means = [values[each & is_defined].mean() for each in candidates]
        assert min(abs(mean - each) for each in means) < 2e-4
        sums.append(candidates[np.abs(np.subtract(means, mean)).argmin()] & is_defined)

    def mean_behind(cell, own, others):
        """The others' plain mean, which follows for one who knows who has which regions."""
        usual = table.groupby("region")[metric].transform("mean")
        a, b = ((each & is_defined).groupby(table["region"]).sum() for each in (own, others))
        kept = (a * b / (a + b)).sum() * (1 / a.sum() + 1 / b.sum())
        mix = usual[own & is_defined].mean() - usual[others & is_defined].mean()
        return cell["mean"] - kept * cell["difference"] - mix

    def level(name):
        factor, _, own = name.partition(":")
        column = table[f"factor {factor}"] if own else table["population"]
        return column == (own or name), column != ""

    by_subset = [(is_defined, trees["scores"])]
    for section in ("scores_by_group", "scores_by_population"):
        by_subset += [(level(name)[0], tree) for name, tree in trees[section].items()]
    for cases, tree in by_subset:
        for region, cells in tree["single"]["clean"].items():
            if cells.get(metric, {}).get("n"):
                add(cells[metric]["mean"], cases & (table["region"] == region))
    # The model's Dice with the first rater is its Dice, of those who have a second.
    for region, cells in trees["raters"].items() if metric == "dice" else ():
        if cells[WITH_FIRST]["n"]:
            of_region = (table["region"] == region) | (region == "all")
            add(cells[WITH_FIRST]["mean"], of_region & (table[COUNT] > 1))
    for name, cells in trees["subgroups"].items():
        (own, known), cell = level(name), cells.get(metric, {})
        if cell:
            add(cell["mean"], own)
        if "difference" in cell:
            means = [(mean_behind(cell, own, each), each) for each in (~own, known & ~own)]
            add(*min(means, key=lambda m: abs(m[0] - values[m[1] & is_defined].mean())))
    return sums


CROSSED = ("repeat", "blank", "population", "absent", "raters")


def crossing(seed, features, patients=16):
    """Three factors that nearly coincide, with each other and with the population."""
    random, cases = np.random.RandomState(seed), patients + 2 * ("repeat" in features)
    base = random.permutation(cases) % 2

    def near(first, second, changed):
        return np.where(base ^ (random.rand(cases) < changed), first, second)

    columns = {"a": near("x", "y", 0), "b": near("x", "y", 0.2), "c": near("x", "y", 0.3)}
    columns["c"][random.rand(cases) < 0.3] = "z"
    columns["b"][random.rand(cases) < 0.15 * ("blank" in features)] = ""
    populations = near("gli", "ssa", 0.2) if "population" in features else ["gli"] * cases
    is_rated = near(True, False, 0.2) & ("raters" in features)
    lacks_et = random.rand(cases) < 0.3 * ("absent" in features)

    def plant(row, number):
        row |= {"patient": f"patient-{number % patients:02d}", "population": populations[number]}
        if lacks_et[number] and row["region"] == "ET":
            empty(row)
        row |= {COUNT: 1 + int(is_rated[number]), COPIES: 0} if is_rated.any() else {}
        if is_rated[number]:
            set_raters(row, random.uniform(0.5, 0.9), [row["dice"], random.uniform(0.5, 0.9)])

    return rows_with(columns, plant, seed=seed)


@pytest.mark.slow
@settings(max_examples=2, phases=[Phase.explicit, Phase.generate])
@given(st.integers(0, 999), st.sets(st.sampled_from(CROSSED)))
@example(1, set(CROSSED))
@example(2, {"raters"})
def test_no_crossing_of_factors_with_each_other_or_any_table_isolates_a_few(seed, features):
    rows, factors = crossing(seed, features), dict.fromkeys("abc", ("x", "y", "z"))
    table = pd.DataFrame(rows)
    is_secret = (table["status"] == "ok").to_numpy()
    found = submission_of_rows(rows, decisions="none", factors=factors, min_cases=4)
    for metric in ("dice", "ece"):
        sums = np.array(clean_sums(found, rows, metric))[:, is_secret]
        assert not isolates(sums, table["patient"].to_numpy()[is_secret], 4)


def test_two_large_levels_that_differ_by_one_patient_do_not_both_leave():
    sex, scanner = ["f"] * 15 + ["m"] * 15, ["a"] * 14 + ["b"] * 16
    rows = rows_with({"sex": sex, "scanner": scanner})
    for least, count in ((1, 4), (10, 2)):
        found = submission_of_rows(rows, decisions="none", factors=FACTORS, min_cases=least)
        sums, patients = clean_sums(found, rows, "dice"), [row["patient"] for row in rows]
        assert len(found["subgroups"]["rows"]) == count
        assert isolates(sums, patients, 2) == (least == 1)


def test_three_levels_do_not_leave_where_two_less_the_third_are_one_patient():
    first = ["x"] * 15 + [""] * 45
    second = [""] * 15 + ["x"] * 15 + [""] * 30
    columns = {"a": first, "b": second, "c": ["x"] * 31 + [""] * 29}
    rows = rows_with({name: [each or "y" for each in own] for name, own in columns.items()})
    found = submission_of_rows(rows, decisions="none", factors=dict.fromkeys("abc", ("x", "y")))
    assert set(sections_of(found)["subgroups"]) == {"a:x", "a:y", "b:x", "b:y"}


@pytest.mark.parametrize(("women", "is_sent"), [(1, False), (4, True)])
def test_regions_that_are_one_mask_in_all_of_a_level_but_one_patient_do_not_give_it(women, is_sent):
    def plant(row, number):
        is_apart = row["region"] == "ET" and (number < women or number > 19)
        own = 0.3 + 0.1 * (row["region"] == "WT") * np.sin(number) + 0.2 * is_apart
        row["dice"] = own + number / 100

    rows = rows_with({"sex": ["f"] * 15 + ["m"] * 15}, plant)
    found = sections_of(submission_of_rows(rows, decisions="none", factors=FACTORS))
    assert "dice" in found["subgroups"]["sex:f"]
    for tree in found["scores_by_group"].values():
        assert ("dice" in tree["single"]["clean"]["ET"]) == is_sent


@pytest.mark.parametrize(("found", "is_sent"), [(1, False), (4, True)])
def test_a_level_on_which_the_model_fails_whole_does_not_give_the_one_exception(found, is_sent):
    rows = rows_with(
        {"sex": ["f"] * 15 + ["m"] * 15},
        lambda row, number: row.update(dice=0.0 if found <= number < 15 else row["dice"]),
    )
    cells = sections_of(submission_of_rows(rows, decisions="none", factors=FACTORS))["subgroups"]
    assert ["dice" in own for own in cells.values()] == [is_sent] * 2


def test_an_ordinary_cohort_sends_every_listed_level_and_no_other_word_of_its_columns():
    columns = ordinary_columns(80) | {"ward": ["Secret ward", "Other ward"] * 40}
    columns["scanner"][:12] = "Prototype"
    rows = rows_with(columns)
    results = results_of(rows, decisions="none", factors=FACTORS)
    found = submission_of_rows(rows, decisions="none", factors=FACTORS)
    assert (len(found["subgroups"]["rows"]), len(found["by_group"]["rows"])) == (7, 21)
    for word in ("ward", "prototype"):
        assert word not in f"{found} {results}".lower()


@pytest.mark.parametrize("lacking", [0, 1])
def test_an_error_is_coarse_where_a_few_of_a_level_lack_a_region(lacking):
    def plant(row, number):
        if number < lacking and row["region"] == "ET":
            row |= {"status": "unlabelled"} | dict.fromkeys(METRICS, np.nan)

    rows = rows_with({"sex": ["f", "m"] * 15}, plant)
    cell = results_of(rows, decisions="none", factors=FACTORS)["subgroups"]["sex:f"]["dice"]
    steps = cell["se"] * (45 - lacking) / 0.1
    assert (steps == pytest.approx(round(steps), abs=1e-4)) == bool(lacking)


def test_no_search_for_isolated_patients_is_made_twice(monkeypatch):
    asked, search = [], Sums._search

    def counting(sums, chosen):
        asked.append((sums._least, sums._parts[sums._part_of].tobytes(), chosen.tobytes()))
        return search(sums, chosen)

    monkeypatch.setattr(Sums, "_search", counting)
    monkeypatch.setattr("segrely.metrics.disclosure.isolation._ANSWERS", {})
    submission_of_rows(rows_with({"sex": ["f", "m"] * 15}), decisions="none", factors=FACTORS)
    assert len(set(asked)) == len(asked) > 0
