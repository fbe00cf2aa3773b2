"""Giving each patient's cases one fold."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from segrely.core.errors import InputError
from segrely.schemas.cohort import COHORT_FILE
from segrely.schemas.splits import SplitCase

# nnU-Net's own, so that a cohort with one case a patient gets the folds that nnU-Net would make.
_SPLIT_SEED = 12345
_HELD_OUT_SHARE = 0.2

log = logging.getLogger(__name__)


def with_folds(
    cases: Sequence[SplitCase], declared: Mapping[str, str], folds: int | None
) -> tuple[SplitCase, ...]:
    """`declared` is the cohort's `fold` column by case. Without `folds`, only fold 0 is made."""
    groups = _patients(cases)
    if any(declared.values()):
        numbers = _declared_folds(groups, declared, folds)
    else:
        numbers = _drawn_folds(len(groups), folds)
    held_out_by = {
        case: number if number < (folds or 1) else None
        for group, number in zip(groups, numbers, strict=True)
        for case in group
    }
    return tuple(replace(case, fold=held_out_by[case.case]) for case in cases)


def _patients(cases: Sequence[SplitCase]) -> list[list[str]]:
    """Each patient's cases, in the order of the cases' names."""
    groups: dict[str, list[str]] = {}
    for case in sorted(cases, key=lambda case: case.case):
        groups.setdefault(case.patient, []).append(case.case)
    return list(groups.values())


def _drawn_folds(patients: int, folds: int | None) -> list[int]:
    if patients < (folds or 2):
        raise InputError(
            "--folds" if folds else "the cohort",
            f"it needs at least {folds or 2} patients, and there are {patients}.",
            "Add cases, or give fewer folds." if folds else "Add cases: some are held out.",
        )
    shuffled = np.random.RandomState(_SPLIT_SEED).permutation(patients)
    cuts = folds or [max(round(patients * _HELD_OUT_SHARE), 1)]
    numbers = np.zeros(patients, int)
    for number, part in enumerate(np.array_split(shuffled, cuts)):
        numbers[part] = number
    return [int(number) for number in numbers]


def _declared_folds(
    groups: Sequence[Sequence[str]], declared: Mapping[str, str], folds: int | None
) -> list[int]:
    remove = "or remove the column to have them drawn."
    if missing := [case for case, fold in declared.items() if not fold]:
        cause = f"case {missing[0]} has no fold, though others have."
        raise InputError(COHORT_FILE, cause, f"Give every case one, {remove}")
    for group in groups:
        if len({declared[case] for case in group}) > 1:
            cause = f"the cases {', '.join(group)} are one patient's, but lie in different folds."
            raise InputError(COHORT_FILE, cause, f"Give them one fold, {remove}")
    # Shorter names first, so that 10 follows 9.
    names = sorted(set(declared.values()), key=lambda name: (len(name), name))
    if len(names) < 2 or folds not in (None, len(names)):
        cause = f"it declares {len(names)} folds, and training needs {folds or 'at least 2'}."
        raise InputError(COHORT_FILE, cause, f"Make the column and --folds agree, {remove}")
    log.info("The folds of %s, numbered from 0: %s", COHORT_FILE, ", ".join(names))
    return [names.index(declared[group[0]]) for group in groups]
