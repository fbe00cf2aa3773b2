"""Copies to and from a GPU that wait seldom, asleep, and not behind other threads' networks."""

import threading
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from segrely.core.image.volume import Array

Outcome = TypeVar("Outcome")
# Work that yields the tensors which it needs on the host, and is sent them as arrays.
Fetching = Generator[Sequence[torch.Tensor], list[Array], Outcome]

_streams = threading.local()


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """Queue the block's work on this thread's own stream, and wait for it at the end.

    What the block reads must be finished before it, and kept until after it. Then no memory passes
    between two streams while either still uses it.
    """
    if device.type != "cuda":
        yield
        return
    if (stream := vars(_streams).get(str(device))) is None:
        # torch deals streams from a pool for each priority. In the usual one, this could be the
        # stream on which another thread captures a graph.
        stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        setattr(_streams, str(device), stream)
    # The card is selected first, or leaving the stream would open a context on card 0.
    with torch.cuda.device(device), torch.cuda.stream(stream):
        try:
            yield
        finally:
            _wait(device)


def sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The tensor on `device`. A copy to a GPU is only queued."""
    if device.type == "cuda" and not tensor.is_cuda:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def fetched(tensors: Sequence[torch.Tensor]) -> list[Array]:
    """Tensors of one device as arrays, after one wait."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    if tensors and tensors[0].is_cuda:
        _wait(tensors[0].device)
    return [copy.numpy() for copy in copies]


def in_step(works: Sequence[Fetching[Outcome]]) -> list[Outcome]:
    """Run works side by side, so that they share each wait and its copies."""
    outcomes: dict[int, Outcome] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(works)))
    while answers:
        asked = {}
        for number, answer in answers.items():
            try:
                asked[number] = works[number].send(answer)
            except StopIteration as end:
                outcomes[number] = end.value
        arrays = iter(_fetched_together([tensor for own in asked.values() for tensor in own]))
        answers = {number: [next(arrays) for _ in own] for number, own in asked.items()}
    return [outcomes[number] for number in range(len(works))]


def _fetched_together(tensors: Sequence[torch.Tensor]) -> list[Array]:
    """`fetched`, with one copy for each data type."""
    by_type: dict[torch.dtype, list[torch.Tensor]] = defaultdict(list)
    for tensor in tensors:
        by_type[tensor.dtype].append(tensor.reshape(-1))
    joined = fetched([torch.cat(own) for own in by_type.values()])
    parts = {
        dtype: iter(np.split(array, np.cumsum([len(each) for each in own])))
        for (dtype, own), array in zip(by_type.items(), joined, strict=True)
    }
    return [next(parts[tensor.dtype]).reshape(tensor.shape) for tensor in tensors]


def _wait(device: torch.device) -> None:
    # Unlike a stream's own wait, a blocking event does not spin on a core that the workers need.
    finished = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    finished.record(torch.cuda.current_stream(device))
    finished.synchronize()
