"""Maps too large to hold for all regions at once: each is unpacked, or read, when it is asked for.

A region's box would not do. Calibration and the viewer read every voxel of every map.
"""

import math
import mmap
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
    """Maps of 16 bits and the shape (region, k, j, i), packed without loss as their slabs come."""

    def __init__(self, shape: Sequence[int]) -> None:
        self._shape, self._type = tuple(shape[1:]), ""
        # For each slab, its regions one after the other, and where each starts and the last ends.
        self._slabs: list[Array] = []
        self._starts = np.zeros((shape[1], shape[0] + 1), np.int64)

    def append(self, slab: Array) -> None:
        """Add the next planes along k of all regions."""
        # Rounding leaves most low bytes 0. Kept apart, they take almost no room.
        apart = (planes.ravel().view(np.uint8).reshape(-1, 2).T.copy() for planes in slab)
        parts, self._type = [isal_zlib.compress(each.data, 1) for each in apart], slab.dtype.name
        self._starts[len(self._slabs), 1:] = np.cumsum(list(map(len, parts)))
        # In the heap, small lasting pieces would split the room that each slab frees for the next.
        memory = mmap.mmap(-1, sum(map(len, parts)), access=mmap.ACCESS_COPY)
        memory.write(b"".join(parts))
        self._slabs.append(np.frombuffer(memory, np.uint8))

    def crops(self, regions: Sequence[str], origin: tuple[int, ...]) -> Mapping[str, Crop]:
        """Each region's map."""
        return OnDemand({r: partial(self._unpacked, n, origin) for n, r in enumerate(regions)})

    def _unpacked(self, number: int, origin: tuple[int, ...]) -> Crop:
        pairs, at = np.empty((math.prod(self._shape), 2), np.uint8), 0
        for slab, (start, stop) in zip(
            self._slabs, self._starts[:, number : number + 2], strict=False
        ):
            unpacked = isal_zlib.decompress(slab[start:stop].data)
            first, second = np.frombuffer(unpacked, np.uint8).reshape(2, -1)
            own, at = pairs[at : at + first.size], at + first.size
            own[:, 0], own[:, 1] = first, second
        return map_crop(pairs.view(self._type).reshape(self._shape).T, origin)
