import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, special

from segrely.core.image.boxes import Crop, bounding_box, dilate, erode, relative
from segrely.core.image.foreground import foreground_of
from segrely.core.image.probability_codes import (
    OF_PROBABILITIES,
    OF_SPREADS,
    as_fractions,
    as_log_odds,
)
from segrely.prep.corruptions.channel import per_value, round_intensities
from tests.helpers import blobs, volume

seeds = st.integers(0, 10_000)


@given(seeds, st.sampled_from([(6, 1), (18, 2), (26, 3)]), st.integers(1, 3))
def test_dilation_equals_scipys(seed, element, passes):
    mask = blobs(seed, share=0.01)
    structure = ndimage.generate_binary_structure(3, element[1])
    np.testing.assert_array_equal(
        dilate(mask, neighbours=element[0], passes=passes),
        ndimage.binary_dilation(mask, structure, passes),
    )
    np.testing.assert_array_equal(
        erode(~mask, passes=passes, flat_axis=None),
        ndimage.binary_erosion(~mask, iterations=passes),
    )


@given(seeds)
def test_brain_is_any_non_zero_channel_with_holes_filled(seed):
    first, second = -1.0 * blobs(seed, share=0.7), 1.0 * blobs(seed + 1, share=0.5)
    expected = ndimage.binary_fill_holes((first != 0) | (second != 0))
    np.testing.assert_array_equal(foreground_of([volume(first), volume(second)]), expected)


@given(seeds)
def test_bounding_box_equals_scipys(seed):
    first, second = blobs(seed, share=0.002), blobs(seed + 1, share=0.002)
    assert [bounding_box(first, second)] == ndimage.find_objects((first | second).astype(int))


@pytest.mark.parametrize("peak", [1e-3, 900.0, 58_000.0])
def test_rounded_intensities_keep_zero_and_only_zero(peak):
    values = np.array([0, 1e-9, -1e-9, 0.3, -0.71, 1]) * peak
    steps, slope = round_intensities(values)
    assert steps.dtype == np.int16
    np.testing.assert_array_equal(np.sign(steps), np.sign(values))
    np.testing.assert_allclose(steps * slope, values, atol=peak / 32000)


@given(seeds, st.sampled_from([OF_PROBABILITIES, OF_SPREADS]))
def test_stored_log_odds_keep_the_order_the_sign_and_the_value(seed, rounding):
    exact = np.sort(np.random.RandomState(seed).uniform(-1, 1, 999) ** 3 * 30)
    stored = as_log_odds(special.expit(exact), special.expit(-exact), rounding)
    assert (np.diff(stored.astype(int)) >= 0).all()
    assert np.array_equal(stored > 0, exact > 0)
    assert np.abs(stored / 1024 - exact).max() <= rounding[-1][1] / 2
    most = 0.004 if rounding == OF_PROBABILITIES else 0.008
    assert np.abs(as_fractions(stored) - special.expit(exact)).max() < most
    assert as_fractions(as_log_odds(np.zeros(1), np.ones(1), rounding)) == 0


corners = st.tuples(*[st.integers(-6, 9)] * 3)


@given(seeds, corners, corners, st.tuples(*[st.integers(1, 9)] * 3))
def test_a_crop_gives_any_box_as_its_whole_grid_would(seed, origin, start, shape):
    crop = Crop(blobs(seed, (5, 4, 6), 0.1) * 7, origin)
    whole = np.zeros((40, 40, 40), int)
    whole[relative(crop.box, (-10,) * 3)] = crop.values
    box = tuple(slice(at, at + length) for at, length in zip(start, shape, strict=True))
    for each in (crop, crop.trimmed()):
        np.testing.assert_array_equal(each.within(box), whole[relative(box, (-10,) * 3)])


@pytest.mark.parametrize("values", [[3, 5, 4], [-2, 0, 7], [0.5, 1.5, 2.5], [1, 2.25, 3]])
def test_a_table_of_values_gives_what_the_function_does(values):
    values = np.tile(np.array(values, float), 20)
    np.testing.assert_array_equal(per_value(np.cbrt, values), np.cbrt(values))
