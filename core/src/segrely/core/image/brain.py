"""The brain mask of a skull-stripped case."""

from collections.abc import Sequence

import cc3d
import numpy as np

from segrely.core.image.boxes import bounding_box, uncrop
from segrely.core.image.volume import Array, Mask, Volume


def brain_mask(channels: Sequence[Array]) -> Mask:
    """Voxels where any channel is not zero, with holes filled: nnU-Net's mask."""
    signal = channels[0] != 0
    for channel in channels[1:]:
        signal |= channel != 0
    box = bounding_box(signal)
    # Equal to scipy's binary_fill_holes, which is ten times slower.
    gaps = cc3d.connected_components(np.pad(~signal[box], 1, constant_values=True), connectivity=6)
    return uncrop(gaps[1:-1, 1:-1, 1:-1] != gaps[0, 0, 0], box, signal.shape)


def brain_of(scans: Sequence[Volume]) -> Mask:
    # Stored voxels are half the size, and without an intercept are zero where the values are.
    return brain_mask([scan.values() if scan.intercept else scan.stored for scan in scans])
