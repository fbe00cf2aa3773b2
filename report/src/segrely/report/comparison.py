"""The page of `segrely compare`, and the ranking table that the pooled report shares."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from segrely.report.outgoing import Outgoing
from segrely.report.rendering import rendered
from segrely.report.tables import Cell, Table, paired_cell, with_regions_down
from segrely.report.view import rows_where
from segrely.report.wording import METRIC_STYLES, MOST_REGIONS_SHOWN, UNDEFINED, number, percent
from segrely.schemas.study import Study


def ranking_table(
    ranking: Sequence[Mapping[str, Any]], resampled: str, regions: Sequence[str]
) -> Table:
    is_few = len(regions) <= MOST_REGIONS_SHOWN
    named = " / ".join(regions) if is_few else "mean of the regions"

    def means(row: Mapping[str, Any], metric: str) -> Cell:
        values = [row[f"{metric}_{region}"] for region in regions]
        values = values if is_few else [pd.Series(values, dtype=float).mean()]
        places = METRIC_STYLES[metric][1]
        return [" / ".join(UNDEFINED if v is None else number(v, places) for v in values)]

    def stability(row: Mapping[str, Any]) -> list[Cell]:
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
    return Table("Ranking on clean scans", header, rows)


def render_comparison(
    tests: pd.DataFrame,
    ranking: Sequence[Mapping[str, Any]],
    study: Study,
    patients: int,
    outgoing: Outgoing,
    *,
    synthetic: bool,
) -> bytes:
    tables: dict[str, list[Table]] = {condition.name: [] for condition in study.conditions}
    for (condition, first, second), pair in tests.groupby(
        ["condition", "first", "second"], sort=False
    ):
        rows: list[list[Cell]] = []
        for metric in pair.loc[pair["n"] > 0, "metric"].unique():
            label, places = METRIC_STYLES[metric]
            by_region = rows_where(pair, metric=metric).to_dict("records")
            rows.append([[label], *(paired_cell(test, places) for test in by_region)])
        table = Table(f"{first} minus {second}: {condition}", ["", *study.regions], rows)
        tables[condition].append(with_regions_down(table))
    return rendered(
        "comparison.html",
        ranking=ranking,
        ranking_table=ranking_table(ranking, "patients", study.regions),
        tables=tables,
        study=study,
        patients=patients,
        outgoing=outgoing,
        synthetic=synthetic,
    )
