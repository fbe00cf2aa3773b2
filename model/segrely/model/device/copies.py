"""Copies to and from a GPU that wait seldom, asleep, and not behind other threads' networks."""

import threading
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from segrely.core.image.volume import Array

Outcome = TypeVar("Outcome")
# Work that yields the tensors which it needs on the host, and is sent them as arrays.
Fetching = Generator[Sequence[torch.Tensor], list[Array], Outcome]

# Joining a larger tensor to others would cost more memory than its own copy costs time.
_MOST_JOINED_BYTES = 2**23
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
    """Tensors of one device as arrays, after one wait. Small ones of a type share one copy."""
    if not (tensors and tensors[0].is_cuda):
        return [tensor.numpy() for tensor in tensors]
    groups: dict[object, list[int]] = defaultdict(list)
    for number, tensor in enumerate(tensors):
        groups[number if tensor.nbytes > _MOST_JOINED_BYTES else tensor.dtype].append(number)
    copies: dict[int, torch.Tensor] = {}
    for numbers in groups.values():
        flat = [tensors[number].reshape(-1) for number in numbers]
        joined = (torch.cat(flat) if flat[1:] else flat[0]).to("cpu", non_blocking=True)
        copies |= zip(numbers, torch.split(joined, [len(each) for each in flat]), strict=True)
    _wait(tensors[0].device)
    return [copies[n].numpy().reshape(tensor.shape) for n, tensor in enumerate(tensors)]


def in_step(works: Sequence[Fetching[Outcome]]) -> list[Outcome]:
    """Run works side by side, so that they share each wait."""
    outcomes: dict[int, Outcome] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(works)))
    while answers:
        asked = {}
        for number, answer in answers.items():
            try:
                asked[number] = works[number].send(answer)
            except StopIteration as end:
                outcomes[number] = end.value
        arrays = iter(fetched([tensor for own in asked.values() for tensor in own]))
        answers = {number: [next(arrays) for _ in own] for number, own in asked.items()}
    return [outcomes[number] for number in range(len(works))]


def _wait(device: torch.device) -> None:
    # Unlike a stream's own wait, a blocking event does not spin on a core that the workers need.
    finished = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    finished.record(torch.cuda.current_stream(device))
    finished.synchronize()
