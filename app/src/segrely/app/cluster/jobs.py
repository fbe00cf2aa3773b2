"""Seeing named jobs through to their end."""

import logging
import pickle
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, TypeVar

from segrely.app.cluster.job import ClusterJob, Failure
from segrely.app.cluster.schedulers import Job, Scheduler, Unanswered, scheduler_of
from segrely.app.cluster.settings import Cluster
from segrely.core.errors import InputError, raise_together

Outcome = TypeVar("Outcome")

# The pause between looks at the queue grows with the run, to spare a shared controller.
SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 30.0
# A shared file system may show a result only after the job has left the queue.
_LOOKS_FOR_A_RESULT = 3
_SECONDS_BETWEEN_RELAYED_LINES = 60.0
_MOST_UNANSWERED_LOOKS = 120

log = logging.getLogger(__name__)


class JobsFailed(RuntimeError):
    """`reasons` has, by name, why each of the jobs that ran out of attempts last failed."""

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
    failures = {name: ended[name] for name in jobs if isinstance(ended[name], Failure)}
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
    except Unanswered as error:
        fix = "Check that `squeue` works here."
        raise InputError("squeue", f"it gave no answer ({error}).", fix) from error
    if left:
        raise InputError(
            folder,
            "jobs of an earlier command are still in the queue.",
            f"Repeat this one when they have ended, or after `scancel {' '.join(left)}`.",
        )


@dataclass
class _Attempt:
    job: Job
    state: str = "submitted"
    looks_since_it_left: int = 0
    relayed: str = ""


class _Watch:
    def __init__(
        self, tasks: Mapping[str, ClusterJob], scheduler: Scheduler, folder: Path, retries: int
    ) -> None:
        self._tasks, self._scheduler = tasks, scheduler
        self._folder, self._retries = folder, retries
        self._waiting = list(tasks)
        self._active: dict[str, _Attempt] = {}
        self._attempts: Counter[str] = Counter()
        self._ended: dict[str, Any] = {}
        self._unanswered = 0

    def until_all_end(self) -> dict[str, Any]:
        """Each job's value, or its last `Failure`."""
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
            self._ended |= dict.fromkeys(names, Failure(problem.cause, problem))
        else:
            for name, job in zip(names, jobs, strict=True):
                self._active[name] = _Attempt(job)
                self._attempts[name] += 1
                log.info("%s: job %s, logging to %s", name, job.job_id, job.paths.stderr)
        del self._waiting[: len(names)]

    def _look(self) -> None:
        try:
            states = self._scheduler.states([attempt.job for attempt in self._active.values()])
        except Unanswered as error:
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
                self._end(name, Failure("it was cancelled or killed, and left no result"))

    def _end(self, name: str, outcome: Any) -> None:
        job = self._active.pop(name).job
        if not isinstance(outcome, Failure):
            self._ended[name] = outcome
            log.info("%s: done (%d/%d jobs ended)", name, len(self._ended), len(self._tasks))
            return
        reason = f"{outcome.reason} (see {job.paths.stderr})"
        if outcome.problem is None and self._attempts[name] <= self._retries:
            log.warning("%s: %s. Trying again.", name, reason)
            self._waiting.append(name)
        else:
            log.warning("%s: %s. Giving it up.", name, reason)
            self._ended[name] = Failure(reason, outcome.problem)

    def _relay(self) -> None:
        """Show each job's latest line, which is its progress."""
        for name, attempt in self._active.items():
            path = attempt.job.paths.stderr
            text = path.read_text(errors="replace").strip() if path.is_file() else ""
            if (line := text.rpartition("\n")[2]) != attempt.relayed:
                log.info("%s | %s", name, line)
                attempt.relayed = line


def _result_of(job: Job) -> Any:
    """As `Job.result`, which on a failure would wait for sacct."""
    status, value = pickle.loads(job.paths.result_pickle.read_bytes())
    return value if status == "success" else Failure(value.strip().rpartition("\n")[2])
