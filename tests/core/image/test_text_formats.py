"""Damage, units and spaces in MetaImage and NRRD files that are written here by hand."""

import gzip
import zlib

import numpy as np
import pytest
import SimpleITK

from segrely.core.errors import InputError
from segrely.core.image.formats import read_grid, read_volume
from segrely.core.image.headers import VoxelSizeError

VOXELS = np.random.RandomState(0).randint(0, 4, (9, 8, 7)).astype("<i2")
RAW = VOXELS.tobytes("F")
TEXT = " ".join(map(str, VOXELS.ravel("F"))).encode() + b"\n"
STEPS = np.array([[0.5, 0, 0], [0, 0, 3], [0, -2, 0]])
ORIGIN = np.array([10.0, -20, 30])


def nrrd(*lines, body=RAW, encoding="raw"):
    first = ("NRRD0005", "type: short", "dimension: 3", "sizes: 9 8 7", "endian: little")
    return "\n".join([*first, f"encoding: {encoding}", *lines, "", ""]).encode(), body


def mha(*lines, body=RAW):
    first = ("ObjectType = Image", "NDims = 3", *lines, "DimSize = 9 8 7")
    last = ("ElementType = MET_SHORT", "ElementDataFile = LOCAL", "")
    return "\n".join([*first, *last]).encode(), body


def placed(space, factors):
    """The lines that put the voxels at `STEPS` and `ORIGIN`, in other coordinates."""
    *steps, origin = (f"({','.join(map(str, v * factors))})" for v in (*STEPS.T, ORIGIN))
    return f"space: {space}", f"space directions: {' '.join(steps)}", f"space origin: {origin}"


def written(folder, header, body):
    path = folder / ("a.nrrd" if header.startswith(b"NRRD") else "a.mha")
    path.write_bytes(header + body)
    return path


def packed_mha(body):
    lines = "BinaryData = True", "CompressedData = True", f"CompressedDataSize = {len(body)}"
    return mha(*lines, body=body)


GZIP = gzip.compress(RAW, mtime=0)
BIG = gzip.compress(VOXELS.astype(">i2").tobytes("F"), mtime=0)
PACKED = {
    "mha, big": mha("CompressedData = True", "ElementByteOrderMSB = True", body=BIG),
    "nrrd, big": (nrrd(encoding="gzip")[0].replace(b"little", b"big"), BIG),
    "mha": packed_mha(zlib.compress(RAW)),
    "mha, gzip": packed_mha(GZIP),
    "nrrd": nrrd(body=GZIP, encoding="gzip"),
    "nrrd, members": nrrd(
        body=gzip.compress(RAW[:99], mtime=0) + gzip.compress(RAW[99:], mtime=0), encoding="gz"
    ),
    "nrrd, skips": nrrd(
        "line skip: 1",
        "byte skip: 3",
        body=b"\n" + gzip.compress(b"abc" + RAW, mtime=0),
        encoding="gzip",
    ),
}
SPELLED = {
    "mha, text": mha("BinaryData = False", body=TEXT),
    "nrrd, text": nrrd(body=TEXT, encoding="ascii"),
    "nrrd, hex": nrrd(body=RAW.hex().encode(), encoding="hex"),
}
FILES = {**PACKED, **SPELLED, "mha, raw": mha("BinaryData = True"), "nrrd, raw": nrrd()}


@pytest.mark.parametrize("form", FILES)
def test_a_file_is_read_only_while_it_is_whole(tmp_path, form):
    header, body = FILES[form]
    assert np.array_equal(read_volume(written(tmp_path, header, body)).stored, VOXELS)
    cut = [body[:kept] for kept in (0, 20, len(body) // 2, len(body) - 3)]
    if not form.endswith("raw"):
        cut += [each.ljust(len(body), b"\0") for each in cut[:-1]]
    for damaged in cut:
        with pytest.raises(InputError, match=r"damaged|cannot be read"):
            read_volume(written(tmp_path, header, damaged))


@pytest.mark.parametrize("form", PACKED)
def test_no_flipped_bit_changes_the_voxels_of_a_compressed_file(tmp_path, form):
    header, body = PACKED[form]
    refused = 0
    for place in range(len(body)):
        damaged = bytearray(body)
        damaged[place] ^= 1 << place % 8
        try:
            assert np.array_equal(read_volume(written(tmp_path, header, damaged)).stored, VOXELS)
        except InputError:
            refused += 1
    assert refused > 0.9 * len(body)


@pytest.mark.parametrize("form", PACKED)
def test_a_shape_that_is_too_small_for_the_stream_is_refused(tmp_path, form):
    header, body = PACKED[form]
    with pytest.raises(InputError, match="more data"):
        read_volume(written(tmp_path, header.replace(b"9 8 7", b"8 8 7"), body))


@pytest.mark.parametrize(
    ("space", "units", "factors"),
    [
        ("RAS", '"m" "m" "m"', (1e-3, 1e-3, 1e-3)),
        ("left-posterior-superior", '"cm" "mm" "µm"', (-0.1, -1, 1000)),
        ("left-anterior-superior", '"microns" "um" ""', (-1000, 1000, 1)),
    ],
)
def test_nrrd_spaces_and_units_become_ras_millimetres(tmp_path, space, units, factors):
    grid = read_grid(written(tmp_path, *nrrd(*placed(space, factors), f"space units: {units}")))
    assert grid.affine[:3] == pytest.approx(np.column_stack([STEPS, ORIGIN]))
    assert (grid.spacing_mm, grid.lacks_orientation) == ((0.5, 2, 3), False)


def test_a_space_with_time_is_not_mirrored(tmp_path):
    header, body = nrrd(
        "space: right-anterior-superior-time",
        "space directions: (1,0,0,0) (0,2,0,0) (0,0,3,0) (0,0,0,1)",
    )
    header = header.replace(b"dimension: 3", b"dimension: 4").replace(b"9 8 7", b"9 8 7 1")
    assert read_grid(written(tmp_path, header, body)).affine == pytest.approx(np.diag([1, 2, 3, 1]))


@pytest.mark.parametrize("space", ["scanner-xyz", "3D-right-handed", "3D-left-handed"])
def test_a_space_that_is_not_anatomical_gives_no_orientation(tmp_path, space):
    assert read_grid(written(tmp_path, *nrrd(*placed(space, 1)))).lacks_orientation


def test_the_units_of_axes_and_of_metaimage_are_converted(tmp_path):
    for file in (
        nrrd("spacings: 0.05 2 0.003", 'units: "cm" "mm" "m"'),
        mha("DistanceUnits = cm", "ElementSpacing = 0.05 0.2 0.3"),
    ):
        assert read_grid(written(tmp_path, *file)).spacing_mm == (0.5, 2, 3)
    with pytest.raises(VoxelSizeError, match="'pixel', which is no known unit"):
        read_grid(written(tmp_path, *nrrd(*placed("RAS", 1), 'space units: "pixel" "mm" "mm"')))


@pytest.mark.parametrize("ending", [".mha", ".nrrd"])
@pytest.mark.parametrize("dtype", ["u1", "i4", "u8", "f4", "f8"])
def test_large_files_of_any_type_pass(tmp_path, ending, dtype):
    voxels = np.random.RandomState(0).randint(0, 99, (70, 70, 70)).astype(dtype)
    voxels[30:] = 0
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(voxels), path := tmp_path / f"a{ending}", True)
    assert np.array_equal(read_volume(path).stored, voxels.T)
