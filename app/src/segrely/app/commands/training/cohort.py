"""Reading the cohort: first for what identifies its cases, and then into nnU-Net's layout."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

from segrely.core.cases.scans import checksum_of
from segrely.core.errors import InputError
from segrely.core.runtime.workers import map_cases
from segrely.core.task.task import STORED_IGNORE_LABEL
from segrely.model.training.workspace import Workspace
from segrely.prep.intake.cohort import Case, RawCase
from segrely.schemas.splits import SplitCase


def identify(cases: Sequence[RawCase], workers: int | None) -> list[SplitCase]:
    return map_cases("Reading", lambda case: _identity(case, case.load()), cases, workers)


def convert(
    cases: Sequence[RawCase], known: Sequence[SplitCase], space: Workspace, workers: int | None
) -> None:
    missing = [number for number in range(len(cases)) if not space.reference_file(number).is_file()]
    if not missing:
        return

    def write(number: int) -> None:
        case = cases[number].load()
        if _identity(cases[number], case) != replace(known[number], fold=None):
            cause = "its files changed while they were being read."
            raise InputError(known[number].case, cause, "Train into another folder.")
        space.write_case(number, case.scans, case.reference)

    map_cases("Converting", write, missing, workers)


def _identity(raw: RawCase, case: Case) -> SplitCase:
    spacing = repr(case.scans[0].grid.spacing_mm).encode()
    reference = zlib.crc32(
        spacing, checksum_of([case.reference.with_ignored_as(STORED_IGNORE_LABEL)])
    )
    return SplitCase(raw.info.case, raw.info.patient, checksum_of(case.scans), reference)
