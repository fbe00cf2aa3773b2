"""Large samples go through in slabs, and their maps are packed. Small ones stand in for them."""

import tracemalloc
import weakref
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from scipy import special
from torch.overrides import TorchFunctionMode

from segrely import app
from segrely.core.image import many_maps
from segrely.core.image.boxes import Crop
from segrely.core.image.foreground import cropped
from segrely.core.image.probability_codes import NEVER, all_codes, as_fractions
from segrely.core.image.volume import Grid, Volume
from segrely.core.runtime.progress import StageTimes
from segrely.core.task.descriptions import task_of
from segrely.metrics.case.records import GroundTruth, PredictedSample
from segrely.metrics.case.scorer import CaseScorer
from segrely.model.opening import open_engine
from segrely.model.passes import slabs
from segrely.prep.phantoms import write_phantoms
from segrely.schemas.cohort.site_files import CaseInfo
from segrely.schemas.conditions import CLEAN
from segrely.schemas.parameters import RunOptions
from segrely.schemas.predictions.records import Prediction
from segrely.schemas.predictors import PredictorSettings
from segrely.schemas.prepared import Strength
from segrely.schemas.study import Study
from tests.helpers import DEMO_ENSEMBLE, volume
from tests.model.stock import our_prediction, random_model
from tests.model.test_estimators import DROPOUT


def organs(count):
    dataset = {"labels": {"background": 0, **{f"organ {n}": n for n in range(1, count + 1)}}}
    return dataset, task_of({"channels": ["MR"], **dataset}, "test")


def treat_all_as_large(monkeypatch, values_in_a_slab=20_000):
    monkeypatch.setattr(many_maps, "MOST_HELD_VALUES", 0)
    monkeypatch.setattr(slabs, "_MOST_WHOLE_VALUES", 0)
    monkeypatch.setattr(slabs, "_WHOLE_COPIES", 100)
    monkeypatch.setattr(slabs, "_VALUES_IN_A_SLAB", values_in_a_slab)


def scan_of(shape, spacing, codes="LPS"):
    values = np.asfortranarray(np.random.default_rng(0).normal(100, 20, shape), np.float32)
    grid = Grid(shape, np.diag([-spacing[0], -spacing[1], spacing[2], 1.0]), spacing)
    return cropped([Volume(values, replace(grid, stored_codes=codes))])


def members(folder, dataset, *configurations):
    own = {"channels": "MR", "inputs": 1, "patch_size": [16, 16, 16], "use_mask_for_norm": [False]}
    own["normalization_schemes"] = ["ZScoreNormalization"]
    return [
        random_model(folder / str(seed), dataset, seed=seed, **own | each)
        for seed, each in enumerate(configurations)
    ]


def arrays_of(output):
    return {
        (name, kind, region): crop.values
        for name, each in output.predictions.items()
        for kind, crops in enumerate([{"labels": each.labels}, *each.maps])
        for region, crop in crops.items()
    }


@pytest.mark.parametrize("dtype", [np.int16, np.uint16])
def test_packing_keeps_every_value_in_its_place(dtype):
    maps = np.random.default_rng(0).permutation(all_codes(np.dtype(dtype))).reshape(2, 8, 64, 64)
    packed = many_maps.PackedMaps(maps.shape)
    for slab in np.split(maps, [1, 4], axis=1):
        packed.append(slab)
    for crop, expected in zip(packed.crops("ab", (1, 2, 3)).values(), maps, strict=True):
        np.testing.assert_array_equal(crop.values, expected.T, strict=True)
        assert (crop.origin, crop.fill) == ((1, 2, 3), NEVER if dtype == np.int16 else 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("codes", "spacing", "plans"),
    [
        ("LPS", (4, 4, 4), {}),
        ("RAI", (3, 5, 2.5), {}),
        ("IAL", (3, 3, 7), {}),
        ("ASL", (2, 2, 13), {}),
        ("LPS", (3, 3, 1), {"transpose_forward": [1, 0, 2], "transpose_backward": [1, 0, 2]}),
    ],
)
def test_slabs_give_the_whole_volumes_maps(tmp_path, monkeypatch, codes, spacing, plans):
    (dataset, task), scans = organs(3), scan_of((22, 19, 29), spacing, codes)
    models = members(tmp_path, dataset, {"plans": plans}, {"spacing": [5, 3, 4]})
    settings = PredictorSettings(("single", "ensemble", "tta-2"), mutual_information=True)
    with open_engine(models, settings, RunOptions(), device="cpu", task=task) as engine:
        whole = engine.predict(scans, "")
        treat_all_as_large(monkeypatch, 5000)
        in_slabs = engine.predict(scans, "")
    assert isinstance(in_slabs.predictions["tta-2"].probabilities, many_maps.OnDemand)
    found, expected = arrays_of(in_slabs), arrays_of(whole)
    assert found.keys() == expected.keys()
    # Tiles may be summed in another order, so a value on the edge of a stored step may cross it.
    for key, values in found.items():
        assert np.mean(values != expected[key]) < 0.002, key
        assert not key[1] or np.abs(as_fractions(values) - as_fractions(expected[key])).max() < 0.01


@pytest.mark.slow
def test_passes_in_turns_keep_their_dropout_and_order_of_heads(cohort, tmp_path, monkeypatch):
    labels = {"labels": {"background": 0, "ED": 1, "ET": 2, "NCR": 3}}
    model = random_model(tmp_path, labels, network=DROPOUT)
    run = [model], cohort / "Phantom-00000", PredictorSettings(("dropout-3",))
    expected = our_prediction(*run).predictions["dropout-3"]
    treat_all_as_large(monkeypatch)
    found = our_prediction(*run).predictions["dropout-3"]
    for ours, theirs in zip(found.maps[:2], expected.maps[:2], strict=True):
        np.testing.assert_allclose(ours["TC"].astype(int), theirs["TC"], atol=1)


class PeakOfTensors(TorchFunctionMode):
    """The most bytes that the tensors made inside it held at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_function__(self, function, _, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and result.untyped_storage() not in self.sizes:
            self.sizes[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self.sizes.values()))
        return result


@pytest.mark.slow
def test_an_ensemble_holds_little_more_than_one_members_logits(tmp_path, monkeypatch):
    (dataset, task), shape = organs(40), (16, 16, 240)
    models, scans = members(tmp_path, dataset, {}, {}), scan_of(shape, (4, 4, 4))
    treat_all_as_large(monkeypatch, 4 * 41 * 16 * 16)
    with open_engine(models, device="cpu", task=task) as engine, PeakOfTensors() as tensors:
        engine.predict(scans, "")
    # At this size, half of it is the networks and their input.
    assert 0.1 < tensors.peak / (41 * 4 * np.prod(shape)) < 1.2


def test_scoring_holds_one_regions_maps_and_masks_at_a_time():
    def peak_bytes(count):
        (_, task), random, shape = organs(count), np.random.default_rng(0), (32, 32, 32)
        packed, reference = many_maps.PackedMaps((count, *shape)), np.zeros(shape, np.uint8, "F")
        packed.append(random.choice(np.array([-4352] * 30 + [8], np.int16), (count, *shape)))
        # As of an untrained network, every region is scattered over the whole image.
        labels = Crop(np.asfortranarray(random.integers(1, 31, shape, np.uint8) % (count + 1)))
        prediction = Prediction(labels, packed.crops(task.regions, (0, 0, 0)))
        truth = GroundTruth(Crop(reference), volume(reference).grid)
        study = Study((CLEAN,), convention="plain", decisions="none", task=task)
        scorer = CaseScorer(CaseInfo("a", "a", "", "", ""), truth, study, StageTimes())
        tracemalloc.start()
        try:
            scorer.add(PredictedSample(CLEAN, Strength(), {"single": prediction}))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak_bytes(2)  # Tables are made once.
    assert peak_bytes(30) < 1.5 * peak_bytes(2)


@pytest.mark.parametrize("log_odds", [True, False])
def test_a_functions_maps_are_the_same_in_slabs(monkeypatch, log_odds):
    task, scans = organs(9)[1], scan_of((7, 6, 11), (1, 1, 1))
    heads = special.softmax(np.random.default_rng(0).normal(0, 3, (3, 10, 7, 6, 11)), axis=1)
    functions = [lambda *_, own=own: own for own in heads]
    settings = PredictorSettings(mutual_information=True)
    with open_engine(functions, settings, task=task, first=scans, log_odds=log_odds) as model:
        whole = model.predict(scans, "")
        treat_all_as_large(monkeypatch, 1000)
        in_slabs = model.predict(scans, "")
    assert isinstance(in_slabs.predictions["single"].probabilities, many_maps.OnDemand)
    np.testing.assert_equal(arrays_of(in_slabs), arrays_of(whole))


@pytest.mark.slow
def test_a_study_of_large_cases_gives_the_same_bytes_as_the_three_steps(tmp_path, monkeypatch):
    write_phantoms(raw := tmp_path / "raw", 2, seed=0, spacing_mm=4.0)
    app.prepare(raw, study="clean", out=tmp_path / "site", workers=1)
    predict = partial(app.predict, tmp_path / "site/data", models=DEMO_ENSEMBLE, workers=1)
    predict(out=tmp_path / "whole")
    treat_all_as_large(monkeypatch)
    predict(out=tmp_path / "maps")
    whole, maps = (
        [path.read_bytes() for path in sorted((tmp_path / name).rglob("*.nii.gz"))]
        for name in ("whole", "maps")
    )
    assert maps == whole != []
    options = {"study": "clean", "min_cases": 1, "workers": 2}
    study = app.study(raw, models=DEMO_ENSEMBLE, out=tmp_path / "study", **options)
    labels = tmp_path / "site/labels"
    steps = app.evaluate(tmp_path / "maps", labels=labels, out=tmp_path / "steps", min_cases=1)
    for name in (study.name, "cases.csv", "voxel_counts.npz"):
        assert study.with_name(name).read_bytes() == steps.with_name(name).read_bytes(), name
