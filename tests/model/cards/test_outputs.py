"""What the heads of a network behind a card mean, and that NumPy reduces them as torch does."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from segrely.app.adapter import with_card
from segrely.core.errors import InputError
from segrely.core.image.foreground import cropped
from segrely.core.image.probability_codes import as_fractions
from segrely.core.task.brats import BRATS
from segrely.core.task.descriptions import task_of
from segrely.model.opening import open_engine
from segrely.model.passes.heads import Heads
from segrely.model.passes.reduction import Reduction, in_slabs
from segrely.prep.phantoms import make_phantom
from segrely.schemas.predictors import PredictorSettings
from tests.carded import predicted, write_onnx
from tests.helpers import volume
from tests.model.stock import random_model

SHAPE = (8, 7, 6)
LIVER = task_of({"channels": ["MR"], "labels": {"liver": 1, "tumour": 4}}, "test")
SCAN = cropped([volume(np.ones(SHAPE, np.float32, order="F"))])
BRAIN = cropped([volume(np.ones(SHAPE, np.float32, order="F"))] * 4)


def logits(count, seed=0):
    return np.random.default_rng(seed).normal(0, 3, (count, *SHAPE)).astype(np.float32)


def giving(returned, **card):
    return with_card(lambda *_: returned, **{"output": "logits"} | card)


@given(st.permutations(["background", "Liver", "tumour"]), st.booleans())
def test_named_classes_are_found_in_any_order(names, as_logits):
    heads = special.softmax(own := logits(3), axis=0)
    output = {"output": "logits" if as_logits else "probabilities"}
    mask, maps, *_ = predicted(
        [giving(own if as_logits else heads, heads=names, **output)], LIVER, SCAN
    )
    labels = [{"background": 0, "Liver": 1, "tumour": 4}[name] for name in names]
    np.testing.assert_array_equal(mask, np.take(labels, heads.argmax(axis=0)))
    np.testing.assert_allclose(maps["tumour"], heads[names.index("tumour")], atol=1e-5)


def test_brats_regions_and_tissues_are_found_by_name():
    own = logits(3)
    mask, maps, *_ = predicted([giving(own, heads=["TC", "WT", "ET"])], BRATS, BRAIN)
    np.testing.assert_array_equal(mask, np.select([own[2] > 0, own[0] > 0, own[1] > 0], [3, 1, 2]))
    np.testing.assert_allclose(maps["WT"], special.expit(own[1]), atol=1e-5)
    names = ["background", "edema", "necrosis", "enhancing tumor"]
    mask, *_ = predicted([giving(own := logits(4), heads=names)], BRATS, BRAIN)
    np.testing.assert_array_equal(mask, np.take([0, 2, 1, 3], own.argmax(axis=0)))


def test_regions_in_another_order_stop(tmp_path):
    scans = cropped(make_phantom(0, 0, spacing_mm=4.0).scans)
    kernel, levels = np.zeros((3, 4, 1, 1, 1)), np.array([0.5, -1, 1.5])
    kernel[:, 3] = 1
    card = {"normalisation": "zscore_nonzero", "crop": True}
    net = write_onnx(tmp_path / "net.onnx", kernel, -levels - 1.1, **card)
    with pytest.raises(InputError, match=r"(?s)its TC would enclose its WT.*heads: \[WT, TC, ET"):
        predicted([net], BRATS, scans)
    function = with_card(
        lambda x, _: x[3] - 1.1 - levels[:, None, None, None], output="logits", **card
    )
    with pytest.raises(InputError, match="its TC would enclose its WT"):
        predicted([function], BRATS, scans)
    write_onnx(net, kernel, -levels - 1.1, heads=["TC", "WT", "ET"], **card)
    assert predicted([net], BRATS, scans)[0].any()


NESTED = task_of(
    {"channels": ["MR"], "labels": {"a": 1, "b": 2}, "regions": {"ab": [1, 2], "a": 1, "b": 2}}, "t"
)


@pytest.mark.parametrize(
    ("task", "member", "said"),
    [
        (LIVER, giving(special.softmax(logits(3), axis=0)), "no logits.*output: probabilities"),
        (LIVER, giving(special.expit(logits(2) * 3)), "no logits"),
        (LIVER, giving(logits(3), output="probabilities"), "not logits.*output: logits"),
        (LIVER, giving(logits(5)), r"shape \(5, 8, 7, 6\).*\(2, 8, 7, 6\) or \(3, 8, 7, 6\)"),
        (LIVER, giving(None), r"shape \(\)"),
        (LIVER, giving(logits(3).astype(int)), "int64"),
        (LIVER, giving(logits(3), heads=["bg", "liver", "liver"]), "background, liver, tumour"),
        (LIVER, giving(logits(2), heads=["liver", "kidney"]), "not the task's"),
        (LIVER, giving(special.softmax(logits(2), 0), output="probabilities"), "has 3 classes"),
        (NESTED, giving(logits(3)), "classes or regions"),
    ],
)
def test_an_output_that_would_be_misread_stops(task, member, said):
    with pytest.raises(InputError, match=f"(?s)member 1 on .*{said}"):
        predicted([member], task, SCAN)


def test_a_tensor_with_gradients_and_a_lone_head_without_its_axis_are_taken():
    task, own = task_of({"channels": ["MR"], "labels": {"liver": 1}}, "test"), logits(1)[0]
    _, maps, *_ = predicted([giving(torch.tensor(own, requires_grad=True) * 1)], task, SCAN)
    np.testing.assert_allclose(maps["liver"], special.expit(own), atol=1e-5)


@given(st.integers(0, 99), st.integers(2, 12), st.integers(1, 4), st.booleans())
def test_numpy_and_torch_store_the_same_maps(seed, classes, passes, are_regions):
    labels = {f"organ {n}": n for n in range(1, classes)}
    task = task_of({"channels": ["MR"], "labels": labels}, "test")
    heads = Heads(are_regions, (*range(are_regions, classes),), task, (*range(classes - 1),))
    air, found = np.random.default_rng(seed).random(SHAPE) < 0.3, []
    for made in (np.asarray, torch.from_numpy):
        reduction = Reduction(heads, passes, made(air), list, of_logits=False, information=True)
        for number in range(passes):
            for output in in_slabs(made(logits(len(heads.labels), seed + number)), heads):
                reduction.add(output)
        found.append([np.asarray(each) for each in (reduction.result.mask, *reduction.result.maps)])
    np.testing.assert_array_equal(found[0][0], found[1][0])
    for ours, theirs in zip(found[0][1:], found[1][1:], strict=True):
        # The last bit may put a value on the other side of a step.
        assert (ours != theirs).mean() < 0.005
        np.testing.assert_allclose(as_fractions(ours), as_fractions(theirs), atol=0.02)


def test_an_nnunet_and_a_function_form_one_ensemble(tmp_path):
    scans, nnunet = cropped(make_phantom(0, 0, spacing_mm=8.0).scans), random_model(tmp_path)
    function = with_card(lambda given, _: given, normalisation="zscore", output="logits")

    def maps_of(*models):
        name = "ensemble" if models[1:] else "single"
        with open_engine(models, PredictorSettings((name,)), task=BRATS, first=scans) as engine:
            found = engine.predict(scans, "case").predictions[name].probabilities["TC"]
        return as_fractions(found.on_grid(scans.grid.shape))

    expected = (maps_of(nnunet) + maps_of(function)) / 2
    np.testing.assert_allclose(maps_of(function, nnunet), expected, atol=0.008)
