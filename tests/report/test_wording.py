"""Printed figures against planted ones: rounded once, with one sign, and true to their verdict."""

import re

import numpy as np
import pytest

from segrely import app
from segrely.metrics.pooling.judging import judge_site
from segrely.report.common.findings import breaking
from segrely.report.common.rendering import Table
from segrely.report.common.tables import ACCURACY, verdict_table, with_regions_down
from segrely.report.common.view import SiteView, Verdicts
from segrely.report.common.wording import p_value, percent
from segrely.report.pooled import page as across_sites
from segrely.report.pooled.tables import overview_table
from segrely.report.site import decisions, tables
from segrely.report.site.page import accuracy, robustness
from segrely.schemas.results.sections import Provenance, results_text
from tests.helpers import score_rows, study_of, submission_of_rows, summarised
from tests.report.test_findings import pooled_view


def view_of(rows):
    return SiteView(summarised(rows), Provenance(study_of(rows), None, False))


def found_in(rows):
    judgement = judge_site(submission_of_rows(rows, decisions="none"), study_of(rows))
    return Verdicts(judgement, "local", 10, view_of(rows))


def falling(falls, rise=1.0, dice=0.8):
    """`falls` are by corruption. The cases differ by a little that cancels in the mean."""

    def change(row, number):
        is_corrupted, jitter = row["condition"] != "clean", (number - 5.5) * 1e-4
        row["dice"] = dice - falls.get(row["condition"], 0) + jitter * is_corrupted
        row["uncertainty_near_prediction"] = 0.1 * (rise + jitter if is_corrupted else 1)

    return score_rows(12, ["clean", *falls], change)


def test_a_card_rounds_once():
    # As they are sent, these are 0.6550 and −0.1655.
    rows = falling({"blur-1.0": 0.165496}, dice=0.654951)
    assert accuracy(view_of(rows)).answer == "Dice 0.65"
    found = found_in(rows)
    assert "a change of −0.165 (" in breaking(found)[0].detail
    assert verdict_table(found).rows[0][1][1].startswith("−0.165 (")


@pytest.mark.parametrize(
    ("fall", "rise", "expected"),
    [(0.0097, 1.0997, ["−0.0097", "+9.97%"]), (0.0004, 1.0004, ["−0.0004", "+0.04%"])],
)
def test_a_slight_effect_is_printed_neither_as_a_notable_one_nor_as_none(fall, rise, expected):
    _, dice, _, uncertainty, *_ = verdict_table(found_in(falling({"blur-1.0": fall}, rise))).rows[0]
    assert [dice[0], uncertainty[0]] == ["Only slightly"] * 2
    assert [dice[1].split()[0], uncertainty[1].split()[0]] == expected


def test_a_starred_p_is_printed_below_the_level():
    assert [p_value(p) for p in (0.04996, 0.05, 0.0312)] == ["0.04996", "0.050", "0.031"]


@pytest.mark.parametrize(
    ("falls", "expected"),
    [
        ({"bias-0.8": 0.0, "blur-1.0": 0.1}, "Under blurring"),
        (
            {"bias-0.5": 0.1, "bias-0.8": 0.2, "blur-1.0": 0.3},
            "Under blurring and uneven brightness",
        ),
        (
            {"noise-0.1": 0.1, "bias-0.8": 0.3, "blur-1.0": 0.2},
            "Under uneven brightness and 2 other kinds",
        ),
        ({"blur-1.0": -0.1}, ""),
    ],
)
def test_where_it_breaks_is_answered_with_the_corruptions(falls, expected):
    assert breaking(found_in(falling(falls)))[0].where == expected


def test_a_loss_of_dice_is_negative_everywhere():
    view = view_of(rows := falling({"blur-1.0": 0.2}))
    assert re.search(r"Dice is −0\.200 \(−0\.200 to −0\.200\)", robustness(view))
    assert {cell[0] for row in tables.robustness_table(view).rows for cell in row[1:]} == {"−0.200"}
    assert overview_table([pooled_view(rows)]).rows[0][-2][0] == "−0.200"


def test_groups_match_in_any_case_and_are_shown_as_most_cases_spell_them():
    def plant(row, number):
        row["group"] = ["ge 1.5t", "GE 1.5T", "GE 1.5T", "Siemens 3T"][number % 4]

    table = tables.group_table(view_of(score_rows(change=plant)), "ensemble", "dice")
    assert [(row[0][0], row[1][0]) for row in table.rows] == [
        ("group GE 1.5T", "9"),
        ("group Siemens 3T", "3"),
    ]


def test_lesions_are_counted_in_the_cases_that_have_a_count():
    def plant(row, number):
        row |= (
            {"tp_large": 2.0, "fn_large": 1.0}
            if number < 4
            else {"tp_large": np.nan, "fn_large": np.nan}
        )

    table = decisions.tail_table(view_of(score_rows(change=plant)), "ensemble")
    assert table.rows[-1][1] == ["8 of 12"]


def test_a_partly_annotated_site_is_not_told_to_calibrate():
    view = pooled_view(falling({"blur-1.0": 0.0}), falling({"blur-1.0": 0.0}, dice=0.81))
    view.cohorts["site 0"]["partly_annotated_cases"] = 2
    steps = across_sites.next_steps(view).steps
    told = [step.partition(". ")[0] for step in steps if "calibrate" in step]
    assert told == ["Have site 1 run segrely calibrate on their own results"]


def test_a_score_of_fewer_patients_than_dice_says_so():
    def plant(row, number):
        row["hd95"] = np.nan if number else 1.0

    view = view_of(score_rows(change=plant))
    dice, hd95 = (each.cell(view, ("ensemble", "clean", "WT")) for each in ACCURACY[:2])
    assert (hd95, len(dice)) == (["1.0", "of 1 patient"], 3)


def test_only_none_and_all_are_printed_so():
    assert [*map(percent, (0, 0.003, 0.5, 0.9996, 1))] == ["0%", "0.3%", "50%", "99.96%", "100%"]


def test_many_regions_become_rows():
    table = Table("", ["", *"abcdefg"], [[["Dice"], *([name * 2] for name in "abcdefg")]])
    turned = with_regions_down(table)
    assert (turned.header, turned.rows[6]) == (["", "Dice"], [["g"], ["gg"]])


def test_pooled_groups_are_spelled_as_in_the_study_whose_hash_knows_no_case(tmp_path):
    def plant(row, number):
        row["group"] = ["ge 1.5T", "SIEMENS"][number % 2]

    files = [tmp_path / f"{site}.yaml" for site in "ab"]
    for seed, names in enumerate((("GE 1.5T", "Siemens"), ("ge 1.5t", "siemens"))):
        sent = submission_of_rows(score_rows(20, ["clean"], plant, seed), [seed], groups=names)
        files[seed].write_text(results_text(sent, "submission"))
    page = app.pool(files, out=tmp_path / "pooled").read_text()
    assert ("group GE 1.5T" in page, "group Siemens" in page) == (True, True)
