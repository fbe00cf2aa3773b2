"""A federation's page says only what is there and what is guaranteed, in the reader's words."""

import re
import runpy
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import yaml
from bs4 import BeautifulSoup

from segrely import app
from segrely.core.task.descriptions import task_of
from segrely.metrics.pooling.judging import judge_site
from segrely.report.audit.findings import findings_of
from segrely.report.audit.page import render_audit
from segrely.report.common import guarantees
from segrely.report.common.view import PooledView
from segrely.report.paper import paper_files
from segrely.report.pooled import page, tables
from segrely.report.pooled.figures import draw_figure
from segrely.report.site.page import render_report
from segrely.schemas.results.calibration import Calibration, Fitted, RegionCalibration
from segrely.schemas.results.sections import Provenance, results_text
from tests.app.deployment.test_audit import audit_of, case
from tests.helpers import federation_of, score_rows, study_of, submission_of_rows, summarised

TASK = task_of({"channels": ["MRI"], "labels": {"Anterior": 1}}, "test")
SETTINGS = {"task": TASK, "convention": "plain", "decisions": "none"}
STUDY_DESIGN = "Reliability analysis for BraTS-GoAT segmentation"
PREDICTORS = ("single", "ensemble", "ensemble_mirrored")


def rows_of(seed, cases=12, conditions=("clean", "blur-1.0"), predictors=("single",)):
    rows = score_rows(cases, conditions, seed=seed, predictors=predictors)
    return [r | {"region": "Anterior", "population": ""} for r in rows if r["region"] == "WT"]


@cache
def sent_by(seed, *arguments):
    return submission_of_rows(rows_of(seed, *arguments), [seed], **SETTINGS)


def view_of(sites, model="m"):
    study = study_of(rows_of(0), **SETTINGS)
    sent = {(site, model): sent_by(seed) for seed, site in enumerate(sites)}
    return PooledView(model, federation_of(sent, study), study)


def pooled_page(folder, *sent):
    files = [folder / f"site{number}.yaml" for number in range(len(sent))]
    for file, own in zip(files, sent, strict=True):
        file.write_text(results_text(own, "submission"))
    return BeautifulSoup(app.pool(files, out=folder / "pooled").read_text(), "html.parser")


def calibration_of(guarantee, sites, value=1.0):
    region = RegionCalibration(*[Fitted(20 * sites, sites, value)] * 5, None)
    head = (), "1", guarantee, 0.1, 20 * sites, sites, False, ("clean",), {}, "single", None
    return Calibration(*head, "log_odds", {"Anterior": region}, 0.7, {}, None, True)


def assert_plain_words(html):
    """No internal key outside the names of files, and no brain but in the sources of methods."""
    soup = BeautifulSoup(str(html), "html.parser")
    for hidden in soup(["script", "style"]):
        hidden.decompose()
    text = " ".join(soup.get_text(" ").split())
    assert re.findall(r"\b[a-z0-9]+(?:_[a-z0-9]+)+\b(?!\.(?:csv|yaml|json))", text) == []
    assert STUDY_DESIGN in text
    text = text.replace(STUDY_DESIGN, "").replace("QU-BraTS", "")
    assert re.findall(r"(?i)brats|brain|tumou?r", text) == []


@pytest.mark.slow
def test_a_pooled_page_of_another_organ_has_no_keys_and_no_brains(tmp_path):
    sent = (sent_by(seed, 12, ("clean", "blur-1.0"), PREDICTORS) for seed in range(2))
    assert_plain_words(found := pooled_page(tmp_path, *sent))
    assert "A new site" not in found.get_text()
    assert "mirrored ensemble" in (tmp_path / "pooled/tables/accuracy.tex").read_text()
    assert yaml.safe_load((tmp_path / "pooled/pooled.yaml").read_text())["submissions"]


@pytest.mark.slow
def test_nor_has_a_sites_page():
    rows = rows_of(0, predictors=PREDICTORS)
    study = study_of(rows, **SETTINGS)
    judged = judge_site(submission_of_rows(rows, **SETTINGS), study)
    found = render_report(
        summarised(rows, **SETTINGS), Provenance(study, None, False), judged, (), ""
    )
    assert_plain_words(found["report.html"].decode())


def test_an_audit_has_neither_and_claims_no_more_than_a_mixture_does():
    audit, mixture = audit_of([case(f"c{n}") for n in range(3)]), calibration_of("mixture", 2)
    study = study_of(rows_of(0, conditions=["clean"]), **SETTINGS)
    findings = findings_of(audit, mixture, ())
    found = render_audit(
        audit, findings, study, "single", mixture, (), (), skipped=(), synthetic=False
    ).decode()
    assert_plain_words(found)
    assert "nor for a hospital outside them" in found
    assert "They hold only if" not in found
    assert "calibration's own page" not in found


def test_a_page_of_withheld_scores_refers_to_none(tmp_path):
    found = pooled_page(tmp_path, sent_by(0, 4), sent_by(1, 5))
    assert not re.search(r"How to read it|sites\.csv|tables/|Medians", found.get_text())
    assert [each["id"] for each in found.select(".appendix details")] == ["overview", "method"]
    assert [each.string for each in found.select("#overview td")][:1] == ["2"]
    assert "0" not in [each.string for each in found.select("#overview td")]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_rows_and_columns_on_sites_stand_only_where_there_are_enough(count):
    view = view_of("abc"[:count])
    (plot,) = draw_figure(view, "1", "a-forest-dice")
    labels = [each.get_text() for each in plot.figure.axes[0].get_yticklabels()]
    assert labels[count:] == ["All cases", "A typical site", "A new site"][:count]
    assert ("random-effects" in plot.caption) == (count > 1)
    assert ("a new site is expected" in plot.caption) == (count > 2)
    assert ("A new site" in tables.heterogeneity_table(view).header) == (count > 2)


@pytest.mark.parametrize(
    ("guarantee", "sites", "value", "is_for_others"),
    [
        ("mixture", 1, 1.0, False),
        ("mixture", 2, 1.0, False),
        ("mixture", 25, 1.0, False),
        ("new_site", 2, None, False),
        ("new_site", 19, 1.0, True),
    ],
)
def test_a_calibration_is_offered_only_to_whom_it_promises(guarantee, sites, value, is_for_others):
    calibration = calibration_of(guarantee, sites, value)
    steps = " ".join(page.next_steps(view_of("ab"), calibration).steps)
    assert "Have each site run segrely calibrate" in steps
    assert ("Offer the shared" in steps, "promises them nothing" not in steps) == (
        is_for_others,
    ) * 2
    for said in (steps, " ".join(guarantees.statements(calibration))):
        assert ("needs at least 9 sites, or 19 for useful masks" not in said) == is_for_others
    assert guarantees.way_to_new_sites(replace(calibration, guarantee="site")) == ""


NAMES = [f"Department of Radiology, {city} $x^$ \\ hippocampus cohort of 2024" for city in "AB"]
NAMES += ["北京协和医院" * 5]


@pytest.mark.parametrize("name", ["a-forest-dice", "c-sites-by-condition"])
def test_long_names_are_cut_in_a_figure_and_can_still_be_told_apart(name):
    (plot,) = draw_figure(view_of(NAMES), "1", name)
    labels = [each.get_text() for each in plot.figure.axes[0].get_yticklabels()][:3]
    spelled = dict(re.findall(r"Site (\[\d\]) is (.*?)\.(?= Site|$)", plot.caption))
    assert sorted(spelled[label[:3]] for label in labels) == NAMES
    assert all(len(label) <= (24 if "北" in label else 46) for label in labels)


def test_a_long_name_is_wrapped_whole_in_latex_and_a_row_stays_on_one_page():
    views = [view_of("ab", "x" * 128), *(view_of("ab", f"model {n}") for n in range(12))]
    pages = paper_files(views, [])["tables/accuracy.tex"].decode().split("\\midrule\n")[1:]
    firsts = [[line.split(" & ")[0] for line in own.splitlines() if "&" in line] for own in pages]
    assert "".join(firsts[0]).startswith("x" * 128 + "model 0")
    assert max(map(len, firsts[0])) <= 20
    assert firsts[1][0] == "model 11"


def test_each_panel_of_the_heat_map_has_its_scale():
    (plot,) = draw_figure(view_of(["Lyon", "Oslo"]), "", "c-sites-by-condition")
    images = [image for axes in plot.figure.axes for image in axes.images]
    assert len(images) == 2
    assert all(image.colorbar for image in images)


def test_an_unjudged_fall_says_whether_it_is_between_sites_or_under_a_corruption():
    falls = [{"site": "a", "condition": "clean"}, {"site": "b", "condition": "blur-1.0"}]
    assert tables.unjudged_places(falls) == (
        "on the clean scans of a, against the other sites; nor at b under blur-1.0"
    )


def test_a_bounded_interval_from_moments_nearly_keeps_its_coverage_at_the_worst_rate_of_failure():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/simulate_coverage.py"))
    assert min(script["at_worst"](size, 0.82)[0] for size in (11, 20, 60)) > 0.94
