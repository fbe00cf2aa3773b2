"""What a GPU run relies on, as far as a CPU can show it."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from segrely.core.cases.scans import read_scans
from segrely.core.errors import InputError
from segrely.core.image.brain import cropped
from segrely.core.runtime.timing import StageTimes
from segrely.model.device import replica
from segrely.model.device.devices import choose_devices, repeatable_torch
from segrely.model.device.probing import sampling_utilisation
from segrely.model.device.trial_models import RESENC_L
from segrely.model.device.variants import in_variant, trial_tile
from segrely.model.engine import Engine
from segrely.model.nnunet.members import load_members
from segrely.model.nnunet.passes import Pass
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
    assert choose_devices(name) == [torch.device("cuda", index) for index in indices]
    with pytest.raises(InputError, match="finds no cuda:1,3"):
        choose_devices("cuda:1,3")


def test_each_device_takes_one_sample_at_a_time_while_others_are_preprocessed(cohort, model):
    members, ready, both_busy = load_members([model]), threading.Barrier(4), threading.Barrier(2)

    class Watched(replica.Replica):
        def prepare(self, crop):
            ready.wait(timeout=60)
            return super().prepare(crop)

        def logits(self, inputs, passes):
            assert self.turn.acquire(blocking=False)
            both_busy.wait(timeout=60)
            found = list(super().logits(inputs, passes))
            self.turn.release()
            return iter(found)

    runners = [Watched(members, torch.device("cpu"), "eager") for _ in range(2)]
    for runner in runners:
        runner.turn = threading.Lock()
    options = {"running": RunOptions(), "estimation": PredictorSettings(), "times": StageTimes()}
    engine = Engine(members, runners, {"single": [Pass(0)]}, **options)
    scans = cropped(read_scans(find_cases(cohort, with_reference=False)[0]))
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
    tiled, calls = replica.tiled_logits, []

    def fail_at_the_second_member(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise error
        return tiled(*arguments)

    monkeypatch.setattr(replica, "tiled_logits", fail_at_the_second_member)
    found = our_prediction(models, cohort / "Phantom-00000").predictions["ensemble"]
    assert "out of memory. Going on more slowly" in caplog.text
    assert (region_maps(found.deviations) == region_maps(expected.deviations)).all()


def test_the_last_way_out_is_the_cpu_except_in_a_cube(cohort, model, caplog):
    runner = replica.Replica(load_members([model]), torch.device("cpu"), "eager")
    runner.device = torch.device("cuda", 0)
    assert [runner.back_off() for _ in range(3)] == [True, True, False]
    assert runner.device.type == "cpu"
    assert "cuda:0 is too small" in caplog.text
    crop = cropped(read_scans(find_cases(cohort, with_reference=False)[0]))
    in_cube = replica.Replica(load_members([model]), runner.device, "eager", may_use_cpu=False)
    with repeatable_torch():
        found, expected = (next(r.logits(r.prepare(crop), [Pass(0)])) for r in (runner, in_cube))
    torch.testing.assert_close(found, expected)
    in_cube.device = torch.device("cuda", 0)
    assert in_cube.back_off()
    with pytest.raises(InputError, match="too little free memory"):
        in_cube.back_off()


def no_compiler(network, **_):
    def run(tile):
        raise RuntimeError("Failed to find C compiler")

    return run


@pytest.mark.parametrize(
    ("variant", "compiler", "warning"),
    [
        ("compiled", no_compiler, "Failed to find C compiler"),
        ("compiled", lambda network, **_: lambda tile: network(tile) + 0.1, "are off by 0.02"),
        ("graphs", None, "need a GPU"),
        ("compiled-channels-last", lambda network, **_: network, None),
    ],
)
def test_a_variant_is_used_only_if_it_builds_and_is_accurate(
    model, monkeypatch, caplog, variant, compiler, warning
):
    (member,) = load_members([model])
    monkeypatch.setattr(torch, "compile", compiler)
    chosen = in_variant(member.network, variant, member.patch_size)
    assert (chosen is member.network) == (warning is not None)
    assert warning in caplog.text if warning else not caplog.records


def test_a_convolution_and_its_norm_are_exact_on_the_papers_whole_tile(model):
    block = load_members([model])[0].network.encoder.stages[0][0].convs[0]
    tile = trial_tile(RESENC_L.patch)
    with torch.inference_mode():
        found = block(tile)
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
