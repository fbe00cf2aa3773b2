"""The names of the scores, in the groups that tables and results are made of."""

from typing import TYPE_CHECKING

from segrely.core.task.task import Task
from segrely.core.task.units import Units

if TYPE_CHECKING:  # `score` starts without it.
    import pandas as pd

LESION_COUNTS = tuple(f"{o}_{size}" for o in ("tp", "fn") for size in ("small", "medium", "large"))
MASK_METRICS = (
    *("dice", "hd95", "nsd_1", "nsd_0.5", "nsd", "lesion_dice", "lesion_hd95", "lesion_nsd"),
    *("tp", "fp", "fn", "f1", "fp_volume_mm3", *LESION_COUNTS),
    *("sensitivity", "precision", "volume_error_mm3", "absolute_volume_error_mm3"),
)
PROBABILITY_METRICS = (
    *("ece", "brier", "log_loss", "auroc", "aurc"),
    *("uncertainty", "uncertainty_near_prediction", "entropy"),
)
QU_METRICS = ("qu_score", "qu_dice", "qu_ftp", "qu_ftn", "qu_baseline")
DISAGREEMENT_METRICS = (
    *("auroc_disagreement", "aurc_disagreement"),
    *("disagreement", "disagreement_near_prediction"),
)
# Summarised only for predictors that have its map.
INFORMATION_METRICS = (
    *("auroc_mutual_information", "aurc_mutual_information"),
    *("mutual_information", "mutual_information_near_prediction"),
)
# The share of errors that review of `HEADLINE_BUDGET` captures, by each signal.
CAPTURE_METRICS = {"capture": "uncertainty", "capture_disagreement": "disagreement"}
METRICS = (
    *(*MASK_METRICS, *PROBABILITY_METRICS, *QU_METRICS),
    *(*DISAGREEMENT_METRICS, *INFORMATION_METRICS, *CAPTURE_METRICS),
)
# List a new metric here too. The `cases.csv` of stored results may lack these columns.
LATER_METRICS: tuple[str, ...] = ()
# Computed from those for the summaries.
DERIVED_METRICS = (
    *("dice_unless_both_empty", "hd95_penalty", "hd95_capped", "hd95_over_50", "multifocal_miss"),
    *("auroc_above_chance", "auroc_disagreement_above_chance"),
)
# Those that are also given for subgroups, and over all regions.
HEADLINE_METRICS = (
    *("dice", "dice_unless_both_empty", "hd95", "nsd_1", "nsd"),
    *("ece", "auroc", "uncertainty", "disagreement"),
)
# The paper's signals, and for each the form that verdicts judge, which needs no reference.
JUDGED_SIGNALS = {name: f"{name}_near_prediction" for name in ("uncertainty", "disagreement")}
TAIL_MM = 50.0
# Scores lie from 0 to this, which their intervals rest on. Counts and volumes have no bound, and
# the signals' is too far from their values to be of use.
_LARGEST_VALUES = {
    **dict.fromkeys(("dice", "nsd_1", "nsd_0.5", "nsd", "lesion_dice", "lesion_nsd", "f1"), 1.0),
    **dict.fromkeys(("sensitivity", "precision", "ece", "brier", *QU_METRICS), 1.0),
    **{name: 1.0 for name in METRICS if name.startswith(("auroc", "aurc", "capture"))},
    **dict.fromkeys(DERIVED_METRICS, 1.0),
    "hd95_capped": TAIL_MM,
}

_OVERLAP_EDGES = (0, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 1)
# A bin holds its upper edge. The last also holds all that is larger.
HISTOGRAM_EDGES = {
    **dict.fromkeys(("dice", "nsd_1", "nsd"), _OVERLAP_EDGES),
    "hd95": (0, 1, 2, 3, 5, 10, 20, TAIL_MM, 100, 200, 374),
    "ece": (0, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.2, 0.3, 0.5, 1),
    "auroc": (0, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 1),
}
HISTOGRAM_BINS = 10
LOWER_IS_BETTER = ("hd95", "lesion_hd95", "ece", "aurc")


def tie_columns(auroc: str) -> tuple[str, str, str]:
    """For an AUROC of 8-bit maps: the share of tied pairs, and its range without rounding."""
    return f"{auroc}_tied_pairs", f"{auroc}_unrounded_low", f"{auroc}_unrounded_high"


AUROCS = tuple(name for name in METRICS if name.startswith("auroc"))
# Further columns of `cases.csv`, which only 8-bit maps have. They never leave the site.
MAP_BITS = "map_bits"
TIE_COLUMNS = (MAP_BITS, *(column for name in AUROCS for column in tie_columns(name)))


def largest_values(task: Task) -> dict[str, float]:
    """The upper bound of each score that has one. A distance's is the task's penalty."""
    distances = dict.fromkeys(("hd95", "lesion_hd95"), task.penalty_mm) if task.penalty_mm else {}
    return _LARGEST_VALUES | distances


def names_in_files(units: Units) -> dict[str, str]:
    """The scores that files in these units call otherwise, and what they call them."""
    return {name: own for name in METRICS if (own := units.column(name)) != name}


def in_units(table: "pd.DataFrame", units: Units) -> "pd.DataFrame":
    """A table as it is written. No column of it may be in mL, as no number changes."""
    if not (names := names_in_files(units)):
        return table
    return table.replace({"metric": names}).rename(columns=units.column)


def of_convention(convention: str, metrics: tuple[str, ...]) -> tuple[str, ...]:
    """The metrics, without those that the convention does not define."""
    lacking = {
        "brats2023": ("nsd", "lesion_nsd"),
        "leaderboard": ("nsd_1", "nsd_0.5"),
        "paper": ("nsd",),
        "plain": ("nsd", "lesion_nsd"),
    }
    return tuple(metric for metric in metrics if metric not in lacking[convention])


def direction(metric: str) -> int:
    """+1 where higher is better, and else -1."""
    return -1 if metric in LOWER_IS_BETTER else 1
