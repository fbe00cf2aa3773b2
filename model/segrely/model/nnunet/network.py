"""Making a member's network from its plans and checkpoint, without running any code from them.

Whatever the engine would compute differently from nnU-Net is refused.
"""

import math
import pickle
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from dynamic_network_architectures.architectures import unet
from torch import nn

from segrely.core.errors import InputError
from segrely.core.task.task import Task
from segrely.model.nnunet import slices
from segrely.model.nnunet.folders import PICTURE_READER
from segrely.model.passes.arrays import AnyArray
from segrely.model.passes.preprocessing import Preprocessing, Resampling
from segrely.model.passes.scales import FixedScale, RangeScale, Scale
from segrely.schemas.predictions.map_files import READER_TURNS_TO_RAS

Z_SCORES, CT_SCALE = "ZScoreNormalization", "CTNormalization"
# Corruptions may push a value somewhat past 255, but not to that of 10 bits.
_MORE_THAN_8_BITS = 1000


class _EightBitScale:
    """From 0–255 to 0–1. As in nnU-Net, a deeper image is refused."""

    def apply(self, values: AnyArray) -> AnyArray:
        """Scale the values."""
        if (brightest := float(values.max())) > _MORE_THAN_8_BITS:
            cause = f"its plans.json takes values up to 255, and an image reaches {brightest:g}."
            raise InputError("--model", cause, "Save the images with 8 bits a colour.")
        return values / 255


_SCALES: dict[str, Scale | None] = {
    Z_SCORES: None,
    "NoNormalization": FixedScale(-math.inf, math.inf, 0, 1),
    "RGBTo01Normalization": _EightBitScale(),
    "RescaleTo01Normalization": RangeScale(),
}
_NETWORKS = {"PlainConvUNet": unet.PlainConvUNet, "ResidualEncoderUNet": unet.ResidualEncoderUNet}
_LAYER_NAMES = (
    *("Conv3d", "InstanceNorm3d", "BatchNorm3d", "Dropout", "Dropout3d"),
    *("LeakyReLU", "ReLU", "PReLU", "ELU", "GELU", "SiLU", "Mish"),
)
_LAYERS = {name: getattr(nn, name) for name in _LAYER_NAMES}


def _unsupported(path: Path, what: str) -> InputError:
    return InputError(
        path,
        f"segrely's engine cannot run {what}.",
        "If you trust its checkpoint, give --stock to run it through nnU-Net's own predictor.",
    )


def resolve_configuration(plans: dict[str, Any], name: str, path: Path) -> dict[str, Any]:
    """The configuration with its ancestors merged in, old-style plans converted, and three axes."""
    configuration: dict[str, Any] = plans["configurations"][name]
    if "architecture" not in configuration or "inherits_from" in configuration:
        # Only then, since this import takes longer than a sample does.
        from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected old nnU-Net plans format")
            configuration = PlansManager(plans).get_configuration(name).configuration
    if len(configuration["patch_size"]) == 2:
        configuration = slices.one_slice_deep(configuration, plans)
    if configuration.get("previous_stage"):
        raise _unsupported(path, f"the cascade {name}")
    stock = {
        "preprocessor_name": "DefaultPreprocessor",
        "resampling_fn_data": "resample_data_or_seg_to_shape",
        "resampling_fn_probabilities": "resample_data_or_seg_to_shape",
    }
    for key, expected in stock.items():
        if configuration[key] != expected:
            raise _unsupported(path, f"the {key} {configuration[key]}")
    if not set(configuration["normalization_schemes"]) <= {CT_SCALE, *_SCALES}:
        raise _unsupported(path, f"the normalisation {configuration['normalization_schemes']}")
    if plans.get("label_manager", "LabelManager") != "LabelManager":
        raise _unsupported(path, f"the label manager {plans['label_manager']}")
    if plans["image_reader_writer"] not in (*READER_TURNS_TO_RAS, PICTURE_READER):
        raise _unsupported(path, f"the image reader {plans['image_reader_writer']}")
    return configuration


def planned_preprocessing(
    plans: Mapping[str, Any],
    configuration: Mapping[str, Any],
    channel_order: tuple[int, ...],
    task: Task,
) -> Preprocessing:
    """The plans' preprocessing. nnU-Net reads files of the task's orientation, or as stored."""
    in_pixels = slices.reads_pixels(plans, of_photos=task.is_of_photos)

    def resampling(key: str) -> Resampling:
        planned = Resampling(**{k: v for k, v in configuration[key].items() if k != "is_seg"})
        # A picture is one slice, whichever axis its pixel size would make the coarse one.
        return replace(planned, force_separate_z=False) if in_pixels else planned

    def scale(index: int) -> Scale | None:
        if (scheme := configuration["normalization_schemes"][index]) != CT_SCALE:
            return _SCALES[scheme]
        seen = plans["foreground_intensity_properties_per_channel"][str(index)]
        keys = "percentile_00_5", "percentile_99_5", "mean", "std"
        return FixedScale(*(float(seen[key]) for key in keys))

    in_mask = configuration["use_mask_for_norm"]
    steps = Preprocessing(
        channel_order=channel_order,
        normalise_in_mask=tuple(bool(in_mask[index]) for index in range(len(channel_order))),
        scales=tuple(map(scale, range(len(channel_order)))),
        # nnU-Net reads NIfTI's axes in reverse, and then transposes.
        axis_order=tuple(2 - axis for axis in plans["transpose_forward"]),
        spacing_mm=tuple(map(float, configuration["spacing"])),
        input_resampling=resampling("resampling_fn_data_kwargs"),
        output_resampling=resampling("resampling_fn_probabilities_kwargs"),
        follows_files=task.orientation is None,
        in_pixels=in_pixels,
    )
    codes = "RAS" if READER_TURNS_TO_RAS.get(plans["image_reader_writer"]) else task.orientation
    return steps.oriented(codes) if codes else steps


def build_network(
    architecture: Mapping[str, Any], channel_count: int, head_count: int, path: Path
) -> nn.Module:
    """An untrained network without deep supervision. `path` is named in errors."""

    def listed(name: str, package: str, classes: Mapping[str, Any]) -> Any:
        short_name = name.rpartition(".")[2]
        if not name.startswith(package) or short_name not in classes:
            raise _unsupported(path, f"a network with the custom class {name}")
        return classes[short_name]

    name = architecture["network_class_name"]
    network_class = listed(name, "dynamic_network_architectures.", _NETWORKS)
    arguments = {**architecture["arch_kwargs"], "deep_supervision": False}
    for key in architecture["_kw_requires_import"]:
        if arguments[key] is not None:
            arguments[key] = listed(arguments[key], "torch.nn.", _LAYERS)
    network: nn.Module = network_class(
        input_channels=channel_count, num_classes=head_count, **arguments
    )
    if torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        for layer in network.modules():
            if type(layer) is nn.Conv3d:
                layer.__class__ = _OneDnnConv3d
    return network


class _OneDnnConv3d(nn.Conv3d):
    """A convolution that always uses oneDNN on a CPU: torch's choice is several times slower."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Convolve a batch."""
        if input.device.type != "cpu" or isinstance(self.padding, str):
            return super().forward(input)
        return torch.mkldnn_convolution(
            input, self.weight, self.bias, self.padding, self.stride, self.dilation, self.groups
        )


@dataclass(frozen=True)
class Checkpoint:
    """What inference needs of an nnU-Net checkpoint."""

    weights: Mapping[str, torch.Tensor]
    configuration: str
    trainer: str
    mirror_axes: tuple[int, ...]


def copy_with_dataset(
    path: Path, copy: Path, change: Callable[[Mapping[str, Any]], Mapping[str, Any]]
) -> None:
    """Write `copy` only if `change` alters the `dataset.json` in a checkpoint that was read."""
    saved = _load(path)
    dataset = saved["init_args"].get("dataset_json") or {}
    if (changed := change(dataset)) != dataset:
        saved["init_args"]["dataset_json"] = changed
        # Given a path, torch would put its name into the file.
        with copy.open("wb") as file:
            torch.save(saved, file)


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint, and refuse one that is damaged or would run code."""
    try:
        saved = _load(path)
    # A damaged pickle can raise nearly any type.
    except Exception as error:
        refused = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and refused:
            raise InputError(
                path,
                f"opening it would run {refused[1]}, and segrely runs no code from a checkpoint.",
                "If you trust it, save it again with only network_weights, init_args, "
                "trainer_name and inference_allowed_mirroring_axes.",
            ) from error
        cause = "it is damaged, or not a PyTorch checkpoint."
        raise InputError(path, cause, "Copy the file again.") from error
    try:
        mirror_axes = tuple(map(int, saved.get("inference_allowed_mirroring_axes") or ()))
        weights, name = _unwrapped(saved["network_weights"]), saved["init_args"]["configuration"]
        return Checkpoint(weights, str(name), str(saved["trainer_name"]), mirror_axes)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it is not an nnU-Net v2 checkpoint ({type(error).__name__}: {error})."
        raise InputError(path, cause, "Use the file that nnUNetv2_train wrote.") from error


def _unwrapped(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The weights, without what DDP, torch.compile or another wrapper put into their keys."""
    keys = [re.sub(r"\b_orig_mod\.", "", key) for key in weights]
    prefixes = {re.split(r"\b(?:en|de)coder\.", key, maxsplit=1)[0] for key in keys}
    start = len(prefixes.pop()) if len(prefixes) == 1 else 0
    return {key[start:]: value for key, value in zip(keys, weights.values(), strict=True)}


def _load(path: Path) -> Any:
    """Unpickle only tensors, and the training log's scalars as NumPy 1 or 2 pickled them."""
    scalar: Any = np.float32(0).__reduce__()[0]
    scalars = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    kinds = ("float16", "float32", "float64", "int32", "int64", "bool")
    types: list[Any] = [np.dtype, *(type(np.dtype(kind)) for kind in kinds)]
    with torch.serialization.safe_globals([*scalars, *types]):
        return torch.load(path, map_location="cpu", weights_only=True)
