"""The brain mask of a skull-stripped case, and its scans cropped to it."""

from collections.abc import Sequence
from dataclasses import dataclass

import cc3d
import numpy as np

from segrely.core.image.boxes import Crop
from segrely.core.image.volume import Array, Grid, Mask, Volume


def signal_of(scans: Sequence[Volume]) -> Mask:
    """Voxels where any channel is not zero."""
    # Stored voxels are half the size, and without an intercept are zero where the values are.
    first, *others = (scan.values() if scan.intercept else scan.stored for scan in scans)
    signal: Mask = first != 0
    for channel in others:
        signal |= channel != 0
    return signal


def brain_mask(scans: Sequence[Volume]) -> Crop:
    """The signal with its holes filled: nnU-Net's mask."""
    crop = Crop(signal_of(scans)).trimmed()
    # Equal to scipy's binary_fill_holes, which is ten times slower.
    gaps = cc3d.connected_components(np.pad(~crop.values, 1, constant_values=True), connectivity=6)
    return Crop(np.asfortranarray(gaps[1:-1, 1:-1, 1:-1] != gaps[0, 0, 0]), crop.origin)


def brain_of(scans: Sequence[Volume]) -> Mask:
    """On the whole grid."""
    return brain_mask(scans).on_grid(scans[0].grid.shape)


@dataclass(frozen=True, eq=False)
class CroppedScans:
    """The channels in LPS order, within the box of their brain. Beyond it they are 0."""

    channels: tuple[Volume, ...]
    brain: Crop
    # The whole grid. That of the channels is the box's.
    grid: Grid

    def on_grid(self, channel: int) -> Array:
        return Crop(self.channels[channel].values(), self.brain.origin).on_grid(self.grid.shape)


def cropped(scans: Sequence[Volume]) -> CroppedScans:
    brain = brain_mask(scans)
    return CroppedScans(tuple(scan.cropped(brain.box) for scan in scans), brain, scans[0].grid)
