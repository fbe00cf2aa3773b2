"""Random streams that every site reproduces."""

import zlib

import numpy as np


def random_stream(seed: int, purpose: str) -> np.random.RandomState:
    """A stream for one purpose. NumPy keeps `RandomState`'s output fixed, unlike `Generator`'s."""
    return np.random.RandomState([seed, zlib.crc32(purpose.encode())])
