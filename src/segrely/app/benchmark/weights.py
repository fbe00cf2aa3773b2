"""The files of a model that go into a kit, without anything that names a training case."""

import hashlib
import json
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from segrely.app.pipeline.options import require_model_extra, scheme_option
from segrely.core.errors import InputError
from segrely.core.runtime.files import parse_json, sha256_of
from segrely.core.task.task import Task
from segrely.model.nnunet.folders import find_checkpoints
from segrely.model.passes.postprocessing import postprocessing_files
from segrely.schemas.parameters import ModelParameters

_NEEDED_TO_PREDICT = ("channel_names", "modality", "labels", "regions_class_order")

log = logging.getLogger(__name__)


def checked_members(models: Sequence[Path], model: ModelParameters, task: Task) -> list[Path]:
    """List the checkpoints, if they will run on the task with these parameters."""
    if not 0 <= model.max_cpu_hours < math.inf:
        raise InputError("--max-cpu-hours", f"it is {model.max_cpu_hours}.", "Give 0 or more.")
    scheme = scheme_option(model.pred_scheme, "--pred-scheme")
    checkpoints = find_checkpoints(models)
    require_model_extra()
    from segrely.model.nnunet.members import load_members
    from segrely.model.passes.plan import plan_passes

    members = load_members(models, scheme=scheme, task=task, allow=model.allow)
    plan_passes(members, model, mirroring=model.mirroring)
    return checkpoints


def weight_files(checkpoints: Sequence[Path]) -> dict[str, Path]:
    """List a results folder for each member, without the logs and masks that name cases."""
    files = {}
    for number, checkpoint in enumerate(checkpoints, start=1):
        results = checkpoint.parent.parent
        steps = postprocessing_files(results)
        for path in (results / "plans.json", results / "dataset.json", checkpoint, *steps):
            if not path.is_file():
                raise InputError(path, "no such file.", "Give the whole nnU-Net results folder.")
            files[f"member-{number}/{path.relative_to(results).as_posix()}"] = path
    return files


def id_of(files: Mapping[str, Path]) -> str:
    """Give a short name for these weights, from which nothing of them can be read."""
    hashes = {name: sha256_of(path) for name, path in files.items()}
    return hashlib.sha256(json.dumps(hashes).encode()).hexdigest()[:12]


def without_case_names(files: Mapping[str, Path], scratch: Path) -> dict[str, Path]:
    """Replace each of `files` that may list cases by a copy in `scratch`, as sites will get all.

    A `dataset.json` may, and nnU-Net saves the one that it trained with in each checkpoint.
    """
    from segrely.model.nnunet.network import copy_with_dataset

    public = dict(files)
    for number, (name, path) in enumerate(files.items()):
        copy = scratch / str(number)
        if path.name == "dataset.json":
            dataset = parse_json(path, fix="Give the file that nnU-Net trained with.")
            if (bare := _without_lists(dataset)) != dataset:
                copy.write_text(json.dumps(bare, indent=1))
        elif path.suffix == ".pth":
            copy_with_dataset(path, copy, _without_lists)
        if copy.exists():
            log.info("%s may list the training cases, so the kit gets a copy that does not.", path)
            public[name] = copy
    return public


def _without_lists(dataset: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in dataset.items()
        if key in _NEEDED_TO_PREDICT or not isinstance(value, list | tuple | dict)
    }
