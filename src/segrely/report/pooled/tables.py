"""The tables that only a federation's report has, or words in its own way."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

from segrely.core.errors import listed
from segrely.core.task.task import Task
from segrely.metrics.decisions.warning import ALL_CONDITIONS, CORRUPTED, FAILED, SIGNAL_COLUMNS
from segrely.metrics.statistics.verdicts import NOTABLE_RISE_PERCENT, YES
from segrely.metrics.summaries.describe import ALL_REGIONS
from segrely.metrics.summaries.paired import PAIRED_METRICS
from segrely.report.common import tables as shared
from segrely.report.common.rendering import Cell, Table
from segrely.report.common.tables import without_blanks
from segrely.report.common.view import PooledView, Row, cell_at
from segrely.report.common.wording import (
    ANSWERS,
    METRIC_STYLES,
    UNDEFINED,
    WARNING_NAMES,
    counted,
    from_zero,
    interval,
    level_title,
    loss_cell,
    mean_cell,
    number,
    p_value,
    percent,
    places_apart,
    places_of,
    predictor_name,
    signal_name,
)
from segrely.schemas.conditions import CLEAN
from segrely.schemas.factors import POPULATION

_SCORES = (
    *("dice", "hd95_penalty", "hd95_capped", "hd95", "nsd_1", "nsd", "lesion_dice", "f1"),
    *("ece", "auroc", "aurc"),
)
MOST_SILENT_ROWS = 15


def overview_table(views: Sequence[PooledView]) -> Table:
    """Each model's main results over its own sites."""
    rows: list[list[Cell]] = []
    for view in views:
        dice, ece = (view.score(ALL_REGIONS, metric) for metric in ("dice", "ece"))
        cohort, loss = view.pooled["cohort"], view.cell("robustness", view.primary, "all")
        sites = view.verdicts.silent_sites
        row: list[Cell] = [[view.name, predictor_name(view.primary)]]
        row += [[str(len(view.pooled["sites"]))]]
        # Counts that every site withheld add up to 0.
        counts = cohort["cases"], cohort["missing_predictions"]
        row += [[str(n) if cohort["cases"] else UNDEFINED] for n in counts]
        row += [[*mean_cell(cell, 3), shared.lacking_sites(cell)] for cell in (dice, ece)]
        where = bool(sites) * f"at {counted(len(sites), 'site')}"
        rows.append([*row, loss_cell(loss), [ANSWERS[view.verdicts.silence], where]])
    header = ["", "Sites", "Cases", "Missing predictions", "Dice, clean", "ECE, clean"]
    header += ["Change in Dice, weighted over the corruptions", "A silent failure"]
    return without_blanks(Table("Each model over its own sites and all regions", header, rows))


def silent_tables(silent: Sequence[Row]) -> Iterator[tuple[str, list[str], Table]]:
    """For each model that fails silently: its name, those sites, and the largest falls."""
    by_model = defaultdict(list)
    for row in sorted(silent, key=lambda row: row["dice_change"]):
        by_model[row["model"]].append(row)

    def rise(row: Row, signal: str) -> Cell:
        if row[f"{signal}_percent"] is None or row[f"{signal}_noticed"] is None:
            return [UNDEFINED]
        rise, answer = row[f"{signal}_percent"], row[f"{signal}_noticed"]
        places = places_apart([rise], [NOTABLE_RISE_PERCENT] * (answer != YES), 1)
        return [number(rise, places, signed=True, unit="%"), f"noticed: {ANSWERS[answer].lower()}"]

    own_scans = {CLEAN.name: "its own scans, against the other sites"}
    for model, found in by_model.items():
        rows = [
            [
                [row["site"]],
                [own_scans.get(row["condition"], row["condition"])],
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


def unjudged_places(falls: Sequence[Row]) -> str:
    """Where Dice is lower and the signal unclear. The same site may fail silently elsewhere."""
    corrupted = [row for row in falls if row["condition"] != CLEAN.name]
    own = listed([row["site"] for row in falls if row["condition"] == CLEAN.name])
    under = listed([f"{row['site']} under {row['condition']}" for row in corrupted])
    places = (
        own and f"on the clean scans of {own}, against the other sites",
        under and f"at {under}",
    )
    return "; nor ".join(filter(None, places))


def score_table(view: PooledView, predictor: str) -> Table:
    """A predictor's scores on clean scans over all sites' cases, by region."""

    def cell(row: Row, metric: str) -> Cell:
        if not row["n"] > 0:
            return [UNDEFINED, row.get("reason", "")]
        places = places_of(metric, view.task)
        lines = mean_cell(from_zero(row, metric), places)
        lines[0] += "" if metric == "hd95_penalty" else f" ± {number(row['sd'], places)}"
        if "approximate_median" in row:
            lines.append(f"median ≈ {number(row['approximate_median'], places - 1)}")
        return [*lines, _coverage(row)]

    metrics = (metric for metric in _SCORES if view.has(predictor, metric))
    found = {m: [view.score(region, m, predictor) for region in view.regions] for m in metrics}
    return shared.clean_score_table(view, predictor, "mean ± SD of all cases", found, cell)


def heterogeneity_table(view: PooledView) -> Table:
    """How the scores on clean scans vary between sites, by a model of random effects."""
    rows: list[list[Cell]] = []
    for metric, region in product(("dice", "ece", "auroc"), view.regions):
        label, places = METRIC_STYLES[metric]
        if "mean" not in (found := cell_at(view.score(region, metric), "random_effects")):
            continue
        # The intervals are cut to the values that a score can have.
        ends = {k: min(max(v, 0), 1) for k, v in found.items() if k.endswith(("low", "high"))}
        found = cell_at({**found, **ends})
        mean = [number(found["mean"], places), _typical_interval(found, places)]
        spread = [number(found["tau"], places)], [percent(found["i2"])]
        spans = ([interval(found, n, places) or UNDEFINED] for n in ("prediction", "leave_one_out"))
        rows.append([[f"{label} {region}"], mean, *spread, *spans])
    header = ["", "A typical site", "SD between sites (τ)", "I²"]
    header += ["A new site", "Without any one site"]
    return without_blanks(
        Table(_titled(view, "on clean scans, between sites: random effects"), header, rows)
    )


def shift_table(view: PooledView) -> Table:
    """The change in Dice and each signal's rise, under each corruption."""
    signals = [*view.judged_signals, *view.signals]
    rises = [(f"Rise: {signal_name(*signal).lower()}", *signal) for signal in signals]
    title = _titled(view, "under each corruption, over all cases and regions")
    columns = [("Change in Dice", view.primary, "dice"), *rises]
    return without_blanks(shared.corruption_table(view, title, ALL_REGIONS, columns))


def paired_table(title: str, tree: Row, regions: Sequence[str], task: Task) -> Table:
    """Paired tests over all sites' patients. `tree` holds one condition's, by region and metric."""

    def cell(test: Row, metric: str) -> Cell:
        if not test["n"] > 0:
            return [UNDEFINED]
        places = places_of(metric, task)
        span = _typical_interval(cell_at(test, "random_effects"), places, signed=True)
        return [
            shared.starred(test, places),
            interval(test, "mean", places, signed=True),
            span and f"a typical site: {span}",
            f"better in {test['wins']}, worse in {test['losses']}; p {p_value(test['p'])}",
            shared.lacking_sites(test),
        ]

    found = {m: [cell_at(tree, region, m) for region in regions] for m in PAIRED_METRICS}
    found = {metric: own for metric, own in found.items() if any(test["n"] > 0 for test in own)}
    return shared.with_regions_down(shared.metric_table(title, regions, found, cell))


def group_table(view: PooledView) -> Table:
    """Dice and ECE on clean scans, for each population and each level that the study lists."""
    populations = sorted(view.pooled["scores_by_population"])
    levels = {("scores_by_population", n): (POPULATION, n) for n in populations if populations[1:]}
    levels |= {("scores_by_group", name): each for name, each in view.study.sent_levels.items()}
    rows: list[list[Cell]] = []
    for (section, name), level in levels.items():
        if name in view.pooled[section]:
            cells = [
                view.cell(section, name, view.primary, CLEAN.name, region, metric)
                for metric in ("dice", "ece")
                for region in view.regions
            ]
            rows.append([[level_title(*level)], *([*mean_cell(c, 3), _coverage(c)] for c in cells)])
    header = ["", *(f"{name}, {region}" for name in ("Dice", "ECE") for region in view.regions)]
    return without_blanks(Table(_titled(view, "by group, on clean scans"), header, rows))


def warning_table(view: PooledView) -> Table:
    """The AUROC of each signal for failed and for corrupted samples, within sites."""
    condition, tasks = ALL_CONDITIONS if view.corruptions else CLEAN.name, (FAILED, CORRUPTED)
    rows: list[list[Cell]] = []
    for signal in SIGNAL_COLUMNS:
        cells = [view.cell("warning", view.primary, condition, task, signal) for task in tasks]
        if any("auroc" in cell for cell in cells):
            values = ([number(cell["auroc"], 2), shared.lacking_sites(cell)] for cell in cells)
            rows.append([[WARNING_NAMES[signal]], *values])
    header = ["", "Failed against good", "Corrupted against clean"]
    scans = "under all conditions" if view.corruptions else "on clean scans"
    title = _titled(view, f"{scans}: AUROC of a warning without labels, within sites")
    return without_blanks(Table(title, header, rows))


def _titled(view: PooledView, words: str) -> str:
    return f"{predictor_name(view.primary, capital=True)} {words}"


def _typical_interval(random_effects: Row, places: int, *, signed: bool = False) -> str:
    ends = {"mean_low": random_effects["low"], "mean_high": random_effects["high"]}
    return interval(ends, "mean", places, signed=signed)


def _coverage(cell: Row) -> str:
    return "; ".join(
        filter(None, (f"n = {cell['n']}" * (cell["n"] >= 0), shared.lacking_sites(cell)))
    )
