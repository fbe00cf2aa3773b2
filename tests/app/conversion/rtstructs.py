"""RTSTRUCT files as other programs write them. It shares no code with segrely's writer."""

import numpy as np
import pydicom
from contourpy import contour_generator
from nibabel.affines import apply_affine
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

from tests.app.conversion.hospital import FLIP

_COPIED = (
    *("SpecificCharacterSet", "PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate"),
    *("StudyInstanceUID", "StudyDate", "StudyID", "AccessionNumber", "InstitutionName"),
)


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def write_rtstruct(path, structures, images, *, algorithm="MANUAL", kind="CLOSED_PLANAR", **tags):
    """`structures` gives each name's contours, as (n, 3) in LPS. `algorithm` may go by name."""
    images = [each if isinstance(each, Dataset) else pydicom.dcmread(each) for each in images]
    first, frame = images[0], images[0].FrameOfReferenceUID
    references = [
        item(ReferencedSOPClassUID=each.SOPClassUID, ReferencedSOPInstanceUID=each.SOPInstanceUID)
        for each in images
    ]
    series = item(SeriesInstanceUID=first.SeriesInstanceUID, ContourImageSequence=references)
    study = item(
        ReferencedSOPInstanceUID=first.StudyInstanceUID, RTReferencedSeriesSequence=[series]
    )
    algorithms = algorithm if isinstance(algorithm, dict) else dict.fromkeys(structures, algorithm)
    content = item(
        **{keyword: first.get(keyword) for keyword in _COPIED if keyword in first},
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(entropy_srcs=[first.SeriesInstanceUID, path.name]),
        SeriesInstanceUID=uid.generate_uid(entropy_srcs=[path.name, first.SeriesInstanceUID]),
        Modality="RTSTRUCT",
        StructureSetLabel="Contours",
        ReferencedFrameOfReferenceSequence=[
            item(FrameOfReferenceUID=frame, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[
            item(
                ROINumber=number,
                ROIName=name,
                ReferencedFrameOfReferenceUID=frame,
                ROIGenerationAlgorithm=algorithms.get(name, ""),
            )
            for number, name in enumerate(structures, start=1)
        ],
        # In another order, since only the numbers tie the two lists.
        ROIContourSequence=[
            item(ReferencedROINumber=number, ContourSequence=[_contour(c, kind) for c in contours])
            for number, contours in enumerate(structures.values(), start=1)
        ][::-1],
        RTROIObservationsSequence=[
            item(ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType="ORGAN")
            for number in range(1, len(structures) + 1)
        ],
    )
    content.update(tags)
    content.file_meta = FileMetaDataset()
    content.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    path.parent.mkdir(parents=True, exist_ok=True)
    content.save_as(path, enforce_file_format=True)
    return content


def _contour(points, kind):
    numbers = [f"{number:.3f}" for number in np.ravel(points)]
    return item(ContourGeometricType=kind, NumberOfContourPoints=len(points), ContourData=numbers)


def outlines(mask, grid, axis=2):
    """A mask's contours in LPS, halfway between voxels. A hole is a contour of its own."""
    return [
        apply_affine(FLIP @ grid.affine, np.insert(line[:-1, ::-1] - 1, axis, index, axis=1))
        for index, plane in enumerate(np.moveaxis(mask, axis, 0))
        if plane.any()
        for line in contour_generator(z=np.pad(plane, 1).astype(float)).lines(0.5)
    ]
