"""How well a case's raters agree with each other, and a prediction with them."""

import itertools
import math
from collections.abc import Mapping
from statistics import fmean

import numpy as np

from segrely.core.image.boxes import Crop, box_around
from segrely.core.image.volume import Grid
from segrely.core.task.raters import RaterMask, copies_among, ignored_by_any
from segrely.core.task.task import Task, annotated
from segrely.core.task.unlabelled import UNLABELLED
from segrely.metrics.scores.masks import MaskPair, RegionMask, region_masks
from segrely.schemas.results import raters as names


class Panel:
    """A case's raters, by their numbers. Rater 1 drew the reference.

    A copy of another's mask is no opinion, and is left out. All scores are of the voxels that
    every rater annotated.
    """

    def __init__(self, masks: Mapping[int, RaterMask], grid: Grid, task: Task) -> None:
        self._task, copies = task, copies_among(masks)
        self._kept = kept = {number: mask for number, mask in masks.items() if number not in copies}
        counts = {names.COUNT: len(kept), names.COPIES: len(copies)}
        self._counts: dict[str, float] = {**counts} if len(masks) > 1 else {}
        self._ignored = ignored_by_any(kept.values())
        self._masks = {
            number: region_masks(mask.labels, grid.shape, grid.spacing_mm, task, self._ignored)
            for number, mask in kept.items()
            if len(kept) > 1
        }
        self._between = {
            region: {
                names.OF_PAIR[a, b]: _dice(self._masks[a][region], self._masks[b][region])
                for a, b in itertools.combinations(self._masks, 2)
            }
            for region in task.regions
        }

    def scores(self, region: str, predicted: RegionMask | str) -> dict[str, float]:
        """Score a region's mask, or the status of a missing one, which agrees with nobody.

        Two empty masks agree, or a region that the model alone marks would cost it nothing. One
        that nobody marks has no scores, or absent regions would draw every gap towards zero.
        Nor has one of the status `UNLABELLED`, which the reference left undrawn.
        """
        if not (masks := {number: own[region] for number, own in self._masks.items()}):
            return dict(self._counts)
        if isinstance(predicted, str):
            with_each, is_marked = dict.fromkeys(masks, 0.0), predicted != UNLABELLED
        else:
            if self._ignored:
                seen = annotated(predicted.mask, self._ignored)
                predicted = RegionMask(seen, predicted.image_shape, predicted.spacing_mm)
            with_each = {number: _dice(mask, predicted) for number, mask in masks.items()}
            is_marked = any(mask.size for mask in (predicted, *masks.values()))
        between, with_all = fmean(self._between[region].values()), fmean(with_each.values())
        scores = {
            names.DELTA: between - with_all,
            names.BETWEEN: between,
            names.WITH_ALL: with_all,
            names.WITH_FURTHER: fmean(list(with_each.values())[1:]),
            **{names.WITH_RATER[number]: dice for number, dice in with_each.items()},
            **self._between[region],
        }
        return self._counts | (scores if is_marked else dict.fromkeys(scores, math.nan))

    def dissent(self, region: str) -> Crop | None:
        """The reference's mask of a region, turned over wherever any further rater differs."""
        if not self._masks:
            return None
        box = box_around(mask.labels.box for mask in self._kept.values())
        true = self._task.mask(self._kept[1].labels.within(box), region)
        differs = np.zeros_like(true)
        for mask in self._kept.values():
            own = self._task.mask(mask.labels.within(box), region) != true
            differs |= annotated(Crop.at(box, own), mask.ignored).values
        return Crop.at(box, true != differs).trimmed()


def _dice(first: RegionMask, second: RegionMask) -> float:
    return MaskPair(first, second).dice if first.size or second.size else 1.0
