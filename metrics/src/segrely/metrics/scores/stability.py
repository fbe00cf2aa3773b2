"""How far a mask moves from the same case's clean mask. It needs no reference."""

import math
from collections.abc import Iterable
from statistics import fmean

import numpy as np

from segrely.core.image.boxes import Crop, box_around
from segrely.core.image.volume import Spacing
from segrely.core.task.task import Task, dice_score


def region_overlaps(
    clean: Crop, labels: Crop, spacing_mm: Spacing, task: Task
) -> dict[str, tuple[float | None, float]]:
    """By region, Dice and the mL of `labels`.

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
    """Of those that are neither None nor NaN, whatever their order. NaN without any."""
    return fmean([v for v in values if v is not None and not math.isnan(v)] or [math.nan])
