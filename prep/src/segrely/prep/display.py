"""Eight-bit copies of the clean scans, for the report's pictures."""

from functools import partial

import numpy as np

from segrely.core.image.boxes import Crop, voxels_in
from segrely.core.image.brain import CroppedScans
from segrely.core.image.storage import per_value
from segrely.core.task.regions import CHANNELS
from segrely.schemas.prepared import DISPLAY_CHANNELS

WINDOW_PERCENTILES = (0.5, 99.7)


def display_scans(scans: CroppedScans) -> dict[str, Crop]:
    """Grey levels from 1 to 255 in the brain, and 0 outside."""
    pictures, brain = {}, scans.brain.values
    for channel in DISPLAY_CHANNELS:
        values = voxels_in(scans.channels[CHANNELS.index(channel)].values(), brain)
        window = np.percentile(values, WINDOW_PERCENTILES)
        picture = np.zeros_like(brain, np.uint8)
        picture.T[brain.T] = per_value(partial(np.interp, xp=window, fp=(1, 255)), values)
        pictures[channel] = Crop(picture, scans.brain.origin)
    return pictures
