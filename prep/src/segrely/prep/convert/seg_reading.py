"""What a DICOM SEG declares: its structures, and the pixels and the place of each frame."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
from pydicom.pixels.utils import get_expected_length

from segrely.core.errors import InputError
from segrely.core.image.volume import Array
from segrely.core.task.spellings import tissue_named
from segrely.prep.convert.dicom_files import Frame, attribute, frame_of, length_mm

SAVE_AGAIN = "Save the SEG again from the program that made it."
_BACKGROUND = ("125040", "DCM")
_PLACE = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")


@dataclass(frozen=True)
class Structure:
    label: str
    # The meaning of its property type's code.
    kind: str
    is_automatic: bool


@dataclass(frozen=True)
class SourceImage:
    uid: str
    # Counted from 1. Empty for all its frames.
    frames: tuple[int, ...]
    has_same_pixels: bool


@dataclass(frozen=True, eq=False)
class SegFrame:
    # uint8, and 0 where nothing is drawn.
    values: Array
    # None where only its source image tells.
    place: Frame | None
    sources: Sequence[SourceImage]


@dataclass(frozen=True, eq=False)
class Drawing:
    path: Path
    frames: Sequence[SegFrame]
    # As its tags say. They can stop a reading, but never size a voxel.
    spacing_mm: float | None
    thickness_mm: float | None


def structures_of(seg: pydicom.Dataset) -> dict[int, Structure]:
    """Its segments by number, without the background."""
    found, background = {}, set()
    for each in seg.SegmentSequence:
        number, label = int(each.SegmentNumber), str(each.get("SegmentLabel") or "")
        (kind, *_) = each.get("SegmentedPropertyTypeCodeSequence") or [pydicom.Dataset()]
        is_automatic = each.get("SegmentAlgorithmType") == "AUTOMATIC"
        found[number] = Structure(label, str(kind.get("CodeMeaning") or ""), is_automatic)
        is_typed = (kind.get("CodeValue"), kind.get("CodingSchemeDesignator")) == _BACKGROUND
        is_called = label.strip().lower() == "background" or (is_typed and not tissue_named(label))
        if is_called or number == _padding(seg):
            background.add(number)
    if _is_label_map(seg) and not background and 0 in found and not tissue_named(found[0].label):
        background.add(0)
    return {number: each for number, each in found.items() if number not in background}


def drawing_of(seg: pydicom.Dataset, values: Mapping[int, int], path: Path) -> Drawing:
    """Its frames, in which each segment of `values` has that value."""
    pixels, frames = _pixels(seg, path), []
    known = {int(each.SegmentNumber) for each in seg.SegmentSequence}
    table = np.zeros(2**16, np.uint8)
    table[list(values)] = list(values.values())
    for index, stored in enumerate(pixels):
        if _is_label_map(seg):
            drawn, held = table[stored], set(np.unique(stored).tolist()) - {0, _padding(seg)}
        else:
            number = attribute(seg, "ReferencedSegmentNumber", index)
            is_inside = stored >= _full_value(seg, path) / 2
            drawn, held = is_inside * np.uint8(values.get(number, 0)), {number}
        if held - known:
            cause = f"its frame {index + 1} holds a segment that it does not describe."
            raise InputError(path, cause, SAVE_AGAIN)
        is_placed = all(attribute(seg, keyword, index) for keyword in _PLACE)
        place = frame_of(seg, index) if is_placed else None
        frames.append(SegFrame(drawn, place, list(_sources(seg, index))))
    lengths = (length_mm(seg, keyword) for keyword in ("SpacingBetweenSlices", "SliceThickness"))
    return Drawing(path, frames, *lengths)


def _is_label_map(seg: pydicom.Dataset) -> bool:
    return bool(seg.SegmentationType == "LABELMAP")


def _padding(seg: pydicom.Dataset) -> int | None:
    return seg.get("PixelPaddingValue") if _is_label_map(seg) else None


def _full_value(seg: pydicom.Dataset, path: Path) -> int:
    if seg.SegmentationType == "BINARY":
        return 1
    if seg.SegmentationType == "FRACTIONAL" and seg.get("MaximumFractionalValue"):
        return int(seg.MaximumFractionalValue)
    cause = "it is neither binary, nor a label map, nor fractional with a Maximum Fractional Value."
    raise InputError(path, cause, SAVE_AGAIN)


def _pixels(seg: pydicom.Dataset, path: Path) -> Array:
    """As (frame, row, column)."""
    if not seg.file_meta.TransferSyntaxUID.is_compressed:
        spare = len(seg.get("PixelData") or b"") - get_expected_length(seg)
        # A writer that starts each frame at a whole byte shifts all frames but the first.
        if spare < 0 or (spare > 1 and seg.Rows * seg.Columns * seg.BitsAllocated % 8):
            cause = "its pixels are not as many as its header says."
            raise InputError(path, cause, SAVE_AGAIN)
    pixels = seg.pixel_array.reshape(-1, seg.Rows, seg.Columns)
    if len(pixels) != len(seg.get("PerFrameFunctionalGroupsSequence") or [seg]):
        raise InputError(path, "it does not describe each of its frames once.", SAVE_AGAIN)
    return pixels


def _sources(seg: pydicom.Dataset, index: int) -> Iterator[SourceImage]:
    own, shared = (seg.get(f"{whose}FunctionalGroupsSequence") for whose in ("PerFrame", "Shared"))
    for groups in (*(own[index : index + 1] if own else ()), *(shared or ())):
        for derivation in groups.get("DerivationImageSequence") or ():
            for each in derivation.get("SourceImageSequence") or ():
                numbers = np.ravel(each.get("ReferencedFrameNumber") or [])
                yield SourceImage(
                    str(each.get("ReferencedSOPInstanceUID")),
                    tuple(map(int, numbers)),
                    each.get("SpatialLocationsPreserved") not in ("NO", "REORIENTED_ONLY"),
                )
