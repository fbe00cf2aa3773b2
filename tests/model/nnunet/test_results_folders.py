"""Results folders as nnU-Net and its users leave them."""

import json
import re
import shutil
from pathlib import Path

import nnunetv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.postprocessing.remove_connected_components import (
    remove_all_but_largest_component_from_segmentation as keep_largest,
)
from scipy import ndimage

from segrely import app
from segrely.app.benchmark.weights import weight_files
from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.model.nnunet.folders import find_checkpoints
from segrely.model.nnunet.members import STOCK_TRAINER, load_members
from segrely.model.nnunet.network import build_network
from segrely.model.nnunet.stock import load_stock_members
from segrely.model.passes.postprocessing import postprocessed, read_steps, shared_steps
from tests.helpers import DEMO_ENSEMBLE, blobs, load
from tests.model.nnunet.test_loading import change_checkpoint
from tests.model.stock import random_model


def choose(results, *steps, name=keep_largest.__name__):
    (folder := results / "crossval_results_folds_0").mkdir(exist_ok=True)
    options = [{"labels_or_regions": step} for step in steps]
    chosen = {"postprocessing_fns": [name] * len(steps), "postprocessing_kwargs": options}
    (folder / "postprocessing.json").write_text(json.dumps(chosen))


@given(st.integers(0, 999), st.lists(st.sampled_from([(1,), (3,), (1, 3), (1, 2, 3)]), max_size=3))
def test_postprocessing_equals_nnunets(seed, steps):
    expected = labels = (blobs(seed) + 2 * blobs(seed + 1, share=0.04)).astype(np.uint8)
    for step in steps:
        expected = keep_largest(expected, step)
    assert np.array_equal(postprocessed(labels, tuple(steps)), expected)


def test_steps_are_in_the_masks_labels_or_stop_the_run(tmp_path):
    meaning = {1: 2, 2: 1, 3: 3, 4: 0}
    choose(tmp_path, [[1, 2], 3], 2)
    assert read_steps(tmp_path, meaning) == ((1, 2, 3), (1,))
    for step, name in ((4, keep_largest.__name__), (1, "custom")):
        choose(tmp_path, step, name=name)
        with pytest.raises(InputError, match="cannot be applied"):
            read_steps(tmp_path, meaning)
    next(tmp_path.rglob("*.json")).rename(tmp_path / "postprocessing.pkl")
    with pytest.raises(InputError, match="opens no pickle"):
        load_members([random_model(tmp_path)], task=BRATS)
    assert load_members([tmp_path], allow=["no-postprocessing"], task=BRATS)[0].postprocessing == ()
    with pytest.raises(InputError, match="members differ"):
        shared_steps([((1,),), ()])


def test_postprocessed_masks_are_scored_and_shipped(cohort, tmp_path):
    model = shutil.copytree(next(DEMO_ENSEMBLE.glob("seed1/*")), tmp_path / "model")
    case, lesions = cohort / "Phantom-00001", []
    for out in (tmp_path / "plain", tmp_path / "pruned"):
        app.predict(case, models=model, out=out)
        lesions.append(ndimage.label(load(out / "Phantom-00001.nii.gz"), np.ones((3, 3, 3)))[1])
        choose(model, [1, 2, 3])
    assert lesions[0] > lesions[1] == 1
    app.evaluate(out, labels=case, out=tmp_path / "res")
    assert "postprocessed: true" in (tmp_path / "res/submission.yaml").read_text()
    assert any("postprocessing.json" in name for name in weight_files([model]))


def test_one_configuration_runs(tmp_path, caplog):
    for name in ("2d", "3d_lowres", "3d_fullres"):
        (tmp_path / f"T__P__{name}/fold_0").mkdir(parents=True)
    best = tmp_path / "T__P__3d_fullres/fold_0/checkpoint_best.pth"
    best.touch()
    with pytest.raises(InputError, match=r"it has checkpoint_best\.pth"):
        find_checkpoints([tmp_path])
    final = best.rename(best.with_name("checkpoint_final.pth"))
    assert find_checkpoints([tmp_path]) == [final]
    assert "only 3d_fullres runs" in caplog.text
    shutil.rmtree(final.parents[1])
    with pytest.raises(InputError, match="2d, 3d_lowres"):
        find_checkpoints([tmp_path])


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "model.net."])
def test_a_wrappers_prefix_changes_no_weight(tmp_path, prefix):
    (plain,) = load_members([random_model(tmp_path)], task=BRATS)
    weights = plain.network.state_dict()
    wrapped = {prefix + key: value for key, value in weights.items()}
    change_checkpoint(tmp_path, lambda saved: saved.update(network_weights=wrapped))
    torch.testing.assert_close(
        load_members([tmp_path], task=BRATS)[0].network.state_dict(), weights
    )


def test_the_batch_norm_trainers_network_runs(tmp_path):
    plans = json.loads((random_model(tmp_path) / "plans.json").read_text())
    design = next(iter(plans["configurations"].values()))["architecture"]
    design["arch_kwargs"]["norm_op"] = "torch.nn.BatchNorm3d"
    network, tile = build_network(design, 4, 4, tmp_path), torch.randn(1, 4, 16, 16, 16) + 2
    with torch.no_grad():
        network(tile)
        changes = {"network_weights": network.state_dict(), "trainer_name": "nnUNetTrainerBN"}
        change_checkpoint(tmp_path, lambda saved: saved.update(changes))
        assert torch.equal(
            load_members([tmp_path], task=BRATS)[0].network(tile), network.eval()(tile)
        )


def test_a_failed_import_is_not_blamed_on_a_missing_trainer(tmp_path, monkeypatch):
    model = random_model(tmp_path / "model")
    (tmp_path / "broken_package.py").write_text("raise RuntimeError('an operator is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        "nnunetv2.inference.predict_from_raw_data.recursive_find_trainer_class_by_name",
        lambda name: __import__("broken_package"),
    )
    with pytest.raises(InputError, match=r"an import failed in .*broken_package") as refusal:
        load_stock_members(find_checkpoints([model]), torch.device("cpu"), None, BRATS)
    assert "trainer" not in refusal.value.fix


def test_fold_all_runs_alone_or_when_it_is_named(tmp_path):
    model = random_model(tmp_path)
    shutil.copytree(model / "fold_0", model / "fold_all")

    def folds(*given):
        return [path.parent.name for path in find_checkpoints(given)]

    assert folds(model) == folds(tmp_path) == ["fold_0"]
    assert folds(model / "fold_all") == ["fold_all"]
    shutil.rmtree(model / "fold_0")
    assert folds(model) == ["fold_all"]


def test_each_of_nnunets_own_trainers_is_known():
    folder = Path(nnunetv2.__file__).with_name("training") / "nnUNetTrainer"
    sources = "\n".join(path.read_text() for path in folder.rglob("*.py"))
    names = re.findall(r"(?m)^class (nnUNetTrainer\w*)", sources)
    assert len(names) > 50
    assert [name for name in names if not re.fullmatch(STOCK_TRAINER, name)] == []
