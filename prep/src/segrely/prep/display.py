"""Eight-bit copies of the clean scans, for the report's pictures."""

from functools import partial

import numpy as np

from segrely.core.image.boxes import Crop
from segrely.core.image.brain import CroppedScans
from segrely.core.image.storage import per_value
from segrely.core.task.regions import CHANNELS
from segrely.schemas.prepared import DISPLAY_CHANNELS

WINDOW_PERCENTILES = (0.5, 99.7)


def display_scans(scans: CroppedScans) -> dict[str, Crop]:
    """Grey levels from 1 to 255 in the brain, and 0 outside."""
    pictures = {}
    for channel in DISPLAY_CHANNELS:
        values = scans.channels[CHANNELS.index(channel)].values()
        grey = partial(np.interp, xp=np.percentile(values, WINDOW_PERCENTILES), fp=(1, 255))
        pictures[channel] = scans.crop(per_value(grey, values).astype(np.uint8))
    return pictures
