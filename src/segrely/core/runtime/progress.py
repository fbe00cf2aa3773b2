"""What a running command shows: its progress, warnings and errors, and the time of each stage.

Progress is log lines, which suit a terminal, a log file and MedPerf's silence limit alike.
"""

import json
import logging
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, TypeVar

from segrely.core.errors import InputError
from segrely.core.runtime.processes import in_parent

Item = TypeVar("Item")

SECONDS_BETWEEN_LINES = 5.0

TIMINGS_FILE = "timings.json"

log = logging.getLogger(__name__)


class Progress:
    """Counts finished units from any thread or worker process.

    Once its `with` block is left, `advance` raises, which stops workers that are mid-case.
    """

    def __init__(self, task: str, total: int, unit: str) -> None:
        self._task, self._total, self._unit = task, total, unit
        self._done = 0
        self._closed = False
        self._started = self._last_line = time.monotonic()
        self._lock = threading.Lock()
        self.advance = in_parent(self._advance)

    def __enter__(self) -> Self:
        log.info("%s: 0/%d %s", self._task, self._total, self._unit)
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True

    def counting(self, items: Iterable[Item]) -> Iterator[Item]:
        """Advance each time the caller has dealt with an item."""
        for item in items:
            yield item
            del item  # Or it would stay in memory while the next is made.
            self.advance()

    def _advance(self) -> None:
        if self._closed:
            raise CancelledError
        with self._lock:
            self._done += 1
            now = time.monotonic()
            elapsed = now - self._started
            if self._done == self._total:
                timing = f"took {timedelta(seconds=round(elapsed))}"
            elif now - self._last_line >= SECONDS_BETWEEN_LINES:
                left = elapsed / self._done * (self._total - self._done)
                timing = f"about {timedelta(seconds=round(left))} left"
            else:
                return
            self._last_line = now
            log.info("%s: %d/%d %s, %s", self._task, self._done, self._total, self._unit, timing)


class _LineFormatter(logging.Formatter):
    """Shows a message bare, or after "Warning: "."""

    def format(self, record: logging.LogRecord) -> str:
        """Give the bare message, marked if it is a warning."""
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


@contextmanager
def console(*, debug: bool, debug_option: str = "--debug") -> Iterator[None]:
    """Show the log and errors on standard error. Exit with 2 for bad input, and 1 for any other."""
    seen: Counter[str] = Counter()

    # A file may be opened several times in a run, and its warning shows once.
    def is_new(record: logging.LogRecord) -> bool:
        seen[record.getMessage()] += record.levelno >= logging.WARNING
        return record.levelno < logging.WARNING or seen[record.getMessage()] == 1

    handler = logging.StreamHandler()
    handler.setFormatter(_LineFormatter())
    handler.addFilter(is_new)
    log = logging.getLogger("segrely")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    except Exception as error:
        if debug:
            raise
        if isinstance(error, InputError):
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2)
        hint = f"Run again with {debug_option} to see where."
        sys.exit(f"Error: {type(error).__name__}: {error}\n  {hint}")
    finally:
        log.removeHandler(handler)


def is_timings(path: Path) -> bool:
    """Whether the file holds a run's timings, and nothing else."""
    try:
        keys = json.loads(path.read_bytes()).keys() if path.name == TIMINGS_FILE else ()
    except (OSError, ValueError, AttributeError, RecursionError):
        return False
    return {*keys} == {"format_version", "wall_seconds", "stage_seconds"}


class StageTimes:
    """Each stage's wall time, summed over the workers, so they add up to more than the run."""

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
        """The seconds so far, as timings.json holds them."""
        return {
            "wall_seconds": round(time.monotonic() - self._started, 3),
            "stage_seconds": {stage: round(spent, 3) for stage, spent in self._seconds.items()},
        }

    def __str__(self) -> str:
        return ", ".join(f"{stage} {spent:.1f} s" for stage, spent in self._seconds.items())
