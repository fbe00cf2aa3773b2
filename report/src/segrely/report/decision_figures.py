"""The figures of failure analysis, deferral and the case-level warning."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from segrely.metrics.decisions.failures import FEATURES, FEWEST_PATIENTS
from segrely.metrics.decisions.review import EACH_CASE, ORACLE, RANDOM, RAW, RELEVANT, VOXEL
from segrely.metrics.decisions.warning import SIGNAL_COLUMNS, sample_signals
from segrely.report.drawing import BLUE, ORANGE, Plot, legend_above, panels, style
from segrely.report.view import View, rows_where
from segrely.report.wording import (
    WARNING_NAMES,
    estimator_name,
    predictor_name,
    region_name,
    region_title,
)
from segrely.schemas.conditions import CLEAN

FIGURE_NAMES = ("5-dice-by-volume", "6-partial-correlations", "7-review", "8-warning")
_VOLUME_BINS = 12
_MOST_POINTS = 3000
_REVIEW_PANELS = {
    "capture": "Errors captured",
    "err": "Reduction of the error rate (ERR)",
    "risk": "Error rate of the rest (risk)",
}


def draw_figures(view: View) -> Iterator[Plot]:
    """Those that the study and the predictions allow."""
    tables = view.tables
    if not tables.failure_correlations.empty:
        yield from _dice_by_volume(view)
        found = rows_where(tables.failure_correlations, predictor=view.headline).dropna(
            subset="rho"
        )
        if not found.empty:
            caption = (
                f"Partial rank correlations of the {predictor_name(view.headline)}'s mean Dice on "
                "clean scans with features of the reference, with 95% intervals. Each is "
                "controlled for the volumes that stand before it, and for that of the whole "
                "reference."
            )
            figure = correlation_figure(found)
            yield Plot(FIGURE_NAMES[1], caption, "failure_correlations.csv", found, figure)
    chosen = {"condition": CLEAN.name, "domain": RELEVANT, "unit": VOXEL, "scope": EACH_CASE}
    if not (curves := rows_where(tables.deferral, **chosen)).empty:
        keys = ["predictor", "signal", "policy", "budget"]
        data = curves.groupby(keys, as_index=False)[list(_REVIEW_PANELS)].mean()
        caption = (
            "What review of single voxels buys on clean scans, as the mean of the regions. "
            "The grey lines are the bounds: a random choice, and one that knows the errors."
        )
        figure = review_figure(data, view.signals, view.headline)
        yield Plot(FIGURE_NAMES[2], caption, "deferral.csv", data, figure)
    if not rows_where(tables.warning, predictor=view.headline).empty:
        yield _warning(view)


def correlation_figure(rows: pd.DataFrame) -> Figure:
    figure, (axes,) = panels([""], "", height=2.4)
    places = np.arange(len(rows))[::-1]
    axes.axvline(0, color="0.5", linewidth=1)
    axes.hlines(places, rows["rho_low"], rows["rho_high"], color=BLUE)
    axes.plot(rows["rho"], places, "o", color=BLUE)
    axes.set_yticks(places, [FEATURES[name][0] for name in rows["feature"]])
    axes.set(xlim=(-1, 1), ylim=(-0.5, len(rows) - 0.5), xlabel="partial ρ with mean Dice")
    return figure


def review_figure(data: pd.DataFrame, signals: list[tuple[str, str]], headline: str) -> Figure:
    measures = [name for name in _REVIEW_PANELS if name in data]
    figure, all_axes = panels([_REVIEW_PANELS[name] for name in measures], "%", share_y=False)
    for name, axes in zip(measures, all_axes, strict=True):
        is_risk = name == "risk"

        def line(name: str = name, is_risk: bool = is_risk, **chosen: str) -> list[pd.Series]:
            rows = rows_where(data, **chosen)
            return [100 * (1 - rows["budget"] if is_risk else rows["budget"]), 100 * rows[name]]

        for policy, dashes in ((ORACLE, "--"), (RANDOM, ":")):
            points = line(predictor=headline, signal="uncertainty", policy=policy)
            axes.plot(*points, dashes, color="0.45", label=policy.capitalize())
        for predictor, signal in signals:
            colour, marker = style(predictor, signal)
            points = line(predictor=predictor, signal=signal, policy=RAW)
            axes.plot(
                *points, marker + "-", c=colour, ms=4, label=estimator_name(predictor, signal)
            )
        axes.set_xlabel("voxels accepted (coverage), %" if is_risk else "voxels reviewed, %")
    legend_above(figure)
    return figure


def _dice_by_volume(view: View) -> Iterator[Plot]:
    region = view.regions[-1 if view.task.is_brats else 0]
    name = region_name(region, view.task)
    rows = rows_where(
        view.tables.cases, predictor=view.headline, condition=CLEAN.name, region=region
    )
    data = rows.loc[rows["reference_volume_mm3"] > 0, ["case", "reference_volume_mm3", "dice"]]
    if data.empty:
        return
    figure, (axes,) = panels([region_title(region, view.task)], "Dice", height=3.0)
    volume_ml = data["reference_volume_mm3"] / 1000
    axes.scatter(volume_ml, data["dice"], 16, BLUE, alpha=0.5)
    caption = (
        f"The {predictor_name(view.headline)}'s Dice for {name} on clean scans, against the "
        "reference's volume."
    )
    if len(data) >= FEWEST_PATIENTS:
        bins = pd.qcut(volume_ml.rank(method="first"), min(_VOLUME_BINS, len(data) // 5))
        medians = [
            values.groupby(bins, observed=True).median() for values in (volume_ml, data["dice"])
        ]
        axes.plot(*medians, "s-", color=ORANGE)
        caption += " The line joins the medians of bins with equally many cases."
    axes.set(xscale="log", xlabel="volume in the reference, mL", ylim=(-0.03, 1.03))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("{x:g}" if volume_ml.max() < 10 * volume_ml.min() else "")
    yield Plot(FIGURE_NAMES[0], caption, "cases.csv", data, figure)


def _warning(view: View) -> Plot:
    samples = sample_signals(rows_where(view.tables.cases, predictor=view.headline))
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
        limit = view.provenance.study.failed_below
        axes.axhline(limit, color="0.5", linewidth=1, linestyle="--", label="failed below")
        axes.set_xlabel("more suspect →")
        axes.locator_params(axis="x", nbins=5)
    legend_above(figure)
    caption = (
        f"The {predictor_name(view.headline)}'s mean Dice in each sample, against the signals that "
        "need no reference. A useful signal has the low points on the right. Samples with an "
        "empty mask rank first, and are not drawn."
    )
    if len(data) < len(samples):
        caption += f" Of {len(samples):,} samples, a random {len(data):,} are drawn."
    return Plot(FIGURE_NAMES[3], caption, "cases.csv", data.drop(columns="patient"), figure)
