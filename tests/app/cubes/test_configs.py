"""The committed configs against what MedPerf 0.3.0 and mlcube 0.0.9 demand of a container."""

import json
import re
import shlex
import tomllib
from pathlib import Path, PurePosixPath

import pytest
import yaml
from packaging.requirements import Requirement

from segrely.app.benchmark.kit import MAX_PARAMETER_BYTES
from segrely.app.cubes import description
from segrely.app.cubes.description import checkout_files
from segrely.app.cubes.entry import parser_of
from segrely.schemas.parameters import read_metrics_parameters, read_model_parameters
from segrely.schemas.study import PRESETS, load_study
from tests.helpers import MLCUBES, pinned_packages

# The inputs and outputs that MedPerf offers each task. A star marks a file.
OFFERED = {
    "prepare": (
        "data_path labels_path",
        "output_path output_labels_path metadata_path report_file*",
    ),
    "sanity_check": ("data_path labels_path metadata_path", ""),
    "statistics": ("data_path labels_path metadata_path", "output_path*"),
    "infer": ("data_path", "output_path"),
    "evaluate": ("predictions labels", "output_path* local_outputs_path"),
}
CUBES = {
    "prep": ["prepare", "sanity_check", "statistics"],
    "model": ["infer"],
    "metrics": ["evaluate"],
}
TASKS = [(cube, task) for cube, tasks in CUBES.items() for task in tasks]


def config(cube, name="container_config.yaml"):
    return yaml.safe_load((MLCUBES / cube / name).read_text())


def volumes(task):
    return task.get("input_volumes", {}) | task.get("output_volumes", {})


@pytest.mark.parametrize("name", checkout_files())
def test_the_committed_files_are_current(name):
    assert (MLCUBES / name).read_text() == checkout_files()[name], "scripts/write_cube_configs.py"


@pytest.mark.parametrize("cube", CUBES)
def test_the_image_is_an_archive_at_a_url_and_the_tasks_make_the_role(cube):
    found = config(cube)
    assert found.keys() == {"container_type", "image", "tasks"}
    assert found["container_type"] == "DockerArchive"
    assert re.fullmatch(r"https://\S+\.tar", found["image"])
    assert list(found["tasks"]) == CUBES[cube]


@pytest.mark.parametrize(("cube", "name"), TASKS)
def test_only_offered_mounts_are_asked_for_with_their_types(cube, name):
    task = config(cube)["tasks"][name]
    inputs, outputs = OFFERED[name]
    inputs += " parameters_file* additional_files"
    for key, offered in (("input_volumes", inputs), ("output_volumes", outputs)):
        asked = {
            mount + {"file": "*", "directory": ""}[volume["type"]]
            for mount, volume in task.get(key, {}).items()
        }
        assert asked <= set(offered.split())
        # No metadata is needed, and it would exist only if `prepare` declared it.
        assert asked >= set(offered.split()) - {"metadata_path", "additional_files"}
        assert "metadata_path" not in asked
    assert ("additional_files" in volumes(task)) == (cube == "model")


@pytest.mark.parametrize(("cube", "name"), TASKS)
def test_mounts_are_absolute_apart_and_clear_of_tmp(cube, name):
    paths = [PurePosixPath(v["mount_path"]) for v in volumes(config(cube)["tasks"][name]).values()]
    assert all(path.is_absolute() for path in paths)
    taken = [*paths, PurePosixPath("/tmp"), PurePosixPath("/opt/segrely")]
    assert all(sum(path.is_relative_to(other) for other in taken) == 1 for path in paths)


@pytest.mark.parametrize(("cube", "name"), TASKS)
def test_the_command_spells_out_every_mount_and_asks_for_no_gpu_or_shared_memory(cube, name):
    task = config(cube)["tasks"][name]
    assert task.keys() <= {"input_volumes", "output_volumes", "run_args"}
    assert task["run_args"].keys() == {"command"}
    parsed = vars(
        parser_of(description.CUBES[cube]).parse_args(shlex.split(task["run_args"]["command"]))
    )
    mounts = {mount: Path(volume["mount_path"]) for mount, volume in volumes(task).items()}
    assert parsed == {"task": name, **mounts}


@pytest.mark.parametrize(("cube", "name"), TASKS)
def test_mlcube_passes_the_same_mounts_and_no_output_shares_a_read_only_folder(cube, name):
    ours = config(cube, "mlcube.yaml")["tasks"][name]
    medperfs = config(cube)["tasks"][name]
    assert ours.keys() == {"parameters"}
    folders = []
    for side, opts in (("input", "ro"), ("output", "rw")):
        listed = ours["parameters"][f"{side}s"]
        assert {mount: (p["type"], p["opts"]) for mount, p in listed.items()} == {
            mount: (v["type"], opts) for mount, v in medperfs.get(f"{side}_volumes", {}).items()
        }
        folders += [p["default"].rpartition("/")[0] for p in listed.values()]
    assert len(set(folders)) == len(folders)


@pytest.mark.parametrize(
    ("cube", "read"),
    [
        ("prep", load_study),
        ("model", read_model_parameters),
        ("metrics", lambda path: read_metrics_parameters(path, PRESETS["quick"])),
    ],
)
def test_parameters_survive_the_server_and_fit_its_index(cube, read, tmp_path):
    parameters = config(cube, "workspace/parameters.yaml")
    assert parameters, "MedPerf mounts no file for empty parameters"
    rewritten = tmp_path / "parameters.yaml"
    rewritten.write_text(yaml.safe_dump(json.loads(json.dumps(parameters))))
    assert read(rewritten) == read(MLCUBES / cube / "workspace/parameters.yaml")
    assert len(json.dumps(parameters)) <= MAX_PARAMETER_BYTES
    assert len(json.dumps([config(cube), parameters])) + 2 * 64 <= 2704


def test_a_number_that_the_server_turned_into_a_string_is_a_number(tmp_path):
    (tmp_path / "p.yaml").write_text("max_cpu_hours: '1e-3'")
    assert read_model_parameters(tmp_path / "p.yaml").max_cpu_hours == 0.001


@pytest.mark.parametrize("cube", CUBES)
def test_the_entry_point_needs_no_working_directory_and_the_base_can_be_replaced(cube):
    text = (MLCUBES / cube / "Dockerfile").read_text()
    entry_point = json.loads(re.search(r"^ENTRYPOINT (.*)", text, re.MULTILINE)[1])
    assert entry_point[0].startswith("/")
    assert entry_point[-1] == cube
    assert re.findall(r"^(?:FROM|WORKDIR|USER) .*", text, re.MULTILINE) == ["FROM ${BASE_IMAGE}"]


def test_the_pins_meet_the_projects_requirements_and_only_the_model_has_torch():
    project = tomllib.loads((MLCUBES.parent / "pyproject.toml").read_text())["project"]
    shared = pinned_packages("requirements.txt") | pinned_packages("metrics/requirements.txt")
    shared |= pinned_packages("model/onnx.txt")
    model = shared | pinned_packages("model/requirements.txt") | pinned_packages("model/torch.txt")
    extras = project["optional-dependencies"]
    needs = {*project["dependencies"], *extras["model"], *extras["onnx"]} - {"segrely[onnx]"}
    for requirement in map(Requirement, needs):
        assert model[requirement.name] in requirement.specifier
    assert not shared.keys() & {"torch", "nnunetv2"}
