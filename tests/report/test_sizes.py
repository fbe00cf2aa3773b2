"""What the reports say of the patients that it would take, at a site, pooled and compared."""

import re

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

from segrely import app
from segrely.metrics.pooling.judging import judge_site
from segrely.metrics.summaries.audit import Mean
from segrely.metrics.summaries.describe import records
from segrely.metrics.summaries.paired import comparison_table
from segrely.report.common import sizes, subgroups
from segrely.report.common.findings import breaking, knowing
from segrely.report.common.view import PooledView, SiteView, Verdicts
from segrely.schemas.results.sections import Provenance, results_text
from tests.factors import rows_with
from tests.helpers import federation_of, omit, score_rows, study_of, submission_of_rows, summarised
from tests.report.test_limits import BLUR, SETTINGS

NEAR = "uncertainty_near_prediction"


def cohort(fall=0.02, cases=12, seed=0, also=None):
    def plant(row, number):
        if row["condition"] != "clean":
            row["dice"] -= fall + 0.05 * (-1) ** number
            row[NEAR] *= 1.05 + 0.2 * (-1) ** (number // 2)
        if also:
            also(row, number)

    return score_rows(cases, change=plant, seed=seed, predictors=["ensemble"])


def sent(rows):
    return submission_of_rows(rows, decisions="none")


def verdicts_of(rows):
    return Verdicts(judge_site(sent(rows), study_of(rows)), "local", 10)


def view_of(rows):
    return SiteView(summarised(rows, decisions="none"), Provenance(study_of(rows), None, False))


@pytest.fixture(scope="module")
def unclear():
    return verdicts_of(cohort())


def test_an_unclear_card_gives_the_sizes_of_the_table_and_only_unclear_answers_have_any(unclear):
    table, fall = unclear.judgement.verdicts, unclear.falls["blur-1.0"]
    likely, worst = fall["patients_to_settle"], fall["patients_at_worst"]
    said = f"About {likely} patients in all would likely settle it ({worst} at worst)."
    assert said in breaking(unclear)[0].detail
    assert table["patients_to_settle"].notna().tolist() == [True, True, False, True]
    assert (table["answer"] == "unclear").tolist() == (table["settled_by"] != "").tolist()
    assert verdicts_of(cohort(cases=likely)).falls["blur-1.0"]["answer"] == "yes"


def test_a_site_and_its_pool_agree_and_the_widths_are_the_reports(unclear):
    rows = cohort()
    view = view_of(rows)
    own = sizes.plan_of(view, unclear).rows
    federation = federation_of({("a", "model"): sent(rows)}, study_of(rows))
    pooled = PooledView("model", federation, study_of(rows))
    both = own.merge(sizes.plan_of(pooled, pooled.verdicts).rows, on=["figure", "of", "interval"])
    assert len(both) > 12
    assert both["to_halve_x"].tolist() == both["to_halve_y"].tolist()
    widths = own.set_index(["figure", "of", "interval"])["width"]
    dice = view.score("all", "dice")
    rise = view.look_up("rise", "ensemble", "blur-1.0", "all", NEAR)
    for place, row, name in (
        (("dice", "all", "usual"), dice, "usual"),
        (("dice", "all", "bounded"), dice, "mean"),
        (("uncertainty_rise", "blur-1.0", "usual"), rise, "percent"),
    ):
        assert widths[place] == pytest.approx(row[f"{name}_high"] - row[f"{name}_low"])
    assert (own["width_then"] / own["width"]).between(0.4, 0.5).all()


def test_a_site_too_small_to_send_still_learns_what_would_halve_its_intervals():
    plan = sizes.plan_of(view_of(cohort(cases=7)), verdicts_of(cohort(cases=7)))
    # Student's factors are 2.45 and 2.09, so 20 patients leave 0.506 of the width.
    assert plan.halving.rows[0][1:3] == [["7 patients"], ["about 25 patients"]]
    assert not sizes.files_of([sizes.plan_of(view_of(few := cohort(cases=4)), verdicts_of(few))])


def without_maps(row, number):
    row[NEAR] = np.nan


def without_a_mask(row, number):
    if number == 0 and row["condition"] != "clean":
        omit(row)


@pytest.mark.parametrize(
    ("options", "settled_by", "words"),
    [
        ({"cases": 8}, "enough_patients", "At least 10 patients"),
        ({"cases": 14, "also": without_a_mask}, "all_masks", "The missing masks"),
        ({"fall": 0.2, "also": without_maps}, "measuring", "The model's probabilities"),
    ],
)
def test_no_number_is_given_where_patients_are_not_what_is_lacking(options, settled_by, words):
    found = verdicts_of(cohort(**options))
    row = found.rows["silent_failure"]["blur-1.0"]
    assert (row["answer"], row["settled_by"]) == ("unclear", settled_by)
    assert np.isnan(row["patients_to_settle"])
    assert "would likely" not in " ".join(each.detail for each in breaking(found))
    plan = sizes.plan_of(view_of(cohort(**options)), found)
    assert plan.settling.rows[-1][1][0].startswith(words)


@pytest.mark.parametrize(
    ("needs", "said"),
    [
        (
            [(40, 900), (200, 350)],
            "About 40 to 200 patients in all would likely settle each (900 at worst).",
        ),
        ([(1200, np.nan)], "About 1,200 patients in all would likely settle it."),
        (
            [(40, 900), (np.nan, np.nan)],
            "About 40 patients in all would likely settle one, but not each.",
        ),
        ([(np.nan, np.nan)], "To settle it would take over 10,000 patients."),
    ],
)
def test_a_card_speaks_for_all_its_unclear_answers(needs, said):
    rows = [
        {"patients_to_settle": likely, "patients_at_worst": worst}
        | {"settled_by": "more_patients" if likely > 0 else "over_10000_patients"}
        for likely, worst in needs
    ]
    assert sizes.to_settle([*rows, {"settled_by": ""}]) == said


def test_a_comparison_shows_the_two_best_models_and_sizes_only_for_open_differences():
    def better(row, number):
        row["dice"] += 0.5 * (row["region"] == "WT")

    rows = {"a": cohort(also=better), "=b": cohort(seed=1), "c": cohort(seed=2)}
    models = {name: pd.DataFrame(own) for name, own in rows.items()}
    plan = sizes.plan_of_pairs(records(comparison_table(models, study_of(cohort()))), ["c", "a"])
    assert (len(plan.rows), len(plan.halving.rows), plan.halving.title[-9:]) == (9, 3, "a minus c")
    assert [row[0][0][-3:] for row in plan.settling.rows] == ["TC?", "ET?"]
    assert plan.rows.query("not unclear")["patients_to_settle"].isna().tolist() == [True] * 2
    assert b"\n'=b minus c," in sizes.files_of([plan])["sample_sizes.csv"]


def test_an_audit_says_what_would_halve_its_widest_interval():
    means = [Mean(1, 0.83, 1, 20, 0), Mean(0.9, 0.88, 0.92, 99, 0.1), Mean(0.5, 0, 1, 2, 0.4)]
    assert sizes.of_stability(means).endswith("would take about 45 patients in all.")
    assert not sizes.of_stability(means[2:])


@pytest.mark.slow
@pytest.mark.parametrize(("apart", "needs_sites"), [(0, False), (0.1, True)])
def test_only_where_sites_differ_does_it_take_more_sites(apart, needs_sites):
    def at(site):
        return cohort(also=lambda row, _: row.update(dice=row["dice"] - apart * site))

    study = study_of(cohort())
    files = {(f"s{site}", "model"): sent(at(site)) for site in range(3)}
    view = PooledView("model", federation_of(files, study), study)
    typical = sizes.plan_of(view, view.verdicts).halving.rows[2]
    assert (typical[1], typical[2][0], bool(typical[2][1:])) == (
        ["3 sites"],
        "about 5 sites",
        needs_sites,
    )


@pytest.mark.slow
def test_a_pooled_report_counts_sites_for_a_typical_site(tmp_path):
    files = [tmp_path / f"site{seed}.yaml" for seed in range(3)]
    for seed, file in enumerate(files):
        file.write_text(results_text(sent(cohort(0.008, seed=seed)), "submission"))
    page = BeautifulSoup(app.pool(files, out=tmp_path / "out").read_text(), "html.parser")
    table = pd.read_csv(tmp_path / "out/sample_sizes.csv").set_index(["figure", "of", "interval"])
    typical = table.loc["dice", "all", "typical_site"]
    assert (typical["unit"], typical["size"], typical["to_halve"]) == ("sites", 3, 5)
    assert "about 5 sites" in page.get_text()
    overall = pd.read_csv(tmp_path / "out/verdicts.csv").query("site == 'all'")
    assert (overall.query("answer == 'unclear'")["patients_to_settle"] > 36).all()
    assert re.search(r"About \d+ patients in all would likely settle it", page.header.get_text())


def test_an_unclear_subgroup_gets_a_size_in_its_card_its_row_and_the_table():
    def lower(row, number):
        row["dice"] -= 0.03 * (number % 2)

    rows = rows_with({"sex": ["f", "m"] * 15, "scanner": ["a"] * 27 + ["b"] * 3}, lower)
    view = view_of(rows)
    men = view.subgroups.set_index("level").loc["m"]
    assert "patients in all would likely settle it" in subgroups.card(view).detail
    assert view.subgroups.query("factor == 'scanner'")["settled_by"].eq("enough_patients").all()
    shown = sizes.plan_of(view, verdicts_of(rows)).settling.rows
    said = [["Does Dice differ for sex m?"], [f"about {men['patients_to_settle']:,} patients"]]
    assert [row[:2] for row in shown] == [said]


@pytest.mark.parametrize("sites", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_unclear_break_and_blind_range_get_sizes_that_settle_them(sites):
    def judged(cases):
        def plant(row, number):
            if row["condition"] != "clean":
                share = float(row["condition"][5:]) / 8
                row["dice"] -= share * (0.1 + 0.08 * (-1) ** number)

        rows = score_rows(cases, ["clean", *BLUR], plant, predictors=["ensemble"])
        rows = [row | {"population": ""} for row in rows if row["region"] == "WT"]
        study = study_of(rows, **SETTINGS)
        files = {(f"s{n}", "m"): submission_of_rows(rows, [n], **SETTINGS) for n in range(sites)}
        view = PooledView("m", federation_of(files, study), study)
        return view, view.verdicts.judgement.limits.table.query("site == 'all'").iloc[0]

    view, row = judged(12)
    size = row["breaks_patients_to_settle"]
    assert (row["breaks"], row["blind"]) == ("unclear", "unclear")
    assert f"About {size} patients in all" in breaking(view.verdicts)[0].detail
    assert f"About {row['blind_patients_to_settle']:,} patients" in knowing(view.verdicts)[0].detail
    assert sizes.plan_of(view, view.verdicts).settling.rows[0][1] == [f"about {size} patients"]
    _, row = judged(size // sites)
    assert (row["breaks"], row["breaks_settled_by"]) == ("yes", "")
