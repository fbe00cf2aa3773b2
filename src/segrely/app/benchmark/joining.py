"""An existing benchmark that a model is built for: its study, and its two containers."""

import logging
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

from segrely.app.benchmark.client import Client, Record, printable
from segrely.app.benchmark.kit import HostedImage, JoinedBenchmark
from segrely.app.benchmark.links import open_link
from segrely.app.cubes.description import DOCKER_ARCHIVE, METRICS, PREP, SIF_FILE, Cube
from segrely.core.errors import InputError
from segrely.core.runtime.files import PathLike, atomic_path, sha256_of
from segrely.core.task.brats import BRATS
from segrely.core.task.descriptions import oriented
from segrely.core.task.task import Task
from segrely.schemas.documents import validate
from segrely.schemas.predictions.records import AUTO, EAGER, LATER_VARIANTS
from segrely.schemas.results.medperf import APPROVED
from segrely.schemas.study import Study, StudyFile, study_from_document
from segrely.schemas.tasks import TASK_FILE, resolve_task, task_hash, typed_task

_FIELDS = {PREP: "data_preparation_mlcube", METRICS: "data_evaluator_mlcube"}
_WITHOUT_LATER_VARIANTS = "0.1.0"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Joining:
    """A benchmark, with its containers' parameters as its server has them."""

    benchmark: JoinedBenchmark
    parameters: Mapping[Cube, dict[str, Any]]
    # Of its metrics container, if MedPerf's test has shown it.
    segrely_version: str | None

    def variant(self, asked: str) -> str:
        """Give the model's variant, which must be one whose name the metrics container knows."""
        if self.segrely_version != _WITHOUT_LATER_VARIANTS or asked not in LATER_VARIANTS:
            return asked
        if asked != AUTO:
            cause = f"the benchmark is of segrely {self.segrely_version}, which cannot score it."
            raise InputError(f"--variant {asked}", cause, "Leave the option out.")
        return EAGER

    def study(self, option: PathLike | None, read_model: Callable[[], Task | None]) -> Study:
        """Give its study. `option` or the model supplies a task that it names only by a hash."""
        document, source = self.parameters[PREP], f"benchmark {self.benchmark.id}"
        if isinstance(named := document.get("task"), str):
            task = resolve_task(option, read_model=read_model)
            task = oriented(task, document.get("orientation"), source)
            if task_hash(task) != named:
                cause = "it names its task by a hash, which is not that of the task given."
                raise InputError(source, cause, f"Ask its owner for {TASK_FILE}, and give --task.")
        elif option is not None:
            fix = "Leave it out. If only names differ, change them in the model's dataset.json."
            raise InputError("--task", f"{source} has its own.", fix)
        else:
            task = BRATS if named is None else typed_task(named, source)
        return study_from_document(document, Path(source), task)


def fetch_benchmark(given: int | str, client: Client) -> Joining:
    """Ask the server for a benchmark that `segrely benchmark register` submitted."""
    server = client.show_server()
    record = client.benchmark(given, mine=False)
    name, source = printable(record["name"]), f"benchmark {record['id']}"
    # The client lists only valid containers.
    by_id = {container["id"]: container for container in client.records("container")}
    is_valid = record["is_valid"] and all(record[field] in by_id for field in _FIELDS.values())
    if not is_valid or record["approval_status"] != APPROVED:
        cause = "it is not approved, or it or a container is no longer valid, so no model can join."
        raise InputError(source, cause, "Ask its owner.")
    log.info("Building for %s, %s", source, name)
    containers = {cube: by_id[record[field]] for cube, field in _FIELDS.items()}
    images = [_image_of(cube, container, source) for cube, container in containers.items()]
    parameters = {cube: container["parameters_config"] for cube, container in containers.items()}
    validate(parameters[PREP], StudyFile.FORMAT, f"the study of {source}")
    version = record["metadata"].get("results", {}).get("segrely_version")
    return Joining(JoinedBenchmark(server, record["id"], *images), parameters, version)


def _image_of(cube: Cube, container: Record, source: str) -> HostedImage:
    config = container["container_config"]
    commands = {
        name: task.get("run_args", {}).get("command") for name, task in config["tasks"].items()
    }
    is_ours = commands == {task.name: task.command for task in cube.tasks}
    if not is_ours or config["container_type"] not in (DOCKER_ARCHIVE, SIF_FILE):
        raise InputError(
            source,
            f"its {cube.name} container is not segrely's.",
            "For such a benchmark, build without --benchmark, and register with --model-only.",
        )
    return HostedImage(
        config["image"], container["image_hash"], config["container_type"] == SIF_FILE
    )


def downloaded(image: HostedImage, folder: Path) -> Path:
    """Give the file of an image, which is fetched into `folder` unless it is there."""
    path = folder / f"{image.sha256}.{'sif' if image.is_sif else 'tar'}"
    if path.is_file() and sha256_of(path) == image.sha256:
        return path
    link, fix = (
        printable(image.link),
        f"Download it yourself as {path}, or ask the benchmark's owner.",
    )
    if not re.match("https?://", link):
        raise InputError(link, "only MedPerf can download from there.", fix)
    log.info("Downloading %s", link)
    with atomic_path(path) as partial, partial.open("wb") as file:
        try:
            with open_link(link) as response:
                shutil.copyfileobj(response, file)
        except (OSError, HTTPException, ValueError) as error:
            raise InputError(link, f"it cannot be downloaded ({error}).", fix) from error
        file.flush()
        if sha256_of(partial) != image.sha256:
            raise InputError(link, "it does not have the hash that was registered.", fix)
    return path
