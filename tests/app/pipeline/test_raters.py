"""Cohorts with several raters, through the commands."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from scipy import stats

from segrely import app
from tests import helpers
from tests.photos import draw_photo, save
from tests.raters import delta, redrawn, write_rated_photos

COUNTS = [3, 3, 4, *[2] * 8, 1]


def gaps(folder):
    return pd.read_csv(folder / "cases.csv").set_index("case")["rater_delta"].dropna().to_dict()


def expected(masks):
    return pytest.approx({name: delta(*own) for name, own in masks.items() if own[2:]}, abs=1e-12)


def card_in(report):
    page = BeautifulSoup(report.read_text(), "html.parser")
    assert page.find(id="raters")
    return " ".join(page.select_one(".finding:has([href='#raters'])").get_text().split())


def evaluate(root):
    return app.evaluate(root / "pred", labels=root / "raw", out=root / "res", workers=1)


@pytest.mark.slow
def test_from_masks_to_the_pooled_answer(tmp_path):
    masks = write_rated_photos(tmp_path, COUNTS)
    report = evaluate(tmp_path)
    assert gaps(report.parent) == expected(masks)
    scored = app.score(tmp_path / "raw", tmp_path / "pred", workers=1)["cases"]
    assert [row["rater_count"] for row in scored] == COUNTS
    assert {row["case"]: row["rater_delta"] for row in scored[:-1]} == expected(masks)
    values = list(gaps(report.parent).values())
    wald = [np.mean(values), *stats.norm.interval(0.95, np.mean(values), stats.sem(values))]
    pooled = app.pool([tmp_path / "res/submission.yaml"], out=tmp_path / "pooled")
    for page, slack in ((report, 1e-9), (pooled, 1e-4)):
        table = pd.read_csv(page.with_name("raters.csv")).query("metric == 'rater_delta'")
        assert set(table["region"]) == {"vessel", "all"}
        for row in table.itertuples():
            assert [row.mean, row.wald_low, row.wald_high] == pytest.approx(wald, abs=slack)
            assert (row.patients, row.further, row.as_close) == (11, "none_seen", True)
        assert "As close as a second rater? Yes In 11 patients" in card_in(page)


@pytest.mark.slow
def test_a_mask_that_is_added_changed_renamed_or_removed_leaves_nothing_stale(tmp_path):
    masks, raw = write_rated_photos(tmp_path, [2, 1]), tmp_path / "raw"
    local = evaluate(tmp_path).parent
    view = draw_photo(0)[2]
    for seed in (1, 2):
        masks["eye00"][3:] = [redrawn(masks["eye00"][1], seed) & view]
        save(raw / "labels3/eye00.png", masks["eye00"][3])
        assert gaps(evaluate(tmp_path).parent) == expected(masks)
    (raw / "labels3").rename(raw / "labels5")
    columns = pd.read_csv(evaluate(tmp_path).with_name("cases.csv")).columns
    assert ("dice_with_rater3" in columns, "dice_with_rater5" in columns) == (False, True)
    shutil.rmtree(raw / "labels5")
    shutil.copy(raw / "labels/eye00.png", raw / "labels2/eye00.png")
    assert "Not measured" in card_in(evaluate(tmp_path))
    assert not (local / "raters.csv").exists()
    shutil.rmtree(raw / "labels2")
    assert 'id="raters"' not in evaluate(tmp_path).read_text()
    assert "rater" not in (local / "cases.csv").read_text()


@pytest.mark.slow
def test_prepared_labels_keep_each_rater_and_what_they_left_out(tmp_path):
    raw, site, pred = (tmp_path / name for name in ("raw", "site", "pred"))
    model, *raters = (
        helpers.blobs(0, share=0.3) ^ helpers.blobs(n, share=0.05) for n in (1, 2, 3, 4)
    )
    scan = np.random.RandomState(0).uniform(10, 99, model.shape).astype(np.float32)
    helpers.save(raw / "imagesTr/c_0000.nii.gz", scan)
    for ending, mask in zip(("", "_seg2", "_seg3"), raters, strict=True):
        helpers.save(raw / f"labelsTr/c{ending}.nii.gz", mask.astype(np.uint8))
    labels = {"background": 0, "organ": 1, "ignore": 2}
    (raw / "dataset.json").write_text(json.dumps({"channel_names": {"0": "T2"}, "labels": labels}))
    for first in (0, 6):
        is_left_out = np.indices(model.shape)[0] < first
        helpers.save(raw / "labelsTr/c_seg3.nii.gz", np.uint8(np.where(is_left_out, 2, raters[2])))
        app.prepare(raw, out=site, study="clean", workers=1)
        (sample,) = site.glob("labels/cases/*")
        shutil.rmtree(pred, ignore_errors=True)
        helpers.save(pred / f"{sample.name}.nii.gz", model.astype(np.uint8))
        (row,) = app.score(site / "labels", pred, workers=1)["cases"]
        true = delta(*(mask & ~is_left_out for mask in (model, *raters)))
        assert row["rater_delta"] == pytest.approx(true)
    report = app.evaluate(pred, labels=site / "labels", out=tmp_path / "res", workers=1)
    assert gaps(report.parent) == {"c": pytest.approx(true)}
    assert "Unclear" in card_in(report)
    (raw / "labelsTr/c_seg3.nii.gz").unlink()
    app.prepare(raw, out=site, study="clean", workers=1)
    assert [path.name for path in site.glob("labels/cases/*/*-rater*")] == ["second-rater.nii.gz"]


@pytest.mark.slow
def test_a_region_that_the_reference_lacks_has_no_gap_and_keeps_its_count(tmp_path):
    raw, pred = tmp_path / "raw", tmp_path / "pred"
    model, first, second = (helpers.blobs(seed, share=0.4) for seed in range(3))
    other = helpers.blobs(9, share=0.2) & ~second
    helpers.save(pred / "c.nii.gz", np.uint8(model))
    helpers.save(raw / "c_seg.nii.gz", np.uint8(first))
    helpers.save(raw / "c_seg2.nii.gz", np.uint8(second + 2 * other))
    (raw / "c_seg.unlabelled.json").write_text('{"unlabelled": [2]}')
    (raw / "task.yaml").write_text("{channels: [CT], labels: {liver: 1, spleen: 2}}")
    scored = pd.DataFrame(app.score(raw, pred, workers=1)["cases"])
    for table in (pd.read_csv(evaluate(tmp_path).with_name("cases.csv")), scored):
        assert table["rater_count"].tolist() == [2, 2]
        true = [delta(model, first, second), np.nan]
        assert table["rater_delta"].tolist() == pytest.approx(true, nan_ok=True)
