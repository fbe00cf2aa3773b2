"""One region's mask and a pair of them, with the work that several scores share."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import numpy as np

from segrely.core.image.boxes import Crop, grown, overlap
from segrely.core.image.volume import Spacing, flat_axis_of
from segrely.core.task.task import Task, annotated
from segrely.metrics.scores import surfaces
from segrely.metrics.scores.distances import SurfaceDistances
from segrely.metrics.scores.surfaces import Components, Surface, SurfaceParts


class RegionMask:
    """A mask that keeps what is derived from it, so that this serves all predictions."""

    def __init__(
        self,
        mask: Crop,
        image_shape: tuple[int, ...],
        spacing_mm: Spacing = (1.0, 1.0, 1.0),
        ignored: Crop | None = None,
    ) -> None:
        """`ignored` are the voxels of a reference that nobody annotated."""
        self.ignored = ignored
        self.mask, self.image_shape, self.spacing_mm = mask.trimmed(), image_shape, spacing_mm
        self.flat_axis = flat_axis_of(image_shape)
        self.size = int(np.count_nonzero(self.mask.values))
        self._grown: dict[tuple[int, int], RegionMask] = {}
        self._lesions: dict[int, Lesions] = {}
        self._asked_within: Crop | None = None

    def expect_many_within(self, area: Crop) -> None:
        """Prepare for many predictions in an area. It changes only how distances are found."""
        if len(set(self.spacing_mm)) == 1 and self.flat_axis is None:
            self._asked_within = area

    @cached_property
    def elements(self) -> Surface:
        """Its surface elements, weighted by area, or in a 2-D image by length."""
        if self.flat_axis is not None:
            return surfaces.element_contour(self.mask, self.spacing_mm, self.flat_axis)
        surface = surfaces.element_surface(self.mask, self.spacing_mm)
        return replace(surface, asked_within=self._asked_within)

    @cached_property
    def border(self) -> Surface:
        """Its surface as voxels."""
        return surfaces.voxel_surface(self.mask, self.flat_axis)

    @cached_property
    def components(self) -> Components:
        """Its connected components."""
        return Components(self.mask)

    @cached_property
    def instances(self) -> Components:
        """Its components as brats-evaluation has them, where pixels join only along a side."""
        return self.components if self.flat_axis is None else Components(self.mask, neighbours=6)

    def grown(self, *, neighbours: int, passes: int) -> "RegionMask":
        """Its dilation, which may reach beyond the image."""
        if (neighbours, passes) not in self._grown:
            wide = grown(self.mask, neighbours=neighbours, passes=passes, flat_axis=self.flat_axis)
            self._grown[neighbours, passes] = RegionMask(wide, self.image_shape, self.spacing_mm)
        return self._grown[neighbours, passes]

    def lesions(self, dilation: int) -> "Lesions":
        """Its lesions: the parts that touch once they are dilated so far."""
        if dilation not in self._lesions:
            self._lesions[dilation] = Lesions(self, dilation)
        return self._lesions[dilation]

    def shared_with(self, other: "RegionMask") -> Crop:
        """The voxels that both masks have."""
        box = overlap(self.mask.box, other.mask.box)
        return Crop.at(box, self.mask.within(box) & other.mask.within(box))


class Lesions:
    """The parts of a reference whose dilations touch, numbered as the components of `zones`."""

    def __init__(self, reference: RegionMask, dilation: int) -> None:
        self.zones = reference.grown(neighbours=18, passes=dilation)
        self.sizes = self.zones.components.sizes_of(reference.mask)
        self.surfaces = SurfaceParts(reference.elements, self.zones.components)


def region_masks(
    labels: Crop,
    image_shape: tuple[int, ...],
    spacing_mm: Spacing,
    task: Task,
    ignored: Crop | None = None,
    only: Collection[str] = (),
) -> dict[str, RegionMask]:
    """Each region's mask in a label map, or those of `only`, less the ignored voxels."""
    labels = annotated(labels, ignored).trimmed()
    masks = ((r, Crop(task.mask(labels.values, r), labels.origin)) for r in only or task.regions)
    return {region: RegionMask(mask, image_shape, spacing_mm, ignored) for region, mask in masks}


class MaskPair:
    """One region's reference and prediction, and their overlap."""

    def __init__(self, reference: RegionMask, prediction: RegionMask) -> None:
        self.reference, self.prediction = reference, prediction
        self.spacing_mm, self.voxel_mm3 = reference.spacing_mm, math.prod(reference.spacing_mm)
        self.sizes = reference.size, prediction.size
        self.both = reference.shared_with(prediction)
        self.overlap = int(np.count_nonzero(self.both.values))

    @property
    def dice(self) -> float:
        """Their Dice. One mask at least must have a voxel."""
        return 2 * self.overlap / sum(self.sizes)

    @cached_property
    def element_distances(self) -> SurfaceDistances:
        """The distances between their surface elements."""
        return SurfaceDistances(self.reference.elements, self.prediction.elements, self.spacing_mm)

    @property
    def borders(self) -> tuple[Surface, Surface]:
        """Their two surfaces as voxels."""
        return self.reference.border, self.prediction.border
