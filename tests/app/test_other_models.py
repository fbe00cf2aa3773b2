"""The adapter, its example, and `segrely check` on what models write."""

import json
import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import yaml
from scipy import special, stats

from segrely import app
from segrely.app import adapter
from segrely.core.errors import InputError
from tests.helpers import MLCUBES, load, map_values, reorient, save

EXAMPLE = MLCUBES.parent / "examples" / "intensity_model"
CASE = "Phantom-00000"
WITHOUT_TORCH = (
    "import runpy, sys; sys.modules['torch'] = None; sys.argv.pop(0); "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


def run_example(cohort, out, parameters):
    command = [sys.executable, "-c", WITHOUT_TORCH, EXAMPLE / "model.py", "infer"]
    command += [f"--data_path={cohort}", f"--output_path={out}", f"--additional_files={EXAMPLE}"]
    subprocess.run([*command, f"--parameters_file={parameters}"], check=True)
    return out


@pytest.fixture(scope="module")
def predictions(cohort, tmp_path_factory):
    return run_example(cohort, tmp_path_factory.mktemp("example"), EXAMPLE / "parameters.yaml")


@pytest.fixture(scope="module")
def probabilities(cohort, tmp_path_factory):
    root = tmp_path_factory.mktemp("probabilities")
    parameters = root / "parameters.yaml"
    parameters.write_text((EXAMPLE / "parameters.yaml").read_text() + "log_odds: false\n")
    return run_example(cohort, root / "out", parameters)


def test_the_example_runs_as_a_cube_without_torch_and_earns_every_score(
    predictions, cohort, tmp_path, cli
):
    code, out, _ = cli("check", predictions, "--data", cohort)
    assert (code, out) == (0, "No problem in 5 masks, with maps of disagreement, probability.\n")
    app.evaluate(predictions, labels=cohort, out=tmp_path, min_cases=5)
    results = yaml.safe_load((tmp_path / "local/results.yaml").read_text())
    assert results["inference"]["passes"] == {"single": 1, "ensemble": 3}
    scores = results["scores"]["ensemble"]["clean"]["WT"]
    assert scores["dice"]["mean"] > 0.7
    assert scores["auroc_disagreement"]["mean"] > 0.5


def test_a_function_sees_lps_arrays_and_its_maps_return_to_the_inputs_axes(cohort, tmp_path):
    case = shutil.copytree(cohort / CASE, tmp_path / "raw" / CASE)
    for path in case.iterdir():
        reorient(path, "SRA")
    flair = load(cohort / CASE / f"{CASE}-t2f.nii.gz")

    def member(threshold):
        def run(scans, spacing_mm):
            assert (scans[3] == flair).all()
            assert spacing_mm == (4, 4, 4)
            scans /= flair.max()
            return special.expit(9 * (scans[[3, 3, 3]] - threshold))

        return run

    out = adapter.predict(
        case,
        members=[member(0.5), member(0.7)],
        out=tmp_path / "out",
        mutual_information=True,
        log_odds=False,
    )
    turned = load(case / f"{CASE}-t2f.nii.gz") / flair.max()
    members = special.expit(9 * (turned - np.reshape([0.5, 0.7], (2, 1, 1, 1))))
    entropies = [stats.bernoulli(p).entropy() / np.log(2) for p in (members.mean(axis=0), members)]
    expected = {
        "probability": members.mean(axis=0),
        "disagreement": members.std(axis=0),
        "information": np.sqrt(entropies[0] - entropies[1].mean(axis=0)),
    }
    members_again = {"members": [member(0.5), member(0.7)], "mutual_information": True}
    small = adapter.predict(case, out=tmp_path / "small", **members_again)
    for kind, values in expected.items():
        found = load(out / f"maps/ensemble/{CASE}-{kind}-TC.nii.gz")
        np.testing.assert_allclose(found, values, atol=1e-4)
        path = small / f"maps/ensemble/{CASE}-{kind}-TC-logodds.nii.gz"
        np.testing.assert_allclose(map_values(path, out / f"{CASE}.nii.gz"), values, atol=0.008)
    manifests = (json.loads((each / "maps/manifest.json").read_text()) for each in (out, small))
    assert [manifest["format_version"] for manifest in manifests] == [1, 2]
    assert (load(out / f"{CASE}.nii.gz") == 3 * (members.mean(axis=0) > 0.5)).all()
    timings = json.loads((out / "maps/timings.json").read_text())
    assert timings["stage_seconds"].keys() >= {"reading", "network", "writing"}


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda scans: scans[:3], "not logits"),
        (lambda scans: np.full_like(scans, np.nan), "NaN"),
        (lambda scans: np.zeros_like(scans).transpose(0, 3, 2, 1), r"shape \(4, 38, 48, 40\)"),
        (lambda scans: np.zeros_like(scans, np.float16), "float16"),
        (np.zeros_like, "add up to 1"),
    ],
)
def test_a_faulty_function_is_named_with_its_case(cohort, tmp_path, function, cause):
    with pytest.raises(InputError, match=f"(?s)member 1 on {CASE}.*{cause}"):
        adapter.predict(cohort / CASE, members=[lambda scans, _: function(scans)], out=tmp_path)


SPREAD = f"maps/ensemble/{CASE}-disagreement-WT.nii.gz"
WT, TC = (f"maps/ensemble/{CASE}-probability-{region}.nii.gz" for region in ("WT", "TC"))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (WT, lambda p, _: special.logit(p.clip(1e-4, 0.9999)), "not logits"),
        (WT, lambda p, _: np.where(p > 0.9, np.nan, p), "holds NaN"),
        (WT, lambda p, _: p.T, "axes seem to be in reverse order"),
        (WT, lambda p, _: p[::-1], "fits it flipped left to right"),
        (WT, lambda p, _: 1 - p, "contradicts the mask"),
        (TC, lambda p, folder: load(folder / WT), "but fits its WT"),
        (WT, lambda p, _: np.rint(p * 255).astype(np.uint8), "8 bits"),
        (WT, lambda p, _: np.rint(p * 255) / 255, "8 bits"),
        (WT, lambda p, _: np.rint(p), "only 0 and 1"),
        (SPREAD, lambda sd, _: sd[::-1, ::-1], "larger than the probabilities allow"),
        (SPREAD, lambda sd, _: np.rint(sd * 255) / 255, "8 bits"),
        (f"{CASE}.nii.gz", lambda mask, _: mask * 2, "stray label"),
        (f"{CASE}.nii.gz", lambda mask, _: 2.0 * (mask == 0), "outside the brain"),
    ],
)
def test_check_finds_each_fault_and_names_its_file(
    probabilities, cohort, tmp_path, cli, name, change, cause
):
    folder = shutil.copytree(probabilities, tmp_path / "predictions")
    save(folder / name, change(load(folder / name), folder), nib.load(folder / name).affine)
    (folder / "Phantom-00004.nii.gz").unlink()
    code, _, err = cli("check", folder, "--data", cohort)
    assert code == 2
    assert "Phantom-00004.nii.gz: it is missing" in err
    assert any(cause in problem for problem in err.split("\n- ") if f"{folder / name}:" in problem)


def test_maps_that_would_be_lost_or_misread_do_not_pass_in_silence(
    probabilities, cohort, tmp_path, cli
):
    folder = shutil.copytree(probabilities, tmp_path / "predictions")
    (folder / "maps/manifest.json").unlink()
    (folder / "maps/single").rename(folder / "maps/mine")
    save(folder / WT, 1 - load(folder / WT), nib.load(folder / WT).affine)
    assert "mine/Phantom-00000.nii.gz: it would not be read" in cli("check", folder)[2]
    code, _, warnings = cli("evaluate", folder, "--labels", cohort / CASE, "--out", tmp_path / "o")
    assert code == 2
    assert "it is not scored" in warnings
    assert "probability-WT.nii.gz: it contradicts the mask" in warnings
    for path in folder.glob("maps/ensemble/*probability*"):
        path.unlink()
    assert "no probabilities to judge them by" in cli("check", folder)[2]


def test_check_knows_a_reversed_brats_grid_and_a_raw_cohort(raw, tmp_path):
    save(tmp_path / "masks" / "a.nii.gz", np.zeros((155, 240, 240), np.uint8))
    with pytest.raises(InputError, match="axes in reverse order"):
        app.check(tmp_path / "masks")
    verdict, estimate, *_ = app.check(raw).splitlines()
    assert verdict == "No problem in 5 cases."
    assert "for 60 samples" in estimate
    assert "projected to take 1:15:00 of CPU time" in estimate
    # 5 samples of 25 s a pass: one plain pass, and eight flips for each of three members.
    (study := tmp_path / "study.yaml").write_text(
        "conditions: [clean]\npredictors: [single, ensemble_mirrored]"
    )
    assert "projected to take 0:52:05 of CPU time" in app.check(raw, study=study)
    scan = raw / CASE / f"{CASE}-t1n.nii.gz"
    scan.write_bytes(scan.read_bytes()[:9000])
    with pytest.raises(InputError, match="cannot be read"):
        app.check(raw)


def test_the_wrapper_gives_a_brats_program_its_names_and_a_folder_to_write_in(cohort, tmp_path):
    (program := tmp_path / "program.py").write_text(
        "import pathlib, shutil, sys\n"
        "data, out = (pathlib.Path(word.split('=')[1]) for word in sys.argv[-2:])\n"
        "assert sys.argv[1:3] == ['infer', '--weights=w']\n"
        "for case in data.glob('BraTS-GLI-?????-000'):\n"
        "    shutil.move(case / f'{case.name}-seg.nii.gz', out / f'seg-{case.name}.nii.gz')\n"
    )
    (out := tmp_path / "out").mkdir()
    wrapped = [
        sys.executable,
        EXAMPLE.with_name("wrapped_brats") / "wrap.py",
        "BraTS-GLI",
        sys.executable,
        program,
    ]
    subprocess.run(
        [*wrapped, "infer", f"--data_path={cohort}", f"--output_path={out}", "--weights=w"],
        check=True,
    )
    assert [row["dice"] for row in app.score(cohort, out)["cases"]] == [1] * 15
