"""References that are only partly annotated, as nnU-Net's ignore label marks them."""

from dataclasses import dataclass, replace

import numpy as np

from segrely.core.image.boxes import Crop
from segrely.core.image.volume import Volume


@dataclass(frozen=True, eq=False)
class LabelVolume(Volume):
    """A task's labels in LPS order. They are 0 in `ignored`, where nobody annotated."""

    ignored: Crop | None = None

    def with_ignored_as(self, value: int) -> Volume:
        """The voxels to write to a file."""
        if self.ignored is None:
            return self
        marks = self.ignored.on_grid(self.grid.shape) * np.uint8(value)
        return Volume(np.asfortranarray(self.stored + marks), self.grid)


def annotated(crop: Crop, ignored: Crop | None) -> Crop:
    """Clear the voxels of a mask or a label map that a reference ignores."""
    if ignored is None:
        return crop
    return replace(crop, values=np.asfortranarray(crop.values * ~ignored.within(crop.box)))
