"""Copies from a GPU that wait once, asleep, and not behind other threads' networks."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from segrely.core.image.volume import Array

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


def fetched(tensors: Sequence[torch.Tensor]) -> list[Array]:
    """Tensors of one device as arrays, after one wait."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    if tensors and tensors[0].is_cuda:
        _wait(tensors[0].device)
    return [copy.numpy() for copy in copies]


def _wait(device: torch.device) -> None:
    # Unlike a stream's own wait, a blocking event does not spin on a core that the workers need.
    finished = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    finished.record(torch.cuda.current_stream(device))
    finished.synchronize()
