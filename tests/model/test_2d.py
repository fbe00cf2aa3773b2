"""nnU-Net's 2-D configuration in the engine, against nnU-Net's own predictor."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from PIL import Image

from segrely.core.errors import InputError
from segrely.core.image.formats import read_grid
from segrely.core.image.probability_codes import as_fractions
from segrely.core.image.volume import Volume
from segrely.core.task.descriptions import task_of
from segrely.model.device import cpu_layers, winograd
from segrely.model.device.lean import lean_network, norm_in_torch
from segrely.model.device.variants import CheckedNetwork
from segrely.model.nnunet.folders import find_splits
from segrely.model.nnunet.members import load_members
from segrely.model.opening import open_engine
from segrely.schemas.predictors import PredictorSettings
from tests.helpers import save
from tests.model.pretend_bfloat16 import bfloat16_processor
from tests.model.stock import FLAT, our_prediction, random_model, stock_in_float32, stock_prediction
from tests.model.test_cpu_path import in_float64, unet
from tests.model.test_slabs import arrays_of, members, organs, scan_of, treat_all_as_large

SLICES = {"network": FLAT, "patch_size": [16, 24], "spacing": [3, 4], "mirror": (0, 1)}
LABELS = {"labels": {"background": 0, "a": 1, "b": 2}}
NESTED = {"labels": {"background": 0, "all": [1, 2], "b": 2}, "regions_class_order": [1, 2]}
PICTURES = {"image_reader_writer": "NaturalImage2DIO"}
DROPS = {"dropout_op": "torch.nn.Dropout2d", "dropout_op_kwargs": {"p": 0.3}}


def assert_agrees(ours, mask, heads):
    found = as_fractions(np.stack(list(ours.probabilities.values())))
    np.testing.assert_allclose(found, heads[-len(found) :], atol=1e-4)
    assert np.bincount(mask.ravel(), minlength=3).min() > 5
    assert np.mean(ours.labels != mask) < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "shape", "steps", "options"),
    [
        (LABELS, (37, 30, 5), (-2, -2.5, 9), {}),
        (NESTED, (37, 30, 1), (2, 2.5, 1), {"mirror": (1,), "use_mask_for_norm": [True]}),
        (
            LABELS,
            (4, 37, 30),
            (2, -2, 2.5),
            {
                "plans": {"transpose_forward": [2, 0, 1], "transpose_backward": [1, 2, 0]},
                "normalization_schemes": ["RescaleTo01Normalization"],
                "network": FLAT | DROPS | {"kernel_sizes": [[3, 1], [3, 3], [1, 3], [3, 3]]},
            },
        ),
        (
            LABELS,
            (37, 30, 3),
            (-2, -2, 2),
            {"plans": {"image_reader_writer": "NibabelIOWithReorient"}, "mirror": (0,)},
        ),
    ],
    ids=["thick slices", "one slice", "transposed", "reoriented"],
)
def test_slices_of_a_volume_agree_with_stock(tmp_path, dataset, shape, steps, options):
    values = np.random.default_rng(0).normal(100, 20, shape).astype(np.float32)
    values *= np.linspace(1, 3, shape[2], dtype=np.float32)  # Slices are not normalised apart.
    values[:, :2] = values[:, 10:14, -1] = 0
    scan = save(tmp_path / "raw/imagesTs/a_0000.nii.gz", values, np.diag([*steps, 1]))
    (model,) = members(tmp_path, dataset, SLICES | options)
    task = task_of({"channels": ["MR"], **dataset}, "test")
    ours = our_prediction([model], tmp_path / "raw", task=task, mirroring=True)
    with stock_in_float32():
        mask, heads = stock_prediction(model, [scan], mirroring=True)
    is_ras = "Reorient" in str(options)
    grid = read_grid(scan).reoriented("RAS") if is_ras else read_grid(scan)
    mask, *heads = (Volume(each, grid).reoriented("LPS").stored for each in (mask, *heads))
    assert_agrees(ours.predictions["single"], mask, heads)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "spacing", "pixel_mm"),
    [("RGBTo01", [1, 1], None), ("ZScore", [1, 1], 0.007), ("ZScore", [2, 1.5], 0.3)],
)
def test_a_picture_agrees_with_stock_whatever_its_pixel_size(tmp_path, scheme, spacing, pixel_mm):
    pixels = np.random.default_rng(0).integers(0, 256, (45, 63, 3), np.uint8)
    pixels[:2] = pixels[20:26, 20:30] = 0
    (scan := tmp_path / "raw/imagesTs/a_0000.png").parent.mkdir(parents=True)
    Image.fromarray(pixels).save(scan)
    model = random_model(
        tmp_path / "model",
        NESTED | {"file_ending": ".png"},
        **SLICES | {"spacing": spacing},
        channels="R G B",
        inputs=3,
        plans=PICTURES,
        normalization_schemes=[f"{scheme}Normalization"] * 3,
        use_mask_for_norm=[True] * 3,
    )
    size = {"pixel_mm": pixel_mm} if pixel_mm else {}
    task = task_of({"channels": "rgb", **NESTED, **size}, "test")
    with stock_in_float32():
        expected = stock_prediction(model, [scan], mirroring=True)
        for stock in (False, True):
            ours = our_prediction([model], tmp_path / "raw", task=task, mirroring=True, stock=stock)
            assert_agrees(ours.predictions["single"], *expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["PlainConvUNet", "ResidualEncoderUNet"])
def test_the_networks_with_batch_norm_give_stocks_logits(tmp_path, kind):
    dataset, task = organs(2)
    (model,) = members(tmp_path, dataset, SLICES)
    plans = json.loads((model / "plans.json").read_text())
    architecture = plans["configurations"]["parent"]["architecture"]
    name = architecture["network_class_name"].replace("PlainConvUNet", kind)
    architecture["network_class_name"], arguments = name, architecture["arch_kwargs"]
    arguments |= {"kernel_sizes": 3, "strides": [1, 2, [1, 2], 2]}
    if kind == "ResidualEncoderUNet":
        arguments["n_blocks_per_stage"] = arguments.pop("n_conv_per_stage")
    (model / "plans.json").write_text(json.dumps(plans))
    # As nnUNetTrainerBN does it, without a word in the plans.
    arguments["norm_op"] = "torch.nn.BatchNorm2d"
    imported = architecture["_kw_requires_import"]
    stock = get_network_from_plans(name, arguments, imported, 1, 3, deep_supervision=False)
    stock(torch.randn(4, 1, 16, 24) + 1)
    path = model / "fold_0/checkpoint_final.pth"
    saved = torch.load(path, weights_only=False) | {"network_weights": stock.state_dict()}
    torch.save(saved, path)
    (member,), tile = load_members([model], task=task), torch.randn(1, 1, 16, 24)
    with torch.inference_mode():
        found = CheckedNetwork(member.network, "float32")(tile[:, :, None])
        torch.testing.assert_close(found[:, :, 0], stock.eval()(tile), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("codes", ["LPS", "IAL"])
def test_all_predictors_of_a_2d_and_a_3d_member_run_whole_and_in_slabs(
    tmp_path, monkeypatch, codes
):
    (dataset, task), scans = organs(2), scan_of((12, 10, 9), (4, 4, 5), codes)
    models = members(tmp_path, dataset, SLICES | {"network": FLAT | DROPS}, {})
    settings = PredictorSettings(("single_mirrored", "ensemble", "tta-3", "dropout-2"))
    with open_engine(models, settings, device="cpu", task=task) as engine:
        assert engine.inference.passes["single_mirrored"] == 4
        expected = arrays_of(engine.predict(scans, ""))
        treat_all_as_large(monkeypatch, 1000)
        found = arrays_of(engine.predict(scans, ""))
    for name in ("ensemble", "tta-3", "dropout-2"):
        assert as_fractions(expected[name, 2, "organ 1"]).mean() > 0.005
    for key, values in found.items():
        # Tiles take their draws of dropout in turn, and slabs may run them in another order.
        if codes == "LPS" or key[0] != "dropout-2":
            assert np.mean(values != expected[key]) < 0.005, key


@pytest.mark.parametrize("kind", ["PlainConvUNet", "ResidualEncoderUNet"])
def test_the_tuned_network_gives_the_plain_ones_logits_on_a_slice(monkeypatch, kind):
    monkeypatch.setattr(cpu_layers, "_WINOGRAD_PIXELS", 0)
    monkeypatch.setattr(cpu_layers, "_BAND_PIXELS", 100 / torch.get_num_threads())
    seen, convolution = [], winograd.SliceConvolution
    monkeypatch.setattr(winograd, "SliceConvolution", lambda *a: seen.append(a) or convolution(*a))
    network = unet(kind, kernel_sizes=[[1, 3, 3]] * 3, strides=[1, [1, 2, 2], [1, 2, 2]])
    # Its coarser maps fill no whole number of Winograd's tiles.
    tile = torch.randn((1, 2, 1, 28, 20), generator=torch.Generator().manual_seed(1))
    with torch.inference_mode():
        expected = in_float64(network, tile)
        assert (
            CheckedNetwork(network, "float32")(tile) - expected
        ).abs().max() < 1e-4 * expected.std()
        assert len(seen) > 4
        with bfloat16_processor():
            rough = lean_network(network, torch.bfloat16, norm_in_torch)(tile)
    assert 1e-4 < (rough - expected).abs().mean() / expected.std() < 0.02


def test_tta_changes_a_picture_by_its_own_sd_and_not_by_its_range(tmp_path, monkeypatch):
    dataset, task = organs(1)
    options = {"normalization_schemes": ["RGBTo01Normalization"], "patch_size": [16, 16]}
    tiles, choose = [], CheckedNetwork.choose

    def watched(*arguments, **settings):
        run = choose(*arguments, **settings)
        return lambda tile: tiles.append(tile) or run(tile)

    monkeypatch.setattr(CheckedNetwork, "choose", watched)
    models, settings = members(tmp_path, dataset, SLICES | options), PredictorSettings(("tta-6",))
    with open_engine(models, settings, device="cpu", task=task) as engine:
        engine.predict(scan_of((16, 16, 1), (4, 3, 1)), "")
    shifts = [float((tile.mean() - tiles[0].mean()).abs() / tiles[0].std()) for tile in tiles[1:]]
    assert 0.03 < max(shifts) <= 0.1


def test_a_model_of_8_bits_refuses_an_image_of_16(tmp_path):
    dataset, task = organs(1)
    models = members(
        tmp_path, dataset, SLICES | {"normalization_schemes": ["RGBTo01Normalization"]}
    )
    scans = scan_of((12, 10, 1), (4, 3, 1))
    with open_engine(models, device="cpu", task=task) as engine:
        engine.predict(scans, "")
        with pytest.raises(InputError, match="values up to 255"):
            engine.predict(replace(scans, channels=(replace(scans.channels[0], slope=257),)), "")


def test_the_pictures_that_a_stock_model_validated_on_name_its_cases(tmp_path):
    model = random_model(tmp_path, **SLICES, plans=PICTURES)
    (validation := model / "fold_0/validation").mkdir()
    (validation / "eye_1.png").touch()
    rows = [{"prediction_file": "/old/validation/eye_2.tif"}]
    (validation / "summary.json").write_text(json.dumps({"metric_per_case": rows}))
    ((_, split),) = find_splits([model])
    assert [each.case for each in split.held_out] == ["eye_1", "eye_2"]
