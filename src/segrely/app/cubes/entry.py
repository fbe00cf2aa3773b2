"""A cube's command line: `TASK --name=path ...`, as MedPerf and mlcube both call it."""

import argparse
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from segrely.app.cubes.description import MODEL, WEIGHTS_INSIDE, Cube
from segrely.core import VERSION
from segrely.core.errors import InputError
from segrely.core.runtime.processes import cpu_seconds_of_workers
from segrely.core.runtime.progress import console
from segrely.core.runtime.resources import reuse_freed_memory

# Just over the gap between progress lines, so that steady progress needs no heartbeat.
_SECONDS_OF_SILENCE = 6.0
_LEAST_CPU_SHARE = 0.01
# Left alone, these libraries want a home, or the user's name, and a container may have neither.
_CACHE_VARIABLES = (
    *("MPLCONFIGDIR", "XDG_CACHE_HOME"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"),
)
CHALLENGE = "challenge"
_CHALLENGE_PATHS = {"input_path": "/input", "output_path": "/output", "model_path": WEIGHTS_INSIDE}

log = logging.getLogger(__name__)


def parser_of(cube: Cube) -> argparse.ArgumentParser:
    """Make the parser of a cube's tasks and their paths."""
    parser = argparse.ArgumentParser(prog=f"{cube.name} cube", description=cube.description)
    tasks = parser.add_subparsers(dest="task", required=True)
    for task in cube.tasks:
        task_parser = tasks.add_parser(task.name, allow_abbrev=False)
        for mount in task.mounts:
            task_parser.add_argument(
                f"--{mount.name}", type=Path, required=True, metavar=mount.kind.upper()
            )
    return parser


def run_task(
    cube: Cube, arguments: Sequence[str] | None, find_task: Callable[[str], Callable[..., None]]
) -> None:
    """Run the task in `arguments`. `find_task` may import it, as the caches are set by then."""
    paths = vars(parser_of(cube).parse_args(arguments))
    task = paths.pop("task")
    with _in_container(cube, task, debug_option="`medperf --container-loglevel debug`"):
        find_task(task)(**paths)


def run_challenge(arguments: Sequence[str]) -> None:
    """Run the model for a challenge. `arguments` move its folders, to try it outside an image."""
    parser = argparse.ArgumentParser(prog=f"{MODEL.name} cube {CHALLENGE}", allow_abbrev=False)
    for name, default in _CHALLENGE_PATHS.items():
        parser.add_argument(f"--{name}", type=Path, default=default, help=f"By default, {default}.")
    paths = vars(parser.parse_args(arguments))
    with _in_container(MODEL, CHALLENGE, debug_option="MEDPERF_LOGLEVEL=DEBUG"):
        from segrely.app.cubes.tasks import segment

        segment(**paths)


@contextmanager
def _in_container(cube: Cube, task: str, *, debug_option: str) -> Iterator[None]:
    reuse_freed_memory()
    debug = os.environ.get("MEDPERF_LOGLEVEL") == "DEBUG"
    with (
        console(debug=debug, debug_option=debug_option),
        heartbeat(),
        TemporaryDirectory(prefix="segrely-") as caches,
    ):
        log.info("segrely %s, %s cube: %s", VERSION, cube.name, task)
        os.environ.update(dict.fromkeys(_CACHE_VARIABLES, caches))
        try:
            yield
        except InputError as error:
            if re.search(r"--(pred-scheme|device|model|study|stock)", error.fix):
                error.fix += " A container takes no such option: tell the model's owner."
            raise


def _cpu_seconds() -> float:
    return time.process_time() + cpu_seconds_of_workers()


class _LastLine(logging.Handler):
    """A handler that notes when the last line was logged, by the clock and in CPU time."""

    def __init__(self) -> None:
        super().__init__()
        self.at, self.cpu_at = time.monotonic(), _cpu_seconds()

    def emit(self, record: logging.LogRecord) -> None:
        """Note the time of a line."""
        self.at, self.cpu_at = time.monotonic(), _cpu_seconds()


@contextmanager
def heartbeat(seconds: float = _SECONDS_OF_SILENCE) -> Iterator[None]:
    """Log a line in long silences, since MedPerf's time limits measure silence.

    A task that uses no CPU time stays silent, so that the limits still catch one that hangs.
    """
    last, done = _LastLine(), threading.Event()
    started = last.at

    def beat() -> None:
        while not done.wait(seconds / 6):
            silence = time.monotonic() - last.at
            least_cpu = _LEAST_CPU_SHARE * silence
            if silence >= seconds and abs(_cpu_seconds() - last.cpu_at) > least_cpu:
                elapsed = timedelta(seconds=round(time.monotonic() - started))
                log.info("Still working, after %s", elapsed)

    thread = threading.Thread(target=beat, daemon=True)
    logging.getLogger("segrely").addHandler(last)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        logging.getLogger("segrely").removeHandler(last)
