"""Reducing passes to a predictor's mask and maps, one at a time and where they were computed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import torch

from segrely.core.image import probability_codes
from segrely.core.image.many_maps import PackedMaps, are_too_many
from segrely.core.image.probability_codes import OF_PROBABILITIES, OF_SPREADS, Rounding
from segrely.model.device.copies import fetched
from segrely.model.passes.heads import Heads

# In sure background, as most of a map is, two rows that differ by under a step share their mean.
_SURE_BELOW = -4.5
# In the air, anything less is stored as 0.
_FAINT_BELOW = -5.25
_TINY = 1e-300
# So many values of all heads stay in a CPU's cache through the dozens of steps that they take.
_VALUES_AT_ONCE = 2**19
# Those steps hold seven times their slab, but on a GPU each costs a launch.
_SLABS_ON_A_GPU = 8


class PassOutput:
    """A slab of one pass's logits. What follows from them is computed once, and not changed."""

    def __init__(self, logits: torch.Tensor, heads: Heads, slab: slice) -> None:
        self.logits, self._heads, self.slab = logits, heads, slab

    @cached_property
    def sides(self) -> torch.Tensor:
        """The probabilities, as `Heads.sides` gives them."""
        return self._heads.sides(self.logits)

    @cached_property
    def regions(self) -> torch.Tensor:
        """Each region's probability."""
        return self._heads.inside(self.sides)

    @cached_property
    def mask(self) -> torch.Tensor:
        """The labels of this pass alone."""
        return self._heads.mask(self.sides)


def in_slabs(
    logits: torch.Tensor, heads: Heads, start: int = 0, depth: int = 0
) -> Iterator[PassOutput]:
    """Cut a pass's logits into slabs. They may be the planes from `start` on, of `depth` in all."""
    step = max(_VALUES_AT_ONCE // logits[:, 0].numel(), 1)
    if logits.is_cuda:
        step = max(step, math.ceil((depth or logits.shape[1]) / _SLABS_ON_A_GPU))
    for at in range(0, logits.shape[1], step):
        slab = logits[:, at : at + step]
        yield PassOutput(slab, heads, slice(start + at, start + at + slab.shape[1]))


@dataclass(frozen=True, eq=False)
class Reduced:
    """A predictor's mask, and its maps in `Prediction`'s order: (region, k, j, i), as stored."""

    mask: torch.Tensor
    # Those that are too many to hold are packed on the host instead.
    maps: tuple[torch.Tensor, ...]
    packed: tuple[PackedMaps, ...] = ()


class Reduction:
    """Averages one predictor's passes. `air` is the part of the crop far from the foreground."""

    def __init__(
        self, heads: Heads, passes: int, air: torch.Tensor, *, of_logits: bool, information: bool
    ) -> None:
        self._heads, self._passes, self._air = heads, passes, air
        self._of_logits, self._information = of_logits, information
        self._open: dict[int, _Sums] = {}
        shape, kinds = (len(heads.task.regions), *air.shape), 1 if passes == 1 else 2 + information
        mask = torch.empty_like(air, dtype=torch.uint8)
        if are_too_many(shape[0], air.shape):
            self.result = Reduced(mask, (), tuple(PackedMaps(shape) for _ in range(kinds)))
        else:
            maps = (air.new_empty(shape, dtype=torch.int16) for _ in range(kinds))
            self.result = Reduced(mask, tuple(maps))

    def add(self, output: PassOutput) -> None:
        """Add one pass's next slab. That slab of `result` is filled once its last pass is in."""
        if self._passes == 1:
            self._store(output.slab, output.mask, output.regions, output.sides)
            return
        averaged, start = output.logits if self._of_logits else output.sides, output.slab.start
        if start not in self._open:
            entropy = _entropy(output.regions) if self._information else None
            mean = output.regions.clone()
            self._open[start] = _Sums(averaged.clone(), mean, torch.zeros_like(mean), entropy)
            return
        sums = self._open[start]
        sums.count += 1
        sums.heads += averaged
        # Welford's update: a sum of squares would lose small variances in float32.
        step = output.regions - sums.mean
        sums.mean.add_(step, alpha=1 / sums.count)
        sums.squares.addcmul_(step, step, value=1 - 1 / sums.count)
        if sums.entropy is not None:
            sums.entropy += _entropy(output.regions)
        if sums.count == self._passes:
            self._finish(output.slab, self._open.pop(start))

    def _finish(self, slab: slice, sums: "_Sums") -> None:
        spreads = [sums.squares.div_(self._passes).sqrt_()]
        if sums.entropy is not None:
            information = _entropy(sums.mean).sub_(sums.entropy.div_(self._passes))
            spreads.append(information.clamp_(0, 1).sqrt_().float())
        for kind, spread in enumerate(spreads, start=1):
            self._keep(kind, slab, stored_log_odds(spread, 1 - spread, self._air[slab], OF_SPREADS))
        sides, regions = sums.heads.div_(self._passes), sums.mean
        if self._of_logits:
            regions = self._heads.inside(sides := self._heads.sides(sides))
        self._store(slab, self._heads.mask(sides), regions, sides)

    def _store(
        self, slab: slice, mask: torch.Tensor, regions: torch.Tensor, sides: torch.Tensor
    ) -> None:
        self.result.mask[slab] = mask
        outside, air = self._heads.outside(sides), self._air[slab]
        self._keep(0, slab, stored_log_odds(regions, outside, air, OF_PROBABILITIES))

    def _keep(self, kind: int, slab: slice, stored: torch.Tensor) -> None:
        if self.result.packed:
            self.result.packed[kind].append(*fetched([stored]))
        else:
            self.result.maps[kind][:, slab] = stored


@dataclass(eq=False)
class _Sums:
    """A slab's running sums over the passes so far."""

    heads: torch.Tensor
    # Of the regions' probabilities.
    mean: torch.Tensor
    squares: torch.Tensor
    entropy: torch.Tensor | None
    count: int = 1


def _entropy(probabilities: torch.Tensor) -> torch.Tensor:
    """The entropy in bits. It is float64, since mutual information is a small difference."""
    inside = probabilities.double().clamp_(0, 1)
    # `torch.special.entr` is not vectorised, and took longer than a small network.
    bits = inside.clamp(min=_TINY).log2_().mul_(inside)
    outside = inside.neg_().add_(1)
    return bits.addcmul_(outside.clamp(min=_TINY).log2_(), outside).neg_()


def stored_log_odds(
    inside: torch.Tensor, outside: torch.Tensor, air: torch.Tensor, rounding: Rounding
) -> torch.Tensor:
    """`as_log_odds` of (region, k, j, i), with sure rows and air smoothed to compress well."""
    log_odds = (inside / outside).clamp_(min=1e-14, max=1e14).log_()
    pairs = log_odds.shape[2] // 2 * 2
    even, odd = log_odds[:, :, 0:pairs:2], log_odds[:, :, 1:pairs:2]
    half_gap = (odd - even).mul_(0.5)
    # `where` and `masked_fill` take several times as long on a CPU.
    is_close = half_gap.abs().lt(rounding[-1][1] / 2)
    is_shared = (even + half_gap).lt(_SURE_BELOW).logical_and_(is_close)
    half_gap.mul_(is_shared)
    even.add_(half_gap)
    odd.sub_(half_gap)

    table = _table_on(inside.device, rounding)
    is_kept = log_odds.ge(_FAINT_BELOW).logical_or_(~air)
    places = (
        log_odds.mul_(probability_codes.TABLE_STEPS).floor_().nan_to_num_().add_(len(table) // 2)
    )
    places = places.clamp_(0, len(table) - 1).int().mul_(is_kept)
    return table.index_select(0, places.view(-1)).view(places.shape)


@cache
def _table_on(device: torch.device, rounding: Rounding) -> torch.Tensor:
    return torch.from_numpy(probability_codes.rounding_table(rounding)).to(device)
