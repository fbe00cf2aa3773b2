"""Reducing passes to a predictor's mask and maps, one at a time and where they were computed."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from segrely.core.image import probability_codes
from segrely.core.image.many_maps import PackedMaps, are_too_many
from segrely.core.image.probability_codes import OF_PROBABILITIES, OF_SPREADS, Rounding
from segrely.core.image.volume import Array
from segrely.model.passes import arrays
from segrely.model.passes.arrays import AnyArray, Device, library_of
from segrely.model.passes.heads import Heads

# In sure background, as most of a map is, two rows that differ by under a step share their mean.
_SURE_BELOW = -4.5
# In the air, anything less is stored as 0.
_FAINT_BELOW = -5.25
_TINY = 1e-300
# So many values of all heads stay in a CPU's cache through the dozens of steps that they take.
_VALUES_AT_ONCE = 2**19
# Those steps hold seven times their slab, but on a GPU each costs a launch.
_VALUES_ON_A_GPU = 2**24


class PassOutput:
    """A slab of one pass's logits. What follows from them is computed once, and not changed."""

    def __init__(self, logits: AnyArray, heads: Heads, slab: slice) -> None:
        self.logits, self._heads, self.slab = logits, heads, slab

    @cached_property
    def sides(self) -> AnyArray:
        """The probabilities, as `Heads.sides` gives them."""
        return self._heads.sides(self.logits)

    @cached_property
    def regions(self) -> AnyArray:
        """Each region's probability."""
        return self._heads.inside(self.sides)

    @cached_property
    def mask(self) -> AnyArray:
        """The labels of this pass alone."""
        return self._heads.mask(self.sides)


def in_slabs(logits: AnyArray, heads: Heads, start: int = 0) -> Iterator[PassOutput]:
    """Cut a pass's logits into slabs. They may be the planes from `start` on."""
    at_once = _VALUES_ON_A_GPU if arrays.is_on_gpu(logits) else _VALUES_AT_ONCE
    step = max(at_once // math.prod(logits[:, 0].shape), 1)
    for at in range(0, logits.shape[1], step):
        slab = logits[:, at : at + step]
        yield PassOutput(slab, heads, slice(start + at, start + at + slab.shape[1]))


@dataclass(frozen=True, eq=False)
class Reduced:
    """A predictor's mask, and its maps in `Prediction`'s order: (region, k, j, i), as stored."""

    mask: AnyArray
    # Those that are too many to hold are packed on the host instead.
    maps: tuple[AnyArray, ...]
    packed: tuple[PackedMaps, ...] = ()


class Reduction:
    """Averages one predictor's passes. `air` is the part of the crop far from the foreground.

    `fetch` brings arrays to the host. Without `log_odds`, maps are counts of 1/65535.
    """

    def __init__(
        self,
        heads: Heads,
        passes: int,
        air: AnyArray,
        fetch: Callable[[Sequence[AnyArray]], list[Array]],
        *,
        of_logits: bool,
        information: bool,
        log_odds: bool = True,
    ) -> None:
        self._heads, self._passes, self._air, self._fetch = heads, passes, air, fetch
        self._of_logits, self._information, self._log_odds = of_logits, information, log_odds
        self._open: dict[int, _Sums] = {}
        shape, kinds = (len(heads.task.regions), *air.shape), 1 if passes == 1 else 2 + information
        mask = arrays.empty(air.shape, air, "uint8")
        if are_too_many(shape[0], air.shape):
            self.result = Reduced(mask, (), tuple(PackedMaps(shape) for _ in range(kinds)))
        else:
            maps = (
                arrays.empty(shape, air, "int16" if log_odds else "uint16") for _ in range(kinds)
            )
            self.result = Reduced(mask, tuple(maps))

    def add(self, output: PassOutput) -> None:
        """Add one pass's next slab. That slab of `result` is filled once its last pass is in."""
        if self._passes == 1:
            self._store(output.slab, output.mask, output.regions, output.sides)
            return
        averaged, start = output.logits if self._of_logits else output.sides, output.slab.start
        if start not in self._open:
            entropy = _entropy(output.regions) if self._information else None
            heads, mean = (
                arrays.as_type(each, "float32", copy=True) for each in (averaged, output.regions)
            )
            self._open[start] = _Sums(heads, mean, arrays.zeros(mean.shape, mean), entropy)
            return
        sums = self._open[start]
        sums.count += 1
        sums.heads += averaged
        # Welford's update: a sum of squares would lose small variances in float32.
        step = output.regions - sums.mean
        arrays.add_scaled(sums.mean, step, 1 / sums.count)
        arrays.add_product(sums.squares, step, step, 1 - 1 / sums.count)
        if sums.entropy is not None:
            sums.entropy += _entropy(output.regions)
        if sums.count == self._passes:
            self._finish(output.slab, self._open.pop(start))

    def _finish(self, slab: slice, sums: "_Sums") -> None:
        lib = library_of(sums.mean)
        sums.squares /= self._passes
        sums.heads /= self._passes
        spreads = [lib.sqrt(sums.squares, out=sums.squares)]
        if sums.entropy is not None:
            information = _entropy(sums.mean) - sums.entropy / self._passes
            spreads.append(arrays.as_type(lib.sqrt(information.clip(0, 1)), "float32"))
        for kind, spread in enumerate(spreads, start=1):
            self._keep(kind, slab, spread, 1 - spread, OF_SPREADS)
        sides, regions = sums.heads, sums.mean
        if self._of_logits:
            regions = self._heads.inside(sides := self._heads.sides(sides))
        self._store(slab, self._heads.mask(sides), regions, sides)

    def _store(self, slab: slice, mask: AnyArray, regions: AnyArray, sides: AnyArray) -> None:
        self.result.mask[slab] = mask
        self._keep(0, slab, regions, self._heads.outside(sides), OF_PROBABILITIES)

    def _keep(
        self, kind: int, slab: slice, inside: AnyArray, outside: AnyArray, rounding: Rounding
    ) -> None:
        if self._log_odds:
            stored = stored_log_odds(inside, outside, self._air[slab], rounding)
        else:
            steps = arrays.as_type(inside, "float64").clip(0, 1) * probability_codes.FRACTION_STEPS
            stored = arrays.as_type(steps.round(), "uint16")
        if self.result.packed:
            self.result.packed[kind].append(*self._fetch([stored]))
        else:
            self.result.maps[kind][:, slab] = stored


@dataclass(eq=False)
class _Sums:
    """A slab's running sums over the passes so far."""

    heads: AnyArray
    # Of the regions' probabilities.
    mean: AnyArray
    squares: AnyArray
    entropy: AnyArray | None
    count: int = 1


def _entropy(probabilities: AnyArray) -> AnyArray:
    """The entropy in bits. It is float64, since mutual information is a small difference."""
    lib, inside = library_of(probabilities), arrays.as_type(probabilities, "float64")
    lib.clip(inside, 0, 1, out=inside)
    # `torch.special.entr` is not vectorised, and took longer than a small network.
    bits = lib.log2(inside.clip(_TINY, None))
    bits *= inside
    outside = 1 - inside
    arrays.add_product(bits, lib.log2(outside.clip(_TINY, None)), outside)
    return lib.negative(bits, out=bits)


def stored_log_odds(
    inside: AnyArray, outside: AnyArray, air: AnyArray, rounding: Rounding
) -> AnyArray:
    """`as_log_odds` of (region, k, j, i), with sure rows and air smoothed to compress well."""
    lib, log_odds = library_of(inside), arrays.contiguous(inside / outside)
    lib.log(lib.clip(log_odds, 1e-14, 1e14, out=log_odds), out=log_odds)
    pairs = log_odds.shape[2] // 2 * 2
    even, odd = log_odds[:, :, 0:pairs:2], log_odds[:, :, 1:pairs:2]
    half_gap = odd - even
    half_gap *= 0.5
    # `where` and `masked_fill` take several times as long on a CPU.
    half_gap *= (even + half_gap < _SURE_BELOW) & (abs(half_gap) < rounding[-1][1] / 2)
    even += half_gap
    odd -= half_gap

    table = _table_on(inside.device, rounding)
    is_kept = log_odds >= _FAINT_BELOW
    is_kept |= ~air
    log_odds *= probability_codes.TABLE_STEPS
    places = lib.nan_to_num(lib.floor(log_odds, out=log_odds))
    places += len(table) // 2
    places = arrays.as_type(lib.clip(places, 0, len(table) - 1, out=places), "int32")
    places *= is_kept
    return arrays.looked_up(table, places)


@cache
def _table_on(device: Device, rounding: Rounding) -> AnyArray:
    return arrays.on_device(probability_codes.rounding_table(rounding), device)
