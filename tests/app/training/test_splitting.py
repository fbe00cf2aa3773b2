import pytest
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.utilities.crossval_split import generate_crossval_split

from segrely.app.training.train import with_folds
from segrely.core.errors import InputError
from segrely.schemas.cohort.training import SplitCase


def cases_of(patients):
    return [SplitCase(f"c{n:04d}", str(patient), n, 0) for n, patient in enumerate(patients)]


def folds_of(cases, folds, declared=()):
    column = dict(zip((case.case for case in cases), declared, strict=False))
    return [case.fold for case in with_folds(cases, column, folds)]


def test_with_one_case_a_patient_the_folds_are_those_of_nnunet():
    cases = with_folds(cases_of(range(1351)), {}, 5)
    found = [[case.case for case in cases if case.fold == fold] for fold in range(5)]
    assert found == [each["val"] for each in generate_crossval_split([c.case for c in cases])]
    assert [len(fold) for fold in found] == [271, 270, 270, 270, 270]


@pytest.mark.parametrize(("count", "held_out"), [(2, 1), (11, 2), (60, 12)])
def test_without_folds_a_fifth_is_held_out(count, held_out):
    folds = folds_of(cases_of(range(count)), None)
    assert (folds.count(0), folds.count(None)) == (held_out, count - held_out)


@given(st.lists(st.integers(0, 8), max_size=20), st.integers(2, 4))
def test_a_patient_has_one_fold_and_no_fold_is_empty(further, count):
    patients = [0, 1, 2, 3, *further]
    folds = folds_of(cases_of(patients), count)
    assert len(set(zip(patients, folds, strict=True))) == len(set(patients))
    assert set(folds) == set(range(count))


def test_the_cohorts_own_folds_are_kept():
    declared = ["10", "9", "2", "9"]
    assert folds_of(cases_of("abcb"), 3, declared) == [2, 1, 0, 1]
    assert folds_of(cases_of("abcb"), None, declared) == [None, None, 0, None]


@pytest.mark.parametrize(
    ("patients", "folds", "declared", "cause"),
    [
        ("aab", 3, (), "at least 3 patients"),
        ("aa", None, (), "at least 2 patients"),
        ("abc", 2, ["0", "1", ""], "c0002 has no fold"),
        ("aab", 2, "011", "one patient's"),
        ("abc", 2, "012", "declares 3 folds"),
        ("abc", None, "000", "declares 1 folds"),
    ],
)
def test_impossible_folds_are_refused(patients, folds, declared, cause):
    with pytest.raises(InputError, match=cause):
        folds_of(cases_of(patients), folds, declared)
