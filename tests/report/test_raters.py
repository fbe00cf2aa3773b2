"""What the card on the raters says, from sites' rows through their submissions."""

import pytest

from segrely.report.common.raters import RatersPart
from segrely.report.common.view import PooledView
from segrely.report.paper import paper_files
from tests.helpers import federation_of, study_of, submission_of_rows
from tests.raters import rated_rows, set_raters


def part_of(**sites):
    return RatersPart(view_of(**sites))


def view_of(**sites):
    sent = {(name, "m"): submission_of_rows(rows, decisions="none") for name, rows in sites.items()}
    study = study_of(sites["a"], decisions="none")
    return PooledView("m", federation_of(sent, study), study)


def poor_in_one_region(row, number):
    if row["region"] == "ET":
        set_raters(
            row, row["dice"] + 0.05 + number / 1000, [row["dice"], row["dice"] - number / 999]
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "answer", "words"),
    [
        ({"gap": -0.08}, "Yes", "over 0.1 in 0 of 12 patients; a rate of 26%"),
        ({"gap": -0.015}, "No gap seen", "one more patient with a gap of 0.1 would undo it"),
        ({"gap": 0.05}, "No", "further from them in whole tumour"),
        ({"gap": -0.08, "change": poor_in_one_region}, "No, for 1 of 3 regions", "in enhancing"),
        ({"gap": -0.08, "between": 0.3}, "Yes", "These raters agree poorly"),
        ({"rated": {0: 2, 1: 2}}, "Unclear", "No site could send figures of 10 patients"),
    ],
)
def test_the_card_of_one_site(settings, answer, words):
    finding = part_of(a=rated_rows(**settings)).finding
    assert finding.answer == answer
    assert words in finding.detail


def test_a_good_mean_hides_neither_a_poor_site_nor_a_withheld_one():
    few = rated_rows(rated={0: 2}, seed=2)
    part = part_of(a=rated_rows(gap=-0.15), b=rated_rows(gap=0.05, seed=1), few=few)
    assert part.finding.answer == part.tables[0].rows[0][-1][0] == "Not at every site"
    assert part.finding.detail.endswith("It is further from them at b.")
    assert part.notices == ["These figures lack few, where they could single out patients."]
    assert "as the mean of" not in part.finding.detail


def test_unlike_sites_with_repeat_scans_give_one_interval_a_figure_and_say_what_the_mean_is_of():
    twice = rated_rows(24, change=lambda row, n: row.update(patient=f"patient-{n // 2}"))
    view = view_of(a=twice, b=rated_rows(gap=0.1, seed=1))
    assert "In 24 patients, as the mean of all their scans, " in RatersPart(view).finding.detail
    rows = view.raters.query("site == 'all' and region == 'WT'").set_index("metric")
    first, gap, dice = (
        rows.loc["dice_with_rater1"],
        rows.loc["rater_delta"],
        view.score("WT", "dice"),
    )
    assert [first["low"], first["high"]] == pytest.approx(
        [dice["usual_low"], dice["usual_high"]], abs=2e-4
    )
    # Student's factor, for 11 to 22 degrees of freedom.
    assert 2.07 < (gap["high"] - gap["mean"]) / gap["se"] < 2.21
    assert (gap["wald_high"] - gap["mean"]) / gap["wald_se"] == pytest.approx(1.959964)
    line = f"WT & With the first & 24 & {first['mean']:.3f}"
    assert line in paper_files([view], [])["tables/raters.tex"].decode()
