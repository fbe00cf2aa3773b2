import subprocess
from functools import partial

import pytest

from segrely.app.cluster.jobs import ClusterJob, JobsFailed, run_jobs, scheduler_of
from segrely.app.cluster.settings import Cluster
from segrely.core.errors import InputError
from tests.app.cluster import work


def run(kind, folder, *names, **settings):
    jobs = {name: partial(getattr(work, name), folder / name) for name in names}
    return run_jobs(jobs, Cluster(kind, at_once=2, **settings), folder / "my jobs")


def test_a_cancelled_job_is_retried_and_one_that_keeps_failing_is_named(kind, tmp_path):
    with pytest.raises(JobsFailed, match="1 of 3 jobs") as failed:
        run(kind, tmp_path, "fails", "is_cancelled_once", "succeeds", retries=1)
    assert list(failed.value.reasons) == ["fails"]
    assert "attempt 2 found the disk full" in failed.value.reasons["fails"]
    attempts = [(tmp_path / name).read_text() for name in ("is_cancelled_once", "succeeds")]
    assert attempts == ["..", "."]


def test_a_time_limit_or_a_pre_emption_requeues_without_using_up_a_retry(kind, tmp_path):
    names = ["meets_its_limit_once", *(["is_pre_empted_once"] if kind == "slurm" else [])]
    found = run(kind, tmp_path, *names, "succeeds", retries=0)
    assert list(found.items()) == [*((name, 2) for name in names), ("succeeds", 1)]


def test_bad_input_is_raised_as_it_was_and_not_retried(kind, tmp_path):
    with pytest.raises(InputError) as raised:
        run(kind, tmp_path, "meets_bad_input")
    assert (raised.value.source, raised.value.fix) == ("scan.nii.gz", "Copy it again.")
    assert (tmp_path / "meets_bad_input").read_text() == "."


@pytest.mark.cluster
@pytest.mark.usefixtures("slurm")
def test_what_sbatch_refuses_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="nvalid partition"):
        run("slurm", tmp_path, "succeeds", partition="missing")


@pytest.mark.cluster
@pytest.mark.usefixtures("slurm")
def test_jobs_that_outlived_their_command_are_not_doubled(tmp_path):
    held = Cluster("slurm", sbatch={"begin": "now+1hour"})
    (job,) = scheduler_of(held, tmp_path / "my jobs").submit(
        [ClusterJob("", int, {})], tmp_path / "old"
    )
    with pytest.raises(InputError, match=f"scancel {job.job_id}"):
        run("slurm", tmp_path, "succeeds")
    subprocess.run(["scancel", job.job_id], check=True)
    assert run("slurm", tmp_path, "succeeds") == {"succeeds": 1}
