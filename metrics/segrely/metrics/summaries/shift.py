"""Each corruption against the clean scans: the change in scores, and the rise of each signal."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array
from segrely.core.task.brats import BRATS
from segrely.core.task.task import Task
from segrely.metrics.statistics.intervals import rise_ends
from segrely.metrics.statistics.verdicts import HARM_IN_DICE
from segrely.metrics.summaries.describe import (
    ALL_REGIONS,
    Cell,
    error_parts,
    patient_numbers,
    with_information,
)
from segrely.metrics.summaries.missing_predictions import SIGNAL_LIMITS, is_missing, worst_rise
from segrely.metrics.summaries.paired import (
    cells_of,
    common_regions,
    complete_pairs,
    differences,
    effect_table,
    fields_of,
    mean_table,
)
from segrely.schemas.conditions import CLEAN, CORRUPTION_KINDS, Condition
from segrely.schemas.prepared import Strength
from segrely.schemas.results.metrics import INFORMATION_METRICS, JUDGED_SIGNALS
from segrely.schemas.results.sections import STRENGTHS

CHANGE_METRICS, SIGNALS = ("dice", "ece"), tuple(SIGNAL_LIMITS)
# As in ROOD-MRI, each more severe level weighs this much of the one before: it is rarer.
SEVERITY_DECAY = 2 / 3
ALL_KINDS = "all"
_SAME_SCAN, _CELL = ["predictor", "case", "region"], ["predictor", "condition"]
_RISE_MOMENTS = ("mean", "se", "clean_mean", "clean_se", "covariance")


def change_table(
    cases: pd.DataFrame, regions: Sequence[str], least_patients: int | None = None
) -> pd.DataFrame:
    """Corrupted minus clean, over the complete pairs. `harmed` counts patients, for Dice.

    With `least_patients` it has only the rows of all regions, which leave out `rare_regions`.
    """
    pairs = _changes(cases, CHANGE_METRICS)
    cells, rare = _cells(pairs, CHANGE_METRICS, regions, least_patients)
    # Dice and ECE have the same bounds in every task.
    table, cells = effect_table(cells, pairs["missing"].to_numpy(), BRATS)
    harmed = [
        int((cell.patient_means() < -HARM_IN_DICE).sum()) if cell.keys["metric"] == "dice" else None
        for cell in cells
    ]
    return table.assign(harmed=pd.array(harmed, "Int64"), **rare)


def rise_table(
    cases: pd.DataFrame, regions: Sequence[str], least_patients: int | None = None
) -> pd.DataFrame:
    """100 × (mean under the corruption / mean when clean − 1), over the complete pairs.

    `least_patients` is as in `change_table`.
    """
    is_clean, informed = cases["condition"] == CLEAN.name, with_information(cases)
    cases = cases[[*_SAME_SCAN, "condition", "patient", *SIGNALS]].assign(missing=is_missing(cases))
    pairs = cases[~is_clean].merge(cases[is_clean], on=_SAME_SCAN, suffixes=("", "_clean"))
    if pairs.empty:
        return pd.DataFrame()
    clean = {name: pairs[f"{name}_clean"].to_numpy(float) for name in SIGNALS}
    paired = {name: pairs[name].mask(np.isnan(clean[name])) for name in SIGNALS}
    pairs = pairs.assign(**paired, missing=pairs["missing"] | pairs["missing_clean"])
    cells, rare = _cells(pairs, SIGNALS, regions, least_patients)
    cells, missing = complete_pairs(cells, pairs["missing"].to_numpy())
    table = pd.DataFrame({**cell.keys, **_rise(cell, clean[cell.keys["metric"]])} for cell in cells)
    table = table.assign(missing=missing)
    fields = fields_of(table, "n", "patients", "missing", *_RISE_MOMENTS)
    low, high = (np.where(np.isfinite(end), end, np.nan) for end in rise_ends(fields))
    worst = worst_rise(fields, table["metric"].map(SIGNAL_LIMITS).to_numpy())
    table = table.assign(percent_low=low, percent_high=high, worst_case=worst, **rare)
    is_kept = ~table["metric"].isin(INFORMATION_METRICS) | table["predictor"].isin(informed)
    return table[is_kept].reset_index(drop=True)


def baseline_table(
    cases: pd.DataFrame, regions: Sequence[str], least_patients: int
) -> pd.DataFrame:
    """Dice and the judged signals on the clean scans that have a mask, by region and for all.

    `is_whole` says whether every region behind a row has `least_patients`, or none has any.
    """
    clean, metrics = cases[cases["condition"] == CLEAN.name], ("dice", *JUDGED_SIGNALS.values())
    cells = cells_of(clean, ["predictor"], metrics, regions, all_regions=True)
    cells, missing = complete_pairs(cells, is_missing(clean).to_numpy())
    table = mean_table(cells)
    fewest = table.groupby(["predictor", "metric"])["patients"].transform("min")
    is_whole = (table["region"] != ALL_REGIONS) | (fewest >= least_patients) | (table["n"] == 0)
    return table.assign(missing=missing * (table["metric"] == "dice"), is_whole=is_whole)


def robustness_table(
    cases: pd.DataFrame, conditions: Sequence[Condition], task: Task
) -> pd.DataFrame:
    """The loss of Dice, weighted over each kind's levels, and its mean over the kinds.

    A case counts for a kind only if it has a mask under each of its levels.
    """
    changes = _changes(cases, ["dice"])
    if changes.empty:
        return pd.DataFrame()
    by_case = changes.groupby(["predictor", "patient", "case", "condition"])
    losses = -by_case["dice"].mean().unstack("condition")
    lacks = by_case["missing"].any().unstack("condition")
    weights = severity_weights(conditions)
    kinds = pd.DataFrame(
        {kind: sum(losses[name] * own[name] for name in own) for kind, own in weights.items()}
    )
    kinds[ALL_KINDS] = kinds.mean(axis=1, skipna=False)
    missing = [lacks[list(own)].any(axis=1) for own in weights.values()] + [lacks.any(axis=1)]
    table, count = kinds.reset_index(), len(kinds)
    # The kinds stand one below the other, since each has missing cases of its own.
    column, patients = kinds.to_numpy(float).T.ravel(), patient_numbers(table)
    patients = np.tile(patients, kinds.shape[1])
    cells = [
        Cell({"predictor": predictor, "kind": kind}, column, patients, rows + number * count)
        for predictor, rows in sorted(table.groupby("predictor").indices.items())
        for number, kind in enumerate(kinds)
    ]
    return effect_table(cells, np.concatenate(missing), task)[0]


def strength_table(
    strengths: Mapping[str, Sequence[Strength]], patients: Sequence[str]
) -> pd.DataFrame:
    """`strengths` holds, by condition, one for each of the cases whose `patients` these are."""
    numbers, rows = np.unique(patients, return_inverse=True)[1], np.arange(len(patients))
    cells = [
        Cell({"condition": condition, "measure": measure}, values, numbers, rows)
        for condition, found in strengths.items()
        for measure in STRENGTHS
        if condition != CLEAN.name
        and not np.isnan(
            values := np.array([getattr(each, measure) for each in found], float)
        ).all()
    ]
    return mean_table(cells).assign(
        least=[np.nanmin(cell.column) for cell in cells],
        most=[np.nanmax(cell.column) for cell in cells],
    )


def severity_weights(conditions: Sequence[Condition]) -> dict[str, dict[str, float]]:
    """By kind, each condition's weight. They add up to 1, and a level's draws share its own."""
    levels: dict[str, dict[float, list[str]]] = defaultdict(lambda: defaultdict(list))
    for condition in conditions:
        if condition != CLEAN:
            levels[condition.kind][condition.level].append(condition.name)
    weights = {}
    for kind, draws in levels.items():
        decay = SEVERITY_DECAY if CORRUPTION_KINDS[kind].is_graded else 1.0
        shares = {level: decay**rank for rank, level in enumerate(sorted(draws))}
        weights[kind] = {
            name: shares[level] / sum(shares.values()) / len(names)
            for level, names in draws.items()
            for name in names
        }
    return weights


def _changes(cases: pd.DataFrame, metrics: Sequence[str]) -> pd.DataFrame:
    narrow = cases[[*_SAME_SCAN, "condition", "patient", "status", *metrics]]
    is_clean = cases["condition"] == CLEAN.name
    return differences(narrow[~is_clean], narrow[is_clean], _SAME_SCAN, metrics)


def _cells(
    table: pd.DataFrame, metrics: Sequence[str], regions: Sequence[str], least_patients: int | None
) -> tuple[list[Cell], dict[str, list[int]]]:
    """With the column `rare_regions`, if `least_patients` is given."""
    cells = cells_of(table, _CELL, metrics, regions, all_regions=True)
    if least_patients is None:
        return cells, {}
    cells, rare = common_regions(cells, table, least_patients)
    return cells, {"rare_regions": rare}


def _rise(cell: Cell, clean: Array) -> dict[str, Any]:
    """With the standard errors and the covariance of the two means, which pooling needs."""
    rows = cell.rows[~np.isnan(cell.column[cell.rows])]
    sides, n = (cell.column[rows], clean[rows]), rows.size
    patients, index = np.unique(cell.patients[rows], return_inverse=True)
    row: dict[str, Any] = {"n": n, "patients": patients.size, "clean_n": n}
    # An empty mask has nothing near it, so it takes its patient out of those signals.
    when_clean = cell.patients[cell.rows[~np.isnan(clean[cell.rows])]]
    row["vanished"] = np.unique(when_clean).size - patients.size
    if not n:
        return row | dict.fromkeys(("percent", *_RISE_MOMENTS), math.nan)
    after, before = (math.fsum(values) / n for values in sides)
    parts = [error_parts(values, index) for values in sides]
    se, clean_se = (math.sqrt(math.fsum(part**2)) for part in parts)
    moments = after, se, before, clean_se, math.fsum(parts[0] * parts[1])
    row["percent"] = 100 * (after / before - 1) if before else math.nan
    return row | dict(zip(_RISE_MOMENTS, moments, strict=True))
