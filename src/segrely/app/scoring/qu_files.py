"""QU-BraTS's file layout: beside `ID.nii.gz`, a map from 0 to 100 for each region."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from segrely.core.errors import InputError
from segrely.core.image.boxes import Crop
from segrely.core.image.formats import image_named, image_stem, read_volume
from segrely.core.image.headers import require_same_grid
from segrely.core.image.volume import Array
from segrely.core.task.brats import BRATS, QU_ENDINGS
from segrely.core.task.labels import LabelMap
from segrely.core.task.task import annotated
from segrely.metrics.scores.qu_brats import THRESHOLDS, qu_brats
from segrely.schemas.parameters import MAP_SCALE

_BRAIN_ENDINGS = ("_brainmask", "_brain_mask", "-brainmask", "_t1", "-t1n")
# How far the maps of one case reach.
_FRACTIONS, _LOW, _PERCENT = "fractions", "low", "percent"


def qu_brats_scores(
    reference_path: Path,
    reference: LabelMap,
    prediction_path: Path,
    prediction: LabelMap,
    allow: Collection[str],
) -> tuple[dict[str, dict[str, float]], str | None]:
    """By region, or empty if no map lies beside the prediction; and the maps' scale."""
    stem = image_stem(prediction_path.name) or prediction_path.name
    maps = {
        region: image_named(prediction_path.parent, stem + end)
        for region, end in QU_ENDINGS.items()
    }
    if not any(maps.values()):
        return {}, None
    case = re.sub(r"(?i)[-_](seg|gt)$", "", image_stem(reference_path.name) or "")
    foreground_path = next(
        filter(None, (image_named(reference_path.parent, case + e) for e in _BRAIN_ENDINGS)), None
    )
    if foreground_path is None:
        raise InputError(
            reference_path,
            f"{prediction_path} has uncertainty maps, whose QU-BraTS score needs a brain mask.",
            f"Put {case}_t1.nii.gz or {case}_brainmask.nii.gz beside it.",
        )

    def read(path: Path) -> Array:
        volume = read_volume(path)
        require_same_grid(path, volume.grid, reference_path, reference.grid)
        return volume.reoriented("LPS").values()

    brain = annotated(Crop(read(foreground_path) > 0), reference.ignored).values
    scores, values = {}, {}
    for region, path in maps.items():
        if path is None:
            lacking = prediction_path.with_name(f"{stem}{QU_ENDINGS[region]}.nii.gz")
            raise InputError(lacking, "it is missing.", "Give all three uncertainty maps, or none.")
        values[region] = read(path)
    scale = None if MAP_SCALE in allow else _scale_of(values.values())
    for region, stored in values.items():
        uncertainty = np.round(100 * stored.astype(float), 4) if scale == _FRACTIONS else stored
        masks = [BRATS.mask(labels.volume().stored, region) for labels in (reference, prediction)]
        try:
            scores[region] = qu_brats(masks[0], masks[1], uncertainty, brain)
        except ValueError as error:
            raise InputError(
                str(maps[region]), f"{error}.", "Scale it from 0 (certain) to 100."
            ) from error
    return scores, scale


def require_one_scale(folder: Path, scales: set[str | None]) -> None:
    """One case may be nearly certain. If all are, or only some hold fractions, it is in doubt."""
    if scales >= {_FRACTIONS, _PERCENT}:
        cause = "some of its uncertainty maps run from 0 to 1, and others to 100."
    elif _LOW in scales and _PERCENT not in scales:
        cause = f"its uncertainty maps end at {THRESHOLDS[1]:g} or less, so all count as certain."
    else:
        return
    fix = f"Scale them from 0 to 100. To take them as they are, give --allow {MAP_SCALE}."
    raise InputError(folder, cause, fix)


def _scale_of(maps: Collection[Array]) -> str | None:
    """QU-BraTS asks for whole numbers up to 100, so fractions up to 1 are shares of that."""
    highest = max(float(values.max()) for values in maps)
    if highest <= 1 and any((values % 1).any() for values in maps):
        return _FRACTIONS
    return _PERCENT if highest > THRESHOLDS[1] else _LOW if highest else None
