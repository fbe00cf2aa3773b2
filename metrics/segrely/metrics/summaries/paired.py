"""Differences case by case: between predictors, between models, and under corruptions."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array, Mask
from segrely.core.task.brats import BRATS
from segrely.core.task.task import Task
from segrely.metrics.statistics.intervals import Fields, resampled_means, rise_ends
from segrely.metrics.statistics.significance import criteria_of, holm, ranking, wilcoxon_p
from segrely.metrics.statistics.verdicts import HARM_IN_DICE
from segrely.metrics.summaries.describe import (
    ALL_REGIONS,
    Cell,
    by_cell,
    described,
    error_parts,
    patient_numbers,
    with_information,
)
from segrely.metrics.summaries.missing_predictions import (
    SIGNAL_LIMITS,
    is_missing,
    worst_difference,
    worst_mean,
    worst_rise,
)
from segrely.schemas.conditions import CLEAN, CORRUPTION_KINDS, Condition
from segrely.schemas.predictors import ENSEMBLE, MIRRORED, SINGLE
from segrely.schemas.prepared import Strength
from segrely.schemas.results.metrics import (
    INFORMATION_METRICS,
    JUDGED_SIGNALS,
    direction,
    of_convention,
)
from segrely.schemas.results.sections import STRENGTHS
from segrely.schemas.study import Study

PAIRED_METRICS = ("dice", "nsd_1", "nsd", "hd95", "ece", "auroc", "aurc")
ABLATION_METRICS = ("dice", "nsd_1", "nsd", "hd95", "f1", "ece", "auroc")
_CHANGE_METRICS, _SIGNALS = ("dice", "ece"), tuple(SIGNAL_LIMITS)
# As in ROOD-MRI, each more severe level weighs this much of the one before: it is rarer.
_SEVERITY_DECAY = 2 / 3
ALL_KINDS = "all"
_SAME_SCAN, _CELL = ["predictor", "case", "region"], ["predictor", "condition"]
_RISE_MOMENTS = ("mean", "se", "clean_mean", "clean_se", "covariance")


def paired_table(cases: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Ensemble minus single. Empty without both predictors."""
    ensemble, single = (cases[cases["predictor"] == name] for name in (ENSEMBLE, SINGLE))
    if ensemble.empty or single.empty:
        return pd.DataFrame()
    return with_holm(_tested_differences(ensemble, single, study, of_one_model=True))


def mirroring_table(cases: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Mirroring on minus off, for each predictor that ran both ways. The protocol has no test."""
    metrics = of_convention(study.convention, ABLATION_METRICS)
    mirrored = cases[cases["predictor"].str.endswith(MIRRORED)]
    mirrored = mirrored.assign(predictor=mirrored["predictor"].str.removesuffix(MIRRORED))
    pairs = _differences(mirrored, cases, ["predictor", "condition", "region", "case"], metrics)
    cells = _cells_of(pairs, ["predictor", "condition"], metrics, study.regions)
    return _effect_table(cells, pairs["missing"].to_numpy(), study.task)[0]


def comparison_table(models: Mapping[str, pd.DataFrame], study: Study) -> pd.DataFrame:
    """Test each pair of models. Holm's correction covers all pairs of a condition."""
    parts = []
    for first, second in itertools.combinations(models, 2):
        found = _tested_differences(models[first], models[second], study, of_one_model=False)
        parts.append(found.assign(first=first, second=second))
    tests = with_holm(pd.concat(parts, ignore_index=True))
    return tests[["first", "second", *tests.columns.drop(["first", "second"])]]


def local_ranking(
    models: Mapping[str, pd.DataFrame], regions: Sequence[str]
) -> list[dict[str, Any]]:
    """Rank models on clean scans, and tell how stable that is as patients are resampled."""
    columns = []
    for cases in models.values():
        clean = cases[cases["condition"] == CLEAN.name].sort_values("case")
        by_region = dict(iter(clean.groupby("region")))
        columns += [by_region[r][metric].to_numpy(float) for r, metric in criteria_of(regions)]
    patients = by_region[regions[0]]["patient"].to_numpy()
    means = np.array([pd.Series(column).mean() for column in columns])
    shape = len(models), len(criteria_of(regions))
    drawn = resampled_means(columns, patients).T
    return ranking(list(models), means.reshape(shape), drawn.reshape(len(drawn), *shape), regions)


def change_table(
    cases: pd.DataFrame, regions: Sequence[str], least_patients: int | None = None
) -> pd.DataFrame:
    """Corrupted minus clean, over the complete pairs. `harmed` counts patients, for Dice.

    With `least_patients` it has only the rows of all regions, which leave out `rare_regions`.
    """
    pairs = _changes(cases, _CHANGE_METRICS)
    cells, rare = _cells(pairs, _CHANGE_METRICS, regions, least_patients)
    # Dice and ECE have the same bounds in every task.
    table, cells = _effect_table(cells, pairs["missing"].to_numpy(), BRATS)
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
    columns = [*_SAME_SCAN, "condition", "patient", *_SIGNALS]
    cases = cases[columns].assign(missing=is_missing(cases))
    pairs = cases[~is_clean].merge(cases[is_clean], on=_SAME_SCAN, suffixes=("", "_clean"))
    if pairs.empty:
        return pd.DataFrame()
    clean = {name: pairs[f"{name}_clean"].to_numpy(float) for name in _SIGNALS}
    paired = {name: pairs[name].mask(np.isnan(clean[name])) for name in _SIGNALS}
    pairs = pairs.assign(**paired, missing=pairs["missing"] | pairs["missing_clean"])
    cells, rare = _cells(pairs, _SIGNALS, regions, least_patients)
    cells, missing = _complete_pairs(cells, pairs["missing"].to_numpy())
    table = pd.DataFrame({**cell.keys, **_rise(cell, clean[cell.keys["metric"]])} for cell in cells)
    table = table.assign(missing=missing)
    fields = _fields_of(table, "n", "patients", "missing", *_RISE_MOMENTS)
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
    cells = _cells_of(clean, ["predictor"], metrics, regions)
    cells, missing = _complete_pairs(cells, is_missing(clean).to_numpy())
    table = _mean_table(cells)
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
    return _effect_table(cells, np.concatenate(missing), task)[0]


def strength_table(
    strengths: Mapping[str, Sequence[Strength]], patients: Sequence[str]
) -> pd.DataFrame:
    """How much each corruption changed the scans, from a strength for each case of `patients`."""
    numbers, rows = np.unique(patients, return_inverse=True)[1], np.arange(len(patients))
    cells = []
    for condition, measure in itertools.product(strengths, STRENGTHS):
        values = np.array([getattr(each, measure) for each in strengths[condition]], float)
        if condition != CLEAN.name and not np.isnan(values).all():
            cells.append(Cell({"condition": condition, "measure": measure}, values, numbers, rows))
    return _mean_table(cells).assign(
        least=[np.nanmin(cell.column) for cell in cells],
        most=[np.nanmax(cell.column) for cell in cells],
    )


def with_holm(tests: pd.DataFrame) -> pd.DataFrame:
    """The tests with `p_holm`, which is corrected within each condition."""
    adjusted = tests.groupby("condition")["p"].transform(lambda p: holm(p.to_numpy()))
    return tests.assign(p_holm=adjusted)


def severity_weights(conditions: Sequence[Condition]) -> dict[str, dict[str, float]]:
    """By kind, each condition's weight. They add up to 1, and a level's draws share its own."""
    levels: dict[str, dict[float, list[str]]] = defaultdict(lambda: defaultdict(list))
    for condition in conditions:
        if condition != CLEAN:
            levels[condition.kind][condition.severity].append(condition.name)
    weights = {}
    for kind, draws in levels.items():
        decay = _SEVERITY_DECAY if CORRUPTION_KINDS[kind].is_graded else 1.0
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
    return _differences(narrow[~is_clean], narrow[is_clean], _SAME_SCAN, metrics)


def _cells(
    table: pd.DataFrame, metrics: Sequence[str], regions: Sequence[str], least_patients: int | None
) -> tuple[list[Cell], dict[str, list[int]]]:
    """With `least_patients`, only the cells of all regions, without regions that fewer have.

    The column `rare_regions` then counts those. A `missing` row counts for no patient.
    """
    cells = _cells_of(table, _CELL, metrics, regions)
    if least_patients is None:
        return cells, {}
    region_of, missing = pd.factorize(table["region"])[0], table["missing"].to_numpy()
    kept, counts = [], []
    for cell in (cell for cell in cells if cell.keys["region"] == ALL_REGIONS):
        rows = cell.rows[~np.isnan(cell.column[cell.rows]) & ~missing[cell.rows]]
        having = np.unique(np.column_stack([region_of[rows], cell.patients[rows]]), axis=0)[:, 0]
        found, patients = np.unique(having, return_counts=True)
        rare = found[patients < least_patients]
        kept.append(replace(cell, rows=cell.rows[~np.isin(region_of[cell.rows], rare)]))
        counts.append(rare.size)
    return kept, {"rare_regions": counts}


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


def _tested_differences(
    first: pd.DataFrame, second: pd.DataFrame, study: Study, *, of_one_model: bool
) -> pd.DataFrame:
    """First minus second, per condition, region and metric, without Holm's correction.

    Between two models, a missing prediction keeps its penalty.
    """
    metrics = of_convention(study.convention, PAIRED_METRICS)
    pairs = _differences(first, second, ["condition", "region", "case"], metrics)
    cells = _cells_of(pairs, ["condition"], metrics, study.regions, all_regions=False)
    dropped = [int(np.isnan(cell.column[cell.rows]).sum()) for cell in cells]
    if of_one_model:
        table, cells = _effect_table(cells, pairs["missing"].to_numpy(), study.task)
    else:
        table = _mean_table(cells)
    gains = [cell.patient_means() * direction(cell.keys["metric"]) for cell in cells]
    return table.assign(
        dropped=dropped,
        wins=[int((gain > 0).sum()) for gain in gains],
        losses=[int((gain < 0).sum()) for gain in gains],
        p=[wilcoxon_p(gain) for gain in gains],
    )


def _differences(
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


def _cells_of(
    table: pd.DataFrame,
    keys: Sequence[str],
    metrics: Sequence[str],
    regions: Sequence[str],
    *,
    all_regions: bool = True,
) -> list[Cell]:
    columns = {metric: table[metric].to_numpy(float) for metric in metrics}
    patients = patient_numbers(table)
    return [
        Cell(found | {"metric": metric}, column, patients, rows)
        for found, rows in by_cell(table, keys, regions, all_regions=all_regions)
        for metric, column in columns.items()
    ]


def _mean_table(cells: Sequence[Cell]) -> pd.DataFrame:
    """A row for each cell of values without a bound, such as differences."""
    return described(cells).drop(columns=["usual_low", "usual_high"], errors="ignore")


def _effect_table(
    cells: Sequence[Cell], missing: Mask, task: Task
) -> tuple[pd.DataFrame, list[Cell]]:
    """`_mean_table` of the complete pairs, with the others' count and `worst_case`; and its cells.

    A cell without a metric is one of losses of Dice.
    """
    complete, counts = _complete_pairs(cells, missing)
    if (table := _mean_table(complete)).empty:
        return table, complete
    table = table.assign(missing=counts)
    worst = [worst_difference(c.keys["metric"], task) if "metric" in c.keys else 1 for c in cells]
    fields = _fields_of(table, "n", "mean", "missing")
    return table.assign(worst_case=worst_mean(fields, np.array(worst))), complete


def _complete_pairs(cells: Sequence[Cell], missing: Mask) -> tuple[list[Cell], list[int]]:
    """The cells without the `missing` rows, and how many values that takes from each."""
    gone = [cell.column[cell.rows[missing[cell.rows]]] for cell in cells]
    complete = [replace(cell, rows=cell.rows[~missing[cell.rows]]) for cell in cells]
    return complete, [int(np.count_nonzero(~np.isnan(values))) for values in gone]


def _fields_of(table: pd.DataFrame, *names: str) -> Fields:
    return {name: table[name].to_numpy(float) for name in names}
