"""Whatever series `convert` reads can be given a SEG, which names the same patient."""

from copy import deepcopy

import numpy as np
import pydicom
import pytest
from pydicom import DataElement, config, uid

from segrely.core.image.volume import Volume
from segrely.prep.convert.dicom_files import read_header, read_scan
from segrely.prep.convert.masks import Candidates, read_mask
from segrely.prep.convert.seg_reading import Scan
from segrely.schemas.predictions.mask_notes import MaskNote
from tests.app.conversion.conftest import read_back
from tests.app.conversion.hospital import TAGS, _item, seg_labels, write_series
from tests.app.conversion.segs import affine_of, exported_seg

SHAPE = (11, 9, 8)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")


def put(image, **tags):
    """Also what DICOM does not allow."""
    for keyword, value in tags.items():
        kind = pydicom.datadict.dictionary_VR(keyword)
        image.add(DataElement(keyword, kind, value, validation_mode=config.IGNORE))


@pytest.fixture
def exported(tmp_path):
    """The SEG and the images, once its voxels have come back by two readers."""

    def run(change, form="classic", kind="prediction"):
        values = np.random.RandomState(0).randint(4000, size=SHAPE)
        folder = write_series(tmp_path / "mr", values, affine_of(), form=form, **TAGS["t1c"])
        for path in sorted(folder.iterdir()):
            image = pydicom.dcmread(path)
            path.unlink()
            for number, each in enumerate(change(image) or [image]):
                each.save_as(f"{path}.{number}", enforce_file_format=True)
        series, files = read_back(folder)
        scan = read_scan(series, files, tmp_path)
        labels = (scan.stored % 4).astype(np.uint8)
        (path := tmp_path / "seg" / "a.dcm").parent.mkdir()
        path.write_bytes(exported_seg(Volume(labels, scan.grid), files, MaskNote(kind)))
        # A bound's segments overlap.
        numbers = seg_labels(path, labels.shape, scan.grid.affine)
        assert np.array_equal(
            *((numbers > 0, labels > 0) if kind == "outer" else (numbers, labels))
        )
        candidates = Candidates({"a": Scan.of(scan.grid, map(read_header, files))}, must_fit=True)
        back = read_mask(*read_back(path.parent), "seg", None, candidates)
        assert np.array_equal(back.labels.stored, labels)
        return pydicom.dcmread(path), list(map(read_header, files))

    return run


@pytest.mark.parametrize(
    ("character_set", "text"),
    [
        ("ISO_IR 192", "Nguyễn".encode()),
        ("ISO_IR 144", "Петров".encode("iso8859_5")),
        ("ISO_IR 13", "ｽｽﾞｷ".encode("shift_jis")),
        ("GBK", "王乗".encode("gbk")),
        ("\\ISO 2022 IR 87", "鈴木".encode("iso2022_jp")),
        ("ISO 2022 IR 87", "鈴木".encode("iso2022_jp")),
        ("ISO 2022 IR 13\\ISO 2022 IR 87", b"\xbd\xbd\xde\xb7=\x1b$BNkLZ\x1b(J"),
        ("ISO 2022 IR 6\\ISO 2022 IR 87\\ISO 2022 IR 159", "鷗".encode("iso2022_jp_2")),
        ("\\ISO 2022 IR 149", b"\x1b$)C" + "박".encode("euc_kr")),
        ("\\ISO 2022 IR 58", b"\x1b$)A" + "王".encode("gb2312")),
        ("ISO IR 100", "Süß".encode("latin1")),
        ("", "鈴木".encode("shift_jis")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize(
    "syntax",
    [uid.ImplicitVRLittleEndian, pytest.param(uid.ExplicitVRLittleEndian, marks=pytest.mark.slow)],
)
def test_the_patients_text_keeps_its_bytes(exported, character_set, text, syntax):
    def change(image):
        put(image, SpecificCharacterSet=character_set, PatientName=text + b"^A")
        put(image, StudyDescription=text, OtherPatientIDsSequence=_item(PatientID=text))
        image.file_meta.TransferSyntaxUID = syntax

    seg, _ = exported(change)
    stored = [
        seg.get_item("PatientName"),
        seg.get_item("StudyDescription"),
        seg.OtherPatientIDsSequence[0].get_item("PatientID"),
    ]
    assert [each.value.rstrip(b" ") for each in stored] == [text + b"^A", text, text]
    declared = "\\" * (character_set == "ISO 2022 IR 87") + character_set
    assert seg["SpecificCharacterSet"] == DataElement("SpecificCharacterSet", "CS", declared)
    assert seg.get_item("SeriesDescription").value.startswith(b"Prediction, unknown model")


@pytest.mark.parametrize("kind", ["unknown", "outer"])
def test_the_title_in_a_label_does_not_change_the_tissue_that_is_read_back(exported, kind):
    seg, _ = exported(lambda _: None, kind=kind)
    assert kind in seg.SegmentSequence[2].SegmentLabel.lower()


def rounded_apart(image):
    noise = np.random.RandomState(image.InstanceNumber).uniform
    for keyword, most in (
        ("ImageOrientationPatient", 1e-5),
        ("PixelSpacing", 1e-5),
        ("ImagePositionPatient", 3e-3),
    ):
        put(image, **{keyword: [repr(x + noise(-most, most)) for x in image.get(keyword)]})


def stripped(image):
    for keyword in ("PatientName", "PatientID", "StudyID", "StudyDate", "PatientBirthDate"):
        del image[keyword]
    del image.FrameOfReferenceUID, image.SliceThickness, image.Manufacturer


def irregular(image):
    put(image, PatientSex="UNKNOWN", PatientBirthDate="00000000", StudyDate="2020.13.01")
    put(image, StudyTime="25:61", StudyDescription="long " * 20, SpacingBetweenSlices=-2)
    put(image, FrameOfReferenceUID=f"1.02.{image.InstanceNumber}", SliceThickness="")


@pytest.mark.parametrize("change", [rounded_apart, stripped, irregular])
def test_a_careless_header_is_exported_with_its_true_spacing(exported, change):
    seg, images = exported(change)
    (measures,) = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence
    assert measures.SpacingBetweenSlices == pytest.approx(6.5, abs=2e-3)
    for keyword in ("PatientName", "PatientSex", "StudyDate", "StudyDescription"):
        assert (seg[keyword].value or "") == images[0].get(keyword, "")


def unshared(image):
    (shared,) = image.SharedFunctionalGroupsSequence
    for keyword in ("PlaneOrientationSequence", "PixelMeasuresSequence"):
        for groups in image.PerFrameFunctionalGroupsSequence:
            groups[keyword] = shared[keyword]
        del shared[keyword]


def a_file_for_each_frame(image):
    for number, pixels in enumerate(image.pixel_array):
        part = deepcopy(image)
        part.set_pixel_data(pixels, "MONOCHROME2", 16)
        part.NumberOfFrames, part.InstanceNumber = 1, number + 1
        part.PerFrameFunctionalGroupsSequence = [image.PerFrameFunctionalGroupsSequence[number]]
        yield part


@pytest.mark.parametrize("change", [unshared, a_file_for_each_frame])
def test_each_frame_refers_to_the_enhanced_frame_at_its_position(exported, change):
    seg, images = exported(change, "enhanced")
    frames = {each.SOPInstanceUID: each.PerFrameFunctionalGroupsSequence for each in images}
    for groups in seg.PerFrameFunctionalGroupsSequence:
        (source,) = groups.DerivationImageSequence[0].SourceImageSequence
        theirs = frames[source.ReferencedSOPInstanceUID][source.ReferencedFrameNumber - 1]
        assert source.ReferencedSOPClassUID == uid.EnhancedMRImageStorage
        assert groups.PlanePositionSequence[0].ImagePositionPatient == pytest.approx(
            list(theirs.PlanePositionSequence[0].ImagePositionPatient)
        )
    listed = seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence
    assert [each.ReferencedSOPInstanceUID for each in listed] == list(frames)
