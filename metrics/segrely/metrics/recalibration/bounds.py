"""The masks, ranges and probabilities that a calibration makes of a new prediction.

Regions are sets of labels, and may be nested, disjoint or overlapping. In a label map an outer mask
may only grow and an inner mask only shrink, so that no loss rises.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

from segrely.core.image.boxes import Crop, box_around, widened, widened_in_plane
from segrely.core.image.probability_codes import BYTE_STEPS, LOG_ODDS_STEPS, NEVER, all_codes
from segrely.core.image.volume import Array, Grid
from segrely.core.task.task import Task
from segrely.core.task.units import Units
from segrely.metrics.recalibration import losses
from segrely.schemas.results import calibration
from segrely.schemas.results.calibration import MIDDLE, STEPS, RegionCalibration

# Ranges are rounded outwards to this many places.
_PLACES = 4
_Names = frozenset[str]


class Ranges(NamedTuple):
    """A region's predicted volume, the range of its true one, and the least Dice."""

    volume_ml: float
    volume_low_ml: float
    volume_high_ml: float
    dice_floor: float

    def in_units(self, units: Units) -> tuple[float, ...]:
        """The numbers as files and pages give them."""
        return (*map(units.sized, self[:-1]), self.dice_floor)


class RangesRow(NamedTuple):
    """The ranges of one region of one case, and what weakens their guarantee."""

    case: str
    region: str
    ranges: Ranges
    note: str


def inner_and_outer(
    mask: Crop,
    probability: Crop | None,
    grid: Grid,
    fitted: RegionCalibration,
    grid_step: float = 1.0,
) -> tuple[Crop, Crop]:
    """Make the masks within a predicted mask and around it: at worst empty, and the whole image.

    `probability` is raw. It is None for a calibration of masks alone, whose margins are in
    `grid_step`s.
    """
    unit = calibration.MM if probability is None else calibration.LOG_ODDS
    margins, mask = calibration.MARGINS[unit], mask.trimmed()
    inward, outward = (
        STEPS if each.value is None else int(margins.searchsorted(each.value))
        for each in (fitted.inner, fitted.outer)
    )
    if probability is None:
        levels = _levels_by_distance(
            mask, grid, margins[outward] if outward < STEPS else 0, grid_step
        )
    else:
        levels = Crop(losses.levels_of_map(probability.values), probability.origin)
    inner = Crop(mask.values & (levels.within(mask.box) >= MIDDLE + inward), mask.origin)
    if outward == STEPS:
        return inner, Crop(np.ones(grid.shape, bool, order="F"))
    box = widened(box_around([mask.box, levels.box]), 0, grid.shape)
    outer = mask.within(box) | (levels.within(box) >= MIDDLE - outward)
    return inner, Crop.at(box, outer).trimmed()


def _levels_by_distance(mask: Crop, grid: Grid, margin: float, grid_step: float) -> Crop:
    if not mask.values.any():
        return Crop(np.zeros_like(mask.values, np.int16), mask.origin)
    reach = math.ceil(margin * grid_step / min(grid.spacing_mm))
    # One voxel beyond the image, which is background.
    around = mask.part(widened_in_plane(widened(mask.box, reach, grid.shape), 1, grid.flat_axis))
    depth, distance = (
        ndimage.distance_transform_edt(side, grid.spacing_mm) / grid_step
        for side in (around.values, ~around.values)
    )
    levels = np.where(around.values, losses.levels_inside(depth), losses.levels_outside(distance))
    return Crop(levels, around.origin)


def region_ranges(
    mask: Crop,
    probability: Crop | None,
    voxel_mm3: float,
    fitted: RegionCalibration,
    small_ml: float = 1.0,
) -> Ranges:
    """Bound the true volume, and the Dice of a predicted mask.

    Without a useful bound, the volume lies from 0 to infinity, and the floor is 0. An empty mask
    has none, since it does not tell how large a missed region is.
    """
    size, floor = int(np.count_nonzero(mask.values)), 0.0
    volume_ml, score = size * voxel_mm3 / 1000, fitted.volume.value
    low, high = losses.volume_range(
        volume_ml / small_ml, math.inf if score is None or not size else score
    )
    if size and fitted.dice.value is not None:
        expected = None if probability is None else _expected_dice(mask, probability)
        floor = float(losses.dice_floor(expected, fitted.dice.value))
    low, high = _rounded_down(low), -_rounded_down(-high, -math.inf)
    return Ranges(volume_ml, low * small_ml, high * small_ml, _rounded_down(floor))


def _expected_dice(mask: Crop, probability: Crop) -> Array:
    inside, everywhere = (
        np.bincount(losses.levels_of_map(values), minlength=calibration.LEVELS)
        for values in (probability.within(mask.box)[mask.values], probability.values.ravel("K"))
    )
    return losses.expected_dice(inside, everywhere - inside)


def _rounded_down(value: float, least: float = 0.0) -> float:
    """Round down, also where a tie lies a rounding error below the value."""
    return max(float(np.floor(value * 10**_PLACES - 1e-6)) / 10**_PLACES, least)


def useless_bounds(
    mask: Crop, inner: Crop, outer: Crop, ranges: Ranges, fitted: RegionCalibration
) -> list[str]:
    """Name the bounds that are true of this case, but say next to nothing."""
    size, widest = np.count_nonzero(mask.values), np.count_nonzero(outer.values)
    is_useless = {
        calibration.OUTER: 0 < size * calibration.WIDEST_USEFUL < widest,
        calibration.INNER: size > 0 and not inner.values.any(),
        calibration.VOLUME: math.isinf(ranges.volume_high_ml),
        calibration.DICE: ranges.dice_floor == 0,
    }
    return [name for name in calibration.BOUNDS if is_useless[name] or name in fitted.unbounded]


def scaled(probability: Crop, temperature: float) -> Crop:
    """Apply a temperature: σ(z / T), as float32. A probability of 0 stays 0.

    A map of 8 bits keeps them, as its ties remain, and float32 would hide that.
    """
    codes = all_codes(np.dtype(np.int16))
    table = np.where(codes == NEVER, 0, special.expit(codes / LOG_ODDS_STEPS / temperature))
    bits = losses.log_odds_codes(probability.values).view(np.uint16)
    if probability.values.dtype == np.uint8:
        return Crop(np.rint(table * BYTE_STEPS).astype(np.uint8)[bits], probability.origin)
    return Crop(table.astype(np.float32)[bits], probability.origin)


def shared_label(task: Task) -> int:
    """The value in an outer map of a voxel that no one label describes. It is in every region."""
    return max(task.labels) + 1


def outer_labels(masks: Mapping[str, Crop], predicted: Crop, task: Task) -> Crop:
    """Give each voxel the least label that lies in all the regions whose outer masks hold it."""

    def label_of(names: _Names, holding: Mapping[int, _Names]) -> int:
        fitting = {label: own for label, own in holding.items() if own >= names}
        least = frozenset.intersection(*fitting.values()) if fitting else None
        return next((n for n, own in fitting.items() if own == least), shared_label(task))

    return _painted(masks, predicted, task, label_of)


def inner_labels(masks: Mapping[str, Crop], predicted: Crop, task: Task) -> Crop:
    """Give each voxel a label that lies only in regions whose inner masks hold it, or else 0."""

    def label_of(names: _Names, holding: Mapping[int, _Names]) -> int:
        fitting = [label for label, own in holding.items() if own <= names]
        return max(fitting, key=lambda label: len(holding[label]), default=0)

    return _painted(masks, predicted, task, label_of)


def _painted(
    masks: Mapping[str, Crop],
    predicted: Crop,
    task: Task,
    label_of: Callable[[_Names, Mapping[int, _Names]], int],
) -> Crop:
    regions = task.region_labels
    labels = sorted({label for own in regions.values() for label in own})
    holding = {n: frozenset(name for name, own in regions.items() if n in own) for n in labels}
    numbers, combinations = _combinations(masks)
    kind = np.min_scalar_type(shared_label(task))
    chosen = [label_of(names, holding) if names else 0 for names in combinations]
    painted = np.array(chosen, kind)[numbers.values]
    # Where two labels lie in the same regions, the predicted one stays.
    first = {own: label for label, own in reversed(holding.items())}
    alike = np.zeros(shared_label(task), kind)
    alike[labels] = [first[holding[label]] for label in labels]
    own = predicted.within(numbers.box)
    return Crop(np.where((painted == alike[own]) & (painted > 0), own, painted), numbers.origin)


def _combinations(masks: Mapping[str, Crop]) -> tuple[Crop, list[_Names]]:
    """Each voxel's number in a list of the sets of masks that occur. One pass a mask."""
    box = box_around(mask.box for mask in masks.values())
    numbers = Crop.at(box, np.zeros([span.stop - span.start for span in box], np.int32, order="F"))
    combinations: list[_Names] = [frozenset()]
    for name, mask in masks.items():
        own, is_held = numbers.within(mask.box).T, mask.values.T
        occurs = np.bincount(before := own[is_held]) > 0
        own[is_held] = (len(combinations) - 1 + occurs.cumsum())[before]
        combinations += [combinations[number] | {name} for number in np.flatnonzero(occurs)]
    return numbers, combinations


def nested_maps(map_of: Callable[[str], Array], task: Task) -> Iterator[tuple[str, Array]]:
    """Each region's map, raised to those of the regions within it. Few are in memory at once."""
    regions = task.region_labels
    for name, labels in regions.items():
        highest = map_of(name)
        for other in (r for r, own in regions.items() if r != name and {*own} <= {*labels}):
            highest = np.maximum(highest, map_of(other))
        yield name, highest
