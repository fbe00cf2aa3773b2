"""Which subgroups may leave a site beside the whole cohort."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy import linalg

from segrely.core.image.volume import Array, Mask

# Beyond this many combinations of small parts, a subgroup is withheld without trying them all.
_MOST_COMBINATIONS = 5000


def releasable(
    subgroups: Sequence[Mask], patients: Array, min_cases: int, whole: Mask | None = None
) -> list[bool]:
    """In order of preference. No sums or differences of those released isolate a small group.

    The masks and `patients` have an entry for each case. `whole` leaves anyway, and is all cases
    unless it is given.
    """
    released, answers = [np.ones(patients.size, bool) if whole is None else whole], []
    for subgroup in subgroups:
        answers.append(not _isolates_few([*released, subgroup], patients, min_cases))
        released += [subgroup] if answers[-1] else []
    return answers


def _isolates_few(groups: Sequence[Mask], patients: Array, min_cases: int) -> bool:
    """The groups cut the cohort into parts, and any combination weighs a part's cases alike."""
    if not patients.size:
        return False
    parts, part_of = np.unique(np.column_stack(groups), axis=0, return_inverse=True)
    members = [set(patients[part_of.ravel() == part].tolist()) for part in range(len(parts))]
    is_small = np.array([len(each) < min_cases for each in members])
    parts = parts.astype(float)

    def isolable(chosen: Mask) -> Mask:
        """The parts that are touched by combinations that are zero outside the chosen ones."""
        free = linalg.null_space(parts[~chosen]) if not chosen.all() else np.eye(len(groups))
        return np.asarray((np.abs(parts @ free) > 1e-9).any(axis=1))

    suspects = np.flatnonzero(isolable(is_small)).tolist() if is_small.any() else []
    tried = 0
    for size in range(1, len(suspects) + 1):
        tried += math.comb(len(suspects), size)
        if tried > _MOST_COMBINATIONS:
            return True
        few = [
            chosen
            for chosen in itertools.combinations(suspects, size)
            if len(set().union(*(members[part] for part in chosen))) < min_cases
        ]
        if not few:
            break
        if any(isolable(np.isin(np.arange(len(parts)), chosen)).any() for chosen in few):
            return True
    return False
