"""Training nnU-Net's 2-D configuration, on photographs, single slices and volumes."""

import json

import numpy as np
import pytest
from PIL import Image

from segrely import app
from segrely.core.errors import InputError
from segrely.core.task.descriptions import task_of
from segrely.model.nnunet.members import load_members
from tests.helpers import save
from tests.model.stock import our_prediction, stock_in_float32, stock_prediction
from tests.training import unfinished_copy, weights_in

pytestmark = pytest.mark.slow

BRIEFLY = {"recipe": "tiny", "epochs": 1, "steps_per_epoch": 1, "device": "cpu", "workers": 1}
LABELS = {"background": 0, "spot": 1}


def spotted(number, shape):
    """A noisy image with a bright block, and that block's mask."""
    mask = np.zeros(shape, np.uint8)
    mask[tuple(slice(n // 4, n // 2 + 1 + number) for n in shape)] = 1
    return np.random.default_rng(number).integers(20, 80, shape, np.uint8) + 150 * mask, mask


def volumes(root, shapes, steps=(1, 1, 1)):
    for number, shape in enumerate(shapes):
        scan, mask = spotted(number, shape)
        save(root / f"imagesTr/c{number}_0000.nii.gz", scan, np.diag([*steps, 1.0]))
        save(root / f"labelsTr/c{number}.nii.gz", mask, np.diag([*steps, 1.0]))
    (root / "dataset.json").write_text(json.dumps({"channel_names": {"0": "MR"}, "labels": LABELS}))
    return root


def test_photographs_train_a_model_that_stock_runs_on_their_files(tmp_path):
    raw, out = tmp_path / "raw", tmp_path / "out"
    for folder in ("imagesTr", "labelsTr"):
        (raw / folder).mkdir(parents=True)
    for number in range(3):
        grey, mask = spotted(number, (96, 120))
        colour = np.dstack([grey, 255 - grey, grey // 2])
        Image.fromarray(colour).save(raw / f"imagesTr/c{number}_0000.png")
        Image.fromarray(mask).save(raw / f"labelsTr/c{number}.png")
    document = {"channels": "rgb", "labels": {"spot": 1}, "pixel_mm": 0.01}
    (task := tmp_path / "task.yaml").write_text(json.dumps(document))
    options = BRIEFLY | {"steps_per_epoch": 25, "dropout": 0.05, "task": task}
    app.train(raw, out=out, **options)
    card = json.loads((out / "model_card.json").read_text())
    assert (card["format_version"], card["settings"]["configuration"]) == (2, "2d")
    assert card["network"]["spacing_mm"] == [1, 1]
    (member,) = load_members([out], task=task_of(document, "test"))
    assert (member.mirror_axes, member.has_dropout) == ((1, 2), True)

    for path in raw.glob("*/c[12]*"):
        path.rename(tmp_path / path.name)
    with stock_in_float32():
        mask, _ = stock_prediction(out / "seeds", [raw / "imagesTr/c0_0000.png"])
    ours = our_prediction([out], raw, task=task_of(document, "test")).predictions["single"]
    assert np.mean(ours.labels != mask) < 0.001
    assert np.mean(spotted(0, (96, 120))[1] != mask[:, :, 0].T) < 0.03

    for path in tmp_path.glob("c[12]*"):
        path.rename(raw / ("imagesTr" if "_" in path.name else "labelsTr") / path.name)
    with pytest.raises(InputError, match="trained on 2 of the 3 cases"):
        app.study(raw, models=out, out=tmp_path / "results", task=task, study="clean")
    with pytest.raises(InputError, match="with --configuration 2d"):
        app.train(raw, out=out, configuration="3d_fullres", **options)


def test_slices_of_volumes_train_on_request_and_again_to_the_same_bytes(tmp_path):
    raw = volumes(tmp_path / "raw", [(20, 6, 16)] * 2, steps=(1, 2, 1))
    out = app.train(raw, out=tmp_path / "out", configuration="2d", folds=2, **BRIEFLY)
    (path,) = out.glob("folds/*__2d/plans.json")
    plans = json.loads(path.read_text())
    assert plans["transpose_forward"][0] == 1
    assert plans["configurations"]["2d"]["patch_size"] == [16, 20]
    again = unfinished_copy(out, tmp_path / "again", "fold1_seed1")
    with pytest.raises(InputError, match="with --configuration 2d"):
        app.train(raw, out=again, folds=2, **BRIEFLY)
    app.train(raw, out=again, configuration="2d", folds=2, **BRIEFLY)
    assert weights_in(again) == weights_in(out)


@pytest.mark.parametrize("recipe", ["tiny", "paper"])
def test_single_slices_are_planned_in_their_own_plane_however_thin(tmp_path, recipe):
    raw = volumes(tmp_path / "raw", [(1, 24, 16)] * 2, steps=(0.5, 2, 2))
    path = app.train(raw, out=tmp_path / "out", recipe=recipe, plan_only=True, workers=1)
    ((name, plan),) = json.loads(path.read_text())["configurations"].items()
    assert (name, plan["patch_size"], plan["spacing"]) == ("2d", [16, 24], [2, 2])


@pytest.mark.parametrize(
    ("shapes", "configuration", "cause"),
    [
        ([(24, 16, 1)] * 2, "3d_fullres", "the cases are 2-D images"),
        ([(24, 16, 1), (24, 1, 16)], None, "c1_0000.nii.gz: .*another plane"),
        ([(24, 16, 1), (24, 16, 1), (24, 16, 8)], None, "Give --configuration 2d"),
        ([(24, 16, 8)] * 2, "3d_lowres", "Give 3d_fullres or 2d"),
    ],
)
def test_a_configuration_that_cannot_learn_the_cases_is_refused(
    tmp_path, shapes, configuration, cause
):
    raw = volumes(tmp_path / "raw", shapes)
    with pytest.raises(InputError, match=cause):
        app.train(raw, out=tmp_path / "out", configuration=configuration, **BRIEFLY)
