"""The ways to run a network. Each must first give float32's output on a tile of the run."""

import copy
import itertools
import logging
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from dynamic_network_architectures.building_blocks.residual import BasicBlockD
from dynamic_network_architectures.building_blocks.simple_conv_blocks import ConvDropoutNormReLU
from torch import nn
from torch.nn import functional

from segrely.model.device.devices import is_out_of_memory
from segrely.model.nnunet.passes import Network
from segrely.schemas.predictions.records import EAGER

_LAYOUT, _VALUES_AT_ONCE = torch.channels_last_3d, 2**17
# Changes (row, voxel of a row, channel) in place. It takes the norm, what to add, and the slope
# of the activation below 0, which is 1 for none.
FusedNorm = Callable[[torch.Tensor, nn.InstanceNorm3d, torch.Tensor | None, float], None]
# In probability. Fast normalisations can be right on a small tile, and far off on a whole one.
TOLERANCE = 0.01
# Stock nnU-Net runs in float16 too, so only an overflow or a faulty kernel should refuse it.
_FLOAT16_TOLERANCE = 0.05
# cuDNN's flags hold for all threads, and so does the capture of a graph.
_choosing = threading.Lock()

log = logging.getLogger(__name__)


class CheckedNetwork:
    """Runs `variant` or, with a warning, the next plainer way that works and is accurate."""

    def __init__(self, network: nn.Module, variant: str) -> None:
        self._network, self.variant = network, variant
        self._run: Network | None = None

    def __call__(self, tile: torch.Tensor) -> torch.Tensor:
        return self.choose(lambda: tile)(tile)

    def choose(self, tile: Callable[[], torch.Tensor]) -> Network:
        """The way to run, which the first call chooses by that tile."""
        if self._run is None:
            with _choosing:
                self._run = self._run or self._chosen(tile())
        return self._run

    def _chosen(self, tile: torch.Tensor) -> Network:
        plain = eager(self._network)
        if self.variant == EAGER and not tile.is_cuda:
            return plain  # That is float32.
        try:
            exact = in_float32(self._network, tile).sigmoid()
        except RuntimeError as failure:
            if not is_out_of_memory(failure):
                raise
            log.warning("The GPU is too small to check against float32, so eager torch runs.")
            self.variant = EAGER
            return plain

        def error_of(run: Network) -> float:
            return float((run(tile).float().sigmoid() - exact).abs().nan_to_num(1).max())

        of_float16 = error_of(plain)
        if self.variant != EAGER:
            try:
                candidate = _built(self._network, self.variant, tile)
                error = error_of(candidate)
                if error <= max(TOLERANCE, min(2 * of_float16, _FLOAT16_TOLERANCE)):
                    return candidate
                why = f"its probabilities are off by {error:.3f}"
            # A missing compiler surfaces as many types, from several layers of torch.
            except Exception as failure:
                why = _first_line(failure)
            log.warning(
                "The variant %s is not usable here (%s), so eager torch runs.", self.variant, why
            )
            self.variant = EAGER
        if of_float16 <= _FLOAT16_TOLERANCE:
            return plain
        log.warning(
            "float16 is off by %.3f in probability, so the slower float32 runs.", of_float16
        )
        return partial(in_float32, self._network)


def in_float32(network: nn.Module, tile: torch.Tensor) -> torch.Tensor:
    """The logits of a tile in full precision, against which the variants are checked."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        logits: torch.Tensor = network(tile)
    return logits


def eager(network: nn.Module) -> Network:
    """The plain way to run a network on its device."""
    if next(network.parameters()).is_cuda:
        return mixed_precision(network)
    # A CPU's convolutions are twice as fast with the channels last.
    return lean_network(network, torch.float32, norm_in_torch)


def _built(network: nn.Module, variant: str, tile: torch.Tensor) -> Network:
    if variant == "lean" and tile.is_cuda:
        return _captured(_lean_on_gpu(network, tile), tile)
    if variant in (EAGER, "lean"):
        return eager(network)
    if variant == "graphs":
        return _captured(mixed_precision(network), tile)
    if variant == "compiled":
        return mixed_precision(torch.compile(network, dynamic=False))
    layout = torch.channels_last_3d
    with torch.inference_mode(False):
        turned = copy.deepcopy(network).to(memory_format=layout)  # type: ignore[call-overload]
    compiled = mixed_precision(torch.compile(turned, dynamic=False))
    return lambda batch: compiled(batch.contiguous(memory_format=layout)).contiguous()


def mixed_precision(network: Network) -> Network:
    """Run a network in float16 on a GPU. A CPU is far slower in it, and keeps float32."""

    def run(tile: torch.Tensor) -> torch.Tensor:
        # Cached casts would be freed while a CUDA graph still reads them.
        with torch.autocast("cuda", torch.float16, tile.is_cuda, cache_enabled=False):
            return network(tile)

    return run


def _lean_on_gpu(network: nn.Module, tile: torch.Tensor) -> Network:
    try:
        from segrely.model.device.kernels import norm_in_triton

        (lean := lean_network(network, torch.float16, norm_in_triton))(tile)
    # Triton needs a C compiler, and a card from Volta on.
    except Exception as error:
        log.warning("Triton does not run here (%s), so norms are slower.", _first_line(error))
        return lean_network(network, torch.float16, norm_in_torch)
    return lean


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _captured(network: Network, tile: torch.Tensor) -> Network:
    """Make the pass one CUDA graph, so the GPU does not wait while other threads hold Python."""
    if not tile.is_cuda:
        raise RuntimeError("CUDA graphs need a GPU")
    graph, batch = torch.cuda.CUDAGraph(), tile.clone()
    with torch.cuda.device(tile.device):
        pool, stream = _capture_place(tile.device)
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


@cache
def _capture_place(device: torch.device) -> tuple[Any, Any]:
    """A device's pool and stream. Members can share them, as they run in turn and are copied."""
    return torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def lean_network(network: nn.Module, dtype: torch.dtype, fused_norm: FusedNorm) -> Network:
    """Copy a network with its channels last, nnU-Net's norms fused, and dropout off."""
    with torch.inference_mode(False):
        lean = copy.deepcopy(network).to(dtype=dtype, memory_format=_LAYOUT)  # type: ignore[call-overload]

    def run(
        block: nn.Module, slope: float, input: torch.Tensor, skip: torch.Tensor | None = None
    ) -> torch.Tensor:
        output: torch.Tensor = block.get_submodule("conv")(input).contiguous(memory_format=_LAYOUT)
        added = None if skip is None else _rows(skip.contiguous(memory_format=_LAYOUT))
        fused_norm(_rows(output), block.norm, added, slope)  # type: ignore[arg-type]
        return output

    def run_residual(block: Any, slope: float, input: torch.Tensor) -> torch.Tensor:
        return run(block.conv2, slope, block.conv1(input), block.skip(input))

    for block in lean.modules():
        if isinstance(block, ConvDropoutNormReLU) and (slope := _slope_of(block)) is not None:
            block.forward = partial(run, block, slope)
        elif (
            isinstance(block, BasicBlockD)
            and not (block.apply_se or block.apply_stochastic_depth)
            and _slope_of(block.conv2) == 1
            and isinstance(block.nonlin2, nn.LeakyReLU)
        ):
            block.forward = partial(run_residual, block, block.nonlin2.negative_slope)
    return lambda tile: lean(tile.to(dtype, memory_format=_LAYOUT)).contiguous()


def norm_in_torch(
    rows: torch.Tensor, norm: nn.InstanceNorm3d, added: torch.Tensor | None, slope: float
) -> None:
    """Normalise, add and activate in place, by rows, as a few channels would not fill a vector."""
    length, voxels, flat = rows.shape[1], rows[..., 0].numel(), rows.flatten(1)
    # On a CPU, each part stays in the cache from one step to the next.
    height = len(flat) if rows.is_cuda else max(_VALUES_AT_ONCE // flat.shape[1], 1)
    mean = flat.sum(0, dtype=torch.float32).view(length, -1).sum(0) / voxels
    means, squares = mean.repeat(length).to(rows.dtype), []
    for part in torch.split(flat, height):
        part.sub_(means)
        if rows.dtype == torch.float32:
            squares.append((part * part).sum(0))
        else:  # A square could overflow.
            squares.append(torch.linalg.vector_norm(part, dim=0, dtype=torch.float32).square())
    variance = torch.stack(squares).sum(0).view(length, -1).sum(0) / voxels
    scales = (norm.weight * (variance + norm.eps).rsqrt()).repeat(length).to(rows.dtype)
    shifts = norm.bias.repeat(length)
    for at, part in zip(itertools.count(0, height), torch.split(flat, height)):
        torch.addcmul(shifts, part, scales, out=part)
        if added is not None:
            part.add_(added[at : at + height].flatten(1))
        if slope != 1:
            functional.leaky_relu_(part, slope)


def _rows(batch: torch.Tensor) -> torch.Tensor:
    return batch[0].permute(1, 2, 3, 0).flatten(0, 1)


def _slope_of(block: nn.Module) -> float | None:
    norm, activation = getattr(block, "norm", None), getattr(block, "nonlin", None)
    if type(norm) is not nn.InstanceNorm3d or not norm.affine or norm.track_running_stats:
        return None
    if activation is None:
        return 1
    return activation.negative_slope if isinstance(activation, nn.LeakyReLU) else None
