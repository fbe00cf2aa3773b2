"""The `train` step: check, split, convert, plan, preprocess, train and export."""

import logging
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from segrely.app.cluster.settings import SLURM, Cluster
from segrely.app.training import folder
from segrely.core.cases.scans import checksum_of
from segrely.core.errors import InputError, listed
from segrely.core.runtime.files import require_outside
from segrely.core.runtime.outputs import OutputFolder, locked
from segrely.core.runtime.workers import map_cases
from segrely.core.task.task import STORED_IGNORE_LABEL
from segrely.model.training.workspace import PAPER, Run, Workspace, require_trainable, runs_of
from segrely.prep.intake.cohort import Case, Findings, RawCase, RawCohort, examine_cohort
from segrely.schemas.cohort import training
from segrely.schemas.cohort.site_files import COHORT_FILE
from segrely.schemas.cohort.training import (
    SplitCase,
    Splits,
    TrainingSettings,
)
from segrely.schemas.documents import write_record

# nnU-Net's own, so that a cohort with one case a patient gets the folds that nnU-Net would make.
_SPLIT_SEED = 12345
_HELD_OUT_SHARE = 0.2
_JOBS = "jobs"
_EXPORTED = (training.CARD_FILE, training.FOLDS, training.SEEDS)

log = logging.getLogger(__name__)


def job_defaults(recipe: str, device: str) -> dict[str, Any]:
    """What a training job asks for. nnU-Net augments on twelve processes to keep a GPU fed."""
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
    has_configuration: bool,
) -> Path:
    """Train and export the members. Each stage skips what an earlier command finished.

    Unless the user `has_configuration` chosen, it follows from the cases.
    """
    for root in cohort.roots:
        cause = f"it lies in the cohort {root}, where its files would pass for cases."
        require_outside(out, root, cause, "Choose another output folder.")
    require_trainable(cohort.task, settings.heads)
    earlier = folder.earlier_training(out, settings, "" if has_configuration else "configuration")
    local = out.absolute() / folder.LOCAL
    if cluster is not None:
        _require_ready(cluster, local / _JOBS)
    elif not plan_only and not (earlier and earlier.members):
        from segrely.model.training.trainer import training_device

        training_device(device, settings.recipe)
    cases = (findings := _without_undrawn(examine_cohort(cohort, workers))).accept()
    is_partial = any(findings.inspections[case.info.case].is_partial for case in cases)
    declared = {case.info.case: case.info.fold for case in cases}
    identities, flat_axes = zip(*map_cases("Reading", _read, cases, workers), strict=True)
    if _are_images(cases, flat_axes):
        if has_configuration and settings.configuration != training.SLICES_2D:
            cause = f"the cases are 2-D images, which {settings.configuration} cannot learn from."
            raise InputError("--configuration", cause, "Give 2d, or leave it out.")
        settings = replace(settings, configuration=training.SLICES_2D)
    splits = Splits(settings, with_folds(identities, declared, settings.folds))
    folds = tuple(case.fold for case in splits.cases)
    space = Workspace(
        local, settings, folds, cohort.task, is_partial, cases[0].files.scans[0].suffix
    )
    exported = OutputFolder(out, ".written.json", presumed=_EXPORTED if earlier else ())
    with locked(out):
        # Again, since another command may have begun here meanwhile.
        if earlier := folder.earlier_training(out, settings):
            folder.require_same_cases(out, earlier.cases, splits.cases)
        else:
            write_record(out / training.SPLITS_FILE, splits)
        exported.check(_EXPORTED, keep=_EXPORTED)
        exported.require_removable(folder.exported_files(out, space))
        space.write_dataset_files()
        runs = [run for run in runs_of(settings) if not space.finished_file(run).is_file()]
        if runs and not space.splits_file.is_file():
            _convert(cases, splits.cases, space, workers)
            _run({"preparation": partial(_prepare, space, workers, plan_only)}, cluster, local)
        network = folder.planned_network(space)
        log.info("Network: %s", ", ".join(f"{key} {value}" for key, value in network.items()))
        if plan_only:
            return space.plans_file
        _run({str(run): partial(_train, space, run, device) for run in runs}, cluster, local)
        exported.claim(_EXPORTED, keep=_EXPORTED)
        card = folder.export(out, space, splits)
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


def _require_ready(cluster: Cluster, jobs: Path) -> None:
    from segrely.app.cluster.jobs import require_idle

    if cluster.kind == SLURM and cluster.gpus > 1:
        cause = "a member trains on one GPU, and the rest would idle."
        raise InputError("--gpus", cause, "Give 1.")
    require_idle(cluster, jobs)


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


def _convert(
    cases: Sequence[RawCase], known: Sequence[SplitCase], space: Workspace, workers: int | None
) -> None:
    """Write the cases that are not yet in nnU-Net's layout."""
    missing = [number for number in range(len(cases)) if not space.reference_file(number).is_file()]
    if not missing:
        return

    def write(number: int) -> None:
        case = cases[number].load()
        if _identity(cases[number], case) != replace(known[number], fold=None):
            cause = "its files changed while they were being read."
            raise InputError(known[number].case, cause, "Train into another folder.")
        space.write_case(number, case.scans, case.reference)

    map_cases("Converting", write, missing, workers)


def _read(raw: RawCase) -> tuple[SplitCase, int | None]:
    case = raw.load()
    return _identity(raw, case), case.scans[0].grid.flat_axis


def _are_images(cases: Sequence[RawCase], flat_axes: Sequence[int | None]) -> bool:
    """Whether each case is one slice. nnU-Net would cut those of another plane into lines."""
    if None in flat_axes:
        return False
    for case, axis in zip(cases, flat_axes, strict=True):
        if axis != flat_axes[0]:
            cause = f"its one slice lies in another plane than that of case {cases[0].info.case}."
            raise InputError(case.files.scans[0], cause, "Train on the slices of one plane.")
    return True


def _without_undrawn(findings: Findings) -> Findings:
    """Make a case bad that lacks a label, whose organ a network would learn as background."""
    good, bad, names = [], dict(findings.bad), findings.cohort.task.labels
    for case in findings.good:
        if labels := findings.inspections[case.info.case].unlabelled:
            undrawn = listed([names[value] for value in labels])
            cause = f"nobody contoured {undrawn} in it, which would be learnt as background."
            bad[case.info.case] = [InputError(case.files.reference, cause, "Contour all labels.")]
        else:
            good.append(case)
    return replace(findings, good=good, bad=bad)


def _identity(raw: RawCase, case: Case) -> SplitCase:
    spacing = repr(case.scans[0].grid.spacing_mm).encode()
    labels = case.reference.with_ignored_as(STORED_IGNORE_LABEL)
    reference = zlib.crc32(spacing, checksum_of([labels]))
    return SplitCase(raw.info.case, raw.info.patient, checksum_of(case.scans), reference)


def with_folds(
    cases: Sequence[SplitCase], declared: Mapping[str, str], folds: int | None
) -> tuple[SplitCase, ...]:
    """Give each patient a fold, drawn or `declared` by case. Without `folds`, only 0 is made."""
    groups = _patients(cases)
    if any(declared.values()):
        numbers = _declared_folds(groups, declared, folds)
    else:
        numbers = _drawn_folds(len(groups), folds)
    held_out_by = {
        case: number if number < (folds or 1) else None
        for group, number in zip(groups, numbers, strict=True)
        for case in group
    }
    return tuple(replace(case, fold=held_out_by[case.case]) for case in cases)


def _patients(cases: Sequence[SplitCase]) -> list[list[str]]:
    """Each patient's cases, in the order of the cases' names."""
    groups: dict[str, list[str]] = {}
    for case in sorted(cases, key=lambda case: case.case):
        groups.setdefault(case.patient, []).append(case.case)
    return list(groups.values())


def _drawn_folds(patients: int, folds: int | None) -> list[int]:
    if patients < (folds or 2):
        cause = f"it needs at least {folds or 2} patients, and there are {patients}."
        fix = "Add cases, or give fewer folds." if folds else "Add cases: some are held out."
        raise InputError("--folds" if folds else "the cohort", cause, fix)
    shuffled = np.random.RandomState(_SPLIT_SEED).permutation(patients)
    cuts = folds or [max(round(patients * _HELD_OUT_SHARE), 1)]
    numbers = np.zeros(patients, int)
    for number, part in enumerate(np.array_split(shuffled, cuts)):
        numbers[part] = number
    return [int(number) for number in numbers]


def _declared_folds(
    groups: Sequence[Sequence[str]], declared: Mapping[str, str], folds: int | None
) -> list[int]:
    remove = "or remove the column to have them drawn."
    if missing := [case for case, fold in declared.items() if not fold]:
        cause = f"case {missing[0]} has no fold, though others have."
        raise InputError(COHORT_FILE, cause, f"Give every case one, {remove}")
    for group in groups:
        if len({declared[case] for case in group}) > 1:
            cause = f"the cases {', '.join(group)} are one patient's, but lie in different folds."
            raise InputError(COHORT_FILE, cause, f"Give them one fold, {remove}")
    # Shorter names first, so that 10 follows 9.
    names = sorted(set(declared.values()), key=lambda name: (len(name), name))
    if len(names) < 2 or folds not in (None, len(names)):
        cause = f"it declares {len(names)} folds, and training needs {folds or 'at least 2'}."
        raise InputError(COHORT_FILE, cause, f"Make the column and --folds agree, {remove}")
    log.info("The folds of %s, numbered from 0: %s", COHORT_FILE, ", ".join(names))
    return [names.index(declared[group[0]]) for group in groups]
