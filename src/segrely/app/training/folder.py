"""A training's output folder: what a later command may go on with, and the exported members."""

import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from segrely.core.errors import InputError
from segrely.core.runtime.files import atomic_path, read_text, sha256_of
from segrely.model.nnunet.folders import CHECKPOINT_NAME
from segrely.model.training.workspace import Run, Workspace, ensembles_of, runs_of
from segrely.schemas.cohort import training
from segrely.schemas.cohort.training import (
    CARD_FILE,
    FOLDS,
    SEEDS,
    SPLITS_FILE,
    SplitCase,
    Splits,
)
from segrely.schemas.documents import read_record, write_record

LOCAL = Path(SPLITS_FILE).parent.name


def earlier_training(
    out: Path, settings: training.TrainingSettings, but: str = ""
) -> Splits | None:
    """The training that `out` holds, if it has all these settings `but` one. Others are refused."""
    if not (out / SPLITS_FILE).is_file():
        for path in (out / name for name in (CARD_FILE, FOLDS, SEEDS, LOCAL)):
            if path.is_file() or any(path.glob("[!.]*")):
                cause = f"it is in the way, and there is no {SPLITS_FILE} to go on from."
                raise InputError(path, cause, "Choose another output folder, or move it away.")
        return None
    earlier = read_record(out / SPLITS_FILE, Splits)
    for key, value in asdict(earlier.settings).items():
        if key != but and value != getattr(settings, key):
            option = f"--{key.replace('_', '-')}"
            had = f"no {option}" if value is None else f"{option} {value}"
            cause = f"it holds a training with {had}."
            raise InputError(out, cause, "Give the same options, or another output folder.")
    return earlier


def require_same_cases(out: Path, earlier: Sequence[SplitCase], now: Sequence[SplitCase]) -> None:
    """Stop if the cases, or their folds, are not those of the training that `out` holds."""
    before, after = ({case.case: case for case in cases} for cases in (earlier, now))
    changes = [f"case {name} is new" for name in after if name not in before]
    changes += [f"case {name} is gone" for name in before if name not in after]
    parts = {
        "checksum": "other scans",
        "reference_checksum": "other labels or another voxel size",
        "patient": "another patient",
        "fold": "another fold",
    }
    changes += [
        f"case {name} has {what}"
        for key, what in parts.items()
        for name, case in before.items()
        if name in after and getattr(case, key) != getattr(after[name], key)
    ]
    if changes:
        cause = f"it holds a training on another cohort: {changes[0]}."
        raise InputError(out, cause, "Give the same cases, or another output folder.")


def export(out: Path, space: Workspace, splits: Splits) -> training.ModelCard:
    """Lay the members out as results folders: their splits first, and their card last."""
    records = {run: _record_of(space, run) for run in runs_of(space.settings)}
    weights = (training.TrainedWeights(run.fold, run.seed, records[run].sha256) for run in records)
    write_record(out / SPLITS_FILE, replace(splits, members=tuple(weights)))

    def listed(ensemble: str, run: Run) -> training.CardMember:
        split = training.member_split(splits.cases, run.fold, run.seed)
        return training.CardMember(
            checkpoint=(ensemble / _checkpoint(ensemble, run, space)).as_posix(),
            fold=run.fold,
            seed=run.seed,
            training_cases=len(split.training),
            held_out_cases=len(split.held_out),
            **vars(records[run]),
        )

    ensembles = {}
    for name, runs in ensembles_of(space.settings).items():
        ensembles[name] = [listed(name, run) for run in runs]
        _copy_together(_sources(name, runs, space), out / name)
    default = next(iter(ensembles))
    card = training.ModelCard(space.settings, planned_network(space), ensembles, default)
    write_record(out / CARD_FILE, card)
    return card


def exported_files(out: Path, space: Workspace) -> list[Path]:
    """The files that `export` writes outside the local folder."""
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


def planned_network(space: Workspace) -> training.Network:
    """What the model card says of the network in the plans."""
    plans = json.loads(read_text(space.plans_file))
    configuration = plans["configurations"][space.settings.configuration]
    architecture = configuration["architecture"]
    return {
        "architecture": architecture["network_class_name"].rpartition(".")[2],
        "features_per_stage": architecture["arch_kwargs"]["features_per_stage"],
        "patch_size": configuration["patch_size"],
        "spacing_mm": configuration["spacing"],
        "batch_size": configuration["batch_size"],
    }


def _record_of(space: Workspace, run: Run) -> training.TrainedMember:
    record = read_record(space.finished_file(run), training.TrainedMember)
    path = space.weights_file(run)
    if not path.is_file() or sha256_of(path) != record.sha256:
        fix = f"Put it back, or remove {space.run_folder(run)} to train this member again."
        raise InputError(path, "it is missing, or changed since it was trained.", fix)
    return record


def _copy_together(files: Mapping[Path, Path], folder: Path) -> None:
    """Copy files so that a new folder appears whole: part would pass for a smaller ensemble."""
    target = folder if folder.exists() else folder.with_name(f".{folder.name}.partial")
    for name, source in files.items():
        with atomic_path(target / name) as partial:
            shutil.copyfile(source, partial)
    if target != folder:
        target.rename(folder)
