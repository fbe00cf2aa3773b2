"""From the choices of a case's series to all that its conversion needs, or to why it stops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from segrely.core.errors import InputError
from segrely.prep.convert.choices import Choice
from segrely.prep.convert.series import CONTRAST_T1, MASKS, MR, ROLE_WORDS, SEG, SEQUENCES, Series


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
