"""Tying a new SEG to its series and its patient.

highdicom refuses much that scanners write: most lists of character sets, dates with dots, several
enhanced files, slices that differ in a last digit. So it is given plain stand-ins for the slices,
and the real references and the patient's attributes are put in afterwards.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

import highdicom
import numpy as np
from pydicom import DataElement, Dataset, config
from pydicom.tag import BaseTag, Tag
from pydicom.uid import MRImageStorage
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR, format_number_as_ds

from segrely.prep.convert.dicom_files import attribute, frames_of, length_mm, read_header

# A SEG must have these, if only empty, and anonymisers remove them.
_REQUIRED = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "ReferringPhysicianName"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "PositionReferenceIndicator"),
)
_LOSSY = ("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod")
# An empty value must come first, which stands for ASCII. Some scanners leave it out.
_WITHOUT_ASCII = ("ISO 2022 IR 87", "ISO 2022 IR 159")


def stand_ins(images: Sequence[Dataset]) -> list[Dataset]:
    """A classic image for each slice, whose UID ends in its index."""
    first, frames = images[0], [frame for image in images for frame in frames_of(image)]
    normal = np.cross(*frames[0].affine[:3, :2].T)
    heights = [normal @ frame.affine[:3, 2] / np.linalg.norm(normal) for frame in frames]
    # The series' own tag may be wrong, and other readers size the voxels by the SEG's.
    step_mm = round(float(np.ptp(heights)) / (len(frames) - 1), 6)
    shared = dict.fromkeys(_REQUIRED, "") | {
        "SOPClassUID": MRImageStorage,
        "Modality": "MR",
        "StudyInstanceUID": first.StudyInstanceUID,
        "SeriesInstanceUID": first.SeriesInstanceUID,
        "FrameOfReferenceUID": first.get("FrameOfReferenceUID") or highdicom.UID(),
        "Rows": first.Rows,
        "Columns": first.Columns,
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


def refer_to(seg: Dataset, images: Sequence[Dataset]) -> None:
    """In place of their `stand_ins`."""
    slices = [(image, frame.number) for image in images for frame in frames_of(image)]
    frames = seg.PerFrameFunctionalGroupsSequence
    sources = [each.DerivationImageSequence[0].SourceImageSequence[0] for each in frames]
    # The frames of one slice share an item, so all are read before any is changed.
    indices = [int(each.ReferencedSOPInstanceUID.rpartition(".")[2]) for each in sources]
    for source, index in zip(sources, indices, strict=True):
        image, number = slices[index]
        source.update(_reference(image))
        if number:
            source.ReferencedFrameNumber = number
    seg.SourceImageSequence = list(map(_reference, images))
    seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence = list(map(_reference, images))


def copy_patient_and_study(seg: highdicom.SOPClass, path: Path) -> None:
    """Byte for byte and under the image's character set, since an archive matches them so."""
    own, decoded, image = set(seg.keys()), read_header(path), read_header(path)
    # Its class tells highdicom which attributes those are, and may be a private one.
    decoded.SOPClassUID = MRImageStorage
    seg.copy_patient_and_study_information(decoded)
    lossy = _LOSSY if image.get(_LOSSY[0]) == "01" else ()
    for tag in seg.keys() - own | set(map(Tag, ("SpecificCharacterSet", *_REQUIRED, *lossy))):
        if tag in image:
            seg.add(_undecoded(image, tag))
    sets = np.ravel(seg.get("SpecificCharacterSet") or "").tolist()
    if sets[0] in _WITHOUT_ASCII:
        seg.SpecificCharacterSet = ["", *sets]


def _undecoded(dataset: Dataset, tag: BaseTag) -> DataElement:
    """Reading an element decodes it, so `dataset` must be fresh."""
    stored, element = dataset.get_item(tag).value, dataset[tag]
    if element.VR == "SQ":
        items = [
            Dataset({t: _undecoded(item, t) for t in list(item.keys()) if not t.is_private})
            for item in element.value
        ]
        return DataElement(tag, "SQ", items)
    if element.VR in CUSTOMIZABLE_CHARSET_VR:
        return DataElement(tag, element.VR, stored, validation_mode=config.IGNORE)
    return element


def _reference(image: Dataset) -> Dataset:
    item = Dataset()
    item.ReferencedSOPClassUID = image.SOPClassUID
    item.ReferencedSOPInstanceUID = image.SOPInstanceUID
    return item


def _decimals(numbers: Iterable[float]) -> list[str]:
    """Scanners also write more than the 16 characters that DICOM allows."""
    return [format_number_as_ds(float(number)) for number in numbers]
