"""The output folder holds one training, which a later command may only go on with."""

import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from segrely.core.errors import InputError
from segrely.core.runtime.files import atomic_path, read_text, sha256_of
from segrely.model.nnunet.folders import CHECKPOINT_NAME
from segrely.model.training.workspace import CONFIGURATION, Run, Workspace, ensembles_of, runs_of
from segrely.schemas.cohort.training import (
    CARD_FILE,
    FOLDS,
    SEEDS,
    SPLITS_FILE,
    CardMember,
    ModelCard,
    Network,
    SplitCase,
    Splits,
    TrainedMember,
    TrainedWeights,
    TrainingSettings,
    member_split,
)
from segrely.schemas.documents import read_record, write_record

LOCAL = Path(SPLITS_FILE).parent.name


def earlier_training(out: Path, settings: TrainingSettings) -> Splits | None:
    """The training that `out` holds, if it has these settings. Anything else there is refused."""
    if not (out / SPLITS_FILE).is_file():
        for path in (out / name for name in (CARD_FILE, FOLDS, SEEDS, LOCAL)):
            if path.is_file() or any(path.glob("[!.]*")):
                cause = f"it is in the way, and there is no {SPLITS_FILE} to go on from."
                raise InputError(path, cause, "Choose another output folder, or move it away.")
        return None
    earlier = read_record(out / SPLITS_FILE, Splits)
    for key, value in asdict(earlier.settings).items():
        if value != getattr(settings, key):
            option = f"--{key.replace('_', '-')}"
            had = f"no {option}" if value is None else f"{option} {value}"
            cause = f"it holds a training with {had}."
            raise InputError(out, cause, "Give the same options, or another output folder.")
    return earlier


def require_same_cases(out: Path, earlier: Sequence[SplitCase], now: Sequence[SplitCase]) -> None:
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
        raise InputError(
            out,
            f"it holds a training on another cohort: {changes[0]}.",
            "Give the same cases, or another output folder.",
        )


# MERGED export:
# Laying the trained members out as nnU-Net results folders, with their card.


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
