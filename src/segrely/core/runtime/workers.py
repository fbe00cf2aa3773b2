"""Running work side by side, on threads or in processes."""

from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, nullcontext
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeVar

from segrely.core.errors import InputError
from segrely.core.runtime.processes import CAN_FORK, Worker
from segrely.core.runtime.progress import Progress
from segrely.core.runtime.resources import usable_cpus, usable_memory_bytes

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")
Work = Callable[[Item], Outcome]

# Enough to keep a GPU fed. Each holds a case in memory.
MOST_DEFAULT_WORKERS = 16
# For a case on the BraTS grid, with its maps. More voxels take more in proportion.
_BYTES_PER_WORKER, _BRATS_VOXELS = 2 * 10**9, 240 * 240 * 155
# For each voxel of each further region: the sums over tiles and passes, and the maps.
_BYTES_PER_VALUE = 24


def worker_count(asked: int | None, voxels: int = _BRATS_VOXELS, regions: int = 3) -> int:
    """`asked`, or as many as the cores and the memory allow for volumes of `voxels`."""
    if asked is not None and asked < 1:
        raise InputError("--workers", f"{asked} is too few.", "Give 1 or more.")
    size = voxels * (_BYTES_PER_WORKER / _BRATS_VOXELS + _BYTES_PER_VALUE * max(regions - 3, 0))
    fitting = int(usable_memory_bytes() / max(round(size), _BYTES_PER_WORKER))
    return asked or max(min(usable_cpus(), MOST_DEFAULT_WORKERS, fitting), 1)


def run_each(
    work: Work[Item, Outcome], items: Iterable[Item], workers: int | None, progress: Progress | None
) -> list[Outcome]:
    """Map `work` over `items` on threads. An error or Ctrl-C stops all at their next step."""
    workers, waiting = worker_count(workers), iter(items)
    started: list[Future[Outcome]] = []
    running: set[Future[Outcome]] = set()
    with ThreadPoolExecutor(workers) as pool, progress or nullcontext():
        while True:
            for item in islice(waiting, workers - len(running)):
                started.append(pool.submit(work, item))
                running.add(started[-1])
            if not running:
                return [future.result() for future in started]
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            for future in finished:
                future.result()


def run_in_processes(
    work: Work[Item, Outcome], items: Sequence[Item], workers: int, progress: Progress | None
) -> list[Outcome]:
    """`run_each` in forked processes, whose work reaches this one only through `in_parent`."""
    if (count := min(workers, len(items))) < 2 or not CAN_FORK:
        return run_each(work, items, workers, progress)
    idle: SimpleQueue[Worker] = SimpleQueue()

    def in_a_worker(number: int) -> Any:
        worker = idle.get()
        try:
            return worker.run(number)
        finally:
            idle.put(worker)

    with ExitStack() as started:
        for _ in range(count):
            idle.put(started.enter_context(closing(Worker(lambda number: work(items[number])))))
        return run_each(in_a_worker, range(len(items)), count, progress)


def map_cases(
    task: str,
    work: Work[Item, Outcome],
    items: Collection[Item],
    workers: int | None,
    unit: str = "cases",
) -> list[Outcome]:
    """`run_each` with progress, for work that is one step an item."""
    progress = Progress(task, len(items), unit)

    def counted(item: Item) -> Outcome:
        outcome = work(item)
        progress.advance()
        return outcome

    return run_each(counted, items, workers, progress)
