import gc
import logging
import os
import signal
import weakref

import numpy as np
import pytest

from segrely import app
from segrely.core.errors import InputError
from segrely.core.runtime import processes
from segrely.core.runtime.progress import Progress, StageTimes
from segrely.core.runtime.workers import run_in_processes
from segrely.prep.intake.cohort import RawCase
from tests.helpers import file_bytes
from tests.tiny import write_cohort

pytestmark = pytest.mark.skipif(not processes.CAN_FORK, reason="workers are threads here")


def run(work, count=4):
    return run_in_processes(work, range(count), 2, Progress("Test", count, "items"))


@pytest.mark.parametrize("shared_bytes", [2**20, 2**12])
def test_workers_are_processes_that_call_and_log_in_the_parent(monkeypatch, caplog, shared_bytes):
    monkeypatch.setattr(processes, "_SHARED_BYTES", shared_bytes)
    times, doubled = StageTimes(), processes.in_parent(lambda array: (os.getpid(), 2 * array))

    def work(number):
        with times("stage"):
            logging.getLogger("segrely.test").warning("100%% of %d", number)
        return os.getpid(), *doubled(np.full((40, 30), number, order="F"))

    for number, (worker, server, array) in enumerate(run(work)):
        assert worker != server == os.getpid()
        assert np.array_equal(array, np.full((40, 30), 2 * number))
        assert f"100% of {number}" in caplog.text
    assert "stage" in str(times)


def test_errors_keep_their_type_on_either_side():
    class OwnError(Exception):
        pass

    def fail(error):
        raise error

    with pytest.raises(InputError, match="a file: cause"):
        run(lambda _: fail(InputError("a file", "cause", "fix")))
    served = processes.in_parent(lambda: fail(OwnError()))
    with pytest.raises(OwnError):
        run(lambda _: served())


def test_a_worker_collects_its_own_garbage_and_never_its_parents(monkeypatch):
    class Cycle:
        def __init__(self):
            self.itself = self

    fork, parents = os.fork, []

    def fork_with_a_collection_due():
        parents.append(weakref.ref(Cycle()))
        if not (pid := fork()):
            gc.set_threshold(1)
            [Cycle() for _ in range(1000)]
        return pid

    def work(_):
        own = weakref.ref(Cycle())
        gc.collect()
        return parents[-1]() is not None, own() is None, gc.isenabled()

    monkeypatch.setattr(os, "fork", fork_with_a_collection_due)
    frozen = gc.get_freeze_count()
    assert run(work, 2) == [(True, True, True)] * 2
    assert (gc.isenabled(), gc.get_freeze_count()) == (True, frozen)


def test_a_dead_worker_ends_the_run_which_then_resumes(tmp_path, monkeypatch):
    raw, parent = write_cohort(tmp_path / "raw", 4), os.getpid()
    load = RawCase.load

    def load_or_die(case):
        if case.info.case == "P3" and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return load(case)

    with monkeypatch.context() as patch:
        patch.setattr(RawCase, "load", load_or_die)
        with pytest.raises(InputError, match="killed by SIGKILL, as when memory runs out"):
            app.prepare(raw, out=tmp_path / "resumed", study="quick", workers=2)
    assert not processes._living
    assert list(tmp_path.rglob("receipt.json"))
    for name, workers in (("resumed", 2), ("whole", 1)):
        app.prepare(raw, out=tmp_path / name, study="quick", workers=workers)
    assert file_bytes(tmp_path / "resumed") == file_bytes(tmp_path / "whole")
