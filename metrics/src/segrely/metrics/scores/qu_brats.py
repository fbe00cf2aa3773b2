"""The score of the QU-BraTS challenge: what is left as uncertain voxels are filtered out."""

import numpy as np

from segrely.core.image.boxes import bounding_box, voxels_in
from segrely.core.image.storage import FRACTION_STEPS, as_fractions
from segrely.core.image.volume import Array, Mask

THRESHOLDS = np.linspace(0, 100, 41)
WORST_SCORES = {"qu_score": 0.0, "qu_dice": 0.0, "qu_ftp": 1.0, "qu_ftn": 1.0, "qu_baseline": 0.0}
# The largest count of uncertainty that rounds to 0 of 100.
_NEGLIGIBLE_COUNT = FRACTION_STEPS // 400


def qu_brats(
    reference: Mask, prediction: Mask, uncertainty: Array, brain: Mask
) -> dict[str, float]:
    """The three areas, their score, and the score that all-zero uncertainty would earn.

    The masks are one region's, and `uncertainty` runs from 0 to 100.
    """
    if not reference.shape == prediction.shape == uncertainty.shape == brain.shape:
        raise ValueError("the masks and the map differ in shape")
    if not 0 <= uncertainty.min() <= uncertainty.max() <= 100:
        raise ValueError("the uncertainty holds NaN or values outside 0 to 100")
    reference, prediction, brain = (mask != 0 for mask in (reference, prediction, brain))
    doubted = uncertainty > 0
    return _scores(reference, prediction, brain, doubted, voxels_in(uncertainty, doubted))


def qu_brats_of_probability(
    reference: Mask, prediction: Mask, probability: Array, brain: Mask
) -> dict[str, float]:
    """With the uncertainty round(200 × min(P, 1 − P))."""
    box = bounding_box(brain, reference, prediction)
    probability = probability[box]
    if probability.dtype == np.uint16:
        doubted = probability > _NEGLIGIBLE_COUNT
        doubted &= probability < FRACTION_STEPS - _NEGLIGIBLE_COUNT
    else:
        doubted = (probability > 0.002) & (probability < 0.998)
    values = as_fractions(voxels_in(probability, doubted))
    uncertainty = np.rint(200 * np.minimum(values, 1 - values)).astype(np.uint8)
    return _scores(reference[box], prediction[box], brain[box], doubted, uncertainty)


def _scores(
    reference: Mask, prediction: Mask, brain: Mask, doubted: Mask, uncertainty: Array
) -> dict[str, float]:
    """`uncertainty` holds the values of the `doubted` voxels. All others are always kept."""
    kinds = reference.view(np.uint8) + prediction.view(np.uint8) * 2 + brain.view(np.uint8) * 4
    kept_from = np.searchsorted(THRESHOLDS, np.arange(101)).astype(np.uint16)
    if uncertainty.dtype == np.uint8:
        steps = kept_from.take(uncertainty)
    else:
        steps = np.searchsorted(THRESHOLDS, uncertainty).astype(np.uint16)
    found = np.bincount(steps * 8 + voxels_in(kinds, doubted), minlength=8 * THRESHOLDS.size)
    found = found.reshape(-1, 8)
    totals = np.array([0, *(np.count_nonzero(kinds == kind) for kind in range(1, 8))])
    # (threshold, in the brain, predicted, in the reference)
    kept = (totals - found.sum(axis=0) + found.cumsum(axis=0)).reshape(-1, 2, 2, 2)
    sizes = kept[:, :, 1].sum(axis=(1, 2)) + kept[..., 1].sum(axis=(1, 2))
    dice = np.where(sizes > 0, 2 * kept[:, :, 1, 1].sum(axis=1) / np.maximum(sizes, 1), 1.0)
    filtered = ((c[-1] - c) / max(c[-1], 1) for c in (kept[:, 1, 1, 1], kept[:, 1, 0, 0]))
    area, positives, negatives = (
        float(np.trapezoid(curve, THRESHOLDS) / 100) for curve in (dice, *filtered)
    )
    return {
        "qu_score": (area + 2 - positives - negatives) / 3,
        "qu_dice": area,
        "qu_ftp": positives,
        "qu_ftn": negatives,
        "qu_baseline": (float(dice[-1]) + 2) / 3,
    }
