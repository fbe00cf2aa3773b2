"""The tuned way on a CPU, against torch's own layers in float64."""

import copy
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from segrely import app
from segrely.core.task.brats import BRATS
from segrely.model.device import cpu_layers, variants, winograd
from segrely.model.device.lean import lean_network, norm_in_torch
from segrely.model.device.variants import CheckedNetwork, default_variant
from segrely.model.nnunet.dropout import make_seeded
from segrely.model.nnunet.members import load_members
from segrely.model.nnunet.network import build_network
from segrely.model.opening import open_engine
from segrely.model.passes.dropout import dropping
from segrely.schemas.parameters import RunOptions
from tests.model.pretend_bfloat16 import bfloat16_processor
from tests.model.stock import random_model

CPU = torch.device("cpu")
WIDE = {"n_stages": 2, "features_per_stage": [32, 32], "kernel_sizes": [3, 3], "strides": [1, 2]}
WIDE |= {"n_conv_per_stage": [2, 1], "n_conv_per_stage_decoder": [1]}
FLAT = {"kernel_sizes": [[1, 3, 3], 3, 3], "strides": [1, [1, 2, 2], [2, 1, 2]]}
DROPS = {"dropout_op": "torch.nn.Dropout", "dropout_op_kwargs": {"p": 0.3}}


def unet(kind="ResidualEncoderUNet", **changes):
    depths = "n_blocks_per_stage" if kind == "ResidualEncoderUNet" else "n_conv_per_stage"
    arguments = {
        **{"n_stages": 3, "features_per_stage": [32, 40, 128], "conv_op": "torch.nn.Conv3d"},
        **{"kernel_sizes": 3, "strides": [1, 2, 2], "n_conv_per_stage_decoder": [1, 2]},
        **{depths: [1, 2, 2], "conv_bias": True, "nonlin": "torch.nn.LeakyReLU"},
        **{"norm_op": "torch.nn.InstanceNorm3d", "norm_op_kwargs": {"affine": True}},
        "dropout_op": None,
    }
    architecture = {
        "network_class_name": f"dynamic_network_architectures.{kind}",
        "arch_kwargs": arguments | changes,
        "_kw_requires_import": ["conv_op", "norm_op", "nonlin", "dropout_op"],
    }
    torch.manual_seed(0)
    network = build_network(architecture, 2, 3, Path()).eval().requires_grad_(False)
    for weight in network.parameters():
        if weight.ndim == 1:
            weight.add_(torch.randn_like(weight), alpha=0.2)
    make_seeded(network)
    return network


def in_float64(network, tile):
    plain = copy.deepcopy(network).double()
    for layer in plain.modules():
        if isinstance(layer, nn.Conv3d):
            layer.__class__ = nn.Conv3d
    return plain(tile.double())


@pytest.fixture
def tile():
    return torch.randn((1, 2, 20, 12, 8), generator=torch.Generator().manual_seed(1)) + 1


@pytest.fixture
def as_if_large(monkeypatch):
    """Small maps take many slabs, and Winograd's way. Gives the channels of each such layer."""
    for name in ("_SLAB_VALUES", "_WINOGRAD_SLAB_VALUES", "_CACHED_VALUES"):
        monkeypatch.setattr(cpu_layers, name, 2**13 // torch.get_num_threads())
    monkeypatch.setattr(cpu_layers, "_WINOGRAD_WORK", 0)
    seen, convolution = [], winograd.Convolution

    def watched(weight, *rest):
        seen.append(min(weight.shape[:2]))
        return convolution(weight, *rest)

    monkeypatch.setattr(winograd, "Convolution", watched)
    return seen


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.tuples(*[st.integers(1, 11)] * 3), st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_winograds_convolution_equals_the_direct_one(size, inputs, outputs, has_bias):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs, 3, 3, 3), torch.randn(outputs) if has_bias else None
    convolve = winograd.Convolution(weight, bias, size)
    # The second slab is thinner, and finds the first one's values in the buffers.
    for depth in (size[0], size[0] // 2 + 1):
        planes, found = (
            torch.randn(depth + 2, *size[1:], inputs),
            torch.empty(depth, *size[1:], outputs),
        )
        convolve(planes, found)
        factors = (
            planes.movedim(3, 0).double(),
            weight.double(),
            bias.double() if has_bias else None,
        )
        expected = nn.functional.conv3d(*factors, padding=(0, 1, 1)).movedim(0, 3)
        assert (found - expected).abs().max() < 2e-5 * (27 * inputs) ** 0.5


@pytest.mark.parametrize(
    "changes",
    [
        {},
        FLAT,
        {"kind": "PlainConvUNet", **FLAT},
        {"kind": "PlainConvUNet", "nonlin_first": True},
        {"norm_op": "torch.nn.BatchNorm3d", "nonlin": "torch.nn.PReLU", "conv_bias": False},
        {"kernel_sizes": [3, 5, 3], "nonlin": "torch.nn.GELU"},
    ],
    ids=["residual", "thick slices", "plain", "activation first", "batch norm", "large kernel"],
)
def test_the_tuned_network_gives_the_plain_ones_logits(as_if_large, tile, changes):
    network = unet(**changes)
    with torch.inference_mode():
        expected, run = in_float64(network, tile), CheckedNetwork(network, "float32")
        first = run(tile)
        # Later passes get the memory of the first one's maps, but not that of its logits.
        run(-tile)
        assert torch.equal(run(tile), first)
        assert (first - expected).abs().max() < 1e-4 * expected.std()
        assert min(as_if_large) < 128 == max(as_if_large)
        with bfloat16_processor():
            rough = lean_network(network, torch.bfloat16, norm_in_torch)(tile)
    assert rough.dtype == torch.float32
    assert 1e-4 < (rough - expected).abs().mean() / expected.std() < 0.02


def test_bfloat16_convolves_every_layer_directly(as_if_large, tile):
    with bfloat16_processor(), torch.inference_mode():
        lean_network(unet(), torch.bfloat16, norm_in_torch)(tile)
    assert not as_if_large


def test_dropout_drops_the_same_values_in_the_tuned_network(as_if_large, tile):
    network = unet(**DROPS)
    with torch.inference_mode():
        run = CheckedNetwork(network, "float32").choose(lambda: tile, drops=True)
        with dropping(5):
            found = run(tile)
        with dropping(5):
            expected = network(tile)
        assert (found - expected).abs().max() < 1e-4 < 0.1 < (found - run(tile)).abs().max()


def test_the_default_follows_from_the_processor_and_the_networks_width(monkeypatch):
    wide, narrow = unet(), unet(features_per_stage=[16, 32, 32])
    with bfloat16_processor():
        assert [default_variant(each, CPU) for each in (wide, narrow)] == ["bfloat16", "float32"]
    for major, memory, variant in ((6, 16e9, "eager"), (7, 16e9, "lean"), (8, 8e9, "eager")):
        card = SimpleNamespace(major=major, total_memory=memory)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _, card=card: card)
        assert default_variant(wide, torch.device("cuda")) == variant
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert default_variant(wide, CPU) == "float32"


def test_a_network_that_bfloat16_changes_runs_in_float32(tile, caplog):
    sound, fragile = unet(), unet()
    # The norm takes this away again, but bfloat16 has by then lost the digits below it.
    fragile.encoder.stem.convs[0].conv.bias.add_(100)
    runs = [CheckedNetwork(each, "bfloat16") for each in (sound, fragile)]
    with bfloat16_processor(), torch.inference_mode():
        runs[0](tile)
        assert not caplog.records
        assert (runs[1](tile) - in_float64(fragile, tile)).abs().max() < 1e-3
    assert [run.variant for run in runs] == ["bfloat16", "float32"]
    assert "bfloat16 is not usable here (its probabilities are off" in caplog.text


def test_bfloat16_is_not_run_without_its_instructions(tile, monkeypatch, caplog):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    with torch.inference_mode():
        (run := CheckedNetwork(unet(), "bfloat16"))(tile)
    assert run.variant == "float32"
    assert "needs a CPU with AVX512-BF16" in caplog.text


@pytest.mark.slow
def test_the_variant_is_recorded_and_repeats(cohort, tmp_path):
    model = random_model(tmp_path / "model", network=WIDE, spacing=[8, 8, 8])
    assert len(next(load_members([model], task=BRATS)[0].network.parameters())) == 32

    def predicted(name, **options):
        with bfloat16_processor():
            app.predict(cohort, models=model, out=tmp_path / name, device="cpu", **options)
        manifest = json.loads((tmp_path / name / "maps" / "manifest.json").read_text())
        assert manifest["format_version"] == 3
        maps = sorted((tmp_path / name / "maps").rglob("*.nii.gz"))
        return manifest["variant"], [path.read_bytes() for path in maps]

    default, exact = predicted("default", workers=2), predicted("exact", variant="float32")
    assert (default[0], exact[0]) == ("bfloat16", "float32")
    assert predicted("again", workers=1) == default
    assert default[1] != exact[1]
    # The other variant's samples are not kept.
    assert predicted("default", variant="float32") == exact


@pytest.mark.slow
@pytest.mark.parametrize("command", ["predict", "study"])
def test_a_run_that_keeps_all_its_work_records_what_made_it(
    cohort, tmp_path, monkeypatch, caplog, command
):
    model, out = random_model(tmp_path / "model", network=WIDE, spacing=[8, 8, 8]), tmp_path / "out"
    monkeypatch.setattr(variants, "_BFLOAT16_TOLERANCE", 0)
    caplog.set_level("INFO", "segrely")
    for _ in range(2):
        with bfloat16_processor():
            getattr(app, command)(cohort, models=model, out=out, study="clean", device="cpu")
        name = "maps/manifest.json" if command == "predict" else "local/provenance.json"
        record = json.loads((out / name).read_text())
        assert record.get("inference", record)["variant"] == "float32"
    assert "Keeping 5 of 5" in caplog.text


@pytest.mark.slow
def test_the_methods_paragraph_names_bfloat16(cohort, tmp_path):
    model = random_model(tmp_path / "model", network=WIDE, spacing=[8, 8, 8])
    with bfloat16_processor():
        app.study(cohort, models=model, out=tmp_path / "out", study="clean", device="cpu")
    assert "ran in bfloat16, without" in (tmp_path / "out/local/tables/methods.txt").read_text()


def test_float32_goes_on_from_what_eager_has_made(tmp_path):
    def fingerprint(variant):
        options = {"run_options": RunOptions(variant=variant), "device": "cpu", "task": BRATS}
        with open_engine([model], **options) as engine:
            return engine.fingerprint

    model = random_model(tmp_path)
    assert fingerprint("auto") == fingerprint("eager") != fingerprint("bfloat16")
