"""`model_card.json`: how the weights beside it were trained. It names no case."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from annotated_types import Ge, Lt, MinLen
from typing_extensions import TypedDict

from segrely.core.errors import InputError
from segrely.core.runtime.files import sha256_of
from segrely.schemas.documents import read_record
from segrely.schemas.records import Count, Keywords, Positive, Record, Sha256, one_of

CARD_FILE = "model_card.json"
# The two ensembles, and the folders that hold them.
FOLDS, SEEDS = "folds", "seeds"
SOFTMAX, REGIONS = "softmax", "regions"
_Ensemble = Annotated[str, one_of(FOLDS, SEEDS)]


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


@dataclass(frozen=True)
class TrainedMember(Record):
    """finished.json: one member's training has ended."""

    FORMAT = "trained_member"
    sha256: Sha256
    device: str
    versions: Mapping[str, str]


@dataclass(frozen=True)
class CardMember:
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
    architecture: str
    features_per_stage: list[int]
    patch_size: list[int]
    spacing_mm: list[float]
    batch_size: Positive


@dataclass(frozen=True)
class ModelCard(Record):
    """model_card.json: how `segrely train` made the weights beside it."""

    FORMAT = "model_card"
    settings: TrainingSettings
    network: Network
    # Those of the two that were trained.
    ensembles: Mapping[_Ensemble, Annotated[list[CardMember], MinLen(1)]]
    # The one that `--model` takes from this folder.
    default: _Ensemble


def read_card(root: Path) -> ModelCard:
    card = read_record(root / CARD_FILE, ModelCard)
    if card.default not in card.ensembles:
        cause = f"its default, {card.default}, was not trained."
        raise InputError(root / CARD_FILE, cause, f"Set it to {' or '.join(card.ensembles)}.")
    return card


def default_checkpoints(root: Path) -> list[Path]:
    """The members that the card in `root` names as its default, if they are still the same."""
    card = read_card(root)
    members = card.ensembles[card.default]
    for member in members:
        path = root / member.checkpoint
        if not path.is_file() or sha256_of(path) != member.sha256:
            cause = f"it is missing, or not the file that {CARD_FILE} lists."
            fix = "Copy it again. Or move it away, and repeat the `segrely train` command."
            raise InputError(path, cause, fix)
    return [root / member.checkpoint for member in members]
