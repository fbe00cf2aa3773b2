"""The privacy, comparison, calibration, audit and review pages in a browser, and on paper."""

import hashlib
import math
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import yaml

from segrely import app
from segrely.prep.phantoms import write_phantoms
from tests.app.conversion import hospital
from tests.helpers import DEMO_ENSEMBLE, drawing_figures, load
from tests.report.browsing import opened

pytestmark = pytest.mark.browser

STUDY = "conditions: [bias-0.8]\nmin_cases: 5\ncalibration_curves: true\n"
PAGES = {
    "privacy": "res/local/privacy.html",
    "comparison": "compared/local/report.html",
    "calibration": "cal/report.html",
    "audit": "audit/report.html",
    "review": "raw/review.html",
}
SENT = {"privacy": "res/submission.yaml", "comparison": "compared/comparison.yaml"}
REGIONS = ("WT", "TC", "ET")


def convert_two_exports(root):
    """Each has one whole patient, and the first also one with a T2 alone."""
    atlas = hospital.phantom_head(spacing_mm=5.0).save_atlas(root / "atlas.nii.gz")
    spacing_mm = 5, 5, 8
    hospital.write_series(
        root / "first/C", np.ones((2, 2, 12)), hospital.FLIP, patient="C", **hospital.TAGS["t2w"]
    )
    for index, (export, maker) in enumerate((("first", "GE"), ("second", "Siemens"))):
        own, folder = hospital.phantom_head(index, 5.0), root / export / maker
        hospital.write_study(folder, own, spacing_mm, patient=maker, Manufacturer=maker)
        hospital.save_native(folder / "brain_mask.nii.gz", *own.native("t1c", spacing_mm, "brain"))
        app.convert(root / export, out=root / "raw", atlas=atlas, workers=1)
    (root / "raw/site.yaml").write_text("accept: [doubtful_conversions]")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("pages")
    write_phantoms(root / "cases", 12, seed=4, spacing_mm=4.0)
    (root / "study.yaml").write_text(STUDY)
    model = {"models": DEMO_ENSEMBLE, "study": root / "study.yaml", "workers": 1}
    app.study(root / "cases", out=root / "res", **model)
    first = sorted(path for path in DEMO_ENSEMBLE.iterdir() if path.is_dir())[0]
    app.study(root / "cases", out=root / "one", **model | {"models": first})
    app.compare([root / "res", root / "one"], out=root / "compared")
    with drawing_figures():
        app.calibrate(root / "res", out=root / "cal")
    app.predict(root / "cases", models=DEMO_ENSEMBLE, out=root / "pred", workers=1)
    app.apply(root / "pred", calibration=root / "cal", out=root / "bounds")
    convert_two_exports(root)
    with drawing_figures():
        app.audit(root / "raw", calibration=root / "cal", out=root / "audit", **model)
    return root


def cells_of(page, caption):
    """By the row's name, the lines of each cell."""
    rows = page.get_by_role("region", name=caption).first.locator("tbody tr:visible").all()
    texts = (row.locator("th, td").all_inner_texts() for row in rows)
    return {name: [cell.split("\n") for cell in cells] for name, *cells in texts}


def is_on_first_screen(page, selector):
    box = page.locator(f"{selector} >> visible=true").first.bounding_box()
    return box["y"] + box["height"] <= page.viewport_size["height"]


def printed(page, folder):
    page.pdf(path=folder / "page.pdf", format="A4")
    return subprocess.check_output(["pdftotext", "-layout", folder / "page.pdf", "-"], text=True)


@pytest.mark.parametrize("name", PAGES)
def test_back_forward_reload_and_a_copied_address_show_the_same(root, name):
    with opened(root / PAGES[name]) as page:
        if name != "comparison":
            assert page.locator("select, input, details").count() == 0
        for link in page.locator("a[href^='#']").all()[-1:]:
            link.click()
        address, text = page.url, page.inner_text("body")
        page.goto("data:text/html,elsewhere")
        page.go_back()
        assert (page.url, page.inner_text("body")) == (address, text)
        page.go_forward()
        assert page.inner_text("body") == "elsewhere"
        for step in (page.go_back, page.reload):
            step()
            assert (page.url, page.inner_text("body")) == (address, text)
        copy = page.context.browser.new_page(offline=True, viewport=page.viewport_size)
        copy.goto(address)
        assert copy.inner_text("body") == text
        copy.set_viewport_size({"width": 390, "height": 844})
        assert copy.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.parametrize("name", SENT)
def test_the_printed_page_holds_every_line_of_the_file(root, name, tmp_path):
    content = (root / SENT[name]).read_bytes()
    with opened(root / PAGES[name]) as page:
        if name == "privacy":
            assert "submission.yaml" in page.inner_text("h1")
            assert is_on_first_screen(page, "#sha256")
        assert f"{len(content):,} bytes" in page.inner_text(".seal")
        terms = set(page.locator("dt").all_inner_texts())
        text = printed(page, tmp_path)
    assert terms >= yaml.safe_load(content).keys()
    assert hashlib.sha256(content).hexdigest() in text
    listing = text.rpartition("no part of it.")[2].rpartition("End of")[0]
    lines = []
    for line in re.sub(r".*SHA-256 \w+…, page.*|\f", "", listing).splitlines():
        if start := re.match(rf" *{len(lines) + 1} +(?=\S)", line):
            lines.append(line[start.end() :])
        elif line.strip():
            lines[-1] += line
    expected = content.decode().splitlines()
    assert max(map(len, expected)) > 150
    assert ["".join(line.split()) for line in lines] == ["".join(e.split()) for e in expected]


def test_the_calibrations_figures_are_those_of_its_files_and_its_masks(root):
    fitted = yaml.safe_load((root / "cal/calibration.yaml").read_text())["regions"]
    trials = pd.read_csv(root / "cal/stress.csv").set_index(["condition", "region"]).loc["clean"]
    ranges = pd.read_csv(root / "bounds/ranges.csv").query("volume_ml > 0")
    with opened(root / PAGES["calibration"]) as page:
        for words in ("the prediction made larger", "the prediction made smaller"):
            assert is_on_first_screen(page, f"li:has-text('{words}')")
        widths, values = cells_of(page, "This calibration's bounds"), cells_of(page, "was fitted")
        tried = cells_of(page, "Coverage and median width: clean")
    for region in REGIONS:
        own = fitted[region]
        assert values[region][0][0] == f"{own['temperature']['value']:.3g}"
        if own["inner"]["value"] is None:
            assert widths[region][1] == ["no useful bound"]
            continue
        layers = [load(path) for path in (root / "bounds/regions").glob(f"*-{region}.nii.gz")]
        inner = np.median([(m == 3).sum() / (m >= 2).sum() for m in layers if (m >= 2).any()])
        floor = ranges.loc[ranges["region"] == region, "dice_floor"].median()
        assert [cell[0] for cell in widths[region]] == [
            f"{own['outer_size']:g} times the prediction",
            f"{inner:.0%} of the prediction",
            f"a factor of {math.exp(own['volume']['value']):.3g} either way",
            f"{floor:.2f}",
        ]
    assert tried["WT"][2][0] == f"{trials['volume_coverage']['WT']:.1%}"


def test_a_bound_of_little_use_is_on_the_first_screen(root, tmp_path):
    """The demo's model fails under this corruption, so a calibration on it is wide."""
    report = app.calibrate(root / "res", out=tmp_path / "cal", conditions=["bias-0.8"])
    fitted = yaml.safe_load((tmp_path / "cal/calibration.yaml").read_text())["regions"]
    region = max(fitted, key=lambda name: fitted[name]["outer_size"] or 0)
    with opened(report) as page:
        assert is_on_first_screen(page, ".weak")
        said = f"outer mask is of little use for {region} ({fitted[region]['outer_size']:g} times"
        assert said in page.inner_text(".weak")
        assert cells_of(page, "This calibration's bounds")[region][0][1] == "of little use"


def test_the_pooled_calibration_follows_the_chosen_model(root, tmp_path):
    for model in ("res", "one"):
        shutil.copy(root / model / "submission.yaml", tmp_path / f"{model}.yaml")
    (tmp_path / "manifest.csv").write_text("file,site,model\nres.yaml,A,res\none.yaml,A,one\n")
    report = app.pool([], manifest=tmp_path / "manifest.csv", out=tmp_path / "out", alpha=0.08)
    with opened(report) as page:
        assert "the prediction made smaller" in page.inner_text("body")
        for model in ("one", "res"):
            page.select_option("[name=model]", model)
            (name,) = re.findall(r"calibration-\d\.yaml", page.inner_text("body"))
            fitted = yaml.safe_load((tmp_path / "out" / name).read_text())["regions"]
            rows = cells_of(page, f"What was fitted for {model}")
            assert rows["WT"][0][0] == f"{fitted['WT']['temperature']['value']:.3g}"
            lacking = ", ".join(r for r in REGIONS if fitted[r]["outer"]["value"] is None)
            warning = page.inner_text("header .weak:visible")
            assert (
                f"for {model} say little in practice. There is no outer mask for {lacking}."
                in warning
            )
            assert is_on_first_screen(page, "header .weak")


def test_the_audits_figures_are_those_of_its_files(root, tmp_path):
    cases = pd.read_csv(root / "audit/cases.csv")
    stability = pd.read_csv(root / "audit/stability.csv").query("condition == 'bias-0.8'")
    ranges = pd.read_csv(root / "audit/calibrated/ranges.csv").query("region == 'WT'")
    (stopped,) = pd.read_csv(root / "raw/stopped.csv").itertuples()
    with opened(root / PAGES["audit"]) as page:
        assert is_on_first_screen(page, f".notice:has-text('{stopped.case}')")
        means = cells_of(page, "Mean Dice with the clean mask")["bias-0.8"]
        groups, volumes = cells_of(page, "By group"), cells_of(page, "Predicted volumes")
        text = " ".join(printed(page, tmp_path).split())
    by_region = stability.groupby("region")["stability"].mean()
    assert [cell[0] for cell in means[1:]] == [
        f"{by_region[region]:.3f}".replace("nan", "–") for region in REGIONS
    ]
    assert {name: cells[1][0] for name, cells in groups.items()} == {
        row.group: f"{row.mean_stability:.3f}" for row in cases.itertuples()
    }
    assert sorted(groups) == ["GE 3T", "Siemens 3T"]
    for row in ranges.itertuples():
        low, high = row.volume_low_ml, row.volume_high_ml
        assert volumes[row.case][0][:2] == [
            f"{row.volume_ml:.1f} mL",
            f"{low:.1f} to {high:.1f} mL",
        ]
        assert f"{low:.1f} to {high:.1f} mL" in text
    assert f"{stopped.case}: {stopped.cause}" in text


def test_the_review_shows_and_prints_every_case_of_both_exports(root, tmp_path):
    (stopped,) = pd.read_csv(root / "raw/stopped.csv").itertuples()
    records = {p.parent.name: yaml.safe_load(p.read_text()) for p in root.glob("raw/*/conv*.json")}
    with opened(root / PAGES["review"]) as page:
        assert page.inner_text("#stopped") == f"{stopped.case}: {stopped.cause}"
        assert is_on_first_screen(page, "#stopped")
        for case, record in records.items():
            said = page.inner_text(f"section:has([id='{case}']) figcaption")
            assert said.startswith(f"{record['group']}. Brain of {record['brain_ml']:.0f} mL")
            assert f"Dice with the atlas {record['atlas_dice']:.2f}." in said
        printed(page, tmp_path)
    pictures = subprocess.check_output(["pdfimages", "-list", tmp_path / "page.pdf"], text=True)
    assert pictures.count(" 1280 ") == len(records) == 2
