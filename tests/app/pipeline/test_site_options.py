"""`--labels` and `--skip-bad` from the command line to the results, with awkward names."""

import csv
import os
import shutil

import numpy as np
import yaml

from tests.helpers import DEMO_ENSEMBLE
from tests.tiny import write_case

NAME, GROUP = "=1+<img src=x> $\\frac$", "@SUM(<script>)"


def test_skipped_cases_are_counted_and_names_stay_text(tmp_path, cli):
    raw, truth, out = tmp_path / "raw", tmp_path / "truth", tmp_path / "out"
    truth.mkdir()
    write_case(raw, "bad-{}.nii", 1, t2f=np.zeros((2, 2, 2)))
    write_case(raw, f"{NAME}-{{}}.nii")
    for path in raw.glob("*-seg.nii"):
        shutil.move(path, truth)
    (raw / "cohort.csv").write_text(f"case,group\n{NAME},{GROUP}\nbad,")
    options = (raw, "--labels", truth, "--study", "clean")
    assert cli("check", *options)[0] == 2
    assert "Bad cases to be skipped: 1" in cli("check", *options, "--skip-bad")[1]
    code, _, err = cli("study", *options, "--skip-bad", "--model", DEMO_ENSEMBLE, "--out", out)
    assert (code, "Case bad is skipped" in err) == (0, True)
    assert yaml.safe_load((out / "local/results.yaml").read_text())["cohort"]["skipped_cases"] == 1
    with (out / "local/cases.csv").open() as file:
        names = {(row["case"], row["group"]) for row in csv.DictReader(file)}
    assert names == {(f"'{NAME}", f"'{GROUP}")}
    report = (out / "local/report.html").read_text("utf-8")
    assert "&lt;img src=x&gt;" in report
    assert "<img src=x>" not in report
    assert "(<script>)" not in report


def test_evaluate_does_not_read_through_a_mask_of_a_terabyte(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("segrely.app.pipeline.publish.render_report", lambda *_: {})
    paths = write_case(tmp_path / "raw", "P-{}.nii.gz")
    (tmp_path / "masks").mkdir()
    shutil.copy(paths["seg"], tmp_path / "masks/P.nii.gz")
    os.truncate(tmp_path / "masks/P.nii.gz", 2**40)
    options = ("--labels", tmp_path / "raw", "--out", tmp_path / "out")
    assert "too many for the grid" in cli("evaluate", tmp_path / "masks", *options)[2]
    (tmp_path / "masks/P.nii.gz").unlink()
