"""Testing whether new values are drawn like earlier ones, of which a few order statistics remain.

If all are exchangeable, the counts of new values between those order statistics follow a
Dirichlet-multinomial law, whatever the values' own distribution and however few they are.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from segrely.core.image.volume import Array
from segrely.core.runtime.seeds import random_stream

_DRAWS = 200_000


@dataclass(frozen=True)
class Precedence:
    p: float
    is_higher: bool
    # The least p that so many values could give.
    least_p: float


def precedence_test(
    cuts: Mapping[int, float], earlier: int, values: Sequence[float], *, only_lower: bool = False
) -> Precedence:
    """`cuts` gives, by rank from 1, some of the `earlier` values. Any may be infinite.

    The statistic counts the pairs of a cut and a new value above it. A tie counts against the
    finding in each direction, so ties only lower the rate of false alarms. The test is two-sided,
    unless `only_lower`.
    """
    ranks, new = tuple(sorted(cuts)), np.array(values, float)[:, None]
    edges = np.array([cuts[rank] for rank in ranks])
    null = _null_counts(ranks, earlier, len(values))

    def p_of(as_extreme: Array) -> float:
        return min((1 if only_lower else 2) * (1 + int(as_extreme.sum())) / (1 + _DRAWS), 1.0)

    higher, lower = p_of(null[(new > edges).sum() :]), p_of(null[: (new >= edges).sum() + 1])
    if only_lower:
        return Precedence(lower, False, p_of(null[:1]))
    return Precedence(min(higher, lower), higher < lower, min(p_of(null[:1]), p_of(null[-1:])))


@lru_cache(maxsize=8)
def _null_counts(ranks: tuple[int, ...], earlier: int, count: int) -> Array:
    """How often each value of the statistic comes up in seeded draws from its law."""
    random = random_stream(0, "precedence")
    above, total = np.full(_DRAWS, count), np.zeros(_DRAWS, int)
    for before, rank in zip((0, *ranks), ranks, strict=False):
        above = random.binomial(above, random.beta(earlier + 1 - rank, rank - before, _DRAWS))
        total += above
    return np.bincount(total, minlength=count * len(ranks) + 1)
