"""Writing a model's masks, maps and manifest into a folder of predictions."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from segrely.core.image import photos
from segrely.core.image.boxes import Crop
from segrely.core.image.formats import is_photo
from segrely.core.image.nifti import write_volume
from segrely.core.image.probability_codes import map_volume
from segrely.core.image.volume import Grid, Volume
from segrely.core.task.descriptions import task_field
from segrely.core.task.task import Task
from segrely.schemas.documents import write_record
from segrely.schemas.predictions.folder import MANIFEST, MAP_KINDS, MAPS, map_path, mask_name
from segrely.schemas.predictions.map_files import LOG_ODDS
from segrely.schemas.predictions.records import Inference, Manifest, Prediction, SampleRecord
from segrely.schemas.predictors import primary


def write_predictions(
    folder: Path,
    sample: str,
    predictions: Mapping[str, Prediction],
    grid: Grid,
    task: Task,
    *,
    masks_only: bool,
) -> None:
    """Write crops that are in LPS order in the orientation of `grid`. Masks fill all of it."""
    lps = grid.reoriented("LPS")

    def write(path: Path, crop: Crop, *, is_map: bool = False) -> None:
        if is_map:
            volume = map_volume(crop.values, lps.part(crop.box))
        else:
            volume = Volume(crop.on_grid(lps.shape), lps)
        if is_photo(path):
            photos.write_mask(path, volume)
        else:
            write_volume(path, volume.reoriented(grid.axis_codes), is_smooth=is_map)

    for predictor, prediction in () if masks_only else predictions.items():
        write(folder / MAPS / predictor / mask_name(sample, task), prediction.labels)
        for kind, maps in zip(MAP_KINDS, prediction.maps, strict=True):
            for region, crop in maps.items():
                form = LOG_ODDS if crop.values.dtype == np.int16 else ""
                path = map_path(folder, predictor, sample, kind, task.file_names[region], form)
                write(path, crop, is_map=True)
    # Last, so that a sample with this mask has all its maps.
    write(folder / mask_name(sample, task), predictions[primary(predictions)].labels)


def write_manifest(
    folder: Path,
    inference: Inference,
    samples: Mapping[str, SampleRecord],
    seen: Mapping[str, bool | None],
    task: Task,
) -> None:
    """Record how the predictions were made. `seen` tells which samples were trained on."""
    by_name = dict(sorted(samples.items()))
    manifest = Manifest(
        **vars(inference),
        samples=by_name,
        seen_in_training=tuple(name for name in by_name if seen.get(name)),
        not_seen_in_training=tuple(name for name in by_name if seen.get(name) is False),
        log_odds=any((folder / MAPS).glob(f"*/*{LOG_ODDS}.nii.gz")),
        task=task_field(task),
    )
    write_record(folder / MAPS / MANIFEST, manifest)
