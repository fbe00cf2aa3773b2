"""Counting a region's voxels by level, and turning the counts into each patient's losses.

A patient counts once: by the mean loss and the worst score of their scans. A missing prediction
fails every bound.
"""

import math
from dataclasses import dataclass, fields

import numpy as np
from scipy import special

from segrely.core.image.boxes import Crop, blocks, box_around, grown, voxels_in, widened
from segrely.core.image.probability_codes import LOG_ODDS_STEPS, NEVER, as_fractions, steps_of
from segrely.core.image.volume import Array, Mask, Spacing
from segrely.core.task.task import Task
from segrely.metrics.scores.distance_transform import FarField
from segrely.metrics.scores.masks import RegionMask
from segrely.schemas.results.calibration import (
    BAND_DILATION,
    COUNTS_SHAPE,
    FAR,
    LEVEL_BY_BITS,
    LEVEL_LOG_ODDS,
    LEVELS,
    LOG_ODDS,
    MIDDLE,
    MM_PER_STEP,
    PREDICTED,
    RIM,
    STEPS,
)

# Keeps the scale of the error in Dice above 0 where the model is sure.
_LEAST_SCALE = 0.05
# So that a distance of a whole number of steps is that number, however it was computed.
_ROUNDING_STEPS = 1e-6


@dataclass(frozen=True, eq=False)
class PatientLosses:
    """One region's losses and scores: a row for each patient, NaN for one that does not count."""

    # By step: the share of the reference beyond the outer mask, where there is a reference.
    outer: Array
    # By step: the wrong voxels of the inner mask, as a share of the prediction, where there is one.
    inner: Array
    # The score of the volume, where either mask has the region.
    volume: Array
    # The score of Dice, where there is a prediction.
    dice: Array
    # (2, level), adding up to 1. It needs probabilities, as do the three below.
    band: Array
    # By step: each mask's size, as a multiple of the prediction's.
    outer_size: Array
    inner_size: Array
    # The estimate of Dice from the prediction alone.
    expected_dice: Array

    @property
    def volumes_by_kind(self) -> list[Array]:
        """The scores of the patients who truly have the region, and of those predicted to."""
        return [np.where(counts_in(each), self.volume, np.nan) for each in (self.outer, self.inner)]

    def of(self, patients: Array) -> "PatientLosses":
        """The rows of these patients."""
        return PatientLosses(*(getattr(self, field.name)[patients] for field in fields(self)))


def counted(values: Array) -> Array:
    """The rows of the patients that count."""
    return np.asarray(values[counts_in(values)])


def counts_in(values: Array) -> Mask:
    """Whether each row's patient counts."""
    return np.asarray(~np.isnan(values).any(axis=tuple(range(1, values.ndim))))


def losses_by_region(
    counts: Array, voxel_mm3: Array, patients: Array, unit: str, task: Task
) -> dict[str, PatientLosses]:
    """Each region's `patient_losses`, from counts of (sample, region, zone, truth, level)."""
    return {
        region: patient_losses(counts[:, number], voxel_mm3, patients, unit, task.small_volume_ml)
        for number, region in enumerate(task.regions)
    }


def patient_losses(
    counts: Array, voxel_mm3: Array, patients: Array, unit: str, small_ml: float = 1.0
) -> PatientLosses:
    """The losses from counts of (sample, zone, truth, level). `patients` are numbers from 0."""
    inside = counts[:, PREDICTED].astype(float)
    outside = counts[:, :PREDICTED].sum(axis=1, dtype=float)
    is_missing, has_maps = counts.sum(axis=(1, 2, 3)) == 0, unit == LOG_ODDS
    predicted, both = inside.sum(axis=(1, 2)), inside[:, 1].sum(axis=1)
    true = both + outside[:, 1].sum(axis=1)
    # By truth and step, the voxels that an outer mask adds and those that an inner mask keeps.
    added = _from_level_on(outside)[..., MIDDLE - np.arange(STEPS)]
    kept = _from_level_on(inside)[..., MIDDLE:]
    band, beyond = inside + counts[:, RIM], (true - both)[:, None] - added[:, 1]
    expected = expected_dice(inside.sum(axis=1), outside.sum(axis=1))
    dice = np.where(predicted > 0, _shares(2 * both, predicted + true), np.nan)
    # How far Dice fell short of its estimate, or without probabilities of 1.
    shortfall = (expected - dice) / (1 + _LEAST_SCALE - expected) if has_maps else 1 - dice
    # Where both masks are empty the score is 0, and many such would leave the range no width.
    logs = [np.log1p(each * voxel_mm3 / 1000 / small_ml) for each in (true, predicted)]
    volume = np.where(true + predicted > 0, np.abs(logs[0] - logs[1]), np.nan)
    unknown = 0 if has_maps else np.nan

    def mean(values: Array) -> Array:
        is_counted = counts_in(values)
        sums = np.zeros((patients.max() + 1, *values.shape[1:]))
        np.add.at(sums, patients[is_counted], values[is_counted])
        return _shares(sums, np.bincount(patients[is_counted], minlength=len(sums)))

    def worst(scores: Array) -> Array:
        highest = np.full(patients.max() + 1, np.nan)
        np.fmax.at(highest, patients, np.where(is_missing, np.inf, scores))
        return highest

    return PatientLosses(
        mean(np.where(is_missing[:, None], 1, _shares(beyond, true))),
        mean(np.where(is_missing[:, None], 1, _shares(kept[:, 0], predicted))),
        worst(volume),
        worst(shortfall),
        mean(_shares(band, band.sum(axis=(1, 2))) + unknown),
        mean(1 + _shares(added.sum(axis=1), predicted) + unknown),
        mean(_shares(kept.sum(axis=1), predicted) + unknown),
        mean(np.where(predicted > 0, expected, np.nan) + unknown),
    )


def expected_dice(inside: Array, outside: Array) -> Array:
    """Estimate Dice from the voxels by level in the mask and beyond it (arXiv 2402.10665)."""
    probabilities = special.expit(LEVEL_LOG_ODDS[1:])
    held, beyond = inside[..., 1:] @ probabilities, outside[..., 1:] @ probabilities
    return _shares(2 * held, held + beyond + inside.sum(axis=-1))


def volume_range(predicted: float, score: float) -> tuple[float, float]:
    """The volumes V whose log(1 + V) lies within `score` of the prediction's, in small volumes."""
    low, high = np.expm1(np.log1p(predicted) + np.array([-score, score]))
    return max(float(low), 0.0), float(high)


def dice_floor(expected: Array | None, score: Array | float) -> Array:
    """The least Dice whose shortfall is at most `score`."""
    floor = 1 - score if expected is None else expected - score * (1 + _LEAST_SCALE - expected)
    return np.asarray(np.clip(floor, 0, 1))


def _from_level_on(counts: Array) -> Array:
    return np.asarray(counts[..., ::-1].cumsum(axis=-1)[..., ::-1])


def _shares(parts: Array, wholes: Array) -> Array:
    """Divide row by row. NaN where the whole is 0."""
    return np.asarray((np.transpose(parts) / np.where(wholes > 0, wholes, np.nan).T).T)


def log_odds_codes(probability: Array) -> Array:
    """A map in any form of `core.image.probability_codes`, as int16 log-odds."""
    if probability.dtype == np.int16:
        return probability
    # A stored 1 tells only that the rest was too small for its data type.
    gap = 1 / steps if (steps := steps_of(probability)) else np.finfo(probability.dtype).eps
    log_odds = special.logit(np.minimum(as_fractions(probability), 1 - float(gap) / 2))
    return np.asarray(np.floor(log_odds * LOG_ODDS_STEPS).clip(NEVER, -NEVER - 1).astype(np.int16))


def levels_of_map(probability: Array) -> Array:
    """Each voxel's level, which says how surely the prediction holds it, from its probability."""
    return np.asarray(LEVEL_BY_BITS[log_odds_codes(probability).view(np.uint16)])


def levels_outside(distance_mm: Array) -> Array:
    """The levels of voxels that far from the nearest voxel of the mask."""
    return MIDDLE - _steps(distance_mm)


def levels_inside(depth_mm: Array) -> Array:
    """The levels of voxels that far from the nearest voxel that is not in the mask."""
    return MIDDLE - 1 + _steps(depth_mm)


def _steps(distance_mm: Array) -> Array:
    steps = np.ceil(distance_mm / MM_PER_STEP - _ROUNDING_STEPS)
    return np.asarray(steps.clip(1, STEPS).astype(np.int16))


def count_by_probability(true: RegionMask, predicted: RegionMask, probability: Crop) -> Array:
    """Count voxels by zone, truth and log-odds, so that a calibration needs no image again."""
    band = grown(predicted.mask, neighbours=6, passes=BAND_DILATION, flat_axis=true.flat_axis)
    boxes = [each.box for each in (true.mask, band) if each.values.any()] or [band.box]
    box = widened(box_around(boxes), 0, true.image_shape)
    is_true, is_in_band = true.mask.within(box), band.within(box)
    chosen, shape = is_true | is_in_band, COUNTS_SHAPE
    zones = voxels_in(predicted.mask.within(box), chosen).astype(int)
    zones += voxels_in(is_in_band, chosen)
    cells = (2 * zones + voxels_in(is_true, chosen)) * LEVELS
    cells += levels_of_map(voxels_in(probability.within(box), chosen))
    counts = np.bincount(cells, minlength=math.prod(shape)).reshape(shape)
    on_image = probability.within(widened(probability.box, 0, true.image_shape))
    counts[FAR, 0] = _by_level(on_image) - counts.sum(axis=(0, 1))
    return completed(counts, true.image_shape)


def count_by_distance(true: RegionMask, predicted: RegionMask, grid_step: float = 1.0) -> Array:
    """Count voxels by zone, truth and distance in `grid_step`s. Only the errors need a level."""
    counts, mask = np.zeros(COUNTS_SHAPE, int), predicted.mask
    if not predicted.size:
        counts[FAR, 1, 0] = true.size
        return completed(counts, true.image_shape)
    missed = Crop(true.mask.values & ~mask.within(true.mask.box), true.mask.origin)
    false = Crop(mask.values & ~true.mask.within(mask.box), mask.origin)
    wide = grown(mask, neighbours=6, passes=1, flat_axis=true.flat_axis)
    shell = Crop(wide.values & ~mask.within(wide.box), wide.origin)
    outside = levels_outside(_distances_mm(missed, mask, true.spacing_mm) / grid_step)
    inside = levels_inside(_distances_mm(false, shell, true.spacing_mm) / grid_step)
    counts[FAR, 1] = np.bincount(outside, minlength=LEVELS)
    counts[PREDICTED, 0] = np.bincount(inside, minlength=LEVELS)
    counts[PREDICTED, 1, -1] = predicted.size - inside.size
    return completed(counts, true.image_shape)


def completed(counts: Array, image_shape: tuple[int, ...]) -> Array:
    """Add all voxels that were not counted, as background of the lowest level."""
    counts = counts.copy()
    counts[FAR, 0, 0] += math.prod(image_shape) - counts.sum()
    return counts.astype(np.uint32)


def _by_level(probability: Array) -> Array:
    """Count a map's voxels by level, but for level 0: it holds most, and follows from the rest."""
    flat, counts = probability.ravel(order="K"), np.zeros(LEVELS, int)
    for block in blocks(flat.size):
        part = flat[block]
        codes = log_odds_codes(part[part != (NEVER if part.dtype == np.int16 else 0)])
        levels = LEVEL_BY_BITS.take(codes.view(np.uint16))
        counts += np.bincount(levels, minlength=LEVELS)
    return counts


def _distances_mm(source: Crop, target: Crop, spacing_mm: Spacing) -> Array:
    """The distance from each voxel of one mask to the nearest of another."""
    if not source.values.any():
        return np.empty(0)
    first = np.minimum(source.origin, target.origin)
    points, targets = (
        np.array(np.nonzero(each.values.T), np.int32) + (each.origin - first)[::-1, None]
        for each in (source, target)
    )
    return np.sqrt(FarField(targets, spacing_mm[::-1], int(points.max())).squares(points))
