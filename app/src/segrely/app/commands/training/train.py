"""The `train` step: check, split, convert, plan, preprocess, train and export."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from segrely.app.cluster.settings import SLURM, Cluster
from segrely.app.commands.training.cohort import convert, identify
from segrely.app.commands.training.export import export, exported_files, planned_network
from segrely.app.commands.training.folder import (
    LOCAL,
    earlier_training,
    require_outside,
    require_same_cases,
)
from segrely.app.commands.training.split import with_folds
from segrely.core.errors import InputError
from segrely.core.runtime.outputs import OutputFolder, locked
from segrely.model.training.recipes import PAPER, Run, runs_of
from segrely.model.training.workspace import Workspace, require_trainable
from segrely.prep.intake.cohort import RawCohort, examine_cohort
from segrely.schemas.documents import write_record
from segrely.schemas.model_card import CARD_FILE, FOLDS, SEEDS, TrainingSettings
from segrely.schemas.splits import SPLITS_FILE, Splits

_JOBS = "jobs"
_EXPORTED = (CARD_FILE, FOLDS, SEEDS)

log = logging.getLogger(__name__)


def job_defaults(recipe: str, device: str) -> dict[str, Any]:
    """nnU-Net augments on twelve processes to keep a GPU fed."""
    if recipe == PAPER:
        return {"time": "24h", "gpus": int(device != "cpu"), "cpus": 13, "memory_gb": 64}
    return {"time": "1h", "gpus": int(device.startswith("cuda"))}


def train_cohort(
    cohort: RawCohort,
    out: Path,
    settings: TrainingSettings,
    *,
    device: str,
    workers: int | None,
    cluster: Cluster | None,
    plan_only: bool,
) -> Path:
    """Each stage skips what an earlier command finished."""
    require_outside(out, cohort.roots)
    require_trainable(cohort.task, settings.heads)
    earlier = earlier_training(out, settings)
    local = out.absolute() / LOCAL
    if cluster is not None:
        _require_ready(cluster, local / _JOBS)
    elif not plan_only and not (earlier and earlier.members):
        _require_device(device, settings)
    cases = (findings := examine_cohort(cohort, workers)).accept()
    is_partial = any(findings.inspections[case.info.case].is_partial for case in cases)
    declared = {case.info.case: case.info.fold for case in cases}
    splits = Splits(settings, with_folds(identify(cases, workers), declared, settings.folds))
    space = Workspace(
        local, settings, tuple(case.fold for case in splits.cases), cohort.task, is_partial
    )
    exported = OutputFolder(out, ".written.json", presumed=_EXPORTED if earlier else ())
    with locked(out):
        # Again, since another command may have begun here meanwhile.
        if earlier := earlier_training(out, settings):
            require_same_cases(out, earlier.cases, splits.cases)
        else:
            write_record(out / SPLITS_FILE, splits)
        exported.check(_EXPORTED, keep=_EXPORTED)
        exported.require_removable(exported_files(out, space))
        space.write_dataset_files()
        runs = [run for run in runs_of(settings) if not space.finished_file(run).is_file()]
        if runs and not space.splits_file.is_file():
            convert(cases, splits.cases, space, workers)
            _run({"preparation": partial(_prepare, space, workers, plan_only)}, cluster, local)
        log.info("Network: %s", ", ".join(f"{k} {v}" for k, v in planned_network(space).items()))
        if plan_only:
            return space.plans_file
        _run({str(run): partial(_train, space, run, device) for run in runs}, cluster, local)
        exported.claim(_EXPORTED, keep=_EXPORTED)
        card = export(out, space, splits)
    for name, members in card.ensembles.items():
        model = out if name == card.default else out / name
        runs_named = "; ".join(str(Run(member.fold, member.seed)) for member in members)
        log.info("--model %s runs %s", model, runs_named)
    return out


def _run(jobs: Mapping[str, Callable[[], None]], cluster: Cluster | None, local: Path) -> None:
    if cluster is None:
        for job in jobs.values():
            job()
    else:
        from segrely.app.cluster.jobs import run_jobs

        run_jobs(jobs, cluster, local / _JOBS)


def _require_ready(cluster: Cluster, folder: Path) -> None:
    from segrely.app.cluster.jobs import require_idle

    if cluster.kind == SLURM and cluster.gpus > 1:
        raise InputError(
            "--gpus", "a member trains on one GPU, and the rest would idle.", "Give 1."
        )
    require_idle(cluster, folder)


def _require_device(device: str, settings: TrainingSettings) -> None:
    from segrely.model.training.trainer import training_device

    training_device(device, settings.recipe)


def _prepare(space: Workspace, workers: int | None, plan_only: bool) -> None:
    from segrely.model.training.planning import plan, preprocess

    # A job may outlive the command that held the output folder.
    with locked(space.preprocessed):
        plan(space, workers)
        if not plan_only:
            preprocess(space, workers)


def _train(space: Workspace, run: Run, device: str) -> None:
    from segrely.model.training.trainer import train_member

    with locked(space.run_folder(run)):
        # A job may be requeued just after it has finished.
        if not space.finished_file(run).is_file():
            train_member(space, run, device)
