"""What a network behind a card is given, against NumPy, nibabel and Pillow."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import special

from segrely.app.adapter import with_card
from segrely.core.errors import InputError
from segrely.core.image.foreground import cropped
from segrely.core.task.brats import BRATS
from segrely.core.task.descriptions import task_of
from segrely.schemas.cards import ORIENTATIONS
from tests.carded import predicted
from tests.helpers import LPS, volume

ORGAN = task_of({"channels": ["T2"], "labels": {"organ": 1}}, "test")
PHOTO = task_of({"channels": ["R=photo", "G=photo", "B=photo"], "labels": {"vessel": 1}}, "test")
SHAPE, SPACING = (9, 7, 6), (1.0, 2.0, 3.0)


def scans_of(*channels, spacing=SPACING, codes="LPS"):
    volumes = (volume(np.asfortranarray(each, np.float32), spacing) for each in channels)
    return cropped([replace(v, grid=replace(v.grid, stored_codes=codes)) for v in volumes])


def values(shape=SHAPE, seed=0):
    return np.random.default_rng(seed).uniform(1, 255, shape).astype(np.float32)


def seen(task, scans, predictor="single", **card):
    """Each input of a network that returns its first channel over 255, and the map of that."""
    calls = []

    def member(given, spacing_mm):
        calls.append((given.copy(), spacing_mm))
        first = given[..., :1] if card.get("axes", "").endswith("c") else given[:1]
        return (first / 255).clip(0, 1)

    _, maps, *_ = predicted([with_card(member, **card)], task, scans, predictor)
    return calls, *maps.values()


@given(st.sampled_from(ORIENTATIONS), st.sampled_from([*ORIENTATIONS, "as stored"]), st.booleans())
def test_a_network_gets_the_orientation_it_declares_and_its_map_turns_back(
    stored, declared, turned
):
    scan, axes = values(), "czyx" if turned else "cxyz"
    calls, found = seen(ORGAN, scans_of(scan, codes=stored), orientation=declared, axes=axes)
    codes = (
        nib.orientations.axcodes2ornt(c) for c in ("LPS", declared.replace("as stored", stored))
    )
    image = nib.Nifti1Image(scan, LPS @ np.diag([*SPACING, 1]))
    image = image.as_reoriented(nib.orientations.ornt_transform(*codes))
    ((given, spacing),), step = calls, -1 if turned else 1
    np.testing.assert_array_equal(given[0], image.get_fdata().transpose((0, 1, 2)[::step]))
    assert spacing == tuple(nib.affines.voxel_sizes(image.affine))[::step]
    np.testing.assert_allclose(found, scan / 255, atol=1e-5)


def test_without_a_declaration_only_lps_runs_and_brats_is_always_that():
    scan = values()
    np.testing.assert_array_equal(seen(ORGAN, scans_of(scan))[0][0][0][0], scan)
    with pytest.raises(InputError, match=r"(?s)stored as RAS.*with_card.*orientation: RAS"):
        seen(ORGAN, scans_of(scan, codes="RAS"))
    with pytest.raises(InputError, match="stored as RAS"):
        seen(replace(ORGAN, orientation="RAS"), scans_of(scan))
    brats = scans_of(*[scan] * 4, codes="RAS")
    _, maps, *_ = predicted([lambda scans, _: scans[:3] / 255], BRATS, brats)
    np.testing.assert_allclose(maps["WT"], scan / 255, atol=1e-5)


def by_nonzero(x):
    return np.where(x != 0, (x - x[x != 0].mean()) / x[x != 0].std(), 0)


def by_percentiles(x, ends):
    low, high = np.percentile(x, ends)
    return (x.clip(low, high) - low) / (high - low)


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ({"normalisation": "none"}, lambda x: x),
        ({"normalisation": "zscore"}, lambda x: (x - x.mean()) / x.std()),
        ({"normalisation": "z-score nonzero"}, by_nonzero),
        ({"normalization": "min-max"}, lambda x: (x - x.min()) / np.ptp(x)),
        ({"normalisation": "percentiles"}, lambda x: by_percentiles(x, [0.5, 99.5])),
        (
            {"normalisation": "percentiles", "percentiles": [40, 90]},
            lambda x: by_percentiles(x, [40, 90]),
        ),
        ({"normalisation": "over_255"}, lambda x: x / 255),
        ({"normalisation": "window", "window": [-50, 150]}, lambda x: (x.clip(max=150) + 50) / 200),
        (
            {"normalisation": "fixed", "window": [10, 99], "mean": [40], "std": [8]},
            lambda x: (x.clip(10, 99) - 40) / 8,
        ),
    ],
)
@pytest.mark.parametrize("crop", [False, True])
def test_each_normalisation_is_that_of_the_whole_grid_or_of_the_crop(card, expected, crop):
    inner = values()
    inner[4, 3, 3] = 0  # A hole, which is foreground and yet zero.
    whole = np.pad(inner, [(2, 1), (0, 3), (1, 0)])
    ((given, _),), _ = seen(ORGAN, scans_of(whole), crop=crop, **card)
    np.testing.assert_allclose(given[0], expected(inner if crop else whole), atol=2e-5)


def photo_of(pixels):
    return scans_of(*pixels.T[..., None], spacing=(1.0, 1.0, 1.0))


def test_a_photograph_comes_as_rows_and_columns_in_the_order_of_the_cards_channels():
    pixels = values((20, 30, 3))
    ((given, spacing),), found = seen(PHOTO, photo_of(pixels))
    np.testing.assert_array_equal(given, pixels.transpose(2, 0, 1))
    np.testing.assert_allclose(found[..., 0].T, pixels[..., 0] / 255, atol=1e-5)
    assert spacing == (1, 1)
    ((given, _),), _ = seen(PHOTO, photo_of(pixels), axes="yxc", channels=["b", "g", "r"])
    np.testing.assert_array_equal(given, pixels[..., ::-1])
    ((given, _),), _ = seen(PHOTO, photo_of(pixels), normalisation="imagenet")
    expected = (pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    np.testing.assert_allclose(given, expected.transpose(2, 0, 1), atol=1e-5)
    ((given, _),), _ = seen(PHOTO, photo_of(pixels), normalisation="imagenet", channels=[*"BGR"])
    np.testing.assert_allclose(given, expected.transpose(2, 0, 1)[::-1], atol=1e-5)
    with pytest.raises(InputError, match="values up to 255, and the image has 6"):
        seen(PHOTO, photo_of(pixels * 257), normalisation="imagenet")


@given(st.integers(4, 70), st.integers(4, 70))
def test_a_fixed_size_is_pillows_resize_of_the_field_of_view(rows, columns):
    def resized(plane, size):
        return np.array(Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR))

    pixels, margins = values((31, 40, 3)), [(3, 0), (2, 5)]
    scans = photo_of(np.pad(pixels, [*margins, (0, 0)]))
    ((given, _),), found = seen(PHOTO, scans, crop=True, size=[rows, columns])
    expected = resized(pixels[..., 0], (columns, rows))
    np.testing.assert_allclose(given[0], expected, atol=1e-3)
    back = np.pad(resized(expected / 255, (40, 31)), margins)
    np.testing.assert_allclose(found[..., 0].T, back, atol=2e-5)


def test_a_spacing_resamples_linearly_and_tiles_blend_to_the_whole():
    ramp = np.broadcast_to(np.arange(10, 170, 10)[:, None, None], (16, 7, 6))
    ((given, spacing),), _ = seen(ORGAN, scans_of(ramp), spacing=[2, 2, 1.5])
    assert (given.shape, spacing) == ((1, 8, 7, 12), (2, 2, 1.5))
    np.testing.assert_allclose(given[0, :, 0, 0], np.arange(15, 170, 20), atol=1e-4)
    calls, found = seen(ORGAN, scans_of(scan := values()), patch=[4, 8, 4])
    assert {given.shape for given, _ in calls} == {(1, 4, 8, 4)}
    np.testing.assert_allclose(found, scan / 255, atol=1e-5)
    ((given, _),), found = seen(ORGAN, scans_of(scan), multiple_of=4)
    assert given.shape == (1, 12, 8, 8)
    np.testing.assert_allclose(found, scan / 255, atol=1e-5)


@pytest.mark.parametrize("flat_axis", [None, 0, 1, 2])
def test_a_2d_network_gets_each_slice_once_or_the_only_one(flat_axis):
    scan = values([1 if axis == flat_axis else length for axis, length in enumerate(SHAPE)])
    calls, found = seen(ORGAN, scans_of(scan), axes="cyx")
    slices = [scan.squeeze().T] if flat_axis is not None else list(scan.T)
    assert sorted(given.tobytes() for given, _ in calls) == sorted(s.tobytes() for s in slices)
    np.testing.assert_allclose(found, scan / 255, atol=1e-5)


@pytest.mark.parametrize(
    ("task", "card", "flips"),
    [
        (PHOTO, {}, [(), (1,), (2,), (1, 2)]),
        (PHOTO, {"mirroring": ["x"]}, [(), (2,), (), (2,)]),
        (replace(PHOTO, labels={1: "left lung"}), {}, [()] * 4),
        (replace(PHOTO, labels={1: "bright spot"}), {}, [(), (1,), (2,), (1, 2)]),
        (ORGAN, {}, [()] * 4),
        (ORGAN, {"mirroring": ["x", "z"]}, [(), (1,), (3,), (1, 3)]),
    ],
)
def test_tta_flips_what_may_be_flipped_and_shifts_by_a_share_of_the_sd(task, card, flips):
    scans = photo_of(values((20, 30, 3))) if task.is_of_photos else scans_of(values())
    first, *calls = seen(task, scans, "tta-4", **card)[0]
    calls = [first, *calls[-3:]]
    plain, *others = (
        np.flip(given, axes)[0] for (given, _), axes in zip(calls, flips, strict=True)
    )
    for other in others:
        assert np.corrcoef(plain.ravel(), other.ravel())[0, 1] > 0.9999
        assert 0.001 < abs(other.mean() - plain.mean()) / plain.std() <= 0.1
        assert abs(other.std() / plain.std() - 1) <= 0.1


def test_logits_beyond_the_foreground_count_and_a_cropped_member_says_background_there():
    scan = np.pad(values(), 2)
    everywhere = with_card(lambda scans, _: scans * 0 + 3, output="logits")
    cut = with_card(lambda scans, _: scans * 0 + 1, output="logits", crop=True)
    _, maps, *_ = predicted([everywhere, cut], ORGAN, scans_of(scan), "ensemble")
    expected = (special.expit(3) + special.expit(1) * (scan > 0)) / 2
    np.testing.assert_allclose(maps["organ"], expected, atol=1e-5)


def test_tta_stops_if_its_passes_would_all_be_equal():
    def standardising(scans, _):
        return (scans - scans.mean()) / scans.std()

    member = with_card(standardising, output="logits")
    with pytest.raises(InputError, match=r"(?s)no disagreement.*mirroring: \[x\]"):
        predicted([member], ORGAN, scans_of(values()), "tta-4")


def test_a_header_without_an_orientation_is_not_turned_by_a_guess():
    scans = scans_of(values(), codes="LAS")
    scans = replace(scans, grid=replace(scans.grid, lacks_orientation=True))
    with pytest.raises(InputError, match="header gives no orientation"):
        seen(ORGAN, scans, orientation="RAS")
    assert seen(ORGAN, scans, orientation="as stored")[0]
