"""A study that climbs: what it sends, and what its report says at a site and pooled."""

import json
import math
from functools import cache

import pandas as pd
import pytest
import yaml
from bs4 import BeautifulSoup
from matplotlib.collections import PatchCollection
from matplotlib.colors import same_color

from segrely import app
from segrely.core.task.descriptions import task_of
from segrely.metrics.pooling.judging import judge_site
from segrely.report.common import findings
from segrely.report.common.drawing import RED
from segrely.report.common.limits import LimitsView
from segrely.report.common.limits_figure import limits_figure
from segrely.report.common.view import PooledView, Verdicts
from segrely.report.paper import paper_files
from segrely.schemas.results.metrics import JUDGED_SIGNALS
from segrely.schemas.results.sections import results_text
from tests.helpers import (
    drawing_figures,
    federation_of,
    omit,
    results_of,
    score_rows,
    sections_of,
    study_of,
    submission_of_rows,
)
from tests.metrics.disclosure.test_what_leaves import fullest
from tests.report.photo_sites import write_cohort, write_results

TASK = task_of({"channels": ["MRI"], "labels": {"WT": 1}}, "test")
SETTINGS = {"task": TASK, "convention": "plain", "decisions": "none"}
BLUR = ("blur-0.5", "blur-1.0", "blur-2.0", "blur-4.0", "blur-8.0")
BLIND = {"falls": (0, 0.02, 0.1, 0.3, 0.5), "rises": (0, 0, 0, 0, 0.5)}
SOUND = {"falls": (0,) * 5, "rises": (0,) * 5}


def rows_of(falls, rises, seed=0, cases=12, conditions=BLUR, lacks=False):
    def plant(row, number):
        row["population"], row["dice"] = "", 0.8 + row["dice"] / 10
        if row["condition"] != "clean":
            at = conditions.index(row["condition"])
            row["dice"] -= falls[at]
            row["uncertainty_near_prediction"] *= 1 + rises[at]
            row["disagreement_near_prediction"] *= 2
            if lacks and number == at == 0:
                omit(row)

    rows = score_rows(cases, ["clean", *conditions], plant, seed, ["ensemble"])
    return [row for row in rows if row["region"] == "WT"]


STUDY = study_of(rows_of(**BLIND), **SETTINGS)


@cache
def sent(**planted):
    return submission_of_rows(rows_of(**planted), [planted.get("seed", 0)], **SETTINGS)


@cache
def at_site(**planted):
    study = study_of(rows_of(**planted), **SETTINGS)
    return Verdicts(judge_site(sent(**planted), study), "local", 10)


def cards(verdicts):
    found = (*findings.breaking(verdicts), *findings.knowing(verdicts))
    return {each.question: each for each in found}


def test_the_first_screen_gives_the_breaking_point_and_the_blind_range():
    found = cards(at_site(**BLIND))
    assert "Did accuracy fall?" not in found
    assert "blur at 1.38 (" in found["Did Dice fall by 0.05?"].detail
    blind = found["Is there a blind range?"]
    assert blind.answer == "Yes, for uncertainty"
    assert "uncertainty gives no warning, under blur from 2 to 4." in blind.detail
    assert "either Dice held within 0.05 or disagreement warned" in blind.detail


def test_the_figure_is_red_from_the_first_blind_level_to_the_last():
    (axes,) = limits_figure(at_site(**BLIND))[2].axes
    boxes = [each for each in axes.collections if isinstance(each, PatchCollection)]
    red = [
        path.get_extents().intervalx.mean()
        for each in boxes
        for path, colour in zip(each.get_paths(), each.get_facecolors(), strict=True)
        if same_color(colour, RED)
    ]
    assert sorted(red) == pytest.approx([2, 2.5, 3])
    (diamond,) = (line for line in axes.lines if line.get_marker() == "D")
    assert diamond.get_xdata() == pytest.approx([1.38], abs=0.02)


@pytest.mark.parametrize(
    ("planted", "answer", "words"),
    [
        (SOUND, "None seen", "Dice holds to the last level of blur (8)."),
        (SOUND | {"falls": (0.2,) * 5}, "Yes", "blur already at the first level, 0.5."),
        (SOUND | {"falls": (0, 0, 0, 0, 0.0503)}, "Unclear", "not established under blur."),
        (BLIND | {"lacks": True}, "Yes", "at the latest. Masks are missing"),
    ],
)
def test_the_ends_of_a_ladder_are_said_as_they_are(planted, answer, words):
    verdicts = at_site(**planted)
    card = cards(verdicts)["Did Dice fall by 0.05?"]
    assert (card.answer, words in card.detail) == (answer, True), card.detail
    assert limits_figure(verdicts)


def test_a_short_ladder_gets_a_table_and_leaves_the_first_screen_alone():
    verdicts = at_site(**BLIND, conditions=BLUR[:3])
    assert LimitsView(verdicts).rows()[0]["blind_from"] == 2
    assert (len(cards(verdicts)), limits_figure(verdicts)) == (4, None)


def test_a_site_that_withholds_all_has_no_limits_to_show():
    verdicts = at_site(**BLIND, cases=6)
    assert (len(cards(verdicts)), limits_figure(verdicts)) == (4, None)
    assert set(verdicts.judgement.limits.table["reason"]) == {"too_few_patients"}


def test_masks_alone_have_a_breaking_point_and_no_blind_range():
    rows = [row | dict.fromkeys(JUDGED_SIGNALS.values(), math.nan) for row in rows_of(**BLIND)]
    verdicts = Verdicts(judge_site(submission_of_rows(rows, **SETTINGS), STUDY), "local", 10)
    assert "blur at 1.38 (" in cards(verdicts)["Did Dice fall by 0.05?"].detail
    assert "Is there a blind range?" not in cards(verdicts)
    assert "Red" not in limits_figure(verdicts)[0]


def test_one_site_pools_to_its_own_limits_from_either_file():
    own = at_site(**BLIND).judgement.limits.table.loc[:, "ladder":]
    for document in (sent(**BLIND), results_of(rows_of(**BLIND), **SETTINGS)):
        view = PooledView("m", federation_of({("A", "m"): document}, STUDY), STUDY)
        for _, rows in view.verdicts.judgement.limits.table.groupby("site"):
            pd.testing.assert_frame_equal(rows[own.columns].reset_index(drop=True), own)


@pytest.mark.slow
def test_the_pooled_report_names_the_frail_site(tmp_path):
    sites = {"A": sent(**SOUND, seed=1), "B": sent(**SOUND, seed=2), "$frail$": sent(**BLIND)}
    sites["small"] = sent(**BLIND, seed=3, cases=6)
    for name, document in sites.items():
        (tmp_path / f"{name}.yaml").write_text(results_text(document, "submission"))
    with drawing_figures():
        report = app.pool([tmp_path / f"{name}.yaml" for name in sites], out=tmp_path / "pooled")
    page = BeautifulSoup(report.read_text(), "html.parser")
    assert page.find("summary", string="Accuracy by condition").parent.table
    opening = page.header.get_text()
    assert "It clearly breaks sooner at $frail$, under blur." in opening
    assert "from 2 to 4. That is established at $frail$." in opening
    assert "1limits-breaking-points.pdf" in report.read_text()
    table = pd.read_csv(report.with_name("limits.csv")).query("signal == 'uncertainty'")
    assert table["site"].tolist() == [*sites, "all"]
    assert table["broken_at"].fillna(0).tolist() == [0, 0, 2, 0, 2]
    assert table["reason"].fillna("").tolist() == ["", "", "", "too_few_patients", ""]


def test_the_largest_submission_of_limits_fits_medperf():
    submission = fullest("limits")
    # It leaves the room that factors and raters may take beside the standard study.
    assert len(yaml.dump(submission).splitlines()) + 7 <= 550
    assert len(json.dumps(submission)) <= 60_000
    sent = sections_of(submission)
    for predictor in ("single", "ensemble"):
        assert list(sent["scores"][predictor]) == ["clean"]
        assert len(sent["scores_all_regions"][predictor]) == 28
        assert [list(own) for own in sent["change"][predictor].values()] == [["all"]] * 27


@pytest.mark.slow
def test_photographs_climb_until_their_masks_vanish(tmp_path):
    results = write_results(write_cohort(tmp_path / "raw", 10, 1), tmp_path, "limits")
    table = pd.read_csv(results / "local/limits.csv").query("signal == 'uncertainty'")
    blur = table.set_index("ladder").loc["blur"]
    assert (blur["breaks"], blur["break_found"]) == ("yes", "at_first_level")
    page = (results / "local/report.html").read_text()
    assert "limits-breaking-points.pdf" in page
    assert "σ in voxels" not in page


def test_a_paper_gets_the_breaking_points_and_greek_symbols():
    view = PooledView("m", federation_of({("a", "m"): sent(**BLIND)}, STUDY), STUDY)
    files = paper_files([view], ["σ in voxels, γ, Δ and λ, in Αθήνα"], verdicts=[view.verdicts])
    symbols = rb"$\sigma$ in voxels, $\gamma$, $\Delta$ and $\lambda$, in Athina"
    assert files["tables/methods.tex"].strip() == symbols
    assert b"Blur & Yes & at 1.38 &" in files["tables/limits.tex"]
    assert b"break_level" in files["tables/limits.csv"]
    assert rb"\input{limits}" in files["tables/all.tex"]
