"""One case under any number of conditions, which share the work on its clean voxels."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from isal import isal_zlib

from segrely.core.errors import InputError, listed
from segrely.core.image.boxes import blocks
from segrely.core.image.foreground import CroppedScans, cropped, signal_of
from segrely.core.image.volume import Array, Volume
from segrely.core.runtime.seeds import random_stream
from segrely.core.task.task import CT, MR, WHOLE_IMAGE, Task
from segrely.prep.corruptions.camera import PHOTO_CORRUPTIONS, photos_of
from segrely.prep.corruptions.channel import Channel, round_intensities
from segrely.prep.corruptions.kinds import CORRUPTIONS, field_of
from segrely.schemas import conditions
from segrely.schemas.conditions import CLEAN, CORRUPTION_KINDS, MISSING_CHANNEL, Condition
from segrely.schemas.prepared import Strength
from segrely.schemas.study import Study


def require_current_version(study: Study) -> None:
    """Refuse a study that asks for a version of the corruptions that is not made here."""
    if (version := study.corruptions_version) not in conditions.CORRUPTIONS_VERSIONS:
        made = f"versions 1 to {conditions.CORRUPTIONS_VERSION}"
        cause = f"it asks for corruptions_version {version}, and this segrely makes {made}."
        raise InputError("--study", cause, "Use the segrely that the study was written for.")


def require_slices(conditions: Iterable[Condition], source: Path | str) -> None:
    """Refuse the conditions that a scan of one slice, which `source` is or has, cannot meet."""
    kinds = {each.kind for each in conditions if each != CLEAN}
    if names := sorted(kind for kind in kinds if CORRUPTION_KINDS[kind].needs_slices):
        cause = f"a scan of one slice cannot be corrupted by {listed(names)}, which needs several."
        raise InputError(source, cause, "Give --study a file whose `conditions` leave that out.")


class Corrupter:
    """Corrupts one case's `scans`, in LPS order, with their `crop`. It rounds as files do."""

    def __init__(
        self,
        scans: Sequence[Volume],
        crop: CroppedScans,
        *,
        seed: int,
        version: int,
        task: Task,
        floors: bool = True,
    ) -> None:
        self._task, self._given, self._version = task, crop, version
        crop = cropped(scans, whole=True) if task.foreground == WHOLE_IMAGE else crop
        self._scans, self._crop, self._seed = tuple(scans), crop, seed
        self._draws: dict[object, Array] = {}
        self._last_draw = CLEAN.kind, 1
        self._channels = [
            Channel(scan, n, crop, task, version, self._draws, floors)
            for n, scan in enumerate(scans)
        ]
        self._photos = photos_of(self._channels) if task.is_of_photos else []

    @classmethod
    def for_study(
        cls, scans: Sequence[Volume], crop: CroppedScans, study: Study, *, floors: bool = True
    ) -> "Corrupter":
        """Make the one of a study. Without `floors`, 0 is no signal even in a z-scored scan."""
        version = study.corruptions_version
        return cls(scans, crop, seed=study.seed, version=version, task=study.task, floors=floors)

    def under(self, condition: Condition) -> tuple[CroppedScans, Strength]:
        """Give the cropped scans under a condition, and how strongly it changed them."""
        if condition == CLEAN:
            return self._given, Strength()
        crop, strength = self._altered(condition)
        if self._crop is not self._given:
            return cropped(self._on_grid(crop)), strength
        # The foreground, which a model finds in the scans that it is given, may shrink.
        has_signal = signal_of(crop.channels)
        if not has_signal.all() and (signal_of(self._crop.channels) > has_signal).any():
            return cropped(self._on_grid(crop)), strength
        return crop, strength

    def on_grid(self, condition: Condition) -> tuple[tuple[Volume, ...], Strength]:
        """Give the whole scans under a condition, and how strongly it changed them."""
        crop, strength = self._altered(condition)
        return self._on_grid(crop), strength

    def _altered(self, condition: Condition) -> tuple[CroppedScans, Strength]:
        if condition == CLEAN:
            return self._crop, Strength()
        self._turn_to(condition)
        seed = self._seed_of(condition)
        if self._crop.grid.flat_axis is not None:
            require_slices([condition], "--study")
        altered, changes = (self._of_photos if self._photos else self._of_scans)(condition, seed)
        # Rounded, so that the last bits of a sum cannot change the prepared bytes.
        strength = Strength(round(float(np.mean(changes or [0])), 6), self._swing(condition, seed))
        return replace(self._crop, channels=tuple(altered)), strength

    def _of_photos(self, condition: Condition, seed: int) -> tuple[list[Volume], list[float]]:
        """All channels, and the change of each image that has an SD."""
        altered, changes = [], []
        for photo in self._photos:
            colours = photo.exposed(PHOTO_CORRUPTIONS[condition.kind](photo, condition.level, seed))
            altered += colours
            if photo.spread:
                squares = np.square([colour.stored for colour in colours] - photo.clean)
                changes.append(math.sqrt(squares.mean()) / photo.spread)
        return altered, changes

    def _of_scans(self, condition: Condition, seed: int) -> tuple[list[Volume], list[float]]:
        """All channels, and the change of each that is suited and has an SD."""
        suits_all = CORRUPTION_KINDS[condition.kind].suits_all_scans
        suited = [channel for channel in self._channels if suits_all or channel.kind == MR]
        altered, changes = list(self._crop.channels), [0.0] * len(suited)
        for place, channel in enumerate(suited):
            if (values := CORRUPTIONS[condition.kind](channel, condition.level, seed)) is None:
                continue
            changes[place] = _change(values, channel)
            if channel.floor and condition.kind != MISSING_CHANNEL:
                values = values + channel.floor
            if channel.fill is not None and condition.kind != MISSING_CHANNEL:
                values = np.where(channel.fill, channel.stored_values(), values)
                # Beside a fill of -32768, 16 bits would leave no steps for the corruption.
                altered[channel.number] = Volume(values.astype(np.float32), channel.scan.grid)
            else:
                steps, slope = round_intensities(values)
                altered[channel.number] = Volume(steps, channel.scan.grid, slope)
        return altered, [change for change, c in zip(changes, suited, strict=True) if c.spread]

    def _seed_of(self, condition: Condition) -> int:
        """Derive the seed of a later draw, and from that the case's own, if it has one."""
        seed = self._seed
        if condition.draw != 1:
            seed = int(random_stream(seed, f"draw {condition.draw}").randint(2**31))
        if self._version != conditions.SHARED_DRAWS and condition.kind in conditions.PER_CASE_KINDS:
            seed = int(random_stream(seed, f"case {self._content_key}").randint(2**31))
        return seed

    @cached_property
    def _content_key(self) -> int:
        """A CRC-32 of the clean values in LPS order, which is blind to how files store them."""
        key = 0
        for channel in self._given.channels:
            # The sum turns -0, which no file of integers can hold, into 0.
            values = (channel.values() + np.float32(0)).astype("<f4", copy=False)
            key = isal_zlib.crc32(values.data, key)
        return key

    def _turn_to(self, condition: Condition) -> None:
        """Forget the last condition's draws if this one has others."""
        if (condition.kind, condition.draw) != self._last_draw:
            self._draws.clear()
            self._last_draw = condition.kind, condition.draw

    def _swing(self, condition: Condition, seed: int) -> float | None:
        if condition.kind not in ("bias", "light"):
            return None
        return round(condition.level * float(np.abs(field_of(self._channels[0], seed)).max()), 6)

    def _on_grid(self, crop: CroppedScans) -> tuple[Volume, ...]:
        """Put a crop back on the grid. A channel that is not altered keeps its file's voxels."""
        return tuple(
            scan if crop.channels[number] is self._crop.channels[number] else crop.on_grid(number)
            for number, scan in enumerate(self._scans)
        )


def _change(values: Array, channel: Channel) -> float:
    """The root-mean-square change of the measured voxels, in their own SDs or CT's stand-in."""
    new, clean = values[channel.measured], channel.clean[channel.measured]
    spread = clean.std() if channel.has_padding and channel.kind != CT else channel.spread
    differences = (new[block] - clean[block] for block in blocks(new.size))
    change = math.sqrt(sum(np.einsum("i,i", each, each) for each in differences) / new.size)
    return change / float(spread) if spread else 0.0
