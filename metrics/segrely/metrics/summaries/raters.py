"""A cohort's `raters.csv`: the raters' agreement, the model's with them, and the gap between."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from segrely.core.image.volume import Array
from segrely.metrics.statistics.intervals import TAIL, mean_ends, student_factor
from segrely.metrics.statistics.verdicts import HARM_IN_DICE
from segrely.metrics.summaries.describe import ALL_REGIONS, by_cell, error_parts, patient_numbers
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results.raters import ALONE, DELTA, RATER_COLUMNS, RATER_METRICS, WITH_ALL
from segrely.schemas.results.submission import MOST_REGIONS_IN_FULL


def judged_regions(regions: Sequence[str]) -> list[str]:
    """The regions whose figures a site may send, with all together first."""
    return [ALL_REGIONS, *(regions if 1 < len(regions) <= MOST_REGIONS_IN_FULL else ())]


def rater_columns(by_case: Sequence[Mapping[str, Array]], rows_each: int) -> pd.DataFrame:
    """The raters' columns of `cases.csv`, from each case's. Without further masks there is none."""
    blank = np.ones(rows_each)
    columns = {
        name: np.concatenate([own.get(name, blank * ALONE.get(name, math.nan)) for own in by_case])
        for name in RATER_COLUMNS
        if any(name in own for own in by_case)
    }
    return pd.DataFrame(columns).astype({name: int for name in ALONE if name in columns})


def raters_table(cases: pd.DataFrame, regions: Sequence[str]) -> pd.DataFrame:
    """A row for each predictor, condition, region and metric. Empty without a second rater.

    A corruption changes no rater's mask, so it has only the gap and the model's mean Dice.
    """
    if DELTA not in cases:
        return pd.DataFrame()
    columns = {name: cases[name].to_numpy(float) for name in RATER_METRICS if name in cases}
    patients = patient_numbers(cases)
    table = pd.DataFrame(
        {**keys, "metric": name, **patient_moments(columns[name][rows], patients[rows])}
        for keys, rows in by_cell(cases, ["predictor", "condition"], regions)
        for name in (columns if keys["condition"] == CLEAN.name else (DELTA, WITH_ALL))
    )
    return with_intervals(table)


def patient_moments(values: Array, patients: Array) -> dict[str, Any]:
    """The moments of the values that are not NaN. `harmed` counts the patients with a wide gap."""
    is_defined = ~np.isnan(values)
    values, index = values[is_defined], np.unique(patients[is_defined], return_inverse=True)[1]
    means = np.bincount(index, values) / np.bincount(index)
    return {
        "n": values.size,
        "patients": means.size,
        "mean": math.fsum(values.tolist()) / values.size if values.size else math.nan,
        "sd": float(values.std(ddof=1)) if values.size > 1 else math.nan,
        "se": math.sqrt(math.fsum((error_parts(values, index) ** 2).tolist())),
        "harmed": int((means > HARM_IN_DICE).sum()),
    }


def with_intervals(table: pd.DataFrame) -> pd.DataFrame:
    """Add Student's interval where a row lacks one. The gap also gets Wald's, as FDA has it.

    Both miss a failure too rare to have shown. The bounded one allows for that.
    """
    mean, se, is_gap = table["mean"], table["se"], table["metric"] == DELTA
    margin = student_factor(table["patients"].to_numpy(float) - 1) * se
    ends = {}
    for end, sign in (("low", -1), ("high", 1)):
        usual = table[end].fillna(mean + sign * margin) if end in table else mean + sign * margin
        ends[end] = usual.where(is_gap, usual.clip(0, 1))
    se = table.get("wald_se", se)
    for end, sign in (("wald_low", -1), ("wald_high", 1)):
        ends[end] = (mean + sign * special.ndtri(1 - TAIL) * se).where(is_gap)
    # A gap lies from −1 to 1.
    shifted = {"patients": table["patients"], "mean": mean + 1, "se": se}
    bounded = mean_ends({k: v.to_numpy(float) for k, v in shifted.items()}, np.array(2.0))
    for end, values in zip(("bounded_low", "bounded_high"), bounded, strict=True):
        ends[end] = pd.Series(values - 1, table.index).where(is_gap)
    table = table.assign(**ends, harmed=table.pop("harmed").where(is_gap))
    return table.astype(dict.fromkeys(("n", "patients", "harmed"), "Int64"))
