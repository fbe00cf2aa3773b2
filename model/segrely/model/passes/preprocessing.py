"""From scans to a network's input, and from its output back to the scans' voxels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from scipy import ndimage

from segrely.core.image.boxes import dilate
from segrely.core.image.foreground import CroppedScans
from segrely.core.image.volume import Grid, Spacing

# Beyond the reach of the reliability scores, as a reference may leave the foreground a little.
_NEAR_FOREGROUND_VOXELS = 3
OWN_SPACING = 0.0


@dataclass(frozen=True)
class Resampling:
    """nnU-Net's `resample_data_or_seg_to_shape`, as one matrix product per axis."""

    order: int = 3
    order_z: int = 0
    force_separate_z: bool | None = False
    separate_z_anisotropy_threshold: float = 3

    def apply(
        self,
        data: torch.Tensor,
        shape: tuple[int, ...],
        spacing: Spacing,
        new_spacing: Spacing,
        part: "_Part | None" = None,
    ) -> torch.Tensor:
        """Resample (channel, z, y, x) to `shape`, or the planes that make a `part` of that."""
        old_shape = list(data.shape[1:])
        if part:
            old_shape[part.axis] = part.old_length
        if tuple(old_shape) == shape:
            return data

        def along(data: torch.Tensor, axis: int, order: int) -> torch.Tensor:
            if old_shape[axis] == shape[axis]:
                return data
            weights = _weights_on(data.device, old_shape[axis], shape[axis], order)
            if part and part.axis == axis:
                weights = weights[part.planes, part.sources]
            return _along(data, axis, weights, order)

        coarse = self._coarse_axis(spacing, new_spacing)
        fine = [axis for axis in range(3) if axis != coarse]
        source = data
        # The last axis is the slowest, so it is done where the data are smallest.
        for axis in fine[:: -1 if math.prod(shape) > math.prod(old_shape) else 1]:
            data = along(data, axis, self.order)
        if self.order > 1:
            # Splines overshoot. nnU-Net clips each volume, or each slice of a thick-slice one.
            dims = [axis + 1 for axis in fine]
            data = data.clamp(source.amin(dims, keepdim=True), source.amax(dims, keepdim=True))
        return data if coarse is None else along(data, coarse, self.order_z)

    @property
    def is_local(self) -> bool:
        """Whether a voxel depends on its neighbours alone, so that parts can be made apart."""
        return max(self.order, self.order_z) <= 1

    def part(
        self, axis: int, planes: slice, lengths: tuple[int, int], spacings: tuple[Spacing, Spacing]
    ) -> "_Part":
        """Find the sources of some planes. `lengths` of the axis and `spacings` are (old, new)."""
        if lengths[0] == lengths[1]:
            return _Part(axis, planes, planes, lengths[0])
        order = self.order_z if axis == self._coarse_axis(*spacings) else self.order
        weights = _weights_on(torch.device("cpu"), *lengths, order).numpy()
        first, last = np.flatnonzero(weights[planes].any(axis=0))[[0, -1]].tolist()
        return _Part(axis, planes, slice(first, last + 1), lengths[0])

    def _coarse_axis(self, spacing: Spacing, new_spacing: Spacing) -> int | None:
        if self.force_separate_z is None:
            limit = self.separate_z_anisotropy_threshold
            anisotropic = [s for s in (spacing, new_spacing) if max(s) / min(s) > limit]
        else:
            anisotropic = [spacing] if self.force_separate_z else []
        if not anisotropic:
            return None
        steps = anisotropic[0]
        return steps.index(max(steps)) if steps.count(max(steps)) == 1 else None


@dataclass(frozen=True)
class _Part:
    """Some planes of a resampled volume, and the planes of the old one that they are made of."""

    axis: int
    planes: slice
    sources: slice
    old_length: int


def _along(data: torch.Tensor, axis: int, weights: torch.Tensor, order: int) -> torch.Tensor:
    if axis == 2:
        return data @ weights.T
    rows = data.flatten(axis + 2)
    if order == 1 and axis == 0 and not data.is_cuda:
        # Each plane is made of two, so nearly all of a matrix product would be with zeros.
        resampled = rows.new_empty((len(rows), len(weights), rows.shape[2]))
        for plane, shares in enumerate(weights.numpy()):
            first, last = np.flatnonzero(shares)[[0, -1]]
            torch.lerp(
                rows[:, first], rows[:, last], 1 - float(shares[first]), out=resampled[:, plane]
            )
    else:
        resampled = weights @ rows
    return resampled.reshape(*resampled.shape[:-1], *data.shape[axis + 2 :])


# Kept on the device, since a copy from the host would wait for all queued work.
@lru_cache(maxsize=256)
def _weights_on(device: torch.device, old_length: int, length: int, order: int) -> torch.Tensor:
    """The resampling matrix, whose column `i` is what scipy makes of an impulse at voxel `i`."""
    positions = [old_length / length * (np.arange(length) + 0.5) - 0.5]
    columns = [
        ndimage.map_coordinates(impulse, positions, order=order, mode="nearest")
        for impulse in np.eye(old_length)
    ]
    weights = np.stack(columns, axis=1)
    # The spline's far tail would be subnormal in float32, which is very slow on CPUs.
    weights[np.abs(weights) < 1e-12] = 0
    return torch.from_numpy(weights.astype(np.float32)).to(device)


@dataclass(frozen=True, eq=False)
class ScanTensors:
    """A sample on any device. Masks are (k, j, i) in the box of `crop`, which stays on the host."""

    crop: CroppedScans
    # float32 (channel, voxel of the foreground), and those voxels' places in the box.
    values: torch.Tensor
    places: torch.Tensor
    foreground: torch.Tensor
    air: torch.Tensor

    @classmethod
    def of(cls, crop: CroppedScans, *, pinned: bool = False) -> "ScanTensors":
        """The scans as tensors on the host. `pinned` ones are copied to a GPU sooner."""
        foreground = np.ascontiguousarray(crop.foreground.values.T)
        air = ~dilate(crop.foreground.values, neighbours=6, passes=_NEAR_FOREGROUND_VOXELS).T
        values = np.stack([channel.values() for channel in crop.channels])
        arrays = values, np.flatnonzero(foreground), foreground.copy(), air
        tensors = map(torch.from_numpy, arrays)
        return cls(crop, *(each.pin_memory() if pinned else each for each in tensors))

    def to(self, device: torch.device) -> "ScanTensors":
        """The same scans on another device."""
        tensors = self.values, self.places, self.foreground, self.air
        # Towards the host, a copy that is still under way would be read too early.
        moved = (each.to(device, non_blocking=device.type == "cuda") for each in tensors)
        return ScanTensors(self.crop, *moved)

    def in_box(self, vector: torch.Tensor, outside: torch.Tensor | None = None) -> torch.Tensor:
        """Spread the foreground's values over the box, with 0 or `outside` around them."""
        box = vector.new_zeros(self.foreground.numel())
        box = box if outside is None else box.add_(outside)
        return box.index_copy_(0, self.places, vector).view(self.foreground.shape)


@dataclass(frozen=True)
class FixedScale:
    """nnU-Net's normalisation of CT, by what it saw within the labels of the training cases."""

    low: float
    high: float
    mean: float
    spread: float

    def apply(self, values: torch.Tensor) -> torch.Tensor:
        """Clip and standardise the values."""
        return values.clamp(self.low, self.high).sub_(self.mean).div_(max(self.spread, 1e-8))


@dataclass(frozen=True)
class Preprocessing:
    """How a member wants its input. Members that want the same share one."""

    channel_order: tuple[int, ...]
    normalise_in_mask: tuple[bool, ...]
    # None for a channel that is z-scored.
    fixed_scales: tuple[FixedScale | None, ...]
    # For each axis of the network, the NIfTI axis that it runs along.
    axis_order: tuple[int, ...]
    # `OWN_SPACING` along an axis that is not resampled, as across the slices of a 2-D network.
    spacing_mm: Spacing
    input_resampling: Resampling
    output_resampling: Resampling
    # The axes of LPS that run the other way.
    flipped: tuple[int, ...] = ()
    # Whether each case must first be turned to the orientation of its own files.
    follows_files: bool = False
    # Whether `spacing_mm` counts a case's own voxels, whatever their size.
    in_pixels: bool = False

    def oriented(self, axis_codes: str) -> "Preprocessing":
        """These steps for a network that saw its training cases in that orientation, not in LPS."""
        along, flipped = turn_to(axis_codes)
        order = tuple(along[axis] for axis in self.axis_order)
        return replace(self, axis_order=order, flipped=flipped, follows_files=False)

    def for_grid(self, grid: Grid) -> "Preprocessing":
        """These steps for a case on that grid."""
        steps = self.oriented(grid.stored_codes or "LPS") if self.follows_files else self
        spacings = zip(self.spacing_mm, steps._in_network_order(grid.spacing_mm), strict=True)
        if self.in_pixels:
            return replace(steps, spacing_mm=tuple((count or 1) * own for count, own in spacings))
        return replace(steps, spacing_mm=tuple(wanted or own for wanted, own in spacings))

    def network_input(self, scans: ScanTensors) -> torch.Tensor:
        """Normalise and resample the scans, in the network's order of channels and axes."""
        channels = []
        for index, in_mask, scale in zip(
            self.channel_order, self.normalise_in_mask, self.fixed_scales, strict=True
        ):
            values = scans.values[index]
            if scale:
                channels.append(scale.apply(scans.in_box(values)))
                continue
            if in_mask and scans.crop.grid.flat_axis is not None:
                channels.append(scans.in_box(_standardised(values, scans.values.ne(0).any(0))))
                continue
            # Without a mask, the zeros of the box count too.
            zeros = 0 if in_mask else scans.foreground.numel() - len(values)
            centred = values - (mean := values.sum() / (len(values) + zeros))
            variance = (centred.square().sum() + zeros * mean.square()) / (len(values) + zeros)
            spread = variance.sqrt().clamp(min=1e-8)
            channels.append(scans.in_box(centred.div_(spread), None if in_mask else -mean / spread))
        return self._resampled(torch.stack(channels), scans)

    def _resampled(self, channels: torch.Tensor, scans: ScanTensors) -> torch.Tensor:
        data = self.to_network_axes(channels)
        spacing = self._in_network_order(scans.crop.grid.spacing_mm)
        sizes = zip(spacing, self.spacing_mm, data.shape[1:], strict=True)
        shape = tuple(max(round(old / new * length), 1) for old, new, length in sizes)
        return self.input_resampling.apply(data, shape, spacing, self.spacing_mm)

    def resampled_foreground(self, scans: ScanTensors) -> torch.Tensor:
        """The foreground's mask on the voxels of `network_input`."""
        return self._resampled(scans.foreground[None].float(), scans)[0] > 0.5

    def with_intensities(
        self,
        data: torch.Tensor,
        inside: torch.Tensor,
        gains_and_shifts: Sequence[tuple[float, float]],
    ) -> torch.Tensor:
        """Scale and shift each channel of a network's input, inside the foreground."""
        changes = (gains_and_shifts[index] for index in self.channel_order)
        changed = [each * gain + shift for each, (gain, shift) in zip(data, changes, strict=True)]
        return torch.where(inside, torch.stack(changed), data)

    @property
    def depth_axis(self) -> tuple[int, bool]:
        """The network's axis that runs along k, and whether it runs the other way."""
        return self.axis_order.index(2), 2 in self.flipped

    def restore(
        self,
        logits: torch.Tensor,
        shape: tuple[int, ...],
        spacing_mm: Spacing,
        part: _Part | None = None,
    ) -> torch.Tensor:
        """Logits on the crop of `shape`, with its axes reversed: (head, k, j, i) in LPS order."""
        shape = tuple(shape[axis] for axis in self.axis_order)
        spacing = self._in_network_order(spacing_mm)
        logits = self.output_resampling.apply(logits, shape, self.spacing_mm, spacing, part)
        logits = logits.permute(0, *(1 + self.axis_order.index(axis) for axis in (2, 1, 0)))
        return self._flipped(logits).contiguous()

    def restore_slabs(
        self,
        planes: Iterator[torch.Tensor],
        count: int,
        shape: tuple[int, ...],
        spacing_mm: Spacing,
        step: int,
    ) -> Iterator[torch.Tensor]:
        """`restore` in slabs of `step` along k, from the network's `count` planes in k's order."""
        (axis, is_turned), depth = self.depth_axis, shape[2]
        spacings = self.spacing_mm, self._in_network_order(spacing_mm)
        places = iter(range(count)[:: -1 if is_turned else 1])
        held: dict[int, torch.Tensor] = {}
        for start in range(0, depth, step):
            stop = min(start + step, depth)
            wanted = slice(depth - stop, depth - start) if is_turned else slice(start, stop)
            part = self.output_resampling.part(axis, wanted, (count, depth), spacings)
            sources = range(count)[part.sources]
            held = {at: held[at] for at in sources if at in held}
            while any(at not in held for at in sources):
                held[next(places)] = next(planes)
            # No name holds a slab, or it would stay while the other passes take their turns.
            yield self.restore(
                torch.stack([held[at] for at in sources], axis + 1), shape, spacing_mm, part
            )

    def to_network_axes(self, channels: torch.Tensor) -> torch.Tensor:
        """Turn (channel, k, j, i) in LPS order to the network's axes."""
        order = (3 - axis for axis in self.axis_order)
        return self._flipped(channels).permute(0, *order).contiguous()

    def _flipped(self, channels: torch.Tensor) -> torch.Tensor:
        return channels.flip([3 - axis for axis in self.flipped]) if self.flipped else channels

    def _in_network_order(self, spacing_mm: Spacing) -> Spacing:
        return tuple(spacing_mm[axis] for axis in self.axis_order)


def _standardised(values: torch.Tensor, has_signal: torch.Tensor) -> torch.Tensor:
    """Z-score one slice as nnU-Net does, whose mask has no holes filled there."""
    count = has_signal.sum().clamp(min=1)
    centred = (values - values.sum() / count) * has_signal
    return centred / (centred.square().sum() / count).sqrt().clamp(min=1e-8)


def turn_to(axis_codes: str) -> tuple[list[int], tuple[int, ...]]:
    """For each axis of that orientation, the one of LPS that it runs along; and those reversed."""
    along = ["LPSRAI".index(code) % 3 for code in axis_codes]
    return along, tuple(axis for axis, code in zip(along, axis_codes, strict=True) if code in "RAI")
