"""How columns become levels, and how a study lists them."""

import logging
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.schemas.cohort.level_review import review_factors
from segrely.schemas.cohort.levels import as_given, levels_by_factor, renamed
from segrely.schemas.cohort.site_files import read_cohort
from segrely.schemas.factors import Factor
from segrely.schemas.study import load_study, study_from_document

AGES = [str(age) for age in range(31, 91, 2)]


def levels_of(values, name="column", listed=None):
    factors = [Factor.of(name, listed)] if listed else []
    return levels_by_factor({name: values}, len(values), factors)[name]


def study_with(tmp_path, text):
    (tmp_path / "study.yaml").write_text(text)
    return load_study(tmp_path / "study.yaml")


def test_numbers_are_cut_into_thirds_at_round_edges():
    found = levels_of(AGES, "age")
    assert Counter(found.of_cases) == {"under 50": 10, "50 to under 70": 10, "70 and over": 10}


@given(st.lists(st.floats(-500, 500, width=16), min_size=8, max_size=40, unique=True))
def test_each_number_lies_in_the_band_that_it_is_named_for(numbers):
    numbers = [*numbers, 0.1]  # Or they might count the rows.
    found = levels_of([repr(each) for each in numbers])
    for number, band in zip(numbers, found.of_cases, strict=True):
        words = band.split()
        assert words[0] == "under" or float(words[0]) <= number
        assert words[-1] == "over" or number < float(words[-1])


@pytest.mark.parametrize(
    ("values", "band"),
    [
        (["39", "39.9", "39,9", "039Y", "006M", "010D", "39 years", "−1"], "under 40"),
        (["40", "40,0", "040Y", "64.99", "4e1"], "40 to under 65"),
        (["65", "090Y", ">89", "90+"], "65 and over"),
        (["", "NA", "n/a", "#N/A", "nan", "Unknown", "?"], ""),
    ],
)
def test_ages_are_read_as_people_and_scanners_write_them(values, band):
    found = levels_of(values, "age", (40, 65))
    assert (set(found.of_cases), found.strays) == ({band}, ())


@pytest.mark.parametrize("value", ["old", ">50", "40-65", "1,234"])
def test_what_could_lie_in_two_bands_is_in_none_and_is_named(value):
    found = levels_of(["30", value], "age", (40, 65))
    assert (found.of_cases[1], found.strays) == ("", (value,))


@pytest.mark.parametrize(
    ("name", "values", "names"),
    [
        ("sex", ["0", "1", "1.0"] * 4, {"0", "1"}),
        ("field", ["1,5", "3", "3,0", "1,5"] * 4, {"1,5", "3"}),
        ("site", [str(n % 8) for n in range(32)], set("01234567")),
        ("maker", ["GE", "ge", "GE", "Philips", "NA"], {"GE", "Philips"}),
        ("accession", [str(4711 + 3 * n) for n in range(30)], set()),
        ("row", [str(n) for n in range(30)], set()),
        ("seen", ["2020-01-03", "2021-05-06"] * 10, set()),
        ("notes", [f"moved {n} times" for n in range(30)], set()),
    ],
)
def test_codes_are_levels_and_identifiers_dates_and_text_are_none(name, values, names):
    assert set(levels_of(values, name).names) == names


@given(st.lists(st.sampled_from(["cohort_", "dice", "x"]), min_size=1, max_size=3).map("".join))
def test_a_column_never_takes_a_tables_own_name_and_gets_its_own_back(name):
    assert renamed(name, {"dice"}) != "dice"
    assert as_given(renamed(name, {"dice"}), {"dice"}) == name


def test_yamls_booleans_are_levels_that_match_any_spelling(tmp_path):
    (factor,) = study_with(tmp_path, "factors: {Contrast: [no, yes]}").listed_factors
    values = ["No", "FALSE", "n", "off", "yes", "True", "Y", "on"]
    found = levels_by_factor({"contrast": values}, 8, [factor])["contrast"]
    assert found.of_cases == ["no"] * 4 + ["yes"] * 4


def test_groups_are_a_factor_and_spelling_and_order_change_no_hash(tmp_path):
    def hashes(*texts):
        return {study_with(tmp_path, text).analysis_hash for text in texts}

    assert len(hashes("groups: [a, B]", "factors: {group: [b, A]}")) == 1
    same = "factors: {sex: [f, m], age: [40, 65]}", "factors: {Age: [65.0, 40], sex: [M, F]}"
    assert len(hashes(*same)) == 1
    assert len(hashes(same[0], "factors: {sex: [f, m], age: [40, 60]}", "seed: 0")) == 3
    assert len(hashes("factors: {}", "seed: 0")) == 1
    study = study_with(tmp_path, same[1])
    assert study_from_document(study.as_document(), tmp_path) == study


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[sex]", r"as in factors: \{sex: \[f, m\]"),
        ("{sex: []}", "factors.sex"),
        ("{sex: [f, null]}", "factors.sex"),
        ("{patient: [a]}", "cannot be a factor"),
        ("{field strength: [3], field_strength: [3]}", "twice"),
        ("{age: [.inf]}", "age"),
        ("{on: [a]}", "quotes"),
        (f"{{age: {list(range(50))}}}", "51 levels"),
    ],
)
def test_a_faulty_list_of_factors_is_explained(tmp_path, text, words):
    with pytest.raises(InputError, match=f"(?s)study.yaml: .*{words}"):
        study_with(tmp_path, f"factors: {text}")


def test_a_spreadsheets_file_gives_the_same_levels_and_strays_are_named(tmp_path, caplog):
    factors = study_with(tmp_path, "factors: {sex: [f, m], age: [40], maker: [a]}").listed_factors

    def reviewed(content):
        (tmp_path / "cohort.csv").write_bytes(content)
        return review_factors(read_cohort([tmp_path], ["A", "B", "C"], BRATS, "gli"), factors, 10)

    with caplog.at_level(logging.WARNING):
        lines, warnings = reviewed(b"case,sex,age,makers\nA,f,39.5,a\nB,m,40,a\nC,w,old,a\n")
        saved = "Case; Sex ;AGE;Makers;\r\nA;F ;39,5;a;\r\nB;M;040Y;a;\r\nC;w;old;a;\r\n;;;;\r\n"
        assert reviewed(saved.encode("utf-8-sig")) == (lines, warnings)
    assert not caplog.records
    assert "Cases by age: under 40 (1), 40 and over (1). Without one: 1." in lines
    for warning, words in zip(warnings, ("'old'", "the column 'makers'?", "'w'"), strict=True):
        assert words in warning
