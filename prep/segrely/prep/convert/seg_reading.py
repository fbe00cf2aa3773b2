"""Reading a DICOM SEG, and putting its frames on the slices of the scan that it was drawn on.

A SEG may leave out its empty frames, and its spacing tags are optional and often wrong. So only
the scan tells how thick a frame is.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pydicom
from nibabel.affines import from_matvec
from pydicom.pixels.utils import get_expected_length

from segrely.core.errors import InputError
from segrely.core.image.volume import Array, Grid, Volume
from segrely.core.task.brats import tissue_named
from segrely.prep.convert.dicom_files import Frame, attribute, frame_of, frames_of, length_mm

_SAVE_AGAIN = "Save the SEG again from the program that made it."
_BACKGROUND = ("125040", "DCM")
_PLACE = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")

# In voxels. A scan's own slices may lie 0.1 off its grid.
_OFF_SLICE, _OFF_PIXEL, _SAME_PLANE = 0.15, 0.2, 0.05
# In slices: a frame that is said to be thicker may stand for several.
_THICK = 1.5
_ON_THE_SCAN = (
    "Save the SEG on the slices of its scan. If it was drawn on another scan, or has a grid of its "
    "own, name its scan under `drawn_on`."
)


@dataclass(frozen=True)
class Structure:
    """A segment, as the SEG describes it."""

    label: str
    # The meaning of its property type's code.
    kind: str
    # AUTOMATIC, SEMIAUTOMATIC or MANUAL.
    algorithm: str


@dataclass(frozen=True)
class SourceImage:
    """An image that a frame of a SEG says it was drawn on."""

    uid: str
    # Counted from 1. Empty for all its frames.
    frames: tuple[int, ...]
    has_same_pixels: bool


@dataclass(frozen=True, eq=False)
class SegFrame:
    """One drawn slice of a SEG."""

    # uint8, and 0 where nothing is drawn.
    values: Array
    # None where only its source image tells.
    place: Frame | None
    sources: Sequence[SourceImage]


@dataclass(frozen=True, eq=False)
class Drawing:
    """All frames of a SEG."""

    path: Path
    frames: Sequence[SegFrame]
    # As its tags say. They can stop a reading, but never size a voxel.
    spacing_mm: float | None
    thickness_mm: float | None


@dataclass(frozen=True, eq=False)
class Scan:
    """The slices of a native scan that a SEG may have been drawn on."""

    grid: Grid
    # By the UID of their image.
    slices: Mapping[str, Sequence[Frame]]
    thickness_mm: float = 0.0

    @classmethod
    def of(cls, grid: Grid, headers: Iterable[pydicom.Dataset]) -> Self:
        """Describe a scan by its grid and, if it is DICOM, its headers."""
        slices: dict[str, list[Frame]] = defaultdict(list)
        thickness_mm = 0.0
        for header in headers:
            slices[str(header.SOPInstanceUID)] += frames_of(header)
            thickness_mm = length_mm(header, "SliceThickness") or 0.0
        return cls(grid, dict(slices), thickness_mm)

    def sources_of(self, frame: SegFrame) -> list[Frame]:
        """List those of its slices that the frame refers to."""
        return [
            each
            for source in frame.sources
            for each in self.slices.get(source.uid, ())
            if not (source.frames and each.number) or each.number in source.frames
        ]

    def is_source_of(self, drawing: Drawing) -> bool:
        """Whether any frame refers to one of its slices."""
        return any(map(self.sources_of, drawing.frames))


def structures_of(seg: pydicom.Dataset) -> dict[int, Structure]:
    """List a SEG's segments by number, without the background."""
    found, background = {}, set()
    for each in seg.SegmentSequence:
        number, label = int(each.SegmentNumber), str(each.get("SegmentLabel") or "")
        (kind, *_) = each.get("SegmentedPropertyTypeCodeSequence") or [pydicom.Dataset()]
        algorithm = str(each.get("SegmentAlgorithmType") or "").upper()
        found[number] = Structure(label, str(kind.get("CodeMeaning") or ""), algorithm)
        code = kind.get("CodeValue"), kind.get("CodingSchemeDesignator")
        is_coded = code == _BACKGROUND and not tissue_named(label)
        if is_coded or label.strip().lower() == "background" or number == _padding(seg):
            background.add(number)
    if _is_label_map(seg) and not background and 0 in found and not tissue_named(found[0].label):
        background.add(0)
    return {number: each for number, each in found.items() if number not in background}


def segments_with_frames(seg: pydicom.Dataset) -> set[int]:
    """List the numbers of the segments that the header gives frames. In a label map, all."""
    if _is_label_map(seg):
        return {int(each.SegmentNumber) for each in seg.SegmentSequence}
    count = len(seg.get("PerFrameFunctionalGroupsSequence") or [seg])
    return {attribute(seg, "ReferencedSegmentNumber", index) for index in range(count)}


def drawing_of(
    seg: pydicom.Dataset, values: Mapping[int, int], path: Path, *, is_part: bool = False
) -> Drawing:
    """Read a SEG's frames, in which each segment of `values` has that value.

    With `is_part`, the frames of other segments are left out.
    """
    pixels, frames = _pixels(seg, path), []
    known = {int(each.SegmentNumber) for each in seg.SegmentSequence}
    table = np.zeros(2**16, np.uint8)
    table[list(values)] = list(values.values())
    for index, stored in enumerate(pixels):
        if _is_label_map(seg):
            drawn, held = table[stored], set(np.unique(stored).tolist()) - {0, _padding(seg)}
        else:
            number = attribute(seg, "ReferencedSegmentNumber", index)
            if is_part and number in known - values.keys():
                continue
            is_inside = stored >= _full_value(seg, path) / 2
            drawn, held = is_inside * np.uint8(values.get(number, 0)), {number}
        if held - known:
            cause = f"its frame {index + 1} holds a segment that it does not describe."
            raise InputError(path, cause, _SAVE_AGAIN)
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
    raise InputError(path, cause, _SAVE_AGAIN)


def _pixels(seg: pydicom.Dataset, path: Path) -> Array:
    """Read the pixels as (frame, row, column)."""
    if not seg.file_meta.TransferSyntaxUID.is_compressed:
        spare = len(seg.get("PixelData") or b"") - get_expected_length(seg)
        # A writer that starts each frame at a whole byte shifts all frames but the first.
        if spare < 0 or (spare > 1 and seg.Rows * seg.Columns * seg.BitsAllocated % 8):
            cause = "its pixels are not as many as its header says."
            raise InputError(path, cause, _SAVE_AGAIN)
    pixels = seg.pixel_array.reshape(-1, seg.Rows, seg.Columns)
    if len(pixels) != len(seg.get("PerFrameFunctionalGroupsSequence") or [seg]):
        raise InputError(path, "it does not describe each of its frames once.", _SAVE_AGAIN)
    return pixels


def _sources(seg: pydicom.Dataset, index: int) -> Iterator[SourceImage]:
    own, shared = (seg.get(f"{whose}FunctionalGroupsSequence") for whose in ("PerFrame", "Shared"))
    for groups in (*(own[index : index + 1] if own else ()), *(shared or ())):
        for derivation in groups.get("DerivationImageSequence") or ():
            for each in derivation.get("SourceImageSequence") or ():
                numbers = np.ravel(each.get("ReferencedFrameNumber") or [])
                is_alike = each.get("SpatialLocationsPreserved") not in ("NO", "REORIENTED_ONLY")
                uid = str(each.get("ReferencedSOPInstanceUID"))
                yield SourceImage(uid, tuple(map(int, numbers)), is_alike)


def on_scan(drawing: Drawing, scan: Scan) -> Volume:
    """Put a drawing on a scan's grid. Frames with other pixels keep those, and take its slices."""
    places, grid = [_place(frame, scan, drawing) for frame in drawing.frames], scan.grid
    corners = np.array([_corners(place, grid.affine) for place in places])
    axis = int(np.ptp(corners[0], axis=1).argmin())
    heights = corners[:, axis]
    slices = np.rint(heights.mean(axis=1))
    step_mm = float(np.linalg.norm(grid.affine[:3, axis]))
    is_drawn = np.array([frame.values.any() for frame in drawing.frames])

    def misfit(how: str) -> InputError:
        cause = f"its frames {how} the slices of its scan, whose spacing is {step_mm:.3g} mm."
        return InputError(drawing.path, cause, _ON_THE_SCAN)

    if np.ptp(heights, axis=1).max() > 2 * _OFF_SLICE:
        raise misfit("are tilted against")
    apart = max(np.ptp(heights[slices == each].mean(axis=1)) for each in np.unique(slices))
    if np.abs(heights - slices[:, None]).max() > _OFF_SLICE or apart > _SAME_PLANE:
        raise misfit("lie between")
    if (is_drawn & ((slices < 0) | (slices >= grid.shape[axis]))).any():
        raise misfit("lie beyond")
    if _may_span_slices(drawing, scan, slices, step_mm):
        raise misfit("are no neighbours, and have a greater thickness than")
    for frame, height in zip(drawing.frames, slices, strict=True):
        spans = [_corners(each, grid.affine)[axis] for each in scan.sources_of(frame)]
        if spans and not any(span.min() - 0.5 < height < span.max() + 0.5 for span in spans):
            cause = "a frame refers to one slice of its scan, and has the position of another."
            raise InputError(drawing.path, cause, _SAVE_AGAIN)

    if (volume := _painted(drawing, places, grid)) is not None:
        return volume
    first_slice = places[0].affine[:, 2] - heights[0].mean() * grid.affine[:, axis]
    axes = np.column_stack([places[0].affine[:, :2], grid.affine[:, axis], first_slice])
    return _stacked(drawing, places, axes)


def on_own_grid(drawing: Drawing) -> Volume:
    """Stack the frames of a SEG that is on no scan's slices."""
    places = [frame.place for frame in drawing.frames if frame.place]
    if (step := _own_step(drawing)) is None:
        raise InputError(
            drawing.path,
            "its frames are not on a scan's slices, and do not show a spacing of their own. That "
            "takes three evenly spaced frames, and a Spacing Between Slices that agrees.",
            "Save the SEG on the slices of its scan, or give the mask as NIfTI.",
        )
    return _stacked(drawing, places, np.insert(places[0].affine, 2, step, axis=1))


def _place(frame: SegFrame, scan: Scan, drawing: Drawing) -> Frame:
    if frame.place:
        return frame.place
    sources = scan.sources_of(frame)
    is_alike = all(each.has_same_pixels for each in frame.sources)
    if is_alike and [each.shape for each in sources] == [frame.values.shape]:
        return sources[0]
    cause = "a frame has neither a position, nor one slice of its scan whose pixels it shares."
    raise InputError(drawing.path, cause, _SAVE_AGAIN)


def _corners(frame: Frame, affine: Array) -> Array:
    """Give a frame's corners as (3, 4) indices of the grid that has this affine."""
    return np.linalg.solve(affine, frame.affine @ frame.corners)[:3]


def _may_span_slices(drawing: Drawing, scan: Scan, slices: Array, step_mm: float) -> bool:
    """A SEG with coarser slices can meet every second or third of the scan's."""
    said_mm = min(filter(None, (drawing.spacing_mm, drawing.thickness_mm)), default=0)
    if said_mm < _THICK * max(step_mm, scan.thickness_mm) or 1 in np.diff(np.unique(slices)):
        return False
    return not scan.is_source_of(drawing) or _own_step(drawing) is not None


def _own_step(drawing: Drawing) -> Array | None:
    """Find the step between neighbouring frames, if three in a row and the tag agree on it."""
    places = [frame.place for frame in drawing.frames if frame.place]
    said_mm = drawing.spacing_mm or drawing.thickness_mm
    if len(places) < len(drawing.frames) or not said_mm:
        return None
    normal = np.append(np.cross(*places[0].affine[:3, :2].T), 0)
    normal /= np.linalg.norm(normal)
    heights = np.sort([normal @ place.affine[:, 2] for place in places])
    gaps = np.diff(heights)
    gaps = gaps[gaps > _SAME_PLANE * said_mm]
    is_step = np.isclose(gaps, said_mm, rtol=_SAME_PLANE)
    if not (is_step[1:] & is_step[:-1]).any():
        return None
    step: Array = normal * gaps.sum() / np.rint(gaps / gaps[is_step].mean()).sum()
    return step


def _stacked(drawing: Drawing, places: Sequence[Frame], affine: Array) -> Volume:
    """Paint the frames on a grid with these axes. An empty rim ends them as a scan would."""
    corners = np.rint(np.hstack([_corners(place, affine) for place in places])).astype(int)
    low, high = corners.min(axis=1) - 1, corners.max(axis=1) + 1
    spacing_mm = tuple(np.linalg.norm(affine[:3, :3], axis=0).tolist())
    origin = from_matvec(np.eye(3), low)
    grid = Grid(tuple((high + 1 - low).tolist()), affine @ origin, spacing_mm)
    if (volume := _painted(drawing, places, grid)) is None:
        cause = "its frames differ in the size or the placing of their pixels."
        raise InputError(drawing.path, cause, "Save the SEG on the slices of its scan.")
    return volume


def _painted(drawing: Drawing, places: Sequence[Frame], grid: Grid) -> Volume | None:
    """Paint the frames, the highest value on top. None unless each pixel is a voxel."""
    stored = np.zeros(grid.shape, np.uint8, order="F")
    for frame, place in zip(drawing.frames, places, strict=True):
        if (voxels := place.voxels_on(grid, _OFF_PIXEL)) is None:
            return None
        if frame.values.any():
            stored[voxels] = np.maximum(stored[voxels], frame.values)
    return Volume(stored, grid)
