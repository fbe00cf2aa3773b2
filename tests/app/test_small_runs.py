"""One small run of each step and of each cube's task. The tests marked `slow` go deeper."""

from types import SimpleNamespace

import pandas as pd
import pytest
import yaml

from segrely import app
from segrely.app.cubes import tasks
from segrely.prep.phantoms import write_phantoms
from tests.helpers import DEMO_ENSEMBLE, file_bytes

MODEL = DEMO_ENSEMBLE / "seed1"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("small")
    write_phantoms(raw := root / "raw", 2, seed=7, spacing_mm=4.0)
    (study := root / "study.yaml").write_text("conditions: [bias-0.8]")
    site = app.prepare(raw, out=root / "site", study=study, workers=1)
    predictions = app.predict(site / "data", models=MODEL, out=root / "predictions", workers=1)
    app.evaluate(predictions, labels=site / "labels", out=root / "results", workers=1)
    return SimpleNamespace(raw=raw, study=study, site=site, results=root / "results")


def test_study_gives_the_bytes_of_the_three_steps(run, tmp_path):
    app.study(run.raw, models=MODEL, out=tmp_path, study=run.study, workers=1)
    assert file_bytes(tmp_path) == file_bytes(run.results)
    cases = pd.read_csv(tmp_path / "local/cases.csv")
    assert len(cases) == 2 * 2 * 3
    assert cases.query("condition == 'clean' and region == 'WT'")["dice"].min() > 0.8


def test_the_five_tasks_of_the_cubes_give_the_bytes_of_the_three_steps(run, tmp_path):
    data, labels, predictions = (tmp_path / name for name in ("data", "labels", "predictions"))
    (defaults := tmp_path / "parameters.yaml").write_text("")
    tasks.prepare(
        data_path=run.raw,
        labels_path=run.raw,
        parameters_file=run.study,
        output_path=data,
        output_labels_path=labels,
        report_file=tmp_path / "report.yaml",
    )
    assert file_bytes(data) == file_bytes(run.site / "data")
    prepared = {"data_path": data, "labels_path": labels, "parameters_file": run.study}
    tasks.sanity_check(**prepared)
    tasks.statistics(**prepared, output_path=tmp_path / "statistics.yaml")
    assert yaml.safe_load((tmp_path / "statistics.yaml").read_text())["conditions"] == 2
    tasks.infer(
        data_path=data, parameters_file=defaults, additional_files=MODEL, output_path=predictions
    )
    tasks.evaluate(
        predictions=predictions,
        labels=labels,
        parameters_file=defaults,
        output_path=tmp_path / "sent.yaml",
        local_outputs_path=tmp_path / "local",
    )
    for own, other in (("sent.yaml", "submission.yaml"), ("local/cases.csv",) * 2):
        assert (tmp_path / own).read_bytes() == (run.results / other).read_bytes()
