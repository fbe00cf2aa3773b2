"""Every command on a CT task whose names are awkward text."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import surface_distance
import yaml
from scipy import special

from segrely import app
from segrely.app import adapter
from segrely.app.cubes import tasks
from segrely.core.errors import InputError
from segrely.core.image.formats import read_grid
from segrely.core.task.descriptions import task_of
from segrely.prep.phantoms import write_task_phantoms
from segrely.schemas.tables import read_table
from segrely.schemas.tasks import task_hash
from tests.helpers import drawing_figures, load, reorient, save

pytestmark = pytest.mark.slow

LABELS = {"=1+1, <b>$\\x$": 1, "../肝 NA": 2}
REGIONS = {**{name: [value] for name, value in LABELS.items()}, "all": [1, 2]}
TASK = task_of({"channels": ["CT"], "labels": LABELS, "regions": REGIONS, "lesions": True}, "test")
STUDY = "conditions: [noise-0.2]\nmin_cases: 2\n"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two members train for a moment, and the three cubes run them."""
    root = tmp_path_factory.mktemp("task")
    for name, seed in (("training", 1), ("raw", 2)):
        write_task_phantoms(root / name, TASK, 3, seed=seed)
    for path in root.glob("raw/*1/*"):
        reorient(path, "PIR")
    for path in sorted(root.glob("training/*/*"), reverse=True):
        path.rename(root / "training" / path.name.replace("Phantom", "Other"))
    model = app.train(
        root / "training", out=root / "model", recipe="tiny", seeds=2, epochs=1, steps_per_epoch=6
    )
    (root / "study.yaml").write_text(f"{STUDY}task: '{task_hash(TASK)}'")
    (root / "empty.yaml").touch()
    site = {
        "data_path": root / "data",
        "labels_path": root / "labels",
        "parameters_file": root / "study.yaml",
    }
    tasks.prepare(
        **site | {"data_path": root / "raw", "labels_path": root / "raw"},
        output_path=root / "data",
        output_labels_path=root / "labels",
        report_file=root / "report.yaml",
    )
    tasks.sanity_check(**site)
    tasks.infer(
        data_path=root / "data",
        parameters_file=root / "empty.yaml",
        additional_files=model,
        output_path=root / "predictions",
    )
    with drawing_figures():
        tasks.evaluate(
            predictions=root / "predictions",
            labels=root / "labels",
            parameters_file=root / "study.yaml",
            output_path=root / "sent.yaml",
            local_outputs_path=root / "cubes",
        )
    return SimpleNamespace(root=root, raw=root / "raw", model=model)


def scores_in(folder):
    return pd.read_csv(folder / "cases.csv").select_dtypes("number")


def test_the_study_equals_the_cubes(run, tmp_path):
    assert {read_grid(path).axis_codes for path in run.root.glob("data/*/*")} == {"LPS", "PIR"}
    plans = json.loads((run.model / "local/plans.json").read_text())
    assert plans["configurations"]["3d_fullres"]["normalization_schemes"] == ["CTNormalization"]
    report = app.study(run.raw, models=run.model, out=tmp_path, study=run.root / "study.yaml")
    pd.testing.assert_frame_equal(
        scores_in(report.parent), scores_in(run.root / "cubes"), atol=1e-6
    )
    assert scores_in(report.parent)["ece"].notna().all()


def test_names_stay_text(run):
    rows = read_table(run.root / "cubes/cases.csv", ["region"])
    assert {row["region"] for row in rows} == set(TASK.regions)
    assert ",=1+1" not in (run.root / "cubes/cases.csv").read_text().replace('"', "")
    page = (run.root / "cubes/report.html").read_text()
    assert ("&lt;b&gt;$" in page, "<b>$" in page) == (True, False)
    maps = {path.name.split("-")[-2] for path in run.root.glob("predictions/maps/single/*odds*")}
    assert maps == {"1_1_b_x", "NA", "all_region"}


def test_check_preview_flag_compare_and_pool(run, tmp_path):
    root = run.root
    assert (checked := app.check(run.raw)).startswith("No problem in 3 cases")
    assert "CPU time" not in checked
    assert app.check(root / "predictions", data=root / "data").startswith("No problem in 6 masks")
    with drawing_figures():
        assert app.preview(run.raw, out=tmp_path, study="quick").stat().st_size
    options = {"calibration": root / "cubes", "false_alarms": 0.4, "good_dice": 0}
    assert len(app.flag(root / "predictions", **options)["cases"]) == 6
    one = tmp_path / "one"
    app.study(run.raw, models=run.model / "seeds/seed_2", out=one, study=root / "study.yaml")
    app.compare([root / "cubes", one], out=tmp_path / "compared")
    assert list(app.gap(root / "cubes", one, allow_unmatched=True)["regions"]) == [
        *TASK.regions,
        "mean",
    ]
    sent = [root / "sent.yaml", one / "submission.yaml"]
    app.pool(sent, out=tmp_path / "pooled", allow_unmatched=True)
    pooled = yaml.safe_load((tmp_path / "pooled/pooled.yaml").read_text())["scores"]["single"][
        "clean"
    ]
    assert [pooled[region]["dice"]["n"] for region in TASK.regions] == [6] * 3

    other = (one / "submission.yaml").read_text().replace("CT=ct", "CT2=ct")
    (tmp_path / "other.yaml").write_text(other)
    with pytest.raises(InputError, match=r"(?s)another task.*CT2=ct.*CT=ct"):
        app.pool([root / "sent.yaml", tmp_path / "other.yaml"], out=tmp_path / "mixed")


def test_a_site_without_the_benchmarks_task_is_told(run, tmp_path):
    raw = shutil.copytree(run.raw, tmp_path / "raw")
    (raw / "task.yaml").unlink()
    with pytest.raises(InputError, match=r"Put the benchmark's task\.yaml"):
        app.prepare(raw, out=tmp_path / "site", study=run.root / "study.yaml")
    # Where nothing else tells the task, `predict` takes the model's.
    assert len(list(app.predict(raw, models=run.model, out=tmp_path / "p").glob("*.gz"))) == 3


def test_score_is_plain_and_agrees_with_surface_distance(tmp_path, cli):
    reference, prediction = np.zeros((2, 20, 20, 20), np.uint8)
    reference[2:9, 2:9, 2:9], prediction[3:9, 2:11, 2:9], reference[12:15, 12:15, 12:15] = 1, 1, 2
    affine = np.diag([-1.0, -2.0, 3.0, 1.0])
    paths = [
        save(tmp_path / f"{name}/a.nii.gz", mask, affine)
        for name, mask in (("labelsTr", reference), ("p", prediction))
    ]
    (tmp_path / "dataset.json").write_text(
        json.dumps(
            {"modality": {"0": "CT"}, "labels": {"0": "background", "1": "a", "2": "b", "3": "c"}}
        )
    )
    scores = json.loads(cli("score", *paths, "--json")[1])
    distances = surface_distance.compute_surface_distances(
        reference == 1, prediction == 1, (1, 2, 3)
    )
    expected = {
        "dice": surface_distance.compute_dice_coefficient(reference == 1, prediction == 1),
        "hd95": surface_distance.compute_robust_hausdorff(distances, 95),
        "nsd_1": surface_distance.compute_surface_dice_at_tolerance(distances, 1),
    }
    assert {name: scores["a"][name] for name in expected} == pytest.approx(expected)
    assert (scores["b"]["hd95"], scores["c"]["dice"]) == (pytest.approx(20 * 14**0.5), None)
    assert "lesion_dice" not in scores["a"]
    (tmp_path / "mine.yaml").write_text("channels: [CT]\nlabels: {x: 1, y: 2}\npenalty_mm: 3")
    summary = app.score(*(path.parent for path in paths), task=tmp_path / "mine.yaml")["summary"]
    assert (expected["hd95"] > 3, [summary[r]["hd95"]["mean"] for r in "xy"]) == (True, [3, 3])


def test_many_labels_through_the_adapter_with_a_swap_that_is_noticed(tmp_path, caplog):
    task = task_of({"channels": ["CT"], "labels": {f"organ {n}": n for n in range(1, 14)}}, "test")
    raw = tmp_path / "raw"
    write_task_phantoms(raw, task, 2, seed=0)
    scan, reference = (
        load(raw / f"Phantom-00000/Phantom-00000_{end}.nii.gz") for end in ("0000", "seg")
    )
    levels = np.array([0, *(scan[reference == label].mean() for label in task.labels)])[
        [0, 2, 1, *range(3, 14)]
    ]

    def member(scans, _):
        return special.softmax(-np.abs(scans - levels[:, None, None, None]) / 9, axis=0).astype(
            np.float32
        )

    predictions = adapter.predict(raw, members=[member], out=tmp_path / "predictions")
    options = {"labels": raw, "out": tmp_path / "results", "min_cases": 1}
    with pytest.raises(app.InputError, match="do not fit the references"):
        app.evaluate(predictions, **options)
    report = app.evaluate(predictions, allow="unfit-labels", **options)
    dice = pd.read_csv(report.with_name("cases.csv")).groupby("region")["dice"].mean()
    assert (dice[["organ 1", "organ 2"]].max(), dice.drop(["organ 1", "organ 2"]).min()) == (0, 1)
    assert "'organ 1' as 'organ 2'" in caplog.text
    assert "Every region on clean scans" in report.read_text()
    pooled = app.pool(tmp_path / "results/submission.yaml", out=tmp_path / "pooled")
    assert "organ 13" in pooled.read_text()
