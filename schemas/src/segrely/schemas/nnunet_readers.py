"""The axis order of nnU-Net's probabilities, as the files beside them declare it.

Two of its readers turn a scan to RAS. They turn only the mask back.
"""

import pickletools
from contextlib import suppress
from pathlib import Path

from segrely.core.task.datasets import read_description

READER_TURNS_TO_RAS = {
    "SimpleITKIO": False,
    "NibabelIO": False,
    "SimpleITKIOWithReorient": True,
    "NibabelIOWithReorient": True,
}
# The keys that those readers leave among a case's properties.
_KEYS_OF_TURNING = {"reoriented_affine", "original_orientation"}
_KEYS_OF_ALL = {"nibabel_stuff", "sitk_stuff"}
_MOST_PICKLE_BYTES = 2**20


def folder_is_ras(folder: Path, description: Path | None) -> bool | None:
    """None if no known reader is named. `nnUNetv2_ensemble` leaves no plans."""
    places = [(folder / "plans.json", "image_reader_writer")]
    if description:
        places += [
            (description.with_name("plans.json"), "image_reader_writer"),
            (description, "overwrite_image_reader_writer"),
        ]
    named = (read_description(path).get(key) for path, key in places if path.is_file())
    return READER_TURNS_TO_RAS.get(str(next(filter(None, named), None)))


def case_is_ras(properties: Path) -> bool | None:
    """None if the `.pkl` does not tell. Its words are listed, and nothing in it is run."""
    if properties.is_file():
        with suppress(OSError, ValueError), properties.open("rb") as file:
            parts = pickletools.genops(file.read(_MOST_PICKLE_BYTES))
            words = {word for _, word, _ in parts if isinstance(word, str)}
            return bool(words & _KEYS_OF_TURNING) if words & _KEYS_OF_ALL else None
    return None
