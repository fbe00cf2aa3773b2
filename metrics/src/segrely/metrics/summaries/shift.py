"""Each corruption against the clean scans: the change in scores, and the rise of each signal."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array
from segrely.metrics.statistics.bootstrap import ratio_intervals
from segrely.metrics.summaries.describe import (
    Cell,
    by_cell,
    described,
    influences,
    patient_numbers,
)
from segrely.metrics.summaries.paired import cells_of, differences
from segrely.metrics.summaries.subsets import with_information
from segrely.schemas.conditions import CLEAN, KINDS, Condition
from segrely.schemas.metrics import INFORMATION_METRICS

CHANGE_METRICS = ("dice", "ece")
SIGNALS = (
    *("uncertainty", "uncertainty_near_prediction", "entropy"),
    *("disagreement", "disagreement_near_prediction"),
    *("mutual_information", "mutual_information_near_prediction"),
)
# As in ROOD-MRI, each more severe level weighs this much of the one before: it is rarer.
SEVERITY_DECAY = 2 / 3
ALL_KINDS = "all"
_SAME_SCAN = ["predictor", "case", "region"]


def change_table(cases: pd.DataFrame) -> pd.DataFrame:
    """Corrupted minus clean, over the cases where both are defined."""
    table = _changes(cases, CHANGE_METRICS)
    return described(cells_of(table, ["predictor", "condition"], CHANGE_METRICS, all_regions=True))


def rise_table(cases: pd.DataFrame) -> pd.DataFrame:
    """100 × (mean under the corruption / mean when clean − 1), each over its defined values."""
    is_clean, informed = cases["condition"] == CLEAN.name, with_information(cases)
    pairs = cases.loc[~is_clean, [*_SAME_SCAN, "condition", "patient", *SIGNALS]].merge(
        cases.loc[is_clean, [*_SAME_SCAN, *SIGNALS]], on=_SAME_SCAN, suffixes=("", "_clean")
    )
    patients, table = patient_numbers(pairs), []
    for keys, rows in by_cell(pairs, ["predictor", "condition"]):
        names = [
            s for s in SIGNALS if s not in INFORMATION_METRICS or keys["predictor"] in informed
        ]
        samples = [
            (
                pairs[name].to_numpy(float)[rows],
                pairs[f"{name}_clean"].to_numpy(float)[rows],
                patients[rows],
            )
            for name in names
        ]
        for name, sample, ends in zip(names, samples, ratio_intervals(samples), strict=True):
            row = {**keys, "metric": name, **_rise(*sample)}
            low, high = (math.nan if math.isnan(row["percent"]) else 100 * (e - 1) for e in ends)
            table.append(row | {"percent_low": low, "percent_high": high})
    return pd.DataFrame(table)


def robustness_table(cases: pd.DataFrame, conditions: Sequence[Condition]) -> pd.DataFrame:
    """The loss of Dice, weighted over each kind's levels, and its mean over the kinds."""
    changes = _changes(cases, ["dice"])
    if changes.empty:
        return pd.DataFrame()
    by_case = changes.groupby(["predictor", "patient", "case", "condition"])["dice"].mean()
    losses = -by_case.unstack("condition")
    kinds = pd.DataFrame(
        {
            kind: sum(losses[name] * weight for name, weight in weights.items())
            for kind, weights in severity_weights(conditions).items()
        }
    )
    kinds[ALL_KINDS] = kinds.mean(axis=1, skipna=False)
    table = kinds.reset_index()
    patients = patient_numbers(table)
    return described(
        Cell({"predictor": predictor, "kind": kind}, table[kind].to_numpy(float), patients, rows)
        for predictor, rows in sorted(table.groupby("predictor").indices.items())
        for kind in kinds
    )


def severity_weights(conditions: Sequence[Condition]) -> dict[str, dict[str, float]]:
    """By kind, each condition's weight. They add up to 1, and a level's draws share its own."""
    levels: dict[str, dict[float, list[str]]] = defaultdict(lambda: defaultdict(list))
    for condition in conditions:
        if condition != CLEAN:
            levels[condition.kind][condition.level].append(condition.name)
    weights = {}
    for kind, draws in levels.items():
        decay = SEVERITY_DECAY if KINDS[kind].is_graded else 1.0
        shares = {level: decay**rank for rank, level in enumerate(sorted(draws))}
        weights[kind] = {
            name: shares[level] / sum(shares.values()) / len(names)
            for level, names in draws.items()
            for name in names
        }
    return weights


def _changes(cases: pd.DataFrame, metrics: Sequence[str]) -> pd.DataFrame:
    is_clean = cases["condition"] == CLEAN.name
    narrow = cases[[*_SAME_SCAN, "condition", "patient", *metrics]]
    return differences(narrow[~is_clean], narrow[is_clean], _SAME_SCAN, metrics)


def _rise(corrupted: Array, clean: Array, patients: Array) -> dict[str, Any]:
    """With the standard errors and the covariance of the two means, which pooling needs."""
    under, before = (values[~np.isnan(values)] for values in (corrupted, clean))
    counts = [np.unique(patients[~np.isnan(values)]).size for values in (corrupted, clean)]
    row: dict[str, Any] = {
        "n": under.size,
        "patients": min(filter(None, counts), default=0),
        "clean_n": before.size,
    }
    row |= dict.fromkeys(
        ("percent", "mean", "se", "clean_mean", "clean_se", "covariance"), math.nan
    )
    parts = []
    for prefix, values, defined in (("", corrupted, under), ("clean_", clean, before)):
        if defined.size:
            parts.append(influences(values, patients, int(patients.max()) + 1))
            row[f"{prefix}mean"] = math.fsum(defined) / defined.size
            row[f"{prefix}se"] = math.sqrt(math.fsum(parts[-1] ** 2))
    if len(parts) == 2:
        row["covariance"] = math.fsum(parts[0] * parts[1])
        row["percent"] = 100 * (row["mean"] / row["clean_mean"] - 1) if before.any() else math.nan
    return row
