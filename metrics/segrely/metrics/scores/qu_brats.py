"""The score of the QU-BraTS challenge: what is left as uncertain voxels are filtered out."""

from collections.abc import Callable
from functools import cache

import numpy as np

from segrely.core.image.boxes import Crop, box_around, voxels_in
from segrely.core.image.probability_codes import all_codes, as_fractions, is_coded, stored_threshold
from segrely.core.image.volume import Array, Mask, as_one_slice

THRESHOLDS = np.linspace(0, 100, 41)
WORST_SCORES = {"qu_score": 0.0, "qu_dice": 0.0, "qu_ftp": 1.0, "qu_ftn": 1.0, "qu_baseline": 0.0}
# An uncertainty up to this rounds to 0 of 100.
_NEGLIGIBLE = 0.002


def qu_brats(
    reference: Mask, prediction: Mask, uncertainty: Array, brain: Mask
) -> dict[str, float]:
    """Compute the QU-BraTS score of one region's uncertainty map.

    Voxels are filtered out at 41 thresholds of uncertainty. A good map removes the errors, and
    keeps the voxels that are right.

    Parameters
    ----------
    reference, prediction : ndarray of bool
        The region's true and predicted masks, in 2-D or 3-D.
    uncertainty : ndarray
        From 0 (sure) to 100.
    brain : ndarray of bool
        Where filtered voxels are counted.

    Returns
    -------
    scores : dict of str to float
        `qu_dice` is the area under the Dice of the kept voxels. `qu_ftp` and `qu_ftn` are those
        under the filtered shares of true positives and true negatives. `qu_score` combines the
        three, and `qu_baseline` is what an uncertainty of 0 everywhere would earn.

    Raises
    ------
    ValueError
        If the arrays are not of one shape, or the uncertainty is NaN or outside 0 to 100.

    Examples
    --------
    A map that is unsure of the one error alone beats the baseline.

    >>> import numpy as np
    >>> from segrely.metrics.scores.qu_brats import qu_brats
    >>> reference, prediction = np.array([[[1, 1, 0, 0]]], bool), np.array([[[1, 0, 0, 0]]], bool)
    >>> uncertainty, brain = np.array([[[0, 100, 0, 0]]]), np.ones((1, 1, 4), bool)
    >>> scores = qu_brats(reference, prediction, uncertainty, brain)
    >>> round(scores["qu_score"], 3), round(scores["qu_baseline"], 3)
    (0.999, 0.889)
    """
    if not reference.shape == prediction.shape == uncertainty.shape == brain.shape:
        raise ValueError("the masks and the map differ in shape")
    if reference.ndim not in (2, 3):
        raise ValueError("the masks and the map are neither 2-D nor 3-D")
    if not 0 <= uncertainty.min() <= uncertainty.max() <= 100:
        raise ValueError("the uncertainty holds NaN or values outside 0 to 100")
    true, predicted, inside = (_as_crop(mask != 0) for mask in (reference, prediction, brain))
    return _scores(true, predicted, inside, _as_crop(uncertainty), 0, _steps_of_uncertainty)


def qu_brats_of_probability(
    reference: Mask | Crop, prediction: Mask | Crop, probability: Array | Crop, brain: Mask | Crop
) -> dict[str, float]:
    """Compute `qu_brats` with the uncertainty round(200 × min(P, 1 − P))."""
    true, predicted, values, inside = map(_as_crop, (reference, prediction, probability, brain))
    # The least step of 8 bits already rounds to 1 of 100.
    is_coarse = values.values.dtype == np.uint8
    negligible = 0 if is_coarse else stored_threshold(_NEGLIGIBLE, values.values)
    return _scores(true, predicted, inside, values, negligible, filter_steps)


def _as_crop(given: Array | Crop) -> Crop:
    return given if isinstance(given, Crop) else Crop(as_one_slice(given))


def _steps_of_uncertainty(uncertainty: Array) -> Array:
    """The first threshold that keeps each voxel."""
    return np.asarray(np.searchsorted(THRESHOLDS, uncertainty))


def _steps_of_probabilities(stored: Array) -> Array:
    values = as_fractions(stored)
    return _steps_of_uncertainty(np.rint(200 * np.minimum(values, 1 - values)))


def filter_steps(probability: Array) -> Array:
    """The first threshold that keeps each voxel, from its stored probability."""
    if is_coded(probability):
        return np.asarray(_steps_of_codes(probability.dtype).take(probability.view(np.uint16)))
    return _steps_of_probabilities(probability)


@cache
def _steps_of_codes(dtype: np.dtype) -> Array:
    return _steps_of_probabilities(all_codes(dtype))


def _scores(
    reference: Crop,
    prediction: Crop,
    brain: Crop,
    values: Crop,
    negligible: float,
    steps_of: Callable[[Array], Array],
) -> dict[str, float]:
    """Count and score the voxels. Most have `negligible` values, which every threshold keeps."""
    box = box_around([reference.box, prediction.box])
    kinds = prediction.within(box) * np.uint8(2) + reference.within(box)
    tumour = kinds != 0
    cells = steps_of(voxels_in(values.within(box), tumour)) * 8
    cells += voxels_in(kinds, tumour) + voxels_in(brain.within(box), tumour) * np.uint8(4)
    found = np.bincount(cells, minlength=8 * THRESHOLDS.size).reshape(-1, 8)
    in_brain = values.within(brain.box)
    uncertain = voxels_in(in_brain, (in_brain > negligible) & brain.values)
    levels, voxels = uncertain, None
    if is_coded(uncertain):
        used = np.flatnonzero((counts := np.bincount(uncertain.view(np.uint16))) > 0)
        levels, voxels = used.astype(np.uint16).view(uncertain.dtype), counts.take(used)
    steps = np.bincount(steps_of(levels), voxels, THRESHOLDS.size)
    steps[0] += np.count_nonzero(brain.values) - uncertain.size
    found[:, 4] = steps - found[:, 5:].sum(axis=1)
    return _of_counts(found)


def _of_counts(found: Array) -> dict[str, float]:
    """Compute `qu_brats` from voxels by (threshold, in the brain, predicted, in the reference)."""
    kept = found.reshape(-1, 2, 2, 2).cumsum(axis=0)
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
