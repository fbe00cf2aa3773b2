"""Which subgroups may leave a site: those from which no sum or difference isolates a few."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array, Mask
from segrely.metrics.disclosure.isolation import SAFE, UNSAFE, Sums
from segrely.metrics.summaries import describe
from segrely.metrics.summaries.describe import ALL_CASES, REFERENCE_PRESENT, WITHOUT_TAIL
from segrely.metrics.summaries.missing_predictions import is_missing
from segrely.schemas.factors import POPULATION, subset_name
from segrely.schemas.results.metrics import HEADLINE_METRICS, MASK_METRICS
from segrely.schemas.study import Study

_KEYS = ["predictor", "condition", "region", "subset", "metric"]


def disclosable(
    subgroups: Sequence[Mask], patients: Array, min_cases: int, whole: Mask | None = None
) -> list[bool]:
    """Whether each subgroup may leave beside those before it, without isolating a small group.

    The masks and `patients` have an entry for each case. `whole` leaves anyway, and is all cases
    unless it is given.
    """
    whole = np.ones(patients.size, bool) if whole is None else whole
    sums, answers = Sums(patients, min_cases), []
    if sums.judge(whole) == UNSAFE:
        return [False] * len(subgroups)
    sums.add(whole)
    for subgroup in subgroups:
        answers.append((told := sums.judge(subgroup)) != UNSAFE)
        if told == SAFE:
            sums.add(subgroup)
    return answers


def marked(summary: pd.DataFrame, cases: pd.DataFrame, study: Study) -> pd.DataFrame:
    """`summary.csv` with the column `may_leave`, which is false for the subgroups that may not."""
    safe = set(_safe_subgroups(cases, study))
    places = summary[_KEYS].itertuples(index=False, name=None)
    may_leave = (summary["subset"] == ALL_CASES) | np.array([place in safe for place in places])
    return summary.assign(may_leave=may_leave)[[*_KEYS, "may_leave", *summary.columns.drop(_KEYS)]]


def _safe_subgroups(cases: pd.DataFrame, study: Study) -> Iterator[tuple[str, ...]]:
    columns, patients = describe.metric_columns(cases, study), describe.patient_numbers(cases)
    subsets = describe.subset_masks(cases, study)
    is_known = ((cases["status"] == "both_empty") | is_missing(cases)).to_numpy()
    is_ok, half = (cases["status"] == "ok").to_numpy(), math.ceil(study.min_cases / 2)
    listed = {subset_name(*each) for each in study.sent_levels.values()}
    groups = [name for name in subsets if name.startswith(f"{POPULATION}:") or name in listed]
    known: dict[tuple[int, tuple[bytes, ...]], list[bool]] = {}

    def safe_among(names: list[str], rows: Array, among: Mask, least: int) -> list[str]:
        # Every cell has the same cases in the same order.
        masks = [subsets[name][rows] for name in names]
        key = least, tuple(np.packbits(mask).tobytes() for mask in (among, *masks))
        if key not in known:
            subgroups = [mask[among] for mask in masks]
            known[key] = disclosable(subgroups, patients[rows][among], least)
        return [name for name, is_safe in zip(names, known[key], strict=True) if is_safe]

    keys = ["predictor", "condition"]
    for cell, rows in describe.by_cell(cases, keys, study.regions, all_regions=False):
        for metric in (metric for metric in HEADLINE_METRICS if metric in columns):
            asked = [REFERENCE_PRESENT, *groups, *([WITHOUT_TAIL] if metric == "hd95" else [])]
            # Anyone knows the scores of two empty masks or a missing one, so they hide no other.
            hiding = ~np.isnan(columns[metric][rows]) & ~is_known[rows]
            for among in (np.ones_like(hiding), hiding):
                asked = safe_among(asked, rows, among, study.min_cases)
            if metric in (*MASK_METRICS, "dice_unless_both_empty"):
                # Those of a missed or invented region are known too, and may make up only half.
                asked = safe_among(asked, rows, hiding & is_ok[rows], half)
            for subset in asked:
                yield *cell.values(), subset, metric
