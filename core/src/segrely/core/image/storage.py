"""The rounding that files apply. In-memory runs apply it too, and so give the same numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from segrely.core.image.boxes import Crop, blocks, box_around, overlap, widened
from segrely.core.image.morphology import grown
from segrely.core.image.volume import Array, Grid, Volume

# A probability or a standard deviation is stored as a uint16 count of 1/65535ths.
FRACTION_STEPS = 65535
_FRACTION_SLOPE = float(np.float32(1 / FRACTION_STEPS))
FAINT = 0.002
_FAINT_COUNT = round(FAINT * FRACTION_STEPS)
# Twice the reach of the reliability scores, as a reference may stick out of the brain a little.
_KEPT_MARGIN_VOXELS = 4


def round_intensities(values: Array) -> tuple[Array, float]:
    """A vector as int16 and a slope. Only zero becomes zero, so the brain mask survives."""
    peak = float(max(values.max(), -values.min()))
    slope = float(np.float32(peak / np.iinfo(np.int16).max)) or 1.0
    steps = np.empty(values.size, np.int16)
    for block in blocks(values.size):
        scaled = values[block] / slope
        steps[block] = np.rint(scaled, out=scaled)
    vanished = np.flatnonzero(steps == 0)
    steps[vanished] = np.sign(values[vanished])
    return steps, slope


def clear_faint_background(maps: Sequence[Crop], brain: Crop) -> None:
    """In the air around the brain, set counts under 0.002 to 0. They were a third of the bytes.

    The maps are changed in place, and never near a voxel where one of them reaches 0.5.
    """
    box = overlap(widened(brain.box, _KEPT_MARGIN_VOXELS), box_around([maps[0].box, brain.box]))
    kept = Crop.at(box, np.array(brain.within(box), order="F"))
    shared = overlap(box, maps[0].box)
    parts = [each.within(shared) for each in maps]
    for counts in parts:
        kept.within(shared)[...] |= counts > FRACTION_STEPS // 2
    near = grown(kept, neighbours=6, passes=_KEPT_MARGIN_VOXELS).part(shared).values
    for counts in parts:
        counts *= near | (counts >= _FAINT_COUNT)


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


def per_value(function: Callable[[Array], Any], values: Array) -> Array:
    """`function(values)` of a vector. Scans mostly hold a few whole numbers, each many times."""
    low, high = values.min(), values.max()
    if high - low < values.size / 4:
        steps = np.subtract(values, low, dtype=np.float64)
        if ((places := steps.astype(np.intp)) == steps).all() and low == np.rint(low):
            return np.asarray(function(np.arange(float(low), float(high) + 1)).take(places))
    return np.asarray(function(values))
