"""The tables that answer a report's questions, the same for one site and for many.

Each holds every combination. A row says which choices of the reader it is for.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from segrely.core.task.task import Task
from segrely.metrics.summaries.describe import ALL_REGIONS
from segrely.report.tables import Cell, Table, effect_cell
from segrely.report.view import CHANGE, RISE, SCORE
from segrely.report.wording import (
    UNDEFINED,
    interval,
    mean_intervals,
    number,
    predictor_name,
    region_title,
)
from segrely.schemas.metrics import JUDGED_SIGNALS


class Figures(Protocol):
    """One model's aggregates."""

    name: str
    task: Task
    headline: str
    all_predictors: tuple[str, ...]
    conditions: list[str]

    @property
    def regions(self) -> tuple[str, ...]: ...

    def look_up(
        self, kind: str, predictor: str, condition: str, region: str, metric: str
    ) -> Mapping[str, Any]:
        """Whatever is lacking is NaN."""


@dataclass(frozen=True)
class Column:
    kind: str
    metric: str
    label: str
    places: int = 3

    @property
    def field(self) -> str:
        return "percent" if self.kind == RISE else "mean"

    def values(self, view: Figures, *place: str) -> tuple[float, ...]:
        """The estimate and its interval; then a score's usual one, or an effect's worst case."""
        cell = view.look_up(self.kind, place[0], place[1], place[2], self.metric)
        names = [self.field + end for end in ("", "_low", "_high")]
        names += ["usual_low", "usual_high"] if self.kind == SCORE else ["worst_case"]
        return tuple(cell[name] for name in names)

    def texts(self, values: Sequence[float]) -> list[str]:
        return [number(value, self.places, signed=self.kind != SCORE) for value in values]

    def cell(self, view: Figures, *place: str) -> Cell:
        cell = view.look_up(self.kind, place[0], place[1], place[2], self.metric)
        if self.kind != SCORE:
            return list(filter(None, effect_cell(cell, self.field, self.places)))
        return list(
            filter(None, [number(cell["mean"], self.places), *mean_intervals(cell, self.places)])
        )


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


@dataclass(frozen=True)
class Answer:
    """One of the cards that a report opens with."""

    headline: str
    # For the last card, the steps.
    sentences: Sequence[str]


def choices_of(views: Sequence[Figures]) -> dict[str, dict[str, str]]:
    """What a reader can pick, as words by value. The first of each is the default."""
    first = views[0]
    predictors = [first.headline, *(name for view in views for name in view.all_predictors)]
    return {
        "model": {view.name: view.name for view in views},
        "region": {r: _region_words(r, first) for r in (ALL_REGIONS, *first.task.regions)},
        "predictor": {name: predictor_name(name, capital=True) for name in predictors},
        "condition": {name: name for name in first.conditions},
    }


def predictors_of(views: Sequence[Figures]) -> list[tuple[str, list[str]]]:
    """Each model's own. The first is its default, the one that its cards speak of."""
    return [(v.name, list(dict.fromkeys([v.headline, *v.all_predictors]))) for v in views]


def accuracy_answer(view: Figures, *sentences: str, is_pooled: bool = False) -> Answer:
    """A pooled bounded interval is approximated from moments, so it differs from a site's."""
    cell = view.look_up(SCORE, view.headline, view.conditions[0], ALL_REGIONS, DICE.metric)
    if math.isnan(cell["mean"]):
        return Answer("Not known", sentences)
    name = predictor_name(view.headline)
    meaning = (
        f"That is the {name}'s overlap with the reference on clean scans, over all regions, "
        "where 1 is perfect."
    )
    if usual := interval(cell, "usual", 2):
        meaning += (
            f" The usual 95% interval is {usual}. Allowing for failures too rare to have shown, "
            f"it is {'about ' * is_pooled}{interval(cell, 'mean', 2)}."
        )
    return Answer(f"Dice {number(cell['mean'], 2)}", [meaning, *sentences])


def accuracy_table(views: Sequence[Figures]) -> Table:
    """A row for each region. The choice of all regions shows those that the figures show."""
    rows = []
    for view, place, chosen in _combinations(views):
        _, condition, region = place
        regions = [region, ALL_REGIONS] if region in view.regions else [region]
        own = {"region": regions, "condition": [condition]}
        rows.append((view, place, _region_words(region, view), chosen | own))
    return _table("Accuracy by region", "Region", ACCURACY, rows)


def condition_table(views: Sequence[Figures], title: str, columns: Sequence[Column]) -> Table:
    rows = [(view, place, place[1], chosen) for view, place, chosen in _combinations(views)]
    return _table(title, "Condition", columns, rows)


def with_values(
    columns: Sequence[Column], places: Sequence[tuple[Figures, tuple[str, ...]]]
) -> list[Column]:
    return [
        c
        for c in columns
        if any(not math.isnan(c.values(view, *place)[0]) for view, place in places)
    ]


def _combinations(
    views: Sequence[Figures],
) -> Iterator[tuple[Figures, tuple[str, ...], dict[str, list[str]]]]:
    for view in views:
        for predictor in view.all_predictors:
            for condition in view.conditions:
                for region in (*view.task.regions, ALL_REGIONS):
                    chosen = {"predictor": [predictor], "region": [region]}
                    yield (
                        view,
                        (predictor, condition, region),
                        chosen | ({"model": [view.name]} if len(views) > 1 else {}),
                    )


def _region_words(region: str, view: Figures) -> str:
    return "All regions" if region == ALL_REGIONS else region_title(region, view.task)


def _table(
    title: str,
    first: str,
    columns: Sequence[Column],
    rows: Sequence[tuple[Figures, tuple[str, ...], str, dict[str, list[str]]]],
) -> Table:
    columns = with_values(columns, [row[:2] for row in rows])
    cells = [
        [[name], *(column.cell(view, *place) for column in columns)]
        for view, place, name, _ in rows
    ]
    kept = [n for n, row in enumerate(cells) if any(cell[0] != UNDEFINED for cell in row[1:])]
    header = [first, *(column.label for column in columns)]
    return Table(title, header, [cells[n] for n in kept], [rows[n][3] for n in kept])
