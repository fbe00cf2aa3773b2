"""The `prepare` step: from a raw cohort to a site's data and labels."""

import itertools
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from segrely.app.origins import origin_of_cohort, stored_origin
from segrely.core.cases.case_files import SAMPLE_GLOB
from segrely.core.cases.scans import largest_voxel_count
from segrely.core.errors import InputError
from segrely.core.runtime.files import require_outside, write_atomically
from segrely.core.runtime.outputs import OutputFolder, in_the_way, locked
from segrely.core.runtime.processes import in_parent
from segrely.core.runtime.progress import Progress
from segrely.core.runtime.resuming import Origin, Resumable
from segrely.core.runtime.workers import worker_count
from segrely.core.task.task import Task
from segrely.prep.corruptions.corrupter import require_current_version
from segrely.prep.intake.cohort import Findings, RawCase, RawCohort, examine_cohort
from segrely.prep.samples import CaseJob, case_folder_files, sample_names, version_1_names
from segrely.schemas import prepared
from segrely.schemas.cohort.level_review import warn_of_levels
from segrely.schemas.conditions import CORRUPTIONS_VERSIONS
from segrely.schemas.prepared import Preparation, Sample, SiteSettings, write_index
from segrely.schemas.results.run_records import Stage
from segrely.schemas.study import Study
from segrely.schemas.tasks import TASK_FILE, task_text

StageListener = Callable[[Stage, Sequence[str]], None]

log = logging.getLogger(__name__)


def prepare_site(
    cohort: RawCohort,
    data: Path,
    labels: Path,
    study: Study,
    *,
    workers: int | None = None,
    on_stage: StageListener = lambda stage, cases: None,
    unattended: bool = False,
) -> None:
    """Check the cohort and write its samples, but for cases finished from the same input.

    `on_stage` is told, from any thread, which cases have reached a stage.
    An `unattended` run, as under MedPerf, drops the cases that have left the cohort.
    """
    require_current_version(study)
    for out, root in itertools.product((data, labels), cohort.roots):
        require_apart(out, root)
    findings = examine_cohort(cohort, workers)
    on_stage(Stage.CHECKED, [case.info.case for case in findings.good])
    on_stage(Stage.FAILED, list(findings.bad))
    site, cases = findings.site, findings.accept()
    warn_of_levels([case.info for case in cases], study.listed_factors, study.min_cases)
    study = _as_prepared_before(study, cases, labels)
    on_stage = in_parent(on_stage)

    def jobs_named(names: Sequence[Sequence[str]]) -> list[CaseJob]:
        pairs = zip(cases, names, strict=True)
        return [_ReportedJob(*pair, study, data, labels, on_stage) for pair in pairs]

    # A site with numbered samples keeps them, or its predictions would not pair up.
    jobs = [_as_numbered(job, findings) for job in jobs_named(version_1_names(len(cases), study))]
    if not (study.task.is_brats and any(job.finished() for job in jobs)):
        jobs = jobs_named(sample_names([case.fingerprint for case in cases], study))
        floored = (job for job in jobs if findings.inspections[job.case.info.case].has_floor)
        # A site that has such samples already goes on.
        if not any(prepared.case_folder(labels, job.names[0]).is_dir() for job in floored):
            findings.require_one_meaning(study)
    workers = worker_count(workers, largest_voxel_count(case.files for case in cases))
    with locked(labels), locked(data):
        work = Resumable(jobs, "cases")
        kept = [job for job in jobs if job in work.outcomes]
        _claim(data, labels, jobs, kept, study.task, origin_of_cohort(findings, cases), unattended)
        on_stage(Stage.PREPARED, [job.case.info.case for job in kept])
        samples = [sample for case in work.run("Preparing", workers) for sample in case]
        settings = SiteSettings(min_cases=site.min_cases, synthetic=site.synthetic)
        has_cavities = any(case.scheme and case.scheme.has_cavity for case in cases)
        about = len(findings.bad), findings.doubtful_cases, has_cavities
        write_index(labels, Preparation(study, settings, *about), samples)


def _as_numbered(job: CaseJob, findings: Findings) -> CaseJob:
    """Fit a job to a site of numbered samples, whose z-scored scans have no floor until redone."""
    found = findings.inspections[job.case.info.case]
    is_alike = not found.has_floor and found.unmarked_fingerprint == found.fingerprint
    if is_alike or job.finished():
        return job
    case = replace(job.case, fingerprint=found.unmarked_fingerprint)
    return replace(job, case=case, floors=False)


def _as_prepared_before(study: Study, cases: Sequence[RawCase], labels: Path) -> Study:
    """Keep a site's version of the corruptions, or its predictions would not pair up.

    The names of its samples tell the version, also where a run was stopped before the index.
    """
    for version in set(CORRUPTIONS_VERSIONS) - {study.corruptions_version}:
        other = study.in_version(version)
        if not study.differs_in_version_alone(other):
            continue
        names = sample_names([case.fingerprint for case in cases], other)
        names += version_1_names(len(cases), other)
        if not any(prepared.case_folder(labels, clean).is_dir() for clean, *_ in names):
            continue
        if study.is_version_fixed:
            raise InputError(
                labels,
                f"it holds these cases under version {version} of the corruptions, and the study "
                f"asks for version {study.corruptions_version}. Every sample would be replaced, "
                "and no prediction would fit.",
                f"Choose a new output folder, or keep this site with the line "
                f"`corruptions_version: {version}` in a study file.",
            )
        warn_of_kept_version(labels, other, study)
        return other
    return study


def warn_of_kept_version(folder: Path, kept: Study, default: Study) -> None:
    """Warn that `folder` keeps its version of the corruptions, and not the default's."""
    log.warning(
        "%s was made with version %d of the corruptions, and keeps it. Its results do not pool "
        "with those of version %d, which a new output folder would get.",
        *(folder, kept.corruptions_version, default.corruptions_version),
    )


def require_apart(out: Path, raw: Path) -> None:
    """Refuse an output folder that lies in the raw one, or holds it."""
    cause = f"it overlaps {raw}, so cases could be replaced, or samples be taken for cases."
    require_outside(out, raw, cause, "Choose an output folder outside the raw one.", both_ways=True)


@dataclass(frozen=True, eq=False)
class _ReportedJob(CaseJob):
    """A case's job that tells `on_stage` how it ended."""

    on_stage: StageListener

    def run(self, progress: Progress) -> list[Sample]:
        """Prepare the case, and report it as prepared or failed."""
        try:
            samples = super().run(progress)
        except InputError:
            self.on_stage(Stage.FAILED, [self.case.info.case])
            raise
        self.on_stage(Stage.PREPARED, [self.case.info.case])
        return samples


def _claim(
    data: Path,
    labels: Path,
    jobs: Sequence[CaseJob],
    finished: Collection[CaseJob],
    task: Task,
    origin: Origin,
    unattended: bool,
) -> None:
    """Claim both folders. The journals lie in `labels`: models take all in `data` for samples."""
    samples = [name for job in jobs for name in job.names]
    kept = {name for job in finished for name in job.names}
    references = {name: prepared.reference_path(labels, name).name for name in samples}
    # The first goes first, since it says that all else is complete.
    entries = [prepared.PREPARATION_FILE, prepared.SAMPLES_FILE, prepared.CASES]
    entries += references.values()
    of_labels = OutputFolder(
        labels,
        ".written.json",
        origin,
        main_file=prepared.SAMPLES_FILE,
        exclusive=True,
        older_origin=lambda: stored_origin(labels / prepared.SAMPLES_FILE),
        unattended=unattended,
    )
    of_data = OutputFolder(data, str(labels.absolute() / ".written-data.json"), exclusive=True)
    kept_labels = {each for name in kept for each in (f"{prepared.CASES}/{name}", references[name])}
    of_labels.check(entries, keep=kept_labels)
    described = [TASK_FILE] if task.needs_document else []
    of_data.check([*samples, *described], keep=kept)
    for path in data.glob(f"{SAMPLE_GLOB}/[!.]*"):
        if path not in (prepared.scan_path(data, path.parent.name, c) for c in task.roles):
            raise in_the_way(path)
    for path in (labels / prepared.CASES).glob(f"{SAMPLE_GLOB}/[!.]*"):
        if path not in case_folder_files(labels, path.parent.name, task):
            raise in_the_way(path)
    of_labels.claim(entries, keep=kept_labels)
    of_data.claim([*samples, *described], keep=kept)
    for name in described:
        write_atomically(data / name, task_text(task))
