"""The voxels of a scan that nothing measured, which no statistic may count."""

import numpy as np

from segrely.core.image.brain import brain_of
from segrely.core.image.volume import Array, Mask, Volume

AIR_HU = -1000.0
# Scanners fill what lies beyond their field of view with -2000, -2048, -3024 and the like.
BELOW_AIR_HU = -1100.0


def is_fill(values: Array, *, is_ct: bool) -> Mask:
    """Mark the values that stand for "not scanned". Only in CT are their blurred edges known."""
    below: Mask = values < BELOW_AIR_HU
    return below if is_ct or not below.any() else values == values.min()


def is_measured(scan: Volume, *, is_ct: bool) -> Mask:
    """Mark the voxels that are neither fill, nor zeros that reach the image's edge."""
    return brain_of([scan]) & np.logical_not(is_fill(scan.values(), is_ct=is_ct))
