"""Tables of parts of a cohort, and of the same cases under other rules."""

from segrely.metrics.summaries.subsets import GROUPINGS
from segrely.report.tables import Cell, Table, effect_cell, loss_as_change
from segrely.report.view import View
from segrely.report.wording import (
    METRIC_STYLES,
    group_title,
    mean_intervals,
    number,
    predictor_name,
)
from segrely.schemas.conditions import CLEAN, KINDS

_LEADERBOARD_ROWS = {
    **{"dice": "dice", "hd95": "hd95", "nsd": "nsd_0.5"},
    **{name: name for name in ("lesion_dice", "lesion_hd95", "f1", "fp", "fn")},
}


def leaderboard_table(view: View, predictor: str) -> Table:
    official = view.tables.leaderboard
    official = official[official["predictor"] == predictor].groupby("region")
    rows: list[list[Cell]] = []
    for theirs, ours in _LEADERBOARD_ROWS.items():
        label, places = METRIC_STYLES[ours]
        means = official[theirs].mean()
        pairs = [
            (view.summary(predictor, CLEAN.name, r, ours)["mean"], means[r]) for r in view.regions
        ]
        rows.append([[label], *([number(value, places)] for pair in pairs for value in pair)])
    own = view.provenance.study.convention
    header = [
        "",
        *(f"{region}, {name}" for region in view.regions for name in (own, "leaderboard")),
    ]
    return Table(f"{predictor_name(predictor, capital=True)}: means on clean scans", header, rows)


def group_names(view: View) -> list[str]:
    """Those of a grouping that divides the cohort."""
    subsets = view.tables.summary["subset"].unique()
    return [
        name
        for grouping in GROUPINGS
        if view.tables.cases[grouping].str.lower().nunique() > 1
        for name in sorted(subsets)
        if name.startswith(f"{grouping}:")
    ]


def _as_given(view: View, subset: str) -> str:
    """Groups are matched in lower case, and shown as most of their cases spell them."""
    grouping, _, name = subset.partition(":")
    given = view.tables.cases[grouping].astype(str)
    return group_title(grouping, given[given.str.lower() == name].mode()[0])


def group_table(view: View, predictor: str, metric: str, condition: str = CLEAN.name) -> Table:
    label, places = METRIC_STYLES[metric]
    rows: list[list[Cell]] = []
    for name in group_names(view) if view.tables.has(predictor, metric) else ():
        found = [view.summary(predictor, condition, r, metric, name) for r in view.regions]
        cells = [[number(row["mean"], places), *mean_intervals(row, places)] for row in found]
        size = max(row["n"] for row in found)
        rows.append([[_as_given(view, name)], [str(size)], *cells])
    title = f"{label}, {predictor_name(predictor)}: {condition}"
    return Table(title, ["", "Cases", *view.regions], rows)


def fold_tables(view: View) -> list[Table]:
    folds, tables = view.tables.folds, []
    for predictor in view.predictors if not folds.empty else ():
        own = folds[(folds["predictor"] == predictor) & (folds["condition"] == CLEAN.name)]
        by_fold = own[~own["fold"].isin(["mean", "sd"])]
        names = list(by_fold["fold"].unique())
        rows: list[list[Cell]] = []
        for metric in (metric for metric in METRIC_STYLES if metric in set(own["metric"])):
            label, places = METRIC_STYLES[metric]
            values = own[own["metric"] == metric].set_index("fold")
            mean, sd = values.loc["mean"], values.loc["sd"]
            for region in view.regions:
                spread = f"{number(mean[region], places)} ± {number(sd[region], places)}"
                each = [[number(v, places)] for v in values[region].reindex(names)]
                kept = [
                    f"{mean['keeps_order']} of {mean['n']}" if region == view.regions[0] else ""
                ]
                rows.append([[f"{label} {region}"], *each, [spread], kept])
        sizes = by_fold.groupby("fold")["n"].max()
        header = ["", *(f"Fold {name}, n = {sizes[name]}" for name in names), "Mean ± SD"]
        title = f"{predictor_name(predictor, capital=True)} by fold, on clean scans"
        tables.append(Table(title, [*header, "Folds that keep the regions' order"], rows))
    return tables


def robustness_table(view: View) -> Table:
    losses = view.tables.robustness.to_dict("records")
    found = {(r["predictor"], r["kind"]): loss_as_change(r) for r in losses}
    rows = [
        [
            [KINDS[kind].title.capitalize() if kind in KINDS else "All kinds"],
            *(effect_cell(found[predictor, kind], "mean", 3) for predictor in view.all_predictors),
        ]
        for kind in view.tables.robustness["kind"].unique()
    ]
    header = ["", *(predictor_name(p, capital=True) for p in view.all_predictors)]
    return Table("Change in Dice, weighted over the severities: all regions", header, rows)
