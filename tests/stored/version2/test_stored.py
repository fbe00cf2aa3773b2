"""Files of version 2 open whole. Scores are compared, and no interval or verdict."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from segrely import app
from segrely.app import benchmark
from tests.helpers import file_bytes, rewrite
from tests.stored.programs import cube, read
from tests.stored.version1.test_stored import (
    INTERVALS,
    RUN_AGAIN,
    assert_close_differences,
    assert_includes,
    assert_same_images,
    assert_same_rows,
    files_in,
    one_step,
    take_replaced,
)

pytestmark = pytest.mark.usefixtures("in_copy")

SITES = ("lyon", "lagos", "oslo")


def numbers_in(tree, names=("n", "mean", "sites")):
    """A tree of results, with the named numbers of each cell alone."""
    return {
        key: numbers_in(value, names) if isinstance(value, dict) else value
        for key, value in tree.items()
        if isinstance(value, dict) or key in names
    }


def assert_same_fits(found, expected):
    """Version 2 fitted ET's volume on the patients in whom both masks lack it too."""
    new, old = (each["ET"].pop("volume") for each in (found, expected))
    assert new["patients"] == found["ET"]["inner"]["patients"] < old["patients"]
    assert new["value"] >= old["value"]
    assert_includes(found, expected)


def assert_same_scores(found, expected):
    """`found` and `expected` are trees of scores by predictor, condition, region and metric."""
    means = [
        {
            (predictor, condition, region): (cell["dice"]["n"], cell["dice"]["mean"])
            for predictor, conditions in tree.items()
            for condition, regions in conditions.items()
            for region, cell in regions.items()
        }
        for tree in (found, expected)
    ]
    assert means[1]
    assert means[0].keys() == means[1].keys()
    for place, pair in means[1].items():
        assert means[0][place] == pytest.approx(pair), place


@pytest.mark.parametrize(
    ("raw", "study", "site"),
    [("raw", "study.yaml", "site"), ("organ/raw", "organ.yaml", "organ/site")],
)
def test_preparing_again_loses_nothing_and_mends_what_was_lost(stored, raw, study, site):
    min(Path(site).glob("data/*/*.nii.gz")).unlink()
    app.prepare(raw, out=site, study=study)
    assert files_in(site) == files_in(stored / site)
    assert assert_same_images(site, stored / site, one_step)
    samples = pd.read_csv(stored / site / "labels/samples.csv").drop(columns="checksum")
    assert_same_rows(f"{site}/labels/samples.csv", samples, 1e-4)
    index = f"{site}/labels/preparation.json"
    assert_includes(read(index), read(stored / index))


def test_the_prep_cube_checks_and_counts_the_site():
    site = "--data_path=site/data --labels_path=site/labels"
    for parameters in ("kit/prep/workspace/parameters.yaml", "study.yaml"):
        cube(f"prep sanity_check {site} --parameters_file={parameters}")
    cube(f"prep statistics {site} --parameters_file=study.yaml --output_path=new.yaml")
    assert_includes(read("new.yaml"), read("statistics.yaml"))


def test_timings_that_were_annotated_are_kept():
    timings = Path("predictions/maps/timings.json")
    timings.write_text(mine := timings.read_text().replace("{", '{"machine": "ours",', 1))
    app.predict("site/data", models="pair", out="predictions", study="study.yaml", device="cpu")
    assert Path("predictions/.replaced/1/maps/timings.json").read_text() == mine


@pytest.mark.parametrize(
    ("variant", "set_aside"), [("eager", ()), ("auto", ("manifest.json", "timings.json"))]
)
def test_predicting_again_keeps_the_whole_samples_and_mends_the_other(
    stored, caplog, variant, set_aside
):
    caplog.set_level("INFO", "segrely")
    min(Path("predictions").glob("*.nii.gz")).unlink()
    options = {"study": "study.yaml", "device": "cpu", "variant": variant}
    app.predict("site/data", models="pair", out="predictions", **options)
    assert "Keeping 9 of 10 samples" in caplog.text
    # A manifest that names another variant does not repeat the stored one.
    kept = {Path(".replaced/1/maps", name) for name in set_aside}
    assert files_in("predictions") == files_in(stored / "predictions") | kept
    # A map's log-odds may round the other way by its largest step.
    assert assert_same_images("predictions", stored / "predictions", lambda image: 0.51)
    new, old = (read(Path(root, "predictions/maps/manifest.json")) for root in (".", stored))
    assert new["weight_hashes"] == old["weight_hashes"]
    assert numbers_in(new["samples"], ["checksum"]) == numbers_in(old["samples"], ["checksum"])


@pytest.mark.parametrize(
    ("predictions", "site", "study", "results"),
    [
        ("predictions", "site", "study.yaml", "results"),
        ("organ/masks", "organ/site", "organ.yaml", "organ/results"),
    ],
)
def test_predictions_give_the_same_scores_in_place(stored, predictions, site, study, results):
    Path(results, "local/cases.csv").unlink()
    app.evaluate(predictions, labels=f"{site}/labels", out=results, study=study)
    assert_same_rows(f"{results}/local/cases.csv", stored / results / "local/cases.csv")
    new, old = read(f"{results}/local/results.yaml"), read(stored / results / "results.yaml")
    assert [path.name for path in Path(results).iterdir() if path.is_file()] == ["submission.yaml"]
    assert new["preparation_hash"] == old["preparation_hash"]
    assert_same_scores(new["scores"], old["scores"])


@pytest.mark.slow
def test_the_metrics_cube_scores_with_the_kits_parameters():
    cube(
        "metrics evaluate --predictions=predictions --labels=site/labels --output_path=sent.yaml "
        "--local_outputs_path=new --parameters_file=kit/metrics/workspace/parameters.yaml"
    )
    assert_same_rows("new/cases.csv", "results/local/cases.csv")
    assert read("sent.yaml")["preparation_hash"] == read("lyon/results.yaml")["preparation_hash"]


def test_studying_into_the_store_gives_the_same_cases(stored, caplog):
    min(Path("studied/local/.work").glob("*.case")).unlink()
    Path("studied/local/cases.csv").unlink()
    app.study("raw", models="third", out="studied", study="study.yaml", device="cpu")
    assert_same_rows("studied/local/cases.csv", stored / "studied/local/cases.csv", RUN_AGAIN)
    assert "studied was made with version 1 of the corruptions, and keeps it" in caplog.text
    assert read("studied/local/results.yaml")["study"] == read("lyon/results.yaml")["study"]


@pytest.mark.parametrize(
    ("out", "given"),
    [
        ("pooled", {"manifest": "sites.csv"}),
        pytest.param(
            "pooled-results",
            {"files": [f"{site}/results.yaml" for site in SITES]},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_submissions_and_results_pool_to_the_same_means_and_calibration(stored, out, given):
    app.pool(**given, out=out, alpha=0.2)
    new, old = (read(Path(root, out, "pooled.yaml")) for root in (".", stored))
    assert new["models"].keys() == old["models"].keys()
    for name, model in old["models"].items():
        assert_same_scores(new["models"][name]["scores"], model["scores"])
    path = min((stored / out).glob("calibration*.yaml"))
    new, old = (read(each)["regions"] for each in (Path(out, path.name), path))
    # Version 2 took the temperature from a spline through the curves.
    for region in old:
        found, expected = (each[region]["temperature"].pop("value") for each in (new, old))
        assert found == pytest.approx(expected, rel=0.003)
    assert_same_fits(new, old)


def test_results_compare_as_they_did(stored):
    app.compare(["lyon", "lyon-third"], out="compared", names=["pair", "third"])
    new, old = (read(Path(root, "compared/comparison.yaml")) for root in (".", stored))
    assert new["compared"] == old["compared"]
    assert_includes(new["differences"], numbers_in(old["differences"], ["n"]))
    assert_close_differences(new["differences"], old["differences"])
    tables = (pd.read_csv(Path(root, "compared/local/comparison.csv")) for root in (".", stored))
    assert_same_rows(*tables, corrected=INTERVALS)


def test_results_give_the_same_gaps():
    gaps = {
        "groups": app.gap("lyon", source_group="old", target_group="new"),
        "sites": app.gap("lyon/results.yaml", "lagos/results.yaml", condition="bias-0.8"),
    }
    names = ("source_n", "source", "target_n", "target", "gap")
    assert_includes(gaps, numbers_in(read("gaps.json"), names))


def test_results_give_the_same_calibration(stored):
    app.calibrate("lyon", out="calibration", alpha=0.2, good_dice=0.2)
    new, old = (read(Path(root, "calibration/calibration.yaml")) for root in (".", stored))
    assert_same_fits(new["regions"], old["regions"])


def test_calibrations_apply_as_they_did(stored):
    app.apply("audited/predictions", calibration="calibration", out="applied")
    assert_same_rows("applied/ranges.csv", stored / "applied/ranges.csv")
    # A mask now names its kind in its header.
    assert not any("maps" in name.parts for name in take_replaced("applied", stored))
    assert assert_same_images("applied", stored / "applied", one_step)
    app.apply("audited/predictions", calibration="pooled-results/calibration.yaml", out="shared")
    volumes = pd.read_csv("applied/ranges.csv")[["case", "region", "volume_ml"]]
    assert_same_rows("shared/ranges.csv", volumes)


def test_a_calibration_flags_the_same_cases():
    app.flag("audited/predictions", calibration="calibration", out="new.csv", false_alarms=0.2)
    assert_same_rows("new.csv", pd.read_csv("flags.csv")[["case", "flagged", "status"]])


def test_auditing_again_in_version_1_gives_the_same_stability(stored):
    Path("quick.yaml").write_text("preset: quick\ncorruptions_version: 1\n")
    options = {"models": "pair", "calibration": "calibration", "study": "quick.yaml"}
    Path("audited/stability.csv").unlink()
    app.audit("raw", out="audited", false_alarms=0.2, device="cpu", **options)
    assert_same_rows("audited/stability.csv", stored / "audited/stability.csv", RUN_AGAIN)


def test_a_converted_cohort_keeps_its_case_and_goes_back_by_its_key(stored, monkeypatch):
    monkeypatch.chdir("hospital")
    (case,) = pd.read_csv("raw/cohort.csv")["case"]
    app.convert("pacs", out="raw", atlas="atlas.nii.gz", workers=1)
    now, then = file_bytes(Path("raw", case)), file_bytes(stored / "hospital/raw" / case)
    changed = {Path(name).name for name in now | then if now.get(name) != then.get(name)}
    assert changed == {"conversion.json", ".receipt.json"}
    Path("masks").mkdir()
    shutil.copy(f"raw/{case}/{case}-seg.nii.gz", f"masks/{case}.nii.gz")
    app.export("masks", converted="raw", dicom="pacs", out="back", workers=1)
    assert {p.name for p in Path("back").rglob("*.dcm")} == {f"{case}.dcm", f"{case}.rtstruct.dcm"}


def test_converting_again_keeps_a_reference_that_was_corrected(monkeypatch):
    monkeypatch.chdir("hospital")
    (reference,) = Path("raw").glob("*/*-seg.nii.gz")
    rewrite(reference, lambda labels: labels * (labels != 1))
    before = reference.read_bytes()
    app.convert("pacs", out="raw", atlas="atlas.nii.gz", workers=1)
    assert reference.read_bytes() == before


def test_the_kit_is_registered_with_its_hashes(capsys):
    options = {"name": "Trial", "url": "https://kit.invalid", "medperf": "./no-medperf"}
    benchmark.register("kit", dry_run=True, **options)
    plans, files = capsys.readouterr().out, read("kit/kit.json")["files"]
    assert len(files) == 5
    for name, sha256 in files.items():
        assert f"https://kit.invalid/{name}" in plans
        assert f"-hash={sha256}" in plans


def test_stored_results_get_the_verdicts_that_their_figures_allow(caplog):
    def verdicts(name):
        app.pool([f"{site}/{name}" for site in SITES], out="judged")
        return pd.read_csv("judged/verdicts.csv").set_index(["site", "question", "condition"])

    full, small = verdicts("results.yaml"), verdicts("submission.yaml")
    change = read("lyon/results.yaml")["change"]["ensemble"]
    for condition, row in small.sort_index().loc["lyon", "fell"].iterrows():
        assert row["estimate"] == pytest.approx(change[condition]["all"]["dice"]["mean"], rel=1e-3)
        assert row["answer"] == full["answer"]["lyon", "fell", condition]
    noticed = [each.sort_index().loc["lyon", "uncertainty_noticed"] for each in (full, small)]
    assert noticed[0]["estimate"].notna().all()
    assert set(noticed[1]["reason"]) == {"not_measured"}
    # Its changes count the missing mask as a fall.
    assert set(full.sort_index().loc["oslo", "reason"]) == {"missing_masks"}
    assert "results of oslo lack masks" in caplog.text
    assert "without the signals near the prediction" in caplog.text


def test_two_stored_submissions_have_a_gap():
    found = app.gap("lyon/submission.yaml", "lagos/submission.yaml")
    lyon, lagos = (read(f"{site}/results.yaml")["scores"]["ensemble"] for site in SITES[:2])
    assert found["metric"] == "dice"
    for region, cell in lyon["clean"].items():
        gap = lagos["clean"][region]["dice"]["mean"] - cell["dice"]["mean"]
        assert found["regions"][region]["gap"] == pytest.approx(gap, abs=2e-4)
