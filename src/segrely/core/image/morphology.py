"""Binary morphology by shifts of a flat array, many times faster than scipy's general routine."""

import numpy as np

from segrely.core.image.boxes import Crop, widened
from segrely.core.image.volume import Mask


def grown(mask: Crop, *, neighbours: int, passes: int) -> Crop:
    """Dilated by the 6-, 18- or 26-neighbour element. It may reach beyond the grid."""
    # The margin takes what would otherwise wrap into the next row or plane.
    padded = mask.part(widened(mask.box, passes))
    flat, (i, j, k) = padded.values.ravel(order="F"), padded.values.strides
    for _ in range(passes):
        if neighbours == 6:
            flat = _along(flat, i, j, k)
        elif neighbours == 18:  # The union of three 3×3 squares.
            first = _along(flat, i)
            flat = _along(first, j) | _along(first | _along(flat, j), k)
        else:
            flat = _along(_along(_along(flat, i), j), k)
    return Crop(flat.reshape(padded.values.shape, order="F"), padded.origin)


def dilate(mask: Mask, *, neighbours: int, passes: int) -> Mask:
    """`grown`, clipped to the array."""
    return grown(Crop(mask), neighbours=neighbours, passes=passes).part(Crop(mask).box).values


def erode(mask: Mask, *, passes: int) -> Mask:
    """Shrink by the 6-neighbour element. Beyond the array is background."""
    outside = dilate(np.pad(~mask, 1, constant_values=True), neighbours=6, passes=passes)
    return ~outside[1:-1, 1:-1, 1:-1]


def _along(flat: Mask, *steps: int) -> Mask:
    grown = flat.copy()
    for step in steps:
        grown[step:] |= flat[:-step]
        grown[:-step] |= flat[step:]
    return grown
