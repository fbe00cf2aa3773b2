"""A federation's figures: forest plots, the heat map, and the paper's, from pooled aggregates."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from matplotlib.transforms import IdentityTransform

from segrely.core.image.volume import Array
from segrely.metrics.decisions.evidence import NO_SIGNAL
from segrely.metrics.decisions.review import EACH_CASE, ORACLE, RANDOM, RAW, RELEVANT, VOXEL
from segrely.metrics.summaries.describe import ALL_REGIONS
from segrely.report.decision_figures import correlation_figure, review_figure
from segrely.report.drawing import BLUE, RED, Plot, legend_above, panels, style
from segrely.report.figures import RISE_CAPTION, reliability_figure, severity_figure
from segrely.report.pooled.view import ModelView, cell_at
from segrely.report.view import rows_where
from segrely.report.wording import METRIC_STYLES, predictor_name, region_title
from segrely.schemas.conditions import CLEAN
from segrely.schemas.metrics import HISTOGRAM_EDGES, JUDGED_SIGNALS

# Of more sites than these two together, only so many of the worst and the best are drawn.
WORST_SITES, BEST_SITES = 25, 5
_HEAT_PANELS = {
    "dice_change": ("Change in Dice", "{:+.2f}"),
    **{
        f"{near}_rise": (f"Rise in {name}\nnear the prediction, %", "{:+.0f}")
        for name, near in JUDGED_SIGNALS.items()
    },
}
_SOURCE = "pooled.yaml"


Made = tuple[str, pd.DataFrame, Figure] | None


def draw_figure(view: ModelView, prefix: str, name: str) -> list[Plot]:
    """One of `FIGURES`, if the results allow it. Its file's name starts with `prefix`."""
    if not (made := view.has_scores and FIGURES[name](view)):
        return []
    return [Plot(prefix + name, made[0], "sites.csv" if name < "d" else _SOURCE, *made[1:])]


def _shown_sites(order: pd.Series) -> tuple[list[str], str]:
    """`order` has a value for each site, where less is worse."""
    sites = list(order.dropna().sort_values(kind="stable").index)
    if len(sites) <= WORST_SITES + BEST_SITES:
        return sites, ""
    note = f" Of {len(sites)} sites, the {WORST_SITES} worst and the {BEST_SITES} best are drawn."
    return sites[:WORST_SITES] + sites[-BEST_SITES:], note


def _label(site: str) -> str:
    return (site if len(site) <= 28 else f"…{site[-27:]}").replace("$", r"\$")


def _forest(view: ModelView, metric: str) -> Made:
    data = rows_where(view.by_site, condition=CLEAN.name, metric=metric)
    data = data[data["region"].isin(view.regions)].dropna(subset="mean")
    if data.empty:
        return None
    sites, note = _shown_sites(
        data.groupby("site")["mean"].mean() * (1 if metric == "dice" else -1)
    )
    figure, all_axes = panels(
        [region_title(r, view.task) for r in view.regions], "", height=1.7 + 0.21 * (len(sites) + 3)
    )
    places = len(sites) + 2.5 - np.arange(len(sites))
    for region, axes in zip(view.regions, all_axes, strict=True):
        rows = rows_where(data, region=region).set_index("site").reindex(sites)
        axes.hlines(places, rows["mean_low"], rows["mean_high"], color=BLUE, linewidth=0.7)
        axes.hlines(places, rows["usual_low"], rows["usual_high"], color=BLUE, linewidth=2.5)
        axes.plot(rows["mean"], places, "s", color=BLUE, markersize=4)
        cell = view.cell("scores", view.headline, CLEAN.name, region, metric)
        random = cell_at(cell, "random_effects")
        summaries = [
            (cell["mean"], cell["usual_low"], cell["usual_high"]),
            (random["mean"], random["low"], random["high"]),
            (np.nan, random["prediction_low"], random["prediction_high"]),
        ]
        axes.hlines(2, cell["mean_low"], cell["mean_high"], color=RED, linewidth=0.7)
        for place, (mean, *ends) in zip((2, 1, 0), summaries, strict=True):
            axes.plot(np.clip(ends, 0, 1), [place] * 2, color=RED, linewidth=2)
            axes.plot(mean, place, "D", color=RED)
        axes.axvline(cell["mean"], color="0.6", linewidth=1, zorder=1)
        axes.set(xlabel=METRIC_STYLES[metric][0], ylim=(-0.7, places[0] + 0.7))
        axes.locator_params(axis="x", nbins=5)
    sizes = data.groupby("site")["n"].max()
    labels = [f"{_label(site)}, n = {sizes[site]}" for site in sites]
    all_axes[0].set_yticks(
        [*places, 2, 1, 0], [*labels, "All cases", "A typical site", "A new site"], fontsize=9
    )
    caption = (
        f"The {predictor_name(view.headline)}'s {METRIC_STYLES[metric][0].rstrip(' ↑↓')} on clean "
        "scans at each site. Thick lines are the usual 95% intervals, and thin ones the bounded. "
        "Below are the mean of all cases, the random-effects mean, and the range in which a new "
        "site is expected."
    )
    return caption + note, data, figure


def _heat_map(view: ModelView) -> Made:
    data = view.by_site[view.by_site["metric"].isin(_HEAT_PANELS)].dropna(subset="mean")
    if rows_where(data, metric="dice_change").empty:
        return None
    sites, note = _shown_sites(rows_where(data, metric="dice_change").groupby("site")["mean"].min())
    metrics = [metric for metric in _HEAT_PANELS if metric in set(data["metric"])]
    is_wide = len(view.corruptions) > 5
    height = (1.5 + 0.24 * len(sites)) * (len(metrics) if is_wide else 1)
    figure = Figure(figsize=(10, height), layout="constrained")
    shape = (len(metrics), 1) if is_wide else (1, len(metrics))
    for metric, axes in zip(
        metrics, figure.subplots(*shape, sharey=True, squeeze=False).flat, strict=True
    ):
        grid = rows_where(data, metric=metric).pivot(
            index="site", columns="condition", values="mean"
        )
        values = grid.reindex(index=sites, columns=view.corruptions).to_numpy(float)
        title, pattern = _HEAT_PANELS[metric]
        is_dice = metric == "dice_change"
        limit = max(np.abs(np.nan_to_num(values)).max(), 0.05 if is_dice else 20)
        image = axes.imshow(
            values, "RdBu" if is_dice else "PRGn", vmin=-limit, vmax=limit, aspect="auto"
        )
        if len(view.corruptions) > 16:
            figure.colorbar(image, ax=axes)
        else:
            _write_values(axes, values, pattern, light_from=0.6 * limit)
        axes.set_title(title, fontsize=11)
        axes.set_xticks(
            range(len(view.corruptions)), view.corruptions, rotation=35, ha="right", size=9
        )
        axes.set_yticks(range(len(sites)), map(_label, sites), fontsize=9)
    caption = (
        "Each site under each corruption, against its own clean scans, for the "
        f"{predictor_name(view.headline)} over all regions. These are estimates, and a small "
        "site's may be chance. The sites stand in the order of their largest fall."
    )
    return caption + note, data, figure


def _write_values(axes: Axes, values: Array, pattern: str, *, light_from: float) -> None:
    """As one collection of outlines, since a thousand texts would take seconds to draw."""
    rows, columns = np.nonzero(~np.isnan(values))
    shown = values[rows, columns]
    numbers = PathCollection(
        [_centred_outline(pattern.format(value).replace("-", "−")) for value in shown],
        sizes=[1],
        offsets=np.column_stack([columns, rows]),
        offset_transform=axes.transData,
        transform=IdentityTransform(),
        facecolors=["white" if abs(value) > light_from else "black" for value in shown],
        linewidths=0,
    )
    axes.add_collection(numbers, autolim=False)


@cache
def _centred_outline(text: str) -> Path:
    """In points."""
    outline = TextPath((0, 0), text, size=8)
    return Path(outline.vertices - (outline.vertices[:, 0].max() / 2, 2.9), outline.codes)


def _distributions(view: ModelView) -> Made:
    edges, rows = np.array(HISTOGRAM_EDGES["dice"]), []
    figure, all_axes = panels(
        [region_title(r, view.task) for r in view.regions], "cases up to this Dice, %", height=3.2
    )
    for region, axes in zip(view.regions, all_axes, strict=True):
        for predictor in view.predictors:
            if counts := view.cell("scores", predictor, CLEAN.name, region, "dice").get(
                "histogram"
            ):
                colour, marker = style(predictor)
                shares = 100 * np.cumsum([0, *counts]) / sum(counts)
                axes.plot(
                    edges,
                    shares,
                    marker + "-",
                    c=colour,
                    ms=4,
                    label=predictor_name(predictor, capital=True),
                )
                rows += [
                    {"predictor": predictor, "region": region, "up_to": edge, "cases": count}
                    for edge, count in zip(edges[1:], counts, strict=True)
                ]
        axes.set_xlabel("Dice")
    legend_above(figure)
    return (
        "The distribution of Dice on clean scans, from the sites' histograms.",
        pd.DataFrame(rows),
        figure,
    )


def _reliability(view: ModelView) -> Made:
    rows = []
    for predictor in view.predictors:
        for region in view.regions:
            cell = view.cell("pooled_ece", predictor, CLEAN.name, region)
            bins = zip(
                *(cell.get(name, ()) for name in ("voxels", "confidence", "correct")), strict=True
            )
            rows += [
                {"predictor": predictor, "region": region, "ece": cell["ece"], "voxels": voxels}
                | {"confidence": confidence / voxels, "accuracy": correct / voxels}
                for voxels, confidence, correct in bins
                if voxels
            ]
    if not rows:
        return None
    caption = (
        "Reliability on clean scans over all sites' voxels. Below the dashed line, the model is "
        "surer than it is right."
    )
    return (
        caption,
        pd.DataFrame(rows),
        reliability_figure(pd.DataFrame(rows), view.predictors, view.regions, view.task),
    )


def _lines(
    view: ModelView, section: str, field: str, starts: dict[tuple[str, str], float]
) -> pd.DataFrame:
    rows = []
    for (predictor, metric), start in starts.items():
        rows.append([predictor, metric, CLEAN.name, start, np.nan, np.nan])
        for condition in view.corruptions:
            cell = view.cell(section, predictor, condition, ALL_REGIONS, metric)
            values = (start + cell[field + end] for end in ("", "_low", "_high"))
            rows.append([predictor, metric, condition, *values])
    return pd.DataFrame(rows, columns=["predictor", "metric", "condition", "value", "low", "high"])


def _severity(view: ModelView) -> Made:
    if not view.corruptions:
        return None
    starts = {
        (p, "dice"): view.cell("scores_all_regions", p, CLEAN.name, "dice")["mean"]
        for p in view.predictors
    }
    data = _lines(view, "change", "mean", starts)
    caption = (
        "Dice over all cases and regions, by severity. Bars are 95% intervals of the paired change."
    )
    return caption, data, severity_figure(view.study.conditions, data, "mean Dice")


def _rise(view: ModelView) -> Made:
    if not (view.corruptions and view.signals):
        return None
    data = _lines(
        view, "rise", "percent", dict.fromkeys([*view.judged_signals, *view.signals], 0.0)
    )
    figure = severity_figure(view.study.conditions, data, "rise over clean scans, %")
    for axes in figure.axes:
        axes.axhline(0, color="0.5", linewidth=1, zorder=1)
    return RISE_CAPTION, data, figure


def _correlations(view: ModelView) -> Made:
    cells = view.cell("failure_correlations", view.headline)
    fields = ("n", "rho", "rho_low", "rho_high")
    rows = [
        {"feature": name} | {f: cell[f] for f in fields}
        for name, cell in cells.items()
        if cell["n"]
    ]
    if not rows:
        return None
    caption = (
        f"Partial rank correlations of the {predictor_name(view.headline)}'s mean Dice on clean "
        "scans with features of the reference, within the sites that have enough patients."
    )
    return caption, pd.DataFrame(rows), correlation_figure(pd.DataFrame(rows))


def _review(view: ModelView) -> Made:
    lines = [(predictor, RAW, signal) for predictor, signal in view.signals]
    lines += [(view.headline, policy, NO_SIGNAL) for policy in (RANDOM, ORACLE)]
    rows = []
    for predictor, policy, signal in lines:
        named = {
            "predictor": predictor,
            "policy": policy,
            "signal": signal.replace(NO_SIGNAL, "uncertainty"),
        }
        for region in view.task.regions:
            cell = view.cell(
                "deferral",
                predictor,
                CLEAN.name,
                region,
                RELEVANT,
                EACH_CASE,
                VOXEL,
                policy,
                signal,
            )
            points = zip(
                view.study.budgets, cell.get("capture", ()), cell.get("err", ()), strict=False
            )
            rows += [
                named | {"budget": b, "capture": capture, "err": err} for b, capture, err in points
            ]
    if not rows:
        return None
    data = (
        pd.DataFrame(rows)
        .groupby(["predictor", "signal", "policy", "budget"], as_index=False)
        .mean()
    )
    caption = (
        "What review of single voxels buys on clean scans, as the mean over cases and the regions."
    )
    return caption, data, review_figure(data, view.signals, view.headline)


FIGURES: dict[str, Callable[[ModelView], Made]] = {
    "a-forest-dice": partial(_forest, metric="dice"),
    "b-forest-ece": partial(_forest, metric="ece"),
    "c-sites-by-condition": _heat_map,
    "d-dice-distributions": _distributions,
    "e-reliability-diagrams": _reliability,
    "f-dice-by-severity": _severity,
    "g-signal-rise": _rise,
    "h-partial-correlations": _correlations,
    "i-review": _review,
}
