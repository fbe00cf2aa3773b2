"""CSV files that spreadsheets open safely, and CSV files as spreadsheets save them."""

import csv
import difflib
import io
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from segrely.core.errors import InputError
from segrely.core.runtime.files import atomic_path, read_text

MAX_TABLE_BYTES = 2**28
MAX_TYPED_BYTES, MAX_TYPED_ROWS = 2**24, 100_000
_MOST_TITLE_LINES = 1000
_WORKBOOK_STARTS = ("PK\x03\x04", "\xd0\xcf\x11\xe0")
_END = "\ufdd0"  # Unicode keeps it out of all text.
# A spreadsheet runs a cell that starts like this. A leading apostrophe keeps it text.
_NEEDS_APOSTROPHE = ("=", "+", "-", "@", "\t", "\r", "'")


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Write rows as CSV. Floats keep every digit, and None and NaN become empty cells."""
    write_cells(path, columns, ([as_cell(row[column]) for column in columns] for row in rows))


def table_text(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    """The text that `write_table` would write."""
    writer = csv.writer(text := io.StringIO(newline=""), lineterminator="\n")
    writer.writerow(map(as_cell, columns))
    writer.writerows([as_cell(row[column]) for column in columns] for row in rows)
    return text.getvalue()


def write_cells(path: Path, columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write rows of ready cells, in which any text has gone through `as_cell`."""
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(as_cell, columns))
        writer.writerows(rows)


def read_table(
    path: Path,
    required: Sequence[str],
    column_of: Callable[[str], str] = str.lower,
    *,
    is_user_written: bool = False,
) -> list[dict[str, str]]:
    """Rows under the first line that names the `required` columns, which may follow a title.

    `column_of` gives the column that a header cell stands for. A table that people type is smaller.
    Any table may have another delimiter, since people open ours in spreadsheets and save them.
    """
    most_bytes = MAX_TYPED_BYTES if is_user_written else MAX_TABLE_BYTES
    text = read_text(path, most_bytes).replace("\0", "")
    if text.startswith(_WORKBOOK_STARTS):
        raise InputError(path, "it is a spreadsheet's workbook, not CSV.", "Save it as CSV.")
    failure = None
    cells_seen: set[str] = set()
    for delimiter in sorted(",;\t|", key=text.count, reverse=True):
        lines = _lines(text, delimiter, path)
        try:
            for line in islice(lines, _MOST_TITLE_LINES):
                header = [column_of(cell.strip()) for cell in line]
                if set(required) <= set(header):
                    break
                cells_seen.update(header if len(cells_seen) < 100 else ())
            else:
                continue
        except InputError as problem:
            failure = failure or problem
            continue
        if doubled := [name for name, count in Counter(header).items() if name and count > 1]:
            raise InputError(path, f"it has two columns {doubled[0]!r}.", "Keep one.")
        rows = list(islice(lines, MAX_TYPED_ROWS + 1 if is_user_written else None))
        if is_user_written and len(rows) > MAX_TYPED_ROWS:
            cause = f"it is over the limit of {MAX_TYPED_ROWS:,} rows."
            raise InputError(path, cause, "Keep the rows of this cohort alone.")
        return [_row(header, cells, path) for cells in rows]
    lacking = [name for name in required if name not in cells_seen] or required
    fix = "Add a header line with them."
    for name in (name for name in lacking if name not in cells_seen):
        if close := difflib.get_close_matches(name, sorted(cells_seen), 1, cutoff=0.7):
            fix = f"Did you mean {name!r} for {close[0]!r}?"
    raise failure or InputError(path, f"no line names the columns {', '.join(lacking)}.", fix)


def _lines(text: str, delimiter: str, path: Path) -> Iterator[list[str]]:
    """Those that are not blank."""
    # A quote that is never closed would swallow the lines after it, and with them this one.
    stream = io.StringIO(f"{text}\n{_END}", newline="")
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
    try:
        for line in reader:
            if line == [_END]:
                return
            if line and line[-1].endswith(_END):
                raise csv.Error(f"a quote is never closed: {line[-1][:20]!r}")
            if any(cell.strip() for cell in line):
                yield line
    except csv.Error as error:
        raise InputError(path, f"it is not CSV ({error}).", "Save it again as CSV.") from error


def _row(header: list[str], cells: list[str], path: Path) -> dict[str, str]:
    if any(cell.strip() for cell in cells[len(header) :]):
        cause = f"the row {str(cells)[:200]} has more cells than the header."
        raise InputError(path, cause, "Put quotes around text that holds the separator.")
    texts = [cell.strip().removeprefix("'") for cell in cells] + [""] * len(header)
    return dict(zip(header, texts, strict=False))


def as_cell(value: object) -> object:
    """A value as CSV holds it, so that no spreadsheet runs it as a formula."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip(" \n").startswith(_NEEDS_APOSTROPHE) else value
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    return value
