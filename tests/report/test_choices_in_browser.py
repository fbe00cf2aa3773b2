"""The reader's choices in a browser: the address, the CSV files, a phone and paper."""

import itertools
import re
import subprocess
from types import SimpleNamespace

import pandas as pd
import pytest

from segrely import app
from segrely.prep.phantoms import write_phantoms
from tests.helpers import DEMO_ENSEMBLE, drawing_figures
from tests.report.browsing import opened

pytestmark = pytest.mark.browser

GROUPS = ("Siemens 3T", "GE 1.5T")
PHONE, PAPER = {"width": 390, "height": 844}, {"width": 688, "height": 1000}
UNFOLD = "document.querySelectorAll('details').forEach(each => each.open = true)"
# Each table in view by its caption, as the first line of each cell by row and column.
TABLES = """() => Object.fromEntries([...document.querySelectorAll("table")]
  .filter((table) => table.checkVisibility())
  .map((table) => [table.caption.innerText, Object.fromEntries([...table.tBodies[0].rows]
    .filter((row) => !row.hidden)
    .map((row) => [row.cells[0].firstChild.textContent, Object.fromEntries([...row.cells].map(
      (cell, at) => [table.rows[0].cells[at].textContent, cell.firstChild?.textContent]))]))]))"""
PAST_THE_EDGE = """(among) => [...document.querySelectorAll(among)]
  .filter((each) => each.checkVisibility() && (each.getBoundingClientRect().right > innerWidth + 1
    || matchMedia("print").matches && each.scrollHeight > each.clientHeight + 2))
  .map((each) => each.textContent.slice(0, 80))"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """An ensemble and one network at one site, compared and pooled."""
    root = tmp_path_factory.mktemp("choices")
    write_phantoms(root / "raw", 10, seed=4, spacing_mm=4.0)
    cases = sorted(path.name for path in (root / "raw").iterdir() if path.is_dir())
    groups = [*GROUPS * 4, *map(str.lower, GROUPS)]
    pd.DataFrame({"case": cases, "group": groups}).to_csv(root / "raw/cohort.csv", index=False)
    models = {"three": DEMO_ENSEMBLE, "one": max(DEMO_ENSEMBLE.iterdir())}
    files = [f"{name}/submission.yaml" for name in models]
    manifest = pd.DataFrame({"file": files, "site": "here", "model": list(models)})
    manifest.to_csv(root / "manifest.csv", index=False)
    with drawing_figures():
        for name, model in models.items():
            app.study(root / "raw", models=model, out=root / name, study="quick", workers=1)
        app.compare([root / name for name in models], out=root / "compared")
        pooled = app.pool([], manifest=root / "manifest.csv", out=root / "pooled")
        app.calibrate(root / "three", out=root / "calibrated")
        app.audit(root / "raw", models=models["one"], out=root / "audit", study="quick", workers=1)
    return SimpleNamespace(
        root=root,
        site=root / "three/local/report.html",
        privacy=root / "three/local/privacy.html",
        pooled=pooled,
        comparison=next((root / "compared/local").glob("*.html")),
        calibration=next((root / "calibrated").rglob("*.html")),
        audit=next(path for path in (root / "audit").glob("*.html") if path.stem != "viewer"),
    )


def pick(page, **choices):
    for name, value in choices.items():
        page.select_option(f"[name={name}]", value)


def state(page):
    """All that a reader sees of the choices."""
    page.wait_for_timeout(100)  # A section tells that it was unfolded in a later task.
    values = page.eval_on_selector_all("select", "all => all.map(each => each.value)")
    return values, page.inner_text("body")


def printed(value, places=3, unit="", sign=""):
    return f"{value:{sign}.{places}f}{unit}".replace("-", "−")


def words_of(page, name):
    return dict(
        page.eval_on_selector_all(f"[name={name}] option", "a => a.map(o => [o.value, o.text])")
    )


@pytest.mark.parametrize("name", ["site", "pooled", "comparison"])
def test_back_forward_reload_and_a_copied_address_agree(made, name):
    with opened(getattr(made, name)) as page:
        steps = [lambda: page.locator("summary").last.click()]
        if name != "comparison":
            last = list(words_of(page, "condition"))[-1]
            steps += [
                lambda: pick(page, region="ET"),
                lambda: pick(page, predictor="single"),
                lambda: page.locator("h3 a[href='#shift']:visible").click(),
                lambda: pick(page, condition=last),
                *[lambda: pick(page, model="one")] * (name == "pooled"),
            ]
        first, seen = state(page), []
        for step in steps:
            step()
            seen.append((state(page), page.url))
        assert len({first[1], *(shown[1] for shown, _ in seen)}) >= max(len(steps), 2)
        for move, expected in ((page.go_back, seen[-2::-1]), (page.go_forward, seen[1:])):
            for each in expected:
                move()
                assert (state(page), page.url) == each
        page.reload()
        assert state(page) == seen[-1][0]
        page.goto("about:blank")
        page.go_back()
        assert state(page) == seen[-1][0]
        for shown, address in seen:
            page.goto("about:blank")
            page.goto(address)
            assert state(page) == shown
        page.goto(getattr(made, name).as_uri() + "?region=none&model=__proto__&predictor=%")
        if name != "comparison":
            assert "region “none” and no predictor “%”" in page.inner_text("#unknown")
            page.eval_on_selector("#unknown", "notice => notice.remove()")
        assert state(page) == first


def test_a_link_to_a_folded_section_opens_it_until_the_reader_folds_it(made):
    with opened(made.site) as page:
        page.goto(made.site.as_uri() + "?region=TC#groups")
        rows = page.evaluate(TABLES)["Dice ↑, ensemble: clean"]
        assert {name: row["Cases"] for name, row in rows.items() if name.startswith("group")} == {
            f"group {name}": "5" for name in GROUPS
        }
        page.click("#groups > summary")
        folded = state(page)
        page.reload()
        assert state(page) == folded
        assert (folded[0][0], page.is_visible("#groups table")) == ("TC", False)


def test_every_choice_at_a_site_shows_the_figures_of_the_csv_files(made):
    keys = ["predictor", "condition", "region", "metric"]
    summary, change, rise = (
        pd.read_csv(made.site.with_name(f"{name}.csv")) for name in ("summary", "change", "rise")
    )
    mean = summary.query("subset == 'all'").set_index(keys)["mean"]
    change, rise = change.set_index(keys)["mean"], rise.set_index(keys)["percent"]
    with opened(made.site) as page:
        page.evaluate(UNFOLD)
        words = [words_of(page, name) for name in keys[:3]]
        for place in itertools.product(*words):
            pick(page, **dict(zip(keys, place, strict=False)))
            (predictor, condition, region), tables = place, page.evaluate(TABLES)
            who, _, where = (own[value] for own, value in zip(words, place, strict=True))
            scores = {
                name: printed(mean[*place, name.lower()]) for name in ("Dice", "ECE", "AUROC")
            }
            scope = "all regions" if region == "all" else region
            mean_of = "mean of the regions" if region == "all" else region
            accuracy = tables[f"Accuracy by condition: {who}, {where}"][condition]
            reliability = tables[f"Reliability by condition: {who}, {where}"][condition]
            detail = tables[f"{who} by condition: {mean_of}"][condition]
            by_region = tables[f"Accuracy by region: {who}, {condition}"][where]
            assert by_region["Dice"] == accuracy["Dice"] == scores["Dice"]
            assert (reliability["ECE"], reliability["AUROC"]) == (scores["ECE"], scores["AUROC"])
            assert f"Ensemble minus single model: {condition}" in tables
            assert f"{who} on clean scans: mean (median)" in tables
            if condition != "clean":
                fall = printed(change[*place, "dice"], sign="+")
                assert accuracy["Change in Dice"] == detail["Change in Dice"] == fall
                near = rise[*place, "uncertainty_near_prediction"]
                rises = tables[
                    f"Rise over clean scans, in and around the prediction alone: {scope}"
                ]
                column = f"{predictor.capitalize()} uncertainty"
                assert rises[condition][column] == printed(near, 1, "%", "+")
        losses = pd.read_csv(made.site.with_name("robustness.csv")).query("kind == 'all'")
        row = tables["Change in Dice, weighted over the severities: all regions"]["All kinds"]
        assert row["Ensemble"] == printed(-losses["mean"].iloc[0], sign="+")
        assert f"Dice {mean['ensemble', 'clean', 'all', 'dice']:.2f}" in page.inner_text("header")


def test_every_choice_of_the_pooled_page_shows_the_figures_of_the_csv_files(made):
    scores, changes = (
        pd.read_csv(made.pooled.parent / f"tables/{name}.csv")
        for name in ("accuracy", "corruptions")
    )
    assert len(scores) == 9
    with opened(made.pooled) as page:
        page.evaluate(UNFOLD)
        who, where = words_of(page, "predictor"), words_of(page, "region")
        for row in scores.itertuples():
            pick(page, model=row.model, predictor=row.predictor, region=row.region)
            tables, named = page.evaluate(TABLES), f"{row.model}, {who[row.predictor]}"
            shown = tables[f"Accuracy by region: {named}, clean"][where[row.region]]
            assert (shown["Dice"], shown["HD95, mm"]) == (printed(row.dice), printed(row.hd95, 1))
            of_all = ("Ranking", "Each model")
            captions = [*tables, *page.locator("figcaption:visible").all_inner_texts()]
            unnamed = [each for each in captions if not re.search(rf"\b{row.model}[:,]", each)]
            assert [each for each in unnamed if not each.startswith(of_all)] == []
        for row in changes.itertuples():
            pick(page, model=row.model, predictor=row.predictor, region="all")
            pick(page, condition=row.condition)
            tables, named = page.evaluate(TABLES), f"{row.model}, {who[row.predictor]}"
            shown = tables[f"Accuracy by condition: {named}, All regions"][row.condition]
            assert shown["Change in Dice"] == printed(row.dice_change, sign="+")
            by_region = tables[f"Accuracy by region: {named}, {row.condition}"]
            assert by_region["All regions"]["Dice"] == shown["Dice"]


def test_a_model_of_one_network_leaves_the_ensemble_its_predictor(made):
    with opened(made.pooled) as page:
        for model, predictor in (("one", "single"), ("three", "ensemble")) * 2:
            pick(page, model=model)
            assert page.input_value("[name=predictor]") == predictor
        pick(page, predictor="single")
        pick(page, predictor="ensemble", model="one")
        assert "Accuracy by region: one, Single model, clean" in page.evaluate(TABLES)
        pick(page, model="three")
        assert "Accuracy by region: three, Ensemble, clean" in page.evaluate(TABLES)


def test_the_comparison_shows_the_figures_of_its_csv_file(made):
    tests = pd.read_csv(made.comparison.with_name("comparison.csv")).query("metric == 'dice'")
    assert len(tests) == 9
    with opened(made.comparison) as page:
        page.evaluate(UNFOLD)
        tables = page.evaluate(TABLES)
    for row in tests.itertuples():
        shown = tables[f"{row.first} minus {row.second}: {row.condition}"]["Dice ↑"][row.region]
        assert shown.rstrip("*") == printed(row.mean, sign="+")


@pytest.mark.parametrize(
    "name", ["site", "pooled", "comparison", "privacy", "calibration", "audit"]
)
def test_nothing_is_cut_off_on_a_phone_or_on_paper(made, name):
    with opened(getattr(made, name)) as page:
        page.evaluate(UNFOLD)
        page.set_viewport_size(PHONE)
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        for scroller in page.locator(".scroll:visible, figure:visible").all():
            is_wide, hint = scroller.evaluate(
                """async (each) => {
                  each.scrollLeft = 9999;
                  // The hint follows a change of the layout by a frame or two.
                  for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame);
                  return [each.scrollLeft > 0, getComputedStyle(each, "::before").height];
                }"""
            )
            assert (hint != "0px") == is_wide
            for kept in scroller.locator("caption, figcaption, th[scope=row]:visible").all()[:2]:
                box = kept.bounding_box()
                assert 0 <= box["x"] < box["x"] + box["width"] <= PHONE["width"]
        assert all(each.bounding_box()["width"] > 700 for each in page.locator("img:visible").all())
        page.emulate_media(media="print")
        page.set_viewport_size(PAPER)
        assert page.evaluate(PAST_THE_EDGE, "table, img, pre, p") == []


@pytest.mark.parametrize("name", ["site", "pooled"])
@pytest.mark.parametrize("size", [PHONE, {"width": 800, "height": 600}], ids=["phone", "narrow"])
def test_the_picker_hides_no_heading_that_a_link_leads_to(made, name, size):
    with opened(getattr(made, name)) as page:
        page.set_viewport_size(size)
        links = page.locator(".finding h3 a:visible").all()
        assert len(links) == 4 + (name == "site")  # Only the site has subgroups to compare.
        for link in links:
            link.click()
            picker = page.locator("#picker").bounding_box()
            heading = page.locator(link.get_attribute("href")).bounding_box()
            assert picker["y"] + picker["height"] <= heading["y"] < size["height"]


def test_a_print_names_the_choices(made, tmp_path):
    with opened(made.pooled) as page:
        pick(page, model="one", region="ET")
        page.pdf(path=tmp_path / "page.pdf")
    text = subprocess.check_output(["pdftotext", tmp_path / "page.pdf", "-"], text=True)
    assert "print: one, Enhancing tumour (ET), Single model, clean." in " ".join(text.split())


def test_a_choice_that_the_page_lacks_is_named(made):
    with opened(made.site) as page:
        assert page.locator("#unknown").is_hidden()
        page.goto(made.site.as_uri() + "?region=et")
        assert "has no region “et”" in page.inner_text("#unknown")
        pick(page, region="ET")
        assert page.locator("#unknown").is_hidden()
