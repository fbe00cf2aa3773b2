"""From scans to a network's input, and from its output back to the scans' voxels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from segrely.core.image.boxes import Box, bounding_box
from segrely.core.image.brain import brain_of
from segrely.core.image.volume import Array, Mask, Spacing, Volume
from segrely.model.nnunet.resampling import Resampling


@dataclass(frozen=True, eq=False)
class Crop:
    """A sample's brain, in LPS order, and where it lies on the grid."""

    channels: Sequence[Array]
    brain: Mask
    spacing_mm: Spacing
    box: Box
    grid_shape: tuple[int, ...]


def cropped(scans: Sequence[Volume]) -> Crop:
    brain = brain_of(scans)
    box, grid = bounding_box(brain), scans[0].grid
    channels = [replace(scan, stored=scan.stored[box]).values() for scan in scans]
    return Crop(channels, brain[box], grid.spacing_mm, box, grid.shape)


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

    def normalised(self, crop: Crop) -> torch.Tensor:
        """Z-scores on the host, in the network's order of channels and axes."""
        brain = self.to_network_axes(crop.brain)
        channels = [
            _z_scores(self.to_network_axes(crop.channels[index]), brain if in_mask else None)
            for index, in_mask in zip(self.channel_order, self.normalise_in_mask, strict=True)
        ]
        return torch.from_numpy(np.stack(channels))

    def resampled(self, normalised: torch.Tensor, spacing_mm: Spacing) -> torch.Tensor:
        spacing = self._in_network_order(spacing_mm)
        sizes = zip(spacing, self.spacing_mm, normalised.shape[1:], strict=True)
        shape = tuple(max(round(old / new * length), 1) for old, new, length in sizes)
        return self.input_resampling.apply(normalised, shape, spacing, self.spacing_mm)

    def resampled_brain(self, crop: Crop, device: torch.device) -> torch.Tensor:
        brain = torch.from_numpy(self.to_network_axes(crop.brain)).to(device)
        return self.resampled(brain[None].float(), crop.spacing_mm)[0] > 0.5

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


def _z_scores(channel: Array, brain: Mask | None) -> Array:
    values = channel if brain is None else channel[brain]
    scores: Array = (channel - values.mean()) / max(values.std(), np.float32(1e-8))
    if brain is not None:
        scores *= brain
    return scores
