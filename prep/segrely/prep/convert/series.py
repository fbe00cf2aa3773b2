"""One series of a hospital's export, as its headers describe it."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

# Beside DICOM's own modalities: a mask in an image file, such as NIfTI.
MR, SEG, RTSTRUCT, LABEL_IMAGE = "MR", "SEG", "RTSTRUCT", "labels"
CODE = r"s[0-9a-f]{12}"

_MAKERS = {
    "Siemens": r"siemens",
    "GE": r"^ge\b|^gems|general electric",
    "Philips": r"philips",
    "Canon": r"canon|toshiba",
    "Fujifilm": r"fuji|hitachi",
    "United Imaging": r"^uih|united.?imaging",
}
_WORDS_OF_MAKERS = (
    r"(?i)\b(aspect|bruker|esaote|fonar|hyperfine|marconi|neusoft|picker|shimadzu|synaptive|viewray"
    r"|biospin|imaging|medical|mri|systems|co|corp|corporation|gmbh|inc|ltd)\b"
)


@dataclass(frozen=True, slots=True)
class Identity:
    """Text that may name a patient. It goes into the key, and nowhere else."""

    patient_id: str = ""
    issuer: str = ""
    patient_name: str = ""
    birth_date: str = ""
    study_date: str = ""
    accession: str = ""
    study_uid: str = ""
    series_uid: str = ""
    description: str = ""

    @property
    def person(self) -> tuple[str, str]:
        """The name without its punctuation, and the date of birth."""
        return re.sub(r"\W", "", self.patient_name.lower()), self.birth_date

    def is_other_person(self, other: "Identity") -> bool:
        """Whether both the name and the date of birth differ. One alone may have been corrected."""
        return all(a and b and a != b for a, b in zip(self.person, other.person, strict=True))


@dataclass(frozen=True, slots=True)
class Series:
    """What is known of a scan or a mask before its voxels are read. Unknown times are None."""

    # From `digest_of`. It stays in the key, since a guessed path or ID would confirm it.
    digest: str
    identity: Identity
    # Its file, or the folder around its files.
    source: Path
    modality: str
    is_dicom: bool
    # What the cohort calls it. The key gives it.
    code: str = ""
    number: int | None = None
    image_type: tuple[str, ...] = ()
    # DICOM's Scanning Sequence, such as GR for a gradient echo.
    technique: tuple[str, ...] = ()
    echo_ms: float | None = None
    repetition_ms: float | None = None
    inversion_ms: float | None = None
    has_agent: bool = False
    has_burnt_in_text: bool = False
    # The role that a file's name gives.
    named_role: str = ""
    plane: str = ""
    slices: int = 0
    repeats_positions: bool = False
    manufacturer: str = ""
    tesla: float | None = None
    frame_of_reference: str = ""
    # What a PET is corrected for, such as ATTN, and the unit of a CT.
    corrections: tuple[str, ...] = ()
    rescale_type: str = ""
    # Whether it is an RTSTRUCT or a SEG whose structures are matched to a task's labels.
    holds_structures: bool = False
    # The UIDs of the series that a mask was drawn on.
    drawn_on_uids: tuple[str, ...] = ()
    # A file that cannot be read, and may be one of this series.
    damaged: Path | None = None

    @property
    def is_mask(self) -> bool:
        """Whether it holds labels, and is no scan."""
        return self.holds_structures or self.modality in (SEG, LABEL_IMAGE)

    @property
    def is_own(self) -> bool:
        """Whether `export` wrote it."""
        return self.is_dicom and self.manufacturer == "segrely"

    def shares_frame_with(self, other: "Series") -> bool:
        """Whether the headers say that the coordinates of both mean the same."""
        return self.frame_of_reference == other.frame_of_reference != ""

    @property
    def visit_code(self) -> str:
        """A hash of the patient and the study UID, which anonymisers may give to several people."""
        return digest_of("v", self.patient_code, self.identity.study_uid)

    @property
    def patient_code(self) -> str:
        """A hash of the patient's ID, or else of the name and the date of birth."""
        who = self.identity
        if who.patient_id:
            return digest_of("p", who.patient_id, who.issuer)
        return digest_of("p", who.patient_name or who.study_uid, who.birth_date, "")

    @property
    def group(self) -> str:
        """The scanner, such as `Siemens 1.5T`, in listed words alone: any text may be typed in."""
        words = " ".join(re.findall(_WORDS_OF_MAKERS, self.manufacturer))
        return self._scanner(words or (self.manufacturer and "Other"))

    @property
    def scanner(self) -> str:
        """The scanner as in `group`, but with a rare maker as the header spells it."""
        return self._scanner(" ".join(self.manufacturer.split()))

    def _scanner(self, otherwise: str) -> str:
        known = (name for name, text in _MAKERS.items() if re.search(text, self.manufacturer, re.I))
        maker = next(known, otherwise)
        # Scanners write 2.89 for 3 T, and some write gauss.
        tesla = (self.tesla or 0) / (10_000 if (self.tesla or 0) > 100 else 1)
        nominal = round(2 * tesla) / 2 if tesla > 1.3 else round(tesla, 2)
        return f"{maker} {f'{nominal:g}T' if tesla else ''}".strip()

    def __str__(self) -> str:
        return self.code + ("" if self.number is None else f" (number {self.number})")


def digest_of(letter: str, *parts: object) -> str:
    """Hash the parts, behind a letter that keeps a spreadsheet from reading a number."""
    return letter + hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]
