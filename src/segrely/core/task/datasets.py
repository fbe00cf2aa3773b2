"""What `dataset.json` says of a cohort in nnU-Net's or the Decathlon's layout."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from segrely.core.errors import InputError
from segrely.core.runtime.files import parse_json
from segrely.core.task.brats import CHANNELS, CORE, ENHANCING, OEDEMA, channel_named, tissue_named
from segrely.core.task.descriptions import in_channel_order, task_of
from segrely.core.task.schemes import Scheme, declared_in, scheme_of_task
from segrely.core.task.task import Task

DATASET_FILE = "dataset.json"
DECATHLON_CHANNELS = ("t2f", "t1n", "t1c", "t2w")
_MOST_BYTES = 2**23

log = logging.getLogger(__name__)


def is_images_folder(folder: Path) -> bool:
    """Whether it is named as nnU-Net's folders of scans are."""
    return re.fullmatch(r"images(tr|ts|val?)", folder.name, re.IGNORECASE) is not None


def is_labels_folder(folder: Path) -> bool:
    """Whether it is named as nnU-Net's folders of references are."""
    return bool(re.fullmatch(r"(?i)labels(tr|ts|val?)|gt_(segmentations|niftis)", folder.name))


def is_layout_folder(folder: Path) -> bool:
    """Whether it is named as one of those two."""
    return is_images_folder(folder) or is_labels_folder(folder)


def is_nnunet_layout(folder: Path) -> bool:
    """Whether it holds one of nnU-Net's folders of scans or references."""
    return any(map(is_layout_folder, folder.iterdir()))


def description_of(folder: Path) -> Path | None:
    """The `dataset.json` in a folder, or above one that nnU-Net's layouts name."""
    folder = folder.absolute()
    places = [folder]
    if is_layout_folder(folder) or folder.name == "postprocessed":
        places.append(folder.parent)
    elif folder.name == "validation" and folder.parent.name.startswith("fold_"):
        places.append(folder.parent.parent)
    return next((path for place in places if (path := place / DATASET_FILE).exists()), None)


def folder_of_cases(mask: Path) -> Path:
    """The mask's folder or, where that is the case's own, the one above."""
    folder = mask.absolute().parent
    is_own = mask.name.lower().startswith(folder.name.lower()) and not description_of(folder)
    return folder.parent if is_own else folder


def channel_names_in(description: Path) -> Any:
    """The channels' names by number, unchecked."""
    dataset = read_description(description)
    return dataset.get("channel_names", dataset.get("modality"))


def has_brats_channels(description: Path) -> bool:
    """Whether its channels are the four BraTS scans, in any order."""
    names = channel_names_in(description)
    roles = [channel_named(str(n)) or "" for n in names.values()] if isinstance(names, dict) else []
    return sorted(roles) == sorted(CHANNELS)


def channels_of(description: Path) -> tuple[str, ...]:
    """The BraTS channel that each number stands for."""
    names = channel_names_in(description)
    if has_brats_channels(description) and all(key.isdecimal() for key in names):
        return tuple(channel_named(str(name)) or "" for name in in_channel_order(names))
    raise InputError(
        description,
        f"its channel_names {str(names)[:200]} are not the four BraTS scans.",
        f"Number them from 0 to 3, and name each one of {', '.join(CHANNELS)}. For another task, "
        "give this file as --task.",
    )


def scheme_of(description: Path, *, predicted: bool = False) -> Scheme | None:
    """The scheme of its labels, if they are nested regions or their names tell the three tissues.

    A model of regions paints the values of `regions_class_order`, whatever its references held.
    """
    dataset = read_description(description)
    try:
        labels = _values_by_name(dataset["labels"])
        ignored = labels.pop("ignore", None)
        if not are_regions(labels):
            meaning = meaning_of_names({min(values): name for name, values in labels.items()})
        elif (meaning := _meaning_of_regions(list(labels.values()))) and predicted:
            regions = ({meaning[value] for value in values} for values in labels.values())
            rings = (next((t for t in (OEDEMA, CORE, ENHANCING) if t in own), 0) for own in regions)
            if order := dataset.get("regions_class_order"):
                meaning = dict(zip(map(int, order), rings, strict=True))
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        return None
    if set(meaning.values()) - {0} != {CORE, OEDEMA, ENHANCING}:
        return None
    return declared_in(description, meaning, min(ignored) if ignored else None)


def numbers_labels(description: Path) -> bool:
    """Whether it has labels. Other tools give that name to files of their own."""
    return isinstance(read_description(description).get("labels"), dict)


def followed_scheme(description: Path, *, predicted: bool = False) -> Scheme | None:
    """`scheme_of`, with a warning where there is none."""
    if (scheme := scheme_of(description, predicted=predicted)) is None:
        log.warning(
            "%s: its labels do not tell the three tissues, so it is not followed. Unless the masks "
            "are in BraTS's labels, give %s.",
            *(description, "--pred-scheme" if predicted else "--scheme"),
        )
    return scheme


def region_heads(description: Path, task: Task) -> list[set[int]] | None:
    """The task's labels of each output of a model of regions. None for any other model."""
    if scheme := scheme_of(description) if task.has_schemes else scheme_of_task(task):
        labels = _values_by_name(read_description(description)["labels"])
        labels.pop("ignore", None)
        if are_regions(labels):
            return [{scheme.meaning[value] for value in values} for values in labels.values()]
    return None


def painted_labels(dataset: Mapping[str, Any], source: Path) -> dict[int, int] | None:
    """Map each value that a model of regions paints to the label that it stands for.

    Later regions are painted over earlier ones, so a value marks what they leave of its region,
    whatever it meant in the references. None for any other model.
    """
    regions = [set(labels) for labels in task_of(dataset, source).region_labels.values()]
    if (order := dataset.get("regions_class_order")) is None or max(map(len, regions)) == 1:
        return None
    left = [own.difference(*regions[at + 1 :]) or own for at, own in enumerate(regions)]
    is_list = isinstance(order, list) and all(re.fullmatch(r"[1-9]\d?\d?", str(v)) for v in order)
    if is_list and len(order) == len(regions):
        painted = zip(map(int, order), left, strict=True)
        pairs = {(value, value if value in own else min(own)) for value, own in painted}
        if len(meaning := dict(sorted(pairs))) == len(pairs):
            return meaning
    raise InputError(
        source,
        f"its regions_class_order {str(order)[:200]} does not give each region a value of its own, "
        "so masks do not tell the regions apart.",
        f"Set it to {[min(own) for own in left]}, and predict again.",
    )


def are_regions(labels: Mapping[str, set[int]]) -> bool:
    """Whether some name stands for several values."""
    return any(len(values) > 1 for values in labels.values())


def meaning_of_names(names: Mapping[int, str]) -> dict[int, int]:
    """The `brats2023` label of each value. Empty unless each name tells its tissue."""
    meaning = {v: tissue for v, name in names.items() if (tissue := tissue_named(name)) is not None}
    # One of two enhancing tissues is likely a negation that is not known here.
    is_clear = len(meaning) == len(names) and [*meaning.values()].count(ENHANCING) < 2
    return meaning if is_clear else {}


def _values_by_name(labels: Mapping[str, Any]) -> dict[str, set[int]]:
    # The Decathlon maps each value to a name, and nnU-Net each name to one value or several.
    if all(key.isdecimal() for key in labels):
        labels = {str(name): value for value, name in labels.items()}
    return {
        name: {*map(int, values if isinstance(values, list) else [values])}
        for name, values in labels.items()
        if name.lower() != "background"
    }


def _meaning_of_regions(regions: list[set[int]]) -> dict[int, int]:
    whole = max(regions, key=len)
    enhancing, core = sorted((region for region in regions if region < whole), key=len)
    if not enhancing < core:
        return {}
    rings = ((set().union(*regions), 0), (whole, OEDEMA), (core, CORE), (enhancing, ENHANCING))
    return {value: tissue for values, tissue in rings for value in values}


def read_description(description: Path) -> dict[str, Any]:
    """Read a `dataset.json`. Anything but an object counts as empty."""
    dataset = parse_json(description, most_bytes=_MOST_BYTES, fix="Restore the dataset's own file.")
    return dataset if isinstance(dataset, dict) else {}
