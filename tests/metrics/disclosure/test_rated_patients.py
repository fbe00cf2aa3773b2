"""The raters' figures single out neither the patients with a second rater, nor the rest."""

import numpy as np
import pandas as pd
import pytest
import yaml

from segrely.schemas.results.raters import SENT_RATER_METRICS
from tests.helpers import sections_of, submission_of_rows
from tests.raters import rated_rows, set_raters

ALL, GAP = set(SENT_RATER_METRICS), {"rater_delta"}


def sent(rows, **settings):
    return submission_of_rows(rows, decisions="none", **settings)


def released(rows, **settings):
    """The metrics that leave for all regions, and for the first."""
    tree = sections_of(sent(rows, **settings))["raters"]
    return [{name for name, cell in tree[r].items() if cell["n"]} for r in ("all", "WT")]


def two_for(cases):
    return dict.fromkeys(cases, 2)


@pytest.mark.parametrize(
    ("cases", "rated", "between", "expected"),
    [
        (12, two_for(range(12)), 0.7, ALL),
        (20, two_for(range(10)), 0.7, ALL),
        (20, two_for(range(9)), 0.7, set()),
        (20, two_for(range(11)), 0.7, GAP),
        (20, two_for(range(19)), 0.7, GAP),
        # The raters' sum is nearly 57, so the gap would give the model's.
        (20, two_for(range(19)), 0.99, set()),
        (12, two_for(range(12)) | {0: 3}, 0.7, ALL - {"dice_with_further_raters"}),
    ],
)
def test_what_leaves_by_who_has_a_second_rater(cases, rated, between, expected):
    assert released(rated_rows(cases, rated, between=between)) == [expected, expected]


def test_the_one_patient_without_a_second_rater_would_follow_from_the_exact_cells():
    rows = rated_rows(20, two_for(range(19)))
    secret = pd.DataFrame(rows).query("case == 'case-19' and region == 'WT'")["dice"].item()

    def misses(min_cases):
        trees = sections_of(sent(rows, min_cases=min_cases))
        total = 20 * trees["scores"]["single"]["clean"]["WT"]["dice"]["mean"]
        sums = [cell["n"] * cell["mean"] for cell in trees["raters"]["WT"].values() if cell["n"]]
        return min(abs(total + sign * each - secret) for each in sums for sign in (1, -1))

    assert misses(1) < 0.002
    assert misses(10) > 1


def test_repeat_scans_make_no_patients():
    rows = rated_rows(40, two_for(range(18)), change=lambda r, n: r.update(patient=f"p{n // 2}"))
    assert released(rows) == [set(), set()]


@pytest.mark.slow
@pytest.mark.parametrize(("first", "expected"), [(0, ALL), (1, GAP), (12, ALL)])
def test_a_group_that_leaves_may_not_differ_from_the_rated_by_a_few(first, expected):
    def plant(row, number):
        row["group"] = "a" if number < 24 else "b"

    rows = rated_rows(48, two_for(range(first, first + 24)), change=plant)
    assert released(rows, groups=("a", "b")) == [expected, expected]
    assert released(rows) == [ALL, ALL]


def test_a_rare_region_follows_neither_from_the_others_nor_from_their_dice():
    def plant(row, number):
        if row["region"] == "ET" and number:
            row |= {"status": "both_empty", "reference_volume_mm3": 0.0, "dice": 1.0}
            row |= {name: np.nan for name in row if "rater" in name and "rater_co" not in name}

    assert released(rated_rows(change=plant)) == [GAP, set()]


def test_two_regions_that_differ_in_one_patient_leave_only_together():
    rows = rated_rows()
    for core, enhancing in list(zip(rows[1::3], rows[2::3], strict=True))[1:]:
        enhancing |= {name: value for name, value in core.items() if "rater" in name}
    assert released(rows)[1] == set()


def test_raters_who_differ_in_one_patient_send_nothing_of_that_patient():
    def plant(row, number):
        if number:
            set_raters(row, 1.0, [row["dice"]] * 2)

    assert released(rated_rows(change=plant)) == [set(), set()]


def test_nine_raters_take_eight_lines_and_no_number_of_a_further_rater():
    rows = rated_rows(12, dict.fromkeys(range(12), 9))
    text = yaml.dump({"raters": sent(rows)["raters"]})
    assert len(text.splitlines()) == 8
    assert not any(f"rater{number}" in text for number in range(2, 10))
    assert "raters" not in sent(rated_rows(9))
