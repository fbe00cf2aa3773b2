"""The two means that a verdict compares: of each site, of all, or of one against the rest."""

from dataclasses import dataclass

import numpy as np

from segrely.core.image.volume import Array
from segrely.metrics.statistics.intervals import Fields, variance_of_difference

_MOMENTS = ("mean", "se", "clean_mean", "clean_se", "covariance")


@dataclass(frozen=True, eq=False)
class Means:
    """A mean and the clean mean: weighted sums over sites, which are the first axis of `parts`."""

    parts: Fields
    patients: Array
    # Further patients, who have a value on their clean scans only.
    vanished: Array

    def total(self, name: str) -> Array:
        """The sum of that part over the sites, or NaN with under two patients."""
        return np.where(self.patients > 1, self.parts[name].sum(axis=0), np.nan)

    def contrast(self, first: Array | float, second: Array | float) -> tuple[Array, Array, Array]:
        """The value, error and Welch's freedom of `first` × mean − `second` × clean mean."""
        variances = variance_of_difference(self.parts, np.asarray(first), np.asarray(second))
        variance = variances.sum(axis=0)
        squares = (variances**2 / np.maximum(self.parts["patients"] - 1, 1)).sum(axis=0)
        freedom = np.where(squares > 0, variance**2 / squares, self.patients - 1)
        value = first * self.total("mean") - second * self.total("clean_mean")
        return value, np.sqrt(variance), freedom


def each_alone(fields: Fields) -> Means:
    """The means of each site and condition on its own, from (site, condition)."""
    whole = np.ones((1, *fields["n"].shape))
    return Means(_weighted(fields, whole, whole), fields["patients"], _count(fields, "vanished"))


def together(fields: Fields, weights: Array) -> Means:
    """The sites' joint means, from (site, condition). Each case has its site's weight, or 0."""
    among = weights > 0
    own = np.where(among, fields["patients"], 0)
    n = np.where(own > 1, fields["n"] * weights, 0)
    shares, patients = n / np.maximum(n.sum(axis=0), 1e-300), np.where(n > 0, own, 0).sum(axis=0)
    vanished = (_count(fields, "vanished") * among).sum(axis=0)
    # Without any site that counts, a lone patient or a withheld figure is the cause.
    patients = np.where(patients > 0, patients, own.max(axis=0))
    return Means(_weighted(fields, shares, shares), patients, vanished)


def against_others(fields: Fields) -> Means:
    """From (site,), as (site, 1): its mean, and as the clean mean that of all other sites' cases.

    The others' `missing` values count as 0, or leaving out hard cases would accuse this site.
    A site's patients vary at least as the others' do, since a few may be alike by chance.
    """
    is_known, own = fields["patients"] > 1, np.eye(fields["n"].size)[:, :, None]
    others = np.where(is_known, fields["n"], 0)[:, None, None] * (1 - own)
    missing = (_count(fields, "missing")[:, None, None] * (others > 0)).sum(axis=0)
    parts = {name: each[:, None, None] for name, each in fields.items()}
    parts |= {"clean_mean": parts["mean"], "clean_se": parts["se"]}
    patients = np.where(is_known, fields["patients"], 0)
    squares = np.nan_to_num((patients * fields["se"]) ** 2)
    variance = (squares.sum() - squares).clip(min=0) / np.maximum(patients.sum() - patients, 1)
    least = np.sqrt(variance / np.maximum(patients, 1))
    parts["se"] = np.maximum(fields["se"], least)[:, None, None]
    return Means(
        _weighted(parts, own, others / np.maximum(others.sum(axis=0) + missing, 1)),
        np.minimum(fields["patients"], patients.sum() - patients)[:, None],
        np.zeros((patients.size, 1)),
    )


def _weighted(fields: Fields, shares: Array, clean_shares: Array) -> dict[str, Array]:
    scales = shares, shares, clean_shares, clean_shares, shares * clean_shares
    parts = {
        name: np.nan_to_num(fields.get(name, 0.0) * scale)
        for name, scale in zip(_MOMENTS, scales, strict=True)
    }
    return parts | {"patients": np.nan_to_num(fields["patients"])}


def _count(fields: Fields, name: str) -> Array:
    return np.nan_to_num(fields.get(name, np.zeros(fields["n"].shape)))
