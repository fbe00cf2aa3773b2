"""A region that nobody drew counts as if its case were not there, and the others as usual."""

import json
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import yaml

from segrely import app
from segrely.core.errors import InputError
from segrely.core.image.formats import read_volume
from segrely.core.image.volume import Volume
from segrely.core.task.unlabelled import list_beside, write_reference
from tests.helpers import blobs, save

SHAPE, UNDRAWN = (14, 12, 10), ("c0", "c1", "c2")


def write(root, count, undrawn=(), without=()):
    for number in (n for n in range(count) if f"c{n}" not in without):
        true = np.where(blobs(number, SHAPE, 0.3), 1 + (np.indices(SHAPE)[1] > 5), 0).astype("u1")
        mask = np.roll(true, 1 + number % 2, axis=0)
        noise = np.random.default_rng(number).uniform(0.02, 0.45, SHAPE)
        save(root / f"raw/imagesTr/c{number}_0000.nii.gz", (100 + 50 * true + noise).astype("f4"))
        save(path := root / f"raw/labelsTr/c{number}.nii.gz", true)
        if f"c{number}" in undrawn:
            whole = read_volume(path)
            write_reference(path, Volume(whole.stored * (whole.stored < 2), whole.grid), [2])
        save(root / f"pred/c{number}.nii.gz", mask)
        for value, name in enumerate(("liver", "spleen"), start=1):
            path = root / f"pred/maps/single/c{number}-probability-{name}.nii.gz"
            save(path, np.where(mask == value, 1 - noise, noise).astype(np.float32))
    labels = {"background": 0, "liver": 1, "spleen": 2}
    (root / "raw/dataset.json").write_text(
        json.dumps({"channel_names": {0: "T2"}, "labels": labels})
    )
    return root


def statuses(root):
    rows = app.score(root / "raw/labelsTr", root / "pred", workers=1)["cases"]
    return [(row["status"], np.isnan(row["dice"])) for row in rows]


def test_it_outlasts_an_editor_and_a_copy_but_not_the_drawing_of_the_label(tmp_path):
    path = write(tmp_path, 1, UNDRAWN) / "raw/labelsTr/c0.nii.gz"
    listing, image = list_beside(path).read_bytes(), nib.load(path)
    list_beside(path).unlink()
    assert statuses(tmp_path) == [("ok", False), ("unlabelled", True)]
    nib.save(nib.Nifti1Image(np.asarray(image.dataobj), image.affine), path)
    assert statuses(tmp_path)[1] == ("ref_empty", False)
    list_beside(path).write_bytes(listing)
    assert statuses(tmp_path)[1] == ("unlabelled", True)
    shutil.copy(tmp_path / "pred/c0.nii.gz", path)
    assert statuses(tmp_path)[1] == ("ok", False)


def test_prepared_labels_keep_it(tmp_path):
    app.prepare(
        write(tmp_path, 1, UNDRAWN) / "raw", study="clean", out=tmp_path / "site", workers=1
    )
    (reference,) = (tmp_path / "site/labels").rglob("*-seg.nii.gz")
    scores = app.score(reference, tmp_path / "pred/c0.nii.gz", task=tmp_path / "raw/dataset.json")
    assert [own["status"] for own in scores.values()] == ["ok", "unlabelled"]


@pytest.mark.slow
def test_train_does_not_learn_it_as_background(tmp_path):
    with pytest.raises(InputError, match="nobody contoured spleen"):
        app.train(write(tmp_path, 4, ["c1"]) / "raw", out=tmp_path / "model", recipe="tiny")


def results(root):
    app.evaluate(root / "pred", labels=root / "raw", out=root / "res", workers=1)
    app.calibrate(root / "res", out=root / "cal")
    tables = {p.stem: pd.read_csv(p) for p in (root / "res/local").glob("*.csv")}
    return tables, yaml.safe_load(next((root / "cal").glob("calibration.*")).read_text())


@pytest.mark.slow
def test_every_table_and_the_calibration_equal_those_without_these_cases(tmp_path):
    partial, calibrated = results(write(tmp_path / "partial", 15, UNDRAWN))
    whole = results(write(tmp_path / "whole", 15))
    fewer = results(write(tmp_path / "fewer", 15, without=UNDRAWN))
    for region, (expected, calibration) in {"liver": whole, "spleen": fewer}.items():
        assert calibrated["regions"][region] == calibration["regions"][region]
        for name in ("summary", "pooled_ece", "calibration", "deferral"):
            ours, theirs = (t[name][t[name]["region"] == region] for t in (partial, expected))
            assert len(ours)
            # It may withhold more.
            both = (t.drop(columns="may_leave", errors="ignore") for t in (ours, theirs))
            pd.testing.assert_frame_equal(*(t.reset_index(drop=True) for t in both))
    assert calibrated["signals"] == fewer[1]["signals"]
    assert "spleen in 3 cases" in (tmp_path / "partial/res/local/report.html").read_text()


@pytest.mark.slow
def test_a_region_that_no_case_has_is_sent_without_a_score_and_pools(tmp_path):
    everyone = [f"c{number}" for number in range(12)]
    tables, _ = results(write(tmp_path / "a", 12, everyone))
    scored = tables["summary"][tables["summary"]["n"] > 0]
    assert "spleen" not in set(scored["region"]) >= {"liver"}
    results(write(tmp_path / "b", 13))
    app.pool([tmp_path / site / "res/submission.yaml" for site in "ab"], out=tmp_path / "pooled")
