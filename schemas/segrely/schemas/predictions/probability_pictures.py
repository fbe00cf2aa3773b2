"""A model's probabilities as 2-D image files with no masks beside them, as papers publish them."""

import logging
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from segrely.core.errors import InputError
from segrely.core.image.boxes import Crop
from segrely.core.image.formats import is_photo, read_grid
from segrely.core.image.photos import read_pixels
from segrely.core.image.probability_codes import as_fractions
from segrely.core.task.labels import LabelMap
from segrely.core.task.photo_masks import read_photo_mask
from segrely.core.task.schemes import scheme_of_task
from segrely.core.task.task import Task
from segrely.schemas.predictions.map_files import read_map
from segrely.schemas.predictions.map_scale import MapScale

# With fewer shades that are no labels, a picture is a mask, and its reader refuses stray ones.
_FEWEST_SHADES = 9
# Several, so that one stray picture does not decide.
_JUDGED = 5

log = logging.getLogger(__name__)


def are_probabilities(source: Path, paths: Collection[Path], task: Task) -> bool:
    """Whether the files of `source`, which lie where masks would, are probabilities."""
    if not task.is_of_photos or not all(map(is_photo, paths)):
        return False
    found = (_is_shaded(path, task) for path in sorted(paths))
    judged = list(islice((each for each in found if each is not None), _JUDGED))
    if 2 * sum(judged) <= len(judged):
        return False
    if len(task.labels) > 1:
        raise InputError(
            source,
            "it has shades of grey, as probabilities do, and the task has several labels.",
            "Give masks, and put each region's probabilities under maps/single, as in "
            "docs/other-models.md.",
        )
    log.info("%s: its shades are read as probabilities, with the mask where they pass 0.5.", source)
    return True


def mask_of(path: Path, scale: MapScale, task: Task) -> LabelMap:
    """Read a picture of probabilities as the mask of the task's one label."""
    grid = read_grid(path).with_pixel_mm(task.pixel_mm)
    stored = read_map(path, grid, path, partial(scale.require_whole_range, path)).values
    if stored.dtype.kind == "u" and stored.max() == 1:
        cause = "it holds only 0 and 1, as a mask does, and lies among probabilities."
        raise InputError(path, cause, "Give masks or probabilities. If it is empty, save it as 0.")
    labels = (as_fractions(stored) > 0.5) * np.uint8(min(task.labels))
    return LabelMap(Crop(labels).trimmed(), grid, scheme_of_task(task))


def _is_shaded(path: Path, task: Task) -> bool | None:
    """None for a picture that is blank or damaged."""
    with suppress(InputError):
        pixels = read_pixels(path)
        shades = {*np.unique(pixels.colours[0]).tolist()}
        if shades == {0}:
            return None
        if len(pixels.colours) > 1 or len(shades - {0, *task.labels}) < _FEWEST_SHADES:
            return False
        if pixels.format == "JPEG":  # Which gives a mask's edges shades too.
            with suppress(InputError):
                read_photo_mask(path, task.labels)
                return False
        return True
    return None
