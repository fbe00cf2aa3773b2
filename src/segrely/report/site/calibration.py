"""The page of `segrely calibrate`, which shows how the guarantees fare in the stress test."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from segrely.core.image.volume import Array
from segrely.metrics.recalibration.fitting import unlucky_coverage
from segrely.report.common import guarantees
from segrely.report.common.drawing import (
    BLUE,
    GREEN,
    ORANGE,
    PINK,
    RED,
    SKY,
    Plot,
    figure_files,
    legend_above,
    lighten,
)
from segrely.report.common.guarantees import BOUND_HEADER, BOUND_NAMES, NO_BOUND, Widths
from segrely.report.common.rendering import REPORT_FILE, Cell, Table, rendered_for
from segrely.report.common.view import Row
from segrely.report.common.wording import UNDEFINED, condition_in_words, number, places_apart
from segrely.schemas.conditions import CLEAN, parse_condition
from segrely.schemas.results.calibration import (
    BOUNDS,
    DICE,
    INNER,
    LOG_ODDS,
    OUTER,
    VOLUME,
    WIDEST_USEFUL,
    Calibration,
)

STRESS_FIGURE, STRESS = "9-guarantees-under-corruption", "stress"
STRESS_FILE = f"{STRESS}.csv"
_STYLES = (
    (BLUE, "o"),
    (RED, "s"),
    (GREEN, "^"),
    (PINK, "D"),
    (ORANGE, "v"),
    (SKY, "P"),
)
_TITLES = {
    OUTER: "Outer mask: mean share of the true region that it holds",
    INNER: "Inner mask: 1 − its wrong voxels, as a share of the prediction",
    VOLUME: "Volume: patients within the range",
    DICE: "Dice: patients at or above the floor",
}


def render_calibration(
    calibration: Calibration, widths: Widths, trials: pd.DataFrame
) -> dict[str, bytes]:
    """The page and its figure's files, by path. `trials` is the table of the stress test."""
    document, task = calibration.as_document(), calibration.fitted_task
    fitted = "about", "regions", "signals", "stability"
    about = {key: document[key] for key in document if key not in fitted}
    files, shown = figure_files([stress_plot(trials, calibration.alpha)], about, task)
    tables = [
        table(rows, condition_in_words(condition))
        for condition, rows in trials.groupby("condition", sort=False)
        if condition in calibration.conditions
        for table in (partial(_coverage_table, unit=calibration.unit), _probability_table)
    ]
    page = rendered_for(
        task,
        (),
        "calibration.html",
        calibration=calibration,
        guarantees=guarantees,
        widths=widths,
        tables=tables,
        lowest_coverage=lowest_coverage(trials, calibration.alpha),
        stress_file=STRESS_FILE,
        figure=next(iter(shown.values())),
        unlucky=_unluckiest(calibration),
    )
    return {REPORT_FILE: page, **files}


def _unluckiest(calibration: Calibration) -> tuple[float, int, str] | None:
    """The lowest `unlucky_coverage` of any range or floor, with its patients and its region."""
    return min(
        (
            (unlucky_coverage(fitted.patients, calibration.alpha), fitted.patients, region)
            for region, own in calibration.regions.items()
            for fitted in (own.volume, own.dice)
            if fitted.value is not None
        ),
        default=None,
    )


def _is_useless(stress: pd.DataFrame, name: str) -> pd.Series:
    """Where most patients had no bound, or one so wide that its coverage means nothing."""
    width, has_maps = stress[f"{name}_width"], stress["ece_before"].notna()
    is_too_wide = {
        OUTER: has_maps & (width > WIDEST_USEFUL),
        INNER: has_maps & (width == 0),
        DICE: width == 0,
    }
    return (stress[f"{name}_unbounded"] > 0.5) | is_too_wide.get(name, False)


def _with_uselessness(stress: pd.DataFrame) -> pd.DataFrame:
    return stress.assign(**{f"{name}_useless": _is_useless(stress, name) for name in BOUNDS})


def stress_plot(stress: pd.DataFrame, alpha: float) -> Plot:
    """The figure of each bound's coverage under each condition."""
    conditions = list(dict.fromkeys(stress["condition"]))
    kinds = pd.factorize(pd.Series([parse_condition(name).kind for name in conditions]))[0]
    places = np.arange(len(conditions)) + 0.6 * kinds
    has_maps, lines = stress["ece_before"].notna().any(), _lines(stress, conditions, alpha)
    figure = Figure(figsize=(10, 1.6 + 1.75 * (len(BOUNDS) + has_maps)), layout="constrained")
    all_axes = figure.subplots(len(BOUNDS) + has_maps, sharex=True)
    for order, (label, line) in enumerate(lines.items()):
        shifted = places + 0.08 * (order - (len(lines) - 1) / 2)
        for name, axes in zip(BOUNDS, all_axes, strict=False):
            coverage, is_empty = 100 * line[f"{name}_coverage"], line[f"{name}_useless"]
            _draw(axes, shifted, kinds, coverage.mask(is_empty), order, label=label)
            if is_empty.any():
                style = {"color": _STYLES[order][0], "label": f"{label}: {NO_BOUND}"}
                axes.plot(shifted[is_empty], coverage[is_empty], "x", **style)
        if has_maps:
            _draw(all_axes[-1], shifted, kinds, line["ece_after"], order)
            _draw(all_axes[-1], shifted, kinds, line["ece_before"], order, ls=":", mfc="white")
    titles = [*_TITLES.values(), "ECE: before (open) and after (filled) the temperature"]
    for axes, title, unit in zip(all_axes, titles, [*"%" * len(BOUNDS), "ECE"], strict=False):
        axes.set_title(title, fontsize=10.5, loc="left")
        axes.set_ylabel(unit)
        lighten(axes)
    for axes in all_axes[: len(BOUNDS)]:
        axes.axhline(100 * (1 - alpha), color="0.3", ls="--", lw=1, label="promised", zorder=1)
    if has_maps:
        all_axes[-1].set_ylim(bottom=0)
    all_axes[-1].set_xticks(places, conditions, rotation=45, ha="right", rotation_mode="anchor")
    legend_above(figure)
    caption = (
        "The submitted masks. Each patient is left out in turn, and tried with a calibration on "
        "the others. Below the dashed line, the promise is not kept."
    ) + bool(has_maps) * (
        " ECE is that of the predicted mask and two voxels around it, with each patient weighing "
        "the same."
    )
    return Plot(STRESS_FIGURE, STRESS_FILE, caption, stress, figure)


def _lines(
    stress: pd.DataFrame, conditions: Sequence[str], alpha: float
) -> dict[str, pd.DataFrame]:
    """The figure's lines: one for each region, or where they are many, their mean and worst."""
    if stress["region"].nunique() <= len(_STYLES):
        # A legend would drop a label that starts with an underscore.
        by_region = _with_uselessness(stress).set_index("condition").groupby("region", sort=False)
        return {f" {region}": line for region, line in by_region}
    numbers = stress.drop(columns="region")
    for name in BOUNDS:
        numbers[f"{name}_coverage"] = _bounded(stress, name, alpha)
    by_condition = numbers.groupby("condition")
    worst = by_condition.min().assign(**by_condition[["ece_before", "ece_after"]].max())
    lines = {"mean of the regions": by_condition.mean(), "worst region": worst}
    useless = {f"{name}_useless": False for name in BOUNDS}
    return {label: line.loc[conditions].assign(**useless) for label, line in lines.items()}


def _draw(
    axes: Axes, places: Array, kinds: Array, values: pd.Series, order: int, **style: Any
) -> None:
    """Draw a line that joins only the levels of one kind."""
    breaks, (colour, marker) = np.flatnonzero(np.diff(kinds)) + 1, _STYLES[order]
    x, y = (np.insert(np.asarray(each, float), breaks, np.nan) for each in (places, values))
    axes.plot(x, y, color=colour, marker=marker, markersize=5, linewidth=1.2, **style)


def _bounded(stress: pd.DataFrame, name: str, alpha: float) -> pd.Series:
    """A bound's coverage. A useless one earns no credit, but a promise it breaks still counts."""
    coverage = stress[f"{name}_coverage"]
    return coverage.mask(_is_useless(stress, name) & (coverage >= 1 - alpha))


def lowest_coverage(stress: pd.DataFrame, alpha: float) -> str:
    """The sentence that tells the lowest coverage under any corruption."""
    corrupted = stress[stress["condition"] != CLEAN.name]
    if corrupted.empty:
        return "These results hold no corruption, so they cannot show how far the guarantees fall."
    coverage = (
        pd.DataFrame({name: _bounded(corrupted, name, alpha) for name in BOUNDS}).stack().dropna()
    )
    if coverage.empty:
        return f"With a patient left out there is {NO_BOUND}, so there is no coverage to test."
    row, name = coverage.idxmin()
    least = 100 * coverage.min()
    lowest = number(least, places_apart([least], [100 * (1 - alpha)], 1), unit="%")
    return (
        f"Where {100 * (1 - alpha):g}% is promised, the lowest coverage under a corruption is "
        f"{lowest}: that of the {BOUND_NAMES[name]} of "
        f"{corrupted['region'][row]}, under {condition_in_words(corrupted['condition'][row])}. "
        "The lowest of many figures is partly chance."
    )


def _coverage_table(stress: pd.DataFrame, scans: str, unit: str) -> Table:
    def cell(row: Row, name: str) -> Cell:
        if not row[f"{name}_patients"]:
            return [UNDEFINED]
        width, unbounded = row[f"{name}_width"], row[f"{name}_unbounded"]
        small_print = [] if unbounded > 0.5 else [_width(name, width, unit)]
        if row[f"{name}_useless"]:
            return [NO_BOUND, *small_print]
        small_print += [f"{NO_BOUND} for {_percent(unbounded)}"] if unbounded else []
        return [_percent(row[f"{name}_coverage"]), *small_print]

    rows = [
        [[row["region"]], *(cell(row, name) for name in BOUNDS)]
        for row in _with_uselessness(stress).to_dict("records")
    ]
    return Table(f"Coverage and median width: {scans}", ["", *BOUND_HEADER], rows)


def _width(name: str, width: float, unit: str) -> str:
    if name == VOLUME:
        return f"×/÷ {width:.3g}"
    if name == DICE:
        return f"floor {number(width, 2)}"
    return (
        f"{number(width, 2)} × the prediction" if unit == LOG_ODDS else f"margin {width:g} {unit}"
    )


def _probability_table(stress: pd.DataFrame, scans: str) -> Table:
    names = {"ece": "ECE", "patient_ece": "A patient's own ECE", "log_loss": "Log loss"}
    rows = [
        [
            [row["region"]],
            *([" → ".join(number(row[f"{n}_{w}"], 3) for w in ("before", "after"))] for n in names),
        ]
        for row in stress.to_dict("records")
        if not math.isnan(row["ece_before"])
    ]
    return Table(f"Before and after the temperature: {scans}", ["", *names.values()], rows)


def _percent(share: float) -> str:
    return number(100 * share, 1, unit="%")
