"""The `predict` step."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from segrely.app.pipeline.options import ModelOpener
from segrely.app.pipeline.prediction_output import PredictionOutput
from segrely.app.pipeline.resumable import Resumable
from segrely.core.cases.case_files import CaseFiles
from segrely.core.cases.scans import check_grids, checksum_of, read_scans
from segrely.core.errors import InputError, noting, raise_together
from segrely.core.image.brain import cropped
from segrely.core.image.volume import Grid
from segrely.core.runtime.outputs import locked
from segrely.core.runtime.progress import Progress
from segrely.core.runtime.timing import StageTimes
from segrely.core.runtime.workers import worker_count
from segrely.prep.intake.search import find_cases
from segrely.schemas.cohort import read_patterns
from segrely.schemas.prediction_files import MAPS
from segrely.schemas.predictions import Model, SampleRecord
from segrely.schemas.reports import record_timings

log = logging.getLogger(__name__)


def predict_folder(
    data: Path,
    out: Path,
    open_model: ModelOpener,
    *,
    masks_only: bool = False,
    max_cpu_hours: float | None = None,
    workers: int | None = None,
) -> None:
    """Samples that an earlier run finished from the same scans and model are kept.

    With `max_cpu_hours`, a CPU first times a few samples, and stops if the rest is too long.
    """
    times = StageTimes()
    samples = find_cases(data, with_reference=False, patterns=read_patterns(data))
    grids = _grids(data, samples)
    workers = worker_count(workers, max(math.prod(grid.shape) for grid in grids.values()))
    with locked(out):
        output = PredictionOutput(out, grids, masks_only=masks_only)
        with open_model(times) as model:
            jobs = {s.name: _SampleJob(s, model, output, times) for s in samples}
            # First, so that nothing is written among another model's masks.
            in_place = [jobs.pop(name) for name in sorted(output.unclaimed)]
            Resumable(in_place, "samples").run("Comparing with the masks in place", workers)
            work = Resumable(list(jobs.values()), "samples")
            output.claim(redone=[name for name, job in jobs.items() if job not in work.outcomes])
            if max_cpu_hours is not None and model.inference.device == "cpu":
                _time_the_cpu(work, min(workers, model.samples_at_once), max_cpu_hours)
            records = work.run("Predicting", workers)
            output.finish(model.inference, dict(zip(jobs, records, strict=True)))
        record_timings(None if masks_only else out / MAPS, times)


@dataclass(frozen=True, eq=False)
class _SampleJob:
    sample: CaseFiles
    model: Model
    output: PredictionOutput
    times: StageTimes
    sample_count: int = 1

    def finished(self) -> SampleRecord | None:
        return self.output.earlier_record(self.sample, self.model)

    def run(self, progress: Progress) -> SampleRecord:
        with self.times("reading"):
            receipt, whole = self.output.receipt(self.sample, self.model), read_scans(self.sample)
            checksum, scans = checksum_of(whole), cropped(whole)
        predicted = self.model.predict(scans, self.sample.name)
        record = SampleRecord(checksum=checksum, member_dice=predicted.member_dice)
        with self.times("writing"):
            predicted.round_as_stored(scans.brain)
            self.output.write(self.sample.name, predicted.predictions, receipt, record)
        progress.advance()
        return record


def _grids(data: Path, samples: Sequence[CaseFiles]) -> dict[str, Grid]:
    grids: dict[str, Grid] = {}
    problems: list[InputError] = []
    for sample in samples:
        with noting(problems):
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
