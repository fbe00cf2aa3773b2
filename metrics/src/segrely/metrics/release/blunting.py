"""Leaving out what would be one more equation for the patients' values.

A resampled interval, a rank test and a curve that bends at a patient's value each are one.
"""

import numpy as np
import pandas as pd

from segrely.core.task.task import Task
from segrely.metrics.statistics.intervals import correlation_ends, mean_ends, rise_ends
from segrely.metrics.statistics.significance import sign_test_p
from segrely.metrics.summaries.paired import with_holm
from segrely.schemas.metrics import largest_values
from segrely.schemas.sections import Section

# How finely one patient's part in a coarsened mean can be told.
SHARE_RESOLUTION, MM_RESOLUTION = 0.1, 10.0


def from_moments(table: pd.DataFrame, section: Section, task: Task) -> pd.DataFrame:
    """With its intervals and tests made anew, from the counts and moments that leave too."""
    if table.empty:
        return table
    names = [name for name in ("n", "patients", *section.numbers) if name in table]
    fields = {name: table[name].to_numpy(float, na_value=np.nan) for name in names}
    if "mean_low" in section.numbers:
        largest = table["metric"].map(largest_values(task)) if section.holds_scores else np.nan
        ends = mean_ends(fields, np.asarray(largest, float))
    elif "percent_low" in section.numbers:
        ends = rise_ends(fields)
    elif "rho_low" in section.numbers:
        ends = correlation_ends(fields)
    else:
        return table
    low, high = (np.where(np.isfinite(end), end, np.nan) for end in ends)
    table = table.assign(**{f"{section.fields[0]}_low": low, f"{section.fields[0]}_high": high})
    if "p" in section.numbers:
        p = np.where(fields["n"] > 0, sign_test_p(fields["wins"], fields["losses"]), np.nan)
        table = with_holm(table.assign(p=p))
    return table


def coarsened(
    table: pd.DataFrame, chosen: pd.Series | bool, columns: list[str], resolution: float
) -> pd.DataFrame:
    """Means of `n` values, rounded in the chosen rows so that their sums move in such steps."""
    if table.empty:
        return table
    step = resolution / table["n"].astype(float).clip(lower=1)
    rounded = {name: (table[name] / step).round() * step for name in columns}
    return table.assign(**{name: np.where(chosen, rounded[name], table[name]) for name in columns})
