"""Choosing the few worst cases that the report and its viewer show, and a slice of each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, TypeVar

import numpy as np

from segrely.core.image.boxes import Box, Crop, bounding_box, box_around
from segrely.core.image.probability_codes import as_fractions
from segrely.core.image.volume import Array, Grid
from segrely.metrics.scores.reliability import stored_uncertainty
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictions.records import Prediction

SHOWN_PER_LIST = 3
# The longest side at which a 2-D image is kept. No page shows it larger.
_MOST_PIXELS = 800


@dataclass(frozen=True, eq=False)
class Slice:
    """One slice in LPS order, across `axis`. Maps are the largest of the regions' values."""

    index: int
    aspect: float
    scans: Mapping[str, Array]
    reference: Array
    prediction: Array
    uncertainty: Array | None
    deviation: Array | None
    axis: int = 2


NO_SLICE = Slice(0, 1.0, {}, np.empty(0), np.empty(0), None, None)


@dataclass(frozen=True, eq=False)
class CaseSnapshot:
    """A sample's Dice by region beside that of its clean scans, and its worst slice."""

    case: str
    condition: str
    predictor: str
    dice: Mapping[str, float]
    clean_dice: Mapping[str, float]
    picture: Slice

    @property
    def mean_dice(self) -> float:
        """The mean Dice over the regions."""
        return fmean(self.dice.values())

    @property
    def clean_mean_dice(self) -> float:
        """The mean Dice of the case's clean scans."""
        return fmean(self.clean_dice.values())


class Rank(NamedTuple):
    """How bad a case is, for the viewer. Less is worse, and `case` breaks ties."""

    mean_dice: float
    # 0 with the uncertainty of its surest failure, or else 1 with its largest change in Dice.
    failure: tuple[int, float]
    # The condition of that.
    condition: str
    case: str


_Ranked = TypeVar("_Ranked", CaseSnapshot, Rank)


def worst_slice(
    reference: Crop, grid: Grid, prediction: Prediction, scans: Mapping[str, Crop]
) -> Slice:
    """Cut the slice with the most wrong labels; on a tie, the one with the most labelled voxels."""
    masks = reference.trimmed(), prediction.labels.trimmed()
    box = box_around([m.box for m in masks if m.values.any()] or [(slice(0, 1),) * 3])
    true, predicted = (mask.within(box) for mask in masks)
    counts = [[np.count_nonzero(plane) for plane in each.T] for each in (true, true != predicted)]
    axis, index = 2, box[2].start + int(np.lexsort(counts)[-1])
    if grid.flat_axis is not None:
        axis, index = grid.flat_axis, 0

    def in_slice(spans: Box) -> Box:
        return (*spans[:axis], slice(index, index + 1), *spans[axis + 1 :])

    shown = [each.within(in_slice(grid.box)) for each in (*masks, *scans.values())]
    area = in_slice(bounding_box(*shown, margin=4 if scans else 20))
    longest = max(span.stop - span.start for span in area)
    step = 1 if grid.flat_axis is None else math.ceil(longest / _MOST_PIXELS)
    across, down = np.delete(grid.spacing_mm, axis).tolist()

    def cut(crop: Crop) -> Array:
        return np.asarray(crop.within(area).take(0, axis))

    def shrunk(values: Array) -> Array:
        """Each block's largest value, so that no thin vessel falls between the pixels kept."""
        for own, length in enumerate(values.shape if step > 1 else ()):
            values = np.maximum.reduceat(values, range(0, length, step), own)
        return values

    maps = prediction.maps
    uncertainty = [
        shrunk(as_fractions(stored_uncertainty(cut(each)))) for each in maps.probabilities.values()
    ]
    spread = [shrunk(as_fractions(cut(each))) for each in maps[1].values()]
    return Slice(
        index=index,
        aspect=down / across,
        scans={channel: cut(scan)[::step, ::step].copy() for channel, scan in scans.items()},
        reference=shrunk(cut(reference)),
        prediction=shrunk(cut(prediction.labels)),
        uncertainty=np.max(uncertainty, axis=0) if uncertainty else None,
        deviation=np.max(spread, axis=0) if spread else None,
        axis=axis,
    )


def lowest_on_clean(snapshots: Sequence[CaseSnapshot]) -> list[CaseSnapshot]:
    """Choose the clean samples with the lowest Dice."""
    return _lowest([snapshot for snapshot in snapshots if snapshot.condition == CLEAN.name])


def largest_falls(snapshots: Sequence[CaseSnapshot]) -> list[CaseSnapshot]:
    """Choose the corrupted samples whose Dice fell most, at most one of each case."""
    fell = [snapshot for snapshot in snapshots if snapshot.mean_dice < snapshot.clean_mean_dice]
    by_case: dict[str, CaseSnapshot] = {}
    fell.sort(key=lambda each: (each.mean_dice - each.clean_mean_dice, each.case, each.condition))
    for snapshot in fell:
        by_case.setdefault(snapshot.case, snapshot)
    return list(by_case.values())[:SHOWN_PER_LIST]


def select_worst_cases(snapshots: Sequence[CaseSnapshot]) -> list[CaseSnapshot]:
    """Keep the snapshots that the report may yet show, so that memory does not grow with cases."""
    return lowest_on_clean(snapshots) + largest_falls(snapshots)


def in_the_running(ranks: Sequence[Rank]) -> set[Rank]:
    """Keep the ranks that the viewer may yet show, whatever further cases come."""
    return {*_lowest(ranks), *_by_failure(ranks)[: 2 * SHOWN_PER_LIST]}


def shown_cases(ranks: Sequence[Rank]) -> tuple[list[Rank], list[Rank]]:
    """Choose for the viewer: the lowest Dice, then the surest failures or the largest falls."""
    lowest = _lowest(ranks)
    others = [rank for rank in _by_failure(ranks) if rank not in lowest and rank.failure < (1, 0)]
    return lowest, others[:SHOWN_PER_LIST]


def _lowest(cases: Sequence[_Ranked]) -> list[_Ranked]:
    return sorted(cases, key=lambda each: (each.mean_dice, each.case))[:SHOWN_PER_LIST]


def _by_failure(ranks: Sequence[Rank]) -> list[Rank]:
    return sorted(ranks, key=lambda rank: (rank.failure, rank.mean_dice, rank.case))
