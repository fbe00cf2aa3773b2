"""From scans to a network's input, and from its output back to the scans' voxels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from segrely.core.image.brain import CroppedScans
from segrely.core.image.volume import Array, Spacing
from segrely.model.nnunet.resampling import Resampling


@dataclass(frozen=True)
class Preprocessing:
    """Members with equal preprocessing share one input."""

    channel_order: tuple[int, ...]
    normalise_in_mask: tuple[bool, ...]
    # For each axis of the network, the NIfTI axis that it runs along.
    axis_order: tuple[int, ...]
    expects_ras: bool
    spacing_mm: Spacing
    input_resampling: Resampling
    output_resampling: Resampling

    def normalised(self, scans: CroppedScans) -> torch.Tensor:
        """Z-scores on the host, in the network's order of channels and axes."""
        brain = self.to_network_axes(scans.brain.values)
        channels = np.zeros((len(self.channel_order), *brain.shape), np.float32)
        for out, index, in_mask in zip(
            channels, self.channel_order, self.normalise_in_mask, strict=True
        ):
            values, chosen = scans.channels[index].values(), brain if in_mask else ...
            # The order of the voxels changes the last bits of their mean.
            if not in_mask or self.expects_ras or self.axis_order != (2, 1, 0):
                values = self.to_network_axes(scans.crop(values).values)[chosen]
            out[chosen] = _z_scores(values)
        return torch.from_numpy(channels)

    def resampled(self, normalised: torch.Tensor, spacing_mm: Spacing) -> torch.Tensor:
        spacing = self._in_network_order(spacing_mm)
        sizes = zip(spacing, self.spacing_mm, normalised.shape[1:], strict=True)
        shape = tuple(max(round(old / new * length), 1) for old, new, length in sizes)
        return self.input_resampling.apply(normalised, shape, spacing, self.spacing_mm)

    def resampled_brain(self, scans: CroppedScans, device: torch.device) -> torch.Tensor:
        brain = torch.from_numpy(self.to_network_axes(scans.brain.values)).to(device)
        return self.resampled(brain[None].float(), scans.grid.spacing_mm)[0] > 0.5

    def with_intensities(
        self,
        data: torch.Tensor,
        inside: torch.Tensor,
        gains_and_shifts: Sequence[tuple[float, float]],
    ) -> torch.Tensor:
        """Scale and shift each channel of a resampled input, inside the brain."""
        changes = (gains_and_shifts[index] for index in self.channel_order)
        return torch.stack(
            [
                torch.where(inside, channel * gain + shift, channel)
                for channel, (gain, shift) in zip(data, changes, strict=True)
            ]
        )

    def restore(
        self, logits: torch.Tensor, shape: tuple[int, ...], spacing_mm: Spacing
    ) -> torch.Tensor:
        """Logits on the crop of `shape`, with its axes reversed: (head, k, j, i) in LPS order."""
        logits = self.output_resampling.apply(
            logits,
            tuple(shape[axis] for axis in self.axis_order),
            self.spacing_mm,
            self._in_network_order(spacing_mm),
        )
        logits = logits.permute(0, *(1 + self.axis_order.index(axis) for axis in (2, 1, 0)))
        return (logits.flip(2, 3) if self.expects_ras else logits).contiguous()

    def to_network_axes(self, array: Array) -> Array:
        turned = array[::-1, ::-1] if self.expects_ras else array
        return np.ascontiguousarray(turned.transpose(self.axis_order))

    def _in_network_order(self, spacing_mm: Spacing) -> Spacing:
        return tuple(spacing_mm[axis] for axis in self.axis_order)


def _z_scores(values: Array) -> Array:
    """To the last bit of `(values - values.mean()) / values.std()`, which centres them twice."""
    centred: Array = values - values.mean()
    centred /= max(np.sqrt(np.square(centred).mean()), np.float32(1e-8))
    return centred
