"""What one map cannot tell alone: whether all of a model's have 8 bits, and what stands for 1."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from segrely.core.errors import InputError
from segrely.core.image.formats import read_shape
from segrely.core.image.probability_codes import steps_of
from segrely.core.image.volume import Array, Volume
from segrely.schemas.predictions import map_files

# Maps of 0 and 1, or of percents, end at this share of the counts' range or below it.
_UNTELLING = 100 / 255
# Before its reference is known, a map is read only if it is at most so many times another's size.
_MOST_TIMES_LARGER = 64


class MapScale:
    """Holds each map to the others of its folder. `probabilities` lists those maps' files."""

    def __init__(self, probabilities: Callable[[], Iterable[Path]]) -> None:
        self._probabilities, self._is_shown = probabilities, False

    @cached_property
    def _first(self) -> tuple[Path | None, bool]:
        """The first map that can be read, and whether it has 8 bits."""
        for path in self._probabilities():
            with suppress(InputError):
                return path, map_files.has_8_bits(path)
        return None, False

    @property
    def has_8_bits(self) -> bool:
        """Whether the maps have 8 bits. `require_alike` sees to it that all do, or none."""
        return self._first[1]

    def require_alike(self, path: Path, values: Array) -> None:
        """Refuse a mixture, as no guarantee and no mean would be of one kind of map."""
        first, has_8_bits = self._first
        if first and has_8_bits != (values.dtype == np.uint8):
            own, other = ("more than 8", "8") if has_8_bits else ("8", "more")
            cause = f"it has {own} bits, and {first} has {other}."
            raise InputError(path, cause, "Save all maps in 8 bits, or none.")

    def require_whole_range(self, path: Path, probability: Volume) -> None:
        """Refuse counts without a slope, unless some map shows that they fill their type."""
        if self._is_shown or probability.is_scaled or not (steps := steps_of(probability.stored)):
            return
        if (highest := int(probability.stored.max())) <= _UNTELLING * steps:
            highest = max(highest, self._highest(probability.stored.size, steps))
        if 0 < highest <= _UNTELLING * steps:
            raise InputError(
                path,
                f"no probability map of this model passes {highest}, so nothing shows that "
                f"{steps} stands for 1. They may be masks, or percents.",
                f"Scale them from 0 to {steps}. If they are so already, add a case in which the "
                f"model finds something, or save them as NIfTI with a slope of 1/{steps}.",
            )
        self._is_shown = highest > 0

    def _highest(self, voxels: int, steps: int) -> int:
        """The highest count in the folder, or the first that is high enough."""
        highest = 0
        for path in self._probabilities():
            with suppress(InputError):
                if math.prod(read_shape(path)) <= _MOST_TIMES_LARGER * voxels:
                    other = map_files.read_stored(path)
                    if not other.is_scaled and steps_of(other.stored) == steps:
                        highest = max(highest, int(other.stored.max()))
            if highest > _UNTELLING * steps:
                break
        return highest
