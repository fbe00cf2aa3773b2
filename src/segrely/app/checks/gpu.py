"""The `check-gpu` command: parity, speed and memory of a device, with no data or weights."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from segrely.app.pipeline.case_store import CaseStore
from segrely.app.pipeline.options import ModelOptions
from segrely.app.pipeline.study import study_cases
from segrely.core.image.probability_codes import as_fractions
from segrely.core.image.volume import Array
from segrely.core.runtime.progress import StageTimes
from segrely.core.runtime.resources import usable_cpus
from segrely.core.runtime.workers import worker_count
from segrely.core.task.brats import BRATS
from segrely.model import gpu_check
from segrely.model.device.devices import Device, choose_devices
from segrely.model.nnunet.folders import find_checkpoints
from segrely.model.nnunet.members import load_members
from segrely.prep.intake.cohort import Case, RawCase, RawCohort, examine_cohort
from segrely.prep.phantoms import write_phantoms
from segrely.schemas.parameters import RunOptions
from segrely.schemas.predictions.records import EAGER
from segrely.schemas.predictors import SINGLE, PredictorSettings
from segrely.schemas.study import PRESETS

_PAPER_CASES, _MEMBERS = 271, 3
# Stored maps have steps of up to 0.008, and float16 alone is off by as much on a healthy card.
_PROBABILITY_TOLERANCE = 0.02
_LABEL_TOLERANCE = 0.002
_PHANTOMS = 4

log = logging.getLogger(__name__)


def check_device(
    device: str, *, small: bool, variants: Sequence[str], time_stock: bool, workers: int | None
) -> dict[str, Any]:
    """Measure a device on phantoms with untrained networks, and return the command's report."""
    devices = choose_devices(device)
    first = devices[0]
    with TemporaryDirectory(prefix="segrely-gpu-") as folder:
        scratch = Path(folder)
        spacing_mm = gpu_check.SMALL.spacing_mm if small else 2.0
        raw = scratch / "raw"
        write_phantoms(raw, _PHANTOMS, seed=0, spacing_mm=spacing_mm, brats_grid=not small)
        cases = examine_cohort(RawCohort(raw, task=BRATS), workers).accept()
        case = cases[0].load()
        log.info("Making %d untrained networks", _MEMBERS)
        models = tuple(scratch / f"seed{seed}" for seed in range(_MEMBERS))
        for seed, model in enumerate(models):
            size = gpu_check.SMALL if small else gpu_check.RESENC_L
            gpu_check.write_trial_model(model, size, seed, case.crop, case.reference, first)
        log.info("Timing the variants")
        chosen = list(dict.fromkeys([EAGER, *variants]))
        member = load_members(models[:1], task=BRATS)[0]
        measured = gpu_check.measure_variants(member, case.crop, first, chosen)
        speeds = {
            name: found["ms_per_pass"] or math.inf
            for name, found in measured.items()
            if found and (found["difference_from_fp32"] or 0) <= _PROBABILITY_TOLERANCE
        }
        fastest = min(speeds, key=speeds.__getitem__, default=EAGER)
        runs = {
            name: ModelOptions(models, RunOptions(variant=name), device, task=BRATS)
            for name in (EAGER, fastest)
        }
        parity = _parity_with_stock(runs, case)
        studies = {
            name: _timed_study(options, cases, devices, workers, small=small)
            for name, options in runs.items()
        }
        stock = _stock_seconds(models[0], cases, first, scratch) if time_stock else None
    per_sample = {name: each["seconds"] / each["samples"] for name, each in studies.items()}
    is_as_stock = all(
        found["probability_difference"] <= _PROBABILITY_TOLERANCE
        and found["changed_labels"] <= _LABEL_TOLERANCE
        for found in parity.values()
    )
    samples = _PAPER_CASES * len(PRESETS["standard"].conditions)
    return {
        **gpu_check.describe_devices(devices),
        "cpu_cores": usable_cpus(),
        "network": "small" if small else "ResEnc-L",
        "variants": measured,
        "fastest_accurate_variant": fastest,
        "against_stock": parity,
        "study": studies,
        "projected_minutes_for_271_cases": {
            name: None if seconds is None else seconds * samples / 60
            for name, seconds in (per_sample | {"stock_inference_alone": stock}).items()
        },
        "passed": EAGER in speeds and is_as_stock,
    }


def _parity_with_stock(runs: Mapping[str, ModelOptions], case: Case) -> dict[str, dict[str, float]]:
    """Compare with stock nnU-Net in the foreground, outside which its float16 sums underflow."""

    def in_foreground(options: ModelOptions) -> tuple[Array, Array]:
        opener = replace(options, sources=options.sources[:1]).opener(PredictorSettings((SINGLE,)))
        with opener(StageTimes(), None) as engine:
            prediction = engine.predict(case.crop, "a phantom").predictions[SINGLE]
        foreground = case.crop.foreground.values
        maps = [counts.values[foreground] for counts in prediction.maps.probabilities.values()]
        return as_fractions(np.stack(maps)), prediction.labels.values[foreground]

    stock_maps, stock_labels = in_foreground(replace(runs[EAGER], stock=True))
    labelled, parity = max(int(np.count_nonzero(stock_labels)), 1), {}
    for name, options in runs.items():
        maps, labels = in_foreground(options)
        parity[name] = {
            "probability_difference": float(np.abs(maps - stock_maps).max()),
            "changed_labels": float(np.count_nonzero(labels != stock_labels) / labelled),
        }
    return parity


def _timed_study(
    options: ModelOptions,
    cases: Sequence[RawCase],
    devices: Sequence[Device],
    workers: int | None,
    *,
    small: bool,
) -> dict[str, Any]:
    """Time two cases a worker, from reading to scores, without loading and the statistics."""
    study, times = PRESETS["quick" if small else "standard"], StageTimes()
    repeated = [
        replace(case := cases[index % len(cases)], info=replace(case.info, case=str(index)))
        for index in range(2 * worker_count(workers))
    ]
    with (
        TemporaryDirectory(prefix="segrely-") as work,
        gpu_check.peak_memory(devices) as memory,
        options.opener(study.predictor_settings)(times, cases[0].files) as engine,
        gpu_check.busy_share(devices[0]) as busy,
    ):
        started = time.monotonic()
        study_cases(repeated, engine, study, CaseStore(Path(work)), times, workers=workers)
        seconds = time.monotonic() - started
    return {
        "samples": len(repeated) * len(study.conditions),
        "seconds": seconds,
        **busy,
        **memory,
        "stage_seconds": times.as_document()["stage_seconds"],
    }


def _stock_seconds(
    model: Path, cases: Sequence[RawCase], device: Device, scratch: Path
) -> float | None:
    """Stock's seconds a sample for all members, by two runs' difference, so without start-up."""
    (checkpoint,), seconds = find_checkpoints([model]), {}
    for count in (3, 12):
        log.info("Timing stock nnU-Net on %d samples", count)
        files = [replace(cases[n % len(cases)].files, name=f"case{n}") for n in range(count)]
        out = scratch / f"stock{count}"
        seconds[count] = _MEMBERS * gpu_check.stock_predict(
            checkpoint, files, out, device=str(device)
        )
        seconds[count] += gpu_check.stock_ensemble([out] * _MEMBERS, scratch / f"ensemble{count}")
    return (seconds[12] - seconds[3]) / (12 - 3) if seconds[12] > seconds[3] else None
