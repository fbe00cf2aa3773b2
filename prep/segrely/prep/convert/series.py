"""One series of a hospital's export, as its headers describe it."""

import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from segrely.core.cases.case_files import REFERENCE

T1, CONTRAST_T1, T2, FLAIR = SEQUENCES = ("t1n", "t1c", "t2w", "t2f")
BRAIN = "brain"
MASKS = (REFERENCE, BRAIN)
ROLE_WORDS = {
    T1: "T1 without contrast",
    CONTRAST_T1: "contrast T1",
    T2: "T2",
    FLAIR: "FLAIR",
    REFERENCE: "reference",
    BRAIN: "brain mask",
}
# Beside DICOM's own modalities: a mask in an image file, such as NIfTI.
MR, SEG, LABEL_IMAGE = "MR", "SEG", "labels"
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
        """One of the two may have been changed or corrected, but hardly both."""
        return all(a and b and a != b for a, b in zip(self.person, other.person, strict=True))


@dataclass(frozen=True, slots=True)
class Series:
    """Times are in milliseconds, and None where the header has none."""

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
    # The UIDs of the series that a SEG was drawn on.
    drawn_on_uids: tuple[str, ...] = ()
    # A file that cannot be read, and may be one of this series.
    damaged: Path | None = None

    @property
    def is_mask(self) -> bool:
        return self.modality in (SEG, LABEL_IMAGE)

    @property
    def visit_code(self) -> str:
        """Anonymisers may give one study UID to several patients."""
        return digest_of("v", self.patient_code, self.identity.study_uid)

    @property
    def patient_code(self) -> str:
        who = self.identity
        if who.patient_id:
            return digest_of("p", who.patient_id, who.issuer)
        return digest_of("p", who.patient_name or who.study_uid, who.birth_date, "")

    @property
    def group(self) -> str:
        """Such as `Siemens 1.5T`. It is of listed words, since anything may be typed as a maker."""
        words = " ".join(re.findall(_WORDS_OF_MAKERS, self.manufacturer))
        return self._scanner(words or (self.manufacturer and "Other"))

    @property
    def scanner(self) -> str:
        """Like `group`, but with a rare maker as the header spells it."""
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
    """The letter keeps a spreadsheet from reading it as a number."""
    return letter + hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


# MERGED rules:
# Which of the four scans a series is. Timings outrank words, which people type.


FEWEST_SLICES = 12
_LONG_ECHO_MS, _SHORT_ECHO_MS, _SHORT_GRADIENT_ECHO_MS = 70, 30, 12
_LONG_REPETITION_MS, _SHORT_REPETITION_MS = 2000, 900
# An inversion time nulls fluid from the first on, and fat below the second.
_FLUID_NULL_MS, _FAT_NULL_MS = 1500, 300

# Only these names are ever shown of a description, which may hold a patient's name.
_WORDS = {
    "t1": r"t1(?!\d)|mp-?rage|spgr|bravo|tfl",
    "t2": r"t2(?![\d*]|.?star)",
    "flair": r"flair|fla\b|dark.?fluid",
    "pre": r"pre(?!.?op|[ps]|v)|without|w/?o\b|non?.?(con|gad|gd)|nati[fv]|sans\b|ohne\b|sin\b",
    "post": r"post(?!.?op|erior|.?fossa)|gad|gd|c[em]\b|km\b|(con|contrast|contraste)\b|c ?\+",
    "diffusion": r"(dwi|dti|adc)\b|diff",
    "perfusion": r"(dsc|dce|asl)\b|perf",
    "susceptibility": r"(swi|swan)\b|t2.?(\*|star)",
    "angiography": r"(tof|mra|mrv)\b|angio",
    "locator": r"locali[sz]er|scout|survey",
    "subtraction": r"subtr|sub\b(?!-)",
    "steady-state": r"ciss|ci ?3d|fiesta|trufi|true.?fisp|b-?ffe|b?ssfp",
    "calibration": r"cal\b|calib|field.?map|b[01].?map",
}
_OTHER_KINDS = tuple(_WORDS)[5:]
_PLUS_CONTRAST = r"\+ ?(c|g|km)|t1w?.?(c|ce|gd|gad|post)(?![a-z])|t1w?(gd|gad)|[^a-z]c?e?ct1"


class Suggestion(NamedTuple):
    """`role` is empty for a series that is passed over."""

    role: str
    reason: str


def words_of(description: str) -> list[str]:
    # Underscores and digits end a word, as in AX_T1_GD5.
    text = " " + re.sub(r"(?<=[a-z]{2})(?=\d)(?<!sub)", " ", description.lower().replace("_", " "))
    found = {word for word, pattern in _WORDS.items() if re.search(f"(?<![a-z])({pattern})", text)}
    found |= {"post"} if re.search(_PLUS_CONTRAST, text) else set()
    found |= {word for word in ("t1", "t2", "flair") if re.search(_WORDS[word], text)}
    return [word for word in _WORDS if word in found]


def suggest(series: Series) -> Suggestion:
    if series.modality == SEG and series.manufacturer == "segrely":
        return Suggestion("", "a model's mask, which segrely exported")
    if series.modality == SEG:
        return Suggestion(REFERENCE, "a DICOM SEG")
    if series.modality == LABEL_IMAGE:
        called = ROLE_WORDS.get(series.named_role, "mask of unknown meaning")
        return Suggestion(series.named_role, f"named or placed as a {called}")
    words = words_of(series.identity.description)
    if objection := _objection(series, words):
        return Suggestion("", objection)
    role, reason = _by_timings(series) if series.echo_ms else _by_words(series, words)
    return _by_contrast(series, words, reason) if role == T1 else Suggestion(role, reason)


def role_in_name(mask: Series) -> str:
    """The scan that a mask is named after, as in `flair_seg`. Empty if there is none."""
    words = words_of(mask.identity.description)
    role = _by_words(replace(mask, named_role=""), words).role
    return CONTRAST_T1 if role == T1 and "pre" not in words else role


def _objection(series: Series, words: list[str]) -> str:
    other = next((word for word in words if word in _OTHER_KINDS), "")
    objections = {
        "not MR": series.modality != MR,
        "a derived image": "DERIVED" in series.image_type,
        "text is burnt into its pixels": series.has_burnt_in_text,
        "a phase image": bool({"P", "PHASE"} & set(series.image_type)),
        "echo-planar, as diffusion and perfusion are": "EP" in series.technique,
        "several images at one position": series.repeats_positions,
        f"fewer than {FEWEST_SLICES} slices": series.slices < FEWEST_SLICES and not series.damaged,
        f"described as {other}": bool(other) and not series.named_role,
    }
    return next((objection for objection, applies in objections.items() if applies), "")


def _by_timings(series: Series) -> Suggestion:
    times = {"TE": series.echo_ms, "TR": series.repetition_ms, "TI": series.inversion_ms}
    said = (
        ", ".join(
            f"{name} {ms:.4g}" if ms < 1e3 else f"{name} {ms:.0f}"
            for name, ms in times.items()
            if ms
        )
        + " ms"
    )
    echo, repetition, inversion = (ms or 0 for ms in times.values())
    if echo >= _LONG_ECHO_MS and inversion >= _FLUID_NULL_MS:
        return Suggestion(FLAIR, f"{said}: a long echo with fluid nulled")
    if echo >= _LONG_ECHO_MS and repetition >= _LONG_REPETITION_MS and not inversion:
        # Some scanners leave out the inversion time of a FLAIR.
        if series.named_role == FLAIR or "flair" in words_of(series.identity.description):
            return Suggestion(FLAIR, f"{said}: a long echo, described as FLAIR")
        if "IR" not in series.technique:
            return Suggestion(T2, f"{said}: a long echo without inversion")
    if echo <= (_SHORT_GRADIENT_ECHO_MS if "GR" in series.technique else _SHORT_ECHO_MS):
        if 0 < repetition <= _SHORT_REPETITION_MS:
            return Suggestion(T1, f"{said}: a short echo and repetition")
        if _FAT_NULL_MS <= inversion < _FLUID_NULL_MS:
            return Suggestion(T1, f"{said}: a short echo and inversion")
        if not inversion and {"MP", "IR"} & set(series.technique) and "GR" in series.technique:
            return Suggestion(T1, f"{said}: a prepared gradient echo")
    if not repetition and not inversion:
        return _by_words(series, words_of(series.identity.description))
    return Suggestion("", f"{said}: none of the four scans")


def _by_words(series: Series, words: list[str]) -> Suggestion:
    if role := series.named_role:
        return Suggestion(T1 if role == CONTRAST_T1 else role, f"no timings, named {role}")
    # A "T1 FLAIR" is a T1, and a "T2 FLAIR" is a FLAIR.
    for word, role in (("t1", T1), ("flair", FLAIR), ("t2", T2)):
        if word in words and not {"t1", "t2"} <= set(words):
            return Suggestion(role, f"no timings, described as {word.upper()}")
    return Suggestion("", "no timings, and no telling description")


def _by_contrast(series: Series, words: list[str], reason: str) -> Suggestion:
    """The agent's tag may be filled before the injection, so "pre" outranks it."""
    if series.named_role == CONTRAST_T1:
        return Suggestion(CONTRAST_T1, f"{reason}; the name says contrast")
    if "pre" in words:
        return Suggestion(T1, f"{reason}; described as before contrast")
    if series.has_agent:
        return Suggestion(CONTRAST_T1, f"{reason}; a contrast agent is recorded")
    if "post" in words:
        return Suggestion(CONTRAST_T1, f"{reason}; described as after contrast")
    return Suggestion(T1, f"{reason}; no sign of contrast")
