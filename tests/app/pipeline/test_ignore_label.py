"""References that are only partly annotated, against nnU-Net's own evaluation."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import ndimage
from sklearn.metrics import roc_auc_score

from segrely import app
from segrely.core.errors import InputError
from tests.helpers import blobs, load, reorient, save

LABELS = {"background": 0, "organ": 1, "tumour": 2, "ignore": 3}
BRATS_LABELS = {"background": 0, "edema": 1, "necrosis": 2, "enhancing": 3, "ignore": 4}
BRATS_REGIONS = {"WT": (1, 2, 3), "TC": (2, 3), "ET": (3,)}
SHAPE = (18, 15, 12)


def write(root, channels, labels, count):
    """The first case is whole. The others have every third slice, or lack a blob."""
    top = labels["ignore"] - 1
    for number in range(count):
        true = sum(blobs(9 * number + n, SHAPE, 0.3) for n in range(top)).astype(np.uint8)
        mask = np.roll(true, 1, axis=0)
        ignored = np.indices(SHAPE)[2] % 3 > 0 if number % 2 else blobs(number + 50, SHAPE, 0.3)
        noise = np.random.default_rng(number).uniform(0.02, 0.45, SHAPE)
        for place in range(len(channels)):
            scan = (100 + 50 * true + 40 * np.roll(noise, place, 0)).astype(np.float32)
            save(root / f"raw/imagesTr/c{number}_{place:04d}.nii.gz", scan)
        save(root / f"raw/labelsTr/c{number}.nii.gz", np.where(ignored * number, top + 1, true))
        save(root / f"pred/c{number}.nii.gz", mask)
        for name, value in list(labels.items())[1:-1] if top == 2 else ():
            path = root / f"pred/maps/single/c{number}-probability-{name}.nii.gz"
            save(path, np.where(mask == value, 1 - noise, noise).astype(np.float32))
    dataset = {"channel_names": dict(enumerate(channels)), "labels": labels}
    for folder in ("raw", "pred"):
        (root / folder / "dataset.json").write_text(json.dumps(dataset))
    return SimpleNamespace(root=root, raw=root / "raw", pred=root / "pred")


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return write(tmp_path_factory.mktemp("ignore"), ["T2"], LABELS, 3)


def by_nnunet(cohort, case, region, ignore):
    from nnunetv2.evaluation.evaluate_predictions import compute_metrics
    from nnunetv2.imageio.nibabel_reader_writer import NibabelIO

    paths = (str(folder / f"{case}.nii.gz") for folder in (cohort.raw / "labelsTr", cohort.pred))
    return compute_metrics(*paths, NibabelIO(), [region], ignore)["metrics"][region]


def assert_as_nnunet(rows, cohort, regions, ignore):
    for row in rows:
        theirs = by_nnunet(cohort, row["case"], regions[row["region"]], ignore)
        assert row["dice"] == pytest.approx(theirs["Dice"], abs=1e-12)
        assert row["predicted_volume_mm3"] == theirs["n_pred"]
        assert row["reference_volume_mm3"] == theirs["n_ref"]
        assert np.isnan([row["hd95"], row["nsd_1"]]).tolist() == [row["case"] != "c0"] * 2


def test_score_counts_as_nnunet_does(cohort):
    rows = app.score(cohort.raw / "labelsTr", cohort.pred, workers=1)["cases"]
    assert len(rows) == 6
    assert_as_nnunet(rows, cohort, LABELS, 3)
    pair = app.score(cohort.raw / "labelsTr/c1.nii.gz", cohort.pred / "c1.nii.gz")
    assert_as_nnunet([pair["tumour"] | {"case": "c1", "region": "tumour"}], cohort, LABELS, 3)


def test_so_it_does_for_brats(tmp_path):
    cohort = write(tmp_path, ["T1", "T1ce", "T2", "FLAIR"], BRATS_LABELS, 2)
    rows = app.score(cohort.raw / "labelsTr", cohort.pred, population="gli", workers=1)["cases"]
    assert_as_nnunet(rows, cohort, BRATS_REGIONS, 4)
    assert np.isnan([row["lesion_dice"] for row in rows]).tolist() == [False] * 3 + [True] * 3


def test_the_sites_own_ignore_label_holds_under_a_task_without_one(cohort, tmp_path):
    (task := tmp_path / "task.yaml").write_text("channels: [T2]\nlabels: {organ: 1, tumour: 2}")
    rows = app.score(cohort.raw / "labelsTr", cohort.pred, task=task, workers=1)["cases"]
    assert_as_nnunet(rows, cohort, LABELS, 3)


def test_a_prediction_may_not_hold_it_nor_a_reference_nothing_else(cohort, tmp_path):
    reference = cohort.raw / "labelsTr/c1.nii.gz"
    with pytest.raises(InputError, match="ignore label 3, and must be a whole mask"):
        app.score(reference, save(tmp_path / "c1.nii.gz", load(reference)))
    empty = save(tmp_path / "c2.nii.gz", np.full(SHAPE, 3, np.uint8))
    with pytest.raises(InputError, match="every voxel has the ignore label"):
        app.score(empty, cohort.pred / "c2.nii.gz", task=cohort.raw / "dataset.json")


def test_evaluate_leaves_the_voxels_out_of_every_score(cohort, tmp_path):
    report = app.evaluate(cohort.pred, labels=cohort.raw / "labelsTr", out=tmp_path, workers=1)
    cases = pd.read_csv(report.with_name("cases.csv"))
    assert_as_nnunet(cases.to_dict("records"), cohort, LABELS, 3)
    for row in cases.itertuples():
        labels = load(cohort.raw / f"labelsTr/{row.case}.nii.gz")
        p = load(cohort.pred / f"maps/single/{row.case}-probability-{row.region}.nii.gz")
        true, known, uncertainty = labels == LABELS[row.region], labels != 3, np.minimum(p, 1 - p)
        relevant = ndimage.binary_dilation(true | (p >= 0.5) & known, iterations=2) & known
        assert (row.ignored_voxels, row.relevant_voxels) == ((~known).sum(), relevant.sum())
        assert row.brier == pytest.approx(np.mean((p - true)[relevant] ** 2), abs=1e-4)
        wrong = (p >= 0.5) != true
        assert row.auroc == pytest.approx(
            roc_auc_score(wrong[relevant], uncertainty[relevant]), abs=2e-3
        )
        near = ndimage.binary_dilation((p >= 0.5) & known, iterations=2) & known
        assert row.uncertainty_near_prediction == pytest.approx(uncertainty[near].mean(), abs=1e-4)
    assert "2 cases only partly annotated" in report.read_text()
    sent = yaml.safe_load((tmp_path / "submission.yaml").read_text())
    assert sent["cohort"]["partly_annotated_cases"] == 2
    with pytest.raises(InputError, match=r"partly annotated cases \(2\)"):
        app.calibrate(tmp_path, out=tmp_path / "calibration", alpha=0.25)
    with pytest.raises(InputError, match="partly annotated cases"):
        app.flag(cohort.pred, calibration=tmp_path)


def test_prepared_labels_keep_it_in_any_orientation(tmp_path):
    cohort = write(tmp_path, ["T2"], LABELS, 2)
    expected = app.score(cohort.raw / "labelsTr", cohort.pred, workers=1)["cases"]
    for path in cohort.raw.rglob("*.nii.gz"):
        reorient(path, "PIR")
    app.prepare(cohort.raw, out=tmp_path / "site", study="clean", workers=1)
    samples = pd.read_csv(tmp_path / "site/labels/samples.csv").sort_values("case")
    for row in samples.itertuples():
        save(tmp_path / f"masks/{row.sample}.nii.gz", load(cohort.pred / f"{row.case}.nii.gz"))
    rows = app.score(tmp_path / "site/labels", tmp_path / "masks", workers=1)["cases"]
    assert sorted(row["dice"] for row in rows) == sorted(row["dice"] for row in expected)


@pytest.mark.slow
def test_train_and_a_full_study_of_partial_references_alone(tmp_path):
    cohort = write(tmp_path, ["T2"], LABELS, 13)
    for path in cohort.raw.glob("*/c0*"):
        path.unlink()
    model = app.train(
        cohort.raw, out=tmp_path / "model", recipe="tiny", seeds=2, epochs=1, steps_per_epoch=4
    )
    assert json.loads(next(model.rglob("dataset.json")).read_text())["labels"] == LABELS
    assert load(next(model.glob("local/nnUNet_raw/*/labelsTr/*"))).max() == 3
    study = tmp_path / "study.yaml"
    study.write_text("conditions: [noise-0.2]\ndecisions: full\ncalibration_curves: true")
    options = {"models": model, "study": study, "allow_training_cases": True}
    report = app.study(cohort.raw, out=tmp_path / "res", **options)
    cases = pd.read_csv(report.with_name("cases.csv"))
    assert (cases["hd95"].notna().any(), cases["ece"].notna().all()) == (False, True)
    pooled = app.pool(
        [tmp_path / "res/submission.yaml"], out=tmp_path / "pooled", allow_training_cases=True
    )
    assert "only partly annotated" in pooled.read_text()
