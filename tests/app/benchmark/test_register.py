import io
import shutil

import pytest

from tests.helpers import file_bytes, hosting

IDS = "prep: 1\nmetrics: 2\nmodel: 1\nbenchmark: 1\n"


@pytest.fixture
def kit(build):
    return build()


@pytest.fixture
def register(cli, kit, medperf):
    with hosting(kit / "upload") as url:
        yield lambda *options: cli(
            "benchmark", "register", kit, "--name=Shift; $(study)", f"--url={url}", *options
        )


def test_a_dry_run_shows_the_server_and_the_commands_and_touches_nothing(register, medperf, kit):
    before = file_bytes(kit)
    code, out, _ = register("--dry-run")
    assert (code, out.count(" submit ")) == (0, 4)
    assert "Server: https://localhost:1" in out
    assert "benchmark submit '--name=Shift; $(study)'" in out
    assert medperf["calls"] == [["profile", "view"]]
    assert file_bytes(kit) == before
    assert "Server: unknown" in register("--dry-run", "--medperf=/no/medperf")[1]


@pytest.mark.parametrize("answer", ["", "\n", "no\n"])
def test_without_a_yes_the_server_is_not_contacted(register, medperf, monkeypatch, answer):
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    code, _, err = register()
    assert code == 2
    assert "Write to https://localhost:1? [y/N]" in err
    assert medperf["calls"] == [["profile", "view"]]


def test_the_benchmark_gets_the_models_id_and_a_second_run_submits_nothing(
    register, medperf, monkeypatch
):
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert register()[:2] == (0, IDS)
    (benchmark,) = medperf["records"]["benchmark"]
    assert (benchmark["name"], benchmark["reference_model"]) == ("Shift; $(study)", 1)
    (model,) = medperf["records"]["model"]
    assert model["container"]["id"] == 3
    assert model["container"]["container_config"]["image"].startswith("http://127.0.0.1")
    assert register("--yes")[:2] == (0, IDS)
    assert len(medperf.calls("submit")) == 4


@pytest.mark.parametrize("name", ["Short", "n" * 41, "n" * 42, "n" * 120])
def test_the_name_that_medperf_shows_above_a_denial_says_how_to_ask(register, medperf, name):
    assert register("--yes", f"--name={name}")[0] == 0
    names = [container["name"] for container in medperf["records"]["container"]]
    assert names[1].endswith("Submit a certificate, then ask the benchmark's owner)")
    assert max(map(len, names)) <= 128


@pytest.mark.parametrize("kind", ["model", "benchmark"])
def test_it_goes_on_where_an_attempt_stopped(register, medperf, kind):
    medperf.set(fail_on=[kind, "submit"])
    code, _, err = register("--yes")
    assert code == 2
    assert "the connection was lost" in err
    medperf.set(fail_on=None)
    assert register("--yes")[:2] == (0, IDS)
    assert len(medperf.calls("submit")) == 5


def test_other_content_needs_another_name_and_shares_the_equal_containers(register, medperf, kit):
    register("--yes")
    (kit / "model/workspace/parameters.yaml").write_text("mirroring: true")
    assert "has the name 'Shift; $(study)-model' already" in register("--yes")[2]
    assert register("--yes", "--name=Second")[1] == "prep: 1\nmetrics: 2\nmodel: 2\nbenchmark: 2\n"
    assert len(medperf.calls("submit")) == 6
    submitted = medperf["records"]["container"][-1]["parameters_config"]
    assert submitted == {"format_version": 1, "mirroring": True}


def test_links_that_only_this_machine_reaches_never_go_to_another_server(register, medperf):
    medperf.set(server="https://medperf.example.org")
    assert "only this machine" in register("--yes")[2]
    assert medperf["calls"] == [["profile", "view"]]


@pytest.mark.parametrize(
    ("options", "change", "cause"),
    [
        (["--url=/srv/kit"], None, "cannot download from it"),
        (["--url=http://127.0.0.1/" + "x" * 250], None, "only 256 characters"),
        (["--link=weights.zip=synapse:syn1"], None, "no file weights.zip"),
        (["--name=" + "x" * 121], None, "Give 1 to 120"),
        (["--sif"], None, "build --sif"),
        (["--medperf=/no/medperf"], None, "no such program"),
        ([], "upload/weights.tar.gz", "changed since the build"),
        ([], "metrics/workspace/parameters.yaml", "conditions or seed differ"),
    ],
)
def test_a_fault_is_found_before_the_first_write(register, medperf, kit, options, change, cause):
    if change:
        (kit / change).write_text("seed: 3")
    code, _, err = register("--yes", *options)
    assert code == 2
    assert cause in err
    assert not medperf.calls("submit")


def test_a_dead_link_or_another_file_is_found_before_the_first_write(register, medperf, tmp_path):
    with hosting(tmp_path) as url:
        link = f"--link=demo.tar.gz={url}/demo.tar.gz"
        assert "404" in register("--yes", link)[2]
        (tmp_path / "demo.tar.gz").write_text("<html>Please log in")
        assert "another file" in register("--yes", link)[2]
    assert not medperf.calls("submit")


def test_a_link_that_the_server_cannot_change_is_not_reported_as_registered(register, medperf):
    medperf.set(fail_on=["benchmark", "submit"])
    register("--yes")
    code, _, err = register("--yes", "--link=weights.tar.gz=synapse:syn1")
    assert code == 2
    assert "in place of synapse:syn1" in err


@pytest.mark.parametrize(
    ("approval", "name", "cause"),
    [("PENDING", "Second", "awaits approval"), ("REJECTED", "First", "rejected")],
)
def test_a_benchmark_that_the_server_holds_back(register, medperf, approval, name, cause):
    medperf.set(approval=approval)
    register("--yes", "--name=First")
    assert cause in register("--yes", f"--name={name}")[2]
    assert len(medperf.calls("submit")) == 4


def test_the_platform_must_be_installed_and_a_model_can_go_alone(register, medperf, programs):
    medperf.set(platform="no-such-engine")
    assert "medperf's platform, and is not installed" in register("--yes")[2]
    medperf.set(platform="docker")
    if not shutil.which("nvidia-smi"):
        assert "no NVIDIA driver" in register("--yes", "--model-only", "--gpus")[2]
    (programs / "nvidia-smi").touch(0o755)
    (programs / "docker").write_text("#!/bin/sh\necho podman version 4.3.1\n")
    assert "ignores the --gpus" in register("--yes", "--model-only", "--gpus")[2]
    (programs / "docker").write_text("#!/bin/sh\necho podman version 5.0.2\n")
    assert register("--yes", "--model-only", "--gpus")[:2] == (0, "model: 1\n")
    assert [call[:2] for call in medperf.calls("submit")] == [["--gpus=all", "model"]]
