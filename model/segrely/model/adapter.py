"""Running any model that is a function from arrays to probabilities. It needs no torch."""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from segrely.core.errors import InputError
from segrely.core.image import probability_codes
from segrely.core.image.boxes import Crop
from segrely.core.image.foreground import CroppedScans
from segrely.core.image.many_maps import PackedMaps, are_too_many
from segrely.core.image.probability_codes import map_crop
from segrely.core.image.volume import Array, Spacing
from segrely.core.runtime.progress import StageTimes
from segrely.core.task.task import Task, pairwise_dice
from segrely.schemas.parameters import SAME_WEIGHTS
from segrely.schemas.predictions.records import MAX_MEMBERS, Inference, Prediction, SampleOutput
from segrely.schemas.predictors import ENSEMBLE, SINGLE

# From float32 (channel, i, j, k) and the voxel size in mm, to (region, i, j, k) or a softmax.
MemberFunction = Callable[[Array, Spacing], ArrayLike]
_SUM_TOLERANCE, _ROUNDING = 0.01, 1e-6
# With more, summing all others for each region would take time in the square of their number.
_FEW_HEADS = 8
_FEW_VALUES = 100
_VALUES_IN_A_SLAB = 2**24


class AdaptedModel:
    """A `Model` whose members are functions. They are called one at a time."""

    samples_at_once = 1
    # Nothing tells whether a function is the one that an earlier run called.
    fingerprint: str | None = None

    def __init__(
        self,
        members: Sequence[MemberFunction],
        *,
        mutual_information: bool,
        times: StageTimes,
        task: Task,
        log_odds: bool = True,
        allow: Sequence[str] = (),
    ) -> None:
        if not 1 <= len(members) <= MAX_MEMBERS:
            raise InputError("members", f"there are {len(members)}.", f"Give 1 to {MAX_MEMBERS}.")
        self._members, self._information, self._times = members, mutual_information, times
        self._turn, self._task, self._log_odds = threading.Lock(), task, log_odds
        self._may_repeat = SAME_WEIGHTS in allow
        passes = {SINGLE: 1} | ({ENSEMBLE: len(members)} if len(members) > 1 else {})
        self.inference = Inference(len(members), passes, mirroring=None, device=None)

    def predict(self, scans: CroppedScans, name: str) -> SampleOutput:
        """Call each member on the whole grid, and reduce the outputs as the engine does."""
        grid, task = scans.grid, self._task
        channels = np.stack([scans.on_grid(n).values() for n in range(len(scans.channels))])
        outputs: list[Array] = []
        heads = sorted({len(task.labels) + 1, *[len(task.regions)] * task.can_be_painted})
        with self._turn, self._times("network"):
            for number, member in enumerate(self._members, start=1):
                # Copied both ways, since a function may normalise in place or reuse a buffer.
                output = np.array(member(channels.copy(), grid.spacing_mm), order="C")
                source = f"member {number} on {name}"
                outputs.append(_checked(output, heads, grid.shape, source, task))
                heads = [len(outputs[0])]
        with self._times("postprocessing"):
            if not self._may_repeat:
                self._may_repeat = _are_shown_to_differ(outputs, name)
            are_softmax = [_is_softmax(output, task) for output in outputs]
            masks = [_mask(*each, task) for each in zip(outputs, are_softmax, strict=True)]
            maps = self._maps(outputs, are_softmax)
            predictions = {SINGLE: Prediction(Crop(masks[0]), maps[0])}
            if len(outputs) > 1:
                mean = sum(outputs[1:], outputs[0])
                mean /= len(outputs)
                mask = _mask(mean, _is_softmax(mean, task), task)
                predictions[ENSEMBLE] = Prediction(Crop(mask), *maps[1:])
            return SampleOutput(predictions, pairwise_dice(masks, task))

    def _maps(
        self, outputs: Sequence[Array], are_softmax: Sequence[bool]
    ) -> list[Mapping[str, Crop]]:
        """The maps of `_stored_maps` by region. Many large ones are made in slabs, and packed."""
        regions, shape = self._task.regions, outputs[0].shape[1:]
        if not are_too_many(len(regions), shape):
            whole = (
                map(np.asfortranarray, each) for each in self._stored_maps(outputs, are_softmax)
            )
            return [dict(zip(regions, map(map_crop, each), strict=True)) for each in whole]
        step, packed = max(_VALUES_IN_A_SLAB // outputs[0][..., 0].size, 1), list[PackedMaps]()
        for at in range(0, shape[2], step):
            slabs = self._stored_maps([each[..., at : at + step] for each in outputs], are_softmax)
            packed = packed or [PackedMaps((len(regions), *shape[::-1])) for _ in slabs]
            for own, slab in zip(packed, slabs, strict=True):
                own.append(slab.transpose(0, 3, 2, 1))
        return [each.crops(regions, (0, 0, 0)) for each in packed]

    def _stored_maps(self, outputs: Sequence[Array], are_softmax: Sequence[bool]) -> list[Array]:
        """The first member's probabilities, and then each kind of the ensemble's maps."""
        sides = (_regions(*each, self._task) for each in zip(outputs, are_softmax, strict=True))
        regions, rests = map(np.stack, zip(*sides, strict=True))
        stored = partial(_stored, self._log_odds)
        maps = [stored(regions[0], rests[0])]
        if len(outputs) > 1:
            maps += [stored(regions.mean(axis=0), rests.mean(axis=0)), stored(regions.std(axis=0))]
            maps += [stored(np.sqrt(_mutual_information(regions)))] if self._information else []
        return maps


def _are_shown_to_differ(outputs: Sequence[Array], name: str) -> bool:
    """Whether all outputs differ. Equal ones stop the run, unless they may agree by chance."""
    pairs = itertools.combinations(enumerate(outputs, start=1), 2)
    equal = [(a, b, ours) for (a, ours), (b, theirs) in pairs if np.array_equal(ours, theirs)]
    for first, second, output in equal:
        if len(np.unique(output)) > _FEW_VALUES:
            raise InputError(
                f"members {first} and {second} on {name}",
                "they returned the very same probabilities, so disagreement would be understated.",
                "Load other weights for each, or leave dropout on. If you mean it, give "
                f"`allow: [{SAME_WEIGHTS}]`.",
            )
    return not equal


def _checked(
    output: Array, heads: Sequence[int], shape: tuple[int, ...], source: str, task: Task
) -> Array:
    if output.shape not in [(count, *shape) for count in heads]:
        expected = " or ".join(str((count, *shape)) for count in heads)
        fix = f"Return {expected}, with the axes in the order of the input's."
        raise InputError(source, f"it returned the shape {output.shape}.", fix)
    if output.itemsize < 4 or output.dtype.kind != "f":
        cause = f"it returned {output.dtype}, which is too coarse to rank voxels by."
        raise InputError(source, cause, "Apply the softmax or sigmoid in float32.")
    if not np.isfinite(output).all():
        raise InputError(source, "it returned NaN or infinite values.", "Mend the model.")
    if output.min() < -_ROUNDING or output.max() > 1 + _ROUNDING:
        cause = f"it returned values from {output.min():.3g} to {output.max():.3g}."
        raise InputError(source, cause, "Return probabilities, not logits.")
    may_be_regions = len(output) == len(task.regions) and task.can_be_painted
    if not may_be_regions and not _is_softmax(output, task):
        cause = "its classes do not add up to 1 in every voxel."
        raise InputError(source, cause, "Return a softmax, with background 1 outside a crop.")
    output = output.astype(np.float32, copy=False)
    return output.clip(0, 1, out=output)


def _is_softmax(heads: Array, task: Task) -> bool:
    """Whether the heads are the background and then the labels, and add up to 1."""
    has_classes = len(heads) == len(task.labels) + 1
    return has_classes and np.abs(heads.sum(axis=0) - 1).max() <= _SUM_TOLERANCE


def _regions(heads: Array, is_softmax: bool, task: Task) -> tuple[Array, Array]:
    """The probability of each region, and that of all else."""
    if not is_softmax:
        return heads, 1 - heads
    inside = [np.isin([0, *task.labels], labels) for labels in task.region_labels.values()]
    regions = np.stack([heads[chosen].sum(axis=0) for chosen in inside])
    if len(heads) > _FEW_HEADS:
        return regions.clip(max=1), (heads.sum(axis=0, dtype=np.float64) - regions).clip(min=0)
    return regions.clip(max=1), np.stack([heads[~chosen].sum(axis=0) for chosen in inside])


def _mask(heads: Array, is_softmax: bool, task: Task) -> Array:
    """Label by nnU-Net's rules: the argmax of classes, or regions painted smaller over larger."""
    if is_softmax:
        return np.asfortranarray(np.take([0, *task.labels], heads.argmax(axis=0)), np.uint8)
    labels = np.zeros(heads.shape[1:], np.uint8, order="F")
    for region, label in task.painted.items():
        labels[heads[task.regions.index(region)] > 0.5] = label
    return labels


def _mutual_information(members: Array) -> Array:
    def bits(probability: Array) -> Array:
        entropy: Array = (special.entr(probability) + special.entr(1 - probability)) / np.log(2)
        return entropy

    mean_entropy = sum(bits(member.astype(np.float64)) for member in members) / len(members)
    information: Array = bits(members.mean(axis=0, dtype=np.float64)) - mean_entropy
    return information.clip(0, 1)


def _stored(log_odds: bool, maps: Array, rests: Array | None = None) -> Array:
    """Encode maps as files store them. Probabilities come with their `rests`, spreads without."""
    rounding = probability_codes.OF_SPREADS if rests is None else probability_codes.OF_PROBABILITIES
    if log_odds:
        return probability_codes.as_log_odds(maps, 1 - maps if rests is None else rests, rounding)
    steps = maps.astype(np.float64) * probability_codes.FRACTION_STEPS
    return np.asarray(np.rint(steps).astype(np.uint16))
