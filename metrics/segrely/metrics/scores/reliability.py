"""Calibration, error detection and mean signals of one region's probability map."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy import special

from segrely.core.image.boxes import Crop, box_around, grown, overlap, voxels_in, widened
from segrely.core.image.probability_codes import (
    BYTE_STEPS,
    FRACTION_STEPS,
    all_codes,
    as_fractions,
    is_coded,
    steps_of,
    stored_threshold,
)
from segrely.core.image.volume import Array, Mask, as_one_slice
from segrely.core.runtime.seeds import random_stream
from segrely.core.task.task import annotated
from segrely.metrics.scores.masks import RegionMask
from segrely.schemas.predictions.records import SUMMED_UNIT
from segrely.schemas.results.metrics import MAP_BITS, tie_columns

RELEVANT_DILATION = 2
UNCERTAINTY, DISAGREEMENT, INFORMATION = "uncertainty", "disagreement", "mutual_information"

BINS = 15
# A stored probability of 0 may have been this large, and its logarithm must be finite.
LEAST_PROBABILITY = 0.5 / FRACTION_STEPS


@dataclass(frozen=True, eq=False)
class ErrorHistogram:
    """The voxels that tie at each value of a signal, from the lowest value up."""

    values: Array
    voxels: Array
    errors: Array


def levels_of(signal: Array, wrong: Array) -> ErrorHistogram:
    """Count voxels and errors by value. `wrong` is a mask or, faster, the places of the errors."""
    if is_coded(signal):
        lowest = int(np.iinfo(signal.dtype).min)
        places = np.subtract(signal, lowest, dtype=np.intp)
        voxels = np.bincount(places)
        used = np.flatnonzero(voxels > 0)
        errors = np.bincount(places[wrong], minlength=voxels.size)[used]
        return ErrorHistogram((used + lowest).astype(signal.dtype), voxels[used], errors)
    values, voxels = np.unique(signal, return_counts=True)
    found = np.searchsorted(values, np.sort(signal[wrong]))
    return ErrorHistogram(values, voxels, np.bincount(found, minlength=values.size))


def auroc(levels: ErrorHistogram) -> float:
    """The chance that an error outranks a right voxel, ties counting half. NaN without both."""
    correct = levels.voxels - levels.errors
    pairs = float(levels.errors.sum()) * float(correct.sum())
    outranked = np.cumsum(correct) - correct / 2
    return float((levels.errors * outranked).sum() / pairs) if pairs else math.nan


def tied_pairs(levels: ErrorHistogram) -> float:
    """The share of the pairs of an error and a right voxel that tie. NaN without both.

    Rounding keeps the order of all other pairs, so it moves `auroc` by at most half this share.
    """
    correct = (levels.voxels - levels.errors).astype(np.float64)
    pairs = float(levels.errors.sum()) * float(correct.sum())
    return float(levels.errors @ correct / pairs) if pairs else math.nan


def aurc(levels: ErrorHistogram) -> float:
    """The mean error rate of the k surest voxels, over all k and all orders of ties."""
    if not levels.voxels.size:
        return math.nan
    ends, rates = np.cumsum(levels.voxels), levels.errors / levels.voxels
    # Within a level, the errors among the first k are `offsets + rates * k`.
    offsets = np.cumsum(levels.errors) - rates * ends
    harmonic_sums = np.diff(special.digamma(np.append(0, ends) + 1.0))
    return float(((offsets * harmonic_sums).sum() + levels.errors.sum()) / ends[-1])


class RelevantVoxels:
    """The voxels where reliability is measured: the reference or P ≥ `threshold`, dilated twice.

    Maps are in any form of `core.image.probability_codes`. `roots` are the square roots of
    further signals. Masks are those of `box`, and vectors hold the relevant, annotated voxels.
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
        predicted = Crop(probability.values >= least, probability.origin)
        predicted = annotated(predicted, ignored).trimmed()
        flat_axis = reference.flat_axis
        wide = grown(predicted, neighbours=6, passes=RELEVANT_DILATION, flat_axis=flat_axis)
        near = annotated(wide, ignored)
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
        """An image's values at the relevant voxels."""
        if overlap(self.box, crop.box) == self.box:
            return voxels_in(crop.within(self.box), self.mask)
        return crop.within(self.box).T.take(self.places)

    def at_errors(self, crop: Crop) -> Array:
        """An image's values at the errors."""
        return np.asarray(self.vector(crop).take(self.errors))

    @cached_property
    def levels(self) -> dict[str, ErrorHistogram]:
        """Each signal's histogram."""
        return {name: levels_of(stored, self.errors) for name, stored in self.signals.items()}

    @cached_property
    def near_levels(self) -> dict[str, ErrorHistogram]:
        """Each signal's histogram near the prediction, which needs no reference."""
        return {n: levels_of(s[self.is_near], self.near_errors) for n, s in self.signals.items()}


def signal_values(name: str, stored: Array) -> Array:
    """A signal's values from 0 to 1. All but the uncertainty are stored as square roots."""
    return as_fractions(stored) if name == UNCERTAINTY else as_fractions(stored) ** 2


def summed_values(name: str, stored: Array) -> Array:
    """`signal_values`, as the means of patches and components take them."""
    if stored.dtype == np.uint8:
        # Multiples of one step, so that sums are exact in any order, and equal means tie.
        power = 1 if name == UNCERTAINTY else 2
        step = round(BYTE_STEPS**-power / SUMMED_UNIT) * SUMMED_UNIT
        return np.asarray(stored.astype(np.float64) ** power * step)
    if stored.dtype != np.int16:
        return signal_values(name, stored)
    return np.asarray(_summed_table(name).take(stored.view(np.uint16)))


@cache
def _summed_table(name: str) -> Array:
    values = signal_values(name, all_codes(np.dtype(np.int16)))
    return np.asarray(np.rint(values / SUMMED_UNIT) * SUMMED_UNIT)


def stored_uncertainty(probability: Array) -> Array:
    """Compute min(P, 1 - P). Counts are subtracted as integers, so that P and 1 - P tie exactly."""
    if probability.dtype == np.int16:
        return np.asarray(-np.abs(probability))
    if not (whole := steps_of(probability)):
        probability, whole = as_fractions(probability), 1
    return np.asarray(np.minimum(probability, whole - probability))


def bin_totals(histogram: ErrorHistogram) -> Array:
    """Three rows of `BINS` equal bins on [0, 1]: voxels, summed confidence, correct voxels."""
    confidence = 1 - as_fractions(histogram.values)
    index = np.minimum((confidence * BINS).astype(np.intp), BINS - 1)
    rows = histogram.voxels, histogram.voxels * confidence, histogram.voxels - histogram.errors
    return np.stack([np.bincount(index, weights, BINS) for weights in rows]).astype(np.float64)


def calibration_error(totals: Array) -> float:
    """The expected calibration error of `bin_totals`. NaN without voxels."""
    voxels, confidence, correct = totals
    return float(np.abs(confidence - correct).sum() / voxels.sum()) if voxels.any() else math.nan


def _weighted_mean(values: Array, weights: Array) -> float:
    return float((values * weights).sum() / weights.sum()) if weights.size else math.nan


@dataclass(frozen=True, eq=False)
class Reliability:
    """How reliable one region's probabilities are.

    Attributes
    ----------
    scores : dict of str to float
        Under the names that `cases.csv` uses, such as `ece` and `auroc`. Undefined ones are NaN.
    bin_totals : ndarray
        The totals of the calibration bins. Those of several cases add up.
    """

    scores: dict[str, float]
    bin_totals: Array


def reliability(
    reference: Mask,
    probability: Array,
    deviation: Array | None = None,
    information_root: Array | None = None,
    *,
    voxels: int | None = None,
    seed: int = 0,
) -> Reliability:
    """Score how well one region's probabilities are calibrated, and how well they find errors.

    Only the relevant mask is scored: the reference and the voxels with P ≥ 0.5, dilated twice.

    Parameters
    ----------
    reference : ndarray of bool
        The region's true mask, in 2-D or 3-D.
    probability : ndarray
        The region's probability P. All maps hold floats from 0 to 1, or uint16 counts of 1/65535.
    deviation : ndarray, optional
        The standard deviation of the members' probabilities.
    information_root : ndarray, optional
        The square root of their mutual information in bits.
    voxels : int, optional
        Score a random sample of at most so many voxels. By default, all.
    seed : int
        The seed of that sample.

    Returns
    -------
    found : Reliability
        The scores, and the totals of the calibration bins.

    Raises
    ------
    ValueError
        If the shapes differ, a map holds other values, or the reference is not boolean.

    Examples
    --------
    The model misses one face of a cube, and is less sure there than anywhere else. So its
    uncertainty finds the errors perfectly.

    >>> import numpy as np
    >>> from segrely.metrics.scores.reliability import reliability
    >>> reference = np.zeros((20, 20, 20), bool)
    >>> reference[4:14, 4:14, 4:14] = True
    >>> probability = np.where(reference, 0.9, 0.1)
    >>> probability[4, 4:14, 4:14] = 0.4
    >>> reliability(reference, probability).scores["auroc"]
    1.0
    """
    roots = {DISAGREEMENT: deviation, INFORMATION: information_root}
    given = {name: root for name, root in roots.items() if root is not None}
    for values in (probability, *given.values()):
        if reference.ndim not in (2, 3) or values.shape != reference.shape:
            raise ValueError(f"{reference.shape} and {values.shape} are not one 3-D shape, or 2-D")
        if values.dtype != np.uint16 and not 0 <= values.min() <= values.max() <= 1:
            raise ValueError("a map holds NaN or values outside 0 to 1")
    if reference.dtype != bool:
        raise ValueError("the reference must be one region's boolean mask")
    # Here, these types hold no codes.
    probability, *floats = (
        as_one_slice(m.astype(float) if m.dtype in (np.int16, np.uint8) else m)
        for m in (probability, *given.values())
    )
    crops = dict(zip(given, map(Crop, floats), strict=True))
    reference = as_one_slice(reference)
    true = RegionMask(Crop(reference), reference.shape)
    return reliability_of(RelevantVoxels(true, Crop(probability), crops), voxels=voxels, seed=seed)


def reliability_of(relevant: RelevantVoxels, *, voxels: int | None, seed: int) -> Reliability:
    """Score the relevant voxels, or a random sample of at most `voxels` of them."""
    wrong = relevant.wrong
    if voxels is None or wrong.size <= voxels:
        by_signal = relevant.levels
    else:
        drawn = random_stream(seed, "voxels").choice(wrong.size, voxels, replace=False)
        by_signal = {n: levels_of(s[drawn], wrong[drawn]) for n, s in relevant.signals.items()}
    histogram = by_signal[UNCERTAINTY]
    totals, uncertainty = bin_totals(histogram), as_fractions(histogram.values)
    scores = {"relevant_voxels": wrong.size, "ece": calibration_error(totals)}
    # The probability that was given to the truth, and how many voxels got it.
    truth = np.concatenate([1 - uncertainty, uncertainty])
    counts = np.concatenate([histogram.voxels - histogram.errors, histogram.errors])
    scores["brier"] = _weighted_mean((1 - truth) ** 2, counts)
    scores["log_loss"] = _weighted_mean(-np.log(np.maximum(truth, LEAST_PROBABILITY)), counts)
    # Entropy ranks voxels exactly as uncertainty does, so only its mean is new.
    nats = special.entr(uncertainty) + special.entr(1 - uncertainty)
    scores["entropy"] = _weighted_mean(nats, histogram.voxels) / math.log(2)
    for name, levels in by_signal.items():
        suffix = "" if name == UNCERTAINTY else f"_{name}"
        scores[f"auroc{suffix}"], scores[f"aurc{suffix}"] = auroc(levels), aurc(levels)
        if levels.values.dtype == np.uint8:
            middle, tied = scores[f"auroc{suffix}"], tied_pairs(levels)
            ties = tied, max(middle - tied / 2, 0.0), min(middle + tied / 2, 1.0)
            scores |= {MAP_BITS: 8, **dict(zip(tie_columns(f"auroc{suffix}"), ties, strict=True))}
        for key, part in ((name, levels), (f"{name}_near_prediction", relevant.near_levels[name])):
            scores[key] = _weighted_mean(signal_values(name, part.values), part.voxels)
    return Reliability(scores, totals)
