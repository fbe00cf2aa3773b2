"""What MedPerf's client prints: a benchmark's results, and the associations that count."""

import codecs
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from segrely.core.errors import InputError, cannot_read, listed
from segrely.core.runtime.files import refuse_constant, require_plain_file

_CHUNK, MOST_RECORD_CHARACTERS = 2**22, 2**26
_BETWEEN = re.compile(r"[\s,]*")
_EXPORT_AGAIN = "Export it again with `medperf result view -b B -f json -o FILE`."

HOW_TO_LIST = "Save the output of `medperf association ls -b -d`, and of the same with -m."
APPROVED, PENDING, _REJECTED = "APPROVED", "PENDING", "REJECTED"
_HEADER = re.compile(r"\s*(Dataset|Model) UID\s+Benchmark UID\s.*Status\s*")
_ROW = re.compile(rf"\s*(\d+)\s+(\d+)\s+\d+\s+({APPROVED}|{_REJECTED}|{PENDING})\s*")


def model_failed(record: Mapping[str, Any]) -> bool:
    """MedPerf's `partial` mark: the model's container failed, and its output was scored anyway."""
    metadata = record.get("metadata")
    return isinstance(metadata, dict) and bool(metadata.get("partial"))


def json_objects(path: Path) -> Iterator[dict[str, Any]]:
    """Each object of a JSON list, or the file's only one, read in turn: it can hold gigabytes."""
    try:
        require_plain_file(path)
        with path.open("rb") as file:
            is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if is_wide else "utf-8-sig") as text:
            yield from _objects(text)
    except OSError as error:
        raise cannot_read(path, error) from error
    except (ValueError, RecursionError) as error:
        raise InputError(path, f"it is not valid JSON ({error}).", _EXPORT_AGAIN) from error


def _objects(file: TextIO) -> Iterator[dict[str, Any]]:
    decoder, text = json.JSONDecoder(parse_constant=refuse_constant), file.read(_CHUNK).lstrip()
    is_list = text.startswith("[")
    start = int(is_list)
    while True:
        if len(text) - start < _CHUNK:
            text, start = text[start:] + file.read(_CHUNK), 0
        start += len(_BETWEEN.match(text, start)[0])  # type: ignore[index]
        if is_list and text.startswith("]", start):
            if (text[start + 1 :] + file.read(_CHUNK)).strip():
                raise ValueError("text follows the end of its list")
            return
        if not is_list and start == len(text) > 0:
            return
        try:
            found, start = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            more = file.read(len(text))
            if not more or len(text) - start > MOST_RECORD_CHARACTERS:
                raise ValueError(f"a record is damaged or cut short: {error.msg}") from error
            text, start = text[start:] + more, 0
            continue
        if not isinstance(found, dict):
            raise ValueError("it holds something other than records")
        yield found
        if not is_list:
            text += " "


@dataclass(frozen=True)
class Associations:
    """The datasets and models that the owner approved, which an export does not mark."""

    # By `dataset` or `model`, where that list was given: the status of each (id, benchmark).
    statuses: Mapping[str, Mapping[tuple[str, str], str]] = field(default_factory=dict)
    # The owner's word for what no list tells.
    all_approved: bool = False

    def require_known(self, export: Path | str, models: Collection[tuple[str, str]]) -> None:
        """Stop unless approval is known for all sites and `models`, each an (id, benchmark)."""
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

    def ids_of(self, kind: str, benchmark: str, status: str) -> list[str]:
        """List a benchmark's datasets or models whose association has that status."""
        own = self.statuses.get(kind, {}).items()
        return sorted((n for (n, of), found in own if (of, found) == (benchmark, status)), key=int)

    def objection_to(self, record: Mapping[str, Any]) -> str | None:
        """Why a result does not count, if so."""
        for kind, statuses in self.statuses.items():
            status = statuses.get((str(record.get(kind)), str(record.get("benchmark"))))
            # The reference model has no association.
            if status is None and kind == "dataset":
                return "its dataset is not associated with the benchmark"
            if status not in (None, APPROVED):
                return f"its {kind}'s association is {str(status).lower()}"
        if record.get("approval_status") == _REJECTED:
            return "it was rejected"
        return None if record.get("is_valid", True) else "it is marked as invalid"


def read_associations(lists: Mapping[str, str], *, all_approved: bool = False) -> Associations:
    """Read outputs of `medperf association ls`, each under the name of its source."""
    statuses: dict[str, dict[tuple[str, str], str]] = {}
    for path, text in lists.items():
        own = None
        for line in text.splitlines():
            if header := _HEADER.fullmatch(line):
                own = statuses.setdefault(header[1].lower(), {})
            elif (row := _ROW.fullmatch(line)) and own is not None:
                if own.setdefault((row[1], row[2]), row[3]) != row[3]:
                    cause = f"it gives {row[1]} a second status in the benchmark {row[2]}."
                    raise InputError(path, cause, "Give the newest lists alone.")
            elif re.search(rf"^\s*\d|{APPROVED}|{_REJECTED}|{PENDING}", line):
                raise InputError(path, f"the line {line[:80]!r} is no association.", HOW_TO_LIST)
        if own is None:
            raise InputError(path, "it is no list of associations.", HOW_TO_LIST)
    return Associations(statuses, all_approved)
