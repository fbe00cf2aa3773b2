"""A calibration from the coarse curves of many sites (arXiv 2305.17564 and 2306.06342)."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.interpolate import CubicSpline

from segrely.metrics.decisions.warning import fewest_for
from segrely.metrics.recalibration.fitting import controlling_step, summed_log_losses
from segrely.metrics.recalibration.losses import PatientLosses, counted
from segrely.schemas.results.calibration import (
    BOUNDS,
    DICE,
    INNER,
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


def summed_curves(losses: PatientLosses, unit: str) -> dict[str, Curve]:
    """One site's region on the coarse grids. A quantile's loss is that the score is higher."""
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
    """With fewer, the new-site guarantee spends over half of `alpha` on the site that is unseen."""
    return fewest_for(alpha / 2)


def default_guarantee(sites: int, patients: int, alpha: float) -> str:
    """By the counts alone, since a choice by the losses would void both."""
    # What is unseen weighs 1 / (K + 1) for a new site, and K / (N + K) for the mixture.
    is_roomier = sites >= fewest_for(alpha) and sites**2 >= patients
    return NEW_SITE if is_roomier or sites >= sites_for_useful_masks(alpha) else MIXTURE


def pool_region(
    sites: Sequence[Mapping[str, Curve]], unit: str, alpha: float, guarantee: str
) -> RegionCalibration:
    """Fit one region from the curves that the sites sent of it.

    Parameters
    ----------
    sites : sequence of mapping
        Each site's curves by name. A site counts only in those that it has.
    unit : str
        That of the margins.
    alpha : float
        The risk that each bound allows.
    guarantee : str
        `mixture`, for a patient of these sites, or `new_site`, for one of a site like them.

    Returns
    -------
    calibration : RegionCalibration
        Neither guarantee holds for one given site.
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
    """For a curve of volumes that counts patients in whom both masks are empty too.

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
    spline = CubicSpline(np.log(grid), np.sum([curve.sums for curve in curves], axis=0))
    tried = np.geomspace(grid[0], grid[-1], 10_001)
    return round(float(tried[spline(np.log(tried)).argmin()]), 3)
