"""What is segmented: the channels, labels and regions that a study is about."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from segrely.core.image.boxes import Crop, bounding_box
from segrely.core.image.volume import Array, Mask, Volume
from segrely.core.task.units import OF_PHOTOS, OF_SCALED_PHOTOS, OF_VOLUMES, Units

SCAN_KINDS = CT, MR, PET, PHOTO = "ct", "mr", "pet", "photo"
# The voxels that corruptions alter: those that are not 0, with their holes filled, or all.
NONZERO, WHOLE_IMAGE = "nonzero", "all"
# What pictures show of a CT scan.
CT_WINDOW_HU = (-300.0, 500.0)
# The side, in pixels, of the square that stands for 1 mL in the range of a photograph's areas.
_SMALL_SIDE = 10
MOST_CHANNELS, MOST_LABELS, LARGEST_LABEL = 16, 120, 255
# nnU-Net's name for the label of voxels that nobody annotated, and its value in prepared labels.
IGNORE, STORED_IGNORE_LABEL = "ignore", 255


@dataclass(frozen=True)
class TaskChannel:
    """One of the scans that each case has."""

    # How files and conditions name it.
    role: str
    name: str
    kind: str = MR


@dataclass(frozen=True)
class LesionRule:
    """How lesion-wise scores join nearby components into lesions, and which they leave out."""

    dilation: int
    # Reference lesions of this volume or less are not scored.
    ignored_up_to_mm3: float


@dataclass(frozen=True)
class Task:
    """Channels, labels and regions, under users' names. Regions may nest, overlap or lie apart."""

    channels: tuple[TaskChannel, ...]
    # Each value but 0, in rising order, with its name.
    labels: Mapping[int, str] = field(hash=False)
    region_labels: Mapping[str, tuple[int, ...]] = field(hash=False)
    foreground: str = NONZERO
    # The HD95 of a region that is missed or invented. None is the image's diagonal.
    penalty_mm: float | None = None
    # By population. A task without populations has at most the key "".
    lesion_rules: Mapping[str, LesionRule] = field(default_factory=dict, hash=False)
    # The side of a photograph's pixel. Without it, figures are in pixels.
    pixel_mm: float | None = None
    # nnU-Net's label for voxels that nobody annotated. It belongs to one site's files, so it is
    # in no document or hash of the task.
    ignore_label: int | None = field(default=None, compare=False)
    # The axes' directions in which models get every scan. None is as each is stored.
    orientation: str | None = None

    # Only a built-in task sets the rest. No document holds them.
    # What messages and the names of samples call it.
    name: str = ""
    # The long name of each region whose own is an abbreviation.
    region_names: Mapping[str, str] = field(default_factory=dict, hash=False)
    # How masks are scored where nobody chooses.
    convention: str = "plain"
    # Whether stored files must spell it out. Those that hold no task are of the default.
    needs_document: bool = True
    # Whether files number its labels in several schemes.
    has_schemes: bool = False
    # Whether a mask may be a folder with one file for each label.
    has_structure_files: bool = True
    # Whether scans hold a brain and zeros: no padding, and nothing of the body around it.
    is_skull_stripped: bool = False
    displayed_roles: tuple[str, ...] = ()
    enhancing_role: str | None = None
    # For what is defined on BraTS's own regions or scans, such as QU-BraTS and the leaderboard.
    is_brats: bool = False

    @cached_property
    def roles(self) -> tuple[str, ...]:
        """How files and conditions name the channels."""
        return tuple(channel.role for channel in self.channels)

    @cached_property
    def regions(self) -> tuple[str, ...]:
        """The regions' names, in the order of tables."""
        return tuple(self.region_labels)

    @property
    def has_mr(self) -> bool:
        """Whether any channel is an MR scan."""
        return any(channel.kind == MR for channel in self.channels)

    @property
    def is_of_photos(self) -> bool:
        """Whether cases are 2-D image files, each held as a volume of (column, row, 1)."""
        return self.channels[0].kind == PHOTO

    @property
    def units(self) -> Units:
        """The units and words of its figures."""
        if not self.is_of_photos:
            return OF_VOLUMES
        return OF_SCALED_PHOTOS if self.pixel_mm else OF_PHOTOS

    @property
    def grid_step(self) -> float:
        """The length that counts as one step: a photograph's pixel, or else 1 mm."""
        return self.pixel_mm or 1.0

    @property
    def small_volume_ml(self) -> float:
        """What is added to a volume before its range is taken, so that a tiny one's has a width."""
        return (_SMALL_SIDE * self.grid_step) ** 2 / 1000 if self.is_of_photos else 1.0

    @property
    def is_in_colour(self) -> bool:
        """Whether the channels are the red, green and blue of one picture."""
        return self.is_of_photos and len(self.channels) == 3

    @property
    def has_named_channels(self) -> bool:
        """Whether files tell a channel by its sequence, as `t1c` does, and not by its number."""
        return not all(role.isdecimal() for role in self.roles)

    @property
    def has_populations(self) -> bool:
        """Whether each case has a population, which picks its lesion rule."""
        return any(self.lesion_rules)

    @property
    def displayed(self) -> tuple[TaskChannel, ...]:
        """The channels that pictures show. Masks are drawn over the last, or over the colours."""
        if self.is_in_colour:
            return self.channels
        return tuple(c for c in self.channels if c.role in (self.displayed_roles or self.roles[:2]))

    @cached_property
    def file_names(self) -> dict[str, str]:
        """How the name of a map spells each region, on any file system."""
        plain = [re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_") for name in self.regions]
        folded = [name.lower() for name in plain]
        return {
            region: name if name and folded.count(name.lower()) == 1 else f"{name}__{number}"
            for number, (region, name) in enumerate(zip(self.regions, plain, strict=True), start=1)
        }

    @cached_property
    def can_be_painted(self) -> bool:
        """Whether any two regions are nested or apart."""
        pairs = itertools.combinations(map(set, self.region_labels.values()), 2)
        return all(a <= b or b <= a or a.isdisjoint(b) for a, b in pairs)

    @cached_property
    def painted(self) -> dict[str, int]:
        """For a model of regions: the label that each paints, in the order of painting."""
        sets = {region: set(labels) for region, labels in self.region_labels.items()}
        order = sorted(sets, key=lambda region: -len(sets[region]))
        return {
            region: min(sets[region].difference(*map(sets.get, order[at + 1 :])) or sets[region])  # type: ignore[arg-type]
            for at, region in enumerate(order)
        }

    def worded(self, text: str, names: Iterable[str] = ()) -> str:
        """`Units.worded`, which keeps the task's own names too."""
        own = *self.labels.values(), *self.regions, *(channel.name for channel in self.channels)
        return self.units.worded(text, [*own, *names])

    def lesion_rule(self, population: str) -> LesionRule | None:
        """The rule for a case of that population. None if lesions are not scored."""
        return self.lesion_rules[population] if self.has_populations else self.lesion_rules.get("")

    def mask(self, labels: Array, region: str) -> Mask:
        """Mark a region's voxels in `labels`, which hold no other values than the task's."""
        first, *others = self.region_labels[region]
        if 1 + len(others) == len(self.labels):
            return np.asarray(labels != 0)
        mask: Mask = labels == first
        for label in others:
            mask |= labels == label
        return mask


def dice_score(first: Mask, second: Mask) -> float:
    """The Dice overlap of two masks, which is 1 if both are empty."""
    total = np.count_nonzero(first) + np.count_nonzero(second)
    return float(2 * np.count_nonzero(first & second) / total) if total else 1.0


def pairwise_dice(masks: Sequence[Array], task: Task) -> dict[str, list[float]]:
    """Per region, the Dice of the masks (1, 2), (1, 3), … (2, 3), …"""
    box = bounding_box(*masks) if masks else ()
    dice = {}
    for region in task.regions:
        regions = [task.mask(mask[box], region) for mask in masks]
        dice[region] = [dice_score(a, b) for a, b in itertools.combinations(regions, 2)]
    return dice


@dataclass(frozen=True, eq=False)
class LabelVolume(Volume):
    """A task's labels in LPS order. They are 0 in `ignored`, where nobody annotated."""

    ignored: Crop | None = None
    # The labels that nobody drew. Their regions are not scored.
    unlabelled: tuple[int, ...] = ()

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
