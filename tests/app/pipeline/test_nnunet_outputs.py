"""What nnU-Net writes beside its files, and values that do not mean what BraTS's do."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml

from segrely import app
from segrely.app import adapter
from segrely.core.errors import InputError
from segrely.metrics.scores.reliability import reliability
from tests.helpers import file_bytes, reorient, save
from tests.tiny import AFFINE, CountingModel, arrays, write_case, write_cohort

CASE = "BraTS-GLI-00001-000"
TRUE = arrays()["seg"]
NAMED = {"labels": {"background": 0, "edema": 1, "non-enhancing": 2, "enhancing": 3}}
REGIONS = {"background": 0, "whole": [1, 2, 3], "core": [1, 3], "enhancing": 3}
# Its references have the core as 1, and it paints the core as 2.
PAINTED = {"labels": REGIONS, "regions_class_order": [1, 2, 3]}


def write(folder, values, dataset=None, name=CASE):
    save(folder / f"{name}.nii.gz", np.array([0, *values], np.uint8)[TRUE], AFFINE)
    if dataset:
        (folder / "dataset.json").write_text(json.dumps(dataset))
    return folder


def evaluated(predictions, labels, column="dice", **options):
    out = predictions.with_name("results")
    app.evaluate(predictions, labels=labels, out=out, workers=1, **options)
    return pd.read_csv(out / "local/cases.csv").set_index("region")[column].to_dict()


def scored(*folders, **options):
    return {r: s["dice"]["mean"] for r, s in app.score(*folders, **options)["summary"].items()}


@pytest.mark.parametrize("references", ["labelsTr", "gt_segmentations", "."])
@pytest.mark.parametrize("dataset", [NAMED, PAINTED])
def test_dataset_json_is_followed_unless_an_option_says_otherwise(tmp_path, references, dataset):
    truth = write(tmp_path / "data" / references, (2, 1, 3))
    (tmp_path / "data/dataset.json").write_text(json.dumps(NAMED))
    masks = write(tmp_path / "pred", (2, 1, 3), dataset)
    assert scored(truth, masks) == {"WT": 1, "TC": 1, "ET": 1}
    assert app.score(truth / f"{CASE}.nii.gz", masks / f"{CASE}.nii.gz")["TC"]["dice"] == 1
    for option in ("scheme", "pred_scheme"):
        assert scored(truth, masks, allow="unfit-labels", **{option: "brats2023"})["TC"] < 0.6
    (masks / "dataset.json").unlink()
    with pytest.raises(InputError, match=r"ambiguous.*dataset\.json"):
        scored(truth, masks)


def test_the_ignore_label_is_no_cavity(tmp_path):
    dataset = {"labels": NAMED["labels"] | {"ignore": 4}}
    truth = write(tmp_path / "truth", (4, 1, 3), dataset, "BraTS-GLI-02001-100")
    with pytest.raises(InputError, match="the ignore label"):
        scored(truth, truth)


@pytest.mark.parametrize("kind", ["classes", "regions", "reoriented"])
def test_saved_probabilities_are_scored(tmp_path, kind):
    logits = 4 * np.eye(4)[np.array([0, 2, 1, 3])[TRUE]]
    classes = np.exp(logits + np.random.RandomState(0).normal(0, 0.7, logits.shape))
    classes = (classes / classes.sum(axis=-1, keepdims=True)).astype(np.float32)
    core = classes[..., 2] + classes[..., 3]
    heads = classes
    if kind == "regions":
        heads = np.stack([1 - classes[..., 0], core, classes[..., 3]], axis=-1)
    masks = write(tmp_path / "pred", (2, 1, 3), PAINTED if kind == "regions" else NAMED)
    if kind == "reoriented":
        (masks / "plans.json").write_text('{"image_reader_writer": "NibabelIOWithReorient"}')
        reorient(masks / f"{CASE}.nii.gz", "SPL")
        heads = heads[::-1, ::-1]
    np.savez_compressed(masks / f"{CASE}.npz", probabilities=heads.T)
    (masks / f"{CASE}.pkl").write_text("never opened")
    truth = write(tmp_path / "truth", (1, 2, 3))
    expected = reliability(np.isin(TRUE, (1, 3)), core).scores["ece"]
    assert evaluated(masks, truth, "ece")["TC"] == pytest.approx(expected, abs=1e-4)
    assert "probability" in app.check(masks)

    for wrong, cause in (
        (heads.T[:, :, ::-1], "flipped"),
        (heads.T[:, 1:], "shape"),
        (heads.T.astype(object), "object"),
    ):
        np.savez(masks / f"{CASE}.npz", probabilities=wrong)
        with pytest.raises(InputError, match=cause):
            evaluated(masks, truth)


def test_a_cavity_is_in_no_region_for_a_post_treatment_cohort(tmp_path):
    with_cavity = TRUE.copy()
    with_cavity[10, 12, 9] = 4
    assert TRUE[10, 12, 9] == 0
    write_case(tmp_path / "raw", "P0-{}.nii.gz", seg=with_cavity)
    site = app.prepare(tmp_path / "raw", out=tmp_path / "site", study="clean", scheme="brats2024")
    (sample,) = (path.name for path in (site / "data").iterdir())
    save(tmp_path / f"pred/{sample}.nii.gz", with_cavity, AFFINE)
    assert evaluated(tmp_path / "pred", site) == {"WT": 1, "TC": 1, "ET": 1}
    with pytest.raises(InputError, match="--pred-scheme brats2021"):
        evaluated(write(tmp_path / "other/pred", (1, 2, 4), name=sample), site)


def test_binary_masks_are_named(tmp_path, caplog):
    full, binary = write(tmp_path / "full", (1, 2, 3)), write(tmp_path / "binary", (1, 1, 1))
    for pair in ((full, binary), (binary, full), (binary, binary), (full, full)):
        caplog.clear()
        scored(*pair, allow="unfit-labels")
        assert ("binary mask" in caplog.text) == (binary in pair)


def test_qu_maps_from_zero_to_one_score_as_those_to_100(tmp_path):
    truth = save(tmp_path / f"{CASE}-seg.nii.gz", TRUE)
    save(tmp_path / f"{CASE}_brainmask.nii.gz", np.ones_like(TRUE))
    mask, found = save(tmp_path / "a.nii.gz", np.roll(TRUE, 1, 0)), []
    percents = np.random.RandomState(0).randint(0, 101, TRUE.shape)
    for scale in (1, 100):
        for name in ("whole", "core", "enhance"):
            save(tmp_path / f"a_unc_{name}.nii.gz", (percents / scale).astype(np.float32))
        found.append(app.score(truth, mask)["WT"]["qu_score"])
    assert found[0] == found[1]


def test_what_leaves_a_site_tells_each_strength_and_the_doubtful_cases(tmp_path):
    raw = write_cohort(tmp_path / "raw")
    write_case(raw, "P0/P0-{}.nii.gz", t1n=arrays()["t2f"], t2f=arrays()["t1n"])
    site = app.prepare(raw, out=tmp_path / "site", study="quick", min_cases=1)
    adapter.predict(site / "data", members=[CountingModel._member(0.7)], out=tmp_path / "pred")
    page = app.evaluate(tmp_path / "pred", labels=site, out=tmp_path / "res").read_text()
    assert "1 case with a warning about the files" in page
    app.pool(tmp_path / "res/submission.yaml", out=tmp_path / "pooled")
    pooled = yaml.safe_load((tmp_path / "pooled/pooled.yaml").read_text())
    sent = pooled["models"]["model"]["strength"]["bias-0.8"]["change"]["mean"]
    samples = pd.read_csv(site / "labels/samples.csv").query("condition == 'bias-0.8'")
    assert sent == pytest.approx(samples["change"].mean(), rel=1e-3)
    assert "warned of some cases" in pooled["cautions"][0]


@pytest.mark.parametrize(("level", "calls"), [(0.7, 1 + 2), (0.6, 1 + 4)])
def test_an_adapter_resumes_if_it_repeats_its_output(tmp_path, level, calls):
    raw, asked = write_cohort(tmp_path / "raw", 4), []

    def run(out, level, most=99):
        def member(scans, spacing):
            asked.append(level)
            if len(asked) > most:
                raise KeyboardInterrupt
            return CountingModel._member(level)(scans, spacing)

        asked.clear()
        return adapter.predict(raw, members=[member], out=tmp_path / out, workers=1)

    with pytest.raises(KeyboardInterrupt):
        run("resumed", 0.7, most=2)
    resumed = run("resumed", level)
    assert len(asked) == calls
    masks = [
        {k: v for k, v in file_bytes(f).items() if "/" not in k}
        for f in (resumed, run("whole", level))
    ]
    assert masks[0] == masks[1]
