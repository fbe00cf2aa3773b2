"""Dropout layers that draw from a pass's seed."""

import torch
from torch import nn

from segrely.model.passes.dropout import draws


class _SeededDropout(nn.Dropout):
    """MC dropout that works in evaluation mode, so that the normalisation stays frozen."""

    drops_channels = False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Drop values or channels, if this thread is within `dropping`."""
        if (stream := draws.get()) is None:
            return input
        # A choice of channels is small enough to draw on the CPU, and so is equal on all devices.
        shape = (*input.shape[:2], 1, 1, 1) if self.drops_channels else input.shape
        device = torch.device("cpu") if self.drops_channels else input.device
        generator = torch.Generator(device).manual_seed(int(stream.randint(2**31)))
        kept = torch.rand(shape, generator=generator, device=device) >= self.p
        return input * kept.to(input.device, non_blocking=True) / (1 - self.p)


def make_seeded(network: nn.Module) -> bool:
    """Put the network's dropout under the control of `dropping`. False if it has none."""
    found = False
    for layer in network.modules():
        if isinstance(layer, nn.Dropout | nn.Dropout3d) and 0 < layer.p < 1:
            layer.__dict__["drops_channels"] = isinstance(layer, nn.Dropout3d)
            layer.__class__ = _SeededDropout
            found = True
    return found
