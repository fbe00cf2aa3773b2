"""Trying a device with untrained networks of the paper's size, beside nnU-Net's own commands."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from segrely.core.cases.case_files import CaseFiles
from segrely.core.errors import InputError
from segrely.core.image.foreground import CroppedScans
from segrely.core.image.volume import Volume
from segrely.core.task.brats import BRATS
from segrely.model.device.devices import repeatable_torch, selected
from segrely.model.device.variants import CheckedNetwork, default_variant, in_float32
from segrely.model.nnunet.folders import CHECKPOINT_NAME
from segrely.model.nnunet.members import read_dataset
from segrely.model.nnunet.network import build_network, planned_preprocessing, read_checkpoint
from segrely.model.passes.members import Member
from segrely.model.passes.samples import ScanArrays
from segrely.model.passes.tiles import Network, pad_to_patch
from segrely.schemas.predictions.records import AUTO

_WARM_UP_PASSES, _TIMED_PASSES = 2, 10
_FITTED_VOXELS = 100_000
_DATASET = "Dataset999_Timing"


def describe_devices(devices: Sequence[torch.device]) -> dict[str, Any]:
    """The devices' names and torch's version."""
    names = [torch.cuda.get_device_name(d) if d.type == "cuda" else "cpu" for d in devices]
    return {"devices": names, "torch": str(torch.__version__)}


def measure_variants(
    member: Member, scans: CroppedScans, device: torch.device, variants: Sequence[str]
) -> dict[str, dict[str, float | None] | None]:
    """Each variant's speed, error against float32 and memory on a tile. None if it is unusable."""
    data = member.preprocessing.network_input(ScanArrays.of(scans, torch.device("cpu")))
    with torch.inference_mode():
        tile = pad_to_patch(data, member.patch_size)[0][None].to(device, copy=True)
    network = member.network.to(device)
    with torch.inference_mode(), selected(device):
        exact = member.heads.probabilities(in_float32(network, tile)[0]).cpu()

    def measure(variant: str) -> dict[str, float | None] | None:
        variant = default_variant(network, device) if variant == AUTO else variant
        run = CheckedNetwork(network, variant, are_regions=member.heads.are_regions)
        with torch.inference_mode():
            logits = run(tile)[0].float().cpu()
            if run.variant != variant:
                return None
            with peak_memory([device]) as memory:
                times = [_seconds(run, tile) for _ in range(_WARM_UP_PASSES + _TIMED_PASSES)]
        return {
            "ms_per_pass": 1000 * statistics.median(times[_WARM_UP_PASSES:]),
            "difference_from_fp32": float((member.heads.probabilities(logits) - exact).abs().max()),
            **memory,
        }

    with repeatable_torch(), selected(device):
        measured = {variant: measure(variant) for variant in variants}
    network.cpu()
    return measured


@contextmanager
def peak_memory(devices: Sequence[torch.device]) -> Iterator[dict[str, float | None]]:
    """Measure the most that torch reserves on any of the GPUs in the block; None on a CPU."""
    gpus = [device for device in devices if device.type == "cuda"]
    torch.cuda.empty_cache()
    for gpu in gpus:
        torch.cuda.reset_peak_memory_stats(gpu)
    found: dict[str, float | None] = {}
    yield found
    peaks = (torch.cuda.max_memory_reserved(gpu) / 1e9 for gpu in gpus)
    found["peak_memory_gb"] = max(peaks, default=None)


@contextmanager
def busy_share(device: torch.device) -> Iterator[dict[str, float | None]]:
    """Measure a GPU's mean utilisation in the block; None on a CPU, or without nvidia-smi."""
    found: dict[str, float | None] = {"busy_share": None}
    if device.type != "cuda" or not shutil.which("nvidia-smi"):
        yield found
        return
    properties: Any = torch.cuda.get_device_properties(device)
    with sampling_utilisation(f"GPU-{properties.uuid}") as percents:
        yield found
    found["busy_share"] = statistics.fmean(percents) / 100 if percents else None


@contextmanager
def sampling_utilisation(gpu: str) -> Iterator[list[int]]:
    """Give a list that, after the block, holds nvidia-smi's readings in percent."""
    command = ["nvidia-smi", f"--id={gpu}", "--query-gpu=utilization.gpu", "--loop-ms=200"]
    command.append("--format=csv,noheader,nounits")
    percents: list[int] = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield percents
        finally:
            process.terminate()
        # A partitioned GPU answers [N/A].
        percents += [int(word) for word in process.communicate()[0].split() if word.isdigit()]


def _seconds(network: Network, tile: torch.Tensor) -> float:
    started = time.perf_counter()
    network(tile)
    if tile.is_cuda:
        torch.cuda.synchronize(tile.device)
    return time.perf_counter() - started


@dataclass(frozen=True)
class Size:
    """The shape of a trial network: features and blocks by stage, its patch and its voxel size."""

    features: tuple[int, ...]
    blocks: tuple[int, ...]
    patch: tuple[int, ...]
    spacing_mm: float


RESENC_L = Size((32, 64, 128, 256, 320, 320), (1, 3, 4, 6, 6, 6), (160, 192, 160), 1.0)
SMALL = Size((8, 16), (1, 1), (40, 48, 40), 4.0)


def write_trial_model(
    folder: Path, size: Size, seed: int, scans: CroppedScans, labels: Volume, device: torch.device
) -> None:
    """Write a results folder whose weights are random but for the last layer, fitted to one case.

    Wholly random masks are speckle, which takes far longer to score than any real model's.
    """
    template = Path(str(resources.files("segrely.model") / "demo_ensemble"))
    (folder / "fold_all").mkdir(parents=True)
    (folder / "dataset.json").write_bytes(min(template.rglob("dataset.json")).read_bytes())
    plans = json.loads(min(template.rglob("plans.json")).read_bytes())
    configuration = plans["configurations"]["3d_fullres"]
    configuration |= {"patch_size": list(size.patch), "spacing": [size.spacing_mm] * 3}
    _make_residual(architecture := configuration["architecture"], size)
    (folder / "plans.json").write_text(json.dumps(plans))

    channels, heads, _ = read_dataset(folder, None, BRATS)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = build_network(architecture, len(channels), len(heads.labels), folder)
    steps = planned_preprocessing(plans, configuration, channels, BRATS)
    data = steps.network_input(ScanArrays.of(scans, torch.device("cpu")))
    target = steps.to_network_axes(torch.tensor(labels.stored[scans.foreground.box].T[None]))
    target = functional.interpolate(target[None], data.shape[1:], mode="nearest-exact")[0]
    tile, target = (pad_to_patch(tensor, size.patch)[0] for tensor in (data, target))
    _fit_last_layer(network.to(device).eval(), tile.to(device), target.to(device))
    checkpoint = {
        "network_weights": network.cpu().state_dict(),
        "init_args": {"configuration": "3d_fullres"},
        "trainer_name": "nnUNetTrainer",
        "inference_allowed_mirroring_axes": (0, 1, 2),
    }
    torch.save(checkpoint, folder / "fold_all" / CHECKPOINT_NAME)


def _make_residual(architecture: dict[str, Any], size: Size) -> None:
    stages = len(size.features)
    name = architecture["network_class_name"].replace("PlainConvUNet", "ResidualEncoderUNet")
    architecture["network_class_name"] = name
    del architecture["arch_kwargs"]["n_conv_per_stage"]
    architecture["arch_kwargs"] |= {
        "n_stages": stages,
        "features_per_stage": list(size.features),
        "n_blocks_per_stage": list(size.blocks),
        "kernel_sizes": [[3, 3, 3]] * stages,
        "strides": [[1, 1, 1]] + [[2, 2, 2]] * (stages - 1),
        "n_conv_per_stage_decoder": [1] * (stages - 1),
    }


def _fit_last_layer(network: nn.Module, tile: torch.Tensor, target: torch.Tensor) -> None:
    """Fit it as a logistic regression on the features of evenly spread voxels."""
    last: nn.Conv3d = network.get_submodule("decoder.seg_layers")[-1]  # type: ignore[index]
    step, seen = max(target.numel() // _FITTED_VOXELS, 1) | 1, []
    with torch.no_grad(), last.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        network(tile[None])
    features = seen.pop()[0].flatten(1)[:, ::step].T.contiguous()
    classes = target.flatten()[::step].long()
    optimiser = torch.optim.LBFGS(last.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        logits = functional.linear(features, last.weight.flatten(1), last.bias)
        # The penalty keeps the weights as small as trained ones, which float16 is judged by.
        value = functional.cross_entropy(logits, classes) + 1e-5 * last.weight.square().sum()
        value.backward()  # type: ignore[no-untyped-call]
        return value

    optimiser.step(loss)  # type: ignore[no-untyped-call]


def stock_predict(checkpoint: Path, cases: Sequence[CaseFiles], out: Path, *, device: str) -> float:
    """The seconds of `nnUNetv2_predict --save_probabilities` for one member, without mirroring."""
    folder = checkpoint.parent.parent
    kind, _, index = device.partition(":")
    environment = {}
    if index:  # Stock takes the first GPU that it sees.
        given = os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = given.split(",")[int(index)] if given else index
    configuration = read_checkpoint(checkpoint).configuration
    with TemporaryDirectory(prefix="segrely-") as scratch:
        images, results = Path(scratch, "images"), Path(scratch, _DATASET)
        images.mkdir()
        results.mkdir()
        (results / f"trainer__plans__{configuration}").symlink_to(folder.resolve())
        channels = read_dataset(folder, None, BRATS)[0]
        for case in cases:
            for place, channel in enumerate(channels):
                link = images / f"{case.name}_{place:04d}.nii.gz"
                link.symlink_to(case.scans[channel].resolve())
        options = {"-i": images, "-o": out, "-d": _DATASET, "-tr": "trainer", "-p": "plans"}
        options |= {"-c": configuration, "-f": checkpoint.parent.name.removeprefix("fold_")}
        arguments = [str(word) for pair in (options | {"-device": kind}).items() for word in pair]
        arguments += ["--save_probabilities", "--disable_tta", "--disable_progress_bar"]
        return _timed("nnUNetv2_predict", arguments, nnUNet_results=scratch, **environment)


def stock_ensemble(members: Sequence[Path], out: Path) -> float:
    """The seconds of `nnUNetv2_ensemble` on the outputs of `stock_predict`."""
    return _timed("nnUNetv2_ensemble", ["-i", *map(str, members), "-o", str(out)])


def _timed(name: str, arguments: Sequence[str], **environment: str) -> float:
    program = shutil.which(name, path=Path(sys.executable).parent) or name
    started = time.monotonic()
    done = subprocess.run(
        [program, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    if done.returncode:
        ending = re.sub(r"\s+", " ", done.stderr)[-400:]
        raise InputError(name, f"it failed: {ending}", "Check that nnU-Net runs on this machine.")
    return time.monotonic() - started
