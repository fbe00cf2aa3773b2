"""Running other programs: container engines above all. No shell is involved."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from segrely.app.cubes.description import NEEDS_GPU, SINGULARITY_LIMITS, CubeTask
from segrely.core.errors import InputError

DOCKER_ENGINES, SIF_ENGINES = ("podman", "docker"), ("apptainer", "singularity")
_LAST_LINES_SHOWN = 8
# Terminal codes, and the Braille characters of the spinner that medperf draws even into a pipe.
_ANIMATION = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\u2800-\u28ff]")

Command = Sequence[str | Path]

log = logging.getLogger(__name__)


def run_shown(command: Command, *, source: Path | str, fix: str) -> float:
    """Run a program, and log its output as it comes. Returns its longest silence, in seconds."""
    last_line, longest, shown = time.monotonic(), 0.0, ""
    with _start(command) as process:
        assert process.stdout is not None
        for line in process.stdout:
            longest, last_line = max(longest, time.monotonic() - last_line), time.monotonic()
            text = _ANIMATION.sub("", line).rstrip()
            if text and text != shown:
                log.info("  %s", shown := text)
    if process.returncode:
        cause = f"{Path(command[0]).name} failed with the status {process.returncode}; see above."
        raise InputError(source, cause, fix)
    return max(longest, time.monotonic() - last_line)


def run_quietly(command: Command, *, source: Path | str, fix: str) -> str:
    """Run a program, and return its output, which is shown only if it fails."""
    with _start(command) as process:
        output: str = process.communicate()[0]
    if process.returncode:
        ending = "".join(f"\n    {line}" for line in output.splitlines()[-_LAST_LINES_SHOWN:])
        raise InputError(source, f"{Path(command[0]).name} failed:{ending}", fix)
    return output


def find_engine(asked: str | None, choices: Sequence[str]) -> str:
    """Find the first engine that works. A `docker` command may have no engine behind it."""
    listed = " or ".join(choices)
    if asked is not None and asked not in choices:
        raise InputError("--engine", f"{asked!r} is unknown.", f"Give {listed}.")
    candidates = [asked] if asked else choices
    problem = InputError(" and ".join(candidates), "not installed.", f"Install {listed}.")
    for name in filter(shutil.which, candidates):
        try:
            probe = "info" if name in DOCKER_ENGINES else "--version"
            run_quietly([name, probe], source=name, fix=f"Start it, or install {listed}.")
        except InputError as error:
            problem = error
        else:
            return name
    raise problem


def _start(command: Command) -> subprocess.Popen[str]:
    try:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            # The Dockerfiles need BuildKit, which Docker before 23 uses only if asked.
            env=os.environ | {"DOCKER_BUILDKIT": "1"},
        )
    except OSError as error:
        cause = f"it cannot be started ({error.strerror})."
        raise InputError(command[0], cause, "Install it, and put it on the PATH.") from error


def run_command(
    engine: str,
    image: str,
    task: CubeTask,
    places: Mapping[str, Path],
    *,
    scratch: Path,
    user: tuple[int, int],
    gpus: bool,
) -> list[str]:
    """Give the command that starts a task's container as MedPerf does, with each restriction.

    `places` gives each mount's path on this machine, by its name. `scratch` becomes /tmp.
    """
    volumes = [
        *(_volume(places[m.name], m.container_path, "ro") for m in task.inputs),
        *(_volume(places[m.name], m.container_path, "rw") for m in task.outputs),
        _volume(scratch, "/tmp", "rw"),
    ]
    if engine in DOCKER_ENGINES:
        options = ["--rm", "--pull=never", "--network=none", "--read-only", "--shm-size=64m"]
        options += ["--user={}:{}".format(*user), *(f"--volume={v}" for v in volumes)]
        if engine == "podman":
            # Docker invents no name for an unknown user. Rootless Podman must be told to keep ids.
            options += ["--passwd=false", *(["--userns=keep-id"] if os.getuid() else [])]
        if gpus:
            options += ["--device=nvidia.com/gpu=all" if engine == "podman" else "--gpus=all"]
    else:
        options = [*SINGULARITY_LIMITS.split(), *(f"--bind={v}" for v in volumes)]
        options += ["--nv"] if gpus else []
        if gpus and (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            # -e would drop a scheduler's choice. The quotes keep the commas from splitting it.
            options.append(f'--env="CUDA_VISIBLE_DEVICES={chosen}"')
    if gpus:
        options.append(f"--env={NEEDS_GPU}=1")
    return [engine, "run", *options, image, *shlex.split(task.command)]


def _volume(path: Path, container_path: str, mode: str) -> str:
    path = path.resolve()
    if set(str(path)) & set(":,"):
        cause = "a container cannot mount a path with a colon or a comma."
        raise InputError(path, cause, "Rename the folder.")
    return f"{path}:{container_path}:{mode}"
