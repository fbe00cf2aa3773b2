"""`viewer.html`: a few cases to look through, in one file that needs no network."""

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
from segrely.metrics.case.viewer_data import (
    MOST_BOUNDED_REGIONS,
    UNCERTAINTY_STEPS,
    Grain,
    unpacked_bytes,
    unpacked_smooth,
)
from segrely.metrics.case.worst_cases import worst_slice
from segrely.report.common.drawing import data_uri, saved
from segrely.report.common.rendering import rendered_for
from segrely.report.common.wording import predictor_name, region_title
from segrely.report.viewer.slices import draw_slice, label_colours
from segrely.schemas.predictions.records import Prediction

VIEWER_FILE = "viewer.html"
# The role and name under which `viewer.js` offers the three channels together.
_IN_COLOUR = ["in colour", "the photograph"]
ViewerCases = Sequence[Mapping[str, Any]]


def viewer_page(
    lists: Mapping[str, ViewerCases], task: Task, *, synthetic: bool, has_reference: bool = True
) -> bytes:
    """The viewer. `lists` hold cases by heading, each with the condition that it `opens` on.

    Without `has_reference`, a case's reference is its own clean mask.
    """
    library = resources.files("segrely.report.viewer") / "niivue"
    plasma = colormaps["plasma"].resampled(UNCERTAINTY_STEPS // 2 + 1)
    colours = dict(zip(task.labels, label_colours(task), strict=True))
    reference = "Reference" if has_reference else "Clean mask"
    cases = [case for each in lists.values() for case in each]
    predictors = {frame["predictor"] for case in cases for frame in case["frames"]}
    data = {
        "films": [{**_as_text(case), "omissions": caveats(case, task)} for case in cases],
        "predictors": {name: predictor_name(name) for name in predictors},
        "labels": {value: [name, colours[value]] for value, name in task.labels.items()},
        "regions": [
            {"name": name, "title": region_title(name, task), "labels": labels}
            for name, labels in task.region_labels.items()
        ],
        "boundedRegions": MOST_BOUNDED_REGIONS,
        "channels": [_IN_COLOUR] * task.is_in_colour + [[c.role, c.name] for c in task.channels],
        "firstScan": _IN_COLOUR[0] if task.is_in_colour else task.displayed[-1].role,
        "isOfPhotos": task.is_of_photos,
        "isInColour": task.is_in_colour,
        "words": {"image": task.units.image, "element": task.units.element},
        "uncertainty": {
            "steps": UNCERTAINTY_STEPS,
            "colours": [to_hex(plasma(n)) for n in range(plasma.N)],
        },
        "reference": reference,
        "hasReference": has_reference,
    }
    return rendered_for(
        task,
        [case["case"] for case in cases],
        VIEWER_FILE,
        data=data,
        lists=lists,
        stills=[_still(case, task, reference) for case in cases],
        synthetic=synthetic,
        library="" if task.is_of_photos else (library / "niivue.umd.js").read_text("utf-8"),
        notices=(library / "NOTICES.txt").read_text(encoding="utf-8"),
    )


def caveats(case: Mapping[str, Any], task: Task) -> list[str]:
    """A sentence for each thing that the viewer lacks of a case, or shows coarsely."""
    said, step = [], case["step"]
    lacking = [channel.name for channel in task.channels if channel.role not in case["scans"]]
    if not case["scans"]:
        said.append("No scan is shown, since only masks were at hand when the case was scored.")
    elif lacking:
        said.append(
            f"Not available: {', '.join(lacking)}. Prepared labels hold only the other scans,"
            " and the site's data folder did not lie intact beside them when the case was scored."
        )
    if case["isPartlyAnnotated"]:
        said.append("The masks are blank where nobody annotated, since nothing is scored there.")

    coarse = [f"the masks show {_voxels(step)}, so small errors can be hidden"] * (step > 1)
    scans, maps = (Grain(*case["grains"][kind]) for kind in ("scans", "uncertainty"))
    if case["scans"] and (step, *scans) != (1, 1, 1):
        coarse.append(f"the scans show {_voxels(step * scans.stride)} in {256 // scans.unit} greys")
    if any("uncertainty" in f["volumes"] for f in case["frames"]) and (step, *maps) != (1, 1, 1):
        size = maps.unit / UNCERTAINTY_STEPS
        coarse.append(f"the uncertainty shows {_voxels(step * maps.stride)} in steps of {size:g}")
    if coarse:
        said.append(f"To keep this file small, {'; '.join(coarse)}. The scores use every voxel.")
    return list(map(task.worded, said))


def _voxels(step: int) -> str:
    return "every voxel" if step == 1 else f"one voxel in {step} along each axis"


def _still(case: Mapping[str, Any], task: Task, reference: str) -> tuple[str, str]:
    """A caption and a picture, for a browser without WebGL."""
    shape, affine = case["shape"], np.array(case["affine"])

    def smooth(file: Array, kind: str) -> Array:
        return unpacked_smooth(file, shape, Grain(*case["grains"][kind]))

    frame = min(case["frames"], key=lambda each: each["condition"] != case["opens"])
    volumes = frame["volumes"]
    maps = {
        name: Crop(smooth(volumes[name], name) / np.float32(UNCERTAINTY_STEPS))
        for name in volumes.keys() & {"uncertainty"}
    }
    scans = {
        channel.role: Crop(smooth(case["scans"][channel.role], "scans"))
        for channel in task.displayed
        if channel.role in case["scans"]
    }
    true, mask = (Crop(unpacked_bytes(f, shape)) for f in (case["reference"], volumes["mask"]))
    grid = Grid(tuple(shape), affine, tuple(np.linalg.norm(affine[:3, :3], axis=0)))
    picture = worst_slice(true, grid, Prediction(mask, maps), scans)
    caption = f"{case['case']}, {frame['condition']}, {predictor_name(frame['predictor'])}"
    caption += ": the prediction is missing" * frame["isMissing"]
    drawn = saved(draw_slice(picture, task, reference, caption), "jpeg", dpi=110)
    return caption, data_uri(drawn, "jpeg")


def _as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_text(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_text(each) for each in value]
    return base64.b64encode(value.tobytes()).decode() if isinstance(value, np.ndarray) else value
