"""A hospital's export, made from a case that is aligned: its scans moved, sliced and tagged.

It shares no code with segrely's own resampling or DICOM geometry.
"""

import json
import zlib
from collections import defaultdict
from dataclasses import dataclass, field

import nibabel as nib
import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from scipy import ndimage
from scipy.spatial.transform import Rotation

from segrely.prep.phantoms import make_phantom
from segrely.schemas.tables import read_table, write_table

CHANNELS = ("t1n", "t1c", "t2w", "t2f")
MARKER, MARKED_DATE, MARKED_UID = "ZQXMARKER", "19310203", "1.2.826.0.1.7070707"
FLIP = np.diag([-1.0, -1.0, 1.0, 1.0])
TAGS = {
    "t1n": {"SeriesDescription": "AX T1", "EchoTime": 10, "RepetitionTime": 600},
    "t1c": {"SeriesDescription": "AX T1 post", "EchoTime": 10, "RepetitionTime": 600},
    "t2w": {"SeriesDescription": "AX T2", "EchoTime": 90, "RepetitionTime": 4000},
    "t2f": {
        "SeriesDescription": "",
        "EchoTime": 120,
        "RepetitionTime": 9000,
        "InversionTime": 2500,
    },
}
# Degrees about, and millimetres along, the three axes.
MOVEMENTS = {
    "t1c": ((12, -4, 7), (15, -22, 30)),
    "t1n": ((9, 2, -2), (12, -18, 33)),
    "t2w": ((15, -7, 12), (22, -30, 19)),
    "t2f": ((5, -2, 3), (6, -12, 40)),
}
_MARKED_TEXTS = (
    *("PatientName", "OtherPatientNames", "PatientAddress", "PatientMotherBirthName"),
    *("PatientComments", "IssuerOfPatientID", "AccessionNumber", "StudyID", "StudyDescription"),
    *("InstitutionName", "InstitutionAddress", "InstitutionalDepartmentName", "StationName"),
    *("ReferringPhysicianName", "PerformingPhysicianName", "OperatorsName", "ImageComments"),
    *("DeviceSerialNumber", "ProtocolName", "PatientTelephoneNumbers", "AdditionalPatientHistory"),
)
_CLASSES = defaultdict(
    lambda: uid.MRImageStorage, CT=uid.CTImageStorage, PT=uid.PositronEmissionTomographyImageStorage
)
_MARKED_DATES = ("PatientBirthDate", "StudyDate", "SeriesDate", "AcquisitionDate", "ContentDate")


@dataclass
class Head:
    """Aligned arrays by channel, with `seg` and `brain`."""

    arrays: dict
    affine: np.ndarray
    centre: np.ndarray = field(init=False)

    def __post_init__(self):
        self.centre = self.points().mean(axis=1)[:3]

    def points(self):
        voxels = np.argwhere(self.arrays["brain"])[::37].T
        return self.affine @ np.vstack([voxels, np.ones(voxels.shape[1])])

    def movement(self, channel):
        """From a point of the aligned head to where the scanner saw it."""
        degrees, offset_mm = MOVEMENTS[channel]
        movement = np.eye(4)
        movement[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
        movement[:3, 3] = offset_mm - movement[:3, :3] @ self.centre
        return movement

    def native(self, channel, spacing_mm, of=None, plane="axial"):
        """The array `of`, averaged through the channel's slices, and its affine."""
        axes = {"axial": [0, 1, 2], "coronal": [0, 2, 1], "sagittal": [1, 2, 0]}[plane]
        shape = np.ceil(np.array([200.0, 230.0, 180.0])[axes] / spacing_mm).astype(int)
        tilt = Rotation.from_euler("xz", (8, 3), degrees=True).as_matrix()
        steps = tilt @ FLIP[:3, :3][:, axes] * spacing_mm
        steps[:, 2] *= np.sign(np.linalg.det(steps))
        affine = np.eye(4)
        affine[:3] = np.column_stack([steps, MOVEMENTS[channel][1] - steps @ (shape - 1) / 2])
        to_source = np.linalg.inv(self.movement(channel) @ self.affine) @ affine
        source = self.arrays[of or channel]

        def sampled(depth, order):
            matrix = to_source.copy()
            matrix[:, 3] += depth * matrix[:, 2]
            return ndimage.affine_transform(source, matrix, output_shape=tuple(shape), order=order)

        if of:
            return sampled(0, order=0).astype(np.uint8), affine
        return np.mean([sampled(d, order=1) for d in (-1 / 3, 0, 1 / 3)], axis=0), affine

    def save_atlas(self, path, channel="t1n"):
        nib.save(nib.Nifti1Image(self.arrays[channel] * self.arrays["brain"], self.affine), path)
        return path


def phantom_head(index=0, spacing_mm=4.0):
    """With a skull and a scalp."""
    phantom = make_phantom(3, index, spacing_mm=spacing_mm)
    margin = round(20 / spacing_mm)
    brain = np.pad(phantom.scans[0].stored > 0, margin)
    depth_mm = ndimage.distance_transform_edt(~brain) * spacing_mm
    layers = np.interp(depth_mm, [0, 2, 7, 9, 13, 16], [0, 0.15, 0.15, 1.5, 1.5, 0])
    arrays = {"brain": brain.astype(np.uint8), "seg": np.pad(phantom.reference.stored, margin)}
    for channel, scan in zip(CHANNELS, phantom.scans, strict=True):
        values = np.pad(scan.values(), margin)
        arrays[channel] = (values + layers * np.median(values[brain])).astype(np.float32)
    return Head(arrays, phantom.reference.grid.affine)


def write_study(folder, head, spacing_mm=(4, 4, 6), *, forms=None, planes=None, **tags):
    """Four series, in folders named after their channels."""
    for number, channel in enumerate(CHANNELS, start=1):
        values, affine = head.native(
            channel, spacing_mm, plane=(planes or {}).get(channel, "axial")
        )
        form = (forms or {}).get(channel, "classic")
        own = {"SeriesNumber": number, **TAGS[channel], **tags}
        write_series(folder / channel, values, affine, form=form, **own)
    return folder


def write_series(folder, values, affine, *, form="classic", patient="A", study=1, **tags):
    """`form` is classic, enhanced, rle or jpeg-ls. Every identifying tag holds a marker."""
    folder.mkdir(parents=True, exist_ok=True)
    study_uid = f"{MARKED_UID}.{zlib.crc32(patient.encode())}.{study}"
    series_uid = f"{study_uid}.{tags.get('SeriesNumber', 1)}"
    lps = FLIP @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    frames = np.rint(values).clip(0, 4095).astype(np.uint16).T
    geometry = {
        "ImageOrientationPatient": _decimals((lps[:3, :2] / spacing[:2]).T.ravel()),
        "PixelSpacing": _decimals(spacing[1::-1]),
        "SliceThickness": _decimals(spacing[2:])[0],
    }
    positions = [_decimals(lps[:3] @ [0, 0, k, 1]) for k in range(len(frames))]
    tags = {
        **dict.fromkeys(_MARKED_TEXTS, MARKER),
        **dict.fromkeys(_MARKED_DATES, MARKED_DATE),
        "PatientID": f"{MARKER}-{patient}",
        "StudyInstanceUID": study_uid,
        "SeriesInstanceUID": series_uid,
        "FrameOfReferenceUID": f"{study_uid}.0",
        "Modality": "MR",
        "ImageType": ["ORIGINAL", "PRIMARY", "M", "NONE"],
        "Manufacturer": "SIEMENS",
        "MagneticFieldStrength": 2.89,
        **tags,
        "SeriesDescription": f"{tags.get('SeriesDescription', '')} {MARKER}",
    }
    if form == "enhanced":
        images = [_enhanced(frames, positions, geometry, tags)]
    else:
        images = [
            _image(frame, _CLASSES[tags["Modality"]], ImagePositionPatient=at, **geometry, **tags)
            for frame, at in zip(frames, positions, strict=True)
        ]
    for number, image in enumerate(images, start=1):
        image.InstanceNumber, image.SOPInstanceUID = number, f"{series_uid}.{number}"
        if syntax := {"rle": uid.RLELossless, "jpeg-ls": uid.JPEGLSLossless}.get(form):
            image.compress(syntax, generate_instance_uid=False)
        # The names tell nothing of the slices' order.
        name = f"IM{zlib.crc32(image.SOPInstanceUID.encode())}"
        image.save_as(folder / name, enforce_file_format=True)
    return folder


def _decimals(numbers):
    return [f"{number:.6f}" for number in numbers]


def _item(**tags):
    item = Dataset()
    for keyword, value in tags.items():
        setattr(item, keyword, value)
    return [item]


def _image(pixels, kind, **tags):
    (image,) = _item(SOPClassUID=kind, **tags)
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    image.set_pixel_data(np.ascontiguousarray(pixels), "MONOCHROME2", 16)
    return image


def _enhanced(frames, positions, geometry, tags):
    echo, repetition = tags.pop("EchoTime"), tags.pop("RepetitionTime")
    inversion = tags.pop("InversionTime", None)
    (shared,) = groups = _item(
        PlaneOrientationSequence=_item(
            ImageOrientationPatient=geometry.pop("ImageOrientationPatient")
        ),
        PixelMeasuresSequence=_item(**geometry),
        MRTimingAndRelatedParametersSequence=_item(RepetitionTime=repetition),
    )
    if inversion:
        shared.MRModifierSequence = _item(InversionRecovery="YES", InversionTimes=inversion)
    each = [
        _item(
            FrameContentSequence=_item(
                StackID="1", InStackPositionNumber=n, DimensionIndexValues=n
            ),
            PlanePositionSequence=_item(ImagePositionPatient=at),
            MREchoSequence=_item(EffectiveEchoTime=echo),
        )[0]
        for n, at in enumerate(positions, start=1)
    ]
    tags |= {"SharedFunctionalGroupsSequence": groups, "PerFrameFunctionalGroupsSequence": each}
    return _image(frames, uid.EnhancedMRImageStorage, **tags)


def save_native(path, values, affine):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(values, affine), path)
    return path


def seg_labels(path, shape, affine):
    """A SEG's segment numbers on a grid, from its bits and its own positions alone."""
    seg = pydicom.dcmread(path)
    count = seg.NumberOfFrames * seg.Rows * seg.Columns
    bits = np.unpackbits(np.frombuffer(seg.PixelData, np.uint8), count=count, bitorder="little")
    shared, labels = seg.SharedFunctionalGroupsSequence[0], np.zeros(shape, np.uint8)
    across, down = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    down_mm, across_mm = shared.PixelMeasuresSequence[0].PixelSpacing
    frames = bits.reshape(-1, seg.Rows, seg.Columns)
    for frame, about in zip(frames, seg.PerFrameFunctionalGroupsSequence, strict=True):
        offsets = np.argwhere(frame) @ np.array([down * down_mm, across * across_mm])
        points = offsets + np.array(about.PlanePositionSequence[0].ImagePositionPatient, float)
        voxels = nib.affines.apply_affine(np.linalg.inv(FLIP @ affine), points)
        assert np.allclose(voxels, voxels.round(), atol=0.02)
        number = about.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        labels[tuple(voxels.round().astype(int).T)] = number
    return labels


def errors_mm(case, head, relative_to=None, summary=np.max):
    """By channel, the farthest that a point of the brain is from where it should be."""
    scans = json.loads((case / "conversion.json").read_text())["scans"]
    back = {c: np.linalg.inv(head.movement(c)) @ scans[c]["to_native"] for c in CHANNELS}
    truth = back[relative_to] if relative_to else np.eye(4)
    points = np.linalg.inv(truth) @ head.points()
    return {c: summary(np.linalg.norm((back[c] - truth) @ points, axis=0)) for c in CHANNELS}


def marked_files(folder):
    """Those that hold a marker, packed or not."""
    markers = [text.encode() for text in (MARKER, MARKER.lower(), MARKED_DATE, MARKED_UID)]
    found = []
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        content = path.read_bytes()
        content = zlib.decompress(content, 31) if path.suffix == ".gz" else content
        if any(marker in content + str(path).encode() for marker in markers):
            found.append(path.relative_to(folder).as_posix())
    return found


def edit_table(path, change):
    rows = read_table(path, ["series"])
    for row in rows:
        row.update(change(row) or {})
    write_table(path, list(rows[0]), rows)


def dice(first, second):
    return 2 * np.sum(first & second) / (np.sum(first) + np.sum(second))
