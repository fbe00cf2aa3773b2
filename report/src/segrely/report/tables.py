"""The paper's tables, as text for the page."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from segrely.core.task.task import CT
from segrely.metrics.summaries.describe import ALL_REGIONS, records
from segrely.metrics.summaries.paired import PAIRED_METRICS
from segrely.metrics.summaries.subsets import ALL_CASES, REFERENCE_PRESENT
from segrely.report.view import Row, View, rows_where
from segrely.report.wording import (
    METRIC_STYLES,
    MOST_REGIONS_SHOWN,
    SIGNIFICANCE,
    UNDEFINED,
    interval,
    mean_intervals,
    number,
    p_value,
    predictor_name,
    region_scope,
    signal_name,
)
from segrely.schemas.conditions import CLEAN, CT_SPREAD_HU
from segrely.schemas.metrics import DERIVED_METRICS, QU_METRICS
from segrely.schemas.sections import STRENGTHS

SEGMENTATION = (
    *("dice", "hd95_penalty", "hd95_capped", "hd95"),
    *("nsd_1", "nsd_0.5", "nsd", "sensitivity", "precision"),
    *("volume_error_mm3", "absolute_volume_error_mm3"),
    *("lesion_dice", "lesion_hd95", "lesion_nsd", "f1", "fp", "fp_volume_mm3", "fn"),
)
RELIABILITY = (
    *("ece", "brier", "log_loss", "auroc", "auroc_above_chance", "aurc"),
    *("auroc_disagreement", "aurc_disagreement", "uncertainty", "entropy", "disagreement"),
    *QU_METRICS,
)
_SHIFT_COLUMNS = {
    "hd95_penalty": "HD95 penalties",
    "hd95_capped": "HD95 up to 50 mm",
    "nsd_1": "NSD 1 mm",
    "nsd": "NSD",
    "f1": "Lesion F1",
    "ece": "ECE",
    "auroc": "AUROC",
    "aurc": "AURC",
    "auroc_disagreement": "AUROC of disagreement",
    "aurc_disagreement": "AURC of disagreement",
}

# A cell's first line is its value. Further lines are small print.
Cell = Sequence[str]


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    # For each row, the reader's choices under which it shows. Without them, all rows do.
    shown_for: Sequence[Mapping[str, Sequence[str]]] = ()


def score_table(view: View, predictor: str, metrics: Sequence[str], *, in_full: bool) -> Table:
    """Clean scans by region, and again without the cases whose reference lacks a region."""
    columns = {region: (region, ALL_CASES) for region in view.regions}
    for region in view.regions:
        present = view.summary(predictor, CLEAN.name, region, "volume_error_mm3", REFERENCE_PRESENT)
        if present["n"] < view.tables.case_count:
            columns[f"{region} present, n = {present['n']}"] = (region, REFERENCE_PRESENT)
    rows: list[list[Cell]] = []
    for metric in view.metrics(metrics):
        summaries = [view.summary(predictor, CLEAN.name, r, metric, s) for r, s in columns.values()]
        if not any(summary["n"] for summary in summaries):
            continue
        label, places = METRIC_STYLES[metric]
        rows.append([[label], *(_summary_cell(view, s, places, in_full) for s in summaries)])
        if metric == "ece":
            pooled = [
                [number(view.pooled_ece(predictor, CLEAN.name, r), 3) if s == ALL_CASES else ""]
                for r, s in columns.values()
            ]
            rows.append([["ECE, pooled over voxels ↓"], *pooled])
    layout = "mean ± SD, and median, with 95% intervals" if in_full else "mean (median)"
    title = f"{predictor_name(predictor, capital=True)} on clean scans: {layout}"
    return Table(title, ["", *columns], rows)


def region_table(view: View) -> Table:
    """Empty unless the other tables leave some out."""
    regions = view.task.regions if view.regions != view.task.regions else ()
    scores = {r: partial(view.summary, view.headline, CLEAN.name, r) for r in regions}
    return every_region(scores, view.headline)


def every_region(scores: Mapping[str, Callable[[str], Mapping[str, Any]]], predictor: str) -> Table:
    """`scores` give each region's cell for a metric."""
    metrics, rows = ("dice", "hd95", "nsd_1", "ece", "auroc"), []
    order = pd.Series(
        {region: cell("dice")["mean"] for region, cell in scores.items()}, dtype=float
    )
    for region in order.sort_values(kind="stable").index:
        cells = [(scores[region](metric), METRIC_STYLES[metric][1]) for metric in metrics]
        means = [
            [number(cell["mean"], places), *mean_intervals(cell, places)] for cell, places in cells
        ]
        rows.append([[region], [number(cells[0][0]["n"], 0)], *means])
    header = ["", "Cases", *(METRIC_STYLES[metric][0] for metric in metrics)]
    title = f"{predictor_name(predictor, capital=True)} on clean scans, from the lowest Dice up"
    return Table(title, header, rows)


def with_regions_down(table: Table) -> Table:
    """Of a table with a column for each region. Many would run off the paper, so they are rows."""
    if len(table.header) - 1 <= MOST_REGIONS_SHOWN or not table.rows:
        return table
    names, *columns = zip(*table.rows, strict=True)
    rows = [[[region], *cells] for region, cells in zip(table.header[1:], columns, strict=True)]
    return Table(table.title, ["", *(name[0] for name in names)], rows)


def paired_table(view: View, condition: str) -> Table:
    rows: list[list[Cell]] = []
    for metric in view.metrics(PAIRED_METRICS):
        label, places = METRIC_STYLES[metric]
        cells = [paired_cell(view.paired(condition, r, metric), places) for r in view.regions]
        rows.append([[label], *cells])
    return Table(f"Ensemble minus single model: {condition}", ["", *view.regions], rows)


def shift_table(view: View, predictor: str, region: str) -> Table:
    metrics = view.metrics([*_SHIFT_COLUMNS])
    metrics = tuple(m for m in metrics if m in DERIVED_METRICS or view.tables.has(predictor, m))
    rows: list[list[Cell]] = []
    for condition in view.conditions:
        dice, *others = (
            [number(view.region_mean(predictor, condition, region, m), METRIC_STYLES[m][1])]
            for m in ("dice", *metrics)
        )
        change = [""]
        if condition != CLEAN.name:
            change = effect_cell(view.change(predictor, condition, region, "dice"), "mean", 3)
        rows.append([[condition], dice, change, *others])
    scope = "mean of the regions" if region == ALL_REGIONS else region
    header = ["", "Dice", "Change in Dice", *(_SHIFT_COLUMNS[metric] for metric in metrics)]
    return Table(f"{predictor_name(predictor, capital=True)} by condition: {scope}", header, rows)


def rise_table(view: View, region: str = ALL_REGIONS, *, near_prediction: bool) -> Table:
    suffix = "_near_prediction" if near_prediction else ""
    rows = [
        [
            [condition],
            *(
                effect_cell(view.rise(p, condition, region, m + suffix), "percent", 1, "%")
                for p, m in view.signals
            ),
        ]
        for condition in view.corruptions
    ]
    where = "the prediction alone" if near_prediction else "the reference and the prediction"
    header = ["", *(signal_name(*signal) for signal in view.signals)]
    title = f"Rise over clean scans, in and around {where}: {region_scope(region)}"
    return Table(title, header, rows)


def strength_table(view: View) -> Table:
    def spread(condition: str, measure: str) -> Cell:
        found = records(rows_where(view.tables.strength, condition=condition, measure=measure))
        return [
            t for r in found for t in (f"{r['mean']:.3f}", f"{r['least']:.3f} to {r['most']:.3f}")
        ]

    rows = [[[name], *(spread(name, each) for each in STRENGTHS)] for name in view.corruptions]
    has_ct = any(channel.kind == CT for channel in view.task.channels)
    unit = f", or for CT in {CT_SPREAD_HU:g} HU" if has_ct else ""
    header = ["", "Root-mean-square change, in SDs of the scan" + unit, "Largest change in gain"]
    return Table("What each corruption did to the foreground: mean and range", header, rows)


def _summary_cell(view: View, summary: Row, places: int, in_full: bool) -> Cell:
    if not summary["n"]:
        return [UNDEFINED]
    mean, median, sd = (number(summary[field], places) for field in ("mean", "median", "sd"))
    if summary["metric"] in ("auroc_above_chance", "hd95_penalty"):
        lines = [mean, *mean_intervals(summary, places)] if in_full else [mean]
    elif in_full:
        lines = [f"{mean} ± {sd}{'†' * summary['rough']}", *mean_intervals(summary, places)]
        lines += [f"median {median}", interval(summary, "median", places)]
    else:
        lines = [f"{mean} ({median})"]
    column = view.summary(
        summary["predictor"], CLEAN.name, summary["region"], "volume_error_mm3", summary["subset"]
    )
    if summary["n"] < column["n"]:
        lines.append(f"n = {summary['n']}")
    return lines


def paired_cell(test: Row, places: int) -> Cell:
    if not test["n"]:
        return [UNDEFINED]
    stars = "*" * sum(test[p] < SIGNIFICANCE for p in ("p", "p_holm"))
    value, *spans = effect_cell(test, "mean", places)
    left_out = f"; {test['dropped']} undefined" if test["dropped"] else ""
    return [
        value + stars,
        *spans,
        f"p {p_value(test['p'])}; Holm {p_value(test['p_holm'])}",
        f"better in {test['wins']}, worse in {test['losses']}{left_out}",
    ]


def loss_as_change(loss: Mapping[str, Any]) -> dict[str, Any]:
    """The results hold a loss as positive, and the pages show every one as negative."""
    fields = {"mean": "mean", "mean_low": "mean_high", "mean_high": "mean_low"}
    fields["worst_case"] = "worst_case"
    return {**loss, **{name: 0 - loss[source] for name, source in fields.items()}}


def effect_cell(row: Mapping[str, Any], field: str, places: int, unit: str = "") -> list[str]:
    lines = [
        number(row[field], places, signed=True, unit=unit),
        interval(row, field, places, signed=True, unit=unit),
    ]
    if row.get("missing", 0) > 0:
        worst = number(row["worst_case"], places, signed=True, unit=unit)
        lines.append(f"at worst {worst}")
    return lines
