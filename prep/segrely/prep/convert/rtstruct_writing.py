"""Writing a mask as a DICOM RT Structure Set that refers to its series, marked for research."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

import highdicom
from pydicom import DataElement, Dataset
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage

from segrely.core.image.volume import Array
from segrely.prep.convert.segments import LONG_STRING, SHORT_TEXT, Segment
from segrely.prep.convert.source_series import REQUIRED, MaskedSeries, new_series, reference
from segrely.prep.convert.tracing import traced
from segrely.schemas.predictions.mask_notes import RESEARCH_ONLY, MaskNote

_SERIES_NUMBER = 9901
# Some planning systems keep only this many characters of a structure's name.
_SHOWN = 16
_STARTS = {"prediction": "RESEARCH", "outer": "OUTER", "inner": "INNER"}
# Detached Study Management, by which planning systems refer to a study.
_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"


def rtstruct_file(series: MaskedSeries, segments: Sequence[Segment], note: MaskNote) -> bytes:
    """Encode a mask's segments as closed contours on its series' slices."""
    with series.referring("RTSTRUCT"):
        made = _header(series, note)
        algorithm = "SEMIAUTOMATIC" if note.standing == "edited" else "AUTOMATIC"
        made.StructureSetROISequence, made.ROIContourSequence = [], []
        made.RTROIObservationsSequence = []
        names = _names(segments, note)
        for number, (segment, name) in enumerate(zip(segments, names, strict=True), 1):
            made.StructureSetROISequence.append(
                _item(
                    ROINumber=number,
                    ReferencedFrameOfReferenceUID=series.frame_of_reference,
                    ROIName=name,
                    ROIDescription=segment.description,
                    ROIGenerationAlgorithm=algorithm,
                    ROIGenerationDescription=note.description(LONG_STRING),
                )
            )
            roi = _item(ReferencedROINumber=number, ROIDisplayColor=list(segment.colour))
            if contours := list(_contours(series, segment)):
                roi.ContourSequence = contours
            made.ROIContourSequence.append(roi)
            # Its type stays empty: only a clinician may call it a target or an organ at risk.
            observed = _item(ObservationNumber=number, ReferencedROINumber=number)
            observed.RTROIInterpretedType = observed.ROIInterpreter = ""
            made.RTROIObservationsSequence.append(observed)
        return series.encoded(made)


def _header(series: MaskedSeries, note: MaskNote) -> highdicom.SOPClass:
    first, now, line = series.images[0], datetime.now(), note.description(LONG_STRING)
    made = highdicom.SOPClass(
        study_instance_uid=first.StudyInstanceUID,
        sop_class_uid=RTStructureSetStorage,
        modality="RTSTRUCT",
        # With explicit VR, a contour could not be longer than 64 kB.
        transfer_syntax_uid=ImplicitVRLittleEndian,
        **new_series(_SERIES_NUMBER, line),
    )
    images = _item(
        SeriesInstanceUID=first.SeriesInstanceUID,
        ContourImageSequence=list(map(reference, series.images)),
    )
    study = _item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=first.StudyInstanceUID,
        RTReferencedSeriesSequence=[images],
    )
    frame = _item(FrameOfReferenceUID=series.frame_of_reference, RTReferencedStudySequence=[study])
    weights = f" SHA-256 of the weights: {' '.join(note.weight_hashes)}" * bool(note.weight_hashes)
    words = f"{RESEARCH_ONLY}, not for treatment. {note.title}, {note.model}.{weights}"
    made.update(
        _item(
            **dict.fromkeys((*REQUIRED, "OperatorsName"), ""),
            FrameOfReferenceUID=series.frame_of_reference,
            ReferencedFrameOfReferenceSequence=[frame],
            StructureSetLabel="RESEARCH ONLY",
            StructureSetName=line,
            StructureSetDescription=words[:SHORT_TEXT],
            StructureSetDate=f"{now:%Y%m%d}",
            StructureSetTime=f"{now:%H%M%S}",
            ApprovalStatus="UNAPPROVED",
        )
    )
    return made


def _names(segments: Sequence[Segment], note: MaskNote) -> list[str]:
    """Mark each name, since a structure may be copied out of its set.

    Even when cut short, no two are alike, and only a prediction starts as one.
    """

    def named(segment: Segment, number: str = "") -> str:
        start, end = _STARTS.get(note.kind, "MASK"), ""
        if segment.title != MaskNote("prediction").title:
            end = f", {'RESEARCH ' * (note.kind != 'prediction')}{segment.title}"
        return f"{start} {number}{segment.name}"[: LONG_STRING - len(end)] + end

    def are_alike(names: Sequence[str]) -> list[bool]:
        starts = [name[:_SHOWN].casefold().strip() for name in names]
        return [starts.count(start) > 1 for start in starts]

    plain = [named(each) for each in segments]
    numbered = [named(each, f"{number} ") for number, each in enumerate(segments, start=1)]
    names = [
        b if alike else a for a, b, alike in zip(plain, numbered, are_alike(plain), strict=True)
    ]
    return numbered if any(are_alike(names)) else names


def _contours(series: MaskedSeries, segment: Segment) -> Iterator[Dataset]:
    for index, (image, frame) in enumerate(series.frames):
        if series.values[index].isdisjoint(segment.values):
            continue
        source = reference(image, frame.number)
        for outline in traced(series.mask(index, segment.values)):
            points = (outline @ frame.affine[:3, :2].T + frame.affine[:3, 2]) * [-1, -1, 1]
            contour = _item(
                ContourImageSequence=[source],
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(points),
            )
            contour.add(_contour_data(points))
            yield contour


def _contour_data(points: Array) -> DataElement:
    """Give the decimals as ready bytes, which pydicom writes far faster. The VR is not stored."""
    text = "\\".join(map(repr, (points.round(4) + 0.0).ravel().tolist())).encode()
    return DataElement("ContourData", "OB", text + b" " * (len(text) % 2))


def _item(**tags: Any) -> Dataset:
    item = Dataset()
    for keyword, value in tags.items():
        setattr(item, keyword, value)
    return item
