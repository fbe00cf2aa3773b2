"""What a folder of predictions says of its own labels."""

from dataclasses import replace
from pathlib import Path

from segrely.core.task.datasets import (
    description_of,
    followed_scheme,
    painted_labels,
    read_description,
)
from segrely.core.task.descriptions import task_of
from segrely.core.task.schemes import Scheme, parse_scheme, scheme_of_task, scheme_under
from segrely.core.task.task import Task
from segrely.schemas.tasks import require_same_outputs

DECLARATION = "predictions.yaml"


def declared_scheme(folder: Path, task: Task) -> Scheme | None:
    """By `predictions.yaml`, or else by the `dataset.json` that nnU-Net copies beside its masks."""
    if (path := folder / DECLARATION).exists():
        # Only then, so that `score` starts without a schema's validator.
        from segrely.schemas.documents import read_settings
        from segrely.schemas.parameters import Declaration

        if name := read_settings(path, Declaration).get("pred_scheme"):
            return scheme_under(task, replace(parse_scheme(name, path), source=path))
    if (folder / "maps/manifest.json").is_file() or not (description := description_of(folder)):
        return scheme_under(task, None)
    if task.has_schemes:
        return followed_scheme(description, predicted=True)
    dataset, own = read_description(description), scheme_of_task(task)
    require_same_outputs(description, task_of(dataset, description), task)
    painted = painted_labels(dataset, description) or {}
    is_as_references = all(value == label for value, label in painted.items())
    return own if is_as_references else replace(own, meaning=painted, source=description)
