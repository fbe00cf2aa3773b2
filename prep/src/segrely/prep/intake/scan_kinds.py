"""Checking the kind that a task gives each channel against the channel's values."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from segrely.core.image.padding import BELOW_AIR_HU
from segrely.core.image.volume import Array
from segrely.core.task.descriptions import channels_line
from segrely.core.task.task import CT, MR, PET, Task

# Fat and air lie well below it. Magnitudes, uptake and z-scores do not.
_BELOW_WATER_HU = -20
_LIGHTEST_AIR_HU = -700


def fits_kind(kind: str, values: Array) -> bool:
    """Tell whether a scan's values, without its padding, can be of that kind."""
    lowest, low, high = np.percentile(values, (1, 5, 99))
    if kind == CT:
        return bool(lowest <= _BELOW_WATER_HU)
    has_air = BELOW_AIR_HU < lowest < _LIGHTEST_AIR_HU and lowest < -0.1 * high
    # The ringing that a spline leaves in a magnitude is rarer, and far fainter.
    return not (has_air or low < min(_BELOW_WATER_HU, -0.1 * high))


def contradiction(task: Task, measured: Sequence[Array]) -> tuple[str, str, str] | None:
    """Give the role, cause and fix of the first channel whose values do not fit its kind."""
    pairs = list(zip(task.channels, measured, strict=True))
    misfits = {channel: values for channel, values in pairs if not fits_kind(channel.kind, values)}
    if not misfits:
        return None
    channel, values = next(iter(misfits.items()))
    span = " to ".join(f"{value:.4g}" for value in np.percentile(values, (1, 99)))
    taken = f"the task takes its channel {channel.name!r} for {channel.kind.upper()}"

    def line(other: str) -> str:
        kinds = {each: other if each.kind == CT else CT for each in misfits}
        return channels_line(replace(c, kind=kinds.get(c, c.kind)) for c in task.channels)

    where = (
        "That line goes into the task file, or alone into a task.yaml beside dataset.json. A "
        "cohort of two kinds needs a study for each."
    )
    if channel.kind == CT:
        cause = f"{taken}, but its values of {span} are no Hounsfield units."
        fix = (
            f"If it is PET, give {line(PET)}, and if MR, {line(MR)}. {where} If it is CT, give it "
            "as the scanner rescales it, before any window or normalising."
        )
    else:
        cause = f"{taken}, but its values of {span} look like Hounsfield units."
        fix = f"If it is CT, give {line(MR)}. {where}"
    if {each.kind == CT for each in misfits} == {True, False}:
        fix = f"Check first that the files of its channels are not swapped. {fix}"
    return channel.role, cause, fix
