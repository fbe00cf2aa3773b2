"""The names of vendors' programs. One that is typed for a set holds for all sets of its maker."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from segrely.core.cases.case_files import REFERENCE
from segrely.core.errors import InputError, listed
from segrely.prep.convert.roles import BOTH, PREDICTION, Row

PROGRAM, MAKER = "program", "maker"

log = logging.getLogger(__name__)


class Programs:
    """Names each set's program. `rows` are those of `table`, and `makers` are codes by series."""

    def __init__(self, rows: Mapping[str, Row], makers: Mapping[str, str], table: Path) -> None:
        self._makers, self._table = makers, table
        typed = {
            series: name
            for series, row in rows.items()
            if (name := row.get(PROGRAM)) and series in makers and row["role"] != REFERENCE
        }
        for series, name in typed.items():
            is_taken = name.lower() in (REFERENCE, "reference")
            if is_taken or not re.fullmatch(r"[A-Za-z0-9][-A-Za-z0-9_]{0,39}", name):
                cause = f"the series {series} has {name[:60]!r} under `{PROGRAM}`."
                fix = "Give a name of letters, digits and hyphens, other than a role's."
                raise InputError(table, cause, fix)
        # Acme and acme are one folder on some disks.
        spelt = {name.lower(): name for name in sorted(typed.values(), reverse=True)}
        self._typed = {series: spelt[name.lower()] for series, name in typed.items()}
        self._names: dict[str, set[str]] = defaultdict(set)
        for series, name in self._typed.items():
            self._names[makers[series]].add(name)

    def name_of(self, series: str) -> str:
        """Give a set's own name, or else its maker's only one, or else its maker's code."""
        names = self._names.get(maker := self._makers.get(series, ""), set())
        return self._typed.get(series) or (min(names) if len(names) == 1 else maker)

    def require_settled(self, roles: Mapping[str, str]) -> None:
        """Refuse unnamed sets of a maker that has several names. `roles` are by series."""
        sets = [series for series, role in roles.items() if role in (PREDICTION, BOTH)]
        unnamed = sorted(series for series in sets if series not in self._typed)
        for maker, names in sorted(self._names.items()):
            if len(names) == 1:
                continue
            said = (
                f"the maker {maker} has several names under `{PROGRAM}`: {listed(sorted(names))}."
            )
            fix = "If they are one program, leave it one name."
            if own := [series for series in unnamed if self._makers.get(series) == maker]:
                cause = f"{said} So it is not known which made the series {listed(own)}."
                raise InputError(self._table, cause, f"{fix} Or else name each of its sets.")
            log.warning("%s: %s Each is scored apart. %s", self._table, said, fix)
