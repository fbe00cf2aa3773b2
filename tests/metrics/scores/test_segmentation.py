import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import surface_distance
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import ndimage, optimize, spatial
from surface_distance import lookup_tables

from segrely.app import score
from segrely.core.image.boxes import Crop
from segrely.core.image.formats import read_volume
from segrely.core.task.brats import BRATS
from segrely.metrics.scores.lesions import best_matching
from segrely.metrics.scores.masks import RegionMask
from segrely.metrics.scores.qu_brats import qu_brats, qu_brats_of_probability
from segrely.metrics.scores.segmentation import averageable_scores, segmentation_scores
from segrely.metrics.scores.surfaces import (
    Components,
    components,
    element_areas,
    meeting_pairs,
    voxel_surface,
)
from segrely.schemas.results import metrics
from tests.helpers import blobs, region_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:surface_distance")

GOLDEN = Path(__file__).parents[2] / "golden"
CASES = json.loads((GOLDEN / "expected.json").read_text())["cases"]
WHOLE = ("dice", "hd95", "nsd")
seeds = st.integers(0, 10_000)
spacings = st.tuples(*[st.sampled_from([0.5, 0.86, 1.0, 3.0])] * 3)


def assert_holds(scores, expected):
    for region, values in expected.items():
        values = {key: float(v) if v in ("nan", "inf") else v for key, v in values.items()}
        found = {key: scores[region][key] for key in values}
        assert found == pytest.approx(values, abs=1e-6, nan_ok=True)


def peer_scores(first, second, spacing):
    distances = surface_distance.compute_surface_distances(first, second, spacing)
    return {
        "dice": surface_distance.compute_dice_coefficient(first, second),
        "hd95": surface_distance.compute_robust_hausdorff(distances, 95),
        "nsd_1": surface_distance.compute_surface_dice_at_tolerance(distances, 1),
        "nsd_0.5": surface_distance.compute_surface_dice_at_tolerance(distances, 0.5),
    }


@pytest.mark.parametrize("name", CASES)
def test_golden_pairs(name):
    paths = GOLDEN / f"{name}_ref.nii.gz", GOLDEN / f"{name}_pred.nii.gz"
    assert_holds(score(*paths), CASES[name]["default"])
    reference, prediction = map(read_volume, paths)
    as_metastasis = segmentation_scores(
        reference.stored, prediction.stored, spacing_mm=reference.grid.spacing_mm, population="met"
    )
    assert_holds(as_metastasis, CASES[name]["metastasis"])
    official = CASES[name]["leaderboard"]
    assert_holds(score(*paths, convention="leaderboard"), official)
    papers = score(*paths, convention="paper")
    assert_holds(papers, CASES[name]["paper"])
    diagonal = np.linalg.norm(np.multiply(reference.grid.shape, reference.grid.spacing_mm))
    for region, values in CASES[name]["default"].items():
        expected = {key: value for key, value in official[region].items() if key not in WHOLE}
        expected["dice"] = values["dice"]
        if values["status"] != "ok":
            expected |= {"hd95": diagonal * (values["hd95"] > 0), "nsd_1": values["nsd_1"]}
        assert_holds(papers, {region: expected})


@given(spacings)
def test_derived_areas_equal_deepminds_table(spacing):
    expected = lookup_tables.create_table_neighbour_code_to_surface_area(spacing)
    np.testing.assert_allclose(element_areas(spacing), expected, rtol=1e-12)


@given(seeds, spacings)
def test_random_shapes_agree_with_surface_distance(seed, spacing):
    first, second = blobs(seed), blobs(seed + 1, share=0.03)
    scores = segmentation_scores(first * 3, second * 3, spacing_mm=spacing)
    assert_holds(scores, {"ET": peer_scores(first, second, spacing)})


@given(seeds)
def test_lesion_scores_agree_with_a_plain_reading_of_the_rule(seed):
    shape, full = (44, 36, 12), np.ones((3, 3, 3))
    reference, prediction = blobs(seed, shape, 0.012), blobs(seed + 1, shape, 0.02)
    grown = ndimage.binary_dilation(reference, ndimage.generate_binary_structure(3, 2), 3)
    (zones, zone_count), (parts, count) = (
        ndimage.label(grown, full),
        ndimage.label(prediction, full),
    )
    false, found, missed = set(range(1, count + 1)), [], 0
    for zone in range(1, zone_count + 1):
        lesion, touching = reference & (zones == zone), set(parts[zones == zone]) - {0}
        false -= touching
        if lesion.sum() * 2 > 50 and touching:
            found.append(peer_scores(lesion, np.isin(parts, list(touching)), (1, 1, 2)))
        missed += lesion.sum() * 2 > 50 and not touching
    failures = len(false) + missed
    expected = {"tp": len(found), "fp": len(false), "fn": missed}
    expected["fp_volume_mm3"] = 2 * np.isin(parts, list(false)).sum()
    expected["lesion_dice"] = np.mean([f["dice"] for f in found] + [0] * failures)
    expected["lesion_hd95"] = np.mean([f["hd95"] for f in found] + [374] * failures)
    scores = segmentation_scores(reference * 2, prediction * 2, spacing_mm=(1, 1, 2))
    assert_holds(scores, {"WT": expected})


@pytest.mark.real_cases
def test_real_pairs_agree_with_surface_distance(test_data):
    pairs = test_data / "data" / "pairs" / "met_official"
    paths = pairs / "ref/BraTS-MET-00132-000-seg.nii.gz", pairs / "pred/00132-000.nii.gz"
    reference, prediction = map(read_volume, paths)
    expected = peer_scores(reference.stored > 0, prediction.stored > 0, reference.grid.spacing_mm)
    assert_holds(score(*paths), {"WT": expected})


def test_arrays_with_other_labels_or_shapes_are_refused():
    labels = np.ones((3, 3, 3), int)
    with pytest.raises(ValueError, match="labels must be"):
        segmentation_scores(labels, labels * 4, spacing_mm=(1, 1, 1))
    with pytest.raises(ValueError, match="one 3-D shape"):
        segmentation_scores(labels, labels[:1], spacing_mm=(1, 1, 1))


def scattered(seed, shape=(70, 46, 40)):
    """A blob each, any distance apart, with specks: near, middle and far searches all occur."""
    random, masks = np.random.RandomState(seed), []
    for number in range(2):
        mask = random.uniform(size=shape) < random.choice([0, 0.0003, 0.003])
        corner = random.randint(0, np.subtract(shape, 18)) // random.choice([1, 8])
        mask[*(slice(at, at + 18) for at in corner)] |= blobs(seed + number, (18,) * 3, 0.4)
        masks.append(mask)
    return masks


@settings(max_examples=25)
@given(
    seeds,
    st.sampled_from([(1, 1, 1), (0.86, 0.86, 0.86), (0.5, 0.86, 3), (2, 1, 0.05)]),
    st.sampled_from([(70, 46, 40), (400, 20, 20), (20, 20, 400)]),
)
@example(3, (1, 1, 1), (20, 700, 20))
def test_distances_of_any_length_are_exact(seed, spacing, shape):
    masks = scattered(seed, shape)
    options = {"spacing_mm": spacing, "lesions": False}
    found = segmentation_scores(masks[0] * 2, masks[1] * 2, **options)
    assert_holds(found, {"WT": peer_scores(*masks, spacing)})
    a, b = (np.argwhere(mask & ~ndimage.binary_erosion(mask)) for mask in masks)
    steps = [p - q[spatial.KDTree(q * spacing).query(p * spacing)[1]] for p, q in ((a, b), (b, a))]
    pooled = np.linalg.norm(np.vstack(steps) * spacing, axis=1)
    expected = {"hd95": np.percentile(pooled, 95), "nsd_0.5": np.mean(pooled <= 0.5)}
    found = segmentation_scores(masks[0] * 2, masks[1] * 2, convention="paper", **options)
    assert_holds(found, {"WT": expected})


@settings(max_examples=300)
@given(seeds, st.tuples(*[st.sampled_from([1, 2, 3, 5, 41])] * 3), st.sampled_from([0.02, 0.2, 1]))
@example(0, (3, 3, 3), 1)
@example(0, (3, 1, 1), 1)
def test_components_of_thin_and_crowded_masks_are_scipys(seed, shape, share):
    mask = np.random.RandomState(seed).uniform(size=shape) < share
    if share == 1:
        mask = (np.indices(shape) % 2 == 0).all(axis=0)
    (numbers, count), (theirs, expected) = components(mask), ndimage.label(mask, np.ones((3, 3, 3)))
    assert count == expected == len(set(zip(numbers[mask], theirs[mask], strict=True)))


@settings(max_examples=200)
@given(seeds, st.tuples(*[st.sampled_from([1, 2, 6, 7, 8, 17])] * 3), st.sampled_from([0.1, 0.95]))
def test_sizes_overlaps_and_borders_equal_a_count_by_voxel(seed, shape, share):
    masks = np.random.RandomState(seed).uniform(size=(2, *shape)) < share
    first, second = masks
    found, both = Components(Crop(first)), first & second
    numbers = [components(mask)[0] for mask in masks]
    assert found.sizes.tolist() == np.bincount(numbers[0][first], minlength=1).tolist()
    *pairs, counts = meeting_pairs(found, Components(Crop(second)), Crop(both))
    expected = Counter(zip(numbers[0][both], numbers[1][both], strict=True))
    assert dict(zip(zip(*pairs, strict=True), counts, strict=True)) == expected
    border = first & ~ndimage.binary_erosion(first)
    assert np.array_equal(voxel_surface(Crop(first)).points, np.nonzero(border.T))


def wt(first, second, spacing, convention):
    scores = segmentation_scores(first * 2, second * 2, spacing_mm=spacing, convention=convention)
    return {key: value for key, value in scores["WT"].items() if not isinstance(value, str)}


def pair(seed):
    first = blobs(seed, (20, 17, 14), 0.08)
    return first, np.roll(first, 1, axis=seed % 3) | blobs(seed + 1, first.shape, 0.02)


conventions = st.sampled_from(["brats2023", "leaderboard", "paper"])


@given(seeds, spacings, conventions)
def test_whole_region_scores_are_symmetric(seed, spacing, convention):
    first, second = pair(seed)
    one, other = wt(first, second, spacing, convention), wt(second, first, spacing, convention)
    for name in one.keys() & {"dice", "hd95", "nsd", "nsd_1", "nsd_0.5"}:
        assert one[name] == pytest.approx(other[name])
    assert (one["sensitivity"], one["volume_error_mm3"]) == (
        other["precision"],
        -other["volume_error_mm3"],
    )


@given(seeds, spacings, conventions, st.permutations([0, 1, 2]), st.sets(st.integers(0, 2)))
def test_flips_and_permutations_change_nothing(seed, spacing, convention, order, flips):
    masks = pair(seed)
    turned = [np.flip(mask, tuple(flips)).transpose(order) for mask in masks]
    expected = wt(*masks, spacing, convention)
    found = wt(*turned, tuple(spacing[axis] for axis in order), convention)
    if convention != "brats2023" and len(set(spacing)) > 1:
        # The official package reverses the spacing for lesions, which ties it to the axis order.
        found |= {name: expected[name] for name in ("lesion_hd95", "lesion_nsd")}
    assert found == pytest.approx(expected)


@given(seeds, spacings, conventions, st.lists(st.integers(0, 5), min_size=6, max_size=6))
def test_padding_changes_nothing(seed, spacing, convention, widths):
    masks = pair(seed)
    padded = [np.pad(mask, np.reshape(widths, (3, 2))) for mask in masks]
    assert wt(*padded, spacing, convention) == pytest.approx(wt(*masks, spacing, convention))


@given(seeds, spacings, conventions)
def test_doubling_the_spacing_doubles_distances_and_tolerances(seed, spacing, convention):
    masks = pair(seed)
    small, large = (wt(*masks, tuple(np.multiply(spacing, k)), convention) for k in (1, 2))
    assert large["dice"] == small["dice"]
    assert large["reference_volume_mm3"] == pytest.approx(8 * small["reference_volume_mm3"])
    if convention == "leaderboard":
        assert (large["hd95"], large["nsd"]) == (small["hd95"], small["nsd"])
        assert large["lesion_hd95"] == pytest.approx(2 * small["lesion_hd95"])
    else:
        assert [large["hd95"], large["nsd_1"]] == pytest.approx(
            [2 * small["hd95"], small["nsd_0.5"]]
        )


@given(seeds)
def test_matching_reaches_the_sum_of_scipys_assignment(seed):
    random = np.random.RandomState(seed)
    weights = random.uniform(size=(7, 9)).round(1) * (random.uniform(size=(7, 9)) < 0.3)
    rows, columns = np.nonzero(weights)
    chosen = best_matching(rows, columns, weights[rows, columns])
    assert len(set(rows[chosen])) == len(set(columns[chosen])) == len(chosen)
    best = weights[optimize.linear_sum_assignment(weights, maximize=True)].sum()
    assert weights[rows[chosen], columns[chosen]].sum() == pytest.approx(best)


def test_volumes_and_lesions_by_size_by_hand():
    reference, prediction = np.zeros((2, 70, 12, 12), np.uint8)
    reference[:10, :10, :5] = reference[20:25, :5, :2] = reference[40:43, :3, :3] = 3
    prediction[:10, :10, :4] = prediction[40:43, :3, :3] = prediction[60:62, 0, 0] = 3
    expected = {"sensitivity": 427 / 577, "precision": 427 / 429, "fp_volume_mm3": 4}
    expected |= {"volume_error_mm3": -296, "absolute_volume_error_mm3": 296}
    expected |= {"tp_large": 1, "tp_medium": 0, "tp_small": 1}
    expected |= {"fn_large": 0, "fn_medium": 1, "fn_small": 0}
    for convention in ("brats2023", "leaderboard"):
        scores = segmentation_scores(
            reference, prediction, spacing_mm=(1, 1, 2), convention=convention
        )
        assert_holds(scores, {"ET": expected})


@given(seeds)
def test_qu_brats_equals_filtering_at_each_threshold(seed):
    reference, prediction, foreground = blobs(seed), blobs(seed + 1), blobs(seed + 2, share=0.8)
    counts = (np.random.RandomState(seed).beta(0.2, 0.2, foreground.shape) * 65535).astype(
        np.uint16
    )
    uncertainty = np.rint(200 * np.minimum(counts, 65535 - counts).astype(float) / 65535)
    curves = []
    for threshold in np.arange(0, 101, 2.5):
        kept = uncertainty <= threshold
        dice = (
            2
            * (reference & prediction & kept).sum()
            / (reference[kept].sum() + prediction[kept].sum())
        )
        rights = reference & prediction & foreground, ~reference & ~prediction & foreground
        curves.append([dice, *((right & ~kept).sum() / max(right.sum(), 1) for right in rights)])
    dice, ftp, ftn = np.trapezoid(curves, axis=0) / 40
    expected = {
        "qu_score": (dice + 2 - ftp - ftn) / 3,
        "qu_dice": dice,
        "qu_ftp": ftp,
        "qu_ftn": ftn,
    }
    expected["qu_baseline"] = qu_brats(reference, prediction, 0 * uncertainty, foreground)[
        "qu_score"
    ]
    assert qu_brats(reference, prediction, uncertainty, foreground) == pytest.approx(expected)
    for probability in (counts, counts / 65535):
        assert qu_brats_of_probability(
            reference, prediction, probability, foreground
        ) == pytest.approx(expected)


@given(st.integers(0, 10_000), st.sampled_from([1.0, 0.5, 2.0]), st.sampled_from(["gli", "met"]))
def test_a_reference_that_expects_many_predictions_scores_them_as_any_other(seed, step, population):
    shape, spacing = (34, 29, 25), (step,) * 3
    reference, area = blobs(seed, shape, 0.1), np.zeros(shape, bool)
    reference[:, 12:21] = False
    area[3:30, :25, 2:] = True
    kept = region_of(reference, spacing)
    kept.expect_many_within(Crop(area).trimmed())
    for prediction in (np.roll(reference, 2, 0), reference | blobs(seed + 1, shape, 0.05)):
        found, expected = (
            averageable_scores(true, region_of(prediction, spacing), "brats2023", population, BRATS)
            for true in (kept, region_of(reference, spacing))
        )
        assert found == pytest.approx(expected, abs=1e-12, nan_ok=True)
    assert "field" in vars(kept.elements)


def test_a_field_leaves_distances_beyond_its_range_to_the_search():
    reference, prediction = np.zeros((2, 230, 14, 14), bool)
    reference[:8], prediction[215:] = True, True
    kept = region_of(reference)
    kept.expect_many_within(Crop(np.ones_like(reference)))
    assert averageable_scores(kept, region_of(prediction), "brats2023", "gli", BRATS)["hd95"] == 222


@pytest.mark.parametrize("convention", ["brats2023", "leaderboard", "paper", "plain"])
@pytest.mark.parametrize("has_region", [True, False])
def test_a_missing_prediction_earns_the_worst_of_every_bounded_score(convention, has_region):
    reference = RegionMask(Crop(np.full((6, 6, 6), has_region)), (9, 9, 9), (1.0, 1.0, 1.0))
    scores = averageable_scores(reference, "missing", convention, "gli", BRATS)
    bounded = set(metrics.of_convention(convention, metrics.MASK_METRICS))
    bounded &= metrics.largest_values(BRATS).keys()
    # Without a region there is nothing to find, for any prediction.
    for name in bounded - (set() if has_region else {"sensitivity"}):
        value = scores.get(name, np.nan)
        assert value == 0 if metrics.direction(name) > 0 else value > 10, name
