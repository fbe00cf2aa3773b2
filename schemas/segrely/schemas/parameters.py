"""The cubes' parameter files. That of prep is a study file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, NamedTuple

from annotated_types import Ge

from segrely.core.errors import InputError
from segrely.core.task.schemes import Scheme, parse_scheme
from segrely.schemas.documents import read_record, read_settings
from segrely.schemas.predictions.records import AVERAGES, EAGER, PROBABILITIES, VARIANTS
from segrely.schemas.predictors import PredictorSettings, in_order
from segrely.schemas.records import Keywords, Record, SchemeName, one_of
from segrely.schemas.study import Study, StudyFile, study_from_document, task_named_in
from segrely.schemas.tasks import resolve_task

# MERGED allowances:
# The values of `--allow`. Each lifts one stop, for a user who means what it guards against.

OF_MODELS = SAME_WEIGHTS, CUSTOM_TRAINER, NO_POSTPROCESSING, LABEL_NAMES, UNRELATED_NAMES = (
    "same-weights",
    "custom-trainer",
    "no-postprocessing",
    "wrong-label-names",
    "unrelated-names",
)
OF_SCORES = UNFIT_LABELS, VOXEL_UNITS = "unfit-labels", "voxel-units"
OF_FILES = LOOSE_PAIRS, MAP_SCALE = "loose-pairs", "map-scale"


def allowed(given: str | Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    """The option's values, in the order of those that the command knows."""
    names = {given} if isinstance(given, str) else set(given)
    for name in sorted(names - set(known)):
        cause = f"{name!r} is unknown to this command."
        raise InputError("--allow", cause, f"Give {', '.join(known)}.")
    return tuple(name for name in known if name in names)


_Allowed = tuple[Annotated[str, one_of(*OF_MODELS, *OF_SCORES)], ...]
_NUMBER = r"^[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?$"


@dataclass(frozen=True)
class RunOptions:
    """How a model's owner wants it run. The study has no say in these."""

    mirroring: bool = False
    average: Annotated[str, one_of(*AVERAGES)] = PROBABILITIES
    variant: Annotated[str, one_of(*VARIANTS)] = EAGER
    allow: _Allowed = ()

    def __post_init__(self) -> None:
        for name, choices in (("average", AVERAGES), ("variant", VARIANTS)):
            if getattr(self, name) not in choices:
                cause = f"{getattr(self, name)!r} is unknown."
                raise InputError(f"--{name}", cause, f"Give one of {', '.join(choices)}.")


@dataclass(frozen=True)
class ModelParameters(RunOptions, PredictorSettings, Record):
    """The model cube's parameters."""

    FORMAT, IS_USER_WRITTEN = "model_parameters", True
    LATER = ("allow",)
    masks_only: bool = False
    pred_scheme: SchemeName = None
    # PyYAML, and so MedPerf, reads 1e-3 as a string.
    max_cpu_hours: Annotated[float, Ge(0), Keywords(type=["number", "string"], pattern=_NUMBER)] = (
        2.0
    )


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
    given = read_record(path, ModelParameters)
    return replace(given, predictors=in_order(given.predictors))


class MetricsSettings(NamedTuple):
    study: Study
    pred_scheme: Scheme | None
    allow: tuple[str, ...] = ()


def read_metrics_parameters(path: Path, prepared_for: Study) -> MetricsSettings:
    """Without a preset, the keys that the file lacks take the values that the labels carry."""
    given = read_settings(path, MetricsParameters)
    defaults = {} if "preset" in given else prepared_for.as_document()
    task = resolve_task(named=task_named_in(defaults | given, path), prepared=prepared_for.task)
    study = study_from_document(defaults | given, path, task).at_site(prepared_for.min_cases)
    scheme = parse_scheme(given["pred_scheme"], path) if given.get("pred_scheme") else None
    return MetricsSettings(study, scheme, (*given.get("allow", ()),))
