"""The cubes' parameter files. Those of prep and metrics are study files."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from segrely.core.errors import InputError
from segrely.schemas.documents import FORMAT_VERSION, read_yaml
from segrely.schemas.predictions import LOGITS, PROBABILITIES
from segrely.schemas.predictors import PredictorSettings, in_order
from segrely.schemas.study import Study, study_from_document

DEFAULT_MAX_CPU_HOURS = 2.0
EAGER = "eager"
VARIANTS = (EAGER, "graphs", "compiled", "compiled-channels-last")


@dataclass(frozen=True)
class RunOptions:
    """How a model's owner wants it run. The study has no say in these."""

    mirroring: bool = False
    average: str = PROBABILITIES
    variant: str = EAGER

    def __post_init__(self) -> None:
        for name, choices in (("average", (PROBABILITIES, LOGITS)), ("variant", VARIANTS)):
            if getattr(self, name) not in choices:
                cause = f"{getattr(self, name)!r} is unknown."
                raise InputError(f"--{name}", cause, f"Give one of {', '.join(choices)}.")


@dataclass(frozen=True)
class ModelParameters:
    estimation: PredictorSettings
    running: RunOptions
    masks_only: bool = False
    pred_scheme: str | None = None
    max_cpu_hours: float = DEFAULT_MAX_CPU_HOURS

    def as_document(self) -> dict[str, Any]:
        own = asdict(self)
        parts = own.pop("estimation") | own.pop("running")
        predictors = list(self.estimation.predictors)
        return {"format_version": FORMAT_VERSION, **parts, **own, "predictors": predictors}


def read_model_parameters(path: Path) -> ModelParameters:
    given = ModelParameters(PredictorSettings(), RunOptions()).as_document()
    given |= read_yaml(path, "model_parameters")
    return ModelParameters(
        PredictorSettings(
            in_order(given["predictors"]), int(given["seed"]), given["mutual_information"]
        ),
        RunOptions(given["mirroring"], given["average"], given["variant"]),
        given["masks_only"],
        given["pred_scheme"],
        float(given["max_cpu_hours"]),
    )


def read_metrics_parameters(path: Path, prepared_for: Study) -> Study:
    """Without a preset, the keys that the file lacks take the values that the labels carry."""
    given = read_yaml(path, "study")
    defaults = {} if "preset" in given else prepared_for.as_document()
    return study_from_document(defaults | given, path).at_site(prepared_for.min_cases)
