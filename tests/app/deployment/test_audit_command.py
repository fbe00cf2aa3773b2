"""`audit` from end to end. scripts/check-clinical runs these."""

import json
import shutil
import zlib

import numpy as np
import pandas as pd
import pytest

from segrely import app
from segrely.core.task.descriptions import task_of
from segrely.prep.phantoms import write_phantoms, write_task_phantoms
from segrely.schemas.tables import read_table
from tests.app.conversion.hospital import dice
from tests.helpers import DEMO_ENSEMBLE, file_bytes, load, rewrite

pytestmark = pytest.mark.clinical

MODEL = {"models": DEMO_ENSEMBLE, "workers": 1}


def without_references(folder):
    for path in folder.rglob("*seg.nii.gz"):
        path.unlink()
    return folder


def test_stability_is_that_of_the_masks_of_prepared_samples(cli, raw, tmp_path):
    for name in ("Phantom-00002", "Phantom-00003", "Phantom-00004"):
        shutil.rmtree(raw / name)
    site = app.prepare(raw, out=tmp_path / "site", study="quick")
    masks = app.predict(site / "data", out=tmp_path / "masks", **MODEL)
    samples = pd.read_csv(site / "labels" / "samples.csv").set_index(["case", "condition"])[
        "sample"
    ]
    command = ("audit", without_references(raw), "--model", DEMO_ENSEMBLE, "--study", "quick")
    code, out, err = cli(*command, "--out", tmp_path / "out", "--workers", 2)
    assert (code, out.strip()) == (0, str(tmp_path / "out" / "report.html"))
    assert "Accuracy was not measured" in err
    found = pd.read_csv(tmp_path / "out" / "stability.csv").query("region == 'WT'")
    assert (len(found), found["stability"].min() < 1) == (6, True)
    for row in found.itertuples():
        pair = (
            load(masks / f"{samples[row.case, c]}.nii.gz") > 0 for c in ("clean", row.condition)
        )
        assert row.stability == pytest.approx(dice(*pair))

    verdict = json.loads((tmp_path / "out" / "verdict.json").read_text())
    assert (verdict["unstable"], verdict["stability_test"], "warning sign" in err) == (
        None,
        None,
        False,
    )
    assert pd.read_csv(tmp_path / "out" / "cases.csv")["unstable"].isna().all()
    assert set(pd.read_csv(tmp_path / "out" / "to_label.csv")["purpose"]) == {"measure"}

    (tmp_path / "out" / "predictions" / "maps" / "timings.json").unlink()
    before = file_bytes(tmp_path / "out")
    code, _, err = cli(*command, "--out", tmp_path / "out")
    assert (code, "Keeping 2 of 2 cases" in err, "Corrupting" in err) == (0, True, False)
    assert before.items() <= file_bytes(tmp_path / "out").items()


def test_a_calibration_gives_flags_ranges_and_an_alarm_for_noisy_scans(tmp_path):
    write_phantoms(tmp_path / "labelled", 10, seed=1, spacing_mm=4.0)
    (study := tmp_path / "study.yaml").write_text("conditions: [blur-1.0]\nfailed_below: 0.05\n")
    app.study(tmp_path / "labelled", out=tmp_path / "results", study=study, **MODEL)
    app.calibrate(tmp_path / "results", out=tmp_path / "cal")
    options = {"calibration": tmp_path / "cal", "study": study, **MODEL}

    def audited(raw, out):
        page = app.audit(raw, out=tmp_path / out, sample=9, **options).read_text()
        return json.loads((tmp_path / out / "verdict.json").read_text())["site_test"], page

    test, page = audited(tmp_path / "labelled", "same")
    assert (test["differs"], test["patients"], test["calibration_patients"]) == (False, 0, 10)
    assert "10 cases of patients in the calibration" in page
    assert "the true volume lies within the range" in page
    flags = app.flag(tmp_path / "same" / "predictions", calibration=tmp_path / "results")["cases"]
    cases = pd.read_csv(tmp_path / "same" / "cases.csv", converters={"signal": float})
    assert {(r.case, r.signal, r.flagged) for r in cases.itertuples()} == {
        (row["case"], row["value"], row["flagged"]) for row in flags
    }
    assert set(cases["purpose"].dropna()) == {"review"}
    keys = ["case", "condition", "region"]
    of_study, of_audit = (
        pd.read_csv(tmp_path / folder / "stability.csv", dtype=str).set_index(keys)["stability"]
        for folder in ("results/local", "same")
    )
    assert (len(of_study), of_study.equals(of_audit[of_study.index])) == (30, True)
    # The limit is the least stable of these very patients.
    verdict = json.loads((tmp_path / "same" / "verdict.json").read_text())
    assert verdict["unstable_below"] == pytest.approx(cases["mean_stability"].min())
    assert (verdict["unstable"], verdict["stability_test"]) == (0, None)
    assert len(pd.read_csv(tmp_path / "same" / "calibrated" / "ranges.csv")) == 30
    # Finished cases are kept, with their signals.
    before = (tmp_path / "same" / "cases.csv").read_bytes()
    assert audited(tmp_path / "labelled", "same") == (test, page)
    assert (tmp_path / "same" / "cases.csv").read_bytes() == before

    for path in (tmp_path / "labelled").rglob("*-t*.nii.gz"):
        random = np.random.RandomState(zlib.crc32(path.name.encode()))
        rewrite(path, lambda scan, r=random: scan * r.uniform(0.1, 1.9, scan.shape))
    test, page = audited(tmp_path / "labelled", "noisy")
    assert (test["differs"], "The guarantees have expired" in page) == (True, True)

    with pytest.raises(app.InputError, match="not made as the calibration was"):
        app.audit(tmp_path / "labelled", out=tmp_path / "noisy", mirroring=True, **options)
    assert (tmp_path / "noisy" / "report.html").read_text() == page


def test_another_task_keeps_its_names_as_text_and_training_cases_apart(tmp_path):
    task = task_of({"channels": ["CT"], "labels": {"=1+1 <b>": 1, "liver": 2}}, "test")
    write_task_phantoms(tmp_path / "raw", task, 3, seed=1)
    model = app.train(
        tmp_path / "raw", out=tmp_path / "model", recipe="tiny", epochs=1, steps_per_epoch=2
    )
    assert "None has a reference" in app.check(without_references(tmp_path / "raw"))
    page = app.audit(
        tmp_path / "raw", models=model, out=tmp_path / "out", study="quick"
    ).read_text()
    assert ("=1+1 &lt;b&gt;" in page, "=1+1 <b>" in page) == (True, False)
    assert "'=1+1 <b>" in (tmp_path / "out" / "stability.csv").read_text()
    cases = read_table(tmp_path / "out" / "cases.csv", ["case"])
    found = sorted((row["seen_in_training"], row["purpose"] == "measure") for row in cases)
    assert found == [("False", True), ("True", False), ("True", False)]
