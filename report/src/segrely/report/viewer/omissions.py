"""What the viewer lacks of a case, or shows more coarsely than it was scored, in words."""

from collections.abc import Mapping
from typing import Any

from segrely.core.task.task import Task
from segrely.metrics.case.films import UNCERTAINTY_STEPS
from segrely.metrics.case.grain import Grain


def omissions(film: Mapping[str, Any], task: Task) -> list[str]:
    """A sentence for each."""
    said, step = [], film["step"]
    lacking = [channel.name for channel in task.channels if channel.role not in film["scans"]]
    if not film["scans"]:
        said.append("No scan is shown, since only masks were at hand when the case was scored.")
    elif lacking:
        said.append(
            f"Not available: {', '.join(lacking)}. Prepared labels hold only the other scans,"
            " and the site's data folder did not lie intact beside them when the case was scored."
        )
    if film["isPartlyAnnotated"]:
        said.append("The masks are blank where nobody annotated, since nothing is scored there.")

    coarse = [f"the masks show {_voxels(step)}, so small errors can be hidden"] * (step > 1)
    scans, maps = (Grain(*film["grains"][kind]) for kind in ("scans", "uncertainty"))
    if film["scans"] and (step, *scans) != (1, 1, 1):
        coarse.append(f"the scans show {_voxels(step * scans.stride)} in {256 // scans.unit} greys")
    if any("uncertainty" in f["volumes"] for f in film["frames"]) and (step, *maps) != (1, 1, 1):
        size = maps.unit / UNCERTAINTY_STEPS
        coarse.append(f"the uncertainty shows {_voxels(step * maps.stride)} in steps of {size:g}")
    if coarse:
        said.append(f"To keep this file small, {'; '.join(coarse)}. The scores use every voxel.")
    return said


def _voxels(step: int) -> str:
    return "every voxel" if step == 1 else f"one voxel in {step} along each axis"
