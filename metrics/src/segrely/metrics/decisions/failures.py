"""Which kinds of case fail: failures against features of the reference. Associations only."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from segrely.core.image.volume import Array
from segrely.core.runtime.seeds import random_stream
from segrely.core.task.regions import REGIONS
from segrely.metrics.scores.masks import RegionMask
from segrely.metrics.statistics.significance import benjamini_hochberg
from segrely.schemas.conditions import CLEAN

FEWEST_PATIENTS, FEWEST_FAILURES = 20, 5
PERCENTILES = (5, 10, 20)
DRAWS = 2000
SMALLEST_COMPONENT_VOXELS = 10
# Each feature of the correlations, and what it is controlled for.
CONTROLS = {
    "et_volume": ("wt_volume",),
    "et_wt_ratio": ("wt_volume", "et_volume"),
    "et_components": ("wt_volume", "et_volume"),
    "et_largest_share": ("wt_volume", "et_volume"),
}
FEATURES = ("wt_volume", "tc_volume", *CONTROLS)
_VALUES_AT_ONCE = 200_000


def reference_shape(reference: RegionMask) -> dict[str, float]:
    """Its components of ten voxels or more, and the largest one's share."""
    sizes = reference.components.sizes
    return {
        "reference_components": int((sizes >= SMALLEST_COMPONENT_VOXELS).sum()),
        "reference_largest_share": sizes.max() / sizes.sum() if reference.size else math.nan,
    }


def patient_features(cases: pd.DataFrame, predictor: str) -> pd.DataFrame:
    """Clean scans, averaged within each patient. Cases with a both-empty region drop out."""
    rows = cases[(cases["predictor"] == predictor) & (cases["condition"] == CLEAN.name)]
    rows = rows[~rows["case"].isin(rows.loc[rows["status"] == "both_empty", "case"])]
    wt, tc, et = (rows[rows["region"] == region].set_index("case") for region in REGIONS)
    volume = "reference_volume_mm3"
    features = pd.DataFrame(
        {
            "dice": (wt["dice"] + tc["dice"] + et["dice"]) / 3,
            "wt_volume": np.log10(1 + wt[volume]),
            "tc_volume": np.log10(1 + tc[volume]),
            "et_volume": np.log10(1 + et[volume]),
            "et_wt_ratio": et[volume] / wt[volume],
            "et_components": et["reference_components"],
            "et_largest_share": et["reference_largest_share"],
        }
    )
    by_patient = features.astype(float).groupby(wt["patient"]).mean()
    by_patient["fold"] = wt["fold"].groupby(wt["patient"]).min()
    # So that no draw depends on the names.
    return by_patient.sort_values(["dice", *FEATURES])


def failure_tables(cases: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The partial correlations with Dice, and the failures against the rest. NaN with too few."""
    correlations, contrasts = [], []
    for predictor in sorted(cases["predictor"].unique()):
        patients = patient_features(cases, predictor)
        found = pd.DataFrame(
            {"predictor": predictor, "feature": name} | _correlation(patients, name)
            for name in CONTROLS
        )
        correlations.append(found.assign(p_adjusted=benjamini_hochberg(found["p"].to_numpy())))
        for percentile in PERCENTILES:
            found = pd.DataFrame(
                {"predictor": predictor, "percentile": percentile} | row
                for row in _contrasts(patients, percentile)
            )
            contrasts.append(found.assign(p_adjusted=benjamini_hochberg(found["p"].to_numpy())))
    return pd.concat(correlations, ignore_index=True), pd.concat(contrasts, ignore_index=True)


def partial_spearman(samples: Array) -> Array:
    """For (..., variable, observation): the first two's rank correlation, given the others."""
    ranks = stats.rankdata(samples, axis=-1)
    ranks -= ranks.mean(axis=-1, keepdims=True)
    products = np.einsum("...an,...bn->...ab", ranks, ranks)
    crossed, controls = products[..., :2, 2:], products[..., 2:, 2:]
    explained = crossed @ np.linalg.pinv(controls, rtol=1e-12) @ crossed.swapaxes(-1, -2)
    left = products[..., :2, :2] - explained
    varies = np.all([left[..., a, a] > 1e-9 * products[..., a, a] for a in (0, 1)], axis=0)
    scale = np.sqrt(np.where(varies, left[..., 0, 0] * left[..., 1, 1], np.nan))
    return np.asarray(np.clip(left[..., 0, 1] / scale, -1, 1))


def _correlation(patients: pd.DataFrame, feature: str) -> dict[str, Any]:
    columns = ["dice", feature, *CONTROLS[feature]]
    patients = patients.dropna(subset=columns)
    values, count = patients[columns].to_numpy(float).T, len(patients)
    row = {"n": count, "patients": count, "controls": len(CONTROLS[feature])}
    rho = float(partial_spearman(values)) if count >= FEWEST_PATIENTS else math.nan
    if math.isnan(rho):
        return row | dict.fromkeys(("rho", "rho_low", "rho_high", "p"), math.nan)
    random = random_stream(0, "failure analysis")
    strata = [np.flatnonzero(patients["fold"] == fold) for fold in patients["fold"].unique()]
    at_once, resampled = max(_VALUES_AT_ONCE // count, 1), []
    for done in range(0, DRAWS, at_once):
        draws = min(at_once, DRAWS - done)
        drawn = np.hstack([random.choice(members, (draws, members.size)) for members in strata])
        resampled.append(partial_spearman(values[:, drawn].swapaxes(0, 1)))
    low, high = np.nanpercentile(np.concatenate(resampled), (2.5, 97.5))
    freedom = count - len(columns)
    p = 2 * stats.t.sf(abs(rho) * math.sqrt(freedom / max(1 - rho**2, 1e-300)), freedom)
    return row | {"rho": rho, "rho_low": float(low), "rho_high": float(high), "p": float(p)}


def _contrasts(patients: pd.DataFrame, percentile: int) -> Iterator[dict[str, Any]]:
    has_failed = patients["dice"] <= patients["dice"].quantile(percentile / 100)
    for feature in FEATURES:
        failed, rest = (
            patients.loc[chosen, feature].dropna() for chosen in (has_failed, ~has_failed)
        )
        row = {"feature": feature, "n": failed.size + rest.size, "failures": failed.size}
        values = dict.fromkeys(("effect", "p", "median_failures", "median_rest"), math.nan)
        if min(failed.size, rest.size) >= FEWEST_FAILURES and len(patients) >= FEWEST_PATIENTS:
            test = stats.mannwhitneyu(failed, rest, method="asymptotic")
            effect = 2 * test.statistic / (failed.size * rest.size) - 1
            numbers = effect, test.pvalue, failed.median(), rest.median()
            values = dict(zip(values, map(float, numbers), strict=True))
        yield row | values
