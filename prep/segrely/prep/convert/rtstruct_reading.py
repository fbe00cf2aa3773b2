"""Reading a DICOM RT Structure Set: who drew what on which series, and each structure's mask."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.dataelem import RawDataElement

from segrely.core.errors import InputError
from segrely.core.image.volume import Array, Grid
from segrely.prep.convert.contours import Drawing, Drawn, rasterised
from segrely.prep.convert.dicom_files import reading
from segrely.prep.convert.polygons import UnusableContours

# How `export` signs its files.
OWN_MANUFACTURER = "segrely"

_EXPORT_AGAIN = "Export the structure set again from the program that made it."
_CLOSED, _XOR = "CLOSED_PLANAR", "CLOSEDPLANAR_XOR"
_WITHOUT_VOLUME = ("POINT", "OPEN_PLANAR", "OPEN_NONPLANAR")
_UNDEFINED_LENGTH = 0xFFFFFFFF
# A whole body's hundred organs take about a tenth.
_MOST_BYTES = 500 * 2**20
_FARTHEST_MM = 1e5


@dataclass(frozen=True, eq=False)
class _Contour:
    kind: str
    # Contour Data as it is stored. Parsing it here is many times faster than pydicom's.
    text: bytes
    # Number of Contour Points, if given.
    count: int | None


@dataclass(frozen=True, eq=False)
class Structure:
    """One ROI. Its name is free text, which may name a patient."""

    number: int
    name: str
    # AUTOMATIC, SEMIAUTOMATIC, MANUAL or empty.
    algorithm: str
    frame_of_reference: str
    contours: Sequence[_Contour] = field(repr=False)

    @property
    def has_volume(self) -> bool:
        """False if it has no contours, or only points and open lines."""
        return bool(self.contours)

    @cached_property
    def first_points(self) -> Array:
        """A point of each contour in RAS millimetres, or none if any is broken."""
        with suppress(ValueError):
            points = np.array([each.text.split(b"\\", 3)[:3] for each in self.contours], float)
            if (np.abs(points) < _FARTHEST_MM).all():
                return _in_ras(points)
        return np.empty((0, 3))


@dataclass(frozen=True, eq=False)
class StructureSet:
    """An RTSTRUCT file. Its coordinates are parsed only by `mask_of`."""

    path: Path
    structures: tuple[Structure, ...]
    # Whether `export` wrote it.
    is_own: bool


def referenced_series(header: Dataset) -> tuple[str, ...]:
    """List the UIDs of the series that a structure set says it was drawn on."""
    uids = (_text(each, "SeriesInstanceUID") for each in _series_items(header))
    return tuple(dict.fromkeys(filter(None, uids)))


def frame_of_reference(header: Dataset) -> str:
    """Give a structure set's first frame of reference, which older files keep only in sequences."""
    return next(iter(_frames(header)), "")


def read_structure_set(path: Path) -> StructureSet:
    """Read an RTSTRUCT file, and refuse one that is damaged."""
    with reading(path):
        if path.stat().st_size > _MOST_BYTES:
            cause = f"it is larger than {_MOST_BYTES >> 20} MB, which no structure set should be."
            raise InputError(path, cause, "Export only the structures that you need.")
        content = pydicom.dcmread(path, force=True)
        _require_whole(content, path)
        is_own = _text(content, "Manufacturer") == OWN_MANUFACTURER
        return StructureSet(path, tuple(_structures(content, path)), is_own)


def mask_of(
    structure_set: StructureSet,
    structure: Structure,
    grid: Grid,
    frame_of_reference: str,
    *,
    drawn_on: Grid | None = None,
) -> Drawn:
    """Fill a structure on the grid of a scan, whose frame of reference is checked unless empty.

    `drawn_on` is the grid of the series that it was drawn on, if that is known.
    """
    path, whose = structure_set.path, f"its structure number {structure.number}"
    if frame_of_reference and structure.frame_of_reference not in ("", frame_of_reference):
        cause = f"{whose} is in another frame of reference than the scan, so its place is unknown."
        raise InputError(
            path, cause, "Export the scan that it was drawn on, and give that its role."
        )
    if not structure.has_volume:
        return Drawn(np.zeros(grid.shape, bool), ())
    kinds = {each.kind for each in structure.contours}
    try:
        if kinds - {_CLOSED, _XOR}:
            raise UnusableContours("are of no type that DICOM knows")
        drawing = Drawing(
            list(map(_points, structure.contours)),
            is_xor=_XOR in kinds,
            is_complete=structure_set.is_own,
            source=drawn_on,
            others=[
                each.first_points for each in structure_set.structures if each is not structure
            ],
        )
        return rasterised(drawing, grid)
    except UnusableContours as error:
        fix = f"Check that it belongs to this scan. {_EXPORT_AGAIN}"
        raise InputError(path, f"the contours of {whose} {error}.", fix) from error


def _require_whole(content: Dataset, path: Path) -> None:
    # pydicom reads a sequence that is cut short as one with fewer items.
    for element in map(content.get_item, list(content.keys())):
        length = element.length if isinstance(element, RawDataElement) else _UNDEFINED_LENGTH
        if length != _UNDEFINED_LENGTH and len(element.value or b"") < length:
            raise InputError(path, "it is damaged: it ends too early.", _EXPORT_AGAIN)
    if "StructureSetROISequence" not in content or "ROIContourSequence" not in content:
        raise InputError(path, "it is no structure set, or lacks its contours.", _EXPORT_AGAIN)


def _structures(content: Dataset, path: Path) -> Iterator[Structure]:
    numbers = [int(each.ROINumber) for each in content.StructureSetROISequence]
    contours: dict[int, list[_Contour]] = defaultdict(list)
    for roi in content.ROIContourSequence:
        if items := roi.get("ContourSequence"):
            contours[int(roi.ReferencedROINumber)] += filter(None, map(_closed_contour, items))
    if len(set(numbers)) < len(numbers):
        cause = "two of its structures have one number, so their contours cannot be told apart."
        raise InputError(path, cause, _EXPORT_AGAIN)
    for number, each in zip(numbers, content.StructureSetROISequence, strict=True):
        yield Structure(
            number,
            _text(each, "ROIName"),
            _text(each, "ROIGenerationAlgorithm").upper(),
            _text(each, "ReferencedFrameOfReferenceUID") or frame_of_reference(content),
            contours[number],
        )


def _closed_contour(item: Dataset) -> _Contour | None:
    """None for a contour that encloses nothing, as do the closed ones of one or two points."""
    kind, count = _text(item, "ContourGeometricType").upper(), item.get("NumberOfContourPoints")
    text = (item.get_item("ContourData").value if "ContourData" in item else None) or b""
    if kind in _WITHOUT_VOLUME or (text.count(b"\\") in (0, 2, 5) and (count or 0) < 3):
        return None
    return _Contour(kind, text.rstrip(b"\0 "), int(count) if count else None)


def _points(contour: _Contour) -> Array:
    try:
        numbers = np.array(contour.text.split(b"\\"), float)
    except ValueError:
        # Its message would quote the file.
        raise UnusableContours("hold something other than numbers") from None
    if len(numbers) % 3 or contour.count not in (None, len(numbers) // 3):
        raise UnusableContours("do not have as many points as they say")
    if not (np.abs(numbers) < _FARTHEST_MM).all():
        raise UnusableContours("hold numbers that are no positions")
    return _in_ras(numbers)


def _in_ras(numbers: Array) -> Array:
    return np.asarray(numbers.reshape(-1, 3) * [-1, -1, 1])


def _frames(header: Dataset) -> tuple[str, ...]:
    rois = header.get("StructureSetROISequence") or ()
    uids = [_text(each, "ReferencedFrameOfReferenceUID") for each in rois]
    holders = [*(header.get("ReferencedFrameOfReferenceSequence") or ()), header]
    uids += [_text(each, "FrameOfReferenceUID") for each in holders]
    return tuple(dict.fromkeys(filter(None, uids)))


def _series_items(header: Dataset) -> Iterator[Dataset]:
    for frame in header.get("ReferencedFrameOfReferenceSequence") or ():
        for study in frame.get("RTReferencedStudySequence") or ():
            yield from study.get("RTReferencedSeriesSequence") or ()


def _text(item: Dataset, keyword: str) -> str:
    return str(item.get(keyword) or "").strip()
