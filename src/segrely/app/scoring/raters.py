"""The raters' columns in the table of `score`, for references that have further masks."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from segrely.core.cases.field_of_view import within
from segrely.core.image.boxes import Crop
from segrely.core.image.headers import require_same_grid
from segrely.core.task.labels import LabelMap, read_further_rater
from segrely.core.task.raters import RaterMask
from segrely.core.task.task import Task
from segrely.core.task.unlabelled import UNLABELLED, unscored_regions
from segrely.metrics.scores.agreement import Panel
from segrely.metrics.scores.masks import RegionMask, region_masks
from segrely.metrics.scores.segmentation import MISSING
from segrely.prep.intake.rater_checks import rater_warnings
from segrely.schemas.results.raters import ALONE, COUNT

log = logging.getLogger(__name__)


def rater_scores(
    path: Path,
    reference: LabelMap,
    further: Mapping[int, Path],
    predicted: Crop | None,
    view: Crop | None,
    task: Task,
) -> dict[str, dict[str, float]]:
    """Score a case's labels against its raters, by region. `path` is the reference's file."""
    if not further:
        return {}
    masks, grid = {1: RaterMask(reference.crop, reference.ignored)}, reference.grid
    for number, other in further.items():
        volume = read_further_rater(other, reference.scheme)
        require_same_grid(other, volume.grid, path, grid)
        masks[number] = RaterMask.of(within(volume, view))
    for warning in rater_warnings({1: path, **further}, masks):
        log.warning("%s", warning.error())
    seen = region_masks(predicted, grid.shape, grid.spacing_mm, task) if predicted else {}
    own: dict[str, RegionMask | str] = {
        **seen,
        **dict.fromkeys(unscored_regions(reference.unlabelled, task), UNLABELLED),
    }
    panel = Panel(masks, grid, task)
    return {region: panel.scores(region, own.get(region, MISSING)) for region in task.regions}


def with_rater_counts(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Where any case has further masks, say of the others that they have one."""
    is_rated = any(COUNT in row for row in rows)
    return [row | ALONE if is_rated and COUNT not in row else row for row in rows]
