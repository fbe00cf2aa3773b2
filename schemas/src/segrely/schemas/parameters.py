"""The cubes' parameter files. Those of prep and metrics are study files."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from annotated_types import Ge

from segrely.core.errors import InputError
from segrely.schemas.documents import read_record
from segrely.schemas.predictions import AVERAGES, EAGER, PROBABILITIES, VARIANTS
from segrely.schemas.predictors import PredictorSettings, in_order
from segrely.schemas.records import Keywords, Record, one_of
from segrely.schemas.study import Study, read_study_file, study_from_document

_NUMBER = r"^[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?$"


@dataclass(frozen=True)
class RunOptions:
    """How a model's owner wants it run. The study has no say in these."""

    mirroring: bool = False
    average: Annotated[str, one_of(*AVERAGES)] = PROBABILITIES
    variant: Annotated[str, one_of(*VARIANTS)] = EAGER

    def __post_init__(self) -> None:
        for name, choices in (("average", AVERAGES), ("variant", VARIANTS)):
            if getattr(self, name) not in choices:
                cause = f"{getattr(self, name)!r} is unknown."
                raise InputError(f"--{name}", cause, f"Give one of {', '.join(choices)}.")


@dataclass(frozen=True)
class ModelParameters(RunOptions, PredictorSettings, Record):
    """The model cube's parameters."""

    FORMAT, IS_TYPED = "model_parameters", True
    masks_only: bool = False
    pred_scheme: Annotated[str | None, Keywords(type=["string", "null"])] = None
    # PyYAML, and so MedPerf, reads 1e-3 as a string.
    max_cpu_hours: Annotated[float, Ge(0), Keywords(type=["number", "string"], pattern=_NUMBER)] = (
        2.0
    )


@dataclass(frozen=True)
class AdapterParameters(Record):
    """The parameters of an adapted model. All other keys are its author's."""

    FORMAT, IS_TYPED = "adapter_parameters", True
    masks_only: bool = False
    mutual_information: bool = False


def read_model_parameters(path: Path) -> ModelParameters:
    given = read_record(path, ModelParameters)
    return replace(given, predictors=in_order(given.predictors))


def read_metrics_parameters(path: Path, prepared_for: Study) -> Study:
    """Without a preset, the keys that the file lacks take the values that the labels carry."""
    given = read_study_file(path)
    defaults = {} if "preset" in given else prepared_for.as_document()
    return study_from_document(defaults | given, path).at_site(prepared_for.min_cases)
