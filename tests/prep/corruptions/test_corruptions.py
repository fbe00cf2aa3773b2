import itertools
import zlib
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from segrely.core.image.foreground import cropped, foreground_of
from segrely.core.image.volume import Volume
from segrely.core.runtime.seeds import random_stream
from segrely.core.task.brats import BRATS
from segrely.prep.corruptions.camera import PHOTO_CORRUPTIONS
from segrely.prep.corruptions.corrupter import Corrupter
from segrely.prep.corruptions.kinds import CORRUPTIONS
from segrely.prep.phantoms import make_phantom
from segrely.schemas.conditions import CORRUPTION_KINDS, parse_condition
from segrely.schemas.study import PRESETS
from tests.helpers import corrupt, volume


@pytest.fixture(scope="module")
def scans():
    return make_phantom(3, 0, spacing_mm=3.0).scans


def apply(scans, name, seed=0, version=2):
    """Clean and corrupted voxels as float64, the brain, and the recorded strength."""
    foreground = foreground_of(scans)
    corrupted, strength = corrupt(scans, parse_condition(name), seed=seed, version=version)
    before, after = (np.array([s.values() for s in group], float) for group in (scans, corrupted))
    return before, after, foreground, strength


def flat(shape):
    return [volume(np.full(shape, 1000, np.int16))] * 4


@pytest.mark.parametrize("condition", PRESETS["standard"].conditions[1:], ids=lambda c: c.name)
def test_the_brain_changes_by_the_recorded_amount_and_nothing_else_does(scans, condition):
    before, after, foreground, strength = apply(scans, condition.name)
    assert not after[:, ~foreground].any()
    assert after[:, foreground].all()
    change = np.sqrt(((after - before)[:, foreground] ** 2).mean(axis=1)) / before[
        :, foreground
    ].std(axis=1)
    assert change.min() > 0.04
    assert strength.change == pytest.approx(change.mean(), abs=1e-4)


def test_clean_keeps_every_value(scans):
    before, after, _, _ = apply(scans, "clean")
    np.testing.assert_array_equal(before, after)


@pytest.mark.parametrize("level", [0.05, 0.1, 0.2])
def test_noise_has_its_strength_and_is_independent_per_channel(scans, level):
    before, after, foreground, _ = apply(scans, f"noise-{level}")
    z = (after - before)[:, foreground] / before[:, foreground].std(axis=1, keepdims=True) / level
    np.testing.assert_allclose(z.mean(axis=1), 0, atol=0.02)
    np.testing.assert_allclose(np.cov(z), np.eye(4), atol=0.03)


def test_noise_is_one_draw_in_ras_order_for_all_levels_and_cases(scans):
    draw = random_stream(0, "noise").standard_normal((4, *scans[0].grid.shape))[:, ::-1, ::-1]
    for case, level in ((scans, 0.05), (make_phantom(4, 1, spacing_mm=3.0).scans, 0.2)):
        before, after, foreground, _ = apply(case, f"noise-{level}")
        z = (
            (after - before)[:, foreground]
            / before[:, foreground].std(axis=1, keepdims=True)
            / level
        )
        np.testing.assert_allclose(z, draw[:, foreground], atol=0.005)


@pytest.mark.parametrize("level", [0.3, 0.5, 0.8])
@pytest.mark.parametrize("version", [1, 2])
def test_bias_is_a_cubic_with_mean_0_and_peak_1_in_the_ball(level, version):
    shape = (61, 71, 51)
    before, after, _, strength = apply(flat(shape), f"bias-{level}", version=version)
    field = (after / before - 1) / level
    assert (field == field[0]).all()
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij")
    ball = x**2 + y**2 + z**2 <= 1
    assert field[0][ball].mean() == pytest.approx(0, abs=0.003)
    assert np.abs(field[0][ball]).max() == pytest.approx(1, abs=0.02)
    assert np.abs(field).max() <= 1.001
    assert strength.bias_swing == pytest.approx(level * np.abs(field).max(), abs=1e-3)

    powers = [p for p in itertools.product(range(4), repeat=3) if sum(p) <= 3]
    terms = np.column_stack([((-x) ** i * (-y) ** j * z**k)[ball] for i, j, k in powers])
    fitted = np.linalg.lstsq(terms, field[0][ball])[0]
    key = zlib.crc32(np.full((4, *shape), 1000, "<f4").tobytes())
    seed = 0 if version == 1 else random_stream(0, f"case {key}").randint(2**31)
    drawn = random_stream(seed, "bias").standard_normal(20)
    np.testing.assert_allclose(fitted[1:] / fitted[1], drawn[1:] / drawn[1], atol=0.01)


def test_in_version_1_every_case_sees_the_same_bias_field(scans):
    before, after, foreground, strength = apply(scans, "bias-0.8", version=1)
    gain = apply(flat(foreground.shape), "bias-0.8", version=1)[1][0] / 1000
    np.testing.assert_allclose(after, before * gain, atol=0.15)
    assert strength.bias_swing == pytest.approx(np.abs(gain[foreground] - 1).max(), abs=1e-3)


@pytest.mark.parametrize("sigma", [0.5, 0.75, 1.0])
def test_blur_spreads_an_impulse_by_its_sigma(sigma):
    image = np.full((21, 21, 21), 1e-3, np.float32)
    image[10, 10, 10] = 1e6
    spread = apply([volume(image)] * 4, f"blur-{sigma}")[1][0]
    for axis in range(3):
        line = np.moveaxis(spread, axis, 0)[:, 10, 10]
        assert np.sqrt(0.5 / np.log(line[10] / line[11])) == pytest.approx(sigma, rel=1e-3)


def test_blur_equals_blurring_the_whole_grid_and_masking_again(scans):
    before, after, foreground, _ = apply(scans, "blur-1.0")
    expected = ndimage.gaussian_filter(before, (0, 1, 1, 1), mode="constant") * foreground
    np.testing.assert_allclose(after, expected, atol=0.05)


@pytest.mark.parametrize("gamma", [0.8, 1.25])
def test_gamma_has_its_exponent_between_the_brains_extremes(scans, gamma):
    shifted = [volume(np.where(s.stored, s.stored - 0.5 - s.stored.max() // 2, 0)) for s in scans]
    before, after, foreground, _ = apply(shifted, f"gamma-{gamma}")
    for clean, altered in zip(before[:, foreground], after[:, foreground], strict=True):
        assert clean.min() < 0
        x, y = ((values - clean.min()) / np.ptp(clean) for values in (clean, altered))
        assert (y.min(), y.max()) == pytest.approx((0, 1), abs=1e-4)
        middle = (x > 0.1) & (x < 0.9)
        np.testing.assert_allclose(np.log(y[middle]) / np.log(x[middle]), gamma, atol=1e-3)


@pytest.mark.parametrize("name", ["noise-0.1", "bias-0.5"])
def test_the_seed_changes_the_draw(scans, name):
    assert np.abs(apply(scans, name, seed=0)[1] - apply(scans, name, seed=1)[1]).max() > 10


def test_each_kind_has_a_function_and_each_function_a_kind():
    assert set(CORRUPTIONS) == {name for name, kind in CORRUPTION_KINDS.items() if kind.suits_scans}
    assert set(PHOTO_CORRUPTIONS) == {
        n for n, kind in CORRUPTION_KINDS.items() if kind.suits_photos
    }
    assert {*CORRUPTIONS, *PHOTO_CORRUPTIONS} == set(CORRUPTION_KINDS)


@pytest.mark.parametrize("name", ["clean", "gamma-0.8", "misalign-4.0", "missing-t2f"])
def test_the_crop_is_what_a_model_finds_in_the_files_even_if_the_brain_shrinks(scans, name):
    flair = scans[3].stored.copy()
    flair[:, 30, 25] = 500
    scans = (*scans[:3], Volume(flair, scans[3].grid))
    corrupter = Corrupter(scans, clean := cropped(scans), seed=0, version=2, task=BRATS)
    found, _ = corrupter.under(parse_condition(name))
    expected = cropped(corrupter.on_grid(parse_condition(name))[0])
    assert found.foreground.box == expected.foreground.box
    assert (found.foreground.box == clean.foreground.box) == (name != "missing-t2f")
    np.testing.assert_array_equal(found.foreground.values, expected.foreground.values)
    for ours, theirs in zip(found.channels, expected.channels, strict=True):
        np.testing.assert_array_equal(ours.values(), theirs.values())


@pytest.mark.parametrize("name", ["motion-4.0", "spike-1.0", "thick-7.0", "misalign-4.0"])
def test_the_last_digits_of_a_later_scans_voxel_size_change_nothing(scans, name):
    grid = replace(scans[1].grid, spacing_mm=(3.002, 3.002, 3.002))
    other = [scans[0], *(replace(scan, grid=grid) for scan in scans[1:])]
    np.testing.assert_array_equal(apply(other, name)[1], apply(scans, name)[1])


@pytest.mark.parametrize("name", ["bias-0.8", "rician-0.5", "blur-1.0", "motion-4.0", "thick-9.0"])
def test_z_scores_are_corrupted_as_the_scans_behind_them(name):
    scans = make_phantom(0, 0, spacing_mm=4.0).scans
    foreground = scans[0].stored != 0
    raw = [
        replace(s, stored=foreground * (s.values() - s.stored[foreground].min() + 0.01))
        for s in scans
    ]

    def z_scored(volumes):
        values = [each.values() for each in volumes]
        return [
            foreground * (each - each[foreground].mean()) / each[foreground].std()
            for each in values
        ]

    centred = [replace(s, stored=z) for s, z in zip(raw, z_scored(raw), strict=True)]
    # Their voxels differ, so only version 1 gives both the same pattern.
    (expected, strength), (found, own) = (
        corrupt(s, parse_condition(name), version=1) for s in (raw, centred)
    )
    assert own.change == pytest.approx(strength.change, rel=1e-3)
    assert np.abs(np.subtract(z_scored(found), z_scored(expected))).max() < 0.01
