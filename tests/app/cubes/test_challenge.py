"""The model image's entry point, as a BraTS challenge calls it."""

import runpy
import shutil
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from segrely import app
from segrely.app.cubes import entry
from tests.helpers import DEMO_ENSEMBLE, load, reorient


@pytest.fixture
def run_image(tmp_path, monkeypatch):
    """Without arguments, and with `tmp_path` in place of the image's root."""
    assert list(entry._CHALLENGE_PATHS.values()) == ["/input", "/output", "/model"]
    for name, path in entry._CHALLENGE_PATHS.items():
        monkeypatch.setitem(entry._CHALLENGE_PATHS, name, tmp_path / Path(path).name)
    monkeypatch.setattr(entry, "_CACHE_VARIABLES", ())
    monkeypatch.setattr(entry, "reuse_freed_memory", lambda: None)
    monkeypatch.setattr(sys, "argv", ["cubes", "model"])
    (tmp_path / "output").mkdir()
    return lambda: runpy.run_module("segrely.app.cubes", run_name="__main__")


def test_masks_are_named_by_case_on_its_own_grid_and_never_mirrored(run_image, cohort, tmp_path):
    names = {"BraTS-GoAT-00017": "LPS", "BraTS-SSA-00002-000": "ASR"}
    for name, axes in names.items():
        (tmp_path / "input" / name).mkdir(parents=True)
        for scan in cohort.glob("Phantom-00000/*-t*"):
            copy = tmp_path / "input" / name / scan.name.replace("Phantom-00000", name)
            reorient(shutil.copyfile(scan, copy), axes)
    shutil.copytree(DEMO_ENSEMBLE, tmp_path / "model")
    (tmp_path / "model/parameters.yaml").write_text("mirroring: true\npredictors: [single]")
    run_image()
    masks = sorted((tmp_path / "output").iterdir())
    assert [path.name for path in masks] == [f"{name}.nii.gz" for name in names]
    plain = app.predict(cohort / "Phantom-00000", models=DEMO_ENSEMBLE, out=tmp_path / "plain")
    expected = load(plain / "Phantom-00000.nii.gz")
    assert set(np.unique(expected)) == {0, 1, 2, 3}
    for name, path in zip(names, masks, strict=True):
        mask, scan = nib.load(path), nib.load(tmp_path / "input" / name / f"{name}-t1n.nii.gz")
        assert (mask.shape, mask.get_data_dtype()) == (scan.shape, np.uint8)
        assert np.array_equal(mask.affine, scan.affine)
        reorient(path, "LPS")
        assert np.array_equal(load(path), expected)


def test_an_image_without_weights_says_so(run_image, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_image()
    assert "holds no weights" in capsys.readouterr().err
