"""Photographs go through each step, and screenshots beside volumes through none."""

import shutil

import numpy as np
import pandas as pd
import pytest

from segrely import app
from segrely.app import adapter
from segrely.app.pipeline.label_sets import ground_truth
from segrely.app.pipeline.options import cohort_and_study
from segrely.core.image.formats import image_stem, read_volume
from segrely.prep.corruptions.corrupter import Corrupter
from segrely.prep.intake.cohort import examine_cohort
from segrely.prep.samples import verify_prepared
from segrely.schemas.conditions import parse_condition
from segrely.schemas.prepared import read_index
from tests import helpers
from tests.photos import RGB_TASK, draw_photo, save, write_photos


def dark_in_green(scans, spacing_mm):
    """It also finds all the black around the field of view, with some doubt."""
    return 1 / (1 + np.exp((scans[1:2].clip(20) - 54.5) / 8))


def true_dice(seed, *, has_view):
    rgb, vessels, view = draw_photo(seed)
    found, vessels = (each & (view | (not has_view)) for each in (rgb[..., 1] <= 54, vessels))
    return 2 * (found & vessels).sum() / (found.sum() + vessels.sum())


def clean_rows(results):
    rows = pd.read_csv(results / "local" / "cases.csv")
    return rows[rows["condition"] == "clean"].sort_values("case")


@pytest.mark.slow
@pytest.mark.parametrize("has_view", [True, False])
def test_prepared_photographs_are_scored_within_their_field_of_view(tmp_path, has_view):
    raw, site = write_photos(tmp_path / "raw", 2, fov=has_view), tmp_path / "site"
    (raw / "task.yaml").write_text(RGB_TASK + "pixel_mm: 0.005")
    (study := tmp_path / "study.yaml").write_text("conditions: [noise-0.1]")
    app.prepare(raw, out=site, study=study, workers=1)
    preparation, cases = read_index(site / "labels")
    verify_prepared(site / "data", site / "labels", cases, preparation.study.task)
    grids = [read_volume(path).grid for path in site.rglob("*.nii.gz")]
    assert {grid.spacing_mm for grid in grids} == {(np.float32(0.005), np.float32(0.005), 1)}
    masks = adapter.predict(site / "data", members=[dark_in_green], out=tmp_path / "masks")
    app.evaluate(masks, labels=site, out=tmp_path / "results", workers=1)
    rows = clean_rows(tmp_path / "results")
    assert [*rows["dice"]] == pytest.approx([true_dice(n, has_view=has_view) for n in (0, 1)])
    if has_view:
        tidy = [lambda scans, spacing_mm: dark_in_green(scans, spacing_mm) * scans.any(0)]
        masks = adapter.predict(site / "data", members=tidy, out=tmp_path / "tidy")
        app.evaluate(masks, labels=site, out=tmp_path / "of-tidy", workers=1)
        pd.testing.assert_frame_equal(clean_rows(tmp_path / "of-tidy"), rows)


def test_raw_photographs_are_predicted_within_their_field_of_view(tmp_path):
    raw = write_photos(tmp_path / "raw", 2)
    masks = adapter.predict(raw, members=[dark_in_green], out=tmp_path / "masks")
    rgb, _, view = draw_photo(0)
    mask = read_volume(next(masks.glob("eye00.*"))).stored[..., 0].T
    assert np.array_equal(mask, (rgb[..., 1] <= 54) & view)


@pytest.mark.parametrize("keeps_images", [True, False])
def test_plain_references_are_scored_within_their_field_of_view(tmp_path, keeps_images):
    raw = write_photos(tmp_path / "raw", 2)
    (raw / "task.yaml").write_text(RGB_TASK + "pixel_mm: 0.5")
    for seed in (0, 1):
        found = (draw_photo(seed)[0][..., 1] <= 54).T[..., None].astype(np.uint8)
        helpers.save(tmp_path / f"masks/eye0{seed}.nii.gz", found)
    if not keeps_images:
        shutil.rmtree(raw / "images")
    app.evaluate(tmp_path / "masks", labels=raw, out=tmp_path / "results", workers=1)
    rows = clean_rows(tmp_path / "results")
    assert [*rows["dice"]] == pytest.approx([true_dice(n, has_view=True) for n in (0, 1)])
    areas = [0.25 * np.logical_and(*draw_photo(seed)[1:]).sum() for seed in (0, 1)]
    assert [*rows["reference_volume_mm2"]] == pytest.approx(areas)


@pytest.mark.parametrize("has_view", [True, False])
def test_noise_reaches_black_pixels_and_none_outside_the_field_of_view(tmp_path, has_view):
    raw, (rgb, _, view) = write_photos(tmp_path, 1, fov=has_view), draw_photo(0)
    rgb[:, :30] = 0
    save(raw / "images/eye00.png", rgb)
    cohort, study = cohort_and_study(raw)
    case = examine_cohort(cohort, 1).accept()[0].load()
    corrupter = Corrupter.for_study(case.scans, case.crop, study)
    scans, _ = corrupter.on_grid(parse_condition("noise-0.5", "test"))
    changed = np.any([a.values() != b.values() for a, b in zip(scans, case.scans, strict=True)], 0)
    changed, view = changed[..., 0].T, view | (not has_view)
    truth = ground_truth(case.reference, {}, case.crop, study.task)
    assert np.array_equal(truth.foreground.on_grid(truth.grid.shape)[..., 0].T, view)
    assert not changed[~view].any()
    assert changed[:, :30][view[:, :30]].mean() > 0.7


def test_photographs_are_checked_and_previewed(tmp_path):
    raw = write_photos(tmp_path / "raw", 2, task=False)
    assert app.check(raw, workers=1).startswith("No problem in 2 cases.\n")
    flat = shutil.copytree(raw / "images", tmp_path / "new")
    assert "None has a reference" in app.check(flat, workers=1)
    assert app.preview(raw, out=tmp_path / "preview.png", study="clean").is_file()


def litter(root):
    """Put a picture of each volume's name beside it, and more in folders of telling names."""
    volumes = [path for path in root.rglob("*") if image_stem(path.name)]
    paths = [path.with_name(f"{image_stem(path.name)}.png") for path in volumes]
    names = ("QC.PNG", "shot_seg.jpg", "images/a.png", "labels/a.gif", "fov/a.bmp")
    for path in (*paths, *(root / name for name in names)):
        save(path, np.eye(3, dtype=bool))


@pytest.mark.slow
@pytest.mark.parametrize("is_brats", [True, False])
def test_pictures_beside_volumes_change_nothing(tmp_path, cohort, is_brats, caplog):
    raw, masks = tmp_path / "raw", tmp_path / "masks"
    masks.mkdir()
    for case in sorted(path for path in cohort.iterdir() if path.is_dir())[:2]:
        shutil.copy(reference := next(case.glob("*seg.nii.gz")), masks / f"{case.name}.nii.gz")
        if is_brats:
            shutil.copytree(case, raw / case.name)
        else:
            (raw / case.name).mkdir(parents=True)
            shutil.copy(reference, raw / case.name / "seg.nii.gz")
            shutil.copy(next(case.glob("*t2f.nii.gz")), raw / case.name / "image.nii.gz")
            (raw / "task.yaml").write_text("channels: [T2]\nlabels: {a: 1, b: 2, c: 3}")

    def run(out):
        caplog.clear()
        app.prepare(raw, out=out / "site", study="clean", workers=1)
        app.score(raw, masks, out=out / "scores.csv", workers=1)
        app.evaluate(masks, labels=raw, out=out / "results", workers=1)
        said = [app.check(*given, workers=1).splitlines()[0] for given in ([raw], [masks])]
        files = helpers.file_bytes(out).items()
        warned = [record.message for record in caplog.records if record.levelname == "WARNING"]
        return said, warned, {name: own for name, own in files if not name.endswith("written.json")}

    before = run(tmp_path / "before")
    litter(raw)
    litter(masks)
    assert run(tmp_path / "after") == before
