"""Stopping for headers that would spoil masks and volumes, where no cohort is examined."""

from collections.abc import Mapping
from pathlib import Path

from segrely.core.cases.quality import ORIENTATION, VOXEL_SIZE, QualityWarning, refusals
from segrely.core.errors import raise_together
from segrely.core.image.headers import CORRECT_UNITS, odd_voxel_size
from segrely.core.image.volume import Grid
from segrely.prep.intake.suspicions import unknown_orientation
from segrely.schemas.cohort import accepted_in


def require_sound_headers(folder: Path, grids: Mapping[Path, Grid], *, is_turned: bool) -> None:
    """`grids` has one file of each case. `is_turned` says that a model gets them in LPS."""
    found: dict[str, list[QualityWarning]] = {}
    for path, grid in grids.items():
        own = found[str(path)] = []
        if cause := odd_voxel_size(grid):
            own.append(QualityWarning(VOXEL_SIZE, path, cause, CORRECT_UNITS))
        if is_turned and (guess := unknown_orientation(grid)):
            own.append(QualityWarning(ORIENTATION, path, *guess))
    if any(found.values()):
        raise_together(folder, refusals(found, accepted_in(folder)))
