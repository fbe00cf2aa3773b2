import pytest

from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.schemas.cohort.site_files import read_cohort, read_site
from segrely.schemas.documents import parse_yaml
from segrely.schemas.tables import read_table, write_table


def test_text_stays_text_and_comes_back(tmp_path):
    names = ["=1+1", "-2", "@x", "'quoted", 'a,"b"', "é", "007", "NA"]
    write_table(tmp_path / "a.csv", ["case", "x"], [{"case": n, "x": -0.1 - 0.2} for n in names])
    assert (tmp_path / "a.csv").read_text().splitlines()[1] == "'=1+1,-0.30000000000000004"
    assert [row["case"] for row in read_table(tmp_path / "a.csv", ["case"])] == names


@pytest.mark.parametrize(
    "text",
    [
        "case,patient,population\nA,P1,met\nB,P1,\n",
        "\ufeffOur cohort;;\r\n\r\nCase; Patient ;Population\r\nA;P1;MET\r\n;;\r\nB;P1\r\n",
        "patient\tcase\tpopulation\nP1\tB\tgli\nP1\tA\tmet",
    ],
)
def test_cohort_csv_as_spreadsheets_save_it(tmp_path, text):
    (tmp_path / "cohort.csv").write_text(text, "utf-8")
    infos = read_cohort([tmp_path], ["A", "B", "C"], BRATS)
    assert [(i.patient, i.population) for i in infos] == [
        ("P1", "met"),
        ("P1", "gli"),
        ("C", "gli"),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name\nA", "no line names"),
        ("case,patient\nA,1\nA,2", "two rows"),
        ("case,patient\nA,Doe, J", "more cells"),
        ("case,population\nA,adult", "unknown population"),
    ],
)
def test_a_faulty_cohort_csv_is_explained(tmp_path, text, cause):
    (tmp_path / "cohort.csv").write_text(text)
    with pytest.raises(InputError, match=f"cohort.csv: .*{cause}"):
        read_cohort([tmp_path], ["A"], BRATS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("case,patient\nA,#N/A", "one patient"), ("case,group,Group", "two columns")],
)
def test_cells_that_would_be_misread_are_refused(tmp_path, text, cause):
    (tmp_path / "cohort.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_cohort([tmp_path], ["A"], BRATS)


def test_a_site_file_is_read_in_any_spelling_and_never_overlooked(tmp_path):
    (tmp_path / "cases").mkdir()
    (tmp_path / "cases" / "Site.yml").write_text("min_cases: 010")
    assert read_site(tmp_path / "cases", task=BRATS).min_cases == 10
    with pytest.raises(InputError, match="only at the top"):
        read_site(tmp_path, task=BRATS)


def test_the_population_comes_from_the_name_unless_a_row_gives_it(tmp_path):
    (tmp_path / "cohort.csv").write_text("case,population\nBraTS-MET-00002-000,gli")
    names = [f"BraTS-{kind}-00001-000" for kind in ("MET", "MEN", "PED", "SSA", "GLI")]
    infos = read_cohort([tmp_path], [*names, "BraTS-MET-00002-000", "brats-mentor"], BRATS)
    assert [info.population for info in infos] == ["met", "men", "ped", "ssa", "gli", "gli", "gli"]


def test_cohort_csv_finds_cases_as_a_spreadsheet_respells_them(tmp_path):
    text = 'sep=;\n"Case ID";"Patient_ID"\n7;a\nZOE\u0308;b\n'
    (tmp_path / "Cohort.CSV").write_text(text, "utf-16")
    infos = read_cohort([tmp_path], ["007", "Zo\u00eb"], BRATS)
    assert [(info.case, info.patient) for info in infos] == [("007", "a"), ("Zo\u00eb", "b")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("case,patinet\nA,1", "Did you mean 'patient' for 'patinet'"),
        ("cases,patient\nA,1", "Did you mean 'case' for 'cases'"),
        ('case,patient\nA,"1\nB,1', "a quote is never closed"),
        ("case;patient\nA;1,23E+11", "a spreadsheet has shortened"),
        ("case,patient\nA.nii.gz,1", "none of its rows names a case"),
        ("case,patient\nA,1\n,2", "the row '2' names no case"),
        ("PK\x03\x04", "workbook"),
    ],
)
def test_a_cohort_csv_that_would_lose_its_patients_is_refused(tmp_path, text, words):
    (tmp_path / "cohort.csv").write_text(text)
    with pytest.raises(InputError, match=words):
        read_cohort([tmp_path], ["A", "B"], BRATS)


def test_site_yaml_as_an_editor_saves_it(tmp_path):
    text = '\ufeffScheme:\u00a0\u201cMSD\u201d\r\n\r\nMin Cases: "7"\r\nSKIP_BAD: TRUE\r\n'
    text += "patterns:\r\n\tseg: drawn"
    (tmp_path / "site.yaml.txt").write_text(text, "utf-8")
    site = read_site(tmp_path, task=BRATS)
    assert (site.scheme.name, site.min_cases, site.skip_bad) == ("msd", 7, True)


def test_a_table_that_a_spreadsheet_saved_again_opens_and_a_lacking_column_is_named(tmp_path):
    (table := tmp_path / "a.csv").write_text("case;fold\nA;1\n")
    assert read_table(table, ["case"]) == [{"case": "A", "fold": "1"}]
    with pytest.raises(InputError, match=r"no line names the columns dice\."):
        read_table(table, ["case", "dice", "fold"])


def test_only_the_yaml_that_people_write_is_repaired(tmp_path):
    document = tmp_path / "a.yaml"
    document.write_text("name: \u201ca\u201d", "utf-8")
    assert parse_yaml(document, 100, is_user_written=True) == {"name": "a"}
    assert parse_yaml(document, 100) == {"name": "\u201ca\u201d"}
