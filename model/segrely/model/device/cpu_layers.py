"""A U-Net's layers in their fastest way on a CPU: channels last, and slab by slab.

A feature map of the paper's tile has 0.6 GB. Clearing new memory for each layer's output, and for
the decoder's joined maps, would take as long as the arithmetic.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from dynamic_network_architectures.building_blocks.unet_decoder import UNetDecoder
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional

from segrely.model.device import winograd

# Fills a slab of the output from the input's planes that reach it.
_SlabStep = Callable[[torch.Tensor, torch.Tensor], object]
# A batch of one, or two whose channels follow each other.
_Input = torch.Tensor | tuple[torch.Tensor, ...]
# The values in a slab, for each thread: enough to be worth a call, and few enough for the caches.
_SLAB_VALUES, _WINOGRAD_SLAB_VALUES, _CACHED_VALUES = 2**23, 2**21, 2**18
# From so many channels on, Winograd's convolution beats a direct one in float32. It loses too
# many digits for bfloat16, whose direct convolution is the faster of the two at every width.
_WINOGRAD_FROM = 32
# Below this product of voxels, input channels and output channels, its many calls cost more.
_WINOGRAD_WORK = 2**25
# In one slice: the pixels of a band for each thread, and the least that repay the transforms.
_BAND_PIXELS, _WINOGRAD_PIXELS = 2**10, 3000
# As torch aligns memory. The last bits of a matrix product depend on it.
_ALIGNMENT = 64


def has_bfloat16() -> bool:
    """Whether this processor multiplies bfloat16 itself. Otherwise that type is far slower."""
    return torch.cpu._is_avx512_bf16_supported()


class MapMemory:
    """Lends memory for feature maps, and takes it back when they die. Threads may share it."""

    def __init__(self) -> None:
        self._spare: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A tensor with any values."""
        spare = self._spare[size := math.prod(shape) * dtype.itemsize]
        try:
            block = spare.pop()
        except IndexError:
            # Unlike torch, numpy asks for huge pages, which are cleared several times as fast.
            block = np.empty(size + _ALIGNMENT, np.uint8)
        lent = block[-block.ctypes.data % _ALIGNMENT :][:size]
        weakref.finalize(lent, spare.append, block)
        return torch.from_numpy(lent).view(dtype).view(*shape)

    def release(self) -> None:
        """Give back all that is not lent."""
        self._spare.clear()


def tune_layers(network: nn.Module, memory: MapMemory) -> list[nn.Module]:
    """Give layers their way, and list those whose weights stay in float32."""
    exact: list[nn.Module] = []
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return exact
    way: Callable[..., torch.Tensor]
    for name, layer in network.named_modules():
        if ".seg_layers." in name:
            way = _head
            exact.append(layer)
        elif isinstance(layer, nn.Conv3d):
            way = _convolution
        elif isinstance(layer, nn.ConvTranspose3d):
            way = _upsampling
        elif isinstance(layer, nn.AvgPool3d):
            way = _pooling
        else:
            if isinstance(layer, UNetDecoder):
                layer.forward = partial(_decoded, layer)
            continue
        layer.forward = partial(way, layer, memory)
    return exact


def _suits_winograd(layer: Any, kernel: tuple[int, int, int]) -> bool:
    is_wide = min(layer.in_channels, layer.out_channels) >= _WINOGRAD_FROM
    is_plain = layer.kernel_size == kernel and set(layer.stride) == {1}
    return is_wide and is_plain and layer.weight.dtype == torch.float32


def _decoded(decoder: Any, skips: list[torch.Tensor]) -> torch.Tensor:
    """`UNetDecoder.forward`, which leaves it to each stage's first convolution to join its maps."""
    features = skips.pop()
    for upsampling, stage in zip(decoder.transpconvs, decoder.stages, strict=True):
        features = stage((upsampling(features), skips.pop()))
    logits: torch.Tensor = decoder.seg_layers[-1](features)
    return logits


def _convolution(layer: Any, memory: MapMemory, input: _Input) -> torch.Tensor:
    maps = [_voxels(each) for each in (input if isinstance(input, tuple) else [input])]
    axes = zip(maps[0].shape, layer.kernel_size, layer.padding, layer.stride, strict=False)
    depth, height, width = ((n + 2 * pad - size) // step + 1 for n, size, pad, step in axes)
    shape, dtype = (depth, height, width, layer.out_channels), maps[0].dtype

    def directly(planes: torch.Tensor, padding: int = 0) -> torch.Tensor:
        settings = (padding, *layer.padding[1:]), layer.stride, layer.dilation, layer.groups
        return torch.mkldnn_convolution(_batch(planes), layer.weight, layer.bias, *settings)

    def fill_directly(planes: torch.Tensor, slab: torch.Tensor) -> None:
        slab.copy_(_voxels(directly(planes)))

    if _suits_winograd(layer, (1, 3, 3)) and depth == 1 and height * width >= _WINOGRAD_PIXELS:
        return _in_bands(layer, maps, memory.empty(shape, dtype))
    fill: _SlabStep = fill_directly
    if _suits_winograd(layer, (3, 3, 3)) and math.prod(shape) * layer.in_channels >= _WINOGRAD_WORK:
        tiles = math.ceil(_slab_depth(shape, _WINOGRAD_SLAB_VALUES) / winograd.OUTPUTS)
        planes = tiles * winograd.OUTPUTS
        fill = winograd.Convolution(layer.weight, layer.bias, (planes, height, width))
    elif (planes := _slab_depth(shape, _SLAB_VALUES)) == depth:
        return directly(_joined_planes(maps, 0, len(maps[0])), layer.padding[0])
    output = memory.empty(shape, dtype)
    for at in range(0, depth, planes):
        slab, start = output[at : at + planes], at * layer.stride[0] - layer.padding[0]
        stop = start + (len(slab) - 1) * layer.stride[0] + layer.kernel_size[0]
        fill(_joined_planes(maps, start, stop), slab)
    return _batch(output)


def _in_bands(layer: Any, maps: Sequence[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    """A 2-D network's convolution by Winograd's way, a few rows at a time."""
    fill, slices = winograd.SliceConvolution(layer.weight, layer.bias), [each[0] for each in maps]
    tiles = _BAND_PIXELS * torch.get_num_threads() / output.shape[2] / winograd.OUTPUTS
    rows = math.ceil(tiles) * winograd.OUTPUTS
    for at in range(0, output.shape[1], rows):
        band = output[0, at : at + rows]
        fill(_joined_planes(slices, at - 1, at + len(band) + 1), band)
    return _batch(output)


def _joined_planes(maps: Sequence[torch.Tensor], start: int, stop: int) -> torch.Tensor:
    """Those planes with the channels of all maps, and zeros for planes outside them."""
    parts = [each[max(start, 0) : stop] for each in maps]
    before, after = -start, stop - len(maps[0])
    planes = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
    if before <= 0 and after <= 0:
        return planes
    return functional.pad(planes, (0, 0) * (planes.ndim - 1) + (max(before, 0), max(after, 0)))


def _upsampling(layer: Any, memory: MapMemory, input: torch.Tensor) -> torch.Tensor:
    """A transposed convolution whose kernel is its stride, so each voxel makes its own block."""
    voxels, (deep, high, wide) = _voxels(input), layer.stride
    depth, height, width, _ = voxels.shape
    shape = depth * deep, height * high, width * wide, layer.out_channels
    weights = layer.weight, layer.bias, layer.stride
    if shape[0] == 1:  # torch's 3-D way is several times slower on one slice.
        flat = layer.weight[:, :, 0], layer.bias, layer.stride[1:]
        return functional.conv_transpose2d(input[:, :, 0], *flat)[:, :, None]
    if (planes := math.ceil(_slab_depth(shape, _SLAB_VALUES) / deep)) == depth:
        return functional.conv_transpose3d(input, *weights)
    output = memory.empty(shape, input.dtype)
    slabs = torch.split(output, planes * deep)
    for part, slab in zip(torch.split(voxels, planes), slabs, strict=True):
        slab.copy_(_voxels(functional.conv_transpose3d(_batch(part), *weights)))
    return _batch(output)


def _pooling(layer: Any, memory: MapMemory, input: torch.Tensor) -> torch.Tensor:
    """The means of blocks, which torch lacks in bfloat16, and takes slowly with channels last."""
    windows = _voxels(input)
    for axis, step in enumerate(layer.stride):
        windows = windows.unfold(axis, step, step)
    output = memory.empty(windows.shape[:4], input.dtype)
    planes = _slab_depth(output.shape, _CACHED_VALUES)
    for part, slab in zip(torch.split(windows, planes), torch.split(output, planes), strict=True):
        total = torch.zeros(slab.shape)
        for corner in np.ndindex(*layer.stride):
            total += part[..., *corner]
        slab.copy_(total.div_(math.prod(layer.stride)))
    return _batch(output)


def _head(layer: Any, memory: MapMemory, input: torch.Tensor) -> torch.Tensor:
    """The last layer, in float32: bfloat16 would round a logit of 8 to sixteenths."""
    voxels, weight = _voxels(input), layer.weight.flatten(1)
    logits = memory.empty((len(weight), *voxels.shape[:3]), torch.float32)
    planes = _slab_depth(voxels.shape, _CACHED_VALUES)
    for part, slab in zip(torch.split(voxels, planes), torch.split(logits, planes, 1), strict=True):
        torch.addmm(layer.bias[:, None], weight, part.flatten(0, 2).float().T, out=slab.flatten(1))
    return logits[None]


def _slab_depth(shape: Sequence[int], values: int) -> int:
    """The planes of each of the fewest, and equal, slabs that give a thread so many values."""
    return math.ceil(shape[0] / math.ceil(math.prod(shape) / values / torch.get_num_threads()))


def _voxels(batch: torch.Tensor) -> torch.Tensor:
    return batch[0].movedim(0, 3).contiguous()


def _batch(voxels: torch.Tensor) -> torch.Tensor:
    return voxels[None].movedim(4, 1)
