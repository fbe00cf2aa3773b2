"""`segrely score`, and the faults that users of other scorers have reported."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from segrely import app
from segrely.app.scoring.pairing import pair_files
from segrely.core.errors import InputError
from segrely.metrics.scores.qu_brats import qu_brats
from segrely.metrics.scores.reliability import reliability
from tests.helpers import LPS, load, reorient, rewrite, save

GOLDEN = Path(__file__).parents[2] / "golden"


def golden(name):
    return GOLDEN / f"{name}_ref.nii.gz", GOLDEN / f"{name}_pred.nii.gz"


def folders(root, names):
    for number, name in enumerate(names):
        for side, path in zip(("ref", "pred"), golden(name), strict=True):
            (root / side).mkdir(exist_ok=True)
            shutil.copy(path, root / side / f"case-{number:03d}.nii.gz")
    (root / "ref/site.yaml").write_text("scheme: brats2023")
    return root / "ref", root / "pred"


@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("pred_empty", {"dice": 0, "hd95": 374, "status": "pred_empty"}),
        ("et_false_4_voxels", {"dice": 0, "hd95": 374, "fp": 1}),
        ("et_absent_both", {"hd95": 0, "status": "both_empty"}),
        ("pooled_vs_directed", {"hd95": 25.14}),
        ("shift_one", {"nsd_1": 1, "nsd_0.5": 0.666}),
        ("aniso_shift_z", {"hd95": 6, "lesion_hd95": 6}),
        ("bridge", {"tp": 2, "fp": 0, "fn": 0}),
        ("split", {"tp": 1, "fp": 0, "fn": 0}),
        ("false_1_voxel", {"lesion_dice": 0.5, "lesion_hd95": 187, "fp_volume_mm3": 1}),
    ],
)
def test_reported_faults_have_their_right_values(name, right):
    scores = app.score(*golden(name))["ET"]
    assert {key: scores[key] for key in right} == pytest.approx(right, abs=0.005)


def test_the_papers_penalty_is_the_diagonal_of_the_whole_image(tmp_path):
    diagonal = np.linalg.norm(load(golden("pred_empty")[0]).shape)
    files = app.score(*golden("pred_empty"), convention="paper")["ET"]
    row = app.score(*folders(tmp_path, ["pred_empty"]), convention="paper")["cases"][2]
    assert [files["hd95"], row["hd95"], row["lesion_hd95"]] == pytest.approx([diagonal] * 3)


def test_a_confidence_of_one_is_in_the_last_bin():
    ece = reliability(np.array([[[True, False]]]), np.array([[[0.95, 1.0]]])).scores["ece"]
    assert ece == pytest.approx(0.475)


def test_exchanged_labels_get_a_refusal_that_names_the_mending_scheme(tmp_path, cli):
    reference, prediction = folders(tmp_path, ["identical"])
    path = prediction / "case-000.nii.gz"
    assert "Warning" not in cli("score", reference / path.name, path)[2]
    rewrite(path, lambda labels: np.array([0, 2, 1, 3], np.uint8)[labels])
    assert cli("score", reference / path.name, path)[0] == 2
    _, out, err = cli("score", reference / path.name, path, "--json", "--allow", "unfit-labels")
    assert json.loads(out)["TC"]["dice"] == pytest.approx(0.414, abs=0.001)
    hint = "--pred-scheme core=2,oedema=1,enhancing=3"
    assert hint in err
    assert hint in cli("score", reference, prediction)[2]
    assert hint in cli("evaluate", prediction, "--labels", reference, "--out", tmp_path / "out")[2]
    _, out, err = cli("score", reference / path.name, path, "--json", *hint.split())
    assert ([scores["dice"] for scores in json.loads(out).values()], "Warning" in err) == (
        [1] * 3,
        False,
    )


def test_probabilities_with_reversed_axes_on_a_cubic_grid_are_refused(tmp_path, cli):
    labels = np.zeros((12, 12, 12), np.uint8)
    labels[1:4, 4:8, 7:11] = 3
    save(tmp_path / "ref/a-seg.nii.gz", labels)
    save(tmp_path / "pred/a.nii.gz", labels)
    for region in ("WT", "TC", "ET"):
        save(
            tmp_path / f"pred/maps/single/a-probability-{region}.nii.gz",
            0.3 * labels.T.astype(np.float32),
        )
    code, _, err = cli(
        "evaluate", tmp_path / "pred", "--labels", tmp_path / "ref", "--out", tmp_path / "o"
    )
    assert (code, "axes in reverse order" in err) == (2, True)


@pytest.mark.parametrize("convention", ["brats2023", "leaderboard", "paper"])
def test_another_type_axis_order_or_orientation_scores_the_same(tmp_path, convention):
    expected = app.score(*golden("aniso_shift_z"), convention=convention)
    paths = [Path(shutil.copy(path, tmp_path)) for path in golden("aniso_shift_z")]
    rewrite(paths[1], lambda labels: labels.astype(">f8"))
    reorient(paths[0], "PIR")
    reorient(paths[1], "SLA")
    assert app.score(*paths, convention=convention) == expected


def test_another_grid_is_refused_with_both_named(tmp_path, cli):
    reference, prediction = folders(tmp_path, ["identical", "identical"])
    path = prediction / "case-001.nii.gz"
    save(path, load(path), nib.load(path).affine @ np.diag([1, 1, 2, 1]))
    for arguments in ((reference / path.name, path), (reference, prediction)):
        code, _, err = cli("score", *arguments)
        assert (code, "1×1×2 mm" in err, "1×1×1 mm" in err) == (2, True, True)


def test_json_has_null_for_infinity_and_the_leaderboard_warns_of_other_voxels(cli):
    scores = json.loads(
        cli("score", *golden("pred_empty"), "--json", "--convention", "leaderboard")[1]
    )
    assert (scores["ET"]["hd95"], scores["ET"]["convention"]) == (None, "leaderboard")
    assert "not 1 mm" in cli("score", *golden("aniso_shift_z"), "--convention", "leaderboard")[2]


@pytest.mark.parametrize(("convention", "penalty"), [("brats2023", 374), ("leaderboard", 373)])
def test_missing_empty_and_unreadable_predictions_stay_in_the_mean(tmp_path, convention, penalty):
    reference, prediction = folders(
        tmp_path, ["identical", "pred_empty", "both_empty", "identical"]
    )
    (prediction / "case-002.nii.gz").unlink()
    (damaged := prediction / "case-003.nii.gz").write_bytes(damaged.read_bytes()[:-40])
    shutil.copy(prediction / "case-000.nii.gz", prediction / "case-777.nii.gz")
    found = app.score(
        reference, prediction, convention=convention, out=tmp_path / "all.csv", workers=2
    )
    assert [found[key] for key in ("n", "missing", "unreadable", "unpaired")] == [4, 1, 1, 1]
    assert [found["summary"]["ET"][m]["mean"] for m in ("dice", "hd95")] == [0.25, 0.75 * penalty]
    table = pd.read_csv(tmp_path / "all.csv")
    assert table.loc[table["region"] == "ET", "status"].tolist() == [
        "ok",
        "pred_empty",
        "missing",
        "unreadable",
    ]
    app.evaluate(prediction, labels=reference, out=tmp_path / "out", convention=convention)
    columns = ["status", "dice", "hd95", "lesion_hd95", "f1", "convention"]
    evaluated = pd.read_csv(tmp_path / "out/local/cases.csv")
    assert evaluated[columns].equals(
        table.sort_values(["case", "region"], ignore_index=True)[columns]
    )


def paired(cases, names):
    found, _ = pair_files(dict.fromkeys(cases, Path()), [Path(f"{name}.nii.gz") for name in names])
    return {case: str(path).removesuffix(".nii.gz") for case, path in found.items()}


@pytest.mark.parametrize(
    "right",
    [
        {"BraTS-MET-00132-000": "00132-000", "BraTS-MET-00217-000": "SEG-00217-000"}
        | {"BraTS-MET-00217-001": "BraTS-MET_00217-001"},
        {"BraTS2024_PED-00001-000": "BraTS2024_PED-00001-000_pred"},
        {"Brats18_CBICA_AME_1": "brats18_cbica_ame_1", "Brats18_CBICA_AVG_1": "AVG_1"},
        {"BraTS20_Training_001": "case_1", "BraTS20_Training_011": "case_11"},
        {
            "BraTS-GLI-00005-000": "unet2_00005-000_fold0",
            "BraTS-GLI-00006-000": "unet2_00006-000_fold0",
        },
        {"alpha": "alpha/seg", "beta": "Beta_mask"},
        {"case_99": "case_99_fold0", "case_100": "case_100_fold0", "case_9": "case_9_fold0"},
        {"alice": "alice_unet", "BraTS19_CBICA_AAB_1": "BraTS19_CBICA_AAB_1_unet"},
        {"BraTS20_Training_001": "unet_001", "BraTS20_Training_002": "unet_002"},
    ],
)
def test_files_pair_as_people_name_them(right):
    assert paired(right, right.values()) == right


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("BraTS-GLI-00002-000", "BraTS-SSA-00002-000"),
        ("BraTS-GLI-00002-000", "BraTS-GLI-00002-001"),
        ("Brats18_CBICA_AME_1", "Brats18_CBICA_AVG_1"),
        ("BraTS2021_00006", "BraTS20_Training_006"),
        ("BraTS-MET-00630-001", "001"),
        ("BraTS20_Training_001", "BraTS20_Validation_001"),
        ("sub-01_ses-pre", "sub-01_ses-post"),
        ("UCSF-PDGM-0004", "EGD-0004"),
        ("BraTS2021_00002", "BraTS-MET-00002-000"),
        ("BraTS-GoAT-00002", "BraTS2021_00002"),
        ("BraTS-MEN-RT-0002-1", "BraTS-MEN-00002-001"),
        ("P-007", "P-007-001"),
    ],
)
def test_another_cases_prediction_is_not_taken(case, name):
    assert paired([case, "X_9"], [name, "X_9"]) == {"X_9": "X_9"}
    assert paired([case], [name]) == {}


def test_a_pairing_by_numbers_is_shown(caplog):
    paired(["P-007"], ["p_007_seg"])
    assert not caplog.text
    paired(["P-007"], ["7"])
    assert "7.nii.gz with P-007" in caplog.text


def test_folders_follow_the_sites_patterns_and_agree_with_files_on_the_population(tmp_path):
    name = "BraTS-MET-00001-000"
    reference, prediction = (load(path) for path in golden("shift_one"))
    own = save(tmp_path / f"ref/{name}/final.nii.gz", reference)
    save(tmp_path / f"ref/{name}/seg.nii.gz", prediction)
    predicted = save(tmp_path / f"pred/{name}.nii.gz", prediction)
    (tmp_path / "ref/site.yaml").write_text("patterns: {seg: final.nii.gz}")
    row = app.score(tmp_path / "ref", tmp_path / "pred")["cases"][0]
    assert (row["dice"] < 1, row["population"]) == (True, "met")
    assert row.items() >= app.score(own, predicted)["WT"].items()


def test_a_cavity_is_never_guessed_to_be_enhancing(tmp_path):
    cavity = np.arange(64, dtype=np.uint8).reshape(4, 4, 4) % 3 * 2
    reference = save(tmp_path / "BraTS-GLI-02063-100-seg.nii.gz", cavity)
    prediction = save(tmp_path / "02063-100.nii.gz", cavity)
    assert app.score(reference, prediction)["ET"]["status"] == "both_empty"
    for number, labels in enumerate([cavity, np.minimum(cavity, 3)]):
        save(tmp_path / f"ref/p{number}.nii.gz", labels)
    with pytest.raises(InputError, match="4 is ambiguous"):
        app.score(tmp_path / "ref", tmp_path / "ref")
    (tmp_path / "ref/site.yaml").write_text("scheme: brats2024")
    assert app.score(tmp_path / "ref", tmp_path / "ref")["summary"]["ET"]["dice"]["mean"] == 1


def test_what_predict_wrote_has_the_labels_of_brats2023_under_any_name(tmp_path):
    labels = load(golden("identical")[0]).astype(np.uint8)
    reference = save(tmp_path / "BRATS_001.nii.gz", np.array([0, 2, 1, 3], np.uint8)[labels])
    prediction = save(tmp_path / "pred/BRATS_001.nii.gz", labels)
    assert app.score(reference, prediction, allow="unfit-labels")["TC"]["dice"] < 1
    (tmp_path / "pred/maps").mkdir()
    (tmp_path / "pred/maps/manifest.json").write_text("{}")
    assert app.score(reference, prediction)["TC"]["dice"] == 1


def test_a_spacing_with_a_rounding_error_scores_as_the_round_one(tmp_path):
    affine = LPS @ np.diag([1.0000001] * 3 + [1])
    paths = [save(tmp_path / path.name, load(path), affine) for path in golden("shift_one")]
    assert nib.load(paths[0]).header.get_zooms()[0] > 1
    assert app.score(*paths) == app.score(*golden("shift_one"))


@pytest.mark.parametrize(
    ("cases", "names"),
    [
        (["BraTS-GLI-00002-000", "BraTS-SSA-00002-000"], ["00002-000"]),
        (["P-007"], ["P-007", "007_pred"]),
    ],
)
def test_an_ambiguous_pairing_is_refused(cases, names):
    with pytest.raises(InputError, match="ambiguous"):
        paired(cases, names)


@pytest.mark.real_cases
def test_the_official_examples_pair_and_give_their_dice(test_data):
    pairs = test_data / "data/pairs"
    found = app.score(pairs / "met_official/ref", pairs / "met_official/pred")
    listed = pd.read_csv(pairs / "PAIRS.tsv", sep="\t").query("set == 'met_official'")
    ours = {row["case"]: row["dice"] for row in found["cases"] if row["region"] == "TC"}
    assert ours == pytest.approx(
        dict(zip(listed["case"], listed["dice_tc"], strict=True)), abs=1e-6
    )


def test_qu_brats_files_are_scored_beside_the_mask(tmp_path):
    random, name = np.random.RandomState(0), "BraTS19_X_1"
    true, predicted = random.choice([0, 1, 2, 4], (2, 8, 7, 6)).astype(np.uint8)
    maps = random.randint(0, 101, (3, 8, 7, 6)).astype(np.uint8)
    reference = save(tmp_path / f"ref/{name}_seg.nii.gz", true)
    prediction = save(tmp_path / f"pred/{name}.nii.gz", predicted)
    for ending, values in zip(("whole", "core", "enhance"), maps, strict=True):
        save(tmp_path / f"pred/{name}_unc_{ending}.nii.gz", values, LPS)
    with pytest.raises(InputError, match="needs a brain mask"):
        app.score(reference, prediction)
    scan = random.randint(0, 3, true.shape).astype(np.int16)
    save(tmp_path / f"ref/{name}_t1.nii.gz", scan)
    expected = qu_brats(np.isin(true, (1, 4)), np.isin(predicted, (1, 4)), maps[1], scan > 0)
    assert app.score(reference, prediction)["TC"].items() >= expected.items()
    summary = app.score(reference.parent, prediction.parent)["summary"]
    assert summary["TC"]["qu_score"]["mean"] == expected["qu_score"]
    save(tmp_path / "ref/BraTS19_X_2_seg.nii.gz", true)
    summary = app.score(reference.parent, prediction.parent)["summary"]
    assert summary["TC"]["qu_score"]["mean"] == expected["qu_score"] / 2
