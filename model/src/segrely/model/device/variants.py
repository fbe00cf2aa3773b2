"""Faster ways to run a network. Each must first give eager torch's output on a whole tile."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from segrely.core.task.regions import CHANNELS
from segrely.model.nnunet.tiles import Network
from segrely.schemas.predictions import EAGER

# In probability. Fast normalisations can be right on a small tile, and far off on a whole one.
TOLERANCE = 0.01

log = logging.getLogger(__name__)


@contextmanager
def precision_of(device: torch.device) -> Iterator[None]:
    """float16 on a GPU. A CPU is far slower in it."""
    # Cached casts would be freed while a CUDA graph still reads them.
    with torch.autocast("cuda", torch.float16, device.type == "cuda", cache_enabled=False):
        yield


def in_variant(network: nn.Module, variant: str, patch_size: tuple[int, ...]) -> Network:
    """`network` itself, with a warning, where the variant cannot be built or is not accurate."""
    if variant == EAGER:
        return network
    device = next(network.parameters()).device
    try:
        with torch.inference_mode(), precision_of(device):
            # Made in this mode as real tiles are, or torch would compile again for those.
            tile = trial_tile(patch_size).to(device)
            expected = network(tile).float().sigmoid()
            candidate = _built(network, variant, tile)
            difference = float((candidate(tile).float().sigmoid() - expected).abs().max())
    # A missing compiler surfaces as many types, from several layers of torch.
    except Exception as error:
        why = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    else:
        if difference <= TOLERANCE:
            return candidate
        why = f"its probabilities are off by {difference:.3f}"
    log.warning("The variant %s is not usable here (%s), so eager torch runs.", variant, why)
    return network


def trial_tile(patch_size: tuple[int, ...]) -> torch.Tensor:
    """Noise among zeros, with a mean far from zero, which is what fast norms get wrong."""
    tile = torch.zeros((1, len(CHANNELS), *patch_size))
    middle = tile[:, :, *(slice(size // 8, size - size // 8) for size in patch_size)]
    middle.copy_(torch.randn(middle.shape, generator=torch.Generator().manual_seed(0)) + 4)
    return tile


def _built(network: nn.Module, variant: str, tile: torch.Tensor) -> Network:
    if variant == "graphs":
        return _captured(network, tile)
    if variant == "compiled":
        return torch.compile(network, dynamic=False)
    layout = torch.channels_last_3d
    with torch.inference_mode(False):
        turned = copy.deepcopy(network).to(memory_format=layout)  # type: ignore[call-overload]
    compiled = torch.compile(turned, dynamic=False)
    return lambda batch: compiled(batch.contiguous(memory_format=layout)).contiguous()


def _captured(network: nn.Module, tile: torch.Tensor) -> Network:
    """One launch for the whole pass, so the GPU does not wait while other threads hold Python."""
    if not tile.is_cuda:
        raise RuntimeError("CUDA graphs need a GPU")
    graph, batch = torch.cuda.CUDAGraph(), tile.clone()
    with torch.cuda.device(tile.device):
        pool, stream = _capture_place(tile.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            network(batch)  # cuDNN must set itself up on this stream before the capture.
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            output: torch.Tensor = network(batch)

    def replay(tile: torch.Tensor) -> torch.Tensor:
        batch.copy_(tile)
        graph.replay()
        return output.clone()

    return replay


@cache
def _capture_place(device: torch.device) -> tuple[Any, Any]:
    """Members run in turn and their output is copied at once, so they can share one pool."""
    return torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
