"""A site's and a federation's `subgroups.csv`, and what their first screens say."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

from segrely import app
from segrely.report.common import sizes, subgroups
from segrely.report.common.view import PooledView, SiteView
from segrely.report.paper import paper_files
from segrely.schemas.results.metrics import METRICS
from segrely.schemas.results.sections import Provenance, results_text
from tests.factors import FACTORS, ordinary_columns, rows_with
from tests.helpers import federation_of, omit, results_of, study_of, submission_of_rows, summarised

SETTINGS = {"decisions": "none", "factors": FACTORS}


def lowered(by):
    """Alters a row's Dice by what the function gives for its case."""
    return lambda row, number: row.update(dice=row["dice"] - by(number))


def site_view(rows):
    study = study_of(rows, decisions="none")
    return SiteView(summarised(rows, decisions="none"), Provenance(study, None, False))


def pooled_view(*sent):
    study = study_of([{"condition": "clean"}], **SETTINGS)
    documents = {(f"site{number}", "m"): own for number, own in enumerate(sent)}
    return PooledView("m", federation_of(documents, study), study)


def said(view):
    return " ".join(map(str, vars(subgroups.card(view)).values()))


def test_a_site_names_the_level_that_is_worse_and_no_other():
    columns = ordinary_columns(60)
    view = site_view(rows_with(columns, lowered(lambda n: 0.1 * (columns["scanner"][n] == "b"))))
    table = view.subgroups.set_index(["factor", "level"])
    means = view.tables.cases.groupby("factor scanner")["dice"].mean()
    assert table.loc[("scanner", "b"), "difference"] == pytest.approx(means["b"] - means["a"])
    assert table.groupby("factor")["n"].sum().tolist() == [60] * 3
    assert "Worse for scanner b" in said(view)
    assert "no proof of cause" in said(view)
    assert not any(word in said(view) for word in ("sex", "age", "scanner a"))


def test_without_an_established_difference_none_is_named_and_nothing_is_promised():
    text = said(site_view(rows_with(ordinary_columns(60))))
    assert "Unclear" in text
    assert "is not ruled out" in text
    assert not any(word in text for word in ("sex", "age", "scanner"))


def test_what_is_not_ruled_out_is_not_rounded_down_to_what_would_be_no_difference():
    rows = rows_with({"sex": ["f", "m"] * 20}, lambda r, n: r.update(dice=0.8 + n // 2 % 2 / 25))
    assert "up to 0.013 is not ruled out" in said(site_view(rows))


def test_calibration_alone_is_named_as_such():
    sex = ["f", "m"] * 20
    rows = rows_with({"sex": sex}, lambda row, n: row.update(ece=row["ece"] / 4 + 0.1 * (n % 2)))
    assert "Worse calibrated for sex m" in said(site_view(rows))


def test_missing_masks_count_against_their_level():
    rows = rows_with({"sex": ["f", "m"] * 20}, lambda row, n: n % 2 and n < 30 and omit(row))
    assert "Worse for sex m" in said(site_view(rows))


def test_a_level_is_not_blamed_for_an_organ_that_only_its_cases_have_contoured():
    def plant(row, number):
        row["dice"] -= 0.3 * (row["region"] == "ET")
        if row["region"] == "ET" and number % 2:
            row |= {"status": "unlabelled"} | dict.fromkeys(METRICS, np.nan)

    rows = rows_with({"scanner": ["a", "b"] * 20}, plant)
    for view in (site_view(rows), pooled_view(submission_of_rows(rows, **SETTINGS))):
        means = view.subgroups.set_index("level")["dice"]
        assert means["a"] < means["b"] - 0.07
        assert "no subgroup clearly differs" in said(view)


@cache
def hard_site_with_more_women(loss_of_men):
    """Each site's rows, and its submission."""
    sites = []
    for seed, (women, harder) in enumerate([(45, 0.3), (15, 0)]):
        loss = np.repeat([harder, harder + loss_of_men], [women, 60 - women])
        sex = np.repeat(["f", "m"], [women, 60 - women])
        sites.append(rows_with({"sex": sex}, lowered(loss.__getitem__), seed))
    return sites, [submission_of_rows(rows, [n], **SETTINGS) for n, rows in enumerate(sites)]


def test_a_hard_site_with_more_women_does_not_blame_sex():
    (first, second), sent = hard_site_with_more_women(0)
    renamed = [row | {key: f"{row[key]}b" for key in ("case", "patient")} for row in second]
    assert "Worse for sex f" in said(site_view(first + renamed))
    assert "no subgroup clearly differs" in said(pooled_view(*sent))


@pytest.mark.slow
def test_men_who_do_worse_at_each_site_are_named_though_their_plain_mean_is_higher(tmp_path):
    files = [tmp_path / f"site{number}.yaml" for number in range(2)]
    for file, own in zip(files, hard_site_with_more_women(0.08)[1], strict=True):
        file.write_text(results_text(own, "submission"))
    page = BeautifulSoup(app.pool(files, out=tmp_path / "pooled").read_text(), "html.parser")
    assert "Worse for sex m" in page.select_one(".findings").get_text(" ")
    table = pd.read_csv(tmp_path / "pooled/subgroups.csv").set_index(["factor", "level"])
    men, women = table.loc["sex", "m"], table.loc["sex", "f"]
    assert men["dice"] > women["dice"] + 0.05
    assert men["low"] < -0.08 < men["high"] < 0
    assert (men["n"], men["sites"], men["answer"]) == (60, 2, "yes")
    assert set(table.drop(index="sex")["reason"]) == {"withheld"}


@pytest.mark.slow
def test_one_site_pools_to_its_own_table_from_either_file():
    rows = rows_with(ordinary_columns(70))
    own = summarised(rows, **SETTINGS).subgroups
    for make in (submission_of_rows, results_of):
        found = pooled_view(make(rows, **SETTINGS)).subgroups[own.columns]
        # Sizes are rounded up in steps of up to a quarter, so they may fall on the next.
        needs = ["patients_to_settle", "patients_at_worst"]
        rest = own.columns.drop(needs)
        pd.testing.assert_frame_equal(found[rest], own[rest], rtol=0.02, atol=1e-4)
        pd.testing.assert_frame_equal(
            found[needs].astype(float), own[needs].astype(float), rtol=0.25
        )


def test_a_level_that_is_a_site_is_not_compared():
    sites = [rows_with({"scanner": [name] * 12}, seed=n) for n, name in enumerate("ab")]
    view = pooled_view(*(submission_of_rows(rows, **SETTINGS) for rows in sites))
    assert set(view.subgroups.query("factor == 'scanner'")["reason"]) == {"no_other_level"}
    assert "cannot be told from its site" in said(view)


def test_a_finding_and_a_size_say_that_they_rest_on_one_of_two_sites():
    columns = ordinary_columns(60)
    rows = rows_with(columns, lowered(lambda n: 0.1 * (columns["scanner"][n] == "b")))
    sites = rows, rows_with({"other": ["x"] * 12}, seed=1)
    view = pooled_view(*(submission_of_rows(own, [n], **SETTINGS) for n, own in enumerate(sites)))
    assert "Only 1 of the 2 sites compared scanner b." in said(view)
    (sex,) = (r for r in sizes.plan_of(view, view.verdicts).settling.rows if "sex" in r[0][0])
    assert sex[1][1] == "counting only the 1 of 2 sites that compared it"
    worse = view.subgroups.set_index("level").loc["b"]
    line = f"scanner b & Dice & {worse['patients']} & {worse['dice']:.3f}"
    line += f" & $-${-worse['difference']:.3f}"
    assert line in paper_files([view], [])["tables/subgroups.tex"].decode()
