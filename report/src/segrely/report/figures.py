"""The paper's four figures. Each is drawn from the data that its provenance file holds."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from segrely.core.task.task import Task
from segrely.metrics.summaries.describe import ALL_REGIONS
from segrely.report.drawing import Plot, legend_above, panels, style
from segrely.report.view import View
from segrely.report.wording import number, predictor_name, region_title, signal_name
from segrely.schemas.conditions import CLEAN, KINDS, MISSING_CHANNEL, Condition
from segrely.schemas.metrics import JUDGED_SIGNALS

FIGURE_NAMES = (
    "1-dice-distributions",
    "2-reliability-diagrams",
    "3-dice-by-severity",
    "4-signal-rise",
)
RISE_CAPTION = (
    "The rise of each signal over all regions, with 95% intervals. The answers judge the solid "
    "lines, which are the submitted mask's and need no reference. The dotted ones are the paper's "
    "signals, in and around the reference too."
)


def draw_figures(view: View) -> Iterator[Plot]:
    """Those that the study and the predictions allow."""
    yield _dice_distributions(view)
    if not view.tables.calibration.empty:
        yield _reliability_diagrams(view)
    if view.corruptions:
        yield _dice_by_severity(view)
    if view.corruptions and view.signals:
        yield _signal_rise(view)


def _dice_distributions(view: View) -> Plot:
    cases = view.tables.cases
    data = cases.loc[cases["condition"] == CLEAN.name, ["case", "predictor", "region", "dice"]]
    figure, all_axes = panels([region_title(region, view.task) for region in view.regions], "Dice")
    for region, axes in zip(view.regions, all_axes, strict=True):
        for place, predictor in enumerate(view.predictors):
            chosen = (data["predictor"] == predictor) & (data["region"] == region)
            dice = np.sort(data.loc[chosen, "dice"].dropna().to_numpy())
            colour, marker = style(predictor)
            median_style = {"color": colour, "linewidth": 2}
            axes.boxplot(
                dice, positions=[place], widths=0.6, showfliers=False, medianprops=median_style
            )
            # The golden ratio spreads neighbours apart without a random draw.
            spread = (np.arange(len(dice)) * 0.618 + 0.5) % 1 - 0.5
            axes.scatter(place + 0.4 * spread, dice, 16, colour, marker=marker, alpha=0.6, zorder=3)
        axes.set_xticks(range(len(view.predictors)), [predictor_name(p) for p in view.predictors])
    caption = (
        "Dice on clean scans. A point is a case; a box spans the middle half, with the median."
    )
    return Plot(FIGURE_NAMES[0], caption, "cases.csv", data, figure)


def _reliability_diagrams(view: View) -> Plot:
    bins = view.tables.calibration
    data = bins[bins["condition"] == CLEAN.name].merge(
        view.tables.pooled_ece[["predictor", "condition", "region", "ece"]]
    )
    caption = (
        "Reliability on clean scans, with the pooled ECE. Below the dashed line, the model is "
        "surer than it is right."
    )
    return Plot(
        FIGURE_NAMES[1],
        caption,
        "calibration.csv",
        data,
        reliability_figure(data, view.predictors, view.regions, view.task),
    )


def reliability_figure(
    data: pd.DataFrame, predictors: Sequence[str], regions: Sequence[str], task: Task
) -> Figure:
    figure, all_axes = panels(
        [region_title(r, task) for r in regions], "share of voxels that are right"
    )
    for region, axes in zip(regions, all_axes, strict=True):
        axes.plot([0.5, 1], [0.5, 1], "--", color="0.5", linewidth=1, label="perfect calibration")
        for predictor in predictors:
            points = data[(data["predictor"] == predictor) & (data["region"] == region)]
            colour, marker = style(predictor)
            ece = number(points["ece"].max(), 3)
            label = f"{predictor_name(predictor)}, ECE {ece}"
            axes.plot(points["confidence"], points["accuracy"], marker + "-", c=colour, label=label)
        axes.set_xlabel("confidence")
        axes.legend(frameon=False, fontsize=8.5, loc="upper left")
    return figure


def _dice_by_severity(view: View) -> Plot:
    rows = []
    for predictor in view.predictors:
        clean = view.summary(predictor, CLEAN.name, ALL_REGIONS, "dice")["mean"]
        rows.append(_point(predictor, "dice", CLEAN.name, clean, math.nan, math.nan))
        for condition in view.corruptions:
            change = view.change(predictor, condition, ALL_REGIONS, "dice")
            values = (clean + change[field] for field in ("mean", "mean_low", "mean_high"))
            rows.append(_point(predictor, "dice", condition, *values))
    data = pd.DataFrame(rows)
    caption = (
        "Dice over all regions, by severity: that of clean scans plus the paired change. Bars are "
        "95% intervals of the change."
    )
    figure = severity_figure(view.provenance.study.conditions, data, "mean Dice")
    return Plot(FIGURE_NAMES[2], caption, "change.csv", data, figure)


def _signal_rise(view: View) -> Plot:
    rows = []
    for predictor, metric in (*view.judged_signals, *view.signals):
        rows.append(_point(predictor, metric, CLEAN.name, 0.0, math.nan, math.nan))
        for condition in view.corruptions:
            rise = view.rise(predictor, condition, ALL_REGIONS, metric)
            values = (rise[field] for field in ("percent", "percent_low", "percent_high"))
            rows.append(_point(predictor, metric, condition, *values))
    data = pd.DataFrame(rows)
    figure = severity_figure(view.provenance.study.conditions, data, "rise over clean scans, %")
    for axes in figure.axes:
        axes.axhline(0, color="0.5", linewidth=1, zorder=1)
    return Plot(FIGURE_NAMES[3], RISE_CAPTION, "rise.csv", data, figure)


def _point(predictor: str, metric: str, condition: str, *values: float) -> dict[str, object]:
    keys = {"predictor": predictor, "metric": metric, "condition": condition}
    return {**keys, **dict(zip(("value", "low", "high"), values, strict=True))}


def severity_figure(conditions: tuple[Condition, ...], data: pd.DataFrame, y_label: str) -> Figure:
    """A panel per corruption, and a line per predictor and metric, for the first draws."""
    kinds = [kind for kind in KINDS if any(c.kind == kind for c in conditions)]
    kinds.sort(key=lambda kind: kind not in ("bias", "blur"))  # As in the paper.
    titles = [KINDS[kind].title[0].upper() + KINDS[kind].title[1:] for kind in kinds]
    figure, all_axes = panels(titles, y_label, share_y=MISSING_CHANNEL not in kinds)
    lines = data.set_index("condition").groupby(["predictor", "metric"], sort=False)
    for kind, axes in zip(kinds, all_axes, strict=True):
        steps = _by_severity(kind, conditions)
        for order, ((predictor, metric), line) in enumerate(lines):
            points = line.loc[[step.name for step in steps]]
            places = np.arange(len(steps)) + 0.08 * (order - (lines.ngroups - 1) / 2)
            colour, marker = style(predictor, metric)
            label = (
                predictor_name(predictor, capital=True)
                if metric == "dice"
                else signal_name(predictor, metric)
            )
            is_papers = metric in JUDGED_SIGNALS
            joint = "" if kind == MISSING_CHANNEL else ":" if is_papers else "-"
            label = f"Paper's: {label.lower()}" if is_papers else label
            look: dict[str, Any] = {"color": colour, "alpha": 0.6 if is_papers else 1}
            face = "white" if is_papers else colour
            axes.plot(places, points["value"], marker + joint, mfc=face, label=label, **look)
            axes.vlines(places, points["low"], points["high"], linewidth=1, **look)
        ticks = [step.name if step == CLEAN else step.level_name for step in steps]
        axes.set_xticks(range(len(steps)), ticks)
        axes.set_xlabel(KINDS[kind].level_label)
    # A missing scan would flatten all other kinds, so it alone has its own scale.
    graded = [axes for kind, axes in zip(kinds, all_axes, strict=True) if kind != MISSING_CHANNEL]
    ends = [end for axes in graded for end in axes.get_ylim()]
    for axes in graded:
        axes.set_ylim(min(ends), max(ends))
    legend_above(figure)
    return figure


def _by_severity(kind: str, conditions: tuple[Condition, ...]) -> list[Condition]:
    """Clean is level 0, except that it is a gamma of 1."""
    steps = [c for c in conditions if (c.kind == kind and c.draw == 1) or c == CLEAN]
    return sorted(steps, key=lambda c: 1.0 if kind == "gamma" and c == CLEAN else c.level)
