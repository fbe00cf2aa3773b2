"""A site's figures. Each is drawn from the data that its provenance file holds."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from segrely.metrics.decisions.deferral_statistics import EACH_CASE, RELEVANT, VOXEL
from segrely.metrics.decisions.failures import FEWEST_PATIENTS
from segrely.metrics.decisions.warning import SIGNAL_COLUMNS, sample_signals
from segrely.metrics.summaries.subgroups import SUBGROUPS_FILE
from segrely.report.common import figures as shared
from segrely.report.common import subgroups
from segrely.report.common.drawing import BLUE, ORANGE, Drawn, Plot, legend_above, panels, style
from segrely.report.common.view import SiteView, rows_where
from segrely.report.common.wording import (
    WARNING_NAMES,
    as_a_model,
    predictor_name,
    region_name,
    region_title,
)
from segrely.schemas.conditions import CLEAN

_VOLUME_BINS = 12
_MOST_POINTS = 3000
_SEVERITY_CAPTION = (
    "Dice over all regions, by severity: that of clean scans plus the paired change. Bars are "
    "95% intervals of the change."
)


def draw_figures(view: SiteView) -> Iterator[Plot]:
    """Those of `SITE_FIGURES` that the study and the predictions allow."""
    for name, (source, draw) in SITE_FIGURES.items():
        if drawn := draw(view):
            yield Plot(name, source, *drawn)


def _dice_distributions(view: SiteView) -> Drawn:
    cases = view.tables.cases
    data = cases.loc[cases["condition"] == CLEAN.name, ["case", "predictor", "region", "dice"]]
    figure, by_region = shared.region_panels(view, "Dice")
    for region, axes in by_region.items():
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
    return caption, data, figure


def _reliability(view: SiteView) -> Drawn | None:
    if (bins := view.tables.calibration).empty:
        return None
    pooled = view.tables.pooled_ece[["predictor", "condition", "region", "ece"]]
    data = rows_where(bins, condition=CLEAN.name).merge(pooled)
    opening = "Reliability on clean scans, with the pooled ECE."
    return shared.reliability_diagrams(view, data, opening)


def _dice_by_volume(view: SiteView) -> Drawn | None:
    if view.tables.failure_correlations.empty:
        return None
    # Where a task has an enhancing region, it is the last.
    region = view.regions[-1 if view.task.enhancing_role else 0]
    rows = rows_where(
        view.tables.cases, predictor=view.primary, condition=CLEAN.name, region=region
    )
    data = rows.loc[rows["reference_volume_mm3"] > 0, ["case", "reference_volume_mm3", "dice"]]
    if data.empty:
        return None
    figure, (axes,) = panels([region_title(region, view.task)], "Dice", height=3.0)
    volumes = data["reference_volume_mm3"] / (1000 / view.task.units.size_per_ml)
    axes.scatter(volumes, data["dice"], 16, BLUE, alpha=0.5)
    caption = (
        f"The {as_a_model(view.primary)}'s Dice for {region_name(region, view.task)} on clean "
        "scans, against the reference's volume."
    )
    if len(data) >= FEWEST_PATIENTS:
        bins = pd.qcut(volumes.rank(method="first"), min(_VOLUME_BINS, len(data) // 5))
        medians = [
            values.groupby(bins, observed=True).median() for values in (volumes, data["dice"])
        ]
        axes.plot(*medians, "s-", color=ORANGE)
        caption += " The line joins the medians of bins with equally many cases."
    axes.set(xscale="log", xlabel="volume in the reference, mL", ylim=(-0.03, 1.03))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("{x:g}" if volumes.max() < 10 * volumes.min() else "")
    return caption, data, figure


def _correlations(view: SiteView) -> Drawn | None:
    if (rows := rows_where(view.tables.failure_correlations, predictor=view.primary)).empty:
        return None
    ending = (
        "with 95% intervals. Each is controlled for the volumes that stand before it, and for "
        "that of the whole reference."
    )
    return shared.correlations(view, rows.dropna(subset="rho"), ending)


def _review(view: SiteView) -> Drawn | None:
    chosen = {"condition": CLEAN.name, "domain": RELEVANT, "unit": VOXEL, "scope": EACH_CASE}
    ending = (
        "of the regions. The grey lines are the bounds: a random choice, and one that knows the "
        "errors."
    )
    return shared.review_curves(view, rows_where(view.tables.deferral, **chosen), ending)


def _warning(view: SiteView) -> Drawn | None:
    if rows_where(view.tables.warning, predictor=view.primary).empty:
        return None
    samples = sample_signals(rows_where(view.tables.cases, predictor=view.primary))
    data = samples.sample(_MOST_POINTS, random_state=0) if len(samples) > _MOST_POINTS else samples
    signals = [name for name in SIGNAL_COLUMNS if data[name].notna().all()]
    figure, all_axes = panels([WARNING_NAMES[name] for name in signals], "mean Dice of the sample")
    is_clean = data["condition"] == CLEAN.name
    for name, axes in zip(signals, all_axes, strict=True):
        for label, chosen, colour, marker in (
            ("corrupted", ~is_clean, ORANGE, "x"),
            ("clean", is_clean, BLUE, "o"),
        ):
            if not (rows := data[chosen & np.isfinite(data[name])]).empty:
                axes.scatter(rows[name], rows["dice"], 14, colour, marker=marker, label=label, lw=1)
        limit = view.study.failed_below
        axes.axhline(limit, color="0.5", linewidth=1, linestyle="--", label="failed below")
        axes.set_xlabel("more suspect →")
        axes.locator_params(axis="x", nbins=5)
    legend_above(figure)
    caption = (
        f"The {as_a_model(view.primary)}'s mean Dice in each sample, against the signals that "
        "need no reference. A useful signal has the low points on the right. Samples with an "
        "empty mask rank first, and are not drawn."
    )
    if len(data) < len(samples):
        caption += f" Of {len(samples):,} samples, a random {len(data):,} are drawn."
    return caption, data.drop(columns="patient"), figure


# By name: the file that a figure's data come from, and what draws it.
SITE_FIGURES: dict[str, tuple[str, Callable[[SiteView], Drawn | None]]] = {
    "1-dice-distributions": ("cases.csv", _dice_distributions),
    "2-reliability-diagrams": ("calibration.csv", _reliability),
    "3-dice-by-severity": ("change.csv", lambda v: shared.dice_by_severity(v, _SEVERITY_CAPTION)),
    "4-signal-rise": ("rise.csv", shared.signal_rise),
    "5-dice-by-volume": ("cases.csv", _dice_by_volume),
    "6-partial-correlations": ("failure_correlations.csv", _correlations),
    "7-review": ("deferral.csv", _review),
    "8-warning": ("cases.csv", _warning),
    "subgroups": (SUBGROUPS_FILE, subgroups.forest),
}
