"""What a person types in series.csv holds for the cases of earlier and later exports."""

import shutil
from pathlib import Path

import pytest

from segrely import app
from segrely.app import InputError
from segrely.schemas.tables import read_table
from tests.app.conversion import clinic
from tests.app.conversion.clinic import TASK, case_of, convert
from tests.app.conversion.hospital import MARKER, edit_table, marked_files

TABLE = Path("raw/series.csv")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def month(patient, names=clinic.NAMES):
    """Convert an export of one patient, with a vendor's contours."""
    scan = clinic.write_patient(patient, names, root=patient)
    clinic.write_set(scan.with_name("ai.dcm"), scan, maker="Vendor", algorithm="AUTOMATIC")
    return convert(source=patient)


def name(patient, program):
    own = case_of(patient), "prediction"
    edit_table(TABLE, lambda row: (row["case"], row["role"]) == own and {"program": program})


def masks():
    return {each.name: len([*each.iterdir()]) for each in Path("raw/predictions").iterdir()}


def key():
    return read_table(Path("raw-key.csv"), ["case"])


def test_one_name_holds_for_all_sets_of_a_maker_and_two_are_asked_about(caplog):
    month("A")
    assert "`maker_name`" in month("B")
    (code,) = masks()
    assert {r["maker_name"] for r in key() if r["maker"] == code} == {f"Vendor {MARKER} {MARKER}"}
    page = Path("raw/review.html").read_text()
    assert ("`" in page, "<code>maker_name</code>" in page) == (False, True)
    name("A", "../up")
    with pytest.raises(InputError, match="under `program`"):
        convert(source="B")
    name("A", "Acme")
    assert "predictions/Acme holds a program's masks of 3 cases" in month("C")
    assert (masks(), marked_files(Path("raw"))) == ({"Acme": 3}, [])
    name("B", "Acme-2")
    with pytest.raises(InputError, match="several names"):
        convert(source="C")
    name("C", "acme")
    convert(source="C")
    assert (masks(), "Each is scored apart" in caplog.text) == ({"Acme": 2, "Acme-2": 1}, True)
    convert(source="B")
    assert masks() == {"Acme": 2, "Acme-2": 1}


@pytest.mark.slow
def test_a_renamed_program_keeps_its_results_folder_and_unlabelled_cases_their_rows(caplog):
    month("A"), month("B", names=None), month("C")
    app.evaluate(f"raw/predictions/{min(masks())}", labels="raw", out="res", workers=1)
    name("A", "Acme")
    convert(source="C")
    app.evaluate("raw/predictions/Acme", labels="raw", out="res", workers=1)
    assert "match no case" not in caplog.text
    with Path("raw/cohort.csv").open("a") as table:
        table.write("nobody,,\n")
    app.evaluate("raw/predictions/Acme", labels="raw", out="res", workers=1)
    assert "match no case: nobody\n" in caplog.text


@pytest.mark.parametrize("source", [pytest.param("A", marks=pytest.mark.slow), "B"])
def test_a_case_without_roles_is_withdrawn_with_all_its_files(source):
    month("A"), month("B")
    edit_table(TABLE, lambda row: row["case"] == case_of("A") and {"role": ""})
    shutil.copytree("raw", "whole")
    shutil.rmtree(Path("raw", case_of("A")))
    with pytest.raises(InputError, match=f"predictions/.*/{case_of('A')}"):
        convert(source=source)
    shutil.rmtree("raw")
    shutil.move("whole", "raw")
    for _ in range(2):
        assert "holds 1 case " in convert(source=source)
    assert [*Path("raw").rglob(f"{case_of('A')}*")] == []
    assert case_of("A") not in Path("raw/cohort.csv").read_text()


def test_a_case_that_keeps_a_role_in_another_export_is_not_withdrawn():
    clinic.write_patient("A")
    clinic.write_pet(Path("pacs/A/pet"))
    convert(task := TASK.replace("[CT]", "[CT, PET]"))
    before = sorted(Path("raw").rglob("*.nii.gz"))
    edit_table(TABLE, lambda row: row["modality"] == "PT" and {"role": ""})
    shutil.copytree("pacs/A/pet", "later")
    with pytest.raises(InputError, match="none of its cases could be converted"):
        convert(task, source="later")
    assert sorted(Path("raw").rglob("*.nii.gz")) == before != []


def test_the_key_lists_a_joined_study_under_its_case():
    clinic.write_patient("A")
    clinic.write_pet(Path("pacs/A/pet"), study=2)
    for _ in range(2):
        convert(TASK.replace("[CT]", "[CT, PET]"))
        (case,) = {row["case"] for row in clinic.table()}
        assert {row["case"] for row in key()} == {case}
        assert len({row["joined_from"] for row in key()} - {"", case}) == 1
