"""What passes between the host and a device that keeps a case: draws one way, and totals back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntFlag

from segrely.core.image.boxes import Crop
from segrely.core.image.volume import Array

# The host applies any other kind, and sends the sample.
DEVICE_KINDS = ("clean", "noise", "bias", "blur", "gamma")


@dataclass(frozen=True, eq=False)
class DeviceCorruption:
    """A corruption, with its draw: noise by channel, a field, or a blur's weights.

    Without one, the last draw holds.
    """

    kind: str
    level: float
    draw: Array | None = None


class Mark(IntFlag):
    """What is known of a voxel. The first five are what a tally tells apart."""

    BOUNDARY, THIN, RATERS_DIFFER, WRONG, NEAR_PREDICTION = 1, 2, 4, 8, 16
    TRUE, NEAR_TRUE, BRAIN = 32, 64, 128


TALLIED_MARKS = 32
# Sums are of whole multiples of this, so that they are exact in any order, and equal means tie.
SUMMED_UNIT = 2.0**-32


@dataclass(frozen=True, eq=False)
class ScoringPlan:
    """All that a device needs to know of a case's truth, and of the scores."""

    # By region, in one box that holds whatever a score may read.
    marks: Mapping[str, Crop]
    dilation: int
    patch_voxels: int
    # By the bits of a stored value: its step in QU-BraTS, and for each signal its `SUMMED_UNIT`s.
    filter_steps: Array
    summands: Sequence[Array]
    # As in the study. Without `has_units`, no patch or run is summed.
    voxels: int | None
    seed: int
    has_units: bool


@dataclass(frozen=True, eq=False)
class RegionTotals:
    """Signals are in the order of the maps. Pairs are of relevant voxels, then of near ones."""

    # For each signal, (2, n): each `stored value × TALLIED_MARKS + marks`, and how many have it.
    tallies: Sequence[Array]
    sampled_tallies: Sequence[Array] | None
    # QU-BraTS's voxels, by (step, in the brain, predicted, true).
    filtered: Array
    # As in `voxel_counts`, of the plan's box alone.
    by_level: Array
    # 1 in the relevant mask, and 2 near the prediction.
    domains: Crop | None
    # Rows: voxels, errors, and each signal's sum. Runs are unbroken lines along i, and have their
    # last voxel's place in `domains` as a last row.
    patches: Sequence[Array]
    runs: Sequence[Array]
