"""Reading `plans.json`, and refusing what the engine would compute differently from nnU-Net."""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from segrely.core.errors import InputError
from segrely.core.task.task import Task
from segrely.model.nnunet.preprocessing import FixedScale, Preprocessing
from segrely.model.nnunet.resampling import Resampling
from segrely.schemas.nnunet_readers import READER_TURNS_TO_RAS

Z_SCORES, CT_SCALE, _AS_IT_IS = "ZScoreNormalization", "CTNormalization", "NoNormalization"


def unsupported(path: Path, what: str) -> InputError:
    return InputError(
        path,
        f"segrely's engine cannot run {what}.",
        "If you trust its checkpoint, give --stock to run it through nnU-Net's own predictor.",
    )


def resolve_configuration(plans: dict[str, Any], name: str, path: Path) -> dict[str, Any]:
    """The configuration with its ancestors merged in and old-style plans converted."""
    configuration: dict[str, Any] = plans["configurations"][name]
    if "architecture" not in configuration or "inherits_from" in configuration:
        # Only then, since this import takes longer than a sample does.
        from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected old nnU-Net plans format")
            configuration = PlansManager(plans).get_configuration(name).configuration
    if len(configuration["patch_size"]) != 3:
        raise unsupported(path, f"the 2-D configuration {name}")
    if configuration.get("previous_stage"):
        raise unsupported(path, f"the cascade {name}")
    stock = {
        "preprocessor_name": "DefaultPreprocessor",
        "resampling_fn_data": "resample_data_or_seg_to_shape",
        "resampling_fn_probabilities": "resample_data_or_seg_to_shape",
    }
    for key, expected in stock.items():
        if configuration[key] != expected:
            raise unsupported(path, f"the {key} {configuration[key]}")
    if not set(configuration["normalization_schemes"]) <= {Z_SCORES, CT_SCALE, _AS_IT_IS}:
        raise unsupported(path, f"the normalisation {configuration['normalization_schemes']}")
    if plans.get("label_manager", "LabelManager") != "LabelManager":
        raise unsupported(path, f"the label manager {plans['label_manager']}")
    if plans["image_reader_writer"] not in READER_TURNS_TO_RAS:
        raise unsupported(path, f"the image reader {plans['image_reader_writer']}")
    return configuration


def planned_preprocessing(
    plans: Mapping[str, Any],
    configuration: Mapping[str, Any],
    channel_order: tuple[int, ...],
    task: Task,
) -> Preprocessing:
    """BraTS is distributed in LPS. Any other model gets its cases as nnU-Net would read them."""

    def resampling(key: str) -> Resampling:
        return Resampling(**{k: v for k, v in configuration[key].items() if k != "is_seg"})

    def scale(index: int) -> FixedScale | None:
        if (scheme := configuration["normalization_schemes"][index]) != CT_SCALE:
            return FixedScale(-math.inf, math.inf, 0, 1) if scheme == _AS_IT_IS else None
        seen = plans["foreground_intensity_properties_per_channel"][str(index)]
        return FixedScale(
            *(float(seen[key]) for key in ("percentile_00_5", "percentile_99_5", "mean", "std"))
        )

    in_mask = configuration["use_mask_for_norm"]
    steps = Preprocessing(
        channel_order=channel_order,
        normalise_in_mask=tuple(bool(in_mask[index]) for index in range(len(channel_order))),
        fixed_scales=tuple(map(scale, range(len(channel_order)))),
        # nnU-Net reads NIfTI's axes in reverse, and then transposes.
        axis_order=tuple(2 - axis for axis in plans["transpose_forward"]),
        spacing_mm=tuple(map(float, configuration["spacing"])),
        input_resampling=resampling("resampling_fn_data_kwargs"),
        output_resampling=resampling("resampling_fn_probabilities_kwargs"),
        follows_files=task.orientation is None,
    )
    return steps.oriented("RAS") if READER_TURNS_TO_RAS[plans["image_reader_writer"]] else steps
