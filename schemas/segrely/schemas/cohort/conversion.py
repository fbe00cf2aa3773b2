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
# The folders of a cohort that was converted for a task.
IMAGES, LABELS, PREDICTIONS = "imagesTr", "labelsTr", "predictions"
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
    """How one native scan lies against the case's grid: the atlas's, or the first channel's."""

    series: str
    native: StoredGrid
    # From a point of the case's grid to that of the native scan, in RAS millimetres.
    to_native: Matrix
    # The mean distance by which the brain's voxels were moved to meet the contrast T1.
    moved_mm: float
    # The share of the brain, or of the first channel, that the scan covers.
    coverage: float
    # The share of the mutual information that a shift of 6 mm loses. Near 0, nothing fits.
    # None for a scan that was not registered.
    sharpness: float | None


@dataclass(frozen=True)
class DrawnMask:
    """A reference or a program's mask, as it was made from structures."""

    # The codes of its structure sets.
    series: tuple[str, ...]
    # By label, of those that it has.
    volumes_ml: dict[str, float]
    # The labels for which it has no structure.
    missing: tuple[str, ...]


@dataclass(frozen=True)
class Native:
    """What is known of a case that keeps its first channel's grid."""

    # By channel, such as HU. Empty for MR.
    units: dict[str, str]
    reference: DrawnMask | None
    # By program.
    predictions: dict[str, DrawnMask]
    # What a person should know, and which is no sign of a fault.
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Conversion(Record):
    """conversion.json in a converted case's folder."""

    FORMAT, LATER = "conversion", ("native",)
    patient: str
    group: str
    # By channel.
    scans: dict[str, ScanFit]
    # None where no brain was sought, as is the next.
    brain_ml: float | None
    # Between the brain and that of the atlas.
    atlas_dice: float | None
    has_own_brain_mask: bool
    has_reference: bool
    # Reasons to look at this case first.
    doubts: tuple[str, ...]
    # Of the voxels of the converted scans, as in a manifest of predictions.
    checksum: int
    # None for a brain on the atlas's grid.
    native: Native | None = None

    @property
    def anchor(self) -> str:
        """The channel on whose native scan masks are exported."""
        return min(self.scans) if self.native else "t1c"

    @property
    def used_series(self) -> set[str]:
        """The codes of its scans and, on a native grid, of its structure sets."""
        masks = [self.native.reference, *self.native.predictions.values()] if self.native else []
        drawn = (code for mask in masks if mask for code in mask.series)
        return {*(scan.series for scan in self.scans.values()), *drawn}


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
    if document.get("format_version") != FORMAT_VERSION + bool(conversion.native):
        raise InputError(path, "it is of another format_version.", _CONVERT_AGAIN)
    return conversion


def scan_path(raw: Path, case: str, role: str) -> Path:
    """Where a channel lies in a cohort that was converted for a task."""
    return raw / IMAGES / f"{case}_{role}.nii.gz"


def anchor_path(raw: Path, case: str, record: Conversion) -> Path:
    """Where a case's `anchor` channel lies."""
    if record.native:
        return scan_path(raw, case, record.anchor)
    return raw / case / f"{case}-{record.anchor}.nii.gz"


def folder_of(scan: Path) -> Path:
    """The folder that holds a scan's record, if `convert` wrote that scan."""
    if scan.absolute().parent.name != IMAGES:
        return scan.parent
    return scan.absolute().parent.with_name(scan.name.rpartition("_")[0] or IMAGES)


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
