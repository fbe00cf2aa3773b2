"""Graded corruptions. Each alters the scans inside the brain, and nothing outside it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from segrely.core.errors import InputError
from segrely.core.image.boxes import Box, bounding_box, voxels_in
from segrely.core.image.storage import round_intensities
from segrely.core.image.volume import Array, Mask, Volume
from segrely.core.task.regions import CHANNELS
from segrely.prep.corruptions import artefacts
from segrely.prep.corruptions.draws import bias_field, directions, draw_seed, stripes, unit_noise
from segrely.schemas.conditions import CLEAN, CORRUPTIONS_VERSION, MISSING_CHANNEL, Condition
from segrely.schemas.prepared import Strength
from segrely.schemas.study import Study

MISALIGNED_CHANNEL = "t1c"


def require_current_version(study: Study) -> None:
    if study.corruptions_version != CORRUPTIONS_VERSION:
        raise InputError(
            "--study",
            f"it asks for corruptions_version {study.corruptions_version}, and this segrely makes "
            f"version {CORRUPTIONS_VERSION}.",
            "Use the release of segrely that the study was written for.",
        )


def corrupt(
    scans: Sequence[Volume], brain: Mask, condition: Condition, *, seed: int
) -> tuple[tuple[Volume, ...], Strength]:
    """The scans (in LPS order) under `condition`, rounded as their files store them."""
    return Corrupter(scans, brain, seed=seed).under(condition)


class Corrupter:
    """One case under any number of conditions, which share the work on its clean voxels."""

    def __init__(self, scans: Sequence[Volume], brain: Mask, *, seed: int) -> None:
        self._scans, self._shape, self._seed = tuple(scans), brain.shape, seed
        self._box = bounding_box(brain)
        self._inside = brain[self._box].copy(order="F")
        # A kind's levels scale one draw, and come one after the other.
        self._drawn: dict[tuple[int, ...], Array] = {}
        self._last_draw = CLEAN.kind, 1

    def under(self, condition: Condition) -> tuple[tuple[Volume, ...], Strength]:
        if condition == CLEAN:
            return self._scans, Strength()
        seed = draw_seed(self._seed, condition.draw)
        if (condition.kind, condition.draw) != self._last_draw:
            self._drawn, self._last_draw = {}, (condition.kind, condition.draw)
        only = {
            "misalign": CHANNELS.index(MISALIGNED_CHANNEL),
            MISSING_CHANNEL: condition.level - 1,
        }
        corrupted, changes = list(self._scans), [0.0] * len(self._scans)
        for channel, (clean, spread) in enumerate(self._clean):
            if only.get(condition.kind, channel) != channel:
                continue
            altered = self._altered(condition, seed, channel)
            difference = altered - clean
            squares = np.square(difference, out=difference)
            changes[channel] = np.sqrt(squares.mean()) / spread if spread else 0.0
            steps, slope = round_intensities(altered)
            stored = np.zeros(self._shape, np.int16, order="F")
            stored[self._box].T[self._inside.T] = steps
            corrupted[channel] = Volume(stored, self._scans[channel].grid, slope)
        swing = None
        if condition.kind == "bias":
            swing = round(condition.level * float(np.abs(self._field(seed)).max()), 6)
        # Rounded, so that the last bits of a sum cannot change the prepared bytes.
        return tuple(corrupted), Strength(round(float(np.mean(changes)), 6), swing)

    @cached_property
    def _clean(self) -> list[tuple[Array, np.float64]]:
        """Each channel's values in the brain, and their SD."""
        crops = (self._values(channel, self._box) for channel in range(len(self._scans)))
        return [(clean := self._in_brain(crop), clean.std()) for crop in crops]

    def _altered(self, condition: Condition, seed: int, channel: int) -> Array:
        """The brain's new values."""
        (clean, spread), level, box = self._clean[channel], condition.level, self._box
        spacing, whole = self._scans[0].grid.spacing_mm, slice(None)
        match condition.kind:
            case "noise":
                return clean + level * spread * self._noise(seed, channel)
            case "rangenoise":
                return clean + level * np.float64(np.ptp(clean)) * self._noise(seed, channel)
            case "rician":
                real = np.abs(clean) + level * spread * self._noise(seed, channel)
                imaginary = level * spread * self._noise(seed, channel, imaginary=True)
                return np.where(clean < 0, -1, 1) * np.hypot(real, imaginary)
            case "bias":
                return clean * (1 + level * self._field(seed))
            case "gamma":
                return _gamma(clean, level)
            case "spike":
                wave = stripes(seed, channel, self._shape, box, spacing)
                return clean + level * spread * self._in_brain(wave)
            case "missing":
                return np.zeros_like(clean)
            case "blur":
                crop = artefacts.blurred(self._values(channel, box), level)
            case "motion":
                shape = (len(CHANNELS), len(artefacts.MOTION_BANDS))
                shifts = level * directions(seed, "motion", shape)[channel]
                crop = artefacts.moved(self._scans[channel].values(), shifts, spacing)[box]
            case "ghosting":
                columns = self._values(channel, (box[0], whole, box[2]))
                crop = artefacts.ghosted(columns, level)[:, box[1]]
            case "thick":
                columns = self._values(channel, (box[0], box[1], whole))
                crop = artefacts.thickened(columns, level, spacing[2])[:, :, box[2]]
            case "misalign":
                shift = level * directions(seed, "misalign", ())
                crop = artefacts.translated(self._values(channel, box), shift, spacing)
            case _:
                raise ValueError(f"unknown corruption {condition.kind}")
        return self._in_brain(crop)

    def _values(self, channel: int, box: Box) -> Array:
        scan = self._scans[channel]
        return replace(scan, stored=scan.stored[box]).values()

    def _in_brain(self, crop: Array) -> Array:
        return voxels_in(crop, self._inside).astype(np.float64, copy=False)

    def _field(self, seed: int) -> Array:
        if not self._drawn:
            self._drawn[()] = self._in_brain(bias_field(seed, self._shape, self._box))
        return self._drawn[()]

    def _noise(self, seed: int, channel: int, *, imaginary: bool = False) -> Array:
        """The imaginary part is the next channel's draw, reversed, which saves holding a second."""
        if (channel, imaginary) not in self._drawn:
            draws = unit_noise(seed, self._shape)
            draw = np.flip(draws[(channel + 1) % len(draws)]) if imaginary else draws[channel]
            self._drawn[channel, imaginary] = voxels_in(draw[self._box], self._inside)
        return self._drawn[channel, imaginary]


def _gamma(values: Array, gamma: float) -> Array:
    low, span = values.min(), np.ptp(values)
    return low + span * ((values - low) / span) ** gamma if span else values
