"""The cells that readers copy, against values that are planted or worked out by hand."""

import numpy as np
import pytest

from segrely.report.common.view import SiteView
from segrely.report.site import tables
from segrely.schemas.conditions import CLEAN, Condition
from segrely.schemas.results.sections import Provenance
from segrely.schemas.study import Study
from tests.helpers import score_rows, summarised


@pytest.fixture(scope="module")
def view():
    def plant(row, number):
        is_ensemble, is_blurred = row["predictor"] == "ensemble", row["condition"] != "clean"
        row["dice"] = (0.2 if number == 0 else 0.8) + 0.1 * is_ensemble - 0.15 * is_blurred
        row["hd95"] = 5.0 + is_ensemble * (-1 if number < 2 else number)
        row["auroc"] = {"WT": 0.9, "TC": 0.9, "ET": 0.6 if number < 3 else np.nan}[row["region"]]
        row["uncertainty"] = 0.15 if is_blurred else 0.1

    study = Study((CLEAN, Condition("blur", 1.0)))
    return SiteView(summarised(score_rows(12, change=plant)), Provenance(study, None, False))


def cell(table, row, column):
    (cells,) = (cells for cells in table.rows if cells[0][0].startswith(row))
    return list(cells[list(table.header).index(column)])


def test_scores_give_the_mean_then_the_median_and_a_smaller_n(view):
    table = tables.score_table(view, "single", ["dice", "auroc"], in_full=False)
    assert cell(table, "Dice", "WT") == ["0.750 (0.800)"]
    assert cell(table, "AUROC", "ET") == ["0.600 (0.600)", "n = 3"]


def test_paired_cells_know_which_side_is_better_and_earn_their_stars(view):
    table = tables.paired_table(view, "clean")
    value, _, p, record = cell(table, "Dice", "WT")
    assert (value, record) == ("+0.100**", "better in 12, worse in 0")
    assert p.startswith("p <0.001")
    value, *_, record = cell(table, "HD95", "TC")
    assert (value.rstrip("*"), record) == ("+5.25", "better in 2, worse in 10")
    assert cell(table, "AUROC", "WT")[0] == "+0.000"


def test_shift_tables_weigh_regions_alike_and_give_the_change_and_the_rise(view):
    table = tables.shift_table(view, "ensemble", "all")
    assert cell(table, "blur-1.0", "Dice") == ["0.700"]
    assert cell(table, "blur-1.0", "Change in Dice")[0] == "−0.150"
    assert cell(table, "clean", "AUROC") == ["0.800"]
    rises = tables.rise_table(view, near_prediction=False)
    assert cell(rises, "blur-1.0", "Single uncertainty")[0] == "+50.0%"
