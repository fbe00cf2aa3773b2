"""The summary of every metric, for all cases and for subgroups."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from segrely.core.volume import Array, Mask
from segrely.metrics.summaries.describe import (
    ALL_REGIONS,
    Cell,
    by_cell,
    described,
    patient_numbers,
)
from segrely.metrics.summaries.disclosure import releasable
from segrely.schemas import metrics
from segrely.schemas.study import NONE, Study

ALL_CASES, REFERENCE_PRESENT, WITHOUT_TAIL = "all", "reference_present", "without_tail"
# A subset of these is named `population:ssa`.
GROUPINGS = ("population", "group")


def metric_columns(cases: pd.DataFrame, study: Study) -> dict[str, Array]:
    """Those of `cases` that the study defines, and those derived from them."""
    names = metrics.of_convention(study.convention, metrics.METRICS)
    unused = metrics.CAPTURE_METRICS if study.decisions == NONE else ()
    columns = {name: cases[name].to_numpy(float) for name in names if name not in unused}

    def share(is_true: Mask, where: str) -> Array:
        return np.where(np.isnan(columns[where]), np.nan, is_true)

    lesions = columns["tp"] + columns["fn"]
    return columns | {
        "dice_unless_both_empty": np.where(
            cases["status"] == "both_empty", np.nan, columns["dice"]
        ),
        "hd95_over_50": share(columns["hd95"] > metrics.TAIL_MM, "hd95"),
        "multifocal_miss": share((lesions >= 2) & (columns["fn"] >= 1), "fn"),
        "auroc_above_chance": share(columns["auroc"] > 0.5, "auroc"),
        "auroc_disagreement_above_chance": share(
            columns["auroc_disagreement"] > 0.5, "auroc_disagreement"
        ),
    }


def with_information(cases: pd.DataFrame) -> set[str]:
    """The predictors that have a map of mutual information."""
    return set(cases.loc[cases["mutual_information"].notna(), "predictor"])


def summary_table(cases: pd.DataFrame, study: Study) -> pd.DataFrame:
    """One row per predictor, condition, region, subset and metric. `may_leave` the site, or not."""
    return described(_cells(cases, study))


def _cells(cases: pd.DataFrame, study: Study) -> Iterator[Cell]:
    columns, patients = metric_columns(cases, study), patient_numbers(cases)
    informed, disclosure = with_information(cases), _Disclosure(study.min_cases)
    is_present = (cases["reference_volume_mm3"] > 0).to_numpy()
    is_both_empty, groups = (cases["status"] == "both_empty").to_numpy(), _groups(cases)
    leaving = [
        n for n in groups if not n.startswith("group:") or n[len("group:") :] in study.groups
    ]
    for keys, rows in by_cell(cases, ["predictor", "condition"]):
        subsets = {REFERENCE_PRESENT: is_present[rows]} | {n: g[rows] for n, g in groups.items()}
        subsets[WITHOUT_TAIL] = columns["hd95"][rows] <= metrics.TAIL_MM
        rows_of = {name: rows[chosen] for name, chosen in subsets.items()}
        for metric, column in columns.items():
            if metric in metrics.INFORMATION_METRICS and keys["predictor"] not in informed:
                continue
            allowed = {ALL_CASES: True}
            if keys["region"] != ALL_REGIONS:
                allowed[REFERENCE_PRESENT] = False
            if keys["region"] != ALL_REGIONS and metric in metrics.HEADLINE_METRICS:
                tail = [WITHOUT_TAIL] if metric == "hd95" else []
                sent = {name: subsets[name] for name in (REFERENCE_PRESENT, *leaving, *tail)}
                # Anyone knows the scores of two empty masks, so those cases hide no other's.
                hiding = ~np.isnan(column[rows]) & ~is_both_empty[rows]
                allowed |= dict.fromkeys([*tail, *groups], False)
                allowed |= disclosure.allowed(sent, patients[rows], hiding)
            for name, may_leave in allowed.items():
                named = {**keys, "subset": name, "metric": metric, "may_leave": may_leave}
                yield Cell(named, column, patients, rows_of.get(name, rows))


def _groups(cases: pd.DataFrame) -> dict[str, Mask]:
    """The larger ones first. Groups are named in lower case, as the study lists them."""
    groups: dict[str, Mask] = {}
    for grouping in GROUPINGS:
        names = cases[grouping].astype(str).str.lower()
        sizes = sorted(names[names != ""].value_counts().items(), key=lambda s: (-s[1], s[0]))
        groups |= {f"{grouping}:{name}": (names == name).to_numpy() for name, _ in sizes}
    return groups


@dataclass
class _Disclosure:
    min_cases: int
    _known: dict[tuple[bytes, ...], list[bool]] = field(default_factory=dict)

    def allowed(self, subsets: dict[str, Mask], patients: Array, defined: Mask) -> dict[str, bool]:
        """A subgroup must be safe among all cases, and among those where the metric is defined."""
        answers = self._releasable(list(subsets.values()), patients, np.ones_like(defined))
        safe = [name for name, answer in zip(subsets, answers, strict=True) if answer]
        answers = self._releasable([subsets[name] for name in safe], patients, defined)
        return dict(zip(safe, answers, strict=True))

    def _releasable(self, subsets: list[Mask], patients: Array, among: Mask) -> list[bool]:
        # Every cell has the same cases in the same order.
        key = tuple(np.packbits(mask).tobytes() for mask in (among, *subsets))
        if key not in self._known:
            chosen = [subset[among] for subset in subsets]
            self._known[key] = releasable(chosen, patients[among], self.min_cases)
        return self._known[key]
