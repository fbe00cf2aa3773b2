"""Graded corruptions. Each alters the scans inside the brain, and nothing outside it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from segrely.core.boxes import bounding_box, uncrop, voxels_in
from segrely.core.errors import InputError
from segrely.core.regions import CHANNELS
from segrely.core.storage import round_intensities
from segrely.core.volume import Array, Mask, Spacing, Volume
from segrely.prep import artefacts
from segrely.prep.draws import bias_field, directions, draw_seed, stripes, unit_noise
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
    if condition == CLEAN:
        return tuple(scans), Strength()
    change = _Change(brain, scans[0].grid.spacing_mm, condition, draw_seed(seed, condition.draw))
    corrupted, changes = [], []
    for channel, scan in enumerate(scans):
        if not change.alters(channel):
            corrupted.append(scan)
            changes.append(0.0)
            continue
        values = scan.values()
        clean = change.in_brain(values[change.box]).astype(np.float64)
        spread = float(clean.std())
        altered = change.applied(channel, values, clean, spread)
        changes.append(np.sqrt(np.mean((altered - clean) ** 2)) / spread if spread else 0.0)
        steps, slope = round_intensities(altered)
        stored = np.zeros_like(change.inside, np.int16)
        stored.T[change.inside.T] = steps
        corrupted.append(Volume(uncrop(stored, change.box, brain.shape), scan.grid, slope))
    # Rounded, so that the last bits of a sum cannot change the prepared bytes.
    swing = round(float(np.abs(change.gain - 1).max()), 6) if condition.kind == "bias" else None
    return tuple(corrupted), Strength(round(float(np.mean(changes)), 6), swing)


class _Change:
    """One condition on one brain."""

    def __init__(self, brain: Mask, spacing_mm: Spacing, condition: Condition, seed: int) -> None:
        self.box = bounding_box(brain)
        self.inside = brain[self.box].copy(order="F")
        self._shape, self._spacing, self._seed = brain.shape, spacing_mm, seed
        self._kind, self._level = condition.kind, condition.level

    def in_brain(self, crop: Array) -> Array:
        return voxels_in(crop, self.inside)

    def alters(self, channel: int) -> bool:
        only = {"misalign": CHANNELS.index(MISALIGNED_CHANNEL), MISSING_CHANNEL: self._level - 1}
        return only.get(self._kind, channel) == channel

    @cached_property
    def gain(self) -> Array:
        return 1 + self._level * self.in_brain(bias_field(self._seed, self._shape, self.box))

    def applied(self, channel: int, values: Array, clean: Array, spread: float) -> Array:
        """The brain's new values. `clean` are its old ones, with the SD `spread`."""
        level, box, spacing = self._level, self.box, self._spacing
        match self._kind:
            case "noise":
                return clean + np.float64(level * spread) * self._noise(channel)
            case "rangenoise":
                return clean + level * float(np.ptp(clean)) * self._noise(channel)
            case "rician":
                real, imaginary = (level * spread * self._noise(channel, t) for t in (False, True))
                return np.where(clean < 0, -1, 1) * np.hypot(np.abs(clean) + real, imaginary)
            case "bias":
                return clean * self.gain
            case "gamma":
                return _gamma(clean, level)
            case "spike":
                wave = stripes(self._seed, channel, self._shape, box, spacing)
                return clean + level * spread * self.in_brain(wave)
            case "missing":
                return np.zeros_like(clean)
            case "blur":
                crop = artefacts.blurred(values[box], level)
            case "motion":
                shape = (len(CHANNELS), len(artefacts.MOTION_BANDS))
                shifts = level * directions(self._seed, "motion", shape)[channel]
                crop = artefacts.moved(values, shifts, spacing)[box]
            case "ghosting":
                crop = artefacts.ghosted(values[box[0], :, box[2]], level)[:, box[1]]
            case "thick":
                crop = artefacts.thickened(values[box[:2]], level, spacing[2])[:, :, box[2]]
            case "misalign":
                shift = level * directions(self._seed, "misalign", ())
                crop = artefacts.translated(values[box], shift, spacing)
            case _:
                raise ValueError(f"unknown corruption {self._kind}")
        return self.in_brain(crop).astype(np.float64, copy=False)

    def _noise(self, channel: int, imaginary: bool = False) -> Array:
        """The imaginary part is the next channel's draw, reversed, which saves holding a second."""
        draws = unit_noise(self._seed, self._shape)
        draw = np.flip(draws[(channel + 1) % len(draws)]) if imaginary else draws[channel]
        return self.in_brain(draw[self.box])


def _gamma(values: Array, gamma: float) -> Array:
    low, span = values.min(), np.ptp(values)
    return low + span * ((values - low) / span) ** gamma if span else values
