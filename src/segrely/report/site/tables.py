"""The tables of scores that only a site's report has: by condition, predictor and group."""

from collections.abc import Sequence
from functools import partial

import pandas as pd

from segrely.core.task.task import CT, Task
from segrely.metrics.summaries.describe import (
    ALL_CASES,
    ALL_REGIONS,
    REFERENCE_PRESENT,
    records,
)
from segrely.metrics.summaries.paired import ABLATION_METRICS, PAIRED_METRICS
from segrely.report.common import tables as shared
from segrely.report.common.rendering import Cell, Table
from segrely.report.common.view import MIRRORING, PAIRED, Place, Row, SiteView, rows_where
from segrely.report.common.wording import (
    METRIC_STYLES,
    UNDEFINED,
    capitalised,
    effect_cell,
    from_zero,
    interval,
    level_title,
    loss_cell,
    mean_cell,
    mean_intervals,
    number,
    places_of,
    predictor_name,
    signal_name,
)
from segrely.schemas.conditions import CLEAN, CORRUPTION_KINDS, CT_SPREAD_HU
from segrely.schemas.factors import subset_name
from segrely.schemas.results.metrics import DERIVED_METRICS, QU_METRICS, of_convention
from segrely.schemas.results.sections import STRENGTHS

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
_ESTIMATOR_SCORES = (
    *("dice", "hd95", "ece", "auroc", "aurc", "auroc_disagreement", "aurc_disagreement"),
    *("auroc_mutual_information", "aurc_mutual_information"),
)
_ESTIMATOR_SIGNALS = ("uncertainty", "entropy", "disagreement", "mutual_information")
_LEADERBOARD_ROWS = {
    **{"dice": "dice", "hd95": "hd95", "nsd": "nsd_0.5"},
    **{name: name for name in ("lesion_dice", "lesion_hd95", "f1", "fp", "fn")},
}


def score_table(view: SiteView, predictor: str, metrics: Sequence[str], *, in_full: bool) -> Table:
    """Scores on clean scans by region, and again without the cases whose reference lacks one."""
    summary, further = partial(view.summary, predictor, CLEAN.name), []
    columns = [(region, ALL_CASES) for region in view.regions]
    for region in view.regions:
        n = summary(region, "volume_error_mm3", REFERENCE_PRESENT)["n"]
        if n < view.tables.case_count:
            columns.append((region, REFERENCE_PRESENT))
            further.append(f"{region} present, n = {n}")

    def cell(row: Row, metric: str) -> Cell:
        if not row["n"]:
            return [UNDEFINED]
        is_short = row["n"] < summary(row["region"], "volume_error_mm3", row["subset"])["n"]
        return _summary_lines(row, metric, view.task, in_full) + [f"n = {row['n']}"] * is_short

    found = {m: [summary(r, m, subset) for r, subset in columns] for m in _defined(view, metrics)}
    found = {metric: own for metric, own in found.items() if any(row["n"] for row in own)}
    layout = "mean ± SD, and median, with 95% intervals" if in_full else "mean (median)"
    return shared.clean_score_table(view, predictor, layout, found, cell, further)


def _summary_lines(row: Row, metric: str, task: Task, in_full: bool) -> list[str]:
    places = places_of(metric, task)
    mean, median, sd = (number(row[field], places) for field in ("mean", "median", "sd"))
    if metric in ("auroc_above_chance", "hd95_penalty"):
        return mean_cell(row, places) if in_full else [mean]
    if not in_full:
        return [f"{mean} ({median})"]
    spread = f" ± {sd}{'†' * row['rough']}" * (sd != UNDEFINED)
    lines = [mean + spread, *mean_intervals(from_zero(row, metric), places)]
    return [*lines, f"median {median}", interval(row, "median", places)]


def paired_table(view: SiteView, condition: str) -> Table:
    """The paired tests of the ensemble against the single model."""
    tests = _by_metric(view, PAIRED, view.primary, condition, PAIRED_METRICS)
    title = f"Ensemble minus single model: {condition}"
    return shared.metric_table(title, view.regions, tests, partial(shared.paired_cell, view.task))


def mirroring_table(view: SiteView, predictor: str, condition: str) -> Table:
    """What mirroring changes in each score, within cases."""

    def cell(row: Row, metric: str) -> Cell:
        places = places_of(metric, view.task)
        median = number(row["median"], places, signed=True)
        return [*effect_cell(row, "mean", places), f"median {median}"]

    changes = _by_metric(view, MIRRORING, predictor, condition, ABLATION_METRICS)
    title = f"{predictor_name(predictor, capital=True)}, mirroring on minus off: {condition}"
    return shared.metric_table(title, view.regions, changes, cell)


def shift_table(view: SiteView, predictor: str, region: str) -> Table:
    """A predictor's mean scores under each condition, and its change in Dice."""
    metrics = _defined(view, [*_SHIFT_COLUMNS])
    metrics = tuple(m for m in metrics if m in DERIVED_METRICS or view.has(predictor, m))
    rows: list[list[Cell]] = []
    for condition in view.conditions:
        place = predictor, condition, region
        dice, *others = (_region_mean(view, place, metric) for metric in ("dice", *metrics))
        change = [""] if condition == CLEAN.name else shared.shift_cell(view, place, "dice")
        rows.append([[condition], dice, change, *others])
    scope = "mean of the regions" if region == ALL_REGIONS else region
    header = ["", "Dice", "Change in Dice", *(_SHIFT_COLUMNS[metric] for metric in metrics)]
    return Table(f"{predictor_name(predictor, capital=True)} by condition: {scope}", header, rows)


def rise_table(view: SiteView, region: str = ALL_REGIONS, *, near_prediction: bool) -> Table:
    """Each signal's rise under each corruption."""
    where = "the prediction alone" if near_prediction else "the reference and the prediction"
    scope = "all regions" if region == ALL_REGIONS else region
    title = f"Rise over clean scans, in and around {where}: {scope}"
    suffix = "_near_prediction" if near_prediction else ""
    columns = [(signal_name(p, metric), p, metric + suffix) for p, metric in view.signals]
    return shared.corruption_table(view, title, region, columns)


def robustness_table(view: SiteView) -> Table:
    """Each predictor's change in Dice by kind of corruption, weighted over the severities."""
    found = {(r["predictor"], r["kind"]): r for r in view.tables.robustness.to_dict("records")}
    rows = [
        [
            [
                capitalised(CORRUPTION_KINDS[kind].title)
                if kind in CORRUPTION_KINDS
                else "All kinds"
            ],
            *(loss_cell(found[predictor, kind]) for predictor in view.all_predictors),
        ]
        for kind in view.tables.robustness["kind"].unique()
    ]
    header = ["", *(predictor_name(p, capital=True) for p in view.all_predictors)]
    return Table("Change in Dice, weighted over the severities: all regions", header, rows)


def strength_table(view: SiteView) -> Table:
    """How much each corruption really changed the scans."""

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


def estimator_table(view: SiteView, condition: str) -> Table:
    """Every predictor's scores and signals side by side, with its cost."""
    inference, predictors = view.provenance.inference, view.all_predictors
    passes = inference.passes if inference else {}
    rows: list[list[Cell]] = [
        [["Passes per tile"], *([str(passes.get(p, UNDEFINED))] for p in predictors)]
    ]
    for metric in _ESTIMATOR_SCORES + _ESTIMATOR_SIGNALS * (condition in view.corruptions):
        is_rise = metric in _ESTIMATOR_SIGNALS
        label = f"Rise in {metric.replace('_', ' ')}" if is_rise else METRIC_STYLES[metric][0]
        cell = shared.shift_cell if is_rise else _region_mean
        having = (p for p in predictors if view.has(p, metric))
        if cells := {p: cell(view, (p, condition, ALL_REGIONS), metric) for p in having}:
            rows.append([[label], *(cells.get(p, [UNDEFINED]) for p in predictors)])
    header = ["", *(predictor_name(p, capital=True) for p in predictors)]
    return Table(f"Estimators, as the mean of the regions: {condition}", header, rows)


def leaderboard_table(view: SiteView, predictor: str) -> Table:
    """Mean scores on clean scans, beside those that the BraTS leaderboard would give."""
    official = view.tables.leaderboard
    official = official[official["predictor"] == predictor].groupby("region")
    rows: list[list[Cell]] = []
    for theirs, ours in _LEADERBOARD_ROWS.items():
        label, places = METRIC_STYLES[ours]
        means = official[theirs].mean()
        pairs = [(view.score(r, ours, predictor)["mean"], means[r]) for r in view.regions]
        rows.append([[label], *([number(value, places)] for pair in pairs for value in pair)])
    names = view.study.convention, "leaderboard"
    header = ["", *(f"{region}, {name}" for region in view.regions for name in names)]
    return Table(f"{predictor_name(predictor, capital=True)}: means on clean scans", header, rows)


def levels_in_detail(view: SiteView) -> list[tuple[str, str]]:
    """The factors and levels that have every score, where they divide the cohort."""
    found, detailed = view.factors.levels, set(view.factors.in_detail())
    levels = ((factor, level) for factor, own in found.items() for level in own.names)
    return [each for each in levels if each in detailed and not view.factors.rows(*each).all()]


def group_table(view: SiteView, predictor: str, metric: str, condition: str = CLEAN.name) -> Table:
    """One mean score for each group and region."""
    label, places = METRIC_STYLES[metric][0], places_of(metric, view.task)
    rows: list[list[Cell]] = []
    for level in levels_in_detail(view) if view.has(predictor, metric) else ():
        name = subset_name(*level)
        found = [view.summary(predictor, condition, r, metric, name) for r in view.regions]
        size = max(row["n"] for row in found)
        cells = (mean_cell(from_zero(row, metric), places) for row in found)
        rows.append([[level_title(*level)], [str(size)], *cells])
    title = f"{label}, {predictor_name(predictor)}: {condition}"
    return Table(title, ["", "Cases", *view.regions], rows)


def fold_tables(view: SiteView) -> list[Table]:
    """For each predictor, its mean scores in each fold of a cross-validation."""
    folds, tables = view.tables.folds, []
    for predictor in view.predictors if not folds.empty else ():
        own = folds[(folds["predictor"] == predictor) & (folds["condition"] == CLEAN.name)]
        by_fold = own[~own["fold"].isin(["mean", "sd"])]
        names = list(by_fold["fold"].unique())
        rows: list[list[Cell]] = []
        for metric in (metric for metric in METRIC_STYLES if metric in set(own["metric"])):
            label, places = METRIC_STYLES[metric][0], places_of(metric, view.task)
            values = own[own["metric"] == metric].set_index("fold")
            mean, sd = values.loc["mean"], values.loc["sd"]
            for region in view.regions:
                spread = f"{number(mean[region], places)} ± {number(sd[region], places)}"
                each = [[number(v, places)] for v in values[region].reindex(names)]
                kept = f"{mean['keeps_order']} of {mean['n']}" * (region == view.regions[0])
                rows.append([[f"{label} {region}"], *each, [spread], [kept]])
        sizes = by_fold.groupby("fold")["n"].max()
        header = ["", *(f"Fold {name}, n = {sizes[name]}" for name in names), "Mean ± SD"]
        title = f"{predictor_name(predictor, capital=True)} by fold, on clean scans"
        tables.append(Table(title, [*header, "Folds that keep the regions' order"], rows))
    return tables


def _defined(view: SiteView, metrics: Sequence[str]) -> tuple[str, ...]:
    """The metrics that the study's convention defines."""
    return of_convention(view.study.convention, tuple(metrics))


def _by_metric(
    view: SiteView, kind: str, predictor: str, condition: str, metrics: Sequence[str]
) -> shared.ByMetric:
    return {
        metric: [view.look_up(kind, predictor, condition, r, metric) for r in view.regions]
        for metric in _defined(view, metrics)
    }


def _region_mean(view: SiteView, place: Place, metric: str) -> Cell:
    """A mean score. For all regions, it is the mean of their means, so that each weighs alike."""
    predictor, condition, region = place
    regions = view.task.regions if region == ALL_REGIONS else (region,)
    means = [view.summary(predictor, condition, r, metric, ALL_CASES)["mean"] for r in regions]
    return [number(float(pd.Series(means).mean()), places_of(metric, view.task))]
