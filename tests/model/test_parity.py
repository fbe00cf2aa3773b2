import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape

from segrely.core.task.brats import BRATS
from segrely.model.passes.preprocessing import Resampling
from segrely.model.passes.tiles import tile_starts
from segrely.prep.intake.search import find_cases
from tests.helpers import DEMO_ENSEMBLE, load, save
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

TO_BRATS = np.array([0, 2, 1, 3])


def scans_of(folder):
    return find_cases(folder, BRATS, references="unread").complete_cases()[0].scans


def assert_agrees(ours, mask, heads, *, where=..., tolerance=0.01):
    regions = heads if len(heads) == 3 else softmax_regions(heads)
    difference = np.abs(region_maps(ours.probabilities) - regions).max(axis=0)[where].max()
    changed = np.count_nonzero((ours.labels != mask)[where]) / np.count_nonzero(mask[where])
    assert len(np.unique(mask)) == 4
    assert difference <= tolerance
    assert changed <= 0.002


def assert_random_network_agrees(model, case, *, scans=None, translate=None, mirroring=False):
    """With stock inside the brain, and far more closely everywhere once stock sums in float32.

    Unlike a trained network, a random one is undecided in the corners where stock underflows.
    """
    ours = our_prediction([model], case, mirroring=mirroring).predictions["single"]

    def stock():
        output = stock_prediction(model, scans or scans_of(case), mirroring=mirroring)
        return translate(*output) if translate else output

    assert_agrees(ours, *stock(), where=load(scans_of(case)[0]) != 0)
    with stock_in_float32():
        assert_agrees(ours, *stock(), tolerance=1e-4)


@pytest.mark.parametrize(("seed", "patch"), [(1, None), (2, None), (3, None), (1, [64, 64, 64])])
@pytest.mark.real_cases
def test_each_member_on_a_real_case(test_data, tmp_path, seed, patch):
    case = test_data / "data/cases/brats2021/BraTS2021_00006"
    model = test_data / f"models/tiny/seed{seed}"
    if patch:
        model = shutil.copytree(model, tmp_path / "tiled", copy_function=shutil.copyfile)
        path = next(model.rglob("plans.json"))
        plans = json.loads(path.read_text())
        plans["configurations"]["3d_fullres"]["patch_size"] = patch
        path.write_text(json.dumps(plans))
    ours = our_prediction([model], case).predictions["single"]
    assert_agrees(ours, *stock_prediction(model, scans_of(case)))


def test_the_bundled_ensemble_is_in_stock_format(cohort):
    case, model = cohort / "Phantom-00000", DEMO_ENSEMBLE / "seed1"
    ours = our_prediction([model], case).predictions["single"]
    assert_agrees(ours, *stock_prediction(model, scans_of(case)))


@pytest.mark.parametrize(
    ("dataset", "mirroring", "options"),
    [
        (SOFTMAX, False, {}),
        (SOFTMAX, True, {}),
        (REGIONS, False, {}),
        (REGIONS, True, {"mirror": (0, 2)}),
        (SOFTMAX, False, {"patch_size": [40, 48, 40], "use_mask_for_norm": [False, True] * 2}),
        (SOFTMAX, False, {"spacing": [13, 4.2, 3.5]}),
        (
            REGIONS,
            True,
            {
                "mirror": (1,),
                "spacing": [5, 4, 3],
                "plans": {"transpose_forward": [2, 0, 1], "transpose_backward": [1, 2, 0]},
            },
        ),
    ],
)
def test_random_networks(cohort, tmp_path, dataset, mirroring, options):
    model = random_model(tmp_path, dataset, **options)
    assert_random_network_agrees(model, cohort / "Phantom-00001", mirroring=mirroring)


def test_thick_slices_with_unequal_spacing(cohort, tmp_path):
    for path in scans_of(cohort / "Phantom-00001"):
        save(tmp_path / "case" / path.name, load(path)[:, :, ::3], np.diag([-3.0, -3.5, 12, 1]))
    assert_random_network_agrees(random_model(tmp_path / "model"), tmp_path / "case")


@pytest.mark.parametrize("reader", ["NibabelIOWithReorient", "SimpleITKIOWithReorient"])
def test_a_model_whose_reader_turns_scans_to_ras(cohort, tmp_path, reader):
    assert_random_network_agrees(
        random_model(tmp_path, plans={"image_reader_writer": reader}),
        cohort / "Phantom-00001",
        translate=lambda mask, heads: (mask[::-1, ::-1], heads[:, ::-1, ::-1]),
    )


def test_other_channel_and_label_orders(cohort, tmp_path):
    case = cohort / "Phantom-00001"
    t1n, t1c, t2w, t2f = scans_of(case)
    labels = {"background": 0, "edema": 1, "non-enhancing tumor": 2, "enhancing tumour": 3}
    assert_random_network_agrees(
        random_model(tmp_path / "a", {"labels": labels}, channels="FLAIR T1w t1gd T2w"),
        case,
        scans=[t2f, t1n, t1c, t2w],
        translate=lambda mask, heads: (TO_BRATS[mask], heads[TO_BRATS]),
    )
    regions = {"labels": REGIONS["labels"] | {"core": [2, 3]}, "regions_class_order": [1, 2, 3]}
    assert_random_network_agrees(
        random_model(tmp_path / "b", regions, channels="t1c t1 t2f t2"),
        case,
        scans=[t1c, t1n, t2f, t2w],
        translate=lambda mask, heads: (TO_BRATS[mask], heads),
    )


@pytest.mark.parametrize("dataset", [SOFTMAX, REGIONS])
def test_the_ensemble_is_the_mean_and_sd_of_stocks_members(cohort, tmp_path, dataset):
    case = cohort / "Phantom-00001"
    models = [
        random_model(tmp_path / str(seed), dataset, seed=seed, spacing=[4 + seed] * 3)
        for seed in range(3)
    ]
    with stock_in_float32():
        masks, heads = zip(*(stock_prediction(m, scans_of(case)) for m in models), strict=True)
    mean = np.mean(heads, axis=0)
    if dataset is SOFTMAX:
        members, mask = [softmax_regions(member) for member in heads], mean.argmax(axis=0)
    else:
        members, mask = heads, np.select(list(mean[::-1] > 0.5), [3, 1, 2])
    output = our_prediction(models, case)
    assert_agrees(output.predictions["single"], masks[0], heads[0], tolerance=1e-4)
    assert_agrees(output.predictions["ensemble"], mask, mean, tolerance=1e-4)
    disagreement_sd = region_maps(output.predictions["ensemble"].disagreement_sd)
    np.testing.assert_allclose(disagreement_sd, np.std(members, axis=0), atol=1e-4)
    first, last = masks[0] == 3, masks[2] == 3
    dice = 2 * (first & last).sum() / (first.sum() + last.sum())
    assert output.member_dice["ET"][1] == pytest.approx(dice, abs=0.001)


@given(st.integers(2, 80), st.integers(0, 300))
def test_tiles_start_where_stocks_do(size, extra):
    expected = compute_steps_for_sliding_window((size + extra,), (size,), 0.5)
    assert [tile_starts(size + extra, size)] == expected


@given(
    st.tuples(*[st.integers(2, 14)] * 3),
    st.tuples(*[st.sampled_from([1.0, 1.5, 5.0])] * 3),
    st.sampled_from([1, 3]),
    st.sampled_from([None, True, False]),
)
def test_resampling_equals_stocks(shape, spacing, order, separate):
    data = np.random.RandomState(0).standard_normal((2, 9, 8, 6)).astype(np.float32)
    expected = resample_data_or_seg_to_shape(
        data, shape, spacing, (1, 1, 1), False, order, 0, separate
    )
    ours = Resampling(order, 0, separate).apply(torch.from_numpy(data), shape, spacing, (1, 1, 1))
    np.testing.assert_allclose(ours, expected, atol=1e-5)
