"""A cube's command line: `TASK --name=path ...`, as MedPerf and mlcube both call it."""

import argparse
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from segrely.app.cubes.description import MODEL, Cube
from segrely.app.cubes.heartbeat import heartbeat
from segrely.core.errors import InputError
from segrely.core.runtime.allocator import reuse_freed_memory
from segrely.core.runtime.console import console
from segrely.core.version import VERSION

# Left alone, these libraries want a home, or the user's name, and a container may have neither.
_CACHE_VARIABLES = (
    *("MPLCONFIGDIR", "XDG_CACHE_HOME"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"),
)
CHALLENGE = "challenge"
_CHALLENGE_PATHS = {"input_path": "/input", "output_path": "/output", "model_path": "/model"}

log = logging.getLogger(__name__)


def parser_of(cube: Cube) -> argparse.ArgumentParser:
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
    """`find_task` is called once the caches are set, so that it can import what needs them."""
    paths = vars(parser_of(cube).parse_args(arguments))
    task = paths.pop("task")
    with _in_container(cube, task, debug_option="`medperf --container-loglevel debug`"):
        find_task(task)(**paths)


def run_challenge(arguments: Sequence[str]) -> None:
    """A challenge gives no arguments. These move its three folders, to try it outside an image."""
    parser = argparse.ArgumentParser(prog=f"{MODEL.name} cube {CHALLENGE}", allow_abbrev=False)
    for name, default in _CHALLENGE_PATHS.items():
        parser.add_argument(f"--{name}", type=Path, default=default, help=f"By default, {default}.")
    paths = vars(parser.parse_args(arguments))
    with _in_container(MODEL, CHALLENGE, debug_option="MEDPERF_LOGLEVEL=DEBUG"):
        from segrely.app.cubes.challenge import segment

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
