"""The files of a model that go into a kit, without anything that names a training case."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from segrely.app.benchmark.images import ImageOptions
from segrely.app.cubes.description import REQUIREMENTS_FILE
from segrely.app.cubes.members import folder_of, is_of_nnunet
from segrely.app.pipeline.options import runnable
from segrely.core.errors import InputError
from segrely.core.runtime.files import parse_json, sha256_of
from segrely.model import sources
from segrely.model.cards.python_files import PARAMETERS_FILE, is_of_weights
from segrely.model.nnunet.folders import DESCRIPTIONS, find_checkpoints
from segrely.model.passes.postprocessing import postprocessing_files
from segrely.model.sources import Models
from segrely.schemas.cards import card_path

_TORCH_IMPORT = rb"(?m)^\s*(from|import|import [\w., ]+,)\s+(torch|torchvision|nnunetv2|monai)\b"
_NEEDED_TO_PREDICT = ("channel_names", "modality", "labels", "regions_class_order")

log = logging.getLogger(__name__)


def packable(models: Models) -> list[Path]:
    """Make paths of one model or many, whose packages are installed."""
    found = runnable(models)
    paths = [each for each in found if isinstance(each, Path)]
    if len(paths) < len(found):
        raise InputError(
            "models",
            "a function cannot be packed into a kit.",
            "Put it into a Python file whose `load_members` returns it, and give that file "
            "(docs/other-models.md).",
        )
    return paths


def weight_files(models: Sequence[Path]) -> dict[str, Path]:
    """List a folder for each nnU-Net's checkpoint and each other model, in the members' order."""
    folders, nnunets = list[tuple[Path | None, dict[str, Path]]](), sources.nnunets_in(models)
    for model in models:
        if sources.kind_of(model):
            folders.append((model, files_beside(model)))
        elif nnunets:
            folders += [(None, _results_of(each)) for each in find_checkpoints(nnunets)]
            nnunets = []
    return {
        f"{folder_of(number, model)}/{name}": path
        for number, (model, files) in enumerate(folders, start=1)
        for name, path in files.items()
    }


def files_beside(model: Path) -> dict[str, Path]:
    """List the files of an ONNX or Python model, by their place in its folder."""
    files, folder = {}, model.absolute().parent
    is_listed = (
        sources.kind_of(model) == sources.ONNX or sources.card_beside(model).files is not None
    )
    own = model.with_name(PARAMETERS_FILE), card_path(model)
    for path in sources.files_of(model):
        name = Path(os.path.relpath(path, folder))
        if name.parts[0] == "..":
            fix = "Move that file into the model's folder, and name it relative to that folder."
            raise InputError(model, f"it reads {path}, outside its folder.", fix)
        if not (is_listed or path in own or path.suffix == ".py" or is_of_weights(path)):
            cause = f"its text names {name}, which every site would get with the kit."
            fix = f"List all that it needs to predict, and no more, under `files` in {own[1]}."
            raise InputError(model, cause, fix)
        files[name.as_posix()] = path
    return files


def _results_of(checkpoint: Path) -> dict[str, Path]:
    """List a results folder, without the logs and masks that name cases."""
    results = checkpoint.parent.parent
    paths = (*(results / name for name in DESCRIPTIONS), checkpoint, *postprocessing_files(results))
    for path in (path for path in paths if not path.is_file()):
        raise InputError(path, "no such file.", "Give the whole nnU-Net results folder.")
    return {path.relative_to(results).as_posix(): path for path in paths}


def with_packages(image: ImageOptions, models: Sequence[Path]) -> ImageOptions:
    """Add what the models need to the image. Only one that uses torch gets its gigabytes."""
    scripts = [model for model in models if sources.kind_of(model) == sources.PYTHON]
    lists = dict.fromkeys(model.with_name(REQUIREMENTS_FILE) for model in scripts)
    code = (path for model in scripts for path in sources.files_of(model) if path.suffix == ".py")
    imports_torch = any(re.search(_TORCH_IMPORT, path.read_bytes()) for path in code)
    has_torch = bool(sources.nnunets_in(models) or imports_torch or (scripts and image.torch))
    return replace(image, has_torch=has_torch, requirements=tuple(filter(Path.is_file, lists)))


def id_of(files: Mapping[str, Path]) -> str:
    """Give a short name for these weights, from which nothing of them can be read."""
    hashes = {name: sha256_of(path) for name, path in files.items()}
    return hashlib.sha256(json.dumps(hashes).encode()).hexdigest()[:12]


def without_case_names(files: Mapping[str, Path], scratch: Path) -> dict[str, Path]:
    """Replace each nnU-Net's file that may list cases by a copy in `scratch`, as sites get all.

    A `dataset.json` may, and nnU-Net saves the one that it trained with in each checkpoint.
    """
    public = dict(files)
    for number, (name, path) in enumerate(files.items()):
        if not is_of_nnunet(name):
            continue
        copy = scratch / str(number)
        if path.name == "dataset.json":
            dataset = parse_json(path, fix="Give the file that nnU-Net trained with.")
            if (bare := _without_lists(dataset)) != dataset:
                copy.write_text(json.dumps(bare, indent=1))
        elif path.suffix == ".pth":
            from segrely.model.nnunet.network import copy_with_dataset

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
