"""Predictors or models against each other, case by case."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from segrely.core.image.volume import Mask
from segrely.core.task.task import Task
from segrely.metrics.statistics.intervals import Fields, resampled_means
from segrely.metrics.statistics.significance import criteria_of, holm, ranking, wilcoxon_p
from segrely.metrics.summaries.describe import (
    ALL_REGIONS,
    Cell,
    by_cell,
    described,
    patient_numbers,
)
from segrely.metrics.summaries.missing_predictions import is_missing, worst_difference, worst_mean
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictors import ENSEMBLE, MIRRORED, SINGLE
from segrely.schemas.results.metrics import direction, of_convention
from segrely.schemas.study import Study

# MERGED effects:
# Paired differences, and their means with Student's interval over patients.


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


PAIRED_METRICS = ("dice", "nsd_1", "nsd", "hd95", "ece", "auroc", "aurc")
ABLATION_METRICS = ("dice", "nsd_1", "nsd", "hd95", "f1", "ece", "auroc")


def tested_differences(
    first: pd.DataFrame, second: pd.DataFrame, study: Study, *, of_one_model: bool
) -> pd.DataFrame:
    """First minus second, per condition, region and metric, without Holm's correction.

    Between two models, a missing prediction keeps its penalty.
    """
    metrics = of_convention(study.convention, PAIRED_METRICS)
    pairs = differences(first, second, ["condition", "region", "case"], metrics)
    cells = cells_of(pairs, ["condition"], metrics, study.regions, all_regions=False)
    dropped = [int(np.isnan(cell.column[cell.rows]).sum()) for cell in cells]
    if of_one_model:
        table, cells = effect_table(cells, pairs["missing"].to_numpy(), study.task)
    else:
        table = mean_table(cells)
    gains = [cell.patient_means() * direction(cell.keys["metric"]) for cell in cells]
    return table.assign(
        dropped=dropped,
        wins=[int((gain > 0).sum()) for gain in gains],
        losses=[int((gain < 0).sum()) for gain in gains],
        p=[wilcoxon_p(gain) for gain in gains],
    )


def with_holm(tests: pd.DataFrame) -> pd.DataFrame:
    adjusted = tests.groupby("condition")["p"].transform(lambda p: holm(p.to_numpy()))
    return tests.assign(p_holm=adjusted)


def paired_table(cases: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Ensemble minus single. Empty without both predictors."""
    ensemble, single = (cases[cases["predictor"] == name] for name in (ENSEMBLE, SINGLE))
    if ensemble.empty or single.empty:
        return pd.DataFrame()
    return with_holm(tested_differences(ensemble, single, study, of_one_model=True))


def mirroring_table(cases: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Mirroring on minus off, for each predictor that ran both ways. The protocol has no test."""
    metrics = of_convention(study.convention, ABLATION_METRICS)
    mirrored = cases[cases["predictor"].str.endswith(MIRRORED)]
    mirrored = mirrored.assign(predictor=mirrored["predictor"].str.removesuffix(MIRRORED))
    pairs = differences(mirrored, cases, ["predictor", "condition", "region", "case"], metrics)
    cells = cells_of(pairs, ["predictor", "condition"], metrics, study.regions, all_regions=True)
    return effect_table(cells, pairs["missing"].to_numpy(), study.task)[0]


# MERGED comparison:
# Separately run models against each other, on the same cases.


def comparison_table(models: Mapping[str, pd.DataFrame], study: Study) -> pd.DataFrame:
    """First minus second, for each pair. Holm's correction covers all pairs of a condition."""
    tests = pd.concat(
        tested_differences(models[first], models[second], study, of_one_model=False).assign(
            first=first, second=second
        )
        for first, second in itertools.combinations(models, 2)
    )
    tests = with_holm(tests.reset_index(drop=True))
    return tests[["first", "second", *tests.columns.drop(["first", "second"])]]


def local_ranking(
    models: Mapping[str, pd.DataFrame], regions: Sequence[str]
) -> list[dict[str, Any]]:
    """On clean scans, with its stability as patients are resampled."""
    columns = []
    for cases in models.values():
        clean = cases[cases["condition"] == CLEAN.name].sort_values("case")
        by_region = dict(iter(clean.groupby("region")))
        columns += [
            by_region[region][metric].to_numpy(float) for region, metric in criteria_of(regions)
        ]
    patients = by_region[regions[0]]["patient"].to_numpy()
    means = np.array([pd.Series(column).mean() for column in columns])
    shape = len(models), len(criteria_of(regions))
    resampled = resampled_means(columns, patients).T
    return ranking(
        list(models), means.reshape(shape), resampled.reshape(len(resampled), *shape), regions
    )
