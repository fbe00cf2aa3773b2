"""Which structure is which label, whose a set is, and a vendor's masks as predictions."""

import shutil
from pathlib import Path

import highdicom
import numpy as np
import pydicom
import pytest
from pydicom.sr.codedict import codes

from segrely import app
from segrely.app import InputError
from segrely.schemas.cohort.conversion import read_conversion
from segrely.schemas.tables import read_table
from tests.app.conversion import clinic
from tests.app.conversion.clinic import NAMES, TASK, case_of, convert, stopped, true_labels, voxels
from tests.app.conversion.hospital import edit_table, marked_files
from tests.app.conversion.rtstructs import outlines, write_rtstruct

TABLE, SECOND = Path("raw/series.csv"), Path("pacs/A/second.dcm")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def labels(folder="labelsTr"):
    return voxels(f"raw/{folder}/{case_of('A')}.nii.gz")


def record():
    return read_conversion(Path("raw", case_of("A")))


def refused(task=TASK):
    with pytest.raises(InputError, match="none of its cases"):
        convert(task)
    return stopped()


def edit_sets(**cells):
    edit_table(TABLE, lambda row: row["structures"] and cells)


def test_a_structure_without_contours_is_missing_until_a_person_says_that_it_is_absent():
    clinic.write_patient("A", NAMES | {"Kidney_L": None, "Kidney_L_PRV": "kidney_left"})
    assert "Not contoured, and so not scored: kidney_left in 1 of 1" in convert()
    assert np.array_equal(labels(), true_labels("kidney_left"))
    assert "not contoured" in Path("raw/review.html").read_text()
    edit_sets(absent="left kidney")
    assert "Not contoured" not in convert()
    assert [path.suffix for path in Path("raw/labelsTr").iterdir()] == [".gz"]


def test_two_structures_of_one_name_are_asked_about():
    clinic.write_patient("A", NAMES | {"LIVER": "kidney_left"})
    assert "the structures 1 and 4 of the series" in refused()
    edit_sets(without="4")
    convert()
    assert np.array_equal(labels(), true_labels())


def test_structures_are_joined_only_as_the_task_says_and_overlaps_are_reported():
    clinic.write_patient("A")
    task = "channels: [CT]\nlabels: {liver: 1, kidneys: 2, target: 3}\n"
    convert(task)
    assert record().native.reference.missing == ("kidneys", "target")
    convert(task + "spellings: {kidneys: [Kidney_L + Kidney_R], target: PTV ZQXMARKER}")
    assert np.array_equal(labels() == 2, true_labels() > 1)
    assert record().native.notes == ("In the reference, liver loses 86% to target.",)
    assert "liver is mostly hidden by target" in record().doubts[0]


@pytest.mark.parametrize(
    ("tags", "role"),
    [
        ({"algorithm": "MANUAL"}, "seg"),
        ({"algorithm": "", "ApprovalStatus": "APPROVED"}, "seg"),
        ({"algorithm": "AUTOMATIC"}, "prediction"),
        ({"algorithm": "AUTOMATIC", "ApprovalStatus": "APPROVED"}, "seg?"),
        ({"algorithm": "AUTOMATIC", "maker": "Qurit"}, "seg?"),
        ({"algorithm": {"Liver": "AUTOMATIC", "Kidney_L": "MANUAL"}}, "seg?"),
        ({"algorithm": "SEMIAUTOMATIC"}, "seg?"),
        ({"algorithm": ""}, "seg?"),
        ({"ApprovalStatus": "REJECTED"}, ""),
        ({"Manufacturer": "segrely"}, ""),
    ],
)
def test_a_sets_header_tells_whose_it_is(tags, role):
    clinic.write_patient("A", **tags)
    convert()
    assert [row["role"] for row in clinic.table() if row["structures"]] == [role]
    assert record().has_reference == role.startswith("seg")
    assert bool(record().doubts) == (role == "seg?")


@pytest.mark.slow
def test_a_set_of_unknown_author_is_scored_only_once_a_person_has_spoken():
    clinic.write_patient("A", algorithm="")
    convert()
    case, mask = case_of("A"), Path(f"pred/{case_of('A')}.nii.gz")
    shutil.copytree("raw/labelsTr", "pred")
    ways = [
        lambda: app.evaluate("pred", labels="raw", out="res", workers=1),
        lambda: app.evaluate("pred", labels="raw/labelsTr", out="res", workers=1),
        lambda: app.score("raw/labelsTr", "pred", workers=1),
        lambda: app.score(f"raw/labelsTr/{case}.nii.gz", mask),
    ]
    for way in ways:
        with pytest.raises(InputError, match="not known who drew the reference: its header"):
            way()
    Path("raw/site.yaml").write_text("accept: [doubtful_conversions]")
    assert ways[2]()["cases"][0]["dice"] == 1
    Path("raw/site.yaml").unlink()
    edit_sets(role="seg")
    convert()
    assert ways[3]()["liver"]["dice"] == 1


def test_lesions_of_one_slice_each_stay_that_thin():
    lesions = np.zeros(clinic.SHAPE, bool)
    lesions[2:5, 2:5, 2] = lesions[8:11, 8:11, 4] = lesions[14:17, 2:5, 6] = True
    images = sorted(clinic.write_patient("A", None).iterdir())
    write_rtstruct(SECOND, {"Liver": outlines(lesions, clinic.GRID)}, images)
    convert()
    assert (np.array_equal(labels(), lesions), record().doubts) == (True, ())


def test_segrelys_own_export_cannot_be_made_a_reference():
    clinic.write_patient("A", Manufacturer="segrely")
    convert()
    edit_sets(role="seg")
    with pytest.raises(InputError, match="which segrely exported"):
        convert()


@pytest.mark.parametrize(("algorithm", "said"), [("", "not known whose"), ("MANUAL", "a tie")])
def test_of_two_sets_none_is_guessed_to_be_the_programs(algorithm, said):
    scan = clinic.write_patient("A")
    clinic.write_set(SECOND, scan, shift=1, algorithm=algorithm, SeriesNumber=9)
    assert said in refused()
    edit_table(TABLE, lambda r: r["number"] == "9" and {"role": "Prediction", "program": "Acme"})
    convert()
    assert np.array_equal(labels(), true_labels())
    assert np.array_equal(labels("predictions/Acme"), np.roll(true_labels(), 1, axis=0))
    edit_table(TABLE, lambda row: row["number"] == "9" and {"program": "other"})
    convert()
    assert [path.name for path in Path("raw/predictions").iterdir()] == ["other"]


def test_one_set_may_hold_both():
    algorithms = {"Liver": "MANUAL", "Liver_AI": "AUTOMATIC"}
    clinic.write_patient("A", {"Liver": "liver", "Liver_AI": "kidney_left"}, algorithm=algorithms)
    convert(TASK + "spellings: {liver: [Liver_AI]}")
    (program,) = record().native.predictions
    assert np.array_equal(labels(), clinic.mask("liver"))
    assert np.array_equal(labels(f"predictions/{program}"), clinic.mask("kidney_left"))


@pytest.mark.slow
def test_contours_of_another_scan_are_doubted_or_refused():
    scan = clinic.write_patient("A")
    clinic.retag(scan, SeriesInstanceUID="1.2.3")
    convert()
    assert "drawn on a series that is none of the channels" in record().doubts[0]
    clinic.retag(scan, FrameOfReferenceUID="1.2.4")
    assert "drawn in other coordinates" in refused()
    edit_sets(drawn_on="CT")
    convert()
    assert (np.array_equal(labels(), true_labels()), record().doubts) == (True, ())


@pytest.mark.slow
def test_a_seg_gives_labels_by_name_beside_an_rtstruct():
    scan = clinic.write_patient("A", {"Liver": "liver"})
    images = sorted(map(pydicom.dcmread, scan.iterdir()), key=lambda each: each.InstanceNumber)
    for image in images:
        image.update({"PatientSex": "", "StudyTime": ""})
    organs = {"ZQXMARKER": "liver", "Left kidney": "kidney_left", "Kidney_R": None}
    segments = [
        highdicom.seg.SegmentDescription(n, name, codes.SCT.Organ, codes.SCT.Organ, "MANUAL")
        for n, name in enumerate(organs, start=1)
    ]
    pixels = [clinic.mask(organ or "liver").T * bool(organ) for organ in organs.values()]
    identifiers = highdicom.UID(), 9, highdicom.UID(), 1, "Slicer", "", "1", "1"
    with pytest.warns(UserWarning, match="person name"):
        seg = highdicom.seg.Segmentation(
            images, np.stack(pixels, -1), "BINARY", segments, *identifiers
        )
    seg.save_as(SECOND)
    convert()
    assert np.array_equal(labels(), true_labels("kidney_right"))
    assert record().native.reference.missing == ("kidney_right",)
    assert marked_files(Path("raw")) == []


@pytest.mark.slow
def test_evaluate_and_compare_score_two_vendors():
    for patient in "ABCDEFG":
        own = {"Liver": "liver", "Rt Kidney": "kidney_right"} if patient == "B" else NAMES
        scan = clinic.write_patient(patient, own if patient != "G" else None)
        for maker, shift in (("One", 1), ("Two", 2)):
            names = {"Liver": "liver"} if (maker, patient) == ("Two", "C") else NAMES
            path = scan.with_name(f"{maker}.dcm")
            clinic.write_set(path, scan, names, shift=shift, maker=maker, algorithm="AUTOMATIC")
    assert "scored as not found: kidney_left in 1 of 7, kidney_right in 1 of 7" in convert()
    found, results = [], []
    for folder in Path("raw/predictions").iterdir():
        app.evaluate(folder, labels="raw", out=folder.name, workers=1)
        rows = read_table(Path(folder.name, "local/cases.csv"), ["case"])
        found.append({(row["case"], row["region"]): row for row in rows})
        results.append(folder.name)
    one, two = sorted(found, key=lambda rows: -float(rows[case_of("A"), "liver"]["dice"]))
    assert [float(each[case_of("A"), "liver"]["dice"]) for each in (one, two)] == [6 / 7, 5 / 7]
    assert (len(one), two[case_of("B"), "kidney_left"]["status"]) == (18, "unlabelled")
    assert two[case_of("C"), "kidney_left"]["status"] == "pred_empty"
    app.compare(results, out="compared")
    tests = read_table(Path("compared/local/comparison.csv"), ["metric"])
    sizes = {row["region"]: row["n"] for row in tests if row["metric"] == "dice"}
    assert (sizes["liver"], sizes["kidney_left"]) == ("6", "5")


@pytest.mark.slow
def test_an_organ_that_a_program_never_offers_is_pointed_out_and_can_be_left_unscored():
    for patient in "AB":
        scan = clinic.write_patient(patient)
        clinic.write_set(scan.with_name("ai.dcm"), scan, {"Liver": "liver"}, algorithm="AUTOMATIC")
    assert "If it does not offer kidney_left" in convert()
    (folder,) = Path("raw/predictions").iterdir()
    notice = "No prediction holds kidney_left"
    assert notice in app.evaluate(folder, labels="raw", out="all", workers=1).read_text()
    Path("offered.yaml").write_text(TASK + "regions: {liver: [1]}")
    page = app.evaluate(folder, labels="raw", task="offered.yaml", out="res", workers=1)
    rows = read_table(Path("res/local/cases.csv"), ["case"])
    assert {(row["region"], float(row["dice"])) for row in rows} == {("liver", 1)}
    assert "No prediction holds" not in page.read_text()
