"""A sample's scans as the engine holds them, on any device."""

import math
from dataclasses import dataclass, replace

import numpy as np

from segrely.core.image.boxes import dilate
from segrely.core.image.foreground import CroppedScans
from segrely.model.passes import arrays
from segrely.model.passes.arrays import AnyArray, Device

# Beyond the reach of the reliability scores, as a reference may leave the foreground a little.
_NEAR_FOREGROUND_VOXELS = 3


@dataclass(frozen=True, eq=False)
class ScanArrays:
    """A sample on any device. Masks are (k, j, i) in the box of `crop`, which stays on the host."""

    crop: CroppedScans
    # float32 (channel, voxel of the foreground), and those voxels' places in the box.
    values: AnyArray
    places: AnyArray
    foreground: AnyArray
    air: AnyArray

    @classmethod
    def of(cls, crop: CroppedScans, device: Device = arrays.NUMPY) -> "ScanArrays":
        """The scans on that device."""
        foreground = np.ascontiguousarray(crop.foreground.values.T)
        air = ~dilate(crop.foreground.values, neighbours=6, passes=_NEAR_FOREGROUND_VOXELS).T
        values = np.stack([channel.values() for channel in crop.channels])
        parts = values, np.flatnonzero(foreground), foreground.copy(), air
        return cls(crop, *(arrays.on_device(each, device) for each in parts))

    def pinned(self) -> "ScanArrays":
        """These tensors of the host in memory that is copied to a GPU sooner."""
        return ScanArrays(self.crop, *(each.pin_memory() for each in self._parts))

    def to(self, device: Device) -> "ScanArrays":
        """These tensors on another device. NumPy's arrays have no other."""
        if arrays.is_numpy(self.values):
            return self
        # Towards the host, a copy that is still under way would be read too early.
        moved = (each.to(device, non_blocking=device.type == "cuda") for each in self._parts)
        return ScanArrays(self.crop, *moved)

    @property
    def _parts(self) -> tuple[AnyArray, ...]:
        return self.values, self.places, self.foreground, self.air

    def in_box(self, vector: AnyArray, outside: AnyArray | None = None) -> AnyArray:
        """Spread the foreground's values over the box, with 0 or `outside` around them."""
        box = arrays.zeros([math.prod(self.foreground.shape)], vector)
        if outside is not None:
            box += outside
        arrays.put(box, self.places, vector)
        return box.reshape(self.foreground.shape)


def on_whole_grid(crop: CroppedScans) -> CroppedScans:
    """The same scans, in a box that is their whole grid."""
    return replace(crop, foreground=crop.foreground.part(crop.grid.box))
