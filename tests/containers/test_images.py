import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml
from packaging.utils import canonicalize_name

from segrely import app
from segrely.app import benchmark
from segrely.app.benchmark import images
from segrely.app.benchmark.programs import run_command, run_shown
from segrely.app.benchmark.tarballs import unpack
from segrely.app.cubes.description import CUBES, METRICS, MODEL, PREP, image_name
from segrely.app.cubes.tasks import segment
from segrely.core.image.formats import read_volume
from segrely.core.runtime.files import sha256_of
from tests.helpers import MLCUBES, assert_results_agree, pinned_packages

pytestmark = pytest.mark.containers
# Some libraries cannot be unloaded unless they were imported, so it skips Python's shutdown.
LOAD_LIBRARIES = """
import ctypes, os, pathlib
for path in pathlib.Path("/opt/segrely/lib").rglob("*.so"):
    if not path.name.startswith("lib"):
        print(ctypes.CDLL(path), flush=True)
os._exit(0)
"""


def read(path):
    return yaml.safe_load(path.read_text())


@pytest.fixture(scope="module")
def weights(kit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    unpack(kit.root / "upload/weights.tar.gz", folder)
    return folder


@pytest.fixture(scope="module")
def expected(kit, cohort, weights, tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    app.study(cohort, models=weights, out=out, study=kit.root / "prep/workspace/parameters.yaml")
    return read(out / "local/results.yaml")


def archive_of(kit, cube):
    return kit.root / "upload" / kit.image(cube, sif=False)


@pytest.fixture(scope="module", params=[PREP, METRICS], ids=lambda cube: cube.name)
def small(request, kit):
    """A small cube, with the kit's own file in the engine, and not the image that it was from."""
    subprocess.run(["podman", "load", f"--input={archive_of(kit, request.param)}"], check=True)
    return request.param


def python_in(kit, cube, *arguments):
    command = ["podman", "run", "--rm", "--network=none", "--read-only"]
    command += ["--entrypoint=/opt/segrely/bin/python", image_name(cube, kit.image_tag)]
    return subprocess.run([*command, *arguments], check=True, capture_output=True, text=True)


def test_a_small_image_holds_just_the_pinned_packages(kit, small):
    assert archive_of(kit, small).stat().st_size < 0.3e9
    inspect = ["podman", "inspect", "--format={{.Size}}", image_name(small, kit.image_tag)]
    assert int(subprocess.check_output(inspect)) < (0.7e9 if small == PREP else 0.8e9)
    code = "from importlib.metadata import *\nfor d in distributions(): print(d.name, d.version)"
    listed = map(str.split, python_in(kit, small, "-c", code).stdout.splitlines())
    own = pinned_packages("metrics/requirements.txt") if small == METRICS else {}
    found = {canonicalize_name(name): version for name, version in listed}
    assert found == pinned_packages("requirements.txt") | own


def test_each_library_loads_without_its_symbols(kit, small):
    assert "SimpleITK" in python_in(kit, small, "-c", LOAD_LIBRARIES).stdout


def test_nothing_is_compiled_at_the_start(kit, small):
    said = python_in(kit, small, "-v", "-c", "import segrely.app.cubes.tasks").stderr
    read = re.findall(r"^# code object from '?(/[^'\n]*)", said, re.MULTILINE)
    assert {"numpy", "segrely", "json"} <= {part for path in read for part in path.split("/")}
    assert not [path for path in read if not path.endswith(".pyc")]


def test_all_tasks_pass_as_an_unknown_user_without_network_home_or_a_writable_root(
    kit, tmp_path, caplog
):
    if os.getuid():
        pytest.skip("only root can run a container as an unknown user")
    caplog.set_level("INFO", "segrely")
    report = benchmark.rehearse(kit.root, out=tmp_path, engine="podman")
    assert "passed, under podman as the user 54321" in caplog.text
    assert "Projected time on this CPU" in caplog.text
    assert "The data are synthetic" in report.read_text("utf-8")


@pytest.mark.parametrize("platform", ["singularity", "docker"], ids=["sif-if-any", "podman"])
def test_mlcube_runs_the_five_tasks_and_gets_the_results_of_study(
    kit, cohort, weights, expected, tmp_path, platform
):
    mounts = {
        "prepare": [f"data_path={cohort}", f"labels_path={cohort}"],
        "infer": [f"additional_files={weights}"],
    }
    for cube in CUBES.values():
        parameters = f"parameters_file={kit.root / cube.name}/workspace/parameters.yaml"
        # CI lacks the minutes that the model's SIF takes, so there it runs under Podman.
        has_sif = (kit.root / "upload" / kit.image(cube, sif=True)).exists()
        runner = platform if has_sif or cube.name != "model" else "docker"
        for task in cube.tasks:
            command = ["mlcube", "run", f"--mlcube={kit.root / cube.name}", f"--task={task.name}"]
            command += [f"--platform={runner}", f"--workspace={tmp_path}", parameters]
            command += ["-Pdocker.docker=podman"] if runner == "docker" else []
            subprocess.run([*command, *mounts.get(task.name, [])], check=True, timeout=900)
    assert read(tmp_path / "statistics/statistics.yaml")["cases"]["at_least"] == 5
    assert set(read(tmp_path / "report/report.yaml")["status"].values()) == {2}
    assert (tmp_path / "local/report.html").is_file()
    assert read(tmp_path / "results/results.yaml") == read(tmp_path / "local/submission.yaml")
    assert expected["cohort"]["patients"] == 5
    assert_results_agree(read(tmp_path / "local/results.yaml"), expected)


def test_the_example_model_builds_on_the_prep_image_and_runs(kit, cohort, tmp_path):
    example, image = MLCUBES.parent / "examples/intensity_model", "localhost/segrely-example"
    base = f"--build-arg=BASE_IMAGE={image_name(PREP, kit.image_tag)}"
    subprocess.run(["podman", "build", base, f"--tag={image}", example], check=True)
    places = {"data_path": cohort, "output_path": tmp_path / "out", "additional_files": example}
    places["parameters_file"] = example / "parameters.yaml"
    places["output_path"].mkdir()
    options = {"scratch": tmp_path, "user": (os.getuid(), os.getgid()), "gpus": False}
    subprocess.run(run_command("podman", image, *MODEL.tasks, places, **options), check=True)
    assert app.check(tmp_path / "out", data=cohort).startswith("No problem in 5 masks")


def test_the_challenge_image_writes_the_masks_that_its_entry_point_does_outside(
    kit, cohort, weights, tmp_path
):
    if not (kit.root / "challenge.tar").exists():
        pytest.skip("the kit was built without --challenge")
    inside, outside = tmp_path / "inside", tmp_path / "outside"
    inside.mkdir()
    subprocess.run(["podman", "load", f"--input={kit.root}/challenge.tar"], check=True)
    command = ["podman", "run", "--rm", "--network=none"]
    command += [f"--volume={cohort}:/input:ro", f"--volume={inside}:/output"]
    subprocess.run([*command, f"localhost/segrely-challenge:{kit.image_tag}"], check=True)
    segment(input_path=cohort, output_path=outside, model_path=weights)
    names = sorted(path.name for path in inside.iterdir())
    assert names == sorted(f"{case.name}.nii.gz" for case in cohort.iterdir() if case.is_dir())
    for name in names:
        found, wanted = (read_volume(folder / name) for folder in (inside, outside))
        assert found.grid.matches(wanted.grid)
        assert (
            np.count_nonzero(found.stored != wanted.stored) < np.count_nonzero(wanted.stored) / 1000
        )


def test_a_build_from_nothing_gives_the_same_archive(kit, tmp_path, monkeypatch):
    if "SEGRELY_WHEELS" not in os.environ:
        pytest.skip("the kit's options are unknown: run scripts/check-cubes")
    options = images.ImageOptions(
        os.environ["SEGRELY_BASE_IMAGE"], Path(os.environ["SEGRELY_WHEELS"])
    )

    def without_cache(command, **keywords):
        more = ["--no-cache"] if command[1] == "build" else []
        return run_shown([*command[:2], *more, *command[2:]], **keywords)

    monkeypatch.setattr(images, "run_shown", without_cache)
    before = os.umask(0o077)
    try:
        images.build_archive(PREP, options, kit.image_tag, tmp_path / "again", engine="podman")
    finally:
        os.umask(before)
    assert sha256_of(tmp_path / "again") == sha256_of(archive_of(kit, PREP))


def test_the_model_image_has_onnx_runtime_without_its_telemetry(kit):
    program = "import os; assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'; "
    program += "import onnx, onnxruntime; print(onnxruntime.__version__)"
    found = python_in(kit, MODEL, "-c", program).stdout.strip()
    assert found == pinned_packages("model/onnx.txt")["onnxruntime"]
