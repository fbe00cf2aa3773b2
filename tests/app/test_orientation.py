"""A study's `orientation`, at two sites that store the same asymmetric scans as RAS and as LPS."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import yaml

from segrely import app
from segrely.core.errors import InputError
from segrely.core.image.formats import read_volume
from segrely.core.image.nifti import write_volume
from segrely.core.task.descriptions import task_of
from segrely.prep.phantoms import PhantomSize, write_task_phantoms
from segrely.schemas.study import load_study
from tests.carded import write_onnx
from tests.model.stock import random_model

TASK = {"channels": ["CT"], "labels": {"organ": 1}}


def study_file(folder, orientation=None, **keys):
    keys |= {"orientation": orientation} if orientation else {}
    path = folder / f"{orientation}.yaml"
    path.write_text(yaml.safe_dump({"preset": "clean", "min_cases": 1} | keys))
    return path


def site(root, codes, seed=0):
    write_task_phantoms(root, task_of(TASK, "task"), 1, seed=seed, size=PhantomSize((24, 20, 18)))
    for path in root.glob("*/*.nii.gz"):
        write_volume(path, read_volume(path).reoriented(codes))
    return root


@pytest.fixture
def sites(tmp_path):
    return [site(tmp_path / codes, codes) for codes in ("RAS", "LPS")]


@pytest.fixture
def net(tmp_path):
    """It marks the voxel beside each bright one, on the side that its input's order decides."""
    kernel = np.zeros((1, 1, 3, 1, 1))
    kernel[0, 0, 0] = 0.01
    return write_onnx(tmp_path / "net.onnx", kernel, [-2], orientation="as stored")


@pytest.fixture
def nnunet(tmp_path):
    planned = {"normalization_schemes": ["ZScoreNormalization"], "use_mask_for_norm": [False]}
    dataset, plans = {"labels": {"background": 0, "organ": 1}}, {"image_reader_writer": "NibabelIO"}
    return random_model(tmp_path / "m", dataset, channels="CT", inputs=1, plans=plans, **planned)


def masks_in(folder):
    return [read_volume(p).reoriented("LPS").stored.tolist() for p in folder.glob("*.nii.gz")]


@pytest.mark.slow
@pytest.mark.parametrize("stock", [False, True])
def test_an_nnunet_sees_what_a_site_of_that_orientation_would_give(sites, nnunet, tmp_path, stock):
    def masks(raw, orientation):
        study, out = study_file(tmp_path, orientation), tmp_path / f"{raw.name}-{orientation}"
        return masks_in(
            app.predict(raw, models=nnunet, study=study, out=out, stock=stock, workers=1)
        )

    ras, lps = sites
    assert masks(lps, "RAS") == masks(ras, None) != masks(lps, None) == masks(ras, "LPS")


@pytest.mark.slow
def test_two_sites_score_alike_with_the_key_and_pool_only_under_one_value(sites, net, tmp_path):
    def studied(raw, orientation):
        out = tmp_path / f"{raw.name}-{orientation}"
        app.study(raw, models=net, study=study_file(tmp_path, orientation), out=out, workers=1)
        return out

    def scores(out):
        return pd.read_csv(out / "local/cases.csv")[["dice", "hd95", "ece"]].to_numpy().tolist()

    fixed, unfixed = ([studied(raw, each) for raw in sites] for each in ("RAS", None))
    assert scores(fixed[0]) == scores(fixed[1]) == scores(unfixed[0]) != scores(unfixed[1])
    assert "orientation RAS" in (fixed[0] / "local/report.html").read_text()
    with pytest.raises(InputError, match=r"as each is stored, and .* in the orientation RAS"):
        app.pool([fixed[0], unfixed[1]], out=tmp_path / "mixed")
    both = [unfixed[0], studied(site(tmp_path / "other", "LPS", seed=1), None)]
    assert "no submission tells" in app.pool(both, out=tmp_path / "pooled").read_text()


def test_prepared_samples_keep_their_orientation_through_the_steps(sites, net, tmp_path):
    study = study_file(tmp_path, "RAS")
    data = app.prepare(sites[1], study=study, out=tmp_path / "site", workers=1) / "data"
    assert nib.aff2axcodes(nib.load(next(data.glob("*/*.nii.gz"))).affine) == (*"RAS",)
    for number, task in enumerate([None, sites[1] / "task.yaml"]):
        out = app.predict(data, models=net, task=task, out=tmp_path / str(number), workers=1)
        assert json.loads((out / "maps/manifest.json").read_text())["task"]["orientation"] == "RAS"
    other = study_file(tmp_path, "LPS")
    with pytest.raises(InputError, match="prepared with the scans in the orientation RAS"):
        app.predict(data, models=net, study=other, out=tmp_path / "other")
    with pytest.raises(InputError, match="prepared with the scans in the orientation RAS"):
        app.evaluate(out, labels=data.parent, study=other, out=tmp_path / "results")


@pytest.mark.parametrize(("predicted", "scored"), [("RAS", None), (None, "RAS")])
def test_masks_are_not_filed_under_another_orientation(sites, net, tmp_path, predicted, scored):
    study = study_file(tmp_path, predicted)
    masks = app.predict(sites[1], models=net, study=study, out=tmp_path / "masks", workers=1)
    with pytest.raises(InputError, match="it was predicted with the scans"):
        app.evaluate(masks, labels=sites[1], study=study_file(tmp_path, scored), out=tmp_path / "r")


@pytest.mark.slow
def test_an_audit_turns_the_scans_too(sites, tmp_path):
    net = write_onnx(tmp_path / "net.onnx", np.full((1, 1, 1, 1, 1), 0.01), [-2])
    with pytest.raises(InputError, match="stored as RAS"):
        app.audit(sites[0], models=net, study=study_file(tmp_path), out=tmp_path / "a", workers=1)
    study = study_file(tmp_path, "LPS", conditions=["blur-1.0"], predictors=["tta-2"])
    app.audit(sites[0], models=net, study=study, out=tmp_path / "b", workers=1)


def test_a_header_without_an_orientation_is_not_turned_unasked(sites, tmp_path):
    for path in sites[0].glob("*/*.nii.gz"):
        nib.save(nib.Nifti1Image(np.asarray(nib.load(path).dataobj), None), path)
    app.prepare(sites[0], study=study_file(tmp_path), out=tmp_path / "a", workers=1)
    with pytest.raises(InputError, match="gives no orientation"):
        app.prepare(sites[0], study=study_file(tmp_path, "RAS"), out=tmp_path / "b", workers=1)


def test_only_a_fixed_orientation_changes_the_hashes(tmp_path):
    def hashes(orientation, **keys):
        study = load_study(study_file(tmp_path, orientation, **keys))
        return study.preparation_hash, study.analysis_hash

    none, stored, ras, lps = (hashes(o, task=TASK) for o in (None, "as stored", "ras", "LPS"))
    assert none == stored
    assert len({*none, *ras, *lps}) == 6
    assert hashes("LPS") == hashes(None)
    with pytest.raises(InputError, match="BraTS is always in LPS"):
        hashes("RAS")
    assert task_of({"channel_names": ["CT"], "labels": {"a": 1}, "orientation": "axial"}, "file")
