"""The rounding that files apply. In-memory runs apply it too, and so give the same numbers."""

from collections.abc import Sequence

import numpy as np

from segrely.core.image.boxes import bounding_box
from segrely.core.image.morphology import dilate
from segrely.core.image.volume import Array, Grid, Mask, Volume

# A probability or a standard deviation is stored as a uint16 count of 1/65535ths.
FRACTION_STEPS = 65535
_FRACTION_SLOPE = float(np.float32(1 / FRACTION_STEPS))
_FAINT_COUNT = round(0.002 * FRACTION_STEPS)
# Twice the reach of the reliability scores, as a reference may stick out of the brain a little.
_KEPT_MARGIN_VOXELS = 4


def round_intensities(values: Array) -> tuple[Array, float]:
    """Intensities as int16 and a slope. Only zero becomes zero, so the brain mask survives."""
    peak = float(max(values.max(), -values.min()))
    slope = float(np.float32(peak / np.iinfo(np.int16).max)) or 1.0
    scaled = values / slope
    steps = np.rint(scaled, out=scaled).astype(np.int16)
    vanished = np.flatnonzero(steps == 0)
    steps.flat[vanished] = np.sign(values.flat[vanished])
    return steps, slope


def clear_faint_background(maps: Sequence[Array], brain: Mask) -> None:
    """In the air around the brain, set counts under 0.002 to 0. They were a third of the bytes.

    The maps are changed in place, and never near a voxel where one of them reaches 0.5.
    """
    box = bounding_box(brain, margin=_KEPT_MARGIN_VOXELS)
    kept = brain[box].copy(order="F")
    for counts in maps:
        kept |= counts[box] > FRACTION_STEPS // 2
    kept = dilate(kept, neighbours=6, passes=_KEPT_MARGIN_VOXELS)
    for counts in maps:
        counts[box] *= kept | (counts[box] >= _FAINT_COUNT)


def fraction_volume(counts: Array, grid: Grid) -> Volume:
    """A volume that any NIfTI reader shows as values from 0 to 1."""
    return Volume(counts, grid, slope=_FRACTION_SLOPE)


def holds_fraction_counts(volume: Volume) -> bool:
    return (
        volume.stored.dtype == np.uint16
        and volume.slope == _FRACTION_SLOPE
        and volume.intercept == 0
    )


def as_fractions(stored: Array) -> Array:
    """Float64 values from uint16 counts or from floats."""
    return stored / FRACTION_STEPS if stored.dtype == np.uint16 else stored.astype(np.float64)
