"""Reading a folder with one binary file for each structure, as one label map."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from segrely.core.errors import InputError, listed
from segrely.core.image.boxes import Crop, box_around
from segrely.core.image.formats import (
    image_stem,
    images_in,
    read_grid,
    read_occupied,
    without_originals,
)
from segrely.core.image.volume import Grid, reoriented_crop, require_same_grid
from segrely.core.task.descriptions import folded

GIVE_A_TASK = (
    "Give --task a file whose labels are named as these files are, such as `channels: [CT]` and "
    "`labels: {spleen: 1, liver: 2}`."
)
_TOLERANCE = 0.01


def read_structures(folder: Path, labels: Mapping[int, str] | None) -> tuple[Crop, Grid]:
    """The files that `labels` name, painted in LPS order. Where they overlap, the higher counts.

    That is how TotalSegmentator joins its files, which overlap in most cases.
    """
    if not labels:
        raise InputError(folder, "it is a folder, and no task names its structures.", GIVE_A_TASK)
    files, grid = _files_of(folder, labels), read_grid(folder)
    first = images_in(folder)[0]
    for path in files.values():
        require_same_grid(path, read_grid(path), first, grid)
    masks = {value: mask for value in sorted(files) if (mask := _binary(files[value])).values.any()}
    box = box_around(mask.box for mask in masks.values()) or (slice(0, 1),) * 3
    painted = Crop.at(box, np.zeros([span.stop - span.start for span in box], np.uint8, order="F"))
    for value, mask in masks.items():
        painted.within(mask.box)[mask.values] = value
    _require_uncovered(painted, masks, files)
    return painted, grid.reoriented("LPS")


def _files_of(folder: Path, labels: Mapping[int, str]) -> dict[int, Path]:
    values = {folded(name): value for value, name in labels.items()}
    files: dict[int, Path] = {}
    for path in without_originals(images_in(folder)):
        value = values.get(folded(image_stem(path.name) or ""))
        if value and files.setdefault(value, path) != path:
            raise InputError(path, f"{files[value]} is of the same structure.", "Remove one.")
    if lacking := [name for value, name in labels.items() if value not in files]:
        raise InputError(
            folder,
            f"it has one file for each structure, but none for {listed(lacking)}. Its files are "
            f"{listed([path.name for path in images_in(folder)])}.",
            "Name the task's labels as the files are named. A structure that is absent from the "
            "scan needs a file of zeros, since a lost file would look the same.",
        )
    return files


@np.errstate(invalid="ignore")
def _binary(path: Path) -> Crop:
    """In LPS order. Programs mark a structure with 1, with 255 or with its own label."""
    found, grid = read_occupied(path)
    values = found.values
    mark = np.rint(float(values.max()))
    if values.dtype.kind == "f":
        inside, outside = np.abs(values - mark) <= _TOLERANCE, np.abs(values) <= _TOLERANCE
    else:
        inside, outside = values == int(mark), values == 0
    if mark < 0 or not (inside | outside).all():
        raise InputError(
            path,
            "it is named after one structure, but is no binary mask.",
            "Save it with 0 and 1 alone. If it is a label map, name it after its case.",
        )
    mask, box = reoriented_crop(~outside, found.box, grid, "LPS")
    return Crop.at(box, mask)


def _require_uncovered(painted: Crop, masks: Mapping[int, Crop], files: Mapping[int, Path]) -> None:
    """A tumour with a lower label than its organ would vanish under it."""
    for value, mask in masks.items():
        counts = np.bincount(painted.within(mask.box)[mask.values])
        other, size = int(counts.argmax()), counts.sum()
        # An organ may well be mostly tumour, which then is the smaller of the two.
        if other != value and 2 * counts[other] > size <= np.count_nonzero(masks[other].values):
            raise InputError(
                files[value],
                f"most of it lies within {files[other].name}, whose higher label would hide it.",
                "Give the inner structure the higher label in the task, or take its voxels out of "
                "the outer one's file.",
            )
