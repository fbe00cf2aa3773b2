"""What the files of an output folder were made from, and whether a new run would lose that."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

# The start of the kind of mark by which a model of unknown weights is told from another.
MASK = "mask"
# The start of those by which a case is still known under another name.
ALIAS = "alias"

Marks = Mapping[str, str]


@dataclass(frozen=True)
class Origin:
    """Settings are no part of it: a run with other settings replaces the earlier one.

    Each case has marks, which are fingerprints of its parts by kind, since names repeat between
    cohorts. `models` are fingerprints of weights, and `place` is one of where the masks lie.
    """

    cases: Mapping[str, Marks] = field(default_factory=dict)
    models: Sequence[str] = ()
    place: str = ""

    def lost_to(self, new: "Origin", *, may_shrink: bool = False) -> str | None:
        """In words, what is here and not in `new`. Up to half of the cases may have been mended."""
        shared = [name for name in self.cases if name in new.cases]
        changed = [name for name in shared if _differ(self.cases[name], new.cases[name])]
        added = (each for name in new.cases.keys() - shared for each in new.cases[name].items())
        renamed = {(kind, mark) for kind, mark in added if may_shrink or kind.startswith(ALIAS)}
        gone = [
            name
            for name, marks in self.cases.items()
            if name not in new.cases and renamed.isdisjoint(marks.items())
        ]
        if gone and (len(gone) == len(self.cases) or not may_shrink):
            return f"the results of {min(gone)}" + (f" and {len(gone) - 1} more" * (len(gone) > 1))
        if 2 * len(changed) > len(shared):
            return f"the results of other data under the same names, such as {min(changed)}"
        return None if self._has_models_of(new, shared) else "the results of another model"

    def _has_models_of(self, new: "Origin", shared: Sequence[str]) -> bool:
        def is_same(ours: Marks, theirs: Marks) -> bool:
            both = ours.keys() & theirs.keys()
            differing = sum(ours[name] != theirs[name] for name in both)
            # A mask is mended where it lies.
            return 2 * differing <= len(both) * (self.place == new.place)

        theirs = new._masks(shared)
        return set(self.models) <= set(new.models) and all(
            any(is_same(ours, each) for each in theirs) for ours in self._masks(shared)
        )

    def _masks(self, cases: Sequence[str]) -> list[Marks]:
        """For each model of unknown weights, the mark of its mask by case."""
        by_model: dict[str, dict[str, str]] = defaultdict(dict)
        for name in cases:
            for kind, mark in self.cases[name].items():
                if kind.startswith(MASK):
                    by_model[kind][name] = mark
        return list(by_model.values())


def _differ(ours: Marks, theirs: Marks) -> bool:
    kinds = ours.keys() & theirs.keys()
    is_comparable = any(not kind.startswith(MASK) for kind in kinds)
    return is_comparable and all(ours[kind] != theirs[kind] for kind in kinds)
