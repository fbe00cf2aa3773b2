"""Binary morphology by shifted slices, which is many times faster than scipy's general routine."""

from segrely.core.volume import Mask


def dilate(mask: Mask, *, neighbours: int, passes: int) -> Mask:
    """Grow by the 6-, 18- or 26-neighbour element, clipped to the array."""
    step = {6: _by_faces, 18: _by_edges, 26: _by_corners}[neighbours]
    for _ in range(passes):
        mask = step(mask)
    return mask


def erode(mask: Mask, *, passes: int) -> Mask:
    """Shrink by the 6-neighbour element. Beyond the array is background."""
    for _ in range(passes):
        mask = ~_by_faces(~mask)
        mask[[0, -1]] = mask[:, [0, -1]] = mask[:, :, [0, -1]] = False
    return mask


def _by_faces(mask: Mask) -> Mask:
    return _along(mask, 0, 1, 2)


def _by_edges(mask: Mask) -> Mask:
    """The element is the union of three 3×3 squares."""
    first = _along(mask, 0)
    return _along(first, 1) | _along(first | _along(mask, 1), 2)


def _by_corners(mask: Mask) -> Mask:
    return _along(_along(_along(mask, 0), 1), 2)


def _along(mask: Mask, *axes: int) -> Mask:
    grown = mask.copy(order="K")
    for axis in axes:
        target, source = grown.swapaxes(0, axis), mask.swapaxes(0, axis)
        target[1:] |= source[:-1]
        target[:-1] |= source[1:]
    return grown
