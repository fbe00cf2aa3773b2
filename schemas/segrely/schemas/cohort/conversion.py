"""What `convert` keeps beside a case's scans. None of it identifies a patient."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from segrely.core.errors import InputError
from segrely.core.image.volume import Grid
from segrely.core.runtime.files import parse_json, write_atomically
from segrely.core.runtime.resuming import fingerprint
from segrely.schemas.records import FORMAT_VERSION, Record, adapter_of
from segrely.schemas.tables import read_table, write_table

CONVERSION_FILE, PICTURE_FILE, STOPPED_FILE = "conversion.json", "review.jpg", "stopped.csv"
_STOPPED_COLUMNS = ("case", "patient", "cause", "series")
_CONVERT_AGAIN = "Run the same `convert` again, with this version of segrely."
# It holds a fingerprint of the reference as it was converted.
AS_CONVERTED = ".reference"
# How the warnings begin that a good conversion gives too: of a child, say, or of thick slices.
_MILD = r"The brain has|Its slices lie|The reference was drawn empty|The .* had to be moved"

Row = tuple[float, float, float, float]
Matrix = tuple[Row, Row, Row, Row]


@dataclass(frozen=True)
class StoredGrid:
    """A grid as JSON holds it."""

    shape: tuple[int, int, int]
    affine: Matrix
    spacing_mm: tuple[float, float, float]

    @classmethod
    def of(cls, grid: Grid) -> Self:
        """Store a grid."""
        fields = {"shape": grid.shape, "affine": grid.affine.tolist()}
        stored: Self = adapter_of(cls).validate_python(fields | {"spacing_mm": grid.spacing_mm})
        return stored

    @property
    def grid(self) -> Grid:
        """The grid that was stored."""
        return Grid(self.shape, np.array(self.affine), self.spacing_mm)


@dataclass(frozen=True)
class ScanFit:
    """How one native scan lies against the atlas."""

    series: str
    native: StoredGrid
    # From a point of the atlas to that of the native scan, in RAS millimetres.
    to_native: Matrix
    # The mean distance by which the brain's voxels were moved to meet the contrast T1.
    moved_mm: float
    # The share of the brain that the scan covers.
    coverage: float
    # The share of the mutual information that a shift of 6 mm loses. Near 0, nothing fits.
    sharpness: float


@dataclass(frozen=True)
class Conversion(Record):
    """conversion.json in a converted case's folder."""

    FORMAT = "conversion"
    patient: str
    group: str
    # By channel.
    scans: dict[str, ScanFit]
    brain_ml: float
    # Between the brain and that of the atlas.
    atlas_dice: float
    has_own_brain_mask: bool
    has_reference: bool
    # Reasons to look at this case first.
    doubts: tuple[str, ...]
    # Of the voxels of the converted scans, as in a manifest of predictions.
    checksum: int


@dataclass(frozen=True)
class StoppedCase:
    """A row of stopped.csv: a case that `convert` met and could not convert."""

    case: str
    patient: str
    cause: str
    # The codes of its scans, by which it is known if it is joined to another case.
    series: tuple[str, ...] = ()


def write_stopped(raw: Path, stopped: Sequence[StoppedCase]) -> None:
    """Write stopped.csv, or remove it if no case stopped."""
    if stopped:
        rows = (vars(each) | {"series": " ".join(each.series)} for each in stopped)
        write_table(raw / STOPPED_FILE, _STOPPED_COLUMNS, rows)
    else:
        (raw / STOPPED_FILE).unlink(missing_ok=True)


def read_stopped(raw: Path) -> list[StoppedCase]:
    """The stopped cases, without those that a run converted before it was killed."""
    path = raw / STOPPED_FILE
    rows = read_table(path, _STOPPED_COLUMNS, is_user_written=True) if path.exists() else []
    return [
        StoppedCase(row["case"], row["patient"], row["cause"], tuple(row["series"].split()))
        for row in rows
        if row["case"] and not (raw / row["case"] / CONVERSION_FILE).exists()
    ]


def write_conversion(folder: Path, conversion: Conversion) -> None:
    """Write conversion.json into a case's folder."""
    write_atomically(folder / CONVERSION_FILE, json.dumps(conversion.as_document(), indent=1))


def read_conversion(folder: Path) -> Conversion:
    """Read conversion.json from a case's folder."""
    path = folder / CONVERSION_FILE
    document = parse_json(path, fix=_CONVERT_AGAIN)
    try:
        conversion: Conversion = adapter_of(Conversion).validate_python(document)
    except ValueError as error:
        raise InputError(path, "it is damaged.", _CONVERT_AGAIN) from error
    if document.get("format_version") != FORMAT_VERSION:
        raise InputError(path, "it is of another format_version.", _CONVERT_AGAIN)
    return conversion


def grave_warnings(folder: Path, reference: Path | None) -> list[str]:
    """Signs that a case was converted wrongly. Empty for one that `convert` did not write.

    Those of its reference count only if `reference`, which is to be scored, is still that one.
    """
    if not (folder / CONVERSION_FILE).is_file():
        return []
    note = folder / AS_CONVERTED
    is_as_converted = reference is not None and reference.parent == folder
    if reference is not None and note.exists():
        is_as_converted = note.read_text() == fingerprint([reference])
    grave = (each for each in read_conversion(folder).doubts if not re.match(_MILD, each))
    return [warning for warning in grave if is_as_converted or "reference" not in warning]


def converted_cases(raw: Path) -> list[str]:
    """The names of the cases that `convert` finished."""
    return sorted(path.parent.name for path in raw.glob(f"[!.]*/{CONVERSION_FILE}"))
