"""A case's foreground, its scans cropped to that, and the voxels that nothing measured."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import cc3d
import numpy as np

from segrely.core.image.boxes import Crop, outside_of, voxels_in
from segrely.core.image.volume import Array, Grid, Mask, Volume

AIR_HU = -1000.0
# Scanners fill what lies beyond their field of view with -2000, -2048, -3024 and the like.
BELOW_AIR_HU = -1100.0


@dataclass(frozen=True, eq=False)
class MaskedChannel(Volume):
    """A channel of a photograph, with 0 outside its field of view."""

    field_of_view: Crop = field(kw_only=True)


def field_of_view_of(scan: Volume) -> Crop:
    """A photograph's field of view, or else every voxel."""
    if isinstance(scan, MaskedChannel):
        return scan.field_of_view
    return Crop(np.ones(scan.grid.shape, bool, order="F"))


def signal_of(scans: Sequence[Volume]) -> Mask:
    """Voxels where any channel is not zero."""
    # Stored voxels are half the size, and without an intercept are zero where the values are.
    first, *others = (scan.values() if scan.intercept else scan.stored for scan in scans)
    signal: Mask = first != 0
    for channel in others:
        signal |= channel != 0
    return signal


def foreground_mask(scans: Sequence[Volume]) -> Crop:
    """The signal with its holes filled. That is nnU-Net's mask, which in one slice fills none."""
    crop = Crop(signal_of(scans)).trimmed()
    # Equal to scipy's binary_fill_holes, which is ten times slower.
    outside = outside_of(crop.values, scans[0].grid.flat_axis)
    gaps = cc3d.connected_components(outside.values, connectivity=6)
    filled = Crop(gaps, outside.origin).within(Crop(crop.values).box) != gaps[0, 0, 0]
    return Crop(np.asfortranarray(filled), crop.origin)


def foreground_of(scans: Sequence[Volume]) -> Mask:
    """`foreground_mask` on the whole grid."""
    return foreground_mask(scans).on_grid(scans[0].grid.shape)


@dataclass(frozen=True, eq=False)
class CroppedScans:
    """The channels within their foreground, in LPS order. Beyond it they are 0.

    Each channel stores the foreground's voxels alone, as a vector in the order of a NIfTI file.
    """

    channels: tuple[Volume, ...]
    foreground: Crop
    grid: Grid

    def crop(self, vector: Array) -> Crop:
        """Put a value for each voxel of the foreground into its box."""
        values = np.zeros_like(self.foreground.values, vector.dtype)
        values.T[self.foreground.values.T] = vector
        return Crop(values, self.foreground.origin)

    def on_grid(self, channel: int) -> Volume:
        """One channel as a whole volume."""
        scan = self.channels[channel]
        stored, slope = (scan.values(), 1.0) if scan.intercept else (scan.stored, scan.slope)
        return Volume(self.crop(stored).on_grid(self.grid.shape), scan.grid, slope)


def cropped(scans: Sequence[Volume], *, whole: bool = False) -> CroppedScans:
    """Crop the scans to their foreground, which with `whole` is their field of view."""
    grid = scans[0].grid
    inside = field_of_view_of(scans[0]) if whole else foreground_mask(scans)
    channels = (replace(s, stored=voxels_in(s.stored[inside.box], inside.values)) for s in scans)
    return CroppedScans(tuple(channels), inside, grid)


def is_fill(values: Array, *, is_ct: bool) -> Mask:
    """Mark the values that stand for "not scanned".

    In CT, that is all that is darker than air. Else it is a negative minimum that stands apart.
    """
    if is_ct or (lowest := values.min()) >= 0:
        return np.asarray(values < BELOW_AIR_HU)
    is_lowest: Mask = values == lowest
    stands_apart = lowest < BELOW_AIR_HU or (is_lowest == (values < lowest / 2)).all()
    return np.asarray(is_lowest & stands_apart)


def is_measured(scan: Volume, *, is_ct: bool) -> Mask:
    """Mark the voxels that are neither fill, nor zeros that reach the image's edge."""
    return foreground_of([scan]) & np.logical_not(is_fill(scan.values(), is_ct=is_ct))


def white_of(photo: CroppedScans) -> float:
    """The value that a picture shows as white: one for all channels, so that the colours stay."""
    brightest = max(float(channel.values().max()) for channel in photo.channels)
    # Files of 16 bits seldom use them all.
    return 255.0 if 1 < brightest <= 255 else brightest or 1.0
