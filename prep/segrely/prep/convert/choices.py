"""series.csv: the role of each series, as the rules suggest it and as a person corrects it."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path

from segrely.core.errors import InputError, raise_together
from segrely.core.task.brats import channel_named
from segrely.prep.convert.key import patient_of
from segrely.prep.convert.series import (
    CODE,
    CONTRAST_T1,
    LABEL_IMAGE,
    MASKS,
    MR,
    ROLE_WORDS,
    SEG,
    SEQUENCES,
    Series,
    suggest,
    words_of,
)
from segrely.schemas.tables import read_table, write_table

SERIES_FILE = "series.csv"
_COLUMNS = (
    *("case", "series", "role", "drawn_on", "suggested", "reason"),
    *("number", "plane", "slices", "words"),
)
_NO_ROLE = ("", "-", "none", "skip", "ignore", "no")

Row = dict[str, str]


@dataclass(frozen=True, slots=True)
class Choice:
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


def suggested_choice(series: Series, case: str) -> Choice:
    role, reason = suggest(series)
    return Choice(series, case, role, role, reason)


def read_choices(path: Path, codes: Mapping[str, str]) -> dict[str, Row]:
    """By series, with roles spelled as segrely does. A stored table has the digests of `codes`."""
    rows: dict[str, Row] = {}
    for cells in read_table(path, ["series", "role"], _column_of, is_user_written=True):
        row = dict.fromkeys(_COLUMNS, "") | cells
        code = row["series"] = codes.get(cell := row["series"].lower(), cell)
        if not re.fullmatch(CODE, code):
            cause = f"{code[:40]!r} is not the code of a series."
            raise InputError(path, cause, "Leave the column `series` as `convert` wrote it.")
        row["role"] = _role_named(row["role"], (*SEQUENCES, *MASKS), path)
        if not re.fullmatch(CODE, scan := row["drawn_on"].lower()):
            scan = _role_named(scan, SEQUENCES, path)
        row["drawn_on"] = codes.get(scan, scan)
        if rows.setdefault(code, row) != row:
            raise InputError(path, f"the series {code} has two rows.", "Keep one.")
    return rows


def _column_of(cell: str) -> str:
    return re.sub(r"[-\s]", "_", cell.lower())


def _role_named(text: str, roles: Sequence[str], path: Path) -> str:
    role = channel_named(text) or {"reference": MASKS[0]}.get(text.lower(), text.lower())
    if role not in (*roles, *_NO_ROLE):
        fix = f"Give one of {', '.join(roles)}, or leave the cell empty."
        raise InputError(path, f"{text[:40]!r} is no role there.", fix)
    return role if role in roles else ""


def corrected(
    choices: Sequence[Choice], rows: Mapping[str, Row], path: Path, known: Collection[str]
) -> list[Choice]:
    """A series that the table lists has the table's role, and no other series then gets it.

    But a mask that no earlier run has `known` may be a corrected one, so it makes a tie.
    """
    cases = {choice.case.casefold(): choice.case for choice in choices if choice.case}
    problems: list[InputError] = []
    changed = []
    for choice in choices:
        if row := rows.get(choice.series.code):
            choice = _as_listed(choice, row, cases, path, problems)
        changed.append(choice)
    raise_together(path, problems)
    taken = {(each.case, each.role) for each in changed if each.is_listed and each.role}
    return [
        replace(each, role="", reason=f"the table gives {each.role} to another series")
        if not each.is_listed
        and (each.case, each.role) in taken
        and (each.role not in MASKS or each.series.code in known)
        else each
        for each in changed
    ]


def _as_listed(
    choice: Choice, row: Row, cases: Mapping[str, str], path: Path, problems: list[InputError]
) -> Choice:
    series, role = choice.series, row["role"]
    case = cases.get(row["case"].casefold()) if row["case"] else choice.case
    is_movable = series.modality == LABEL_IMAGE or not choice.case
    if case is None or not (is_movable or patient_of(case) == patient_of(choice.case)):
        cause = f"it gives the series {series} to {row['case'][:40]!r}, no case of that patient."
        problems.append(InputError(path, cause, f"Give {choice.case or 'a case of this export'}."))
        return choice
    fitting = MASKS if series.is_mask else SEQUENCES if series.modality == MR else ()
    # Only its name tells what a NIfTI file is.
    if role and role not in fitting and series.is_dicom:
        cause = f"the series {series} is not of the kind that can be {role}."
        problems.append(InputError(path, cause, "Give that role to another series."))
    choice = replace(choice, case=case, drawn_on=row["drawn_on"])
    # Nobody chose this emptiness, and the series may since have been exported in full.
    if not role and not row["suggested"] and row["reason"]:
        return choice
    reason = choice.reason if role == choice.suggested else "as the table says"
    return replace(choice, role=role, reason=reason, is_listed=True)


def require_known(rows: Iterable[str], known: Collection[str], path: Path) -> None:
    if unknown := [code for code in rows if code not in known]:
        cause = f"the export has no series {unknown[0]}."
        fix = "Remove that row. Or give the table of this export, and with --key its own key."
        raise InputError(path, cause, fix)


def write_choices(path: Path, choices: Iterable[Choice], earlier: Mapping[str, Row]) -> None:
    """Of the `earlier` table it keeps the series that are no longer there, and added columns."""
    rows: dict[str, Mapping[str, object]] = {
        each.series.code: {
            **earlier.get(each.series.code, {}),
            "case": each.case,
            "series": each.series.code,
            **{name: getattr(each, name) for name in ("role", "drawn_on", "suggested", "reason")},
            "number": each.series.number,
            "plane": each.series.plane,
            "slices": each.series.slices or None,
            "words": " ".join(words_of(each.series.identity.description)),
        }
        for each in choices
    }
    # By code, since their order may be that of their digests.
    gone = [earlier[code] for code in sorted(earlier.keys() - rows.keys())]
    columns = dict.fromkeys([*_COLUMNS, *(c for row in earlier.values() for c in row if c)])
    table = ({**columns, **row} for row in (*rows.values(), *gone))
    write_table(path, list(columns), sorted(table, key=lambda row: str(row["case"])))


# MERGED plans:
# From the choices of a case's series to all that its conversion needs, or to why it stops.


@dataclass(frozen=True)
class MaskPlan:
    series: Series
    # The scan that it was drawn on. None where its grid has to tell.
    scan: Series | None
    # Those of the four scans that a SEG's header would fit as well.
    others: Sequence[Series] = ()
    # Whether `drawn_on` gives the scan.
    is_named: bool = False


@dataclass(frozen=True)
class CasePlan:
    case: str
    # Both by role.
    scans: Mapping[str, Series] = field(default_factory=dict)
    masks: Mapping[str, MaskPlan] = field(default_factory=dict)
    # Each stops the case. Their causes name no file and no patient.
    problems: Sequence[InputError] = ()

    @property
    def used(self) -> list[Series]:
        """With any further scan that a mask was drawn on."""
        masks = [each for mask in self.masks.values() for each in (mask.series, mask.scan) if each]
        return list({each.code: each for each in (*self.scans.values(), *masks)}.values())


def plan_case(case: str, choices: Sequence[Choice], table: Path) -> CasePlan:
    """`table` is the file in which the user can correct the choices."""
    chosen: dict[str, Choice] = {}
    problems = []
    for role, called in ROLE_WORDS.items():
        candidates = [each for each in choices if each.role == role]
        if len(candidates) == 1:
            chosen[role] = candidates[0]
        elif candidates:
            tied = " and ".join(str(each.series) for each in candidates)
            cause = f"there is a tie for its {called} ({role}), between the series {tied}."
            fix = f"In {table}, leave that role to one of them, and run again."
            problems.append(InputError(case, cause, fix))
    if missing := [role for role in SEQUENCES if all(each.role != role for each in choices)]:
        said = " and ".join(f"{ROLE_WORDS[role]} ({role})" for role in missing)
        cause = f"its {said} {'are' if missing[1:] else 'is'} missing."
        fix = f"Export that too. If it is among the case's series, give it its role in {table}."
        problems.append(InputError(case, cause, fix))
    scans = {role: chosen[role].series for role in SEQUENCES if role in chosen}
    if any(a.identity.is_other_person(b.identity) for a, b in combinations(scans.values(), 2)):
        cause = "its scans differ in both the patient's name and date of birth."
        fix = f"In {table}, give the roles to one person's scans. Or correct the headers."
        problems.append(InputError(case, cause, fix))
    masks = {}
    for role in (role for role in MASKS if role in chosen and not problems):
        try:
            masks[role] = _mask_plan(chosen[role], scans, choices)
        except LookupError:
            cause = f"the scan that its {ROLE_WORDS[role]} was drawn on is not among its series."
            fix = f"Export that scan too, or name another under `drawn_on` in {table}."
            problems.append(InputError(case, cause, fix))
    plan = CasePlan(case, scans, masks, problems)
    for path in dict.fromkeys(each.damaged for each in plan.used if each.damaged):
        cause = "a file among the case's scans is damaged, and cannot be read."
        problems.append(InputError(path, cause, "Export it again, or remove it if it is no scan."))
    return plan


def _mask_plan(mask: Choice, scans: Mapping[str, Series], choices: Sequence[Choice]) -> MaskPlan:
    """Raises a LookupError if the case has no such scan."""
    # The chosen scans first, and the contrast T1 before all.
    every = [scans[CONTRAST_T1], *scans.values()]
    every += [each.series for each in choices if each.series.modality == MR]
    if mask.drawn_on:
        named = {**scans, **{each.code: each for each in every}}[mask.drawn_on]
        return MaskPlan(mask.series, named, is_named=True)
    if mask.series.modality != SEG:
        return MaskPlan(mask.series, None)
    if uids := mask.series.drawn_on_uids:
        fitting = [each for each in every if each.identity.series_uid in uids]
    else:
        frame = mask.series.frame_of_reference
        fitting = [each for each in every if each.frame_of_reference == frame]
    others = [each for each in scans.values() if each in fitting and each != fitting[0]]
    return MaskPlan(mask.series, fitting[0], others)
