"""The further corruptions, against plain numpy and scipy, or shapes solved by hand."""

import numpy as np
import pytest
from scipy import ndimage, stats

from segrely.core.errors import InputError
from segrely.prep.corruptions import kinds
from segrely.prep.phantoms import make_phantom
from segrely.schemas.conditions import RANDOM_KINDS, parse_condition
from segrely.schemas.study import PRESETS, load_study
from tests.helpers import corrupt, volume

IMAGE = np.asfortranarray(np.random.RandomState(0).uniform(1, 2, (9, 16, 12)))


@pytest.fixture(scope="module")
def phantom():
    scans = make_phantom(0, 0, spacing_mm=2.5).scans
    return scans, scans[0].stored != 0


def altered(scans, foreground, name):
    return np.array([scan.values() for scan in corrupt(scans, parse_condition(name), seed=0)[0]])


def test_each_level_is_stronger_than_the_last_and_nothing_leaves_the_brain(phantom):
    scans, foreground = phantom
    last = {}
    for condition in (c for c in PRESETS["extended"].conditions[12:] if c.draw == 1):
        found, strength = corrupt(scans, condition, seed=0)
        assert not any(scan.stored[~foreground].any() for scan in found)
        assert strength.change > last.get(condition.kind, 0) or condition.kind == "missing"
        last[condition.kind] = strength.change
    assert len(last) >= 8


def test_motion_takes_each_band_of_k_space_from_a_moved_head():
    shifts = np.array([[1, 0, 0], [0, 2, 0], [0, -2, 3], [-1, 4, 0], [2, 0, -3]])
    image, spacing = np.tile(IMAGE, (1, 4, 1)), (1, 2, 3)
    image[:, :9] += 1
    spectrum, frequencies = np.fft.fftn(image), np.abs(np.fft.fftfreq(64, 2))
    for start, shift in zip(kinds.MOTION_BANDS, shifts, strict=True):
        moved = np.fft.fftn(np.roll(image, shift // spacing, axis=(0, 1, 2)))
        spectrum[:, frequencies >= start] = moved[:, frequencies >= start]
    np.testing.assert_allclose(kinds.moved(image, shifts, spacing), np.fft.ifftn(spectrum).real)


def test_ghosts_are_three_of_four_lines_of_k_space_weakened():
    lines = np.where(np.arange(16) % 4, 1 - 0.3 * 4 / 3, 1)[:, None]
    expected = np.fft.ifft(np.fft.fft(IMAGE, axis=1) * lines, axis=1).real
    np.testing.assert_allclose(kinds.ghosted(IMAGE, 0.3), expected)


def test_thick_slices_are_slab_means_interpolated():
    slabs = IMAGE.reshape(9, 16, 4, 3).mean(axis=3)
    expected = ndimage.zoom(slabs, (1, 1, 3), order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(kinds.thickened(IMAGE, 6, 2), expected)
    assert kinds.thickened(IMAGE, 3, 5) is IMAGE


def test_noises_and_spikes_have_their_stated_size():
    foreground = np.ones((30, 30, 30), bool)
    image = np.where(np.indices(foreground.shape)[0] < 15, 100, 300).astype(np.int16)
    scans = [volume(np.asfortranarray(image))] * 4
    dark = altered(scans, foreground, "rician-1.0")[0][:15].ravel()
    assert stats.kstest(dark, stats.rice(1, scale=100).cdf).pvalue > 0.01
    assert (altered(scans, foreground, "rangenoise-0.02") - image).std() == pytest.approx(
        4, rel=0.02
    )
    wave = altered(scans, foreground, "spike-0.5")[0] - image
    assert [wave.std(), np.abs(wave).max()] == pytest.approx([50, 50 * 2**0.5], rel=0.03)


def test_one_channel_is_moved_or_lost_and_the_others_keep_their_voxels(phantom):
    scans, foreground = phantom
    clean = np.array([scan.values() for scan in scans])
    lost = altered(scans, foreground, "missing-t2f")
    assert not lost[3].any()
    np.testing.assert_array_equal(lost[:3], clean[:3])
    dot = np.full((21, 21, 21), 1e-9, np.float32)
    dot[10, 10, 10] = 1
    moved = altered([volume(dot, (1.0, 2.0, 0.5))] * 4, dot > 0, "misalign-4.0")
    np.testing.assert_array_equal(moved[[0, 2, 3]], [dot] * 3)
    shift = np.subtract(ndimage.center_of_mass(moved[1] * (moved[1] > 1e-4)), 10) * (1, 2, 0.5)
    assert np.linalg.norm(shift) == pytest.approx(4, abs=0.01)


@pytest.mark.parametrize("kind", [kind for kind in RANDOM_KINDS if kind in kinds.CORRUPTIONS])
def test_draws_differ_and_repeat(kind):
    scans, foreground = [volume(IMAGE)] * 4, IMAGE > 0
    first, second, again = (
        altered(scans, foreground, f"{kind}-0.5{end}") for end in ("", "-draw2", "-draw2")
    )
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(second, again)


def test_a_study_asks_for_draws(tmp_path):
    (path := tmp_path / "study.yaml").write_text("conditions: []\ndraws: {bias-0.8: 3}")
    assert [c.name for c in load_study(path).conditions] == [
        "clean",
        "bias-0.8",
        "bias-0.8-draw2",
        "bias-0.8-draw3",
    ]
    path.write_text("draws: {blur-1.0: 2}")
    with pytest.raises(InputError, match="draws of a random kind"):
        load_study(path)
