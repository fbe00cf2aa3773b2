"""`pool`, `compare`, `gap` and `flag` as users run them, and what leaves a site."""

import json
import re
import shutil
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import yaml
from bs4 import BeautifulSoup
from matplotlib.image import imread
from scipy import stats

from segrely import app
from segrely.app.cubes import tasks
from segrely.app.pipeline.predict import predict_folder
from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.schemas.results import medperf
from segrely.schemas.results.sections import RESULT_SECTIONS
from tests import tiny
from tests.helpers import (
    as_plain_maps,
    assert_pooled_exactly,
    drawing_figures,
    file_bytes,
    rewrite,
    sections_of,
)

MARKER = "Zebedee"


def read(path):
    return yaml.load(path.read_text(), yaml.CSafeLoader)


def write_marked_cohort(raw, numbers):
    rows = ["case,patient,group,fold"]
    for number in numbers:
        name = f"{MARKER}{number}"
        for path in tiny.write_case(
            raw, f"{MARKER}-folder{number}/{name}-{{}}.nii.gz", number
        ).values():
            image = nib.load(path, mmap=False)
            image.header["descrip"] = image.header["db_name"] = MARKER
            nib.save(nib.Nifti1Image(np.asarray(image.dataobj), image.affine, image.header), path)
        rows.append(
            f"{name},{MARKER}-patient{number},{'Siemens' if number % 2 else MARKER},{MARKER}"
        )
    (raw / "cohort.csv").write_text("\n".join(rows))
    return raw


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two models at the sites a and b, and the first at a site that has the cases of both."""
    root = tmp_path_factory.mktemp(MARKER)
    study = root / "study.yaml"
    study.write_text("conditions: [blur-1.0]\ngroups: [Siemens]\nmin_cases: 1\nfailed_below: 0.01")
    for site, numbers in {"a": range(3), "b": range(3, 7), "both": range(7)}.items():
        prepared = app.prepare(
            write_marked_cohort(root / "raw" / site, numbers), out=root / site, study=study
        )
        for model, level in {"high": 0.75, "low": 0.6}.items():
            if (site, model) != ("both", "low"):
                predictions = root / site / f"{MARKER}-{model}"
                predict_folder(
                    prepared / "data", predictions, tiny.CountingModel(level), task=BRATS
                )
                (predictions / "maps" / MARKER).mkdir()
                (predictions / f"{MARKER}.txt").write_text(MARKER)
                app.evaluate(predictions, labels=prepared / "labels", out=root / site / model)
    return SimpleNamespace(root=root, study=study)


def cases_of(results):
    return pd.read_csv(results / "local/cases.csv").query(
        "predictor == 'ensemble' and condition == 'clean'"
    )


def test_two_sites_pool_to_the_results_of_one(run, tmp_path):
    with drawing_figures():
        report = app.pool(
            [run.root / site / "high/local/results.yaml" for site in "ab"], out=tmp_path
        )
    pictures = sorted(tmp_path.glob("figures/*.png"))
    assert "".join(path.name[1] for path in pictures) == "abcdefgi"
    assert all(imread(path).std() > 0.02 for path in pictures)
    pooled, whole = read(tmp_path / "pooled.yaml"), read(run.root / "both/high/local/results.yaml")
    assert (pooled["sites"], pooled["scores"]) == (["a", "b"], pooled["models"]["model"]["scores"])
    assert assert_pooled_exactly(pooled["models"]["model"], whole) > 2000
    curves = dict(RESULT_SECTIONS["deferral"].cells(pooled["models"]["model"]["deferral"]))
    for place, cell in RESULT_SECTIONS["deferral"].cells(whole["deferral"]):
        if "case" in place:
            assert curves[place]["capture"] == pytest.approx(cell["capture"], abs=1e-6)
    assert "random-effects" in report.read_text()


def test_nothing_that_leaves_holds_a_marker(run, tmp_path):
    site, statistics = run.root / "both", tmp_path / "statistics.yaml"
    tasks.statistics(
        data_path=site / "data",
        labels_path=site / "labels",
        parameters_file=run.study,
        output_path=statistics,
    )
    app.compare([run.root / "a/high", run.root / "a/low"], out=tmp_path, names=[MARKER, "other"])
    for path in (
        statistics,
        site / "high/local/results.yaml",
        site / "high/submission.yaml",
        tmp_path / "comparison.yaml",
        site / "high/local/privacy.html",
    ):
        assert MARKER.lower() not in path.read_text().lower()
    assert MARKER in (site / "high/local/report.html").read_text()
    page = (site / "high/local/privacy.html").read_text()
    assert "scores_by_group:" not in page
    assert list(read(site / "high/local/results.yaml")["scores_by_group"]) == ["siemens"]
    for text in (
        (site / "high/submission.yaml").read_text(),
        "not differential privacy",
        "bin may count one patient",
    ):
        assert text in BeautifulSoup(page, "html.parser").get_text()


def test_the_cube_scores_a_model_that_stopped_halfway(run, tmp_path):
    predictions = shutil.copytree(run.root / "a" / f"{MARKER}-high", tmp_path / "predictions")
    (predictions / "maps/.unfinished").touch()
    min(predictions.glob("*.nii.gz")).unlink()
    outputs = {"output_path": tmp_path / "results.yaml", "local_outputs_path": tmp_path / "local"}
    tasks.evaluate(
        predictions=predictions, labels=run.root / "a/labels", parameters_file=run.study, **outputs
    )
    assert read(tmp_path / "results.yaml")["cohort"]["missing_predictions"] == 1
    (nothing := tmp_path / "nothing").mkdir()
    tasks.evaluate(
        predictions=nothing, labels=run.root / "a/labels", parameters_file=run.study, **outputs
    )
    sent = sections_of(read(tmp_path / "results.yaml"))
    assert sent["scores"]["single"]["clean"]["WT"]["dice"]["mean"] == 0


def test_medperfs_json_gives_the_newest_finalized_record_of_each_site_and_model(
    run, tmp_path, monkeypatch
):
    def record(number, dataset, results, finalized=True):
        when = f"2026-03-{number:02d} 10:00:00" if finalized else None
        return {
            "id": number,
            "dataset": dataset,
            "model": 7,
            "results": results,
            "finalized": finalized,
            "finalized_at": when,
        }

    a, b, stale = (
        read(run.root / name / "local/results.yaml") for name in ("a/high", "b/high", "a/low")
    )
    records = [
        record(3, 1, a),
        record(1, 1, stale),
        record(4, 1, {}, False),
        record(2, 2, {"old": 1}),
        record(5, 2, b),
    ]
    (path := tmp_path / "view.json").write_text(json.dumps(records, sort_keys=True, indent=1))
    monkeypatch.setattr(medperf, "_CHUNK", 50_000)
    app.pool(path, out=tmp_path / "out", all_approved=True)
    pooled = read(tmp_path / "out/pooled.yaml")
    assert pooled["sites"] == ["dataset-1", "dataset-2"]
    assert_pooled_exactly(
        pooled["models"]["model-7"], read(run.root / "both/high/local/results.yaml")
    )
    path.write_text(json.dumps(records)[:-1])
    with pytest.raises(InputError, match="cut short"):
        app.pool(path, out=tmp_path / "out", all_approved=True)


def test_mixed_studies_the_same_content_and_other_files_are_refused(run, tmp_path, cli):
    first, other = run.root / "a/high/local/results.yaml", tmp_path / "other.yaml"
    texts = {
        "same content": first.read_text() + "# a copy\n",
        "count twice": re.sub(r" brier: .*", " brier: {n: null, mean: null}", first.read_text()),
        "its seed is 3": (run.root / "b/high/local/results.yaml")
        .read_text()
        .replace("seed: 0", "seed: 3"),
        "no site's result": run.study.read_text(),
        "'case' was unexpected": first.read_text() + "case: x\n",
    }
    for cause, text in texts.items():
        other.write_text(text)
        code, _, err = cli("pool", first, other, "--out", tmp_path / "out")
        assert (code, cause in err, str(other) in err) == (2, True, True), err


def test_comparisons_are_scipys_and_pool_whatever_the_order_of_the_models(run, tmp_path):
    rows = ["file;site;model"]
    for site, models in {"a": ("high", "low"), "b": ("low", "high")}.items():
        app.compare([run.root / site / model for model in models], out=tmp_path / site)
        files = dict(zip(models, ("local/results.yaml", "submission.yaml"), strict=True))
        rows += [f"{run.root / site / model / files[model]};<{site}>;{model}" for model in models]
        rows.append(f"{site}/comparison.yaml;<{site}>;")
    high, low = (
        pd.concat(cases_of(run.root / s / m) for s in "ab").query("region == 'WT'")
        for m in ("high", "low")
    )
    differences = high["dice"].to_numpy() - low["dice"].to_numpy()
    test = read(tmp_path / "b/comparison.yaml")["differences"]["1"]["2"]["clean"]["WT"]["dice"]
    signs = stats.binomtest((differences[3:] > 0).sum(), np.count_nonzero(differences[3:]))
    # What leaves is rounded, and the site's own table is not.
    assert test["mean"] == pytest.approx(-differences[3:].mean(), abs=1e-5)
    assert test["p"] == pytest.approx(signs.pvalue)
    local = pd.read_csv(tmp_path / "b/local/comparison.csv").set_index(
        ["condition", "region", "metric"]
    )
    assert local["mean"]["clean", "WT", "dice"] == pytest.approx(-differences[3:].mean())
    assert local["p"]["clean", "WT", "dice"] == pytest.approx(
        stats.wilcoxon(differences[3:]).pvalue
    )
    (tmp_path / "sites.csv").write_text("\n".join(rows))
    page = app.pool(manifest=tmp_path / "sites.csv", out=tmp_path / "out").read_text()
    assert "<a>" not in page
    test = read(tmp_path / "out/pooled.yaml")["comparisons"]["high"]["low"]["clean"]["WT"]["dice"]
    assert test["mean"] == pytest.approx(differences.mean(), abs=1e-5)
    assert test["sd"] == pytest.approx(differences.std(ddof=1), abs=1e-3)
    assert test["wins"] == (differences > 0).sum()
    app.compare([run.root / "a/high", run.root / "a/low"], out=tmp_path / "strict", min_cases=4)
    assert "mean: null" in (text := (tmp_path / "strict/comparison.yaml").read_text())
    assert "wins" not in text
    with pytest.raises(InputError, match="its cases are not those"):
        app.compare([run.root / "a/high", run.root / "b/low"], out=tmp_path / "mixed")


def test_the_gap_between_results_and_between_groups(run, tmp_path, cli):
    source, target = (
        cases_of(run.root / site / "high").query("region == 'WT'")["dice"] for site in "ab"
    )
    local = app.gap(run.root / "a/high", run.root / "b/high")
    sent = app.gap(run.root / "a/high/local/results.yaml", run.root / "b/high/local/results.yaml")
    for found in (local, sent):
        row = found["regions"]["WT"]
        assert (found["matched"], row["gap"]) == (
            True,
            pytest.approx(target.mean() - source.mean()),
        )
        assert row["gap_low"] < row["gap"] < row["gap_high"]
    assert [row["gap_low"], row["gap_high"]] == pytest.approx(
        stats.ttest_ind(target, source, equal_var=False).confidence_interval()
    )
    assert sent["regions"]["mean"]["gap"] == pytest.approx(local["regions"]["mean"]["gap"])
    small = app.gap(run.root / "a/high/submission.yaml", run.root / "b/high/submission.yaml")
    assert (small["matched"], small["metric"]) == (True, "dice_unless_both_empty")
    for region, row in sent["regions"].items():
        assert small["regions"][region] == pytest.approx(row, abs=1e-3)
    means = cases_of(run.root / "both/high").query("region == 'WT'").groupby("group")["dice"].mean()
    found = app.gap(run.root / "both/high", source_group="siemens", target_group=MARKER)
    assert found["regions"]["WT"]["gap"] == pytest.approx(means[MARKER] - means["Siemens"])
    (other := tmp_path / "b.yaml").write_text(
        (run.root / "b/high/local/results.yaml").read_text().replace("members: 2", "members: 5")
    )
    command = "gap", run.root / "a/high", other
    assert "in members, so the gap would not be that of the cohorts" in cli(*command)[2]
    assert "Unmatched: the two sides differ in members" in cli(*command, "--allow-unmatched")[1]


@pytest.mark.parametrize("signal", ["disagreement", "uncertainty", "member_dice"])
def test_flag_ranks_new_cases_by_the_signal_of_the_calibration(run, tmp_path, signal):
    predictions = run.root / "both" / f"{MARKER}-high"
    options = {"calibration": run.root / "b/high", "signal": signal, "good_dice": 0}
    found = app.flag(predictions, false_alarms=0.2, out=tmp_path / "flags.csv", **options)
    column = signal if signal == "member_dice" else f"{signal}_near_prediction"
    values = pd.read_csv(run.root / "both/high/local/cases.csv").query("predictor == 'ensemble'")
    values = values.groupby(["condition", "case"])[column].mean()
    values = 1 - values if signal == "member_dice" else values
    assert found["threshold"] == pytest.approx(values["clean"].iloc[3:].max())
    table = pd.read_csv(tmp_path / "flags.csv")
    assert table["value"].tolist() == pytest.approx(sorted(values, reverse=True))
    assert table["flagged"].tolist() == (table["value"] > found["threshold"] * (1 + 1e-12)).tolist()


def test_flag_refuses_too_few_patients_and_another_model_and_states_its_limit(run, tmp_path, cli):
    predictions = shutil.copytree(run.root / "a" / f"{MARKER}-high", tmp_path / "new")
    command = "flag", predictions, "--calibration", run.root / "b/high", "--good-dice", 0
    code, _, err = cli(*command)
    assert (code, "too few patients: 4 have" in err, "needs 9" in err) == (2, True, True)
    assert "holds only for cases like" in cli(*command, "--false-alarms", 0.2)[1]
    table = shutil.copytree(run.root / "b/high", tmp_path / "empty") / "local/cases.csv"
    pd.read_csv(table).assign(
        uncertainty_near_prediction=lambda rows: np.where(rows.case == rows.case[0], 0.1, np.nan)
    ).to_csv(table, index=False)
    options = "--false-alarms", 0.2, "--signal", "uncertainty", "--calibration", tmp_path / "empty"
    assert "nothing could be flagged" in cli(*command, *options)[2]
    manifest = predictions / "maps/manifest.json"
    manifest.write_text(manifest.read_text().replace('"members": 2', '"members": 3'))
    assert "not made as the calibration was" in cli(*command, "--false-alarms", 0.2)[2]


@pytest.mark.parametrize("signal", ["uncertainty", "member_dice"])
def test_flag_puts_lost_and_empty_masks_first(run, tmp_path, signal):
    predictions = as_plain_maps(
        shutil.copytree(run.root / "a" / f"{MARKER}-high", tmp_path / "new")
    )
    lost, damaged, empty = sorted(predictions.glob("*.nii.gz"))[-3:]
    lost.unlink()
    damaged.write_bytes(damaged.read_bytes()[:-40])
    for path in predictions.rglob(empty.name.replace(".nii", "*.nii")):
        rewrite(path, np.zeros_like)
    options = {"calibration": run.root / "b/high", "signal": signal, "good_dice": 0}
    first = app.flag(predictions, false_alarms=0.2, **options)["cases"][:3]
    assert [(row["status"], row["value"], row["flagged"]) for row in first] == [
        (status, np.inf, True) for status in ("missing", "unreadable", "ok")
    ]


def test_calibrate_takes_a_patients_worst_scan_and_its_stress_test_leaves_each_out(run, tmp_path):
    results, conditions = run.root / "both/high", ["blur-1.0", "clean"]
    cases = pd.read_csv(results / "local/cases.csv").query("predictor == 'ensemble'")
    true, predicted = (cases[f"{side}_volume_mm3"] + 1000 for side in ("reference", "predicted"))
    scores = cases.assign(score=np.log(true / predicted).abs())
    scores = scores.pivot(index=["region", "patient"], columns="condition", values="score")
    app.calibrate(results, out=tmp_path, alpha=0.3, conditions=conditions)
    fitted, stress = read(tmp_path / "calibration.yaml"), pd.read_csv(tmp_path / "stress.csv")
    assert MARKER not in str(fitted)
    for row in stress.itertuples():
        worst = scores.loc[row.region].max(axis=1)
        assert fitted["regions"][row.region]["volume"]["value"] == pytest.approx(sorted(worst)[5])
        limits = [sorted(worst.drop(patient))[4] for patient in worst.index]
        covered = scores.loc[row.region, row.condition] <= limits
        assert row.volume_coverage == pytest.approx(covered.mean())
    assert stress["condition"].unique().tolist() == conditions[::-1]


def test_preview_draws_each_condition(run, tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(
        "segrely.app.checks.preview.saved", lambda figure, *_, **__: drawn.append(figure) or b""
    )
    assert app.preview(run.root / "raw/a", out=tmp_path, study="quick") == tmp_path / "preview.png"
    assert [axes.get_title().split()[0] for axes in drawn[0].axes] == [
        "clean",
        "bias-0.8",
        "blur-1.0",
    ]
    clean, _, blurred = (axes.images[0].get_array() for axes in drawn[0].axes)
    assert not np.array_equal(clean, blurred)


@pytest.mark.real_cases
def test_four_real_models_are_ranked_from_their_masks(test_data, tmp_path):
    pairs = test_data / "data/pairs"
    listed = pd.read_csv(pairs / "PAIRS.tsv", sep="\t").query("set == 'gli2020_four_models'")
    means, root = listed.groupby("model")["dice_wt"].mean(), pairs / "gli2020_four_models"
    for model in means.index:
        app.evaluate(
            root / model, labels=root / "ref", out=tmp_path / model, pred_scheme="brats2021"
        )
    app.compare([tmp_path / model for model in means.index], out=tmp_path / "out")
    ranking = pd.read_csv(tmp_path / "out/local/ranking.csv", index_col="model")
    assert ranking["dice_WT"].to_dict() == pytest.approx(means.to_dict(), abs=1e-6)
    ranks = pd.concat([-ranking.filter(like="dice"), ranking.filter(like="hd95")], axis=1).rank()
    assert ranking["mean_rank"].tolist() == pytest.approx(sorted(ranks.mean(axis=1)))


def test_a_mix_of_both_kinds_pools_and_says_what_it_lacks(run, tmp_path):
    files = [run.root / "a/high/submission.yaml", run.root / "b/high/local/results.yaml"]
    page = app.pool(files, out=tmp_path).read_text()
    pooled, whole = read(tmp_path / "pooled.yaml"), read(run.root / "both/high/local/results.yaml")
    assert (pooled["sites"], pooled["submissions"]["sites"]) == (["a", "b"], ["a"])
    cells, expected = (each["scores"]["ensemble"]["blur-1.0"]["WT"] for each in (pooled, whole))
    assert cells["dice"]["mean"] == pytest.approx(expected["dice"]["mean"], abs=1e-4)
    assert (cells["brier"]["n"], cells["brier"]["lacking"]) == (4, ["a"])
    for name in ("strata", "deferral"):
        for place, cell in RESULT_SECTIONS[name].cells(pooled["models"]["model"][name]):
            assert "clean" in place or "a" in cell["lacking"]
    assert "strata" in pooled["submissions"]["sections_lacking"]
    assert "stay in each site's own report" in page
    text = files[0].with_name("local").joinpath("results.yaml").read_text()
    (tmp_path / "stricter.yaml").write_text(
        re.sub(r" brier: .*", " brier: {n: null, mean: null}", text)
    )
    with pytest.raises(InputError, match="same content"):
        app.pool([files[0], tmp_path / "stricter.yaml"], out=tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("\nstudy:", "\npatient: x\nstudy:", "'patient' was unexpected"),
        ("dice.sd,", "dice.max,", "other columns"),
        ("- ensemble,clean,WT,3,", "- ensemble,clean,WT,", "does not fit its columns"),
        ("- ensemble,clean,WT,3,", "- Zebedee,clean,WT,3,", "Zebedee"),
        ("- ensemble,clean,WT,3,", "- ensemble,clean,TC,3,", "a row twice"),
        ("- ensemble,clean,WT,3,", "- ensemble,clean,WT,,", "lacks a count"),
        ("- ensemble,clean,ET,", "- ensemble,clean,liver,", "'liver' is not one of"),
        ("\nformat_version: 3", "\nformat_version: 4", "reads up to 3"),
    ],
)
def test_a_damaged_submission_is_refused(run, tmp_path, old, new, cause):
    text = (run.root / "a/high/submission.yaml").read_text()
    (tmp_path / "sent.yaml").write_text(text.replace(old, new, 1))
    with pytest.raises(InputError, match=f"sent.yaml: .*{cause}"):
        app.pool(tmp_path / "sent.yaml", out=tmp_path / "out")


def test_only_approved_associations_count_and_the_rest_is_named(run, tmp_path, caplog):
    runs = {(1, 7): "a/high", (1, 8): "a/low", (2, 7): "b/high", (3, 7): "both/high"}
    records = [
        {"id": number, "benchmark": 5, "dataset": dataset, "model": model, "finalized": True}
        | {"results": read(run.root / name / "submission.yaml")}
        for number, ((dataset, model), name) in enumerate(runs.items())
    ]
    (export := tmp_path / "view.json").write_text(json.dumps(records))
    head = "MedPerf 0.3.0\n  {} UID    Benchmark UID    Initiated by  Status\n-----  -----\n"
    lists = [tmp_path / "datasets.txt", tmp_path / "models.txt"]
    rows = "  1  5  3  APPROVED\n  2  5  3  REJECTED\n  3  6  3  APPROVED\n"
    lists[0].write_text(head.format("Dataset") + rows, "utf-16", newline="\r\n")
    lists[1].write_text(head.format("Model") + "  8  5  2  PENDING\n")
    page = app.pool(export, associations=lists, out=tmp_path / "out").read_text()
    pooled = read(tmp_path / "out/pooled.yaml")
    assert (pooled["sites"], list(pooled["models"])) == (["dataset-1"], ["model-7"])
    assert [tuple(row.values()) for row in pooled["left_out"]] == [
        ("dataset-1", "model-8", "its model's association is pending"),
        ("dataset-2", "model-7", "its dataset's association is rejected"),
        ("dataset-3", "model-7", "its dataset is not associated with the benchmark"),
    ]
    assert "rejected: model-7 at dataset-2" in page
    assert "approvals were not checked" not in caplog.text
    with pytest.raises(InputError, match="which sites are approved"):
        app.pool(export, out=tmp_path / "out")
    with pytest.raises(InputError, match="no list of associations"):
        app.pool(export, associations=run.study, out=tmp_path / "out")


def test_a_site_that_scored_its_models_on_different_cases_is_not_ranked(run, tmp_path):
    other = app.prepare(
        write_marked_cohort(tmp_path / "raw", range(3, 6)), out=tmp_path / "site", study=run.study
    )
    predict_folder(other / "data", tmp_path / "masks", tiny.CountingModel(0.6), task=BRATS)
    with pytest.raises(InputError, match="no mask in it is named after a sample"):
        app.evaluate(tmp_path / "masks", labels=run.root / "a/labels", out=tmp_path / "low")
    app.evaluate(tmp_path / "masks", labels=other, out=tmp_path / "low")
    files = {name: run.root / name for name in ("a/high", "b/high", "b/low")}
    files["a/low"] = tmp_path / "low"
    rows = [f"{path}/submission.yaml,{name.replace('/', ',')}" for name, path in files.items()]
    (tmp_path / "sites.csv").write_text("\n".join(["file,site,model", *rows]))
    page = app.pool(manifest=tmp_path / "sites.csv", out=tmp_path / "out").read_text()
    ranking = read(tmp_path / "out/pooled.yaml")["ranking"]
    assert (ranking["sites"], ranking["different_cases"]) == (1, ["a"])
    assert "scored on different cases" in page


def test_a_mended_case_is_renamed_and_predicted_again_alone(run, tmp_path):
    raw = shutil.copytree(run.root / "raw/a", tmp_path / "raw")
    site = shutil.copytree(run.root / "a", tmp_path / "site")
    rewrite(min(raw.rglob("*-t1n.nii.gz")), lambda scan: scan * 2)
    app.prepare(raw, out=site, study=run.study)
    app.prepare(raw, out=tmp_path / "fresh", study=run.study)
    assert file_bytes(site / "data") == file_bytes(tmp_path / "fresh/data")
    model, masks = tiny.CountingModel(0.75), site / f"{MARKER}-high"
    predict_folder(site / "data", masks, model, task=BRATS)
    assert len(model.asked) == 2
    before, now = ({path.name for path in root.glob("data/*")} for root in (run.root / "a", site))
    assert {path.name[:19] for path in (masks / ".replaced").rglob("BraTS-REL-*")} == before - now
    shutil.rmtree(masks / ".replaced")
    assert {path.name[:19] for path in masks.rglob("BraTS-REL-*")} == now
    with pytest.raises(InputError, match="predictions of other samples"):
        predict_folder(min((site / "data").iterdir()), masks, model, task=BRATS)


def test_omitting_predictions_improves_no_curve_of_review_nor_the_pooled_ece(run, tmp_path):
    masks = shutil.copytree(run.root / "b" / f"{MARKER}-low", tmp_path / "masks")
    worst = cases_of(run.root / "b/low").groupby("case")["capture"].mean().idxmin()
    samples = pd.read_csv(run.root / "b/labels/samples.csv").set_index(["case", "condition"])
    (masks / f"{samples['sample'][worst, 'clean']}.nii.gz").unlink()
    app.evaluate(masks, labels=run.root / "b/labels", out=tmp_path / "out")
    gains = ("deferral", "capture", -1), ("strata", "capture", -1), ("pooled_ece", "ece", 1)
    for name, column, sign in gains:
        whole, omitting = (
            pd.read_csv(root / f"local/{name}.csv")
            for root in (run.root / "b/low", tmp_path / "out")
        )
        keys = [
            key
            for key in whole.columns[: whole.columns.get_loc(column)]
            if key not in ("n", "patients")
        ]
        both = whole.merge(omitting, on=keys)
        if name == "deferral":
            both = both[both["policy"] == "raw"]
        losses = sign * (both[f"{column}_y"] - both[f"{column}_x"])
        assert losses.min() >= 0 < losses.max()
