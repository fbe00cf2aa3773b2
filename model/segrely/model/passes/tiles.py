"""nnU-Net's sliding window, which runs a network of one patch size on a sample of any size."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np
import torch
from torch.nn import functional

from segrely.model.passes.plan import Flips

Network = Callable[[torch.Tensor], torch.Tensor]


def tiled_logits(
    network: Network, data: torch.Tensor, patch_size: tuple[int, ...], flips: Flips
) -> torch.Tensor:
    """Logits for (channel, z, y, x) of any size, averaged over `flips` of each tile.

    They are summed in float32, since nnU-Net's float16 underflows in a tile's corners.
    """
    padded, original = pad_to_patch(data, patch_size)
    starts = [tile_starts(*sizes) for sizes in zip(padded.shape[1:], patch_size, strict=True)]
    if all(len(along_axis) == 1 for along_axis in starts):
        return _mirrored_logits(network, padded, flips)[:, *original]
    weights = _tile_weights(patch_size, data.device)
    weight_sum = padded.new_zeros(padded.shape[1:])
    logit_sum = None
    for corner in itertools.product(*starts):
        tile = tuple(slice(at, at + size) for at, size in zip(corner, patch_size, strict=True))
        logits = _mirrored_logits(network, padded[:, *tile], flips)
        if logit_sum is None:
            logit_sum = padded.new_zeros((len(logits), *padded.shape[1:]))
        logit_sum[:, *tile] += logits * weights
        weight_sum[tile] += weights
    assert logit_sum is not None
    return logit_sum.div_(weight_sum)[:, *original]


def tiled_planes(
    logits_of: Network, data: torch.Tensor, patch_size: tuple[int, ...], axis: int, is_turned: bool
) -> Iterator[torch.Tensor]:
    """`tiled_logits` plane by plane along `axis`, from its end if it `is_turned`.

    `logits_of` takes one tile, and not a batch. Only the planes of one layer of tiles are held.
    """
    padded, original = pad_to_patch(data, patch_size)
    spans = [
        [slice(at, at + size) for at in tile_starts(length, size)]
        for length, size in zip(padded.shape[1:], patch_size, strict=True)
    ]
    layers, inside = spans.pop(axis)[:: -1 if is_turned else 1], list(original)
    kept, weights = inside.pop(axis), _tile_weights(patch_size, data.device)
    weight_sum = padded.new_zeros(padded.shape[1:])
    sums: dict[int, torch.Tensor] = {}

    def add(layer: slice, across: tuple[slice, ...]) -> None:
        tile = (*across[:axis], layer, *across[axis:])
        weighted = logits_of(padded[:, *tile]) * weights
        weight_sum[tile] += weights
        for at, plane in enumerate(weighted.unbind(axis + 1), layer.start):
            if at not in sums:
                sums[at] = plane.new_zeros((len(plane), *weight_sum.select(axis, at).shape))
            sums[at][:, *across].add_(plane)

    for layer, following in itertools.pairwise([*layers, slice(0, 0)]):
        for across in itertools.product(*spans):
            add(layer, across)
        for at in sorted(sums.keys() - range(following.start, following.stop), reverse=is_turned):
            if kept.start <= at < kept.stop:
                yield sums.pop(at).div_(weight_sum.select(axis, at))[:, *inside]
            else:
                del sums[at]


def central_tile(data: torch.Tensor, patch_size: tuple[int, ...]) -> torch.Tensor:
    """The tile in the middle, as a batch. A corner may be all air."""
    padded = pad_to_patch(data, patch_size)[0]
    sizes = zip(padded.shape[1:], patch_size, strict=True)
    tile = (slice((length - size) // 2, (length + size) // 2) for length, size in sizes)
    return padded[None, :, *tile].contiguous()


def pad_to_patch(
    data: torch.Tensor, patch_size: tuple[int, ...]
) -> tuple[torch.Tensor, tuple[slice, ...]]:
    """Centre the data among zeros, an odd voxel last, and say where it went."""
    amounts: list[int] = []
    original = []
    for length, size in zip(data.shape[1:], patch_size, strict=True):
        missing = max(size - length, 0)
        amounts = [missing // 2, missing - missing // 2, *amounts]
        original.append(slice(missing // 2, missing // 2 + length))
    return functional.pad(data, amounts), tuple(original)


def tile_starts(length: int, size: int) -> list[int]:
    """The starts of evenly spread tiles that overlap by at least half, or of single slices."""
    steps = math.ceil((length - size) / max(size / 2, 1))
    return [round((length - size) / steps * step) for step in range(steps + 1)] if steps else [0]


def _mirrored_logits(network: Network, tile: torch.Tensor, flips: Flips) -> torch.Tensor:
    batch = tile[None].contiguous()
    outputs = (
        network(batch.flip(dims)).flip(dims) if dims else network(batch)
        for dims in ([axis + 2 for axis in flip] for flip in flips)
    )
    total = next(outputs).float()
    for output in outputs:
        total += output
    return total[0].div_(len(flips))


@lru_cache(maxsize=32)
def _tile_weights(patch_size: tuple[int, ...], device: torch.device) -> torch.Tensor:
    z, y, x = np.ix_(*((np.arange(size) - size // 2) / (size / 8) for size in patch_size))
    weights = np.exp(-(z**2 + y**2 + x**2) / 2)
    return torch.from_numpy(weights.astype(np.float32)).to(device)
