"""The voxels in and around one region, where reliability is measured."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from segrely.core.image.boxes import bounding_box, voxels_in
from segrely.core.image.morphology import dilate
from segrely.core.image.storage import FRACTION_STEPS, as_fractions
from segrely.core.image.volume import Array, Mask
from segrely.metrics.scores.detection import Levels, levels_of

RELEVANT_DILATION = 2
UNCERTAINTY, DISAGREEMENT, INFORMATION = "uncertainty", "disagreement", "mutual_information"


class RelevantVoxels:
    """The relevant mask is the reference or P ≥ `threshold`, dilated twice.

    Maps are floats from 0 to 1, or uint16 counts of 1/65535. `roots` are the square roots of
    further signals. Masks are cropped to `box`, and the vectors hold the relevant voxels.
    """

    def __init__(
        self,
        reference: Mask,
        probability: Array,
        roots: Mapping[str, Array],
        *,
        threshold: float = 0.5,
    ) -> None:
        is_counts = probability.dtype == np.uint16
        predicted = probability >= (
            int(np.ceil(threshold * FRACTION_STEPS)) if is_counts else threshold
        )
        self.box = box = bounding_box(reference, predicted, margin=RELEVANT_DILATION)
        self.reference, self.predicted = (np.asfortranarray(m[box]) for m in (reference, predicted))
        self.near_prediction = dilate(self.predicted, neighbours=6, passes=RELEVANT_DILATION)
        self.mask = dilate(self.reference, neighbours=6, passes=RELEVANT_DILATION)
        self.mask |= self.near_prediction
        self.wrong = self.vector(self.reference != self.predicted)
        self.is_near = self.vector(self.near_prediction)
        # As stored. Each ranks voxels as its signal does.
        self.signals = {UNCERTAINTY: stored_uncertainty(self.vector(probability[box]))}
        self.signals |= {name: self.vector(root[box]) for name, root in roots.items()}

    def vector(self, crop: Array) -> Array:
        return voxels_in(crop, self.mask)

    def at_errors(self, crop: Array) -> Array:
        return voxels_in(crop, self.reference != self.predicted)

    @cached_property
    def levels(self) -> dict[str, Levels]:
        return {name: levels_of(stored, self.wrong) for name, stored in self.signals.items()}

    @cached_property
    def near_levels(self) -> dict[str, Levels]:
        wrong = self.wrong[self.is_near]
        return {name: levels_of(s[self.is_near], wrong) for name, s in self.signals.items()}


def signal_values(name: str, stored: Array) -> Array:
    return as_fractions(stored) if name == UNCERTAINTY else as_fractions(stored) ** 2


def stored_uncertainty(probability: Array) -> Array:
    """min(P, 1 - P). Counts are subtracted as integers, so that P and 1 - P tie exactly."""
    if probability.dtype != np.uint16:
        probability = as_fractions(probability)
    whole = FRACTION_STEPS if probability.dtype == np.uint16 else 1
    doubt: Array = np.minimum(probability, whole - probability)
    return doubt
