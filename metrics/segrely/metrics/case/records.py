"""What goes into the scoring of a case, and what comes out."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from segrely.core.image.boxes import Crop, grown, widened
from segrely.core.image.volume import Array, Grid
from segrely.core.task.raters import RaterMask
from segrely.core.task.task import annotated
from segrely.metrics.case.worst_cases import CaseSnapshot
from segrely.metrics.scores.reliability import BINS, RELEVANT_DILATION
from segrely.schemas.conditions import Condition
from segrely.schemas.predictions.records import Prediction
from segrely.schemas.prepared import Strength
from segrely.schemas.results.metrics import MASK_METRICS, TIE_COLUMNS, of_convention
from segrely.schemas.results.sections import CASE_NUMBERS

# Confidence is at least one half, so the lower bins stay empty.
FIRST_BIN = BINS // 2
BIN_ROWS = ("voxels", "confidence", "correct")
# A row's calibration bins, beside the columns of `cases.csv`.
BIN_COLUMNS = tuple(f"{row} {index}" for row in BIN_ROWS for index in range(FIRST_BIN, BINS))
ROW_NUMBERS = (*CASE_NUMBERS, *TIE_COLUMNS, *BIN_COLUMNS)
LEADERBOARD = "leaderboard"
LEADERBOARD_NUMBERS = of_convention(LEADERBOARD, MASK_METRICS[: MASK_METRICS.index("f1") + 1])


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """What a case's predictions are judged by, and shown over. Crops are in LPS order."""

    reference: Crop
    grid: Grid
    foreground: Crop | None = None
    display: Mapping[str, Crop] = field(default_factory=dict)
    # By their numbers.
    further_raters: Mapping[int, RaterMask] = field(default_factory=dict)
    # Where nobody annotated.
    ignored: Crop | None = None
    # Makes the pictures of every channel, if the scans are at hand. Few cases need them.
    all_scans: Callable[[], Mapping[str, Crop]] = dict
    # The labels that nobody drew. Their regions are not scored.
    unlabelled: tuple[int, ...] = ()

    @cached_property
    def annotated_foreground(self) -> Crop | None:
        """The foreground, without the voxels that nobody annotated."""
        return self.foreground and annotated(self.foreground, self.ignored)

    @cached_property
    def ignored_voxels(self) -> int:
        """The number of voxels that nobody annotated."""
        return int(np.count_nonzero(self.ignored.values)) if self.ignored else 0

    @cached_property
    def near_foreground(self) -> Crop | None:
        """The foreground, grown by the margin of the relevant voxels."""
        if self.foreground is None:
            return None
        flat_axis = self.grid.flat_axis
        near = grown(self.foreground, neighbours=6, passes=RELEVANT_DILATION, flat_axis=flat_axis)
        return near.part(widened(near.box, 0, self.grid.shape))

    @cached_property
    def voxels_at_stake(self) -> int:
        """The number of voxels that a missing prediction counts as wrong in."""
        if self.near_foreground is None:
            return math.prod(self.grid.shape) - self.ignored_voxels
        return int(np.count_nonzero(annotated(self.near_foreground, self.ignored).values))

    @property
    def checksum(self) -> int:
        """A checksum of the reference's labels and their place."""
        place = str(tuple(map(int, (*self.reference.origin, *self.reference.values.shape))))
        place += str(self.unlabelled or "")
        return zlib.crc32(self.reference.values.tobytes(order="F") + place.encode())


@dataclass(frozen=True, eq=False)
class PredictedSample:
    """What a model made of a case under one condition."""

    condition: Condition
    strength: Strength
    # For each predictor its prediction, or the status that says why there is none.
    predictions: Mapping[str, Prediction | str]
    # Per region, between the passes behind the primary predictor.
    member_dice: Mapping[str, Sequence[float]] = field(default_factory=dict)


class Row(NamedTuple):
    """The names of one row of a case's scores."""

    condition: str
    predictor: str
    region: str
    status: str


class LeaderboardRow(NamedTuple):
    """One region's scores on clean scans, as the BraTS leaderboard computes them."""

    predictor: str
    region: str
    # One for each of `LEADERBOARD_NUMBERS`.
    numbers: list[int | float]


@dataclass(frozen=True, eq=False)
class CaseResult:
    """All that the cohort's results need of one case, but for its statistics and counts."""

    rows: list[Row]
    # For each of `rows`, a value for each of `ROW_NUMBERS`.
    numbers: Array
    leaderboard: list[LeaderboardRow]
    # By condition.
    strengths: dict[str, Strength]
    # By corruption, each region's Dice with the clean mask. None where both are empty.
    stability: dict[str, list[float | None]]
    snapshots: list[CaseSnapshot]
    label_overlaps: Array
    spacing_mm: tuple[float, ...]
    reference_checksum: int
    ignored_voxels: int = 0
    # Whether it is one slice, and so was scored in 2-D.
    is_flat: bool = False
    # Whether the field of view took away a part of its clean mask.
    was_cut: bool = False
    # Where it has further raters: by column, a value for each of `rows`.
    raters: dict[str, Array] = field(default_factory=dict)
