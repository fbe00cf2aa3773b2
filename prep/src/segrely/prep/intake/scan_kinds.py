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
_LIGHTEST_AIR_HU, _ABOVE_ENAMEL_HU = -700, 5000


def fits_kind(kind: str, values: Array) -> bool:
    """Tell whether a scan's values can be of that kind."""
    lowest, low, high = _percentiles(values)
    # The ringing that a spline leaves in a magnitude is rarer, and faint beside its highest values.
    if kind == CT:
        return bool(lowest <= min(_BELOW_WATER_HU, -0.04 * high) and high <= _ABOVE_ENAMEL_HU)
    has_air = lowest < min(_LIGHTEST_AIR_HU, -0.1 * high)
    return not (has_air or low < min(_BELOW_WATER_HU, -0.1 * high))


def contradiction(task: Task, channels: Sequence[Array]) -> tuple[str, str, str] | None:
    """Give the role, cause and fix of the first channel whose values do not fit its kind."""
    pairs = list(zip(task.channels, channels, strict=True))
    misfits = {channel: values for channel, values in pairs if not fits_kind(channel.kind, values)}
    if not misfits:
        return None
    channel, values = next(iter(misfits.items()))
    span = " to ".join(f"{value:.4g}" for value in _percentiles(values)[::2])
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
            "If it is CT, give it as the scanner rescales it, before any offset, window or "
            f"normalising. If it is PET, give {line(PET)}, and if MR, {line(MR)}. {where}"
        )
    else:
        cause = f"{taken}, but its values of {span} reach far below 0, as Hounsfield units do."
        fix = (
            f"If it is CT, give {line(MR)}. {where} A subtraction or phase image, or one that is "
            "padded with -1000, is no CT, and needs only to be accepted."
        )
    if {each.kind == CT for each in misfits} == {True, False}:
        fix = f"Check first that the files of its channels are not swapped. {fix}"
    return channel.role, cause, fix


def _percentiles(values: Array) -> Array:
    """The 1st, 5th and 99th, without what is padding in any kind of scan."""
    kept = values[(values != 0) & (values >= BELOW_AIR_HU)]
    return np.asarray(np.percentile(kept if kept.size else values, (1, 5, 99)))
