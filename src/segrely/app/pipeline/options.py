"""Turning the commands' shared options into typed values."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from segrely.core.cases.case_files import CaseFiles
from segrely.core.errors import InputError
from segrely.core.runtime.files import PathLike
from segrely.core.runtime.progress import StageTimes
from segrely.core.runtime.resources import prefer_huge_pages
from segrely.core.task.brats import BRATS
from segrely.core.task.schemes import Scheme, parse_scheme
from segrely.core.task.task import Task
from segrely.model import sources
from segrely.model.nnunet.folders import find_checkpoints, unpacked
from segrely.model.sources import Models, ModelSource
from segrely.prep.intake.cohort import RawCohort
from segrely.prep.intake.search import holds_scans
from segrely.schemas.parameters import RunOptions
from segrely.schemas.predictions.records import Model
from segrely.schemas.predictors import PredictorSettings
from segrely.schemas.study import Study, read_draft
from segrely.schemas.tasks import resolve_task, scheme_in_task_file, task_of_folders

# Loads a model. It is given the record of the run's stages, and the run's first case.
ModelOpener = Callable[[StageTimes, CaseFiles | None], AbstractContextManager[Model]]


@dataclass(frozen=True)
class ModelOptions:
    """Which model a command runs, and how."""

    sources: tuple[ModelSource, ...]
    run_options: RunOptions
    device: str = "auto"
    scheme: Scheme | None = None
    stock: bool = False
    task: Task = field(kw_only=True)
    log_odds: bool = True

    @property
    def name(self) -> Path:
        """What a message calls the model."""
        return sources.name_of(self.sources[0])

    def opener(
        self, predictor_settings: PredictorSettings, *, may_use_cpu: bool = True
    ) -> ModelOpener:
        """Give what loads the model. With `may_use_cpu`, a run too big for a GPU goes on there."""

        def open_model(times: StageTimes, first: CaseFiles | None) -> AbstractContextManager[Model]:
            from segrely.model.opening import open_engine

            prefer_huge_pages()
            return open_engine(
                self.sources,
                predictor_settings,
                self.run_options,
                device=self.device,
                stock=self.stock,
                may_use_cpu=may_use_cpu,
                scheme=self.scheme,
                task=self.task,
                times=times,
                first=first,
                log_odds=self.log_odds,
            )

        return open_model


def model_options(
    models: Models,
    run_options: RunOptions,
    task: Task,
    *,
    device: str = "auto",
    pred_scheme: str | None = None,
    stock: bool = False,
) -> ModelOptions:
    """Check and gather a command's options about its model."""
    scheme = scheme_option(pred_scheme, "--pred-scheme")
    return ModelOptions(runnable(models), run_options, device, scheme, stock, task=task)


def runnable(models: Models) -> tuple[ModelSource, ...]:
    """Make sources of one model or many, and stop unless what runs them is installed."""
    found = sources.sources_of(models)
    if sources.nnunets_in(found):
        require_model_extra()
    for path in (each for each in found if isinstance(each, Path) and sources.kind_of(each)):
        sources.card_beside(path)  # A fault in it shows before the cohort is read.
        if sources.kind_of(path) == sources.ONNX:
            _require_extra("onnx", ("onnx", "onnxruntime"), "an ONNX file needs it")
    return found


def require_model_extra() -> None:
    """Stop unless the packages that run a model are installed."""
    _require_extra("model", ("torch", "nnunetv2"), "running a model needs it")


def require_clinical_extra(*further: str) -> None:
    """Stop unless the packages for DICOM are installed, and the `further` ones."""
    _require_extra("clinical", ("pydicom", "highdicom", *further), "a hospital's files need it")


def _require_extra(extra: str, packages: Sequence[str], reason: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise InputError(
                package,
                f"it is not installed, and {reason}.",
                f"Install the `{extra}` extra, segrely[{extra}]: in a checkout of segrely, run "
                f'`pip install ".[{extra}]"`.',
            )


def cohort_and_study(
    raw: PathLike,
    labels: PathLike | None = None,
    scheme: str | None = None,
    task: PathLike | None = None,
    study: PathLike = "clean",
    *,
    skip_bad: bool = False,
) -> tuple[RawCohort, Study]:
    """Read a command's cohort and study, both with the task that holds."""
    root, references = Path(raw), None if labels is None else Path(labels)
    declared, draft = scheme_option(scheme), read_draft(study)
    roots = [root, references] if references else [root]
    settled = resolve_task(
        task, draft.named_task, cases=roots, has_scheme=bool(declared), is_strict=True
    )
    declared = declared or scheme_in_task_file(task)
    resolved = draft.for_task(settled)
    return RawCohort(root, references, declared, skip_bad, task=resolved.task), resolved


def model_reader(
    models: Models, data: Path | None = None, *, has_scheme: bool = False
) -> Callable[[], Task | None]:
    """Give `resolve_task` a reader of the model's task, unless `data` has BraTS's names."""

    def read() -> Task | None:
        with suppress(InputError):
            if data and holds_scans(data, BRATS):
                return None
        if not (nnunets := sources.nnunets_in(sources.sources_of(models))):
            return None
        with unpacked(nnunets) as folders:
            results = find_checkpoints(folders)[0].parents[1]
            return task_of_folders([results], None, has_scheme=has_scheme)

    return read


def scheme_option(text: str | None, option: str = "--scheme") -> Scheme | None:
    """Parse the label scheme that `option` gave, if it was given."""
    return None if text is None else parse_scheme(text, option)
