"""A federation's figures: forest plots, the heat map, and the paper's, from pooled aggregates."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import product

import numpy as np
import pandas as pd
from anyascii import anyascii
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from matplotlib.transforms import IdentityTransform

from segrely.core.image.volume import Array
from segrely.metrics.decisions.deferral_statistics import (
    EACH_CASE,
    NO_SIGNAL,
    ORACLE,
    RANDOM,
    RAW,
    RELEVANT,
    VOXEL,
)
from segrely.metrics.summaries.subgroups import SUBGROUPS_FILE
from segrely.report.common import figures as shared
from segrely.report.common import subgroups
from segrely.report.common.drawing import BLUE, RED, Drawn, Plot, legend_above, style
from segrely.report.common.limits_figure import limits_figure
from segrely.report.common.view import PooledView, Row, cell_at, rows_where
from segrely.report.common.wording import METRIC_STYLES, as_a_model, predictor_name
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results.metrics import HISTOGRAM_EDGES, JUDGED_SIGNALS
from segrely.schemas.results.sections import LIMITS_FILE

# Of more sites than these two together, only so many of the worst and the best are drawn.
WORST_SITES, BEST_SITES = 25, 5
_MOST_LETTERS = 36
_ALL_CASES, _TYPICAL_SITE, _NEW_SITE = "All cases", "A typical site", "A new site"
_SUMMARIES = {
    _ALL_CASES: "the mean of all cases",
    _TYPICAL_SITE: "the random-effects mean",
    _NEW_SITE: "the range in which a new site is expected",
}
_HEAT_PANELS = {
    "dice_change": ("Change in Dice", "{:+.2f}"),
    **{
        f"{near}_rise": (f"Rise in {name}\nnear the prediction, %", "{:+.0f}")
        for name, near in JUDGED_SIGNALS.items()
    },
}
_SEVERITY_CAPTION = (
    "Dice over all cases and regions, by severity. Bars are 95% intervals of the paired change."
)


def draw_figure(view: PooledView, prefix: str, name: str) -> list[Plot]:
    """One of `POOLED_FIGURES`, if the results allow it. Its file's name starts with `prefix`."""
    source, draw = POOLED_FIGURES[name]
    drawn = view.has(view.primary, "dice") and draw(view)
    return [Plot(prefix + name, source, *drawn)] if drawn else []


def _shown_sites(order: pd.Series) -> tuple[list[str], str]:
    """The sites to draw, and a note if those are not all. In `order`, less is worse."""
    sites = list(order.dropna().sort_values(kind="stable").index)
    if len(sites) <= WORST_SITES + BEST_SITES:
        return sites, ""
    note = f" Of {len(sites)} sites, the {WORST_SITES} worst and the {BEST_SITES} best are drawn."
    return sites[:WORST_SITES] + sites[-BEST_SITES:], note


def _labels(sites: Sequence[str]) -> tuple[list[str], str]:
    """Each site's label, and a note that spells out those that were cut.

    These get a number, since long names may differ only in the part that is cut.
    """
    labels: list[str] = []
    notes: list[str] = []
    for site in sites:
        if not _fits(label := " ".join(site.split())):
            mark = f"[{len(notes) + 1}]"
            notes.append(f" Site {mark} is {label}.")
            cuts = [f"{mark} {label[:n]}…{label[-n:]}" for n in range(_MOST_LETTERS // 2, 0, -1)]
            label = next(filter(_fits, cuts), mark)
        labels.append(label.replace("$", r"\$"))
    return labels, "".join(notes)


def _fits(label: str) -> bool:
    """A sign of Chinese is as wide as several letters, and without a font is spelled in them."""
    return max(len(label), len(anyascii(label))) <= _MOST_LETTERS


def _summaries(cell: Row) -> dict[str, tuple[float, float, float]]:
    """The estimates and intervals below a forest's sites, by label, where there are enough."""
    random = cell_at(cell, "random_effects")
    found = {
        _ALL_CASES: (cell["mean"], cell["usual_low"], cell["usual_high"]),
        _TYPICAL_SITE: (random["mean"], random["low"], random["high"]),
        _NEW_SITE: (np.nan, random["prediction_low"], random["prediction_high"]),
    }
    return {label: own for label, own in found.items() if not np.isnan(own).all()}


def _forest(view: PooledView, metric: str) -> Drawn | None:
    data = rows_where(view.by_site, condition=CLEAN.name, metric=metric)
    data = data[data["region"].isin(view.regions)].dropna(subset="mean")
    if data.empty:
        return None
    sites, note = _shown_sites(
        data.groupby("site")["mean"].mean() * (1 if metric == "dice" else -1)
    )
    summaries = {region: _summaries(view.score(region, metric)) for region in view.regions}
    below = [label for label in _SUMMARIES if any(label in own for own in summaries.values())]
    figure, by_region = shared.region_panels(view, "", 1.7 + 0.21 * (len(sites) + len(below)))
    places = len(sites) + 0.5 - np.arange(len(sites))
    for region, axes in by_region.items():
        rows = rows_where(data, region=region).set_index("site").reindex(sites)
        axes.hlines(places, rows["mean_low"], rows["mean_high"], color=BLUE, linewidth=0.7)
        axes.hlines(places, rows["usual_low"], rows["usual_high"], color=BLUE, linewidth=2.5)
        axes.plot(rows["mean"], places, "s", color=BLUE, markersize=4)
        cell = view.score(region, metric)
        axes.hlines(0, cell["mean_low"], cell["mean_high"], color=RED, linewidth=0.7)
        for label, (mean, *ends) in summaries[region].items():
            axes.plot(np.clip(ends, 0, 1), [-below.index(label)] * 2, color=RED, linewidth=2)
            axes.plot(mean, -below.index(label), "D", color=RED)
        axes.axvline(cell["mean"], color="0.6", linewidth=1, zorder=1)
        axes.set(xlabel=METRIC_STYLES[metric][0], ylim=(0.3 - len(below), places[0] + 0.7))
        axes.locator_params(axis="x", nbins=5)
    sizes, (names, spelled) = data.groupby("site")["n"].max(), _labels(sites)
    labels = [f"{name}, n = {sizes[site]}" for name, site in zip(names, sites, strict=True)]
    figure.axes[0].set_yticks([*places, *-np.arange(len(below))], labels + below, fontsize=9)
    caption = (
        f"The {as_a_model(view.primary)}'s {METRIC_STYLES[metric][0].rstrip(' ↑↓')} on clean "
        "scans at each site. Thick lines are the usual 95% intervals, and thin ones the bounded. "
        f"Below the sites: {'; '.join(_SUMMARIES[label] for label in below)}."
    ) + (_NEW_SITE not in below) * " What to expect at a new site can be told from three sites on."
    return caption + note + spelled, data, figure


def _heat_map(view: PooledView) -> Drawn | None:
    data = view.by_site[view.by_site["metric"].isin(_HEAT_PANELS)].dropna(subset="mean")
    if rows_where(data, metric="dice_change").empty:
        return None
    sites, note = _shown_sites(rows_where(data, metric="dice_change").groupby("site")["mean"].min())
    metrics = [metric for metric in _HEAT_PANELS if metric in set(data["metric"])]
    labels, spelled = _labels(sites)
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
        figure.colorbar(image, ax=axes, aspect=12).ax.tick_params(labelsize=8)
        if len(view.corruptions) <= 16:
            _write_values(axes, values, pattern, light_from=0.6 * limit)
        axes.set_title(title, fontsize=11)
        axes.set_xticks(
            range(len(view.corruptions)), view.corruptions, rotation=35, ha="right", size=9
        )
        axes.set_yticks(range(len(sites)), labels, fontsize=9)
    caption = (
        "Each site under each corruption, against its own clean scans, for the "
        f"{predictor_name(view.primary)} over all regions. These are estimates, and a small "
        "site's may be chance. The sites stand in the order of their largest fall."
    )
    return caption + note + spelled, data, figure


def _write_values(axes: Axes, values: Array, pattern: str, *, light_from: float) -> None:
    """Write in each cell, as one collection of outlines: a thousand texts would take seconds."""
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
    """The outline of a text around its middle, in points."""
    outline = TextPath((0, 0), text, size=8)
    return Path(outline.vertices - (outline.vertices[:, 0].max() / 2, 2.9), outline.codes)


def _distributions(view: PooledView) -> Drawn | None:
    edges, rows = np.array(HISTOGRAM_EDGES["dice"]), []
    figure, by_region = shared.region_panels(view, "cases up to this Dice, %", 3.2)
    for region, axes in by_region.items():
        for predictor in view.predictors:
            if counts := view.score(region, "dice", predictor).get("histogram"):
                (colour, marker), label = style(predictor), predictor_name(predictor, capital=True)
                shares = 100 * np.cumsum([0, *counts]) / sum(counts)
                axes.plot(edges, shares, marker + "-", c=colour, ms=4, label=label)
                rows += [
                    {"predictor": predictor, "region": region, "up_to": edge, "cases": count}
                    for edge, count in zip(edges[1:], counts, strict=True)
                ]
        axes.set_xlabel("Dice")
    if not rows:
        return None
    legend_above(figure)
    caption = "The distribution of Dice on clean scans, from the sites' histograms."
    return caption, pd.DataFrame(rows), figure


def _reliability(view: PooledView) -> Drawn | None:
    rows = []
    for predictor, region in product(view.predictors, view.regions):
        cell = view.pooled_ece(predictor, region)
        totals = (cell.get(name, ()) for name in ("voxels", "confidence", "correct"))
        rows += [
            {"predictor": predictor, "region": region, "ece": cell["ece"], "voxels": voxels}
            | {"confidence": confidence / voxels, "accuracy": correct / voxels}
            for voxels, confidence, correct in zip(*totals, strict=True)
            if voxels
        ]
    opening = "Reliability on clean scans over all sites' voxels."
    return shared.reliability_diagrams(view, pd.DataFrame(rows), opening) if rows else None


def _correlations(view: PooledView) -> Drawn | None:
    cells = view.cell("failure_correlations", view.primary)
    fields = ("n", "rho", "rho_low", "rho_high")
    rows = [
        {"feature": name} | {f: cell[f] for f in fields}
        for name, cell in cells.items()
        if cell["n"]
    ]
    ending = "within the sites that have enough patients."
    return shared.correlations(view, pd.DataFrame(rows), ending)


def _review(view: PooledView) -> Drawn | None:
    lines = [(predictor, RAW, signal) for predictor, signal in view.signals]
    lines += [(view.primary, policy, NO_SIGNAL) for policy in (RANDOM, ORACLE)]
    rows = []
    for (predictor, policy, signal), region in product(lines, view.task.regions):
        place = predictor, CLEAN.name, region, RELEVANT, EACH_CASE, VOXEL, policy, signal
        cell, drawn_as = view.cell("deferral", *place), signal.replace(NO_SIGNAL, "uncertainty")
        points = zip(view.study.budgets, cell.get("capture", ()), cell.get("err", ()), strict=False)
        rows += [(predictor, policy, drawn_as, *point) for point in points]
    curves = pd.DataFrame(
        rows, columns=["predictor", "policy", "signal", "budget", "capture", "err"]
    )
    return shared.review_curves(view, curves, "over cases and the regions.")


# By name: the file that a figure's data come from, and what draws it.
POOLED_FIGURES: dict[str, tuple[str, Callable[[PooledView], Drawn | None]]] = {
    "a-forest-dice": ("sites.csv", partial(_forest, metric="dice")),
    "b-forest-ece": ("sites.csv", partial(_forest, metric="ece")),
    "c-sites-by-condition": ("sites.csv", _heat_map),
    "d-dice-distributions": ("pooled.yaml", _distributions),
    "e-reliability-diagrams": ("pooled.yaml", _reliability),
    "f-dice-by-severity": ("pooled.yaml", lambda v: shared.dice_by_severity(v, _SEVERITY_CAPTION)),
    "g-signal-rise": ("pooled.yaml", shared.signal_rise),
    "h-partial-correlations": ("pooled.yaml", _correlations),
    "i-review": ("pooled.yaml", _review),
    "limits-breaking-points": (LIMITS_FILE, lambda view: limits_figure(view.verdicts)),
    "s-subgroups": (SUBGROUPS_FILE, subgroups.forest),
}
