"""One region's reference and prediction, with the work that several scores share."""

import math
from functools import cached_property

import numpy as np

from segrely.core.image.volume import Mask, Spacing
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
    def elements(self) -> tuple[Surface, Surface]:
        spacing = self.spacing_mm
        return element_surface(self.reference, spacing), element_surface(self.prediction, spacing)

    @cached_property
    def element_distances(self) -> SurfaceDistances:
        return SurfaceDistances(*self.elements, self.spacing_mm)

    @cached_property
    def borders(self) -> tuple[Surface, Surface]:
        return voxel_surface(self.reference), voxel_surface(self.prediction)
