"""Grids whose axes are not at right angles, as a tilted CT gantry leaves them."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Steps = NDArray[np.float64]
# Up to this cosine between two axes, no distance is off by more than 0.1%.
_ROUNDED_COSINE = 1e-3


class ShearedSpacing(tuple[float, ...]):
    """Sizes at right angles to each other, so that their product is still a voxel's volume.

    Distances need `steps`, whose columns lead from a voxel to its three neighbours, in mm.
    """

    steps: Steps

    @classmethod
    def of(cls, sizes_mm: Iterable[float], steps: Steps) -> "ShearedSpacing":
        spacing = cls(sizes_mm)
        spacing.steps = steps
        return spacing

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, ShearedSpacing) and np.array_equal(self.steps, other.steps)
        return is_alike and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()


def as_spacing(sizes_mm: Iterable[float]) -> tuple[float, ...]:
    """Any three numbers as a spacing, which keeps its shear."""
    return sizes_mm if isinstance(sizes_mm, ShearedSpacing) else tuple(map(float, sizes_mm))


def is_sheared(steps: Steps) -> bool:
    axes = steps / np.linalg.norm(steps, axis=0)
    return bool(np.abs(axes.T @ axes - np.eye(3)).max() > _ROUNDED_COSINE)


def upright(steps: Steps, slice_axis: int = 2) -> Steps:
    """The steps of the same slices, stacked at right angles. A voxel keeps its volume."""
    order = sorted(range(3), key=lambda axis: axis == slice_axis)
    axes, sizes = np.linalg.qr(steps[:, order])
    return np.asarray((axes * sizes.diagonal())[:, np.argsort(order)])
