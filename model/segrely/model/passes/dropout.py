"""The switch of MC dropout, which a pass sets for its own thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

# Workers share the networks, so neither a layer's mode nor torch's global generator will do.
draws: ContextVar[np.random.RandomState | None] = ContextVar("dropout", default=None)


@contextmanager
def dropping(seed: int | None) -> Iterator[None]:
    """Turn dropout on with that seed, in this thread only. None leaves it off."""
    token = draws.set(None if seed is None else np.random.RandomState(seed))
    try:
        yield
    finally:
        draws.reset(token)
