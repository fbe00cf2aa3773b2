"""Each method against scikit-learn or MAPIE."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mapie.regression import SplitConformalRegressor
from mapie.risk_control import SemanticSegmentationController
from scipy import special, stats
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from segrely.metrics.decisions import warning
from segrely.metrics.recalibration import fitting, stress
from segrely.metrics.recalibration.fitting import fit_temperatures, pool_region
from segrely.metrics.recalibration.stress import band_scores
from segrely.schemas.results.calibration import LEVEL_LOG_ODDS, LEVELS
from segrely.schemas.results.submission import GRIDS, Curve

THRESHOLDS = np.arange(0, 1, 0.01)
TUMOURS = (np.outer(np.arange(1, 21), np.arange(1, 11)) % 97 + 0.5) / 100


def logistic_temperature(z, y, weights):
    model = LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-12)
    return 1 / model.fit(np.reshape(z, (-1, 1)), y, weights).coef_.item()


def mapie_threshold(probabilities, alpha, thresholds=THRESHOLDS):
    """Every voxel is tumour. MAPIE keeps those above its threshold."""
    images = probabilities[:, None, None]
    controller = SemanticSegmentationController(
        lambda x: x, risk="recall", method="crc", target_level=1 - alpha, predict_params=thresholds
    )
    return controller.calibrate(images, np.ones_like(images, int)).best_predict_param.item()


def missed(probabilities, thresholds):
    return (probabilities[..., None] <= thresholds).mean(axis=1)


def test_the_temperature_is_that_of_a_logistic_regression():
    z, y = np.array([-6, -4, -2, -1, 1, 2, 4, 6.0]), np.array([0, 0, 1, 0, 1, 0, 1, 1])
    weights = np.array([1 / 3] * 3 + [1 / 5] * 5)
    histogram = np.pad([weights * (1 - y), weights * y], [(0, 0), (1, 0)])
    found = fit_temperatures(histogram, np.append(-np.inf, z))
    assert found == pytest.approx(2.40558, abs=1e-5)
    assert found == pytest.approx(logistic_temperature(z, y, weights), rel=1e-6)


@pytest.mark.parametrize("true_temperature", [0.3, 1, 4])
def test_temperature_ece_and_log_loss_are_those_of_the_voxels(true_temperature):
    random = np.random.RandomState(0)
    levels = random.randint(40, LEVELS - 40, (3, 4000))
    z = LEVEL_LOG_ODDS[levels]
    y = random.uniform(size=z.shape) < special.expit(z / true_temperature)
    histograms = np.zeros((3, 2, LEVELS))
    np.add.at(histograms, (np.arange(3)[:, None], y.astype(int), levels), 1 / 4000)
    found = float(fit_temperatures(histograms.sum(axis=0)))
    assert found == pytest.approx(logistic_temperature(z, y.ravel(), None), rel=1e-6)
    assert found == pytest.approx(true_temperature, rel=0.1)

    def ece(p, true):
        confidence, right = np.maximum(p, 1 - p), (p >= 0.5) == true
        return np.abs(np.histogram(confidence, 15, (0, 1), weights=confidence - right)[0]).sum()

    p = special.expit(z / 2)
    assert band_scores(histograms, np.full(3, 2.0)) == pytest.approx(
        {
            "ece": ece(p, y) / p.size,
            "patient_ece": sum(map(ece, p, y)) / p.size,
            "log_loss": log_loss(y.ravel(), p.ravel()),
        }
    )


def test_the_temperature_stays_within_its_bounds():
    right = np.stack([LEVEL_LOG_ODDS < 0, LEVEL_LOG_ODDS > 0]).astype(float)
    found = fit_temperatures(np.stack([right, right[::-1], 0 * right]))
    assert found == pytest.approx([0.05, 20, 1])


@pytest.mark.parametrize(
    ("scores", "alpha", "expected"),
    [
        (np.arange(1.0, 21), 0.1, 19),
        (np.arange(1.0, 20), 0.1, 18),
        (np.arange(1.0, 101) ** 2, 0.05, 96**2),
        (np.arange(1.0, 31) // 4, 0.2, 6),
    ],
)
def test_the_quantile_is_that_of_mapie(scores, alpha, expected):
    zero = DummyRegressor(strategy="constant", constant=0).fit([[0]], [0])
    oracle = SplitConformalRegressor(zero, confidence_level=1 - alpha)
    oracle.conformalize(np.zeros((len(scores), 1)), scores)
    assert warning.quantile(scores, alpha) == oracle.predict_interval([[0]])[1].max() == expected


def test_nine_patients_are_the_fewest_and_a_rank_is_exact():
    assert [warning.quantile(range(n), 0.1) for n in (0, 8, 9)] == [math.inf, math.inf, 8]
    # In floats, 10 × (1 − 0.7) is above 3.
    assert warning.rank_of(9, 0.7) == 3
    unlucky = [fitting.unlucky_coverage(n, 0.1) for n in (20, 100)]
    assert unlucky == pytest.approx(stats.beta.ppf(0.05, [19, 91], [2, 10]))
    assert np.round(unlucky, 2).tolist() == [0.78, 0.85]


@pytest.mark.parametrize(("alpha", "expected"), [(0.1, 0.04), (0.2, 0.10)])
def test_risk_control_is_that_of_mapie(alpha, expected):
    step = fitting.controlling_step(missed(TUMOURS, THRESHOLDS[::-1]).sum(axis=0), 20, alpha)
    assert THRESHOLDS[::-1][step] == mapie_threshold(TUMOURS, alpha) == pytest.approx(expected)


@pytest.mark.parametrize("guarantee", ["mixture", "new_site"])
def test_a_federation_is_mapie_on_the_joined_cases_or_on_the_sites(guarantee):
    """A site is one large case, or else each further site adds a case that is wholly missed."""
    margins = np.array(GRIDS["log_odds"]["outer"])
    thresholds, random = special.expit(-margins), np.random.RandomState(1)
    sites = special.expit(random.normal(random.normal(1, 1, (24, 1, 1)), 2, (24, 30, 10)))
    curves = [{"outer": Curve(30, missed(site, thresholds).sum(axis=0))} for site in sites]
    found = pool_region(curves, "log_odds", 0.1, guarantee).outer
    joined = np.vstack([*sites, np.zeros((23, 10))])
    cases = joined if guarantee == "mixture" else sites.reshape(24, -1)
    assert (found.patients, found.sites) == (720, 24)
    assert 0 < found.value < margins[-1]
    assert special.expit(-found.value) == mapie_threshold(cases, 0.1, thresholds[::-1])


@given(
    st.lists(st.sampled_from([0, 1, 2, 2.5, 7, math.inf, math.nan]), min_size=1, max_size=30),
    st.sampled_from([0.05, 0.1, 0.25, 0.5]),
)
def test_leaving_each_out_at_once_equals_doing_so_in_turn(scores, alpha):
    scores, grid = np.array(scores, float), np.arange(8.0)
    others = [np.delete(scores, place) for place in range(len(scores))]
    expected = [warning.quantile(each[~np.isnan(each)], alpha) for each in others]
    assert stress.quantiles_without_each(scores, alpha).tolist() == expected
    # A quantile is risk control with the loss that the score is higher.
    losses = np.where(np.isnan(scores)[:, None], np.nan, scores[:, None] > grid)
    steps = stress.controlling_steps_without_each(losses, alpha)
    assert steps.tolist() == grid.searchsorted(expected).tolist()
