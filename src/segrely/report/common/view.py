"""Look-ups into one model's results, at one site or pooled: its aggregates and its verdicts."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import pandas as pd

from segrely.metrics.pooling.federation import Federation
from segrely.metrics.pooling.judging import Judgement
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.summaries.cohort import CohortTables
from segrely.metrics.summaries.describe import ALL_CASES, ALL_REGIONS, records
from segrely.metrics.summaries.factors import Factors
from segrely.report.common.wording import FEW_REGIONS, MOST_REGIONS_SHOWN
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictors import DEFAULT_PREDICTORS, in_order, primary
from segrely.schemas.results.metrics import JUDGED_SIGNALS
from segrely.schemas.results.sections import ALL_SITES, Provenance
from segrely.schemas.study import Study

Row = Mapping[str, Any]
# A predictor, a condition and a region.
Place = tuple[str, str, str]
# The kinds of aggregate. Only a site's view has the last.
SCORE, CHANGE, RISE, PAIRED, MIRRORING = "score", "change", "rise", "paired", "mirroring"
# The signal that each question of noticing is about.
SIGNALS = dict(zip(rule.NOTICED, ("uncertainty", "disagreement"), strict=True))
_KEYS = ("predictor", "condition", "region", "metric")
# A standard error is sent with three digits.
_SENT_PRECISION = 0.005


class ResultsView(ABC):
    """One model's aggregates, as both reports ask for them."""

    is_pooled: bool
    site_count = 1
    # The regions that are shown in detail.
    regions: tuple[str, ...]
    # The (predictor, metric) pairs that the verdicts rest on.
    judged_signals: list[tuple[str, str]]
    # The rows of `subgroups.csv`.
    subgroups: pd.DataFrame
    # The rows of `raters.csv`.
    raters: pd.DataFrame

    def __init__(self, name: str, study: Study, predictors: Iterable[str]) -> None:
        self.name, self.study, self.task = name, study, study.task
        self.all_predictors = in_order(predictors)
        self.primary = primary(self.all_predictors)
        # Those of the paper's tables and figures. The others have a section of their own.
        papers = [name for name in self.all_predictors if name in DEFAULT_PREDICTORS]
        self.predictors = in_order([*papers, self.primary])
        self.conditions = [condition.name for condition in study.conditions]
        self.corruptions = [name for name in self.conditions if name != CLEAN.name]

    @abstractmethod
    def look_up(self, kind: str, predictor: str, condition: str, region: str, metric: str) -> Row:
        """The fields of one aggregate, such as its mean. Whatever is lacking is NaN."""

    @abstractmethod
    def pooled_ece(self, predictor: str, region: str) -> Row:
        """The calibration of all clean cases' voxels together."""

    @abstractmethod
    def has(self, predictor: str, metric: str) -> bool:
        """Whether the results hold that score of the predictor."""

    def score(self, region: str, metric: str, predictor: str = "") -> Row:
        """A score on clean scans, by default the primary predictor's."""
        return self.look_up(SCORE, predictor or self.primary, CLEAN.name, region, metric)

    @cached_property
    def signals(self) -> list[tuple[str, str]]:
        """The (predictor, metric) pairs that the predictions allow."""
        pairs = ((p, m) for m in ("uncertainty", "disagreement") for p in self.predictors)
        return [pair for pair in pairs if self.has(*pair)]


class SiteView(ResultsView):
    """The results of one site's cohort, from its tables."""

    is_pooled = False

    def __init__(self, tables: CohortTables, provenance: Provenance) -> None:
        super().__init__("", provenance.study, tables.cases["predictor"])
        self.tables, self.provenance, self.subgroups = tables, provenance, tables.subgroups
        self.raters = tables.raters
        self._rows = {
            SCORE: _indexed(tables.summary, (*_KEYS, "subset")),
            CHANGE: _indexed(tables.change, _KEYS),
            RISE: _indexed(tables.rise, _KEYS),
            PAIRED: _indexed(tables.paired, _KEYS[1:]),
            MIRRORING: _indexed(tables.mirroring, _KEYS),
        }
        self._pooled_ece = _indexed(tables.pooled_ece, _KEYS[:3])
        judged = ((self.primary, metric) for metric in JUDGED_SIGNALS.values())
        self.judged_signals = [pair for pair in judged if self.has(*pair)]
        is_few = len(self.task.regions) <= MOST_REGIONS_SHOWN
        self.regions = self.task.regions if is_few else regions_by_dice(self)[:FEW_REGIONS]

    def look_up(self, kind: str, predictor: str, condition: str, region: str, metric: str) -> Row:
        """The row of one of the cohort's tables, or NaN for every field."""
        place = predictor, condition, region, metric
        key = {SCORE: (*place, ALL_CASES), PAIRED: place[1:]}.get(kind, place)
        return self._rows[kind].get(key) or defaultdict(lambda: math.nan)

    def pooled_ece(self, predictor: str, region: str) -> Row:
        """The row of `pooled_ece.csv` for clean scans."""
        return self._pooled_ece[predictor, CLEAN.name, region]

    def has(self, predictor: str, metric: str) -> bool:
        """Whether any sample has that score of the predictor."""
        return self.tables.has(predictor, metric)

    @cached_property
    def factors(self) -> Factors:
        """The levels of each of the cohort's factors."""
        return Factors(self.tables.cases.drop_duplicates("case"), self.study)

    def summary(self, predictor: str, condition: str, region: str, metric: str, subset: str) -> Row:
        """A score over a subset of the cases, such as a group."""
        return self._rows[SCORE][predictor, condition, region, metric, subset]


class PooledView(ResultsView):
    """One model's results over a federation's sites, from the tree of `pooled.yaml`."""

    is_pooled = True

    def __init__(self, name: str, federation: Federation, study: Study) -> None:
        self.pooled = federation.document["models"][name]
        super().__init__(name, study, self.pooled["scores"])
        self.verdicts = Verdicts(federation.judgements[name], ALL_SITES, study.min_cases, self)
        self.absent_from = federation.document["ranking"].get("incomplete", {}).get(name, [])
        self.cohorts, self.subgroups = federation.cohorts[name], federation.subgroups[name]
        self.raters, self.site_count = federation.raters[name], len(self.pooled["sites"])
        self.by_site = rows_where(federation.by_site, model=name)
        is_few = len(study.regions) <= MOST_REGIONS_SHOWN
        self.regions = study.regions if is_few else study.regions[:FEW_REGIONS]
        rises = (self.cell(RISE, self.primary, c, ALL_REGIONS) for c in self.corruptions)
        sent = {metric for cells in rises for metric, cell in cells.items() if cell["n"]}
        self.judged_signals = [(self.primary, m) for m in JUDGED_SIGNALS.values() if m in sent]

    def cell(self, section: str, *place: str) -> Row:
        """What a section of the tree holds at that place. Whatever it lacks is NaN."""
        return cell_at(self.pooled[section], *place)

    def look_up(self, kind: str, predictor: str, condition: str, region: str, metric: str) -> Row:
        """The tree's cell for one aggregate."""
        if kind == PAIRED:
            return self.cell(kind, condition, region, metric)
        if kind == SCORE and region == ALL_REGIONS:
            return self.cell("scores_all_regions", predictor, condition, metric)
        return self.cell("scores" if kind == SCORE else kind, predictor, condition, region, metric)

    def pooled_ece(self, predictor: str, region: str) -> Row:
        """The ECE of all sites' voxels on clean scans, with its bins."""
        return self.cell("pooled_ece", predictor, CLEAN.name, region)

    def has(self, predictor: str, metric: str) -> bool:
        """Whether any site sent that score of the predictor on clean scans."""
        return any(self.score(region, metric, predictor)["n"] > 0 for region in self.task.regions)


class Verdicts:
    """The verdicts on one `site`, which may be the federation. `view` holds the page's tables."""

    def __init__(
        self, judgement: Judgement, site: str, min_cases: int, view: ResultsView | None = None
    ) -> None:
        self.judgement, self.is_pooled, self._view = judgement, site == ALL_SITES, view
        self.fewest_patients = max(min_cases, rule.FEWEST_PATIENTS)
        # By question, and then by condition.
        self.rows = _by_question(judgement.verdicts, site)
        self.papers_rows = _by_question(judgement.paper, site)
        self.falls = self.rows[rule.FELL]
        self.harmful = answered(self.falls, rule.YES)
        # Whether it failed silently anywhere.
        self.silence = rule.overall([r["answer"] for r in self.rows[rule.SILENT_FAILURE].values()])
        # The worst first. At the unjudged, Dice fell and nothing shows whether it noticed.
        self.silent_sites = _sites_of(judgement.silent_failures)
        self.unjudged_sites = _sites_of(judgement.unjudged_falls)

    def unrounded(self, row: Row) -> list[float]:
        """The estimate and interval to print for a verdict.

        It rests on figures as they are sent, and to print those would round twice. So the
        tables' stand in, unless they are others: a sent one may be coarse, or lack a region.
        """
        judged = [row[name] for name in ("estimate", "low", "high")]
        if self._view is None:
            return judged
        signal = SIGNALS.get(row["question"])
        kind, metric = (RISE, JUDGED_SIGNALS[signal]) if signal else (CHANGE, "dice")
        cell = self._view.look_up(kind, row["predictor"], row["condition"], ALL_REGIONS, metric)
        exact = with_interval(cell, kind)
        slack = _SENT_PRECISION * (max(map(abs, judged)) + (kind == RISE))
        is_same = all(abs(a - b) <= slack for a, b in zip(exact, judged, strict=True))
        return exact if is_same else judged


def field_of(kind: str) -> str:
    """The field that holds the estimate of that kind of aggregate."""
    return "percent" if kind == RISE else "mean"


def with_interval(row: Row, kind: str) -> list[float]:
    """An aggregate's estimate, and the two ends of its interval."""
    return [row[field_of(kind) + end] for end in ("", "_low", "_high")]


def regions_by_dice(view: ResultsView) -> tuple[str, ...]:
    """All regions, from the lowest Dice on clean scans up."""
    dice = {region: view.score(region, "dice")["mean"] for region in view.task.regions}
    return tuple(pd.Series(dice, dtype=float).sort_values(kind="stable").index)


def answered(rows: Mapping[str, Row], answer: str) -> list[str]:
    """The conditions whose verdict has that answer."""
    return [condition for condition, row in rows.items() if row["answer"] == answer]


def cell_at(tree: Mapping[str, Any], *place: str) -> Row:
    """What nested mappings hold under these keys. Whatever it lacks is NaN."""
    for key in place:
        tree = tree.get(key, {})
    return defaultdict(lambda: math.nan, {k: v for k, v in tree.items() if v is not None})


def rows_where(table: pd.DataFrame, **values: object) -> pd.DataFrame:
    """The rows of a table whose columns have these values."""
    for column, value in values.items() if not table.empty else ():
        table = table[table[column] == value]
    return table


def _indexed(table: pd.DataFrame, keys: tuple[str, ...]) -> dict[tuple[str, ...], Row]:
    return {tuple(row[key] for key in keys): row for row in records(table)}


def _by_question(table: pd.DataFrame, site: str) -> dict[str, dict[str, Row]]:

    rows = records(table[table["site"] == site])
    return {q: {r["condition"]: r for r in rows if r["question"] == q} for q in rule.QUESTIONS}


def _sites_of(falls: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(r["site"] for r in sorted(falls, key=lambda r: r["dice_change"])))
