"""Look-ups into a cohort's tables."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import pandas as pd

from segrely.core.task.task import Task
from segrely.metrics.summaries.cohort import CohortTables
from segrely.metrics.summaries.describe import ALL_REGIONS, records
from segrely.metrics.summaries.subsets import ALL_CASES
from segrely.report.wording import FEW_REGIONS, MOST_REGIONS_SHOWN
from segrely.schemas.conditions import CLEAN
from segrely.schemas.metrics import JUDGED_SIGNALS, of_convention
from segrely.schemas.predictors import DEFAULT_PREDICTORS, headline, in_order
from segrely.schemas.results import Provenance

Row = dict[str, Any]
# The kinds of aggregate that one site and a federation both have.
SCORE, CHANGE, RISE, PAIRED = "score", "change", "rise", "paired"
_KEYS = ("predictor", "condition", "region", "metric")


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


class View:
    name = ""

    def __init__(self, tables: CohortTables, provenance: Provenance) -> None:
        self.tables, self.provenance, self.task = tables, provenance, provenance.study.task
        self.all_predictors = in_order(tables.cases["predictor"])
        # Those of the paper's tables and figures. The others have a section of their own.
        papers = [name for name in self.all_predictors if name in DEFAULT_PREDICTORS]
        self.predictors = in_order([*papers, headline(self.all_predictors)])
        self.headline = headline(self.all_predictors)
        self._mirroring = _indexed(tables.mirroring, _KEYS)
        self.conditions = [condition.name for condition in provenance.study.conditions]
        self.corruptions = [name for name in self.conditions if name != CLEAN.name]
        self._summary = _indexed(tables.summary, (*_KEYS, "subset"))
        self._change, self._rise = _indexed(tables.change, _KEYS), _indexed(tables.rise, _KEYS)
        self._paired = _indexed(tables.paired, _KEYS[1:])
        self._pooled_ece = _indexed(tables.pooled_ece, _KEYS[:3])

    @cached_property
    def regions(self) -> tuple[str, ...]:
        """Those that are shown in detail: of many, the few with the lowest Dice."""
        if len(regions := self.task.regions) <= MOST_REGIONS_SHOWN:
            return regions
        dice = {r: self.summary(self.headline, CLEAN.name, r, "dice")["mean"] for r in regions}
        return tuple(pd.Series(dice).sort_values(kind="stable").index[:FEW_REGIONS])

    @cached_property
    def signals(self) -> list[tuple[str, str]]:
        """The (predictor, metric) pairs that the predictions allow."""
        pairs = ((p, m) for m in ("uncertainty", "disagreement") for p in self.predictors)
        return [pair for pair in pairs if self.tables.has(*pair)]

    @cached_property
    def judged_signals(self) -> list[tuple[str, str]]:
        """Those that the verdicts rest on."""
        pairs = ((self.headline, metric) for metric in JUDGED_SIGNALS.values())
        return [pair for pair in pairs if self.tables.has(*pair)]

    def metrics(self, names: Sequence[str]) -> tuple[str, ...]:
        """Those that the study's convention defines."""
        return of_convention(self.provenance.study.convention, tuple(names))

    def summary(
        self, predictor: str, condition: str, region: str, metric: str, subset: str = ALL_CASES
    ) -> Row:
        return self._summary[predictor, condition, region, metric, subset]

    def look_up(self, kind: str, predictor: str, condition: str, region: str, metric: str) -> Row:
        """Whatever is lacking is NaN."""
        place = predictor, condition, region, metric
        found = {
            SCORE: self._summary.get((*place, ALL_CASES)),
            CHANGE: self._change.get(place),
            RISE: self._rise.get(place),
            PAIRED: self._paired.get(place[1:]),
        }
        return found[kind] or defaultdict(lambda: math.nan)

    def region_mean(self, predictor: str, condition: str, region: str, metric: str) -> float:
        """For all regions, the mean of their means, so that each weighs the same."""
        regions = self.task.regions if region == ALL_REGIONS else (region,)
        means = [self.summary(predictor, condition, r, metric)["mean"] for r in regions]
        return float(pd.Series(means).mean())

    def change(self, predictor: str, condition: str, region: str, metric: str) -> Row:
        return self._change[predictor, condition, region, metric]

    def rise(self, predictor: str, condition: str, region: str, metric: str) -> Row:
        return self._rise[predictor, condition, region, metric]

    def mirroring(self, predictor: str, condition: str, region: str, metric: str) -> Row:
        return self._mirroring[predictor, condition, region, metric]

    def paired(self, condition: str, region: str, metric: str) -> Row:
        return self._paired[condition, region, metric]

    def pooled_ece(self, predictor: str, condition: str, region: str) -> float:
        return float(self._pooled_ece[predictor, condition, region]["ece"])


def rows_where(table: pd.DataFrame, **values: object) -> pd.DataFrame:
    for column, value in values.items() if not table.empty else ():
        table = table[table[column] == value]
    return table


def _indexed(table: pd.DataFrame, keys: tuple[str, ...]) -> dict[tuple[str, ...], Row]:
    return {tuple(row[key] for key in keys): row for row in records(table)}
