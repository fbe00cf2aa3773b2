"""Which members predict which cases, so that none is scored on its own training cases unasked."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from segrely.app.pipeline.options import ModelOptions
from segrely.app.pipeline.training_cases import (
    ALL_NEW,
    ALLOWED,
    HELD_OUT,
    OUT_OF_FOLD,
    CaseSource,
    Statuses,
    cases_to_score,
    identify,
    training_statuses,
)
from segrely.core.errors import InputError, listed
from segrely.model.nnunet.archives import unpacked
from segrely.model.nnunet.folders import find_splits
from segrely.prep.intake.cohort import RawCase
from segrely.schemas.allowances import UNRELATED_NAMES
from segrely.schemas.model_card import FOLDS
from segrely.schemas.splits import SPLITS_FILE, CaseIdentity, MemberSplit

_WAYS_ON = (
    f"Give {HELD_OUT} for the other cases, {OUT_OF_FOLD} for cross-validation, or {ALLOWED} to "
    "score and mark them."
)

Members = Sequence[tuple[Path, MemberSplit | None]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    model: ModelOptions
    cases: Sequence[RawCase]
    seen_in_training: Statuses = field(default_factory=dict)


def members_of(model: ModelOptions, choice: str | None) -> Members:
    """Call this before the long work."""
    folders = list(model.folders)
    if choice == OUT_OF_FOLD:
        # Each fold is opened by its own folder, which a zip has only while it is unpacked.
        for archive in (folder for folder in folders if folder.is_file()):
            raise InputError(archive, f"{choice} cannot read a zip.", "Unpack it, and give that.")
        folders = [folder / FOLDS if (folder / FOLDS).is_dir() else folder for folder in folders]
    with unpacked(folders) as opened:
        members = find_splits(opened)
    if UNRELATED_NAMES in model.running.allow:
        members = [(path, split and replace(split, by_name=False)) for path, split in members]
    if choice in (OUT_OF_FOLD, HELD_OUT):
        for checkpoint in (checkpoint for checkpoint, split in members if split is None):
            raise InputError(
                checkpoint,
                f"{choice} needs its training cases, and neither {SPLITS_FILE} nor nnU-Net's "
                "validation folders name them.",
                "Give the folder that the training wrote, whole.",
            )
    folds = [split.fold for _, split in members if split]
    if choice == OUT_OF_FOLD and not 1 < len(set(folds) - {None}) == len(folds):
        cause = f"{OUT_OF_FOLD} needs one member for each fold, and its folds are {folds}."
        raise InputError(model.folders[0], cause, f"Train with --folds, or use {HELD_OUT}.")
    return members


def splits_of(model: ModelOptions) -> list[MemberSplit | None]:
    return [split for _, split in members_of(model, None)]


def plan_batches(
    cases: Sequence[RawCase],
    model: ModelOptions,
    members: Members,
    choice: str | None,
    workers: int | None,
) -> list[Batch]:
    if choice == ALL_NEW:
        return [Batch(model, cases, {case.info.case: False for case in cases})]
    splits = [split for _, split in members]
    sources = [CaseSource(case.info, case.files, case.files.reference) for case in cases]
    identities = identify(sources, splits, workers)
    if choice == OUT_OF_FOLD:
        return _out_of_fold(cases, identities, model, members)
    statuses = training_statuses(identities, splits)
    statuses = cases_to_score(statuses, choice, model.folders[0], _WAYS_ON)
    return [Batch(model, [case for case in cases if case.info.case in statuses], statuses)]


def in_shards(batches: Sequence[Batch], count: int) -> list[Batch]:
    """About `count` batches of like size. Each fold has at least one."""
    total, shards = sum(len(batch.cases) for batch in batches), []
    for batch in batches:
        own = min(max(round(count * len(batch.cases) / total), 1), len(batch.cases))
        shards += [replace(batch, cases=batch.cases[first::own]) for first in range(own)]
    return shards


def _out_of_fold(
    cases: Sequence[RawCase],
    identities: Sequence[CaseIdentity],
    model: ModelOptions,
    members: Members,
) -> list[Batch]:
    splits = {path: split for path, split in members if split}
    statuses = {path: training_statuses(identities, [split]) for path, split in splits.items()}
    by_member: dict[Path, list[RawCase]] = {path: [] for path in splits}
    left_out = []
    for case, identity in zip(cases, identities, strict=True):
        unseen = [path for path in splits if statuses[path][identity.case] is False]
        if len(unseen) == 1:
            fold = str(splits[unseen[0]].fold)
            by_member[unseen[0]].append(replace(case, info=replace(case.info, fold=fold)))
        elif not unseen and any(split.holds_out(identity) for split in splits.values()):
            left_out.append(identity.case)  # nnU-Net splits by case, and not by patient.
        else:
            raise InputError(
                case.files.scans[0].parent,
                f"{len(unseen)} of the folds held out the case {case.info.case}, and not one.",
                "Give the cohort that was trained on, with the same cohort.csv and all folds. For "
                f"outside cases, leave out {OUT_OF_FOLD}.",
            )
    if len(left_out) == len(cases):
        cause = "each fold was trained on another visit of every patient that it held out."
        raise InputError(model.folders[0], cause, "Train with `segrely train --folds`.")
    if left_out:
        log.warning(
            "Not scored, as their fold was trained on another visit of their patient: %s",
            listed(left_out),
        )
    return [
        Batch(replace(model, folders=(path.parent,)), own, statuses[path])
        for path, own in by_member.items()
        if own
    ]
