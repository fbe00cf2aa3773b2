import nibabel as nib
import numpy as np
import pydicom

from tests.app.conversion import hospital
from tests.app.conversion.conftest import CASE, SPACING_MM
from tests.helpers import rewrite


def test_the_mask_returns_to_the_contrast_t1_and_only_dicom_names_the_patient(export, site, head):
    code, out, err = export()
    assert (code, hospital.MARKER in out + err) == (0, False)
    true, affine = head.native("t1c", SPACING_MM, "seg")
    path, image = site / "back" / f"{CASE}.dcm", nib.load(site / "back" / f"{CASE}.nii.gz")
    assert hospital.dice(hospital.seg_labels(path, true.shape, affine) > 0, true > 0) > 0.9
    assert np.array_equal(hospital.seg_labels(path, image.shape, image.affine), image.dataobj)

    seg, slices = pydicom.dcmread(path), map(pydicom.dcmread, site.glob("pacs/study/t1c/*"))
    (series,) = seg.ReferencedSeriesSequence
    assert {
        (
            seg.PatientID,
            seg.FrameOfReferenceUID,
            series.SeriesInstanceUID,
            i.ReferencedSOPInstanceUID,
        )
        for i in series.ReferencedInstanceSequence
    } == {
        (s.PatientID, s.FrameOfReferenceUID, s.SeriesInstanceUID, s.SOPInstanceUID) for s in slices
    }
    assert "RESEARCH USE ONLY" in seg.SeriesDescription
    marked = [name for name in hospital.marked_files(site) if not name.startswith("pacs/")]
    assert marked == [f"back/{CASE}.dcm", f"back/{CASE}.rtstruct.dcm", "raw-key.csv"]


def test_an_empty_mask_gives_an_empty_seg(export, site):
    rewrite(site / "pred" / f"{CASE}.nii.gz", np.zeros_like)
    assert export()[0] == 0
    assert not pydicom.dcmread(site / "back" / f"{CASE}.dcm").pixel_array.any()


def test_an_export_that_has_moved_is_asked_for(export, site):
    key = site / "raw-key.csv"
    hospital.edit_table(key, lambda row: {"source": "gone"})
    code, _, err = export()
    assert (code, "--dicom" in err, (site / "back" / f"{CASE}.nii.gz").exists()) == (2, True, True)
    key.rename("safe.csv")
    assert "--key" in export("--dicom", "pacs")[2]
    assert export("--dicom", "pacs", "--key", "safe.csv")[0] == 0
    assert (site / "back" / f"{CASE}.dcm").exists()


def test_a_mask_on_another_grid_is_refused(export, site):
    rewrite(site / "pred" / f"{CASE}.nii.gz", lambda labels: labels[1:])
    code, _, err = export()
    assert (code, "its grid" in err, list((site / "back").glob("P*"))) == (2, True, [])
