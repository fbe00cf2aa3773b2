"""How a calibration fares on patients that it has not seen."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from segrely.core.image.volume import Array
from segrely.metrics.decisions.warning import fewest_for, quantile, rank_of
from segrely.metrics.recalibration.fitting import controlling_step, fit_temperatures
from segrely.metrics.recalibration.losses import PatientLosses, counted, counts_in, dice_floor
from segrely.metrics.scores.reliability import BINS, LEAST_PROBABILITY
from segrely.schemas.results.calibration import (
    DICE,
    INNER,
    LEVEL_LOG_ODDS,
    MARGINS,
    OUTER,
    STEPS,
    VOLUME,
    RegionCalibration,
)

# By region.
Losses = Mapping[str, PatientLosses]


@dataclass(frozen=True, eq=False)
class Choices:
    """The calibration that each patient is tried with. Margins are steps."""

    temperature: Array
    outer: Array
    inner: Array
    volume: Array
    dice: Array


def without_each(losses: PatientLosses, alpha: float) -> Choices:
    """Give each patient the calibration of all the others."""
    band, has_band = np.nan_to_num(losses.band), counts_in(losses.band)
    is_enough = has_band.sum() - has_band >= fewest_for(alpha)
    return Choices(
        np.where(is_enough, fit_temperatures((band.sum(axis=0) - band).clip(0)), 1.0),
        controlling_steps_without_each(losses.outer, alpha),
        controlling_steps_without_each(losses.inner, alpha),
        _volume_limits_without_each(losses, alpha),
        quantiles_without_each(losses.dice, alpha),
    )


def controlling_steps_without_each(losses: Array, alpha: float) -> Array:
    """For each row, the step that the other rows give. Rows of NaN do not count."""
    is_counted = ~np.isnan(losses[:, 0])
    total, count = losses[is_counted].sum(axis=0), int(is_counted.sum())
    steps = np.full(len(losses), controlling_step(total, count, alpha))
    steps[is_counted] = controlling_step(total - losses[is_counted], count - 1, alpha)
    return steps


def quantiles_without_each(scores: Array, alpha: float) -> Array:
    """For each score, the quantile of the others. NaN does not count."""
    if not (ascending := np.sort(counted(scores))).size:
        return np.full(scores.size, math.inf)
    rank, padded = rank_of(ascending.size - 1, alpha), np.append(ascending, math.inf)
    without = np.where(scores <= padded[rank - 1], padded[rank], padded[rank - 1])
    return np.where(np.isnan(scores), quantile(ascending, alpha), without)


def _volume_limits_without_each(losses: PatientLosses, alpha: float) -> Array:
    """For each patient, the `fitting.volume_limit` of the others."""
    limits = quantiles_without_each(losses.volume, alpha)
    for scores in losses.volumes_by_kind:
        second, first = np.sort([0, 0, *counted(scores)])[-2:]
        highest = np.where(scores == first, second, first)
        limits = np.maximum(limits, np.minimum(quantiles_without_each(scores, alpha), highest))
    return limits


def for_all(fitted: RegionCalibration, unit: str, patients: int) -> Choices:
    """Give all patients one fitted calibration."""
    outer, inner, volume, dice = (
        math.inf if each.value is None else each.value
        for each in (fitted.outer, fitted.inner, fitted.volume, fitted.dice)
    )
    values = fitted.temperature.value or 1.0, *MARGINS[unit].searchsorted([outer, inner])
    return Choices(*(np.full(patients, value) for value in (*values, volume, dice)))


def trial(losses: PatientLosses, choices: Choices, unit: str) -> dict[str, float]:
    """Measure each bound's `coverage`, its median `width`, and the share that was `unbounded`.

    A mask's coverage is 1 less its mean loss. The widths are a multiple of the predicted volume (or
    with masks alone a margin in mm), the factor of the volume's range, and the floor itself.
    """
    has_maps = counts_in(losses.band)
    row: dict[str, float] = {}

    def add(name: str, is_counted: Array, held: Array, width: Array, unbounded: Array) -> None:
        row[f"{name}_patients"] = int(is_counted.sum())
        row[f"{name}_coverage"] = _mean(held[is_counted])
        row[f"{name}_width"] = _median(width[is_counted])
        row[f"{name}_unbounded"] = _mean(unbounded[is_counted])

    for name, sizes, last in ((OUTER, losses.outer_size, math.inf), (INNER, losses.inner_size, 0)):
        curves, steps = getattr(losses, name), getattr(choices, name)
        margins = np.append(MARGINS[unit], math.inf)[steps]
        width = _at(sizes, steps, last) if has_maps.any() else margins
        add(name, counts_in(curves), 1 - _at(curves, steps, 0), width, steps == STEPS)
    floors = dice_floor(losses.expected_dice if has_maps.any() else None, choices.dice)
    for name, width in ((VOLUME, np.exp(choices.volume)), (DICE, floors)):
        scores, limits = getattr(losses, name), getattr(choices, name)
        add(name, counts_in(scores), scores <= limits, width, np.isinf(limits))
    band, temperatures = losses.band[has_maps], choices.temperature[has_maps]
    for when, used in (("before", np.ones_like(temperatures)), ("after", temperatures)):
        row |= {f"{name}_{when}": value for name, value in band_scores(band, used).items()}
    return row


def band_scores(histograms: Array, temperatures: Array) -> dict[str, float]:
    """Score histograms (patient, 2, level), of equal weight, at a temperature for each.

    `ece` is of all their voxels together, and `patient_ece` the mean of each one's own.
    """
    if not len(histograms):
        return dict.fromkeys(("ece", "patient_ece", "log_loss"), math.nan)
    scaled = LEVEL_LOG_ODDS / temperatures[:, None]
    scaled[:, 0] = -math.inf
    false, true = histograms[:, 0], histograms[:, 1]
    confidence = special.expit(np.abs(scaled))
    excess = confidence * (false + true) - np.where(scaled >= 0, true, false)
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    bins += BINS * np.arange(len(histograms))[:, None]
    gaps = np.bincount(bins.ravel(), excess.ravel(), BINS * len(histograms)).reshape(-1, BINS)
    losses = sum(
        -weights * np.log(np.maximum(special.expit(side * scaled), LEAST_PROBABILITY))
        for side, weights in ((-1, false), (1, true))
    )
    return {
        "ece": float(np.abs(gaps.mean(axis=0)).sum()),
        "patient_ece": float(np.abs(gaps).sum(axis=1).mean()),
        "log_loss": float(np.sum(losses) / len(histograms)),
    }


def stress_table(
    calibrating: Losses,
    under: Callable[[str], Losses],
    conditions: Sequence[str],
    unit: str,
    alpha: float,
) -> pd.DataFrame:
    """Try each patient, under each condition, with a calibration on all other patients."""
    choices = {region: without_each(losses, alpha) for region, losses in calibrating.items()}
    return pd.DataFrame(
        {"condition": condition, "region": region} | trial(losses, choices[region], unit)
        for condition in conditions
        for region, losses in under(condition).items()
    )


def _at(curves: Array, steps: Array, at_the_end: float) -> Array:
    own = curves[np.arange(len(steps)), np.minimum(steps, STEPS - 1)]
    return np.where(steps == STEPS, at_the_end, own)


def _mean(values: Array) -> float:
    return float(values.mean()) if values.size else math.nan


def _median(values: Array) -> float:
    known = values[~np.isnan(values)]
    return float(np.median(known)) if known.size else math.nan
