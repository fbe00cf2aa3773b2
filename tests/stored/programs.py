"""A program written against release 1. It has to keep working as it is, so do not edit it.

It uses every public function with every argument, and every command with every flag. Each step
starts in a copy of the files that release 1 stored. What is slow, or needs a GPU, a cluster or a
container engine, is driven to a refusal that comes after the arguments are read.

Run it with `python -m tests.stored.programs`.
`test_interface.py` reads the calls from this source, so they are all written out.
"""

import csv
import io
import json
import math
import os
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import nibabel as nib
import numpy as np
import yaml

from segrely import app
from segrely.app import adapter, benchmark, cli, launcher
from segrely.metrics.scores import qu_brats, reliability, segmentation
from segrely.prep import phantoms
from tests.stored.unpacking import unpack

COMMANDS = ("check", "check-gpu", "compare", "demo", "evaluate", "flag", "gap", "pool", "predict")
COMMANDS += ("prepare", "preview", "score", "study", "train", "benchmark")
COMMANDS += ("benchmark build", "benchmark rehearse", "benchmark register")
COMMANDS = ("segrely", *(f"segrely {name}" for name in COMMANDS))
STEPS = []


def step(function):
    STEPS.append(function)
    return function


def printed(program, arguments, status=0):
    """Standard output, or standard error if the program is to fail."""
    out, error, code = io.StringIO(), io.StringIO(), 0
    with (
        redirect_stdout(out),
        redirect_stderr(error),
        mock.patch.object(sys, "argv", ["program", *arguments]),
        mock.patch.dict(os.environ),  # A cube points the caches at a folder that it then removes.
    ):
        try:
            program()
        except SystemExit as stop:
            code = stop.code or 0
    assert code == status, (arguments, code, error.getvalue())
    return (error if status else out).getvalue().strip()


def segrely(line, status=0):
    return printed(launcher.main, shlex.split(line), status)


def cube(line, status=0):
    return printed(
        lambda: runpy.run_module("segrely.app.cubes", run_name="__main__"), line.split(), status
    )


@contextmanager
def refused(words):
    message = "nothing was refused"
    try:
        yield
    except app.InputError as error:
        message = str(error)
    assert words in message, message


def read(path):
    text = Path(path).read_text()
    if str(path).endswith(".csv"):
        return list(csv.DictReader(io.StringIO(text)))
    return json.loads(text) if str(path).endswith(".json") else yaml.load(text, yaml.CSafeLoader)


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def write_small_cohort():
    """One case of a single tile in `scans`. Its reference is in `truth`, with 4 for enhancing."""
    for folder in ("scans", "truth"):
        Path(folder).mkdir()
    inside = np.argwhere(nib.load("raw/Phantom-00000/Phantom-00000-seg.nii.gz").get_fdata())
    box = tuple(slice(max(at - 5, 0), at + 5) for at in inside.mean(axis=0).astype(int))
    for ending in ("t1n", "t1c", "t2w", "t2f", "seg"):
        image = nib.load(f"raw/Phantom-00000/Phantom-00000-{ending}.nii.gz")
        voxels = np.asarray(image.dataobj)[box]
        if ending == "seg":
            nib.save(nib.Nifti1Image(voxels, image.affine), "mask.nii.gz")
            voxels = np.where(voxels == 3, 4, voxels).astype(np.uint8)
        folder = "truth" if ending == "seg" else "scans"
        nib.save(nib.Nifti1Image(voxels, image.affine), f"{folder}/Small-{ending}.nii.gz")
    Path("masks").mkdir()
    shutil.move("mask.nii.gz", "masks/Small.nii.gz")


def add_bad_case():
    shutil.copy("raw/Phantom-00001/Phantom-00001-t1n.nii.gz", "scans/Bad-t1n.nii.gz")


@step
def ask_for_help_and_the_version():
    for command in COMMANDS:
        for flag in ("-h", "--help"):
            words = [*command.split()[1:], flag]
            assert command in printed(lambda words=words: cli.main(words), [])
    assert segrely("--version").startswith("segrely ")
    assert "nowhere" in segrely("check nowhere", status=2)
    with refused("nowhere"):
        segrely("--debug check nowhere")
    with refused("nowhere"):
        segrely("check nowhere --debug")


@step
def make_phantoms():
    phantom = phantoms.make_phantom(seed=7, index=0, spacing_mm=8.0)
    assert len(phantom.scans) == 4
    phantoms.write_phantoms(
        folder=Path("made"), count=1, seed=7, spacing_mm=8.0, brats_grid=False, workers=1
    )
    assert names_in("made") == ["Phantom-00000", "site.yaml"]
    new, old = (nib.load(f"{f}/Phantom-00000/Phantom-00000-seg.nii.gz") for f in ("made", "raw"))
    assert np.array_equal(new.get_fdata(), old.get_fdata())


@step
def score_arrays():
    reference, prediction = np.zeros((2, 12, 12, 12), np.uint8)
    reference[2:6, 2:6, 2:6], prediction[2:6, 2:6, 3:7] = 3, 3
    scores = segmentation.segmentation_scores(
        reference,
        prediction=prediction,
        spacing_mm=(1, 1, 2),
        convention="paper",
        population="met",
        lesions=False,
        image_shape=(20, 20, 20),
    )
    assert (scores["ET"]["dice"], scores["ET"]["hd95"]) == (0.75, 2)
    probability = np.where(prediction, 0.9, 0.1)
    found = reliability.reliability(
        reference == 3,
        probability=probability,
        deviation=np.full_like(probability, 0.1),
        information_root=np.full_like(probability, 0.2),
        voxels=50,
        seed=1,
    )
    assert math.isclose(found.scores["disagreement"], 0.01, rel_tol=1e-3)
    assert math.isclose(found.scores["mutual_information"], 0.04, rel_tol=1e-3)
    assert 0 <= found.scores["ece"] < 1
    filtered = qu_brats.qu_brats(
        reference == 3,
        prediction=prediction == 3,
        uncertainty=np.zeros(reference.shape),
        brain=np.ones(reference.shape, bool),
    )
    assert math.isclose(filtered["qu_score"], 2.75 / 3)


@step
def score_files():
    write_small_cohort()
    scores = app.score(
        "truth",
        prediction="masks",
        scheme="brats2021",
        pred_scheme="brats2023",
        convention="paper",
        population="met",
        out="scores.csv",
        workers=1,
    )
    assert len(scores["cases"]) == 3
    assert {(row["dice"], row["convention"]) for row in read("scores.csv")} == {("1.0", "paper")}
    assert (
        app.score("truth/Small-seg.nii.gz", "masks/Small.nii.gz", scheme="brats2021")["WT"]["dice"]
        == 1
    )
    table = segrely("score truth masks --scheme brats2021 --out again.csv --workers 1")
    assert "WT" in table
    assert len(read("again.csv")) == 3
    text = segrely(
        "score truth/Small-seg.nii.gz masks/Small.nii.gz --json --scheme brats2021 "
        "--pred-scheme=brats2023 --convention leaderboard --population met"
    )
    assert json.loads(text)["ET"]["convention"] == "leaderboard"
    assert json.loads(text)["ET"]["dice"] == 1


@step
def check_folders():
    write_small_cohort()
    assert "1 masks" in app.check("masks", data="scans", pred_scheme="brats2023")
    assert "1 masks" in segrely("check masks --data scans --pred-scheme brats2023")
    add_bad_case()
    summary = app.check(
        folder="scans", scheme="brats2021", study="quick", labels="truth", skip_bad=True, workers=1
    )
    assert "skipped: 1" in summary
    assert "skipped: 1" in segrely(
        "check scans --scheme brats2021 --study quick --labels truth --skip-bad --workers 1"
    )


@step
def preview_a_case():
    write_small_cohort()
    picture = app.preview(
        "scans", out="a.png", case="Small", study="clean", labels="truth", scheme="brats2021"
    )
    assert picture == Path("a.png")
    assert picture.is_file()
    assert "no case 'Large'" in segrely(
        "preview scans --out b.png --case Large --study clean --labels truth --scheme brats2021",
        status=2,
    )


@step
def prepare_a_site():
    write_small_cohort()
    add_bad_case()
    site = app.prepare(
        "scans",
        out="a",
        study="quick",
        scheme="brats2021",
        convention="paper",
        min_cases=3,
        labels="truth",
        skip_bad=True,
        workers=1,
    )
    assert len(names_in(site / "data")) == 3
    assert (
        segrely(
            "prepare scans --out b --study quick --scheme brats2021 --convention paper "
            "--min-cases 3 --labels truth --skip-bad --workers 1"
        )
        == "b"
    )
    for folder in "ab":
        study = read(f"{folder}/labels/preparation.json")["study"]
        assert (study["convention"], study["min_cases"]) == ("paper", 3)


@step
def predict_with_networks():
    write_small_cohort()
    predictions = app.predict(
        "scans",
        models=["trained"],
        out="a",
        study="clean",
        pred_scheme="brats2023",
        mirroring=True,
        average="logits",
        variant="eager",
        stock=False,
        masks_only=False,
        device="cpu",
        workers=1,
    )
    inference = read(predictions / "maps/manifest.json")
    assert (inference["mirroring"], inference["average"]) == (True, "logits")
    assert (
        segrely(
            "predict scans --model trained --out b --study clean --pred-scheme brats2023 "
            "--no-mirroring --average probabilities --variant eager --masks-only --device cpu "
            "--workers 1"
        )
        == "b"
    )
    assert names_in("b") == ["Small.nii.gz"]
    segrely("predict scans --model trained --out c --mirroring --no-masks-only --device cpu")
    assert read("c/maps/manifest.json")["mirroring"] is True
    assert "--stock" in segrely(
        "predict scans --model pair/seed1 --model pair/seed2 --out d --stock --average logits",
        status=2,
    )


def bright_flair(level):
    return lambda scans, spacing_mm: np.float32(0.1 + 0.8 * (scans[[3, 3, 3]] > level))


@step
def predict_with_functions():
    write_small_cohort()
    members = [bright_flair(500), bright_flair(700)]
    out = adapter.predict(
        "scans", members=members, out="a", mutual_information=True, masks_only=False, workers=1
    )
    assert (out / "maps/ensemble/Small-information-WT.nii.gz").is_file()

    def load_members(additional_files, parameters) -> list[adapter.MemberFunction]:
        assert additional_files == Path("pair")
        return [bright_flair(level) for level in parameters["levels"]]

    Path("own.yaml").write_text("levels: [500, 700]\nmasks_only: true\n")
    line = "infer --data_path=scans --parameters_file=own.yaml --additional_files=pair"
    printed(lambda: adapter.main(load_members), [*line.split(), "--output_path=b"])
    assert names_in("b") == ["Small.nii.gz"]


@step
def evaluate_masks():
    write_small_cohort()
    report = app.evaluate(
        "masks",
        labels="truth",
        out="a",
        study="clean",
        scheme="brats2021",
        pred_scheme="brats2023",
        convention="paper",
        min_cases=3,
        workers=1,
    )
    assert report == Path("a/local/report.html")
    assert (
        segrely(
            "evaluate masks --labels truth --out b --study clean --scheme brats2021 "
            "--pred-scheme brats2023 --convention paper --min-cases 3 --workers 1"
        )
        == "b/local/report.html"
    )
    for folder in "ab":
        study = read(f"{folder}/results.yaml")["study"]
        assert (study["convention"], study["min_cases"]) == ("paper", 3)
        assert {row["dice"] for row in read(f"{folder}/local/cases.csv")} == {"1.0"}


@step
def study_a_cohort():
    write_small_cohort()
    add_bad_case()
    report = app.study(
        "scans",
        models="trained",
        out="a",
        study="clean",
        scheme="brats2021",
        pred_scheme="brats2023",
        convention="paper",
        min_cases=3,
        mirroring=True,
        average="logits",
        variant="eager",
        stock=False,
        device="cpu",
        labels="truth",
        skip_bad=True,
        out_of_fold=False,
        held_out=True,
        allow_training_cases=False,
        workers=1,
    )
    assert report == Path("a/local/report.html")
    assert (
        segrely(
            "study scans --model trained --out b --study clean --scheme brats2021 --pred-scheme "
            "brats2023 --convention paper --min-cases 3 --mirroring --average logits "
            "--variant eager --device cpu --labels truth --skip-bad "
            "--allow-training-cases --workers 1"
        )
        == "b/local/report.html"
    )
    for results in (read("a/results.yaml"), read("b/results.yaml")):
        assert (results["study"]["convention"], results["study"]["min_cases"]) == ("paper", 3)
        inference = results["inference"]
        assert (inference["mirroring"], inference["average"]) == (True, "logits")
        assert results["cohort"]["skipped_cases"] == 1


@step
def study_on_a_cluster():
    with refused("one member for each fold"):
        app.study(
            "raw",
            models="trained",
            out="a",
            out_of_fold=True,
            cluster="local",
            cluster_file="cluster.yaml",
            account="lab",
            partition="short",
            time="90m",
            gpus=0,
            shards=2,
        )
    assert "one member for each fold" in segrely(
        "study raw --model trained --out a --out-of-fold --no-mirroring --stock --cluster local "
        "--cluster-file cluster.yaml --account lab --partition short --time 90m --gpus 0 "
        "--shards 2",
        status=2,
    )
    assert "needs its training cases" in segrely(
        "study raw --model pair --out a --held-out", status=2
    )


@step
def run_the_demo():
    with refused("--sites: 0 is too few"):
        app.demo(out="a", cases=1, sites=0, study="clean", device="cpu", workers=1)
    assert "nonesuch" in segrely(
        "demo --out a --cases 1 --sites 1 --study nonesuch --device cpu --workers 1", status=2
    )


@step
def check_a_gpu():
    with refused("finds no cuda:99"):
        app.check_gpu(device="cuda:99", small=True, variants=["eager"], time_stock=False, workers=1)
    assert "finds no cuda:99" in segrely(
        "check-gpu --device cuda:99 --small --variant eager --no-time-stock --workers 1", status=2
    )
    assert "'fast' is unknown" in segrely(
        "check-gpu --variant fast --variant eager --time-stock", status=2
    )


@step
def train_again():
    """Any other value of a setting would be refused, as the folder holds this training."""
    plans = app.train(
        "raw",
        out="trained",
        recipe="tiny",
        folds=None,
        seeds=1,
        seed=5,
        heads="regions",
        dropout=0.1,
        epochs=1,
        steps_per_epoch=2,
        plan_only=True,
        labels="raw",
        scheme="brats2023",
        skip_bad=True,
        device="cpu",
        workers=1,
        cluster="local",
        cluster_file="cluster.yaml",
        account="lab",
        partition="short",
        time="90m",
        gpus=0,
    )
    assert "3d_fullres" in read(plans)["configurations"]
    assert str(plans) == segrely(
        "train raw --out trained --recipe tiny --seeds 1 --seed 5 --heads regions --dropout 0.1 "
        "--epochs 1 --steps-per-epoch 2 --plan-only --labels raw --scheme brats2023 --skip-bad "
        "--device cpu --workers 1 --cluster local --cluster-file cluster.yaml --account lab "
        "--partition short --time 90m --gpus 0"
    )
    assert "--folds: it is 1" in segrely("train raw --out a --folds 1", status=2)


@step
def flag_cases():
    found = app.flag(
        "predictions",
        calibration="results",
        out="a.csv",
        false_alarms=0.4,
        signal="member_dice",
        good_dice=0.2,
        pred_scheme="brats2023",
        workers=1,
    )
    assert (found["signal"], found["false_alarms"], found["good_dice"]) == ("member_dice", 0.4, 0.2)
    assert "at least 0.2" in segrely(
        "flag predictions --calibration results --out b.csv --false-alarms 0.4 "
        "--signal member_dice --good-dice 0.2 --pred-scheme brats2023 --workers 1"
    )
    assert read("a.csv") == read("b.csv")


@step
def compare_models():
    report = app.compare(["plain/pair", "plain/third"], out="a", names=["two", "one"], min_cases=3)
    assert report == Path("a/local/report.html")
    assert (
        segrely("compare plain/pair plain/third --out b --name two --name one --min-cases 3")
        == "b/local/report.html"
    )
    for folder in "ab":
        assert read(f"{folder}/comparison.yaml")["study"]["min_cases"] == 3
        assert {row["model"] for row in read(f"{folder}/local/ranking.csv")} == {"two", "one"}


@step
def pool_sites():
    rows = "plain/pair/results.yaml,lyon,pair\nplain/lagos/results.yaml,lagos,pair\n"
    Path("plain.csv").write_text(f"file,site,model\n{rows}")
    with refused("no model 'fourth'"):
        app.pool(files=[], out="a", manifest="plain.csv", show=["pair", "fourth"])
    assert "no model 'fourth'" in segrely(
        "pool --manifest plain.csv --out a --show fourth --show pair", status=2
    )
    assert (
        segrely("pool plain/pair/results.yaml plain/lagos/results.yaml --out b") == "b/report.html"
    )
    assert read("b/pooled.yaml")["scores"]["single"]["clean"]["WT"]["dice"]["n"] == 10


@step
def measure_a_gap():
    found = app.gap(
        "plain/pair",
        target="plain/third",
        source_group="old",
        target_group="new",
        condition="clean",
    )
    assert (found["condition"], found["matched"]) == ("clean", False)
    text = segrely("gap plain/pair plain/third --source-group old --target-group new --json")
    assert json.loads(text)["regions"]["WT"]["gap"] == found["regions"]["WT"]["gap"]
    assert "no scores for blur-1.0" in segrely(
        "gap plain/pair plain/third --condition blur-1.0", status=2
    )


@step
def build_and_rehearse_a_kit():
    """The engine is looked for last, once all else is checked."""
    Path("wheels").mkdir()
    Path("wheels/some.whl").touch()
    with refused("'steam' is unknown"):
        benchmark.build(
            models=["trained"],
            out="a",
            study="study.yaml",
            pred_scheme="brats2023",
            convention="paper",
            min_cases=3,
            mirroring=True,
            average="logits",
            variant="graphs",
            masks_only=True,
            max_cpu_hours=0.5,
            demo_cases=1,
            sif=True,
            challenge=True,
            engine="steam",
            base_image="localhost/python",
            wheels="wheels",
            torch="torch==2.6.0",
        )
    assert "'steam' is unknown" in segrely(
        "benchmark build --model trained --out a --study study.yaml --pred-scheme brats2023 "
        "--convention paper --min-cases 3 --mirroring --average logits --variant graphs "
        "--masks-only --max-cpu-hours 0.5 --demo-cases 1 --sif --challenge --engine steam "
        "--base-image localhost/python --wheels wheels --torch torch==2.6.0",
        status=2,
    )
    assert "--demo-cases: it is 0" in segrely(
        "benchmark build --model trained --out a --no-mirroring --no-masks-only --demo-cases 0 "
        "--engine steam",
        status=2,
    )
    with refused("'steam' is unknown"):
        benchmark.rehearse("kit", out="a", data="raw", engine="steam", gpus=True)
    assert "'steam' is unknown" in segrely(
        "benchmark rehearse kit --out a --data raw --engine steam --gpus", status=2
    )


@step
def plan_a_registration():
    """The client that is named does not exist, so nothing can reach a server."""
    with redirect_stdout(io.StringIO()) as shown:
        ids = benchmark.register(
            "kit",
            name="Trial",
            url="https://kit.invalid",
            links={"weights.tar.gz": "synapse:syn1"},
            description="A trial",
            sif=True,
            model_only=False,
            gpus=True,
            medperf="./no-medperf",
            dry_run=True,
            yes=True,
        )
    assert ids == {}
    plan = segrely(
        "benchmark register kit --name Trial --url https://kit.invalid --link "
        "weights.tar.gz=synapse:syn1 --description 'A trial' --sif --gpus --medperf ./no-medperf "
        "--dry-run --yes"
    )
    assert plan == shown.getvalue().strip()
    for words in ("--name=Trial", "synapse:syn1", "A trial", ".sif", "./no-medperf --gpus=all"):
        assert words in plan
    alone = segrely(
        "benchmark register kit --name Trial --url https://kit.invalid --model-only "
        "--medperf ./no-medperf --dry-run -y"
    )
    assert "model submit" in alone
    assert "benchmark submit" not in alone


@step
def run_the_cubes():
    write_small_cohort()
    Path("scans/site.yaml").write_text("scheme: brats2021\n")
    Path("clean.yaml").write_text("preset: clean\n")
    cube(
        "prep prepare --data_path=scans --labels_path=truth --parameters_file=clean.yaml "
        "--output_path=data --output_labels_path=labels --report_file=report.yaml"
    )
    assert read("report.yaml")
    site = "--data_path=data --labels_path=labels --parameters_file=clean.yaml"
    # As an image starts it.
    command = [sys.executable, "-m", "segrely.app.cubes", "prep", "sanity_check", *site.split()]
    subprocess.run(command, check=True)
    cube(f"prep statistics {site} --output_path=statistics.yaml")
    assert read("statistics.yaml")
    cube(
        "model infer --data_path=data --parameters_file=kit/model/workspace/parameters.yaml "
        "--additional_files=trained --output_path=a"
    )
    assert len(list(Path("a").glob("*.nii.gz"))) == 1
    assert "no mask in it is named after a sample" in cube(
        "metrics evaluate --predictions=masks --labels=labels --parameters_file=clean.yaml "
        "--output_path=results.yaml --local_outputs_path=local",
        status=2,
    )
    cube("model challenge --input_path=scans --output_path=b --model_path=trained")
    assert names_in("b") == ["Small.nii.gz"]


if __name__ == "__main__":
    for each in STEPS:
        with TemporaryDirectory() as scratch, chdir(scratch):
            unpack(scratch)
            each()
