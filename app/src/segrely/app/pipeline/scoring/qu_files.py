"""QU-BraTS's file layout: beside `ID.nii.gz`, a map from 0 to 100 for each region."""

import re
from pathlib import Path

from segrely.core.errors import InputError
from segrely.core.image.nifti import nifti_stem, read_volume
from segrely.core.image.volume import Array, require_same_grid
from segrely.core.task.labels import LabelMap
from segrely.core.task.regions import region_mask
from segrely.metrics.scores.qu_brats import qu_brats

ENDINGS = {"WT": "_unc_whole", "TC": "_unc_core", "ET": "_unc_enhance"}
_BRAIN_ENDINGS = ("_brainmask", "_brain_mask", "-brainmask", "_t1", "-t1n")


def qu_brats_scores(
    reference_path: Path, reference: LabelMap, prediction_path: Path, prediction: LabelMap
) -> dict[str, dict[str, float]]:
    """By region. Empty if no uncertainty map lies beside the prediction."""
    stem = nifti_stem(prediction_path.name) or prediction_path.name
    maps = {region: _beside(prediction_path, stem + end) for region, end in ENDINGS.items()}
    if not any(maps.values()):
        return {}
    case = re.sub(r"(?i)[-_](seg|gt)$", "", nifti_stem(reference_path.name) or "")
    brain_path = next(
        filter(None, (_beside(reference_path, case + e) for e in _BRAIN_ENDINGS)), None
    )
    if brain_path is None:
        raise InputError(
            reference_path,
            f"{prediction_path} has uncertainty maps, whose QU-BraTS score needs a brain mask.",
            f"Put {case}_t1.nii.gz or {case}_brainmask.nii.gz beside it.",
        )

    def read(path: Path) -> Array:
        volume = read_volume(path)
        require_same_grid(path, volume.grid, reference_path, reference.grid)
        return volume.reoriented("LPS").values()

    brain, scores = read(brain_path) > 0, {}
    for region, path in maps.items():
        if path is None:
            lacking = prediction_path.with_name(f"{stem}{ENDINGS[region]}.nii.gz")
            raise InputError(lacking, "it is missing.", "Give all three uncertainty maps, or none.")
        masks = [region_mask(labels.volume().stored, region) for labels in (reference, prediction)]
        try:
            scores[region] = qu_brats(masks[0], masks[1], read(path), brain)
        except ValueError as error:
            raise InputError(path, f"{error}.", "Scale it from 0 (certain) to 100.") from error
    return scores


def _beside(path: Path, stem: str) -> Path | None:
    siblings = (path.with_name(stem + ending) for ending in (".nii.gz", ".nii"))
    return next((sibling for sibling in siblings if sibling.is_file()), None)
