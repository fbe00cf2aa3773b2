"""Photographs in every command that writes for a reader: their units, words and pictures."""

import csv
import html
import logging
import math
import re
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import yaml
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text
from PIL import Image

from segrely import app
from segrely.core.errors import InputError
from segrely.core.image.boxes import Crop
from segrely.core.image.formats import read_volume
from segrely.core.task.descriptions import document_of, task_of
from segrely.core.task.units import OF_PHOTOS, OF_SCALED_PHOTOS, OF_VOLUMES
from segrely.metrics.case.worst_cases import worst_slice
from segrely.report.common.rendering import rendered_for
from segrely.report.viewer.slices import draw_slice
from segrely.schemas.predictions.records import Prediction
from tests.helpers import volume
from tests.report.photo_sites import (
    CORNER,
    HEIGHT,
    WIDTH,
    members,
    write_cohort,
    write_results,
)

RGB = {"channels": ["R=photo", "G=photo", "B=photo"], "labels": {"vessel": 1}}
METRIC_UNITS = r"(?i)(?<![a-z])(mm[23²³]?|ml|milli\w+)(?![a-z0-9])"
# Keys, such as volume_px and `voxels`, keep their names.
WORDS = "scan|scanner|voxel|volume|slice|plane|axial|coil|brain|skull"
OF_SCANS = rf"(?i)(?<![\w/.-])({WORDS})s?\b(?![/-])"
FILES = (".html", ".csv", ".yaml", ".json", ".txt", ".tex")


def visible(path, without=("script", "style")):
    text = path.read_text()
    if path.suffix != ".html":
        return text
    # The viewer's script hides the controls of slices.
    text = re.sub(r'(?s)<label class="of-slices".*?</label>', "", text)
    for tag in without:
        text = re.sub(rf"(?s)<{tag}\b.*?</{tag}>", "", text)
    return html.unescape(re.sub(r'<[^>]*?(?:alt="([^"]*)")?>', r" \1 ", text))


def found_in(text, pattern):
    return [text[max(m.start() - 30, 0) : m.end() + 30] for m in re.finditer(pattern, text)]


def pixels_of(path):
    return int(np.count_nonzero(read_volume(path).stored))


def study_file(folder, conditions):
    path = folder / "study.yaml"
    path.write_text(f"conditions: {conditions}\ncalibration_curves: true\nmin_cases: 5\n")
    return path


@pytest.mark.slow
def test_without_a_pixel_size_no_command_speaks_of_millimetres_or_scans(tmp_path, caplog):
    caplog.set_level(logging.INFO, "segrely")
    out, study, drawn = tmp_path / "out", study_file(tmp_path, "[clean, blur-1.0]"), []
    raw = write_cohort(tmp_path / "raw", 20, 1, lesions=True, penalty_px=90)
    other = write_cohort(tmp_path / "other", 6, 2, lesions=True, penalty_px=90)

    def keep_texts(figure, file, **_):
        ticks = (tick for axes in figure.axes for tick in axes.get_yticklabels())
        drawn.extend(each.get_text() for each in (*ticks, *figure.findobj(Text)))

    no_layout = mock.patch.object(ConstrainedLayoutEngine, "execute")
    with mock.patch.object(Figure, "savefig", keep_texts), no_layout:
        first, second = write_results(raw, out / "a", study), write_results(other, out / "b", study)
        rival = write_results(other, out / "c", study, model=members((80, 85)))
        app.calibrate(first, out=out / "calibration")
        given = {"calibration": out / "calibration"}
        app.flag(out / "b/pred", out=out / "flags.csv", workers=1, **given)
        app.audit(other, models=members(), out=out / "audit", study=study, workers=1, **given)
        app.compare([second, rival], out=out / "compared")
        sent = [first / "submission.yaml", second / "local/results.yaml"]
        app.pool(sent, out=out / "pooled", guarantee="mixture")
        app.preview(other, out=out / "preview.png", study=study)
    scored = app.score(
        other / "labels", out / "audit/predictions", out=out / "scores.csv", workers=1
    )
    said = "\n".join([*drawn, *caplog.messages]).replace(str(tmp_path), "")
    assert "area in the reference, px" in drawn
    assert found_in(f"{said} {scored} {app.gap(first, second)}", METRIC_UNITS) == []
    assert found_in("\n".join(drawn), OF_SCANS) == []
    written = [
        p for p in out.rglob("*") if p.suffix in FILES and "/." not in str(p.relative_to(out))
    ]
    assert sum(path.suffix == ".html" for path in written) == 14
    assert {str(p): own for p in written if (own := found_in(visible(p), METRIC_UNITS))} == {}
    prose = {p: visible(p, ("script", "style", "pre", "code")) for p in written}
    prose = {str(p): text for p, text in prose.items() if p.suffix in (".html", ".txt", ".tex")}
    assert {p: own for p, text in prose.items() if (own := found_in(text, OF_SCANS))} == {}
    assert "(V + 100 px)" in visible(out / "calibration/report.html")
    assert "Lesions of 100 to 1,000 px" in visible(first / "local/report.html")

    cases = pd.read_csv(first / "local/cases.csv").groupby("case")["reference_volume_px"].first()
    assert cases["eye100"] == np.count_nonzero(Image.open(raw / "labels/eye100.png"))
    size = pixels_of(next((out / "audit/predictions").glob("eye200.*")))
    ranges = pd.read_csv(out / "audit/calibrated/ranges.csv").iloc[0]
    stability = pd.read_csv(out / "audit/stability.csv").iloc[0]
    assert ranges["volume_px"] == stability["clean_volume_px"] == size
    fitted = yaml.safe_load((out / "calibration/calibration.yaml").read_text())
    factor = math.exp(fitted["regions"]["vessel"]["volume"]["value"])
    low, high = (size + 100) / factor - 100, (size + 100) * factor - 100
    assert 1.01 < factor < 2
    assert [ranges["volume_low_px"], ranges["volume_high_px"]] == pytest.approx(
        [low, high], abs=0.02
    )
    assert re.search(f"{size} px +{low:.0f} to {high:.0f} +px", visible(out / "audit/report.html"))
    pooled = yaml.safe_load((out / "pooled/pooled.yaml").read_text())
    assert "volume_error_px" in str(pooled)


@pytest.mark.slow
def test_a_tiny_pixel_scales_the_figures_and_changes_nothing_else(tmp_path):
    study, found = study_file(tmp_path, "[clean]"), {}
    for name, task in {"px": {}, "mm2": {"pixel_mm": 0.01}}.items():
        out = tmp_path / name
        raw = write_cohort(out / "raw", 12, 1, **task)
        results = write_results(raw, out, study, masks_only=True, model=members((125,)))
        app.calibrate(results, out=out / "calibration", alpha=0.2)
        ranges = app.apply(
            out / "pred", calibration=out / "calibration", out=out / "applied", workers=1
        )
        sent = yaml.safe_load((results / "submission.yaml").read_text())
        (row,) = csv.DictReader([sent["accuracy"]["columns"], *sent["accuracy"]["rows"]])
        fitted = yaml.safe_load((out / "calibration/calibration.yaml").read_text())
        assert fitted["unit"] == sent["curves"]["unit"] == "px"
        table = pd.read_csv(ranges).sort_values(f"volume_{name}")
        found[name] = {
            "hd95": float(row["hd95.mean"]),
            "areas": table[[f"volume{end}_{name}" for end in ("", "_low", "_high")]].to_numpy(),
            "margin": fitted["regions"]["vessel"]["inner"]["value"],
            "inner": sorted(map(pixels_of, (out / "applied/inner").iterdir())),
            "page": visible(results / "local/report.html"),
        }
    plain, scaled = found.values()
    assert scaled["hd95"] == pytest.approx(plain["hd95"] / 100, 1e-3)
    assert f"{scaled['hd95']:.3f}" in scaled["page"]
    assert scaled["areas"] == pytest.approx(plain["areas"] / 100**2, 1e-3)
    assert scaled["margin"] == plain["margin"] > 0
    assert scaled["inner"] == plain["inner"]
    assert 0 < min(plain["inner"]) < plain["areas"][0, 0]
    assert "Area error, mm²" in scaled["page"]
    assert found_in(scaled["page"], "mL|mm³") == []


def test_words_change_but_not_names_or_code():
    text = "A scan's voxels, a volume in mL, HD95, mm; scan-1, scans/ and volume_px. Scanners."
    assert OF_VOLUMES.worded(text) == text
    assert OF_PHOTOS.worded(text) == (
        "An image's pixels, an area in px, HD95, px; scan-1, scans/ and volume_px. Cameras."
    )
    assert OF_SCALED_PHOTOS.worded("1 mm, 2 mm³, 3 mL") == "1 mm, 2 mm², 3 mm²"
    task = task_of(RGB | {"labels": {"cup volume": 1}}, "task")
    page = "<p>The volume of cup volume in R&amp;D scan 2.</p><pre>voxels: all</pre>"
    with mock.patch("segrely.report.common.rendering.rendered", return_value=page.encode()):
        worded = rendered_for(task, ["R&D scan 2"], "").decode()
    assert worded == page.replace("The volume", "The area")


@pytest.mark.parametrize(
    ("own", "wrong"),
    [
        ({"penalty_px": 9, "lesions": {"dilation": 1, "ignored_up_to_px": 4}}, {"penalty_mm": 9}),
        (
            {"pixel_mm": 0.1, "penalty_mm": 9, "lesions": {"dilation": 1, "ignored_up_to_mm2": 4}},
            {"lesions": {"ignored_up_to_px": 4}},
        ),
    ],
)
def test_a_task_gives_its_settings_in_its_own_units(own, wrong):
    task = task_of(RGB | own, "task")
    assert (task.penalty_mm, task.lesion_rules[""].ignored_up_to_mm3) == (9, 4)
    assert document_of(task).items() >= own.items()
    with pytest.raises(InputError, match=r"penalty_px|ignored_up_to_mm2"):
        task_of(RGB | own | wrong, "task")


def test_a_preview_shows_a_photograph_as_its_file_has_it(tmp_path):
    raw, figures = write_cohort(tmp_path / "raw", 1, 1), []
    with mock.patch.object(Figure, "savefig", lambda figure, *_, **__: figures.append(figure)):
        app.preview(raw, out=tmp_path / "preview.png", study=study_file(tmp_path, "[clean]"))
    shown = np.rint(255 * figures[0].axes[0].images[0].get_array())
    assert np.array_equal(shown, Image.open(raw / "images/eye100.png"))


def test_a_large_still_is_upright_in_colour_and_keeps_a_thin_line():
    task, shape = task_of(RGB, "task"), (30 * WIDTH, 30 * HEIGHT, 1)
    line, scans = (
        np.zeros(shape, np.uint8),
        {role: np.full(shape, 90, np.uint8) for role in task.roles},
    )
    line[1001] = 1
    for scan, value in zip(scans.values(), CORNER, strict=True):
        scan[:300, :60] = value
    crops = {role: Crop(scan) for role, scan in scans.items()}
    picture = worst_slice(Crop(line), volume(line).grid, Prediction(Crop(0 * line)), crops)
    assert picture.reference.shape == (720, 560)
    assert picture.reference[333].all()
    (axes,) = draw_slice(picture, task).axes
    assert [text.get_text() for text in axes.texts] == ["Photograph", "Reference", "Prediction"]
    shown = axes.images[0].get_array()
    assert (shown[:20, :100] == CORNER).all()
    assert (shown[20:, :720] == 90).all()


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_volume_of_one_slice_is_drawn_in_its_plane(axis):
    mask = np.expand_dims(np.eye(9, 7, dtype=np.uint8), axis)
    picture = worst_slice(Crop(mask), volume(mask).grid, Prediction(Crop(0 * mask)), {})
    assert np.array_equal(picture.reference, mask.squeeze())
