"""What `dataset.json` says of a cohort in nnU-Net's or the Decathlon's layout."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from segrely.core.errors import InputError
from segrely.core.runtime.files import parse_json
from segrely.core.task.regions import CHANNELS, CORE, ENHANCING, OEDEMA
from segrely.core.task.schemes import SCHEMES, Scheme
from segrely.core.task.spellings import channel_named, tissue_named

DATASET_FILE = "dataset.json"
DECATHLON_CHANNELS = ("t2f", "t1n", "t1c", "t2w")
_MOST_BYTES = 2**23


def is_images_folder(folder: Path) -> bool:
    return re.fullmatch(r"images(tr|ts|val)", folder.name, re.IGNORECASE) is not None


def is_labels_folder(folder: Path) -> bool:
    return re.fullmatch(r"labels(tr|ts|val)", folder.name, re.IGNORECASE) is not None


def description_of(folder: Path) -> Path | None:
    """The `dataset.json` in a folder of images or labels, or else beside that folder."""
    folder = folder.absolute()
    places = (folder / DATASET_FILE, folder.parent / DATASET_FILE)
    return next((path for path in places if path.exists()), None)


def channels_of(description: Path) -> tuple[str, ...]:
    """The channel that each number stands for."""
    dataset = _read(description)
    names = dataset.get("channel_names", dataset.get("modality"))
    if isinstance(names, dict) and len(names) == len(CHANNELS):
        found = tuple(channel_named(str(names.get(str(n)))) or "" for n in range(len(names)))
        if set(found) == set(CHANNELS):
            return found
    raise InputError(
        description,
        f"its channel_names {str(names)[:200]} are not the four BraTS scans.",
        f"Number them from 0 to 3, and name each one of {', '.join(CHANNELS)}.",
    )


def scheme_of(description: Path) -> Scheme | None:
    """None unless the labels are nested regions, or their names tell the three tissues."""
    labels = _read(description).get("labels")
    try:
        meaning = _meaning(labels) if isinstance(labels, dict) else {}
    except (TypeError, ValueError, OverflowError):
        return None
    if set(meaning.values()) - {0} != {CORE, OEDEMA, ENHANCING}:
        return None
    known = (scheme for scheme in SCHEMES.values() if scheme.meaning == meaning)
    return next(known, Scheme(DATASET_FILE, meaning))


def _meaning(labels: Mapping[str, Any]) -> dict[int, int]:
    # The Decathlon maps each value to a name, and nnU-Net each name to one value or several.
    if all(key.isdecimal() for key in labels):
        labels = {str(name): value for value, name in labels.items()}
    values_by_name = {
        name: {*map(int, values if isinstance(values, list) else [values])}
        for name, values in labels.items()
        if name.lower() not in ("background", "ignore")
    }
    if any(len(values) > 1 for values in values_by_name.values()):
        return _meaning_of_regions(list(values_by_name.values()))
    meaning = {}
    for name, (value,) in values_by_name.items():
        if (tissue := tissue_named(name)) is None:
            return {}
        meaning[value] = tissue
    # One of two such names is likely a negation that is not known here.
    return meaning if [*meaning.values()].count(ENHANCING) == 1 else {}


def _meaning_of_regions(regions: list[set[int]]) -> dict[int, int]:
    whole = max(regions, key=len)
    enhancing, core = sorted((region for region in regions if region < whole), key=len)
    if not enhancing < core:
        return {}
    rings = ((set().union(*regions), 0), (whole, OEDEMA), (core, CORE), (enhancing, ENHANCING))
    return {value: tissue for values, tissue in rings for value in values}


def _read(description: Path) -> dict[str, Any]:
    dataset = parse_json(description, most_bytes=_MOST_BYTES, fix="Restore the dataset's own file.")
    return dataset if isinstance(dataset, dict) else {}
