"""What a SEG and an RTSTRUCT take from the series that they refer to: slices and the patient."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import highdicom
import numpy as np
from anyascii import anyascii
from pydicom import DataElement, Dataset, config
from pydicom.charset import python_encoding
from pydicom.tag import BaseTag, Tag
from pydicom.uid import MRImageStorage
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR, MAX_VALUE_LEN

from segrely.core import VERSION
from segrely.core.errors import InputError
from segrely.core.image.volume import Array, Mask, Volume
from segrely.prep.convert.dicom_files import Frame, frames_of, read_header, reading
from segrely.prep.convert.rtstruct_reading import OWN_MANUFACTURER

# Both must have these, if only empty, and anonymisers remove them.
REQUIRED = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "ReferringPhysicianName"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "PositionReferenceIndicator"),
)
# An empty value must come first, which stands for ASCII. Some scanners leave it out.
_WITHOUT_ASCII = ("ISO 2022 IR 87", "ISO 2022 IR 159")
_UTF_8 = "ISO_IR 192"


@dataclass(frozen=True, eq=False)
class MaskedSeries:
    """A series' headers, and a mask cut into its slices."""

    first_file: Path
    images: Sequence[Dataset]
    # Each slice, with the image that holds it.
    frames: Sequence[tuple[Dataset, Frame]]
    # The mask on each, as (row, column), and the values that occur in it.
    slices: Sequence[Array]
    values: Sequence[frozenset[int]]
    frame_of_reference: str

    @classmethod
    def of(cls, mask: Volume, files: Sequence[Path]) -> Self:
        """Cut a mask that lies on the grid of the series whose `files` these are."""
        with reading(files[0]):
            images = [read_header(path) for path in files]
            frames = [(image, frame) for image in images for frame in frames_of(image)]
            uid = images[0].get("FrameOfReferenceUID") or highdicom.UID()
        voxels = (frame.voxels_on(mask.grid) for _, frame in frames)
        slices = [mask.stored[at] for at in voxels if at is not None]
        if len(slices) < len(frames) or sum(each.size for each in slices) != mask.stored.size:
            cause = "its series no longer has the slices that were converted."
            raise InputError(files[0], cause, "Restore the series, or run `convert` again.")
        values = [frozenset(np.unique(each[each > 0]).tolist()) for each in slices]
        return cls(files[0], images, frames, slices, values, uid)

    def mask(self, index: int, values: Sequence[int]) -> Mask:
        """Mark the pixels of a slice that have any of these values."""
        found = np.zeros(self.slices[index].shape, bool)
        for value in self.values[index].intersection(values):
            found |= self.slices[index] == value
        return found

    @contextmanager
    def referring(self, kind: str) -> Iterator[None]:
        """Turn what the libraries refuse in the series' headers into our error."""
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except (AttributeError, TypeError, ValueError) as error:
            cause = f"no {kind} can refer to its series ({error})."
            fix = "Use the NIfTI mask, or export the series again."
            raise InputError(self.first_file, cause, fix) from error

    def encoded(self, made: highdicom.SOPClass, also: Sequence[str] = ()) -> bytes:
        """Give it the patient's and the study's attributes and those in `also`, and encode it.

        They are copied byte for byte under the image's character set, as an archive matches them.
        """
        own, texts = set(made.keys()), _beyond_ascii(made)
        decoded, image = read_header(self.first_file), read_header(self.first_file)
        # Its class tells highdicom which attributes those are, and may be a private one.
        decoded.SOPClassUID = MRImageStorage
        made.copy_patient_and_study_information(decoded)
        copied = Dataset()
        for tag in made.keys() - own | set(map(Tag, ("SpecificCharacterSet", *REQUIRED, *also))):
            if tag in image:
                copied.add(_undecoded(image, tag))
        made.update(copied)
        sets = np.ravel(made.get("SpecificCharacterSet") or "").tolist()
        if sets[0] in _WITHOUT_ASCII:
            made.SpecificCharacterSet = ["", *sets]
        if not all(_can_hold(sets, each.value) for each in texts):
            if not _beyond_ascii(copied):
                made.SpecificCharacterSet = _UTF_8
            else:
                for each in texts:
                    each.value = anyascii(each.value)[: MAX_VALUE_LEN.get(each.VR)]
        content = io.BytesIO()
        made.save_as(content)
        return content.getvalue()


def new_series(number: int, description: str) -> dict[str, Any]:
    """Give highdicom's arguments for the one file of a new series that segrely made."""
    return {
        "series_instance_uid": highdicom.UID(),
        "series_number": number,
        "series_description": description,
        "sop_instance_uid": highdicom.UID(),
        "instance_number": 1,
        "manufacturer": OWN_MANUFACTURER,
        "manufacturer_model_name": "segrely export",
        "software_versions": VERSION,
        "device_serial_number": "none",
    }


def reference(image: Dataset, frame_number: int | None = None) -> Dataset:
    """Make the item that refers to an image, or to one frame of an enhanced one."""
    item = Dataset()
    item.ReferencedSOPClassUID = image.SOPClassUID
    item.ReferencedSOPInstanceUID = image.SOPInstanceUID
    if frame_number:
        item.ReferencedFrameNumber = frame_number
    return item


def _beyond_ascii(dataset: Dataset) -> list[DataElement]:
    """List the texts whose meaning depends on the character set."""
    texts = (each for each in dataset.iterall() if each.VR in CUSTOMIZABLE_CHARSET_VR and each.VM)
    return [e for e in texts if not all(map(_is_ascii, e.value if e.VM > 1 else [e.value]))]


def _is_ascii(value: object) -> bool:
    stored = getattr(value, "original_string", None) or value
    text = stored.decode("latin-1") if isinstance(stored, bytes) else str(stored)
    # An escape starts another set.
    return text.isascii() and "\x1b" not in text


def _can_hold(sets: Sequence[str], text: str) -> bool:
    """Only plain sets are tried. Python's codec for IR 13 knows more than DICOM allows."""
    if len(sets) == 1 and sets[0].startswith(("ISO_IR 1", "GB")) and sets[0] != "ISO_IR 13":
        with suppress(KeyError, UnicodeError):
            return bool(text.encode(python_encoding[sets[0]]))
    return False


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
