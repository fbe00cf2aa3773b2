"""A model's card: what a network that is no nnU-Net expects, and what it returns."""

import glob
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Ge, Gt, Le, Len, MaxLen

from segrely.core.errors import InputError
from segrely.core.task.task import MOST_CHANNELS, MOST_LABELS
from segrely.schemas.documents import MAX_SETTINGS_BYTES, checked_settings, parse_yaml, record_of
from segrely.schemas.predictions.records import LOGITS, PROBABILITIES
from segrely.schemas.records import Keywords, Record, one_of

NONE, ZSCORE, ZSCORE_NONZERO, MIN_MAX = "none", "zscore", "zscore_nonzero", "min_max"
PERCENTILES, OVER_255, IMAGENET, WINDOW, FIXED = (
    *("percentiles", "over_255", "imagenet", "window", "fixed"),
)
NORMALISATIONS = (
    *(NONE, ZSCORE, ZSCORE_NONZERO, MIN_MAX, PERCENTILES, OVER_255, IMAGENET, WINDOW, FIXED),
)
AS_STORED = "as_stored"
ORIENTATIONS = tuple(
    "".join(code)
    for axes in itertools.permutations(("LR", "PA", "SI"))
    for code in itertools.product(*axes)
)
AXES = ("cxyz", "czyx", "xyzc", "zyxc", "cxy", "cyx", "xyc", "yxc")
_MOST_LENGTH = 8192
# For each key of a normalisation, those that need it and those that may have it.
_USED_BY = {
    "window": ((WINDOW,), (FIXED,)),
    "mean": ((FIXED,), ()),
    "std": ((FIXED,), ()),
    "percentiles": ((), (PERCENTILES,)),
}
_SPELLINGS = {"normalization": "normalisation", "patch_size": "patch", "spacing_mm": "spacing"}
_SPELLINGS |= {"roi_size": "patch", "pixdim": "spacing"}  # As MONAI has them.
TO_FILL_IN = f"""\
    normalisation:         # {", ".join(NORMALISATIONS)}
    output:                # {LOGITS} or {PROBABILITIES}
    # Where needed:
    # orientation: RAS     # of the volumes that it learnt from: LPS, RAS or as stored
    # spacing: [1, 1, 1]   # resample to these mm
    # patch: [96, 96, 96]  # run on tiles of this size
    # size: [512, 512]     # or resize to this size
    # crop: true           # cut to the foreground or field of view first
    # heads: [background, liver, tumour]   # if not in the task's order
  docs/other-models.md explains each key."""

_Lengths = Annotated[tuple[Annotated[int, Ge(1), Le(_MOST_LENGTH)], ...], Len(2, 3)]
_Name = Annotated[str, Keywords(type=["string", "integer"], maxLength=200)]
_Percent = Annotated[float, Ge(0), Le(100)]


@dataclass(frozen=True)
class Card(Record):
    """A model's card."""

    FORMAT, IS_USER_WRITTEN = "card", True
    normalisation: Annotated[str, one_of(*NORMALISATIONS)] = NONE
    output: Annotated[str, one_of(LOGITS, PROBABILITIES)] = PROBABILITIES
    orientation: Annotated[str | None, one_of(AS_STORED, *ORIENTATIONS)] = None
    # Of the input, without its batch. x, y and z are the three letters of the orientation.
    axes: Annotated[str | None, one_of(*AXES)] = None
    # These three are in the order of `axes`.
    spacing: Annotated[tuple[Annotated[float, Gt(0), Le(1000)], ...], Len(2, 3)] | None = None
    size: _Lengths | None = None
    patch: _Lengths | None = None
    multiple_of: Annotated[int, Ge(1), Le(1024)] = 1
    crop: bool = False
    channels: Annotated[tuple[_Name, ...], Len(1, MOST_CHANNELS)] | None = None
    heads: Annotated[tuple[_Name, ...], Len(1, MOST_LABELS + 1)] | None = None
    # The axes along which the network may be given flipped tiles.
    mirroring: Annotated[tuple[Annotated[str, one_of(*"xyz")], ...], MaxLen(3)] | None = None
    window: Annotated[tuple[float, ...], Len(2, 2)] | None = None
    percentiles: Annotated[tuple[_Percent, ...], Len(2, 2)] | None = None
    # One for all channels, or one for each.
    mean: Annotated[tuple[float, ...], Len(1, MOST_CHANNELS)] | None = None
    std: Annotated[tuple[Annotated[float, Gt(0)], ...], Len(1, MOST_CHANNELS)] | None = None
    # Of an ONNX file with several outputs.
    output_name: _Name | None = None
    # What a Python file reads, relative to its folder. Each may be a pattern.
    files: Annotated[tuple[_Name, ...], MaxLen(1000)] | None = None


def card_path(model: Path) -> Path:
    """Where a model's card lies, if it has one."""
    short = model.with_suffix(".yml")
    return short if short.is_file() else model.with_suffix(".yaml")


def read_card(model: Path, *, is_needed: bool) -> Card:
    """Read the card beside a model's file. One that `is_needed` has no default for two keys."""
    if not (path := card_path(model)).is_file():
        if not is_needed:
            return Card()
        cause = "it has no card, which says what the network expects and returns."
        for near in sorted(model.parent.glob(f"{glob.escape(model.stem)}.*y*ml*"))[:1]:
            raise InputError(model, cause, f"Rename {near.name} to {path.name}.")
        raise InputError(model, cause, f"Write {path}, and fill it in:\n{TO_FILL_IN}")
    return card_in(path, is_needed=is_needed)


def card_in(path: Path, *, is_needed: bool = False) -> Card:
    """Read a card's own file."""
    typed = parse_yaml(path, MAX_SETTINGS_BYTES, is_user_written=True)
    return card_of({} if typed is None else typed, path, is_needed=is_needed)


def card_of(typed: Any, source: Path | str, *, is_needed: bool = False) -> Card:
    """Build a card from keys that a person typed."""
    if isinstance(typed, Mapping):
        spelled = {_SPELLINGS.get(str(k).lower(), k): _as_list(v) for k, v in typed.items()}
        typed = spelled if len(spelled) == len(typed) else dict(typed)
    given = checked_settings(typed, Card, source)
    for key in (key for key in ("normalisation", "output") if is_needed and key not in given):
        raise InputError(source, f"it does not give `{key}`.", f"Fill it in:\n{TO_FILL_IN}")
    for key in (key for key in ("channels", "heads", "files") if key in given):
        given[key] = [str(name) for name in given[key]]
    given |= {"output_name": str(given["output_name"])} if "output_name" in given else {}
    card = record_of(given, Card, source)
    for key, (needing, allowing) in _USED_BY.items():
        if card.normalisation in needing and key not in given:
            raise InputError(source, f"`{card.normalisation}` needs `{key}`.", "Add that key.")
        if key in given and card.normalisation not in (*needing, *allowing):
            cause = f"`{key}` has no effect with the normalisation {card.normalisation}."
            raise InputError(source, cause, f"Give `normalisation: {(needing + allowing)[0]}`.")
    for key, ends in (("window", card.window), ("percentiles", card.percentiles)):
        if ends and not ends[0] < ends[1]:
            raise InputError(source, f"its `{key}` does not rise.", "Give [lowest, highest].")
    if card.size and card.spacing:
        raise InputError(source, "it gives both `size` and `spacing`.", "Keep one.")
    return card


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
