"""The device path (`--resident`): the host sends a device draws, and gets histograms back.

It is this module, `metrics.case.device_histograms`, `model.resident`, and the lines elsewhere that
are marked "Device path".
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from segrely.core.image.boxes import Crop
from segrely.core.image.foreground import CroppedScans
from segrely.core.image.volume import Array
from segrely.schemas.predictions.records import Prediction

# The host applies any other kind, and sends the sample.
DEVICE_KINDS = ("clean", "noise", "bias", "blur", "gamma")
# A histogram tells apart the values of the first five bits of `Mark`.
COUNTED_MARKS = 32


@dataclass(frozen=True, eq=False)
class DeviceCorruption:
    """A corruption with its draw: noise, a field or a blur's weights. None keeps the last draw."""

    kind: str
    level: float
    draw: Array | None = None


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
    """A region's maps as counts. Signals are in the maps' order; pairs are (relevant, near)."""

    # For each signal, (2, n): each `stored value × COUNTED_MARKS + marks`, and how many have it.
    histograms: Sequence[Array]
    sampled_histograms: Sequence[Array] | None
    # QU-BraTS's voxels, by (step, in the foreground, predicted, true).
    filtered: Array
    # As in `voxel_counts`, of the plan's box alone.
    by_level: Array
    # 1 in the relevant mask, and 2 near the prediction.
    domains: Crop | None
    # Rows: voxels, errors, and each signal's sum. Runs are unbroken lines along i, and have their
    # last voxel's place in `domains` as a last row.
    patches: Sequence[Array]
    runs: Sequence[Array]


@dataclass(frozen=True, eq=False, kw_only=True)
class DevicePrediction(Prediction):
    """A prediction whose maps stay on the device. Totals by region stand in for them."""

    totals: Mapping[str, RegionTotals]
    # These call the `CaseKeeper`'s `maps_at` and `least_sure`.
    at_slice: Callable[[int], Prediction]
    least_sure: Callable[[], Crop]


# A predictor's labels, and its totals by region.
Totalled = tuple[Crop, Mapping[str, RegionTotals]]


@runtime_checkable
class CaseKeeper(Protocol):
    """A model that holds cases on a device, and makes, predicts and totals their samples there."""

    def keep(self, scans: CroppedScans, floors: Sequence[float], plan: ScoringPlan) -> int:
        """Take a case in, and return its key. `floors` are each channel's value for no signal."""

    def total(
        self, key: int, sample: DeviceCorruption | CroppedScans, name: str
    ) -> tuple[Mapping[str, Totalled], Mapping[str, list[float]], float | None]:
        """Run a sample, for each predictor's result, the members' Dice and `Strength.change`."""

    def maps_at(self, key: int, index: int) -> Prediction:
        """One axial slice of the maps of the last sample's primary predictor."""

    def least_sure(self, key: int) -> Crop:
        """The log-odds of each voxel's least sure region in those maps, made negative."""

    def drop(self, key: int) -> None:
        """Free the memory of a case."""
