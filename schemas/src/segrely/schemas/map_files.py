"""Reading one map that a model wrote: its size, its grid, and its values."""

import math
from pathlib import Path

import numpy as np

from segrely.core.errors import InputError
from segrely.core.image.boxes import Crop
from segrely.core.image.formats import read_grid, read_volume
from segrely.core.image.fractions import (
    LOG_ODDS_STEPS,
    TABLE_REACH,
    holds_fraction_counts,
    map_crop,
    ordered_fractions,
)
from segrely.core.image.volume import Array, Grid, Volume, require_same_grid

# Ends the name of a map that holds the log-odds of its values.
LOG_ODDS = "-logodds"
# A float32 slope or sum can overshoot 0 and 1 by this much.
_RANGE_TOLERANCE = 1e-6


def most_bytes_on(grid: Grid) -> int:
    """For a mask or a map. Nine bytes a voxel hold float64 that gzip could not shrink."""
    return 9 * math.prod(grid.shape) + 2**20


def require_fitting(path: Path, grid: Grid, reference: Path) -> None:
    """Before any voxel is read, so that a model's file costs no more than the reference's grid."""
    most_bytes = most_bytes_on(grid)
    if path.is_file() and path.stat().st_size > most_bytes:
        cause = f"it has over {most_bytes:,} bytes, too many for the grid of {reference} ({grid})."
        raise InputError(path, cause, "Save one 3-D volume on that grid.")
    require_same_grid(path, read_grid(path), reference, grid)


def read_map(path: Path, grid: Grid, reference: Path) -> Crop:
    """Log-odds may cover a box of the grid alone, beyond which the value is 0."""
    is_log_odds = path.name.endswith(f"{LOG_ODDS}.nii.gz")
    box = (is_log_odds and grid.box_of(read_grid(path).reoriented("LPS"))) or grid.box
    require_fitting(path, grid.part(box), reference)
    volume = read_volume(path).reoriented("LPS")
    values = (_log_odds_of if is_log_odds else _fractions_of)(volume, path)
    return map_crop(values, tuple(span.start for span in box))


def _fractions_of(volume: Volume, path: Path) -> Array:
    if holds_fraction_counts(volume):
        return volume.stored
    if volume.stored.itemsize < 2:
        raise InputError(
            path,
            "it has 8 bits, too few to rank voxels by.",
            "Save it as float32, or as uint16 with a slope of 1/65535.",
        )
    values = _values_of(volume)
    if np.isnan(values).any():
        raise InputError(path, "it holds NaN.", "Mend the model, and write 0 outside the brain.")
    if not -_RANGE_TOLERANCE <= values.min() <= values.max() <= 1 + _RANGE_TOLERANCE:
        raise InputError(
            path,
            f"it holds values outside 0 to 1, from {values.min():.3g} to {values.max():.3g}.",
            f"Save probabilities, not logits; or end the name of log-odds in {LOG_ODDS}.",
        )
    return np.clip(values, 0, 1)


def _log_odds_of(volume: Volume, path: Path) -> Array:
    if volume.stored.dtype == np.int16 and (volume.slope * LOG_ODDS_STEPS, volume.intercept) == (
        1,
        0,
    ):
        return volume.stored
    if np.isnan(values := _values_of(volume)).any():
        raise InputError(path, "it holds NaN.", "Mend the model, and write -32 outside the brain.")
    if values.max() > TABLE_REACH or np.isfinite(values[values < -TABLE_REACH]).any():
        return ordered_fractions(values)
    within = values.astype(np.float32, copy=False).clip(-32, 31.999)
    return np.asarray(np.floor(within * LOG_ODDS_STEPS).astype(np.int16))


def _values_of(volume: Volume) -> Array:
    is_double = volume.stored.dtype == np.float64 and not volume.is_scaled
    return volume.stored if is_double else volume.values()
