"""The counts, against the masks and ranges that a calibration really gives."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, special

from segrely.core.image.boxes import Crop
from segrely.core.image.probability_codes import OF_PROBABILITIES, as_log_odds, map_crop
from segrely.core.task.task import Task
from segrely.metrics.disclosure.submission import curves_to_send
from segrely.metrics.recalibration import bounds
from segrely.metrics.recalibration.fitting import (
    default_guarantee,
    fit_region,
    pool_region,
    summed_curves,
    summed_log_losses,
)
from segrely.metrics.recalibration.losses import (
    count_by_distance,
    count_by_probability,
    patient_losses,
)
from segrely.metrics.recalibration.stress import for_all, trial, without_each
from segrely.schemas.results.calibration import (
    BOUNDS,
    COUNTS_SHAPE,
    MARGINS,
    STEPS,
    Fitted,
    RegionCalibration,
)
from segrely.schemas.results.submission import curves_of
from tests.helpers import blobs, region_of, volume

SHAPE, SEEDS = (18, 15, 12), st.integers(0, 999)
SPACINGS = st.sampled_from([(1.0, 1.0, 1.0), (0.5, 0.7, 3.0), (6.0, 6.0, 6.0)])
FORMS = {
    "float32": lambda p: p.astype(np.float32),
    "uint16": lambda p: np.rint(p * 65535).astype(np.uint16),
    "int16": lambda p: as_log_odds(p, 1 - p, OF_PROBABILITIES),
}


def calibrated(margin=None, volume=None, dice=None):
    values = (2.0, margin, margin, volume, dice)
    return RegionCalibration(*(Fitted(20, 1, value) for value in values), None)


def sample(seed, shift=0.0):
    """A reference, and log-odds that are three times too sure of it."""
    random = np.random.RandomState(seed)
    field, noise = (ndimage.gaussian_filter(random.standard_normal(SHAPE), 1.5) for _ in range(2))
    z = 3 * field / field.std() - 3
    true = random.uniform(size=SHAPE) < special.expit(z)
    return true, 3 * z + random.normal(shift) + noise


def losses_of(counts, unit, voxel_mm3=1.0, patients=None):
    patients = np.arange(len(counts)) if patients is None else np.array(patients)
    return patient_losses(np.array(counts), np.full(len(counts), voxel_mm3), patients, unit)


def assert_losses_are_those_of_the_masks(losses, step, true, mask, inner, outer):
    assert not (inner > mask).any()
    assert not (mask > outer).any()
    assert losses.outer[0, step] == pytest.approx((true & ~outer).sum() / true.sum())
    assert losses.inner[0, step] == pytest.approx((inner & ~true).sum() / mask.sum())


@given(SEEDS, st.integers(0, 135), st.sampled_from(list(FORMS)))
def test_counts_by_probability_give_the_losses_of_the_masks(seed, step, form):
    (true, z), margin, grid = sample(seed), MARGINS["log_odds"][step], volume(blobs(0)).grid
    z[:2] = -np.inf
    # A mask need not be the probability's upper half.
    mask = (z > 0) ^ blobs(seed, share=0.02)
    probability = map_crop(FORMS[form](special.expit(z))[2:], (2, 0, 0))
    counts = count_by_probability(region_of(true), region_of(mask), probability)
    losses = losses_of([counts], "log_odds")
    inner, outer = (
        each.on_grid(SHAPE)
        for each in bounds.inner_and_outer(Crop(mask), probability, grid, calibrated(margin))
    )
    assert_losses_are_those_of_the_masks(losses, step, true, mask, inner, outer)
    assert losses.outer_size[0, step] == pytest.approx(outer.sum() / mask.sum())
    assert losses.inner_size[0, step] == pytest.approx(inner.sum() / mask.sum())
    assert counts.sum() == true.size
    assert counts[1:].sum() == ndimage.binary_dilation(mask, iterations=2).sum()
    if form == "int16":
        assert np.array_equal(outer, mask | (z > -margin))
        assert np.array_equal(inner, mask & (z > margin))
    p, dice = special.expit(z), 2 * (true & mask).sum() / (true.sum() + mask.sum())
    expected = 2 * p[mask].sum() / (p.sum() + mask.sum())
    assert losses.expected_dice[0] == pytest.approx(expected, abs=1e-3)
    # At its own scores, a case lies just within its ranges.
    fitted = calibrated(margin, losses.volume[0], losses.dice[0])
    ranges = bounds.region_ranges(Crop(mask), probability, 1.0, fitted)
    assert 0 <= dice - ranges.dice_floor < 2e-4
    gaps = true.sum() / 1000 - ranges.volume_low_ml, ranges.volume_high_ml - true.sum() / 1000
    assert 0 <= min(gaps) < 2e-4


@given(SEEDS, st.integers(0, 30), SPACINGS)
def test_counts_by_distance_give_the_losses_of_the_masks(seed, step, spacing):
    true, mask = blobs(seed), blobs(seed + 1, share=[0.02, 0.6][seed % 2])
    counts = count_by_distance(region_of(true, spacing), region_of(mask, spacing))
    grid, fitted = volume(mask, spacing).grid, calibrated(step / 2)
    inner, outer = (
        e.on_grid(SHAPE) for e in bounds.inner_and_outer(Crop(mask), None, grid, fitted)
    )
    assert_losses_are_those_of_the_masks(losses_of([counts], "mm"), step, true, mask, inner, outer)
    distances = ndimage.distance_transform_edt(~mask, spacing)
    assert np.array_equal(outer, distances <= step / 2 + 1e-9)


def test_empty_regions_missing_predictions_and_repeat_scans_count_as_they_should():
    full, half, none = (region_of(np.arange(64).reshape(4, 4, 4) < n) for n in (32, 16, 0))
    pairs = [(full, none), (none, full), (none, none), (full, half), (full, full)]
    counts = [count_by_distance(*pair) for pair in pairs] + [np.zeros(COUNTS_SHAPE, int)]
    losses, nan = losses_of(counts, "mm", 1000.0, [0, 1, 2, 3, 3, 4]), np.nan
    assert losses.outer[:, 0] == pytest.approx([1, nan, nan, 0.25, 1], nan_ok=True)
    assert losses.outer[:, -1] == pytest.approx([1, nan, nan, 0, 1], nan_ok=True)
    assert losses.inner[:, 0] == pytest.approx([nan, 1, nan, 0, 1], nan_ok=True)
    assert losses.volume == pytest.approx([*np.log([33, 33, nan, 33 / 17]), np.inf], nan_ok=True)
    assert losses.dice == pytest.approx([nan, 1, nan, 1 / 3, np.inf], nan_ok=True)
    fitted = fit_region(losses, "mm", 0.1)
    assert (fitted.unbounded, fitted.temperature.value) == (list(BOUNDS), None)
    inner, outer = bounds.inner_and_outer(half.mask, None, volume(np.ones((4, 4, 4))).grid, fitted)
    assert (inner.values.sum(), outer.values.sum()) == (0, 64)
    assert bounds.region_ranges(half.mask, None, 1000.0, fitted) == (16, 0, np.inf, 0)


@pytest.fixture(scope="module")
def cohort_losses():
    counts = [
        count_by_probability(region_of(true), region_of(z > 0), Crop(special.expit(z)))
        for true, z in map(sample, range(200))
    ]
    return losses_of(counts, "log_odds", 100.0)


@pytest.mark.parametrize("patients", [20, 80])
def test_new_patients_are_covered_as_promised_and_not_much_more(cohort_losses, patients):
    random, rows = np.random.RandomState(0), []
    for _ in range(150):
        labelled, new = map(cohort_losses.of, np.split(random.permutation(200), [patients]))
        choices = for_all(fit_region(labelled, "log_odds", 0.1), "log_odds", 200 - patients)
        rows.append(trial(new, choices, "log_odds"))
    for name in BOUNDS:
        coverage = np.array([row[f"{name}_coverage"] for row in rows])
        error = 3 * coverage.std() / np.sqrt(len(rows))
        assert 0.9 - error <= coverage.mean() <= 0.9 + 1 / (patients + 1) + 0.005 + error, name
    assert np.mean([r["ece_after"] for r in rows]) < np.mean([r["ece_before"] for r in rows]) / 4


def test_a_patient_who_is_left_out_gets_the_calibration_of_the_others(cohort_losses):
    losses = cohort_losses.of(np.arange(25))
    choices = without_each(losses, 0.1)
    for patient in range(25):
        fitted = fit_region(losses.of(np.arange(25) != patient), "log_odds", 0.1)
        for name, expected in vars(for_all(fitted, "log_odds", 1)).items():
            assert getattr(choices, name)[patient] == pytest.approx(expected[0], abs=1e-6)
    assert choices.outer.max() < STEPS


def test_coarse_curves_give_the_temperature_and_never_a_narrower_bound(cohort_losses):
    def sent(patients):
        table = curves_to_send({"a, b": cohort_losses.of(patients)}, "log_odds", 5)
        return curves_of(table, ["a, b"])["a, b"]

    exact = fit_region(cohort_losses, "log_odds", 0.1)
    sites = [sent(each) for each in np.split(np.arange(200), 10)]
    assert sent(np.arange(4)) == {}
    unrounded = pool_region([summed_curves(cohort_losses, "log_odds")], "log_odds", 0.1, "mixture")
    assert unrounded.temperature.value == pytest.approx(exact.temperature.value, rel=0.001)
    for pooled in (
        pool_region([sent(np.arange(200))], "log_odds", 0.1, "mixture"),
        pool_region([*sites, {}], "log_odds", 0.1, "mixture"),
        pool_region(sites, "log_odds", 0.1, "new_site"),
    ):
        assert pooled.temperature.value == pytest.approx(exact.temperature.value, rel=0.01)
        assert all(getattr(pooled, n).value >= getattr(exact, n).value for n in BOUNDS)
    assert pool_region(sites[:8], "log_odds", 0.1, "new_site").unbounded == list(BOUNDS)


def test_the_coarse_curves_of_two_small_sites_cost_next_to_no_log_loss(cohort_losses):
    for patients in np.split(np.arange(200), 10):
        tables = (
            curves_to_send({"a": cohort_losses.of(own)}, "log_odds", 10)
            for own in np.split(patients, 2)
        )
        pooled = pool_region([curves_of(t, "a")["a"] for t in tables], "log_odds", 0.1, "mixture")
        exact = fit_region(losses := cohort_losses.of(patients), "log_odds", 0.1)
        temperatures = np.array([pooled.temperature.value, exact.temperature.value])
        found, least = summed_log_losses(losses.band.sum(axis=0), temperatures)
        assert found <= 1.002 * least


def test_the_default_guarantee_is_the_new_sites_where_that_leaves_room():
    counts = [(8, 40), (9, 54), (9, 144), (18, 900), (19, 900)]
    chosen = [default_guarantee(sites, patients, 0.1) == "new_site" for sites, patients in counts]
    assert chosen == [False, True, False, False, True]


TASKS = st.lists(st.frozensets(st.integers(1, 4), min_size=1), min_size=1, max_size=5).map(
    lambda sets: Task(
        (), dict.fromkeys(range(1, 5), ""), {str(n): (*own,) for n, own in enumerate(sets)}
    )
)


@given(TASKS, SEEDS)
def test_in_a_label_map_an_outer_mask_only_grows_and_an_inner_one_only_shrinks(task, seed):
    random = np.random.RandomState(seed)
    labels = random.randint(0, 5, (6, 5, 4)).astype(np.uint8)
    masks = {region: task.mask(labels, region) for region in task.regions}
    outer = {r: mask | (random.uniform(size=mask.shape) < 0.2) for r, mask in masks.items()}
    inner = {r: mask & (random.uniform(size=mask.shape) < 0.8) for r, mask in masks.items()}

    def painted(paint, own):
        crops = {region: Crop(mask).trimmed() for region, mask in own.items()}
        return paint(crops, Crop(labels), task).on_grid(labels.shape)

    around, within = painted(bounds.outer_labels, outer), painted(bounds.inner_labels, inner)
    for region, own in task.region_labels.items():
        assert (np.isin(around, [*own, 5]) >= outer[region]).all()
        assert (np.isin(within, own) <= inner[region]).all()
    anywhere = np.any([*masks.values()], axis=0)
    assert np.array_equal(around > 0, np.any([*outer.values()], axis=0))
    assert np.array_equal(painted(bounds.inner_labels, masks), labels * anywhere)


def test_nested_regions_are_united_and_intersected_and_disjoint_ones_share_a_label():
    nested = Task((), dict.fromkeys((1, 2, 3), ""), {"a": (1, 2, 3), "b": (1, 3), "c": (3,)})
    bits = np.arange(8).reshape(8, 1, 1)
    masks = {name: Crop(bits & bit > 0) for name, bit in zip("abc", (1, 2, 4), strict=True)}
    nothing = Crop(np.zeros((1, 1, 1), np.uint8))
    for task, outer, inner in (
        (nested, [0, 2, 1, 1, 3, 3, 3, 3], [0, 2, 0, 1, 0, 2, 0, 3]),
        (replace(nested, region_labels={"a": (1,), "b": (2,), "c": (3,)}), [0, 1, 2, 4, 3, 4], [0]),
    ):
        found = (
            bounds.outer_labels(masks, nothing, task),
            bounds.inner_labels(masks, nothing, task),
        )
        assert found[0].values.ravel().tolist()[: len(outer)] == outer
        assert found[1].values.ravel().tolist()[: len(inner)] == inner
    maps = dict(zip("abc", np.array([[0.9, 0.1], [0.2, 0.3], [0.5, 0.1]]), strict=True))
    raised = [values.tolist() for _, values in bounds.nested_maps(maps.get, nested)]
    assert raised == [[0.9, 0.3], [0.5, 0.3], [0.5, 0.1]]
