"""Separately run models against each other, on the same cases."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from segrely.metrics.statistics.bootstrap import resampled_means
from segrely.metrics.statistics.ranking import criteria_of, ranking
from segrely.metrics.summaries.paired import tested_differences, with_holm
from segrely.schemas.conditions import CLEAN
from segrely.schemas.study import Study


def comparison_table(models: Mapping[str, pd.DataFrame], study: Study) -> pd.DataFrame:
    """First minus second, for each pair. Holm's correction covers all pairs of a condition."""
    tests = pd.concat(
        tested_differences(models[first], models[second], study, of_one_model=False).assign(
            first=first, second=second
        )
        for first, second in itertools.combinations(models, 2)
    )
    tests = with_holm(tests.reset_index(drop=True))
    return tests[["first", "second", *tests.columns.drop(["first", "second"])]]


def local_ranking(
    models: Mapping[str, pd.DataFrame], regions: Sequence[str]
) -> list[dict[str, Any]]:
    """On clean scans, with its stability as patients are resampled."""
    columns = []
    for cases in models.values():
        clean = cases[cases["condition"] == CLEAN.name].sort_values("case")
        by_region = dict(iter(clean.groupby("region")))
        columns += [
            by_region[region][metric].to_numpy(float) for region, metric in criteria_of(regions)
        ]
    patients = by_region[regions[0]]["patient"].to_numpy()
    means = np.array([pd.Series(column).mean() for column in columns])
    shape = len(models), len(criteria_of(regions))
    resampled = resampled_means(columns, patients).T
    return ranking(
        list(models), means.reshape(shape), resampled.reshape(len(resampled), *shape), regions
    )
