"""Whether a further sum, added to or taken from those that have left, isolates a few patients.

A sum over a set of values is a column of zeros and ones. Any multiple of each may be combined, so
the question is whether a combination with the new column is zero for all but a few patients.
"""

import hashlib

import numpy as np
from scipy import linalg

from segrely.core.image.volume import Array, Mask

# What a further sum would tell: nothing new, something of many patients, or of a few.
KNOWN, SAFE, UNSAFE = "known", "safe", "unsafe"
# The question is hard in general. A sum whose search takes more steps is withheld.
_MOST_STEPS = 1500
_ZERO = 1e-8
# By a question's digest. A search may take a second, and each score and table asks the same again.
_ANSWERS: dict[bytes, str] = {}


class Sums:
    """The sums that have left, over the values `among`. `patients` has each value's number."""

    def __init__(self, patients: Array, least: int, among: Mask | None = None) -> None:
        self._among = np.ones(patients.shape, bool) if among is None else among
        self._patients, self._least = patients[self._among], least
        # Values that all sums treat alike form a part. Each part has a row of `_parts`.
        self._part_of, self._parts = np.zeros(self._patients.size, int), np.zeros((1, 0))
        self._digest = hashlib.sha256(np.append(self._patients, least).tobytes()).digest()

    def add(self, chosen: Mask) -> None:
        """Let the sum over these values leave."""
        self._part_of, self._parts = self._cut_by(chosen)
        self._digest = self._digest_with(chosen)

    def judge(self, chosen: Mask) -> str:
        """What the sum over these values would tell, beside those that have left."""
        if not chosen[self._among].any():
            return KNOWN
        if (question := self._digest_with(chosen)) not in _ANSWERS:
            _ANSWERS[question] = self._search(chosen)
        return _ANSWERS[question]

    def _digest_with(self, chosen: Mask) -> bytes:
        return hashlib.sha256(self._digest + chosen[self._among].tobytes()).digest()

    def _search(self, chosen: Mask) -> str:
        part_of, parts = self._cut_by(chosen)
        members = [0] * len(parts)
        for part, patient in set(zip(part_of.tolist(), self._patients.tolist(), strict=True)):
            members[part] |= 1 << patient
        search = _Search(parts, members, self._least - 1)
        if search.conflict(0, frozenset()) is None:
            return KNOWN
        return UNSAFE if search.isolates(0, frozenset()) else SAFE

    def _cut_by(self, chosen: Mask) -> tuple[Array, Array]:
        keys, part_of = np.unique(2 * self._part_of + chosen[self._among], return_inverse=True)
        return part_of, np.column_stack([self._parts[keys // 2], keys % 2])


class _Search:
    """Looks for at most `most` patients without whom the last column follows from the others.

    A *conflict* is a set of parts on which it does not, so one of them must be those patients'.
    Conflicts of different patients bound their number from below, which mostly settles it at once.
    Sets of patients are the bits of integers.
    """

    def __init__(self, parts: Array, members: list[int], most: int) -> None:
        # The first column is only there so that no matrix is empty.
        self._old, self._new = np.column_stack([0 * parts[:, 0], parts[:, :-1]]), parts[:, -1]
        self._members, self._most, self._steps = members, most, 0

    def isolates(self, taken: int, zero: frozenset[int]) -> bool:
        """Whether there are such patients, with those `taken`, if the parts `zero` stay zero."""
        room = self._most - taken.bit_count()
        zero |= {at for at, own in enumerate(self._members) if (own & ~taken).bit_count() > room}
        used, conflicts = taken, list[list[int]]()
        while (found := self.conflict(used, zero)) is not None:
            if not found or len(conflicts) == room:
                return False
            conflicts.append(found)
            for part in found:
                left = self._members[part] & ~used
                used |= left & -left
        # The patients of these conflicts will do, if they are few.
        if used.bit_count() <= self._most or self._steps > _MOST_STEPS:
            return True
        conflicts.sort(key=len)
        for part in sorted(conflicts[0], key=lambda at: self._members[at].bit_count()):
            if self.isolates(taken | self._members[part], zero):
                return True
            zero |= {part}
        return False

    def conflict(self, used: int, zero: frozenset[int]) -> list[int] | None:
        """A conflict among the parts with patients left, less those at `zero`. None without any."""
        self._steps += 1
        left = np.array([(own & ~used).bit_count() for own in self._members], float)
        left[[*zero]] = np.inf
        if not (alive := np.flatnonzero(left)).size:
            return None
        # Large parts go into the basis first, so that a conflict spends few of the scarce patients.
        costs, weights = 1 / left[alive], left[alive].clip(max=self._most + 2)
        upper, order = linalg.qr(self._old[alive].T * weights, mode="r", pivoting=True)
        rank = int((np.abs(upper.diagonal()) > _ZERO).sum())
        alive, costs, weights = alive[order], costs[order], weights[order]
        # Each part as a combination of the first `rank`.
        shares = np.linalg.solve(upper[:rank, :rank], upper[:rank]) * weights[:rank, None] / weights
        is_off = np.abs(self._new[alive] - self._new[alive[:rank]] @ shares) > _ZERO
        if not is_off.any():
            return None
        is_needed = np.abs(shares) > _ZERO
        best = np.where(is_off, costs + costs[:rank] @ is_needed, np.inf).argmin()
        return [at for at in (alive[best], *alive[:rank][is_needed[:, best]]) if at not in zero]
