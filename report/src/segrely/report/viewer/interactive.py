"""`viewer.html`: a few cases in three planes, in one file that needs no network."""

import base64
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex

from segrely.core.image.boxes import Crop
from segrely.core.image.volume import Array, Grid
from segrely.core.task.task import Task
from segrely.metrics.case.films import MOST_BOUNDED_REGIONS, UNCERTAINTY_STEPS
from segrely.metrics.case.grain import Grain, unpacked_bytes, unpacked_smooth
from segrely.metrics.case.snapshots import worst_slice
from segrely.report.drawing import data_uri, saved
from segrely.report.rendering import rendered
from segrely.report.viewer.omissions import omissions
from segrely.report.viewer.overlays import draw_slice, label_colours
from segrely.report.wording import predictor_name, region_title
from segrely.schemas.predictions import Prediction

VIEWER_FILE = "viewer.html"
Films = Sequence[Mapping[str, Any]]


def viewer_page(
    lists: Mapping[str, Films],
    task: Task,
    *,
    synthetic: bool,
    has_reference: bool = True,
) -> bytes:
    """`lists` hold films by their heading, each with the condition that it `opens` on.

    Without `has_reference`, a film's reference is the case's own clean mask.
    """
    library = resources.files("segrely.report.viewer") / "niivue"
    plasma = colormaps["plasma"].resampled(UNCERTAINTY_STEPS // 2 + 1)
    colours = dict(zip(task.labels, label_colours(task), strict=True))
    reference = "Reference" if has_reference else "Clean mask"
    films = [film for each in lists.values() for film in each]
    predictors = {frame["predictor"] for film in films for frame in film["frames"]}
    data = {
        "films": [{**_as_text(film), "omissions": omissions(film, task)} for film in films],
        "predictors": {name: predictor_name(name) for name in predictors},
        "labels": {value: [name, colours[value]] for value, name in task.labels.items()},
        "regions": [
            {"name": name, "title": region_title(name, task), "labels": labels}
            for name, labels in task.region_labels.items()
        ],
        "boundedRegions": MOST_BOUNDED_REGIONS,
        "channels": [[channel.role, channel.name] for channel in task.channels],
        "firstScan": task.displayed[-1].role,
        "uncertainty": {
            "steps": UNCERTAINTY_STEPS,
            "colours": [to_hex(plasma(n)) for n in range(plasma.N)],
        },
        "reference": reference,
        "hasReference": has_reference,
    }
    return rendered(
        VIEWER_FILE,
        data=data,
        lists=lists,
        stills=[_still(film, task, reference) for film in films],
        synthetic=synthetic,
        library=(library / "niivue.umd.js").read_text(encoding="utf-8"),
        notices=(library / "NOTICES.txt").read_text(encoding="utf-8"),
    )


def _still(film: Mapping[str, Any], task: Task, reference: str) -> tuple[str, str]:
    """A caption and a picture, for a browser without WebGL."""
    shape, affine = film["shape"], np.array(film["affine"])

    def smooth(file: Array, kind: str) -> Array:
        return unpacked_smooth(file, shape, Grain(*film["grains"][kind]))

    frame = min(film["frames"], key=lambda each: each["condition"] != film["opens"])
    volumes = frame["volumes"]
    maps = {
        name: Crop(smooth(volumes[name], name) / np.float32(UNCERTAINTY_STEPS))
        for name in volumes.keys() & {"uncertainty"}
    }
    scans = {
        channel.role: Crop(smooth(film["scans"][channel.role], "scans"))
        for channel in task.displayed
        if channel.role in film["scans"]
    }
    true, mask = (Crop(unpacked_bytes(f, shape)) for f in (film["reference"], volumes["mask"]))
    grid = Grid(tuple(shape), affine, tuple(np.linalg.norm(affine[:3, :3], axis=0)))
    picture = worst_slice(true, grid, Prediction(mask, maps), scans)
    caption = f"{film['case']}, {frame['condition']}, {predictor_name(frame['predictor'])}"
    caption += ": the prediction is missing" * frame["isMissing"]
    drawn = saved(draw_slice(picture, task, reference, caption), "jpeg", dpi=110)
    return caption, data_uri(drawn, "jpeg")


def _as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_text(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_text(each) for each in value]
    return base64.b64encode(value.tobytes()).decode() if isinstance(value, np.ndarray) else value
