"""The further columns of `cohort.csv`, from the raw folder to every table that has cases."""

import csv
import shutil

import pytest

from segrely import app
from segrely.app.cubes import tasks
from segrely.app.federation.local_results import read_local
from segrely.app.pipeline.predict import predict_folder
from segrely.core.task.brats import BRATS
from segrely.prep.intake.cohort import RawCase
from tests.helpers import DEMO_ENSEMBLE, file_bytes
from tests.tiny import CountingModel, write_cohort

COLUMN, LEVEL = "=ward<img src=x>", "@SUM(<script>) $\\frac$"
COHORT = f"case;Sex;Status;dice;{COLUMN}\nP0;F;alive;-1.5;{LEVEL}\nP1;m;;2;b\nP2;w;alive;2;b\n"
EDITED = "case,sex,maker\nP0,m,GE\nP1,m,GE\nP2,f,Canon\n"
STUDY = "preset: clean\ndecisions: none\nfactors: {sex: [f, m]}"


@pytest.fixture
def raw(tmp_path):
    (write_cohort(tmp_path / "raw") / "cohort.csv").write_text(COHORT)
    (tmp_path / "study.yaml").write_text(STUDY)
    return tmp_path / "raw"


def rows_of(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def further_cells(path):
    """Of the first row, those after segrely's own."""
    cells = list(rows_of(path)[0].items())
    return dict(cells[[name for name, _ in cells].index("format_version") + 1 :])


AS_WRITTEN = {
    f"'{COLUMN}": f"'{LEVEL}",
    "cohort_dice": "-1.5",
    "sex": "F",
    "cohort_status": "alive",
}


def test_check_names_the_values_that_match_no_level(raw, cli):
    code, out, _ = cli("check", raw, "--study", raw.parent / "study.yaml")
    assert code == 0
    assert "values of sex match no level of the study (f, m): 'w'" in " ".join(out.split())


@pytest.mark.slow
def test_a_study_keeps_the_columns_as_text_and_follows_an_edit_without_predicting(
    raw, tmp_path, monkeypatch
):
    def study(out):
        app.study(raw, models=DEMO_ENSEMBLE, out=out, study=tmp_path / "study.yaml", workers=1)
        return out / "local"

    local = study(tmp_path / "res")
    assert further_cells(local / "cases.csv") == AS_WRITTEN
    assert read_local(local.parent).cases.loc[0, ["factor dice", f"factor {COLUMN}"]].tolist() == [
        "-1.5",
        LEVEL,
    ]
    assert rows_of(local / "subgroups.csv")[2]["level"] == "w"
    assert f"'{LEVEL}" in {row["level"] for row in rows_of(local / "subgroups.csv")}
    page = (local / "report.html").read_text("utf-8")
    assert "ward&lt;img src=x&gt;" in page
    assert "<img src=x>" not in page

    (raw / "cohort.csv").write_text(EDITED)
    (tmp_path / "study.yaml").write_text(STUDY.replace("}", ", maker: [GE]}"))
    fresh = study(tmp_path / "fresh")
    monkeypatch.delattr(RawCase, "load")
    assert file_bytes(study(tmp_path / "res")) == file_bytes(fresh)
    (raw / "cohort.csv").unlink()
    (tmp_path / "study.yaml").write_text(STUDY.partition("factors")[0])
    assert not (study(tmp_path / "res") / "subgroups.csv").exists()


def test_the_steps_carry_the_columns_past_the_model_and_follow_an_edit(raw, tmp_path, monkeypatch):
    site, model = tmp_path / "site", CountingModel()
    monkeypatch.setattr("segrely.app.pipeline.publish.render_report", lambda *_: {})

    def steps():
        app.prepare(raw, out=site, study=tmp_path / "study.yaml", workers=1)
        predict_folder(site / "data", tmp_path / "pred", model, workers=1, task=BRATS)
        app.evaluate(tmp_path / "pred", labels=site / "labels", out=tmp_path / "res", workers=1)
        return further_cells(tmp_path / "res/local/cases.csv"), file_bytes(site / "data")

    cells, data = steps()
    assert cells == AS_WRITTEN
    (raw / "cohort.csv").write_text(EDITED)
    monkeypatch.delattr(RawCase, "load")
    assert steps() == ({"maker": "GE", "sex": "m"}, data)
    assert len(model.asked) == 3
    assert {row["factor"] for row in rows_of(tmp_path / "res/local/subgroups.csv")} == {
        "sex",
        "maker",
    }


@pytest.mark.slow
def test_the_cubes_carry_the_columns_and_send_only_the_listed_ones(raw, tmp_path):
    (tmp_path / "study.yaml").write_text(f"{STUDY}\nmin_cases: 1")
    site = {"labels_path": tmp_path / "labels", "parameters_file": tmp_path / "study.yaml"}
    sent = [tmp_path / f"{name}.yaml" for name in ("report", "statistics", "results")]
    tasks.prepare(
        data_path=raw,
        labels_path=raw,
        parameters_file=site["parameters_file"],
        output_path=tmp_path / "data",
        output_labels_path=site["labels_path"],
        report_file=sent[0],
    )
    tasks.statistics(data_path=tmp_path / "data", **site, output_path=sent[1])
    predict_folder(tmp_path / "data", tmp_path / "pred", CountingModel(), workers=1, task=BRATS)
    tasks.evaluate(
        predictions=tmp_path / "pred",
        labels=site["labels_path"],
        parameters_file=site["parameters_file"],
        output_path=sent[2],
        local_outputs_path=tmp_path / "local",
    )
    assert further_cells(tmp_path / "local/cases.csv") == AS_WRITTEN
    assert "sex:f" in sent[2].read_text()
    assert not any(word in path.read_text() for path in sent for word in ("alive", "ward", "SUM"))


def test_score_writes_the_columns_too(raw, tmp_path):
    (tmp_path / "masks").mkdir()
    for path in raw.glob("*/*-seg.nii.gz"):
        shutil.copy(path, tmp_path / "masks")
    found = app.score(raw, tmp_path / "masks", out=tmp_path / "scores.csv", workers=1)
    assert further_cells(tmp_path / "scores.csv") == AS_WRITTEN
    assert (found["cases"][0]["dice"], found["cases"][0]["cohort_dice"]) == (1, "-1.5")
