"""One submission gives no patient's value, however its cells are added up."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from scipy import optimize

from segrely.metrics.disclosure.case_scores import moments
from segrely.metrics.disclosure.coarsening import Patients
from segrely.metrics.disclosure.results_document import comparison_document
from segrely.metrics.disclosure.submission import curves_to_send, tabled
from segrely.metrics.recalibration.losses import patient_losses
from segrely.metrics.summaries.describe import error_parts
from segrely.metrics.summaries.paired import comparison_table
from segrely.schemas.results.calibration import COUNTS_SHAPE, MM, PREDICTED
from segrely.schemas.results.metrics import MASK_METRICS, METRICS
from segrely.schemas.results.sections import RESULT_SECTIONS
from tests.helpers import omit, results_of, score_rows, sections_of, study_of, submission_of_rows

REGIONS, CONDITIONS = ("WT", "TC", "ET"), ("clean", "noise-0.05", "noise-0.1")
WATCHED = ("dice", "ece", "uncertainty", "uncertainty_near_prediction")
FEATURES = ("missing", "missing_clean", "absent", "rare", "invented", "repeat", "differs", "nested")


def empty(row, status="both_empty"):
    row |= {"status": status, "reference_volume_mm3": 0.0}
    row |= {"dice": 1.0, "hd95": 0.0} if status == "both_empty" else {"dice": 0.0, "hd95": 374.0}
    if status == "both_empty":
        row |= dict.fromkeys(set(METRICS) - set(MASK_METRICS), np.nan)


def cohort(features, patients=12, seed=0, jitter=1e-4):
    """Patient 0 stands out by each of the features. Other runs hardly move anyone's scores."""
    random = np.random.RandomState(seed)
    levels = random.uniform(0.05, 0.45, (patients + 1, 3, len(WATCHED)))
    other = random.uniform(0.05, 0.45, len(WATCHED))

    def plant(row, number):
        run, is_et = (row["predictor"], row["condition"]), row["region"] == "ET"
        own = levels[number, 0 if "nested" in features else REGIONS.index(row["region"])]
        if "differs" in features and (number, *run) == (0, "ensemble", "noise-0.1"):
            own = other
        row |= dict(zip(WATCHED, own + jitter * random.standard_normal(len(WATCHED)), strict=True))
        row["patient"] = f"patient-{number % patients:02d}"
        if is_et and ("rare" in features if number else {"absent", "invented"} & features):
            is_invented = "invented" in features and not number and run[0] == "ensemble"
            empty(row, "ref_empty" if is_invented and run[1] != "noise-0.1" else "both_empty")
        lacks = {"noise-0.05": "missing", "clean": "missing_clean"}.get(row["condition"])
        if not number and lacks in features:
            omit(row)

    return score_rows(patients + ("repeat" in features), CONDITIONS, plant, seed)


def exact(rows):
    """As if the cells of the results left unchanged."""
    return tabled(results_of(rows, decisions="none"), REGIONS, lambda section, place, cell: cell)


def sent(rows):
    return submission_of_rows(rows, decisions="none")


def sums_in(submission, metric):
    trees, sums = sections_of(submission), {}
    for name, section in RESULT_SECTIONS.items():
        for place, cell in section.cells(trees[name]):
            if place[-1].removesuffix("_unless_both_empty") == metric or name == "robustness":
                for field in ("mean", "clean_mean"):
                    if cell.get(field) is not None:
                        sums[name, *place, field] = cell["n"] * cell[field]
    return sums


def secrets_in(rows, metric):
    """Patient 0's scores, and their sums over the regions."""
    table = pd.DataFrame(rows).query("case == 'case-00'")
    own = table.set_index(["predictor", "condition", "region"])[metric]
    return np.array([*own, *own.groupby(level=[0, 1]).sum()])


def leaks(send, features, patients):
    """The metrics in which up to three cells follow a score of patient 0 from cohort to cohort."""
    cohorts = [cohort(features, patients, seed) for seed in range(7)]
    submissions, found = [send(rows) for rows in cohorts], set()
    for metric in WATCHED:
        sums = pd.DataFrame([sums_in(each, metric) for each in submissions]).dropna(axis=1)
        secrets = np.array([secrets_in(rows, metric) for rows in cohorts]).T
        # A known constant, such as an empty mask's Dice, hides nothing.
        sums, secrets = (each - each[:, :1] for each in (sums.to_numpy().T, secrets))
        secrets = secrets[np.nan_to_num(np.ptp(secrets, axis=1)) > 0.1]
        terms = np.unique(np.vstack([sums, -sums, np.zeros(7)]).round(3), axis=0)
        pairs = (terms[:, None] + terms).reshape(-1, 7)
        for secret, term in itertools.product(np.unique(secrets.round(3), axis=0), terms):
            near = pairs[np.abs(pairs[:, 1] + term[1] - secret[1]) < 0.01]
            if (np.abs(near + term - secret) < 0.01).all(axis=1).any():
                found.add(metric)
                break
    return found


@pytest.mark.slow
@settings(max_examples=3, phases=[Phase.explicit, Phase.generate])
@given(st.sets(st.sampled_from(FEATURES), min_size=2), st.integers(10, 14))
@example({"missing", "invented", "repeat"}, 12)
@example({"missing_clean", "rare"}, 12)
@example({"absent", "nested", "differs"}, 11)
def test_no_sum_or_difference_of_cells_gives_a_patients_score(features, patients):
    assert not leaks(sent, features, patients)


@pytest.mark.slow
@pytest.mark.parametrize(
    "features",
    [{"missing"}, {"missing_clean"}, {"rare"}, {"invented"}, {"absent", "nested"}],
    ids=lambda features: "+".join(sorted(features)),
)
def test_each_kind_would_leak_from_the_exact_cells(features):
    assert leaks(exact, features, 12)
    assert not leaks(sent, features, 12)


def test_dice_less_lesion_wise_dice_does_not_give_a_partly_annotated_patient():
    def errors(send):
        for seed in range(6):
            levels = np.random.RandomState(seed).uniform(0.5, 0.95, 13)

            def plant(row, number, levels=levels):
                row["dice"] = levels[number] - 0.013 * REGIONS.index(row["region"]) * (
                    1 + number % 3
                )
                row["lesion_dice"] = row["dice"] if number else np.nan

            cells = sections_of(send(score_rows(13, ("clean",), plant)))["scores"]
            dice, lesions = (cells["ensemble"]["clean"]["WT"][m] for m in ("dice", "lesion_dice"))
            yield abs(13 * dice["mean"] - 12 * lesions["mean"] - levels[0])

    assert max(errors(exact)) < 0.002
    assert np.mean(list(errors(sent))) > 0.01


@pytest.mark.parametrize("repeats", [0, 10])
def test_an_ordinary_cohort_sends_the_cells_of_its_results(repeats):
    def plant(row, number):
        row["patient"] = f"patient-{number // 2 if number < 2 * repeats else number}"
        row["hd95"] = next(distances)

    distances = iter(np.random.RandomState(0).uniform(2, 40, 10_000))
    predictors = ("single", "ensemble", "single_mirrored", "ensemble_mirrored")
    rows = score_rows(24, (*CONDITIONS, "blur-1.0"), plant, predictors=predictors)
    found, expected = sections_of(sent(rows)), sections_of(exact(rows))
    for name, section in RESULT_SECTIONS.items():
        cells = dict(section.cells(found[name]))
        for place, cell in section.cells(expected[name]):
            assert cells[place].keys() == cell.keys(), (name, place)
            for field, value in cell.items():
                assert cells[place][field] == pytest.approx(value, rel=1e-5), (name, place, field)
    assert found["mirroring"]


def test_a_missing_mask_withholds_its_conditions_scores_and_the_voxel_totals_but_no_effect():
    found = sections_of(sent(cohort({"missing"}, jitter=0.01)))
    counts = [found["scores"]["ensemble"][name]["WT"]["dice"]["n"] for name in CONDITIONS]
    assert counts == [12, None, 12]
    change = found["change"]["ensemble"]["noise-0.05"]["all"]["dice"]
    assert (change["patients"], change["missing"]) == (11, 3)
    found = sections_of(sent(cohort({"missing_clean"}, jitter=0.01)))
    assert found["scores"]["ensemble"]["clean"]["WT"]["dice"]["missing"] == 1
    assert found["pooled_ece"]["ensemble"]["clean"]["WT"]["n"] is None


def test_masks_that_enough_patients_lack_are_no_small_group():
    def plant(row, number):
        if number < 10 and row["condition"] != "clean":
            omit(row)

    cell = sections_of(sent(score_rows(20, change=plant)))["scores"]["single"]["blur-1.0"]["WT"]
    assert (cell["dice"]["n"], cell["dice"]["missing"]) == (20, 10)


def test_the_only_differing_score_cannot_be_solved_for():
    def solved(send, before, after):
        def plant(row, number):
            own = before if row["condition"] == "clean" else after
            row["dice"] = 0.5 + number / 40 if number else own

        found = sections_of(send(score_rows(10, change=plant)))["scores"]["single"]
        cells = [found[name]["WT"]["dice"] for name in ("clean", "blur-1.0")]
        first, second = np.diff(
            [(10 * c["mean"], 9 * c["sd"] ** 2 + 10 * c["mean"] ** 2) for c in cells], axis=0
        )[0]
        return first, first and (second / first - first) / 2

    assert solved(exact, 0.81, 0.54) == pytest.approx((-0.27, 0.81), abs=0.005)
    change, before = solved(sent, 0.81, 0.54)
    assert change == pytest.approx(-0.3, abs=0.002)
    assert abs(before - 0.81) > 0.05
    assert solved(sent, 0.81, 0.78) == (0, 0)


def test_the_error_does_not_tell_where_the_one_patient_with_repeat_scans_lies():
    values, ratios, exact_ratios = np.linspace(0.5, 0.9, 12), set(), set()
    for repeated in range(1, 11):
        numbers = np.sort([*range(12), repeated])
        cell = moments(values[numbers][None], Patients(numbers, 10), None)
        true = np.linalg.norm(error_parts(values[numbers], numbers))
        assert true <= cell["se"] <= 1.2 * true
        ratios.add(round(cell["se"] / cell["sd"], 9))
        exact_ratios.add(round(true / cell["sd"], 9))
    assert (len(ratios), len(exact_ratios)) == (1, 5)


@given(st.lists(st.tuples(st.floats(0, 1, width=16), st.integers(1, 9)), min_size=10, max_size=14))
def test_no_coarse_error_is_smaller_than_the_exact_one(patients):
    numbers = np.repeat(range(len(patients)), [scans for _, scans in patients])
    values = np.array([value for value, _ in patients])[numbers]
    cell = moments(values[None], Patients(numbers, 10), None)
    found = cell.get("se", cell["sd"] / np.sqrt(cell["n"]))
    assert found >= np.linalg.norm(error_parts(values, numbers)) - 1e-12


def test_a_comparison_gives_neither_a_lone_difference_nor_a_rare_regions():
    def changed(row):
        return row | {"dice": 0.0123} if (row["case"], row["region"]) == ("case-00", "WT") else row

    rows = [row for row in cohort({"rare"}) if row["predictor"] == "single"]
    models, study = {"a": pd.DataFrame(rows), "b": pd.DataFrame(map(changed, rows))}, study_of(rows)
    tests = comparison_table(models, study)
    document = comparison_document(tests, models, dict.fromkeys(models, "0"), study, False)
    cells = document["differences"]["1"]["2"]["clean"]
    true = tests.query("condition == 'clean' and region == 'WT' and metric == 'dice'")[
        "mean"
    ].item()
    assert 12 * cells["WT"]["dice"]["mean"] == pytest.approx(round(12 * true, 1))
    assert (cells["TC"]["dice"]["mean"], cells["ET"]["dice"]["n"]) == (0, None)


def solved_for_one(first, second):
    """The two values in which cells differ, if they differ in one patient."""
    sums = [
        (c["n"] * c["mean"], (c["n"] - 1) * c["sd"] ** 2 + c["n"] * c["mean"] ** 2)
        for c in (first, second)
    ]
    change, squares = np.subtract(*sums)
    return (squares / change + change) / 2, (squares / change - change) / 2


def clean_cells(send, plant, cases=10):
    rows = score_rows(cases, ["clean"], plant, predictors=["single"])
    return {
        name: tree.get("single", {}).get("clean", {}).get("WT")
        for name, tree in sections_of(send(rows)).items()
    }


def test_one_false_lesion_does_not_give_that_patients_dice():
    def plant(row, number):
        row["dice"] = 0.66 + number / 40 if number else 0.87
        row["lesion_dice"] = row["dice"] / (1 if number else 2)

    found = [clean_cells(send, plant)["scores"] for send in (exact, sent)]
    exactly, coarsely = (solved_for_one(c["dice"], c["lesion_dice"])[0] for c in found)
    assert exactly == pytest.approx(0.87, abs=0.003)
    assert abs(coarsely - 0.87) > 0.03


@pytest.mark.parametrize("others", [0, 1])
def test_a_bin_that_one_patient_fills_joins_another(others):
    def plant(row, number):
        voxels = others if number else 3194
        row |= {"voxels 8": voxels, "confidence 8": 0.55 * voxels, "correct 8": voxels // 2}

    whole, found = (clean_cells(send, plant)["pooled_ece"] for send in (exact, sent))
    assert whole["voxels"][1] == 3194 + 9 * others
    assert found["voxels"] == [0] * 6 + [sum(whole["voxels"]), 0]
    gap = abs(sum(whole["confidence"]) - sum(whole["correct"]))
    assert found["ece"] == pytest.approx(gap / sum(whole["voxels"]), rel=1e-3)


def test_no_totals_of_voxels_leave_where_one_patient_alone_has_a_mask():
    def plant(row, number):
        row |= {"status": "pred_empty", "dice": 0.0} if number else {}

    assert clean_cells(exact, plant)["pooled_ece"]["n"] == 10
    assert clean_cells(sent, plant)["pooled_ece"]["n"] is None


@pytest.mark.parametrize("blanked", [(1, 2, 4), range(1, 12)], ids=["three", "all, one missing"])
def test_masks_that_a_model_empties_give_no_exact_sum_of_clean_dice(blanked):
    dice = np.random.RandomState(0).uniform(0.65, 0.95, 12)

    def plant(row, number):
        row["dice"] = dice[number]
        if row["condition"] != "clean" and number in blanked:
            row |= {"status": "pred_empty", "dice": 0.0}
        elif row["condition"] != "clean" and len(blanked) > 3:
            omit(row)

    rows, lost = score_rows(12, change=plant, predictors=["single"]), dice[[*blanked]].sum()
    for send, expected in ((exact, lost), (sent, round(lost, 1))):
        cell = sections_of(send(rows))["change"]["single"]["blur-1.0"]["WT"]["dice"]
        assert -cell["n"] * cell["mean"] == pytest.approx(expected, abs=2e-3)
    assert abs(lost - round(lost, 1)) > 0.01


def test_differences_that_anyone_knows_hide_no_other():
    def plant(row, number):
        is_single = row["predictor"] == "single"
        row["dice"] = 0.6 + number / 40 + 0.237 * (is_single and not number)
        if number > 11:
            empty(row, "ref_empty" if is_single else "both_empty")

    rows = score_rows(15, ["clean"], plant)
    for send, expected in ((exact, 0.237), (sent, 0.2)):
        cell = sections_of(send(rows))["paired"]["clean"]["WT"]["dice"]
        assert 3 - 15 * cell["mean"] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("status", ["pred_empty", "missing"])
def test_a_third_model_does_not_undo_a_comparisons_coarse_cell(status):
    first, second = (score_rows(12, ["clean"], seed=s, predictors=["single"]) for s in (1, 2))
    third = [
        row | ({"status": status, "dice": 0.0} if row["case"] == "case-00" else {})
        for row in second
    ]
    models, study = (
        dict(zip("abc", map(pd.DataFrame, (first, second, third)), strict=True)),
        study_of(first),
    )
    tests = comparison_table(models, study)
    cells = comparison_document(tests, models, dict.fromkeys(models, "0"), study, False)
    means = [cells["differences"]["1"][other]["clean"]["WT"]["dice"]["mean"] for other in "23"]
    assert 0.005 < abs(12 * (means[1] - means[0]) - second[0]["dice"]) <= 0.05


def test_a_withheld_population_is_not_named():
    rows = score_rows(24, change=lambda row, n: row.update(population="ssa" if n < 2 else "gli"))
    assert "ssa" in str(exact(rows))
    assert "ssa" not in str(sent(rows))


def missed(row):
    row |= {"status": "pred_empty", "dice": 0.0, "hd95": 374.0}


@pytest.mark.parametrize("kind", ["absent", "invented"])
def test_two_errors_over_all_regions_do_not_give_the_patient_who_lacks_one(kind):
    """Two cells weigh that patient otherwise, so their errors are two equations in two unknowns."""

    def error_of(mean, spread, third, total):
        others = (total - 2 * mean) / 33 + spread * np.linspace(-1, 1, 11)
        values = np.array([mean, mean, third, *others.repeat(3)])
        known = ~np.isnan(values)
        return np.linalg.norm(error_parts(values[known], np.arange(12).repeat(3)[known]))

    def miss(send, seed):
        levels = np.random.RandomState(seed).uniform(0.55, 0.95, (12, 3))

        def plant(row, number):
            row["dice"] = levels[number, REGIONS.index(row["region"])]
            if not number and row["region"] == "ET":
                is_invented = kind == "invented" and row["condition"] != "clean"
                empty(row, "ref_empty" if is_invented else "both_empty")

        rows = score_rows(12, change=plant, predictors=["single"])
        cells = sections_of(send(rows))["scores_all_regions"]["single"]
        first = cells["clean"]["dice"]
        second = cells["blur-1.0"]["dice" if kind == "invented" else "dice_unless_both_empty"]
        sides = (first, 1), (second, 0 if kind == "invented" else np.nan)
        total = 36 * first["mean"] - 1
        found = optimize.least_squares(
            lambda x: [error_of(*x, third, total) / cell["se"] - 1 for cell, third in sides],
            [0.75, 0.1],
        )
        return abs(found.x[0] - levels[0, :2].mean())

    assert max(miss(exact, seed) for seed in range(3)) < 0.005
    assert np.mean([miss(sent, seed) for seed in range(3)]) > 0.015


def test_the_spread_of_an_effect_does_not_give_the_dice_of_an_emptied_mask():
    def plant(row, number):
        is_clean = row["condition"] == "clean"
        row["dice"] = 0.637 + number / 40 + (not is_clean) * 0.01 * (-1) ** number
        if not (number or is_clean):
            missed(row)

    def root_of_squares(cell):
        return np.sqrt((cell["n"] - 1) * cell["sd"] ** 2 + cell["n"] * cell["mean"] ** 2)

    rows = score_rows(12, change=plant, predictors=["single"])
    true, found = (sections_of(send(rows)) for send in (exact, sent))
    for cell_of in (
        lambda trees: trees["change"]["single"]["blur-1.0"]["WT"]["dice"],
        lambda trees: trees["robustness"]["single"]["blur"],
    ):
        assert root_of_squares(cell_of(true)) == pytest.approx(0.637, abs=0.003)
        assert root_of_squares(cell_of(found)) > 0.637 + 0.03
        assert cell_of(found)["mean"] == cell_of(true)["mean"]

    table = pd.DataFrame(rows)
    models = {name: own.assign(condition="clean") for name, own in table.groupby("condition")}
    study = study_of(rows[:1])
    tests = comparison_table(models, study)
    cells = comparison_document(tests, models, dict.fromkeys(models, "0"), study, False)
    assert root_of_squares(cells["differences"]["1"]["2"]["clean"]["WT"]["dice"]) > 0.637 + 0.03


@pytest.mark.parametrize("found", [3, 5, 10])
def test_missed_regions_do_not_hide_the_patients_whose_region_was_found(found):
    def plant(row, number):
        row["dice"] = 0.613 + number / 40
        if number >= found:
            missed(row)

    cell = clean_cells(sent, plant, cases=12)["scores"]["dice"]
    total = sum(0.613 + number / 40 for number in range(found))
    assert ("histogram" in cell) == (found == 10)
    assert 12 * cell["mean"] == pytest.approx(round(total, 1) if found < 5 else total, abs=1e-3)


@pytest.mark.parametrize(("found", "is_sent"), [(1, False), (5, True)])
def test_a_population_of_missed_regions_does_not_give_the_one_that_was_found(found, is_sent):
    def plant(row, number):
        row["population"] = "ssa" if number < 10 else "gli"
        if found <= number < 10:
            missed(row)

    rows = score_rows(24, ["clean"], plant, predictors=["single"])
    populations = sections_of(sent(rows))["scores_by_population"]
    # The other population, taken from all cases, would give the same.
    for name in ("ssa", "gli"):
        assert ("dice" in populations[name]["single"]["clean"]["WT"]) == is_sent


@pytest.mark.parametrize(("masks", "withheld"), [(1, True), (9, True), (10, False), (0, False)])
def test_missing_masks_hide_no_patient_in_the_curves(masks, withheld):
    counts = np.zeros((12, *COUNTS_SHAPE))
    counts[:masks, PREDICTED, :, -1] = 10, 90
    losses = patient_losses(counts, np.ones(12), np.arange(12), MM)
    rows = curves_to_send({"WT": losses}, MM, 10)["rows"]
    assert [",withheld," in row for row in rows] == [withheld] * 4
