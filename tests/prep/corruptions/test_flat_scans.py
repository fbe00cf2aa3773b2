"""Corruptions of a scan of one slice, along any axis."""

import numpy as np
import pytest
from scipy import ndimage

from segrely.core.errors import InputError
from segrely.core.image.foreground import cropped
from segrely.core.task.brats import BRATS
from segrely.core.task.descriptions import task_of
from segrely.prep.corruptions.corrupter import Corrupter
from segrely.prep.corruptions.kinds import bias_field
from segrely.schemas.conditions import parse_condition
from tests.helpers import volume

pytestmark = pytest.mark.parametrize("axis", range(3))

ORGAN = task_of({"channels": ["T2", "ADC"], "labels": {"gland": 1}}, "test")
PLANE = np.random.RandomState(0).uniform(100, 200, (32, 40)).astype(np.float32)
SPOT = (1 + 1000 * np.exp(-((np.indices((64, 64)) - 32) ** 2).sum(axis=0) / 8)).astype(np.float32)


def corrupted(plane, axis, name, task=BRATS, channel=1):
    scans = [volume(np.asfortranarray(np.expand_dims(plane, axis)))] * len(task.roles)
    corrupter = Corrupter(scans, cropped(scans), seed=0, version=2, task=task)
    return corrupter.on_grid(parse_condition(name))[0][channel].values().squeeze(axis)


@pytest.mark.parametrize(("task", "mode"), [(BRATS, "constant"), (ORGAN, "nearest")])
def test_blur_mixes_in_no_empty_slices(axis, task, mode):
    expected = ndimage.gaussian_filter(PLANE, 1.5, mode=mode)
    np.testing.assert_allclose(corrupted(PLANE, axis, "blur-1.5", task), expected, atol=0.01)


def test_the_bias_field_has_mean_0_and_peak_1_in_the_disc(axis):
    shape = tuple(np.insert([65, 65], axis, 1))
    disc = np.hypot(*np.indices((65, 65)) - 32) <= 32
    for seed in range(3):
        field = bias_field(seed, shape, np.s_[:, :, :], 2).squeeze(axis)[disc]
        assert (field.mean(), np.abs(field).max()) == pytest.approx((0, 1), abs=1e-9)


@pytest.mark.parametrize("task", [BRATS, ORGAN])
def test_misalignment_goes_its_whole_way_in_the_plane(axis, task):
    moved = corrupted(SPOT, axis, "misalign-4.0", task)
    assert moved.max() > 0.9 * SPOT.max()
    centre = ndimage.center_of_mass(np.maximum(moved - 1.1, 0))
    assert np.hypot(*np.subtract(centre, 32)) == pytest.approx(4, abs=0.02)


def test_motion_moves_a_band_of_k_space_by_its_whole_way(axis):
    ratio = np.fft.fft2(corrupted(SPOT, axis, "motion-2.0")) / np.fft.fft2(SPOT)
    # Rows are then frequencies of phase encoding, of which 4 to 7 are one band.
    ratio = ratio if axis == 0 else ratio.T
    steps = np.angle([ratio[5, 1] / ratio[4, 1], ratio[4, 2] / ratio[4, 1]])
    assert np.hypot(*steps) * 64 / (2 * np.pi) == pytest.approx(2, abs=0.01)


def test_ghosts_lie_in_the_plane(axis):
    along = 0 if axis == 0 else 1
    ghosts = sum(np.roll(PLANE, n * PLANE.shape[along] // 4, along) for n in (1, 2, 3))
    found = corrupted(PLANE, axis, "ghosting-0.3")
    np.testing.assert_allclose(found, 0.7 * PLANE + 0.1 * ghosts, atol=0.01)


def test_a_spikes_wavelength_is_the_same_in_every_plane(axis):
    """The second differences of a plane wave tell its frequency along each axis."""

    def wavelength(axis):
        wave = corrupted(PLANE, axis, "spike-1.0") - PLANE
        cosines = [
            ((w[2:] + w[:-2]) * w[1:-1]).sum() / (2 * w[1:-1] ** 2).sum() for w in (wave, wave.T)
        ]
        return 2 * np.pi / np.hypot(*np.arccos(cosines))

    assert 8 <= wavelength(axis) <= 24
    # The seed follows the case's values, which are the same along any axis.
    assert wavelength(axis) == pytest.approx(wavelength((axis + 1) % 3), abs=0.05)


def test_thick_slices_are_refused(axis):
    with pytest.raises(InputError, match="one slice cannot be corrupted by thick"):
        corrupted(PLANE, axis, "thick-3.0")
