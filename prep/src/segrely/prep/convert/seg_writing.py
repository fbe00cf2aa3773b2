"""A mask as a DICOM SEG that refers to the slices of its series."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import highdicom
import numpy as np
import pydicom

from segrely.core.errors import InputError
from segrely.core.image.volume import Array, Volume
from segrely.core.version import VERSION
from segrely.prep.convert.dicom_files import frames_of, read_header, reading
from segrely.prep.convert.seg_sources import copy_patient_and_study, refer_to, stand_ins
from segrely.prep.convert.segments import LONG_STRING, segment_descriptions, segment_labels
from segrely.schemas.mask_notes import MaskNote

_SERIES_NUMBER = 9900
_UNKNOWN = MaskNote()


def seg_file(mask: Volume, files: Sequence[Path], note: MaskNote = _UNKNOWN) -> bytes:
    """`mask` lies on the grid of the series whose `files` these are."""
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
            seg = _segmentation(stand_ins(images), np.array(slices), note)
            refer_to(seg, images)
            copy_patient_and_study(seg, files[0])
            seg.save_as(content)
    except (AttributeError, TypeError, ValueError) as error:
        cause = f"no SEG can refer to its series ({error})."
        raise InputError(
            files[0], cause, "Use the NIfTI mask, or export the series again."
        ) from error
    return content.getvalue()


def _segmentation(
    images: Sequence[pydicom.Dataset], slices: Array, note: MaskNote
) -> highdicom.seg.Segmentation:
    return highdicom.seg.Segmentation(
        images,
        np.stack([np.isin(slices, labels) for labels in segment_labels(note)], axis=-1),
        "BINARY",
        list(segment_descriptions(note)),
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
        content_description=note.description(LONG_STRING),
        series_description=note.description(LONG_STRING),
        # Some readers take the slices that are there for the whole grid.
        omit_empty_frames=False,
    )
