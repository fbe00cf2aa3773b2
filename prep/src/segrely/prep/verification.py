"""Checking that prepared data are still whole: the prep cube's `sanity_check`."""

from collections.abc import Sequence
from pathlib import Path

from segrely.core.cases.case_files import SAMPLE_GLOB, CaseFiles
from segrely.core.cases.file_names import REFERENCE
from segrely.core.cases.scans import check_grids, checksum_of, read_scans
from segrely.core.errors import InputError, raise_together
from segrely.core.image.formats import read_volume
from segrely.core.image.volume import require_same_grid
from segrely.core.runtime.progress import Progress
from segrely.core.runtime.workers import run_each
from segrely.core.task.labels import read_reference
from segrely.core.task.schemes import scheme_of_task
from segrely.core.task.task import Task
from segrely.schemas import prepared
from segrely.schemas.prepared import PREPARE_AGAIN, Sample
from segrely.schemas.tasks import TASK_FILE


def verify_prepared(
    data: Path, labels: Path, cases: Sequence[Sequence[Sample]], task: Task
) -> None:
    """Read every file that the index `cases` lists, and raise all problems at once."""
    expected = {data / sample.name for samples in cases for sample in samples}
    expected |= {prepared.scan_path(data, path.name, c) for path in expected for c in task.roles}
    expected |= {data / TASK_FILE} if task.needs_document else set()
    problems = [
        InputError(path, "it is no prepared scan, and a model may take it for one.", "Remove it.")
        for path in {*data.glob("*"), *data.glob(f"{SAMPLE_GLOB}/*")} - expected
    ]
    progress = Progress("Verifying", sum(map(len, cases)), "samples")

    def problems_of(samples: Sequence[Sample]) -> list[InputError]:
        found = []
        for sample in progress.counting(samples):
            try:
                _verify_sample(data, labels, sample, task, clean=samples[0])
            except InputError as problem:
                found.append(InputError(problem.source, problem.cause, PREPARE_AGAIN))
        return found

    problems += [p for found in run_each(problems_of, cases, None, progress) for p in found]
    raise_together(data, sorted(problems, key=str))


def _verify_sample(data: Path, labels: Path, sample: Sample, task: Task, *, clean: Sample) -> None:
    paths = {channel: prepared.scan_path(data, sample.name, channel) for channel in task.roles}
    reference = prepared.reference_path(labels, sample.name)
    files = CaseFiles(sample.name, {**paths, REFERENCE: reference}, task=task)
    grid = check_grids(files)
    if checksum_of(read_scans(files)) != sample.checksum:
        cause = f"its voxels are not those that {prepared.SAMPLES_FILE} records."
        raise InputError(data / sample.name, cause, PREPARE_AGAIN)
    if sample == clean:
        read_reference(reference, scheme_of_task(task))
        displays = (prepared.display_path(labels, clean.name, c.role) for c in task.displayed)
        for path in (prepared.brain_path(labels, clean.name), *displays):
            require_same_grid(path, read_volume(path).grid, reference, grid)
        return
    original = prepared.reference_path(labels, clean.name)
    if original.exists() and reference.read_bytes() != original.read_bytes():
        raise InputError(reference, f"it differs from {original}, of the same case.", PREPARE_AGAIN)
