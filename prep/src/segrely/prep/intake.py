"""Checking a raw cohort before any long work starts, and loading its cases."""

from dataclasses import dataclass
from pathlib import Path

from segrely.core.brain import brain_of
from segrely.core.cases import SECOND_RATER, CaseFiles, find_cases
from segrely.core.errors import InputError, raise_together
from segrely.core.labels import log_schemes, read_reference
from segrely.core.progress import Progress
from segrely.core.scans import check_grids, read_scans
from segrely.core.schemes import Scheme
from segrely.core.volume import Mask, Volume
from segrely.core.workers import run_each
from segrely.schemas.cohort import CaseInfo, Site, read_cohort, read_site
from segrely.schemas.prepared import is_sample_name


@dataclass(frozen=True, eq=False)
class Case:
    """A case in memory, in LPS order and `brats2023` labels."""

    scans: tuple[Volume, ...]
    reference: Volume
    brain: Mask
    second_rater: Volume | None = None


@dataclass(frozen=True)
class RawCase:
    files: CaseFiles
    info: CaseInfo
    scheme: Scheme | None

    def load(self) -> Case:
        scans = read_scans(self.files)
        reference, scheme = read_reference(self.files.reference, self.scheme)
        second = self.files.paths.get(SECOND_RATER)
        second_rater = read_reference(second, scheme)[0] if second else None
        return Case(scans, reference, brain_of(scans), second_rater)


def open_cohort(
    raw: Path,
    *,
    labels: Path | None = None,
    scheme: Scheme | None,
    workers: int | None,
    read_voxels: bool = False,
) -> tuple[Site, list[RawCase]]:
    """Find the cases, and refuse the cohort if any grid or reference is wrong.

    `labels` is the folder of the references, if it is not `raw`.
    """
    found = find_cases(raw, with_reference=True, labels=labels)
    if sample := next((files for files in found if is_sample_name(files.name)), None):
        raise InputError(
            sample.scans[0].parent,
            "it is already prepared.",
            "Give the raw cases alone, or use `predict` and `evaluate`.",
        )
    roots = [raw, labels] if labels else [raw]
    site = read_site(*roots)
    scheme = scheme or site.scheme
    infos = read_cohort(roots, [files.name for files in found])
    progress = Progress("Checking", len(found), "cases")

    def check(files: CaseFiles) -> Scheme | InputError:
        try:
            check_grids(files)
            if read_voxels:
                read_scans(files)
            return read_reference(files.reference, scheme)[1]
        except InputError as problem:
            return problem
        finally:
            progress.advance()

    outcomes = list(run_each(check, found, workers, progress))
    raise_together(raw, sorted((o for o in outcomes if isinstance(o, InputError)), key=str))
    log_schemes(outcome for outcome in outcomes if isinstance(outcome, Scheme))
    return site, [RawCase(files, info, scheme) for files, info in zip(found, infos, strict=True)]
