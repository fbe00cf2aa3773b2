"""Turning the commands' shared options into typed values."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from segrely.core.errors import InputError
from segrely.core.runtime.allocator import prefer_huge_pages, without_cycle_search
from segrely.core.runtime.files import PathLike
from segrely.core.runtime.timing import StageTimes
from segrely.core.task.brats import BRATS
from segrely.core.task.schemes import Scheme, parse_scheme
from segrely.core.task.task import Task
from segrely.model.nnunet.archives import unpacked
from segrely.model.nnunet.folders import find_checkpoints
from segrely.prep.intake.cohort import RawCohort
from segrely.prep.intake.search import holds_scans
from segrely.schemas.cohort import declares_brats
from segrely.schemas.parameters import RunOptions
from segrely.schemas.predictions import Model
from segrely.schemas.predictors import PredictorSettings
from segrely.schemas.study import Study, TaskChoice, load_study
from segrely.schemas.tasks import scheme_in_task_file, task_of_folders, task_option

# Loads a model, and is given the record of the run's stages.
ModelOpener = Callable[[StageTimes], AbstractContextManager[Model]]


@dataclass(frozen=True)
class ModelOptions:
    folders: tuple[Path, ...]
    running: RunOptions
    device: str = "auto"
    scheme: Scheme | None = None
    stock: bool = False
    resident: bool | None = None
    task: Task = BRATS

    def opener(self, estimation: PredictorSettings, *, may_use_cpu: bool = True) -> ModelOpener:
        """`may_use_cpu` says whether a run that a GPU cannot hold goes on there."""

        def open_model(times: StageTimes) -> AbstractContextManager[Model]:
            with times("importing torch"), without_cycle_search():
                from segrely.model.opening import open_engine
            prefer_huge_pages()
            return open_engine(
                self.folders,
                estimation,
                self.running,
                device=self.device,
                stock=self.stock,
                resident=self.resident,
                may_use_cpu=may_use_cpu,
                scheme=self.scheme,
                task=self.task,
                times=times,
            )

        return open_model


def model_options(
    models: PathLike | Sequence[PathLike],
    running: RunOptions,
    *,
    device: str = "auto",
    pred_scheme: str | None = None,
    stock: bool = False,
    task: Task = BRATS,
) -> ModelOptions:
    require_model_extra()
    scheme = scheme_option(pred_scheme, "--pred-scheme")
    return ModelOptions(model_paths(models), running, device, scheme, stock, task=task)


def model_paths(models: PathLike | Sequence[PathLike]) -> tuple[Path, ...]:
    return tuple(map(Path, [models] if isinstance(models, str | os.PathLike) else models))


def require_model_extra() -> None:
    for package in ("torch", "nnunetv2"):
        if find_spec(package) is None:
            raise InputError(
                package,
                "it is not installed, and running a model needs it.",
                "Install the `model` extra, segrely[model]: in a checkout of segrely, run "
                '`pip install ".[model]"`.',
            )


def study_option(
    study: PathLike,
    convention: str | None = None,
    min_cases: int | None = None,
    settle_task: TaskChoice = lambda named: named,
) -> Study:
    loaded = load_study(study if isinstance(study, str) else Path(study), settle_task)
    return loaded.with_options(convention=convention, min_cases=min_cases)


def task_of_cohort(task: PathLike | None, cohort: RawCohort) -> TaskChoice:
    """--task comes first, then the study's, and then the one that lies with the cases."""
    return lambda named: task_of_folders(
        cohort.roots,
        task_option(task) or named,
        has_scheme=bool(cohort.scheme) or declares_brats(*cohort.roots),
        is_of_study=task is None,
    )


def cohort_and_study(
    cohort: RawCohort,
    task: PathLike | None,
    study: PathLike = "clean",
    convention: str | None = None,
    min_cases: int | None = None,
) -> tuple[RawCohort, Study]:
    """Both with the task that holds."""
    resolved = study_option(study, convention, min_cases, task_of_cohort(task, cohort))
    return replace(
        cohort, task=resolved.task, scheme=cohort.scheme or scheme_in_task_file(task)
    ), resolved


def task_to_predict(data: Path, models: Sequence[Path], given: Task | None = None) -> Task:
    """Where nothing else tells it, the model's own holds, unless the scans are named as BraTS's."""
    if task := task_of_folders([data], given, has_scheme=declares_brats(data)):
        return task
    with suppress(InputError):
        if holds_scans(data) or declares_brats(data):
            return BRATS
    return task_of_models(models)


def task_of_models(models: Sequence[Path], *, has_scheme: bool = False) -> Task:
    with unpacked(models) as folders:
        results = find_checkpoints(folders)[0].parents[1]
        return task_of_folders([results], None, has_scheme=has_scheme) or BRATS


def cohort_option(
    raw: PathLike, labels: PathLike | None, scheme: str | None, skip_bad: bool = False
) -> RawCohort:
    references = None if labels is None else Path(labels)
    return RawCohort(Path(raw), references, scheme_option(scheme), skip_bad)


def scheme_option(text: str | None, option: str = "--scheme") -> Scheme | None:
    return None if text is None else parse_scheme(text, option)
