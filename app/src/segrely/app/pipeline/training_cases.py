"""Which cases a model saw in training, and which of them are then scored.

A case's status is True if a member saw it or its patient, False if none did, and else None.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from segrely.core.cases.case_files import CaseFiles
from segrely.core.cases.scans import checksum_of, read_scans
from segrely.core.errors import InputError, listed
from segrely.core.image.formats import is_folder_of_images, read_volume
from segrely.core.runtime.workers import map_cases
from segrely.core.task.labels import read_reference
from segrely.core.task.schemes import scheme_of_task
from segrely.schemas.allowances import UNRELATED_NAMES
from segrely.schemas.cohort import CaseInfo
from segrely.schemas.splits import CaseIdentity, MemberSplit, label_sizes

# The options that say what to do about training cases. Without one, they are refused.
OUT_OF_FOLD, HELD_OUT, ALLOWED = "--out-of-fold", "--held-out", "--allow-training-cases"
# For the demo, which knows that its phantoms are new to its ensemble.
ALL_NEW = "all new"

Statuses = dict[str, bool | None]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CaseSource:
    """A case, with what there is of its content."""

    info: CaseInfo
    # Or their checksum.
    scans: CaseFiles | int | None
    reference: Path | None


def one_choice(given: Mapping[str, bool]) -> str | None:
    chosen = [option for option, is_given in given.items() if is_given]
    if len(chosen) > 1:
        raise InputError(chosen[0], f"it cannot go with {chosen[1]}.", "Give one of them.")
    return chosen[0] if chosen else None


def identify(
    cases: Sequence[CaseSource], splits: Sequence[MemberSplit | None], workers: int | None
) -> list[CaseIdentity]:
    """Reads only what the splits can be compared with."""
    known = [each for split in splits if split for each in (*split.training, *split.held_out)]
    has_checksums = any(each.checksum is not None for each in known)
    has_sizes = any(isinstance(each, CaseIdentity) and each.sizes for each in known)

    def identity(case: CaseSource) -> CaseIdentity:
        found = CaseIdentity(case.info.case, case.info.patient)
        if has_checksums and isinstance(case.scans, CaseFiles):
            found = replace(found, checksum=checksum_of(read_scans(case.scans)))
        elif isinstance(case.scans, int):
            found = replace(found, checksum=case.scans)
        if has_sizes and case.reference:
            if isinstance(case.scans, CaseFiles) and is_folder_of_images(case.reference):
                labels = read_reference(case.reference, scheme_of_task(case.scans.task))[0].stored
            else:
                labels = np.rint(read_volume(case.reference).values())
            counts = np.unique(labels[labels != 0], return_counts=True)[1]
            found = replace(found, sizes=label_sizes(labels.size, counts.tolist()))
        return found

    if has_checksums or has_sizes:
        return map_cases("Looking for training cases", identity, cases, workers)
    return list(map(identity, cases))


def training_statuses(
    cases: Sequence[CaseIdentity], splits: Sequence[MemberSplit | None]
) -> Statuses:
    """By case. `splits` has an entry for each member."""

    def status(case: CaseIdentity) -> bool | None:
        if any(split and split.trained_on(case) for split in splits):
            return True
        is_new = splits and all(s and (s.is_whole or s.holds_out(case)) for s in splits)
        return False if is_new else None

    return of_whole_patients(
        {case.case: status(case) for case in cases},
        {case.case: case.patient or case.case for case in cases},
    )


def of_whole_patients(statuses: Statuses, patients: Mapping[str, str]) -> Statuses:
    """Each visit gets the worst status of its patient."""
    seen = {patients[case] for case, status in statuses.items() if status}
    unknown = {patients[case] for case, status in statuses.items() if status is None}
    return {
        case: True if patients[case] in seen else None if patients[case] in unknown else False
        for case in statuses
    }


def cases_to_score(statuses: Statuses, choice: str | None, source: Path, ways_on: str) -> Statuses:
    """Stops for training cases, unless `choice` says what to do. `ways_on` names the options."""
    seen = sorted(case for case, status in statuses.items() if status)
    new = {case: status for case, status in statuses.items() if status is False}
    if choice == HELD_OUT and not new:
        cause = (
            "some member was trained on each of the cases."
            if len(seen) == len(statuses)
            else f"{HELD_OUT} needs its training cases, and nothing shows any case to be new to it."
        )
        fix = "Give one fold, or the seeds' folder, with all that its training wrote beside it."
        raise InputError(source, cause, fix)
    if choice == HELD_OUT:
        log.info("Scoring the %d cases that no member was trained on.", len(new))
        return dict(new)
    if seen and choice != ALLOWED:
        raise InputError(
            source,
            f"the model was trained on {len(seen)} of the {len(statuses)} cases, or on other "
            f"visits of their patients, so its scores would be too good: {listed(seen, 3)}.",
            f"{ways_on} If other patients merely have the same names, give --allow "
            f"{UNRELATED_NAMES} to `study` or `predict`.",
        )
    if 0 < len(new) < len(statuses) and choice != ALLOWED:
        raise InputError(
            source,
            f"the model was validated on {len(new)} of the {len(statuses)} cases, so it was "
            "probably trained on the others, and its scores would be too good.",
            f"{ways_on} With splits_final.json beside plans.json, segrely can tell.",
        )
    return statuses
