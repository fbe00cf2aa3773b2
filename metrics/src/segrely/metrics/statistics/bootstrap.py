"""Percentile bootstrap intervals. Patients are resampled, each with all of their values.

Patients are numbered by their values, so that no draw depends on their names.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from segrely.core.image.volume import Array
from segrely.core.runtime.seeds import random_stream

DRAWS = 10_000
Interval = tuple[float, float]
# Values, and the patient of each.
Sample = tuple[Array, Array]
_UNDEFINED = (math.nan, math.nan)
_COUNTS_AT_ONCE = 250_000
_MOST_PATIENTS_KEPT = 300


def resampled_means(columns: Sequence[Array], patients: Array) -> Array:
    """(column, draw), each over its values that are not NaN. No draws with under two patients."""
    table = _patient_totals(columns, patients)[1]
    if len(table) < 2:
        return np.empty((len(columns), 0))
    sums, counts = np.split(_exact_products(table.T), 2)
    return np.asarray(np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0))


def median_interval(values: Array, patients: Array) -> Interval:
    count = np.unique(patients).size
    if count < 2:
        return _UNDEFINED
    ranked = np.sort(values)
    if ranked[0] == ranked[-1]:
        return float(ranked[0]), float(ranked[0])
    if count == values.size:
        places, ends = _middle_places(count)
        medians = ranked[places].mean(axis=0)
        order = np.argsort(medians)
        low, high = medians[order][np.searchsorted(np.cumsum(ends[order]), (0.025, 0.975))]
        return float(low), float(high)
    index, _ = _patient_totals([values], patients)
    times_drawn = _times_drawn(count)
    size = np.einsum("p,pd->d", np.bincount(index).astype(np.int32), times_drawn)
    # Walk up the sorted values, counting for each draw those that lie before its middle.
    middle = np.stack([(size + 1) // 2, size // 2 + 1])
    seen, position = np.zeros_like(size), np.zeros_like(middle)
    for patient in index[np.argsort(values)]:
        seen += times_drawn[patient]
        position += seen < middle
    return _central(ranked[position].mean(axis=0))


def central_interval(estimates: Array) -> Interval:
    return _central(estimates[~np.isnan(estimates)])


@lru_cache(maxsize=256)
def _middle_places(count: int) -> tuple[Array, Array]:
    """The ranks that a resample's middle two values have, and the share of draws with each pair.

    They are order statistics of uniform numbers, so no resample has to be made.
    """
    random, rank = random_stream(0, "bootstrap medians"), (count + 1) // 2
    lower = random.beta(rank, count - rank + 1, DRAWS)
    upper = lower if count % 2 else lower + (1 - lower) * random.beta(1, count - rank, DRAWS)
    drawn = np.minimum(np.stack([lower, upper]) * count, count - 1).astype(np.intp)
    places, times = np.unique(drawn, axis=1, return_counts=True)
    return places, times / DRAWS


def _exact_products(rows: Array) -> Array:
    """Rounded first to some 40 bits, so that BLAS adds exactly, with any number of threads."""
    size = rows.shape[1]
    exponents = np.frexp(np.abs(rows).max(axis=1, keepdims=True))[1] + size.bit_length() - 53
    whole = np.rint(np.ldexp(rows, -exponents))
    products = np.empty((len(rows), DRAWS))
    # A large cohort's counts would outweigh its table of scores, so they are not kept.
    for draws, counts in _kept_draws(size) if size <= _MOST_PATIENTS_KEPT else _draws(size):
        products[:, draws] = whole @ counts.astype(np.float64)
    products *= np.ldexp(1.0, exponents)
    return products


def _patient_totals(columns: Sequence[Array], patients: Array) -> tuple[Array, Array]:
    """Each value's patient, and per patient each column's sum and then each column's count."""
    _, index = np.unique(patients, return_inverse=True)
    parts = [np.where(np.isnan(c), 0, c) for c in columns] + [~np.isnan(c) for c in columns]
    totals = np.column_stack([np.bincount(index, part) for part in parts])
    order = np.lexsort(totals.T[::-1])
    return np.argsort(order)[index], totals[order]


@lru_cache(maxsize=1)
def _times_drawn(patients: int) -> Array:
    """(patient, draw): how often each patient is in each resample."""
    return np.hstack([counts for _, counts in _draws(patients)])


@lru_cache(maxsize=4)
def _kept_draws(patients: int) -> list[tuple[slice, Array]]:
    return list(_draws(patients))


def _draws(patients: int) -> Iterator[tuple[slice, Array]]:
    random, at_once = random_stream(0, "bootstrap"), max(_COUNTS_AT_ONCE // patients, 1)
    for first in range(0, DRAWS, at_once):
        draws = min(at_once, DRAWS - first)
        drawn = random.randint(patients, size=(draws, patients), dtype=np.int32)
        places = drawn + patients * np.arange(draws)[:, None]
        found = np.bincount(places.ravel(), minlength=draws * patients)
        counts = found.reshape(draws, patients).T.astype(np.uint8, order="C")
        yield slice(first, first + draws), counts


def _central(estimates: Array) -> Interval:
    if not estimates.size:
        return _UNDEFINED
    places = np.array([0.025, 0.975]) * (estimates.size - 1)
    low, high = np.interp(places, np.arange(estimates.size), np.sort(estimates))
    return float(low), float(high)
