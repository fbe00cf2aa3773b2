"""Ladders: a study's levels of one corruption, from the mildest to the severest."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from segrely.core.image.volume import Array
from segrely.schemas.conditions import CLEAN, CORRUPTION_KINDS, MISSING_CHANNEL, Condition

# A study with a ladder of this many rungs climbs: it is there to find the breaking points.
RUNGS_OF_A_CLIMB = 5
_GAMMA = "gamma"
# Each rung has about 1.5 to 2.3 times the `dose` of the one before, rounded to a handy level.
_GAMMAS = (0.8, 0.67, 0.5, 0.3, 0.125, 1.25, 1.5, 2, 3.3, 8)
_GAINS = (0.15, 0.25, 0.4, 0.6, 0.95)
_OF_SCANS = {
    "noise": (0.1, 0.2, 0.4, 0.8, 1.6, 3.2),
    "bias": _GAINS,
    "blur": (0.6, 1, 1.5, 2.5, 4, 6),
    _GAMMA: _GAMMAS,
}
_OF_PHOTOS = {
    "noise": (0.05, 0.1, 0.2, 0.4, 0.8, 1.6),
    "blur": (1, 1.5, 2.5, 4, 6, 9),
    _GAMMA: _GAMMAS,
    "light": _GAINS,
    "jpeg": (70, 50, 30, 18, 10, 5),
}
# The preset `limits`. Its levels are fixed, since sites must share them before any model is known.
LIMITS_OF_SCANS, LIMITS_OF_PHOTOS = (
    tuple(f"{kind}-{level}" for kind, levels in own.items() for level in levels)
    for own in (_OF_SCANS, _OF_PHOTOS)
)


@dataclass(frozen=True)
class Ladder:
    """The first draws of one corruption, from the mildest on. Gamma has one for each direction."""

    kind: str
    # Whether a lower level is more severe.
    descends: bool
    rungs: tuple[Condition, ...] = ()

    @property
    def name(self) -> str:
        """Its name in files."""
        return self.kind + (self.kind == _GAMMA) * ("_down" if self.descends else "_up")

    @property
    def title(self) -> str:
        """Its name in words."""
        side = f" {'below' if self.descends else 'above'} 1"
        return CORRUPTION_KINDS[self.kind].title + side * (self.kind == _GAMMA)

    @property
    def levels(self) -> Array:
        """The level of each rung."""
        return np.array([rung.level for rung in self.rungs])

    def dose(self, level: Array) -> Array:
        """A level on a scale that is 0 for clean scans, and grows with the damage to them."""
        if self.kind == _GAMMA:
            return np.asarray(np.abs(np.log(level)))
        # JPEG's steps of quantisation grow as 1 / quality.
        return CORRUPTION_KINDS[self.kind].limit / level - 1 if self.descends else level

    def level(self, dose: Array) -> Array:
        """The inverse of `dose`."""
        if self.kind == _GAMMA:
            return np.asarray(np.exp(-dose if self.descends else dose))
        return CORRUPTION_KINDS[self.kind].limit / (dose + 1) if self.descends else dose


def ladders_of(conditions: Iterable[Condition]) -> list[Ladder]:
    """The ladders of two rungs or more, in the order of the kinds."""
    found = defaultdict(list)
    for each in sorted(conditions, key=lambda condition: condition.position):
        is_unaltered = each == CLEAN or (each.kind, each.level) == (_GAMMA, 1)
        if not is_unaltered and each.draw == 1 and each.kind != MISSING_CHANNEL:
            is_lowered = each.kind == _GAMMA and each.level < 1
            found[each.kind, is_lowered or CORRUPTION_KINDS[each.kind].is_quality].append(each)
    return [
        Ladder(kind, descends, tuple(sorted(rungs, key=lambda c: c.level, reverse=descends)))
        for (kind, descends), rungs in found.items()
        if rungs[1:]
    ]


def climbs(conditions: Iterable[Condition]) -> bool:
    """Whether a study of these conditions is there to find the breaking points."""
    return any(len(ladder.rungs) >= RUNGS_OF_A_CLIMB for ladder in ladders_of(conditions))
