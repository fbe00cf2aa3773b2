"""One case under any number of conditions, which share the work on its clean voxels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from segrely.core.errors import InputError
from segrely.core.image.boxes import Crop, blocks
from segrely.core.image.brain import CroppedScans, cropped, signal_of
from segrely.core.image.storage import round_intensities
from segrely.core.image.volume import Array, Mask, Volume
from segrely.prep.corruptions.channel import Channel
from segrely.prep.corruptions.draws import draw_seed
from segrely.prep.corruptions.kinds import CORRUPTIONS, field_of
from segrely.schemas.conditions import CLEAN, CORRUPTIONS_VERSION, Condition
from segrely.schemas.prepared import Strength
from segrely.schemas.study import Study


def require_current_version(study: Study) -> None:
    if study.corruptions_version != CORRUPTIONS_VERSION:
        raise InputError(
            "--study",
            f"it asks for corruptions_version {study.corruptions_version}, and this segrely makes "
            f"version {CORRUPTIONS_VERSION}.",
            "Use the release of segrely that the study was written for.",
        )


class Corrupter:
    """`scans` are in LPS order, and `crop` is theirs. Voxels are rounded as files store them."""

    def __init__(self, scans: Sequence[Volume], crop: CroppedScans, *, seed: int) -> None:
        self._scans, self._crop, self._seed = tuple(scans), crop, seed
        self._draws: dict[object, Array] = {}
        self._last_draw = CLEAN.kind, 1
        self._channels = [Channel(s, n, crop.brain, self._draws) for n, s in enumerate(scans)]

    def under(self, condition: Condition) -> tuple[CroppedScans, Strength]:
        altered, strength = self._altered(condition)
        crop = replace(self._crop, channels=self._with(altered, self._crop.channels))
        # A lost signal may shrink the brain, which a model finds in the scans that it is given.
        if altered and self._loses_signal(crop):
            return cropped(self._on_grid(altered)), strength
        return crop, strength

    def on_grid(self, condition: Condition) -> tuple[tuple[Volume, ...], Strength]:
        altered, strength = self._altered(condition)
        return self._on_grid(altered), strength

    def _altered(self, condition: Condition) -> tuple[dict[int, Volume], Strength]:
        """The channels that change, by number, on the crop."""
        if condition == CLEAN:
            return {}, Strength()
        seed, inside = draw_seed(self._seed, condition.draw), self._crop.brain.values
        if (condition.kind, condition.draw) != self._last_draw:
            self._draws.clear()
            self._last_draw = condition.kind, condition.draw
        altered, changes = {}, [0.0] * len(self._channels)
        for number, channel in enumerate(self._channels):
            if (values := CORRUPTIONS[condition.kind](channel, condition.level, seed)) is None:
                continue
            if channel.spread:
                changes[number] = _root_mean_square(values, channel.clean) / float(channel.spread)
            stored, (steps, slope) = np.zeros_like(inside, np.int16), round_intensities(values)
            stored.T[inside.T] = steps
            altered[number] = Volume(stored, self._crop.channels[number].grid, slope)
        swing = None
        if condition.kind == "bias":
            swing = round(condition.level * float(np.abs(field_of(channel, seed)).max()), 6)
        # Rounded, so that the last bits of a sum cannot change the prepared bytes.
        return altered, Strength(round(float(np.mean(changes)), 6), swing)

    def _on_grid(self, altered: dict[int, Volume]) -> tuple[Volume, ...]:
        whole = {}
        for number, each in altered.items():
            grid = self._scans[number].grid
            stored = Crop(each.stored, self._crop.brain.origin).on_grid(grid.shape)
            whole[number] = Volume(stored, grid, each.slope)
        return self._with(whole, self._scans)

    @staticmethod
    def _with(altered: dict[int, Volume], clean: Sequence[Volume]) -> tuple[Volume, ...]:
        return tuple(altered.get(number, each) for number, each in enumerate(clean))

    def _loses_signal(self, crop: CroppedScans) -> bool:
        return bool((self._clean_signal > signal_of(crop.channels)).any())

    @cached_property
    def _clean_signal(self) -> Mask:
        return signal_of(self._crop.channels)


def _root_mean_square(first: Array, second: Array) -> float:
    """Of their difference."""
    differences = (first[block] - second[block] for block in blocks(first.size))
    return math.sqrt(sum(np.square(each, out=each).sum() for each in differences) / first.size)
