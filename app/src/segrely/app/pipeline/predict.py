"""The `predict` step."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

from segrely.app.pipeline.options import ModelOpener
from segrely.app.pipeline.prediction_output import PredictionOutput
from segrely.core.cases.case_files import CaseFiles
from segrely.core.cases.scans import check_grids, checksum_of, read_scans
from segrely.core.errors import InputError, noting, raise_together
from segrely.core.image.brain import brain_of
from segrely.core.image.volume import Grid
from segrely.core.runtime.outputs import locked
from segrely.core.runtime.progress import Progress
from segrely.core.runtime.timing import StageTimes
from segrely.core.runtime.workers import run_each, worker_count
from segrely.prep.intake.search import find_cases
from segrely.schemas.cohort import read_patterns
from segrely.schemas.prediction_files import MAPS
from segrely.schemas.timings import record_timings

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
    with locked(out), ExitStack() as stack:
        output = PredictionOutput(out, grids, masks_only=masks_only)
        engine = stack.enter_context(open_model(times))
        records: dict[str, dict[str, Any]] = {}

        def predict_all(task: str, batch: Sequence[CaseFiles]) -> None:
            progress = Progress(task, len(batch), "samples")

            def predict_sample(sample: CaseFiles) -> tuple[str, dict[str, Any]]:
                with times("reading"):
                    receipt, scans = output.receipt(sample, engine), read_scans(sample)
                    checksum = checksum_of(scans)
                predicted = engine.predict(scans, sample.name)
                record = {"checksum": checksum, "member_dice": predicted.member_dice}
                with times("writing"):
                    predicted.round_as_stored(brain_of(scans))
                    output.write(sample.name, predicted.predictions, receipt, record)
                progress.advance()
                return sample.name, record

            if batch:
                records.update(run_each(predict_sample, batch, workers, progress))

        predict_all("Comparing with the masks in place", output.unclaimed(samples))
        records |= output.resume(samples, engine)
        waiting = [sample for sample in samples if sample.name not in records]
        if waiting and max_cpu_hours is not None and engine.inference.device == "cpu":
            at_once = min(workers, engine.samples_at_once)
            started = time.monotonic()
            predict_all("Timing the CPU", waiting[:at_once])
            rounds = math.ceil(len(waiting) / at_once)
            if rounds > 1:
                _require_within(max_cpu_hours, (time.monotonic() - started) * rounds, len(waiting))
        predict_all("Predicting", [sample for sample in waiting if sample.name not in records])
        output.finish(engine.inference, records)
        record_timings(None if masks_only else out / MAPS, times)


def _grids(data: Path, samples: Sequence[CaseFiles]) -> dict[str, Grid]:
    grids: dict[str, Grid] = {}
    problems: list[InputError] = []
    for sample in samples:
        with noting(problems):
            grids[sample.name] = check_grids(sample)
    raise_together(data, problems)
    return grids


def _require_within(max_cpu_hours: float, seconds: float, sample_count: int) -> None:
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
