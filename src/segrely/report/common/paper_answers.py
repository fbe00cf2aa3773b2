"""A paper's tables of subgroups, raters and breaking points, before they are written."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from segrely.metrics.summaries.describe import ALL_REGIONS, records
from segrely.report.common import subgroups
from segrely.report.common.limits import LimitsView, limits_table
from segrely.report.common.raters import HEADINGS
from segrely.report.common.rendering import Cell, Table
from segrely.report.common.view import ResultsView, Row, Verdicts, rows_where
from segrely.report.common.wording import UNDEFINED, level_title, number, p_value
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results.raters import DELTA
from segrely.schemas.results.sections import ALL_SITES

NAMES = ("subgroups", "raters", "limits")
_INTERVALS = " Round brackets hold 95% intervals."


class Answers(NamedTuple):
    """One model's table in words, whose first `keys` columns are names, and in numbers."""

    table: Table
    keys: int
    numbers: pd.DataFrame


def answers_of(view: ResultsView, verdicts: Verdicts | None) -> Iterator[tuple[str, Answers]]:
    """Those of `NAMES` that the model's results can fill."""
    if subgroups.is_shown(view):
        yield "subgroups", _subgroups(view)
    if len(view.raters):
        yield "raters", _raters(view)
    if verdicts and (limits := LimitsView(verdicts)).is_drawn:
        table = limits_table(limits)
        table = Table(f"{table.title}.{_INTERVALS}", table.header, table.rows)
        yield "limits", Answers(table, 1, limits.limits.table)


def _subgroups(view: ResultsView) -> Answers:
    rows = [
        [
            [level_title(row["factor"], row["level"])],
            [name],
            [str(row["patients"])],
            [number(row[name.lower()], 3)],
            _estimate(row, *(prefix + n for n in ("difference", "low", "high")), signed=True),
            [UNDEFINED if math.isnan(p := row[f"{prefix}p_holm"]) else p_value(p)],
        ]
        for name, prefix in (("Dice", ""), ("ECE", "ece_"))
        for row in records(view.subgroups)
        if not math.isnan(row[name.lower()])
    ]
    caption = (
        f"Each subgroup against the other patients{' of the same site' * view.is_pooled}, on clean "
        f"scans over all regions.{_INTERVALS} Only p is corrected for the number of subgroups."
    )
    header = ["Subgroup", "Score", "Patients", "Mean", "Difference", "Corrected p"]
    return Answers(Table(caption, header, rows), 2, view.subgroups)


def _raters(view: ResultsView) -> Answers:
    whose = {"site": ALL_SITES} if view.is_pooled else {"predictor": view.primary}
    names = {**HEADINGS, DELTA: "Gap"}
    own = rows_where(view.raters, **whose, condition=CLEAN.name).dropna(subset="mean")
    own = own[own["metric"].isin(list(names))]
    own = own if view.task.regions[1:] else own[own["region"] != ALL_REGIONS]
    cells = {(row["region"], row["metric"]): row for row in records(own)}
    rows = [
        [[region], [name], [str(row["patients"])], _estimate(row, signed=metric == DELTA)]
        for region in (ALL_REGIONS, *view.task.regions)
        for metric, name in names.items()
        if (row := cells.get((region, metric)))
    ]
    caption = (
        "Mean Dice between raters, and of the submitted mask with them, on clean scans. The gap is "
        f"the first less the second. Means weigh each scan alike.{_INTERVALS}"
    ) + " That of the gap leaves out the differences between sites." * (view.site_count > 1)
    return Answers(Table(caption, ["Region", "Figure", "Patients", "Mean"], rows), 2, own)


def _estimate(row: Row, *names: str, signed: bool) -> Cell:
    value, *ends = (number(row[n], 3, signed=signed) for n in names or ("mean", "low", "high"))
    return [value, *[f"({', '.join(ends)})"] * (UNDEFINED not in ends)]
