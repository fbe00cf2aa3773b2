"""Corruptions of CT and PET, and of scans with voxels that nothing measured."""

import numpy as np
import pytest
from scipy import ndimage

from segrely.core.image.foreground import cropped
from segrely.core.task.descriptions import task_of
from segrely.prep.corruptions.corrupter import Corrupter
from segrely.prep.samples import display_scans
from segrely.schemas.conditions import parse_condition
from segrely.schemas.study import preset_for
from tests.helpers import volume

SHAPE = (30, 28, 12)
RADIUS = np.hypot(*(np.indices(SHAPE)[:2] - 14.0))
BODY, IN_VIEW = RADIUS < 9, RADIUS < 13
RANDOM = np.random.default_rng(0)
CT = np.where(BODY, RANDOM.normal(40, 30, SHAPE), -1000).astype(np.float32)
MR = np.where(BODY, RANDOM.uniform(0.5, 3, SHAPE), 0.05).astype(np.float32)


def task_with(*channels):
    return task_of({"channels": list(channels), "labels": {"organ": 1}}, "test")


def under(condition, channels, *arrays, version=2):
    scans = [volume(array) for array in arrays]
    corrupter = Corrupter(scans, cropped(scans), seed=0, version=version, task=task_with(*channels))
    found, strength = corrupter.on_grid(parse_condition(condition))
    return [scan.values() for scan in found], strength.change


def rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=float)))


@pytest.mark.parametrize("fill", [-1500, -2048, -3024, -32768])
def test_a_scanners_fill_stays_and_bleeds_nowhere(fill):
    padded = np.where(IN_VIEW, CT, fill).astype(np.float32)
    (noisy,), change = under("noise-0.1", ["CT"], padded)
    assert (noisy[~IN_VIEW] == fill).all()
    assert rms((noisy - padded)[IN_VIEW]) == pytest.approx(20, rel=0.03)
    assert change == pytest.approx(rms((noisy - padded)[IN_VIEW]) / 200, abs=1e-5)
    (blurred,), change = under("blur-1.0", ["CT"], padded)
    expected = ndimage.gaussian_filter(CT.astype(float), 1, mode="nearest")
    np.testing.assert_allclose(blurred, np.where(IN_VIEW, expected, fill), atol=1e-3)
    assert change == pytest.approx(rms((expected - CT)[IN_VIEW]) / 200, abs=1e-5)


@pytest.mark.parametrize("fill", [0, -1, -1024, -32768])
@pytest.mark.parametrize("channels", [("CT", "PET"), ("CT", "T2"), ("T1", "T2")], ids="+".join)
def test_noise_takes_its_scale_from_the_measured_voxels(channels, fill):
    small = np.where(BODY, MR, fill).astype(np.float32)
    first = CT if channels[0] == "CT" else MR
    (_, noisy), change = under("noise-0.2", channels, first, small)
    assert rms((noisy - small)[BODY]) == pytest.approx(0.2 * MR[BODY].std(), rel=0.04)
    assert change == pytest.approx(0.2, rel=0.04)


@pytest.mark.parametrize("condition", ["gamma-0.8", "rangenoise-0.1", "bias-0.5", "rician-0.5"])
def test_fill_does_to_an_mr_what_a_background_of_zeros_does(condition):
    found = [
        under(condition, ["T2"], np.where(BODY, MR, fill).astype(np.float32)) for fill in (0, -2000)
    ]
    if condition != "bias-0.5":  # Its field is drawn from the voxels.
        np.testing.assert_allclose(found[1][0][0][BODY], found[0][0][0][BODY], atol=1e-3)
    for (scan,), change in found:
        assert change == pytest.approx(rms((scan - MR)[BODY]) / MR[BODY].std(), abs=1e-3)


def test_the_strength_is_that_of_the_channels_which_a_corruption_can_alter():
    (ct, pet, mr), change = under("bias-0.5", ["CT", "SUV", "T2"], CT, MR * 2, MR)
    assert (np.array_equal(ct, CT), np.array_equal(pet, MR * 2)) == (True, True)
    assert change == pytest.approx(rms(mr - MR) / MR.std(), abs=1e-4)


def test_version_1_keeps_its_voxels_and_so_never_shares_a_hash_with_version_2():
    padded = np.where(IN_VIEW, CT, -3024).astype(np.float32)
    (blurred,), _ = under("blur-1.0", ["CT"], padded, version=1)
    expected = ndimage.gaussian_filter(padded.astype(float), 1, mode="nearest")
    np.testing.assert_allclose(blurred, expected, atol=0.06)
    study = preset_for("standard", task_with("CT"))
    assert study.preparation_hash != study.in_version(1).preparation_hash
    assert preset_for("clean", task_with("CT")).corruptions_version == 1


def test_pictures_are_windowed_without_the_fill():
    greys = []
    for fill in (0, -2000):
        crop = cropped([volume(np.where(BODY, MR, fill).astype(np.float32))])
        greys.append(display_scans(crop, task_with("T2"))["0000"].on_grid(SHAPE))
    assert np.array_equal(greys[0][BODY], greys[1][BODY])
