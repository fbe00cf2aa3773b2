"""With stand-ins for SLURM's programs."""

import os

import pytest

from segrely.app.cluster import jobs
from segrely.app.cluster.settings import Cluster, cluster_option
from segrely.core.errors import InputError


@pytest.fixture
def program(tmp_path, monkeypatch):
    def write(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    for name in ("sbatch", "srun", "squeue", "scancel"):
        write(name, "")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(jobs, "SHORTEST_PAUSE_SECONDS", 0.0)
    return write


def test_options_beat_the_file_which_beats_the_defaults_and_all_reach_sbatch(program, tmp_path):
    file = tmp_path / "cluster.yaml"
    file.write_text(
        "account: lab\npartition: cpu\ntime: 1.5d\nsetup: [module load cuda]\nsbatch: {qos: long}"
    )
    defaults = {"time": "1h", "gpus": 1, "cpus": 13, "memory_gb": 64}
    cluster = cluster_option("slurm", file, defaults=defaults, partition="gpu", gpus=None)
    program("sbatch", f'cp "$1" {tmp_path}/sent; echo "no such account" >&2; exit 1')
    with pytest.raises(InputError, match="no such account"):
        jobs.run_jobs({"a": int, "b": int}, cluster, tmp_path / "jobs")
    flags = "account=lab partition=gpu time=2160 gres=gpu:1 cpus-per-task=13 mem=64G qos=long"
    expected = {f"#SBATCH --{flag}" for flag in (*flags.split(), "array=0-1%2", "requeue")}
    assert {*expected, "module load cuda"} <= set((tmp_path / "sent").read_text().splitlines())


def test_a_silent_squeue_does_not_pass_for_ended_jobs(program, tmp_path):
    program("sbatch", f"echo . >>{tmp_path}/sent; echo Submitted batch job 7")
    program("squeue", f"[ ! -e {tmp_path}/sent ]")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jobs, "_MOST_UNANSWERED_LOOKS", 8)
        with pytest.raises(InputError, match="The jobs go on"):
            jobs.run_jobs({"a": int}, Cluster("slurm"), tmp_path / "jobs")
    assert (tmp_path / "sent").read_text() == ".\n"


def test_ctrl_c_cancels_the_jobs(program, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    program("sbatch", "echo Submitted batch job 7")
    program("scancel", f'echo "$@" >>{tmp_path}/cancelled')
    monkeypatch.setattr(jobs._Watch, "_look", interrupt)
    with pytest.raises(KeyboardInterrupt):
        jobs.run_jobs({"a": int, "b": int}, Cluster("slurm"), tmp_path / "jobs")
    assert (tmp_path / "cancelled").read_text().split() == ["7_0", "7_1"]


@pytest.mark.parametrize(
    ("kind", "text", "cause"),
    [
        ("pbs", "", "Give slurm or local"),
        (None, "", "Add --cluster"),
        ("local", "partiton: gpu", "Did you mean 'partition'"),
        ("local", "time: 1:30:00", "with a unit"),
        ("local", "time: 1m", "at least 2 minutes"),
        ("local", "gpus: -1", "minimum"),
        ("slurm", "", "no sbatch"),
    ],
)
def test_bad_settings_are_refused(tmp_path, monkeypatch, kind, text, cause):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "cluster.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        cluster_option(kind, tmp_path / "cluster.yaml")
