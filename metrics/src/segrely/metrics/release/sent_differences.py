"""The differences between models, as they may leave in `comparison.yaml`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from segrely.metrics.release.case_scores import DISTANCES, CaseScores
from segrely.metrics.release.sent_moments import moments
from segrely.metrics.summaries.describe import records
from segrely.schemas.study import Study
from segrely.schemas.submission import TABLES


def sent_differences(
    tests: pd.DataFrame, models: Mapping[str, pd.DataFrame], study: Study
) -> pd.DataFrame:
    """`tests` with the moments that may leave, and with `may_leave`. `models` hold their cases."""
    cases = [own.assign(predictor=name) for name, own in models.items()]
    scores = CaseScores(pd.concat(cases, ignore_index=True), study, list(models))
    return pd.DataFrame(row | _sent(scores, row) for row in records(tests))


def _sent(scores: CaseScores, row: Mapping[str, Any]) -> dict[str, Any]:
    runs = [scores.runs[row[side], row["condition"]] for side in ("first", "second")]
    metric, region = row["metric"], scores.regions.index(row["region"])
    found = scores.between_models(metric, *runs)
    is_telling = ~np.isnan(found.values[region]) & ~scores.is_both_empty[runs, region].all(axis=0)
    if not is_telling.any():
        return {"may_leave": True}
    step = scores.of(metric).step if found.is_coarse[region] else None
    cell = moments(found.values[[region]], scores.patients, step, on_grid=metric in DISTANCES)
    may_leave = 2 * int(scores.patients.count(is_telling)) >= scores.patients.min_cases
    return TABLES["ensemble_less_single"].as_sent(cell, metric) | {"may_leave": may_leave}
