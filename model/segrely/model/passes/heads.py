"""What a network's outputs mean, and how they become a task's regions and labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from segrely.core.task.task import Task
from segrely.model.passes import arrays
from segrely.model.passes.arrays import AnyArray, library_of

# With more, summing all others for each region would take time in the square of their number.
_FEW_HEADS = 8
# Far below what a map can store, and far above float32's slow, subnormal numbers.
_LEAST = 1e-20


@dataclass(frozen=True)
class Heads:
    """Outputs in a standard order, so that members which number their labels apart still mix.

    `labels` is the task's label that each head stands for (softmax) or paints (sigmoid).
    """

    are_regions: bool
    labels: tuple[int, ...]
    task: Task
    # Of sigmoids, the head of each of the task's regions.
    region_heads: tuple[int, ...] = (0, 1, 2)

    def probabilities(self, logits: AnyArray) -> AnyArray:
        """Each head's probability: a sigmoid of regions, or a softmax of classes."""
        return arrays.sigmoid(logits) if self.are_regions else arrays.softmax(logits)

    def sides(self, logits: AnyArray) -> AnyArray:
        """Probabilities by head. For regions, those of their outsides follow with all digits."""
        if self.are_regions:
            logits = library_of(logits).concatenate([logits, -logits])
        return self.probabilities(logits)

    def logits_of(self, probabilities: AnyArray) -> AnyArray:
        """Logits that give these probabilities back."""
        lib = library_of(probabilities)
        logits = lib.log(probabilities.clip(_LEAST, None))
        if self.are_regions:
            logits -= lib.log((1 - probabilities).clip(_LEAST, None))
        return logits

    def inside(self, sides: AnyArray) -> AnyArray:
        """Each region's probability."""
        return _sums(sides, [heads for heads, _ in self._regions])

    def outside(self, sides: AnyArray) -> AnyArray:
        """The probability of all but each region, with the digits that 1 - inside would lose."""
        if self.are_regions or len(self.labels) <= _FEW_HEADS:
            return _sums(sides, [heads for _, heads in self._regions])
        # Only the likeliest head's region would lose digits in a subtraction from 1.
        lib = library_of(sides)
        best = lib.amax(sides, 0)
        is_best = sides == best
        rest = (sides * ~is_best).sum(0) + best * (is_best.sum(0, dtype=lib.float32) - 1)
        inside = self.inside(sides)
        return lib.where(inside == best, rest, (rest + best - inside).clip(0, None))

    @cached_property
    def _regions(self) -> list[tuple[list[int], list[int]]]:
        count = len(self.labels)
        if self.are_regions:
            return [([head], [count + head]) for head in self.region_heads]
        inside = (
            [head for head in range(count) if self.labels[head] in labels]
            for labels in self.task.region_labels.values()
        )
        return [(heads, [h for h in range(count) if h not in heads]) for heads in inside]

    def mask(self, probabilities: AnyArray) -> AnyArray:
        """The labels: argmax with the lowest on ties, or regions painted later over earlier."""
        lib = library_of(probabilities)
        mask = lib.zeros_like(probabilities[0], dtype=lib.uint8)
        best = lib.zeros_like(probabilities[0])
        for head, label in zip(probabilities, self.labels, strict=False):
            chosen = head > (0.5 if self.are_regions else best)
            # `masked_fill_` takes ten times as long on a CPU.
            mask += chosen.view(lib.uint8) * (label - mask)
            if not self.are_regions:
                lib.maximum(best, head, out=best)
        return mask


def _sums(sides: AnyArray, groups: Sequence[Sequence[int]]) -> AnyArray:
    """Sum each group of heads. Indexing by a list would make a GPU's queue wait for the list."""
    sums = arrays.empty((len(groups), *sides.shape[1:]), sides)
    for total, (first, *others) in zip(sums, groups, strict=True):
        if others:
            library_of(sides).add(sides[first], sides[others[0]], out=total)
        else:
            total[...] = sides[first]
        for head in others[1:]:
            total += sides[head]
    return sums
