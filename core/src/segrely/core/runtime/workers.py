"""Running work on threads. Processes would need shared memory, which containers lack."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import TypeVar

from segrely.core.errors import InputError
from segrely.core.runtime.progress import Progress
from segrely.core.runtime.resources import usable_cpus, usable_memory_bytes

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

# Enough to keep a GPU fed. Each holds a case in memory, and more of them contend for Python.
MOST_DEFAULT_WORKERS = 16
# For a case on the BraTS grid, with its maps. A larger grid takes more in proportion.
_BYTES_PER_WORKER, _BRATS_VOXELS = 2 * 10**9, 240 * 240 * 155


def worker_count(asked: int | None, voxels: int = _BRATS_VOXELS) -> int:
    """`asked`, or as many as the cores and the memory allow for volumes of `voxels`."""
    if asked is not None and asked < 1:
        raise InputError("--workers", f"{asked} is too few.", "Give 1 or more.")
    fitting = int(usable_memory_bytes() / (_BYTES_PER_WORKER * max(voxels / _BRATS_VOXELS, 1)))
    return asked or max(min(usable_cpus(), MOST_DEFAULT_WORKERS, fitting), 1)


def run_each(
    work: Callable[[Item], Outcome], items: Iterable[Item], workers: int | None, progress: Progress
) -> Iterator[Outcome]:
    """Yield outcomes as they finish. An error or Ctrl-C stops all workers at their next step."""
    workers = worker_count(workers)
    waiting = iter(items)
    running: set[Future[Outcome]] = set()
    with ThreadPoolExecutor(workers) as pool, progress:
        while True:
            running |= {pool.submit(work, item) for item in islice(waiting, workers - len(running))}
            if not running:
                return
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            for future in finished:
                yield future.result()
