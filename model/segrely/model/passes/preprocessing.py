"""From scans to a network's input, and from its output back to the scans' voxels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy import ndimage

from segrely.core.image.boxes import Box, bounding_box
from segrely.core.image.foreground import CroppedScans
from segrely.core.image.volume import Spacing
from segrely.model.passes import arrays
from segrely.model.passes.arrays import AnyArray, Device, library_of
from segrely.model.passes.samples import ScanArrays
from segrely.model.passes.scales import FixedScale, Scale, moments

OWN_SPACING = 0.0


@dataclass(frozen=True)
class Resampling:
    """nnU-Net's `resample_data_or_seg_to_shape`, as one matrix product per axis."""

    order: int = 3
    order_z: int = 0
    force_separate_z: bool | None = False
    separate_z_anisotropy_threshold: float = 3
    # Whether a smaller image is averaged, as by Pillow's bilinear filter. nnU-Net only samples.
    smooths: bool = False

    def apply(
        self,
        data: AnyArray,
        shape: tuple[int, ...],
        spacing: Spacing,
        new_spacing: Spacing,
        part: "_Part | None" = None,
    ) -> AnyArray:
        """Resample (channel, z, y, x) to `shape`, or the planes that make a `part` of that."""
        old_shape = list(data.shape[1:])
        if part:
            old_shape[part.axis] = part.old_length
        if tuple(old_shape) == shape:
            return data

        def along(data: AnyArray, axis: int, order: int) -> AnyArray:
            if old_shape[axis] == shape[axis]:
                return data
            weights = _weights_on(data.device, old_shape[axis], shape[axis], order, self.smooths)
            if part and part.axis == axis:
                weights = weights[part.planes, part.sources]
            return _along(data, axis, weights, order, self.smooths)

        coarse = self._coarse_axis(spacing, new_spacing)
        fine = [axis for axis in range(3) if axis != coarse]
        source = data
        # The last axis is the slowest, so it is done where the data are smallest.
        for axis in fine[:: -1 if math.prod(shape) > math.prod(old_shape) else 1]:
            data = along(data, axis, self.order)
        if self.order > 1:
            # Splines overshoot. nnU-Net clips each volume, or each slice of a thick-slice one.
            dims, lib = tuple(axis + 1 for axis in fine), library_of(data)
            data = data.clip(*(end(source, dims, keepdims=True) for end in (lib.amin, lib.amax)))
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
        weights = _weights_on(arrays.NUMPY, *lengths, order, self.smooths)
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


def _along(data: AnyArray, axis: int, weights: AnyArray, order: int, smooths: bool) -> AnyArray:
    if axis == 2:
        return data @ weights.T
    rows = data.reshape(*data.shape[: axis + 2], -1)
    if order == 1 and axis == 0 and not (arrays.is_numpy(data) or data.is_cuda or smooths):
        # Each plane is made of two, so nearly all of a matrix product would be with zeros.
        resampled = rows.new_empty((len(rows), len(weights), rows.shape[2]))
        for plane, shares in enumerate(weights.numpy()):
            first, last = np.flatnonzero(shares)[[0, -1]]
            library_of(data).lerp(
                rows[:, first], rows[:, last], 1 - float(shares[first]), out=resampled[:, plane]
            )
    else:
        resampled = weights @ rows
    return resampled.reshape(*resampled.shape[:-1], *data.shape[axis + 2 :])


# Kept on the device, since a copy from the host would wait for all queued work.
@lru_cache(maxsize=256)
def _weights_on(
    device: Device, old_length: int, length: int, order: int, smooths: bool
) -> AnyArray:
    """The resampling matrix, whose column `i` is what scipy makes of an impulse at voxel `i`."""
    positions = [old_length / length * (np.arange(length) + 0.5) - 0.5]
    if smooths:
        distances = np.abs(positions[0][:, None] - np.arange(old_length))
        shares = (1 - distances / max(old_length / length, 1)).clip(min=0)
        shares /= shares.sum(axis=1, keepdims=True)
        return arrays.on_device(shares.astype(np.float32), device)
    columns = [
        ndimage.map_coordinates(impulse, positions, order=order, mode="nearest")
        for impulse in np.eye(old_length)
    ]
    weights = np.stack(columns, axis=1)
    # The spline's far tail would be subnormal in float32, which is very slow on CPUs.
    weights[np.abs(weights) < 1e-12] = 0
    return arrays.on_device(weights.astype(np.float32), device)


@dataclass(frozen=True)
class Preprocessing:
    """How a member wants its input. Members that want the same share one."""

    channel_order: tuple[int, ...]
    normalise_in_mask: tuple[bool, ...]
    # None for a channel that is z-scored.
    scales: tuple[Scale | None, ...]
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
    # The lengths that the input is resized to, or 0 along an axis that has its spacing.
    size: tuple[int, ...] = (0, 0, 0)
    # Whether the network gets the box of the foreground, as nnU-Net does, or the whole grid.
    crops: bool = True
    # For one sample: each axis's (start, stop) of that box, if the sample's own is larger.
    window: tuple[tuple[int, int], ...] = ()

    def oriented(self, axis_codes: str) -> "Preprocessing":
        """These steps for a network that saw its training cases in that orientation, not in LPS."""
        along, flipped = turn_to(axis_codes)
        order = tuple(along[axis] for axis in self.axis_order)
        return replace(self, axis_order=order, flipped=flipped, follows_files=False)

    def for_sample(self, crop: CroppedScans) -> "Preprocessing":
        """These steps for that sample."""
        grid, inside = crop.grid, crop.foreground.values
        steps = self.oriented(grid.stored_codes or "LPS") if self.follows_files else self
        if self.crops and inside.shape == grid.shape:
            box = bounding_box(inside)
            if inside[box].shape != inside.shape:
                inside, steps = (
                    inside[box],
                    replace(steps, window=tuple((s.start, s.stop) for s in box)),
                )
        own = (steps._in_network_order(each) for each in (grid.spacing_mm, inside.shape))
        spacing = (
            step * length / size if size else wanted * (step if self.in_pixels else 1) or step
            for step, length, wanted, size in zip(*own, self.spacing_mm, self.size, strict=True)
        )
        return replace(steps, spacing_mm=tuple(spacing))

    @property
    def _box(self) -> Box:
        """The window along (k, j, i)."""
        return tuple(slice(*span) for span in self.window[::-1])

    def network_input(self, scans: ScanArrays) -> AnyArray:
        """Normalise and resample the scans, in the network's order of channels and axes."""
        channels, lib = [], library_of(scans.values)
        for index, in_mask, scale in zip(
            self.channel_order, self.normalise_in_mask, self.scales, strict=True
        ):
            values = scans.values[index]
            if scale:
                channels.append(scale.apply(scans.in_box(values)[self._box]))
                continue
            if in_mask and scans.crop.grid.flat_axis is not None:
                # nnU-Net's mask has no holes filled in one slice.
                mean, spread = moments(values, has_signal := (scans.values != 0).any(0))
                channels.append(scans.in_box(has_signal * (values - mean) / spread)[self._box])
                continue
            # Without a mask, the zeros of the box count too.
            zeros = 0 if in_mask else math.prod(scans.foreground[self._box].shape) - len(values)
            centred = values - (mean := values.sum() / (len(values) + zeros))
            variance = (lib.square(centred).sum() + zeros * lib.square(mean)) / (
                len(values) + zeros
            )
            centred /= (spread := lib.sqrt(variance).clip(1e-8, None))
            channels.append(scans.in_box(centred, None if in_mask else -mean / spread)[self._box])
        return self._resampled(lib.stack(channels), scans)

    def _resampled(self, channels: AnyArray, scans: ScanArrays) -> AnyArray:
        data = self.to_network_axes(channels)
        spacing = self._in_network_order(scans.crop.grid.spacing_mm)
        sizes = zip(spacing, self.spacing_mm, data.shape[1:], strict=True)
        shape = tuple(max(round(old / new * length), 1) for old, new, length in sizes)
        return self.input_resampling.apply(data, shape, spacing, self.spacing_mm)

    def resampled_foreground(self, scans: ScanArrays) -> AnyArray:
        """The foreground's mask on the voxels of `network_input`."""
        inside = arrays.as_type(scans.foreground[self._box][None], "float32")
        return self._resampled(inside, scans)[0] > 0.5

    def with_intensities(
        self,
        data: AnyArray,
        inside: AnyArray,
        gains_and_shifts: Sequence[tuple[float, float]],
        *,
        in_own_sds: bool = False,
    ) -> AnyArray:
        """Scale and shift each channel of a network's input, inside the foreground.

        With `in_own_sds`, that is done as to its z-scores, whatever its normalisation.
        """
        changed = []
        for each, index in zip(data, self.channel_order, strict=True):
            gain, shift = gains_and_shifts[index]
            if in_own_sds:
                mean, spread = moments(each, inside)
                shift = shift * spread + (1 - gain) * mean
            changed.append(each * gain + shift)
        return library_of(data).where(inside, library_of(data).stack(changed), data)

    @property
    def scales_to_a_range(self) -> bool:
        """Whether a channel is scaled to such as 0–1, so that its SD is far from 1."""
        return any(scale and not isinstance(scale, FixedScale) for scale in self.scales)

    @property
    def depth_axis(self) -> tuple[int, bool]:
        """The network's axis that runs along k, and whether it runs the other way."""
        return self.axis_order.index(2), 2 in self.flipped

    def restore(
        self,
        logits: AnyArray,
        shape: tuple[int, ...],
        spacing_mm: Spacing,
        part: _Part | None = None,
    ) -> AnyArray:
        """Logits on the crop of `shape`, with its axes reversed: (head, k, j, i) in LPS order."""
        shape = tuple(stop - start for start, stop in self.window) or shape
        shape = tuple(shape[axis] for axis in self.axis_order)
        spacing = self._in_network_order(spacing_mm)
        logits = self.output_resampling.apply(logits, shape, self.spacing_mm, spacing, part)
        order = (0, *(1 + self.axis_order.index(axis) for axis in (2, 1, 0)))
        return arrays.contiguous(self._flipped(arrays.permuted(logits, order)))

    def beyond_window(
        self, logits: AnyArray, shape: tuple[int, ...], background: AnyArray
    ) -> AnyArray:
        """Widen the window's logits to the crop of `shape`, with those of the `background`."""
        whole = arrays.empty((len(logits), *shape[::-1]), logits)
        whole[...] = background[:, None, None, None]
        whole[:, *self._box] = logits
        return whole

    def restore_slabs(
        self,
        planes: Iterator[AnyArray],
        count: int,
        shape: tuple[int, ...],
        spacing_mm: Spacing,
        step: int,
    ) -> Iterator[AnyArray]:
        """`restore` in slabs of `step` along k, from the network's `count` planes in k's order."""
        (axis, is_turned), depth = self.depth_axis, shape[2]
        spacings = self.spacing_mm, self._in_network_order(spacing_mm)
        places = iter(range(count)[:: -1 if is_turned else 1])
        held: dict[int, AnyArray] = {}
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
                library_of(held[sources[0]]).stack([held[at] for at in sources], axis + 1),
                shape,
                spacing_mm,
                part,
            )

    def to_network_axes(self, channels: AnyArray) -> AnyArray:
        """Turn (channel, k, j, i) in LPS order to the network's axes."""
        order = (0, *(3 - axis for axis in self.axis_order))
        return arrays.contiguous(arrays.permuted(self._flipped(channels), order))

    def _flipped(self, channels: AnyArray) -> AnyArray:
        axes = [3 - axis for axis in self.flipped]
        return library_of(channels).flip(channels, axes) if axes else channels

    def _in_network_order(self, spacing_mm: Spacing) -> Spacing:
        return tuple(spacing_mm[axis] for axis in self.axis_order)


def turn_to(axis_codes: str) -> tuple[list[int], tuple[int, ...]]:
    """For each axis of that orientation, the one of LPS that it runs along; and those reversed."""
    along = ["LPSRAI".index(code) % 3 for code in axis_codes]
    return along, tuple(axis for axis, code in zip(along, axis_codes, strict=True) if code in "RAI")
