"""Which subgroups may leave a site: those from which no sum or difference isolates a few."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy import linalg

from segrely.core.image.volume import Array, Mask
from segrely.metrics.summaries import describe
from segrely.metrics.summaries.describe import ALL_CASES, REFERENCE_PRESENT, WITHOUT_TAIL
from segrely.metrics.summaries.missing_predictions import is_missing
from segrely.schemas.results.metrics import HEADLINE_METRICS, MASK_METRICS
from segrely.schemas.study import Study

# Beyond this many combinations of small parts, a subgroup is withheld without trying them all.
_MOST_COMBINATIONS = 5000
_KEYS = ["predictor", "condition", "region", "subset", "metric"]


def disclosable(
    subgroups: Sequence[Mask], patients: Array, min_cases: int, whole: Mask | None = None
) -> list[bool]:
    """Whether each subgroup may leave beside those before it, without isolating a small group.

    The masks and `patients` have an entry for each case. `whole` leaves anyway, and is all cases
    unless it is given.
    """
    disclosed, answers = [np.ones(patients.size, bool) if whole is None else whole], []
    for subgroup in subgroups:
        answers.append(not _isolates_few([*disclosed, subgroup], patients, min_cases))
        disclosed += [subgroup] if answers[-1] else []
    return answers


def _isolates_few(groups: Sequence[Mask], patients: Array, min_cases: int) -> bool:
    """The groups cut the cohort into parts, and any combination weighs a part's cases alike."""
    if not patients.size:
        return False
    parts, part_of = np.unique(np.column_stack(groups), axis=0, return_inverse=True)
    members = [set(patients[part_of.ravel() == part].tolist()) for part in range(len(parts))]
    is_small = np.array([len(each) < min_cases for each in members])
    parts = parts.astype(float)

    def isolable(chosen: Mask) -> Mask:
        """The parts that are touched by combinations that are zero outside the chosen ones."""
        free = linalg.null_space(parts[~chosen]) if not chosen.all() else np.eye(len(groups))
        return np.asarray((np.abs(parts @ free) > 1e-9).any(axis=1))

    suspects = np.flatnonzero(isolable(is_small)).tolist() if is_small.any() else []
    tried = 0
    for size in range(1, len(suspects) + 1):
        tried += math.comb(len(suspects), size)
        if tried > _MOST_COMBINATIONS:
            return True
        few = [
            chosen
            for chosen in itertools.combinations(suspects, size)
            if len(set().union(*(members[part] for part in chosen))) < min_cases
        ]
        if not few:
            break
        if any(isolable(np.isin(np.arange(len(parts)), chosen)).any() for chosen in few):
            return True
    return False


def marked(summary: pd.DataFrame, cases: pd.DataFrame, study: Study) -> pd.DataFrame:
    """`summary.csv` with the column `may_leave`, which is false for the subgroups that may not."""
    safe = set(_safe_subgroups(cases, study))
    places = summary[_KEYS].itertuples(index=False, name=None)
    may_leave = (summary["subset"] == ALL_CASES) | np.array([place in safe for place in places])
    return summary.assign(may_leave=may_leave)[[*_KEYS, "may_leave", *summary.columns.drop(_KEYS)]]


def _safe_subgroups(cases: pd.DataFrame, study: Study) -> Iterator[tuple[str, ...]]:
    columns, patients = describe.metric_columns(cases, study), describe.patient_numbers(cases)
    subsets = describe.subset_masks(cases)
    is_known = ((cases["status"] == "both_empty") | is_missing(cases)).to_numpy()
    is_ok, half = (cases["status"] == "ok").to_numpy(), math.ceil(study.min_cases / 2)
    listed = {f"group:{name}" for name in study.group_names}
    groups = [name for name in subsets if name.startswith("population:") or name in listed]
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
