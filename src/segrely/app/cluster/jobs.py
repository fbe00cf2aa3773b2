"""Seeing named jobs through to their end."""

import hashlib
import logging
import os
import pickle
import subprocess
import time
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, TypeVar

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.helpers import DelayedSubmission

from segrely.app.cluster.settings import SLURM, Cluster
from segrely.core.errors import InputError, raise_together
from segrely.core.runtime.progress import console
from segrely.core.runtime.resources import reuse_freed_memory

_Job = submitit.Job[Any]
# Enough for a month in jobs of four hours, and an end to one that never gets on.
_MOST_TIME_LIMITS = 200
_SECONDS_TO_ANSWER = 120
Outcome = TypeVar("Outcome")
# The pause between looks at the queue grows with the run, to spare a shared controller.
SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 30.0
# A shared file system may show a result only after the job has left the queue.
_LOOKS_FOR_A_RESULT = 3
_SECONDS_BETWEEN_RELAYED_LINES = 60.0
_MOST_UNANSWERED_LOOKS = 120

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Failure:
    """Why an attempt at a job failed."""

    reason: str
    # Bad input, which another attempt would only meet again.
    problem: InputError | None = None


@dataclass(frozen=True)
class ClusterJob:
    """What runs inside a job: the work, with its environment and logging."""

    name: str
    work: Callable[[], Any]
    # None removes a variable.
    environment: Mapping[str, str | None]

    def __call__(self) -> Any:
        """The work's value, or a `_Failure`: submitit would keep only the text of an error."""
        for name, value in self.environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        reuse_freed_memory()
        # Or submitit's handlers would repeat each line.
        logging.getLogger("segrely").propagate = False
        with console(debug=True):
            log.info("Starting %s", self.name)
            try:
                return self.work()
            except InputError as problem:
                log.info("Error: %s", problem)
                return _Failure(f"{problem.source}: {problem.cause}", problem)
            except Exception as error:
                traceback.print_exc()
                return _Failure(f"{type(error).__name__}: {error}")

    def checkpoint(self) -> DelayedSubmission:
        """The job to requeue, which submitit asks for at a time limit or a pre-emption."""
        return DelayedSubmission(self)


class _Unanswered(Exception):
    """The scheduler did not say what is running, which a busy one often does not."""


def _warning_seconds(cluster: Cluster) -> int:
    """How long before its limit a job is told to requeue itself."""
    return min(90, cluster.minutes * 60 // 4)


class _Slurm:
    """SLURM's queue. It asks squeue, since submitit's sacct fails without accounting."""

    def __init__(self, cluster: Cluster, folder: Path) -> None:
        # How many jobs may be with it at once, and the variables that a task sets for itself.
        self.room: int | None = None
        self.environment: dict[str, str | None] = {}
        self._cluster = cluster
        # The name finds this folder's jobs again, even after the command that sent them has died.
        self._name = f"segrely-{hashlib.sha256(bytes(folder.resolve())).hexdigest()[:8]}"

    def submit(self, tasks: Sequence[ClusterJob], folder: Path) -> list[_Job]:
        """Send the tasks as one array of jobs."""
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
            cause = f"it refused the jobs: {' '.join(str(error).split())}"
            fix = "Check --account, --partition, --time and --gpus, or the cluster file."
            raise InputError("sbatch", cause, fix) from error

    def states(self, jobs: Collection[_Job]) -> dict[str, str]:
        """The state by id of the folder's queued jobs, even those of an earlier command."""
        command = ["squeue", "--noheader", "--all", "--array", f"--user={os.getuid()}"]
        command += [f"--name={self._name}", "--format=%i|%T|%r"]
        # A user's own filters would hide jobs.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, env=environment, timeout=_SECONDS_TO_ANSWER
            )
        except subprocess.TimeoutExpired as error:
            raise _Unanswered("squeue timed out") from error
        if done.returncode:
            raise _Unanswered(" ".join(done.stderr.split()))
        rows = (line.split("|", 2) for line in done.stdout.splitlines() if line.count("|") >= 2)
        return {
            number.strip(): f"pending ({reason})" if state == "PENDING" else state.lower()
            for number, state, reason in rows
        }

    def cancel(self, jobs: Collection[_Job]) -> None:
        """Cancel the jobs."""
        for job in jobs:
            job.cancel(check=False)


class _Local:
    """Jobs as processes here. They share this one's GPUs, and so by default run one at a time."""

    def __init__(self, cluster: Cluster) -> None:
        self.room: int | None = cluster.at_once or 1
        self.environment = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
        self._cluster = cluster

    def submit(self, tasks: Sequence[ClusterJob], folder: Path) -> list[_Job]:
        """Start a process for each task."""
        executor = submitit.LocalExecutor(folder, max_num_timeout=_MOST_TIME_LIMITS)
        executor.update_parameters(
            timeout_min=self._cluster.minutes, signal_delay_s=_warning_seconds(self._cluster)
        )
        return [executor.submit(task) for task in tasks]

    def states(self, jobs: Collection[_Job]) -> dict[str, str]:
        """The state by id of those jobs that still run."""
        return {job.job_id: "running" for job in jobs if not job.done()}

    def cancel(self, jobs: Collection[_Job]) -> None:
        """Cancel the jobs, and wait for their end."""
        for job in jobs:
            job.cancel()
        for job in jobs:
            job.wait()


def scheduler_of(cluster: Cluster, folder: Path) -> _Slurm | _Local:
    """The scheduler that submits, lists and cancels the jobs of a folder."""
    return _Slurm(cluster, folder) if cluster.kind == SLURM else _Local(cluster)


class JobsFailed(RuntimeError):
    """Some jobs ran out of attempts. `reasons` has, by name, why each last failed."""

    def __init__(self, reasons: Mapping[str, str], total: int) -> None:
        listed = "".join(f"\n- {name}: {reason}" for name, reason in reasons.items())
        super().__init__(
            f"{len(reasons)} of {total} jobs failed in every attempt.{listed}\n"
            "  Finished work is kept: mend the cause, and repeat the command."
        )
        self.reasons = dict(reasons)


def run_jobs(
    jobs: Mapping[str, Callable[[], Outcome]], cluster: Cluster, folder: Path
) -> dict[str, Outcome]:
    """Run each picklable job, and return their values in the order given.

    A job is called again after a time limit, a pre-emption, a failure or a cancel, so it must go
    on from what it has stored. One that raises `InputError` is not, and that error is raised once
    the others have ended; any other that still fails is named by `JobsFailed`. Ctrl-C cancels all.
    `folder` takes the logs, and the nodes must see it.
    """
    folder = folder.absolute()
    require_idle(cluster, folder)
    scheduler = scheduler_of(cluster, folder)
    tasks = {name: ClusterJob(name, work, scheduler.environment) for name, work in jobs.items()}
    ended = _Watch(tasks, scheduler, folder, cluster.retries).until_all_end()
    failures = {name: ended[name] for name in jobs if isinstance(ended[name], _Failure)}
    problems = {str(each.problem): each.problem for each in failures.values() if each.problem}
    raise_together(folder, list(problems.values()))
    if failures:
        raise JobsFailed({name: each.reason for name, each in failures.items()}, len(jobs))
    return {name: ended[name] for name in jobs}


def require_idle(cluster: Cluster, folder: Path) -> None:
    """Refuse a folder whose jobs outlived the command that sent them."""
    if "%" in str(folder.absolute()):
        raise InputError(folder, "SLURM gives % in a path a meaning.", "Choose another folder.")
    try:
        left = scheduler_of(cluster, folder).states([])
    except _Unanswered as error:
        fix = "Check that `squeue` works here."
        raise InputError("squeue", f"it gave no answer ({error}).", fix) from error
    if left:
        fix = f"Repeat this one when they have ended, or after `scancel {' '.join(left)}`."
        raise InputError(folder, "jobs of an earlier command are still in the queue.", fix)


@dataclass
class _Attempt:
    """A submitted job, and what was last seen of it."""

    job: _Job
    state: str = "submitted"
    looks_since_it_left: int = 0
    relayed: str = ""


class _Watch:
    """Submits tasks, follows them in the queue, and sends the failed ones again."""

    def __init__(
        self,
        tasks: Mapping[str, ClusterJob],
        scheduler: _Slurm | _Local,
        folder: Path,
        retries: int,
    ) -> None:
        self._tasks, self._scheduler = tasks, scheduler
        self._folder, self._retries = folder, retries
        self._waiting = list(tasks)
        self._active: dict[str, _Attempt] = {}
        self._attempts: Counter[str] = Counter()
        self._ended: dict[str, Any] = {}
        self._unanswered = 0

    def until_all_end(self) -> dict[str, Any]:
        """Wait for each job's value, or its last `_Failure`."""
        started = relayed_at = time.monotonic()
        try:
            while self._waiting or self._active:
                self._submit()
                pause = SHORTEST_PAUSE_SECONDS + (time.monotonic() - started) / 100
                time.sleep(min(pause, LONGEST_PAUSE_SECONDS))
                self._look()
                if time.monotonic() - relayed_at >= _SECONDS_BETWEEN_RELAYED_LINES:
                    self._relay()
                    relayed_at = time.monotonic()
        except KeyboardInterrupt:
            log.info("Cancelling %s", ", ".join(self._active))
            self._scheduler.cancel([attempt.job for attempt in self._active.values()])
            raise
        return self._ended

    def _submit(self) -> None:
        room = self._scheduler.room
        names = self._waiting[: None if room is None else room - len(self._active)]
        if not names:
            return
        # A folder of its own, since an id may recur, and an old result would pass for the new.
        self._folder.mkdir(parents=True, exist_ok=True)
        folder = Path(mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=self._folder))
        try:
            jobs = self._scheduler.submit([self._tasks[name] for name in names], folder)
        except InputError as problem:
            # The jobs that are running are still seen to their end.
            self._ended |= dict.fromkeys(names, _Failure(problem.cause, problem))
        else:
            for name, job in zip(names, jobs, strict=True):
                self._active[name] = _Attempt(job)
                self._attempts[name] += 1
                log.info("%s: job %s, logging to %s", name, job.job_id, job.paths.stderr)
        del self._waiting[: len(names)]

    def _look(self) -> None:
        try:
            states = self._scheduler.states([attempt.job for attempt in self._active.values()])
        except _Unanswered as error:
            self._unanswered += 1
            if self._unanswered == 1:
                log.warning("squeue gave no answer (%s). Still waiting.", error)
            if self._unanswered < _MOST_UNANSWERED_LOOKS:
                return
            fix = "The jobs go on. Repeat the command once `squeue` works and they have ended."
            raise InputError("squeue", f"it still gives no answer ({error}).", fix) from error
        self._unanswered = 0
        for name, attempt in list(self._active.items()):
            # While it is listed it may yet write, so even a result waits until it has left.
            if (state := states.get(attempt.job.job_id)) is not None:
                if state not in (attempt.state, "completing"):
                    log.info("%s: %s", name, state)
                attempt.state, attempt.looks_since_it_left = state, 0
            elif attempt.job.paths.result_pickle in attempt.job.paths.folder.iterdir():
                self._end(name, _result_of(attempt.job))
            elif attempt.looks_since_it_left < _LOOKS_FOR_A_RESULT:
                attempt.looks_since_it_left += 1
            else:
                self._end(name, _Failure("it was cancelled or killed, and left no result"))

    def _end(self, name: str, outcome: Any) -> None:
        job = self._active.pop(name).job
        if not isinstance(outcome, _Failure):
            self._ended[name] = outcome
            log.info("%s: done (%d/%d jobs ended)", name, len(self._ended), len(self._tasks))
            return
        reason = f"{outcome.reason} (see {job.paths.stderr})"
        if outcome.problem is None and self._attempts[name] <= self._retries:
            log.warning("%s: %s. Trying again.", name, reason)
            self._waiting.append(name)
        else:
            log.warning("%s: %s. Giving it up.", name, reason)
            self._ended[name] = _Failure(reason, outcome.problem)

    def _relay(self) -> None:
        """Show each job's latest line, which is its progress."""
        for name, attempt in self._active.items():
            path = attempt.job.paths.stderr
            text = path.read_text(errors="replace").strip() if path.is_file() else ""
            if (line := text.rpartition("\n")[2]) != attempt.relayed:
                log.info("%s | %s", name, line)
                attempt.relayed = line


def _result_of(job: _Job) -> Any:
    """Read a job's result. `Job.result` would wait for sacct on a failure."""
    status, value = pickle.loads(job.paths.result_pickle.read_bytes())
    return value if status == "success" else _Failure(value.strip().rpartition("\n")[2])
