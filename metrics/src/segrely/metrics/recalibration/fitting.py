"""One site's calibration, from its patients' losses and signals."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from segrely.metrics.decisions import warning
from segrely.metrics.recalibration.conformal import controlling_step, quantile
from segrely.metrics.recalibration.losses import PatientLosses, counted
from segrely.metrics.recalibration.temperature import fit_temperatures
from segrely.schemas.calibration import (
    DICE,
    INNER,
    OUTER,
    VOLUME,
    Cut,
    Fitted,
    RegionCalibration,
    SignalSummary,
    Threshold,
)
from segrely.schemas.conditions import CLEAN
from segrely.schemas.voxel_counts import MARGINS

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
