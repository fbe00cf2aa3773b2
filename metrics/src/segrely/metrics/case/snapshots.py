"""The worst cases: choosing a slice of each sample, and keeping the few that the page shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from segrely.core.image.boxes import bounding_box
from segrely.core.image.storage import as_fractions
from segrely.core.image.volume import Array, Volume
from segrely.metrics.scores.relevant import stored_uncertainty
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictions import Prediction

SHOWN_PER_LIST = 3


@dataclass(frozen=True, eq=False)
class Slice:
    """One axial slice in LPS order. Maps are the largest of the three regions' values."""

    index: int
    aspect: float
    scans: Mapping[str, Array]
    reference: Array
    prediction: Array
    uncertainty: Array | None
    deviation: Array | None


@dataclass(frozen=True, eq=False)
class CaseSnapshot:
    case: str
    condition: str
    predictor: str
    dice: Mapping[str, float]
    clean_dice: Mapping[str, float]
    picture: Slice

    @property
    def mean_dice(self) -> float:
        return fmean(self.dice.values())

    @property
    def clean_mean_dice(self) -> float:
        return fmean(self.clean_dice.values())


def worst_slice(reference: Volume, prediction: Prediction, scans: Mapping[str, Array]) -> Slice:
    """The slice with the most wrong labels; on a tie, the one with the most tumour."""
    labels = reference.stored
    box = bounding_box(labels, prediction.labels)
    wrong = np.count_nonzero(labels[box] != prediction.labels[box], axis=(0, 1))
    tumour = np.count_nonzero(labels[box], axis=(0, 1))
    index = box[2].start + int(np.lexsort((tumour, wrong))[-1])
    shown = [volume[:, :, index : index + 1] for volume in (labels, prediction.labels)]
    shown += [scan[:, :, index : index + 1] for scan in scans.values()]
    rows, columns, _ = bounding_box(*shown, margin=4 if scans else 20)
    at = (rows, columns, index)
    doubt = [
        as_fractions(stored_uncertainty(p[at])) for p in (prediction.probabilities or {}).values()
    ]
    spread = [as_fractions(values[at]) for values in (prediction.deviations or {}).values()]
    spacing = reference.grid.spacing_mm
    return Slice(
        index=index,
        aspect=spacing[1] / spacing[0],
        scans={channel: scan[at].copy() for channel, scan in scans.items()},
        reference=labels[at].copy(),
        prediction=prediction.labels[at].copy(),
        uncertainty=np.max(doubt, axis=0) if doubt else None,
        deviation=np.max(spread, axis=0) if spread else None,
    )


def lowest_on_clean(snapshots: Sequence[CaseSnapshot]) -> list[CaseSnapshot]:
    clean = [snapshot for snapshot in snapshots if snapshot.condition == CLEAN.name]
    return sorted(clean, key=lambda snapshot: (snapshot.mean_dice, snapshot.case))[:SHOWN_PER_LIST]


def largest_falls(snapshots: Sequence[CaseSnapshot]) -> list[CaseSnapshot]:
    """At most one corruption of each case."""
    fell = [snapshot for snapshot in snapshots if snapshot.mean_dice < snapshot.clean_mean_dice]
    by_case: dict[str, CaseSnapshot] = {}
    for snapshot in sorted(
        fell, key=lambda e: (e.mean_dice - e.clean_mean_dice, e.case, e.condition)
    ):
        by_case.setdefault(snapshot.case, snapshot)
    return list(by_case.values())[:SHOWN_PER_LIST]


def select_worst_cases(snapshots: Sequence[CaseSnapshot]) -> list[CaseSnapshot]:
    """Apply this as cases finish, so that memory does not grow with the cohort."""
    return lowest_on_clean(snapshots) + largest_falls(snapshots)
