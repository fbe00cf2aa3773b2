"""The voxels in and around one region, where reliability is measured."""

from collections.abc import Mapping
from functools import cache, cached_property

import numpy as np

from segrely.core.image.boxes import Crop, box_around, overlap, voxels_in, widened
from segrely.core.image.fractions import FRACTION_STEPS, all_codes, as_fractions, stored_threshold
from segrely.core.image.morphology import grown
from segrely.core.image.volume import Array
from segrely.core.task.annotation import annotated
from segrely.metrics.scores.detection import Levels, levels_of
from segrely.metrics.scores.masks import RegionMask
from segrely.schemas.totals import SUMMED_UNIT

RELEVANT_DILATION = 2
UNCERTAINTY, DISAGREEMENT, INFORMATION = "uncertainty", "disagreement", "mutual_information"


class RelevantVoxels:
    """The relevant mask is the reference or P ≥ `threshold`, dilated twice, where annotated.

    Maps are in any form of `core.image.fractions`. `roots` are the square roots of
    further signals. Masks are those of `box`, and the vectors hold the relevant voxels.
    """

    def __init__(
        self,
        reference: RegionMask,
        probability: Crop,
        roots: Mapping[str, Crop],
        *,
        threshold: float = 0.5,
    ) -> None:
        least = stored_threshold(threshold, probability.values)
        ignored = reference.ignored
        predicted = annotated(
            Crop(probability.values >= least, probability.origin), ignored
        ).trimmed()
        near = annotated(grown(predicted, neighbours=6, passes=RELEVANT_DILATION), ignored)
        around = annotated(reference.grown(neighbours=6, passes=RELEVANT_DILATION).mask, ignored)
        boxes = [each.box for each in (near, around) if each.values.any()]
        self.box = box = widened(box_around(boxes or [predicted.box]), 0, reference.image_shape)
        self.near_prediction = near.part(box).values
        self.mask = self.near_prediction | around.within(box)
        self.places = np.flatnonzero(self.mask.T)
        probabilities = self.vector(probability)
        self.is_predicted, self.is_true = probabilities >= least, self.vector(reference.mask)
        self.wrong = self.is_predicted != self.is_true
        self.is_near = self.near_prediction.T.take(self.places)
        # The places of the errors, among all voxels and among those near the prediction.
        self.errors, self.near_errors = map(np.flatnonzero, (self.wrong, self.wrong[self.is_near]))
        # As stored. Each ranks voxels as its signal does.
        self.signals = {UNCERTAINTY: stored_uncertainty(probabilities)}
        self.signals |= {name: self.vector(root) for name, root in roots.items()}

    def vector(self, crop: Crop) -> Array:
        if overlap(self.box, crop.box) == self.box:
            return voxels_in(crop.within(self.box), self.mask)
        return crop.within(self.box).T.take(self.places)

    def at_errors(self, crop: Crop) -> Array:
        return np.asarray(self.vector(crop).take(self.errors))

    @cached_property
    def levels(self) -> dict[str, Levels]:
        return {name: levels_of(stored, self.errors) for name, stored in self.signals.items()}

    @cached_property
    def near_levels(self) -> dict[str, Levels]:
        return {
            name: levels_of(s[self.is_near], self.near_errors) for name, s in self.signals.items()
        }


def signal_values(name: str, stored: Array) -> Array:
    return as_fractions(stored) if name == UNCERTAINTY else as_fractions(stored) ** 2


def summed_values(name: str, stored: Array) -> Array:
    """`signal_values`, as the means of patches and components take them."""
    if stored.dtype != np.int16:
        return signal_values(name, stored)
    return np.asarray(_summed_table(name).take(stored.view(np.uint16)))


@cache
def _summed_table(name: str) -> Array:
    values = signal_values(name, all_codes(np.dtype(np.int16)))
    return np.asarray(np.rint(values / SUMMED_UNIT) * SUMMED_UNIT)


def stored_uncertainty(probability: Array) -> Array:
    """min(P, 1 - P). Counts are subtracted as integers, so that P and 1 - P tie exactly."""
    if probability.dtype == np.int16:
        return np.asarray(-np.abs(probability))
    if probability.dtype != np.uint16:
        probability = as_fractions(probability)
    whole = FRACTION_STEPS if probability.dtype == np.uint16 else 1
    doubt: Array = np.minimum(probability, whole - probability)
    return doubt
