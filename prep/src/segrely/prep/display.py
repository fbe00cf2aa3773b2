"""Eight-bit copies of the clean scans, for the report's pictures."""

from functools import partial

import numpy as np

from segrely.core.image.boxes import Crop
from segrely.core.image.brain import CroppedScans
from segrely.core.image.padding import is_fill
from segrely.core.image.storage import per_value
from segrely.core.image.volume import Array
from segrely.core.task.task import CT, CT_WINDOW_HU, Task

WINDOW_PERCENTILES = (0.5, 99.7)


def display_scans(
    scans: CroppedScans, task: Task, *, every_channel: bool = False
) -> dict[str, Crop]:
    """By role. Grey levels from 1 to 255 in the brain, and 0 outside."""
    pictures = {}
    for channel in task.channels if every_channel else task.displayed:
        values = scans.channels[task.channels.index(channel)].values()
        window = CT_WINDOW_HU if channel.kind == CT else _window_of(values, task)
        grey = partial(np.interp, xp=window, fp=(1, 255))
        pictures[channel.role] = scans.crop(per_value(grey, values).astype(np.uint8))
    return pictures


def _window_of(values: Array, task: Task) -> Array:
    scanned = values if task.is_skull_stripped else values[~is_fill(values, is_ct=False)]
    return np.asarray(np.percentile(scanned if scanned.size else values, WINDOW_PERCENTILES))
