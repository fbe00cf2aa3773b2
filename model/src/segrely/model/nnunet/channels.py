"""Which scan each input channel of a model expects."""

from collections.abc import Mapping
from pathlib import Path

from segrely.core.errors import InputError
from segrely.core.task.brats import CHANNELS
from segrely.core.task.descriptions import in_channel_order
from segrely.core.task.spellings import channel_named


def channel_order(channel_names: Mapping[str, str], path: Path) -> tuple[int, ...]:
    """For each input of the network, the index of its scan in `CHANNELS`."""
    names = [str(name) for name in in_channel_order(channel_names)]
    order = tuple(CHANNELS.index(channel) for channel in map(channel_named, names) if channel)
    if len(names) != len(CHANNELS) or len(set(order)) != len(CHANNELS):
        raise InputError(
            path,
            f"its channel_names {names} are not the four BraTS scans.",
            f"Use a four-channel model, with each channel named one of {', '.join(CHANNELS)}. For "
            "another task, give --task.",
        )
    return order
