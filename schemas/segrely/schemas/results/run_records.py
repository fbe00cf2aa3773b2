"""The small records that runs leave: timings, figures' data, prep's reports, audits' findings."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Ge
from typing_extensions import TypedDict

from segrely.core.runtime.progress import TIMINGS_FILE, StageTimes
from segrely.schemas.cohort.site_files import CaseInfo
from segrely.schemas.documents import write_record
from segrely.schemas.records import Keywords, Positive, Record, Sha256, one_of

BAND_STARTS = (1, 5, 10, 20, 50, 100, 200, 500, 1000)

# An audit's files.
CASES_FILE, STABILITY_FILE, TO_LABEL_FILE = "cases.csv", "stability.csv", "to_label.csv"
VERDICT_FILE, PREDICTIONS, CALIBRATED = "verdict.json", "predictions", "calibrated"
# How `stability.csv` begins, in an audit and in the results of a study.
STABILITY_COLUMNS = ("case", "condition", "region", "stability")
# Of all its files but `stability.csv`. In version 1, a case was unstable below a fixed Dice.
# In version 2, `site_test` was a test of one batch.
AUDIT_VERSION = 3
# Why a case is to be labelled. A random sample that is too small to calibrate on is to measure.
CALIBRATE, MEASURE, REVIEW = "calibrate", "measure", "review"

# By condition and region: Dice with the case's clean mask, None where both are empty, and mL.
Overlaps = Mapping[str, Mapping[str, tuple[float | None, float]]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Timings(Record):
    """timings.json: a run's wall time, and each stage's summed over the workers."""

    FORMAT = "timings"
    wall_seconds: Annotated[float, Ge(0)]
    stage_seconds: Mapping[str, Annotated[float, Ge(0)]]


def record_timings(folder: Path | None, times: StageTimes) -> None:
    """Log the times, and write them to a file of their own, so that all others repeat exactly."""
    log.info("Time per stage, summed over the workers: %s", times)
    if folder is not None:
        write_record(folder / TIMINGS_FILE, Timings(**times.as_document()))


@dataclass(frozen=True)
class FigureData(Record):
    """A figure's data and provenance."""

    FORMAT = "figure"
    figure: str
    caption: str
    source: str
    provenance: Mapping[str, Any]
    data: list[dict[str, Any]]


class Stage(IntEnum):
    """How far the prep cube got with a case."""

    FAILED = -1
    CHECKED = 1
    PREPARED = 2


@dataclass(frozen=True)
class PrepReport(Record):
    """The prep cube's report, by case. MedPerf sends only the share of each status."""

    FORMAT = "prep_report"
    status: Mapping[str, Annotated[int, one_of(*map(int, Stage))]]
    status_name: Mapping[str, Annotated[str, one_of(*(stage.name.lower() for stage in Stage))]]

    @classmethod
    def of(cls, stages: Mapping[str, Stage]) -> "PrepReport":
        """The report of each case's stage."""
        names = {case: stage.name.lower() for case, stage in stages.items()}
        return cls({case: stage.value for case, stage in stages.items()}, names)

    def as_document(self) -> dict[str, Any]:
        """The fields without a version: MedPerf reads it as a table, so it has no scalar."""
        return self.as_fields()


class Band(TypedDict):
    """A range that stands for the number of cases."""

    at_least: Annotated[int, one_of(*BAND_STARTS)]
    below: Annotated[int | None, one_of(*BAND_STARTS[1:], None)]


@dataclass(frozen=True)
class CohortStatistics(Record):
    """Dataset statistics, which every user of a MedPerf server can read."""

    FORMAT = "statistics"
    segrely_version: Annotated[str, Keywords(pattern="^[0-9][0-9a-z.+]{0,30}$")]
    preparation_hash: Sha256
    conditions: Positive
    synthetic: bool
    cases: Band | None


@dataclass(frozen=True)
class AuditedCase:
    """What `audit` finds of a case that has no reference."""

    info: CaseInfo
    overlaps: Overlaps
    # None if nothing tells.
    seen_in_training: bool | None = None
    # Whether its check or its conversion gave a warning.
    is_doubtful: bool = False
    # That of the test for drift, on the clean scan. Higher is more suspect.
    signal: float = math.nan
    # Each is None without a threshold.
    is_flagged: bool | None = None
    is_unstable: bool | None = None


@dataclass(frozen=True)
class SiteTest:
    """A test of patients' stability against the calibration's, each by their worst case."""

    signal: str
    patients: int
    calibration_patients: int
    false_alarms: float
    p: float
    # Whether so few patients could give an alarm at all.
    has_power: bool

    @property
    def differs(self) -> bool:
        """Whether the test gives an alarm."""
        return self.p <= self.false_alarms
