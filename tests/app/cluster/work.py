"""Jobs that go wrong in the ways that real ones do."""

import os
import signal
import subprocess
import time

from segrely.core.errors import InputError


def count_attempt(path):
    with path.open("a") as file:
        file.write(".")
    return len(path.read_text())


def succeeds(path):
    return count_attempt(path)


def fails(path):
    raise OSError(f"attempt {count_attempt(path)} found the disk full")


def meets_bad_input(path):
    count_attempt(path)
    raise InputError("scan.nii.gz", "it is damaged.", "Copy it again.")


def is_cancelled_once(path):
    if (attempt := count_attempt(path)) == 1:
        _cancel_own_job()
    return attempt


def trains_but_is_cancelled_once(space, run, device):
    """Fold 1 is cancelled after its first epoch. The next attempt begins later than that."""
    from segrely.app.training.train import _train
    from segrely.model.training.trainer import SeededTrainer

    end_epoch = SeededTrainer.on_epoch_end

    def end_epoch_and_cancel(trainer):
        end_epoch(trainer)
        if (run.fold, trainer.current_epoch) == (1, 1):
            _cancel_own_job()

    SeededTrainer.on_epoch_end = end_epoch_and_cancel
    _train(space, run, device)


def studies_but_is_cancelled_once(batch, **options):
    """The shard of the first case is cancelled after that case."""
    from segrely.app.pipeline.case_store import ScoringJob
    from segrely.app.pipeline.study import study_batch

    run = ScoringJob.run

    def run_and_cancel(job, progress):
        case = run(job, progress)
        if case.info.case == "Phantom-00000":
            _cancel_own_job()
        return case

    ScoringJob.run = run_and_cancel
    return study_batch(batch, **options)


def meets_its_limit_once(path):
    """The signal is the one that SLURM sends ahead of a time limit."""
    if (attempt := count_attempt(path)) == 1:
        if os.environ["SUBMITIT_EXECUTOR"] == "slurm":
            subprocess.run(["scancel", "--signal=USR2", _own_job()], check=True)
        else:
            os.kill(os.getpid(), signal.SIGUSR2)
        time.sleep(600)
    return attempt


def is_pre_empted_once(path):
    """SLURM itself then stops and requeues it, as it does for a job of higher priority."""
    if (attempt := count_attempt(path)) == 1:
        subprocess.run(["scontrol", "requeue", _own_job()], check=True)
        time.sleep(600)
    return attempt


def _cancel_own_job():
    if os.environ["SUBMITIT_EXECUTOR"] == "slurm":
        subprocess.run(["scancel", _own_job()], check=True)
        time.sleep(600)
    os.kill(os.getpid(), signal.SIGKILL)


def _own_job():
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else os.environ["SLURM_JOB_ID"]
