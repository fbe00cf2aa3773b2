"""The tables that a site's report and a federation's both show, built on either's view."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import pandas as pd

from segrely.core.errors import listed
from segrely.core.task.task import Task
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.summaries.describe import ALL_REGIONS
from segrely.report.common.rendering import Cell, Table
from segrely.report.common.view import (
    CHANGE,
    RISE,
    SCORE,
    Place,
    ResultsView,
    Row,
    Verdicts,
    field_of,
    regions_by_dice,
    with_interval,
)
from segrely.report.common.wording import (
    ANSWERS,
    METRIC_STYLES,
    MOST_REGIONS_SHOWN,
    SIGNIFICANCE,
    UNDEFINED,
    counted,
    effect_cell,
    from_zero,
    mean_cell,
    number,
    p_value,
    percent,
    places_apart,
    places_of,
    predictor_name,
    region_title,
)
from segrely.schemas.results.metrics import JUDGED_SIGNALS
from segrely.schemas.results.sections import RARE_REGIONS


@dataclass(frozen=True)
class Column:
    """One aggregate of one metric, as a column of a table."""

    kind: str
    metric: str
    label: str
    places: int = 3

    def values(self, view: ResultsView, place: Place) -> tuple[float, ...]:
        """The estimate and its interval; then a score's usual one, or an effect's worst case."""
        row = view.look_up(self.kind, *place, self.metric)
        row = from_zero(row, self.metric) if self.kind == SCORE else row
        further = ["usual_low", "usual_high"] if self.kind == SCORE else ["worst_case"]
        return (*with_interval(row, self.kind), *(row[name] for name in further))

    def cell(self, view: ResultsView, place: Place) -> Cell:
        """Its lines on a page. A score of fewer patients than Dice says so."""
        row = view.look_up(self.kind, *place, self.metric)
        places = places_of(self.metric, view.task, self.places)
        if self.kind != SCORE:
            return list(filter(None, effect_cell(row, field_of(self.kind), places)))
        lines = mean_cell(from_zero(row, self.metric), places)
        if 0 < row["patients"] < view.look_up(SCORE, *place, "dice")["patients"]:
            lines.append(f"of {counted(int(row['patients']), 'patient')}")
        return list(filter(None, lines))


DICE = Column(SCORE, "dice", "Dice")
ACCURACY = (
    DICE,
    Column(SCORE, "hd95", "HD95, mm", 1),
    Column(SCORE, "hd95_capped", "HD95 up to 50 mm", 1),
    Column(SCORE, "nsd_1", "NSD at 1 mm"),
    Column(SCORE, "nsd", "NSD at half a voxel"),
)
BREAKING = (DICE, Column(CHANGE, "dice", "Change in Dice"), ACCURACY[1])
RELIABILITY = (Column(SCORE, "ece", "ECE"), Column(SCORE, "auroc", "AUROC"))
JUDGED_RISES = tuple(
    Column(RISE, near, f"Rise in {name}, %", 1) for name, near in JUDGED_SIGNALS.items()
)
PAPERS_RISES = tuple(Column(RISE, name, f"Paper's {name}, %", 1) for name in JUDGED_SIGNALS)
RISES = JUDGED_RISES + PAPERS_RISES
_MOST_LETTERS_IN_A_CELL = 40

# For each metric, an aggregate for each column.
ByMetric = Mapping[str, Sequence[Row]]
# What turns an aggregate of a metric into a cell.
CellOf = Callable[[Row, str], Cell]
# A row's view, place and heading, and the reader's choices under which it shows.
_Line = tuple[ResultsView, Place, str, dict[str, list[str]]]


def choices_of(views: Sequence[ResultsView]) -> dict[str, dict[str, str]]:
    """What a reader can pick, as words by value. The first of each is the default."""
    first = views[0]
    predictors = [first.primary, *(name for view in views for name in view.all_predictors)]
    return {
        "model": {view.name: view.name for view in views},
        "region": {r: _region_words(r, first) for r in (ALL_REGIONS, *first.task.regions)},
        "predictor": {name: predictor_name(name, capital=True) for name in predictors},
        "condition": {name: name for name in first.conditions},
    }


def predictors_of(views: Sequence[ResultsView]) -> list[tuple[str, list[str]]]:
    """Each model's predictors. The first is its default, the one that its cards speak of."""
    return [(v.name, list(dict.fromkeys([v.primary, *v.all_predictors]))) for v in views]


def accuracy_table(views: Sequence[ResultsView]) -> Table:
    """The scores of accuracy, with a row for each region under every choice of the reader."""
    lines = []
    for view, place, _, chosen in _every_line(views):
        _, condition, region = place
        # The choice of all regions shows those that the figures show.
        regions = [region, ALL_REGIONS] if region in view.regions else [region]
        own = {"region": regions, "condition": [condition]}
        lines.append((view, place, _region_words(region, view), chosen | own))
    return _picked_table("Accuracy by region", "Region", ACCURACY, lines)


def condition_table(views: Sequence[ResultsView], title: str, columns: Sequence[Column]) -> Table:
    """Those columns, with a row for each condition under every choice of the reader."""
    return _picked_table(title, "Condition", columns, list(_every_line(views)))


def with_values(
    columns: Sequence[Column], places: Sequence[tuple[ResultsView, Place]]
) -> list[Column]:
    """The columns that have a value at any of these places."""
    return [c for c in columns if not all(math.isnan(c.values(*each)[0]) for each in places)]


def _every_line(views: Sequence[ResultsView]) -> Iterator[_Line]:
    for view in views:
        model = {"model": [view.name]} if len(views) > 1 else {}
        regions = (*view.task.regions, ALL_REGIONS)
        for place in product(view.all_predictors, view.conditions, regions):
            predictor, condition, region = place
            yield view, place, condition, {"predictor": [predictor], "region": [region], **model}


def _region_words(region: str, view: ResultsView) -> str:
    return "All regions" if region == ALL_REGIONS else region_title(region, view.task)


def _picked_table(
    title: str, first: str, columns: Sequence[Column], lines: Sequence[_Line]
) -> Table:
    columns = with_values(columns, [line[:2] for line in lines])
    cells = [[[name], *(c.cell(view, place) for c in columns)] for view, place, name, _ in lines]
    kept = [n for n, row in enumerate(cells) if any(cell[0] != UNDEFINED for cell in row[1:])]
    header = [first, *(column.label for column in columns)]
    return Table(title, header, [cells[n] for n in kept], [lines[n][3] for n in kept])


def metric_table(title: str, columns: Sequence[str], found: ByMetric, cell: CellOf) -> Table:
    """A table with a row for each metric."""
    rows = [[[METRIC_STYLES[m][0]], *(cell(row, m) for row in own)] for m, own in found.items()]
    return Table(title, ["", *columns], rows)


def clean_score_table(
    view: ResultsView,
    predictor: str,
    layout: str,
    found: ByMetric,
    cell: CellOf,
    further: Sequence[str] = (),
) -> Table:
    """A predictor's scores on clean scans, with a column for each region and `further` ones."""
    title = f"{predictor_name(predictor, capital=True)} on clean scans: {layout}"
    table = metric_table(title, [*view.regions, *further], found, cell)
    rows = list(table.rows)
    if "ece" in found:
        pooled = [[number(view.pooled_ece(predictor, r)["ece"], 3)] for r in view.regions]
        row = [["ECE, pooled over voxels ↓"], *pooled, *[[""]] * len(further)]
        rows.insert(list(found).index("ece") + 1, row)
    return replace(table, rows=rows)


def region_table(view: ResultsView) -> Table:
    """The main scores of every region, for a task that has too many to show in detail."""
    regions = regions_by_dice(view)
    others = ("hd95", "nsd_1", "ece", "auroc")
    metrics = ["dice", *(m for m in others if any(view.score(r, m)["n"] > 0 for r in regions))]
    rows: list[list[Cell]] = []
    for region in regions:
        scores = {m: from_zero(view.score(region, m), m) for m in metrics}
        means = (mean_cell(row, places_of(m, view.task)) for m, row in scores.items())
        rows.append([[region], [number(view.score(region, "dice")["n"], 0)], *means])
    header = ["", "Cases", *(METRIC_STYLES[metric][0] for metric in metrics)]
    title = f"Every region on clean scans, from the lowest Dice up: {predictor_name(view.primary)}"
    return Table(title, header, rows)


def without_blanks(table: Table) -> Table:
    """A table without the rows and columns that have no value."""
    rows = [row for row in table.rows if any(cell[0] != UNDEFINED for cell in row[1:])]
    kept = [n for n in range(len(table.header)) if any(row[n][0] != UNDEFINED for row in rows)]
    return Table(table.title, [table.header[n] for n in kept], [[r[n] for n in kept] for r in rows])


def with_regions_down(table: Table) -> Table:
    """A table with a column for each region, turned if so many would run off the paper."""
    if len(table.header) - 1 <= MOST_REGIONS_SHOWN or not table.rows:
        return table
    names, *columns = zip(*table.rows, strict=True)
    rows = [[[region], *cells] for region, cells in zip(table.header[1:], columns, strict=True)]
    return Table(table.title, ["", *(name[0] for name in names)], rows)


def starred(test: Row, places: int) -> str:
    """A paired difference, with a star if significant, and a second if so after correction."""
    stars = "*" * sum(test[p] < SIGNIFICANCE for p in ("p", "p_holm"))
    return number(test["mean"], places, signed=True) + stars


def paired_cell(task: Task, test: Row, metric: str) -> Cell:
    """A paired test at one site: the difference, its interval, p-values, wins and losses."""
    if not test["n"] > 0:
        return [UNDEFINED]
    places = places_of(metric, task)
    left_out = f"; {test['dropped']} undefined" if test["dropped"] else ""
    return [
        starred(test, places),
        *effect_cell(test, "mean", places)[1:],
        f"p {p_value(test['p'])}; Holm {p_value(test['p_holm'])}",
        f"better in {test['wins']}, worse in {test['losses']}{left_out}",
    ]


def shift_cell(view: ResultsView, place: Place, metric: str) -> Cell:
    """The change in Dice under a corruption, or for any other metric its rise in percent."""
    kind, places, unit = (CHANGE, 3, "") if metric == "dice" else (RISE, 1, "%")
    row = view.look_up(kind, *place, metric)
    return [*effect_cell(row, field_of(kind), places, unit), *[lacking_sites(row)] * view.is_pooled]


def corruption_table(
    view: ResultsView, title: str, region: str, columns: Sequence[tuple[str, str, str]]
) -> Table:
    """A row for each corruption, with the change or rise of each (heading, predictor, metric)."""
    rows = [
        [[name], *(shift_cell(view, (p, name, region), metric) for _, p, metric in columns)]
        for name in view.corruptions
    ]
    return Table(title, ["", *(column[0] for column in columns)], rows)


def lacking_sites(cell: Row) -> str:
    """The sites that a pooled aggregate lacks, in words. Empty if it has all."""
    sites = cell.get("lacking", ())
    is_short = len(sites) < 3 and len(listed(sites)) <= _MOST_LETTERS_IN_A_CELL
    names = listed(sites) if is_short else counted(len(sites), "site")
    return f"lacks {'all or part of ' * (RARE_REGIONS in cell)}{names}" if sites else ""


def verdict_table(verdicts: Verdicts) -> Table:
    """Every verdict with its estimate, in a row for each corruption."""

    def cell(row: Row) -> Cell:
        is_lacking = row["reason"] == rule.NOT_MEASURED and row["question"] in rule.NOTICED
        answer = "Not measured" if is_lacking else ANSWERS[row["answer"]]
        reason = "" if is_lacking else row["reason"].replace("_", " ")
        effect = judged_effect(verdicts, row) if row["question"] != rule.SILENT_FAILURE else ""
        return [answer, *filter(None, (effect, reason))]

    def harmed(row: Row) -> Cell:
        if math.isnan(row["harmed"]):
            return [UNDEFINED]
        span = f"{percent(row['harmed_low'])} to {percent(row['harmed_high'])}"
        return [f"{row['harmed']} of {row['patients']}", span]

    others = [verdicts.rows[question] for question in rule.QUESTIONS[1:]]
    rows = [
        [[name], cell(fall), harmed(fall), *(cell(own[name]) for own in others)]
        for name, fall in verdicts.falls.items()
    ]
    header = ["Condition", "Dice fell", f"Patients who lost over {rule.HARM_IN_DICE}"]
    header += ["Uncertainty noticed", "Disagreement noticed", "Silent failure"]
    return Table("The answers by corruption, for the submitted mask over all regions", header, rows)


def judged_effect(verdicts: Verdicts, row: Row) -> str:
    """The estimate behind a verdict, with its interval. Empty without one."""
    places, unit, notable = 3, "", -rule.NOTABLE_FALL_IN_DICE
    if row["question"] in rule.NOTICED:
        places, unit, notable = 1, "%", rule.NOTABLE_RISE_PERCENT
    # A fall of 0.0096 is no fall of 0.010, and one that is established is none of 0.000.
    limits = {rule.SLIGHTLY: [notable, 0], rule.NONE_SEEN: [notable]}.get(row["answer"], [])
    values = verdicts.unrounded(row)
    places = places_apart(values if row["answer"] == rule.NONE_SEEN else values[:1], limits, places)
    value, low, high = (number(each, places, signed=True, unit=unit) for each in values)
    return "" if value == UNDEFINED else value + f" ({low} to {high})" * (low != UNDEFINED)


def ranking_table(ranking: Sequence[Row], resampled: str, task: Task) -> Table:
    """The models by rank. `resampled` says whether patients or sites test its stability."""
    regions = task.regions
    is_few = len(regions) <= MOST_REGIONS_SHOWN
    named = " / ".join(regions) if is_few else "mean of the regions"

    def means(row: Row, metric: str) -> Cell:
        values = [row[f"{metric}_{region}"] for region in regions]
        values = values if is_few else [pd.Series(values, dtype=float).mean()]
        places = places_of(metric, task)
        return [" / ".join(UNDEFINED if v is None else number(v, places) for v in values)]

    def stability(row: Row) -> list[Cell]:
        if row["first_share"] is None:
            return [[UNDEFINED]] * 2
        return [[percent(row["first_share"])], [f"{row['rank_low']} to {row['rank_high']}"]]

    rows = [
        [
            [f"{row['rank']}. {row['model']}"],
            [number(row["mean_rank"], 2)],
            *(means(row, metric) for metric in ("dice", "hd95")),
            *stability(row),
        ]
        for row in ranking
    ]
    header = ["", "Mean rank", f"Dice, {named}", f"HD95 in mm, {named}"]
    header += [f"First, as {resampled} are resampled", "95% of its ranks"]
    return without_blanks(Table("Ranking on clean scans", header, rows))
