"""The patient column of `cohort.csv`."""

import pytest

from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.schemas.cohort.site_files import read_cohort


def patients(folder, first, second, column="patient"):
    (folder / "cohort.csv").write_text(f"case,{column}\nA,{first}\nB,{second}\n", "utf-8")
    return [info.patient for info in read_cohort([folder], ["A", "B"], BRATS)]


@pytest.mark.parametrize("pair", [("AB12", "ab12"), ("007", "7"), ("P01", "P1"), ("", "a")])
def test_two_spellings_of_a_patient_are_refused(tmp_path, pair):
    with pytest.raises(InputError, match="differ only in letter case or zeros"):
        patients(tmp_path, *pair)


def test_a_zero_within_a_number_counts(tmp_path):
    assert patients(tmp_path, "101", "11") == ["101", "11"]


@pytest.mark.parametrize("column", ["patient", "subject", "Subject\xa0ID"])
def test_a_no_break_space_is_a_space_and_a_subject_a_patient(tmp_path, column):
    assert patients(tmp_path, "X\xa01", "X 1", column) == ["X 1", "X 1"]


def test_a_partly_blank_column_gets_a_warning(tmp_path, caplog):
    assert patients(tmp_path, "X", "") == ["X", "B"]
    assert "have no patient, so their names stand for it: B" in caplog.text
