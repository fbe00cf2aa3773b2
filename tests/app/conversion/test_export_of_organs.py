"""`export` for a cohort that keeps its native grid, with the labels of its task."""

from dataclasses import replace
from pathlib import Path

import highdicom
import nibabel as nib
import numpy as np
import pytest

from segrely import app
from segrely.core.image.volume import Volume
from segrely.prep.convert.rtstruct_reading import mask_of, read_structure_set
from segrely.schemas.predictions.mask_notes import MaskNote, write_mask
from tests.app.conversion import clinic, hospital

OUTER = MaskNote("outer", level="90%", guarantee="It holds on average.")


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """Export labels that are saved on other axes than the scan's. Gives the files' common stem."""
    monkeypatch.chdir(tmp_path)

    def run(labels, note, grid=clinic.GRID, **tags):
        clinic.write_ct(Path("pacs/ct"), affine=grid.affine, **tags)
        clinic.convert()
        case = clinic.case_of("A")
        write_mask(Path(f"pred/{case}.nii.gz"), Volume(labels, grid).reoriented("SAR"), note)
        app.export("pred", converted="raw", out="back", workers=1)
        return f"back/{case}"

    return run


def contoured(stem, grid=clinic.GRID):
    found = read_structure_set(Path(f"{stem}.rtstruct.dcm"))
    return {each.name: mask_of(found, each, grid, "").mask for each in found.structures}


@pytest.mark.parametrize("tilt", [0, pytest.param(20, marks=pytest.mark.slow)])
def test_a_prediction_returns_voxel_for_voxel_and_only_dicom_names_the_patient(exported, tilt):
    affine, labels = clinic.AFFINE.copy(), clinic.true_labels("kidney_left").astype(np.uint8)
    affine[1:3, 1] = -4 * np.cos(np.radians(tilt)), 4 * np.sin(np.radians(tilt))
    grid = replace(clinic.GRID, affine=affine)
    stem = exported(labels, MaskNote("prediction"), grid, GantryDetectorTilt=tilt)
    masks = contoured(stem, grid)
    assert list(masks) == ["RESEARCH liver", "RESEARCH 2 kidney_left", "RESEARCH 3 kidney_right"]
    assert np.array_equal(sum(n * mask for n, mask in enumerate(masks.values(), start=1)), labels)
    assert np.array_equal(hospital.seg_labels(f"{stem}.dcm", labels.shape, affine), labels)
    image, scan = nib.load(f"{stem}.nii.gz"), nib.load(next(Path("raw/imagesTr").glob("*.nii.gz")))
    assert np.allclose(image.affine, scan.affine, atol=1e-4)
    # Each organ is 100 HU brighter than the one before.
    assert np.rint(scan.get_fdata()[image.get_fdata() == 3].mean() / 100) == 3
    marked = [name for name in hospital.marked_files(Path()) if not name.startswith("pacs/")]
    assert marked == [f"{stem}.dcm", f"{stem}.rtstruct.dcm", "raw-key.csv"]


def test_an_outer_bounds_shared_voxels_are_in_every_region(exported):
    labels = clinic.true_labels().astype(np.uint8)
    labels[9:13, 7:9, 4] = 4
    stem = exported(labels, OUTER)
    true = {organ: clinic.mask(organ) | (labels == 4) for organ in clinic.BOXES}
    masks, seg = contoured(stem), highdicom.seg.segread(f"{stem}.dcm")
    assert all(
        np.array_equal(masks[f"OUTER {o}, RESEARCH Outer bound (90%)"], true[o]) for o in true
    )
    assert seg.get_volume().array.sum(axis=(0, 1, 2)).tolist() == [m.sum() for m in true.values()]
    assert seg.SegmentsOverlap == "YES"


@pytest.mark.slow
@pytest.mark.parametrize("note", [MaskNote("prediction"), replace(OUTER, kind="inner")])
def test_no_other_mask_may_hold_that_value(exported, note):
    with pytest.raises(app.InputError, match=r"label 4|values that no bound"):
        exported(np.full(clinic.SHAPE, 4, np.uint8), note)


@pytest.mark.slow
def test_the_bounds_that_apply_writes_return_as_contours(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for patient in "ABCDE":
        lacking = {"Kidney_L": None} if patient == "B" else {}
        scan = clinic.write_patient(patient, clinic.NAMES | lacking)
        clinic.write_set(scan.with_name("ai.dcm"), scan, shift=1, algorithm="AUTOMATIC")
    clinic.convert()
    (program,), case = Path("raw/predictions").iterdir(), clinic.case_of("A")
    app.evaluate(program, labels="raw", out="res", workers=1)
    page = app.calibrate("res", out="cal", alpha=0.2).read_text()
    # The highest of 4 scores covers under 0.05^(1/4) once in twenty, and that of 5 under 55%.
    assert "With the 4 patients that count for kidney_left" in page
    assert "cover under 47%" in page
    app.apply(program, calibration="cal", out="bounds", workers=1)
    for kind in ("outer", "inner"):
        app.export(f"bounds/{kind}", converted="raw", out=kind, workers=1)
        bound, masks = clinic.voxels(f"bounds/{kind}/{case}.nii.gz"), contoured(f"{kind}/{case}")
        for value, organ in enumerate(clinic.BOXES, start=1):
            mask = masks[f"{kind.upper()} {organ}, RESEARCH {kind.title()} bound (unverified 80%)"]
            assert np.array_equal(mask, np.isin(bound, (value, 4)))
            small, large = (clinic.mask(organ), mask)[:: 1 if kind == "outer" else -1]
            assert not (small & ~large).any()
