"""A structure set tells who drew what, and a damaged one says so without quoting itself."""

import numpy as np
import pydicom
import pytest
from pydicom import DataElement, uid

from segrely.core.errors import InputError
from segrely.prep.convert import rtstruct_reading
from segrely.prep.convert.rtstruct_reading import mask_of, read_structure_set
from tests.app.conversion.hospital import MARKER
from tests.app.conversion.rtstructs import item, outlines, write_rtstruct
from tests.prep.convert.shapes import circle, grid_of

GRID, FRAME = grid_of((1, 1.5, 3), (20, 5, -30), size_mm=15), "1.2.3"
MASK = np.random.default_rng(0).random(GRID.shape) < 0.7
IMAGE = item(
    SOPClassUID=uid.CTImageStorage,
    SOPInstanceUID="1.2.4",
    SeriesInstanceUID="1.2.5",
    StudyInstanceUID="1.2.6",
    FrameOfReferenceUID=FRAME,
)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "set.dcm"


def first_mask(path, frame=FRAME):
    found = read_structure_set(path)
    return mask_of(found, found.structures[0], GRID, frame).mask


@pytest.mark.parametrize("kind", ["CLOSED_PLANAR", "CLOSEDPLANAR_XOR"])
def test_a_set_gives_its_makers_and_its_masks(path, kind):
    structures = {" Leber ": outlines(MASK, GRID), "Rückenmark": [], "Dot": [np.ones((2, 3))]}
    tags = {"Manufacturer": "Vendor"}
    tags |= {"SpecificCharacterSet": "ISO_IR 192", "algorithm": {"Dot": "AUTOMATIC"}}
    written = write_rtstruct(path, structures, [IMAGE], kind=kind, **tags)
    found = read_structure_set(path)
    assert [(each.name, each.algorithm, each.has_volume) for each in found.structures] == [
        ("Leber", "", True),
        ("Rückenmark", "", False),
        ("Dot", "AUTOMATIC", False),
    ]
    assert (found.is_own, rtstruct_reading.referenced_series(written)) == (False, ("1.2.5",))
    assert rtstruct_reading.frame_of_reference(written) == FRAME
    assert np.array_equal(first_mask(path), MASK)


@pytest.mark.parametrize("kind", ["POINT", "OPEN_PLANAR", "OPEN_NONPLANAR"])
def test_points_and_lines_have_no_volume(path, kind):
    write_rtstruct(path, {"wire": [circle(5)]}, [IMAGE], kind=kind)
    assert not read_structure_set(path).structures[0].has_volume


def test_another_frame_of_reference_is_refused(path):
    write_rtstruct(path, {MARKER: outlines(MASK, GRID)}, [IMAGE])
    with pytest.raises(InputError, match="number 1 is in another frame of reference"):
        first_mask(path, "1.2.99")
    assert first_mask(path, "").any()


def test_old_and_odd_encodings_read_alike(path):
    content = write_rtstruct(path, {"a": [circle(5, points=4000)]}, [IMAGE])
    true = first_mask(path)
    # Too long for explicit VR, so it is stored as UN.
    content.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    pydicom.dcmwrite(path, content, implicit_vr=False, little_endian=True, force_encoding=True)
    assert b"\x06\x30\x50\x00UN" in path.read_bytes()
    assert np.array_equal(first_mask(path), true)
    del content.file_meta, content.ReferencedFrameOfReferenceSequence
    pydicom.dcmwrite(path, content, implicit_vr=True, little_endian=True, force_encoding=True)
    assert b"DICM" not in path.read_bytes()
    assert (np.array_equal(first_mask(path), true), true.any()) == (True, True)


@pytest.mark.parametrize(
    ("text", "kind", "cause"),
    [
        (rf"0\0\0\1\0\0\1\1\{MARKER}", "CLOSED_PLANAR", "other than numbers"),
        (r"0\0\0\1,5\0\0\1\1\0", "CLOSED_PLANAR", "other than numbers"),
        ("", "CLOSED_PLANAR", "other than numbers"),
        (r"0\0\0\1\0\0\1\1", "CLOSED_PLANAR", "as many points"),
        (r"0\0\0\1\0\0", "CLOSED_PLANAR", "as many points"),
        (r"0\0\0\nan\0\0\1\1\0", "CLOSED_PLANAR", "no positions"),
        (r"0\0\0\1e300\0\0\1\1\0", "CLOSED_PLANAR", "no positions"),
        (r"0\0\0\1\0\0\1\1\0", MARKER, "no type"),
    ],
)
def test_a_broken_structure_is_refused_and_spares_the_others(path, text, kind, cause):
    structures = {"good": outlines(MASK, GRID), MARKER: [circle(4, points=3)]}
    content = write_rtstruct(path, structures, [IMAGE])
    (contour,) = content.ROIContourSequence[0].ContourSequence
    contour.add(DataElement("ContourData", "OB", (text + " " * (len(text) % 2)).encode()))
    contour.ContourGeometricType = kind
    content.save_as(path)
    found = read_structure_set(path)
    with pytest.raises(InputError, match=rf"set\.dcm.*number 2.*{cause}") as caught:
        mask_of(found, found.structures[1], GRID, FRAME)
    assert MARKER not in str(caught.value)
    assert np.array_equal(first_mask(path), MASK)


@pytest.mark.slow
@pytest.mark.parametrize("is_undefined", [False, True])
def test_a_file_that_is_cut_short_never_loses_contours_in_silence(path, is_undefined):
    content = write_rtstruct(path, {"a": [circle(4, z, points=3) for z in (0, 2, 4)]}, [IMAGE])
    for element in content.iterall():
        element.is_undefined_length = is_undefined and element.VR == "SQ"
    content.save_as(path)
    whole = path.read_bytes()
    start, end = whole.index(b"\x06\x30\x39\x00"), whole.index(b"\x06\x30\x80\x00")
    for length in (0, 140, *range(start, end, 2)):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"set\.dcm"):
            read_structure_set(path)


def test_a_repeated_number_and_a_huge_file_are_refused(path):
    content = write_rtstruct(path, {"a": [circle(4)], "b": [circle(5)]}, [IMAGE])
    content.StructureSetROISequence[1].ROINumber = 1
    content.save_as(path)
    with pytest.raises(InputError, match="have one number"):
        read_structure_set(path)
    with path.open("ab") as file:
        file.truncate(2**30)
    with pytest.raises(InputError, match="larger than"):
        read_structure_set(path)
