"""Laying the trained members out as nnU-Net results folders, with their card."""

import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from segrely.core.errors import InputError
from segrely.core.runtime.files import atomic_path, read_text, sha256_of
from segrely.model.nnunet.folders import CHECKPOINT_NAME
from segrely.model.training.recipes import Run, ensembles_of, runs_of
from segrely.model.training.workspace import CONFIGURATION, Workspace
from segrely.schemas.documents import read_record, write_record
from segrely.schemas.model_card import (
    CARD_FILE,
    SEEDS,
    CardMember,
    ModelCard,
    Network,
    TrainedMember,
)
from segrely.schemas.splits import SPLITS_FILE, Splits, TrainedWeights, member_split


def export(out: Path, space: Workspace, splits: Splits) -> ModelCard:
    """The splits go first, so that no weights are without them, and the card last."""
    records = {run: _record_of(space, run) for run in runs_of(space.settings)}
    weights = (TrainedWeights(run.fold, run.seed, each.sha256) for run, each in records.items())
    write_record(out / SPLITS_FILE, replace(splits, members=tuple(weights)))
    ensembles: dict[str, list[CardMember]] = {}
    for name, runs in ensembles_of(space.settings).items():
        ensembles[name] = [
            _member(name / _checkpoint(name, run, space), run, records[run], splits) for run in runs
        ]
        _copy_together(_sources(name, runs, space), out / name)
    card = ModelCard(space.settings, planned_network(space), ensembles, next(iter(ensembles)))
    write_record(out / CARD_FILE, card)
    return card


def exported_files(out: Path, space: Workspace) -> list[Path]:
    ensembles = ensembles_of(space.settings).items()
    copies = (out / name / path for name, runs in ensembles for path in _sources(name, runs, space))
    return [out / CARD_FILE, *copies]


def _checkpoint(ensemble: str, run: Run, space: Workspace) -> Path:
    seed = f"seed_{run.seed}" if ensemble == SEEDS else ""
    return Path(seed, space.results_name, f"fold_{run.fold}", CHECKPOINT_NAME)


def _sources(ensemble: str, runs: Iterable[Run], space: Workspace) -> dict[Path, Path]:
    files = {}
    for run in runs:
        checkpoint = _checkpoint(ensemble, run, space)
        files[checkpoint.parents[1] / "plans.json"] = space.plans_file
        files[checkpoint.parents[1] / "dataset.json"] = space.dataset_file
        files[checkpoint] = space.weights_file(run)
    return files


def planned_network(space: Workspace) -> Network:
    configuration = json.loads(read_text(space.plans_file))["configurations"][CONFIGURATION]
    architecture = configuration["architecture"]
    return {
        "architecture": architecture["network_class_name"].rpartition(".")[2],
        "features_per_stage": architecture["arch_kwargs"]["features_per_stage"],
        "patch_size": configuration["patch_size"],
        "spacing_mm": configuration["spacing"],
        "batch_size": configuration["batch_size"],
    }


def _record_of(space: Workspace, run: Run) -> TrainedMember:
    record, path = read_record(space.finished_file(run), TrainedMember), space.weights_file(run)
    if not path.is_file() or sha256_of(path) != record.sha256:
        fix = f"Put it back, or remove {space.run_folder(run)} to train this member again."
        raise InputError(path, "it is missing, or changed since it was trained.", fix)
    return record


def _member(checkpoint: Path, run: Run, record: TrainedMember, splits: Splits) -> CardMember:
    split = member_split(splits.cases, run.fold, run.seed)
    return CardMember(
        checkpoint=checkpoint.as_posix(),
        fold=run.fold,
        seed=run.seed,
        training_cases=len(split.training),
        held_out_cases=len(split.held_out),
        **vars(record),
    )


def _copy_together(files: Mapping[Path, Path], folder: Path) -> None:
    """A new folder appears whole, since part of an ensemble would pass for a smaller one."""
    target = folder if folder.exists() else folder.with_name(f".{folder.name}.partial")
    for name, source in files.items():
        with atomic_path(target / name) as partial:
            shutil.copyfile(source, partial)
    if target != folder:
        target.rename(folder)
