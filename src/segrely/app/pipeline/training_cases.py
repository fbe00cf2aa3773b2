"""Which cases a model saw in training, and which members therefore predict which cases.

A case's status is True if a member saw it or its patient, False if none did, and else None.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from segrely.app.pipeline.options import ModelOptions
from segrely.core.cases.case_files import CaseFiles
from segrely.core.cases.scans import checksum_of, read_scans
from segrely.core.errors import InputError, listed
from segrely.core.image.formats import is_folder_of_images, is_photo, read_volume
from segrely.core.runtime.workers import map_cases
from segrely.core.task.labels import read_reference
from segrely.core.task.schemes import scheme_of_task
from segrely.model.sources import find_splits, nnunets_in
from segrely.prep.intake.cohort import RawCase
from segrely.schemas.cohort.site_files import CaseInfo
from segrely.schemas.cohort.training import (
    FOLDS,
    SPLITS_FILE,
    CaseIdentity,
    MemberSplit,
    label_sizes,
)
from segrely.schemas.parameters import UNRELATED_NAMES

# The options that say what to do about training cases. Without one, they are refused.
OUT_OF_FOLD, HELD_OUT, ALLOWED = "--out-of-fold", "--held-out", "--allow-training-cases"
# For the demo, which knows that its phantoms are new to its ensemble.
ALL_NEW = "all new"
_WAYS_ON = (
    f"Give {HELD_OUT} for the other cases, {OUT_OF_FOLD} for cross-validation, or {ALLOWED} to "
    "score and mark them."
)

Statuses = dict[str, bool | None]
Members = Sequence[tuple[Path, MemberSplit | None]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CaseSource:
    """A case, with what there is of its content."""

    info: CaseInfo
    # Or their checksum.
    scans: CaseFiles | int | None
    reference: Path | None


def one_choice(*, out_of_fold: bool = False, held_out: bool, allowed: bool) -> str | None:
    """Give the option that says what to do about training cases, if any. Two are refused."""
    given = {OUT_OF_FOLD: out_of_fold, HELD_OUT: held_out, ALLOWED: allowed}
    chosen = [option for option, is_given in given.items() if is_given]
    if len(chosen) > 1:
        raise InputError(chosen[0], f"it cannot go with {chosen[1]}.", "Give one of them.")
    return chosen[0] if chosen else None


def identify(
    cases: Sequence[CaseSource], splits: Sequence[MemberSplit | None], workers: int | None
) -> list[CaseIdentity]:
    """Give each case what `splits` can know it by, and read no more of it than that needs."""
    known = [each for split in splits if split for each in (*split.training, *split.held_out)]
    has_checksums = any(each.checksum is not None for each in known)
    has_sizes = any(isinstance(each, CaseIdentity) and each.sizes for each in known)

    def identity(case: CaseSource) -> CaseIdentity:
        found = CaseIdentity(case.info.case, case.info.patient)
        if has_checksums and isinstance(case.scans, CaseFiles):
            found = replace(found, checksum=checksum_of(read_scans(case.scans)))
        elif isinstance(case.scans, int):
            found = replace(found, checksum=case.scans)
        if has_sizes and case.reference:
            needs_task = is_folder_of_images(case.reference) or is_photo(case.reference)
            if isinstance(case.scans, CaseFiles) and needs_task:
                labels = read_reference(case.reference, scheme_of_task(case.scans.task))[0].stored
            else:
                labels = np.rint(read_volume(case.reference).values())
            counts = np.unique(labels[labels != 0], return_counts=True)[1]
            found = replace(found, sizes=label_sizes(labels.size, counts.tolist()))
        return found

    if has_checksums or has_sizes:
        return map_cases("Looking for training cases", identity, cases, workers)
    return list(map(identity, cases))


def training_statuses(
    cases: Sequence[CaseIdentity], splits: Sequence[MemberSplit | None]
) -> Statuses:
    """Give each case its status. `splits` has an entry for each member."""

    def status(case: CaseIdentity) -> bool | None:
        if any(split and split.trained_on(case) for split in splits):
            return True
        is_new = splits and all(s and (s.is_whole or s.holds_out(case)) for s in splits)
        return False if is_new else None

    return of_whole_patients(
        {case.case: status(case) for case in cases},
        {case.case: case.patient or case.case for case in cases},
    )


def of_whole_patients(statuses: Statuses, patients: Mapping[str, str]) -> Statuses:
    """Give each visit the worst status of its patient."""
    seen = {patients[case] for case, status in statuses.items() if status}
    unknown = {patients[case] for case, status in statuses.items() if status is None}
    return {
        case: True if patients[case] in seen else None if patients[case] in unknown else False
        for case in statuses
    }


def cases_to_score(statuses: Statuses, choice: str | None, source: Path, ways_on: str) -> Statuses:
    """Stop for training cases, unless `choice` says what to do. `ways_on` names the options."""
    seen = sorted(case for case, status in statuses.items() if status)
    new = {case: status for case, status in statuses.items() if status is False}
    if choice == HELD_OUT and not new:
        cause = (
            "some member was trained on each of the cases."
            if len(seen) == len(statuses)
            else f"{HELD_OUT} needs its training cases, and nothing shows any case to be new to it."
        )
        fix = "Give one fold, or the seeds' folder, with all that its training wrote beside it."
        raise InputError(source, cause, fix)
    if choice == HELD_OUT:
        log.info("Scoring the %d cases that no member was trained on.", len(new))
        return dict(new)
    if seen and choice != ALLOWED:
        raise InputError(
            source,
            f"the model was trained on {len(seen)} of the {len(statuses)} cases, or on other "
            f"visits of their patients, so its scores would be too good: {listed(seen, 3)}.",
            f"{ways_on} If other patients merely have the same names, give --allow "
            f"{UNRELATED_NAMES} to `study` or `predict`.",
        )
    if 0 < len(new) < len(statuses) and choice != ALLOWED:
        raise InputError(
            source,
            f"the model was validated on {len(new)} of the {len(statuses)} cases, so it was "
            "probably trained on the others, and its scores would be too good.",
            f"{ways_on} With splits_final.json beside plans.json, segrely can tell.",
        )
    return statuses


@dataclass(frozen=True)
class Batch:
    """Cases, and the members that predict them."""

    model: ModelOptions
    cases: Sequence[RawCase]
    seen_in_training: Statuses = field(default_factory=dict)


def members_of(model: ModelOptions, choice: str | None) -> Members:
    """Find each member's checkpoint and split, and refuse a `choice` that they cannot serve."""
    given = model.sources
    if choice == OUT_OF_FOLD and len(folders := nnunets_in(given)) == len(given):
        # Each fold is opened by its own folder, which a zip has only while it is unpacked.
        for archive in (folder for folder in folders if folder.is_file()):
            raise InputError(archive, f"{choice} cannot read a zip.", "Unpack it, and give that.")
        given = tuple(each / FOLDS if (each / FOLDS).is_dir() else each for each in folders)
    members = find_splits(given)
    if UNRELATED_NAMES in model.run_options.allow:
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
        raise InputError(model.name, cause, f"Train with --folds, or use {HELD_OUT}.")
    return members


def splits_of(model: ModelOptions) -> list[MemberSplit | None]:
    """Find each member's split, or None where it is unknown."""
    return [split for _, split in members_of(model, None)]


def plan_batches(
    cases: Sequence[RawCase],
    model: ModelOptions,
    members: Members,
    choice: str | None,
    workers: int | None,
) -> list[Batch]:
    """Give the cases to the members, so that none is scored on its own training cases unasked."""
    if choice == ALL_NEW:
        return [Batch(model, cases, {case.info.case: False for case in cases})]
    splits = [split for _, split in members]
    sources = [CaseSource(case.info, case.files, case.files.reference) for case in cases]
    identities = identify(sources, splits, workers)
    if choice == OUT_OF_FOLD:
        return _out_of_fold(cases, identities, model, members)
    statuses = training_statuses(identities, splits)
    statuses = cases_to_score(statuses, choice, model.name, _WAYS_ON)
    return [Batch(model, [case for case in cases if case.info.case in statuses], statuses)]


def in_shards(batches: Sequence[Batch], count: int) -> list[Batch]:
    """Cut `batches` into about `count` of like size. Each fold has at least one."""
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
        raise InputError(model.name, cause, "Train with `segrely train --folds`.")
    if left_out:
        log.warning(
            "Not scored, as their fold was trained on another visit of their patient: %s",
            listed(left_out),
        )
    return [
        Batch(replace(model, sources=(path.parent,)), own, statuses[path])
        for path, own in by_member.items()
        if own
    ]
