"""Sheared grids, and headers whose sform lacks the voxel size."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import SimpleITK
from scipy import ndimage
from scipy.spatial.distance import cdist

from segrely import app
from segrely.app import adapter
from segrely.core.errors import InputError
from segrely.core.image.formats import read_grid, read_volume
from segrely.core.image.nifti import write_volume
from segrely.core.task.labels import read_reference
from segrely.core.task.schemes import BRATS2023
from segrely.metrics.scores.segmentation import segmentation_scores
from segrely.metrics.scores.surfaces import element_areas
from tests.helpers import LPS

# Slices that are 3 mm apart, and slide by 1.2 mm each: voxels of 1 × 1.5 × 3 mm.
TILTED = nib.affines.from_matvec(
    nib.eulerangles.euler2mat(x=0.3) @ [[-1, 0, 0], [0, 1.5, 1.2], [0, 0, 3]], (5, -7, 11)
)
FORMS = ["sform", "both", "dcm2niix", "across", ".mha", ".nrrd"]
TRUE, GUESS = np.zeros((2, 18, 20, 14), np.uint8)
TRUE[4:12, 4:11, 3:8] = GUESS[5:12, 7:16, 5:11] = 1


def with_forms(path, voxels, sform, qform=None, *, code=1, pixdim=None):
    image = nib.Nifti1Image(voxels, None)
    image.header.set_qform(qform, int(qform is not None))
    image.header.set_sform(sform, code)
    if pixdim is not None:
        image.header.set_zooms(pixdim)
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(image, path)
    return path


def tilted(stem, voxels, form):
    lengths = np.linalg.norm(TILTED[:3, :3], axis=0)
    if form.startswith("."):
        image = SimpleITK.GetImageFromArray(voxels.T)
        image.SetSpacing(lengths)
        image.SetDirection(((LPS @ TILTED)[:3, :3] / lengths).ravel())
        SimpleITK.WriteImage(image, path := stem.with_suffix(form))
        return path
    square, short = TILTED.copy(), TILTED.copy()
    square[:3, 2] -= TILTED[:3, 1] * 1.2 / 1.5
    short[:3, 2] *= 3 / lengths[2]
    sform, qform, pixdim = {
        "sform": (TILTED, None, lengths),
        "both": (TILTED, TILTED, None),
        "dcm2niix": (short, square, None),
        "across": (TILTED, square, None),
    }[form]
    return with_forms(stem.with_suffix(".nii.gz"), voxels, sform, qform, pixdim=pixdim)


def by_all_pairs():
    """HD95 and the NSD at 1 mm, between the voxels at the borders."""
    borders = (np.argwhere(mask > ndimage.binary_erosion(mask)) for mask in (TRUE, GUESS))
    between = cdist(*(points @ TILTED[:3, :3].T for points in borders))
    both = np.concatenate([between.min(axis=0), between.min(axis=1)])
    return np.percentile(both, 95), np.mean(both < 1.001)


@pytest.mark.parametrize("form", FORMS)
def test_a_sheared_grid_is_measured_in_space_and_stays_so_when_written(tmp_path, caplog, form):
    volume = read_volume(tilted(tmp_path / "a", TRUE, form))
    for codes in ("LAS", "LPS", "SRP"):
        turned = volume.reoriented(codes)
        write_volume(tmp_path / "b.nii.gz", turned)
        assert nib.load(tmp_path / "b.nii.gz").affine == pytest.approx(turned.grid.affine, abs=1e-5)
        for grid in (turned.grid, read_grid(tmp_path / "b.nii.gz")):
            spacing = grid.reoriented("LAS").spacing_mm
            assert spacing == spacing.of((1, 1.5, 3), spacing.steps)
            assert spacing.steps == pytest.approx(TILTED[:3, :3], abs=1e-5)
    scores = segmentation_scores(TRUE, GUESS, spacing_mm=spacing, convention="paper")["WT"]
    assert (scores["hd95"], scores["nsd_1"]) == pytest.approx(by_all_pairs(), abs=1e-4)
    assert not caplog.text


def test_a_shear_of_all_axes_keeps_its_volume_and_areas(tmp_path):
    steps = np.array([[2, 0.3, 0.4], [0.1, 1, 0.5], [0.2, -0.3, 3]])
    affine = nib.affines.from_matvec(steps)
    volume = read_volume(with_forms(tmp_path / "a.nii", TRUE, affine, affine))
    write_volume(tmp_path / "b.nii.gz", volume.reoriented("PIL"))
    spacing = read_grid(tmp_path / "b.nii.gz").reoriented("RAS").spacing_mm
    assert np.prod(spacing) == pytest.approx(np.linalg.det(steps), rel=1e-5)
    # These corners lie on a flat face across i, j and k.
    faces = [np.linalg.norm(np.cross(*np.delete(steps.T, axis, 0))) for axis in range(3)]
    assert element_areas(spacing)[[0b11110000, 0b11001100, 0b10101010]] == pytest.approx(faces)


def test_the_shear_of_rounding_changes_nothing(tmp_path):
    affine = np.round(nib.affines.from_matvec(nib.eulerangles.euler2mat(0.3, 0.2, 0.1)), 4)
    grid = read_grid(with_forms(tmp_path / "a.nii", TRUE, affine, pixdim=(1, 1, 1)))
    assert grid.spacing_mm == (1, 1, 1)


CINE = nib.affines.from_matvec(np.diag([-1.5, -1.5, 10]))


@pytest.mark.parametrize("code", [1, 2])
@pytest.mark.parametrize("qform", [None, CINE, CINE @ np.diag([1, -1, 1, 1]) + 9 * np.eye(4, k=3)])
def test_a_sform_of_1_mm_is_read_as_itk_reads_it(tmp_path, qform, code):
    path = with_forms(tmp_path / "a.nii", TRUE, LPS, qform, code=code, pixdim=(1.5, 1.5, 10))
    SimpleITK.WriteImage(SimpleITK.ReadImage(path), tmp_path / "b.nii")
    assert read_grid(path).affine == pytest.approx(nib.load(tmp_path / "b.nii").affine)
    assert read_grid(path).spacing_mm == (1.5, 1.5, 10)


@pytest.mark.parametrize(
    ("sform", "qform"), [(np.diag([-2, -2, 2, 1]), CINE), (LPS + 9 * np.eye(4, k=3), None)]
)
def test_a_sform_with_a_size_or_place_of_its_own_does_not_give_way(tmp_path, sform, qform):
    with pytest.raises(InputError, match="two voxel sizes"):
        read_grid(with_forms(tmp_path / "a.nii", TRUE, sform, qform, pixdim=(1.5, 1.5, 10)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tilted", "cine"])
def test_a_mask_with_another_header_than_its_scan_goes_through_all_steps(tmp_path, kind):
    raw, scan = tmp_path / "raw", (100 + 50 * TRUE + 20 * GUESS).astype(np.int16)
    if kind == "tilted":
        affine = nib.load(tilted(raw / "imagesTr/a_0000", scan, "dcm2niix")).affine
    else:
        with_forms(raw / "imagesTr/a_0000.nii.gz", scan, LPS, affine := CINE)
    with_forms(raw / "labelsTr/a.nii.gz", TRUE, affine, pixdim=nib.affines.voxel_sizes(affine))
    dataset = {"channel_names": {"0": "MR"}, "labels": {"background": 0, "organ": 1}}
    (raw / "dataset.json").write_text(json.dumps(dataset))

    def member(scans, _):
        return np.where(np.isin(np.rint(scans), (120, 170)), 0.9, 0.1).astype(np.float32)

    member = adapter.with_card(member, orientation="LPS")
    site = app.prepare(raw, out=tmp_path / "site", study="clean", workers=1)
    for name, data, labels in (("prepared", site / "data", site), ("plain", raw, raw)):
        masks = adapter.predict(data, members=[member], out=tmp_path / name, workers=1)
        assert nib.load(next(masks.glob("*.nii.gz"))).affine == pytest.approx(affine, abs=1e-5)
        app.evaluate(masks, labels=labels, out=tmp_path / f"{name}-results", workers=1)
        row = pd.read_csv(tmp_path / f"{name}-results/local/cases.csv").iloc[0]
        voxel_mm3 = 4.5 if kind == "tilted" else 22.5
        assert row["reference_volume_mm3"] == pytest.approx(TRUE.sum() * voxel_mm3)
        if kind == "tilted":
            assert row["hd95"] == pytest.approx(by_all_pairs()[0], abs=1e-3)


def test_a_prepared_copy_that_lost_the_slice_step_is_refused(tmp_path):
    lost = tilted(tmp_path / "Scan-REL-00001-000-seg", TRUE, "both")
    with pytest.raises(InputError, match="without the true step"):
        read_reference(lost, BRATS2023)
    write_volume(lost, read_volume(tilted(tmp_path / "raw", TRUE, "dcm2niix")))
    volume_mm3 = np.prod(read_reference(lost, BRATS2023)[0].grid.spacing_mm)
    assert volume_mm3 == pytest.approx(abs(np.linalg.det(TILTED)))
