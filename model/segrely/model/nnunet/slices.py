"""nnU-Net's 2-D configuration, as a 3-D one whose patch and kernels are one slice deep.

The arithmetic is the same, so the tiles, the dropout and every variant serve both.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch

from segrely.model.nnunet.folders import PICTURE_READER
from segrely.model.passes.preprocessing import OWN_SPACING

# What nnU-Net makes up for every picture, across it first.
PICTURE_SPACING = [999.0, 1.0, 1.0]
_MEDIAN_SIZE = "median_image_size_in_voxels"


def one_slice_deep(configuration: Mapping[str, Any], plans: Mapping[str, Any]) -> dict[str, Any]:
    """A 2-D configuration with a first axis, across the slices."""
    architecture = configuration["architecture"]
    arguments = dict(architecture["arch_kwargs"])
    for key in architecture["_kw_requires_import"]:
        arguments[key] = arguments[key] and re.sub(r"2d$", "3d", arguments[key])
    for key in ("kernel_sizes", "strides"):
        by_stage = _repeated(arguments[key], arguments["n_stages"])
        arguments[key] = [[1, *_repeated(sizes, 2)] for sizes in by_stage]
    depth = plans.get("original_median_shape_after_transp", [1])[0]
    median = configuration.get(_MEDIAN_SIZE)
    return {
        **configuration,
        _MEDIAN_SIZE: median and [depth, *median],
        "architecture": {**architecture, "arch_kwargs": arguments},
        "patch_size": [1, *configuration["patch_size"]],
        "spacing": [OWN_SPACING, *configuration["spacing"]],
    }


def is_2d(configuration: Mapping[str, Any]) -> bool:
    """Whether `one_slice_deep` made that configuration."""
    return bool(configuration["spacing"][0] == OWN_SPACING)


def deep_weights(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A 2-D network's weights for the network of `one_slice_deep`."""
    return {key: each.unsqueeze(2) if each.ndim == 4 else each for key, each in weights.items()}


def reads_pixels(plans: Mapping[str, Any], *, of_photos: bool) -> bool:
    """Whether the model's spacing counts pixels, since its training cases had no size."""
    is_made_up = plans.get("original_median_spacing_after_transp") == PICTURE_SPACING
    return plans["image_reader_writer"] == PICTURE_READER or (of_photos and is_made_up)


def _repeated(sizes: Any, count: int) -> list[Any]:
    return [sizes] * count if isinstance(sizes, int) else list(sizes)
