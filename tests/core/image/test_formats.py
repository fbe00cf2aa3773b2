"""MetaImage, NRRD and headers that contradict themselves."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK

from segrely import app
from segrely.core.errors import InputError
from segrely.core.image.formats import read_stack, read_volume
from segrely.core.task.labels import read_reference
from segrely.core.task.schemes import BRATS2023
from tests.helpers import LPS, open_cohort, save
from tests.tiny import AFFINE, arrays, write_case

OBLIQUE = nib.affines.from_matvec(
    nib.eulerangles.euler2mat(0.3, -0.2, 1.9) @ np.diag([0.9, 1.1, 3.0]), (5, -7, 11)
)


def converted(path, ending):
    target = path.with_name(path.name.replace(".nii.gz", ending))
    SimpleITK.WriteImage(SimpleITK.ReadImage(str(path)), str(target), True)
    path.unlink()
    return target


def from_slicer(path, layers, segments, first=(0, 0, 0)):
    """`segments` are (name, layer, value). The file is cropped from the voxel `first` on."""
    voxels = np.stack([layer[*(slice(at, None) for at in first)].T for layer in layers], -1)
    image = SimpleITK.GetImageFromArray(voxels.astype(np.uint8).squeeze(), len(layers) > 1)
    image.SetSpacing((8, 8, 8))
    image.SetOrigin([8.0 * at for at in first])
    extent = [end for length in layers[0].shape for end in (0, length - 1)]
    geometry = "".join(f"{number};" for number in (*AFFINE.ravel(), *extent))
    image["Segmentation_ConversionParameters"] = f"Reference image geometry|{geometry}|Text&"
    image["Segmentation_ReferenceImageExtentOffset"] = " ".join(map(str, first))
    for number, segment in enumerate(segments):
        for key, value in zip(
            ("ID", "Name", "Layer", "LabelValue"), (number, *segment), strict=True
        ):
            image[f"Segment{number}_{key}"] = str(value)
    SimpleITK.WriteImage(image, str(path), True)
    return path


@pytest.mark.parametrize("ending", [".mha", ".nrrd"])
def test_other_formats_give_what_nibabel_reads(tmp_path, ending):
    values = np.random.RandomState(0).randint(-99, 99, (5, 6, 7, 4)).astype(np.int16)
    one = read_volume(converted(save(tmp_path / "a.nii.gz", values[..., 0], OBLIQUE), ending))
    assert np.array_equal(one.stored, values[..., 0])
    assert one.grid.affine == pytest.approx(OBLIQUE, abs=1e-5)
    four = read_stack(converted(save(tmp_path / "b.nii.gz", values, OBLIQUE), ending), 4)
    assert np.array_equal(np.stack([each.stored for each in four], -1), values)


@pytest.mark.parametrize("ending", [".mha", ".nrrd"])
def test_a_cohort_in_another_format_is_the_same_cohort(tmp_path, ending):
    paths = write_case(tmp_path, "P0-{}.nii.gz")
    (before,) = open_cohort(tmp_path)
    for path in paths.values():
        converted(path, ending)
    assert open_cohort(tmp_path)[0].fingerprint == before.fingerprint


@pytest.mark.parametrize("compressed", [True, False])
@pytest.mark.parametrize("ending", [".mha", ".nrrd"])
def test_a_truncated_file_is_refused(tmp_path, ending, compressed):
    path = tmp_path / f"a{ending}"
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(arrays()["t1n"]), str(path), compressed)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(InputError, match="cannot be read"):
        read_volume(path)


@pytest.mark.parametrize(("detached", "ending"), [(".mhd", ".mha"), (".nhdr", ".nrrd")])
def test_a_header_cannot_take_its_voxels_from_another_file(tmp_path, detached, ending):
    header = converted(save(tmp_path / "a.nii.gz", arrays()["seg"]), detached)
    header.write_bytes(header.read_bytes() + b"\n\n")
    with pytest.raises(InputError, match="another file"):
        read_volume(header.rename(header.with_suffix(ending)))


def test_slicers_segments_are_read_by_name_on_the_whole_grid(tmp_path):
    true = arrays()["seg"]
    drawn = np.array([0, 3, 1, 2])[true]
    segments = [("Edema", 0, 1), ("Enhancing tumour", 0, 2), ("Necrosis", 0, 3)]
    first = tuple(int(axis.min()) for axis in true.nonzero())
    write_case(tmp_path, "P0-{}.nii.gz", seg=None)
    from_slicer(tmp_path / "P0.seg.nrrd", [drawn], segments, first)
    assert min(first) > 0
    assert np.array_equal(open_cohort(tmp_path)[0].load().reference.stored, true)


def test_slicers_overlapping_regions_become_tissues(tmp_path):
    true = arrays()["seg"]
    layers = [true == 3, true > 0, np.isin(true, (1, 3))]
    segments = [("ET", 0, 1), ("Whole tumor", 1, 1), ("TC", 2, 1)]
    path = from_slicer(tmp_path / "a.seg.nrrd", layers, segments)
    assert np.array_equal(read_reference(path, None)[0].stored, true)
    from_slicer(path, layers, [(f"Segment_{n}", n, 1) for n in range(3)])
    with pytest.raises(InputError, match="do not tell their tissues"):
        read_reference(path, None)
    from_slicer(path, [true == 3, true > 0, true > 0], [segments[0], *segments[:0:-1]])
    assert set(np.unique(read_reference(path, BRATS2023)[0].stored)) == {0, 1, 3}


def test_a_second_rater_has_segments_of_their_own(tmp_path):
    true, tissues = arrays()["seg"], ("Tumor core", "Edema", "Enhancing")
    write_case(tmp_path, "P0-{}.nii.gz", seg=None)
    for name, values in (("P0", (2, 1, 3)), ("P0-rater2", (3, 2, 1))):
        segments = [(tissue, 0, value) for tissue, value in zip(tissues, values, strict=True)]
        from_slicer(tmp_path / f"{name}.seg.nrrd", [np.array([0, *values])[true]], segments)
    case = open_cohort(tmp_path)[0].load()
    assert np.array_equal(case.reference.stored, true)
    assert np.array_equal(case.further_raters[2].stored, true)


def with_forms(path, qform, sform):
    image = nib.Nifti1Image(arrays()["seg"], None)
    image.set_qform(qform, 1)
    image.set_sform(sform, 2)
    nib.save(image, path)
    return path


def test_a_qform_that_contradicts_the_sform_is_named(tmp_path, caplog):
    mirrored = nib.affines.from_matvec(np.diag([1, -1, 1]), (1 - len(arrays()["seg"]), 0, 0))
    plain = with_forms(tmp_path / "plain.nii", LPS, LPS)
    torn = with_forms(tmp_path / "torn.nii", LPS, mirrored)
    for pair in ((plain, torn), (torn, plain)):
        with pytest.raises(InputError, match=r"torn.nii: its sform \(RPS\) contradicts its qform"):
            app.score(*pair)
    assert app.score(torn, torn)["WT"]["dice"] == 1
    assert "its qform (LPS) contradicts its sform (RPS)" in caplog.text
    shifted = with_forms(tmp_path / "shifted.nii", LPS, LPS + np.eye(4, k=3) * 9)
    with pytest.raises(InputError, match=r"up to 9 mm.*qform"):
        app.score(plain, shifted)


def test_a_refusal_tells_how_two_grids_differ(tmp_path):
    tilted = nib.affines.from_matvec(nib.eulerangles.euler2mat(np.radians(0.5))) @ LPS
    mask = save(tmp_path / "a.nii", arrays()["seg"])
    for affine, hint in ((tilted, "by 0.5°"), (np.eye(4), "identity matrix")):
        with pytest.raises(InputError, match=hint):
            app.score(mask, save(tmp_path / "b.nii", arrays()["seg"], affine))


@pytest.mark.parametrize(
    ("mm", "said"),
    [(0.001, "no scanner"), (1000, "no scanner"), (0.1, "clinical"), (25, "clinical")],
)
def test_voxel_sizes_of_no_scanner_do_not_pass(tmp_path, cli, mm, said):
    path = save(tmp_path / "a.nii", arrays()["seg"], np.diag([mm, mm, mm, 1]))
    code, _, err = cli("score", path, path)
    assert (code, said in err.partition("Error: ")[2]) == (2, True)
    (tmp_path / "site.yaml").write_text("accept: [voxel_size]")
    code, _, err = cli("score", path, path)
    assert (code, err.count(said)) == (2 if said == "no scanner" else 0, 1)
