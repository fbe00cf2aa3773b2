import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.multitest import multipletests

from segrely.metrics.statistics.intervals import central_interval, median_interval, resampled_means
from segrely.metrics.statistics.significance import holm, wilcoxon_p
from segrely.metrics.summaries.describe import error_parts


def mean_interval(values, patients):
    return central_interval(resampled_means([values], patients)[0])


def assert_is_scipys(interval, statistic, *samples):
    """Compare by rank, as a median's distribution has jumps. 0.005 is three standard errors."""
    draws = stats.bootstrap(
        samples, statistic, paired=True, n_resamples=50_000, method="percentile", rng=1
    ).bootstrap_distribution
    for end, share in zip(interval, (0.025, 0.975), strict=True):
        assert (
            np.mean(draws < end - 1e-12) - 0.005 <= share <= np.mean(draws <= end + 1e-12) + 0.005
        )


@pytest.mark.parametrize("size", [2, 6, 11, 13, 14, 50, 51, 271])
@pytest.mark.parametrize("decimals", [1, 9])
def test_wilcoxon_equals_scipy_with_zeros_dropped(size, decimals):
    differences = np.random.RandomState(size).normal(0.3, 1, size).round(decimals)
    expected = stats.wilcoxon(differences[differences != 0]).pvalue
    assert wilcoxon_p(np.append(differences, [0, 0])) == pytest.approx(expected, rel=1e-9)


def test_wilcoxon_by_hand():
    assert wilcoxon_p(np.arange(1.0, 7)) == 2 / 2**6
    assert wilcoxon_p(np.ones(6)) == 2 / 2**6
    assert wilcoxon_p(np.zeros(20)) == wilcoxon_p(np.array([0, 0.5])) == 1
    assert np.isnan(wilcoxon_p(np.array([])))


@settings(max_examples=10)
@given(st.lists(st.floats(0, 1), min_size=1, max_size=18))
def test_holm_equals_statsmodels_and_skips_undefined_tests(p_values):
    adjusted = holm(np.array([np.nan, *p_values]))
    with np.errstate(divide="ignore"):
        expected = multipletests(p_values, method="holm")[1]
    np.testing.assert_allclose(adjusted, [np.nan, *expected])
    families = np.array([[np.nan, *p_values], [*p_values[::-1], np.nan]])
    np.testing.assert_allclose(holm(families), [adjusted, adjusted[::-1]])


@pytest.mark.parametrize("size", [11, 60])
def test_intervals_equal_scipys_within_sampling_error(size):
    random = np.random.RandomState(size)
    values, patients = random.beta(8, 2, size), np.arange(size)
    assert_is_scipys(mean_interval(values, patients), np.mean, values)
    assert_is_scipys(median_interval(values, patients), np.median, values)


def test_a_standard_error_is_students_or_else_between_the_jackknife_and_equal_variances():
    values, patients = np.random.RandomState(0).normal(size=12), np.arange(12)
    assert np.linalg.norm(error_parts(values, patients)) == pytest.approx(stats.sem(values))
    patients = np.maximum(patients - 4, 0)
    without = np.array([values[patients != each].mean() for each in range(8)])
    jackknife = 7 / 8 * ((without - values.mean()) ** 2).sum()
    alike = np.var([values[:5].mean(), *values[5:]], ddof=1) * (25 + 7) / 12**2
    assert (error_parts(values, patients) ** 2).sum() == pytest.approx((jackknife + alike) / 2)


def test_patients_with_unequal_numbers_of_scans_are_resampled_whole():
    random = np.random.RandomState(0)
    scans = [random.normal(random.normal(), 0.3, 1 + number % 3) for number in range(30)]
    draws = [np.concatenate([scans[i] for i in random.randint(30, size=30)]) for _ in range(6000)]
    values, patients = np.concatenate(scans), np.repeat(range(30), list(map(len, scans)))
    for interval, statistic in ((mean_interval, np.mean), (median_interval, np.median)):
        expected = np.percentile(list(map(statistic, draws)), (2.5, 97.5))
        assert interval(values, patients) == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("interval", [mean_interval, median_interval])
def test_names_order_and_repeated_scans_do_not_move_an_interval(interval):
    values, patients = np.random.RandomState(0).uniform(size=9), np.arange(9)
    expected = interval(values, patients)
    assert interval(values[::-1], np.array(list("qwertyuio"))) == expected
    assert interval(np.tile(values, 2), np.tile(patients, 2)) == pytest.approx(expected)
    assert np.isnan(interval(values, np.zeros(9))).all()
