"""The post-processing that nnU-Net chose: keeping the largest component of some labels."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cc3d
import numpy as np

from segrely.core.errors import InputError
from segrely.core.image.boxes import bounding_box
from segrely.core.image.volume import Array
from segrely.core.runtime.files import parse_json
from segrely.schemas.parameters import NO_POSTPROCESSING

POSTPROCESSING_FILES = _LISTED, _PICKLED = "postprocessing.json", "postprocessing.pkl"
_KEEP_LARGEST = "remove_all_but_largest_component_from_segmentation"
_WITHOUT = f"To score the masks without it, give --allow {NO_POSTPROCESSING}."

# In order, the labels of which each step keeps one component.
Steps = tuple[tuple[int, ...], ...]

log = logging.getLogger(__name__)


def postprocessing_files(results: Path) -> list[Path]:
    """The files that record the choice: JSON where there is one. The pickle is never opened."""
    folders = [results, *sorted(results.glob("crossval_results_folds_*"))]
    found = ([f / name for name in POSTPROCESSING_FILES if (f / name).is_file()] for f in folders)
    return [paths[0] for paths in found if paths]


def read_steps(results: Path, meaning: Mapping[int, int]) -> Steps:
    """Read a results folder's steps. `meaning` gives the label of each value that it paints."""
    paths = postprocessing_files(results)
    try:
        if len(chosen := {_steps_in(path, meaning) for path in paths}) > 1:
            raise ValueError(f"{paths[1]} chose another")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"nnU-Net's post-processing cannot be applied, as {error}."
        raise InputError(paths[0], cause, _WITHOUT) from error
    return chosen.pop() if chosen else ()


def shared_steps(by_member: Sequence[Steps]) -> Steps:
    """The steps of an ensemble, whose members must all have the same."""
    if len(set(by_member)) > 1:
        cause = "nnU-Net's post-processing cannot be applied, as the members differ in theirs."
        raise InputError("--model", cause, _WITHOUT)
    if by_member[0]:
        log.info("Masks get the post-processing of %s. Probabilities do not.", _LISTED)
    return by_member[0]


def postprocessed(labels: Array, steps: Steps) -> Array:
    """Keep each step's largest components. As in nnU-Net, corners connect, and ties all stay."""
    labels = labels.copy(order="K") if steps else labels
    for step in steps:
        part = labels[bounding_box(labels)]
        numbers = cc3d.connected_components(np.isin(part, step).view(np.uint8), connectivity=26)
        sizes = np.bincount(numbers.ravel(order="K"))
        sizes[0] = sizes[1:].max(initial=0)
        part[(sizes < sizes[0])[numbers]] = 0
    return labels


def _steps_in(path: Path, meaning: Mapping[int, int]) -> Steps:
    if path.name == _PICKLED:
        raise ValueError(f"segrely opens no pickle, and {_LISTED} is not beside it")
    chosen, steps = parse_json(path, fix="Restore the file that nnU-Net wrote."), []
    for name, options in zip(
        chosen["postprocessing_fns"], chosen["postprocessing_kwargs"], strict=True
    ):
        if name != _KEEP_LARGEST or options.get("background_label"):
            raise ValueError(f"its step {name} is unknown")
        values = _values_in(options["labels_or_regions"])
        labels = {meaning[value] for value in values}
        if 0 in labels or any(meaning[other] in labels for other in meaning.keys() - values):
            raise ValueError(f"the masks do not tell its labels {sorted(values)} from others")
        steps.append(tuple(sorted(labels)))
    return tuple(steps)


def _values_in(given: Any) -> set[int]:
    return set().union(*map(_values_in, given)) if isinstance(given, list) else {int(given)}
