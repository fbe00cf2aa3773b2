"""Mean, median, SD and intervals of many cells of a table, for all cases and for subgroups."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array, Mask
from segrely.metrics.case.records import LEADERBOARD
from segrely.metrics.scores.segmentation import LEADERBOARD_PENALTY_MM
from segrely.metrics.statistics import intervals
from segrely.metrics.statistics.intervals import Interval, Sample
from segrely.metrics.summaries.factors import Factors
from segrely.schemas.results import metrics
from segrely.schemas.study import NONE, Study

# The "region" that takes the values of all regions together.
ALL_REGIONS = "all"
# With fewer patients, or more skew than Cochran's rule allows, Student's interval is too narrow.
SMALL_COHORT, _PATIENTS_PER_SQUARED_SKEW = 100, 25
_CELLS_AT_ONCE = 64
ALL_CASES, REFERENCE_PRESENT, WITHOUT_TAIL = "all", "reference_present", "without_tail"


@dataclass(frozen=True, eq=False)
class Cell:
    """Some rows of one column. Cells share their arrays, so that they take no memory."""

    keys: Mapping[str, Any]
    column: Array
    patients: Array
    rows: Array
    # The values lie from 0 to this, where that is known.
    largest: float | None = None

    def sample(self) -> Sample:
        """The values that are not NaN, and their patients."""
        defined = self.rows[~np.isnan(self.column[self.rows])]
        return self.column[defined], self.patients[defined]

    def patient_means(self) -> Array:
        """One value for each patient."""
        return _patient_means(*self.sample())


def described(cells: Iterable[Cell]) -> pd.DataFrame:
    """A row for each cell, in their order.

    `mean_low` and `mean_high` are Gaffke's where the values have a bound, and else Student's.
    `usual_low` and `usual_high` are always Student's.
    """
    listed, digests = list(cells), []
    # By the digest of the sample, whether its median gets an interval, and its bound.
    distinct: dict[tuple[bytes, bool, float | None], Cell] = {}
    for cell in listed:
        # Many subsets hold all cases, and many scores are constant.
        digest = hashlib.sha1(np.concatenate(cell.sample()).data, usedforsecurity=False).digest()
        digests.append((digest, cell.keys.get("region") != ALL_REGIONS, cell.largest))
        distinct.setdefault(digests[-1], cell)
    rows = {key: _moments(*cell.sample()) for key, cell in distinct.items()}
    # Cells with equally many patients share their work.
    alike = defaultdict(list)
    # In order of size, since the resamples of one size are kept at a time.
    for key, row in sorted(rows.items(), key=lambda item: item[1]["patients"]):
        if row["patients"] < 2:
            continue
        values, patients = distinct[key].sample()
        _, has_median_interval, largest = key
        row["rough"] &= not largest
        if has_median_interval:
            row["median_low"], row["median_high"] = intervals.median_interval(values, patients)
        bound = np.array(largest or math.nan)
        row["usual_low"], row["usual_high"] = map(float, intervals.usual_ends(row, bound))
        # The patients' means need not average as the values do, if some have more.
        if largest and not np.ptp(np.unique(patients, return_counts=True)[1]):
            alike[row["patients"], largest].append(key)
        else:
            row["mean_low"], row["mean_high"] = map(float, intervals.mean_ends(row, bound))
    for (_, largest), keys in alike.items():
        for first in range(0, len(keys), _CELLS_AT_ONCE):
            batch = keys[first : first + _CELLS_AT_ONCE]
            ends = bounded_intervals([distinct[key].sample() for key in batch], largest)
            for key, (low, high) in zip(batch, ends, strict=True):
                rows[key] |= {"mean_low": low, "mean_high": high}
    return pd.DataFrame([{**c.keys, **rows[key]} for c, key in zip(listed, digests, strict=True)])


def bounded_intervals(samples: Sequence[Sample], largest: float) -> list[Interval]:
    """Gaffke's intervals of the patients' means, for samples of equally many patients."""
    means = np.array([_patient_means(*sample) for sample in samples])
    scales = np.array([max(largest, values.max()) for values, _ in samples])
    low, high = intervals.gaffke_ends((means / scales[:, None]).clip(0, 1))
    return list(zip((low * scales).tolist(), (high * scales).tolist(), strict=True))


def _patient_means(values: Array, patients: Array) -> Array:
    """A patient's repeat scans are one observation."""
    index = np.unique(patients, return_inverse=True)[1]
    return np.bincount(index, values) / np.bincount(index)


def by_cell(
    table: pd.DataFrame, keys: Sequence[str], regions: Sequence[str], *, all_regions: bool = True
) -> Iterator[tuple[dict[str, str], Array]]:
    """The row numbers of each combination of the keys, for each region and then for all."""
    region_of = pd.Categorical(table["region"], regions).codes
    for names, rows in sorted(table.groupby([*keys, *keys[:1]], observed=True).indices.items()):
        found = dict(zip(keys, names, strict=False))
        for number, region in enumerate(regions):
            yield found | {"region": region}, rows[region_of[rows] == number]
        if all_regions:
            yield found | {"region": ALL_REGIONS}, rows


def records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """`table.to_dict("records")`, which takes five times as long."""
    names, rows = list(table.columns), table.to_numpy(object, na_value=math.nan).tolist()
    return [dict(zip(names, row, strict=True)) for row in rows]


def patient_numbers(table: pd.DataFrame) -> Array:
    """Each row's patient, as a number from 0."""
    return np.asarray(pd.factorize(table["patient"])[0])


def error_parts(values: Array, index: Array) -> Array:
    """Parts whose squares add up to the mean's variance, and whose products to a covariance.

    `index` numbers the values' patients from 0. Where all have equally many values, this is the
    variance of Student's test on the patients' means. Otherwise it is the mean of two estimates:
    the jackknife, which is too small if a patient with many scans is ordinary, and that of
    equally variable patients, which is too small if that patient is an outlier.
    """
    sizes = np.bincount(index)
    if (count := sizes.size) < 2:
        return np.array([math.nan])
    means, weights = np.bincount(index, values) / sizes, sizes / values.size
    mean, plain = math.fsum(values.tolist()) / values.size, math.fsum(means.tolist()) / count
    jackknife = weights / (1 - weights) * (means - mean) * math.sqrt((count - 1) / count)
    alike = (means - plain) * math.sqrt(int(sizes @ sizes) / (count - 1)) / values.size
    return np.concatenate([jackknife, alike]) / math.sqrt(2)


def _moments(values: Array, patients: Array) -> dict[str, Any]:
    found, index = np.unique(patients, return_inverse=True)
    row: dict[str, Any] = {"n": values.size, "patients": found.size}
    names = "mean", "mean_low", "mean_high", "sd", "se", "usual_low", "usual_high"
    row |= dict.fromkeys((*names, "median", "median_low", "median_high"), math.nan)
    row["rough"] = True
    if not values.size:
        return row
    ranked, mean = np.sort(values), math.fsum(values.tolist()) / values.size
    middle = ranked[(values.size - 1) // 2 :][: 2 - values.size % 2]
    row |= {"mean": mean, "median": float(middle.mean())}
    if values.size > 1:
        squares, cubes = (float(((ranked - mean) ** power).sum()) for power in (2, 3))
        row["sd"] = math.sqrt(squares / (values.size - 1))
        row["se"] = math.sqrt(np.sort(error_parts(values, index) ** 2).sum())
        skew_squared = values.size * (cubes / squares) ** 2 / squares if squares > 1e-100 else 0
        row["rough"] = found.size < max(SMALL_COHORT, _PATIENTS_PER_SQUARED_SKEW * skew_squared)
    return row


def metric_columns(cases: pd.DataFrame, study: Study) -> dict[str, Array]:
    """The columns of scores that the study defines, and those derived from them."""
    names = metrics.of_convention(study.convention, metrics.METRICS)
    unused = metrics.CAPTURE_METRICS if study.decisions == NONE else ()
    columns = {name: cases[name].to_numpy(float) for name in names if name not in unused}

    def share(is_true: Mask, where: str) -> Array:
        return np.where(np.isnan(columns[where]), np.nan, is_true)

    lesions, is_both_empty = columns["tp"] + columns["fn"], cases["status"] == "both_empty"
    is_penalty = ~cases["status"].isin(["ok", "both_empty"]).to_numpy()
    if study.convention == LEADERBOARD:
        is_penalty |= columns["hd95"] == LEADERBOARD_PENALTY_MM
    aurocs = "auroc", "auroc_disagreement"
    return columns | {
        "dice_unless_both_empty": np.where(is_both_empty, np.nan, columns["dice"]),
        "hd95_penalty": share(is_penalty, "hd95"),
        "hd95_capped": np.minimum(columns["hd95"], metrics.TAIL_MM),
        "hd95_over_50": share(columns["hd95"] > metrics.TAIL_MM, "hd95"),
        "multifocal_miss": share((lesions >= 2) & (columns["fn"] >= 1), "fn"),
        **{f"{name}_above_chance": share(columns[name] > 0.5, name) for name in aurocs},
    }


def with_information(cases: pd.DataFrame) -> set[str]:
    """The predictors that have a map of mutual information."""
    return set(cases.loc[cases["mutual_information"].notna(), "predictor"])


def summary_table(cases: pd.DataFrame, study: Study) -> pd.DataFrame:
    """One row per predictor, condition, region, subset and metric."""
    return described(_cells(cases, study))


def subset_masks(cases: pd.DataFrame, study: Study) -> dict[str, Mask]:
    """The rows of each subset but that of all cases, in the order in which they may leave."""
    return {
        REFERENCE_PRESENT: (cases["reference_volume_mm3"] > 0).to_numpy(),
        WITHOUT_TAIL: cases["hd95"].to_numpy(float) <= metrics.TAIL_MM,
        **Factors(cases, study).subsets(),
    }


def _cells(cases: pd.DataFrame, study: Study) -> Iterator[Cell]:
    columns, patients = metric_columns(cases, study), patient_numbers(cases)
    largest = metrics.largest_values(study.task)
    informed, subsets = with_information(cases), subset_masks(cases, study)
    for keys, rows in by_cell(cases, ["predictor", "condition"], study.regions):
        rows_of = {ALL_CASES: rows}
        if keys["region"] != ALL_REGIONS:
            rows_of |= {name: rows[chosen[rows]] for name, chosen in subsets.items()}
        for metric, column in columns.items():
            if metric in metrics.INFORMATION_METRICS and keys["predictor"] not in informed:
                continue
            for subset, own in rows_of.items():
                if _is_given(subset, metric):
                    named = {**keys, "subset": subset, "metric": metric}
                    yield Cell(named, column, patients, own, largest.get(metric))


def _is_given(subset: str, metric: str) -> bool:
    if subset == WITHOUT_TAIL:
        return metric == "hd95"
    return subset in (ALL_CASES, REFERENCE_PRESENT) or metric in metrics.HEADLINE_METRICS
