"""Which kinds of case fail: failures against features of the reference. Associations only."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from segrely.core.image.volume import Array
from segrely.core.runtime.seeds import random_stream
from segrely.core.task.brats import BRATS, FAILURE_FEATURES
from segrely.core.task.task import Task
from segrely.metrics.scores.masks import RegionMask
from segrely.metrics.statistics.significance import benjamini_hochberg
from segrely.schemas.conditions import CLEAN

FEWEST_PATIENTS, FEWEST_FAILURES = 20, 5
PERCENTILES = (5, 10, 20)
DRAWS = 2000
_SMALLEST_COMPONENT_VOXELS = 10
# As `brats.FAILURE_FEATURES`, for any other task.
_FEATURES = {
    "volume": ("Volume of all regions", "larger regions", ()),
    "smallest_volume": ("Volume of the smallest region", "a larger smallest region", ("volume",)),
    "components": ("Components of a region", "more separate parts", ("volume",)),
    "largest_share": ("Largest component's share", "one dominant part", ("volume",)),
}
FEATURES: dict[str, tuple[str, str, tuple[str, ...] | None]] = {**FAILURE_FEATURES, **_FEATURES}
_VALUES_AT_ONCE = 200_000


def reference_shape(reference: RegionMask) -> dict[str, float]:
    """Count a reference's components of ten voxels or more, and find the largest one's share."""
    sizes = reference.components.sizes
    return {
        "reference_components": int((sizes >= _SMALLEST_COMPONENT_VOXELS).sum()),
        "reference_largest_share": sizes.max() / sizes.sum() if reference.size else math.nan,
    }


def patient_features(cases: pd.DataFrame, predictor: str, task: Task) -> pd.DataFrame:
    """Each patient's Dice and features of the reference, averaged over their clean scans."""
    rows = cases[(cases["predictor"] == predictor) & (cases["condition"] == CLEAN.name)]
    features = _brats_features(rows) if task.is_brats else _features(rows)
    facts = rows.drop_duplicates("case").set_index("case").loc[features.index]
    by_patient = features.astype(float).groupby(facts["patient"]).mean()
    by_patient["fold"] = facts["fold"].groupby(facts["patient"]).min()
    # So that no draw depends on the names.
    return by_patient.sort_values(list(features.columns))


def _brats_features(rows: pd.DataFrame) -> pd.DataFrame:
    """The features of BraTS. Cases with a both-empty region drop out."""
    rows = rows[~rows["case"].isin(rows.loc[rows["status"] == "both_empty", "case"])]
    regions = [rows[rows["region"] == region].set_index("case") for region in BRATS.regions]
    volumes, inner = [each["reference_volume_mm3"] for each in regions], regions[-1]
    values = [np.log10(1 + volume) for volume in volumes]
    values.append(volumes[-1] / volumes[0])
    values += [inner[f"reference_{name}"] for name in ("components", "largest_share")]
    dice = sum(each["dice"] for each in regions) / len(regions)
    return pd.DataFrame({"dice": dice, **dict(zip(FAILURE_FEATURES, values, strict=True))})


def _features(rows: pd.DataFrame) -> pd.DataFrame:
    """The features of any other task, over the regions that the reference has."""
    present = rows[rows["reference_volume_mm3"] > 0].groupby("case")
    volumes = present["reference_volume_mm3"]
    values = [np.log10(1 + volumes.sum()), np.log10(1 + volumes.min())]
    values += [present[f"reference_{name}"].mean() for name in ("components", "largest_share")]
    features = dict(zip(_FEATURES, values, strict=True))
    return pd.DataFrame({"dice": present["dice"].mean(), **features})


def failure_tables(cases: pd.DataFrame, task: Task) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The partial correlations with Dice, and the failures against the rest. NaN with too few."""
    correlations, contrasts = [], []
    for predictor in sorted(cases["predictor"].unique()):
        patients = patient_features(cases, predictor, task)
        found = pd.DataFrame(
            {"predictor": predictor, "feature": name} | _correlation(patients, name)
            for name in patients
            if name in FEATURES and FEATURES[name][2] is not None
        )
        correlations.append(found.assign(p_adjusted=benjamini_hochberg(found["p"].to_numpy())))
        for percentile in PERCENTILES:
            found = pd.DataFrame(
                {"predictor": predictor, "percentile": percentile} | row
                for row in _contrasts(patients, percentile)
            )
            contrasts.append(found.assign(p_adjusted=benjamini_hochberg(found["p"].to_numpy())))
    return pd.concat(correlations, ignore_index=True), pd.concat(contrasts, ignore_index=True)


def _partial_spearman(samples: Array) -> Array:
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
    columns = ["dice", feature, *(FEATURES[feature][2] or ())]
    patients = patients.dropna(subset=columns)
    values, count = patients[columns].to_numpy(float).T, len(patients)
    row = {"n": count, "patients": count, "controls": len(columns) - 2}
    rho = float(_partial_spearman(values)) if count >= FEWEST_PATIENTS else math.nan
    if math.isnan(rho):
        return row | dict.fromkeys(("rho", "rho_low", "rho_high", "p"), math.nan)
    random = random_stream(0, "failure analysis")
    strata = [np.flatnonzero(patients["fold"] == fold) for fold in patients["fold"].unique()]
    at_once, resampled = max(_VALUES_AT_ONCE // count, 1), []
    for done in range(0, DRAWS, at_once):
        draws = min(at_once, DRAWS - done)
        drawn = np.hstack([random.choice(members, (draws, members.size)) for members in strata])
        resampled.append(_partial_spearman(values[:, drawn].swapaxes(0, 1)))
    low, high = np.nanpercentile(np.concatenate(resampled), (2.5, 97.5))
    freedom = count - len(columns)
    p = 2 * stats.t.sf(abs(rho) * math.sqrt(freedom / max(1 - rho**2, 1e-300)), freedom)
    return row | {"rho": rho, "rho_low": float(low), "rho_high": float(high), "p": float(p)}


def _contrasts(patients: pd.DataFrame, percentile: int) -> Iterator[dict[str, Any]]:
    has_failed = patients["dice"] <= patients["dice"].quantile(percentile / 100)
    for feature in (name for name in patients if name in FEATURES):
        failed, rest = (patients.loc[side, feature].dropna() for side in (has_failed, ~has_failed))
        row = {"feature": feature, "n": failed.size + rest.size, "failures": failed.size}
        values = dict.fromkeys(("effect", "p", "median_failures", "median_rest"), math.nan)
        if min(failed.size, rest.size) >= FEWEST_FAILURES and len(patients) >= FEWEST_PATIENTS:
            test = stats.mannwhitneyu(failed, rest, method="asymptotic")
            effect = 2 * test.statistic / (failed.size * rest.size) - 1
            numbers = effect, test.pvalue, failed.median(), rest.median()
            values = dict(zip(values, map(float, numbers), strict=True))
        yield row | values
