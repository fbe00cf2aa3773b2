"""Scores as text for a terminal."""

import json
import math
from collections.abc import Sequence
from typing import Any

_MOST_COLUMNS = 7


def as_json(scores: dict[str, Any]) -> str:
    """Write scores as JSON, without their rows. What is undefined or infinite is null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(each) for key, each in value.items() if key != "cases"}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(scores), indent=1)


def as_table(scores: dict[str, Any]) -> str:
    """Write the scores of two files, or the summary of two folders, as a table."""
    if "summary" not in scores:
        first = next(iter(scores.values()))
        names = [name for name in first if name != "convention"]
        rows = [[name, *(_number(region[name]) for region in scores.values())] for name in names]
        return _aligned([[first["convention"], *scores], *rows])
    regions, count = scores["summary"], scores["n"]

    def cell(summary: dict[str, Any]) -> str:
        fewer = f", n={summary['n']}" if summary["n"] < count else ""
        return f"{_number(summary['mean'])} ({_number(summary['median'])}){fewer}"

    rows = [
        [name, *(cell(region[name]) for region in regions.values())]
        for name in next(iter(regions.values()))
    ]
    return _aligned([[f"{scores['convention']}: mean (median)", *regions], *rows]) + (
        f"\nCases: {count}. Penalised: {scores['missing']} missing, {scores['unreadable']} "
        f"unreadable. Predictions without a reference: {scores['unpaired']}."
    )


def _number(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return "undefined" if math.isnan(value) else f"{value:.{4 if abs(value) < 1000 else 0}f}"


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    """Align the columns. Many regions get a row each, with the first few scores."""
    if len(rows[0]) > _MOST_COLUMNS:
        rows = list(zip(*rows[: _MOST_COLUMNS - 2], strict=True))
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        name.ljust(first) + "".join(cell.rjust(max(widths) + 3) for cell in cells)
        for name, *cells in rows
    )
