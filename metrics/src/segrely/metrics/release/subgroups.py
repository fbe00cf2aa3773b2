"""Marking the rows of `summary.csv` that may leave a site."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array, Mask
from segrely.metrics.release.disclosure import releasable
from segrely.metrics.summaries.describe import by_cell, patient_numbers
from segrely.metrics.summaries.omissions import is_missing
from segrely.metrics.summaries.subsets import (
    ALL_CASES,
    REFERENCE_PRESENT,
    WITHOUT_TAIL,
    metric_columns,
    subset_masks,
)
from segrely.schemas.metrics import HEADLINE_METRICS
from segrely.schemas.study import Study

_KEYS = ["predictor", "condition", "region", "subset", "metric"]


def marked(summary: pd.DataFrame, cases: pd.DataFrame, study: Study) -> pd.DataFrame:
    """With the column `may_leave`. A subgroup may if no sum or difference isolates a few cases."""
    safe = set(_safe_subgroups(cases, study))
    places = summary[_KEYS].itertuples(index=False, name=None)
    may_leave = (summary["subset"] == ALL_CASES) | np.array([place in safe for place in places])
    return summary.assign(may_leave=may_leave)[[*_KEYS, "may_leave", *summary.columns.drop(_KEYS)]]


def _safe_subgroups(cases: pd.DataFrame, study: Study) -> Iterator[tuple[str, ...]]:
    columns, patients = metric_columns(cases, study), patient_numbers(cases)
    subsets = subset_masks(cases)
    is_known = ((cases["status"] == "both_empty") | is_missing(cases)).to_numpy()
    listed = {f"group:{name}" for name in study.group_names}
    groups = [name for name in subsets if name.startswith("population:") or name in listed]
    known: dict[tuple[bytes, ...], list[bool]] = {}

    def safe_among(names: list[str], rows: Array, among: Mask) -> list[str]:
        # Every cell has the same cases in the same order.
        masks = [subsets[name][rows] for name in names]
        key = tuple(np.packbits(mask).tobytes() for mask in (among, *masks))
        if key not in known:
            known[key] = releasable(
                [m[among] for m in masks], patients[rows][among], study.min_cases
            )
        return [name for name, is_safe in zip(names, known[key], strict=True) if is_safe]

    for cell, rows in by_cell(cases, ["predictor", "condition"], study.regions, all_regions=False):
        for metric in (metric for metric in HEADLINE_METRICS if metric in columns):
            asked = [REFERENCE_PRESENT, *groups, *([WITHOUT_TAIL] if metric == "hd95" else [])]
            # Anyone knows the scores of two empty masks or a missing one, so they hide no other.
            hiding = ~np.isnan(columns[metric][rows]) & ~is_known[rows]
            for subset in safe_among(safe_among(asked, rows, np.ones_like(hiding)), rows, hiding):
                yield *cell.values(), subset, metric
