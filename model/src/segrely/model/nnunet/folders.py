"""Finding the checkpoints in nnU-Net's results folders."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from segrely.core.errors import InputError
from segrely.core.runtime.files import parse_json
from segrely.core.runtime.walking import files_under
from segrely.model.nnunet.validation import Cases, stock_split
from segrely.schemas.model_card import CARD_FILE, FOLDS, SEEDS, default_checkpoints
from segrely.schemas.predictions import MAX_MEMBERS
from segrely.schemas.splits import SPLITS_FILE, MemberSplit, split_of

CHECKPOINT_NAME = "checkpoint_final.pth"
_USUAL = "3d_fullres"

log = logging.getLogger(__name__)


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
    """Each member's checkpoint, in order, with the cases it saw if anything tells."""
    read: dict[Path, Cases] = {}
    return [(path, split_of(path) or stock_split(path, read)) for path in find_checkpoints(models)]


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
    folds = _without_fold_all(_of_one_configuration(folds, model))
    for fold in folds:
        if not (fold / CHECKPOINT_NAME).is_file():
            for other in sorted(fold.glob("checkpoint_*.pth"))[:1]:
                raise InputError(
                    fold,
                    f"it has {other.name} but no {CHECKPOINT_NAME}, as after a stopped training.",
                    f"Finish the training, or copy that file to {CHECKPOINT_NAME} to run it.",
                )
            raise InputError(
                fold,
                f"it has no {CHECKPOINT_NAME}.",
                "Finish its training, or give each finished fold folder as a --model of its own.",
            )
    found = {fold: [fold / CHECKPOINT_NAME] for fold in folds}
    found |= {root: default_checkpoints(root) for root in trained}
    return [path for folder in sorted(found, key=_numbers_in_order) for path in found[folder]]


def _of_one_configuration(paths: Sequence[Path], model: Path) -> list[Path]:
    """nnU-Net keeps and exports all that were trained side by side, and they are no ensemble."""
    found = {
        path: match[1]
        for path in paths
        if (match := re.match(r".*__[^/]+__([^/]+)/fold_(\d+|all)\b", path.as_posix()))
    }
    if len(names := sorted(set(found.values()))) < 2:
        return list(paths)
    if _USUAL in names:
        chosen = _USUAL
    elif len(last := set(names) - {_previous_stage(*each) for each in found.items()}) == 1:
        chosen = last.pop()
    else:
        cause = f"it holds the configurations {', '.join(names)}."
        raise InputError(model, cause, "Give the folder of one, unpacked if it is in a zip.")
    log.warning(
        "%s: of its configurations %s, only %s runs. For another, give its folder.",
        *(model, ", ".join(names), chosen),
    )
    return [path for path in paths if found.get(path, chosen) == chosen]


def _without_fold_all(folds: Sequence[Path]) -> list[Path]:
    """As in nnU-Net, it joins no numbered folds: it saw the cases that each of them held out."""
    numbered = [fold for fold in folds if fold.name != "fold_all"]
    if 0 < len(numbered) < len(folds):
        log.warning("fold_all is left out beside numbered folds. To run it, give its own folder.")
    return numbered or list(folds)


def _previous_stage(fold: Path, configuration: str) -> str:
    """Of a cascade. Plans that are damaged are reported when their member is loaded."""
    with suppress(InputError, LookupError, TypeError):
        plans = parse_json(fold.parent / "plans.json", fix="")
        return str(plans["configurations"][configuration]["previous_stage"])
    return ""


def _is_trained(folder: Path) -> bool:
    """Whether `train` wrote it. Another tool's card may have the same name."""
    card = folder / CARD_FILE
    if (folder / SPLITS_FILE).is_file() and not card.is_file():
        fix = "Repeat the `segrely train` command, which goes on where it stopped."
        raise InputError(folder, "its training has not finished.", fix)
    return card.is_file() and any((folder / name).exists() for name in (FOLDS, SEEDS, SPLITS_FILE))


def _numbers_in_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))
