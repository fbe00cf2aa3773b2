"""Public data sets of other organs as they are downloaded, and the patterns offered for others."""

import logging
import re

import numpy as np
import pytest

from segrely.core.cases.case_files import default_patient
from segrely.core.errors import InputError
from segrely.core.task.descriptions import task_of
from segrely.prep.intake.cohort import RawCohort, examine_cohort
from segrely.schemas.cohort.site_files import read_cohort
from segrely.schemas.cohort.training import CaseIdentity, MemberSplit
from tests.helpers import open_cohort, save
from tests.tiny import write_case

SHAPE = (9, 8, 7)


def task_with(*channels):
    return task_of({"channels": list(channels), "labels": {"kidney": 1, "tumor": 2}}, "test")


def labels_of(number):
    labels = np.zeros(SHAPE, np.uint8)
    labels[1:3, 2:5, 2:5], labels[3 : 4 + number, 2:5, 2:5] = 1, 2
    return labels


def scan_of(number, channel=0):
    return np.random.RandomState(10 * number + channel).randint(1, 300, SHAPE).astype(np.int16)


def write(root, scans, reference, others=(), cases=3):
    """A # stands for the case's number. Other files hold a mask of no case."""
    for number in range(cases):
        arrays = {name: scan_of(number, channel) for channel, name in enumerate(scans)}
        arrays |= dict.fromkeys(others, np.ones(SHAPE, np.uint8))
        if isinstance(reference, str):
            arrays[reference] = labels_of(number)
        else:
            arrays |= {n: np.uint8(labels_of(number) == v) for v, n in enumerate(reference, 1)}
        for name, array in arrays.items():
            save(root / f"{name.replace('#', str(number))}.nii.gz", array)


def assert_read_rightly(cases, count=3):
    assert len(cases) == count
    for number, case in enumerate(each.load() for each in cases):
        np.testing.assert_array_equal(case.reference.stored, labels_of(number))
        for channel, scan in enumerate(case.scans):
            np.testing.assert_array_equal(scan.stored, scan_of(number, channel))


def structures(folder):
    return [f"{folder}/kidney", f"{folder}/Tumor"]


RATED = ["kidney_instance-1_annotation-1", "tumor_instance-2_annotation-3"]
DOWNLOADS = {
    "KiTS19": ("data/c_#/imaging", "data/c_#/segmentation", []),
    "KiTS21": (
        "data/c_#/imaging",
        "data/c_#/aggregated_MAJ_seg",
        [
            "data/c_#/aggregated_AND_seg",
            "data/c_#/aggregated_OR_seg",
            "data/c_#/segmentation_samples/group_1/sample_0000",
            *(f"data/c_#/segmentations/{name}" for name in RATED),
        ],
    ),
    "KiTS23": (
        "dataset/c_#/imaging",
        "dataset/c_#/segmentation",
        [f"dataset/c_#/instances/{name}" for name in RATED],
    ),
    "TotalSegmentator": ("c_#/ct", structures("c_#/segmentations"), ["c_#/segmentations/sacrum"]),
    "AbdomenAtlas": ("c_#/ct", structures("c_#/segmentations"), ["c_#/combined_labels"]),
    "only combined": ("c_#/ct", "c_#/combined_labels", []),
    "structures beside the scan": ("c_#/ct", structures("c_#"), ["c_#/vertebrae_T2", "c_#/sacrum"]),
    "structures in any folder": ("c_#/ct", structures("c_#/drawn"), []),
    "structures in another tree": ("images/c_#", structures("labels/c_#"), []),
    "a label map among masks": ("c_#/ct", "c_#/masks/seg", structures("c_#/masks")),
    "a label map beside structures": ("c_#/ct", "c_#/seg", structures("c_#")),
}


@pytest.mark.parametrize("name", DOWNLOADS)
def test_downloads_need_no_renaming(tmp_path, caplog, name):
    scan, reference, others = DOWNLOADS[name]
    write(tmp_path, [scan], reference, others)
    with caplog.at_level(logging.WARNING):
        cases = open_cohort(tmp_path, task=task_with("T2"))
    assert not caplog.text
    assert [case.info.case for case in cases] == ["c_0", "c_1", "c_2"]
    assert_read_rightly(cases)


@pytest.mark.parametrize(
    ("scan", "reference", "phases", "film"),
    [
        ("training/p#/p#_@", "training/p#/p#_@_gt", ("frame01", "frame12"), "training/p#/p#_4d"),
        ("imagesTr/p#_@_0000", "labelsTr/p#_@", ("frame01", "frame09"), None),
        ("p#/p#_@", "p#/p#_@_gt", ("SA_ED", "SA_ES"), "p#/p#_SA_CINE"),
    ],
)
def test_two_phases_are_cases_of_one_patient(tmp_path, caplog, scan, reference, phases, film):
    for number in range(4):
        patient, phase = str(number // 2), phases[number % 2]
        files = {scan: scan_of(number), reference: labels_of(number)}
        files |= {film: np.ones((*SHAPE, 3), np.int16)} if film else {}
        for name, array in files.items():
            save(tmp_path / f"{name.replace('#', patient).replace('@', phase)}.nii.gz", array)
    with caplog.at_level(logging.WARNING):
        cases = open_cohort(tmp_path, task=task_with("cine"))
    assert not caplog.text
    assert [case.info.patient for case in cases] == ["p0", "p0", "p1", "p1"]
    assert_read_rightly(cases, 4)


def test_a_phase_is_no_patient_anywhere(tmp_path):
    names = ["A0S9V9_frame00", "007_LA_ES", "P1_visit2_ED", "FRED", "case_ES2", "frame_01"]
    assert [*map(default_patient, names)] == ["A0S9V9", "007", "P1", *names[3:]]
    split = MemberSplit(0, None, (CaseIdentity("patient001_frame01", None),), ())
    assert split.trained_on(CaseIdentity("patient001_frame12", None))
    assert not split.trained_on(CaseIdentity("patient002_frame01", None))
    with pytest.raises(InputError, match="differ only in a date"):
        read_cohort([tmp_path], ["P7_2020_ED", "P7_2021_ED"], task=task_with("cine"))


def paste(root, message):
    (line,) = re.findall(r"patterns: \{.*", message)
    (root / "site.yaml").write_text(line)


@pytest.mark.parametrize(
    ("channels", "scans", "reference", "others"),
    [
        (["T2"], ["volume-#"], "segmentation-#", []),
        (["T2"], ["img/img000#"], "label/label000#", []),
        (["T2"], ["raw/sub-v#/sub-v#_t2"], "derived/sub-v#/sub-v#_seg-vert_msk", []),
        (["T2"], ["c#/lgemri"], "c#/laendo", ["c#/lawall"]),
        (["T2"], ["c#/venous"], structures("c#/segmentations"), []),
        (["T2"], ["c#/t2"], "c#/drawn", []),
        (["T2"], ["c#/t2"], "c#/label", ["c#/seg"]),
        (["T2"], ["one/c#"], "two/c#", []),
        (["T2"], ["c#/c#"], "c#/c#_outline", []),
        (["T2", "ADC"], ["c#/c#_t2_tra", "c#/c#_adc_map"], "c#/c#_seg", []),
        (["x: y", "on"], ["c#/first", "c#/second"], "c#/truth", []),
    ],
)
def test_the_offered_line_works(tmp_path, channels, scans, reference, others):
    task = task_with(*channels)
    write(tmp_path, scans, reference, others)
    with pytest.raises(InputError) as refusal:
        open_cohort(tmp_path, task=task)
    paste(tmp_path, str(refusal.value))
    assert_read_rightly(open_cohort(tmp_path, task=task))


def test_no_line_is_offered_where_a_scan_is_really_missing(tmp_path):
    write(tmp_path, ["c#_t2_tra"], "c#_seg")
    with pytest.raises(InputError) as refusal:
        open_cohort(tmp_path, task=task_with("T2", "ADC"))
    assert "patterns: {" not in str(refusal.value)


def test_the_offered_line_keeps_the_patterns_that_the_site_has(tmp_path):
    write(tmp_path, ["c#/venous"], "c#/drawn", ["c#/a_draft"])
    (tmp_path / "site.yaml").write_text("patterns: {seg: drawn}")
    with pytest.raises(InputError) as refusal:
        open_cohort(tmp_path, task=task_with("T2"))
    paste(tmp_path, str(refusal.value))
    assert_read_rightly(open_cohort(tmp_path, task=task_with("T2")))
    write_case(brats := tmp_path / "brats", "P1_{}.nii", 0, ["a", "t1c", "t2w", "darkfluid", "seg"])
    (brats / "site.yaml").write_text('patterns: {t1n: "*_a"}')
    with pytest.raises(InputError) as refusal:
        open_cohort(brats)
    assert 'patterns: {t1n: "*_a", t2f: "*_darkfluid"}' in str(refusal.value)


def test_check_stops_with_the_line_where_masks_would_pass_for_scans(tmp_path):
    write(tmp_path, ["volume-#"], "outline-#")
    with pytest.raises(InputError, match="as few values as a mask") as refusal:
        examine_cohort(RawCohort(tmp_path, task=task_with("T2")), 1, "optional")
    paste(tmp_path, str(refusal.value))
    assert_read_rightly(open_cohort(tmp_path, task=task_with("T2")))
