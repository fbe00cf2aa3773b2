"""Paired differences, and their means with Student's interval over patients."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from segrely.core.image.volume import Mask
from segrely.core.task.task import Task
from segrely.metrics.statistics.intervals import Fields
from segrely.metrics.summaries.describe import (
    ALL_REGIONS,
    Cell,
    by_cell,
    described,
    patient_numbers,
)
from segrely.metrics.summaries.omissions import is_missing, worst_difference, worst_mean


def differences(
    first: pd.DataFrame, second: pd.DataFrame, on: Sequence[str], metrics: Sequence[str]
) -> pd.DataFrame:
    """First minus second, for the rows that agree in `on`, with the first's keys.

    `missing` marks the pairs that lack a prediction on either side.
    """
    keys = ["predictor", "condition", "region", "case", "patient"]
    first, second = (
        side[[*names, *metrics]].assign(missing=is_missing(side))
        for side, names in ((first, keys), (second, on))
    )
    pairs = first.merge(second, on=on, suffixes=("", " second"))
    if "dice" in metrics:
        # No Dice for a rightly empty region, as in some conventions, would hide an invented one.
        sides = ["dice", "dice second"]
        pairs[sides] = pairs[sides].fillna(1.0).where(pairs[sides].notna().any(axis=1))
    found = {metric: pairs[metric] - pairs[f"{metric} second"] for metric in metrics}
    return pairs[keys].assign(**found, missing=pairs["missing"] | pairs["missing second"])


def cells_of(
    table: pd.DataFrame,
    keys: Sequence[str],
    metrics: Sequence[str],
    regions: Sequence[str],
    *,
    all_regions: bool,
) -> list[Cell]:
    columns = {metric: table[metric].to_numpy(float) for metric in metrics}
    patients = patient_numbers(table)
    return [
        Cell(found | {"metric": metric}, column, patients, rows)
        for found, rows in by_cell(table, keys, regions, all_regions=all_regions)
        for metric, column in columns.items()
    ]


def mean_table(cells: Sequence[Cell]) -> pd.DataFrame:
    """A row for each cell of values without a bound, such as differences."""
    return described(cells).drop(columns=["usual_low", "usual_high"], errors="ignore")


def effect_table(
    cells: Sequence[Cell], missing: Mask, task: Task
) -> tuple[pd.DataFrame, list[Cell]]:
    """`mean_table` of the complete pairs, with the others' count and `worst_case`; and its cells.

    A cell without a metric is one of losses of Dice.
    """
    complete, counts = complete_pairs(cells, missing)
    if (table := mean_table(complete)).empty:
        return table, complete
    table = table.assign(missing=counts)
    worst = [worst_difference(c.keys["metric"], task) if "metric" in c.keys else 1 for c in cells]
    fields = fields_of(table, "n", "mean", "missing")
    return table.assign(worst_case=worst_mean(fields, np.array(worst))), complete


def complete_pairs(cells: Sequence[Cell], missing: Mask) -> tuple[list[Cell], list[int]]:
    """The cells without the `missing` rows, and how many values each has lost so."""
    lost = [cell.column[cell.rows[missing[cell.rows]]] for cell in cells]
    complete = [replace(cell, rows=cell.rows[~missing[cell.rows]]) for cell in cells]
    return complete, [int(np.count_nonzero(~np.isnan(values))) for values in lost]


def common_regions(
    cells: Sequence[Cell], table: pd.DataFrame, least_patients: int
) -> tuple[list[Cell], list[int]]:
    """The cells of all regions, without the regions that fewer patients have; and their number.

    The cells' rows are those of `table`, whose `missing` ones count for no patient.
    """
    region_of, missing = pd.factorize(table["region"])[0], table["missing"].to_numpy()
    kept, counts = [], []
    for cell in (cell for cell in cells if cell.keys["region"] == ALL_REGIONS):
        rows = cell.rows[~np.isnan(cell.column[cell.rows]) & ~missing[cell.rows]]
        having = np.unique(np.column_stack([region_of[rows], cell.patients[rows]]), axis=0)[:, 0]
        regions, patients = np.unique(having, return_counts=True)
        rare = regions[patients < least_patients]
        kept.append(replace(cell, rows=cell.rows[~np.isin(region_of[cell.rows], rare)]))
        counts.append(rare.size)
    return kept, counts


def fields_of(table: pd.DataFrame, *names: str) -> Fields:
    return {name: table[name].to_numpy(float) for name in names}
