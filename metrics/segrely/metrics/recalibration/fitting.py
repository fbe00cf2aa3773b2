"""One site's calibration, from its patients' losses and signals."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import pandas as pd
from scipy import special

from segrely.core.image.volume import Array
from segrely.metrics.decisions import warning
from segrely.metrics.recalibration.losses import PatientLosses, counted
from segrely.metrics.scores.reliability import BINS, LEAST_PROBABILITY
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results.calibration import (
    DICE,
    INNER,
    LEVEL_LOG_ODDS,
    MARGINS,
    OUTER,
    VOLUME,
    Cut,
    Fitted,
    RegionCalibration,
    SignalSummary,
    Threshold,
)

# MERGED temperature:
# Temperature scaling (arXiv 1706.04599), on weighted histograms of log-odds.
#
# A histogram is (..., 2, level): the weights of the voxels outside the reference, and in it.

LOWEST, HIGHEST = 0.05, 20.0
_HALVINGS = 36


def fit_temperatures(histograms: Array, log_odds: Array = LEVEL_LOG_ODDS) -> Array:
    """Find the T that minimises the log loss of σ(z / T), for each histogram.

    Parameters
    ----------
    histograms : ndarray
        (..., 2, level).
    log_odds : ndarray
        Each level's z. The first stands for a probability of 0, which no T changes.

    Returns
    -------
    temperatures : ndarray
        From 0.05 to 20, and 1 for an empty histogram.
    """
    z, true = log_odds[1:], histograms[..., 1, 1:]
    voxels = histograms[..., 1:].sum(axis=-2)
    low, high = (np.full(voxels.shape[:-1], math.log(end)) for end in (LOWEST, HIGHEST))
    # The loss is convex in 1/T, so its slope has one root. All are sought at once.
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        is_too_sure = (voxels * special.expit(z / np.exp(middle)[..., None]) - true) @ z > 0
        low, high = np.where(is_too_sure, middle, low), np.where(is_too_sure, high, middle)
    return np.where(voxels.any(axis=-1), np.exp((low + high) / 2), 1.0)


def summed_log_losses(histogram: Array, temperatures: Array) -> Array:
    """What `fit_temperatures` minimises, at each of these."""
    scaled = LEVEL_LOG_ODDS[1:] / temperatures[:, None]
    false, true = histogram[:, 1:]
    return np.asarray(-special.log_expit(-scaled) @ false - special.log_expit(scaled) @ true)


def band_scores(histograms: Array, temperatures: Array) -> dict[str, float]:
    """Of (patient, 2, level) with a temperature each. Each patient weighs the same.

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


# MERGED conformal:
# Conformal risk control (arXiv 2208.02814) and the split-conformal quantile.

# Far above the rounding of a sum of losses, and below one voxel's share of any region.
_ROUNDING = 1e-10


def controlling_step(summed_losses: Array, count: int, alpha: float, unseen: int = 1) -> Array:
    """Find the first step at which the expected loss of a new patient is at most `alpha`.

    Parameters
    ----------
    summed_losses : ndarray
        Along the last axis, the sum of `count` curves that lie from 0 to 1 and never rise.
    count : int
        The patients, or sites, in each sum.
    alpha : float
        The risk that is allowed.
    unseen : int
        How many losses of 1 are added: one, or one for each site of a mixture.

    Returns
    -------
    step : ndarray of int
        The length of a curve where no step does.

    Examples
    --------
    >>> int(controlling_step(np.array([3.0, 1.0, 0.0]), 19, 0.1))
    1
    """
    allowed = Fraction(str(alpha)) * (count + unseen) - unseen
    return np.asarray((summed_losses > float(allowed) + _ROUNDING).sum(axis=-1))


def controlling_steps_without_each(losses: Array, alpha: float) -> Array:
    """For each row, the step that the other rows give. Rows of NaN do not count."""
    is_counted = ~np.isnan(losses[:, 0])
    total, count = losses[is_counted].sum(axis=0), int(is_counted.sum())
    steps = np.full(len(losses), controlling_step(total, count, alpha))
    steps[is_counted] = controlling_step(total - losses[is_counted], count - 1, alpha)
    return steps


def quantile(scores: Sequence[float] | Array, alpha: float) -> float:
    """Find the value that a new score passes with a chance of at most `alpha`.

    Parameters
    ----------
    scores : sequence of float
        One for each patient.
    alpha : float
        The chance that is allowed.

    Returns
    -------
    threshold : float
        Infinite where the scores are too few.

    Examples
    --------
    >>> quantile(range(1, 21), 0.1)
    19.0
    """
    return float([*sorted(scores), math.inf][rank_of(len(scores), alpha) - 1])


def quantiles_without_each(scores: Array, alpha: float) -> Array:
    """For each score, the quantile of the others. NaN does not count."""
    counted = np.sort(scores[~np.isnan(scores)])
    if not counted.size:
        return np.full(scores.size, math.inf)
    rank, padded = rank_of(counted.size - 1, alpha), np.append(counted, math.inf)
    without = np.where(scores <= padded[rank - 1], padded[rank], padded[rank - 1])
    return np.where(np.isnan(scores), quantile(counted, alpha), without)


def rank_of(count: int, alpha: float) -> int:
    return math.ceil((count + 1) * (1 - Fraction(str(alpha))))


def unlucky_coverage(count: int, alpha: float) -> float:
    """The coverage that one calibration in twenty falls short of (arXiv 1209.2673)."""
    rank = rank_of(count, alpha)
    return float(special.betaincinv(rank, count + 1 - rank, 0.05)) if rank <= count else 1.0


# Few, since each threshold and cut is one patient's value.
FALSE_ALARMS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
CUT_SHARES = (0.1, 0.25, 0.5, 0.75, 0.9)


def fit_region(losses: PatientLosses, unit: str, alpha: float) -> RegionCalibration:
    """Fit a region's temperature, margins and quantiles.

    Parameters
    ----------
    losses : PatientLosses
        Of the labelled patients.
    unit : str
        That of the levels in which they were counted.
    alpha : float
        The risk that each bound allows.

    Returns
    -------
    calibration : RegionCalibration
        The bounds rest on raw log-odds, so the same patients may fit the temperature.
    """
    margins, fitted = [*MARGINS[unit], math.inf], {}
    band, temperature = counted(losses.band), math.inf
    if len(band) >= warning.fewest_for(alpha):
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
    """The quantile of the patients who have the region in either mask, or more.

    Specks that only one mask has score next to 0, and many would narrow the range as empty masks
    do. So it is at least the quantile of each mask's patients, or of too few their highest score.
    """
    kinds = map(counted, losses.volumes_by_kind)
    own = (min(quantile(scores, alpha), float(scores.max(initial=0))) for scores in kinds)
    return max(quantile(counted(losses.volume), alpha), *own)


def _fitted(patients: int, value: float) -> Fitted:
    return Fitted(patients, min(patients, 1), _finite(value))


def signal_summaries(
    samples: pd.DataFrame, good_dice: float, alpha: float
) -> dict[str, SignalSummary]:
    """`samples` are those of `warning.sample_signals`."""
    clean = samples[(samples["condition"] == CLEAN.name) & ~samples["missing"]]
    return {
        name: _summary(
            list(warning.calibration_values(clean, name, good_dice).values()),
            clean.groupby("patient")[name].max().tolist(),
            alpha,
        )
        for name in warning.SIGNAL_COLUMNS
        if len(clean) and clean[name].notna().all()
    }


def _summary(good: Sequence[float], everyone: Sequence[float], alpha: float) -> SignalSummary:
    thresholds = [Threshold(rate, quantile(good, rate)) for rate in sorted({*FALSE_ALARMS, alpha})]
    return SignalSummary(
        len(good),
        tuple(each for each in thresholds if math.isfinite(each.value)),
        len(everyone),
        cuts_of(everyone),
    )


def cuts_of(values: Sequence[float]) -> tuple[Cut, ...]:
    """The few order statistics that a calibration keeps of its patients' values."""
    ascending, ranks = sorted(values), {math.ceil(share * len(values)) for share in CUT_SHARES}
    return tuple(Cut(rank, _finite(ascending[rank - 1])) for rank in sorted(ranks - {0}))


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
