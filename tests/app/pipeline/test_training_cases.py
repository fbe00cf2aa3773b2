"""A stock nnU-Net's training cases, by what nnU-Net's own code leaves in its results folder."""

import json
import shutil

import pandas as pd
import pytest
import yaml
from nnunetv2.evaluation.evaluate_predictions import compute_metrics, save_summary_json
from nnunetv2.imageio.nibabel_reader_writer import NibabelIO
from nnunetv2.utilities.json_export import recursive_fix_for_json_export

from segrely import app
from segrely.app.cubes import tasks
from segrely.app.pipeline.options import ModelOptions
from segrely.app.pipeline.training_cases import (
    ALLOWED,
    HELD_OUT,
    OUT_OF_FOLD,
    members_of,
    plan_batches,
)
from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.schemas.parameters import RunOptions
from tests.helpers import DEMO_ENSEMBLE, open_cohort
from tests.tiny import write_case

RESULTS = "nnUNet_results/Dataset001_Own/nnUNetTrainer__DemoPlans__3d_fullres"
LABELS, REGIONS = [1, 2, 3], [(1, 2, 3), (1, 3), 3]


def cohort_of(root, **numbers):
    for name, number in numbers.items():
        write_case(root, f"{name}/{name}-{{}}.nii.gz", number)
    return root


def stock_model(root, raw, folds, count=None, *, masks=True, summary=LABELS):
    """`folds` gives the cases that each fold validated on."""
    results = root / RESULTS
    for seed, (fold, names) in enumerate(folds.items(), start=1):
        own = next(DEMO_ENSEMBLE.glob(f"seed{seed}/*"))
        shutil.copytree(own / "fold_all", results / f"fold_{fold}")
        shutil.copy(own / "plans.json", results)
        dataset = json.loads((own / "dataset.json").read_text())
        dataset["numTraining"] = count or sum(map(len, folds.values()))
        (results / "dataset.json").write_text(json.dumps(dataset))
        (validation := results / f"fold_{fold}/validation").mkdir()
        rows = []
        for name in names:
            mask = shutil.copy(raw / f"{name}/{name}-seg.nii.gz", validation / f"{name}.nii.gz")
            rows.append(compute_metrics(str(mask), str(mask), NibabelIO(), summary or LABELS))
            recursive_fix_for_json_export(rows[-1])
            if not masks:
                mask.unlink()
        if summary:
            save_summary_json({"metric_per_case": rows, "mean": {}}, validation / "summary.json")
    return results


@pytest.fixture
def trained_on(tmp_path):
    return cohort_of(tmp_path / "trained-on", A=0, B=1, C=2, D=4)


def planned(raw, model, choice=None, allow=()):
    options = ModelOptions((model,), RunOptions(allow=allow), task=BRATS)
    return plan_batches(open_cohort(raw), options, members_of(options, choice), choice, 1)


def statuses(raw, model, choice=ALLOWED, **options):
    batches = planned(raw, model, choice, **options)
    return {c.info.case: b.seen_in_training[c.info.case] for b in batches for c in b.cases}


@pytest.mark.parametrize("left", [{}, {"masks": False}, {"summary": None}])
@pytest.mark.parametrize("folds", [{0: "AB", 1: "CD"}, {"all": "ABCD"}])
def test_masks_or_the_summary_name_them_in_a_folder_and_a_zip(tmp_path, trained_on, folds, left):
    model = stock_model(tmp_path, trained_on, folds, **left)
    archive = tmp_path / "model.zip"
    shutil.make_archive(tmp_path / "model", "zip", tmp_path / "nnUNet_results")
    raw = cohort_of(tmp_path / "raw", A=5, New=6)
    for given in (model, archive):
        assert statuses(raw, given) == {"A": True, "New": False}
        assert statuses(raw, given, HELD_OUT) == {"New": False}
        with pytest.raises(InputError, match=r"(?s)trained on 1 of the 2.*unrelated-names"):
            planned(raw, given)
        assert statuses(raw, given, None, allow=("unrelated-names",)) == {"A": False, "New": False}


@pytest.mark.parametrize("summary", [LABELS, REGIONS])
def test_a_renamed_case_is_known_by_the_sizes_of_its_labels(tmp_path, trained_on, summary):
    model = stock_model(tmp_path, trained_on, {0: "AB", 1: "CD"}, summary=summary)
    raw = cohort_of(tmp_path / "raw", Renamed=1, New=6)
    assert statuses(raw, model, allow=("unrelated-names",)) == {"Renamed": True, "New": False}


def test_other_visits_count_by_their_suffix_and_by_cohort_csv(tmp_path):
    first = cohort_of(tmp_path / "first", **{"BraTS-GLI-00001-000": 0, "B": 1})
    model = stock_model(tmp_path, first, {"all": ["BraTS-GLI-00001-000", "B"]})
    raw = cohort_of(tmp_path / "raw", **{"BraTS-GLI-00001-001": 2, "B": 1, "Later": 4, "New": 6})
    (raw / "cohort.csv").write_text("case,patient\nBraTS-GLI-00001-001,x\nB,y\nLater,y\nNew,z\n")
    assert statuses(raw, model, HELD_OUT) == {"New": False}


def test_a_lone_fold_is_judged_by_its_siblings_or_the_splits_file(tmp_path, trained_on):
    model = stock_model(tmp_path, trained_on, {0: "AB", 1: "CD"})
    known = {"A": False, "B": False, "C": True, "D": True}
    assert statuses(trained_on, model / "fold_0") == known
    shutil.rmtree(model / "fold_1")
    assert statuses(trained_on, model) == {"A": False, "B": False, "C": None, "D": None}
    assert statuses(trained_on, model, HELD_OUT) == {"A": False, "B": False}
    assert statuses(cohort_of(tmp_path / "raw", New=6), model, None) == {"New": None}
    with pytest.raises(InputError, match="probably trained on the others"):
        planned(trained_on, model)
    splits = tmp_path / "nnUNet_preprocessed/Dataset001_Own/splits_final.json"
    splits.parent.mkdir(parents=True)
    splits.write_text(json.dumps([{"train": ["A", "D"], "val": ["B", "C"]}]))
    assert statuses(trained_on, model)["D"] is None
    splits.write_text(json.dumps([{"train": ["C", "D"], "val": ["A", "B"]}]))
    assert statuses(trained_on, model) == known


def test_cross_validation_leaves_out_patients_that_straddle_folds(tmp_path, trained_on):
    model = stock_model(tmp_path, trained_on, {0: "AB", 1: "CD"})
    (trained_on / "cohort.csv").write_text("case,patient\nA,a\nB,both\nC,both\nD,d\n")
    batches = planned(trained_on, model, OUT_OF_FOLD)
    found = {b.model.name.name: [case.info.case for case in b.cases] for b in batches}
    assert found == {"fold_0": ["A"], "fold_1": ["D"]}


def said(results):
    cases = pd.read_csv(results / "local/cases.csv", dtype=str)
    sent = yaml.safe_load((results / "submission.yaml").read_text())["cohort"]["seen_in_training"]
    return dict(zip(cases["case"], cases["seen_in_training"], strict=True)), sent


@pytest.mark.slow
def test_the_three_steps_and_the_metrics_cube_know_what_study_knows(tmp_path, trained_on):
    model = stock_model(tmp_path, trained_on, {"all": "AB"}, summary=None)
    raw = cohort_of(tmp_path / "raw", A=0, Later=5, New=6)
    (raw / "cohort.csv").write_text("case,patient\nA,a\nLater,a\nNew,n\n")
    site = app.prepare(raw, out=tmp_path / "site", study="clean")
    masks, out = app.predict(site / "data", models=model, out=tmp_path / "pred"), tmp_path / "res"
    assert '"A"' not in (masks / "maps/manifest.json").read_text()
    with pytest.raises(InputError, match="trained on 2 of the 3"):
        app.evaluate(masks, labels=site, out=out)
    with pytest.raises(InputError, match="trained on 2 of the 3"):
        app.score(site / "labels", masks)
    seen = json.loads((masks / "maps/manifest.json").read_text())["seen_in_training"][0]
    with pytest.raises(InputError, match="trained on 1 of the 1"):
        app.score(site / f"labels/{seen}-seg.nii.gz", masks / f"{seen}.nii.gz")
    with pytest.raises(InputError, match="cannot mark"):
        app.predict(raw, models=model, out=tmp_path / "bare", masks_only=True)
    app.evaluate(masks, labels=site, out=out, allow_training_cases=True)
    assert said(out) == ({"A": "True", "Later": "True", "New": "False"}, 2)
    with pytest.raises(InputError, match="trained on some of its cases"):
        app.calibrate(out, out=tmp_path / "calibration")
    app.evaluate(masks, labels=site, out=tmp_path / "held", held_out=True)
    assert said(tmp_path / "held") == ({"New": "False"}, 0)

    (parameters := tmp_path / "parameters.yaml").write_text("output: submission")
    tasks.evaluate(
        predictions=masks,
        labels=site / "labels",
        parameters_file=parameters,
        output_path=tmp_path / "sent.yaml",
        local_outputs_path=tmp_path / "outputs",
    )
    assert yaml.safe_load((tmp_path / "sent.yaml").read_text())["cohort"]["seen_in_training"] == 2

    alone = shutil.copytree(site / "data", tmp_path / "elsewhere/data")
    app.predict(alone, models=model, out=masks)
    app.evaluate(masks, labels=site, out=tmp_path / "blind")
    assert said(tmp_path / "blind") == (dict.fromkeys(["A", "Later", "New"], "unknown"), "unknown")


@pytest.mark.slow
def test_where_nothing_tells_the_site_and_the_pool_say_unknown(cohort, tmp_path):
    out = tmp_path / "res"
    report = app.study(cohort, models=DEMO_ENSEMBLE / "seed1", out=out, study="clean", min_cases=1)
    by_case, sent = said(out)
    assert ({*by_case.values()}, sent) == ({"unknown"}, "unknown")
    pooled = app.pool(out / "submission.yaml", out=tmp_path / "pooled")
    for page in (report, pooled):
        assert "Seen in training: unknown" in page.read_text()
    models = yaml.safe_load(pooled.with_name("pooled.yaml").read_text())["models"]
    assert models["model"]["cohort"]["seen_in_training"] == "unknown"
