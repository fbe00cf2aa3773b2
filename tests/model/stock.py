"""Small random models in nnU-Net's format, and nnU-Net's own predictor as the oracle."""

import json
import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import torch
from nnunetv2.inference import predict_from_raw_data as stock
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

from segrely.core.cases.scans import read_scans
from segrely.core.image.boxes import Crop
from segrely.core.image.foreground import cropped
from segrely.core.image.probability_codes import as_fractions
from segrely.core.task.brats import BRATS
from segrely.model.opening import open_engine
from segrely.model.passes import reduction
from segrely.prep.intake.search import find_cases
from segrely.schemas.parameters import RunOptions
from segrely.schemas.predictions.records import Prediction, SampleOutput
from segrely.schemas.predictors import PredictorSettings
from tests.helpers import DEMO_ENSEMBLE

SOFTMAX = {"labels": {"background": 0, "NCR": 1, "ED": 2, "ET": 3}}
REGIONS = {
    "labels": {"background": 0, "whole": [1, 2, 3], "core": [1, 3], "enhancing": 3},
    "regions_class_order": [2, 1, 3],
}
FLAT = {
    "conv_op": "torch.nn.modules.conv.Conv2d",
    "norm_op": "torch.nn.modules.instancenorm.InstanceNorm2d",
    "kernel_sizes": [[3, 3]] * 4,
    "strides": [[1, 1]] + [[2, 2]] * 3,
}


def random_model(
    folder,
    dataset=SOFTMAX,
    *,
    seed=0,
    channels="t1n t1c t2w t2f",
    plans=(),
    mirror=(0, 1, 2),
    network=(),
    inputs=4,
    **configuration,
):
    base = json.loads(next(DEMO_ENSEMBLE.rglob("plans.json")).read_text()) | dict(plans)
    parent = base["configurations"]["3d_fullres"] | {
        "patch_size": [24, 32, 24],
        "spacing": [4, 4, 4],
    }
    base["configurations"] = {
        "parent": parent,
        "child": {"inherits_from": "parent", **configuration},
    }
    architecture = parent["architecture"]
    architecture["arch_kwargs"] |= dict(network)
    torch.manual_seed(seed)
    network = get_network_from_plans(
        architecture["network_class_name"],
        architecture["arch_kwargs"],
        architecture["_kw_requires_import"],
        inputs,
        len(dataset["labels"]) - ("regions_class_order" in dataset),
        deep_supervision=True,
    )
    (folder / "fold_0").mkdir(parents=True)
    (folder / "plans.json").write_text(json.dumps(base))
    described = {"channel_names": dict(enumerate(channels.split())), "file_ending": ".nii.gz"}
    (folder / "dataset.json").write_text(json.dumps(described | dataset))
    checkpoint = {
        "network_weights": network.state_dict(),
        "init_args": {"configuration": "child", "device": torch.device("cpu")},
        "trainer_name": "nnUNetTrainer",
        "inference_allowed_mirroring_axes": mirror,
        "logging": {"mean_fg_dice": [np.float32(0.5), np.float64(0.25)]},
    }
    torch.save(checkpoint, folder / "fold_0" / "checkpoint_final.pth")
    return folder


def stock_prediction(model, scan_paths, *, mirroring=False, previous=None):
    """The mask and the heads' probabilities, in NIfTI's axis order. Folds are averaged."""
    folder = next(model.rglob("plans.json")).parent
    predictor = stock.nnUNetPredictor(
        use_mirroring=mirroring, device=torch.device("cpu"), allow_tqdm=False
    )
    folds = [path.name.removeprefix("fold_") for path in folder.glob("fold_*")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        predictor.initialize_from_trained_model_folder(str(folder), folds)
        reader = predictor.plans_manager.image_reader_writer_class()
        image, properties = reader.read_images([str(path) for path in scan_paths])
        mask, heads = predictor.predict_single_npy_array(image, properties, previous, None, True)
    return mask.T, heads.transpose(0, 3, 2, 1)


@contextmanager
def stock_in_float32():
    """Stock sums tiles in float16, which underflows in the corners of the crop."""
    weights = partial(stock.compute_gaussian, dtype=torch.float32)
    with (
        mock.patch.object(torch, "half", torch.float32),
        mock.patch.object(stock, "compute_gaussian", weights),
    ):
        yield


def _as_counts(inside, *_):
    return (inside * 65535).round().int().short()


def our_prediction(
    models,
    case_folder,
    predictor_settings=None,
    *,
    mirroring=False,
    average="probabilities",
    **options,
):
    """With arrays on the whole grid in place of crops, and maps before their rounding for files."""
    task = options.setdefault("task", BRATS)
    (case,) = find_cases(case_folder, task, references="unread").complete_cases()
    run_options = RunOptions(mirroring, average)
    with (
        mock.patch.object(reduction, "stored_log_odds", _as_counts),
        open_engine(
            models, predictor_settings or PredictorSettings(), run_options, device="cpu", **options
        ) as engine,
    ):
        output = engine.predict(scans := cropped(read_scans(case)), case.name)

    def on_grid(maps):
        counts = {name: Crop(c.values.view(np.uint16), c.origin) for name, c in maps.items()}
        return {name: crop.on_grid(scans.grid.shape) for name, crop in counts.items()} or None

    whole = {
        name: Prediction(each.labels.on_grid(scans.grid.shape), *map(on_grid, each.maps))
        for name, each in output.predictions.items()
    }
    return SampleOutput(whole, output.member_dice)


def region_maps(counts):
    return as_fractions(np.stack([counts[region] for region in ("WT", "TC", "ET")]))


def softmax_regions(heads):
    return np.stack([1 - heads[0], heads[1] + heads[3], heads[3]])
