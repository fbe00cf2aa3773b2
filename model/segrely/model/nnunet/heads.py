"""Reading what an nnU-Net's outputs mean from its `dataset.json`."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS, CORE, ENHANCING, OEDEMA, tissue_named
from segrely.core.task.datasets import painted_labels
from segrely.core.task.descriptions import task_of
from segrely.core.task.schemes import Scheme
from segrely.core.task.task import Task
from segrely.model.passes.heads import Heads
from segrely.schemas.parameters import LABEL_NAMES
from segrely.schemas.tasks import disagreement, require_same_outputs

_DECLARE = "Give --pred-scheme with the model's values, such as core=1,oedema=2,enhancing=3."


def read_task_heads(
    dataset: Mapping[str, Any], task: Task, path: Path
) -> tuple[Heads, tuple[int, ...]]:
    """`read_heads` for a task other than BraTS, whose labels a model must share."""
    require_same_outputs(path, own := task_of(dataset, path), task)
    regions = list(own.region_labels.values())
    if all(len(labels) == 1 for labels in regions):
        if (labels := (0, *task.labels)) != tuple(range(len(labels))):
            raise ValueError("its labels are not consecutive")
        return Heads(False, labels, task), labels
    meaning = painted_labels(dataset, path) or {}
    painted = tuple(meaning[int(value)] for value in dataset["regions_class_order"])
    for name in (name for name, labels in task.region_labels.items() if labels not in regions):
        fix = "Give --task the model's dataset.json, or list only its regions."
        raise disagreement(path, own, task, f"the region {name!r}, which it does not predict", fix)
    heads = tuple(map(regions.index, task.region_labels.values()))
    return Heads(True, painted, task, heads), tuple(range(len(painted)))


def read_heads(
    dataset: Mapping[str, Any], declared: Scheme | None, path: Path, *, trusts_names: bool = True
) -> tuple[Heads, tuple[int, ...]]:
    """The heads, and for each the index of the network's output that gives it."""
    # nnU-Net's LabelManager has these rules, but takes seconds to import.
    if int(dataset["labels"]["background"]) != 0:
        raise ValueError("the background must be 0")
    listed = [
        {*map(int, values if isinstance(values, list) else [values])}
        for name, values in dataset["labels"].items()
        if name != "ignore"
    ]
    if any(len(values) > 1 for values in listed):
        regions = [values for values in listed if values != {0}]
        painted = _painted_labels(regions, dataset["regions_class_order"], declared, path)
        return Heads(True, painted, BRATS), tuple(range(len(painted)))
    meaning = declared.meaning if declared else _meaning_of_names(dataset["labels"], path)
    named: Mapping[int, int] = {}
    with suppress(InputError):
        named = _meaning_of_names(dataset["labels"], path)
    if trusts_names and named.items() - meaning.items():
        cause = f"its labels {dataset['labels']} contradict --pred-scheme {declared}."
        fix = f"Leave that option out. If the names are wrong, give --allow {LABEL_NAMES} too."
        raise InputError(path, cause, fix)
    values = sorted(set().union(*listed))
    labels = [0, *(meaning.get(value, -1) for value in values[1:])]
    if values != list(range(len(values))) or set(labels) != {0, CORE, OEDEMA, ENHANCING}:
        cause = f"its labels {dataset['labels']} do not make core, oedema and enhancing tumour."
        raise InputError(path, cause, _DECLARE)
    order = sorted(range(len(labels)), key=labels.__getitem__)
    return Heads(False, tuple(sorted(labels)), BRATS), tuple(order)


def _meaning_of_names(labels: Mapping[str, Any], path: Path) -> dict[int, int]:
    meaning = {}
    for name, value in labels.items():
        if name in ("background", "ignore"):
            continue
        if (tissue := tissue_named(name)) is None:
            raise InputError(path, f"the label name {name!r} does not tell its tissue.", _DECLARE)
        meaning[int(value[0] if isinstance(value, list) else value)] = tissue
    if [*meaning.values()].count(ENHANCING) > 1:
        raise InputError(path, "two of its label names read as enhancing tumour.", _DECLARE)
    return meaning


def _painted_labels(
    regions: list[set[int]], class_order: list[int], declared: Scheme | None, path: Path
) -> tuple[int, ...]:
    """The label that each head paints. Three regions must nest as in BraTS, others lie apart."""
    nested = len(regions) >= 3 and regions[0] > regions[1] > regions[2]
    if not nested or any(region & regions[0] for region in regions[3:]):
        raise InputError(
            path,
            f"its regions {regions} are not whole tumour, tumour core and enhancing tumour, "
            "in that order.",
            "Use a model that was trained on those three regions.",
        )
    whole, core, enhancing, *others = regions
    rings = [whole - core, core - enhancing, enhancing, *others]
    painted = (OEDEMA, CORE, ENHANCING, *(0 for _ in others))
    meaning = {value: label for ring, label in zip(rings, painted, strict=True) for value in ring}
    if tuple(meaning.get(value) for value in class_order) != painted:
        raise InputError(
            path,
            f"regions_class_order {class_order} contradicts its regions {regions}, so nnU-Net "
            "would write labels that mean something else than in training.",
            f"If the regions are right, set regions_class_order to {[min(r) for r in rings]}.",
        )
    if declared and any(declared.meaning.get(value) != meaning[value] for value in whole):
        cause = f"its regions {regions} contradict --pred-scheme {declared.name}."
        fix = "Leave the option out: the regions tell what each label means."
        raise InputError(path, cause, fix)
    return painted
