"""The worst cases: choosing a slice of each sample, and keeping the few that the page shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from segrely.core.image.boxes import Crop, bounding_box, box_around
from segrely.core.image.probability_codes import as_fractions
from segrely.core.image.volume import Array, Grid
from segrely.metrics.scores.reliability import stored_uncertainty
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictions.device_histograms import DevicePrediction
from segrely.schemas.predictions.records import Prediction

SHOWN_PER_LIST = 3


@dataclass(frozen=True, eq=False)
class Slice:
    """One axial slice in LPS order. Maps are the largest of the regions' values."""

    index: int
    aspect: float
    scans: Mapping[str, Array]
    reference: Array
    prediction: Array
    uncertainty: Array | None
    deviation: Array | None


NO_SLICE = Slice(0, 1.0, {}, np.empty(0), np.empty(0), None, None)


@dataclass(frozen=True, eq=False)
class CaseSnapshot:
    case: str
    condition: str
    predictor: str
    dice: Mapping[str, float]
    clean_dice: Mapping[str, float]
    picture: Slice

    @property
    def mean_dice(self) -> float:
        return fmean(self.dice.values())

    @property
    def clean_mean_dice(self) -> float:
        return fmean(self.clean_dice.values())


def worst_slice(
    reference: Crop, grid: Grid, prediction: Prediction, scans: Mapping[str, Crop]
) -> Slice:
    """The slice with the most wrong labels; on a tie, the one with the most labelled voxels."""
    masks = reference.trimmed(), prediction.labels.trimmed()
    box = box_around([m.box for m in masks if m.values.any()] or [(slice(0, 1),) * 3])
    true, predicted = (mask.within(box) for mask in masks)
    counts = [[np.count_nonzero(plane) for plane in each.T] for each in (true, true != predicted)]
    index = box[2].start + int(np.lexsort(counts)[-1])
    plane = slice(0, grid.shape[0]), slice(0, grid.shape[1]), slice(index, index + 1)
    shown = [each.within(plane) for each in (*masks, *scans.values())]
    rows, columns, _ = bounding_box(*shown, margin=4 if scans else 20)

    def cut(crop: Crop) -> Array:
        return crop.within((rows, columns, plane[2]))[:, :, 0].copy()

    maps = prediction.maps
    if isinstance(prediction, DevicePrediction):  # Device path.
        maps = prediction.at_slice(index).maps
    doubt = [as_fractions(stored_uncertainty(cut(each))) for each in maps[0].values()]
    spread = [as_fractions(cut(each)) for each in maps[1].values()]
    return Slice(
        index=index,
        aspect=grid.spacing_mm[1] / grid.spacing_mm[0],
        scans={channel: cut(scan) for channel, scan in scans.items()},
        reference=cut(reference),
        prediction=cut(prediction.labels),
        uncertainty=_largest(doubt),
        deviation=_largest(spread),
    )


def _largest(maps: Sequence[Array]) -> Array | None:
    return np.max(maps, axis=0) if maps else None


def lowest_on_clean(snapshots: Sequence[CaseSnapshot]) -> list[CaseSnapshot]:
    clean = [snapshot for snapshot in snapshots if snapshot.condition == CLEAN.name]
    return sorted(clean, key=lambda snapshot: (snapshot.mean_dice, snapshot.case))[:SHOWN_PER_LIST]


def largest_falls(snapshots: Sequence[CaseSnapshot]) -> list[CaseSnapshot]:
    """At most one corruption of each case."""
    fell = [snapshot for snapshot in snapshots if snapshot.mean_dice < snapshot.clean_mean_dice]
    by_case: dict[str, CaseSnapshot] = {}
    for snapshot in sorted(
        fell, key=lambda e: (e.mean_dice - e.clean_mean_dice, e.case, e.condition)
    ):
        by_case.setdefault(snapshot.case, snapshot)
    return list(by_case.values())[:SHOWN_PER_LIST]


def select_worst_cases(snapshots: Sequence[CaseSnapshot]) -> list[CaseSnapshot]:
    """Apply this as cases finish, so that memory does not grow with the cohort."""
    return lowest_on_clean(snapshots) + largest_falls(snapshots)
