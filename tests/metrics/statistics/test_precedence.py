import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from segrely.metrics.statistics.significance import precedence_test


def cuts_of(values):
    ranks = {math.ceil(share * len(values)) for share in (0.1, 0.25, 0.5, 0.75, 0.9)}
    return {rank: np.sort(values)[rank - 1] for rank in ranks}


def test_p_is_that_of_counting_every_order_of_the_values():
    earlier, new, ranks = 9, 4, (2, 5, 8)
    totals = []
    for places in itertools.combinations(range(earlier + new), new):
        others = np.setdiff1d(np.arange(earlier + new), places)
        totals.append(sum(place > others[rank - 1] for place in places for rank in ranks))
    for values in ([9.5, 8.5, 8.2, 5.5], [0.5, 0.7, 1.5, 4.5], [1.5, 4.5, 5.5, 9.5]):
        total = sum(value > rank for value in values for rank in ranks)
        found = precedence_test({rank: rank for rank in ranks}, earlier, values)
        assert found.p == pytest.approx(np.mean(np.array(totals) <= total), abs=0.003)


def test_one_cut_gives_the_beta_binomial_tail():
    found = precedence_test({3: 0.0}, 20, [-1.0] * 12 + [1.0] * 18)
    assert found.p == pytest.approx(stats.betabinom(30, 3, 18).sf(11), abs=0.002)


@pytest.mark.parametrize(("earlier", "new"), [(10, 10), (20, 50), (80, 20), (20, 500)])
@pytest.mark.parametrize("has_ties", [False, True])
def test_like_cohorts_raise_no_more_alarms_than_stated(earlier, new, has_ties):
    random, runs, alarms = np.random.RandomState(earlier + new), 2000, 0
    for _ in range(runs):
        values = random.lognormal(size=earlier + new)
        if has_ties:
            values = np.where(values > 4, np.inf, values.round())
        alarms += precedence_test(cuts_of(values[:earlier]), earlier, values[earlier:]).p <= 0.05
    margin = 2.5 * math.sqrt(0.05 * 0.95 / runs)
    assert alarms / runs <= 0.05 + margin
    assert has_ties or alarms / runs >= 0.02


@pytest.mark.parametrize("shift", [-1.5, 1.5])
def test_only_a_fall_is_found(shift):
    random = np.random.RandomState(0)
    found = precedence_test(cuts_of(random.normal(size=20)), 20, random.normal(shift, size=50))
    assert (found.p < 0.05) == (shift < 0)


def test_one_new_patient_cannot_raise_an_alarm():
    found = precedence_test(cuts_of(np.arange(20.0)), 20, [-math.inf])
    assert found.p >= found.least_p > 0.05


@given(st.lists(st.integers(-5, 25), min_size=6, max_size=6))
def test_only_the_order_of_the_values_counts(values):
    cuts = cuts_of(np.arange(20.0))
    stretched = {rank: math.exp(value) for rank, value in cuts.items()}
    found = precedence_test(cuts, 20, values)
    assert found == precedence_test(stretched, 20, [math.exp(value) for value in values[::-1]])
    assert found.least_p <= found.p <= 1
