#!/usr/bin/env python
"""The host's share of a study: its CPU time a sample, and its throughput by workers.

The models first run once on each case. A stand-in for the device then only waits, and gives those
answers again. So the time that torch takes to queue a GPU's work is not counted.
"""

import argparse
import os
import threading
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from segrely.app.pipeline.case_store import CaseStore
from segrely.app.pipeline.study import study_cases
from segrely.core.runtime.progress import StageTimes
from segrely.core.runtime.resources import reuse_freed_memory
from segrely.core.task.brats import BRATS
from segrely.model.opening import open_engine
from segrely.prep.intake.cohort import RawCohort, examine_cohort
from segrely.schemas.study import PRESETS

# Five minutes, for the paper's 3,252 samples.
DEVICE_SECONDS = 0.092


class StandIn:
    fingerprint = "stand-in"

    def __init__(self, real: Any) -> None:
        self._real, self._device = real, threading.Lock()
        self._answers: dict[Any, Any] = {}

    def predict(self, *_: Any) -> None:
        raise NotImplementedError

    def keep(self, scans: Any, *others: Any) -> Any:
        key = scans.channels[0].stored.size
        if key not in self._answers:
            self._answers[key] = self._real.keep(scans, *others)
        return key

    def total(self, key: int, sample: Any, name: str) -> Any:
        if (asked := (key, sample.kind, sample.level)) not in self._answers:
            self._answers[asked] = self._real.total(self._answers[key], sample, name)
        with self._device:
            time.sleep(DEVICE_SECONDS)
        return self._answers[asked]

    def maps_at(self, key: int, index: int) -> Any:
        return self._real.maps_at(self._answers[key], index)

    def least_sure(self, key: int) -> Any:
        if (asked := (key, "least sure")) not in self._answers:
            self._answers[asked] = self._real.least_sure(self._answers[key])
        return self._answers[asked]

    def drop(self, key: int) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of BraTS cases")
    parser.add_argument("--model", type=Path, action="append", required=True)
    parser.add_argument("--cases", type=int, default=4, help="so many, spread over the folder")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    options, study = parser.parse_args(), PRESETS["standard"]
    reuse_freed_memory()
    cases = examine_cohort(RawCohort(options.data, task=BRATS), None).accept()
    cases = cases[:: max(len(cases) // options.cases, 1)][: options.cases]

    def run(model: Any, copies: int, workers: int | None) -> tuple[float, float, StageTimes]:
        named = [
            replace(c, info=replace(c.info, case=str(n))) for n, c in enumerate(cases * copies)
        ]
        before, times, samples = os.times(), StageTimes(), len(named) * len(study.conditions)
        with TemporaryDirectory() as store:
            study_cases(named, model, study, CaseStore(Path(store)), times, workers=workers)
        spent = [now - then for now, then in zip(os.times(), before, strict=True)]
        return sum(spent[:4]) / samples, samples / spent[4], times

    with open_engine(options.model, resident=True, task=BRATS) as engine:
        run(stand_in := StandIn(engine), 1, None)
        print(f"{'workers':8}{'CPU s a sample':>16}{'samples a second':>18}")
        for workers in options.workers:
            seconds, rate, times = run(stand_in, 2, workers)
            print(f"{workers:<8}{seconds:16.3f}{rate:18.2f}   {times}")


if __name__ == "__main__":
    main()
