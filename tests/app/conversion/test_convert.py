import shutil
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segrely.app.conversion.folders import CohortFolder
from segrely.core.image.formats import read_volume
from segrely.core.image.volume import Grid, Volume
from segrely.core.task.schemes import parse_scheme
from segrely.prep.convert import case
from segrely.prep.convert.dicom_files import read_scan
from segrely.prep.convert.masks import Candidates, read_mask
from segrely.prep.convert.registration import resampled_labels, resampled_scan
from segrely.prep.convert.roles import suggest
from segrely.prep.convert.series import SEG, Identity, Series
from segrely.schemas.cohort.conversion import (
    grave_warnings,
    read_conversion,
    write_conversion,
)
from segrely.schemas.predictions.mask_notes import MaskNote
from tests.app.conversion import hospital
from tests.app.conversion.conftest import CASE, read_back
from tests.app.conversion.hospital import CHANNELS, TAGS, dice, write_series
from tests.app.conversion.segs import exported_seg
from tests.helpers import file_bytes, load, rewrite


def test_the_case_is_aligned_stripped_and_accepted(cli, site, head):
    case = site / "raw" / CASE
    assert max(hospital.errors_mm(case, head).values()) < 2.5
    for channel in CHANNELS:
        scan, true = load(case / f"{CASE}-{channel}.nii.gz"), head.arrays[channel]
        assert dice(scan > 0, head.arrays["brain"] > 0) > 0.95
        alike = [np.corrcoef(scan[scan > 0], head.arrays[c][scan > 0])[0, 1] for c in CHANNELS]
        assert max(alike) == np.corrcoef(scan[scan > 0], true[scan > 0])[0, 1]
    assert dice(load(case / f"{CASE}-seg.nii.gz") > 0, head.arrays["seg"] > 0) > 0.85
    assert (site / "raw" / "cohort.csv").read_text().split("\n")[
        1
    ] == f"{CASE},P4220-0001,Siemens 3T"
    assert cli("check", "raw", "--study", "clean")[0] == 0


def test_a_second_run_keeps_the_case_the_input_and_what_was_typed(convert, site):
    (site / "raw" / "cohort.csv").write_text(f"case;group;population\n{CASE};Ward 3;met\n")
    before = file_bytes(site / "pacs"), file_bytes(site / "raw" / CASE)
    code, out, err = convert()
    assert (code, "Keeping 1 of 1" in err, "Converting" in err) == (0, True, False)
    assert "t2f" in err
    assert "TE 120, TR 9000, TI 2500 ms" in err
    assert hospital.MARKER not in out + err
    assert (file_bytes(site / "pacs"), file_bytes(site / "raw" / CASE)) == before
    assert f"{CASE},P4220-0001,Ward 3,met" in (site / "raw" / "cohort.csv").read_text()


@pytest.mark.parametrize(
    ("channel", "damage", "cause"),
    [
        ("t1c", lambda path: path.unlink(), "some are missing"),
        ("t1c", lambda path: path.write_bytes(path.read_bytes()[:-9]), "before its last pixel"),
        ("t2w", lambda path: path.write_bytes(path.read_bytes()[:-99]), "t2w/IM"),
    ],
)
def test_a_damaged_series_stops_its_case_and_leaves_nothing_stale(
    convert, site, channel, damage, cause
):
    files = (site / "pacs" / "study" / channel).iterdir()
    damage(next(path for path in files if pydicom.dcmread(path).InstanceNumber == 12))
    code, _, err = convert()
    assert (code, cause in err, f"pacs/study/{channel}" in err) == (2, True, True)
    assert not (site / "raw" / CASE).exists()
    assert "pacs" not in (site / "raw" / "review.html").read_text()


def test_a_file_that_a_person_added_to_a_case_is_never_lost(convert, site):
    own = shutil.copy(site / "atlas.nii.gz", site / "raw" / CASE / f"{CASE}-seg2.nii.gz")
    assert convert()[0] == 0
    (site / "pacs" / "study" / "tumour-seg.nii.gz").unlink()
    code, _, err = convert()
    assert (code, "in the way" in err, own.exists()) == (2, True, True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--out", "pacs/raw"], "only read"),
        (["--key", "pacs/key.csv"], "only read"),
        (["--key", "raw/key.csv"], "may not lie in the cohort"),
        (["--key", "other.csv"], "could pass to other patients"),
        (["--atlas", "nowhere.nii"], "no such file"),
    ],
)
def test_a_wrong_place_is_refused_before_anything_is_written(convert, site, options, cause):
    before = file_bytes(site)
    code, _, err = convert(*options)
    assert (code, cause in err, file_bytes(site)) == (2, True, before)


@pytest.mark.parametrize("plane", ["axial", "coronal", "sagittal"])
@pytest.mark.parametrize("form", ["classic", "enhanced", "rle", "jpeg-ls"])
def test_each_form_gives_its_voxels_and_a_seg_that_reads_back(tmp_path, head, form, plane):
    values, affine = head.native("t1c", (9, 7, 15), plane=plane)
    series, files = read_back(
        write_series(tmp_path / "mr", values, affine, form=form, **TAGS["t1c"])
    )
    scan = read_scan(series, files, tmp_path)
    true = Volume(np.rint(values), Grid(values.shape, affine, (9, 7, 15)))
    assert scan.reoriented("LPS").grid.matches(true.reoriented("LPS").grid)
    assert np.array_equal(scan.reoriented("LPS").stored, true.reoriented("LPS").stored)

    labels = (scan.stored % 4).astype(np.uint8)
    (tmp_path / "seg").mkdir()
    seg = exported_seg(Volume(labels, scan.grid), files, MaskNote("prediction", "Oedema net"))
    (path := tmp_path / "seg" / "a.dcm").write_bytes(seg)
    assert np.array_equal(hospital.seg_labels(path, labels.shape, scan.grid.affine), labels)
    # The names of the segments outrank a scheme.
    carried = read_mask(*read_back(path.parent), "seg", parse_scheme("msd"), Candidates({})).labels
    assert np.array_equal(resampled_labels(carried, scan.grid).stored, labels)


@given(st.tuples(*[st.integers(-3, 3)] * 3), st.sampled_from(["LPS", "RAS", "SAL"]))
def test_a_shift_by_whole_voxels_moves_values_and_labels_exactly(steps, codes):
    labels = np.pad(np.random.RandomState(0).randint(4, size=(4, 5, 3)).astype(np.uint8), 3)
    volume = Volume(labels, Grid(labels.shape, np.diag([-1.0, -2.0, 3.0, 1.0]), (1, 2, 3)))
    movement = nib.affines.from_matvec(np.eye(3), -volume.grid.affine[:3, :3] @ steps)
    for resampled in (resampled_scan, resampled_labels):
        moved = resampled(volume.reoriented(codes), volume.grid, movement).stored
        assert np.allclose(moved, np.roll(labels, steps, (0, 1, 2)), atol=1e-6)


def test_a_corrected_reference_is_never_overwritten(convert, site):
    rewrite(path := site / "raw" / CASE / f"{CASE}-seg.nii.gz", lambda a: np.roll(a, 1, 0))
    corrected = path.read_bytes()
    assert convert()[0] == 0
    (site / "pacs" / "study" / "tumour-seg.nii.gz").unlink()
    assert ("in the way" in convert()[2], path.read_bytes()) == (True, corrected)


def test_a_part_of_an_earlier_study_leaves_its_case(convert, site):
    before = file_bytes(site / "raw" / CASE)
    shutil.rmtree(site / "pacs" / "study" / "t2w")
    assert "stays as it is" in convert()[2]
    assert file_bytes(site / "raw" / CASE) == before


@pytest.mark.parametrize("name", [CASE, f"{hospital.MARKER}-A", "study"])
def test_a_later_reference_of_an_earlier_case_is_not_passed_over(convert, site, name):
    write_series(site / "later", np.ones((2, 2, 12)), hospital.FLIP, patient="B", **TAGS["t2w"])
    (site / "masks").mkdir()
    shutil.copy("pacs/study/tumour-seg.nii.gz", f"masks/{name}.nii.gz")
    for _ in range(2):
        code, _, err = convert("--labels", "masks", source="later")
        assert (code, f"a new reference of {CASE}" in err) == (2, True)


def test_a_reference_that_was_corrected_in_a_part_of_the_study_is_not_either(convert, site):
    shutil.rmtree(site / "pacs" / "study" / "t2w")
    rewrite(site / "pacs" / "study" / "tumour-seg.nii.gz", np.zeros_like)
    assert f"a new reference of {CASE}" in convert()[2]


def test_a_case_whose_roles_are_emptied_does_not_stay_to_be_scored(convert, site):
    hospital.edit_table(site / "raw" / "series.csv", lambda row: {"role": ""})
    code, _, err = convert()
    assert (code, f"it leaves out {CASE}" in err, (site / "raw" / CASE).exists()) == (2, True, True)


def test_only_signs_of_a_wrong_conversion_are_grave(site):
    folder, reference = site / "raw" / CASE, site / "raw" / CASE / f"{CASE}-seg.nii.gz"
    record, labels = read_conversion(folder), read_volume(reference)
    empty, t2 = replace(labels, stored=np.zeros_like(labels.stored)), record.scans["t2w"]
    mild = [
        *case.warnings_of_brain(800, 1, 1),
        *case.warnings_of_scans({"t2w": replace(t2, moved_mm=40)}),
        *case.warnings_of_reference(empty, empty, labels),
    ]
    of_scans = [
        *case.warnings_of_brain(1400, 0.5, 0.5),
        *[*case.warnings_of_scans({"t2w": replace(t2, sharpness=0, coverage=0.5)})][:2],
    ]
    of_reference = [
        *case.warnings_of_reference(labels, empty, labels),
        *case.warnings_of_reference(labels, labels, empty),
    ]
    assert list(map(len, (mild, of_scans, of_reference))) == [4, 4, 2]
    write_conversion(folder, replace(record, doubts=(*mild, *of_scans, *of_reference)))
    assert grave_warnings(folder, reference) == of_scans + of_reference
    assert grave_warnings(folder, None) == of_scans
    rewrite(reference, np.ones_like)
    assert grave_warnings(folder, reference) == of_scans


def test_what_was_typed_outlives_a_case_that_is_absent_for_a_while(site):
    folder, typed = CohortFolder(site / "raw"), f"case,patient,group\n{CASE},Same,Ward\n"
    (site / "raw" / "cohort.csv").write_text(typed)
    for source, target in ((site / "raw", site), (site, site / "raw")):
        shutil.move(source / CASE, target / CASE)
        folder.describe([], "")
    assert (site / "raw" / "cohort.csv").read_text() == typed


def test_the_models_own_mask_is_no_reference():
    exported = Series("s", Identity(), Path(), SEG, is_dicom=True, manufacturer="segrely")
    assert suggest(exported).role == ""
    assert suggest(replace(exported, manufacturer="Slicer")).role == "seg"
