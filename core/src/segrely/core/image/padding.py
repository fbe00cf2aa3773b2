"""The voxels of a scan that nothing measured, which no statistic may count."""

import numpy as np

from segrely.core.image.brain import brain_of
from segrely.core.image.volume import Array, Mask, Volume

AIR_HU = -1000.0
# Scanners fill what lies beyond their field of view with -2000, -2048, -3024 and the like.
BELOW_AIR_HU = -1100.0


def is_fill(values: Array, *, is_ct: bool) -> Mask:
    """Mark the values that stand for "not scanned".

    In CT, that is all that is darker than air. Else it is a negative minimum that stands apart.
    """
    if is_ct or (lowest := values.min()) >= 0:
        return np.asarray(values < BELOW_AIR_HU)
    is_lowest: Mask = values == lowest
    stands_apart = lowest < BELOW_AIR_HU or (is_lowest == (values < lowest / 2)).all()
    return np.asarray(is_lowest & stands_apart)


def is_measured(scan: Volume, *, is_ct: bool) -> Mask:
    """Mark the voxels that are neither fill, nor zeros that reach the image's edge."""
    return brain_of([scan]) & np.logical_not(is_fill(scan.values(), is_ct=is_ct))
