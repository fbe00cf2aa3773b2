"""Scores of 2-D images, against surface-distance and scipy on 2-D arrays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from segrely.core.image.boxes import Crop
from segrely.core.image.foreground import foreground_of
from segrely.core.image.volume import ShearedSpacing
from segrely.core.task.descriptions import task_of
from segrely.metrics.decisions.strata import BOUNDARY, THIN, Strata
from segrely.metrics.recalibration import bounds, losses
from segrely.metrics.scores.qu_brats import qu_brats
from segrely.metrics.scores.reliability import RelevantVoxels, reliability
from segrely.metrics.scores.segmentation import segmentation_scores
from segrely.schemas.results.calibration import LEVELS, PREDICTED
from tests.helpers import blobs, region_of, volume
from tests.metrics.scores.test_segmentation import assert_holds, peer_scores

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:surface_distance")

TASK = task_of({"channels": ["T2"], "labels": {"spot": 1}}, "test")
seeds, axes = st.integers(0, 10_000), st.sampled_from([0, 1, 2])
spacings = st.tuples(*[st.sampled_from([0.3, 0.5, 0.86, 1.0, 3.0])] * 2)
ALL_EIGHT = np.ones((3, 3))


def as_slice(plane, axis):
    return np.asfortranarray(np.expand_dims(plane, axis))


def thickened(spacing, axis):
    return (*spacing[:axis], 0.2, *spacing[axis:])


def scores_of(first, second, spacing, axis, **options):
    masks = (as_slice(each * 3, axis) for each in (first, second))
    return segmentation_scores(*masks, spacing_mm=thickened(spacing, axis), **options)


def border_distances(first, second, spacing):
    borders = [mask & ~ndimage.binary_erosion(mask) for mask in (first, second)]
    return [ndimage.distance_transform_edt(~b, spacing)[a] for a, b in (borders, borders[::-1])]


def discs(*radii):
    return [np.hypot(*np.indices((160, 150)) - 75) <= radius for radius in radii]


@given(seeds, spacings, axes, st.sampled_from([(9, 7), (40, 31), (150, 170)]), st.booleans())
def test_contours_agree_with_surface_distance(seed, spacing, axis, shape, is_speckled):
    first, second = blobs(seed, shape, 0.3), blobs(seed + 1, shape, 0.03)
    first[0, :4] = first[-3:, -1] = True
    second[len(second) // 2 :] = False
    second[1, 1] = True
    second |= is_speckled & (np.random.RandomState(seed).rand(*shape) < 0.2)
    expected = {"ET": peer_scores(first, second, spacing)}
    assert_holds(scores_of(first, second, spacing, axis), expected)
    assert_holds(segmentation_scores(first * 3, second * 3, spacing_mm=spacing), expected)


def test_discs_five_pixels_apart_share_no_contour():
    scores = scores_of(*discs(60, 55), (1, 1), 2)["ET"]
    assert (scores["nsd_1"], round(scores["hd95"], 1)) == (0, 5.1)


def test_a_crop_of_one_slice_of_a_volume_keeps_its_faces():
    masks = [as_slice(each, 2) for each in discs(20, 15)]
    options = {"spacing_mm": (1, 1, 1), "image_shape": (160, 150, 2)}
    scores = segmentation_scores(*(each * 3 for each in masks), **options)
    assert_holds(scores, {"ET": peer_scores(*masks, (1, 1, 1))})


def test_a_sheared_contour_has_its_own_lengths():
    steps = np.array([[1, 0.5, 0], [0, 1, 0], [0, 0, 1]])
    contour = region_of(np.ones((5, 3, 1), bool), ShearedSpacing.of((1, 1, 1), steps)).elements
    corners = np.hypot(1.5, 1) + np.hypot(0.5, 1)
    assert contour.weights.sum() == pytest.approx(2 * 4 + 2 * 2 * np.hypot(0.5, 1) + corners)


@given(seeds, spacings, axes)
def test_borders_of_pixels_lie_in_the_plane(seed, spacing, axis):
    first, second = blobs(seed, (40, 31), 0.6), blobs(seed + 1, (40, 31), 0.6)
    both = np.concatenate(border_distances(first, second, spacing))
    expected = {"hd95": np.percentile(both, 95), "nsd_1": np.mean(both <= 1)}
    assert_holds(scores_of(first, second, spacing, axis, convention="paper"), {"ET": expected})
    nsd = np.mean([np.mean(each == 0) for each in border_distances(first, second, (1, 1))])
    assert_holds(
        scores_of(first, second, spacing, axis, convention="leaderboard"), {"ET": {"nsd": nsd}}
    )


@pytest.mark.parametrize("axis", range(3))
def test_matched_lesions_join_along_sides_and_take_the_planes_spacing_reversed(axis):
    reference = np.zeros((20, 20), bool)
    reference[2:10, 2:10] = reference[10, 10] = True
    prediction = np.zeros_like(reference)
    prediction[3:11, 2:10] = True
    square = np.roll(prediction, -1, 0)
    distances = border_distances(square, prediction, (2, 0.5))
    expected = {"tp": 1, "fn": 1, "lesion_hd95": 2}
    expected["lesion_nsd"] = np.mean([np.mean(each <= 0.5) for each in distances])
    scores = scores_of(reference, prediction, (0.5, 2), axis, convention="leaderboard")
    assert_holds(scores, {"ET": expected})


@given(seeds, axes)
def test_lesions_by_dilation_agree_with_a_plain_reading_of_the_rule(seed, axis):
    reference, prediction, spacing = blobs(seed, (60, 50), 0.04), blobs(seed + 1, (60, 50)), (6, 7)
    zones, count = ndimage.label(ndimage.binary_dilation(reference, ALL_EIGHT, 3), ALL_EIGHT)
    parts, false = ndimage.label(prediction, ALL_EIGHT)
    false, hd95 = set(range(1, false + 1)), []
    for zone in range(1, count + 1):
        lesion, touching = reference & (zones == zone), list(set(parts[zones == zone]) - {0})
        false -= set(touching)
        if lesion.sum() * 6 * 7 * 0.2 > 50:
            matched = np.isin(parts, touching)
            hd95.append(peer_scores(lesion, matched, spacing)["hd95"] if touching else 374)
    expected = {"fp": len(false), "lesion_hd95": np.mean(hd95 + [374] * len(false))}
    assert_holds(scores_of(reference, prediction, spacing, axis), {"ET": expected})


@pytest.mark.parametrize("axis", range(3))
def test_the_penalty_is_the_diagonal_of_the_plane(axis):
    mask, options = np.ones((6, 4), np.uint8), {"task": TASK, "convention": "plain"}
    for labels, spacing in ((mask, (0.5, 1)), (as_slice(mask, axis), thickened((0.5, 1), axis))):
        assert (
            segmentation_scores(labels, 0 * labels, spacing_mm=spacing, **options)["spot"]["hd95"]
            == 5
        )


@given(seeds, axes)
def test_masks_that_are_grown_shrunk_or_filled_equal_scipys(seed, axis):
    true, other = blobs(seed, (30, 25), 0.6), blobs(seed + 1, (30, 25), 0.05)
    reference = region_of(as_slice(true, axis))
    whole = Crop(as_slice(true, axis)).box

    def plane(crop):
        return crop.within(whole).squeeze(axis)

    relevant = RelevantVoxels(reference, Crop(as_slice(other * 1.0, axis)), {})
    expected = ndimage.binary_dilation(true | other, iterations=2)
    assert np.array_equal(plane(Crop.at(relevant.box, relevant.mask)), expected)
    thin = true > ndimage.binary_opening(true)
    edge = ndimage.binary_dilation(true, iterations=2) > ndimage.binary_erosion(true, iterations=2)
    marks = plane(Strata(reference.mask, None, reference.flat_axis).marks)
    assert np.array_equal(marks, np.maximum(thin * THIN, edge * BOUNDARY))
    filled = foreground_of([volume(as_slice(true * 7, axis))]).squeeze(axis)
    assert np.array_equal(filled, ndimage.binary_fill_holes(true))


def test_a_ring_in_one_slice_of_a_volume_is_not_filled():
    ring = np.pad(as_slice(np.greater(*discs(20, 15)), 2), [(0, 0), (0, 0), (0, 1)])
    assert np.array_equal(foreground_of([volume(ring * 7)]), ring)


@pytest.mark.parametrize("axis", range(3))
def test_a_calibration_of_masks_measures_depth_in_the_plane(axis):
    (true, predicted), spacing = discs(10, 25), thickened((0.5, 1), axis)
    depth = ndimage.distance_transform_edt(predicted, (0.5, 1))
    masks = [region_of(as_slice(each, axis), spacing) for each in (true, predicted)]
    expected = np.bincount(losses.levels_inside(depth[predicted > true]), minlength=LEVELS)
    assert np.array_equal(losses.count_by_distance(*masks)[PREDICTED, 0], expected)
    grid = volume(as_slice(true, axis), spacing).grid
    levels = bounds._levels_by_distance(masks[1].mask, grid, 0, 1).on_grid(grid.shape).squeeze(axis)
    assert np.array_equal(levels[predicted], losses.levels_inside(depth[predicted]))


def test_maps_may_be_2d_arrays():
    true, probability = blobs(0, (30, 25)), np.random.RandomState(0).rand(30, 25) ** 9
    found = reliability(true, probability, probability / 4).scores
    relevant = ndimage.binary_dilation(true | (probability >= 0.5), iterations=2)
    assert found["brier"] == pytest.approx(np.mean((probability - true)[relevant] ** 2))
    arrays = true, probability > 0.5, 100 * probability, relevant
    assert qu_brats(*arrays) == qu_brats(*(as_slice(each, 0) for each in arrays))


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ((4, 4), {"spacing_mm": (1, 1, 1)}, "two positive"),
        ((4, 4), {"spacing_mm": (1, 1), "image_shape": (4, 4, 4)}, "has no crop"),
        ((4, 4, 2), {"spacing_mm": (1, 1, 1), "image_shape": (4, 4, 1)}, "has no crop"),
    ],
)
def test_arrays_that_fit_no_geometry_are_refused(shape, options, cause):
    with pytest.raises(ValueError, match=cause):
        segmentation_scores(np.ones(shape, int), np.ones(shape, int), **options)
