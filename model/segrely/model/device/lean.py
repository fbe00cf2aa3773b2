"""A faster copy of a network: channels last, and each norm fused with what follows it."""

import copy
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from dynamic_network_architectures.building_blocks.residual import BasicBlockD
from dynamic_network_architectures.building_blocks.simple_conv_blocks import ConvDropoutNormReLU
from torch import nn
from torch.nn import functional

from segrely.model.device.cpu_layers import MapMemory, tune_layers

Network = Callable[[torch.Tensor], torch.Tensor]

# Changes (row, voxel of a row, channel) in place. It takes the norm, what to add, and the slope
# of the activation below 0, which is 1 for none.
FusedNorm = Callable[[torch.Tensor, nn.InstanceNorm3d, torch.Tensor | None, float], None]
_LAYOUT = torch.channels_last_3d
# So many values stay in a core's cache from one step of a norm to the next.
_VALUES_AT_ONCE = 2**17
_ROWS_OF_A_GUESS = 64


def lean_network(
    network: nn.Module, dtype: torch.dtype, fused_norm: FusedNorm, memory: MapMemory | None = None
) -> Network:
    """Copy a network to run with feature maps of `dtype`. Norms keep their weights in float32."""
    with torch.inference_mode(False):
        lean = copy.deepcopy(network)
        is_cuda = next(lean.parameters()).is_cuda
        exact = [] if is_cuda else tune_layers(lean, memory or MapMemory())
        if is_cuda:
            _tune_for_gpu(lean)
        for layer in lean.modules():
            kept = layer in exact or isinstance(layer, nn.InstanceNorm3d | nn.BatchNorm3d)
            for weight in layer.parameters(recurse=False):
                layout = _LAYOUT if weight.ndim == 5 else torch.contiguous_format
                weight.data = weight.to(torch.float32 if kept else dtype, memory_format=layout)

    def run(block: Any, slope: float, input: Any, skip: torch.Tensor | None = None) -> torch.Tensor:
        output: torch.Tensor = block.conv(input)
        if hasattr(block, "dropout"):
            output = block.dropout(output)
        output = output.contiguous(memory_format=_LAYOUT)
        added = None if skip is None else _rows(skip.contiguous(memory_format=_LAYOUT))
        fused_norm(_rows(output), block.norm, added, slope)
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


def _tune_for_gpu(network: nn.Module) -> None:
    """Spare a GPU two steps that only move memory, and take a third of a pass."""
    layer: Any
    for layer in network.modules():
        if isinstance(layer, nn.AvgPool3d):
            # torch's own turns the channels first.
            layer.forward = partial(_block_means, layer)  # type: ignore[method-assign]
        is_fused = isinstance(layer, ConvDropoutNormReLU) and _slope_of(layer) is not None
        if is_fused and not hasattr(layer, "dropout"):
            # torch adds a bias in a step of its own, and the norm would take it away again.
            layer.conv.bias = None


def _block_means(layer: Any, input: torch.Tensor) -> torch.Tensor:
    blocks = input[0].movedim(0, 3)
    for axis in (2, 1, 0):
        blocks = torch.unflatten(blocks, axis, (-1, layer.stride[axis]))
    return blocks.mean((1, 3, 5))[None].movedim(4, 1)


def norm_at_once(
    rows: torch.Tensor, norm: nn.InstanceNorm3d, added: torch.Tensor | None, slope: float
) -> None:
    """A `FusedNorm` for a GPU without Triton. It sums in float32, and copies no map."""
    flat, voxels = rows.flatten(1), rows.flatten(0, 1)
    sums = flat.sum(0, dtype=torch.float32)
    squares = torch.linalg.vector_norm(flat, dim=0, dtype=torch.float32).square_()
    mean, square = torch.stack([sums, squares]).view(2, *rows.shape[1:]).sum(1) / len(voxels)
    statistics = norm.weight, norm.bias, mean, (square - mean.square()).clamp_(min=0)
    # Of torch's norms, only this one writes in place. Its further outputs are for training.
    outputs = voxels, mean.new_empty(0), mean.new_empty(0)
    torch.native_batch_norm(voxels, *statistics, False, 0, norm.eps, out=outputs)
    if added is not None:
        rows.add_(added)
    if slope != 1:
        functional.leaky_relu_(rows, slope)


def norm_in_torch(
    rows: torch.Tensor, norm: nn.InstanceNorm3d, added: torch.Tensor | None, slope: float
) -> None:
    """A `FusedNorm` for a CPU. It works by rows, as a few channels would not fill a vector."""
    length, flat = rows.shape[1], rows.flatten(1)
    at_once = _VALUES_AT_ONCE * torch.get_num_threads()
    parts = torch.split(flat, height := max(at_once // flat.shape[1], 1))
    # Sums of squares lose their digits far from the mean, so they are taken around a guess of it.
    guess = rows[:: len(rows) // _ROWS_OF_A_GUESS | 1].mean((0, 1), dtype=torch.float32)
    centre, sums = guess.repeat(length), guess.new_zeros((2, flat.shape[1]), dtype=torch.float64)
    for part in parts:
        centred = part - centre
        sums[0].add_(centred.sum(0))
        sums[1].add_(centred.square_().sum(0))
    offset, square = sums.view(2, length, -1).sum(1) / rows[..., 0].numel()
    scale = norm.weight * ((square - offset.square()).clamp(min=0) + norm.eps).rsqrt()
    shift = norm.bias - (guess + offset) * scale
    scales, shifts = scale.float().repeat(length), shift.float().repeat(length)
    for at, part in zip(itertools.count(0, height), parts):
        values = part.float()
        torch.addcmul(shifts, values, scales, out=values)
        if added is not None:
            values.add_(added[at : at + height].flatten(1))
        if slope != 1:
            functional.leaky_relu_(values, slope)
        if values is not part:
            part.copy_(values)


def _rows(batch: torch.Tensor) -> torch.Tensor:
    return batch[0].permute(1, 2, 3, 0).flatten(0, 1)


def _slope_of(block: Any) -> float | None:
    norm, activation = getattr(block, "norm", None), getattr(block, "nonlin", None)
    if type(norm) is not nn.InstanceNorm3d or not norm.affine or norm.track_running_stats:
        return None
    if activation is None:
        return 1
    is_last = block.all_modules[-1] is activation
    return activation.negative_slope if is_last and isinstance(activation, nn.LeakyReLU) else None
