"""The reports and the viewer in a browser, and the tables in LaTeX. Run `scripts/check-pages`."""

import csv
import re
import subprocess

import numpy as np
import pytest

from segrely import app
from segrely.schemas.results.sections import results_text
from tests.helpers import drawing_figures, results_of, score_rows
from tests.report.browsing import opened, settled
from tests.report.phantom_site import write_site

pytestmark = pytest.mark.browser

ODD_SITES = ["a_b & 50%", "[x] $y^2$ \\input{z} #~", "<b>Zürich 北京</b>"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return write_site(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    """Two models at three sites with odd names."""
    folder, rows = tmp_path_factory.mktemp("pooled"), [["file", "site", "model"]]
    for number, name in enumerate(ODD_SITES):
        for model, fall in (("good_1", 0.0), ("frail & co", 0.2)):

            def change(row, _, fall=fall):
                row["dice"] -= fall * (1 + (row["condition"] != "clean")) / 2

            document = results_of(score_rows(seed=number, change=change), [number])
            path = folder / f"{len(rows)}.yaml"
            path.write_text(results_text(document, "results"))
            rows.append([path.name, name, model])
    with (folder / "manifest.csv").open("w", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    with drawing_figures():
        return app.pool([], manifest=folder / "manifest.csv", out=folder / "out")


def shown_rows(page, caption):
    rows = page.get_by_role("region", name=caption).locator("tbody tr:visible").all_inner_texts()
    return {cells[0]: cells[1:] for cells in (row.split("\t") for row in rows)}


def assert_opens_with_answers(page):
    cards = page.locator(".finding:visible")
    assert cards.count() == 4
    assert (
        max(card.bounding_box()["y"] + card.bounding_box()["height"] for card in cards.all()) < 768
    )
    assert 3 <= page.locator("table:visible").count() <= 10
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    captions = " ".join(page.locator("figcaption:visible").all_inner_texts())
    numbers = [int(number) for number in re.findall(r"Figure (\d+)\.", captions)]
    assert numbers == list(range(1, max(len(numbers), 5) + 1))
    assert page.evaluate("document.documentElement.scrollWidth") <= 1366


def test_the_report_shows_what_the_reader_picks(site):
    with (site / "res/local/cases.csv").open() as file:
        rows = list(csv.DictReader(file))
    condition = next(row["condition"] for row in rows if row["condition"].startswith("bias"))
    chosen = {"predictor": "single", "region": "TC", "condition": condition}
    dice = np.mean([float(row["dice"]) for row in rows if chosen.items() <= row.items()])
    with opened(site / "res/local/report.html") as page:
        assert_opens_with_answers(page)
        assert len(shown_rows(page, "Accuracy by region")) == 4
        page.select_option("[name=predictor]", "single")
        page.select_option("[name=condition]", condition)
        page.focus("[name=region]")
        page.keyboard.press("ArrowDown")
        page.keyboard.press("ArrowDown")
        ((name, cells),) = shown_rows(page, "Accuracy by region").items()
        assert (name, cells[0][:5]) == ("Tumour core (TC)", f"{dice:.3f}")
        assert shown_rows(page, "Accuracy by condition")[condition][0][:5] == f"{dice:.3f}"
        page.get_by_role("link", name="the viewer").first.click()
        assert "patient images" in settled(page).inner_text("header")


def test_the_pooled_report_shows_one_model_at_a_time(pooled):
    with opened(pooled) as page:
        assert_opens_with_answers(page)
        good = float(shown_rows(page, "Accuracy by region")["All regions"][0][:5])
        assert "None seen" in page.inner_text("header")
        page.select_option("[name=model]", "frail & co")
        frail = float(shown_rows(page, "Accuracy by region")["All regions"][0][:5])
        assert good - frail == pytest.approx(0.1, abs=0.0011)
        assert "The worst is blurring (blur-1.0)" in page.inner_text("header")
        assert page.locator(".answer:visible").nth(1).inner_text() == "Under blurring"
        assert all(name in page.inner_text("body") for name in ODD_SITES)


def compiled(folder):
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
    log = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert log.returncode == 0, log.stdout
    assert "Overfull" not in log.stdout
    return subprocess.check_output(["pdftotext", "-layout", folder / "all.pdf", "-"], text=True)


def test_the_tables_compile(site, pooled):
    with (site / "res/local/tables/accuracy.csv").open() as file:
        dice = [float(row["dice"]) for row in csv.DictReader(file)]
    text = compiled(site / "res/local/tables")
    assert len(dice) == 6
    assert all(f"{value:.3f}" in text for value in dice)
    for folder, count in ((site / "res/local", "10"), (pooled.parent, "36")):
        for name in ("accuracy", "corruptions", "ensemble"):
            with (folder / f"tables/{name}.csv").open() as file:
                assert {row["patients"] for row in csv.DictReader(file)} == {count}
    with (pooled.parent / "tables/sites.csv").open() as file:
        assert {row["cases"] for row in csv.DictReader(file)} == {"12"}
    # LaTeX draws an underscore as a rule, which is no text.
    text = compiled(pooled.parent / "tables")
    assert re.search(r"a.b & 50%", text)
    assert "\\input{z} #" in text
