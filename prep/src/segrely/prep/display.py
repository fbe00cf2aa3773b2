"""Eight-bit copies of the clean scans, for the report's pictures."""

from collections.abc import Sequence

import numpy as np

from segrely.core.image.boxes import voxels_in
from segrely.core.image.volume import Array, Mask, Volume
from segrely.core.task.regions import CHANNELS
from segrely.schemas.prepared import DISPLAY_CHANNELS

WINDOW_PERCENTILES = (0.5, 99.7)


def display_scans(scans: Sequence[Volume], brain: Mask) -> dict[str, Array]:
    """Grey levels from 1 to 255 in the brain, and 0 outside."""
    pictures = {}
    for channel in DISPLAY_CHANNELS:
        values = voxels_in(scans[CHANNELS.index(channel)].values(), brain)
        window = np.percentile(values, WINDOW_PERCENTILES)
        picture = np.zeros_like(brain, np.uint8)
        picture.T[brain.T] = np.interp(values, window, (1, 255))
        pictures[channel] = picture
    return pictures
