"""The scores of a mask by region, in each convention of surfaces, lesions and empty masks."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from segrely.core.errors import listed
from segrely.core.image.boxes import Crop, bounding_box, box_around
from segrely.core.image.volume import (
    Array,
    Spacing,
    as_one_slice,
    as_spacing,
    flat_axis_of,
    spanned_axes,
)
from segrely.core.task.brats import BRATS, PENALTY_MM
from segrely.core.task.task import LesionRule, Task, dice_score
from segrely.core.task.unlabelled import UNLABELLED, unscored_regions
from segrely.metrics.scores.distances import SurfaceDistances
from segrely.metrics.scores.lesions import lesion_scores, matched_lesion_scores
from segrely.metrics.scores.masks import MaskPair, RegionMask, region_masks

NSD_TOLERANCES_MM = {"nsd_1": 1.0, "nsd_0.5": 0.5}
# What brats-evaluation's tables put for an infinite HD95, and for a missing prediction.
LEADERBOARD_PENALTY_MM = 373.0
_VOXEL = (1.0, 1.0, 1.0)

_STATUS = {
    (True, True): "ok",
    (True, False): "pred_empty",
    (False, True): "ref_empty",
    (False, False): "both_empty",
}
NO_PREDICTION = MISSING, UNREADABLE = "missing", "unreadable"
_DISTANCES = ("hd95", "lesion_hd95")
_AGREEMENTS = ("dice", "nsd", "nsd_1", "nsd_0.5", "lesion_dice", "lesion_nsd", "f1", "precision")
_BY_VOXELS = ("dice", "sensitivity", "precision", "status", "convention")
PARTLY_SCORED = "Ignored voxels are left out, and no surface or lesion is scored."

Scores = dict[str, float]
ByRegion = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Convention:
    """One definition of the scores: which surfaces, which lesions, what an empty mask earns."""

    # Takes the masks, the penalty for an empty one, and the lesion rule or None for no lesions.
    score: Callable[[MaskPair, float, LesionRule | None], Scores]
    # None stands for the image's diagonal, unless `is_of_task` and the task has one.
    fixed_penalty_mm: float | None
    is_of_task: bool = False

    def penalty_mm(self, shape: tuple[int, ...], spacing_mm: Spacing, task: Task) -> float:
        """The distance that stands in where a mask is empty."""
        extents = (shape[axis] * spacing_mm[axis] for axis in spanned_axes(flat_axis_of(shape)))
        of_task = self.is_of_task and task.penalty_mm
        return self.fixed_penalty_mm or of_task or math.hypot(*extents)


def _brats2023(pair: MaskPair, penalty_mm: float, rule: LesionRule | None) -> Scores:
    nsd = _nsd(pair.element_distances) if all(pair.sizes) else {}
    lesions, bound = lesion_scores(pair, rule, penalty_mm) if rule else ({}, math.inf)
    if not nsd:
        return _with_an_empty_mask(pair, penalty_mm) | lesions
    return {"dice": pair.dice, "hd95": pair.element_distances.directed_hd95(bound)} | nsd | lesions


def _plain(pair: MaskPair, penalty_mm: float, rule: LesionRule | None) -> Scores:
    """Score as nnU-Net, which skips a rightly absent region. No distance passes the penalty."""
    scores = _brats2023(pair, penalty_mm, rule)
    if not any(pair.sizes):
        undefined = ("dice", "hd95", "nsd", "lesion", "f1")
        return scores | {name: math.nan for name in scores if name.startswith(undefined)}
    return scores | {name: min(scores[name], penalty_mm) for name in scores if "hd95" in name}


def _paper(pair: MaskPair, penalty_mm: float, rule: LesionRule | None) -> Scores:
    distances = SurfaceDistances(*pair.borders, pair.spacing_mm) if all(pair.sizes) else None
    if distances:
        nsd = _nsd(distances)
        scores = {"dice": pair.dice, "hd95": distances.pooled_hd95(), **nsd}
    else:
        scores = _with_an_empty_mask(pair, penalty_mm)
    return scores | matched_lesion_scores(pair, distances) if rule else scores


def _leaderboard(pair: MaskPair, penalty_mm: float, rule: LesionRule | None) -> Scores:
    """Score with its quirks: distances in voxels, and infinite where masks do not overlap."""
    distances = SurfaceDistances(*pair.borders, _VOXEL) if pair.overlap else None
    if distances:
        nsd = distances.balanced_nsd(0.5)
        scores = {"dice": pair.dice, "hd95": distances.pooled_hd95(), "nsd": nsd}
    elif any(pair.sizes):
        scores = {"dice": 0.0, "hd95": math.inf, "nsd": 0.0}
    else:
        scores = dict.fromkeys(("dice", "hd95", "nsd"), math.nan)
    in_mm = distances if pair.spacing_mm == _VOXEL else None
    return scores | matched_lesion_scores(pair, in_mm) if rule else scores


def _nsd(distances: SurfaceDistances) -> Scores:
    return {name: distances.pooled_nsd(limit) for name, limit in NSD_TOLERANCES_MM.items()}


def _with_an_empty_mask(pair: MaskPair, penalty_mm: float) -> Scores:
    agreement, hd95 = (0.0, penalty_mm) if any(pair.sizes) else (1.0, 0.0)
    return {"dice": agreement, "hd95": hd95, **dict.fromkeys(NSD_TOLERANCES_MM, agreement)}


CONVENTIONS = {
    "brats2023": Convention(_brats2023, PENALTY_MM),
    "leaderboard": Convention(_leaderboard, LEADERBOARD_PENALTY_MM),
    "paper": Convention(_paper, None),
    "plain": Convention(_plain, None, is_of_task=True),
}


def segmentation_scores(
    reference: Array,
    prediction: Array,
    *,
    spacing_mm: Spacing,
    convention: str = "brats2023",
    population: str = "gli",
    lesions: bool = True,
    image_shape: tuple[int, ...] | None = None,
    task: Task = BRATS,
) -> ByRegion:
    """Score a predicted label map against its reference, in each region.

    Parameters
    ----------
    reference, prediction : ndarray
        2-D or 3-D arrays of the task's labels. For BraTS, 1 is the core, 2 oedema and 3 enhancing
        tumour. An image of one slice is 2-D too.
    spacing_mm : tuple of float
        The size of a voxel, in the order of the arrays' axes. With two, volumes are areas in mm².
    convention : {"brats2023", "leaderboard", "paper", "plain"}
        Whose definitions of surfaces, empty masks and lesions to follow.
    population : {"gli", "ssa", "ped", "men", "met"}
        It picks the lesion rule of `brats2023`.
    lesions : bool
        Whether to compute the lesion-wise scores.
    image_shape : tuple of int, optional
        If the arrays are crops that hold both masks, the shape of the whole image. They then score
        as that image does.
    task : Task
        The labels and regions. By default, those of BraTS.

    Returns
    -------
    scores : dict of str to dict
        For each region, its scores under the names that `cases.csv` uses. Undefined ones are NaN.

    Raises
    ------
    ValueError
        If the shapes differ, a label is not the task's, or an option is unknown.

    Examples
    --------
    A cube of enhancing tumour is predicted two voxels off. It lies in all three regions.

    >>> import numpy as np
    >>> from segrely.metrics.scores.segmentation import segmentation_scores
    >>> reference = np.zeros((20, 20, 20), np.uint8)
    >>> reference[4:14, 4:14, 4:14] = 3
    >>> prediction = np.roll(reference, 2, axis=0)
    >>> scores = segmentation_scores(reference, prediction, spacing_mm=(1, 1, 1))
    >>> [(own["dice"], own["hd95"]) for own in scores.values()]
    [(0.8, 2.0), (0.8, 2.0), (0.8, 2.0)]
    """
    _require_scorable(reference, prediction, spacing_mm, convention, population, task)
    shape = image_shape or reference.shape
    if len(shape) != reference.ndim or np.less(shape, reference.shape).any():
        raise ValueError(f"an image of shape {shape} has no crop of {reference.shape}")
    if reference.ndim == 2:
        shape, spacing_mm = (*shape, 1), (*spacing_mm, 1.0)
    reference, prediction = as_one_slice(reference), as_one_slice(prediction)
    box = bounding_box(reference, prediction)
    true, predicted = (
        region_masks(Crop(_as_labels(labels[box], task)), shape, as_spacing(spacing_mm), task)
        for labels in (reference, prediction)
    )
    rule = task.lesion_rule(population) if lesions else None
    return {r: _scores(MaskPair(true[r], predicted[r]), convention, rule, task) for r in true}


def scores_for_tables(
    reference: Array,
    prediction: Array | str,
    *,
    spacing_mm: Spacing,
    convention: str,
    population: str,
    image_shape: tuple[int, ...] | None = None,
    task: Task,
) -> ByRegion:
    """`averageable_scores` of each region of two label maps."""
    other = reference if isinstance(prediction, str) else prediction
    _require_scorable(reference, other, spacing_mm, convention, population, task)
    shape, spacing_mm = image_shape or reference.shape, as_spacing(spacing_mm)
    true = region_masks(Crop(_as_labels(reference, task)), shape, spacing_mm, task)
    predicted: Mapping[str, RegionMask | str] = (
        dict.fromkeys(true, prediction)
        if isinstance(prediction, str)
        else region_masks(Crop(_as_labels(prediction, task)), shape, spacing_mm, task)
    )
    settings = convention, population, task
    return {r: averageable_scores(true[r], predicted[r], *settings) for r in true}


def averageable_scores(
    reference: RegionMask,
    prediction: RegionMask | str,
    convention: str,
    population: str,
    task: Task,
) -> dict[str, Any]:
    """Score one region for a table: an infinite distance becomes the convention's penalty.

    In place of a prediction, `MISSING` or `UNREADABLE` earns the worst scores, even where the
    region is absent: writing nothing must never pay.
    """
    frame, rule = (reference.image_shape, reference.spacing_mm), task.lesion_rule(population)
    penalty_mm = CONVENTIONS[convention].penalty_mm(*frame, task)
    if isinstance(prediction, str):
        nothing = RegionMask(Crop(np.zeros((1, 1, 1), bool)), *frame)
        scores = _scores(MaskPair(reference, nothing), convention, rule, task)
        scores |= {name: 0.0 for name in _AGREEMENTS if name in scores}
        return scores | {n: penalty_mm for n in _DISTANCES if n in scores} | {"status": prediction}
    scores = _scores(MaskPair(reference, prediction), convention, rule, task)
    return scores | {name: penalty_mm for name in _DISTANCES if math.isinf(scores.get(name, 0))}


def without_unlabelled(by_region: ByRegion, unlabelled: Collection[int], task: Task) -> ByRegion:
    """Empty the scores of the regions that hold a label which nobody drew."""
    return by_region | {
        region: {key: v if isinstance(v, str) else math.nan for key, v in by_region[region].items()}
        | {"status": UNLABELLED}
        for region in unscored_regions(unlabelled, task)
    }


def by_voxels_alone(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the scores that a partly annotated reference defines.

    Where annotation ends, both masks get the same cut face, which would pass for a well-found
    surface, and a lesion may fall in two.
    """
    return {
        name: value if name in _BY_VOXELS or name.endswith("_mm3") else math.nan
        for name, value in scores.items()
    }


def _scores(pair: MaskPair, convention: str, rule: LesionRule | None, task: Task) -> dict[str, Any]:
    rules, (true, predicted) = CONVENTIONS[convention], pair.sizes
    penalty_mm = rules.penalty_mm(pair.reference.image_shape, pair.spacing_mm, task)
    return {
        **rules.score(pair, penalty_mm, rule),
        "sensitivity": pair.overlap / true if true else math.nan,
        "precision": pair.overlap / predicted if predicted else math.nan,
        "reference_volume_mm3": true * pair.voxel_mm3,
        "predicted_volume_mm3": predicted * pair.voxel_mm3,
        "volume_error_mm3": (predicted - true) * pair.voxel_mm3,
        "absolute_volume_error_mm3": abs(predicted - true) * pair.voxel_mm3,
        "status": _STATUS[true > 0, predicted > 0],
        "convention": convention,
    }


def _require_scorable(
    reference: Array,
    prediction: Array,
    spacing_mm: Spacing,
    convention: str,
    population: str,
    task: Task,
) -> None:
    if reference.ndim not in (2, 3) or reference.shape != prediction.shape:
        raise ValueError(f"{reference.shape} and {prediction.shape} are not one 3-D shape, or 2-D")
    if len(spacing_mm) != reference.ndim or not all(0 < step < math.inf for step in spacing_mm):
        count = "two" if reference.ndim == 2 else "three"
        raise ValueError(f"spacing_mm must be {count} positive lengths, not {spacing_mm}")
    if convention not in CONVENTIONS:
        raise ValueError(f"{convention!r} is not one of {', '.join(CONVENTIONS)}")
    if task.has_populations and population not in task.lesion_rules:
        raise ValueError(f"{population!r} is not one of {', '.join(task.lesion_rules)}")


def _as_labels(values: Array, task: Task) -> Array:
    values = np.asfortranarray(values)
    if values.min() >= 0 and values.max() <= max(task.labels):
        labels = values.astype(np.uint8, copy=False)
        has_gaps = max(task.labels) > len(task.labels)
        is_known = not has_gaps or np.isin(labels, [0, *task.labels]).all()
        if is_known and (values.dtype.kind != "f" or (labels == values).all()):
            return labels
    named = listed([f"{value} ({name})" for value, name in task.labels.items()])
    raise ValueError(f"labels must be 0, {named}")


def region_overlaps(
    clean: Crop, labels: Crop, spacing_mm: Spacing, task: Task
) -> dict[str, tuple[float | None, float]]:
    """By region, the Dice of `labels` with the same case's clean mask, and their mL.

    Two empty masks have no Dice, or a model that finds nothing would be perfectly stable.
    """
    box = box_around([clean.trimmed().box, labels.trimmed().box])
    found = {}
    for region in task.regions:
        before, after = (task.mask(each.within(box), region) for each in (clean, labels))
        dice = dice_score(before, after) if before.any() or after.any() else None
        found[region] = dice, int(np.count_nonzero(after)) * math.prod(spacing_mm) / 1000
    return found


def mean_of_defined(values: Iterable[float | None]) -> float:
    """The mean of what is neither None nor NaN, whatever the order. NaN without any."""
    return fmean([v for v in values if v is not None and not math.isnan(v)] or [math.nan])
