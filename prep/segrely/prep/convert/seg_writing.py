"""Writing a mask as a DICOM SEG that refers to its series, and says which model made it.

highdicom refuses much that scanners write: most lists of character sets, dates with dots, several
enhanced files, slices that differ in a last digit. It also holds every segment as a whole volume.
So it is given stand-ins of one pixel for the slices, and the real references, the pixels and the
patient's attributes are put in afterwards.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

import highdicom
import numpy as np
from highdicom.color import CIELabColor
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import MRImageStorage
from pydicom.valuerep import format_number_as_ds

from segrely.core import VERSION
from segrely.prep.convert.dicom_files import attribute, length_mm
from segrely.prep.convert.segments import LONG_STRING, Segment
from segrely.prep.convert.source_series import REQUIRED, MaskedSeries, new_series, reference
from segrely.schemas.predictions.mask_notes import MaskNote

_LOSSY = ("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod")
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
_OWN_LABEL = (
    r"(?i)^(?:edited |presumed )?(?:prediction|(?:outer|inner) bound|mask of unknown kind)"
    r"(?: \(.*?\))?: (.*) \[.*\]$"
)
_SERIES_NUMBER = 9900
# Some readers take the frames that are there for the whole grid, so this many segments get every
# slice. The others' empty frames would make a CT's file hundreds of megabytes.
_WHOLE_SEGMENTS = 3


def seg_file(series: MaskedSeries, segments: Sequence[Segment], note: MaskNote) -> bytes:
    """Encode a mask's segments as a binary SEG."""
    is_written = np.array([[bool(own & {*s.values}) for s in segments] for own in series.values])
    is_written[:, :_WHOLE_SEGMENTS] = True
    with series.referring("SEG"):
        seg = highdicom.seg.Segmentation(
            _stand_ins(series),
            is_written[:, None, None, :],
            "BINARY",
            list(_segment_descriptions(segments, note)),
            content_label="RESEARCH_ONLY",
            content_creator_name="segrely^",
            content_description=note.description(LONG_STRING),
            omit_empty_frames=True,
            **new_series(_SERIES_NUMBER, note.description(LONG_STRING)),
        )
        _fill(seg, series, segments)
        return series.encoded(seg, _LOSSY if series.images[0].get(_LOSSY[0]) == "01" else ())


def name_in(label: str) -> str:
    """Strip a segment's label of the mask's title and the model's name, if `export` wrote it."""
    return re.sub(_OWN_LABEL, r"\1", label)


def _segment_descriptions(
    segments: Sequence[Segment], note: MaskNote
) -> Iterator[highdicom.seg.SegmentDescription]:
    facts = {"mask": note.title, "predictor": note.predictor}
    facts["weights_sha256"] = " ".join(note.weight_hashes)
    algorithm = highdicom.AlgorithmIdentificationSequence(
        f"{note.title}, {note.model}"[:LONG_STRING],
        _ARTIFICIAL_INTELLIGENCE,
        VERSION,
        "segrely",
        {name: fact for name, fact in facts.items() if fact},
    )
    for number, segment in enumerate(segments, start=1):
        start = f"{segment.title}: {segment.name}"[: LONG_STRING - 3]
        described = highdicom.seg.SegmentDescription(
            number,
            f"{start} [{note.model[: LONG_STRING - len(start) - 3]}]",
            segment.category,
            segment.kind,
            "SEMIAUTOMATIC" if note.standing == "edited" else "AUTOMATIC",
            algorithm,
            display_color=CIELabColor.from_rgb(*segment.colour),
        )
        described.SegmentDescription = segment.description
        yield described


def _stand_ins(series: MaskedSeries) -> list[Dataset]:
    """Make a classic image of one pixel for each slice, whose UID ends in its index."""
    first, frames = series.images[0], [frame for _, frame in series.frames]
    normal = np.cross(*frames[0].affine[:3, :2].T)
    heights = [normal @ frame.affine[:3, 2] / np.linalg.norm(normal) for frame in frames]
    # The series' own tag may be wrong, and other readers size the voxels by the SEG's.
    step_mm = round(float(np.ptp(heights)) / (len(frames) - 1), 6)
    shared = dict.fromkeys(REQUIRED, "") | {
        "SOPClassUID": MRImageStorage,
        "Modality": "MR",
        "StudyInstanceUID": first.StudyInstanceUID,
        "SeriesInstanceUID": first.SeriesInstanceUID,
        "FrameOfReferenceUID": series.frame_of_reference,
        "Rows": 1,
        "Columns": 1,
        "ImageOrientationPatient": _decimals(attribute(first, "ImageOrientationPatient")),
        "PixelSpacing": _decimals(attribute(first, "PixelSpacing")),
        "SliceThickness": format_number_as_ds(length_mm(first, "SliceThickness") or step_mm),
        "SpacingBetweenSlices": format_number_as_ds(step_mm),
    }
    found = [Dataset() for _ in frames]
    for index, (image, frame) in enumerate(zip(found, frames, strict=True)):
        for keyword, value in shared.items():
            setattr(image, keyword, value)
        image.SOPInstanceUID = f"2.25.{index}"
        image.ImagePositionPatient = _decimals(frame.affine[:3, 2] * [-1, -1, 1])
    return found


def _fill(seg: Dataset, series: MaskedSeries, segments: Sequence[Segment]) -> None:
    """Put in the real pixels, and refer to the real images in place of their stand-ins."""
    frames = seg.PerFrameFunctionalGroupsSequence
    sources = [each.DerivationImageSequence[0].SourceImageSequence[0] for each in frames]
    # The frames of one slice share an item, so all are read before any is changed.
    indices = [int(each.ReferencedSOPInstanceUID.rpartition(".")[2]) for each in sources]
    packed, left = [], np.empty(0, bool)
    for at, (source, index) in enumerate(zip(sources, indices, strict=True)):
        image, frame = series.frames[index]
        source.update(reference(image, frame.number))
        segment = segments[attribute(seg, "ReferencedSegmentNumber", at) - 1]
        # A frame need not end with a whole byte.
        bits = np.append(left, series.mask(index, segment.values))
        whole, left = np.split(bits, [len(bits) // 8 * 8])
        packed.append(np.packbits(whole, bitorder="little").tobytes())
    pixels = b"".join([*packed, np.packbits(left, bitorder="little").tobytes()])
    seg.PixelData = pixels + bytes(len(pixels) % 2)
    seg.Rows, seg.Columns = series.slices[0].shape
    held = [
        value for value in frozenset().union(*series.values) for s in segments if value in s.values
    ]
    seg.SegmentsOverlap = "YES" if len(held) > len(set(held)) else "NO"
    seg.SourceImageSequence = list(map(reference, series.images))
    seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence = list(map(reference, series.images))


def _decimals(numbers: Iterable[float]) -> list[str]:
    """Scanners also write more than the 16 characters that DICOM allows."""
    return [format_number_as_ds(float(number)) for number in numbers]
