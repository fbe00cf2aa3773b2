"""`local/splits.json`: which cases each trained member saw. It names patients, so it stays."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from segrely.core.errors import InputError
from segrely.core.runtime.files import sha256_of
from segrely.schemas.documents import FORMAT_VERSION, read_json, write_json
from segrely.schemas.model_card import FOLDS, SEEDS, TrainingSettings

SPLITS_FILE = "local/splits.json"


@dataclass(frozen=True)
class SplitCase:
    case: str
    patient: str
    # `checksum_of` its scans, which finds it under another name.
    checksum: int
    # Of its labels and voxel size.
    reference_checksum: int
    # The fold that holds it out. None if every member trains on it.
    fold: int | None = None


@dataclass(frozen=True)
class TrainedWeights:
    fold: int
    seed: int
    sha256: str


@dataclass(frozen=True)
class Splits:
    """`members` is empty until all are trained."""

    settings: TrainingSettings
    cases: tuple[SplitCase, ...]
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
        splits, sha256 = read_splits(root), sha256_of(checkpoint)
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


def write_splits(root: Path, splits: Splits) -> None:
    document = {
        "format_version": FORMAT_VERSION,
        "settings": asdict(splits.settings),
        "cases": [asdict(case) for case in splits.cases],
        "members": [asdict(member) for member in splits.members],
    }
    write_json(root / SPLITS_FILE, document, "splits")


def read_splits(root: Path) -> Splits:
    document = read_json(root / SPLITS_FILE, "splits")
    return Splits(
        TrainingSettings(**document["settings"]),
        tuple(SplitCase(**case) for case in document["cases"]),
        tuple(TrainedWeights(**member) for member in document["members"]),
    )
