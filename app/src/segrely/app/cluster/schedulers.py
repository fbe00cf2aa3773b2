"""submitit's two executors, each with a way to tell which of its jobs are still there."""

import hashlib
import os
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Protocol

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from segrely.app.cluster.job import ClusterJob
from segrely.app.cluster.settings import SLURM, Cluster
from segrely.core.errors import InputError

Job = submitit.Job[Any]

# Enough for a month in jobs of four hours, and an end to one that never gets on.
_MOST_TIME_LIMITS = 200
_SECONDS_TO_ANSWER = 120


class Unanswered(Exception):
    """The scheduler did not say what is running, which a busy one often does not."""


class Scheduler(Protocol):
    # How many jobs may be with it at once.
    room: int | None
    # The variables that a task sets for itself.
    environment: dict[str, str | None]

    def submit(self, tasks: Sequence[ClusterJob], folder: Path) -> list[Job]: ...

    def states(self, jobs: Collection[Job]) -> dict[str, str]:
        """By id, those that are waiting or running, and any that an earlier command left."""

    def cancel(self, jobs: Collection[Job]) -> None: ...


def scheduler_of(cluster: Cluster, folder: Path) -> Scheduler:
    return _Slurm(cluster, folder) if cluster.kind == SLURM else _Local(cluster)


def _warning_seconds(cluster: Cluster) -> int:
    """How long before its limit a job is told to requeue itself."""
    return min(90, cluster.minutes * 60 // 4)


class _Slurm:
    """It asks squeue, since submitit asks sacct, which fails on a cluster without accounting."""

    def __init__(self, cluster: Cluster, folder: Path) -> None:
        self.room: int | None = None
        self.environment: dict[str, str | None] = {}
        self._cluster = cluster
        # The name finds this folder's jobs again, even after the command that sent them has died.
        self._name = f"segrely-{hashlib.sha256(bytes(folder.resolve())).hexdigest()[:8]}"

    def submit(self, tasks: Sequence[ClusterJob], folder: Path) -> list[Job]:
        cluster = self._cluster
        executor = submitit.SlurmExecutor(folder, max_num_timeout=_MOST_TIME_LIMITS)
        executor.update_parameters(
            job_name=self._name,
            account=cluster.account,
            partition=cluster.partition,
            time=cluster.minutes,
            gres=f"gpu:{cluster.gpus}" if cluster.gpus else None,
            cpus_per_task=cluster.cpus,
            mem=f"{cluster.memory_gb}G" if cluster.memory_gb else None,
            array_parallelism=cluster.at_once or len(tasks),
            signal_delay_s=_warning_seconds(cluster),
            setup=list(cluster.setup),
            # Since SLURM 22.05, srun does not take this from sbatch.
            srun_args=[f"--cpus-per-task={cluster.cpus}"] if cluster.cpus else [],
            additional_parameters={**cluster.sbatch, "requeue": True, "job_name": self._name},
        )
        # `clean_env` hides a surrounding job, but also the user's own settings.
        own = {k: v for k, v in os.environ.items() if k.startswith(("SLURM_CONF", "SBATCH_"))}
        own.pop("SBATCH_JOB_NAME", None)
        try:
            with submitit.helpers.clean_env():
                os.environ.update(own)
                return executor.submit_array(tasks)
        except (FailedJobError, FailedSubmissionError) as error:
            raise InputError(
                "sbatch",
                f"it refused the jobs: {' '.join(str(error).split())}",
                "Check --account, --partition, --time and --gpus, or the cluster file.",
            ) from error

    def states(self, jobs: Collection[Job]) -> dict[str, str]:
        command = ["squeue", "--noheader", "--all", "--array", f"--user={os.getuid()}"]
        command += [f"--name={self._name}", "--format=%i|%T|%r"]
        # A user's own filters would hide jobs.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, env=environment, timeout=_SECONDS_TO_ANSWER
            )
        except subprocess.TimeoutExpired as error:
            raise Unanswered("squeue timed out") from error
        if done.returncode:
            raise Unanswered(" ".join(done.stderr.split()))
        rows = (line.split("|", 2) for line in done.stdout.splitlines() if line.count("|") >= 2)
        return {
            number.strip(): f"pending ({reason})" if state == "PENDING" else state.lower()
            for number, state, reason in rows
        }

    def cancel(self, jobs: Collection[Job]) -> None:
        for job in jobs:
            job.cancel(check=False)


class _Local:
    """Jobs see the GPUs that this process sees, and so by default run one at a time."""

    def __init__(self, cluster: Cluster) -> None:
        self.room: int | None = cluster.at_once or 1
        self.environment = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
        self._cluster = cluster

    def submit(self, tasks: Sequence[ClusterJob], folder: Path) -> list[Job]:
        executor = submitit.LocalExecutor(folder, max_num_timeout=_MOST_TIME_LIMITS)
        executor.update_parameters(
            timeout_min=self._cluster.minutes, signal_delay_s=_warning_seconds(self._cluster)
        )
        return [executor.submit(task) for task in tasks]

    def states(self, jobs: Collection[Job]) -> dict[str, str]:
        return {job.job_id: "running" for job in jobs if not job.done()}

    def cancel(self, jobs: Collection[Job]) -> None:
        for job in jobs:
            job.cancel()
        for job in jobs:
            job.wait()
