"""What would give a wrong number stops, each stop has a way on, and bad models are scored."""

import json
import re
import shutil
from pathlib import Path

import nibabel as nib
import nnunetv2
import numpy as np
import pytest
import torch
from scipy import special

from segrely import app
from segrely.app import adapter
from segrely.app.cubes import tasks
from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.model.nnunet.members import load_members
from segrely.schemas.parameters import read_model_parameters
from tests.helpers import load, save
from tests.model.nnunet.test_loading import change_checkpoint
from tests.model.stock import random_model
from tests.stored.unpacking import unpack
from tests.tiny import AFFINE, CountingModel, arrays, write_cohort

TRUE = np.zeros((20, 20, 20), np.uint8)
TRUE[2:14, 2:14, 2:14], TRUE[4:12, 4:12, 4:12], TRUE[5:11, 5:11, 5:11] = 2, 3, 1


def folder_of(path, labels, name="P1", affine=AFFINE):
    save(path / f"{name}.nii.gz", np.asarray(labels, np.uint8), affine)
    return path


def numbered(values):
    return np.array([0, *values])[TRUE]


@pytest.fixture
def truth(tmp_path):
    return folder_of(tmp_path / "truth", TRUE, "P1-seg")


def commands(truth, masks):
    out = masks.with_name("results")
    return [
        lambda **more: app.score(truth / "P1-seg.nii.gz", masks / "P1.nii.gz", **more),
        lambda **more: app.score(truth, masks, **more),
        lambda **more: app.check(masks, labels=truth, **more),
        lambda **more: app.evaluate(masks, labels=truth, out=out, workers=1, **more),
    ]


@pytest.mark.parametrize("values", [(2, 1, 3), (3, 2, 1), (2, 3, 1), (1, 1, 1)])
def test_undeclared_labels_that_do_not_fit_stop_every_command(truth, tmp_path, values):
    for run in commands(truth, folder_of(tmp_path / "pred", numbered(values))):
        with pytest.raises(InputError, match=r"(?s)do not fit.*--allow unfit-labels"):
            run()
    for run in commands(truth, tmp_path / "pred")[:3]:
        run(allow="unfit-labels")
        run(pred_scheme="brats2023")


@pytest.mark.parametrize(
    "labels",
    [
        numbered((0, 0, 0)),
        numbered((2, 2, 2)),
        numbered((1, 2, 1)),
        numbered((3, 2, 3)),
        np.roll(TRUE, 9, 0),
        np.random.RandomState(0).randint(0, 4, TRUE.shape),
        (np.roll(TRUE, 11, 0) > 0) & (np.indices(TRUE.shape)[1] < 4),
    ],
)
def test_a_merely_bad_model_is_scored(truth, tmp_path, labels):
    found = app.score(truth, folder_of(tmp_path / "pred", labels))["summary"]
    assert min(region["dice"]["mean"] for region in found.values()) < 0.9


def test_binary_references_stop_masks_of_three_tissues(tmp_path):
    binary = folder_of(tmp_path / "truth", TRUE > 0, "P1-seg")
    with pytest.raises(InputError, match="reference has only one label"):
        app.score(binary, folder_of(tmp_path / "pred", TRUE))
    assert app.score(binary, tmp_path / "pred", scheme="brats2023")["n"] == 1


def test_the_metrics_cube_sends_nothing_until_the_model_or_the_owner_has_spoken(truth, tmp_path):
    masks, sent = folder_of(tmp_path / "pred", numbered((2, 1, 3))), tmp_path / "sent.yaml"

    def run(parameters):
        (tmp_path / "parameters.yaml").write_text(parameters)
        paths = {"parameters_file": tmp_path / "parameters.yaml", "output_path": sent}
        tasks.evaluate(predictions=masks, labels=truth, local_outputs_path=tmp_path / "o", **paths)

    with pytest.raises(InputError, match="do not fit"):
        run("output: submission")
    assert not sent.exists()
    run("output: submission\nallow: [unfit-labels]")
    sent.unlink()
    (masks / "predictions.yaml").write_text("pred_scheme: brats2023")
    run("output: submission")
    assert sent.exists()


def test_masks_beside_references_of_a_dataset_must_declare_their_labels(tmp_path):
    truth = folder_of(tmp_path / "data/labelsTr", numbered((2, 1, 3)))
    names = {"background": 0, "edema": 1, "necrosis": 2, "enhancing": 3}
    (tmp_path / "data/dataset.json").write_text(json.dumps({"labels": names}))
    with pytest.raises(InputError, match="declare no labels"):
        app.evaluate(folder_of(tmp_path / "pred", TRUE), labels=truth, out=tmp_path / "res")


def test_score_does_not_renumber_what_predict_has_renumbered(truth, tmp_path):
    masks = folder_of(tmp_path / "pred", TRUE)
    (masks / "maps").mkdir()
    (masks / "maps/manifest.json").write_text("{}")
    assert app.score(truth, masks, pred_scheme="msd")["summary"]["TC"]["dice"]["mean"] == 1


@pytest.mark.parametrize(("convention", "sizes"), [("leaderboard", 2), ("paper", (1, 1, 3))])
def test_distances_that_would_be_no_millimetres_stop(tmp_path, convention, sizes):
    affine = np.diag([*np.multiply(sizes, (-1, -1, 1)), 1.0])
    truth = folder_of(tmp_path / "truth", TRUE, "P1-seg", affine)
    evaluate = commands(truth, folder_of(tmp_path / "pred", TRUE, affine=affine))[-1]
    with pytest.raises(InputError, match="no millimetres"):
        evaluate(convention=convention)
    assert evaluate(convention=convention, allow="voxel-units").is_file()


def test_a_loose_pair_must_be_borne_out_by_its_masks(truth, tmp_path):
    assert app.score(truth, folder_of(tmp_path / "right", TRUE, "1"))["n"] == 1
    other = folder_of(tmp_path / "other", np.roll(TRUE, (9, 9), (0, 1)) == 2, "1")
    with pytest.raises(InputError, match="may be of other cases"):
        app.score(truth, other)
    assert app.score(truth, other, allow="loose-pairs")["missing"] == 0


@pytest.mark.parametrize(
    ("tops", "cause"), [((1, 1), "count as certain"), ((0.5, 80), "others to 100"), ((1, 80), "")]
)
def test_uncertainty_maps_of_a_doubtful_scale_stop(tmp_path, tops, cause):
    truth, masks = tmp_path / "truth", tmp_path / "pred"
    for name, top in zip(("P1", "P2"), tops, strict=True):
        folder_of(folder_of(truth, TRUE, f"{name}-seg"), TRUE >= 0, f"{name}_brainmask")
        folder_of(masks, TRUE, name)
        for region in ("whole", "core", "enhance"):
            save(masks / f"{name}_unc_{region}.nii.gz", np.float32(top * (TRUE == 3)), AFFINE)
    if cause:
        with pytest.raises(InputError, match=cause):
            app.score(truth, masks)
    assert app.score(truth, masks, allow=["map-scale"] * bool(cause))["n"] == 2


def test_maps_that_are_missing_or_of_other_regions_stop_evaluate(truth, tmp_path):
    masks = folder_of(tmp_path / "pred", TRUE)

    def write(region, labels):
        values = np.float32(0.01 + 0.98 * np.isin(TRUE, labels))
        save(masks / f"maps/single/P1-probability-{region}.nii.gz", values, AFFINE)

    write("WT", (1, 2, 3))
    with pytest.raises(InputError, match=r"(?s)ET.nii.gz: it is missing, and so are 1.*alone"):
        app.evaluate(masks, labels=truth, out=tmp_path / "res")
    write("TC", (3,))
    write("ET", (1, 3))
    with pytest.raises(InputError, match="order of the heads"):
        app.evaluate(masks, labels=truth, out=tmp_path / "res")


@pytest.mark.parametrize(("labels", "cause"), [((1, 3), "fits its TC"), ((), "contradicts")])
def test_an_inner_regions_map_that_is_a_copy_or_blank_stops_evaluate(tmp_path, labels, cause):
    true = np.where(TRUE == 1, 1, np.where(TRUE > 0, 2, 0)).astype(np.uint8)
    true[5:11, 5:11, 5:7] = 3
    truth = folder_of(tmp_path / "truth", true, "P1-seg")
    masks = folder_of(tmp_path / "pred", true)
    for region, own in {"WT": (1, 2, 3), "TC": (1, 3), "ET": labels}.items():
        values = np.float32(0.99 * np.isin(true, own))
        save(masks / f"maps/single/P1-probability-{region}.nii.gz", values, AFFINE)
    with pytest.raises(InputError, match=f"ET.nii.gz: .*{cause}"):
        app.evaluate(masks, labels=truth, out=tmp_path / "res")


@pytest.mark.parametrize(
    "saved_as", [None, lambda key, w: (f"module.{key}", w), lambda key, w: (key, w.half())]
)
def test_the_same_weights_twice_are_no_ensemble(tmp_path, saved_as):
    models = [random_model(tmp_path / "a"), shutil.copytree(tmp_path / "a", tmp_path / "b")]
    if saved_as:
        weights = load_members(models[:1], task=BRATS)[0].network.state_dict()
        weights = dict(saved_as(*each) for each in weights.items())
        change_checkpoint(models[1], lambda saved: saved.update(network_weights=weights))
    with pytest.raises(InputError, match=r"(?s)same weights.*--allow same-weights"):
        load_members(models, task=BRATS)
    assert len(load_members(models, allow=["same-weights"], task=BRATS)) == 2


def test_the_command_and_the_cube_take_the_way_on(cli, tmp_path):
    model, raw = random_model(tmp_path / "model"), write_cohort(tmp_path / "raw", 1)
    line = "predict", raw, "--model", model, "--model", model, "--out", tmp_path / "pred"
    assert [cli(*line, *more)[0] for more in ([], ["--allow", "same"])] == [2, 2]
    assert cli(*line, "--allow", "same-weights")[0] == 0
    (tmp_path / "parameters.yaml").write_text("allow: [same-weights]")
    assert read_model_parameters(tmp_path / "parameters.yaml").allow == ("same-weights",)


def test_an_adapters_members_must_differ(tmp_path):
    def member(scans, _):
        return special.expit(scans[[3, 3, 3]] / scans[3].max())

    raw = write_cohort(tmp_path / "raw", 1)
    assert len(np.unique(arrays()["t2f"])) > 100
    with pytest.raises(InputError, match="members 1 and 3"):
        adapter.predict(raw, members=[member, CountingModel._member(1), member], out=tmp_path / "a")
    adapter.predict(raw, members=[member] * 2, out=tmp_path / "b", allow="same-weights")


def test_nnunets_own_trainers_need_no_allowance(tmp_path):
    sources = Path(nnunetv2.__file__).with_name("training").glob("nnUNetTrainer/**/*.py")
    names = {n for s in sources for n in re.findall(r"class (nnUNetTrainer\w*)", s.read_text())}
    assert len(names) > 50
    path = random_model(tmp_path) / "fold_0/checkpoint_final.pth"
    saved = torch.load(path, weights_only=False)
    for name in names:
        torch.save(saved | {"trainer_name": name}, path)
        assert len(load_members([tmp_path], task=BRATS)) == 1


@pytest.mark.parametrize("written", ["pred/maps/manifest.json", "ranges.csv"])
def test_the_outputs_of_predict_and_apply_are_no_references(tmp_path, written):
    own = folder_of(tmp_path / ("inner" if written == "ranges.csv" else "pred"), TRUE)
    if own.name == "pred":
        folder_of(own / "maps/single", TRUE, "P1")
    (tmp_path / written).write_text("{}")
    with pytest.raises(InputError, match=r"accept: \[automatic_references"):
        app.score(own, folder_of(tmp_path / "masks", TRUE))


@pytest.mark.parametrize(
    ("finding", "affine"), [("voxel_size", np.diag([0.1, 0.1, 0.1, 1])), ("orientation", None)]
)
def test_predict_stops_for_a_header_that_would_spoil_masks_and_volumes(tmp_path, finding, affine):
    raw = tmp_path / "raw"
    (raw / "P1").mkdir(parents=True)
    for number, channel in enumerate(("t1n", "t1c", "t2w", "t2f"), start=1):
        nib.save(nib.Nifti1Image(np.float32(TRUE * number), affine), raw / f"P1/P1-{channel}.nii")

    def predict():
        members = [lambda scans, _: np.float32(scans[:3] > 0)]
        return adapter.predict(raw, members=members, out=tmp_path / "masks", workers=1)

    with pytest.raises(InputError, match=rf"accept: \[{finding}"):
        predict()
    (raw / "site.yaml").write_text(f"accept: [{finding}]")
    assert (predict() / "P1.nii.gz").is_file()


def test_apply_gives_no_volumes_for_voxels_of_no_clinical_size(tmp_path):
    unpack(tmp_path, version=2)
    shutil.copytree(tmp_path / "audited/predictions", masks := tmp_path / "own")
    (masks / "maps/manifest.json").unlink()
    path = min(masks.glob("*.nii.gz"))
    save(path, load(path), np.diag([0.1, 0.1, 0.1, 1]))
    with pytest.raises(InputError, match=r"accept: \[voxel_size"):
        app.apply(masks, calibration=tmp_path / "calibration", out=tmp_path / "out", workers=1)
