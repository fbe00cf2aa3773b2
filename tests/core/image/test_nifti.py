import gzip

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segrely.core.errors import InputError
from segrely.core.image.formats import read_volume
from segrely.core.image.headers import require_same_grid
from segrely.core.image.nifti import write_volume
from segrely.core.image.volume import Volume
from tests.helpers import LPS, reorient, save, volume

VOXELS = np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)
AFFINE = np.array([[-0.5, 0, 0, 3], [0, -1, 0, 7], [0, 0, 2.5, -9], [0, 0, 0, 1]])


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize(("order", "dtype"), [("<", "u1"), (">", "i2"), ("<", "f4"), (">", "f8")])
def test_reads_what_nibabel_reads(tmp_path, kind, name, order, dtype):
    image = kind(VOXELS[..., None] * 0.37 - 3, AFFINE, kind.header_class(endianness=order))
    image.set_data_dtype(dtype)
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"moves the voxels"))
    nib.save(image, tmp_path / name)
    ours = read_volume(tmp_path / name)
    expected = nib.load(tmp_path / name).get_fdata()[..., 0]
    np.testing.assert_allclose(ours.values(), expected, rtol=1e-6)
    np.testing.assert_allclose(ours.grid.affine, AFFINE)
    assert ours.grid.spacing_mm == (0.5, 1, 2.5)


def test_nibabel_reads_what_we_write(tmp_path):
    grid = read_volume(save(tmp_path / "a.nii", VOXELS, AFFINE)).grid
    write_volume(tmp_path / "b.nii.gz", Volume(VOXELS, grid, slope=0.25, intercept=2.0))
    image = nib.load(tmp_path / "b.nii.gz")
    np.testing.assert_array_equal(image.get_fdata(), VOXELS * 0.25 + 2)
    np.testing.assert_allclose(image.get_qform(), AFFINE)
    np.testing.assert_allclose(image.get_sform(), AFFINE)
    assert (tmp_path / "b.nii.gz").read_bytes()[4:8] == bytes(4), "gzip's time stamp"


@given(st.permutations([0, 1, 2]), st.tuples(*[st.booleans()] * 3))
def test_any_orientation_comes_back_to_the_same_lps_volume(tmp_path_factory, axes, flips):
    path = save(tmp_path_factory.mktemp("turned") / "a.nii", VOXELS, AFFINE)
    reorient(path, [("LR", "PA", "SI")[a][flip] for a, flip in zip(axes, flips, strict=True)])
    restored = read_volume(path).reoriented("LPS")
    np.testing.assert_array_equal(restored.stored, VOXELS)
    np.testing.assert_allclose(restored.grid.affine, AFFINE)
    assert restored.grid.spacing_mm == (0.5, 1, 2.5)


def test_lengths_in_metres_become_millimetres(tmp_path):
    image = nib.Nifti1Image(VOXELS, np.diag([0.002, 0.002, 0.002, 1]))
    image.header.set_xyzt_units("meter")
    nib.save(image, tmp_path / "a.nii")
    assert read_volume(tmp_path / "a.nii").grid.spacing_mm == pytest.approx((2, 2, 2))


def with_header(content, **fields):
    header = nib.Nifti1Header(content[:348], check=False)
    for name, value in fields.items():
        header[name] = value
    return header.binaryblock + content[348:]


def flip_a_checksum_bit(content):
    packed = bytearray(gzip.compress(content))
    packed[-6] ^= 1
    return bytes(packed)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: b"", "NIfTI header"),
        (lambda content: content[:-10], "ends before"),
        (lambda content: gzip.compress(content)[:-30], "cannot be read"),
        (flip_a_checksum_bit, "cannot be read"),
        (lambda content: with_header(content, dim=[3, 9000, 9000, 9000, 1, 1, 1, 1]), "limit"),
        (lambda content: with_header(content, dim=[4, 4, 5, 3, 2, 1, 1, 1]), "3-D"),
        (lambda content: with_header(content, pixdim=[1, 2, 2, 2, 1, 1, 1, 1]), "two voxel sizes"),
        (lambda content: with_header(content, srow_x=[0, 0, 0, 0]), "matrix"),
        (lambda content: with_header(content, datatype=77), "cannot be read"),
    ],
)
def test_a_damaged_file_is_named_with_its_cause(tmp_path, damage, cause):
    path = save(tmp_path / "scan.nii", VOXELS)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"scan.nii: .*{cause}"):
        read_volume(path)


@pytest.mark.parametrize("affine", [LPS + np.eye(4, k=3), np.diag([-1, -1, 1.01, 1]), np.eye(4)])
def test_a_shifted_stretched_or_mirrored_grid_is_refused(tmp_path, affine):
    other = read_volume(save(tmp_path / "b.nii", VOXELS, affine))
    with pytest.raises(InputError, match=r"b.nii: its grid \(4×5×6.*a.nii \(4×5×6"):
        require_same_grid(tmp_path / "b.nii", other.grid, tmp_path / "a.nii", volume(VOXELS).grid)
