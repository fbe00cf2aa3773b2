import json
import subprocess
import sys

import numpy as np
import pytest

from segrely.app.cli import main
from segrely.core.errors import InputError
from tests.helpers import DEMO_ENSEMBLE, file_bytes, rewrite

SCORE = "import sys; from segrely import app; app.score(*sys.argv[1:])"
LAUNCH = "from segrely.app.launcher import main; main()"
WITHOUT_TORCH = """
from importlib.machinery import PathFinder
find = PathFinder.find_spec
hidden = ("torch", "nnunetv2")
PathFinder.find_spec = lambda name, *rest: None if name in hidden else find(name, *rest)
from segrely.app.cli import main
main()
"""


def set_a_voxel(value, dtype):
    def change(array):
        array = array.astype(dtype)
        array[20, 20, 20] = value
        return array

    return change


@pytest.mark.parametrize("command", [["prepare"], ["study", "--model", DEMO_ENSEMBLE]])
@pytest.mark.parametrize(
    ("ending", "change", "cause"),
    [
        ("t2f", None, "no FLAIR scan"),
        ("t1c", lambda array: array[1:], "its grid (39×48×38"),
        ("seg", lambda array: array[:, 1:], "its grid (40×47×38"),
        ("seg", set_a_voxel(7, np.uint8), "stray label 7"),
        ("t2w", set_a_voxel(np.nan, np.float32), "NaN"),
        ("t1n", np.zeros_like, "every voxel is 0"),
    ],
)
def test_a_bad_case_exits_with_2_and_the_file_cause_and_fix(
    cli, raw, tmp_path, command, ending, change, cause
):
    path = raw / "Phantom-00000" / f"Phantom-00000-{ending}.nii.gz"
    rewrite(path, change) if change else path.unlink()
    before = file_bytes(raw)
    code, out, err = cli(*command, raw, "--out", tmp_path / "out")
    assert (code, out) == (2, "")
    for words in (path.name, cause, "Fix: "):
        assert words in err
    assert file_bytes(raw) == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--study", "fast"], "neither a preset nor a file"),
        (["--scheme", "brats"], "not a label scheme"),
        (["--convention", "mine"], "is unknown"),
        (["--device", "cuda:99"], "finds no cuda:99"),
        (["--model", "nowhere"], "nowhere: no such folder"),
    ],
)
def test_a_bad_option_is_explained(cli, cohort, tmp_path, options, cause):
    code, _, err = cli("study", cohort, "--model", DEMO_ENSEMBLE, "--out", tmp_path, *options)
    assert code == 2
    assert cause in err


def test_prepare_keeps_out_of_the_raw_folder_and_of_other_peoples_files(cli, raw, tmp_path):
    assert "overlaps" in cli("prepare", raw, "--out", raw / "site")[2]
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "thesis.tex").write_text("text")
    assert "in the way" in cli("prepare", raw, "--out", tmp_path)[2]
    assert (tmp_path / "data" / "thesis.tex").exists()


def test_site_yaml_declares_the_scheme_and_raises_min_cases(cli, raw, tmp_path):
    for path in raw.rglob("*-seg.nii.gz"):
        rewrite(path, lambda labels: labels + (labels == 3))
    (raw / "site.yaml").write_text("scheme: brats2021\nmin_cases: 6\n")
    code, _, err = cli("prepare", raw, "--out", tmp_path / "site", "--study", "clean")
    assert (code, "Label schemes: brats2021 (5)" in err) == (0, True)
    (tmp_path / "masks").mkdir()
    for path in (tmp_path / "site" / "labels").glob("*-seg.nii.gz"):
        (tmp_path / "masks" / path.name.replace("-seg", "")).symlink_to(path)
    options = ("--labels", tmp_path / "site", "--out", tmp_path / "results", "--min-cases", 1)
    code, _, err = cli("evaluate", tmp_path / "masks", *options)
    assert (code, "min_cases is 6" in err) == (0, True)


def test_debug_shows_the_traceback(tmp_path):
    with pytest.raises(InputError):
        main(["prepare", str(tmp_path / "nowhere"), "--out", str(tmp_path / "out"), "--debug"])


def test_score_prints_a_table_or_json(cli, cohort):
    reference = cohort / "Phantom-00003" / "Phantom-00003-seg.nii.gz"
    scores = json.loads(cli("score", reference, reference, "--json")[1])
    assert (scores["WT"]["dice"], scores["ET"]["status"]) == (1, "both_empty")
    assert cli("score", reference, reference)[1].split()[:6] == (
        ["brats2023", "WT", "TC", "ET", "dice", "1.0000"]
    )


@pytest.mark.parametrize(
    "options", [[], ["--json", "--convention=paper"], ["--population", "x"], ["--jsno"]]
)
def test_the_program_scores_two_files_as_typer_would_and_without_it(cli, cohort, options):
    masks = [cohort / f"Phantom-0000{n}" / f"Phantom-0000{n}-seg.nii.gz" for n in (1, 2)]
    arguments = ["score", masks[0], *options, masks[1]]
    program = [sys.executable, "-Ximporttime", "-c", LAUNCH]
    done = subprocess.run([*program, *arguments], capture_output=True, text=True)
    code, out, err = cli(*arguments)
    assert (done.returncode, done.stdout) == (code, out)
    assert err.splitlines()[-1] in done.stderr
    assert ("typer" in done.stderr) == (options == ["--jsno"])
    assert "pydantic" not in done.stderr or options == ["--jsno"]


def test_folders_are_scored_without_pydantic_though_they_have_a_site_file(cohort):
    program = [sys.executable, "-Ximporttime", "-c", SCORE]
    done = subprocess.run([*program, cohort, cohort], capture_output=True, text=True)
    assert (done.returncode, "pydantic" in done.stderr) == (0, False)


@pytest.mark.slow
def test_without_torch_only_the_model_commands_stop_and_they_name_the_extra(cohort, tmp_path):
    def without_torch(*arguments):
        return subprocess.run(
            [sys.executable, "-c", WITHOUT_TORCH, *arguments], capture_output=True, text=True
        )

    assert without_torch("prepare", cohort, "--out", tmp_path, "--study", "clean").returncode == 0
    model = (cohort, "--model", DEMO_ENSEMBLE)
    for command in (["demo"], ["predict", *model], ["study", *model]):
        stopped = without_torch(*command, "--out", tmp_path / "out")
        assert (stopped.returncode, "segrely[model]" in stopped.stderr) == (2, True)
