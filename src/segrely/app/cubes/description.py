"""The one description of the cubes, from which their command line and both configs come."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import yaml

from segrely.core import VERSION
from segrely.schemas.parameters import ModelParameters
from segrely.schemas.records import FORMAT_VERSION
from segrely.schemas.study import PRESETS

# In a workspace, and in /model beside the weights of a challenge image.
PARAMETERS_FILE = "parameters.yaml"
# Beside a Python model: the packages that its image gets.
REQUIREMENTS_FILE = "requirements.txt"
# Set in a container that was given a GPU, it makes running without one an error.
NEEDS_GPU = "SEGRELY_NEEDS_GPU"
CONTAINER_CONFIG, _MLCUBE_CONFIG = "container_config.yaml", "mlcube.yaml"
PARAMETERS = f"workspace/{PARAMETERS_FILE}"
# Where the image of a challenge or of a private model holds its weights.
WEIGHTS_INSIDE = "/model"
# MedPerf's types of image, and what it puts before either for a private one.
DOCKER_ARCHIVE, SIF_FILE, ENCRYPTED = "DockerArchive", "SingularityFile", "Encrypted"
_PLACEHOLDER_URL = "https://example.org/segrely"
# mlcube's defaults are root and an open network. It runs these through a shell.
_DOCKER_LIMITS = "--rm --network none --user $(id -u):$(id -g)"
SINGULARITY_LIMITS = "-eC --net --network none"


@dataclass(frozen=True)
class Mount:
    """A task's file or folder. MedPerf fixes `name`; `default` is its place for mlcube."""

    name: str
    default: str

    @property
    def is_file(self) -> bool:
        """Whether it is a file, and not a folder."""
        return self.default.endswith(".yaml")

    @property
    def kind(self) -> str:
        """Its type, as both configs spell it."""
        return "file" if self.is_file else "directory"

    @property
    def container_path(self) -> str:
        """Its path in the container under MedPerf. Errors name it, so it says what it holds."""
        return "/io/" + self.default.rstrip("/").rpartition("/")[2]


@dataclass(frozen=True)
class CubeTask:
    """A task of a cube, with what it reads and writes."""

    name: str
    inputs: tuple[Mount, ...]
    outputs: tuple[Mount, ...] = ()
    # Arguments for what the image holds itself.
    built_in: tuple[str, ...] = ()

    @property
    def mounts(self) -> tuple[Mount, ...]:
        """Its inputs and its outputs."""
        return self.inputs + self.outputs

    @property
    def command(self) -> str:
        """The arguments that start it in the container."""
        mounted = (f"--{m.name}={m.container_path}" for m in self.mounts)
        return " ".join([self.name, *mounted, *self.built_in])


@dataclass(frozen=True)
class Cube:
    """One of the three containers of a benchmark."""

    name: str
    description: str
    tasks: tuple[CubeTask, ...]


_PARAMETERS = Mount("parameters_file", PARAMETERS_FILE)
_WEIGHTS = Mount("additional_files", "additional_files/")
_PREPARED = (Mount("data_path", "data/"), Mount("labels_path", "labels/"), _PARAMETERS)

# mlcube mounts a file's whole folder, and the workspace is read-only, so each output file has
# a folder of its own.
PREP = Cube(
    "prep",
    "Checks a cohort and adds graded corruptions.",
    (
        CubeTask(
            "prepare",
            (Mount("data_path", "raw/"), Mount("labels_path", "raw_labels/"), _PARAMETERS),
            (
                Mount("output_path", "data/"),
                Mount("output_labels_path", "labels/"),
                Mount("report_file", "report/report.yaml"),
            ),
        ),
        CubeTask("sanity_check", _PREPARED),
        CubeTask("statistics", _PREPARED, (Mount("output_path", "statistics/statistics.yaml"),)),
    ),
)
MODEL = Cube(
    "model",
    "Runs a model or an ensemble, and writes masks and uncertainty maps.",
    (
        CubeTask(
            "infer",
            (Mount("data_path", "data/"), _PARAMETERS, _WEIGHTS),
            (Mount("output_path", "predictions/"),),
        ),
    ),
)
METRICS = Cube(
    "metrics",
    "Scores segmentation, calibration and error detection. Only aggregates leave the site.",
    (
        CubeTask(
            "evaluate",
            (Mount("predictions", "predictions/"), Mount("labels", "labels/"), _PARAMETERS),
            (Mount("output_path", "results/results.yaml"), Mount("local_outputs_path", "local/")),
        ),
    ),
)
CUBES = {cube.name: cube for cube in (PREP, MODEL, METRICS)}


def image_name(cube: Cube, tag: str) -> str:
    """Name a cube's image, under `localhost` so that no engine pulls a stranger's in its place."""
    return f"localhost/segrely-{cube.name}:{tag}"


def image_file(cube: Cube, tag: str, *, sif: bool) -> str:
    """Name the file of a cube's image: a SIF file, or a Docker archive."""
    return f"segrely-{cube.name}-{tag}.{'sif' if sif else 'tar'}"


def tasks_of(cube: Cube, *, private: bool) -> tuple[CubeTask, ...]:
    """Give a cube's tasks. A private model's takes its weights from its own image."""
    if not private:
        return cube.tasks
    (infer,) = cube.tasks
    inputs = tuple(mount for mount in infer.inputs if mount != _WEIGHTS)
    return (replace(infer, inputs=inputs, built_in=(f"--{_WEIGHTS.name}={WEIGHTS_INSIDE}",)),)


def container_config(
    cube: Cube, image_url: str, *, sif: bool, private: bool = False
) -> dict[str, Any]:
    """Describe a cube to MedPerf, with no GPU: its test would fail on machines without one."""

    def volumes(key: str, mounts: Sequence[Mount]) -> dict[str, Any]:
        listed = {m.name: {"mount_path": m.container_path, "type": m.kind} for m in mounts}
        return {key: listed} if listed else {}

    return {
        "container_type": ENCRYPTED * private + (SIF_FILE if sif else DOCKER_ARCHIVE),
        "image": image_url,
        "tasks": {
            task.name: {
                **volumes("input_volumes", task.inputs),
                **volumes("output_volumes", task.outputs),
                "run_args": {"command": task.command},
            }
            for task in tasks_of(cube, private=private)
        },
    }


def mlcube_config(cube: Cube, tag: str, *, image_dir: str, in_checkout: bool) -> dict[str, Any]:
    """Describe a cube to mlcube. Only `in_checkout` can mlcube build the image itself."""

    def parameters(mounts: Sequence[Mount], opts: str) -> dict[str, Any]:
        return {m.name: {"type": m.kind, "default": m.default, "opts": opts} for m in mounts}

    building = {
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
            **(building if in_checkout else {}),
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
    """Write a config or parameters as YAML, in their order and with no line folded."""
    return yaml.safe_dump(document, sort_keys=False, width=math.inf)


def cube_files(
    parameters: Mapping[Cube, Mapping[str, Any]], tag: str, *, image_dir: str, in_checkout: bool
) -> dict[str, str]:
    """Give the text of each cube's parameters and of its two configs, by path."""
    files = {}
    for cube, document in parameters.items():
        url = f"{_PLACEHOLDER_URL}/{image_file(cube, tag, sif=False)}"
        documents = {
            PARAMETERS: document,
            CONTAINER_CONFIG: container_config(cube, url, sif=False),
            _MLCUBE_CONFIG: mlcube_config(cube, tag, image_dir=image_dir, in_checkout=in_checkout),
        }
        for name, each in documents.items():
            files[f"{cube.name}/{name}"] = config_text(each)
    return files


def checkout_files() -> dict[str, str]:
    """Give the text of the generated files of `mlcubes/`, by path."""
    defaults = {
        PREP: PRESETS["standard"].as_document(),
        MODEL: ModelParameters().as_document(),
        METRICS: {"format_version": FORMAT_VERSION},
    }
    image_dir = "${runtime.root}/workspace/.image"
    files = cube_files(defaults, VERSION, image_dir=image_dir, in_checkout=True)
    note = "# Written by scripts/write_cube_configs.py.\n"
    return {name: note + text for name, text in files.items()}
