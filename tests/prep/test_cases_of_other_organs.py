"""Finding and corrupting the cases of tasks other than BraTS."""

import logging

import numpy as np
import pytest
import SimpleITK
from scipy import ndimage

from segrely.core.errors import InputError
from segrely.core.image.foreground import cropped
from segrely.core.task.descriptions import task_of
from segrely.core.task.labels import read_reference
from segrely.core.task.schemes import scheme_of_task
from segrely.prep.corruptions.corrupter import Corrupter
from segrely.prep.phantoms import make_task_phantom
from segrely.schemas.conditions import parse_condition
from segrely.schemas.study import preset_for
from tests.helpers import open_cohort, save, volume


def task_with(*channels, **more):
    return task_of({"channels": list(channels), "labels": {"left": 1, "right": 7}, **more}, "test")


@pytest.mark.parametrize(
    ("channels", "scans", "reference", "patterns"),
    [
        (["T2"], ["imagesTr/amos_000#.nii.gz"], "labelsTr/amos_000#.nii.gz", ""),
        (["T2"], ["imagesTr/a#_0000.nii.gz"], "labelsTr/a#.nii.gz", ""),
        (["T2"], ["images/a#.nii.gz"], "masks/a#.nii.gz", ""),
        (["CT"], ["case_#/imaging.nii.gz"], "case_#/segmentation.nii.gz", ""),
        (["CT"], ["a#.nii"], "a#_mask.nii", ""),
        (
            ["T2", "ADC"],
            ["imagesTr/a#_0000.nii.gz", "imagesTr/a#_0001.nii.gz"],
            "labelsTr/a#.nii.gz",
            "",
        ),
        (["T2", "ADC"], ["imagesTr/a#.nii.gz"], "labelsTr/a#.nii.gz", ""),
        (["T2", "ADC"], ["a#/a#_t2.nii.gz", "a#/a#_adc.nii.gz"], "a#/a#_seg.nii.gz", ""),
        (["T2", "ADC"], ["a#/x.nii", "a#/y.nii"], "a#/z.nii", "{T2: x, 1: y, seg: z}"),
    ],
)
def test_layouts(tmp_path, caplog, channels, scans, reference, patterns):
    task = task_with(*channels)
    phantoms = [make_task_phantom(task, 0, number) for number in range(3)]
    for number, phantom in enumerate(phantoms):
        arrays = [scan.stored for scan in phantom.scans]
        arrays = [np.stack(arrays, -1)] if len(scans) < len(arrays) else arrays
        for name, array in zip(
            [*scans, reference], [*arrays, phantom.reference.stored], strict=True
        ):
            save(tmp_path / name.replace("#", str(number)), array)
    (tmp_path / "site.yaml").write_text(f"patterns: {patterns or {}}")
    with caplog.at_level(logging.WARNING):
        cases = open_cohort(tmp_path, task=task)
    assert not caplog.text
    for case, phantom in zip(cases, phantoms, strict=True):
        loaded = case.load()
        for found, made in zip(
            (*loaded.scans, loaded.reference), (*phantom.scans, phantom.reference), strict=True
        ):
            np.testing.assert_array_equal(found.stored, made.stored)
        assert case.info.population == ""


def test_a_stray_label_and_ct_that_is_not_in_hounsfield_units(tmp_path):
    task = task_with("CT")
    phantom = make_task_phantom(task, 0, 0)
    save(tmp_path / "a_0000.nii.gz", phantom.scans[0].stored + 1024)
    save(tmp_path / "a_seg.nii.gz", phantom.reference.stored)
    with pytest.raises(InputError, match="are no Hounsfield units"):
        open_cohort(tmp_path, task=task)
    save(tmp_path / "a_seg.nii.gz", phantom.reference.stored * 2)
    with pytest.raises(InputError, match="label 2, 14, and the task has only 0, 1, 7"):
        open_cohort(tmp_path, task=task)


def test_slicers_segments_count_by_their_names(tmp_path):
    image = SimpleITK.GetImageFromArray(np.arange(27, dtype=np.uint8).reshape(3, 3, 3) % 3)
    for number, name in enumerate(["Right", "left"]):
        for key, value in {"ID": name, "Name": name, "Layer": 0, "LabelValue": number + 1}.items():
            image.SetMetaData(f"Segment{number}_{key}", str(value))
    SimpleITK.WriteImage(image, tmp_path / "a.seg.nrrd")
    found, _ = read_reference(tmp_path / "a.seg.nrrd", scheme_of_task(task_with("T2")))
    assert found.stored[:, 0, 0].tolist() == [0, 7, 1]


def corrupted(task, arrays, name):
    scans = [volume(np.asfortranarray(each)) for each in arrays]
    found, strength = Corrupter(scans, cropped(scans), seed=0, version=2, task=task).on_grid(
        parse_condition(name)
    )
    return [scan.values() for scan in found], strength


def test_ct_gets_noise_in_hounsfield_units_everywhere_and_no_bias_field():
    task = task_with("CT", "PET=mr")
    ct, pet = (scan.stored.copy() for scan in make_task_phantom(task, 0, 0).scans)
    ct[:5], pet[:5] = 0, 0
    (noisy, _), _ = corrupted(task, [ct, pet], "noise-0.1")
    assert [np.std(part) for part in (noisy - ct, noisy[:5])] == pytest.approx([20, 20], rel=0.03)
    (same, biased), _ = corrupted(task, [ct, pet], "bias-0.8")
    assert ((same == ct).all(), (biased == pet).all()) == (True, False)


@pytest.mark.parametrize("channel", ["CT", "T2"])
def test_a_scan_that_ends_inside_the_body_keeps_its_edges(channel):
    task, scan = (
        task_with(channel, channel),
        np.random.RandomState(0).uniform(500, 900, (9, 10, 11)).astype(np.float32),
    )
    (blurred, _), _ = corrupted(task, [scan, scan], "blur-1.0")
    np.testing.assert_allclose(blurred, ndimage.gaussian_filter(scan, 1, mode="nearest"), atol=0.02)
    (still, moved), _ = corrupted(task, [scan, scan], "misalign-2.0")
    assert ((still == scan).all(), (moved == scan).all(), moved.min() > 499) == (True, False, True)


@pytest.mark.parametrize("channels", [["T2"], ["CT"], ["T2", "CT", "DWI", "ADC", "PET"]])
def test_every_condition_of_a_preset_changes_the_scans(channels):
    task = task_with(*channels)
    arrays = [scan.stored for scan in make_task_phantom(task, 0, 0).scans]
    for condition in preset_for("extended", task).conditions[1:]:
        assert corrupted(task, arrays, condition.name)[1].change > 0, condition
