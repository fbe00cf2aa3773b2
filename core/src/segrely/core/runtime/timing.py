"""The time that a run spends in each stage."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from segrely.core.runtime.processes import in_parent

TIMINGS_FILE = "timings.json"


def is_timings(path: Path) -> bool:
    """Whether the file holds a run's timings, and nothing else."""
    try:
        keys = json.loads(path.read_bytes()).keys() if path.name == TIMINGS_FILE else ()
    except (OSError, ValueError, AttributeError, RecursionError):
        return False
    return {*keys} == {"format_version", "wall_seconds", "stage_seconds"}


class StageTimes:
    """Seconds of wall time, summed over the workers, so they add up to more than the run."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._lock = threading.Lock()
        self._started = time.monotonic()
        self._record = in_parent(self._add, waits=False)

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._record(stage, time.monotonic() - started)

    def _add(self, stage: str, seconds: float) -> None:
        with self._lock:
            self._seconds[stage] = self._seconds.get(stage, 0.0) + seconds

    def as_document(self) -> dict[str, Any]:
        return {
            "wall_seconds": round(time.monotonic() - self._started, 3),
            "stage_seconds": {stage: round(spent, 3) for stage, spent in self._seconds.items()},
        }

    def __str__(self) -> str:
        return ", ".join(f"{stage} {spent:.1f} s" for stage, spent in self._seconds.items())
