"""One rater's mask of a case, and what it shows beside another's."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from segrely.core.image.boxes import Crop, box_around
from segrely.core.image.volume import Array
from segrely.core.task.task import LabelVolume, annotated

# Two people may well mark the same few voxels. With this many, equal masks are one mask.
_FEWEST_IN_A_COPY = 20


@dataclass(frozen=True, eq=False)
class RaterMask:
    """A rater's labels, and the voxels that they left without annotation."""

    labels: Crop
    ignored: Crop | None = None

    @classmethod
    def of(cls, volume: LabelVolume) -> "RaterMask":
        """The part of a volume that holds labels."""
        return cls(Crop(volume.stored).trimmed(), volume.ignored)

    def is_copy_of(self, other: "RaterMask") -> bool:
        """Whether the two are too alike to be two opinions."""
        own, theirs = self._beside(other)
        return bool(np.count_nonzero(own) >= _FEWEST_IN_A_COPY and np.array_equal(own, theirs))

    def is_apart_from(self, other: "RaterMask") -> bool:
        """Whether either marks something, and they share no voxel."""
        own, theirs = self._beside(other)
        return bool((own.any() or theirs.any()) and not np.logical_and(own, theirs).any())

    def _beside(self, other: "RaterMask") -> tuple[Array, Array]:
        """Both label maps in one box, where both are annotated."""
        box = box_around([self.labels.box, other.labels.box])
        own, theirs = annotated(self.labels, other.ignored), annotated(other.labels, self.ignored)
        return own.within(box), theirs.within(box)


def copies_among(masks: Mapping[int, RaterMask]) -> dict[int, int]:
    """By the number of each rater whose mask repeats an earlier one's, the number of that one."""
    copies: dict[int, int] = {}
    for number, mask in masks.items():
        earlier = (n for n in masks if n < number and n not in copies)
        if original := next((n for n in earlier if mask.is_copy_of(masks[n])), None):
            copies[number] = original
    return copies


def ignored_by_any(masks: Iterable[RaterMask]) -> Crop | None:
    """The voxels that some rater did not annotate. None if all annotated all."""
    if not (parts := [mask.ignored for mask in masks if mask.ignored]):
        return None
    box = box_around(part.box for part in parts)
    return Crop.at(box, np.logical_or.reduce([part.within(box) for part in parts]))
