"""Building a kit: its weights, demo data, parameters and images."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from segrely.app.benchmark import images, kit
from segrely.app.benchmark.archives import add_files
from segrely.app.benchmark.demo_data import write_demo
from segrely.app.benchmark.kit import DEMO, KIT_FILE, UPLOAD, WEIGHTS
from segrely.app.benchmark.programs import DOCKER_ENGINES, SIF_ENGINES, find_engine
from segrely.app.benchmark.tarballs import write_tarball
from segrely.app.cubes import description
from segrely.app.cubes.description import METRICS, MODEL, PARAMETERS, PARAMETERS_FILE, PREP
from segrely.app.pipeline.options import require_model_extra, scheme_option
from segrely.core import VERSION
from segrely.core.errors import InputError
from segrely.core.runtime.files import (
    atomic_path,
    parse_json,
    read_text,
    sha256_of,
    write_atomically,
)
from segrely.core.runtime.outputs import locked
from segrely.core.task.task import Task
from segrely.model.nnunet.folders import find_checkpoints
from segrely.model.nnunet.postprocessing import postprocessing_files
from segrely.prep.corruptions.corrupter import require_current_version
from segrely.schemas.documents import write_record
from segrely.schemas.parameters import ModelParameters
from segrely.schemas.study import Study
from segrely.schemas.tasks import TASK_FILE, task_hash, task_text

_MAX_DEMO_CASES = 100
_CHALLENGE_IMAGE = "challenge.tar"
_NEEDED_TO_PREDICT = ("channel_names", "modality", "labels", "regions_class_order")

log = logging.getLogger(__name__)


def build_kit(
    root: Path,
    study: Study,
    models: Sequence[Path],
    model: ModelParameters,
    options: images.ImageOptions,
    *,
    demo_cases: int,
    sif: bool,
    challenge: bool,
    engine: str | None,
) -> None:
    """Check everything, then write the kit. Images of the same source and options are kept."""
    require_current_version(study)
    preparing = study.as_document()
    # A task of many labels travels as a file of its own.
    if "task" in preparing and not kit.is_storable(preparing):
        preparing["task"] = task_hash(study.task)
        log.warning(
            "The task is too large for MedPerf's parameters. Give each site %s.", root / TASK_FILE
        )
    kit.require_storable(preparing, "--study")
    if not 1 <= demo_cases <= _MAX_DEMO_CASES:
        raise InputError("--demo-cases", f"it is {demo_cases}.", f"Give 1 to {_MAX_DEMO_CASES}.")
    checkpoints = _checked_members(models, model, study.task)
    weights = weight_files(checkpoints)
    images.require_compiler(model.variant, options, engine)
    tag, upload = options.tag(), root / UPLOAD
    # The model goes last, so that a fault of the build shows in a small image.
    parameters = {PREP: preparing, METRICS: preparing, MODEL: model.as_document()}
    image_dir = f"${{runtime.root}}/../{UPLOAD}"
    texts = description.cube_files(parameters, tag, image_dir=image_dir, in_checkout=False)
    texts |= {TASK_FILE: task_text(study.task)} if study.task.needs_document else {}
    archives = {cube: upload / description.image_file(cube, tag, sif=False) for cube in parameters}
    sifs = {cube: upload / description.image_file(cube, tag, sif=True) for cube in parameters}
    image_files = [f"{UPLOAD}/{path.name}" for path in (*archives.values(), *sifs.values())]
    entries = [KIT_FILE, *texts, *image_files, f"{UPLOAD}/{WEIGHTS}", f"{UPLOAD}/{DEMO}"]
    entries += [_CHALLENGE_IMAGE] if challenge else []
    folder, made = kit.kit_folder(root), _Ledger(root)
    for path in (root / cube.name / PARAMETERS for cube in parameters):
        if path.exists() and made.knows(path) and not made.is_unchanged(path):
            fix = "Give its values as options, and remove the file."
            raise InputError(path, "it was edited, and a build would replace it.", fix)
    folder.check(entries, keep=image_files)
    unbuilt = [cube for cube, path in archives.items() if not made.is_unchanged(path)]
    unconverted = [
        cube
        for cube, path in sifs.items()
        if sif and (cube in unbuilt or not made.is_unchanged(path))
    ]
    replaced = [*(archives[c] for c in unbuilt), *(sifs[c] for c in {*unbuilt, *unconverted})]
    folder.require_removable(replaced)
    builder = find_engine(engine, DOCKER_ENGINES) if unbuilt else ""
    converter = find_engine(None, SIF_ENGINES) if unconverted else ""

    with locked(root), TemporaryDirectory(prefix=".weights-", dir=root) as scratch:
        for path in sorted(upload.glob("*")):
            # The ledger vouches for these gigabytes, also where the journal is of version 1.
            if f"{UPLOAD}/{path.name}" not in image_files and made.is_unchanged(path):
                path.unlink()
        folder.claim(entries, keep=image_files)
        folder.remove(replaced)
        for name, text in texts.items():
            write_atomically(root / name, text)
            made.record(root / name)
        log.info("Packing the weights")
        weights = _without_case_names(weights, Path(scratch))
        write_tarball(upload / WEIGHTS, weights)
        write_demo(upload / DEMO, demo_cases, study.task, checkpoints)
        made.record(upload / WEIGHTS, upload / DEMO)
        for cube in unbuilt:
            images.build_archive(cube, options, tag, archives[cube], engine=builder)
            made.record(archives[cube])
        for cube in unconverted:
            images.convert_to_sif(archives[cube], sifs[cube], engine=converter)
            made.record(sifs[cube])
        if challenge:
            files = weights | {PARAMETERS_FILE: root / MODEL.name / PARAMETERS}
            inside = {f"model/{name}": path for name, path in files.items()}
            with atomic_path(root / _CHALLENGE_IMAGE) as partial:
                add_files(archives[MODEL], f"localhost/segrely-challenge:{tag}", inside, partial)
        uploads = [upload / WEIGHTS, upload / DEMO, *archives.values()]
        uploads += sifs.values() if sif else ()
        for path in uploads:
            log.info("%s  %7.1f MB  %s", made.hash_of(path), path.stat().st_size / 1e6, path.name)
        hashes = {path.name: made.hash_of(path) for path in uploads}
        write_record(root / KIT_FILE, kit.KitManifest(VERSION, tag, hashes))


class _Ledger:
    """Each file's hash as it was made, which tells a later build what was damaged or edited."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def record(self, *paths: Path) -> None:
        """Note the hash of each file."""
        for path in paths:
            write_atomically(self._entry(path), sha256_of(path))

    def hash_of(self, path: Path) -> str:
        """Read the hash that was noted."""
        return read_text(self._entry(path))

    def is_unchanged(self, path: Path) -> bool:
        """Whether the file is there, and has the hash that was noted."""
        return path.is_file() and self.knows(path) and sha256_of(path) == self.hash_of(path)

    def knows(self, path: Path) -> bool:
        """Whether a hash was noted."""
        return self._entry(path).is_file()

    def _entry(self, path: Path) -> Path:
        return self._root / ".hashes" / path.relative_to(self._root)


def _checked_members(models: Sequence[Path], model: ModelParameters, task: Task) -> list[Path]:
    if not 0 <= model.max_cpu_hours < math.inf:
        raise InputError("--max-cpu-hours", f"it is {model.max_cpu_hours}.", "Give 0 or more.")
    scheme = scheme_option(model.pred_scheme, "--pred-scheme")
    checkpoints = find_checkpoints(models)
    require_model_extra()
    from segrely.model.nnunet.members import load_members
    from segrely.model.nnunet.passes import plan_passes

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


def _without_case_names(files: Mapping[str, Path], scratch: Path) -> dict[str, Path]:
    """Replace each of `files` that may list cases by a copy in `scratch`, as all will be public.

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
