"""Those that convert or predict a case anew. scripts/check-clinical runs these."""

import shutil

import numpy as np
import pydicom
import pytest

from segrely import app
from segrely.app.cubes import tasks
from segrely.core.image.volume import Grid, Volume
from segrely.schemas.cohort.conversion import read_conversion
from segrely.schemas.predictions.mask_notes import MaskNote
from tests.app.conversion import hospital
from tests.app.conversion.conftest import CASE, SPACING_MM, read_back
from tests.app.conversion.hospital import CHANNELS, TAGS, dice, save_native, write_series
from tests.app.conversion.segs import exported_seg
from tests.helpers import DEMO_ENSEMBLE, file_bytes, load, rewrite

pytestmark = pytest.mark.clinical


def test_a_lost_file_is_made_again_to_the_byte_beside_a_case_that_stops(convert, site):
    before = file_bytes(site / "raw" / CASE)
    (site / "raw" / CASE / f"{CASE}-t2w.nii.gz").unlink()
    write_series(
        site / "pacs" / "B", np.ones((2, 2, 12)), hospital.FLIP, patient="B", **TAGS["t2w"]
    )
    code, out, err = convert("--workers", 2)
    assert (code, file_bytes(site / "raw" / CASE)) == (0, before)
    assert "Stopped, as the warnings above say: P4220-0002_visit1" in out
    assert "Case P4220-0002_visit1 is stopped: its T1 without contrast (t1n) and" in err
    assert "and FLAIR (t2f) are missing" in (site / "raw" / "review.html").read_text()
    assert not (site / "raw" / "P4220-0002_visit1").exists()


def test_the_cubes_take_a_converted_cohort_and_no_marker_reaches_their_files(site):
    (site / "study.yaml").write_text("preset: clean")
    shared = {"labels_path": site / "raw", "parameters_file": site / "study.yaml"}
    tasks.prepare(
        data_path=site / "raw",
        output_path=site / "out" / "data",
        output_labels_path=site / "out" / "labels",
        report_file=site / "out" / "report.yaml",
        **shared,
    )
    masks = app.predict(site / "out" / "data", models=DEMO_ENSEMBLE, out=site / "out" / "masks")
    app.evaluate(masks, labels=site / "out" / "labels", out=site / "out" / "results")
    assert "P4220" not in (site / "out" / "results" / "submission.yaml").read_text()
    assert hospital.marked_files(site / "out") == []


def test_native_nifti_with_a_stranger_among_its_scans_is_doubtful_and_first(convert, site, head):
    folder = site / "nifti" / "Smith"
    for channel in CHANNELS:
        values, affine = head.native(channel, SPACING_MM)
        noise = np.random.RandomState(0).rand(*values.shape)
        save_native(folder / f"{channel}.nii.gz", noise if channel == "t2w" else values, affine)
    save_native(site / "masks" / "Smith.nii", *head.native("t1n", SPACING_MM, "brain"))
    code, out, _ = convert("--brain-masks", "masks", source="nifti")
    assert (code, f"Kept from an earlier run, and not in this one: {CASE}" in out) == (
        0,
        True,
    )
    assert (
        "The T2 may be misaligned" in read_conversion(site / "raw" / "P4220-0002_visit1").doubts[0]
    )
    errors = hospital.errors_mm(site / "raw" / "P4220-0002_visit1", head)
    assert max(errors["t1n"], errors["t1c"], errors["t2f"]) < 2.5
    page = (site / "raw" / "review.html").read_text()
    assert page.index('id="P4220-0002_visit1"') < page.index(f'id="{CASE}"')


def test_a_seg_is_carried_along_from_the_scan_that_it_refers_to(convert, site, head):
    study = site / "pacs" / "study"
    (study / "tumour-seg.nii.gz").unlink()
    labels, affine = head.native("t2f", SPACING_MM, "seg")
    mask = Volume(labels, Grid(labels.shape, affine, SPACING_MM))
    drawn = exported_seg(mask, read_back(study / "t2f")[1], MaskNote("prediction"))
    (path := site / "pacs" / "drawn.dcm").write_bytes(drawn)
    assert convert()[0] == 0
    assert not (site / "raw" / CASE / f"{CASE}-seg.nii.gz").exists()
    seg = pydicom.dcmread(path)
    seg.Manufacturer = "Another maker"
    for segment in seg.SegmentSequence:
        segment.SegmentLabel = f"{hospital.MARKER} {segment.SegmentNumber}"
    seg.save_as(path)
    code, _, err = convert()
    assert (code, "do not tell their tissues" in err, hospital.MARKER in err) == (2, True, False)
    code, _, err = convert("--scheme", "core=2,oedema=1,enhancing=3")
    assert (code, "a program made it" in err) == (0, True)
    carried = load(site / "raw" / CASE / f"{CASE}-seg.nii.gz")
    assert dice(carried == 1, head.arrays["seg"] == 2) > 0.75


def test_a_mask_of_another_cohort_does_not_land_on_this_patient(cli, export, site):
    predict = ("--model", DEMO_ENSEMBLE, "--study", "clean", "--workers", 1)
    assert cli("predict", "raw", "--out", "own", *predict)[0] == 0
    assert export(masks="own")[0] == 0
    rewrite(shutil.copytree("raw", site / "other") / CASE / f"{CASE}-t2w.nii.gz", np.sqrt)
    assert cli("predict", "other", "--out", "foreign", *predict)[0] == 0
    code, _, err = export(masks="foreign")
    assert (code, "predicted from other scans" in err) == (2, True)
