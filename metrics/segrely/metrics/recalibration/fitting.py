"""Fitting a calibration, from one site's patients or from the coarse curves of many sites.

It uses temperature scaling (arXiv 1706.04599) and conformal risk control (2208.02814), which
2305.17564 and 2306.06342 extend to many sites.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np
from scipy import optimize, special

from segrely.core.image.volume import Array
from segrely.metrics.decisions.warning import fewest_for, quantile, rank_of
from segrely.metrics.recalibration.losses import PatientLosses, counted
from segrely.schemas.results.calibration import (
    BOUNDS,
    DICE,
    INNER,
    LEVEL_LOG_ODDS,
    MARGINS,
    MIXTURE,
    NEW_SITE,
    OUTER,
    TEMPERATURE,
    VOLUME,
    Fitted,
    RegionCalibration,
)
from segrely.schemas.results.submission import GRIDS, Curve

_LOWEST, _HIGHEST = 0.05, 20.0
_HALVINGS = 36
# Far above the rounding of a sum of losses, and below one voxel's share of any region.
_ROUNDING = 1e-10


def fit_temperatures(histograms: Array, log_odds: Array = LEVEL_LOG_ODDS) -> Array:
    """Find the T from 0.05 to 20 that minimises the log loss of σ(z / T), or 1 without voxels.

    Histograms are (..., 2, level): the weights of the voxels outside the reference, and in it.
    `log_odds` has each level's z. The first stands for a probability of 0, which no T changes.
    """
    z, true = log_odds[1:], histograms[..., 1, 1:]
    voxels = histograms[..., 1:].sum(axis=-2)
    low, high = (np.full(voxels.shape[:-1], math.log(end)) for end in (_LOWEST, _HIGHEST))
    # The loss is convex in 1/T, so its slope has one root. All are sought at once.
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        is_too_sure = (voxels * special.expit(z / np.exp(middle)[..., None]) - true) @ z > 0
        low, high = np.where(is_too_sure, middle, low), np.where(is_too_sure, high, middle)
    return np.where(voxels.any(axis=-1), np.exp((low + high) / 2), 1.0)


def summed_log_losses(histogram: Array, temperatures: Array) -> Array:
    """The loss that `fit_temperatures` minimises, at each of these temperatures."""
    scaled = LEVEL_LOG_ODDS[1:] / temperatures[:, None]
    false, true = histogram[:, 1:]
    return np.asarray(-special.log_expit(-scaled) @ false - special.log_expit(scaled) @ true)


def controlling_step(summed_losses: Array, count: int, alpha: float, unseen: int = 1) -> Array:
    """Find the first step at which the expected loss of a new patient is at most `alpha`.

    The last axis has the sum of `count` curves that lie from 0 to 1 and never rise. To it, `unseen`
    losses of 1 are added: one, or one for each site of a mixture. Where no step is enough, the
    answer is the curve's length.

    >>> int(controlling_step(np.array([3.0, 1.0, 0.0]), 19, 0.1))
    1
    """
    allowed = Fraction(str(alpha)) * (count + unseen) - unseen
    return np.asarray((summed_losses > float(allowed) + _ROUNDING).sum(axis=-1))


def unlucky_coverage(count: int, alpha: float) -> float:
    """The coverage that one calibration in twenty falls short of (arXiv 1209.2673)."""
    rank = rank_of(count, alpha)
    return float(special.betaincinv(rank, count + 1 - rank, 0.05)) if rank <= count else 1.0


def fit_region(losses: PatientLosses, unit: str, alpha: float) -> RegionCalibration:
    """Fit a region's temperature, margins and quantiles, so that each bound risks `alpha`.

    The bounds rest on raw log-odds, so the same patients may fit the temperature.
    """
    margins, fitted = [*MARGINS[unit], math.inf], {}
    band, temperature = counted(losses.band), math.inf
    if len(band) >= fewest_for(alpha):
        temperature = round(float(fit_temperatures(band.sum(axis=0))), 6)
    for name in (OUTER, INNER):
        curves = counted(getattr(losses, name))
        step = controlling_step(curves.sum(axis=0), len(curves), alpha)
        fitted[name] = _fitted(len(curves), margins[step])
    fitted[VOLUME] = _fitted(len(counted(losses.volume)), volume_limit(losses, alpha))
    fitted[DICE] = _fitted(len(scores := counted(losses.dice)), quantile(scores, alpha))
    sizes, size = counted(losses.outer_size), None
    if len(sizes) and fitted[OUTER].value is not None:
        size = float(f"{np.median(sizes[:, margins.index(fitted[OUTER].value)]):.3g}")
    return RegionCalibration(_fitted(len(band), temperature), **fitted, outer_size=size)


def volume_limit(losses: PatientLosses, alpha: float) -> float:
    """The highest score of a volume that its range admits: at least the quantile of all patients.

    Specks that only one mask has score next to 0, and many would narrow the range as empty masks
    do. So it is at least the quantile of each mask's patients, or of too few their highest score.
    """
    kinds = map(counted, losses.volumes_by_kind)
    own = (min(quantile(scores, alpha), float(scores.max(initial=0))) for scores in kinds)
    return max(quantile(counted(losses.volume), alpha), *own)


def _fitted(patients: int, value: float) -> Fitted:
    return Fitted(patients, min(patients, 1), float(value) if math.isfinite(value) else None)


def summed_curves(losses: PatientLosses, unit: str) -> dict[str, Curve]:
    """Sum one site's losses on the coarse grids. A quantile's loss is that the score is higher."""
    grids, curves = GRIDS[unit], {}
    if len(band := counted(losses.band)):
        sums = summed_log_losses(band.sum(axis=0), np.array(grids[TEMPERATURE]))
        curves[TEMPERATURE] = Curve(len(band), sums)
    for name in (OUTER, INNER):
        own = counted(getattr(losses, name))[:, MARGINS[unit].searchsorted(grids[name])]
        curves[name] = Curve(len(own), own.sum(axis=0))
    for name in (VOLUME, DICE):
        scores = counted(getattr(losses, name))
        curves[name] = Curve(len(scores), (scores[:, None] > grids[name]).sum(axis=0))
    return curves


def sites_for_useful_masks(alpha: float) -> int:
    """The fewest sites with which at most half of `alpha` is spent on the unseen site."""
    return fewest_for(alpha / 2)


def default_guarantee(sites: int, patients: int, alpha: float) -> str:
    """Choose the guarantee by the counts alone, since a choice by the losses would void both."""
    # What is unseen weighs 1 / (K + 1) for a new site, and K / (N + K) for the mixture.
    is_roomier = sites >= fewest_for(alpha) and sites**2 >= patients
    return NEW_SITE if is_roomier or sites >= sites_for_useful_masks(alpha) else MIXTURE


def pool_region(
    sites: Sequence[Mapping[str, Curve]], unit: str, alpha: float, guarantee: str
) -> RegionCalibration:
    """Fit one region from each site's curves by name. A site counts only in those that it has.

    The guarantee is `mixture`, for a patient of these sites, or `new_site`, for one of a site like
    them. Neither holds for one given site.
    """
    fitted = {}
    for name in (TEMPERATURE, *BOUNDS):
        curves = [site[name] for site in sites if name in site and site[name].patients]
        patients, value = sum(curve.patients for curve in curves), None
        if name == TEMPERATURE and patients >= fewest_for(alpha):
            value = _best_temperature(GRIDS[unit][name], curves)
        elif name != TEMPERATURE and curves:
            value = [*GRIDS[unit][name], None][_step(curves, alpha, guarantee)]
        fitted[name] = Fitted(patients, len(curves), value)
    region = RegionCalibration(**fitted, outer_size=None)
    # Specks that only one mask has would narrow the range, and no curve tells them apart.
    return region.without_volume() if region.is_mostly_one_sided else region


def without_absent_patients(curves: Mapping[str, Curve]) -> dict[str, Curve]:
    """Mend a curve of volumes that also counts the patients in whom both masks are empty.

    Those add nothing to its sums. So only its count changes, to the fewest who can have the region.
    """
    others = {name: curve for name, curve in curves.items() if name != VOLUME}
    counts = [curves[name].patients for name in (OUTER, INNER) if name in curves]
    if VOLUME not in curves or not any(counts):
        return others
    sums = curves[VOLUME].sums
    return others | {VOLUME: Curve(max(*counts, math.ceil(sums[0])), sums)}


def _step(curves: Sequence[Curve], alpha: float, guarantee: str) -> int:
    if guarantee == NEW_SITE:
        means = np.sum([curve.sums / curve.patients for curve in curves], axis=0)
        return int(controlling_step(means, len(curves), alpha))
    total, patients = np.sum([c.sums for c in curves], axis=0), sum(c.patients for c in curves)
    return int(controlling_step(total, patients, alpha, unseen=len(curves)))


def _best_temperature(grid: Sequence[float], curves: Sequence[Curve]) -> float:
    """Find voxels whose log losses would give the summed curves, and fit the temperature to those.

    A spline through the sums would follow their rounding, and err about three times as much.
    """
    # A true voxel loses as a false one of the opposite log-odds does, so false ones are enough.
    losses = -special.log_expit(-LEVEL_LOG_ODDS[1:] / np.array(grid)[:, None])
    # The level that no temperature changes takes up what rounding upwards has added.
    losses = np.column_stack([np.ones(len(grid)), losses])
    weights, _ = optimize.nnls(losses, np.sum([curve.sums for curve in curves], axis=0))
    return round(float(fit_temperatures(np.stack([weights, 0 * weights]))), 3)
