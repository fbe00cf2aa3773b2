"""Reducing passes to a predictor's mask and maps, one at a time and where they were computed."""

from dataclasses import dataclass
from functools import cached_property

import torch

from segrely.core.image.storage import FRACTION_STEPS
from segrely.model.nnunet.heads import Heads

_TINY = 1e-300


class PassOutput:
    """One pass's logits on the crop. What follows from them is computed once, and not changed."""

    def __init__(self, logits: torch.Tensor, heads: Heads) -> None:
        self.logits, self._heads = logits, heads

    @cached_property
    def probabilities(self) -> torch.Tensor:
        return self._heads.probabilities(self.logits)

    @cached_property
    def regions(self) -> torch.Tensor:
        return self._heads.region_probabilities(self.probabilities)

    @cached_property
    def mask(self) -> torch.Tensor:
        return to_host(self._heads.mask(self.probabilities))


@dataclass(frozen=True, eq=False)
class Reduced:
    """On their way to the host. Maps are uint16 counts, in tensors of int16."""

    mask: torch.Tensor
    probabilities: torch.Tensor
    deviations: torch.Tensor | None = None
    information_roots: torch.Tensor | None = None


class Reduction:
    def __init__(self, heads: Heads, passes: int, *, of_logits: bool, information: bool) -> None:
        self._heads, self._passes, self._seen = heads, passes, 0
        self._of_logits, self._information = of_logits, information

    def add(self, output: PassOutput) -> Reduced | None:
        """The result, once the last pass is in."""
        if self._passes == 1:
            return Reduced(output.mask, _counts(output.regions))
        self._seen += 1
        averaged = output.logits if self._of_logits else output.probabilities
        if self._seen == 1:
            self._head_sum, self._mean = averaged.clone(), output.regions.clone()
            self._squares = torch.zeros_like(self._mean)
            self._entropy_sum = _entropy(self._mean) if self._information else self._mean
        else:
            self._head_sum += averaged
            # Welford's update: a sum of squares would lose small variances in float32.
            step = output.regions - self._mean
            self._mean.add_(step, alpha=1 / self._seen)
            self._squares.addcmul_(step, step, value=1 - 1 / self._seen)
            if self._information:
                self._entropy_sum += _entropy(output.regions)
        return self._result() if self._seen == self._passes else None

    def _result(self) -> Reduced:
        roots = None
        if self._information:
            information = _entropy(self._mean).sub_(self._entropy_sum.div_(self._passes))
            roots = _counts(information.clamp_(0, 1).sqrt_())
        deviations = _counts(self._squares.div_(self._passes).sqrt_())
        head_mean, regions = self._head_sum.div_(self._passes), self._mean
        if self._of_logits:
            head_mean = self._heads.probabilities(head_mean)
            regions = self._heads.region_probabilities(head_mean)
        return Reduced(to_host(self._heads.mask(head_mean)), _counts(regions), deviations, roots)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """From a GPU this is a pinned copy that is still under way: wait for the stream to read it."""
    return tensor.to("cpu", non_blocking=True)


def _counts(maps: torch.Tensor) -> torch.Tensor:
    return to_host((maps * FRACTION_STEPS).round_().to(torch.int32).to(torch.int16))


def _entropy(probabilities: torch.Tensor) -> torch.Tensor:
    """In bits, and in float64, since mutual information is a small difference of two."""
    inside = probabilities.double().clamp_(0, 1)
    # `torch.special.entr` is not vectorised, and took longer than a small network.
    bits = inside.clamp(min=_TINY).log2_().mul_(inside)
    outside = inside.neg_().add_(1)
    return bits.addcmul_(outside.clamp(min=_TINY).log2_(), outside).neg_()
