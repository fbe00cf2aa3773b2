"""The `predict` step: running a model over a folder of samples."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from isal import isal_zlib

from segrely.app.pipeline import training_cases
from segrely.app.pipeline.arrivals import batches_in, note_arrivals
from segrely.app.pipeline.options import ModelOpener
from segrely.app.pipeline.prediction_output import PredictionOutput
from segrely.app.pipeline.training_cases import ALLOWED, HELD_OUT, CaseSource, Statuses
from segrely.core.cases.case_files import SAMPLE_GLOB, CaseFiles, is_sample_name
from segrely.core.cases.quality import ORIENTATION, VOXEL_SIZE, QualityWarning, refusals
from segrely.core.cases.scans import check_grids, checksum_of, read_scans
from segrely.core.errors import InputError, collect_errors, raise_together
from segrely.core.image.foreground import CroppedScans, cropped
from segrely.core.image.headers import CORRECT_UNITS, odd_voxel_size
from segrely.core.image.volume import Grid
from segrely.core.runtime.outputs import locked
from segrely.core.runtime.processes import in_parent
from segrely.core.runtime.progress import Progress, StageTimes
from segrely.core.runtime.resuming import Resumable
from segrely.core.runtime.workers import worker_count
from segrely.core.task.descriptions import oriented
from segrely.core.task.task import Task
from segrely.prep.intake.quality_checks import unknown_orientation
from segrely.prep.intake.search import find_cases
from segrely.schemas.cohort.site_files import CaseInfo, accepted_in, read_cohort
from segrely.schemas.cohort.training import MemberSplit
from segrely.schemas.predictions.folder import MAPS
from segrely.schemas.predictions.records import Model, SampleOutput, SampleRecord
from segrely.schemas.prepared import LABELS, PREPARATION_FILE, read_index, reference_path
from segrely.schemas.results.run_records import record_timings
from segrely.schemas.tasks import TASK_FILE, read_task, require_same_orientation

log = logging.getLogger(__name__)


def predict_folder(
    data: Path,
    out: Path,
    open_model: ModelOpener,
    *,
    masks_only: bool = False,
    max_cpu_hours: float | None = None,
    workers: int | None = None,
    splits: Sequence[MemberSplit | None] = (),
    refuses_training_cases: bool = False,
    task: Task,
    samples: Sequence[CaseFiles] = (),
    infos: Sequence[CaseInfo] = (),
    is_same_function: bool = False,
) -> None:
    """Predict each sample, but for those that a run finished from the same scans and model.

    With `max_cpu_hours`, a CPU first times a few samples, and stops if the rest is too long.
    `splits` tell which cases each member was trained on. `samples` are by default all in `data`.
    `infos` are their rows of `cohort.csv`. With `is_same_function`, unnamed weights keep a
    finished run's work, if it repeats one sample.
    """
    times = StageTimes()
    may_read_references = not samples
    samples = samples or find_cases(data, task, references="unread").complete_cases()
    grids = _grids(data, samples)
    # Prepared samples have passed the checks of their cohort.
    raw = {s.scans[0]: grids[s.name] for s in samples if not is_sample_name(s.name)}
    require_sound_headers(data, raw, is_turned=bool(task.orientation))
    voxels = max(math.prod(grid.shape) for grid in grids.values())
    workers = worker_count(workers, voxels, len(task.regions))
    statuses = _statuses(data, samples, splits, may_read_references, workers)
    if refuses_training_cases:
        fix = f"Leave out --masks-only, which cannot mark them, or give {ALLOWED}."
        training_cases.cases_to_score(statuses, None, data, fix)
    if seen := sum(map(bool, statuses.values())):
        log.warning(
            "The model was trained on the patients of %d of the %d samples. To score them, "
            "`evaluate` will need %s or %s.",
            *(seen, len(samples), HELD_OUT, ALLOWED),
        )
    with locked(out):
        output = PredictionOutput(out, grids, task, masks_only=masks_only)
        with open_model(times, samples[0]) as model:
            output.require_same_origin(samples, model)
            predict = in_parent(model.predict)
            jobs = {s.name: _SampleJob(s, model, predict, output, times) for s in samples}
            # First, so that nothing is written among another model's masks.
            in_place = [jobs.pop(name) for name in sorted(output.unclaimed)]
            Resumable(in_place, "samples").run("Comparing with the masks in place", workers)
            if model.fingerprint is None and (output.trusts_receipts or is_same_function):
                output.trusts_receipts = True
                output.trusts_receipts = _repeats_earlier_work(jobs.values())
            work = Resumable(list(jobs.values()), "samples")
            # The claim removes the manifest, which lists the cases that came earlier.
            batches = batches_in(out) if raw and not masks_only else None
            output.claim(redone=[name for name, job in jobs.items() if job not in work.outcomes])
            if batches is not None:
                note_arrivals(out, data, list(jobs), task, batches, infos)
            if max_cpu_hours is not None and model.inference.device == "cpu":
                _time_the_cpu(work, min(workers, model.samples_at_once), max_cpu_hours)
            records = dict(zip(jobs, work.run("Predicting", workers), strict=True))
            output.finish(model.inference, records, statuses)
        record_timings(None if masks_only else out / MAPS, times)


def as_prepared(task: Task, data: Path) -> Task:
    """The task in the orientation of prepared samples, whose results will be filed under theirs."""
    if not (task.needs_document and (data / TASK_FILE).is_file() and any(data.glob(SAMPLE_GLOB))):
        return task
    own = read_task(data / TASK_FILE)
    if task.orientation:
        require_same_orientation(data, "prepared", own, task)
    return oriented(task, own.orientation, data / TASK_FILE)


@dataclass(frozen=True, eq=False)
class _SampleJob:
    """Predicting one sample, as a job of `Resumable`."""

    sample: CaseFiles
    model: Model
    predict: Callable[[CroppedScans, str], SampleOutput]
    output: PredictionOutput
    times: StageTimes
    sample_count: int = 1

    def finished(self) -> SampleRecord | None:
        """Give the sample's record if an earlier run finished it."""
        if found := self.output.earlier_values(self.sample, self.model):
            return SampleRecord(checksum=found["checksum"], member_dice=found["member_dice"])
        return None

    def run(self, progress: Progress) -> SampleRecord:
        """Read the sample, predict it, and write its files and its receipt."""
        with self.times("reading"):
            receipt, whole = self.output.receipt(self.sample, self.model), read_scans(self.sample)
            checksum, scans = checksum_of(whole), cropped(whole)
        predicted = self.predict(scans, self.sample.name).in_view_of(scans)
        record = SampleRecord(checksum=checksum, member_dice=predicted.member_dice)
        noted = {} if self.model.fingerprint else {"output": _checksum_of(predicted)}
        with self.times("writing"):
            self.output.write(self.sample.name, predicted.predictions, receipt, {**record, **noted})
        progress.advance()
        return record


def _repeats_earlier_work(jobs: Iterable[_SampleJob]) -> bool:
    """Whether a function repeats its output, which alone tells that it is an earlier run's."""
    for job in jobs:
        if earlier := job.output.earlier_values(job.sample, job.model):
            scans = cropped(read_scans(job.sample))
            again = job.model.predict(scans, job.sample.name).in_view_of(scans)
            if _checksum_of(again) == earlier.get("output"):
                return True
            log.info("The model's output for %s has changed, so it starts afresh.", job.sample.name)
            break
    return False


def _checksum_of(output: SampleOutput) -> int:
    checksum = 0
    for each in output.predictions.values():
        for crop in (each.labels, *(crop for maps in each.maps for crop in maps.values())):
            checksum = isal_zlib.crc32(crop.values.ravel(order="F").data, checksum)
    return checksum


def _statuses(
    data: Path,
    samples: Sequence[CaseFiles],
    splits: Sequence[MemberSplit | None],
    may_read_references: bool,
    workers: int | None,
) -> Statuses:
    """Tell which samples were trained on. It is done here, so that no patient's name leaves."""
    if not any(splits):
        return {}

    def statuses_of(sources: Sequence[CaseSource]) -> Statuses:
        identities = training_cases.identify(sources, splits, workers)
        return training_cases.training_statuses(identities, splits)

    names, task = [sample.name for sample in samples], samples[0].task
    if not any(map(is_sample_name, names)):
        references = {}
        with suppress(InputError):
            if may_read_references:
                found = find_cases(data, task, references="alone").complete_cases()
                references = {case.name: case.reference for case in found}
        infos = read_cohort([data], names, task, accepted=accepted_in(data))
        sources = [
            CaseSource(info, sample, references.get(info.case))
            for info, sample in zip(infos, samples, strict=True)
        ]
        return statuses_of(sources)
    # The index of the labels knows the names that those of the samples hide.
    labels = data.resolve().parent / LABELS
    cases = read_index(labels)[1] if (labels / PREPARATION_FILE).is_file() else []
    if {sample.name for case in cases for sample in case} >= set(names):
        sources = [
            CaseSource(clean.info, clean.checksum, reference_path(labels, clean.name))
            for clean, *_ in cases
        ]
        by_case = statuses_of(sources)
        by_sample = {sample.name: by_case[sample.info.case] for case in cases for sample in case}
        return {name: by_sample[name] for name in names}
    # Without it, voxels can show that a sample was seen, and nothing that its patient was not.
    sources = [CaseSource(CaseInfo(s.name, s.name, "", "", ""), s, None) for s in samples]
    return {name: status or None for name, status in statuses_of(sources).items()}


def require_sound_headers(folder: Path, grids: Mapping[Path, Grid], *, is_turned: bool) -> None:
    """Stop for headers that would spoil masks and volumes, where no cohort is examined.

    `grids` has one file of each case. `is_turned` says that a model gets all in one orientation.
    """
    found: dict[str, list[QualityWarning]] = {}
    for path, grid in grids.items():
        own = found[str(path)] = []
        if cause := odd_voxel_size(grid):
            own.append(QualityWarning(VOXEL_SIZE, path, cause, CORRECT_UNITS))
        if is_turned and (problem := unknown_orientation(grid)):
            own.append(QualityWarning(ORIENTATION, path, *problem))
    if any(found.values()):
        raise_together(folder, refusals(found, accepted_in(folder)))


def _grids(data: Path, samples: Sequence[CaseFiles]) -> dict[str, Grid]:
    grids: dict[str, Grid] = {}
    problems: list[InputError] = []
    for sample in samples:
        with collect_errors(problems):
            grids[sample.name] = check_grids(sample)
    raise_together(data, problems)
    return grids


def _time_the_cpu(work: Resumable[SampleRecord], at_once: int, max_cpu_hours: float) -> None:
    if (sample_count := len(work.waiting)) <= at_once:
        return
    started = time.monotonic()
    work.run("Timing the CPU", at_once, at_most=at_once)
    seconds = (time.monotonic() - started) * math.ceil(sample_count / at_once)
    projected = f"{timedelta(seconds=round(seconds))} for {sample_count} samples"
    log.info("No GPU is in use. Projected time on this CPU: %s.", projected)
    if seconds > max_cpu_hours * 3600:
        raise InputError(
            "max_cpu_hours",
            f"no GPU is in use, and the projected {projected} passes the limit of "
            f"{max_cpu_hours:g} hours.",
            "Give the container a GPU: run `medperf --gpus all ...`, or add --gpus to `segrely "
            "benchmark`. If you did, check its driver. The model's owner sets the limit.",
        )
