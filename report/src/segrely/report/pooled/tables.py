"""A federation's tables."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from segrely.core.errors import listed
from segrely.metrics.decisions.warning import ALL_CONDITIONS, CORRUPTED, FAILED, SIGNAL_COLUMNS
from segrely.metrics.statistics.verdicts import NOTABLE_RISE_PERCENT, YES
from segrely.metrics.summaries.describe import ALL_REGIONS
from segrely.metrics.summaries.paired import PAIRED_METRICS
from segrely.report.findings import ANSWERS
from segrely.report.pooled.view import ModelView, cell_at
from segrely.report.tables import (
    Cell,
    Table,
    effect_cell,
    every_region,
    loss_as_change,
    with_regions_down,
)
from segrely.report.wording import (
    METRIC_STYLES,
    SIGNIFICANCE,
    UNDEFINED,
    WARNING_NAMES,
    counted,
    group_title,
    interval,
    mean_intervals,
    number,
    p_value,
    percent,
    places_apart,
    predictor_name,
    signal_name,
)
from segrely.schemas.conditions import CLEAN
from segrely.schemas.sections import RARE_REGIONS

_SCORES = (
    *("dice", "hd95_penalty", "hd95_capped", "hd95", "nsd_1", "nsd", "lesion_dice", "f1"),
    *("ece", "auroc", "aurc"),
)
MOST_SILENT_ROWS = 15


def overview_table(views: Sequence[ModelView]) -> Table:
    rows: list[list[Cell]] = []
    for view in views:
        dice, ece = (
            view.cell("scores_all_regions", view.headline, CLEAN.name, m) for m in ("dice", "ece")
        )
        cohort, loss = view.pooled["cohort"], view.cell("robustness", view.headline, "all")
        sites = view.findings.silent_sites
        rows.append(
            [
                [view.name, predictor_name(view.headline)],
                [str(len(view.pooled["sites"]))],
                [str(cohort["cases"])],
                [str(cohort["missing_predictions"])],
                *([number(c["mean"], 3), *mean_intervals(c, 3), _lacking(c)] for c in (dice, ece)),
                effect_cell(loss_as_change(loss), "mean", 3),
                [ANSWERS[view.findings.silence], bool(sites) * f"at {counted(len(sites), 'site')}"],
            ]
        )
    header = [
        "",
        "Sites",
        "Cases",
        "Missing predictions",
        "Dice, clean",
        "ECE, clean",
        "Change in Dice, weighted over the corruptions",
    ]
    return Table(
        "Each model over its own sites and all regions", [*header, "A silent failure"], rows
    )


def silent_tables(silent: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, list[str], Table]]:
    """For each model, its sites, and the largest falls."""
    by_model = defaultdict(list)
    for row in sorted(silent, key=lambda row: row["dice_change"]):
        by_model[row["model"]].append(row)

    def rise(row: Mapping[str, Any], signal: str) -> Cell:
        if row[f"{signal}_percent"] is None or row[f"{signal}_noticed"] is None:
            return [UNDEFINED]
        rise, answer = row[f"{signal}_percent"], row[f"{signal}_noticed"]
        places = places_apart([rise], [NOTABLE_RISE_PERCENT] * (answer != YES), 1)
        return [number(rise, places, signed=True, unit="%"), f"noticed: {ANSWERS[answer].lower()}"]

    for model, found in by_model.items():
        rows = [
            [
                [row["site"]],
                [
                    "its own scans, against the other sites"
                    if row["condition"] == CLEAN.name
                    else row["condition"]
                ],
                [number(row["dice_change"], 3, signed=True)],
                *(rise(row, signal) for signal in ("uncertainty", "disagreement")),
            ]
            for row in found[:MOST_SILENT_ROWS]
        ]
        title = "Silent failures of the submitted mask, over all regions" + (
            f": the {len(rows)} largest of {len(found)} falls" if len(found) > len(rows) else ""
        )
        header = ["", "Under", "Change in Dice", "Uncertainty", "Disagreement"]
        yield model, list(dict.fromkeys(row["site"] for row in found)), Table(title, header, rows)


def score_table(view: ModelView, predictor: str) -> Table:
    def summary(metric: str, cell: Mapping[str, Any], places: int) -> Cell:
        if not cell["n"] > 0:
            return [UNDEFINED, cell.get("reason", "")]
        spread = "" if metric == "hd95_penalty" else f" ± {number(cell['sd'], places)}"
        lines = [number(cell["mean"], places) + spread, *mean_intervals(cell, places)]
        if "approximate_median" in cell:
            lines.append(f"median ≈ {number(cell['approximate_median'], places - 1)}")
        return [*lines, _coverage(cell)]

    rows: list[list[Cell]] = []
    for metric in (metric for metric in _SCORES if view.has(predictor, metric)):
        label, places = METRIC_STYLES[metric]
        cells = [view.cell("scores", predictor, CLEAN.name, r, metric) for r in view.regions]
        rows.append([[label], *(summary(metric, cell, places) for cell in cells)])
        if metric == "ece":
            pooled = (
                view.cell("pooled_ece", predictor, CLEAN.name, r)["ece"] for r in view.regions
            )
            rows.append([["ECE, pooled over voxels ↓"], *([number(value, 3)] for value in pooled)])
    return Table(
        f"{predictor_name(predictor, capital=True)} on clean scans: mean ± SD of all cases",
        ["", *view.regions],
        rows,
    )


def region_table(view: ModelView) -> Table:
    """Empty unless the other tables leave some out."""
    regions = view.task.regions if view.regions != view.task.regions else ()
    return every_region(
        {r: partial(view.cell, "scores", view.headline, CLEAN.name, r) for r in regions},
        view.headline,
    )


def heterogeneity_table(view: ModelView) -> Table:
    rows: list[list[Cell]] = []
    for metric in ("dice", "ece", "auroc"):
        label, places = METRIC_STYLES[metric]
        for region in view.regions:
            found = view.cell("scores", view.headline, CLEAN.name, region, metric, "random_effects")
            if "mean" in found:
                found = _within(found, 1)
                span = {"mean_low": found["low"], "mean_high": found["high"]}
                ranges = (
                    [interval(found, name, places) or UNDEFINED]
                    for name in ("prediction", "leave_one_out")
                )
                mean = [number(found["mean"], places), interval(span, "mean", places)]
                rows.append(
                    [
                        [f"{label} {region}"],
                        mean,
                        [number(found["tau"], places)],
                        [percent(found["i2"])],
                        *ranges,
                    ]
                )
    header = [
        "",
        "A typical site",
        "SD between sites (τ)",
        "I²",
        "A new site",
        "Without any one site",
    ]
    return Table(_titled(view, "on clean scans, between sites: random effects"), header, rows)


def shift_table(view: ModelView) -> Table:
    def effect(cell: Mapping[str, Any], field: str, places: int, unit: str = "") -> Cell:
        return [*effect_cell(cell, field, places, unit), _lacking(cell)]

    signals = [*view.judged_signals, *view.signals]
    rows = [
        [
            [condition],
            effect(view.cell("change", view.headline, condition, ALL_REGIONS, "dice"), "mean", 3),
            *(
                effect(view.cell("rise", p, condition, ALL_REGIONS, m), "percent", 1, "%")
                for p, m in signals
            ),
        ]
        for condition in view.corruptions
    ]
    header = ["", "Change in Dice", *(f"Rise: {signal_name(*s).lower()}" for s in signals)]
    return Table(_titled(view, "under each corruption, over all cases and regions"), header, rows)


def paired_table(title: str, tree: Mapping[str, Any], regions: Sequence[str]) -> Table:
    """`tree` holds one condition's tests."""

    def test(cell: Mapping[str, Any], places: int) -> Cell:
        if not cell["n"] > 0:
            return [UNDEFINED]
        stars = "*" * sum(cell[p] < SIGNIFICANCE for p in ("p", "p_holm"))
        random = cell_at(cell, "random_effects")
        span = interval(
            {"m_low": random["low"], "m_high": random["high"]}, "m", places, signed=True
        )
        return [
            number(cell["mean"], places, signed=True) + stars,
            interval(cell, "mean", places, signed=True),
            span and f"a typical site: {span}",
            f"better in {cell['wins']}, worse in {cell['losses']}; p {p_value(cell['p'])}",
            _lacking(cell),
        ]

    rows: list[list[Cell]] = []
    for metric in PAIRED_METRICS:
        cells = [cell_at(tree, region, metric) for region in regions]
        if any(cell["n"] > 0 for cell in cells):
            label, places = METRIC_STYLES[metric]
            rows.append([[label], *(test(cell, places) for cell in cells)])
    return with_regions_down(Table(title, ["", *regions], rows))


def group_table(view: ModelView) -> Table:
    rows: list[list[Cell]] = []
    for grouping in ("population", "group"):
        names = sorted(view.pooled[f"scores_by_{grouping}"])
        for name in names if len(names) > 1 or grouping == "group" else ():
            cells = [
                view.cell(f"scores_by_{grouping}", name, view.headline, CLEAN.name, region, metric)
                for metric in ("dice", "ece")
                for region in view.regions
            ]
            values = ([number(c["mean"], 3), *mean_intervals(c, 3), _coverage(c)] for c in cells)
            typed = view.study.group_names.get(name, name)
            rows.append([[group_title(grouping, typed)], *values])
    header = ["", *(f"{name}, {region}" for name in ("Dice", "ECE") for region in view.regions)]
    return Table(_titled(view, "by group, on clean scans"), header, rows)


def warning_table(view: ModelView) -> Table:
    condition = ALL_CONDITIONS if view.corruptions else CLEAN.name
    rows: list[list[Cell]] = []
    for signal in SIGNAL_COLUMNS:
        cells = [
            view.cell("warning", view.headline, condition, task, signal)
            for task in (FAILED, CORRUPTED)
        ]
        if any("auroc" in cell for cell in cells):
            rows.append(
                [[WARNING_NAMES[signal]], *([number(c["auroc"], 2), _lacking(c)] for c in cells)]
            )
    header = ["", "Failed against good", "Corrupted against clean"]
    scans = "under all conditions" if view.corruptions else "on clean scans"
    title = _titled(view, f"{scans}: AUROC of a warning without labels, within sites")
    return Table(title, header, rows)


def _titled(view: ModelView, words: str) -> str:
    return f"{predictor_name(view.headline, capital=True)} {words}"


def _within(cell: Mapping[str, Any], most: float) -> dict[str, Any]:
    """With its intervals cut to the values that a score can have."""
    ends = {k: min(max(v, 0), most) for k, v in cell.items() if k.endswith(("low", "high"))}
    return cell_at({**cell, **ends})


def _coverage(cell: Mapping[str, Any]) -> str:
    return "; ".join(filter(None, (f"n = {cell['n']}" * (cell["n"] >= 0), _lacking(cell))))


def _lacking(cell: Mapping[str, Any]) -> str:
    sites = cell.get("lacking", ())
    names = listed(sites) if len(sites) < 3 else counted(len(sites), "site")
    return f"lacks {'all or part of ' * (RARE_REGIONS in cell)}{names}" if sites else ""
