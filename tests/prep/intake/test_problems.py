"""What `segrely check` says of each fault, and what a run then does."""

import json
import os
import shutil

import numpy as np
import pytest
from scipy import ndimage

from segrely import app
from segrely.core.cases.scans import read_scans
from segrely.core.errors import InputError
from segrely.core.image.foreground import foreground_of
from segrely.core.task.brats import BRATS
from segrely.prep.intake import quality_checks
from segrely.prep.intake.cohort import RawCohort, examine_cohort
from segrely.prep.intake.search import find_cases
from tests.helpers import file_bytes, open_cohort, rewrite
from tests.tiny import ROLES, write_case, write_cohort


@pytest.fixture
def raw(tmp_path):
    return write_cohort(tmp_path / "raw")


def file_of(raw, role, case="P1"):
    return raw / case / f"{case}-{role}.nii.gz"


def changed(role, change):
    return lambda raw: rewrite(file_of(raw, role), change)


def as_dicom(raw):
    shutil.rmtree(raw / "P1")
    for series in ("T1", "FLAIR"):
        (raw / "P1" / series).mkdir(parents=True)
        (raw / "P1" / series / "IM0001").write_bytes(bytes(128) + b"DICM")


def as_link(raw):
    file_of(raw, "t1n").unlink()
    file_of(raw, "t1n").symlink_to("nowhere")


def in_a_corner(labels):
    labels[:] = 0
    labels[:3, :3, :3] = 2
    return labels


FAULTS = {
    "missing scan": (lambda raw: file_of(raw, "t2f").unlink(), "P1", "no FLAIR scan"),
    "missing reference": (lambda raw: file_of(raw, "seg").unlink(), "P1", "--labels"),
    "doubled scan": (
        lambda raw: shutil.copy(file_of(raw, "t1c"), raw / "P1_t1ce.nii.gz"),
        "P1_t1ce.nii.gz",
        "second contrast T1",
    ),
    "doubled reference": (
        lambda raw: shutil.copy(file_of(raw, "seg"), raw / "P1" / "gt.nii.gz"),
        "P1/P1-seg.nii.gz",
        "second reference",
    ),
    "grid": (changed("t1n", lambda scan: scan[1:]), "P1/P1-t1n.nii.gz", "its grid (19×24×19"),
    "truncated": (
        lambda raw: os.truncate(file_of(raw, "t2w"), 3000),
        "P1/P1-t2w.nii.gz",
        "truncated",
    ),
    "NaN": (changed("t1c", lambda scan: np.where(scan, scan, np.nan)), "P1/P1-t1c.nii.gz", "NaN"),
    "empty": (changed("t2f", np.zeros_like), "P1/P1-t2f.nii.gz", "every voxel is 0"),
    "stray": (changed("seg", lambda labels: labels * 3), "P1/P1-seg.nii.gz", "stray label 6"),
    "outside": (changed("seg", in_a_corner), "P1/P1-seg.nii.gz", "100% of its tumour lies outside"),
    "copy": (
        lambda raw: write_case(raw, "P1/P1-{}.nii.gz", 0),
        "P1/P1-t1n.nii.gz",
        "duplicate of P0",
    ),
    "scan twice": (
        lambda raw: shutil.copy(file_of(raw, "t1n"), file_of(raw, "t1c")),
        "P1/P1-t1c.nii.gz",
        "same scan as the T1 scan of P1",
    ),
    "DICOM": (as_dicom, "P1", "dcm2niix"),
    "renamed DICOM": (
        lambda raw: file_of(raw, "t1n").write_bytes(bytes(128) + b"DICM" + bytes(999)),
        "P1/P1-t1n.nii.gz",
        "dcm2niix",
    ),
    "dead link": (as_link, "P1/P1-t1n.nii.gz", "leads nowhere"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_case_is_named_stops_a_run_and_can_be_skipped(raw, tmp_path, cli, fault):
    damage, source, words = FAULTS[fault]
    damage(raw)
    before = file_bytes(raw)
    code, _, err = cli("check", raw)
    assert code == 2
    for expected in (f"Error: {raw / source}: ", words, "Fix: ", "--skip-bad", "Estimated time"):
        assert expected in err
    with pytest.raises(InputError):
        app.prepare(raw, out=tmp_path / "site")
    assert not (tmp_path / "site").exists()
    findings = examine_cohort(RawCohort(raw, skip_bad=True, task=BRATS), 1)
    assert ([case.info.case for case in findings.accept()], len(findings.bad)) == (["P0", "P2"], 1)
    assert file_bytes(raw) == before


def test_all_problems_come_at_once_even_within_a_case(raw):
    for fault in ("missing scan", "grid", "truncated", "NaN", "stray"):
        FAULTS[fault][0](raw)
    for number in range(30):
        write_case(raw, f"Q{number}-{{}}.nii", endings=ROLES[:4])
    (raw / "cohort.csv").write_text("case,population\nP0,adult")
    (raw / "site.yaml").write_text("skipbad: true\nsheme: msd")
    with pytest.raises(InputError, match="37 problems") as error:
        app.check(raw)
    assert str(error.value).count("Fix: ") == 38
    assert "Did you mean 'scheme'" in str(error.value)


def test_site_yaml_skips_bad_cases_and_the_labels_count_them(raw, tmp_path):
    FAULTS["NaN"][0](raw)
    (raw / "site.yaml").write_text("Skip-Bad: yes")
    labels = app.prepare(raw, out=tmp_path / "site", study="clean") / "labels"
    preparation = json.loads((labels / "preparation.json").read_text())
    assert (preparation["samples"], preparation["skipped_cases"]) == (2, 1)


def test_two_cases_that_share_one_scan_are_both_bad(raw):
    shutil.copy(file_of(raw, "t2w", "P0"), file_of(raw, "t2w"))
    assert examine_cohort(RawCohort(raw, task=BRATS), 1).bad.keys() == {"P0", "P1"}


def test_a_wrong_scheme_is_not_skipped_as_bad_cases(raw):
    for case in ("P0", "P1"):
        rewrite(file_of(raw, "seg", case), lambda labels: labels + (labels == 3))
    with pytest.raises(InputError, match=r"(?s)stray label 4.*--scheme"):
        open_cohort(raw, skip_bad=True)


def test_a_case_under_unknown_names_is_not_lost_in_silence(raw, caplog):
    write_case(raw, "R/{}.nii", 3, ("mprage", "mprage_km", "tse", "tirm", "drawn"))
    assert len(open_cohort(raw)) == 3
    assert "belongs to no case, and is not read (5 such files)" in caplog.text


def test_dicom_counts_as_one_bad_case_beside_its_mask_and_as_none_beside_its_scans(raw):
    as_dicom(raw)
    shutil.copytree(raw / "P1", raw / "dicom" / "P0")
    shutil.copy(file_of(raw, "seg", "P0"), file_of(raw, "seg"))
    bad = examine_cohort(RawCohort(raw, task=BRATS), 1).bad
    assert (list(bad), "dcm2niix" in bad["P1"][-1].fix) == (["P1"], True)


def test_a_folder_of_dicom_alone_names_a_converter(tmp_path):
    (tmp_path / "1.2.840.1").write_bytes(bytes(128) + b"DICM")
    with pytest.raises(InputError, match="dcm2niix"):
        app.check(tmp_path)


def with_a_head(scan, layers):
    """`layers` are the brightness, against the brain's, of each shell of voxels around it."""
    foreground, level = scan != 0, np.median(scan[scan != 0])
    distance = np.ceil(ndimage.distance_transform_edt(~foreground))
    for number, brightness in enumerate(layers, start=1):
        scan[distance == number] = level * brightness
    return scan


@pytest.mark.parametrize(
    ("roles", "change", "words"),
    [
        (ROLES[:4], lambda scan: with_a_head(scan, (0.2, 1.0)), "skull may still be present"),
        (ROLES[:4], lambda scan: with_a_head(scan, (2.0,)), "skull may still be present"),
        (["t2w"], lambda scan: with_a_head(scan, (1, 1)), "t2w covers far more"),
        (ROLES[:4], lambda scan: scan + 5, "background is not 0"),
        (["seg"], lambda labels: labels[::-1], "mirrored against the scans: flipped left to right"),
    ],
)
def test_a_guess_stops_a_lone_case_and_is_a_warning_beside_a_sound_one(
    cohort, tmp_path, cli, roles, change, words
):
    case = shutil.copytree(cohort / "Phantom-00000", tmp_path / "Phantom-00000")
    for role in roles:
        rewrite(file_of(tmp_path, role, case.name), change)
    code, _, err = cli("check", case)
    assert (code, words in err.partition("Error: ")[2]) == (2, True)
    shutil.copytree(cohort / "Phantom-00001", tmp_path / "Phantom-00001")
    code, out, err = cli("check", tmp_path)
    assert (code, "Warnings to look into: 1" in out) == (0, True)
    assert f"Warning: {case}" in err
    assert words in err


def test_the_estimate_of_the_disk_is_near_what_prepare_writes(cohort, tmp_path):
    megabytes = float(app.check(cohort).partition("writes ")[2].split()[0])
    written = sum(map(len, file_bytes(app.prepare(cohort, out=tmp_path)).values()))
    assert megabytes == pytest.approx(written / 1e6, rel=0.3)


def test_only_a_prepared_sample_may_have_an_empty_channel_and_only_one(tmp_path):
    paths = write_case(tmp_path, "BraTS-REL-00001-000-{}.nii")
    (sample,) = find_cases(tmp_path, BRATS, references="unread").complete_cases()
    rewrite(paths["t1c"], np.zeros_like)
    assert [scan.stored.any() for scan in read_scans(sample)] == [True, False, True, True]
    rewrite(paths["t2f"], np.zeros_like)
    with pytest.raises(InputError, match="every voxel is 0"):
        read_scans(sample)


@pytest.mark.real_cases
def test_real_cases_raise_no_guess_until_one_is_mirrored(test_data, caplog):
    cases = open_cohort(test_data / "data/cases", workers=None)
    assert "WARNING" not in caplog.text
    case = cases[0].load()
    mirrored = quality_checks.labelled_voxels(case.reference.stored[::-1])
    assert (
        "left to right"
        in quality_checks.mirroring(mirrored, case.scans[3].stored, foreground_of(case.scans))[0]
    )


def test_one_case_of_another_scheme_is_skipped_only_once_the_scheme_is_declared(raw):
    rewrite(file_of(raw, "seg"), lambda labels: labels + (labels == 3))
    with pytest.raises(InputError, match=r"(?s)stray label 4.*--scheme"):
        open_cohort(raw, skip_bad=True)
    (raw / "site.yaml").write_text("scheme: brats2023")
    findings = examine_cohort(RawCohort(raw, skip_bad=True, task=BRATS), 1)
    assert (len(findings.accept()), len(findings.bad)) == (len(findings.inspections) - 1, 1)


@pytest.mark.parametrize(
    ("name", "warns"),
    [
        ("P0_2/mprage.nii", True),
        ("P0_2_mprage.nii", True),
        ("P7.tar.gz", True),
        ("P0_followup.zip", True),
        ("P0.tgz", False),
        ("P0_nifti/adc.nii", False),
        ("P0_ADC.nii", False),
    ],
)
def test_a_name_that_only_starts_like_a_case_is_not_lost_in_silence(raw, caplog, name, warns):
    (raw / name).parent.mkdir(exist_ok=True)
    (raw / name).touch()
    assert len(find_cases(raw, BRATS, references="needed").complete_cases()) == 3
    assert ("belongs to no case" in caplog.text) == warns


def test_a_follow_up_in_dicom_is_a_bad_case(raw):
    (raw / "P1_followup/s1").mkdir(parents=True)
    (raw / "P1_followup/s1/1.dcm").write_bytes(bytes(128) + b"DICM")
    with pytest.raises(InputError, match="P1_followup: it holds DICOM"):
        find_cases(raw, BRATS, references="needed").complete_cases()


def test_a_new_prepare_does_not_delete_a_note_in_a_cases_folder(raw, tmp_path):
    site = app.prepare(raw, out=tmp_path / "site", study="clean", workers=1)
    (next((site / "labels/cases").iterdir()) / "notes.txt").write_text("mine")
    before = file_bytes(site)
    with pytest.raises(InputError, match=r"notes\.txt: it is in the way"):
        app.prepare(write_cohort(raw, 4), out=site, study="clean", workers=1)
    assert file_bytes(site) == before
