"""The output folder holds one training, which a later command may only go on with."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from segrely.core.errors import InputError
from segrely.schemas.documents import read_record
from segrely.schemas.model_card import CARD_FILE, FOLDS, SEEDS, TrainingSettings
from segrely.schemas.splits import SPLITS_FILE, SplitCase, Splits

LOCAL = Path(SPLITS_FILE).parent.name


def require_outside(out: Path, cohort: Sequence[Path]) -> None:
    for root in cohort:
        if out.resolve().is_relative_to(root.resolve()):
            cause = f"it lies in the cohort {root}, where its files would pass for cases."
            raise InputError(out, cause, "Choose another output folder.")


def earlier_training(out: Path, settings: TrainingSettings) -> Splits | None:
    """The training that `out` holds, if it has these settings. Anything else there is refused."""
    if not (out / SPLITS_FILE).is_file():
        for path in (out / name for name in (CARD_FILE, FOLDS, SEEDS, LOCAL)):
            if path.is_file() or any(path.glob("[!.]*")):
                cause = f"it is in the way, and there is no {SPLITS_FILE} to go on from."
                raise InputError(path, cause, "Choose another output folder, or move it away.")
        return None
    earlier = read_record(out / SPLITS_FILE, Splits)
    for key, value in asdict(earlier.settings).items():
        if value != getattr(settings, key):
            option = f"--{key.replace('_', '-')}"
            had = f"no {option}" if value is None else f"{option} {value}"
            cause = f"it holds a training with {had}."
            raise InputError(out, cause, "Give the same options, or another output folder.")
    return earlier


def require_same_cases(out: Path, earlier: Sequence[SplitCase], now: Sequence[SplitCase]) -> None:
    before, after = ({case.case: case for case in cases} for cases in (earlier, now))
    changes = [f"case {name} is new" for name in after if name not in before]
    changes += [f"case {name} is gone" for name in before if name not in after]
    parts = {
        "checksum": "other scans",
        "reference_checksum": "other labels or another voxel size",
        "patient": "another patient",
        "fold": "another fold",
    }
    changes += [
        f"case {name} has {what}"
        for key, what in parts.items()
        for name, case in before.items()
        if name in after and getattr(case, key) != getattr(after[name], key)
    ]
    if changes:
        raise InputError(
            out,
            f"it holds a training on another cohort: {changes[0]}.",
            "Give the same cases, or another output folder.",
        )
