"""Each estimator against a plain computation with torch, on a model that needs one tile."""

import json
import shutil

import numpy as np
import pytest
import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from scipy import ndimage, stats

from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.model.nnunet.members import load_members
from segrely.model.opening import open_engine
from segrely.model.passes.plan import plan_passes
from segrely.prep.intake.search import find_cases
from segrely.schemas.predictors import PredictorSettings
from tests.helpers import load
from tests.model.stock import (
    REGIONS,
    SOFTMAX,
    our_prediction,
    random_model,
    region_maps,
    softmax_regions,
    stock_in_float32,
    stock_prediction,
)

PATCH = (40, 48, 40)
DROPOUT = {
    "dropout_op": "torch.nn.modules.dropout.Dropout3d",
    "dropout_op_kwargs": {"p": 0.25},
    "norm_op": "torch.nn.modules.batchnorm.BatchNorm3d",
}


@pytest.fixture
def case(cohort):
    return cohort / "Phantom-00001"


def scans_of(case):
    return find_cases(case, BRATS, references="unread").complete_cases()[0].scans


class PlainRun:
    """nnU-Net's network on the padded z-scores, with none of segrely's code."""

    def __init__(self, model, case):
        plan = json.loads((model / "plans.json").read_text())["configurations"]["parent"]
        self.network = get_network_from_plans(*plan["architecture"].values(), 4, 4, False, False)
        saved = torch.load(model / "fold_0/checkpoint_final.pth", weights_only=False)
        self.network.load_state_dict(saved["network_weights"])
        self.network.eval()
        scans = np.stack([load(path).T for path in scans_of(case)])
        self.foreground = ndimage.binary_fill_holes(scans.any(axis=0))
        (box,) = ndimage.find_objects(self.foreground.astype(int))
        margins = [size - (side.stop - side.start) for size, side in zip(PATCH, box, strict=True)]
        self.inside = np.pad(self.foreground[box], [(m // 2, m - m // 2) for m in margins])
        self.scores = stats.zscore(scans[:, self.foreground], axis=1)

    def regions(self, flip=(), gains_and_shifts=None):
        gains, shifts = np.transpose(gains_and_shifts or [(1, 0)] * 4)[..., None]
        tile = np.zeros((4, *PATCH), np.float32)
        tile[:, self.inside] = self.scores * gains + shifts
        dims = [axis + 2 for axis in flip]
        with torch.no_grad():
            logits = self.network(torch.from_numpy(tile)[None].flip(dims)).flip(dims)
        return softmax_regions(logits[0].softmax(0).numpy()[:, self.inside])

    def in_foreground(self, counts):
        return region_maps(counts).transpose(0, 3, 2, 1)[:, self.foreground]


def assert_reduces(prediction, passes, in_foreground):
    def bits(p):
        return stats.bernoulli(np.clip(p, 0, 1).astype(float)).entropy() / np.log(2)

    mean, variance = np.mean(passes, axis=0), np.var(passes, axis=0)
    assert variance.mean() > 1e-5
    np.testing.assert_allclose(in_foreground(prediction.probabilities), mean, atol=1e-4)
    np.testing.assert_allclose(
        in_foreground(prediction.disagreement_sd), np.sqrt(variance), atol=1e-4
    )
    information = bits(mean) - bits(np.array(passes)).mean(axis=0)
    np.testing.assert_allclose(
        in_foreground(prediction.sqrt_mutual_information) ** 2, information, atol=1e-4
    )


def test_the_ensemble_and_tta_at_one_budget(case, tmp_path):
    models = [random_model(tmp_path / str(n), seed=n, patch_size=PATCH) for n in range(3)]
    predictor_settings = PredictorSettings(
        ("single", "ensemble", "tta", "tta-9"), 5, mutual_information=True
    )
    found = our_prediction(models, case, predictor_settings).predictions
    runs = [PlainRun(model, case) for model in models]
    assert_reduces(found["ensemble"], [run.regions() for run in runs], runs[0].in_foreground)
    plan = plan_passes(load_members(models, task=BRATS), predictor_settings, mirroring=False)
    assert [len(plan[name]) for name in predictor_settings.predictors] == [1, 3, 3, 9]
    assert len({each.flips for each in plan["tta-9"]}) == 8
    changes = np.array([each.gains_and_shifts for each in plan["tta-9"][1:]]) - (1, 0)
    assert 0.08 < np.abs(changes).max() <= 0.1
    for name in ("tta", "tta-9"):
        passes = [runs[0].regions(*each.flips, each.gains_and_shifts) for each in plan[name]]
        assert_reduces(found[name], passes, runs[0].in_foreground)


def test_mc_dropout_with_frozen_batch_norm(case, tmp_path):
    model = random_model(tmp_path, patch_size=PATCH, network=DROPOUT)
    predictor_settings = PredictorSettings(("single", "dropout-4"), mutual_information=True)
    found, run = (
        our_prediction([model], case, predictor_settings).predictions,
        PlainRun(model, case),
    )
    np.testing.assert_allclose(
        run.in_foreground(found["single"].probabilities), run.regions(), atol=1e-4
    )

    def drop(layer, given, output):
        generator = torch.Generator().manual_seed(stream.randint(2**31))
        kept = torch.rand((1, output.shape[1], 1, 1, 1), generator=generator) >= 0.25
        return output * kept / 0.75

    for layer in run.network.modules():
        if isinstance(layer, torch.nn.Dropout3d):
            layer.register_forward_hook(drop)
    passes = []
    for each in plan_passes(load_members([model], task=BRATS), predictor_settings, mirroring=False)[
        "dropout-4"
    ]:
        stream = np.random.RandomState(each.dropout_seed)
        passes.append(run.regions())
    assert_reduces(found["dropout-4"], passes, run.in_foreground)


@pytest.mark.parametrize(
    ("name", "layer"),
    [("tta-3", "Dropout3d"), ("dropout-3", "Dropout3d"), ("dropout-3", "Dropout")],
)
def test_a_seed_repeats_whatever_else_runs_and_another_differs(case, tmp_path, name, layer):
    model = random_model(tmp_path, network=DROPOUT | {"dropout_op": f"torch.nn.{layer}"})
    runs = (((name,), 1), (("single", "tta-2", name), 1), ((name,), 2))
    first, again, other = (
        region_maps(
            our_prediction([model], case, PredictorSettings(*run)).predictions[name].disagreement_sd
        )
        for run in runs
    )
    assert (first == again).all()
    assert (first != other).any()


@pytest.mark.parametrize(
    ("predictors", "mirroring", "cause"),
    [
        (("dropout",), False, "has no dropout"),
        (("ensemble",), False, "only member"),
        (("single", "single_mirrored"), True, "--mirroring"),
        (("single", "single_mirrored"), False, "forbids mirroring"),
    ],
)
def test_what_would_measure_nothing_is_refused(case, tmp_path, predictors, mirroring, cause):
    with pytest.raises(InputError, match=cause):
        our_prediction(
            [random_model(tmp_path, mirror=())],
            case,
            PredictorSettings(predictors),
            mirroring=mirroring,
        )


def test_mirroring_on_and_off_in_one_run_with_their_pass_counts(case, tmp_path):
    models = [random_model(tmp_path / str(n), seed=n, patch_size=PATCH) for n in range(2)]
    both = PredictorSettings(("ensemble", "single_mirrored", "ensemble_mirrored", "tta"))
    with open_engine(models, both, device="cpu", task=BRATS) as engine:
        assert list(engine.inference.passes.values()) == [2, 8, 16, 2]
        assert engine.inference.mirroring is False
    found = our_prediction(models, case, both).predictions
    for name, mirroring in (("ensemble", False), ("ensemble_mirrored", True)):
        alone = our_prediction(models, case, mirroring=mirroring).predictions["ensemble"]
        assert (
            region_maps(found[name].disagreement_sd) == region_maps(alone.disagreement_sd)
        ).all()


@pytest.mark.parametrize("dataset", [SOFTMAX, REGIONS])
def test_folds_averaged_as_logits_equal_stocks(case, tmp_path, dataset):
    model = random_model(tmp_path / "a", dataset, spacing=[5] * 3)
    shutil.move(random_model(tmp_path / "b", dataset, seed=1) / "fold_0", model / "fold_1")
    with stock_in_float32():
        mask, heads = stock_prediction(model, scans_of(case))
    expected = heads if dataset is REGIONS else softmax_regions(heads)
    ours, default = (
        our_prediction([model], case, average=average).predictions["ensemble"]
        for average in ("logits", "probabilities")
    )
    np.testing.assert_allclose(region_maps(ours.probabilities), expected, atol=1e-4)
    assert np.count_nonzero(ours.labels != mask) <= 0.002 * np.count_nonzero(mask)
    assert np.abs(region_maps(default.probabilities) - expected).max() > 0.01
    assert (region_maps(ours.disagreement_sd) == region_maps(default.disagreement_sd)).all()
