"""`model_card.json`: how the weights beside it were trained. It names no case."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from segrely.core.errors import InputError
from segrely.core.runtime.files import sha256_of
from segrely.schemas.documents import FORMAT_VERSION, read_json, write_json

CARD_FILE = "model_card.json"
# The two ensembles, and the folders that hold them.
FOLDS, SEEDS = "folds", "seeds"
SOFTMAX, REGIONS = "softmax", "regions"


@dataclass(frozen=True)
class TrainingSettings:
    """All that decides the weights, besides the cohort. `folds` is None for one fixed split."""

    recipe: str
    heads: str
    dropout: float
    epochs: int
    steps_per_epoch: int
    folds: int | None
    seeds: int
    seed: int


@dataclass(frozen=True)
class CardMember:
    # Relative to the card's folder.
    checkpoint: str
    sha256: str
    fold: int
    seed: int
    training_cases: int
    held_out_cases: int
    device: str
    versions: Mapping[str, str]


@dataclass(frozen=True)
class ModelCard:
    settings: TrainingSettings
    network: Mapping[str, Any]
    # The members by `FOLDS` and `SEEDS`, for those of the two that were trained.
    ensembles: Mapping[str, Sequence[CardMember]]
    default: str


def write_card(root: Path, card: ModelCard) -> None:
    write_json(root / CARD_FILE, {"format_version": FORMAT_VERSION, **asdict(card)}, "model_card")


def read_card(root: Path) -> ModelCard:
    document = read_json(root / CARD_FILE, "model_card")
    ensembles = {
        name: [CardMember(**member) for member in members]
        for name, members in document["ensembles"].items()
    }
    if document["default"] not in ensembles:
        cause = f"its default, {document['default']}, was not trained."
        raise InputError(root / CARD_FILE, cause, f"Set it to {' or '.join(ensembles)}.")
    settings = TrainingSettings(**document["settings"])
    return ModelCard(settings, document["network"], ensembles, document["default"])


def default_checkpoints(root: Path) -> list[Path]:
    """The members that the card in `root` names as its default, if they are still the same."""
    card = read_card(root)
    members = card.ensembles[card.default]
    for member in members:
        path = root / member.checkpoint
        if not path.is_file() or sha256_of(path) != member.sha256:
            cause = f"it is missing, or not the file that {CARD_FILE} lists."
            raise InputError(path, cause, "Copy it again, or repeat the `segrely train` command.")
    return [root / member.checkpoint for member in members]
