"""nnU-Net's sliding window, which runs a network of one patch size on a sample of any size."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np

from segrely.model.passes import arrays
from segrely.model.passes.arrays import AnyArray, Device, library_of
from segrely.model.passes.plan import Flips

Network = Callable[[AnyArray], AnyArray]


def tiled_logits(
    network: Network, data: AnyArray, patch_size: tuple[int, ...], flips: Flips
) -> AnyArray:
    """Logits for (channel, z, y, x) of any size, averaged over `flips` of each tile.

    They are summed in float32, since nnU-Net's float16 underflows in a tile's corners.
    """
    padded, original = pad_to_patch(data, patch_size)
    starts = [tile_starts(*sizes) for sizes in zip(padded.shape[1:], patch_size, strict=True)]
    if all(len(along_axis) == 1 for along_axis in starts):
        return _mirrored_logits(network, padded, flips)[:, *original]
    weights = _tile_weights(patch_size, data.device)
    weight_sum = arrays.zeros(padded.shape[1:], padded)
    logit_sum = None
    for corner in itertools.product(*starts):
        tile = tuple(slice(at, at + size) for at, size in zip(corner, patch_size, strict=True))
        logits = _mirrored_logits(network, padded[:, *tile], flips)
        if logit_sum is None:
            logit_sum = arrays.zeros((len(logits), *padded.shape[1:]), padded)
        logit_sum[:, *tile] += logits * weights
        weight_sum[tile] += weights
    assert logit_sum is not None
    logit_sum /= weight_sum
    return logit_sum[:, *original]


def tiled_planes(
    logits_of: Network, data: AnyArray, patch_size: tuple[int, ...], axis: int, is_turned: bool
) -> Iterator[AnyArray]:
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
    weight_sum = arrays.zeros(padded.shape[1:], padded)
    sums: dict[int, AnyArray] = {}
    moved = library_of(data).moveaxis
    weight_planes = moved(weight_sum, axis, 0)

    def add(layer: slice, across: tuple[slice, ...]) -> None:
        tile = (*across[:axis], layer, *across[axis:])
        weighted = logits_of(padded[:, *tile]) * weights
        weight_sum[tile] += weights
        for at, plane in enumerate(moved(weighted, axis + 1, 0), layer.start):
            if at not in sums:
                sums[at] = arrays.zeros((len(plane), *weight_planes[at].shape), plane)
            part = sums[at][:, *across]
            part += plane

    for layer, following in itertools.pairwise([*layers, slice(0, 0)]):
        for across in itertools.product(*spans):
            add(layer, across)
        for at in sorted(sums.keys() - range(following.start, following.stop), reverse=is_turned):
            if kept.start <= at < kept.stop:
                sums[at] /= weight_planes[at]
                yield sums.pop(at)[:, *inside]
            else:
                del sums[at]


def central_tile(data: AnyArray, patch_size: tuple[int, ...]) -> AnyArray:
    """The tile in the middle, as a batch. A corner may be all air."""
    padded = pad_to_patch(data, patch_size)[0]
    sizes = zip(padded.shape[1:], patch_size, strict=True)
    tile = (slice((length - size) // 2, (length + size) // 2) for length, size in sizes)
    return arrays.contiguous(padded[None, :, *tile])


def pad_to_patch(data: AnyArray, patch_size: tuple[int, ...]) -> tuple[AnyArray, tuple[slice, ...]]:
    """Centre the data among zeros, an odd voxel last, and say where it went."""
    amounts, original = [], []
    for length, size in zip(data.shape[1:], patch_size, strict=True):
        missing = max(size - length, 0)
        amounts.append((missing // 2, missing - missing // 2))
        original.append(slice(missing // 2, missing // 2 + length))
    return arrays.padded(data, amounts), tuple(original)


def tile_starts(length: int, size: int) -> list[int]:
    """The starts of evenly spread tiles that overlap by at least half, or of single slices."""
    steps = math.ceil((length - size) / max(size / 2, 1))
    return [round((length - size) / steps * step) for step in range(steps + 1)] if steps else [0]


def _mirrored_logits(network: Network, tile: AnyArray, flips: Flips) -> AnyArray:
    batch, flipped = arrays.contiguous(tile[None]), library_of(tile).flip
    outputs = (
        flipped(network(flipped(batch, dims)), dims) if dims else network(batch)
        for dims in ([axis + 2 for axis in flip] for flip in flips)
    )
    total = arrays.as_type(next(outputs), "float32")
    for output in outputs:
        total += output
    total /= len(flips)
    return total[0]


@lru_cache(maxsize=32)
def _tile_weights(patch_size: tuple[int, ...], device: Device) -> AnyArray:
    z, y, x = np.ix_(*((np.arange(size) - size // 2) / (size / 8) for size in patch_size))
    weights = np.exp(-(z**2 + y**2 + x**2) / 2)
    return arrays.on_device(weights.astype(np.float32), device)
