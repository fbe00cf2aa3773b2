"""`norm_in_torch` as two Triton kernels, which read the voxels twice and write them once."""

import torch
import triton
import triton.language as tl
from torch import nn

_VALUES_AT_ONCE, _MOST_PROGRAMS = 4096, 1024


def norm_in_triton(
    rows: torch.Tensor, norm: nn.InstanceNorm3d, added: torch.Tensor | None, slope: float
) -> None:
    """Normalise, add and activate in place, as a `FusedNorm`."""
    voxels, channels = rows[..., 0].numel(), rows.shape[2]
    width = triton.next_power_of_2(channels)
    height = max(_VALUES_AT_ONCE // width, 1)
    blocks = triton.cdiv(voxels, height)
    turns = triton.cdiv(blocks, _MOST_PROGRAMS)
    parts = rows.new_empty((triton.cdiv(blocks, turns), 2, channels), dtype=torch.float32)
    _moments[(len(parts),)](rows, parts, voxels, channels, width, height, turns)
    mean, mean_square = parts.sum(0, dtype=torch.float64) / voxels
    scale = norm.weight * ((mean_square - mean.square()).clamp(min=0) + norm.eps).rsqrt()
    affine = torch.stack([scale, norm.bias - mean * scale]).float()
    sizes = voxels, channels, width, height
    _transform[(blocks,)](
        rows, rows if added is None else added, affine, slope, *sizes, added is not None
    )


@triton.jit
def _moments(
    values,
    parts,
    voxels,
    channels: tl.constexpr,
    width: tl.constexpr,
    height: tl.constexpr,
    turns: tl.constexpr,
):
    """Each program sums the values and the squares of `turns` blocks of voxels."""
    channel = tl.arange(0, width)
    sums, squares = tl.zeros((height, width), tl.float32), tl.zeros((height, width), tl.float32)
    for turn in range(turns):
        voxel = (tl.program_id(0).to(tl.int64) * turns + turn) * height + tl.arange(0, height)
        exists = (voxel[:, None] < voxels) & (channel[None, :] < channels)
        block = tl.load(values + voxel[:, None] * channels + channel[None, :], exists, 0.0)
        block = block.to(tl.float32)
        sums += block
        squares += block * block
    own = parts + tl.program_id(0) * 2 * channels + channel
    tl.store(own, tl.sum(sums, 0), channel < channels)
    tl.store(own + channels, tl.sum(squares, 0), channel < channels)


@triton.jit
def _transform(
    values,
    added,
    affine,
    slope,
    voxels,
    channels: tl.constexpr,
    width: tl.constexpr,
    height: tl.constexpr,
    adds: tl.constexpr,
):
    channel = tl.arange(0, width)
    voxel = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)
    exists = (voxel[:, None] < voxels) & (channel[None, :] < channels)
    places = voxel[:, None] * channels + channel[None, :]
    scale = tl.load(affine + channel, channel < channels, 0.0)
    shift = tl.load(affine + channels + channel, channel < channels, 0.0)
    block = tl.load(values + places, exists, 0.0).to(tl.float32) * scale[None, :] + shift[None, :]
    if adds:
        block += tl.load(added + places, exists, 0.0).to(tl.float32)
    block = tl.where(block < 0, block * slope, block)
    tl.store(values + places, block.to(values.dtype.element_ty), exists)
