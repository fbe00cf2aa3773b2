"""The labels that nobody drew in a reference. They are unknown, and so are no empty organs.

They stand in the file's header, so that every copy says so, and in a list beside it, since an
editor drops that part of a header.
"""

import json
import re
from collections.abc import Collection
from pathlib import Path

from segrely.core.errors import InputError
from segrely.core.image.formats import image_stem
from segrely.core.image.nifti import header_texts, packed
from segrely.core.image.volume import Volume
from segrely.core.runtime.files import parse_json, write_atomically
from segrely.core.task.task import Task

# The status of a region that has such a label.
UNLABELLED = "unlabelled"
_MARK = "segrely unlabelled "


def list_beside(reference: Path) -> Path:
    """Where the list of a reference lies."""
    return reference.with_name(f"{image_stem(reference.name)}.{UNLABELLED}.json")


def packed_reference(labels: Volume, unlabelled: Collection[int]) -> bytes:
    """A `.nii.gz` file whose header names the labels that nobody drew."""
    return packed(labels, comment=_MARK + json.dumps(sorted(unlabelled)) if unlabelled else "")


def write_reference(path: Path, labels: Volume, unlabelled: Collection[int]) -> None:
    """Write a reference that a person may edit."""
    if unlabelled:
        document = {"format_version": 1, UNLABELLED: sorted(unlabelled)}
        write_atomically(list_beside(path), json.dumps(document) + "\n")
    write_atomically(path, packed_reference(labels, unlabelled))


def noted_for(reference: Path) -> set[int]:
    """Read the labels that a reference's header or list calls undrawn."""
    noted: set[int] = set()
    if reference.name.lower().endswith((".nii", ".nii.gz")) and reference.is_file():
        found = re.search(rf"{_MARK}\[([\d, ]*)\]", header_texts(reference)[1])
        noted = {int(value) for value in re.findall(r"\d{1,3}", found[1] if found else "")}
    if (path := list_beside(reference)).is_file():
        fix = f'Write it as {{"{UNLABELLED}": [2, 3]}}, or delete it if all labels were drawn.'
        document = parse_json(path, fix=fix)
        values = document.get(UNLABELLED) if isinstance(document, dict) else None
        if not isinstance(values, list) or not all(type(value) is int for value in values):
            raise InputError(path, "it does not list the values of labels.", fix)
        noted.update(values)
    return noted


def unscored_regions(unlabelled: Collection[int], task: Task) -> list[str]:
    """List the regions that hold any of these labels."""
    return [r for r, labels in task.region_labels.items() if not set(labels).isdisjoint(unlabelled)]
