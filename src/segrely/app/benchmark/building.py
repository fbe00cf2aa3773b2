"""Building a kit: its weights, demo data, parameters and images."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from segrely.app.benchmark import encryption, kit, trial, weights
from segrely.app.benchmark.demo_data import write_demo
from segrely.app.benchmark.image_plan import ImagePlan, KitOptions
from segrely.app.benchmark.kit import DEMO, KEYS, KIT_FILE, UPLOAD, WEIGHTS
from segrely.app.benchmark.ledger import Ledger
from segrely.app.benchmark.tarballs import write_tarball
from segrely.app.cubes import description
from segrely.app.cubes.description import (
    CONTAINER_CONFIG,
    METRICS,
    MODEL,
    PARAMETERS,
    PARAMETERS_FILE,
    PREP,
    Cube,
)
from segrely.core import VERSION
from segrely.core.errors import InputError
from segrely.core.runtime.files import (
    atomic_path,
    partial_of,
    scratch_beside,
    write_atomically,
)
from segrely.core.runtime.outputs import locked
from segrely.model import sources
from segrely.prep.corruptions.corrupter import require_current_version
from segrely.schemas.documents import write_record
from segrely.schemas.parameters import ModelParameters
from segrely.schemas.study import Study
from segrely.schemas.tasks import TASK_FILE, task_hash, task_text

_MAX_DEMO_CASES = 100
_CHALLENGE_IMAGE = "challenge.tar"

log = logging.getLogger(__name__)


def build_kit(
    root: Path,
    study: Study,
    models: Sequence[Path],
    model: ModelParameters,
    options: KitOptions,
    given: trial.Given,
) -> None:
    """Check everything, then write the kit. Images of the same source and options are kept."""
    joining, upload, made = options.joining, root / UPLOAD, Ledger(root)
    parameters = {**(joining.parameters if joining else _parameters_of(study, root))}
    parameters[MODEL] = model.as_document()
    if not 1 <= (cases := options.demo_cases) <= _MAX_DEMO_CASES:
        raise InputError("--demo-cases", f"it is {cases}.", f"Give 1 to {_MAX_DEMO_CASES}.")
    _require_same_role(root, options)
    _require_still_private(root, made, options)
    size = trial.try_models(models, model, study.task, given)
    files = weights.weight_files(models)
    options = replace(options, image=weights.with_packages(options.image, models))
    plan = ImagePlan(root, options, made, weights.id_of(files) if options.private else None)

    texts = {f"{c.name}/{PARAMETERS}": description.config_text(p) for c, p in parameters.items()}
    public = {cube: parameters[cube] for cube in plan.public}
    image_dir = f"${{runtime.root}}/../{UPLOAD}"
    texts |= description.cube_files(public, plan.tag, image_dir=image_dir, in_checkout=False)
    texts |= {TASK_FILE: task_text(study.task)} if study.task.needs_document else {}
    tarballs = [upload / DEMO] if options.private else [upload / WEIGHTS, upload / DEMO]
    kept = [path.relative_to(root).as_posix() for path in plan.files]
    entries = [KIT_FILE, *texts, *kept, *(f"{UPLOAD}/{path.name}" for path in tarballs)]
    entries += [_CHALLENGE_IMAGE] if options.challenge else []
    for path in (root / cube.name / PARAMETERS for cube in parameters):
        if path.exists() and made.knows(path) and not made.is_unchanged(path):
            fix = "Give its values as options, and remove the file."
            raise InputError(path, "it was edited, and a build would replace it.", fix)
    folder = kit.kit_folder(root)
    folder.check(entries, keep=kept)
    folder.require_removable(plan.stale)
    plan.find_programs()

    with locked(root), scratch_beside(root / "weights") as scratch:
        for path in sorted(upload.glob("*")):
            # The ledger vouches for these gigabytes, also where the journal is of version 1.
            if path not in plan.files and made.is_unchanged(path):
                path.unlink()
        partial_of(upload / WEIGHTS).unlink(missing_ok=True)
        folder.claim(entries, keep=kept)
        folder.remove(plan.stale)
        for name, text in texts.items():
            write_atomically(root / name, text)
            made.record(root / name)
        log.info("Packing the weights")
        for each in filter(sources.kind_of, models):
            log.info("  %s", ", ".join(weights.files_beside(each)))
        if sources.ONNX in map(sources.kind_of, models):
            log.info("With an ONNX file, the whole model runs on the CPU at every site.")
        files = weights.without_case_names(files, scratch)
        if not options.private:
            write_tarball(upload / WEIGHTS, files)
        write_demo(upload / DEMO, cases, study.task, size)
        made.record(*tarballs)
        private_model = plan.make(files, scratch)
        if options.challenge:
            files |= {PARAMETERS_FILE: root / MODEL.name / PARAMETERS}
            with atomic_path(root / _CHALLENGE_IMAGE) as partial:
                plan.with_weights(f"localhost/segrely-challenge:{plan.tag}", files, partial)
        uploads = [*tarballs, *plan.uploads]
        for path in uploads:
            log.info("%s  %7.1f MB  %s", made.hash_of(path), path.stat().st_size / 1e6, path.name)
        hashes = {path.name: made.hash_of(path) for path in uploads}
        joined = joining.benchmark if joining else None
        manifest = kit.KitManifest(VERSION, plan.tag, hashes, private_model, joined)
        write_record(root / KIT_FILE, manifest)
    if private_model:
        key = kit.key_file(root, private_model.weights_id)
        log.info("Keep %s secret, with a copy elsewhere. Host only %s.", key, upload)


def _parameters_of(study: Study, root: Path) -> dict[Cube, dict[str, Any]]:
    """Give the parameters of a new benchmark's prep and metrics containers."""
    require_current_version(study)
    document = study.as_document()
    # A task of many labels travels as a file of its own.
    if "task" in document and not kit.is_storable(document):
        document["task"] = task_hash(study.task)
        # So that a model's own description of the task still has that hash.
        document |= {"orientation": codes} if (codes := study.task.orientation) else {}
        log.warning(
            "The task is too large for MedPerf's parameters. Give each site %s.", root / TASK_FILE
        )
    kit.require_storable(document, "--study")
    return {PREP: document, METRICS: document}


def _require_same_role(root: Path, options: KitOptions) -> None:
    """Keep a model's kit from replacing that of a whole benchmark."""
    if options.joining and (root / PREP.name / CONTAINER_CONFIG).exists():
        cause = "it is the kit of a whole benchmark, whose images this build would remove."
        raise InputError(root, cause, "Give another --out.")


def _require_still_private(root: Path, made: Ledger, options: KitOptions) -> None:
    """Keep readable weights out of a kit that is, or was, meant to have none."""
    if not options.private:
        # The owner may have moved the keys to a safer place.
        if made.knows_any_in(root / KEYS) or any((root / UPLOAD).glob("*.gpg")):
            cause = "it is a private model's kit, and this build would add readable weights."
            raise InputError(root, cause, "Give --private. To publish them, give another --out.")
        return
    if options.challenge:
        cause = "its image holds readable weights, and a private kit has none."
        raise InputError("--challenge", cause, "Build it into another --out, without --private.")
    encryption.require_gpg()
    if (path := root / UPLOAD / WEIGHTS).exists() and not made.is_unchanged(path):
        raise InputError(
            path, "it would be uploaded, though the model is private.", "Move it away."
        )
