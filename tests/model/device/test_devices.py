"""What a GPU run relies on, as far as a CPU can show it."""

import copy
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from segrely.app.cubes.description import NEEDS_GPU
from segrely.app.cubes.tasks import device_of_container
from segrely.core.cases.scans import read_scans
from segrely.core.errors import InputError
from segrely.core.image.foreground import cropped
from segrely.core.runtime.progress import StageTimes
from segrely.core.task.brats import BRATS
from segrely.model import opening
from segrely.model.device import devices
from segrely.model.device.devices import choose_devices, repeatable_torch
from segrely.model.device.lean import lean_network, norm_at_once, norm_in_torch
from segrely.model.device.replica import Replica
from segrely.model.device.variants import CheckedNetwork
from segrely.model.engine import Engine
from segrely.model.gpu_check import RESENC_L, sampling_utilisation
from segrely.model.nnunet.members import load_members
from segrely.model.passes import runner as tiling
from segrely.model.passes.plan import Pass
from segrely.model.passes.samples import ScanArrays
from segrely.prep.intake.search import find_cases
from segrely.schemas.parameters import RunOptions
from segrely.schemas.predictors import PredictorSettings
from tests.model.stock import our_prediction, random_model, region_maps


@pytest.fixture
def model(tmp_path):
    return random_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "indices"), [("auto", [0, 1, 2]), ("cuda", [0, 1, 2]), ("cuda:2,0", [0, 2])]
)
def test_all_gpus_that_are_given_are_chosen(monkeypatch, name, indices):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(devices, "require_usable", lambda device: None)
    assert choose_devices(name) == [torch.device("cuda", index) for index in indices]
    with pytest.raises(InputError, match="there is no cuda:1,3: torch finds 3 GPUs"):
        choose_devices("cuda:1,3")


def test_each_device_takes_one_sample_at_a_time_while_the_other_is_busy(cohort, model):
    members, both_busy = load_members([model], task=BRATS), threading.Barrier(2)

    class Watched(Replica):
        def logits(self, inputs, passes):
            assert self.turn.acquire(blocking=False)
            both_busy.wait(timeout=60)
            found = list(super().logits(inputs, passes))
            self.turn.release()
            return iter(found)

    runners = [Watched(members, torch.device("cpu"), "eager") for _ in range(2)]
    for runner in runners:
        runner.turn = threading.Lock()
    options = {"run_options": RunOptions(), "predictor_settings": PredictorSettings()}
    engine = Engine(members, runners, {"single": [Pass(0)]}, times=StageTimes(), **options)
    scans = cropped(read_scans(find_cases(cohort, BRATS, references="unread").complete_cases()[0]))
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(engine.predict, [scans] * 4, "abcd")
    for output in others:
        masks = (each.predictions["single"].labels.values for each in (output, first))
        np.testing.assert_array_equal(*masks)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: out of memory")]
)
def test_out_of_memory_gives_a_message_and_the_same_result(
    cohort, tmp_path, monkeypatch, caplog, error
):
    models = [random_model(tmp_path / str(seed), seed=seed) for seed in range(2)]
    expected = our_prediction(models, cohort / "Phantom-00000").predictions["ensemble"]
    tiled, calls = tiling.tiled_logits, []

    def fail_at_the_second_member(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise error
        return tiled(*arguments)

    monkeypatch.setattr(tiling, "tiled_logits", fail_at_the_second_member)
    found = our_prediction(models, cohort / "Phantom-00000").predictions["ensemble"]
    assert "out of memory. Going on more slowly" in caplog.text
    assert (region_maps(found.disagreement_sd) == region_maps(expected.disagreement_sd)).all()


def test_the_last_way_out_is_the_cpu_except_in_a_cube(cohort, model, caplog):
    runner = Replica(load_members([model], task=BRATS), torch.device("cpu"), "eager")
    runner.device = torch.device("cuda", 0)
    assert [runner.back_off() for _ in range(3)] == [True, True, False]
    assert runner.device.type == "cpu"
    assert "cuda:0 is too small" in caplog.text
    crop = cropped(read_scans(find_cases(cohort, BRATS, references="unread").complete_cases()[0]))
    in_cube = Replica(load_members([model], task=BRATS), runner.device, "eager", may_use_cpu=False)
    with repeatable_torch():
        found, expected = (
            next(r.logits(ScanArrays.of(crop, r.home), [Pass(0)])) for r in (runner, in_cube)
        )
    torch.testing.assert_close(found, expected)
    in_cube.device = torch.device("cuda", 0)
    assert in_cube.back_off()
    with pytest.raises(InputError, match="too little free memory"):
        in_cube.back_off()


def test_float32_is_never_tf32_while_an_engine_is_open(model):
    with opening.open_engine([model], device="cpu", task=BRATS):
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


def trial_tile(patch_size):
    """Noise among zeros, with a mean far from zero, which is what fast norms get wrong."""
    tile = torch.zeros((1, 4, *patch_size))
    middle = tile[:, :, *(slice(size // 8, size - size // 8) for size in patch_size)]
    middle.copy_(torch.randn(middle.shape, generator=torch.Generator().manual_seed(0)) + 4)
    return tile


def without_a_kernel(tile):
    raise RuntimeError("could not create a primitive")


@pytest.mark.parametrize(
    ("variant", "built", "warning"),
    [
        ("bfloat16", lambda _: without_a_kernel, "could not create a primitive"),
        ("bfloat16", lambda network: lambda tile: network(tile) + 0.1, "are off by"),
        ("bfloat16", lambda network: lambda tile: network(tile) * torch.nan, "are off by"),
        ("bfloat16", lambda network: network, None),
        ("lean", None, None),
    ],
)
def test_a_variant_is_used_only_if_it_builds_and_is_accurate(
    model, monkeypatch, caplog, variant, built, warning
):
    (member,) = load_members([model], task=BRATS)
    monkeypatch.setattr(CheckedNetwork, "_built", lambda *_: built(member.network))
    chosen, tile = (
        CheckedNetwork(member.network, variant, are_regions=True),
        trial_tile(member.patch_size),
    )
    with torch.inference_mode():
        torch.testing.assert_close(chosen(tile), member.network(tile), atol=1e-4, rtol=0)
    assert chosen.variant == ("float32" if warning else variant)
    assert warning in caplog.text if warning else not caplog.records


def test_a_convolution_and_its_norm_are_exact_on_the_papers_whole_tile(model):
    block = load_members([model], task=BRATS)[0].network.encoder.stages[0][0].convs[0]
    tile = trial_tile(RESENC_L.patch)
    with torch.inference_mode():
        found = lean_network(block, torch.float32, norm_in_torch)(tile)
        plain = torch.nn.functional.conv3d(tile, block.conv.weight[:2], block.conv.bias[:2], 1, 1)
        plain = plain.double()
        spread, mean = torch.std_mean(plain, (2, 3, 4), correction=0, keepdim=True)
        exact = copy.copy(block.nonlin)((plain - mean) / (spread**2 + block.norm.eps).sqrt())
    assert (found[:, :2] - exact).abs().max() < 1e-4


def test_the_drivers_utilisation_is_sampled_until_the_work_ends(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\nprintf '80\\n[N/A]\\n100\\n'\n: >{tmp_path}/up\nexec sleep 60")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with sampling_utilisation("GPU-1") as percents:
        while not (tmp_path / "up").exists():
            time.sleep(0.01)
    assert percents == [80, 100]


@pytest.mark.parametrize(
    "kernel", ["torch", "at once", pytest.param("triton", marks=pytest.mark.triton)]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 0.02)])
@pytest.mark.parametrize(("channels", "adds", "slope"), [(32, True, 0.01), (320, False, 1)])
def test_a_fused_norm_equals_its_parts(
    monkeypatch, kernel, dtype, tolerance, channels, adds, slope
):
    fused = norm_in_torch if kernel == "torch" else norm_at_once
    if kernel == "triton":
        from segrely.model.device import kernels

        monkeypatch.setattr(kernels, "_MOST_PROGRAMS", 4)
        fused = kernels.norm_in_triton
    torch.manual_seed(0)
    norm = torch.nn.InstanceNorm3d(channels, affine=True).requires_grad_(False)
    norm.weight.uniform_(0.5, 1.5), norm.bias.normal_()
    rows, added = (torch.randn(2, 45, 13, channels) + 4).to(dtype)
    expected = norm(rows.float().permute(2, 0, 1)[..., None])[..., 0].permute(1, 2, 0)
    expected = torch.nn.functional.leaky_relu(expected + adds * (added.float() - 4), slope)
    fused(rows, norm, added - 4 if adds else None, slope)
    assert (rows - expected).abs().max() < tolerance


def test_a_gpu_that_cannot_be_used_is_an_error_that_names_the_driver(monkeypatch, caplog):
    monkeypatch.setattr(devices, "driver_version", lambda: "535.183, for CUDA 12.2")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(InputError, match=r"driver is 535\.183.*needs the driver 580"):
        choose_devices(device_of_container())
    assert choose_devices("auto") == [torch.device("cpu")]
    assert "535.183" in caplog.text
    monkeypatch.setattr(devices, "driver_version", lambda: None)
    assert device_of_container() == "auto"
    monkeypatch.setenv(NEEDS_GPU, "1")
    with pytest.raises(InputError, match="No NVIDIA driver is visible"):
        choose_devices(device_of_container())


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("no kernel image is available", r"V100 has compute capability 7\.0.*only for sm_75"),
        ("out of memory", "it has no free memory"),
        ("CUDA-capable device(s) is/are busy or unavailable\nCUDA kernel", r"unavailable\)\."),
    ],
)
def test_an_unusable_card_is_left_out_by_auto_and_else_named(monkeypatch, caplog, said, cause):
    unusable, ones = {0}, torch.ones

    def probe(size, device):
        if device.index in unusable:
            raise RuntimeError(f"CUDA error: {said}")
        return ones(size)

    monkeypatch.setattr(torch, "ones", probe)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    for name in ("cuda", "cuda:0"):
        with pytest.raises(InputError, match=f"cuda:0.*{cause}"):
            choose_devices(name)
    assert choose_devices("auto") == [torch.device("cuda", 1)]
    assert re.search(f"cuda:0 is left out.*{cause}", caplog.text)
    assert "CPU" not in caplog.text
    unusable.add(1)
    assert choose_devices("auto") == [torch.device("cpu")]
    assert "The CPU runs" in caplog.text
