"""nnU-Net's batches, each drawn from a seed of its own.

Its own workers are unseeded and deliver in any order. Here a batch depends only on its number, so
neither the number of workers nor an interruption changes what the network sees.
"""

import random
import signal
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from segrely.core.runtime.seeds import random_stream

Batch = dict[str, Any]


@contextmanager
def seeded(seed: int, purpose: str, device: torch.device | None = None) -> Iterator[None]:
    """nnU-Net draws from the global generators. The caller gets their states back after."""
    value = int(random_stream(seed, purpose).randint(2**31))
    gpus = [device.index] if device is not None and device.type == "cuda" else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=gpus):
        random.seed(value)
        np.random.seed(value)
        torch.default_generator.manual_seed(value)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(value)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


class _Batches(Dataset[Batch]):
    def __init__(self, loader: Any, seed: int, purpose: str) -> None:
        self._loader, self._seed, self._purpose = loader, seed, purpose

    def __getitem__(self, index: int) -> Batch:
        with seeded(self._seed, f"{self._purpose}, batch {index}"):
            batch = self._loader.generate_train_batch()
        return {"data": batch["data"], "target": batch["target"]}


def seeded_batches(
    loader: Any, numbers: range, *, seed: int, purpose: str, workers: int, pinned: bool = False
) -> Generator[Batch, None, None]:
    """The batches of those numbers from an `nnUNetDataLoader`. Workers are processes."""
    for step in loader.transforms.transforms:
        transform = getattr(step, "transform", step)
        # The blur would time two methods, whose last bits differ, and keep the faster.
        if hasattr(transform, "benchmark"):
            transform.benchmark = False
    yield from DataLoader(
        _Batches(loader, seed, purpose),
        batch_size=None,
        sampler=numbers,
        num_workers=workers,
        pin_memory=pinned,
        worker_init_fn=_ignore_requeue_signal,
        # It draws a seed for its workers, which must not move the global generator.
        generator=torch.Generator(),
    )


def _ignore_requeue_signal(_: int) -> None:
    """SLURM warns every process of a job, and only the main one may answer by requeueing it."""
    if hasattr(signal, "SIGUSR2"):
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
