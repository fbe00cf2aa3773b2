"""Regions that most patients lack: who counts for a volume's range, and how often it holds."""

from dataclasses import replace

import numpy as np
import pytest

from segrely.metrics.recalibration import bounds
from segrely.metrics.recalibration.fitting import (
    fit_region,
    pool_region,
    summed_curves,
    without_absent_patients,
)
from segrely.metrics.recalibration.losses import patient_losses
from segrely.metrics.recalibration.stress import without_each
from segrely.schemas.results.calibration import COUNTS_SHAPE, FAR, MIDDLE, PREDICTED
from segrely.schemas.results.submission import Curve
from tests.helpers import region_of

# A voxel has 0.01 mL.
VOXEL_MM3 = 10.0
ABSENT, INVENTED_SPECK, MISSED_SPECK = (0, 0), (0, 1), (1, 0)


def losses_of(sizes, unit="mm"):
    """`sizes` are each patient's true and predicted voxels, the fewer within the more."""
    true, predicted = np.array(sizes).T
    counts, both = np.zeros((len(true), *COUNTS_SHAPE), int), np.minimum(true, predicted)
    counts[:, FAR, 0, 0] = 10**6
    counts[:, PREDICTED, 1, MIDDLE + 9] = both
    counts[:, PREDICTED, 0, MIDDLE] = predicted - both
    counts[:, FAR, 1, MIDDLE - 1] = true - both
    return patient_losses(counts, np.full(len(true), VOXEL_MM3), np.arange(len(true)), unit)


def present(random, count):
    true = random.uniform(500, 2000, count)
    return list(np.int64([true, true * random.lognormal(-0.3, 0.3, count)]).T)


def test_patients_in_whom_both_masks_are_empty_change_no_bound():
    having = [*present(np.random.RandomState(0), 18), (900, 0), (0, 400)]
    alone, among_many = (fit_region(losses_of(having + [ABSENT] * n), "mm", 0.1) for n in (0, 300))
    assert among_many == alone
    scores = sorted(abs(np.log((true + 100) / (predicted + 100))) for true, predicted in having)
    assert (alone.volume.patients, alone.volume.value) == (20, pytest.approx(scores[18]))


def test_too_few_with_the_region_give_no_bound_and_no_temperature():
    losses = losses_of(present(np.random.RandomState(0), 8) + [ABSENT] * 90, "log_odds")
    pooled = pool_region([summed_curves(losses, "log_odds")], "log_odds", 0.1, "mixture")
    for fitted in (fit_region(losses, "log_odds", 0.1), pooled):
        assert fitted.unbounded == ["outer", "inner", "volume", "dice"]
        assert (fitted.volume.patients, fitted.temperature.value) == (8, None)


@pytest.mark.parametrize("others", [ABSENT, INVENTED_SPECK, MISSED_SPECK])
def test_the_range_holds_for_those_with_the_region_whatever_the_others_have(others):
    random = np.random.RandomState(1)
    new, coverage = losses_of(present(random, 2000)).volume, []
    for _ in range(200):
        fitted = fit_region(losses_of(present(random, 19) + [others] * 180), "mm", 0.1)
        coverage.append((new <= fitted.volume.value).mean())
    assert np.mean(coverage) == pytest.approx(0.9, abs=0.02)


def test_curves_of_sites_give_no_narrower_range_than_their_patients_do():
    random = np.random.RandomState(2)
    sites = [present(random, 20) for _ in range(3)]
    exact = fit_region(losses_of([each for site in sites for each in site]), "mm", 0.1).volume

    def curves(others):
        return [summed_curves(losses_of(site + [others] * 200), "mm") for site in sites]

    pooled = pool_region(curves(ABSENT), "mm", 0.1, "mixture").volume
    assert (pooled.patients, exact.value <= pooled.value <= 1) == (60, True)
    assert pool_region(curves(INVENTED_SPECK), "mm", 0.1, "mixture").volume.value is None
    earlier = [own | {"volume": Curve(220, own["volume"].sums)} for own in curves(ABSENT)]
    mended = [without_absent_patients(own) for own in earlier]
    assert pool_region(mended, "mm", 0.1, "mixture").volume == pooled
    assert without_absent_patients({"volume": earlier[0]["volume"]}) == {}


@pytest.mark.parametrize("count", [1, 5, 9, 22])
def test_the_stress_test_tries_each_patient_with_the_fit_of_the_others(count):
    sizes = present(np.random.RandomState(3), count) + [ABSENT, MISSED_SPECK, MISSED_SPECK] * 20
    losses = losses_of(sizes, "log_odds")
    choices = without_each(losses, 0.1)
    for patient in range(count + 3):
        fitted = fit_region(losses.of(np.arange(len(sizes)) != patient), "log_odds", 0.1)
        assert choices.volume[patient] == fitted.volume.value
        assert choices.temperature[patient] == pytest.approx(
            fitted.temperature.value or 1, abs=1e-5
        )


def test_a_region_that_is_not_predicted_has_no_upper_bound():
    fitted = fit_region(losses_of(present(np.random.RandomState(0), 20)), "mm", 0.1)
    fitted = replace(fitted, volume=replace(fitted.volume, value=np.log(2)))
    empty, full = (region_of(np.full((2, 2, 2), value)).mask for value in (False, True))
    assert bounds.region_ranges(empty, None, 1000.0, fitted) == (0, 0, np.inf, 0)
    assert bounds.region_ranges(full, None, 1000.0, fitted)[:3] == pytest.approx((8, 3.5, 17), 1e-3)
