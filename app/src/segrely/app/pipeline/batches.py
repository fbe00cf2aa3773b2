"""Which members predict which cases, so that none is scored on its own training cases unasked."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from segrely.app.pipeline.options import ModelOptions
from segrely.core.cases.scans import checksum_of, read_scans
from segrely.core.errors import InputError
from segrely.core.runtime.workers import map_cases
from segrely.model.nnunet.archives import unpacked
from segrely.model.nnunet.folders import find_splits
from segrely.prep.intake.cohort import RawCase
from segrely.schemas.model_card import CARD_FILE, FOLDS, SEEDS
from segrely.schemas.splits import SPLITS_FILE, MemberSplit, SplitCase

# The options that say what to do about training cases. Without one, they are refused.
OUT_OF_FOLD, HELD_OUT, ALLOWED = "--out-of-fold", "--held-out", "--allow-training-cases"

Members = Sequence[tuple[Path, MemberSplit | None]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    model: ModelOptions
    cases: Sequence[RawCase]
    seen_in_training: frozenset[str] = frozenset()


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
        if any(split is None and _has_card(checkpoint) for checkpoint, split in members):
            log.warning(
                "%s: `segrely train` made it, but its %s is absent, so training cases cannot be "
                "recognised. Scores on any of them would be too good.",
                *(", ".join(map(str, model.folders)), SPLITS_FILE),
            )
    if choice in (OUT_OF_FOLD, HELD_OUT):
        for checkpoint in (checkpoint for checkpoint, split in members if split is None):
            raise InputError(
                checkpoint,
                f"{choice} needs its training cases, and no {SPLITS_FILE} above it lists them.",
                "Give the folder that `segrely train` wrote, whole.",
            )
    folds = [split.fold for _, split in members if split]
    if choice == OUT_OF_FOLD and not 1 < len(set(folds)) == len(folds):
        cause = f"{OUT_OF_FOLD} needs one member for each fold, and its folds are {folds}."
        raise InputError(model.folders[0], cause, f"Train with --folds, or use {HELD_OUT}.")
    return members


def plan_batches(
    cases: Sequence[RawCase],
    model: ModelOptions,
    members: Members,
    choice: str | None,
    workers: int | None,
) -> list[Batch]:
    splits = [split for _, split in members if split]
    if not splits:
        return [Batch(model, cases)]
    checksums = _checksums(cases, workers)
    known = {each for split in splits for each in (*split.training, *split.held_out)}
    _warn_of_other_voxels(known, checksums)

    def has_seen(split: MemberSplit, case: RawCase) -> bool:
        name = case.info.case
        return split.trained_on(case=name, patient=case.info.patient, checksum=checksums[name])

    if choice == OUT_OF_FOLD:
        _warn_of_absent_cases(known, checksums)
        return _out_of_fold(cases, model, members, has_seen)
    seen = frozenset(c.info.case for c in cases if any(has_seen(split, c) for split in splits))
    if choice == HELD_OUT:
        if len(seen) == len(cases):
            cause = "some member was trained on each of the cases."
            raise InputError(
                model.folders[0], cause, f"Give the seeds' folder, or use {OUT_OF_FOLD}."
            )
        log.info("Scoring the %d cases that no member was trained on.", len(cases) - len(seen))
        return [Batch(model, [case for case in cases if case.info.case not in seen])]
    if seen and choice != ALLOWED:
        raise InputError(
            model.folders[0],
            f"it was trained on {len(seen)} of the {len(cases)} cases, such as {min(seen)}, so its "
            "scores would be too good.",
            f"Give {HELD_OUT} for the other cases, {OUT_OF_FOLD} for cross-validation, or "
            f"{ALLOWED} to score and mark them.",
        )
    return [Batch(model, cases, seen)]


def in_shards(batches: Sequence[Batch], count: int) -> list[Batch]:
    """About `count` batches of like size. Each fold has at least one."""
    total, shards = sum(len(batch.cases) for batch in batches), []
    for batch in batches:
        own = min(max(round(count * len(batch.cases) / total), 1), len(batch.cases))
        shards += [replace(batch, cases=batch.cases[first::own]) for first in range(own)]
    return shards


def _has_card(checkpoint: Path) -> bool:
    ensembles = (folder for folder in checkpoint.resolve().parents if folder.name in (FOLDS, SEEDS))
    return any((folder.parent / CARD_FILE).is_file() for folder in ensembles)


def _checksums(cases: Sequence[RawCase], workers: int | None) -> dict[str, int]:
    def checksum(case: RawCase) -> tuple[str, int]:
        return case.info.case, checksum_of(read_scans(case.files))

    return dict(map_cases("Looking for training cases", checksum, cases, workers))


def _warn_of_other_voxels(known: Collection[SplitCase], checksums: Mapping[str, int]) -> None:
    """It may be the same patient processed anew, or a stranger: only the site can tell."""
    same = {each.case for each in known if checksums.get(each.case) == each.checksum}
    if names := sorted(({each.case for each in known} & checksums.keys()) - same):
        log.warning(
            "These cases have the names of cases in %s but other voxels, and are taken for those "
            "cases. Rename any that is another patient: %s",
            *(SPLITS_FILE, ", ".join(names)),
        )


def _warn_of_absent_cases(known: Collection[SplitCase], checksums: Mapping[str, int]) -> None:
    present = set(checksums.values())
    absent = {e.case for e in known if e.case not in checksums and e.checksum not in present}
    if absent:
        log.warning(
            "The cross-validation is partial, as these cases of the training are absent: %s",
            ", ".join(sorted(absent)),
        )


def _out_of_fold(
    cases: Sequence[RawCase],
    model: ModelOptions,
    members: Members,
    has_seen: Callable[[MemberSplit, RawCase], bool],
) -> list[Batch]:
    by_member: dict[Path, list[RawCase]] = {checkpoint: [] for checkpoint, _ in members}
    for case in cases:
        unseen = [(path, split) for path, split in members if split and not has_seen(split, case)]
        if len(unseen) != 1:
            raise InputError(
                case.files.scans[0].parent,
                f"{len(unseen)} of the folds held out the case {case.info.case}, and not one.",
                "Give the cohort that was trained on, with the same cohort.csv and all folds. For "
                f"outside cases, leave out {OUT_OF_FOLD}.",
            )
        ((checkpoint, split),) = unseen
        by_member[checkpoint].append(replace(case, info=replace(case.info, fold=str(split.fold))))
    return [
        Batch(replace(model, folders=(path.parent,)), own) for path, own in by_member.items() if own
    ]
