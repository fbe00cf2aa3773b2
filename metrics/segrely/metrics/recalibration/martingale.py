"""A conformal test martingale: the evidence that a stream of values is no longer exchangeable.

Each value is ranked among all earlier ones. While nothing changes, these ranks are independent and
uniform, so a fair bet on them ever reaches k times its stake with a chance of at most 1 / k.
"""

import numpy as np

from segrely.core.image.volume import Array

# Each bet is that a share of the changed values lies among the highest share of the unchanged.
_OF_CHANGED, _OF_UNCHANGED = np.array(
    [(0.97, 0.0), (0.9, 0.1), (0.65, 0.02), (0.75, 0.25), (0.35, 0.05), (0.75, 0.5)]
).T
# Bets that have run for so many steps are no longer told apart.
_OLDEST = 20
# Most of the stake is on a rise, since higher signals are more suspect.
_ON_A_RISE = 0.85
# A bet that has run for long is spent. So this share is held back, for bets that start later.
_HELD_BACK, _HALVED_AFTER = 0.5, 60
_MOST = 1e100


def ranks_among_earlier(values: Array, lots: Array, first: int) -> Array:
    """For each value from index `first` on, how many earlier ones are higher. `lots` break ties.

    The last axis is the stream.

    >>> ranks_among_earlier(np.array([3.0, 1.0, 2.0, 2.0]), np.array([0, 0, 5, 4]), 1).tolist()
    [1, 1, 2]
    """
    places = np.lexsort((lots, values)).argsort(axis=-1)
    ranks = np.zeros(places[..., first:].shape, int)
    for at in range(first, places.shape[-1]):
        ranks[..., at - first] = (places[..., :at] > places[..., at, None]).sum(axis=-1)
    return ranks


def running_evidence(ranks: Array, first: int, *, only_rises: bool = False) -> Array:
    """The worth of a stake of 1 after each of the ranks, the first of which is among `first`."""
    on_a_rise = 1.0 if only_rises else _ON_A_RISE
    stakes = np.array([[on_a_rise], [1 - on_a_rise]]) / len(_OF_CHANGED)
    # By steps since the change that it is on, by direction, and by kind.
    bets = np.zeros((*ranks.shape[:-1], _OLDEST + 1, 2, len(_OF_CHANGED)))
    evidence, unstaked = np.zeros(ranks.shape), 1.0
    for step in range(ranks.shape[-1]):
        left = _HELD_BACK * _HALVED_AFTER / (_HALVED_AFTER + step)
        bets[..., 0, :, :] = stakes * (unstaked - left)
        count, higher = first + step + 1, ranks[..., step]
        beyond = np.stack([higher, count - 1 - higher], axis=-1)[..., None, :, None]
        bets = np.minimum(bets * _payments(beyond, count), _MOST)
        evidence[..., step], unstaked = bets.sum(axis=(-3, -2, -1)) + left, left
        bets[..., -2, :, :] += bets[..., -1, :, :]
        bets = np.roll(bets, 1, axis=-3)
    return evidence


def _payments(beyond: Array, count: int) -> Array:
    """What each bet pays if so many of `count` values lie beyond the new one. The mean is 1."""
    # Changed values are ranked among each other too, which moves the edge that they are beyond.
    changed = np.minimum(np.arange(1, _OLDEST + 2) / count, 1)[:, None, None]
    edge = changed * _OF_CHANGED + (1 - changed) * _OF_UNCHANGED
    won, lost = _OF_CHANGED / edge, (1 - _OF_CHANGED) / (1 - edge)
    return np.asarray(lost + (won - lost) * (edge * count - beyond).clip(0, 1))


def most_evidence(steps: int, first: int) -> float:
    """The evidence if each of so many values is the highest yet."""
    return float(running_evidence(np.zeros(min(steps, 100), int), first).max(initial=1.0))
