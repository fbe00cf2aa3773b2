"""Writing a mask as a DICOM SEG that refers to its series, and says which model made it.

highdicom refuses much that scanners write: most lists of character sets, dates with dots, several
enhanced files, slices that differ in a last digit. So it is given plain stand-ins for the slices,
and the real references and the patient's attributes are put in afterwards.
"""

import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import highdicom
import numpy as np
from highdicom.color import CIELabColor
from pydicom import DataElement, Dataset, config
from pydicom.sr.coding import Code
from pydicom.tag import BaseTag, Tag
from pydicom.uid import MRImageStorage
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR, format_number_as_ds

from segrely.core import VERSION
from segrely.core.errors import InputError
from segrely.core.image.volume import Array, Volume
from segrely.core.task.brats import BRATS, CORE, ENHANCING, OEDEMA, REGION_NAMES
from segrely.prep.convert.dicom_files import attribute, frames_of, length_mm, read_header, reading
from segrely.schemas.predictions.mask_notes import BOUND_KINDS, RESEARCH_ONLY, MaskNote

# A SEG must have these, if only empty, and anonymisers remove them.
_REQUIRED = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "ReferringPhysicianName"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "PositionReferenceIndicator"),
)
_LOSSY = ("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod")
# An empty value must come first, which stands for ASCII. Some scanners leave it out.
_WITHOUT_ASCII = ("ISO 2022 IR 87", "ISO 2022 IR 159")

# The most characters of DICOM's Long String, and of its Short Text.
_LONG_STRING, _SHORT_TEXT = 64, 1024
_ALTERED = Code("49755003", "SCT", "Morphologically Abnormal Structure")
_SPATIAL = Code("309825002", "SCT", "Spatial and Relational Concept")
_NEOPLASM = Code("108369006", "SCT", "Neoplasm")
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
# By label, which is also the segment's number.
_TISSUES = {
    CORE: ("non-enhancing tumour core", _NEOPLASM),
    OEDEMA: ("oedema", Code("79654002", "SCT", "Edema")),
    ENHANCING: ("enhancing tumour", _NEOPLASM),
}
_COLOURS = {CORE: (213, 94, 0), OEDEMA: (86, 180, 233), ENHANCING: (240, 228, 66)}
# Each takes the number and the colour of its outermost tissue.
_REGIONS = {CORE: "TC", OEDEMA: "WT", ENHANCING: "ET"}
# Some viewers show a segment's type as its name. A scheme that starts with 99 is private.
_NO_TISSUE = {
    "outer": Code("OUTER", "99SEGRELY", "Outer bound of a region"),
    "inner": Code("INNER", "99SEGRELY", "Inner bound of a region"),
    "unknown": Code("UNKNOWN", "99SEGRELY", "Mask of unknown kind"),
}
_MEANINGS = {
    "prediction": "A model's prediction, which carries no guarantee.",
    "outer": "Not the tumour: a bound around the predicted region, which may be many times larger.",
    "inner": "Not the whole region: only the surest part of the predicted one.",
    "unknown": "It is not known whether this is a prediction, a bound or a person's mask.",
}
_STANDINGS = {
    "presumed": "Only the name of its folder tells that.",
    "edited": "It was changed or saved anew since the model made it, so nothing is guaranteed.",
}
_USELESS = "no useful bound"

_SERIES_NUMBER = 9900


def seg_file(mask: Volume, files: Sequence[Path], note: MaskNote) -> bytes:
    """Encode a mask that lies on the grid of the series whose `files` these are."""
    with reading(files[0]):
        images = [read_header(path) for path in files]
        frames = [frame for image in images for frame in frames_of(image)]
    voxels = [frame.voxels_on(mask.grid) for frame in frames]
    slices = [mask.stored[at] for at in voxels if at is not None]
    if len(slices) < len(frames) or sum(each.size for each in slices) != mask.stored.size:
        cause = "its series no longer has the slices that were converted."
        raise InputError(files[0], cause, "Restore the series, or run `convert` again.")
    content = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"):
            seg = _segmentation(_stand_ins(images), np.array(slices), note)
            _refer_to(seg, images)
            _copy_patient_and_study(seg, files[0])
            seg.save_as(content)
    except (AttributeError, TypeError, ValueError) as error:
        cause = f"no SEG can refer to its series ({error})."
        fix = "Use the NIfTI mask, or export the series again."
        raise InputError(files[0], cause, fix) from error
    return content.getvalue()


def name_in(label: str) -> str:
    """Strip a segment's label of the mask's title and the model's name, if `export` wrote it."""
    names = "|".join([*REGION_NAMES.values(), *(name for name, _ in _TISSUES.values())])
    return re.sub(rf"^.*?: ({names}) \[.*\]$", r"\1", label)


def _segmentation(images: Sequence[Dataset], slices: Array, note: MaskNote) -> highdicom.SOPClass:
    # A bound is of a region, so its segments overlap.
    is_bound = note.kind in BOUND_KINDS
    segments = [BRATS.region_labels[r] if is_bound else (label,) for label, r in _REGIONS.items()]
    return highdicom.seg.Segmentation(
        images,
        np.stack([np.isin(slices, labels) for labels in segments], axis=-1),
        "BINARY",
        list(_segment_descriptions(note)),
        series_instance_uid=highdicom.UID(),
        series_number=_SERIES_NUMBER,
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer="segrely",
        manufacturer_model_name="segrely export",
        software_versions=VERSION,
        device_serial_number="none",
        content_label="RESEARCH_ONLY",
        content_creator_name="segrely^",
        content_description=note.description(_LONG_STRING),
        series_description=note.description(_LONG_STRING),
        # Some readers take the slices that are there for the whole grid.
        omit_empty_frames=False,
    )


def _segment_descriptions(note: MaskNote) -> Iterator[highdicom.seg.SegmentDescription]:
    facts = {"mask": note.title, "predictor": note.predictor}
    facts["weights_sha256"] = " ".join(note.weight_hashes)
    algorithm = highdicom.AlgorithmIdentificationSequence(
        f"{note.title}, {note.model}"[:_LONG_STRING],
        _ARTIFICIAL_INTELLIGENCE,
        VERSION,
        "segrely",
        {name: fact for name, fact in facts.items() if fact},
    )
    for number, region in _REGIONS.items():
        name, tissue = _TISSUES[number]
        own, remark = note, ""
        if note.kind in BOUND_KINDS:
            name, remark = REGION_NAMES[region], note.remarks.get(region, "")
            if _USELESS in remark and f"{note.kind} mask" in remark:
                own = replace(note, level=_USELESS)
        start = f"{own.title}: {name}"
        segment = highdicom.seg.SegmentDescription(
            number,
            f"{start} [{note.model[: _LONG_STRING - len(start) - 3]}]",
            _SPATIAL if note.kind in _NO_TISSUE else _ALTERED,
            _NO_TISSUE.get(note.kind, tissue),
            "SEMIAUTOMATIC" if note.standing == "edited" else "AUTOMATIC",
            algorithm,
            display_color=CIELabColor.from_rgb(*_COLOURS[number]),
        )
        segment.SegmentDescription = _in_words(note, start, remark)
        yield segment


def _in_words(note: MaskNote, start: str, remark: str) -> str:
    is_unsaid = note.kind in BOUND_KINDS and not note.level and note.standing != "edited"
    sentences = [
        f"{start}, {note.model}{f' ({note.predictor})' if note.predictor else ''}.",
        _MEANINGS[note.kind],
        _STANDINGS.get(note.standing),
        "Its guarantee is not known." if is_unsaid else "",
        remark and f"For this case: {remark}.",
        note.guarantee,
        f"{RESEARCH_ONLY}, not for diagnosis.",
    ]
    return " ".join(filter(None, sentences))[:_SHORT_TEXT]


def _stand_ins(images: Sequence[Dataset]) -> list[Dataset]:
    """Make a classic image for each slice, whose UID ends in its index."""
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


def _refer_to(seg: Dataset, images: Sequence[Dataset]) -> None:
    """Refer to the real images in place of their stand-ins."""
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


def _copy_patient_and_study(seg: highdicom.SOPClass, path: Path) -> None:
    """Copy them byte for byte and under the image's character set, as an archive matches them."""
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
    """Copy an element as it is stored. Reading one decodes it, so `dataset` must be fresh."""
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
