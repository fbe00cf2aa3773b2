"""What `audit` finds of a cohort that has no references."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from segrely.schemas.cohort import CaseInfo

CASES_FILE, STABILITY_FILE, TO_LABEL_FILE = "cases.csv", "stability.csv", "to_label.csv"
VERDICT_FILE, PREDICTIONS, CALIBRATED = "verdict.json", "predictions", "calibrated"
# How `stability.csv` begins, in an audit and in the results of a study.
STABILITY_COLUMNS = ("case", "condition", "region", "stability")
# Of all its files but `stability.csv`. In version 1, a case was unstable below a fixed Dice.
AUDIT_VERSION = 2
# Why a case is to be labelled. A random sample that is too small to calibrate on is to measure.
CALIBRATE, MEASURE, REVIEW = "calibrate", "measure", "review"

# By condition and region: Dice with the case's clean mask, None where both are empty, and mL.
Overlaps = Mapping[str, Mapping[str, tuple[float | None, float]]]


@dataclass(frozen=True)
class AuditedCase:
    info: CaseInfo
    overlaps: Overlaps
    # None if nothing tells.
    seen_in_training: bool | None = None
    # Whether its check or its conversion gave a warning.
    is_doubtful: bool = False
    # That of the calibration, on the clean scan. Higher is more suspect.
    signal: float = math.nan
    # Each is None without a threshold.
    is_flagged: bool | None = None
    is_unstable: bool | None = None


@dataclass(frozen=True)
class SiteTest:
    """Of this cohort's patients against the calibration's, each by their most suspect case."""

    signal: str
    patients: int
    calibration_patients: int
    false_alarms: float
    p: float
    is_higher: bool
    # Whether so few patients could give an alarm at all.
    has_power: bool

    @property
    def differs(self) -> bool:
        return self.p <= self.false_alarms
