"""One region's reference and prediction, with the work that several scores share."""

import math
from functools import cached_property

import cc3d
import numpy as np

from segrely.core.volume import Array, Mask, Spacing
from segrely.metrics.scores.distances import SurfaceDistances
from segrely.metrics.scores.surfaces import Surface, element_surface, voxel_surface


class MaskPair:
    def __init__(self, reference: Mask, prediction: Mask, spacing_mm: Spacing) -> None:
        self.reference, self.prediction, self.spacing_mm = reference, prediction, spacing_mm
        self.voxel_mm3 = math.prod(spacing_mm)
        self.sizes = int(np.count_nonzero(reference)), int(np.count_nonzero(prediction))
        self.both = reference & prediction
        self.overlap = int(np.count_nonzero(self.both))

    @property
    def dice(self) -> float:
        return 2 * self.overlap / sum(self.sizes)

    @cached_property
    def places(self) -> tuple[Array, ...]:
        """Where the reference's voxels lie in memory, the prediction's, and those of both."""
        return tuple(np.flatnonzero(m.T) for m in (self.reference, self.prediction, self.both))

    @cached_property
    def elements(self) -> tuple[Surface, Surface]:
        spacing = self.spacing_mm
        return element_surface(self.reference, spacing), element_surface(self.prediction, spacing)

    @cached_property
    def element_distances(self) -> SurfaceDistances:
        return SurfaceDistances(*self.elements, self.spacing_mm)

    @cached_property
    def borders(self) -> tuple[Surface, Surface]:
        return voxel_surface(self.reference), voxel_surface(self.prediction)


def components(mask: Mask) -> tuple[Array, int]:
    """The 26-connected components, numbered from 1, and their count."""
    numbers, count = cc3d.connected_components(mask, connectivity=26, return_N=True)
    return numbers, int(count)


def at(volume: Array, places: Array) -> Array:
    return volume.ravel(order="F").take(places)


def distinct_pairs(first: Array, second: Array) -> tuple[Array, Array, Array]:
    """Each pair of component numbers that occurs, sorted, and how often it does."""
    width = int(second.max(initial=0)) + 1
    keys = first.astype(np.int64) * width + second
    # Neighbouring voxels nearly always share their pair, so count the runs and not the voxels.
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    pairs, run_of = np.unique(keys[starts], return_inverse=True)
    counts = np.bincount(run_of, np.diff(starts, append=keys.size)).astype(np.int64)
    return pairs // width, pairs % width, counts


def component_sizes(numbers: Array, count: int) -> Array:
    """From the component number of each voxel, the voxels of each number."""
    starts = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
    starts = np.append(0, starts)[: numbers.size]
    lengths = np.diff(starts, append=numbers.size)
    return np.bincount(numbers[starts], lengths, count + 1).astype(np.int64)
