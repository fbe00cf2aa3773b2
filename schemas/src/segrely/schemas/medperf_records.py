"""The JSON of `medperf result view`, read one record at a time: it can hold gigabytes."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn, TextIO

from segrely.core.errors import InputError
from segrely.core.runtime.files import require_plain_file

_CHUNK, MOST_RECORD_CHARACTERS = 2**22, 2**26
_BETWEEN = re.compile(r"[\s,]*")
_EXPORT_AGAIN = "Export it again with `medperf result view -b B -f json -o FILE`."


def model_failed(record: Mapping[str, Any]) -> bool:
    """MedPerf's `partial` mark: the model's container failed, and its output was scored anyway."""
    metadata = record.get("metadata")
    return isinstance(metadata, dict) and bool(metadata.get("partial"))


def json_objects(path: Path) -> Iterator[dict[str, Any]]:
    """Each object of a JSON list, or the one object that the file holds."""
    try:
        require_plain_file(path)
        with path.open("rb") as file:
            is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if is_wide else "utf-8-sig") as text:
            yield from _objects(text)
    except OSError as error:
        raise InputError(
            path, f"it cannot be read ({error.strerror}).", "Check the path."
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(path, f"it is not valid JSON ({error}).", _EXPORT_AGAIN) from error


def _objects(file: TextIO) -> Iterator[dict[str, Any]]:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a number")

    decoder, text = json.JSONDecoder(parse_constant=refuse), file.read(_CHUNK).lstrip()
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
