"""The ways to normalise a channel, other than nnU-Net's z-score."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from segrely.model.passes import arrays
from segrely.model.passes.arrays import AnyArray, library_of

_LEAST_SPREAD = 1e-8


class Scale(Protocol):
    """A normalisation."""

    def apply(self, values: AnyArray) -> AnyArray:
        """Normalise one channel."""


@dataclass(frozen=True)
class FixedScale:
    """By fixed numbers, such as those that nnU-Net saw in the CT scans of its training."""

    low: float
    high: float
    mean: float
    spread: float

    def apply(self, values: AnyArray) -> AnyArray:
        """Clip and standardise the values."""
        scaled = values.clip(self.low, self.high)
        scaled -= self.mean
        scaled /= max(self.spread, _LEAST_SPREAD)
        return scaled


@dataclass(frozen=True)
class RangeScale:
    """From two quantiles of the channel itself to 0 and 1."""

    low_quantile: float = 0
    high_quantile: float = 1

    def apply(self, values: AnyArray) -> AnyArray:
        """Clip and scale the values."""
        if (self.low_quantile, self.high_quantile) == (0, 1):
            low, high = values.min(), values.max()
        else:
            ends = np.quantile(arrays.as_numpy(values), [self.low_quantile, self.high_quantile])
            low, high = arrays.on_device(ends.astype(np.float32), values.device)
        return (values.clip(low, high) - low) / (high - low).clip(_LEAST_SPREAD, None)


@dataclass(frozen=True)
class NonzeroScores:
    """z-scores of the voxels that are not 0 in this channel. The others stay 0."""

    def apply(self, values: AnyArray) -> AnyArray:
        """Standardise the values."""
        counted = values != 0
        mean, spread = moments(values, counted)
        return counted * (values - mean) / spread


def moments(values: AnyArray, counted: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The mean and SD of the marked values. The SD is never 0."""
    count = counted.sum(dtype=library_of(values).float32).clip(1, None)
    mean = (values * counted).sum() / count
    spread = library_of(values).sqrt((((values - mean) * counted) ** 2).sum() / count)
    return mean, spread.clip(_LEAST_SPREAD, None)
