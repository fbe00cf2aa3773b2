"""The totals of calibration bins, as they may leave."""

from typing import Any

import numpy as np
import pandas as pd

from segrely.metrics.case.records import BIN_ROWS, FIRST_BIN
from segrely.metrics.scores.calibration import BINS, calibration_error

# With more of a bin's voxels, its totals are nearly that patient's own.
_LARGEST_SHARE = 0.9


def merged_bins(cell: dict[str, Any], bins: pd.DataFrame, min_cases: int) -> dict[str, Any] | None:
    """A bin that a few patients fill joins the nearest that many do. None if there is none.

    `bins` are the cell's rows of `calibration.csv`.
    """
    places = (bins["bin_low"] * BINS).round().to_numpy(int) - FIRST_BIN
    is_shared = (bins["patients"] >= min_cases) & (bins["largest_share"] <= _LARGEST_SHARE)
    if is_shared.all() or min_cases == 1:
        return cell
    if not (shared := places[is_shared]).size:
        return None
    totals = np.array([cell[name] for name in BIN_ROWS], float)
    for place in places[~is_shared]:
        totals[:, shared[np.abs(shared - place).argmin()]] += totals[:, place]
        totals[:, place] = 0
    lost = cell.get("lost", 0)
    ece = calibration_error(np.column_stack([totals, (lost, lost, 0)]))
    return cell | dict(zip(BIN_ROWS, totals.tolist(), strict=True)) | {"ece": ece}
