"""SEG files as other programs write them, made by hand on a small oblique series."""

from copy import deepcopy

import numpy as np
import pydicom
from pydicom import uid
from scipy.spatial.transform import Rotation

from segrely.core.task.brats import BRATS
from segrely.prep.convert.seg_writing import seg_file
from segrely.prep.convert.segments import segments_of
from segrely.prep.convert.source_series import MaskedSeries
from tests.app.conversion.hospital import FLIP, _decimals, _image, _item

SHAPE, NAMES = (11, 9, 14), {1: "necrosis", 2: "edema", 3: "enhancing"}


def affine_of(plane="axial", spacing_mm=(0.9, 1.2, 6.5)):
    axes = {"axial": [0, 1, 2], "coronal": [0, 2, 1], "sagittal": [1, 2, 0]}[plane]
    steps = Rotation.from_euler("xz", (11, -6), degrees=True).as_matrix()[:, axes] * spacing_mm
    steps[:, 2] *= np.sign(np.linalg.det(steps))
    return np.vstack([np.column_stack([steps, (20, -31, 7)]), [0, 0, 0, 1]])


def labels_on(*slices):
    labels = np.zeros(SHAPE, np.uint8)
    labels[2:8, 3:7, slices] = np.random.RandomState(0).randint(1, 4, (6, 4, len(slices)))
    return labels


def references_to(folder):
    """For each slice of a series that `write_series` wrote, the attributes that refer to it."""
    images = sorted(map(pydicom.dcmread, folder.iterdir()), key=lambda each: each.InstanceNumber)
    own = [{"ReferencedSOPInstanceUID": each.SOPInstanceUID} for each in images]
    frames = range(1, images[0].get("NumberOfFrames", 0) + 1)
    return [own[0] | {"ReferencedFrameNumber": number} for number in frames] or own


def seg_of(labels, affine, *, kind="BINARY", sources=None, names=NAMES, shared=True, **measures):
    """Without empty frames, and with the others shuffled. `measures` are its spacing tags."""
    lps = FLIP @ affine
    spacing = np.linalg.norm(lps[:3, :2], axis=0)
    plane = {
        "PlaneOrientationSequence": _item(
            ImageOrientationPatient=_decimals((lps[:3, :2] / spacing).T.ravel())
        ),
        "PixelMeasuresSequence": _item(PixelSpacing=_decimals(spacing[::-1]), **measures),
    }
    frames = []
    for k in np.unique(labels.nonzero()[2]):
        about = {} if shared else deepcopy(plane)
        position = _decimals(lps[:3] @ [0, 0, k, 1])
        about["PlanePositionSequence"] = _item(ImagePositionPatient=position)
        if sources:
            about["DerivationImageSequence"] = _item(SourceImageSequence=_item(**sources[k]))
        if kind == "LABELMAP":
            frames.append((labels[..., k].T, about))
            continue
        for number in np.unique(labels[..., k])[1:].tolist():
            which = {"SegmentIdentificationSequence": _item(ReferencedSegmentNumber=number)}
            frames.append((number == labels[..., k].T, about | which))
    frames = [frames[n] for n in np.random.RandomState(1).permutation(len(frames))]
    pixels = np.array([each for each, _ in frames], np.uint16)
    seg = _image(pixels, uid.SegmentationStorage, Modality="SEG", SegmentationType=kind)
    if kind == "FRACTIONAL":
        seg.MaximumFractionalValue, pixels = 100, np.where(pixels, 50, 49)
    bits = np.packbits(pixels.ravel(), bitorder="little") if kind == "BINARY" else pixels
    seg.PixelData = bits.astype(np.uint8).tobytes()
    seg.BitsAllocated = seg.BitsStored = 1 if kind == "BINARY" else 8
    seg.HighBit = seg.BitsStored - 1
    seg.SharedFunctionalGroupsSequence = _item(**plane) if shared else _item()
    seg.PerFrameFunctionalGroupsSequence = [_item(**deepcopy(about))[0] for _, about in frames]
    seg.SegmentSequence = [_item(SegmentNumber=n, SegmentLabel=names[n])[0] for n in names]
    return seg


def in_study_of(seg, folder, *, refers=True):
    image = pydicom.dcmread(next(folder.iterdir()))
    for keyword in ("PatientID", "IssuerOfPatientID", "StudyInstanceUID", "FrameOfReferenceUID"):
        seg[keyword] = image[keyword]
    seg.SeriesInstanceUID = "1.2.3.4"
    if refers:
        seg.ReferencedSeriesSequence = _item(SeriesInstanceUID=image.SeriesInstanceUID)
    return seg


def exported_seg(mask, files, note, task=BRATS):
    """The one SEG here that segrely writes itself."""
    return seg_file(MaskedSeries.of(mask, files), segments_of(task, note), note)
