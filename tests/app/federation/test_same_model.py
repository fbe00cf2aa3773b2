"""`pool`, `gap` and calibrations take no result for another model's, or for one that counts."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from segrely import app
from segrely.app.deployment.new_predictions import UNNAMED_WEIGHTS
from segrely.core.errors import InputError
from segrely.metrics.summaries.gap import gap_of_cases
from segrely.schemas.predictions.records import differences, weights_check
from segrely.schemas.tables import read_table
from tests.app.deployment.test_calibration import CASES, evaluated, write_case

A, B, C = ("a" * 64, "b" * 64, "c" * 64)
SETTINGS = {"members": 1, "passes": {"single": 1}, "mirroring": False, "device": "cpu"}
SETTINGS |= {"average": "probabilities", "variant": "eager", "seed": None}


def read(path):
    return yaml.load(Path(path).read_text(), yaml.CSafeLoader)


def write(path, document):
    Path(path).write_text(yaml.safe_dump(document))
    return path


def name_weights(predictions, *hashes):
    manifest = {"format_version": 1, "samples": {}, **SETTINGS, "weight_hashes": hashes}
    Path(predictions, "maps/manifest.json").write_text(json.dumps(manifest))


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """Six patients each. `lyon` and `oslo` ran the weights A, and `lima` B on the cases of oslo."""
    root = tmp_path_factory.mktemp("sites")
    for site, first, weights in (("lyon", 0, A), ("oslo", 6, A), ("lima", 6, B)):
        for number in range(first, first + 6):
            write_case(root / site, number)
        name_weights(root / site / "pred", weights)
        shutil.copy(evaluated(root / site) / "submission.yaml", root / f"{site}.yaml")
    return root


@pytest.fixture
def here(sites, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(sites, tmp_path / "copy"))


def changed(site, **settings):
    """Its submission with other settings. None removes one."""
    sent = read(f"{site}.yaml")
    sent["inference"] = {k: v for k, v in (sent["inference"] | settings).items() if v is not None}
    return write(f"{site}-changed.yaml", sent)


def notes_of(path):
    return [row["note"] for row in read_table(Path(path), ["note"])]


def test_the_check_follows_the_weights_that_a_predictor_uses():
    def check(predictor, *hashes, members=None):
        return weights_check(
            {"members": members or len(hashes), "weight_hashes": hashes}, predictor
        )

    assert check("ensemble", A, B) == check("ensemble", B, A) != check("ensemble", A, C)
    assert check("single", A) == check("single", A, B) != check("single", B, A)
    folds = check("single", A, B, members=1)
    assert folds == check("single", B, A, members=1) != check("single", A, C, members=1)
    assert check("single") is None
    assert 2**15 < max(check("single", f"{number:064x}") for number in range(99)) < 2**16
    pair = SETTINGS | {"members": 2, "weight_hashes": [A, B]}
    assert differences(pair, pair | {"weight_hashes": [B, A]}, "ensemble") == []
    assert differences(pair, pair | {"weight_hashes": [B, A]}, "single") == ["weight_hashes"]


def test_a_short_check_leaves_and_no_digits_of_the_hashes(sites):
    checks = [
        read(sites / f"{s}.yaml")["inference"]["weights_check"] for s in ("lyon", "oslo", "lima")
    ]
    assert checks[0] == checks[1] != checks[2]
    assert (checks[0] != 0xAAAA, "aaaaaaaa" in (sites / "lyon.yaml").read_text()) == (True, False)


@pytest.mark.parametrize(
    "settings",
    [{"weights_check": 0}, {"members": 2}, {"mirroring": True}, {"postprocessed": True}],
)
def test_pool_and_gap_refuse_another_model_unless_told(here, settings):
    other, name = changed("oslo", **settings), next(iter(settings))
    with pytest.raises(InputError, match=rf"another model than lyon.yaml \({name}\)"):
        app.pool(["lyon.yaml", other], out="out")
    assert not Path("out").exists()
    if name != "members":
        with pytest.raises(InputError, match=f"differs from lyon.yaml in {name},"):
            app.gap("lyon.yaml", other)
    assert app.gap("lyon.yaml", other, allow_unmatched=True)["unmatched"] == [name]


def test_a_site_without_a_check_hides_no_mismatch_and_a_mix_gets_no_calibration(here):
    other = write("other.yaml", read("lima.yaml") | {"digests": {"all": A, "masks": B}})
    with pytest.raises(InputError, match=r"another model than oslo.yaml \(weights_check\)"):
        app.pool([changed("lyon", weights_check=None), "oslo.yaml", other], out="out")
    app.pool(["lyon.yaml", "lima.yaml"], out="out", allow_unmatched=True)
    assert (
        "mix several models: lyon and lima differ in weights"
        in read("out/pooled.yaml")["cautions"][0]
    )
    assert not Path("out/calibration.yaml").exists()
    with pytest.raises(InputError, match="in weight_hashes,"):
        app.gap("lyon/res", "lima/res")


def test_the_gap_from_a_cross_validation_to_the_ensemble_of_its_folds_is_given(here):
    found = app.gap("lyon.yaml", changed("oslo", members=5, mirroring=True))
    assert found["unmatched"] == ["members", "mirroring"]
    with pytest.raises(InputError, match="members, weights"):
        app.gap("lyon.yaml", changed("lima", members=5))


def test_a_pooled_calibration_is_for_its_own_weights(here):
    app.pool(["lyon.yaml", "oslo.yaml"], out="pooled", alpha=0.25)
    assert read("pooled/pooled.yaml")["cautions"] == []
    own = notes_of(app.apply("oslo/pred", calibration="pooled", out="own"))
    assert not any("weights" in note for note in own)
    with pytest.raises(InputError, match=r"not made as the calibration was \(weights_check\)"):
        app.apply("lima/pred", calibration="pooled", out="other")
    app.pool([changed("lyon", weights_check=None), "oslo.yaml"], out="half", alpha=0.25)
    assert "lyon-changed do not name their weights" in read("half/pooled.yaml")["cautions"][0]
    half = notes_of(app.apply("oslo/pred", calibration="half", out="by-half"))
    assert all(UNNAMED_WEIGHTS in note for note in half)
    with pytest.raises(InputError, match=r"\(weights_check\)"):
        app.apply("lima/pred", calibration="half", out="other")


def test_a_site_that_withholds_every_curve_is_named_and_promised_nothing(here):
    sent = read("lyon.yaml")
    rows = sent["curves"]["rows"]
    rows[:] = [",".join([*row.split(",")[:2], "withheld", ""]) for row in rows]
    app.pool([write("lyon.yaml", sent), "oslo.yaml"], out="pooled", alpha=0.25)
    (caution,) = read("pooled/pooled.yaml")["cautions"]
    assert "No calibration of model uses lyon" in caution
    calibration = read("pooled/calibration.yaml")
    assert (calibration["sites"], calibration["patients"]) == (1, 6)


@pytest.mark.parametrize("unnamed", ["calibration", "predictions", None])
def test_each_row_says_where_weights_are_unnamed(here, unnamed):
    app.calibrate("lyon/res", out="cal", alpha=0.2, good_dice=0)
    if unnamed == "calibration":
        write("cal/calibration.yaml", read("cal/calibration.yaml") | {"inference": None})
    elif unnamed:
        name_weights("oslo/pred")
    Path(f"oslo/pred/{CASES[6]}.nii.gz").write_bytes(b"cut")
    app.flag("oslo/pred", calibration="cal", out="flags.csv", false_alarms=0.2)
    notes = notes_of(app.apply("oslo/pred", calibration="cal", out="out")) + notes_of("flags.csv")
    assert [UNNAMED_WEIGHTS in note for note in notes] == [bool(unnamed)] * 24
    if not unnamed:
        with pytest.raises(InputError, match=r"\(weight_hashes\)"):
            app.flag("lima/pred", calibration="cal", false_alarms=0.2)


def export(*runs):
    """Each is a dataset, a model, the site whose submission it holds, and whether it is partial."""
    records = [
        {"id": number, "benchmark": 5, "dataset": dataset, "model": model, "finalized": True}
        | {"results": read(f"{site}.yaml"), "metadata": {"partial": partial}}
        for number, (dataset, model, site, partial) in enumerate(runs)
    ]
    Path("export.json").write_text(json.dumps(records))
    return "export.json"


def approving(kind, *numbers):
    rows = "".join(f"  {number}  5  3  APPROVED\n" for number in numbers)
    Path(kind).write_text(f"{kind} UID  Benchmark UID  Initiated by  Status\n{rows}")
    return kind


def test_an_export_needs_its_approvals(here, cli):
    path = export((1, 7, "lyon", False), (2, 7, "oslo", False), (2, 8, "lima", False))
    write("export.yaml", json.loads(Path(path).read_text()))
    datasets = approving("Dataset", 1, 2)
    for file, lists, cause in (
        (path, [], "which sites"),
        ("export.yaml", [approving("Model", 8)], "which sites"),
        (path, [datasets], "which of the models 7, 8"),
    ):
        with pytest.raises(InputError, match=cause):
            app.pool(file, associations=lists, out="out")
    # A list of the approved alone would pass a rejected model for the reference.
    with pytest.raises(InputError, match="which of the models 7, 8"):
        app.pool(path, associations=[datasets, approving("Model", 9)], out="out")
    with pytest.raises(InputError, match="no site's result"):
        app.gap(path, "lyon.yaml")
    assert cli("pool", path, "--all-approved", "--out", "out")[0] == 0
    assert "approvals were not checked" in read("out/pooled.yaml")["cautions"][0]


def test_a_partial_result_is_left_out_and_earns_its_model_no_rank(here):
    path = export((1, 7, "lyon", False), (2, 7, "oslo", True), (1, 8, "lyon", False))
    app.pool(path, all_approved=True, out="out")
    pooled = read("out/pooled.yaml")
    assert [(row["site"], "partial" in row["reason"]) for row in pooled["left_out"]] == [
        ("dataset-2", True)
    ]
    assert pooled["ranking"]["incomplete"] == {"model-7": ["dataset-2"]}
    assert pooled["models"]["model-7"]["cohort"]["cases"] == 6
    app.pool(path, all_approved=True, allow_partial=True, out="out")
    pooled = read("out/pooled.yaml")
    assert pooled["models"]["model-7"]["cohort"]["cases"] == 12
    assert any("partial" in each and "model-7 at dataset-2" in each for each in pooled["cautions"])
    with pytest.raises(InputError, match="--allow-partial"):
        app.pool(export((2, 7, "oslo", True)), all_approved=True, out="none")


@pytest.mark.parametrize("allow_partial", [False, True])
def test_a_partial_rerun_replaces_no_whole_result(here, allow_partial):
    path = export((1, 7, "lyon", False), (1, 7, "oslo", True))
    app.pool(path, all_approved=True, allow_partial=allow_partial, out="out")
    pooled, (whole, *_) = (
        read("out/pooled.yaml"),
        app.gap("lyon.yaml", "oslo.yaml")["regions"].values(),
    )
    assert pooled["left_out"] == []
    assert pooled["scores"]["single"]["clean"]["WT"]["dice"]["mean"] == pytest.approx(
        whole["source"]
    )


def test_training_cases_count_only_when_told_and_missing_masks_are_named(here):
    sent = read("oslo.yaml")
    sent["cohort"] |= {"seen_in_training": 2, "missing_predictions": 1}
    files = ["lyon.yaml", write("oslo.yaml", sent)]
    with pytest.raises(InputError, match=r"oslo\.yaml: the model was trained on some"):
        app.pool(files, out="out")
    app.pool(files, out="out", allow_training_cases=True)
    for cautions in (read("out/pooled.yaml")["cautions"], app.gap(*files)["cautions"]):
        assert ["mask" in cautions[0], "train" in cautions[1].lower()] == [True, True]
        assert all("oslo" in each for each in cautions)


def test_a_manifest_with_an_unused_or_unnamed_row_is_refused(here):
    Path("m.csv").write_text("file,site,model\nlyon.yaml,lyon,a\noslo.yaml,oslo,\n")
    with pytest.raises(InputError, match=r"oslo\.yaml, which is not among the files"):
        app.pool("lyon.yaml", manifest="m.csv", out="out")
    with pytest.raises(InputError, match=r"names no model for .*oslo\.yaml"):
        app.pool(manifest="m.csv", out="out")


def test_comparisons_alone_are_matched_by_order_only_when_told(here):
    app.compare(["oslo/res", "lima/res"], out="first")
    other = read("first/comparison.yaml") | {"compared": [A, B]}
    files = ["first/comparison.yaml", write("second.yaml", other)]
    with pytest.raises(InputError, match="--same-order"):
        app.pool(files, out="out")
    app.pool(files, out="out", same_order=True)
    cell = read("out/pooled.yaml")["comparisons"]["model 1"]["model 2"]["clean"]["WT"]["dice"]
    assert cell["n"] == 12


def test_groups_that_share_patients_are_resampled_together():
    dice = np.random.RandomState(0).uniform(0.3, 0.9, 30)
    source = pd.DataFrame({"patient": range(30), "region": "r", "status": "ok", "dice": dice})
    sides = source.assign(case="first"), source.assign(case="second", dice=dice - 0.1)[::-1]
    for row in gap_of_cases(*sides, ["r"], is_paired=True).values():
        assert [row["gap_low"], row["gap"], row["gap_high"]] == pytest.approx([-0.1] * 3)
    assert gap_of_cases(*sides, ["r"])["r"]["gap_high"] > -0.05


def test_cases_of_one_name_with_other_references_need_their_patients_named(here):
    for site in ("lyon", "oslo"):
        for path in sorted(Path(site).glob("[lp]*/**/Zebedee0[06]*")):
            path.rename(path.with_name("same" + path.name.removeprefix("Zebedee0")[1:]))
        shutil.rmtree(f"{site}/res")
        evaluated(Path(site))
    with pytest.raises(InputError, match="case same has another reference"):
        app.calibrate(["lyon/res", "oslo/res"], out="cal")
    for name, patients in (("ann", 11), ("bob", 12)):
        for site, patient in (("lyon", "ann"), ("oslo", name)):
            table = pd.read_csv(path := f"{site}/res/local/cases.csv", dtype=str)
            table.assign(patient=table["patient"].mask(table["case"] == "same", patient)).to_csv(
                path, index=False
            )
        app.calibrate(["lyon/res", "oslo/res"], out="cal")
        assert read("cal/calibration.yaml")["patients"] == patients


def test_a_sites_calibration_is_kept_from_the_file_to_send_and_says_that_it_stays(here):
    with pytest.raises(InputError, match=r"submission\.yaml, which is meant to leave"):
        app.calibrate("lyon/res", out="lyon/res", alpha=0.2)
    assert "keep it at the site" in app.calibrate("lyon/res", out="cal", alpha=0.2).read_text()
    assert any("keep it at the site" in each for each in read("cal/calibration.yaml")["about"])


def test_a_stored_range_that_absent_regions_narrowed_is_dropped_or_says_so(here):
    app.calibrate(["lyon/res", "oslo/res"], out="cal")
    stored = read("cal/calibration.yaml") | {"format_version": 1}
    del stored["volumes_where_present"]
    for own, present in zip(stored["regions"].values(), (40, 30, 2), strict=True):
        own["volume"]["patients"] = 40
        own["outer"]["patients"] = own["inner"]["patients"] = present
    ranges = app.apply("lyon/pred", calibration=write("stored.yaml", stored), out="out")
    whole, weaker, none = pd.read_csv(ranges).fillna("").head(3).itertuples()
    assert (whole.volume_high_ml < np.inf, "volume" in whole.note) == (True, False)
    assert (weaker.volume_high_ml < np.inf, "only 87%" in weaker.note) == (True, True)
    assert (none.volume_high_ml, "no useful bound: volume" in none.note) == (np.inf, True)
    assert "fitted on many patients who lack the region" in Path("out/README.txt").read_text()
