"""Maps too large to hold for all regions at once: each is unpacked, or read, when it is asked for.

A region's box would not do. Calibration and the viewer read every voxel of every map.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
from isal import isal_zlib

from segrely.core.image.boxes import Crop
from segrely.core.image.probability_codes import map_crop
from segrely.core.image.volume import Array

Value = TypeVar("Value", covariant=True)

# In the maps of one kind. BraTS's three regions have a fifth of this on their whole grid.
MOST_HELD_VALUES = 2**27


def are_too_many(regions: int, shape: Sequence[int]) -> bool:
    """Whether so many maps of that shape are too large to hold side by side."""
    return regions * math.prod(shape) > MOST_HELD_VALUES


class OnDemand(Mapping[str, Value]):
    """By region, a function's result. It is made anew each time, so keep it while you need it."""

    def __init__(self, makers: Mapping[str, Callable[[], Value]]) -> None:
        self._makers = makers

    def __getitem__(self, region: str) -> Value:
        return self._makers[region]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


class PackedMaps:
    """Stored log-odds of the shape (region, k, j, i), packed without loss as their slabs come."""

    def __init__(self, shape: Sequence[int]) -> None:
        self._shape = tuple(shape[1:])
        self._slabs: list[list[Array]] = [[] for _ in range(shape[0])]

    def append(self, slab: Array) -> None:
        """Add the next planes along k of all regions."""
        for slabs, planes in zip(self._slabs, slab, strict=True):
            packed = isal_zlib.compress(np.ascontiguousarray(planes).data, 1)
            slabs.append(np.frombuffer(packed, np.uint8))

    def crops(self, regions: Sequence[str], origin: tuple[int, ...]) -> Mapping[str, Crop]:
        """Each region's map."""
        by_region = zip(regions, self._slabs, strict=True)
        return OnDemand({r: partial(_unpacked, own, self._shape, origin) for r, own in by_region})


def _unpacked(slabs: Sequence[Array], shape: tuple[int, ...], origin: tuple[int, ...]) -> Crop:
    whole = b"".join(isal_zlib.decompress(slab.data) for slab in slabs)
    return map_crop(np.frombuffer(whole, np.int16).reshape(shape).T, origin)
