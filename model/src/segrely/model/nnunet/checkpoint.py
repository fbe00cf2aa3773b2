"""Reading a checkpoint without running any code from it."""

import pickle
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from segrely.core.errors import InputError


@dataclass(frozen=True)
class Checkpoint:
    weights: Mapping[str, torch.Tensor]
    configuration: str
    trainer: str
    mirror_axes: tuple[int, ...]


def copy_with_dataset(
    path: Path, copy: Path, change: Callable[[Mapping[str, Any]], Mapping[str, Any]]
) -> None:
    """Write `copy` only if `change` alters the `dataset.json` in a checkpoint that was read."""
    with torch.serialization.safe_globals(_numpy_numbers()):
        saved = torch.load(path, map_location="cpu", weights_only=True)
    dataset = saved["init_args"].get("dataset_json") or {}
    if (changed := change(dataset)) != dataset:
        saved["init_args"]["dataset_json"] = changed
        # Given a path, torch would put its name into the file.
        with copy.open("wb") as file:
            torch.save(saved, file)


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with torch.serialization.safe_globals(_numpy_numbers()):
            saved = torch.load(path, map_location="cpu", weights_only=True)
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
        raise InputError(
            path, "it is damaged, or not a PyTorch checkpoint.", "Copy the file again."
        ) from error
    try:
        mirror_axes = tuple(map(int, saved.get("inference_allowed_mirroring_axes") or ()))
        return Checkpoint(
            _unwrapped(saved["network_weights"]),
            str(saved["init_args"]["configuration"]),
            str(saved["trainer_name"]),
            mirror_axes,
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            path,
            f"it is not an nnU-Net v2 checkpoint ({type(error).__name__}: {error}).",
            "Use the file that nnUNetv2_train wrote.",
        ) from error


def _unwrapped(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Without what DDP, torch.compile or any other wrapper of the network put into the keys."""
    keys = [re.sub(r"\b_orig_mod\.", "", key) for key in weights]
    prefixes = {re.split(r"\b(?:en|de)coder\.", key, maxsplit=1)[0] for key in keys}
    start = len(prefixes.pop()) if len(prefixes) == 1 else 0
    return {key[start:]: value for key, value in zip(keys, weights.values(), strict=True)}


def _numpy_numbers() -> list[Any]:
    """The training log in a checkpoint holds NumPy scalars, pickled by NumPy 1 or 2."""
    scalar = np.float32(0).__reduce__()[0]
    kinds = ("float16", "float32", "float64", "int32", "int64", "bool")
    return [
        (scalar, "numpy.core.multiarray.scalar"),
        (scalar, "numpy._core.multiarray.scalar"),
        np.dtype,
        *(type(np.dtype(kind)) for kind in kinds),
    ]
