"""What a mask is, and whose. It lies in the file's own header, so that every copy says it."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from isal import isal_zlib

from segrely.core.errors import InputError
from segrely.core.image import photos
from segrely.core.image.formats import is_photo
from segrely.core.image.nifti import header_texts, packed
from segrely.core.image.volume import Volume
from segrely.core.runtime.files import write_atomically
from segrely.schemas.records import FORMAT_VERSION, Record, adapter_of

# `layers` is a region with its two bounds, and holds no labels.
MaskKind = Literal["prediction", "outer", "inner", "layers", "unknown"]
BOUND_KINDS = ("outer", "inner")
RESEARCH_ONLY = "RESEARCH USE ONLY"
_TITLES: dict[MaskKind, str] = {
    "prediction": "prediction",
    "outer": "outer bound",
    "inner": "inner bound",
    "layers": "region with bounds",
    "unknown": "mask of unknown kind",
}
_MARK = "segrely mask "
_DESCRIPTION_LENGTH = 79


@dataclass(frozen=True)
class MaskNote(Record):
    """What a mask's header says of it. What is not known is empty."""

    kind: MaskKind = "unknown"
    # A name that the user gave.
    model_name: str = ""
    predictor: str = ""
    weight_hashes: tuple[str, ...] = ()
    # Of a bound: such as `90%`, or why it has no such level. And its guarantee in sentences.
    level: str = ""
    guarantee: str = ""
    # By region, what `ranges.csv` notes of this case.
    remarks: dict[str, str] = field(default_factory=dict)
    # `presumed` from a folder's name alone, or `edited` since it was written.
    standing: Literal["", "presumed", "edited"] = ""
    # Of the scans that it was predicted from, as in a manifest, and of its own voxels.
    scans_checksum: int | None = None
    checksum: int | None = None

    @property
    def title(self) -> str:
        """Its kind in words, such as `Outer bound (90%)`."""
        if self.standing:
            return f"{self.standing} {_TITLES[self.kind]}".capitalize()
        level = f" ({self.level or 'level unknown'})" if self.kind in BOUND_KINDS else ""
        return _TITLES[self.kind].capitalize() + level

    @property
    def model(self) -> str:
        """Its model in words, such as `model 1a2b3c4d`."""
        if not self.weight_hashes:
            return self.model_name or "unknown model"
        digest = hashlib.sha256(" ".join(self.weight_hashes).encode()).hexdigest()
        return self.model_name or f"model {digest[-8:]}"

    def description(self, length: int) -> str:
        """The line that viewers show, in at most `length` characters."""
        start, end = f"{self.title}, ", f", {RESEARCH_ONLY}"
        return start + self.model[: length - len(start + end)] + end

    def as_edited(self) -> Self:
        """The note for a mask that was changed, and so has lost its guarantee."""
        return replace(self, standing="edited", level="", guarantee="", remarks={})

    def is_of(self, mask: Volume) -> bool:
        """Whether the voxels are still those that it was written for."""
        return self.checksum == _checksum(mask)


def write_mask(path: Path, mask: Volume, note: MaskNote) -> None:
    """Write a mask with its note as a comment, and in short as the header's description."""
    comment = _MARK + json.dumps(replace(note, checksum=_checksum(mask)).as_document())
    description = note.description(_DESCRIPTION_LENGTH)
    if is_photo(path):
        content = photos.packed(mask, {"Description": description, "Comment": comment})
    else:
        content = packed(mask, description=description, comment=comment)
    write_atomically(path, content)


def read_note(path: Path) -> MaskNote | None:
    """Read a mask's note. An editor may keep the description alone, which then gives the kind."""
    if not path.name.lower().endswith((".nii", ".nii.gz")):
        return None
    description, extensions = header_texts(path)
    if not (found := re.search(f"{_MARK}([^\0]*)", extensions)):
        title = description.lower().partition(",")[0] * description.endswith(RESEARCH_ONLY)
        kinds = (kind for kind, words in _TITLES.items() if words in title and kind != "unknown")
        return next((MaskNote(kind, standing="edited") for kind in kinds), None)
    with suppress(ValueError):
        note: MaskNote = adapter_of(MaskNote).validate_json(found[1])
        if json.loads(found[1]).get("format_version") == FORMAT_VERSION:
            return note
    cause = "the note in its header is damaged, or of a later version of segrely."
    raise InputError(path, cause, "Upgrade segrely, or write the mask again.")


def _checksum(mask: Volume) -> int:
    """The same in any orientation of the file."""
    return int(isal_zlib.crc32(mask.reoriented("LPS").stored.astype("u1").tobytes("F")))
