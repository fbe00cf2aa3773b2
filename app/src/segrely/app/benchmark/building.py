"""`segrely benchmark build`."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from segrely.app.benchmark.images import (
    Recipe,
    build_archive,
    build_challenge_archive,
    convert_to_sif,
)
from segrely.app.benchmark.kit import (
    DEMO,
    KIT_FILE,
    UPLOAD,
    WEIGHTS,
    KitManifest,
    is_storable,
    kit_folder,
    require_storable,
)
from segrely.app.benchmark.programs import DOCKER_ENGINES, SIF_ENGINES, find_engine
from segrely.app.benchmark.tarballs import (
    weight_files,
    without_case_names,
    write_demo,
    write_tarball,
)
from segrely.app.cubes import configs
from segrely.app.cubes.description import CHALLENGE_PARAMETERS, METRICS, MODEL, PREP, Cube
from segrely.app.pipeline.options import require_model_extra, scheme_option
from segrely.core.errors import InputError
from segrely.core.runtime.files import read_text, sha256_of, write_atomically
from segrely.core.runtime.outputs import locked
from segrely.core.task.task import Task
from segrely.core.version import VERSION
from segrely.model.nnunet.folders import find_checkpoints
from segrely.prep.corruptions.corrupter import require_current_version
from segrely.schemas.documents import write_record
from segrely.schemas.parameters import ModelParameters
from segrely.schemas.study import Study
from segrely.schemas.tasks import TASK_FILE, task_hash, task_text

MAX_DEMO_CASES = 100
CHALLENGE_IMAGE = "challenge.tar"

log = logging.getLogger(__name__)


def build_kit(
    root: Path,
    study: Study,
    models: Sequence[Path],
    model: ModelParameters,
    recipe: Recipe,
    *,
    demo_cases: int,
    sif: bool,
    challenge: bool,
    engine: str | None,
) -> None:
    """All is checked before the long work. Images of the same source and recipe are kept."""
    require_current_version(study)
    preparing = study.as_document()
    # A task of many labels travels as a file of its own.
    if "task" in preparing and not is_storable(preparing):
        preparing["task"] = task_hash(study.task)
        log.warning(
            "The task is too large for MedPerf's parameters. Give each site %s.", root / TASK_FILE
        )
    require_storable(preparing, "--study")
    if not 1 <= demo_cases <= MAX_DEMO_CASES:
        raise InputError("--demo-cases", f"it is {demo_cases}.", f"Give 1 to {MAX_DEMO_CASES}.")
    weights = weight_files(_checked_members(models, model, study.task))
    tag, upload = recipe.tag(), root / UPLOAD
    # The model goes last, so that a fault of the recipe shows in a small image.
    parameters = {
        PREP: preparing,
        METRICS: preparing,
        MODEL: model.as_document(),
    }
    texts = _config_files(parameters, tag)
    texts |= {TASK_FILE: task_text(study.task)} if study.task.needs_document else {}
    archives = {cube: upload / configs.image_file(cube, tag, sif=False) for cube in parameters}
    sifs = {cube: upload / configs.image_file(cube, tag, sif=True) for cube in parameters}
    images = [f"{UPLOAD}/{path.name}" for path in (*archives.values(), *sifs.values())]
    entries = [KIT_FILE, *texts, *images, f"{UPLOAD}/{WEIGHTS}", f"{UPLOAD}/{DEMO}"]
    entries += [CHALLENGE_IMAGE] if challenge else []
    folder, made = kit_folder(root), _Ledger(root)
    for path in (root / cube.name / configs.PARAMETERS for cube in parameters):
        if path.exists() and made.knows(path) and not made.is_unchanged(path):
            fix = "Give its values as options, and remove the file."
            raise InputError(path, "it was edited, and a build would replace it.", fix)
    folder.check(entries, keep=images)
    unbuilt = [cube for cube, path in archives.items() if not made.is_unchanged(path)]
    unconverted = [
        cube
        for cube, path in sifs.items()
        if sif and (cube in unbuilt or not made.is_unchanged(path))
    ]
    replaced = [*(archives[c] for c in unbuilt), *(sifs[c] for c in {*unbuilt, *unconverted})]
    folder.require_removable(replaced)
    builder = find_engine(engine, DOCKER_ENGINES) if unbuilt or challenge else ""
    converter = find_engine(None, SIF_ENGINES) if unconverted else ""

    with locked(root), TemporaryDirectory(prefix=".weights-", dir=root) as scratch:
        for path in sorted(upload.glob("*")):
            # The ledger vouches for these gigabytes, also where the journal is of version 1.
            if f"{UPLOAD}/{path.name}" not in images and made.is_unchanged(path):
                path.unlink()
        folder.claim(entries, keep=images)
        folder.remove(replaced)
        for name, text in texts.items():
            write_atomically(root / name, text)
            made.record(root / name)
        log.info("Packing the weights")
        weights = without_case_names(weights, Path(scratch))
        write_tarball(upload / WEIGHTS, weights)
        write_demo(upload / DEMO, demo_cases, study.task)
        made.record(upload / WEIGHTS, upload / DEMO)
        for cube in unbuilt:
            build_archive(cube, recipe, tag, archives[cube], engine=builder)
            made.record(archives[cube])
        for cube in unconverted:
            convert_to_sif(archives[cube], sifs[cube], engine=converter)
            made.record(sifs[cube])
        if challenge:
            files = weights | {CHALLENGE_PARAMETERS: root / MODEL.name / configs.PARAMETERS}
            build_challenge_archive(
                archives[MODEL], tag, files, root / CHALLENGE_IMAGE, engine=builder
            )
        uploads = [
            upload / WEIGHTS,
            upload / DEMO,
            *archives.values(),
            *(sifs.values() if sif else ()),
        ]
        for path in uploads:
            log.info("%s  %7.1f MB  %s", made.hash_of(path), path.stat().st_size / 1e6, path.name)
        hashes = {path.name: made.hash_of(path) for path in uploads}
        write_record(root / KIT_FILE, KitManifest(VERSION, tag, hashes))


class _Ledger:
    """Each file's hash as it was made, which tells a later build what was damaged or edited."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def record(self, *paths: Path) -> None:
        for path in paths:
            write_atomically(self._entry(path), sha256_of(path))

    def hash_of(self, path: Path) -> str:
        return read_text(self._entry(path))

    def is_unchanged(self, path: Path) -> bool:
        return path.is_file() and self.knows(path) and sha256_of(path) == self.hash_of(path)

    def knows(self, path: Path) -> bool:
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


def _config_files(parameters: Mapping[Cube, dict[str, Any]], tag: str) -> dict[str, str]:
    files: dict[str, str] = {}
    for cube, document in parameters.items():
        link = f"{configs.PLACEHOLDER_URL}/{configs.image_file(cube, tag, sif=False)}"
        documents = {
            configs.PARAMETERS: document,
            configs.CONTAINER_CONFIG: configs.container_config(cube, link, sif=False),
            configs.MLCUBE_CONFIG: configs.mlcube_config(
                cube, tag, image_dir=f"${{runtime.root}}/../{UPLOAD}", in_checkout=False
            ),
        }
        files |= {f"{cube.name}/{name}": configs.config_text(d) for name, d in documents.items()}
    return files
