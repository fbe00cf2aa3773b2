"""What `train` records: the model card, and the splits, which name patients and so stay."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Ge, Lt, MinLen
from typing_extensions import TypedDict

from segrely.core.cases.case_files import default_patient
from segrely.core.errors import InputError
from segrely.core.runtime.files import sha256_of
from segrely.schemas.documents import read_record
from segrely.schemas.records import (
    FORMAT_VERSION,
    Count,
    Keywords,
    Positive,
    Record,
    Sha256,
    one_of,
)

CARD_FILE = "model_card.json"
# The two ensembles, and the folders that hold them.
FOLDS, SEEDS = "folds", "seeds"
SOFTMAX, REGIONS = "softmax", "regions"
# nnU-Net's names.
CONFIGURATIONS = FULL_3D, SLICES_2D = "3d_fullres", "2d"
_Ensemble = Annotated[str, one_of(FOLDS, SEEDS)]

SPLITS_FILE = "local/splits.json"
# How files say that nothing tells whether a case was seen in training. In memory that is None.
UNKNOWN = "unknown"


@dataclass(frozen=True)
class TrainingSettings:
    """All that decides the weights, besides the cohort. `folds` is None for one fixed split."""

    recipe: str
    heads: Annotated[str, one_of(SOFTMAX, REGIONS)]
    dropout: Annotated[float, Ge(0), Lt(1)]
    epochs: Positive
    steps_per_epoch: Positive
    folds: Annotated[int, Ge(2)] | None
    seeds: Positive
    seed: Count
    configuration: Annotated[str, one_of(*CONFIGURATIONS)] = FULL_3D


class _WithSettings(Record):
    """A record whose `settings` name their configuration only if it is 2-D, as version 2."""

    LATER = ("configuration",)

    def as_document(self) -> dict[str, Any]:
        """The fields, after the lowest format version that holds them."""
        fields = self.as_fields()
        if not (is_later := fields["settings"]["configuration"] != FULL_3D):
            del fields["settings"]["configuration"]
        return {"format_version": FORMAT_VERSION + is_later, **fields}


@dataclass(frozen=True)
class TrainedMember(Record):
    """finished.json: one member's training has ended."""

    FORMAT = "trained_member"
    sha256: Sha256
    device: str
    versions: Mapping[str, str]


@dataclass(frozen=True)
class CardMember:
    """One trained network, as the model card lists it."""

    # Relative to the card's folder.
    checkpoint: Annotated[str, Keywords(pattern=r"^(folds|seeds)(/\w+)+/checkpoint_final\.pth$")]
    sha256: Sha256
    fold: Count
    seed: Count
    training_cases: Positive
    held_out_cases: Positive
    device: str
    versions: Mapping[str, str]


class Network(TypedDict):
    """The architecture and plan that all members share."""

    architecture: str
    features_per_stage: list[int]
    patch_size: list[int]
    # In pixels for photographs.
    spacing_mm: list[float]
    batch_size: Positive


@dataclass(frozen=True)
class ModelCard(_WithSettings):
    """model_card.json: how `segrely train` made the weights beside it."""

    FORMAT = "model_card"
    settings: TrainingSettings
    network: Network
    # Those of the two that were trained.
    ensembles: Mapping[_Ensemble, Annotated[list[CardMember], MinLen(1)]]
    # The one that `--model` takes from this folder.
    default: _Ensemble


def default_checkpoints(root: Path) -> list[Path]:
    """The members that the card in `root` names as its default, if they are still the same."""
    card = read_record(root / CARD_FILE, ModelCard)
    if not (members := card.ensembles.get(card.default)):
        cause = f"its default, {card.default}, was not trained."
        raise InputError(root / CARD_FILE, cause, f"Set it to {' or '.join(card.ensembles)}.")
    for member in members:
        path = root / member.checkpoint
        if not path.is_file() or sha256_of(path) != member.sha256:
            cause = f"it is missing, or not the file that {CARD_FILE} lists."
            fix = "Copy it again. Or move it away, and repeat the `segrely train` command."
            raise InputError(path, cause, fix)
    return [root / member.checkpoint for member in members]


def known_count(seen_in_training: int | str | None) -> int:
    """Of the training cases in a cohort's results, those that were recognised."""
    return seen_in_training if isinstance(seen_in_training, int) else 0


@dataclass(frozen=True)
class SplitCase:
    """A case of the training cohort, and what recognises it."""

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
    """Ties a member's weights to its fold and seed."""

    fold: Count
    seed: Count
    sha256: Sha256


@dataclass(frozen=True)
class Splits(_WithSettings):
    """local/splits.json: the cases that each trained member saw."""

    FORMAT = "splits"
    settings: TrainingSettings
    cases: Annotated[tuple[SplitCase, ...], MinLen(2)]
    # Empty until all are trained.
    members: tuple[TrainedWeights, ...] = ()


@dataclass(frozen=True)
class CaseIdentity:
    """What a case can be recognised by. All but the name may be lacking."""

    case: str
    patient: str | None = None
    checksum: int | None = None
    # By `label_sizes`.
    sizes: tuple[int, ...] | None = None


def label_sizes(voxels: int, counts: Iterable[int]) -> tuple[int, ...] | None:
    """A reference's voxels in all and of each label, which renaming and renumbering keep.

    None for fewer than two labels, whose size may be a stranger's by chance.
    """
    sizes = sorted(count for count in counts if count)
    return (voxels, *sizes) if len(sizes) > 1 else None


@dataclass(frozen=True)
class MemberSplit:
    """The cases that one member trained on, and those that it held out."""

    # None for nnU-Net's `fold_all`.
    fold: int | None
    # None unless `train` made the member.
    seed: int | None
    training: tuple[SplitCase | CaseIdentity, ...]
    held_out: tuple[SplitCase | CaseIdentity, ...]
    # Whether `training` lacks no case.
    is_whole: bool = True
    # False where the user says that equal names are a coincidence.
    by_name: bool = True

    def trained_on(self, case: CaseIdentity) -> bool:
        """Whether it saw a case of that name or patient, or that content under any name."""
        marks = self._marks(case)
        # `train` was told who the patients are, which a name's visit suffix only suggests.
        if self.by_name and not (self.seed is not None and self.holds_out(case)):
            marks.add(("subject", default_patient(case.case).casefold()))
        return not self._seen.isdisjoint(marks)

    def holds_out(self, case: CaseIdentity) -> bool:
        """Whether the case itself is among those that it held out."""
        return any(mark in self._held for mark in self._marks(case) if mark[0] != "patient")

    def _marks(self, case: SplitCase | CaseIdentity) -> set[tuple[str, object]]:
        sizes = case.sizes if isinstance(case, CaseIdentity) else None
        marks: dict[str, object] = {"checksum": case.checksum, "sizes": sizes}
        if self.by_name:
            marks |= {"case": case.case.casefold(), "patient": case.patient}
        return {mark for mark in marks.items() if mark[1] is not None}

    @cached_property
    def _seen(self) -> set[tuple[str, object]]:
        subjects = {("subject", default_patient(each.case).casefold()) for each in self.training}
        return {mark for each in self.training for mark in self._marks(each)} | subjects

    @cached_property
    def _held(self) -> set[tuple[str, object]]:
        return {mark for each in self.held_out for mark in self._marks(each)}


def member_split(cases: Sequence[SplitCase], fold: int, seed: int) -> MemberSplit:
    """The split of the member that holds out `fold`."""
    training = tuple(case for case in cases if case.fold != fold)
    return MemberSplit(fold, seed, training, tuple(case for case in cases if case.fold == fold))


def split_of(checkpoint: Path) -> MemberSplit | None:
    """Find a member's split in a folder above it. Weights are known by their hash alone."""
    roots = dict.fromkeys((*checkpoint.absolute().parents, *checkpoint.resolve().parents))
    for root in (root for root in roots if (root / SPLITS_FILE).is_file()):
        splits, sha256 = read_record(root / SPLITS_FILE, Splits), sha256_of(checkpoint)
        for member in splits.members:
            if member.sha256 == sha256:
                return member_split(splits.cases, member.fold, member.seed)
        if root / FOLDS in roots or root / SEEDS in roots:
            cause = f"{root / SPLITS_FILE} does not list it, so its training cases are unknown."
            fix = "Repeat the `segrely train` command, which restores the weights."
            raise InputError(checkpoint, cause, fix)
    return None
