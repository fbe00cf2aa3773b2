"""From DICOM to a cohort and back, with deepbet. scripts/check-clinical runs these."""

import shutil

import nibabel as nib
import numpy as np
import pytest

from segrely import app
from tests.app.conversion import hospital
from tests.app.conversion.conftest import CASE
from tests.app.conversion.hospital import CHANNELS, Head, dice, errors_mm, save_native
from tests.helpers import load

pytestmark = pytest.mark.clinical

FORMS = {"t1n": "rle", "t1c": "enhanced", "t2w": "jpeg-ls", "t2f": "classic"}


def round_trip(folder, head, spacing_mm, **options):
    """The reference is drawn on the FLAIR. Returns its Dice once back on the contrast T1."""
    study = hospital.write_study(
        folder / "pacs" / "study", head, spacing_mm, forms=FORMS, planes={"t2w": "coronal"}
    )
    save_native(study / "flair-seg.nii.gz", *head.native("t2f", spacing_mm, "seg"))
    app.convert(folder / "pacs", out=folder / "raw", workers=1, **options)
    assert app.check(folder / "raw", study="clean").startswith("No problem in 1 cases.\n")
    (folder / "pred").mkdir()
    shutil.copy(folder / "raw" / CASE / f"{CASE}-seg.nii.gz", folder / "pred" / f"{CASE}.nii.gz")
    back = app.export(folder / "pred", converted=folder / "raw", out=folder / "back")
    true, affine = head.native("t1c", spacing_mm, "seg")
    labels = hospital.seg_labels(back / f"{CASE}.dcm", true.shape, affine)
    image = nib.load(back / f"{CASE}.nii.gz")
    assert np.array_equal(
        hospital.seg_labels(back / f"{CASE}.dcm", image.shape, image.affine), image.dataobj
    )
    return dice(labels > 0, true > 0)


def test_a_phantom_comes_back_to_where_it_was(tmp_path):
    head = hospital.phantom_head(spacing_mm=2.0)
    atlas = head.save_atlas(tmp_path / "atlas.nii.gz")
    assert round_trip(tmp_path, head, (1.5, 1.5, 5), atlas=atlas) > 0.9
    assert max(errors_mm(tmp_path / "raw" / CASE, head).values()) < 1
    found = load(tmp_path / "raw" / CASE / f"{CASE}-t1c.nii.gz") > 0
    assert dice(found, head.arrays["brain"] > 0) > 0.95
    outside = [name for name in hospital.marked_files(tmp_path) if not name.startswith("pacs/")]
    assert outside == [f"back/{CASE}.dcm", f"back/{CASE}.rtstruct.dcm", "raw-key.csv"]


def test_the_default_atlas_gives_the_grid_of_brats(tmp_path):
    head = hospital.phantom_head(1, spacing_mm=2.0)
    assert round_trip(tmp_path, head, (2, 2, 4)) > 0.9
    assert max(errors_mm(tmp_path / "raw" / CASE, head, relative_to="t1c").values()) < 1
    image = nib.load(tmp_path / "raw" / CASE / f"{CASE}-t2f.nii.gz")
    assert image.shape == (240, 240, 155)
    assert image.affine[:3].tolist() == [[-1, 0, 0, 0], [0, -1, 0, 239], [0, 0, 1, 0]]
    assert "CC BY-SA 3.0" in (tmp_path / "raw" / "review.html").read_text()


@pytest.mark.parametrize("name", ["BraTS-GLI-00000-000"])
@pytest.mark.real_cases
def test_a_real_case_comes_back_to_where_it_was(tmp_path, test_data, name):
    (folder,) = test_data.glob(f"data/cases/*/{name}")
    images = {role: nib.load(folder / f"{name}-{role}.nii.gz") for role in (*CHANNELS, "seg")}
    arrays = {role: image.get_fdata(dtype=np.float32) for role, image in images.items()}
    arrays |= {c: arrays[c] * 4000 / arrays[c].max() for c in CHANNELS}
    head = Head(arrays | {"brain": arrays["t1n"] > 0}, images["seg"].affine)
    atlas = head.save_atlas(tmp_path / "atlas.nii", "t1c")
    overlap = round_trip(tmp_path, head, (1, 1, 5), atlas=atlas)
    # The mean over the brain, since the case's own scans are aligned to within 0.8 mm only.
    errors = errors_mm(tmp_path / "raw" / CASE, head, summary=np.mean)
    print(f"Dice {overlap:.3f}; mm: {errors}, at most {errors_mm(tmp_path / 'raw' / CASE, head)}")
    assert overlap > 0.9
    assert max(errors.values()) < 1
