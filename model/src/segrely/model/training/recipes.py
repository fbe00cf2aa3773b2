"""The recipes, and the members that a set of options asks for."""

from dataclasses import dataclass

from segrely.core.errors import InputError
from segrely.schemas.model_card import FOLDS, REGIONS, SEEDS, SOFTMAX, TrainingSettings
from segrely.schemas.predictions import MAX_MEMBERS

PAPER, TINY = "paper", "tiny"
_MAX_SEED = 2**31


@dataclass(frozen=True)
class Recipe:
    plans_name: str
    epochs: int
    steps_per_epoch: int
    validation_steps: int
    epochs_per_checkpoint: int


RECIPES = {
    # nnU-Net saves every 50 epochs, which would lose up to 90 minutes to each pre-emption.
    PAPER: Recipe("nnUNetResEncUNetLPlans", 1000, 250, 50, epochs_per_checkpoint=5),
    TINY: Recipe("TinyPlans", 20, 50, 2, epochs_per_checkpoint=1),
}


@dataclass(frozen=True)
class Run:
    """The training of one member."""

    fold: int
    seed: int

    def __str__(self) -> str:
        return f"fold {self.fold}, seed {self.seed}"


def training_settings(
    recipe: str,
    *,
    heads: str = SOFTMAX,
    dropout: float = 0.0,
    epochs: int | None = None,
    steps_per_epoch: int | None = None,
    folds: int | None = None,
    seeds: int = 1,
    seed: int = 1,
) -> TrainingSettings:
    for option, given, known in (("recipe", recipe, RECIPES), ("heads", heads, (SOFTMAX, REGIONS))):
        if given not in known:
            raise InputError(f"--{option}", f"{given!r} is unknown.", f"Give {' or '.join(known)}.")
    if not 0 <= dropout < 1:
        raise InputError("--dropout", f"it is {dropout}.", "Give a share below 1, such as 0.1.")
    counts = {
        "--epochs": (epochs, 1, 10**6),
        "--steps-per-epoch": (steps_per_epoch, 1, 10**6),
        "--folds": (folds, 2, MAX_MEMBERS),
        "--seeds": (seeds, 1, MAX_MEMBERS),
        "--seed": (seed, 0, _MAX_SEED),
    }
    for option, (count, least, most) in counts.items():
        if count is not None and not least <= count <= most:
            raise InputError(option, f"it is {count}.", f"Give {least} to {most}, or leave it out.")
    epochs = epochs or RECIPES[recipe].epochs
    steps_per_epoch = steps_per_epoch or RECIPES[recipe].steps_per_epoch
    return TrainingSettings(recipe, heads, dropout, epochs, steps_per_epoch, folds, seeds, seed)


def ensembles_of(settings: TrainingSettings) -> dict[str, list[Run]]:
    """The default ensemble comes first. Fold 0 is also the first seed."""
    ensembles = {}
    if settings.seeds > 1 or settings.folds is None:
        ensembles[SEEDS] = [Run(0, settings.seed + step) for step in range(settings.seeds)]
    if settings.folds is not None:
        ensembles[FOLDS] = [Run(fold, settings.seed) for fold in range(settings.folds)]
    return ensembles


def runs_of(settings: TrainingSettings) -> list[Run]:
    return list(dict.fromkeys(run for runs in ensembles_of(settings).values() for run in runs))
