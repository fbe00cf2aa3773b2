"""Sending the highest-scoring units to review, within a budget."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segrely.core.image.volume import Array
from segrely.metrics.scores.detection import Levels

VOXEL, PATCH, COMPONENT, CASE = "voxel", "patch", "component", "case"
RAW, AWARE, LEARNED, RANDOM, ORACLE = "raw", "confidence_aware", "learned", "random", "oracle"
# The relevant mask, and the dilated prediction alone.
RELEVANT, NEAR_PREDICTION = "relevant", "prediction"
# The scopes: a budget for each case, or one for the site.
EACH_CASE, SITE = "case", "site"
MEASURES = ("capture", "err", "risk")


@dataclass(frozen=True, eq=False)
class Units:
    """What each unit costs to review, and the voxels and errors that it holds."""

    costs: Array
    voxels: Array
    errors: Array

    def bounds(self) -> dict[str, Array]:
        """The scores of a policy that knows nothing, and of one that knows the errors."""
        return {RANDOM: np.zeros(self.costs.size), ORACLE: self.errors / np.maximum(self.costs, 1)}


def review(scores: Array, units: Units, budgets: Sequence[float]) -> tuple[Array, Array]:
    """The errors and the voxels that are deferred. The last unit or tie counts pro rata."""
    if not scores.size:
        return np.zeros(len(budgets)), np.zeros(len(budgets))
    order = np.argsort(scores, kind="stable")[::-1]
    ranked = scores[order]
    ends = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))
    costs, voxels, errors = (
        np.append(0, np.cumsum(values[order], dtype=np.float64)[ends])
        for values in (units.costs, units.voxels, units.errors)
    )
    spent = np.multiply(budgets, costs[-1])
    return np.interp(spent, costs, errors), np.interp(spent, costs, voxels)


def review_levels(levels: Levels, budgets: Sequence[float]) -> tuple[Array, Array]:
    """`review` of single voxels, whose levels are in order already."""
    voxels, errors = (
        np.append(0, np.cumsum(each[::-1])) for each in (levels.voxels, levels.errors)
    )
    spent = np.multiply(budgets, voxels[-1])
    return np.interp(spent, voxels, errors), spent


def measures(captured: Array, deferred: Array, errors: float, voxels: float) -> Array:
    """A row for each of `MEASURES`. `errors` and `voxels` are those of the relevant mask."""
    accepted = voxels - deferred
    risk = np.divide(errors - captured, accepted, out=np.zeros(accepted.shape), where=accepted > 0)
    return np.stack([captured / errors, 1 - risk * voxels / errors, risk])
