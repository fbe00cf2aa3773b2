"""The figures that a site's report and a federation's both show, built on either's view."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from segrely.metrics.decisions.deferral_statistics import ORACLE, RANDOM, RAW
from segrely.metrics.decisions.failures import FEATURES
from segrely.metrics.summaries.describe import ALL_REGIONS
from segrely.report.common.drawing import BLUE, Drawn, legend_above, panels, style
from segrely.report.common.view import CHANGE, RISE, ResultsView, rows_where, with_interval
from segrely.report.common.wording import (
    as_a_model,
    capitalised,
    estimator_name,
    number,
    predictor_name,
    region_title,
    signal_name,
)
from segrely.schemas.conditions import CLEAN, CORRUPTION_KINDS, MISSING_CHANNEL, Condition
from segrely.schemas.results.metrics import JUDGED_SIGNALS

_RISE_CAPTION = (
    "The rise of each signal over all regions, with 95% intervals. The answers judge the solid "
    "lines, which are the submitted mask's and need no reference. The dotted ones are the paper's "
    "signals, in and around the reference too."
)
# More labels of levels than these are turned upright, or they would overlap.
_MOST_LEVEL_TICKS = 5
_REVIEW_PANELS = {
    "capture": "Errors captured",
    "err": "Reduction of the error rate (ERR)",
    "risk": "Error rate of the rest (risk)",
}


def region_panels(
    view: ResultsView, y_label: str, height: float = 3.6
) -> tuple[Figure, dict[str, Axes]]:
    """A new figure, and its panel for each region that is shown in detail."""
    titles = [region_title(region, view.task) for region in view.regions]
    figure, all_axes = panels(titles, y_label, height=height)
    return figure, dict(zip(view.regions, all_axes, strict=True))


def reliability_diagrams(view: ResultsView, bins: pd.DataFrame, opening: str) -> Drawn:
    """Accuracy against confidence, by region. The caption starts with `opening`."""
    figure, by_region = region_panels(view, "share of voxels that are right")
    for region, axes in by_region.items():
        axes.plot([0.5, 1], [0.5, 1], "--", color="0.5", linewidth=1, label="perfect calibration")
        for predictor in view.predictors:
            points = rows_where(bins, predictor=predictor, region=region)
            colour, marker = style(predictor)
            label = f"{predictor_name(predictor)}, ECE {number(points['ece'].max(), 3)}"
            axes.plot(points["confidence"], points["accuracy"], marker + "-", c=colour, label=label)
        axes.set_xlabel("confidence")
        axes.legend(frameon=False, fontsize=8.5, loc="upper left")
    return f"{opening} Below the dashed line, the model is surer than it is right.", bins, figure


def dice_by_severity(view: ResultsView, caption: str) -> Drawn | None:
    """Each predictor's Dice as corruptions grow: that of clean scans plus the paired change."""
    if not view.corruptions:
        return None
    starts = {(p, "dice"): view.score(ALL_REGIONS, "dice", p)["mean"] for p in view.predictors}
    data = _lines(view, CHANGE, starts)
    return caption, data, severity_figure(view.study.conditions, data, "mean Dice")


def signal_rise(view: ResultsView) -> Drawn | None:
    """Each signal's rise over clean scans as corruptions grow."""
    if not (view.corruptions and view.signals):
        return None
    data = _lines(view, RISE, dict.fromkeys([*view.judged_signals, *view.signals], 0.0))
    figure = severity_figure(view.study.conditions, data, "rise over clean scans, %")
    for axes in figure.axes:
        axes.axhline(0, color="0.5", linewidth=1, zorder=1)
    return _RISE_CAPTION, data, figure


def _lines(view: ResultsView, kind: str, starts: Mapping[tuple[str, str], float]) -> pd.DataFrame:
    """`starts` are the values on clean scans, by predictor and metric."""
    rows = []
    for (predictor, metric), start in starts.items():
        rows.append([predictor, metric, CLEAN.name, start, np.nan, np.nan])
        for condition in view.corruptions:
            effect = with_interval(
                view.look_up(kind, predictor, condition, ALL_REGIONS, metric), kind
            )
            rows.append([predictor, metric, condition, *(start + each for each in effect)])
    return pd.DataFrame(rows, columns=["predictor", "metric", "condition", "value", "low", "high"])


def severity_figure(conditions: tuple[Condition, ...], data: pd.DataFrame, y_label: str) -> Figure:
    """A figure of the first draws: a panel per corruption, and a line per predictor and metric."""
    kinds = [kind for kind in CORRUPTION_KINDS if any(c.kind == kind for c in conditions)]
    kinds.sort(key=lambda kind: kind not in ("bias", "blur"))  # As in the paper.
    titles = [capitalised(CORRUPTION_KINDS[kind].title) for kind in kinds]
    figure, all_axes = panels(titles, y_label, share_y=MISSING_CHANNEL not in kinds)
    lines = data.set_index("condition").groupby(["predictor", "metric"], sort=False)
    for kind, axes in zip(kinds, all_axes, strict=True):
        steps = _by_severity(kind, conditions)
        for order, ((predictor, metric), line) in enumerate(lines):
            points = line.loc[[step.name for step in steps]]
            places = np.arange(len(steps)) + 0.08 * (order - (lines.ngroups - 1) / 2)
            colour, marker = style(predictor, metric)
            whose, is_papers = predictor_name(predictor, capital=True), metric in JUDGED_SIGNALS
            label = whose if metric == "dice" else signal_name(predictor, metric)
            joint = "" if kind == MISSING_CHANNEL else ":" if is_papers else "-"
            label = f"Paper's: {label.lower()}" if is_papers else label
            look: dict[str, Any] = {"color": colour, "alpha": 0.6 if is_papers else 1}
            face = "white" if is_papers else colour
            axes.plot(places, points["value"], marker + joint, mfc=face, label=label, **look)
            axes.vlines(places, points["low"], points["high"], linewidth=1, **look)
        ticks = [step.name if step == CLEAN else step.level_name for step in steps]
        axes.set_xticks(range(len(steps)), ticks, rotation=90 * (len(steps) > _MOST_LEVEL_TICKS))
        axes.set_xlabel(CORRUPTION_KINDS[kind].level_label)
    # A missing scan would flatten all other kinds, so it alone has its own scale.
    graded = [axes for kind, axes in zip(kinds, all_axes, strict=True) if kind != MISSING_CHANNEL]
    ends = [end for axes in graded for end in axes.get_ylim()]
    for axes in graded:
        axes.set_ylim(min(ends), max(ends))
    legend_above(figure)
    return figure


def _by_severity(kind: str, conditions: tuple[Condition, ...]) -> list[Condition]:
    """The conditions along a kind's axis. Clean is level 0, except that it is a gamma of 1."""
    steps = [c for c in conditions if (c.kind == kind and c.draw == 1) or c == CLEAN]
    return sorted(steps, key=lambda c: 1.0 if kind == "gamma" and c == CLEAN else c.severity)


def correlations(view: ResultsView, rows: pd.DataFrame, ending: str) -> Drawn | None:
    """The correlation of Dice with each feature of the reference. The caption has that `ending`."""
    if rows.empty:
        return None
    figure, (axes,) = panels([""], "", height=2.4)
    places = np.arange(len(rows))[::-1]
    axes.axvline(0, color="0.5", linewidth=1)
    axes.hlines(places, rows["rho_low"], rows["rho_high"], color=BLUE)
    axes.plot(rows["rho"], places, "o", color=BLUE)
    axes.set_yticks(places, [view.task.worded(FEATURES[name][0]) for name in rows["feature"]])
    axes.set(xlim=(-1, 1), ylim=(-0.5, len(rows) - 0.5), xlabel="partial ρ with mean Dice")
    caption = (
        f"Partial rank correlations of the {as_a_model(view.primary)}'s mean Dice on clean "
        f"scans with features of the reference, {ending}"
    )
    return caption, rows, figure


def review_curves(view: ResultsView, curves: pd.DataFrame, ending: str) -> Drawn | None:
    """What review buys at each budget, as the mean of `curves`. The caption has that `ending`."""
    if curves.empty:
        return None
    measures = [name for name in _REVIEW_PANELS if name in curves]
    keys = ["predictor", "signal", "policy", "budget"]
    data = curves.groupby(keys, as_index=False)[measures].mean()

    def line(name: str, **chosen: str) -> list[pd.Series]:
        rows = rows_where(data, **chosen)
        return [100 * (1 - rows["budget"] if name == "risk" else rows["budget"]), 100 * rows[name]]

    figure, all_axes = panels([_REVIEW_PANELS[name] for name in measures], "%", share_y=False)
    for name, axes in zip(measures, all_axes, strict=True):
        for policy, dashes in ((ORACLE, "--"), (RANDOM, ":")):
            points = line(name, predictor=view.primary, signal="uncertainty", policy=policy)
            axes.plot(*points, dashes, color="0.45", label=policy.capitalize())
        for predictor, signal in view.signals:
            (colour, marker), label = style(predictor, signal), estimator_name(predictor, signal)
            points = line(name, predictor=predictor, signal=signal, policy=RAW)
            axes.plot(*points, marker + "-", c=colour, ms=4, label=label)
        axes.set_xlabel("voxels accepted (coverage), %" if name == "risk" else "voxels reviewed, %")
    legend_above(figure)
    return f"What review of single voxels buys on clean scans, as the mean {ending}", data, figure
