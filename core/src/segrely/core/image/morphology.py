"""Binary morphology by shifts of a flat array, many times faster than scipy's general routine."""

import numpy as np

from segrely.core.image.boxes import Crop, widened
from segrely.core.image.volume import Mask


def dilate(mask: Mask, *, neighbours: int, passes: int) -> Mask:
    """Grow by the 6-, 18- or 26-neighbour element, clipped to the array."""
    depth, rows, row = mask.T.shape
    # A gap after each row and plane takes what would otherwise wrap into the next.
    padded = np.zeros((depth, rows + passes + 1, row + passes), bool)
    padded[:, :rows, :row] = mask.T
    flat, (i, j, k) = padded.ravel(), padded.strides[::-1]
    for _ in range(passes):
        if neighbours == 6:
            flat = _along(flat, i, j, k)
        elif neighbours == 18:  # The union of three 3×3 squares.
            first = _along(flat, i)
            flat = _along(first, j) | _along(first | _along(flat, j), k)
        else:
            flat = _along(_along(_along(flat, i), j), k)
    return np.asfortranarray(flat.reshape(padded.shape)[:, :rows, :row].T)


def grown(mask: Crop, *, neighbours: int, passes: int) -> Crop:
    """`dilate`, on a box that is wider by `passes`. It may reach beyond the grid."""
    box = widened(mask.box, passes)
    return Crop.at(box, dilate(mask.within(box), neighbours=neighbours, passes=passes))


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
