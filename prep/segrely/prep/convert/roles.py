"""The role of each series, as rules suggest it and as a person corrects it in series.csv."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from segrely.core.cases.case_files import REFERENCE
from segrely.core.errors import InputError, collect_errors, raise_together
from segrely.core.task.brats import channel_named
from segrely.prep.convert.key import patient_of
from segrely.prep.convert.series import CODE, LABEL_IMAGE, MR, RTSTRUCT, SEG, Series
from segrely.schemas.tables import read_table, write_table

T1, CONTRAST_T1, T2, FLAIR = SEQUENCES = ("t1n", "t1c", "t2w", "t2f")
BRAIN = "brain"
MASKS = (REFERENCE, BRAIN)
# With a task, a structure set may also be a program's, hold both, or be of an unknown author.
PREDICTION, BOTH, UNCONFIRMED = "prediction", "both", "seg?"
ROLE_WORDS = {
    T1: "T1 without contrast",
    CONTRAST_T1: "contrast T1",
    T2: "T2",
    FLAIR: "FLAIR",
    REFERENCE: "reference",
    BRAIN: "brain mask",
}
SERIES_FILE = "series.csv"
_COLUMNS = (
    *("case", "series", "role", "drawn_on", "suggested", "reason"),
    *("number", "plane", "slices", "words"),
)
NO_ROLE = ("", "-", "none", "skip", "ignore", "no")

Row = dict[str, str]


_FEWEST_SLICES = 12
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
    """The role that the rules give a series, empty if it is passed over, and their reason."""

    role: str
    reason: str


def words_of(description: str) -> list[str]:
    """List the known words that a series' description holds, such as `t1` and `post`."""
    # Underscores and digits end a word, as in AX_T1_GD5.
    text = " " + re.sub(r"(?<=[a-z]{2})(?=\d)(?<!sub)", " ", description.lower().replace("_", " "))
    found = {word for word, pattern in _WORDS.items() if re.search(f"(?<![a-z])({pattern})", text)}
    found |= {"post"} if re.search(_PLUS_CONTRAST, text) else set()
    found |= {word for word in ("t1", "t2", "flair") if re.search(_WORDS[word], text)}
    return [word for word in _WORDS if word in found]


def suggest(series: Series) -> Suggestion:
    """Tell which role a series has. Timings outrank words, which people type."""
    if series.modality == SEG and series.is_own:
        return Suggestion("", "a model's mask, which segrely exported")
    if series.modality == SEG:
        return Suggestion(REFERENCE, "a DICOM SEG")
    if series.modality == RTSTRUCT:
        return Suggestion("", "contours, which are read only with --task")
    if series.modality == LABEL_IMAGE:
        called = ROLE_WORDS.get(series.named_role, "mask of unknown meaning")
        return Suggestion(series.named_role, f"named or placed as a {called}")
    words = words_of(series.identity.description)
    if objection := _objection(series, words):
        return Suggestion("", objection)
    return _sequence(series, words)


def sequence_of(series: Series) -> str:
    """Tell which of the four sequences an MR scan is, whatever speaks against its use."""
    return _sequence(series, words_of(series.identity.description)).role


def _sequence(series: Series, words: list[str]) -> Suggestion:
    role, reason = _by_timings(series, words) if series.echo_ms else _by_words(series, words)
    return _by_contrast(series, words, reason) if role == T1 else Suggestion(role, reason)


def role_in_name(mask: Series) -> str:
    """Tell which scan a mask is named after, as in `flair_seg`. Empty if there is none."""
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
        f"fewer than {_FEWEST_SLICES} slices": series.slices < _FEWEST_SLICES
        and not series.damaged,
        f"described as {other}": bool(other) and not series.named_role,
    }
    return next((objection for objection, applies in objections.items() if applies), "")


def _by_timings(series: Series, words: list[str]) -> Suggestion:
    times = {"TE": series.echo_ms, "TR": series.repetition_ms, "TI": series.inversion_ms}
    known = (f"{name} {ms:{'.4g' if ms < 1e3 else '.0f'}}" for name, ms in times.items() if ms)
    said = f"{', '.join(known)} ms"
    echo, repetition, inversion = (ms or 0 for ms in times.values())
    if echo >= _LONG_ECHO_MS and inversion >= _FLUID_NULL_MS:
        return Suggestion(FLAIR, f"{said}: a long echo with fluid nulled")
    if echo >= _LONG_ECHO_MS and repetition >= _LONG_REPETITION_MS and not inversion:
        # Some scanners leave out the inversion time of a FLAIR.
        if series.named_role == FLAIR or "flair" in words:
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
        return _by_words(series, words)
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
    """Tell the two T1 apart. The agent's tag may be filled early, so "pre" outranks it."""
    if series.named_role == CONTRAST_T1:
        return Suggestion(CONTRAST_T1, f"{reason}; the name says contrast")
    if "pre" in words:
        return Suggestion(T1, f"{reason}; described as before contrast")
    if series.has_agent:
        return Suggestion(CONTRAST_T1, f"{reason}; a contrast agent is recorded")
    if "post" in words:
        return Suggestion(CONTRAST_T1, f"{reason}; described as after contrast")
    return Suggestion(T1, f"{reason}; no sign of contrast")


@dataclass(frozen=True, slots=True)
class Choice:
    """A series with its case and its role, as a row of series.csv has them."""

    series: Series
    # Empty for a mask whose case is not known.
    case: str
    role: str
    suggested: str
    reason: str
    # For a mask, the role or the code of its scan, if a person gave it.
    drawn_on: str = ""
    # Whether the table decides its role.
    is_listed: bool = False
    # Its row in the table, if it has one.
    cells: Mapping[str, str] = field(default_factory=dict)


class Roles:
    """The roles that series can have, and the rules that give them. These are for brain MRI."""

    scans: Sequence[str] = SEQUENCES
    masks: Sequence[str] = MASKS
    words: Mapping[str, str] = ROLE_WORDS
    # For an export without any scan: what it lacks, and the fix.
    sought = "MR scan"
    where = (
        "Give a folder with DICOM or NIfTI files of brain MRI, at any depth. For CT, PET or "
        "another organ, give --task."
    )
    # Whether the rules decide again where a person has left their suggestion as it was.
    is_redecided = False

    def described(
        self, series: Sequence[Series], files_of: Callable[[Series], Sequence[Path]]
    ) -> list[Series]:
        """Add to each series what the rules need beyond its first header."""
        return list(series)

    def called(self, role: str) -> str:
        """A role in words, with its spelling in the table."""
        return (
            self.words[role] if self.words[role].endswith(role) else f"{self.words[role]} ({role})"
        )

    def is_scan(self, series: Series) -> bool:
        """Whether its study is a case."""
        return series.modality == MR

    def fitting(self, series: Series) -> Sequence[str]:
        """The roles that a person may give it. Only its name tells what a NIfTI file is."""
        if not series.is_dicom:
            return *SEQUENCES, *MASKS
        return MASKS if series.is_mask else SEQUENCES if series.modality == MR else ()

    def named(self, text: str) -> str:
        """Read a role that was typed."""
        return channel_named(text) or {"reference": REFERENCE}.get(text.lower(), text.lower())

    def cells(self, choice: Choice) -> dict[str, object]:
        """The cells that describe a series, beside those that every table has."""
        return {"words": " ".join(words_of(choice.series.identity.description))}

    def suggested(self, choices: Sequence[Choice], converted: Collection[str]) -> list[Choice]:
        """Give each series its role. `converted` are the codes of those in the cohort."""
        pairs = ((choice, suggest(choice.series)) for choice in choices)
        return [replace(c, role=role, suggested=role, reason=why) for c, (role, why) in pairs]


def read_choices(path: Path, codes: Mapping[str, str], roles: Roles) -> dict[str, Row]:
    """Read the table's rows, by series. `codes` translates the digests of a stored table."""
    rows: dict[str, Row] = {}
    for cells in read_table(path, ["series", "role"], _column_of, is_user_written=True):
        row = dict.fromkeys(_COLUMNS, "") | cells
        code = row["series"] = codes.get(cell := row["series"].lower(), cell)
        if not re.fullmatch(CODE, code):
            cause = f"{code[:40]!r} is not the code of a series."
            raise InputError(path, cause, "Leave the column `series` as `convert` wrote it.")
        row["role"] = _role_named(row["role"], (*roles.scans, *roles.masks), roles, path)
        if not re.fullmatch(CODE, scan := row["drawn_on"].lower()):
            scan = _role_named(scan, roles.scans, roles, path)
        row["drawn_on"] = codes.get(scan, scan)
        if rows.setdefault(code, row) != row:
            raise InputError(path, f"the series {code} has two rows.", "Keep one.")
    return rows


def _column_of(cell: str) -> str:
    return re.sub(r"[-\s]", "_", cell.lower())


def _role_named(text: str, allowed: Sequence[str], roles: Roles, path: Path) -> str:
    if (role := roles.named(text)) not in (*allowed, *NO_ROLE):
        fix = f"Give one of {', '.join(allowed)}, or leave the cell empty."
        raise InputError(path, f"{text[:40]!r} is no role there.", fix)
    return role if role in allowed else ""


def corrected(
    choices: Sequence[Choice],
    rows: Mapping[str, Row],
    path: Path,
    known: Collection[str],
    roles: Roles,
) -> list[Choice]:
    """Give each series that the table lists its role there, which no other series then gets.

    But a mask that no earlier run has `known` may be a corrected one, so it makes a tie.
    """
    present = {choice.series.code for choice in choices}
    if unknown := [code for code in rows if code not in present and code not in known]:
        fix = "Remove that row. Or give the table of this export, and with --key its own key."
        raise InputError(path, f"the export has no series {unknown[0]}.", fix)
    cases = {choice.case.casefold(): choice.case for choice in choices if choice.case}
    problems: list[InputError] = []
    changed = []
    for choice in choices:
        with collect_errors(problems):
            row = rows.get(choice.series.code)
            changed.append(_as_listed(choice, row, cases, path, roles) if row else choice)
    raise_together(path, problems)
    taken = {(each.case, each.role) for each in changed if each.is_listed and each.role}
    return [
        replace(each, role="", reason=f"the table gives {each.role} to another series")
        if not each.is_listed
        and (each.case, each.role) in taken
        and not each.series.holds_structures
        and (each.role not in MASKS or each.series.code in known)
        else each
        for each in changed
    ]


def _as_listed(
    choice: Choice, row: Row, cases: Mapping[str, str], path: Path, roles: Roles
) -> Choice:
    series, role = choice.series, row["role"]
    case = cases.get(row["case"].casefold()) if row["case"] else choice.case
    is_movable = series.modality == LABEL_IMAGE or not choice.case
    if case is None or not (is_movable or patient_of(case) == patient_of(choice.case)):
        cause = f"it gives the series {series} to {row['case'][:40]!r}, no case of that patient."
        raise InputError(path, cause, f"Give {choice.case or 'a case of this export'}.")
    if role and role not in roles.fitting(series):
        cause = f"the series {series} is not of the kind that can be {role}."
        cause += " It is a model's mask, which segrely exported." * series.is_own
        raise InputError(path, cause, "Give that role to another series.")
    choice = replace(choice, case=case, drawn_on=row["drawn_on"], cells=row)
    if roles.is_redecided and role and role == row["suggested"]:
        return choice
    # Nobody chose this emptiness, and the series may since have been exported in full.
    if not role and not row["suggested"] and row["reason"]:
        return choice
    reason = choice.reason if role == choice.suggested else "as the table says"
    return replace(choice, role=role, reason=reason, is_listed=True)


def write_choices(
    path: Path, choices: Iterable[Choice], earlier: Mapping[str, Row], roles: Roles
) -> None:
    """Write the table, keeping the `earlier` one's added columns and its absent series."""
    rows: dict[str, Mapping[str, object]] = {
        each.series.code: {
            **earlier.get(each.series.code, {}),
            "case": each.case,
            "series": each.series.code,
            **{name: getattr(each, name) for name in ("role", "drawn_on", "suggested", "reason")},
            "number": each.series.number,
            "plane": each.series.plane,
            "slices": each.series.slices or None,
            **roles.cells(each),
        }
        for each in choices
    }
    # By code, since their order may be that of their digests.
    gone = [earlier[code] for code in sorted(earlier.keys() - rows.keys())]
    further = (column for row in (*earlier.values(), *rows.values()) for column in row if column)
    columns = dict.fromkeys([*_COLUMNS, *further])
    table = ({**columns, **row} for row in (*rows.values(), *gone))
    write_table(path, list(columns), sorted(table, key=lambda row: str(row["case"])))
