"""The corruptions of photographs, and the presets that hold them."""

import imagecodecs
import numpy as np
import pytest
from scipy import signal

from segrely.core.errors import InputError
from segrely.core.image.boxes import Crop
from segrely.core.image.foreground import MaskedChannel, cropped
from segrely.core.image.volume import photo_grid
from segrely.core.task.brats import BRATS
from segrely.core.task.descriptions import task_of
from segrely.metrics.summaries.audit import fit_baseline
from segrely.metrics.summaries.paired import severity_weights
from segrely.prep.corruptions.corrupter import Corrupter
from segrely.schemas.conditions import CLEAN, parse_condition
from segrely.schemas.study import PRESETS, preset_for, study_from_document

RGB, GREY = (
    task_of({"channels": [f"{name}=photo" for name in names], "labels": {"vessel": 1}}, "test")
    for names in ("RGB", "L")
)
# All arrays here are (row, column) or (row, column, colour).
ROWS, COLUMNS = np.indices((48, 61))
VIEW, EVERYWHERE = np.hypot(ROWS - 24, COLUMNS - 33) < 21, ROWS >= 0
_WAVES = np.sin(ROWS[..., None] / 3 + COLUMNS[..., None] / [2, 5, 7])
IMAGE = ([170, 110, 60] + [40, 20, 10] * _WAVES).astype(np.uint8)
EXTENDED = [condition.name for condition in preset_for("extended", RGB).conditions[1:]]


def corrupter_of(image, view):
    planes = np.atleast_3d(image) * view[..., None]
    inside, grid = Crop(view.T[..., None]).trimmed(), photo_grid(*view.T.shape)
    scans = [MaskedChannel(plane[..., None], grid, field_of_view=inside) for plane in planes.T]
    return Corrupter(scans, cropped(scans), seed=0, version=2, task=RGB if scans[1:] else GREY)


def corrupted(name, image=IMAGE, view=VIEW):
    scans, _ = corrupter_of(image, view).on_grid(parse_condition(name))
    assert {(scan.stored.dtype, scan.is_scaled) for scan in scans} == {(image.dtype, False)}
    return np.array([scan.stored[..., 0] for scan in scans], float).T


@pytest.mark.parametrize("name", EXTENDED)
def test_only_the_view_changes_by_the_recorded_amount_in_memory_as_in_files(name):
    after = corrupted(name)
    assert not after[~VIEW].any()
    crop, strength = corrupter_of(IMAGE, VIEW).under(parse_condition(name))
    assert np.array_equal(np.transpose([crop.on_grid(n).stored[..., 0] for n in range(3)]), after)
    change = np.sqrt(((after - IMAGE)[VIEW] ** 2).mean() / IMAGE[VIEW].var(axis=0).mean())
    assert strength.change == pytest.approx(change, abs=1e-6)
    assert change > 0.05


def test_black_pixels_in_view_are_altered_too():
    image = IMAGE * (COLUMNS > 30)[..., None]
    assert corrupted("noise-0.5", image)[VIEW & (COLUMNS <= 30)].any(axis=1).mean() > 0.8


def test_each_case_and_draw_has_its_own_light():
    image, other = IMAGE[..., 0], IMAGE[..., 0] + (ROWS == 24)
    first, *others = (
        corrupted("light-0.5" + d, i) for d, i in (("", image), ("", other), ("-draw2", image))
    )
    assert all(np.abs(first - each)[VIEW].mean() > 5 for each in others)


def test_noise_is_as_strong_in_every_colour_and_independent():
    spread = np.sqrt(IMAGE[EVERYWHERE].var(axis=0).mean())
    z = (corrupted("noise-0.5", view=EVERYWHERE) - IMAGE)[EVERYWHERE] / spread / 0.5
    np.testing.assert_allclose(z.T @ z / len(z), np.eye(3), atol=0.08)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_values_are_clipped_to_the_files_range(dtype):
    white = np.iinfo(dtype).max
    image = ((ROWS % 2) * white).astype(dtype)
    after = corrupted("noise-0.2", image, EVERYWHERE)[..., 0]
    assert np.mean(after == image) == pytest.approx(0.5, abs=0.05)
    assert np.abs(after - image).max() < white / 2


def test_blur_is_the_gaussian_mean_of_the_pixels_in_view():
    kernel = np.outer(*[signal.windows.gaussian(17, 2)] * 2)
    sums = [
        signal.convolve2d(plane * VIEW, kernel, "same")[VIEW] for plane in IMAGE.transpose(2, 0, 1)
    ]
    expected = sums / signal.convolve2d(VIEW, kernel, "same")[VIEW]
    assert np.array_equal(corrupted("blur-2.0")[VIEW], np.rint(expected.T))


@pytest.mark.parametrize("name", ["blur-3.0", "jpeg-10"])
def test_the_rim_does_not_darken(name):
    even = np.full_like(IMAGE, 128)
    assert (corrupted(name, even)[VIEW] == 128).all()


@pytest.mark.parametrize(
    ("dtype", "gain", "white"),
    [(np.uint8, 1, 255), (np.uint16, 257, 65535), (np.uint16, 16, 4095), (np.float32, 1, 209)],
)
def test_one_gamma_holds_for_all_colours(dtype, gain, white):
    image = IMAGE.astype(dtype) * gain
    expected = white * (image[VIEW] / white) ** 0.5
    found = corrupted("gamma-0.5", image)[VIEW]
    np.testing.assert_allclose(found, expected, atol=1e-3 if dtype == np.float32 else 0.5)


def test_light_is_one_cubic_field_for_all_colours():
    image = IMAGE * np.uint16(100)
    fields = (corrupted("light-0.5", image)[VIEW] / image[VIEW] - 1) / 0.5
    np.testing.assert_allclose(fields, fields[:, [0, 0, 0]], atol=1e-3)
    terms = np.transpose(
        [ROWS[VIEW] ** a * COLUMNS[VIEW] ** b for a in range(4) for b in range(4 - a)]
    )
    np.testing.assert_allclose(terms @ np.linalg.lstsq(terms, fields)[0], fields, atol=1e-3)
    assert 0.5 < np.abs(fields).max() < 1.001


@pytest.mark.parametrize("quality", [10, 60])
@pytest.mark.parametrize("image", [IMAGE, IMAGE[..., 0].copy()], ids=["colour", "grey"])
def test_jpeg_agrees_with_imagecodecs(image, quality):
    file = imagecodecs.jpeg8_encode(image, quality, subsampling="420" if image.ndim == 3 else None)
    expected = np.atleast_3d(imagecodecs.jpeg8_decode(file))
    found = corrupted(f"jpeg-{quality}", image, EVERYWHERE)
    assert np.abs(found - expected).mean() < 0.1 * np.abs(found - np.atleast_3d(image)).mean()


def test_jpeg_gives_its_8_bits_to_the_part_of_16_that_is_used():
    image = IMAGE[..., 0].copy()
    image[24, 33] = 255
    assert np.array_equal(
        corrupted("jpeg-30", image * np.uint16(16)), 16 * corrupted("jpeg-30", image)
    )


def test_a_lower_quality_is_more_severe():
    conditions = [c for c in preset_for("standard", RGB).conditions if c.kind == "jpeg"]
    assert [each.name for each in conditions] == ["jpeg-60", "jpeg-30", "jpeg-10"]
    weights = severity_weights(conditions)["jpeg"]
    assert weights["jpeg-60"] > weights["jpeg-30"] > weights["jpeg-10"]
    assert CLEAN.severity < conditions[0].severity
    with pytest.raises(InputError, match="whole number"):
        parse_condition("jpeg-30.5")


@pytest.mark.parametrize("name", PRESETS)
def test_presets_give_photographs_what_suits_them(name):
    study = preset_for(name, RGB)
    assert (len(study.conditions) > 1) == (len(PRESETS[name].conditions) > 1)
    assert {c.kind for c in study.conditions} <= {
        "clean",
        "noise",
        "blur",
        "gamma",
        "light",
        "jpeg",
    }
    assert study_from_document(study.as_document(), "study.yaml") == study


def test_a_baseline_of_photographs_serves_a_quick_audit():
    study = preset_for("standard", RGB)
    names = [condition.name for condition in study.conditions[1:]]
    baseline = fit_baseline(
        [(f"P{n}", dict.fromkeys(names, 0.9)) for n in range(12)], names, study, 0.1
    )
    quick = tuple(condition.name for condition in preset_for("quick", RGB).conditions[1:])
    assert quick in [summary.conditions for summary in baseline.summaries]


@pytest.mark.parametrize(
    ("task", "name"),
    [
        *((RGB, name) for name in ("missing-0000", "misalign-2", "thick-3", "bias-0.5")),
        *((BRATS, name) for name in ("jpeg-30", "light-0.5")),
    ],
)
def test_kinds_of_scans_and_of_photographs_are_kept_apart(task, name):
    with pytest.raises(InputError, match="makes no sense"):
        study_from_document({"conditions": [name]}, "study.yaml", task)
