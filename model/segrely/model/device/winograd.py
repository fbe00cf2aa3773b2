"""3×3×3 and 3×3 convolutions with a quarter of the multiplications, by Winograd's filtering.

Along each of the first two axes, four outputs come from six products instead of twelve (Lavin and
Gray, 2016). oneDNN convolves along any third. Only float32's rounding differs from the direct way.
"""

import math

import torch
from torch.nn import functional

OUTPUTS = 4
_INPUTS = OUTPUTS + 2
# The filter and the voxels are multiplied as polynomials, by their values at these points and at
# infinity. Larger points would lose more digits. The product at 1 reaches every output once.
_POINTS = (1, 0, -1, 0.5, -2)


def _values_at_points(terms: int) -> torch.Tensor:
    finite = torch.linalg.vander(torch.tensor(_POINTS, dtype=torch.float64), N=terms)
    return torch.cat([finite, torch.eye(terms, dtype=torch.float64)[-1:]])


_FROM_VOXELS = _values_at_points(_INPUTS).inverse().T.float().contiguous()
_FROM_FILTER = torch.kron(_values_at_points(3), _values_at_points(3)).float()
_TO_VOXELS = _values_at_points(OUTPUTS).T.float().contiguous()


class SliceConvolution:
    """Convolves bands of one slice, as (row, pixel, channel)."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        outputs, channels = weight.shape[:2]
        filters = _FROM_FILTER @ weight[:, :, 0].permute(2, 3, 0, 1).reshape(9, -1)
        self._filters, self._bias = filters.view(-1, outputs, channels).mT, bias

    def __call__(self, rows: torch.Tensor, output: torch.Tensor) -> None:
        """Fill `output` from `rows`, which has a row more on either side."""
        height, width, outputs = output.shape
        padded = functional.pad(rows, (0, 0, 1, 1 + -width % OUTPUTS, 0, -height % OUTPUTS))
        windows = padded.unfold(0, _INPUTS, OUTPUTS).unfold(1, _INPUTS, OUTPUTS)
        spread = _along_both(_FROM_VOXELS, windows.permute(3, 4, 0, 1, 2))
        products = spread.view(_INPUTS**2, -1, rows.shape[2]) @ self._filters
        if self._bias is not None:
            products[0] += self._bias
        tiles = _along_both(_TO_VOXELS, products).view(OUTPUTS, OUTPUTS, len(windows), -1, outputs)
        output.copy_(tiles.permute(2, 0, 3, 1, 4).flatten(2, 3).flatten(0, 1)[:height, :width])


class Convolution:
    """Convolves slabs of (plane, row, voxel, channel), and keeps its buffers between them."""

    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None, size: tuple[int, int, int]
    ) -> None:
        """`size` is that of the largest slab of the output."""
        (depth, height, width), (outputs, channels) = size, weight.shape[:2]
        filters = _FROM_FILTER @ weight.permute(2, 3, 0, 4, 1).reshape(9, -1)
        self._filters = filters.view(_INPUTS, _INPUTS, -1, 1, 3, channels).movedim(-1, 3)
        self._bias = bias
        tiles, rows = math.ceil(depth / OUTPUTS), math.ceil(height / OUTPUTS) * OUTPUTS
        self._spread = weight.new_zeros((_INPUTS, tiles, rows + 2, width, channels))
        self._products = weight.new_empty((_INPUTS, tiles, rows, width, outputs))

    def __call__(self, planes: torch.Tensor, output: torch.Tensor) -> None:
        """Fill `output` from `planes`, which has a plane more on either side."""
        tiles, height = torch.split(output, OUTPUTS), output.shape[1]
        for tile in range(len(tiles)):
            # Planes past the end would reach only outputs past the end.
            own = planes[tile * OUTPUTS :][:_INPUTS].flatten(1)
            spread = self._spread[:, tile, 1 : height + 1].flatten(1)
            torch.mm(_FROM_VOXELS[:, : len(own)], own, out=spread)
        for point, filters in enumerate(self._filters):
            spread, products = (
                each[point, : len(tiles)] for each in (self._spread, self._products)
            )
            _convolve_planes(spread, filters, None if point else self._bias, products)
        for tile, own in enumerate(tiles):
            factors = _TO_VOXELS[: len(own)], self._products[:, tile, :height].flatten(1)
            torch.mm(*factors, out=own.flatten(1))


def _along_both(transform: torch.Tensor, tiles: torch.Tensor) -> torch.Tensor:
    """Transform the rows and the columns of tiles, whose 6×6 points are the slowest axes."""
    by_rows = (transform @ tiles.reshape(_INPUTS, -1)).view(len(transform), _INPUTS, -1)
    return torch.bmm(transform.expand(len(transform), -1, -1), by_rows)


def _convolve_planes(
    padded: torch.Tensor, filters: torch.Tensor, bias: torch.Tensor | None, output: torch.Tensor
) -> None:
    """Fill `output` from planes that have a row more on either side."""
    windows = padded.flatten(2).unfold(1, _INPUTS, OUTPUTS).mT.flatten(0, 1)
    spread = torch.bmm(_FROM_VOXELS.expand(len(windows), -1, -1), windows)
    image = spread.view(1, -1, *padded.shape[2:]).movedim(3, 1)
    products = []
    for point, weight in enumerate(filters):
        # The stride picks this point's rows, which saves a copy.
        rows = image.narrow(2, point, image.shape[2] - _INPUTS + 1)
        shift = None if point else bias
        product = torch.mkldnn_convolution(rows, weight, shift, (0, 1), (_INPUTS, 1), (1, 1), 1)
        products.append(product[0].movedim(0, 2))
    stacked, tiles = torch.stack(products, 1).flatten(2), output.view(len(windows), OUTPUTS, -1)
    torch.bmm(_TO_VOXELS.expand(len(windows), -1, -1), stacked, out=tiles)
