"""Maps of values from 0 to 1, in the four forms that their data type tells apart.

Floats are the values. uint16 are counts of 1/65535. int16 are log-odds in 1/1024ths, which still
tell sure voxels apart where counts end, at odds of 1 in 65,535. uint8 are counts of 1/255, which
only other people's models write.
"""

from functools import cache

import numpy as np

from segrely.core.image.boxes import Crop
from segrely.core.image.volume import Array, Grid, Volume

FRACTION_STEPS, BYTE_STEPS, LOG_ODDS_STEPS = 65535, 255, 1024
# The log-odds of exactly 0, as outside a crop.
NEVER = -(2**15)
_FRACTION_SLOPE = float(np.float32(1 / FRACTION_STEPS))
# Just below 1, float64 has this step. It tells apart all float32 log-odds up to `_SURE`.
_LEAST_STEP, _SURE = 2.0**-53, 16

# Log-odds are rounded to the middle of a step, which keeps their sign. From each size on, the step
# is this. A probability moves by at most 0.004, and files take a third of the bytes.
Rounding = tuple[tuple[float, float], ...]
OF_PROBABILITIES: Rounding = (
    *((0, 1 / 64), (1, 1 / 32), (1.75, 1 / 16)),
    *((2.625, 1 / 8), (3.5, 1 / 4), (4.5, 1 / 2)),
)
OF_SPREADS: Rounding = ((0, 1 / 32), (1.5, 1 / 16), (2, 1 / 8), (3, 1 / 4), (3.5, 1 / 2), (5, 1))
# `rounding_table` has an entry for each such part of a log-odds, on both sides of 0.
TABLE_STEPS, TABLE_REACH = 64, 32


@cache
def rounding_table(rounding: Rounding) -> Array:
    """The stored value of log-odds z, at floor((z + `TABLE_REACH`) × `TABLE_STEPS`)."""
    starts, steps = np.transpose(rounding)
    sizes = np.arange(TABLE_REACH * TABLE_STEPS) / TABLE_STEPS
    step = steps[np.searchsorted(starts, sizes, side="right") - 1]
    stored = ((sizes // step + 0.5) * step * LOG_ODDS_STEPS).astype(np.int16)
    return np.concatenate([[NEVER], -stored[-2::-1], stored]).astype(np.int16)


@np.errstate(divide="ignore")
def as_log_odds(inside: Array, outside: Array, rounding: Rounding) -> Array:
    """Round `inside` to stored log-odds. `outside` is 1 - `inside`, with all its known digits."""
    table = rounding_table(rounding)
    places = np.floor((np.log(inside) - np.log(outside)) * TABLE_STEPS) + table.size // 2
    return np.asarray(table.take(places.clip(0, table.size - 1).astype(np.intp)))


def ordered_fractions(log_odds: Array) -> Array:
    """Log-odds of any size as float64 values, of which the surer are always nearer to 0 or 1.

    Beyond ±36 a true value would round to 1. So the distance from 0 or 1 is counted in the least
    steps that float64 has there, and each size gets one step more than the next larger one.
    """
    sizes = np.abs(log_odds, dtype=np.float64)
    steps, is_sure = np.rint(np.exp(-np.logaddexp(0, sizes)) / _LEAST_STEP), sizes > _SURE
    distinct, places = np.unique(sizes[is_sure], return_inverse=True)
    steps[is_sure] -= places
    steps += np.isfinite(distinct).sum()
    uncertainty = np.minimum(steps * _LEAST_STEP, 0.5 - _LEAST_STEP * (sizes > 0))
    return np.where(log_odds < 0, uncertainty, 1 - uncertainty)


def steps_of(stored: Array) -> int | None:
    """The count that stands for 1 in a map of counts. None for the other forms."""
    return {np.uint16: FRACTION_STEPS, np.uint8: BYTE_STEPS}.get(stored.dtype.type)


def as_fractions(stored: Array) -> Array:
    """Decode a map of any form into float64 values from 0 to 1."""
    if stored.dtype == np.int16:
        return np.asarray(_fractions().take(stored.view(np.uint16)))
    return stored / steps if (steps := steps_of(stored)) else stored.astype(np.float64)


def stored_threshold(fraction: float, like: Array) -> float:
    """The least value of that form which is at least `fraction`."""
    if like.dtype == np.int16:
        return int(np.ceil(np.log(fraction / (1 - fraction)) * LOG_ODDS_STEPS))
    return int(np.ceil(fraction * steps)) if (steps := steps_of(like)) else fraction


def is_coded(stored: Array) -> bool:
    """Whether a map holds 16-bit codes, and not the values themselves."""
    return stored.dtype in (np.int16, np.uint16)


def all_codes(dtype: np.dtype) -> Array:
    """Every 16-bit value, in the order in which its bits index a table."""
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def map_crop(stored: Array, origin: tuple[int, ...] = (0, 0, 0)) -> Crop:
    """A crop of a map, which beyond it stands for 0."""
    return Crop(stored, origin, NEVER if stored.dtype == np.int16 else 0)


def map_volume(stored: Array, grid: Grid) -> Volume:
    """A volume that any NIfTI reader shows as log-odds or, for counts, as values."""
    steps = LOG_ODDS_STEPS if stored.dtype == np.int16 else steps_of(stored) or 1
    return Volume(stored, grid, float(np.float32(1 / steps)))


def holds_fraction_counts(volume: Volume) -> bool:
    """Whether a file holds a map as counts of 1/65535."""
    is_so_scaled = (volume.slope, volume.intercept) == (_FRACTION_SLOPE, 0)
    return volume.stored.dtype == np.uint16 and is_so_scaled


@cache
def _fractions() -> Array:
    codes = all_codes(np.dtype(np.int16))
    return np.where(codes == NEVER, 0, 1 / (1 + np.exp(codes / -LOG_ODDS_STEPS)))
