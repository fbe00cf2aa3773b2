"""What users set for a run: the cubes' parameter files, and the values of `--allow`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from annotated_types import Ge

from segrely.core.errors import InputError
from segrely.core.task.schemes import Scheme, parse_scheme
from segrely.schemas.documents import read_record, read_settings
from segrely.schemas.predictions.records import (
    AUTO,
    AVERAGES,
    LATER_VARIANTS,
    LEAN,
    PROBABILITIES,
    STORED_VARIANTS,
    VARIANTS,
)
from segrely.schemas.predictors import PredictorSettings, in_order
from segrely.schemas.records import Keywords, Record, SchemeName, one_of
from segrely.schemas.study import Study, StudyFile, study_from_document, task_named_in
from segrely.schemas.tasks import resolve_task

# The values of `--allow`. Each lifts one stop, for a user who means what it guards against.
SAME_WEIGHTS, CUSTOM_TRAINER = "same-weights", "custom-trainer"
NO_POSTPROCESSING = "no-postprocessing"
LABEL_NAMES, UNRELATED_NAMES = "wrong-label-names", "unrelated-names"
OF_MODELS = SAME_WEIGHTS, CUSTOM_TRAINER, NO_POSTPROCESSING, LABEL_NAMES, UNRELATED_NAMES
OF_SCORES = UNFIT_LABELS, VOXEL_UNITS = "unfit-labels", "voxel-units"
OF_FILES = LOOSE_PAIRS, MAP_SCALE = "loose-pairs", "map-scale"

DEVICE_PATTERN = r"auto|cpu|cuda(:\d\d?(,\d\d?)*)?"
_Allowed = tuple[Annotated[str, one_of(*OF_MODELS, *OF_SCORES)], ...]
_NUMBER_OR_TEXT = Keywords(
    type=["number", "string"], pattern=r"^[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?$"
)


def allowed(given: str | Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    """The option's values, in the order of those that the command knows."""
    names = {given} if isinstance(given, str) else set(given)
    for name in sorted(names - set(known)):
        cause = f"{name!r} is unknown to this command."
        raise InputError("--allow", cause, f"Give {', '.join(known)}.")
    return tuple(name for name in known if name in names)


@dataclass(frozen=True)
class RunOptions:
    """How a model's owner wants it run. The study has no say in these."""

    mirroring: bool = False
    average: Annotated[str, one_of(*AVERAGES)] = PROBABILITIES
    variant: Annotated[str, one_of(AUTO, *VARIANTS)] = AUTO
    allow: _Allowed = ()

    def __post_init__(self) -> None:
        for name, choices in (("average", AVERAGES), ("variant", (AUTO, *VARIANTS))):
            if getattr(self, name) not in choices:
                cause = f"{getattr(self, name)!r} is unknown."
                raise InputError(f"--{name}", cause, f"Give one of {', '.join(choices)}.")


@dataclass(frozen=True)
class ModelParameters(RunOptions, PredictorSettings, Record):
    """The model cube's parameters."""

    FORMAT, IS_USER_WRITTEN = "model_parameters", True
    LATER = ("allow",)
    variant: Annotated[str, one_of(AUTO, *VARIANTS, *STORED_VARIANTS)] = AUTO
    masks_only: bool = False
    pred_scheme: SchemeName = None
    # PyYAML, and so MedPerf, reads 1e-3 as a string.
    max_cpu_hours: Annotated[float, Ge(0), _NUMBER_OR_TEXT] = 2.0

    def __post_init__(self) -> None:
        if self.variant in STORED_VARIANTS:
            object.__setattr__(self, "variant", LEAN)
        super().__post_init__()

    def as_document(self) -> dict[str, Any]:
        """The parameters, of version 2 also if their variant needs that."""
        is_later = self.variant in LATER_VARIANTS
        return super().as_document() | ({"format_version": 2} if is_later else {})


@dataclass(frozen=True)
class MetricsParameters(StudyFile):
    """The metrics cube's parameters: a study file, with more keys."""

    FORMAT = "metrics_parameters"
    # Stored kits have it. The submission is sent whatever it says.
    output: Annotated[str, one_of("submission", "results")] = "submission"
    # Of the models that declare none.
    pred_scheme: SchemeName = None
    allow: _Allowed = ()


@dataclass(frozen=True)
class AdapterParameters(Record):
    """The parameters of an adapted model. All other keys are its author's."""

    FORMAT, IS_USER_WRITTEN = "adapter_parameters", True
    masks_only: bool = False
    mutual_information: bool = False
    log_odds: bool = True


def read_model_parameters(path: Path) -> ModelParameters:
    """Read the model cube's parameters, with the predictors in their usual order."""
    given = read_record(path, ModelParameters)
    return replace(given, predictors=in_order(given.predictors))


class MetricsSettings(NamedTuple):
    """The metrics cube's parameters, resolved."""

    study: Study
    pred_scheme: Scheme | None
    allow: tuple[str, ...] = ()


def read_metrics_parameters(path: Path, prepared_for: Study) -> MetricsSettings:
    """Read the metrics cube's parameters. Without a preset, the labels' study fills the gaps."""
    given = read_settings(path, MetricsParameters)
    defaults = {} if "preset" in given else prepared_for.as_document()
    task = resolve_task(named=task_named_in(defaults | given, path), prepared=prepared_for.task)
    study = study_from_document(defaults | given, path, task).at_site(prepared_for.min_cases)
    scheme = parse_scheme(given["pred_scheme"], path) if given.get("pred_scheme") else None
    return MetricsSettings(study, scheme, (*given.get("allow", ()),))
