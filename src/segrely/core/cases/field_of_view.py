"""A photograph's field of view: reading it, and noticing one that is given as the reference."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from segrely.core.cases.case_files import FIELD_OF_VIEW, CaseFiles
from segrely.core.errors import InputError
from segrely.core.image.boxes import Crop, bounding_box
from segrely.core.image.formats import is_photo, read_volume
from segrely.core.image.volume import Mask, Volume
from segrely.core.task.photo_masks import AS_LABELS, read_photo_mask

AnyVolume = TypeVar("AnyVolume", bound=Volume)

# A round field in a wide image fills less than half of it. Those of the retinal sets fill 70%.
_LEAST_FILLED, _LEAST_SPANNED, _SOLID = 0.35, 0.85, 0.98


def read_field_of_view(case: CaseFiles) -> Crop | None:
    """The pixels that count, in LPS order. None for a case without that file."""
    if (path := case.paths.get(FIELD_OF_VIEW)) is None:
        return None
    fix = "Save a field of view with white for the pixels that count, and black for the others."
    try:
        read = read_photo_mask(path, [1]) if is_photo(path) else read_volume(path)
    except InputError as error:
        raise InputError(path, error.cause, fix if AS_LABELS in error.fix else error.fix) from error
    values = read.reoriented("LPS")
    inside = values.stored != 0
    if not inside.any() or (values.stored[inside] != values.stored.max()).any():
        cause = "it is a field of view, but is empty or has more values than two."
        raise InputError(path, cause, fix)
    if inside[[0, 0, -1, -1], [0, -1, 0, -1]].all() and _has_shape_of_one(~inside):
        raise InputError(path, "it is a field of view, but marks only the image's rim.", fix)
    return Crop(inside).trimmed()


def within(volume: AnyVolume, field_of_view: Crop | None) -> AnyVolume:
    """The volume with 0 outside the field of view."""
    if field_of_view is None:
        return volume
    inside = field_of_view.on_grid(volume.grid.shape)
    return replace(volume, stored=np.asfortranarray(np.where(inside, volume.stored, 0)))


def seems_a_field_of_view(path: Path) -> bool:
    """Whether a 2-D image has the shape of one, and a name that data sets give to one."""
    name = f"{path.absolute().parent.name}/{path.name}".lower()
    with suppress(InputError):
        if is_photo(path) and any(word in name for word in ("mask", "fov", "roi")):
            return _has_shape_of_one(read_photo_mask(path, [1]).stored != 0)
    return False


def _has_shape_of_one(mask: Mask) -> bool:
    """Whether it is one solid shape that nearly spans the image, and fills much of it."""
    if mask.mean() < _LEAST_FILLED:
        return False
    spans = np.divide(mask[bounding_box(mask)].shape[:2], mask.shape[:2])
    return bool(spans.max() >= _LEAST_SPANNED and mask.sum() >= _SOLID * _filled(mask).sum())


def _filled(mask: Mask) -> Mask:
    """All that lies between two of its pixels, along a row or a column."""
    reached = np.logical_or.accumulate
    between = (reached(mask, a) & np.flip(reached(np.flip(mask, a), a), a) for a in (0, 1))
    return np.asarray(np.logical_or(*between))
