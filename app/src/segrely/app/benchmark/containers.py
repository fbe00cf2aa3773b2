"""Starting a task's container as MedPerf does, with each restriction of its two platforms."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from segrely.app.benchmark.programs import DOCKER_ENGINES
from segrely.app.cubes.configs import SINGULARITY_LIMITS
from segrely.app.cubes.description import CubeTask
from segrely.core.errors import InputError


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
    """`places` gives each mount's path on this machine, by its name. `scratch` becomes /tmp."""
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
    return [engine, "run", *options, image, *shlex.split(task.command)]


def _volume(path: Path, container_path: str, mode: str) -> str:
    path = path.resolve()
    if set(str(path)) & set(":,"):
        cause = "a container cannot mount a path with a colon or a comma."
        raise InputError(path, cause, "Rename the folder.")
    return f"{path}:{container_path}:{mode}"
