"""nnU-Net's fingerprint, planner and preprocessor.

Its own loops over the cases start processes, and begin again after an interruption. These call
its functions for one case on threads.
"""

import json
import math
from typing import Any

import numpy as np
from nnunetv2.experiment_planning.dataset_fingerprint import fingerprint_extractor
from nnunetv2.experiment_planning.experiment_planners import default_experiment_planner
from nnunetv2.experiment_planning.experiment_planners.residual_unets import (
    residual_encoder_unet_planners,
)
from nnunetv2.imageio.nibabel_reader_writer import NibabelIO
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from segrely.core.errors import InputError
from segrely.core.runtime.files import read_text, write_atomically
from segrely.core.runtime.workers import map_cases
from segrely.core.task.task import CT
from segrely.model.nnunet.network import CT_SCALE, Z_SCORES
from segrely.model.nnunet.slices import PICTURE_SPACING
from segrely.model.training.workspace import DATASET, RECIPES, TINY, Workspace
from segrely.schemas.cohort.training import SLICES_2D

_TINY_SPACING_MM = 3.0
# The side of a patch, by its number of axes.
_TINY_PATCH = {2: 128, 3: 32}
# About those of a brain at that spacing, and of a slice in which thin vessels still show.
_TINY_VOXELS, _TINY_PIXELS = 150_000, 400_000
# More than any patch has. nnU-Net takes the blocks of as many as it plans.
_MOST_STAGES = 12
_FINGERPRINT = "dataset_fingerprint.json"
_PERCENTILES = {"min": 0, "percentile_00_5": 0.5, "median": 50, "percentile_99_5": 99.5, "max": 100}


class TinyPlanner(default_experiment_planner.ExperimentPlanner):  # type: ignore[misc]
    """Plans a narrow plain U-Net on coarse voxels. nnU-Net writes this name into the plans."""

    def __init__(self, dataset: str, plans_name: str, spacing: list[float]) -> None:
        super().__init__(dataset, plans_name=plans_name, overwrite_target_spacing=spacing)
        self.UNet_base_num_features = 8
        self.UNet_max_features_2d = self.UNet_max_features_3d = 48
        self.UNet_blocks_per_stage_encoder = (1, *[2] * _MOST_STAGES)
        self.UNet_blocks_per_stage_decoder = (1,) * _MOST_STAGES
        # The least batch, and no cascade.
        self.max_dataset_covered = self.lowres_creation_threshold = 0

    def get_plans_for_configuration(self, spacing: Any, median_shape: Any, *others: Any) -> Any:
        """Plan as if no image were larger than the tiny patch."""
        patch = np.minimum(median_shape, _TINY_PATCH[len(spacing)])
        plan = super().get_plans_for_configuration(spacing, patch, *others)
        if len(spacing) == 2:  # Small slices fill a batch as two whole patches would.
            plan["batch_size"] = 2 * _TINY_PATCH[2] ** 2 // math.prod(map(int, plan["patch_size"]))
        return plan | {"median_image_size_in_voxels": median_shape}


def _tiny_spacing(space: Workspace) -> list[float]:
    """The tiny recipe's voxel size: fixed for brains, or else as fine as a CPU can afford."""
    seen = json.loads(read_text(space.preprocessed / _FINGERPRINT))
    if space.task.is_skull_stripped and PICTURE_SPACING[0] not in seen["spacings"][0]:
        return [_TINY_SPACING_MM] * 3
    extent = np.median(np.multiply(seen["spacings"], seen["shapes_after_crop"]), axis=0)
    spacing = np.median(seen["spacings"], axis=0)
    if space.settings.configuration != SLICES_2D:
        return [float(step) for step in spacing.clip(min=(extent.prod() / _TINY_VOXELS) ** (1 / 3))]
    across = spacing.argmax()
    spacing = spacing.clip(min=(extent.prod() / extent[across] / _TINY_PIXELS) ** (1 / 2))
    # nnU-Net slices across the coarsest axis, which it does not resample. So it must not tie.
    spacing[across] *= 1.001
    return [float(step) for step in spacing]


def plan(space: Workspace, workers: int | None) -> None:
    """Write the plans, unless they are there."""
    fingerprint_file = space.preprocessed / _FINGERPRINT
    if not fingerprint_file.is_file():
        write_atomically(fingerprint_file, json.dumps(_fingerprint(space, workers)))
    if not space.plans_file.is_file():
        write_atomically(space.plans_file, json.dumps(planned(space), indent=1) + "\n")


def planned(space: Workspace) -> dict[str, Any]:
    """The plans for the fingerprint in `space`."""
    settings, name = space.settings, RECIPES[space.settings.recipe].plans_name
    # The planner would read its earlier file, which a kill may have cut short.
    (space.preprocessed / f"{name}.json").unlink(missing_ok=True)
    with space.entered():
        if settings.recipe == TINY:
            planner = TinyPlanner(DATASET, name, _tiny_spacing(space))
        else:
            planner = residual_encoder_unet_planners.nnUNetPlannerResEncL(DATASET, plans_name=name)
        plans = planner.plan_experiment()
    if not (configuration := plans["configurations"].get(settings.configuration)):
        cause = "most of its cases are one slice thick, so nnU-Net plans no 3-D network."
        raise InputError("the cohort", cause, "Give --configuration 2d, and another output folder.")
    # nnU-Net goes by a channel's name, and the task by its kind.
    for number, channel in enumerate(space.task.channels):
        is_ct = channel.kind == CT
        configuration["normalization_schemes"][number] = CT_SCALE if is_ct else Z_SCORES
        configuration["use_mask_for_norm"][number] &= not is_ct
    if settings.recipe == TINY:
        # Many small patches hold no tumour, and have no Dice of their own.
        configuration["batch_dice"] = True
    if settings.dropout:
        axes = len(configuration["patch_size"])
        configuration["architecture"]["arch_kwargs"] |= {
            "dropout_op": f"torch.nn.Dropout{axes}d",
            "dropout_op_kwargs": {"p": settings.dropout},
        }
    configuration.pop("next_stage", None)
    chosen = {settings.configuration: configuration}
    return dict(plans, configurations=chosen, image_reader_writer=space.reader)


def preprocess(space: Workspace, workers: int | None) -> None:
    """Preprocess the cases that are not yet, and write nnU-Net's file of splits."""
    reader = {"image_reader_writer": space.raw_reader}
    plans = PlansManager(json.loads(read_text(space.plans_file)) | reader)
    configuration = plans.get_configuration(space.settings.configuration)
    dataset = json.loads(read_text(space.dataset_file))
    folder = space.preprocessed / configuration.data_identifier
    # nnU-Net allows no other file beside the cases, so those in the making lie apart.
    scratch = space.preprocessed / "unfinished"
    for path in (folder, scratch):
        path.mkdir(parents=True, exist_ok=True)
    numbers = range(len(space.folds))
    missing = [n for n in numbers if not (folder / f"{space.identifier(n)}.pkl").is_file()]

    def preprocess_case(number: int) -> None:
        name = space.identifier(number)
        files = [f"{name}{ending}" for ending in (".b2nd", "_seg.b2nd", ".pkl")]
        for file in files:
            (scratch / file).unlink(missing_ok=True)
        DefaultPreprocessor(verbose=False).run_case_save(
            str(scratch / name), *_files_of(space, number), plans, configuration, dataset
        )
        for file in files:
            (scratch / file).replace(folder / file)

    with space.entered():
        map_cases("Preprocessing", preprocess_case, missing, workers)
    splits = [
        {
            "train": [space.identifier(n) for n in numbers if space.folds[n] != fold],
            "val": [space.identifier(n) for n in numbers if space.folds[n] == fold],
        }
        for fold in range(space.settings.folds or 1)
    ]
    write_atomically(space.splits_file, json.dumps(splits, indent=1))


def _fingerprint(space: Workspace, workers: int | None) -> dict[str, Any]:
    def analyse(number: int) -> Any:
        extractor = fingerprint_extractor.DatasetFingerprintExtractor
        return extractor.analyze_case(*_files_of(space, number), NibabelIO)

    found = map_cases("Measuring", analyse, range(len(space.folds)), workers)
    shapes, spacings, samples, _, shares = zip(*found, strict=True)
    # nnU-Net slices across the coarsest axis, and the thickness of a lone slice may be anything.
    for axis in np.flatnonzero(np.max(shapes, axis=0) == 1)[:1]:
        spacings = tuple([*each[:axis], PICTURE_SPACING[0], *each[axis + 1 :]] for each in spacings)
    channels = len(space.task.roles)
    intensities = np.concatenate([np.reshape(each, (channels, -1)) for each in samples], 1)
    if not intensities.size:
        raise InputError("the cohort", "no reference holds any label.", "Check the references.")
    return {
        "spacings": spacings,
        "shapes_after_crop": shapes,
        "median_relative_size_after_cropping": float(np.median(shares)),
        "foreground_intensity_properties_per_channel": {
            channel: {
                "mean": float(values.mean()),
                "std": float(values.std()),
                **{name: float(np.percentile(values, at)) for name, at in _PERCENTILES.items()},
            }
            for channel, values in enumerate(intensities)
        },
    }


def _files_of(space: Workspace, number: int) -> tuple[list[str], str]:
    return [str(path) for path in space.scan_files(number)], str(space.reference_file(number))
