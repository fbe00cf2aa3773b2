"""The scores of a mask, by region."""

import math
from typing import Any

import numpy as np

from segrely.core.image.boxes import bounding_box
from segrely.core.image.volume import Array, Spacing
from segrely.core.task.regions import ENHANCING, REGIONS, region_mask
from segrely.metrics.scores.conventions import CONVENTIONS
from segrely.metrics.scores.lesions import LESION_RULES
from segrely.metrics.scores.mask_pair import MaskPair

_STATUS = {
    (True, True): "ok",
    (True, False): "pred_empty",
    (False, True): "ref_empty",
    (False, False): "both_empty",
}
CROP_MARGIN = max(rule.dilation for rule in LESION_RULES.values())
MISSING, UNREADABLE = "missing", "unreadable"
_DISTANCES = ("hd95", "lesion_hd95")
_AGREEMENTS = ("dice", "nsd", "nsd_1", "nsd_0.5", "lesion_dice", "lesion_nsd", "f1", "precision")

ByRegion = dict[str, dict[str, Any]]


def segmentation_scores(
    reference: Array,
    prediction: Array,
    *,
    spacing_mm: Spacing,
    convention: str = "brats2023",
    population: str = "gli",
    lesions: bool = True,
    image_shape: tuple[int, ...] | None = None,
) -> ByRegion:
    """Per region, the scores of two 3-D arrays of `brats2023` labels. Undefined is NaN.

    `population` picks the lesion rule of `brats2023`. Without `lesions`, those scores are skipped.
    Crops with a margin of `CROP_MARGIN` score as their image does, given its `image_shape`.
    """
    if reference.ndim != 3 or reference.shape != prediction.shape:
        raise ValueError(f"{reference.shape} and {prediction.shape} are not one 3-D shape")
    if len(spacing_mm) != 3 or not all(0 < step < math.inf for step in spacing_mm):
        raise ValueError(f"spacing_mm must be three positive lengths, not {spacing_mm}")
    for name, known in ((convention, CONVENTIONS), (population, LESION_RULES)):
        if name not in known:
            raise ValueError(f"{name!r} is not one of {', '.join(known)}")
    rules, spacing_mm = CONVENTIONS[convention], tuple(map(float, spacing_mm))
    penalty_mm = rules.penalty_mm(image_shape or reference.shape, spacing_mm)
    rule = LESION_RULES[population] if lesions else None
    margin = rule.dilation if rule and convention == "brats2023" else 0
    box = bounding_box(reference, prediction, margin=margin)
    crops = [_as_labels(labels[box]) for labels in (reference, prediction)]
    scores = {}
    for region in REGIONS:
        masks = [region_mask(labels, region) for labels in crops]
        box = bounding_box(*masks, margin=margin)
        first, second = (np.asfortranarray(mask[box]) for mask in masks)
        pair = MaskPair(first, second, spacing_mm)
        scores[region] = {
            **rules.score(pair, penalty_mm, rule),
            **_volume_scores(pair),
            "status": _STATUS[pair.sizes[0] > 0, pair.sizes[1] > 0],
            "convention": convention,
        }
    return scores


def scores_for_tables(
    reference: Array,
    prediction: Array | str,
    *,
    spacing_mm: Spacing,
    convention: str,
    population: str,
    image_shape: tuple[int, ...] | None = None,
) -> ByRegion:
    """Scores that can be averaged: an infinite distance becomes the convention's penalty.

    In place of a prediction, `MISSING` or `UNREADABLE` earns the worst scores, even where the
    region is absent: writing nothing must never pay.
    """
    labels = np.zeros_like(reference) if isinstance(prediction, str) else prediction
    by_region = segmentation_scores(
        reference,
        labels,
        spacing_mm=spacing_mm,
        convention=convention,
        population=population,
        image_shape=image_shape,
    )
    penalty_mm = CONVENTIONS[convention].penalty_mm(image_shape or reference.shape, spacing_mm)
    for scores in by_region.values():
        if isinstance(prediction, str):
            scores |= {name: 0.0 for name in _AGREEMENTS if name in scores}
            scores |= dict.fromkeys(_DISTANCES, penalty_mm) | {"status": prediction}
        scores |= {name: penalty_mm for name in _DISTANCES if math.isinf(scores[name])}
    return by_region


def _as_labels(values: Array) -> Array:
    values = np.asfortranarray(values)
    if values.min() >= 0 and values.max() <= ENHANCING:
        labels = values.astype(np.uint8, copy=False)
        if values.dtype.kind != "f" or (labels == values).all():
            return labels
    raise ValueError("labels must be 0, 1 (core), 2 (oedema) or 3 (enhancing)")


def _volume_scores(pair: MaskPair) -> dict[str, float]:
    true, predicted = pair.sizes
    return {
        "sensitivity": pair.overlap / true if true else math.nan,
        "precision": pair.overlap / predicted if predicted else math.nan,
        "reference_volume_mm3": true * pair.voxel_mm3,
        "predicted_volume_mm3": predicted * pair.voxel_mm3,
        "volume_error_mm3": (predicted - true) * pair.voxel_mm3,
        "absolute_volume_error_mm3": abs(predicted - true) * pair.voxel_mm3,
    }
