"""`local/splits.json`: which cases each trained member saw. It names patients, so it stays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated

from annotated_types import MinLen

from segrely.core.errors import InputError
from segrely.core.runtime.files import sha256_of
from segrely.schemas.documents import read_record
from segrely.schemas.model_card import FOLDS, SEEDS, TrainingSettings
from segrely.schemas.records import Count, Record, Sha256

SPLITS_FILE = "local/splits.json"


@dataclass(frozen=True)
class SplitCase:
    case: str
    patient: str
    # `checksum_of` its scans, which finds it under another name.
    checksum: Count
    # Of its labels and voxel size.
    reference_checksum: Count
    # The fold that holds it out. None if every member trains on it.
    fold: Count | None = None


@dataclass(frozen=True)
class TrainedWeights:
    fold: Count
    seed: Count
    sha256: Sha256


@dataclass(frozen=True)
class Splits(Record):
    """local/splits.json: the cases that each trained member saw."""

    FORMAT = "splits"
    settings: TrainingSettings
    cases: Annotated[tuple[SplitCase, ...], MinLen(2)]
    # Empty until all are trained.
    members: tuple[TrainedWeights, ...] = ()


@dataclass(frozen=True)
class MemberSplit:
    fold: int
    seed: int
    training: tuple[SplitCase, ...]
    held_out: tuple[SplitCase, ...]

    def trained_on(self, *, case: str, patient: str, checksum: int | None = None) -> bool:
        """Whether it saw a case of that name or patient, or those voxels under any name."""
        return not self._seen.isdisjoint({("case", case), ("patient", patient), ("crc", checksum)})

    @cached_property
    def _seen(self) -> set[tuple[str, str | int | None]]:
        return {
            mark
            for each in self.training
            for mark in (("case", each.case), ("patient", each.patient), ("crc", each.checksum))
        }


def member_split(cases: Sequence[SplitCase], fold: int, seed: int) -> MemberSplit:
    training = tuple(case for case in cases if case.fold != fold)
    return MemberSplit(fold, seed, training, tuple(case for case in cases if case.fold == fold))


def split_of(checkpoint: Path) -> MemberSplit | None:
    """From the splits file of a folder above it. Weights are known by their hash alone."""
    roots = dict.fromkeys((*checkpoint.absolute().parents, *checkpoint.resolve().parents))
    for root in (root for root in roots if (root / SPLITS_FILE).is_file()):
        splits, sha256 = read_record(root / SPLITS_FILE, Splits), sha256_of(checkpoint)
        for member in splits.members:
            if member.sha256 == sha256:
                return member_split(splits.cases, member.fold, member.seed)
        if root / FOLDS in roots or root / SEEDS in roots:
            raise InputError(
                checkpoint,
                f"{root / SPLITS_FILE} does not list it, so its training cases are unknown.",
                "Repeat the `segrely train` command, which restores the weights.",
            )
    return None
