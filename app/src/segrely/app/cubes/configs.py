"""A cube's configuration: `container_config.yaml` for MedPerf, and `mlcube.yaml` for mlcube."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from segrely.app.cubes.description import CUBES, METRICS, MODEL, PARAMETERS_FILE, PREP, Cube, Mount
from segrely.core.version import VERSION
from segrely.schemas.parameters import ModelParameters
from segrely.schemas.records import FORMAT_VERSION
from segrely.schemas.study import PRESETS

CONTAINER_CONFIG, MLCUBE_CONFIG = "container_config.yaml", "mlcube.yaml"
PARAMETERS = f"workspace/{PARAMETERS_FILE}"
PLACEHOLDER_URL = "https://example.org/segrely"

# mlcube's defaults are root and an open network. It runs these through a shell.
_DOCKER_LIMITS = "--rm --network none --user $(id -u):$(id -g)"
SINGULARITY_LIMITS = "-eC --net --network none"


def image_name(cube: Cube, tag: str) -> str:
    """`localhost`, so that no engine ever pulls a stranger's image of this name."""
    return f"localhost/segrely-{cube.name}:{tag}"


def image_file(cube: Cube, tag: str, *, sif: bool) -> str:
    return f"segrely-{cube.name}-{tag}.{'sif' if sif else 'tar'}"


def container_config(cube: Cube, image_url: str, *, sif: bool) -> dict[str, Any]:
    """It asks for no GPU, or MedPerf's compatibility test would fail on machines without one."""

    def volumes(key: str, mounts: Sequence[Mount]) -> dict[str, Any]:
        listed = {m.name: {"mount_path": m.container_path, "type": m.kind} for m in mounts}
        return {key: listed} if listed else {}

    return {
        "container_type": "SingularityFile" if sif else "DockerArchive",
        "image": image_url,
        "tasks": {
            task.name: {
                **volumes("input_volumes", task.inputs),
                **volumes("output_volumes", task.outputs),
                "run_args": {"command": task.command},
            }
            for task in cube.tasks
        },
    }


def mlcube_config(cube: Cube, tag: str, *, image_dir: str, in_checkout: bool) -> dict[str, Any]:
    def parameters(mounts: Sequence[Mount], opts: str) -> dict[str, Any]:
        return {m.name: {"type": m.kind, "default": m.default, "opts": opts} for m in mounts}

    recipe = {
        "build_strategy": "auto",
        "build_context": "../..",
        "build_file": f"mlcubes/{cube.name}/Dockerfile",
    }
    return {
        "name": f"segrely-{cube.name}",
        "description": cube.description,
        "platform": {"accelerator_count": 0},
        "docker": {
            "image": image_name(cube, tag),
            **(recipe if in_checkout else {}),
            "cpu_args": _DOCKER_LIMITS,
            "gpu_args": f"{_DOCKER_LIMITS} --gpus all",
        },
        "singularity": {
            "image": image_file(cube, tag, sif=True),
            "image_dir": image_dir,
            "build_file": f"docker-archive:{image_dir}/{image_file(cube, tag, sif=False)}",
            # Clusters forbid mlcube's default, --fakeroot, and an archive converts without it.
            "build_args": "",
            "run_args": SINGULARITY_LIMITS + (" --nv" if cube == MODEL else ""),
        },
        "tasks": {
            task.name: {
                "parameters": {
                    "inputs": parameters(task.inputs, "ro"),
                    "outputs": parameters(task.outputs, "rw"),
                }
            }
            for task in cube.tasks
        },
    }


def config_text(document: Mapping[str, Any]) -> str:
    return yaml.safe_dump(document, sort_keys=False, width=math.inf)


def checkout_files() -> dict[str, str]:
    """The generated files of `mlcubes/`, by path."""
    defaults = {
        PREP: PRESETS["standard"].as_document(),
        MODEL: ModelParameters().as_document(),
        METRICS: {"format_version": FORMAT_VERSION},
    }
    files = {}
    for cube in CUBES.values():
        url = f"{PLACEHOLDER_URL}/{image_file(cube, VERSION, sif=False)}"
        documents = {
            CONTAINER_CONFIG: container_config(cube, url, sif=False),
            MLCUBE_CONFIG: mlcube_config(
                cube, VERSION, image_dir="${runtime.root}/workspace/.image", in_checkout=True
            ),
            PARAMETERS: defaults[cube],
        }
        for name, document in documents.items():
            note = "# Written by scripts/write_cube_configs.py.\n"
            files[f"{cube.name}/{name}"] = note + config_text(document)
    return files
