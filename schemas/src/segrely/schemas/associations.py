"""Which datasets and models a benchmark's owner approved, as `medperf association ls` prints it.

MedPerf's export of results holds those of rejected sites too, and does not mark them.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from segrely.core.errors import InputError, listed
from segrely.core.runtime.files import read_text

HOW_TO_LIST = "Save the output of `medperf association ls -b -d`, and of the same with -m."
_APPROVED, _REJECTED = "APPROVED", "REJECTED"
_HEADER = re.compile(r"\s*(Dataset|Model) UID\s+Benchmark UID\s.*Status\s*")
_ROW = re.compile(rf"\s*(\d+)\s+(\d+)\s+\d+\s+({_APPROVED}|{_REJECTED}|PENDING)\s*")


@dataclass(frozen=True)
class Associations:
    # By `dataset` or `model`, where that list was given: the status of each (id, benchmark).
    statuses: Mapping[str, Mapping[tuple[str, str], str]] = field(default_factory=dict)
    # The owner's word for what no list tells.
    all_approved: bool = False

    def require_known(self, export: Path, models: Collection[tuple[str, str]]) -> None:
        """`models` are the (id, benchmark) of the export's results so far."""
        if self.all_approved:
            return
        # Only the reference model has results without an association.
        unlisted = [each for each in models if each not in self.statuses.get("model", {})]
        if "dataset" not in self.statuses:
            what = "sites"
        elif len({benchmark for _, benchmark in unlisted}) < len(unlisted):
            what = f"of the models {listed(sorted({model for model, _ in unlisted}))}"
        else:
            return
        raise InputError(
            export,
            f"nothing says which {what} are approved, and MedPerf exports the results of rejected "
            "ones too.",
            f"{HOW_TO_LIST} Give each whole list with --associations. If all in the export count, "
            "give --all-approved.",
        )

    def objection_to(self, record: Mapping[str, Any]) -> str | None:
        """Why a result does not count, if so."""
        for kind, statuses in self.statuses.items():
            status = statuses.get((str(record.get(kind)), str(record.get("benchmark"))))
            # The reference model has no association.
            if status is None and kind == "dataset":
                return "its dataset is not associated with the benchmark"
            if status not in (None, _APPROVED):
                return f"its {kind}'s association is {str(status).lower()}"
        if record.get("approval_status") == _REJECTED:
            return "it was rejected"
        return None if record.get("is_valid", True) else "it is marked as invalid"


def read_associations(paths: Sequence[Path], *, all_approved: bool) -> Associations:
    statuses: dict[str, dict[tuple[str, str], str]] = {}
    for path in paths:
        own = None
        for line in read_text(path).splitlines():
            if header := _HEADER.fullmatch(line):
                own = statuses.setdefault(header[1].lower(), {})
            elif (row := _ROW.fullmatch(line)) and own is not None:
                if own.setdefault((row[1], row[2]), row[3]) != row[3]:
                    cause = f"it gives {row[1]} a second status in the benchmark {row[2]}."
                    raise InputError(path, cause, "Give the newest lists alone.")
            elif re.search(rf"^\s*\d|{_APPROVED}|{_REJECTED}|PENDING", line):
                raise InputError(path, f"the line {line[:80]!r} is no association.", HOW_TO_LIST)
        if own is None:
            raise InputError(path, "it is no list of associations.", HOW_TO_LIST)
    return Associations(statuses, all_approved)
