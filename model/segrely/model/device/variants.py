"""The ways to run a network. Each must first give float32's output on a tile of the run."""

import logging
import threading
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from segrely.model.device import cpu_layers
from segrely.model.device.devices import is_out_of_memory
from segrely.model.device.lean import Network, lean_network, norm_at_once, norm_in_torch
from segrely.model.passes.dropout import dropping
from segrely.schemas.predictions.records import BFLOAT16, EAGER, FLOAT32, LEAN

# In probability. Fast normalisations can be right on a small tile, and far off on a whole one.
_TOLERANCE = 0.01
# Stock nnU-Net runs in float16 too, so only an overflow or a faulty kernel should refuse it.
_FLOAT16_TOLERANCE = 0.05
# bfloat16 moves a few voxels of a border by more than that, so it is judged by all the changes
# together, as a share of the tile's doubt. At half of this, a case's scores move by 0.003.
_BFLOAT16_TOLERANCE = 0.03
# nnU-Net plans no narrower network. One that is would fill too little of a vector to gain.
_BFLOAT16_FROM_FEATURES = 32
# Channels last is the layout of tensor cores, which came with Volta.
_TENSOR_CORES_FROM = 7
# The paper's ensemble takes 10.5 GB in `lean`, and 6 GB in `eager`, which beats any back-off.
_LEAN_BYTES = 11e9
# cuDNN's flags hold for all threads, and so does the capture of a graph.
_choosing = threading.Lock()

log = logging.getLogger(__name__)


class Shared:
    """The memory that the members on one device share."""

    def __init__(self) -> None:
        self.maps = cpu_layers.MapMemory()

    @cached_property
    def capture_place(self) -> tuple[Any, Any]:
        """The pool and stream of their graphs, which run in turn. The pool dies with the last."""
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream()  # type: ignore[no-untyped-call]


class CheckedNetwork:
    """Runs `variant` or, with a warning, the next plainer way that works and is accurate."""

    def __init__(
        self,
        network: nn.Module,
        variant: str,
        *,
        are_regions: bool = False,
        shared: Shared | None = None,
    ) -> None:
        """`are_regions` says that the heads are sigmoids, and not one softmax."""
        self._network, self._are_regions, self._shared = network, are_regions, shared or Shared()
        self.variant = variant
        self._run: Network | None = None

    def __call__(self, tile: torch.Tensor) -> torch.Tensor:
        return self.choose(lambda: tile)(tile)

    def choose(self, tile: Callable[[], torch.Tensor], *, drops: bool = False) -> Network:
        """The way to run, which the first call chooses by that tile. With `drops`, for dropout."""
        if self._run is None:
            with _choosing, dropping(None):
                self._run = self._run or self._chosen(tile())
        # A graph would leave dropout out.
        if drops and self.variant == LEAN and next(self._network.parameters()).is_cuda:
            return mixed_precision(self._network)
        return self._run

    def _chosen(self, tile: torch.Tensor) -> Network:
        if tile.is_cuda:
            in_full: Network = partial(in_float32, self._network)
            plain = mixed_precision(self._network)
        else:
            in_full = plain = self._lean_on_cpu(torch.float32)
        if self.variant == FLOAT32 or (self.variant in (EAGER, LEAN) and not tile.is_cuda):
            return in_full
        try:
            exact = self._probabilities(in_full(tile))
        except RuntimeError as failure:
            if not is_out_of_memory(failure):
                raise
            log.warning("The GPU is too small to check against float32, so eager torch runs.")
            self.variant = EAGER
            return plain

        def errors_of(run: Network) -> torch.Tensor:
            return self._probabilities(run(tile)).sub_(exact).abs_().nan_to_num_(1)

        of_float16 = float(errors_of(plain).max()) if tile.is_cuda else 0.0
        if of_float16 > _FLOAT16_TOLERANCE:
            log.warning(
                "float16 is off by %.3f in probability, so the slower float32 runs.", of_float16
            )
            self.variant = FLOAT32
            return in_full
        if self.variant == EAGER:
            return plain
        try:
            errors = errors_of(candidate := self._built(tile))
            if self.variant == BFLOAT16:
                error, limit = share_of_doubt(errors, exact), _BFLOAT16_TOLERANCE
            else:
                error = float(errors.max())
                limit = max(_TOLERANCE, min(2 * of_float16, _FLOAT16_TOLERANCE))
            if error <= limit:
                return candidate
            why = f"its probabilities are off by {error:.3f}"
        # A graph that cannot be captured surfaces as many types, from several layers of torch.
        except Exception as failure:
            why = _first_line(failure)
        vars(self._shared).pop("capture_place", None)  # Its pool may die with this candidate.
        asked, self.variant = self.variant, EAGER if tile.is_cuda else FLOAT32
        log.warning("The variant %s is not usable here (%s), so %s runs.", asked, why, self.variant)
        return plain

    def _probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.float().sigmoid() if self._are_regions else logits.float().softmax(1)

    def _lean_on_cpu(self, dtype: torch.dtype) -> Network:
        return lean_network(self._network, dtype, norm_in_torch, self._shared.maps)

    def _built(self, tile: torch.Tensor) -> Network:
        if self.variant == LEAN:
            return _captured(_lean_on_gpu(self._network, tile), tile, self._shared)
        if tile.is_cuda or not cpu_layers.has_bfloat16():
            raise RuntimeError("it needs a CPU with AVX512-BF16")
        self._shared.maps.release()  # They are of float32's sizes.
        return self._lean_on_cpu(torch.bfloat16)


def default_variant(network: nn.Module, device: torch.device) -> str:
    """What `auto` runs. It follows from the device and the network, and never from a timing."""
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        is_fit = card.major >= _TENSOR_CORES_FROM and card.total_memory >= _LEAN_BYTES
        return LEAN if is_fit else EAGER
    is_wide = len(next(network.parameters())) >= _BFLOAT16_FROM_FEATURES
    return BFLOAT16 if is_wide and cpu_layers.has_bfloat16() else FLOAT32


def share_of_doubt(errors: torch.Tensor, exact: torch.Tensor) -> float:
    """The summed errors of probabilities, over their summed distances from 0 or 1."""
    # One voxel's worth is added, for a tile without any doubt.
    return float(errors.sum() / (torch.minimum(exact, 1 - exact).sum() + 1))


def in_float32(network: nn.Module, tile: torch.Tensor) -> torch.Tensor:
    """The logits of a tile by plain torch, in full precision."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        logits: torch.Tensor = network(tile)
    return logits


def mixed_precision(network: Network) -> Network:
    """Run a network in float16 on a GPU. A CPU is far slower in it, and keeps float32."""

    def run(tile: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.float16, tile.is_cuda):
            return network(tile)

    return run


def _lean_on_gpu(network: nn.Module, tile: torch.Tensor) -> Network:
    try:
        from segrely.model.device.kernels import norm_in_triton

        (lean := lean_network(network, torch.float16, norm_in_triton))(tile)
    # Triton needs a C compiler, and a card from Volta on.
    except Exception as error:
        log.info("Triton does not run here (%s), so norms are a little slower.", _first_line(error))
        return lean_network(network, torch.float16, norm_at_once)
    return lean


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _captured(network: Network, tile: torch.Tensor, shared: Shared) -> Network:
    """Make the pass one CUDA graph, so the GPU does not wait while other threads hold Python."""
    graph, batch = torch.cuda.CUDAGraph(), tile.clone()
    with torch.cuda.device(tile.device):
        pool, stream = shared.capture_place
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            network(batch)  # cuDNN must set itself up on this stream before the capture.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            output: torch.Tensor = network(batch)

    def replay(tile: torch.Tensor) -> torch.Tensor:
        _ = network  # The graph reads its weights, so they must stay alive.
        batch.copy_(tile)
        graph.replay()
        return output.clone()

    return replay
