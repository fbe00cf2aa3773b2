"""Worker processes, for work that holds Python's lock too often for threads to scale.

They are forked, so they inherit their work and only results are pickled. Arrays cross in anonymous
shared memory, which does not count against a container's small /dev/shm.
"""

import ctypes
import gc
import logging
import mmap
import os
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from segrely.core.errors import InputError

Arguments = ParamSpec("Arguments")
Outcome = TypeVar("Outcome")

# Other systems' libraries do not survive a fork.
CAN_FORK = sys.platform == "linux"
# Only the pages that a message touches take memory. A larger one goes through the pipe.
_SHARED_BYTES = 2**29
_PR_SET_PDEATHSIG = 1
_CALL, _TELL, _VALUE, _ERROR = range(4)

_served: WeakValueDictionary[int, Callable[..., Any]] = WeakValueDictionary()
_living: set[int] = set()
# In a worker, its line to the process that forked it.
_parent: "_Line | None" = None


def in_parent(
    function: Callable[Arguments, Outcome], *, waits: bool = True
) -> Callable[Arguments, Outcome]:
    """Wrap `function` to run in this process, even when a worker that is forked later calls it.

    Without `waits` the worker goes on at once, and gets no result.
    """
    home = os.getpid()

    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Any:
        if _parent is None or os.getpid() == home:
            return function(*arguments, **keywords)
        _parent.send((_CALL if waits else _TELL, (key, arguments, keywords)), shared=waits)
        return _opened(*_parent.receive()) if waits else None

    _served[key := id(call)] = call
    return call


def cpu_seconds_of_workers() -> float:
    """The CPU time that the living workers have used."""
    ticks = 0
    for pid in list(_living):
        with suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            ticks += sum(map(int, fields[11:13]))
    return ticks / os.sysconf("SC_CLK_TCK")


class Worker:
    """A process that runs `work` on one number at a time. Make it before its threads."""

    def __init__(self, work: Callable[[int], Any]) -> None:
        shared, (ours, theirs), parent = mmap.mmap(-1, _SHARED_BYTES), Pipe(), os.getpid()
        self._pid = _fork()
        if not self._pid:
            _work_until_killed(work, _Line(theirs, shared), parent)
        theirs.close()
        self._line = _Line(ours, shared)
        _living.add(self._pid)

    def run(self, number: int) -> Any:
        """Give `work(number)`. This thread serves the worker's calls until then."""
        try:
            self._line.send(number)
            while (message := self._line.receive())[0] in (_CALL, _TELL):
                key, arguments, keywords = message[1]
                answer = _attempt(_served[key], *arguments, **keywords)
                if message[0] == _CALL:
                    self._line.send(answer)
                del answer, arguments, keywords, message
        except (EOFError, ConnectionError) as error:
            raise self._death() from error
        return _opened(*message)

    def close(self) -> None:
        """Kill the process, and free its pipe and shared memory."""
        if self._pid in _living:
            os.kill(self._pid, signal.SIGKILL)
            self._reap()
        self._line.close()

    def _reap(self) -> int:
        _living.discard(self._pid)
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])

    def _death(self) -> InputError:
        code = self._reap()
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with {code}"
        cause = f"it {how}" + (", as when memory runs out." if code == -signal.SIGKILL else ".")
        fix = "Run the same command again, if need be with fewer --workers: finished work is kept."
        return InputError(f"worker process {self._pid}", cause, fix)


def _fork() -> int:
    """Fork. The child never collects its parent's garbage, since that may hold a GPU's memory."""
    was_collecting = gc.isenabled()
    # To freeze here instead, and to thaw after, would also thaw what the caller has frozen.
    gc.disable()
    try:
        # The threads that Python warns of are a heartbeat and libraries' idle pools.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if not pid:
            gc.freeze()
        return pid
    finally:
        if was_collecting:
            gc.enable()


class _Line:
    """A pipe with shared memory. The ends take turns, and each copies out what it is sent."""

    def __init__(self, pipe: Connection, shared: mmap.mmap) -> None:
        self._pipe, self._shared = pipe, shared

    def send(self, message: Any, *, shared: bool = True) -> None:
        """Send a message. With `shared`, its large arrays cross in shared memory."""
        ends = [0]

        def stays_in_pipe(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if not shared or ends[-1] + len(raw) > _SHARED_BYTES:
                return True
            self._shared[ends[-1] : ends[-1] + len(raw)] = raw
            ends.append(ends[-1] + len(raw))
            return False

        self._pipe.send((pickle.dumps(message, 5, buffer_callback=stays_in_pipe), ends))

    def receive(self) -> Any:
        """Wait for a message, and copy its arrays out of shared memory."""
        pickled, ends = self._pipe.recv()
        with memoryview(self._shared) as shared:
            buffers = [bytearray(shared[start:stop]) for start, stop in pairwise(ends)]
        return pickle.loads(pickled, buffers=buffers)

    def close(self) -> None:
        """Free the pipe and the shared memory."""
        self._pipe.close()
        self._shared.close()


def _work_until_killed(work: Callable[[int], Any], line: _Line, parent: int) -> NoReturn:
    global _parent
    try:
        # Or it would outlive a killed run, and keep the lock on its output folder.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # Only the parent may answer Ctrl-C, or SLURM's warning by requeueing the job.
        for each in (signal.SIGINT, signal.SIGUSR2):
            signal.signal(each, signal.SIG_IGN)
        _parent, log = line, logging.getLogger("segrely")
        log.handlers, log.propagate = [_Forwarding()], False
        while os.getppid() == parent:
            line.send(_attempt(work, line.receive()))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


class _Forwarding(logging.Handler):
    """Sends a worker's log lines to its parent."""

    def emit(self, record: logging.LogRecord) -> None:
        """Hand a worker's log line to the parent."""
        _log(record.name, record.levelno, record.getMessage())


_log = in_parent(lambda name, level, text: logging.getLogger(name).log(level, text), waits=False)
# An error of the parent's own may not be fit to pickle, so it stays there, and its key travels.
_raised: dict[int, BaseException] = {}


def _attempt(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> tuple[int, Any]:
    try:
        return _VALUE, function(*arguments, **keywords)
    except BaseException as error:
        if _parent is None:
            _raised[id(error)] = error
            return _ERROR, _RaisedInParent(id(error))
        error.add_note(f"In a worker process:\n{traceback.format_exc()}")
        return _ERROR, error


class _RaisedInParent(BaseException):
    """Stands in a worker for an error that stays in the parent."""

    pass


def _opened(kind: int, content: Any) -> Any:
    if kind == _VALUE:
        return content
    is_ours = isinstance(content, _RaisedInParent) and _parent is None
    raise _raised.pop(content.args[0]) if is_ours else content
