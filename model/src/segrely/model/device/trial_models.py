"""Untrained networks of the paper's size, in stock format, to try a GPU with."""

import json
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from segrely.core.image.brain import CroppedScans
from segrely.core.image.volume import Volume
from segrely.core.task.brats import BRATS
from segrely.model.nnunet.folders import CHECKPOINT_NAME
from segrely.model.nnunet.members import read_dataset
from segrely.model.nnunet.network import build_network
from segrely.model.nnunet.plans import planned_preprocessing
from segrely.model.nnunet.scans import ScanTensors
from segrely.model.nnunet.tiles import pad_to_patch

_FITTED_VOXELS = 100_000


@dataclass(frozen=True)
class Size:
    features: tuple[int, ...]
    blocks: tuple[int, ...]
    patch: tuple[int, ...]
    spacing_mm: float


RESENC_L = Size((32, 64, 128, 256, 320, 320), (1, 3, 4, 6, 6, 6), (160, 192, 160), 1.0)
SMALL = Size((8, 16), (1, 1), (40, 48, 40), 4.0)


def write_trial_model(
    folder: Path,
    size: Size,
    seed: int,
    scans: CroppedScans,
    labels: Volume,
    device: torch.device,
) -> None:
    """The weights are random but for the last layer, which is fitted to one case.

    Wholly random masks are speckle, which takes far longer to score than any real model's.
    """
    template = Path(str(resources.files("segrely.model") / "demo_ensemble"))
    (folder / "fold_all").mkdir(parents=True)
    (folder / "dataset.json").write_bytes(min(template.rglob("dataset.json")).read_bytes())
    plans = json.loads(min(template.rglob("plans.json")).read_bytes())
    configuration = plans["configurations"]["3d_fullres"]
    configuration |= {"patch_size": list(size.patch), "spacing": [size.spacing_mm] * 3}
    _make_residual(configuration["architecture"], size)
    (folder / "plans.json").write_text(json.dumps(plans))

    channels, heads, _ = read_dataset(folder, None, BRATS)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = build_network(
            configuration["architecture"], len(channels), len(heads.labels), folder
        )
    steps = planned_preprocessing(plans, configuration, channels, BRATS)
    data = steps.resampled(steps.normalised(ScanTensors.of(scans)), scans.grid.spacing_mm)
    target = steps.to_network_axes(torch.tensor(labels.stored[scans.brain.box].T[None]))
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
    """A logistic regression on the features of evenly spread voxels."""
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
