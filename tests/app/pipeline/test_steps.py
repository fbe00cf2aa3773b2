"""The commands end to end, on phantoms with the bundled ensemble."""

import re
import shutil
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import ndimage
from sklearn.metrics import roc_auc_score

from segrely import app
from segrely.core.errors import InputError
from tests.helpers import (
    DEMO_ENSEMBLE,
    as_plain_maps,
    drawing_figures,
    file_bytes,
    load,
    map_values,
    reorient,
    rewrite,
    save,
)

pytestmark = pytest.mark.slow

CHANNELS = ("t1n", "t1c", "t2w", "t2f")


@pytest.fixture(scope="module")
def run(cohort, tmp_path_factory):
    """The three steps, with one case stored in another orientation and axis order."""
    root = tmp_path_factory.mktemp("run")
    raw = shutil.copytree(cohort, root / "raw")
    for path in (raw / "Phantom-00002").iterdir():
        reorient(path, "SRA")
    study = root / "study.yaml"
    study.write_text("min_cases: 5\nconditions: [noise-0.2, bias-0.8]")
    site = app.prepare(raw, out=root / "site", study=study)
    predictions = app.predict(site / "data", models=DEMO_ENSEMBLE, out=root / "predictions")
    with drawing_figures():
        app.evaluate(predictions, labels=site / "labels", out=root / "results")
    samples = pd.read_csv(site / "labels" / "samples.csv").set_index(["case", "condition"])
    return SimpleNamespace(
        raw=raw,
        study=study,
        site=site,
        predictions=predictions,
        results=root / "results",
        sample=lambda number, condition: samples["sample"][f"Phantom-{number:05d}", condition],
    )


def cases_of(results):
    table = pd.read_csv(results / "local" / "cases.csv")
    return table.set_index(["case", "condition", "predictor", "region"])


def test_study_gives_the_bytes_of_the_three_steps_whatever_the_workers_and_orientation(
    run, cohort, tmp_path
):
    with drawing_figures():
        app.study(cohort, models=[DEMO_ENSEMBLE], out=tmp_path, study=run.study, workers=1)
    assert file_bytes(tmp_path) == file_bytes(run.results)
    cases = cases_of(tmp_path)
    assert len(cases) == 5 * 3 * 2 * 3
    assert cases.index.is_monotonic_increasing


def test_a_reference_outside_the_brain_and_a_shrinking_brain_give_the_same_bytes_both_ways(
    cohort, tmp_path
):
    raw = shutil.copytree(cohort / "Phantom-00000", tmp_path / "raw")
    air = ~ndimage.binary_dilation(load(raw / "Phantom-00000-t1n.nii.gz") != 0, iterations=4)
    air.flat[np.flatnonzero(air)[:-60]] = False
    rewrite(raw / "Phantom-00000-seg.nii.gz", lambda labels: labels + np.uint8(2) * air)
    for channel in CHANNELS[:3]:
        rewrite(
            raw / f"Phantom-00000-{channel}.nii.gz",
            lambda scan: scan * (np.indices(scan.shape)[2] > 9),
        )
    (study := tmp_path / "study.yaml").write_text("conditions: [missing-t2f]")
    site = app.prepare(raw, out=tmp_path / "site", study=study)
    predictions = app.predict(site / "data", models=DEMO_ENSEMBLE, out=tmp_path / "predictions")
    app.evaluate(predictions, labels=site / "labels", out=tmp_path / "steps")
    app.study(raw, models=DEMO_ENSEMBLE, out=tmp_path / "study", study=study)
    assert file_bytes(tmp_path / "steps") == file_bytes(tmp_path / "study")


def test_prepare_gives_the_same_bytes_again_and_leaves_nothing_of_an_earlier_run(
    run, tmp_path, monkeypatch
):
    # Its bytes vary too rarely for a comparison of small files to notice.
    monkeypatch.delattr("isal.isal_zlib.compressobj")
    app.prepare(run.raw, out=tmp_path)
    assert len(list((tmp_path / "data").iterdir())) == 60
    app.prepare(run.raw, out=tmp_path, study=run.study, workers=1)
    assert file_bytes(tmp_path) == file_bytes(run.site)


def test_the_prepared_layout_suits_a_brats_container(run, cohort):
    files = file_bytes(run.site / "data")
    assert len(files) == 15 * 4
    for name in files:
        assert re.fullmatch(r"(BraTS-REL-\d{5}-\d{3})/\1-(t1n|t1c|t2w|t2f)\.nii\.gz", name)
    clean, noisy = run.sample(2, "clean"), run.sample(2, "noise-0.2")
    for channel in CHANNELS:
        original = nib.load(cohort / "Phantom-00002" / f"Phantom-00002-{channel}.nii.gz")
        prepared = nib.load(run.site / "data" / clean / f"{clean}-{channel}.nii.gz")
        np.testing.assert_array_equal(prepared.get_fdata(), original.get_fdata())
        np.testing.assert_array_equal(prepared.affine, original.affine)
        corrupted = nib.load(run.site / "data" / noisy / f"{noisy}-{channel}.nii.gz")
        assert corrupted.get_data_dtype() == np.int16
        np.testing.assert_array_equal(corrupted.get_fdata() != 0, original.get_fdata() != 0)


def test_scores_can_be_recomputed_from_the_files_with_other_tools(run):
    sample, maps = run.sample(1, "bias-0.8"), run.predictions / "maps" / "ensemble"
    row = cases_of(run.results).loc["Phantom-00001", "bias-0.8", "ensemble", "TC"]
    reference = np.isin(load(run.site / "labels" / f"{sample}-seg.nii.gz"), (1, 3))
    mask = np.isin(load(run.predictions / f"{sample}.nii.gz"), (1, 3))
    probability, deviation = (
        map_values(
            maps / f"{sample}-{kind}-TC-logodds.nii.gz", run.predictions / f"{sample}.nii.gz"
        )
        for kind in ("probability", "disagreement")
    )
    variance = deviation**2
    relevant = ndimage.binary_dilation(reference | (probability >= 0.5), iterations=2)
    wrong = ((probability >= 0.5) != reference)[relevant]
    uncertainty = np.minimum(probability, 1 - probability)[relevant].round(12)
    expected = {
        "dice": 2 * (mask & reference).sum() / (mask.sum() + reference.sum()),
        "uncertainty": uncertainty.mean(),
        "disagreement": variance[relevant].mean(),
        "auroc": roc_auc_score(wrong, uncertainty),
        "auroc_disagreement": roc_auc_score(wrong, variance[relevant]),
    }
    assert row[list(expected)].to_dict() == pytest.approx(expected, abs=1e-9)


def test_raw_cases_are_predicted_in_their_own_orientation_and_scored_as_clean(run, tmp_path):
    out = app.predict(run.raw, models=DEMO_ENSEMBLE, out=tmp_path / "predictions")
    scan = nib.load(run.raw / "Phantom-00002" / "Phantom-00002-t1c.nii.gz")
    for path in as_plain_maps(shutil.copytree(out, tmp_path / "placed")).rglob("Phantom-00002*.gz"):
        assert nib.load(path).shape == scan.shape
        np.testing.assert_array_equal(nib.load(path).affine, scan.affine)
    app.evaluate(out, labels=run.raw, out=tmp_path / "results")
    expected = cases_of(run.results).xs("clean", level="condition", drop_level=False)
    pd.testing.assert_frame_equal(cases_of(tmp_path / "results"), expected, check_exact=True)


def test_masks_alone_are_scored_as_single_and_a_missing_one_is_penalised(run, tmp_path):
    masks = shutil.copytree(
        run.predictions, tmp_path / "masks", ignore=shutil.ignore_patterns("maps")
    )
    (masks / f"{run.sample(3, 'clean')}.nii.gz").unlink()
    for path in masks.iterdir():
        rewrite(path, lambda labels: np.where(labels == 3, 4, labels).astype(np.float32))
    with pytest.raises(InputError, match=r"(?s)stray label 4.*--pred-scheme"):
        app.evaluate(masks, labels=run.site, out=tmp_path)
    report = app.evaluate(masks, labels=run.site, out=tmp_path, pred_scheme="brats2021")

    cases, with_maps = cases_of(tmp_path), cases_of(run.results)
    assert cases["ece"].isna().all()
    assert cases["dice"]["Phantom-00000"].tolist() == (
        with_maps["dice"]["Phantom-00000", :, "ensemble"].tolist()
    )
    missing = cases.loc["Phantom-00003", "clean", "single"]
    assert missing[["status", "dice", "hd95"]].to_numpy().tolist() == [["missing", 0, 374]] * 3
    results = yaml.safe_load((tmp_path / "local/results.yaml").read_text())
    assert results["cohort"]["missing_predictions"] == 1
    assert results["scores"]["single"]["clean"]["WT"]["ece"]["reason"] == "no_probabilities"
    assert "1 prediction missing" in report.read_text("utf-8")


def test_results_name_no_case_sample_or_path(run):
    text = (run.results / "local/results.yaml").read_text()
    assert not re.search("Phantom|BraTS|/", text)
    scores = yaml.safe_load(text)["scores"]["ensemble"]["bias-0.8"]["ET"]["hd95"]
    expected = cases_of(run.results)["hd95"][:, "bias-0.8", "ensemble", "ET"]
    assert (scores["n"], scores["mean"]) == (5, pytest.approx(expected.mean()))


def test_predictions_of_another_preparation_are_refused(run, tmp_path):
    (tmp_path / "study.yaml").write_text(run.study.read_text() + "\nseed: 1")
    with pytest.raises(InputError, match="prepared for another study"):
        app.evaluate(run.predictions, labels=run.site, out=tmp_path, study=tmp_path / "study.yaml")
    other = app.prepare(run.raw, out=tmp_path / "site", study=tmp_path / "study.yaml")
    with pytest.raises(InputError, match="no mask in it is named after a sample"):
        app.evaluate(run.predictions, labels=other, out=tmp_path / "results")
    with pytest.raises(InputError, match="predictions of other samples"):
        app.predict(other / "data", models=DEMO_ENSEMBLE, out=run.predictions)
    raw = shutil.copytree(run.raw, tmp_path / "raw")
    rewrite(raw / "Phantom-00000" / "Phantom-00000-t1n.nii.gz", lambda scan: scan * 2)
    other = app.prepare(raw, out=tmp_path / "site", study=run.study)
    with pytest.raises(InputError, match="made for another cohort"):
        app.evaluate(run.predictions, labels=other / "labels", out=tmp_path)
    folder = shutil.copytree(run.predictions, tmp_path / "predictions")
    manifest = folder / "maps/manifest.json"
    manifest.write_text(manifest.read_text().replace('"checksum": ', '"checksum": 1', 1))
    with pytest.raises(InputError, match="predicted from other scans"):
        app.evaluate(folder, labels=run.site, out=tmp_path)


def test_the_ensembles_mask_is_not_scored_with_the_single_models_maps(run, tmp_path):
    folder = shutil.copytree(run.predictions, tmp_path / "predictions")
    shutil.rmtree(folder / "maps" / "ensemble")
    with pytest.raises(InputError, match="the manifest lists it"):
        app.evaluate(folder, labels=run.site, out=tmp_path / "results")


def test_half_prepared_labels_are_not_taken_for_clean_references(run, tmp_path):
    lost = shutil.ignore_patterns("samples.csv", "preparation.json")
    labels = shutil.copytree(run.site / "labels", tmp_path / "labels", ignore=lost)
    with pytest.raises(InputError, match="incomplete"):
        app.evaluate(run.predictions, labels=labels, out=tmp_path / "results")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda p: (p * 20 - 10).astype(np.float32), "outside 0 to 1"),
        (lambda p: np.full(p.shape, np.nan, np.float32), "NaN"),
        (lambda p: (p * 255).astype(np.uint8), "8 bits"),
        (lambda p: p.T.astype(np.float32), "grid"),
    ],
)
def test_a_faulty_map_is_named(run, tmp_path, change, cause):
    predictions = as_plain_maps(shutil.copytree(run.predictions, tmp_path / "predictions"))
    path = predictions / "maps" / "single" / f"{run.sample(0, 'clean')}-probability-ET.nii.gz"
    save(path, change(load(path)), nib.load(path).affine)
    with pytest.raises(InputError, match=f"{path.name}: .*{cause}"):
        app.evaluate(predictions, labels=run.site, out=tmp_path / "results")


def test_one_member_on_one_case_gives_a_report_and_withholds_the_results(cohort, tmp_path):
    report = app.study(
        cohort / "Phantom-00003", models=DEMO_ENSEMBLE / "seed2", out=tmp_path, study="quick"
    )
    assert set(cases_of(tmp_path).index.unique("predictor")) == {"single"}
    assert "too few to tell" in report.read_text("utf-8")
    assert not re.search(r"mean: \d", (tmp_path / "local/results.yaml").read_text())


def test_the_demo_is_good_enough_small_and_says_that_it_is_synthetic(cli, tmp_path):
    code, out, err = cli("demo", "--out", tmp_path, "--study", "clean")
    assert (code, out.strip()) == (0, str(tmp_path / "local" / "report.html"))
    assert "12/12 samples" in err
    assert "The data are synthetic" in (tmp_path / "local" / "report.html").read_text("utf-8")
    results = yaml.safe_load((tmp_path / "local/results.yaml").read_text())
    scores = results["scores"]
    assert results["cohort"]["seen_in_training"] == 0
    assert (
        min(scores[name]["clean"]["WT"]["dice"]["mean"] for name in ("single", "ensemble")) >= 0.85
    )
    assert sum(map(len, file_bytes(DEMO_ENSEMBLE).values())) <= 5_000_000


@pytest.mark.real_cases
def test_a_real_ras_case_gives_the_same_rows_both_ways(test_data, tmp_path):
    raw = test_data / "data/cases/brats2023-ssa/BraTS-SSA-00002-000"
    model, study = test_data / "models/tiny/seed1", tmp_path / "study.yaml"
    study.write_text("conditions: [gamma-0.8]")
    site = app.prepare(raw, out=tmp_path / "site", study=study)
    predictions = app.predict(site / "data", models=model, out=tmp_path / "predictions")
    app.evaluate(predictions, labels=site / "labels", out=tmp_path / "steps")
    app.study(raw, models=model, out=tmp_path / "study", study=study)
    assert file_bytes(tmp_path / "steps") == file_bytes(tmp_path / "study")
