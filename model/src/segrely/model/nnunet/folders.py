"""Finding the checkpoints in nnU-Net's results folders."""

import re
from collections.abc import Sequence
from pathlib import Path

from segrely.core.errors import InputError
from segrely.core.runtime.walking import files_under
from segrely.schemas.model_card import CARD_FILE, FOLDS, SEEDS, default_checkpoints
from segrely.schemas.predictions import MAX_MEMBERS
from segrely.schemas.splits import SPLITS_FILE, MemberSplit, split_of

CHECKPOINT_NAME = "checkpoint_final.pth"


def find_checkpoints(models: Sequence[Path]) -> list[Path]:
    """One checkpoint per fold folder, models in the order given and folds by number.

    A folder that `train` wrote gives the default members of its card.
    """
    if not models:
        raise InputError("--model", "no model was given.", "Give an nnU-Net results folder.")
    checkpoints = [checkpoint for model in models for checkpoint in _checkpoints_of(model)]
    if len(checkpoints) > MAX_MEMBERS:
        cause = f"it gives {len(checkpoints)} members."
        raise InputError("--model", cause, f"Give at most {MAX_MEMBERS}.")
    return checkpoints


def find_splits(models: Sequence[Path]) -> list[tuple[Path, MemberSplit | None]]:
    """Each member's checkpoint, in order, with the cases it saw if a splits file tells."""
    return [(checkpoint, split_of(checkpoint)) for checkpoint in find_checkpoints(models)]


def _checkpoints_of(model: Path) -> list[Path]:
    if not model.is_dir():
        raise InputError(
            model, "no such folder.", "Give an nnU-Net results folder, or its exported zip."
        )
    if _is_trained(model):
        return default_checkpoints(model)
    # `rglob` finds an empty fold, and `files_under` one behind a link.
    files = list(files_under(model))
    below = {*model.rglob("fold_*"), *(path.parent for path in files)} - {model}
    marks = [path.parent for path in files if path.name == CARD_FILE]
    marks += [path.parent.parent for path in files if path.match(SPLITS_FILE)]
    trained = {root for root in marks if root.is_relative_to(model) and _is_trained(root)}
    folders = (model.resolve(), *(f for f in below if trained.isdisjoint(f.parents)))
    folds = [f for f in folders if f.is_dir() and re.fullmatch(r"fold_(\d+|all)", f.name)]
    if not folds and not trained:
        raise InputError(
            model,
            "it holds no nnU-Net v2 model.",
            f"Give the folder that holds plans.json, dataset.json and fold_N/{CHECKPOINT_NAME}.",
        )
    for fold in folds:
        if not (fold / CHECKPOINT_NAME).is_file():
            raise InputError(
                fold,
                f"it has no {CHECKPOINT_NAME}.",
                "Finish its training, or give each finished fold folder as a --model of its own.",
            )
    found = {fold: [fold / CHECKPOINT_NAME] for fold in folds}
    found |= {root: default_checkpoints(root) for root in trained}
    return [path for folder in sorted(found, key=_numbers_in_order) for path in found[folder]]


def _is_trained(folder: Path) -> bool:
    """Whether `train` wrote it. Another tool's card may have the same name."""
    card = folder / CARD_FILE
    if (folder / SPLITS_FILE).is_file() and not card.is_file():
        fix = "Repeat the `segrely train` command, which goes on where it stopped."
        raise InputError(folder, "its training has not finished.", fix)
    return card.is_file() and any((folder / name).exists() for name in (FOLDS, SEEDS, SPLITS_FILE))


def _numbers_in_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))
