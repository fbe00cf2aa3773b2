"""One case under any number of conditions, which share the work on its clean voxels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from segrely.core.errors import InputError
from segrely.core.image.boxes import blocks, voxels_in
from segrely.core.image.foreground import CroppedScans, cropped, signal_of
from segrely.core.image.volume import Array, Volume
from segrely.core.task.task import CT, MR, WHOLE_IMAGE, Task
from segrely.prep.corruptions.channel import (
    Channel,
    case_seed,
    content_key,
    draw_seed,
    round_intensities,
    unit_noise,
)
from segrely.prep.corruptions.kinds import CORRUPTIONS, blur_weights, field_of
from segrely.schemas.conditions import (
    CLEAN,
    CORRUPTION_KINDS,
    CORRUPTIONS_VERSION,
    CORRUPTIONS_VERSIONS,
    MISSING_CHANNEL,
    PER_CASE_KINDS,
    SHARED_DRAWS,
    Condition,
)
from segrely.schemas.predictions.device_histograms import DEVICE_KINDS, DeviceCorruption
from segrely.schemas.prepared import Strength
from segrely.schemas.study import Study


def require_current_version(study: Study) -> None:
    if study.corruptions_version not in CORRUPTIONS_VERSIONS:
        raise InputError(
            "--study",
            f"it asks for corruptions_version {study.corruptions_version}, and this segrely makes "
            f"versions 1 to {CORRUPTIONS_VERSION}.",
            "Use the release of segrely that the study was written for.",
        )


class Corrupter:
    """`scans` are in LPS order, and `crop` is theirs. Voxels are rounded as files store them."""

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

    @classmethod
    def for_study(
        cls, scans: Sequence[Volume], crop: CroppedScans, study: Study, *, floors: bool = True
    ) -> "Corrupter":
        """Without `floors`, 0 stands for no signal even in a z-scored scan."""
        version = study.corruptions_version
        return cls(scans, crop, seed=study.seed, version=version, task=study.task, floors=floors)

    def under(self, condition: Condition) -> tuple[CroppedScans, Strength]:
        if condition == CLEAN:
            return self._given, Strength()
        crop, strength = self._altered(condition)
        if self._crop is not self._given:
            return cropped(self._on_grid(crop)), strength
        # A lost signal may shrink the brain, which a model finds in the scans that it is given.
        has_signal = signal_of(crop.channels)
        if not has_signal.all() and (signal_of(self._crop.channels) > has_signal).any():
            return cropped(self._on_grid(crop)), strength
        return crop, strength

    @property
    def floors(self) -> list[float]:
        return [channel.floor for channel in self._channels]

    # Device path.
    def for_device(self, condition: Condition) -> tuple[DeviceCorruption | CroppedScans, Strength]:
        """The recipe of a kind that a device can apply, whose change is then still to be found."""
        kind, level, first = condition.kind, condition.level, self._channels[0]
        is_unpadded_mr = self._crop is self._given and all(
            each.kind == MR and not each.has_padding for each in self._channels
        )
        if kind not in DEVICE_KINDS or not (
            self._task.is_skull_stripped or (is_unpadded_mr and kind != "blur")
        ):
            return self.under(condition)
        is_new, seed, draw = self._turn_to(condition), self._seed_of(condition), None
        if kind == "noise" and is_new:
            draws = unit_noise(seed, first.grid.shape, len(self._channels))
            draw = np.stack(
                [voxels_in(each[first.box], self._crop.foreground.values) for each in draws]
            )
        elif kind == "bias" and is_new:
            draw = field_of(first, seed)
        elif kind == "blur":
            draw = blur_weights(level)
        return DeviceCorruption(kind, level, draw), Strength(
            bias_swing=self._swing(condition, seed)
        )

    def on_grid(self, condition: Condition) -> tuple[tuple[Volume, ...], Strength]:
        crop, strength = self._altered(condition)
        return self._on_grid(crop), strength

    def _altered(self, condition: Condition) -> tuple[CroppedScans, Strength]:
        if condition == CLEAN:
            return self._crop, Strength()
        self._turn_to(condition)
        seed = self._seed_of(condition)
        suited = [
            c
            for c in self._channels
            if c.kind == MR or CORRUPTION_KINDS[condition.kind].suits_all_scans
        ]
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
        scaled = [change for change, c in zip(changes, suited, strict=True) if c.spread] or [0.0]
        # Rounded, so that the last bits of a sum cannot change the prepared bytes.
        strength = Strength(round(float(np.mean(scaled)), 6), self._swing(condition, seed))
        return replace(self._crop, channels=tuple(altered)), strength

    def _seed_of(self, condition: Condition) -> int:
        seed = draw_seed(self._seed, condition.draw)
        if self._version == SHARED_DRAWS or condition.kind not in PER_CASE_KINDS:
            return seed
        return case_seed(seed, self._content_key)

    @cached_property
    def _content_key(self) -> int:
        return content_key(self._given)

    def _turn_to(self, condition: Condition) -> bool:
        """Whether it has another draw than the last."""
        if is_new := (condition.kind, condition.draw) != self._last_draw:
            self._draws.clear()
            self._last_draw = condition.kind, condition.draw
        return is_new

    def _swing(self, condition: Condition, seed: int) -> float | None:
        if condition.kind != "bias":
            return None
        return round(condition.level * float(np.abs(field_of(self._channels[0], seed)).max()), 6)

    def _on_grid(self, crop: CroppedScans) -> tuple[Volume, ...]:
        """A channel that is not altered keeps the very voxels of its file."""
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
