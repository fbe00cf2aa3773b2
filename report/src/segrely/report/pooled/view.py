"""Look-ups into one model's pooled results."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from segrely.metrics.pooling.federation import Federation
from segrely.metrics.summaries.describe import ALL_REGIONS
from segrely.report.findings import Findings
from segrely.report.view import PAIRED, SCORE, rows_where
from segrely.report.wording import FEW_REGIONS, MOST_REGIONS_SHOWN
from segrely.schemas.conditions import CLEAN
from segrely.schemas.metrics import JUDGED_SIGNALS
from segrely.schemas.predictors import DEFAULT_PREDICTORS, headline, in_order
from segrely.schemas.results import ALL_SITES
from segrely.schemas.study import Study

Cell = dict[str, Any]


def cell_at(tree: Mapping[str, Any], *place: str) -> Cell:
    """Whatever it lacks is NaN."""
    for key in place:
        tree = tree.get(key, {})
    return defaultdict(lambda: math.nan, {k: v for k, v in tree.items() if v is not None})


class ModelView:
    def __init__(self, name: str, federation: Federation, study: Study) -> None:
        self.name, self.study, pooled = name, study, federation.document["models"][name]
        self.pooled, self.judgement = pooled, federation.judgements[name]
        self.findings = Findings(self.judgement, ALL_SITES, study.min_cases, self)
        self.absent_from = federation.document["ranking"].get("incomplete", {}).get(name, [])
        self.cohorts = federation.cohorts[name]
        self.task, is_few = study.task, len(study.regions) <= MOST_REGIONS_SHOWN
        # Those that are shown in detail.
        self.regions = study.regions if is_few else study.regions[:FEW_REGIONS]
        self.by_site = rows_where(federation.by_site, model=name)
        self.headline = headline(pooled["scores"])
        papers = (name for name in pooled["scores"] if name in DEFAULT_PREDICTORS)
        self.predictors = in_order([*papers, self.headline])
        self.all_predictors = in_order(pooled["scores"])
        self.conditions = [each.name for each in study.conditions]
        self.corruptions = [each.name for each in study.conditions if each != CLEAN]
        self.has_scores = self.has(self.headline, "dice")
        pairs = ((p, m) for m in ("uncertainty", "disagreement") for p in self.predictors)
        self.signals = [pair for pair in pairs if self.has(*pair)]
        rises = (self.cell("rise", self.headline, c, ALL_REGIONS) for c in self.corruptions)
        sent = {metric for cells in rises for metric, cell in cells.items() if cell["n"]}
        self.judged_signals = [(self.headline, m) for m in JUDGED_SIGNALS.values() if m in sent]

    def cell(self, section: str, *place: str) -> Cell:
        return cell_at(self.pooled[section], *place)

    def look_up(self, kind: str, predictor: str, condition: str, region: str, metric: str) -> Cell:
        if kind == PAIRED:
            return self.cell(kind, condition, region, metric)
        if kind == SCORE and region == ALL_REGIONS:
            return self.cell("scores_all_regions", predictor, condition, metric)
        return self.cell("scores" if kind == SCORE else kind, predictor, condition, region, metric)

    def has(self, predictor: str, metric: str) -> bool:
        return any(
            self.cell("scores", predictor, CLEAN.name, r, metric)["n"] > 0
            for r in self.task.regions
        )
