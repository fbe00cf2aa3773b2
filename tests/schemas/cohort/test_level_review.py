"""What `check` says of doubtful cells, and of what they cost a submission."""

import re

import pytest

from segrely.core.task.brats import BRATS
from segrely.schemas.cohort.level_review import review_factors
from segrely.schemas.cohort.site_files import read_cohort
from segrely.schemas.factors import Factor
from tests.factors import rows_with
from tests.helpers import federation_of, study_of, submission_of_rows

AGES = [str(age) for age in range(31, 91, 2)]


@pytest.fixture
def warned(tmp_path):
    def warnings(name, values, listed=()):
        cases = [f"c{number:02d}" for number in range(len(values))]
        lines = (f'{case},"{value}"' for case, value in zip(cases, values, strict=True))
        (tmp_path / "cohort.csv").write_text("\n".join([f"case,{name}", *lines]))
        factors = [Factor.of(name, listed)] if listed else []
        return " ".join(
            review_factors(read_cohort([tmp_path], cases, BRATS, "gli"), factors, 10)[1]
        )

    return warnings


@pytest.mark.parametrize(
    ("usual", "rare"), [("Siemens 3T", "Seimens 3T"), ("f", "Female"), ("GE 1.5T", "GE 1,5 T")]
)
def test_another_spelling_is_named_without_a_study(warned, usual, rare):
    assert f"{rare!r} beside {usual!r}" in warned("kind", [usual] * 9 + [rare])


@pytest.mark.parametrize(
    "pair", ["GE 3T/GE 1.5T", "ER+/ER-", "female/male", "I/III", "arm A/arm B", "site1/site2"]
)
def test_levels_that_differ_are_not(warned, pair):
    usual, rare = pair.split("/")
    assert not warned("kind", [usual] * 9 + [rare])


def test_impossible_ages_are_named_only_where_they_are_years(warned):
    assert "no age in years: '-1', '455'." in warned("Age", [*AGES, "455", "-1", "006M", ">89"])
    assert not warned("age_days", [*AGES, "455"]) + warned("dosage", [*AGES, "455"])


@pytest.mark.parametrize(
    ("listed", "edges"),
    [(("<50", ">=50"), "50"), (("0-39", "40-64", "65+"), "40, 65"), (("old", "young"), "50, 70")],
)
def test_named_bands_get_their_edges_suggested(warned, listed, edges):
    assert f"`age: [{edges}]`" in warned("age", AGES, listed)
    assert "edges" not in warned("sex", ["0", "1"] * 9, ("f", "m"))


@pytest.mark.parametrize(
    ("sizes", "lost"),
    [
        ({"a": 20, "b": 12}, []),
        ({"a": 20, "b": 12, "": 1, "x": 1}, ["b"]),
        ({"a": 20, "b": 12, "": 10}, []),
        ({"a": 20, "b": 12, "": 10, "x": 2}, ["b"]),
        ({"a": 20, "b": 12, "": 2, "x": 10}, []),
        ({"a": 20, "b": 12, "c": 11, "": 2}, ["a"]),
    ],
)
def test_the_level_that_is_foretold_is_the_one_withheld(warned, sizes, lost):
    values = [level for level, size in sizes.items() for _ in range(size)]
    listed = tuple(level for level in "abc" if level in sizes)
    assert re.findall(r"withhold kind '(.)'", warned("kind", values, listed)) == lost
    rows, settings = rows_with({"kind": values}), {"decisions": "none", "factors": {"kind": listed}}
    sent = {("site", "m"): submission_of_rows(rows, **settings)}
    table = federation_of(sent, study_of(rows, **settings)).subgroups["m"]
    assert table.query("reason == 'withheld'")["level"].tolist() == lost
