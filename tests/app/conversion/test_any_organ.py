"""`convert --task`: the choice of series, their grid and units, and a second month."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest

from segrely import app
from segrely.app import InputError
from segrely.app.conversion import folders
from segrely.core.image.formats import read_volume
from segrely.schemas.cohort.conversion import read_conversion
from tests.app.conversion import clinic
from tests.app.conversion.clinic import AFFINE, SHAPE, TASK, case_of, convert, stopped, voxels
from tests.app.conversion.hospital import FLIP, edit_table, marked_files, write_series
from tests.helpers import file_bytes

PET_CT = TASK.replace("[CT]", "[CT, PET]")
TABLE = Path("raw/series.csv")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scan(patient="A", channel=0):
    return Path(f"raw/imagesTr/{case_of(patient)}_000{channel}.nii.gz")


def record(patient="A"):
    return read_conversion(Path("raw", case_of(patient)))


def test_a_pet_ct_with_contours_becomes_a_data_set_of_nnunet_without_an_identifier(cli):
    ct = clinic.write_patient("A")
    clinic.write_set(Path("pacs/A/vendor.dcm"), ct, algorithm="AUTOMATIC", maker="Vendor")
    clinic.write_pet(Path("pacs/A/pet"))
    Path("task.yaml").write_text(PET_CT + "spellings: {liver: [Leber ZQXMARKER]}")
    assert cli("convert", "pacs", "--task", "task.yaml", "--out", "raw", "--workers", 1)[0] == 0
    assert np.array_equal(voxels(scan()), clinic.hounsfield())
    assert np.array_equal(voxels(f"raw/labelsTr/{case_of('A')}.nii.gz"), clinic.true_labels())
    points = nib.affines.apply_affine(AFFINE, np.moveaxis(np.indices(SHAPE), 0, -1))
    assert np.allclose(voxels(scan(channel=1)), clinic.uptake(points) * 2.5 / 1250, rtol=1e-4)
    assert json.loads(Path("raw/dataset.json").read_text()) == {
        "channel_names": {"0": "CT", "1": "PET"},
        "labels": {"background": 0, "liver": 1, "kidney_left": 2, "kidney_right": 3},
        "numTraining": 1,
        "file_ending": ".nii.gz",
    }
    assert (record().doubts, record().native.reference.volumes_ml["liver"]) == ((), 16.8)
    assert marked_files(Path("raw")) == []
    code, out, *_ = cli("check", "raw", "--workers", 1)
    assert (code, "1 case" in out) == (0, True)


def test_the_series_with_the_contours_is_taken_and_what_is_no_scan_is_skipped():
    clinic.write_patient("A")
    others = {
        1: {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
        3: {"SeriesDescription": "lung kernel"},
        4: {"ImageType": ["DERIVED", "SECONDARY", "MIP"]},
        5: {"SeriesDescription": "Dose Report"},
        6: {"RescaleType": "MGML"},
    }
    for number, tags in others.items():
        clinic.write_ct(Path(f"pacs/A/{number}"), SeriesNumber=number, **tags)
    clinic.write_pet(Path("pacs/A/pet"))
    clinic.write_pet(Path("pacs/A/nac"), SeriesNumber=8, CorrectedImage=["DECY"])
    convert(PET_CT)
    assert {row["number"]: row["role"] or row["reason"] for row in clinic.table()} == {
        **{"": "seg", "1": "a localiser", "2": "CT", "3": "the reference was drawn on another"},
        **{"4": "a projection", "5": "a report or a screenshot", "6": "not in HU"},
        **{"7": "PET", "8": "not corrected for attenuation"},
    }


def test_a_tie_is_asked_about_and_a_spreadsheet_may_answer():
    clinic.write_patient("A", names=None)
    clinic.write_ct(Path("pacs/A/other"), SeriesNumber=3, RescaleIntercept=-1000)
    with pytest.raises(InputError, match="none of its cases"):
        convert()
    assert "a tie for its channel CT" in stopped()
    edit_table(TABLE, lambda row: {"role": " ct " if row["number"] == "3" else ""})
    TABLE.write_text("\ufeff" + TABLE.read_text().replace(",", ";"), newline="\r\n")
    for _ in range(2):
        convert()
        assert np.array_equal(voxels(scan()), clinic.hounsfield() + 24)


def test_a_tilted_gantry_keeps_every_voxel_in_its_place():
    tilted, angle = AFFINE.copy(), np.radians(20)
    tilted[:3, 1] = 4 * np.array([0, -np.cos(angle), np.sin(angle)])
    clinic.write_ct(Path("pacs/ct"), affine=tilted, GantryDetectorTilt=20)
    convert()
    image = nib.load(scan())
    points = nib.affines.apply_affine(tilted, np.argwhere(np.ones(SHAPE)))
    at = nib.affines.apply_affine(np.linalg.inv(image.affine), points)
    assert np.allclose(at, at.round(), atol=0.01)
    assert np.array_equal(image.get_fdata()[*at.round().astype(int).T], clinic.hounsfield().ravel())
    assert np.prod(read_volume(scan()).grid.spacing_mm) == pytest.approx(80 * np.cos(angle), 1e-3)


@pytest.mark.slow
def test_a_missing_slice_stops_its_case_alone(caplog):
    clinic.write_patient("A")
    for path in clinic.write_patient("B").iterdir():
        if pydicom.dcmread(path).InstanceNumber == 5:
            path.unlink()
    summary = convert()
    assert f"Stopped, as the warnings above say: {case_of('B')}" in summary
    assert "from 5 to 10 mm apart" in caplog.text
    assert [path.name for path in Path("raw/imagesTr").iterdir()] == [scan().name]


@pytest.mark.slow
def test_a_channel_in_other_coordinates_stops_a_study_until_a_person_has_looked():
    clinic.write_patient("A")
    clinic.write_pet(Path("pacs/A/pet"), study=2)
    convert(PET_CT)
    with pytest.raises(InputError, match="PET does not share the first channel's coordinate"):
        app.check("raw", workers=1)
    edit_table(TABLE, lambda row: row["role"] == "PET" and {"aligned": "Yes"})
    convert(PET_CT)
    assert record().doubts == ()


@pytest.mark.slow
def test_pet_is_never_in_two_units():
    clinic.write_patient("A")
    clinic.write_pet(Path("pacs/A/pet"), PatientWeight=None)
    assert "PET is in Bq/mL." in convert(PET_CT)
    assert "not in SUV, as it has no patient's weight" in record().doubts[0]
    clinic.write_patient("B", root="june")
    clinic.write_pet(Path("june/B/pet"), "B")
    convert(PET_CT, "june")
    assert np.array_equal(voxels(scan("B", 1)), voxels(scan("A", 1)))
    shutil.move("june", "pacs")
    assert "PET is in SUV (body weight)." in convert(PET_CT)
    assert "cannot be made SUV" in stopped()
    assert not scan("A", 1).exists()


def test_mr_channels_are_told_apart_by_their_names():
    usual = {"EchoTime": 90, "RepetitionTime": 4000}
    kinds = {
        1: {"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "ADC"], "ScanningSequence": "EP"},
        2: {"SeriesDescription": "tse tra"},
        3: {"SeriesDescription": "ep2d_diff_TRACEW", "ScanningSequence": "EP"},
        4: {"SeriesDescription": "Exponential Apparent Diffusion Coefficient"},
    }
    for number, tags in kinds.items():
        values = clinic.hounsfield() + 1100 * number
        write_series(Path(f"pacs/{number}"), values, FLIP, SeriesNumber=number, **usual | tags)
    convert("channels: [T2, ADC]\nlabels: {prostate: 1}")
    assert [row["role"] for row in clinic.table()] == ["ADC", "T2", "", ""]
    assert [nib.load(scan(channel=n)).get_fdata().max() > 2000 for n in (0, 1)] == [True, False]


def test_a_second_month_adds_its_cases_and_takes_nothing_from_the_first(caplog):
    clinic.write_patient("A")
    convert()
    first, before = case_of("A"), file_bytes(Path("raw/labelsTr"))
    clinic.write_patient("B", root="june")
    clinic.write_ct(Path("june/A/later"), study=2, RescaleIntercept=-1020)
    # The earlier scan comes along as a prior, without its contours.
    shutil.copytree("pacs/A/ct", "june/A/prior")
    assert "3 cases of 2 patients, 2 with a reference" in convert(source="june")
    assert f"{first} stays as it is" in caplog.text
    assert before.items() < file_bytes(Path("raw/labelsTr")).items()
    assert Path("raw/imagesTr", first.replace("visit1", "visit2_0000.nii.gz")).exists()
    with caplog.at_level("INFO", "segrely"):
        convert()
    assert "Keeping 1 of 1" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("step", ["fingerprint", "write_mask", "write_volume"])
def test_a_run_that_dies_within_a_case_leaves_no_case_and_resumes(step):
    ct = clinic.write_patient("A", {"Liver": "liver"})
    clinic.write_set(Path("pacs/A/vendor.dcm"), ct, algorithm="AUTOMATIC")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folders, step, lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            convert()
    assert list(Path("raw").glob("imagesTr/*")) == []
    assert "1 case of 1 patient, 1 with a reference" in convert()
    assert len([*Path("raw").rglob("*.nii.gz")]) == 3


def test_a_cohort_keeps_to_its_task_and_to_a_reference_that_a_person_drew(head):
    clinic.write_patient("A", names=None)
    convert()
    with pytest.raises(InputError, match="other channels or labels"):
        convert(TASK.replace("liver", "spleen"))
    with pytest.raises(InputError, match="converted for a task"):
        app.convert("pacs", out="raw", atlas=head.save_atlas(Path("atlas.nii.gz")))
    with pytest.raises(InputError, match="only for brain MRI"):
        convert(atlas="atlas.nii.gz")
    Path("raw/labelsTr").mkdir(exist_ok=True)
    nib.save(nib.load(scan()), drawn := Path(f"raw/labelsTr/{case_of('A')}.nii.gz"))
    convert(TASK + "regions: {kidneys: [2, 3]}")
    assert "kidneys" in (edited := Path("raw/task.yaml").read_text())
    convert()
    assert Path("raw/.earlier-task.yaml").read_text() == edited
    clinic.write_set(Path("pacs/A/rs.dcm"), Path("pacs/A/ct"))
    with pytest.raises(InputError, match="in the way"):
        convert()
    assert drawn.exists()
