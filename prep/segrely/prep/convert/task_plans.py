"""Settling a case of any task: the series of each channel, and the structures of each label."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from segrely.core.cases.case_files import REFERENCE
from segrely.core.errors import InputError, collect_errors
from segrely.prep.convert.case import CasePlan
from segrely.prep.convert.programs import PROGRAM
from segrely.prep.convert.roles import BOTH, PREDICTION, UNCONFIRMED, Choice
from segrely.prep.convert.series import Series
from segrely.prep.convert.structure_names import AmbiguousNames
from segrely.prep.convert.structure_sets import AUTOMATIC
from segrely.prep.convert.task_roles import (
    ABSENT,
    ALIGNED,
    WITHOUT,
    TaskRoles,
    bad_cell,
    typed_list,
)

_YES, _NO = ("yes", "y", "true", "1", "x"), ("", "no", "n", "false", "0", "-")


@dataclass(frozen=True)
class SetPlan:
    """What one structure set gives to the reference, or to a program's mask."""

    series: Series
    # The program's name, or `REFERENCE`.
    output: str
    # By label, the numbers of its structures.
    labels: Mapping[int, tuple[int, ...]]
    # The labels that a person has declared not to be in the scan.
    absent: tuple[int, ...]
    # The series that it was drawn on, if the export has it.
    scan: Series | None
    # Whether `drawn_on` gives that.
    is_named: bool = False
    # Why it is not known to be a clinician's, if it is read as the reference all the same.
    unconfirmed: str = ""


@dataclass(frozen=True)
class TaskPlan(CasePlan):
    """A case that keeps its first channel's grid. Its `scans` are by the task's roles."""

    sets: Sequence[SetPlan] = ()
    # The channels whose coordinates a person has declared to be the first channel's.
    aligned: Sequence[str] = field(default_factory=tuple)

    @property
    def used(self) -> list[Series]:
        """The series to read."""
        drawn = [each for own in self.sets for each in (own.series, own.scan) if each]
        return list({each.code: each for each in (*self.scans.values(), *drawn)}.values())

    @property
    def has_reference(self) -> bool:
        """Whether any structure of a clinician's is to be read."""
        return any(each.output == REFERENCE for each in self.sets)

    @property
    def programs(self) -> list[str]:
        """The programs that have a mask of it."""
        return sorted({each.output for each in self.sets} - {REFERENCE})


def plan_task_case(
    plan: CasePlan, choices: Sequence[Choice], roles: TaskRoles, table: Path
) -> TaskPlan:
    """Add the structures to a `plan` that has its scans. In `table` a person can correct them."""
    problems, sets, aligned = list(plan.problems), list[SetPlan](), []
    drawn = [each for each in choices if each.role in roles.masks]
    with collect_errors(problems):
        for choice in (each for each in choices if each.role in roles.scans):
            if (said := choice.cells.get(ALIGNED, "").lower()) not in (*_YES, *_NO):
                raise bad_cell(choice, ALIGNED, table, "Write yes, or leave it empty.")
            aligned += [roles.channels[choice.role].role] * (said in _YES)
    if drawn[1:] and (unsure := [each for each in drawn if each.role == UNCONFIRMED]):
        which = " and ".join(f"{each.series}: {each.reason}" for each in unsure)
        cause = f"it has several structure sets, and it is not known whose is the series {which}."
        fix = f"In {table}, replace `{UNCONFIRMED}` with {REFERENCE}, {PREDICTION} or nothing."
        problems.append(InputError(plan.case, cause, fix))
    for choice in drawn if not plan.problems else ():
        with collect_errors(problems):
            sets += _planned(choice, plan, choices, roles, table)
    problems += _ties(plan.case, sets, roles, table)
    scans = {roles.channels[role].role: series for role, series in plan.scans.items()}
    return TaskPlan(plan.case, scans, {}, problems, sets, aligned)


def _planned(
    choice: Choice, plan: CasePlan, choices: Sequence[Choice], roles: TaskRoles, table: Path
) -> Iterator[SetPlan]:
    series, contents = choice.series, roles.contents[choice.series.code]
    if contents.problem:
        raise contents.problem
    left_out = re.findall(r"[^\s,;]+", choice.cells.get(WITHOUT, ""))
    if not set(left_out) <= {str(each.number) for each in contents.entries}:
        raise bad_cell(
            choice, WITHOUT, table, "Give the numbers of structures, as the key has them."
        )
    absent = [roles.spellings.label_of(name) for name in typed_list(choice, ABSENT)]
    if not all(absent):
        raise bad_cell(choice, ABSENT, table, "Give labels of the task, separated by semicolons.")
    program = roles.programs.name_of(series.code)
    entries = [e for e in contents.entries if e.is_drawn and str(e.number) not in left_out]
    outputs = {program if choice.role == PREDICTION else REFERENCE: entries}
    if choice.role == BOTH:
        outputs[program] = [each for each in entries if each.algorithm == AUTOMATIC]
        outputs[REFERENCE] = [each for each in entries if each.algorithm != AUTOMATIC]
    scan = _scan_of(choice, plan, choices, roles, table)
    for output, own in outputs.items():
        is_reference = output == REFERENCE
        try:
            labels = roles.spellings.matched(
                {e.number: e.name for e in own}, is_strict=is_reference
            )
        except AmbiguousNames as error:
            numbers, label = " and ".join(map(str, error.numbers)), roles.task.labels[error.label]
            cause = f"the structures {numbers} of the series {series} could each be {label}."
            fix = f"The key has their names. In {table}, put those not meant under `{WITHOUT}`."
            raise InputError(plan.case, cause, fix) from error
        lacking = tuple(sorted({v for v in absent if v and is_reference}))
        if both := sorted(labels.keys() & set(lacking)):
            fix = f"It has contours of {roles.task.labels[both[0]]}. Take that out of the cell."
            raise bad_cell(choice, ABSENT, table, fix)
        if labels or lacking or not is_reference:
            why = choice.reason * (choice.role == UNCONFIRMED)
            yield SetPlan(series, output, labels, lacking, scan, bool(choice.drawn_on), why)


def _scan_of(
    mask: Choice, plan: CasePlan, choices: Sequence[Choice], roles: TaskRoles, table: Path
) -> Series | None:
    """Find the series that a set was drawn on. None if it names one that the export lacks."""
    every = [*plan.scans.values(), *(c.series for c in choices if roles.is_scan(c.series))]
    if mask.drawn_on:
        if scan := {**plan.scans, **{each.code: each for each in every}}.get(mask.drawn_on):
            return scan
        cause = f"the scan that the series {mask.series} was drawn on is not among its series."
        raise InputError(plan.case, cause, f"Name another under `drawn_on` in {table}.")
    if uids := mask.series.drawn_on_uids:
        return next((each for each in every if each.identity.series_uid in uids), None)
    return next(filter(mask.series.shares_frame_with, plan.scans.values()), None)


def _ties(case: str, sets: Sequence[SetPlan], roles: TaskRoles, table: Path) -> list[InputError]:
    """Several sets may make one mask, unless they share a label."""
    sources: dict[tuple[str, int], list[str]] = defaultdict(list)
    for each in sets:
        for label in (*each.labels, *each.absent):
            sources[each.output, label].append(str(each.series))
    ties = {(output, *own): label for (output, label), own in sources.items() if own[1:]}
    return [
        InputError(
            case,
            f"there is a tie for {'its reference' if output == REFERENCE else output}: the "
            f"series {' and '.join(own)} each have {roles.task.labels[label]}.",
            f"In {table}, empty the role of one. If it is a program's, give it the role "
            f"{PREDICTION}. Two programs of one maker each need a name under `{PROGRAM}`.",
        )
        for (output, *own), label in ties.items()
    ]
