"""The pages that show a file to be sent, against that file and its schema."""

import hashlib
import re

import pytest
import yaml
from bs4 import BeautifulSoup

from segrely.core.task.descriptions import task_of
from segrely.metrics.summaries.paired import ABLATION_METRICS, PAIRED_METRICS
from segrely.report.common.view import SiteView
from segrely.report.site import disclosure as keys
from segrely.report.site.disclosure import privacy_page
from segrely.schemas.documents import schema_of
from segrely.schemas.results.sections import COMPARISON_SECTIONS, Provenance, results_text
from segrely.schemas.results.submission import TABLES, curves_table
from tests.helpers import omit, score_rows, study_of, submission_of_rows, summarised

CURVES = curves_table({"WT": {"outer": None}}, "mm")


def paths_in(schema):
    for key, inner in schema.get("properties", {}).items():
        yield key
        yield from (f"{key}.{path}" for path in paths_in(inner))


def test_every_key_of_the_schemas_has_its_meaning():
    of_tables = {f"{name}.{key}" for name in keys.SUBMISSION_TABLES for key in keys.TABLE_KEYS}
    assert set(paths_in(schema_of("submission"))) - of_tables == {
        *(*keys.SUBMISSION_HASHES, *keys.SUBMISSION_KEYS, *keys.SUBMISSION_TABLES)
    }
    assert set(paths_in(schema_of("comparison"))) == {
        *(*keys.COMPARISON_HASHES, *keys.COMPARISON_KEYS)
    }


def test_every_column_and_score_that_can_leave_has_its_meaning():
    words = {*PAIRED_METRICS, *ABLATION_METRICS, *CURVES["columns"].split(","), "reason"}
    words |= set(COMPARISON_SECTIONS["differences"].fields)
    for table in TABLES.values():
        words |= {*table.keys, *table.fields, *table.only.get("metric", ())}
    assert words == {*keys.LEVELS, *keys.SCORES, *keys.FIGURES}


def page_of(rows, further=None, **settings):
    text = results_text(submission_of_rows(rows, **settings) | (further or {}), "submission")
    view = SiteView(
        summarised(rows, **settings), Provenance(study_of(rows, **settings), None, False)
    )
    return BeautifulSoup(privacy_page(view, text), "html.parser"), text


def many_labels():
    names = [f"Organ <{number}>" for number in range(5)]
    task = task_of({"channels": ["CT"], "labels": {n: at + 1 for at, n in enumerate(names)}}, "")
    rows = [row for row in score_rows(conditions=["clean"]) if row["region"] == "WT"]
    return [row | {"region": name} for row in rows for name in names], {"task": task}


def without_one_mask(row, number):
    if number == 0:
        omit(row)


SITES = {
    "usual": lambda: (score_rows(), {}),
    "withheld": lambda: (score_rows(4), {"calibration_curves": True}),
    "curves": lambda: (score_rows(), {"further": {"curves": CURVES}, "calibration_curves": True}),
    "few": lambda: (score_rows(4, change=without_one_mask), {"min_cases": 2, "groups": ("GE 3T",)}),
    "labels": many_labels,
}
NOTICES = {
    "Every score is withheld": {"withheld"},
    "not differential privacy": SITES.keys() - {"withheld"},
    "The end of a curve": {"curves"},
    "may rest on only 2 patients": {"few"},
    "Some masks are missing": {"few"},
    "can leave: GE 3T": {"few"},
    "leave as they were typed": {"labels"},
}


@pytest.mark.parametrize("site", SITES)
def test_the_privacy_page_explains_and_shows_this_file_and_no_other(site):
    rows, settings = SITES[site]()
    page, text = page_of(rows, **settings)
    assert page.pre.get_text() == text
    assert page.find(id="sha256").string == hashlib.sha256(text.encode()).hexdigest()
    page.pre.decompose()
    explained = {term.get_text().rpartition(".")[2] for term in page.find_all("dt")}
    columns = {w for line in re.findall("columns: (.*)", text) for w in re.split("[,.]", line)}
    held = columns | set(re.findall(r"^ *(\w+):(?: |$)", text, re.MULTILINE))
    assert held <= explained <= set(re.findall(r"\w+", text))
    assert {term.get_text() for term in page.find_all("dt")} >= yaml.safe_load(text).keys()
    said = " ".join(page.body.get_text().split())
    assert {words for words in NOTICES if words in said} == {
        words for words, sites in NOTICES.items() if site in sites
    }
    # The other two are where settings are typed.
    files = set(re.findall(r"\w+\.(?:yaml|csv|html|json)", said))
    assert files - {"site.yaml", "dataset.json"} == {"submission.yaml"}
