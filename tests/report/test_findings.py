"""The first screen's words, at a site and across sites."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

from segrely.metrics.pooling.judging import judge_site
from segrely.report.common.findings import breaking, knowing, papers_answer
from segrely.report.common.view import PooledView, SiteView, Verdicts
from segrely.report.paper import paper_files
from segrely.report.pooled import page as across_sites
from segrely.report.site.page import render_report
from segrely.schemas.results.sections import Provenance
from tests.helpers import (
    federation_of,
    omit,
    results_of,
    score_rows,
    study_of,
    submission_of_rows,
    summarised,
)

CORRUPTIONS = ("bias-0.8", "blur-1.0")


def planted(fall, uncertainty, disagreement, cases=12, conditions=CORRUPTIONS[1:]):
    """Each effect may be a function of the row and the case's number."""

    def change(row, number):
        effects = [each(row, number) if callable(each) else each for each in (fall, uncertainty)]
        if row["condition"] != "clean":
            row["dice"] -= effects[0]
            row["uncertainty_near_prediction"] *= effects[1]
            row["disagreement_near_prediction"] *= disagreement

    return score_rows(cases, ["clean", *conditions], change)


def verdicts_of(rows):
    study = study_of(rows)
    return Verdicts(
        judge_site(submission_of_rows(rows, decisions="none"), study), "local", study.min_cases
    )


def first_screen(rows):
    found = verdicts_of(rows)
    return [*breaking(found), *knowing(found)]


def pooled_view(*cohorts):
    sent = {(f"site {n}", "m"): results_of(r, decisions="none") for n, r in enumerate(cohorts)}
    return PooledView("m", federation_of(sent, study_of(cohorts[0])), study_of(cohorts[0]))


@pytest.mark.parametrize(
    ("effects", "answers"),
    [
        ((0.05, 1.0, 1.3), ["Yes", "Yes", "None seen", "Yes"]),
        ((0.05, 1.3, 1.05), ["Yes", "None seen", "Yes", "Only slightly"]),
        ((0.005, 0.7, 1.0), ["Only slightly", "None seen", "Not tested", "Not tested"]),
        ((-0.05, 1.0, 1.0), ["None seen", "None seen", "Not tested", "Not tested"]),
        ((lambda _, n: 0.3 * (n == 0), 1, 1), ["Unclear", "Unclear", "Not tested", "Not tested"]),
        ((0.05, np.nan, np.nan), ["Yes", "Unclear", "Unclear", "Unclear"]),
        ((0.3, 2.0, 2.0, 4), ["Unclear"] * 4),
    ],
)
def test_findings_follow_the_data_and_pooling_one_site_says_the_same(effects, answers):
    own = first_screen(rows := planted(*effects))
    assert [finding.answer for finding in own] == answers
    pooled = pooled_view(rows).verdicts
    for ours, theirs in zip(own, [*breaking(pooled), *knowing(pooled)], strict=True):
        assert (ours.question, ours.answer) == (theirs.question, theirs.answer)
        assert theirs.detail.startswith(ours.detail)


def test_masks_alone_leave_the_signals_unmeasured():
    rows = planted(0.05, 1, 1)
    for row in rows:
        row |= {name: np.nan for name in row if name.endswith("near_prediction")}
    answers = [finding.answer for finding in first_screen(rows)]
    assert answers == ["Yes", "Unclear", "Not measured", "Not measured"]


def test_none_seen_comes_with_the_rate_that_is_not_ruled_out():
    summary = first_screen(planted(0, 1, 1))[0].detail
    assert "0 of 12 patients lost over 0.1" in summary
    assert "26% is not ruled out" in summary


@pytest.mark.parametrize(
    ("blurred", "answer"),
    [(lambda number: 1.0, "In part"), (lambda number: 0.4 + 1.3 * (number % 2), "Yes, for 1 of 2")],
)
def test_only_an_established_miss_makes_a_signal_notice_in_part(blurred, answer):
    def rise(row, number):
        return 1.5 if row["condition"] == "bias-0.8" else blurred(number)

    found = first_screen(planted(0.1, rise, 1.5, conditions=CORRUPTIONS))
    assert [finding.answer for finding in found[2:]] == [answer, "Yes"]
    assert ("no rise of 10% in uncertainty is established" in found[1].detail) == (
        answer != "In part"
    )


def test_the_leaderboards_undefined_dice_hides_no_invented_region():
    def change(row, number):
        row["dice"] = 0.8
        if row["region"] == "ET" and number < 18:
            row["dice"] = 0.0 if row["condition"] != "clean" and number < 12 else np.nan
            row["status"] = "ref_empty" if row["dice"] == 0 else "both_empty"

    rows = score_rows(24, change=change)
    found = summarised(rows).change.query("region == 'ET' and metric == 'dice'").iloc[0]
    assert (found["n"], found["mean"]) == (18, pytest.approx(-12 / 18))
    assert first_screen(rows)[0].answer == "Yes"


def test_every_draw_is_counted():
    def fall(row, number):
        return 0.1 * (row["condition"] != "bias-0.8")

    rows = planted(fall, 1, 1, conditions=["bias-0.8", "bias-0.8-draw2", "bias-0.8-draw3"])
    assert "under 2 of 3 corruptions." in first_screen(rows)[0].detail


def test_the_papers_question_names_its_predictors():
    def change(row, number):
        if row["condition"] != "clean":
            row["dice"] -= 0.1
            row["disagreement"] *= 1.5

    said = papers_answer(verdicts_of(score_rows(change=change)))
    assert re.search(
        "single model's uncertainty did not rise.*ensemble's disagreement clearly rose", said
    )


@pytest.mark.parametrize(
    ("patients", "is_advised"), [(6, False), (8, False), (9, True), (10, True)]
)
def test_no_page_advises_a_calibration_that_would_be_refused(patients, is_advised):
    rows = planted(0.05, 1, 1, patients)
    study = study_of(rows)
    judgement = judge_site(submission_of_rows(rows), study)
    page = render_report(summarised(rows), Provenance(study, None, False), judgement, [], "")
    text = BeautifulSoup(page["report.html"], "html.parser").get_text()
    assert bool(re.search("segrely (calibrate|flag)", text)) == is_advised
    steps = " ".join(across_sites.next_steps(pooled_view(rows)).steps)
    # A smaller site withholds its size.
    assert ("segrely calibrate" in steps, "at least 10" in steps) == (patients > 9, patients <= 9)


@pytest.mark.parametrize(
    ("condition", "version", "is_said"),
    [("bias-0.8", 1, True), ("bias-0.8", 2, False), ("blur-1.0", 1, False)],
)
def test_the_first_screen_says_where_all_cases_met_one_pattern(condition, version, is_said):
    rows, settings = planted(0.1, 1, 1, conditions=[condition]), {"corruptions_version": version}
    study, sent = study_of(rows, **settings), ""
    judgement = judge_site(submission_of_rows(rows, **settings), study)
    page = render_report(summarised(rows), Provenance(study, None, False), judgement, [], sent)
    assert (b"one random pattern" in page["report.html"].partition(b"</header>")[0]) == is_said


def test_a_corruption_without_any_mask_stays_in_the_papers_table_at_its_worst():
    rows = planted(0, 1, 1, conditions=CORRUPTIONS)
    for row in (row for row in rows if row["condition"] == "blur-1.0"):
        omit(row)
    assert "lost over" not in first_screen(rows)[0].detail
    for view in (
        SiteView(summarised(rows), Provenance(study_of(rows), None, False)),
        pooled_view(rows),
    ):
        files = paper_files([view], [])
        table = pd.read_csv(io.BytesIO(files["tables/corruptions.csv"]))
        assert set(table.query("condition == 'blur-1.0'")["dice_change_worst_case"]) == {-1}
        assert b"at worst $-$1.000" in files["tables/corruptions.tex"]


def test_the_federations_advice_names_the_sites_that_can_follow_it():
    lacking = planted(0, 1, 1)
    for row in lacking[:2]:
        omit(row)
    view = pooled_view(planted(0, 1, 1, 6), planted(0, 1, 1, 10), lacking)
    assert across_sites.next_steps(view).steps[:3] == [
        "Have site 2 run the model again.",
        "Have site 1 run segrely calibrate on their own results. With under 20 patients, as at "
        "site 1, expect wide ranges.",
        "Ask site 0 to label at least 10 patients in all.",
    ]
    steps = across_sites.next_steps(pooled_view(planted(0, 1, 1, 20))).steps
    assert steps[0] == "Have each site run segrely calibrate on their own results."


@pytest.mark.parametrize(("size", "is_explained"), [(0.022, True), (0.005, False)])
def test_an_unclear_answer_beside_an_interval_without_zero_gives_the_reason(size, is_explained):
    def under_blur(effect, otherwise):
        return lambda row, n: effect(n) if row["condition"] == "blur-1.0" else otherwise(n)

    def swing(number):
        return 0.03 * (-1) ** number

    fall = under_blur(lambda n: size + swing(n), swing)
    rise = under_blur(lambda n: 1 + 6 * (size + swing(n)), lambda n: 1)
    for effects, card in (((fall, 1), 0), ((under_blur(lambda n: 0.2, swing), rise), 2)):
        finding = first_screen(planted(*effects, 1, conditions=CORRUPTIONS))[card]
        assert finding.answer == "Unclear"
        assert ("corrected for several tests" in finding.detail) == is_explained


@pytest.mark.parametrize("has_maps", [True, False])
def test_a_site_whose_own_scans_fail_is_named_and_earns_confidence_no_yes(has_maps):
    sound, poor = planted(0.1, 1.5, 1.5), planted(0.1, 1.5, 1.5)
    for row in poor:
        row["dice"] -= 0.3
        row["uncertainty_near_prediction"] *= 0.6 if has_maps else np.nan
    view = pooled_view(sound, poor)
    silence, confidence = breaking(view.verdicts)[1], knowing(view.verdicts)[0]
    expected = ("Yes", "In part") if has_maps else ("Unclear", "Unclear")
    assert (silence.answer, confidence.answer) == expected
    assert "site 1" in silence.detail
    assert across_sites.next_steps(view).answer == "Look at the failures"


def test_a_rare_region_leaves_the_pooled_report_its_headline():
    def plant(row, number):
        row["dice"] = np.nan if row["region"] == "ET" and number else 0.9

    assert across_sites.accuracy(pooled_view(score_rows(change=plant))).answer == "Dice 0.90"
