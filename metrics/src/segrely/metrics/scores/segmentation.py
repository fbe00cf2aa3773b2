"""The scores of a mask, by region."""

import math
from typing import Any

import numpy as np

from segrely.core.image.boxes import Crop, bounding_box
from segrely.core.image.volume import Array, Spacing
from segrely.core.task.regions import ENHANCING, REGIONS
from segrely.metrics.scores.conventions import CONVENTIONS
from segrely.metrics.scores.lesions import LESION_RULES, LesionRule
from segrely.metrics.scores.masks import MaskPair, RegionMask, region_masks

_STATUS = {
    (True, True): "ok",
    (True, False): "pred_empty",
    (False, True): "ref_empty",
    (False, False): "both_empty",
}
NO_PREDICTION = MISSING, UNREADABLE = "missing", "unreadable"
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
    Crops that hold both masks score as their image does, given its `image_shape`.
    """
    _require_scorable(reference, prediction, spacing_mm, convention, population)
    box, shape = bounding_box(reference, prediction), image_shape or reference.shape
    true, predicted = (
        region_masks(Crop(_as_labels(labels[box])), shape, tuple(map(float, spacing_mm)))
        for labels in (reference, prediction)
    )
    rule = LESION_RULES[population] if lesions else None
    return {r: _scores(MaskPair(true[r], predicted[r]), convention, rule) for r in REGIONS}


def scores_for_tables(
    reference: Array,
    prediction: Array | str,
    *,
    spacing_mm: Spacing,
    convention: str,
    population: str,
    image_shape: tuple[int, ...] | None = None,
) -> ByRegion:
    """`averageable_scores` of each region of two label maps."""
    other = reference if isinstance(prediction, str) else prediction
    _require_scorable(reference, other, spacing_mm, convention, population)
    shape, spacing_mm = image_shape or reference.shape, tuple(map(float, spacing_mm))
    true = region_masks(Crop(_as_labels(reference)), shape, spacing_mm)
    if isinstance(prediction, str):
        return {r: averageable_scores(true[r], prediction, convention, population) for r in REGIONS}
    predicted = region_masks(Crop(_as_labels(prediction)), shape, spacing_mm)
    return {r: averageable_scores(true[r], predicted[r], convention, population) for r in REGIONS}


def averageable_scores(
    reference: RegionMask, prediction: RegionMask | str, convention: str, population: str
) -> dict[str, Any]:
    """An infinite distance becomes the convention's penalty.

    In place of a prediction, `MISSING` or `UNREADABLE` earns the worst scores, even where the
    region is absent: writing nothing must never pay.
    """
    frame, rule = (reference.image_shape, reference.spacing_mm), LESION_RULES[population]
    penalty_mm = CONVENTIONS[convention].penalty_mm(*frame)
    if isinstance(prediction, str):
        nothing = RegionMask(Crop(np.zeros((1, 1, 1), bool)), *frame)
        scores = _scores(MaskPair(reference, nothing), convention, rule)
        scores |= {name: 0.0 for name in _AGREEMENTS if name in scores}
        return scores | dict.fromkeys(_DISTANCES, penalty_mm) | {"status": prediction}
    scores = _scores(MaskPair(reference, prediction), convention, rule)
    return scores | {name: penalty_mm for name in _DISTANCES if math.isinf(scores[name])}


def _scores(pair: MaskPair, convention: str, rule: LesionRule | None) -> dict[str, Any]:
    rules = CONVENTIONS[convention]
    penalty_mm = rules.penalty_mm(pair.reference.image_shape, pair.spacing_mm)
    return {
        **rules.score(pair, penalty_mm, rule),
        **_volume_scores(pair),
        "status": _STATUS[pair.sizes[0] > 0, pair.sizes[1] > 0],
        "convention": convention,
    }


def _require_scorable(
    reference: Array, prediction: Array, spacing_mm: Spacing, convention: str, population: str
) -> None:
    if reference.ndim != 3 or reference.shape != prediction.shape:
        raise ValueError(f"{reference.shape} and {prediction.shape} are not one 3-D shape")
    if len(spacing_mm) != 3 or not all(0 < step < math.inf for step in spacing_mm):
        raise ValueError(f"spacing_mm must be three positive lengths, not {spacing_mm}")
    for name, known in ((convention, CONVENTIONS), (population, LESION_RULES)):
        if name not in known:
            raise ValueError(f"{name!r} is not one of {', '.join(known)}")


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
