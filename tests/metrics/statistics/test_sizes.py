"""The advised sample sizes: against statsmodels, against drawn cohorts, and through the rule."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.power import TTestPower

from segrely.metrics.statistics import sizes
from segrely.metrics.statistics.intervals import gaffke_ends
from segrely.metrics.statistics.sizes import ROUND_SIZES, Evidence

SCRIPTS = Path(__file__).parents[3] / "scripts"


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return runpy.run_path(str(SCRIPTS / "simulate_sizes.py"))


def evidence(estimate, sd, patients, tests=1, *, freedom=None, is_two_sided=False):
    se = sd / np.sqrt(patients)
    numbers = estimate, se, se, freedom or patients - 1, patients, 0.025 / tests
    return Evidence(*(np.array([each], float) for each in numbers), 0.01, is_two_sided)


def power(effect, sd, patients, level):
    return TTestPower().power(effect / sd, patients, level, alternative="larger")


@pytest.mark.parametrize(("sd", "tests"), [(0.03, 1), (0.03, 11), (0.1, 11)])
def test_the_size_at_worst_is_that_of_statsmodels_for_the_hardest_effect(sd, tests):
    def least(size):
        effects = np.linspace(0, 0.01, 41)
        return min(power(effects, sd, size, 0.025 / tests) + power(0.01 - effects, sd, size, 0.025))

    known_spread = evidence(0.005, sd, 12, tests, freedom=1e6)
    (size,) = sizes.least_size(lambda n: known_spread.least_chance(n / 12) >= 0.8, np.array([12]))
    assert least(size) >= 0.79
    assert least(ROUND_SIZES[size > ROUND_SIZES][-1]) < 0.8


def test_the_chance_is_statsmodels_power_averaged_over_the_effects_left_open():
    # So many more patients that the first ones no longer count.
    effects = stats.norm.ppf((np.arange(4000) + 0.5) / 4000, 0.02, 0.1 / np.sqrt(10))
    near = effects[(effects > -0.02) & (effects < 0.03)]
    unclear = 1 - power(near, 0.1, 1000, 0.025 / 11) - power(0.01 - near, 0.1, 1000, 0.025)
    found = evidence(0.02, 0.1, 10, 11, freedom=1e6).chances(np.array([100.0])).unclear
    assert found == pytest.approx(np.nansum(unclear) / effects.size, rel=0.03)


@pytest.mark.parametrize("is_two_sided", [False, True])
@pytest.mark.parametrize(("estimate", "size"), [(0.02, 30), (-0.004, 60), (0.006, 300)])
def test_the_chances_are_those_of_drawn_patients(estimate, size, is_two_sided):
    random, runs, now, sd = np.random.default_rng(0), 4000, 12, 0.05
    first = estimate + sd * stats.zscore(np.arange(now), ddof=1)
    true_sd = sd * np.sqrt((now - 1) / random.chisquare(now - 1, (runs, 1)))
    true_mean = random.normal(estimate, true_sd / np.sqrt(now))
    more = random.normal(true_mean, true_sd, (runs, size - now))
    whole = np.hstack([np.tile(first, (runs, 1)), more])
    mean, se = whole.mean(axis=1), stats.sem(whole, axis=1)
    effect = np.abs(mean) if is_two_sided else mean
    is_established = stats.t.sf(effect / se, size - 1) <= 0.025 / 5
    is_small = effect + stats.t.ppf(0.975, size - 1) * se < 0.01
    own = evidence(estimate, sd, now, 5, is_two_sided=is_two_sided)
    found = own.chances(np.array([size / now]))
    assert found.unclear == pytest.approx(np.mean(~is_established & ~is_small), abs=0.025)
    assert found.yes == pytest.approx(np.mean(is_established & (mean >= 0.01)), abs=0.025)


def test_where_most_effects_are_small_the_chance_is_that_of_cohorts_with_a_like_estimate():
    random, se, growth = np.random.default_rng(0), 0.05, 400
    true = random.normal(0, 0.04, 400_000)
    first = random.normal(true, se)
    whole = (first + (growth - 1) * random.normal(true, se / np.sqrt(growth - 1))) / growth
    size = np.abs(whole[np.abs(first - 0.08) < 0.003])
    error = 1.96 * se / np.sqrt(growth)
    own = evidence(0.08, se * 10, 100, 20, freedom=1e6, is_two_sided=True)
    found = replace(own, typical=0.04).chances(np.array([growth])).unclear
    is_unclear = (size / error * 1.96 < stats.norm.isf(0.025 / 20)) & (size + error > 0.01)
    assert found == pytest.approx(is_unclear.mean(), abs=0.005)


@pytest.mark.parametrize("estimate", [0, 0.005, 0.01])
def test_an_estimate_on_a_threshold_gets_a_size_like_its_neighbours(estimate):
    below, at, above = (
        sizes.to_settle(evidence(estimate + step, 0.05, 12, 11))[0] for step in (-1e-4, 0, 1e-4)
    )
    assert 12 < at < 1000
    assert (below, above) == (pytest.approx(at, rel=0.25),) * 2


def test_an_absurd_size_is_none():
    assert np.isinf(sizes.to_settle(evidence(0.005, 0.9, 3000, 11))).all()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.floats(-2, 2), st.floats(0.02, 0.3), st.integers(5, 200), st.integers(1, 40))
def test_sizes_exceed_the_cohort_and_grow_with_the_tests(lead, sd, patients, tests):
    fewer, more = (
        np.ravel(sizes.to_settle(evidence(lead * sd / patients**0.5, sd, patients, count)))
        for count in (tests, 3 * tests)
    )
    assert patients < fewer[0] <= fewer[1]
    assert (fewer <= more).all()


@pytest.mark.parametrize("now", [5, 12, 40, 600])
def test_a_students_interval_is_halved_at_the_size_that_scipy_gives(now):
    def width(size):
        return np.diff(stats.t.interval(0.95, size - 1, 0.02, 0.1 / np.sqrt(size)))[0]

    mean, size = np.array([0.02]), np.array([now], float)
    sd = sizes.spread_behind("difference", mean, mean - width(now) / 2, mean + width(now) / 2, size)
    (found,), (low,), (high,) = sizes.to_halve("difference", mean, sd, size, of_sites=False)
    assert sd == pytest.approx(0.1)
    assert width(found) <= width(now) / 2 < width(ROUND_SIZES[found > ROUND_SIZES][-1])
    assert now < low <= found <= high


def test_the_bounded_interval_of_good_masks_needs_far_under_four_times_the_patients():
    # Without any spread, its lower end is Clopper and Pearson's for no failure.
    one, now = np.ones(1), np.array([20.0])
    assert sizes.width_at("bounded", one, 0 * one, now) == pytest.approx(1 - 0.025 ** (1 / 20))
    assert sizes.to_halve("bounded", one, 0 * one, now, of_sites=False)[0] == 45


@pytest.mark.parametrize("now", [12, 40, 160])
def test_the_size_from_the_moments_also_halves_a_sites_own_bounded_interval(now):
    def width(size):
        scores = stats.norm.ppf((np.arange(size) + 0.5) / size, 0.84, 0.04)
        return np.subtract(*gaffke_ends(scores[None])[::-1]).item()

    size = sizes.to_halve("bounded", *np.array([[0.84], [0.04], [now]]), of_sites=False)[0].item()
    assert 0.4 < width(int(size)) / width(now) < 0.52


@pytest.mark.parametrize("shape", ["usual", "bounded", "difference", "rise"])
def test_predicted_widths_are_those_of_resampled_skewed_scores(simulation, shape):
    random = np.random.default_rng(0)
    dice = random.beta(8, 2, (2, 600)) * (random.random((2, 600)) > 0.05)
    assert simulation["from_the_whole"](shape, dice, 200) == pytest.approx([1] * 3, abs=0.15)


def test_the_predicted_width_for_a_typical_site_is_that_of_resampled_sites(simulation):
    random = np.random.default_rng(0)
    by_site = [random.normal(mean, 0.08, 30) for mean in np.linspace(0.6, 0.8, 6)]
    assert simulation["of_sites"](by_site, 200) == pytest.approx([1] * 3, abs=0.15)


@pytest.mark.parametrize(
    ("sites", "runs"), [(1, 100), pytest.param(5, 400, marks=pytest.mark.slow)]
)
def test_cohorts_of_the_advised_size_get_a_clear_answer_about_as_often_as_said(
    simulation, sites, runs
):
    found = simulation["settled"](simulation["mixed"], sites, 12, runs)
    assert 0.8 < np.concatenate(list(found.values())).mean() < 0.95
    assert min(map(np.mean, found.values())) > 0.75


@pytest.mark.parametrize("test", ["wilcoxon_p", "sign_p"])
def test_two_models_are_told_apart_at_the_advised_size(simulation, test):
    random = np.random.default_rng(0)
    dice = random.normal(np.linspace(0.7, 0.8, 8)[:, None], 0.05, (8, 2000))
    assert 0.8 < np.mean(simulation["told_apart"](dice, simulation[test], 20, 120)) < 0.97


@pytest.mark.slow
def test_ladders_and_subgroups_are_settled_about_as_often_as_said(simulation):
    breaks, blind = simulation["ladders_settled"](1, 20, 300)
    levels = simulation["subgroups_settled"](simulation["planted"], 60, 300)
    # Four in five, less the noise of so few runs. A size that settles all is too large.
    assert all(0.76 < np.mean(each) < 0.99 for each in (breaks, blind, levels))
