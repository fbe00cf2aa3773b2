"""A case that `convert` stopped stays in sight until it is converted."""

import json
import shutil

import numpy as np
import pytest
from bs4 import BeautifulSoup

from segrely import app
from segrely.app.conversion.folders import CohortFolder
from segrely.schemas.cohort.conversion import StoppedCase, read_conversion, read_stopped
from tests.app.conversion import hospital
from tests.app.conversion.conftest import CASE
from tests.helpers import DEMO_ENSEMBLE

OTHER = "P4220-0002_visit1"


def listed_in(path):
    page = BeautifulSoup(path.read_text(), "html.parser")
    return dict(item.get_text().split(": ", 1) for item in page.select("#stopped li"))


@pytest.fixture
def after_two_exports(convert, site):
    """The first has one patient, with a T2 alone. The second lacks that patient."""
    folder = site / "first" / hospital.MARKER
    hospital.write_series(
        folder, np.ones((2, 2, 12)), hospital.FLIP, patient="B", **hospital.TAGS["t2w"]
    )
    assert convert(source="first")[0] == 2
    code, out, _ = convert()
    assert (code, f"Still stopped, from an earlier run: {OTHER}." in out) == (0, True)
    return site / "raw"


def test_it_outlives_a_run_on_another_export_until_its_row_is_deleted(after_two_exports, convert):
    raw = after_two_exports
    assert listed_in(raw / "review.html").keys() == {OTHER}
    assert listed_in(raw / "review.html")[OTHER].endswith("and FLAIR (t2f) are missing.")
    assert hospital.marked_files(raw) == []
    (raw / "stopped.csv").write_text("case;patient;cause;series\n")
    assert convert()[0] == 0
    assert (listed_in(raw / "review.html"), (raw / "stopped.csv").exists()) == ({}, False)


def test_it_goes_once_it_is_converted_or_joined_to_another_case(site):
    raw, visit = site / "raw", "P4220-0001_visit2"
    code = read_conversion(raw / CASE).scans["t2f"].series
    shutil.move(raw / CASE, site / CASE)
    stopped = [StoppedCase(CASE, "", "a"), StoppedCase(visit, "", "b", (code,))]
    CohortFolder(raw).describe([*stopped, StoppedCase(OTHER, "", "c", ("s0",))], "")
    assert listed_in(raw / "review.html") == {CASE: "a", visit: "b", OTHER: "c"}
    shutil.move(site / CASE, raw / CASE)
    assert [each.case for each in read_stopped(raw)] == [visit, OTHER]
    CohortFolder(raw).describe([], "")
    assert listed_in(raw / "review.html") == {OTHER: "c"}


@pytest.mark.slow
def test_the_audit_names_and_counts_it(after_two_exports, site):
    raw, out = after_two_exports, site / "audit"
    page = app.audit(raw, models=DEMO_ENSEMBLE, study="clean", out=out, workers=1)
    assert listed_in(page) == listed_in(raw / "review.html") != {}
    verdict = json.loads((out / "verdict.json").read_text())
    assert (verdict["cases"], verdict["stopped"]) == (1, [OTHER])
    assert f"lacks 1 case of 1 patient, which `convert` stopped: {OTHER}." in verdict["verdict"]
    assert hospital.marked_files(out) == []
