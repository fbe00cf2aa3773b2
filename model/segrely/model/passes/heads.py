"""What a network's outputs mean, and how they become a task's regions and labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from segrely.core.task.task import Task

# With more, summing all others for each region would take time in the square of their number.
_FEW_HEADS = 8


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

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """Each head's probability: a sigmoid of regions, or a softmax of classes."""
        return torch.sigmoid(logits) if self.are_regions else torch.softmax(logits, dim=0)

    def sides(self, logits: torch.Tensor) -> torch.Tensor:
        """Probabilities by head. For regions, those of their outsides follow with all digits."""
        return self.probabilities(torch.cat([logits, -logits]) if self.are_regions else logits)

    def inside(self, sides: torch.Tensor) -> torch.Tensor:
        """Each region's probability."""
        return _sums(sides, [heads for heads, _ in self._regions])

    def outside(self, sides: torch.Tensor) -> torch.Tensor:
        """The probability of all but each region, with the digits that 1 - inside would lose."""
        if self.are_regions or len(self.labels) <= _FEW_HEADS:
            return _sums(sides, [heads for _, heads in self._regions])
        # Only the likeliest head's region would lose digits in a subtraction from 1.
        best = sides.amax(dim=0)
        is_best = sides == best
        rest = (sides * ~is_best).sum(dim=0) + best * (is_best.sum(dim=0) - 1)
        inside = self.inside(sides)
        return torch.where(inside == best, rest, (rest + best - inside).clamp_(min=0))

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

    def mask(self, probabilities: torch.Tensor) -> torch.Tensor:
        """The labels: argmax with the lowest on ties, or regions painted later over earlier."""
        mask = torch.zeros_like(probabilities[0], dtype=torch.uint8)
        best = torch.zeros_like(probabilities[0])
        for head, label in zip(probabilities, self.labels, strict=False):
            chosen = head > (0.5 if self.are_regions else best)
            # `masked_fill_` takes ten times as long on a CPU.
            mask += chosen.view(torch.uint8) * (label - mask)
            if not self.are_regions:
                torch.maximum(best, head, out=best)
        return mask


def _sums(sides: torch.Tensor, groups: Sequence[Sequence[int]]) -> torch.Tensor:
    """Sum each group of heads. Indexing by a list would make a GPU's queue wait for the list."""
    sums = sides.new_empty((len(groups), *sides.shape[1:]))
    for total, (first, *others) in zip(sums, groups, strict=True):
        if others:
            torch.add(sides[first], sides[others[0]], out=total)
        else:
            total.copy_(sides[first])
        for head in others[1:]:
            total.add_(sides[head])
    return sums
