"""The differences between models, as they may leave in `comparison.yaml`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from segrely.metrics.release.case_scores import resolution_of
from segrely.metrics.release.near_duplicates import Patients, without_lone_differences
from segrely.metrics.release.sent_moments import moments
from segrely.metrics.summaries.describe import patient_numbers, records
from segrely.metrics.summaries.effects import differences


def sent_differences(
    tests: pd.DataFrame, models: Mapping[str, pd.DataFrame], min_cases: int
) -> pd.DataFrame:
    """`tests` with the moments that may leave, and with `may_leave`. `models` hold their cases."""
    keys, rows = ["condition", "region", "case"], []
    for _, of_pair in tests.groupby(["first", "second"], sort=False):
        first, second = (models[of_pair[side].iloc[0]] for side in ("first", "second"))
        # The difference of these is 2 where both models rightly leave the region empty.
        first = first.assign(empty=1.0 * (first["status"] == "both_empty"))
        second = second.assign(empty=-1.0 * (second["status"] == "both_empty"))
        pairs = differences(first, second, keys, [*of_pair["metric"].unique(), "empty"])
        cells = dict(iter(pairs.sort_values(["patient", "case"]).groupby(keys[:2])))
        for row in records(of_pair):
            own = cells[row["condition"], row["region"]]
            rows.append(row | _sent(own, row["metric"], Patients(patient_numbers(own), min_cases)))
    return pd.DataFrame(rows)


def _sent(pairs: pd.DataFrame, metric: str, patients: Patients) -> dict[str, Any]:
    values = pairs[metric].to_numpy(float)
    is_secret = ~np.isnan(values) & (pairs["empty"].to_numpy() < 2)
    if not is_secret.any():
        return {"may_leave": True}
    step, negligible = resolution_of(metric)
    # Set against no difference at all, which is what two like models give for the others.
    runs, secrets = np.array([[0 * values], [values]]), np.array([[is_secret]] * 2)
    sent = without_lone_differences(runs, secrets, patients, step, negligible)
    found = moments(sent.values[1], patients, step if sent.is_coarse[1, 0] else None)
    return found | {"may_leave": 2 * int(patients.count(is_secret)) >= patients.min_cases}
