"""A file that leaves a site, as a page shows it: how to know it, its keys, and its every line."""

import csv
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from segrely.report import outgoing_keys as keys
from segrely.schemas.results import COMPARISON_FILE
from segrely.schemas.sections import COMPARISON_SECTIONS
from segrely.schemas.submission import SUBMISSION_FILE

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_SCORES, _FIGURES = "The scores", "How a score is summed up"


@dataclass(frozen=True)
class Outgoing:
    name: str
    text: str
    document: Mapping[str, Any]
    # By heading, the meaning of each key that this file holds.
    meanings: Mapping[str, Mapping[str, str]]

    @property
    def size(self) -> int:
        return len(self.text.encode())

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    @property
    def lines(self) -> list[str]:
        return self.text.splitlines()


def outgoing_submission(text: str) -> Outgoing:
    document = yaml.load(text, _Loader) or {}
    paths = set(_paths(document))
    tables = [document[name] for name in keys.SUBMISSION_TABLES if name in document]
    words = {word for table in tables for word in _words_of(table)}
    meanings = {
        "Hashes and checks": _held(keys.SUBMISSION_HASHES, paths),
        "Counts and settings": dict(sorted(_held(keys.SUBMISSION_KEYS, paths).items())),
        "Tables": _held(keys.SUBMISSION_TABLES, paths)
        | _held(keys.TABLE_KEYS, {key for table in tables for key in table}),
        "What a row is of": _held(keys.LEVELS, words),
        _SCORES: _held(keys.SCORES, words),
        _FIGURES: _held(keys.FIGURES, words),
    }
    return Outgoing(SUBMISSION_FILE, text, document, meanings)


def outgoing_comparison(text: str, document: Mapping[str, Any]) -> Outgoing:
    """`document` is what `text` holds, which may be too large to parse again."""
    paths = set(_paths(document))
    cells = COMPARISON_SECTIONS["differences"].cells(document["differences"])
    words = {word for place, cell in cells for word in (place[-1], *cell)}
    meanings = {
        "Hashes": _held(keys.COMPARISON_HASHES, paths),
        "Settings and results": dict(sorted(_held(keys.COMPARISON_KEYS, paths).items())),
        _SCORES: _held(keys.SCORES, words),
        _FIGURES: _held(keys.FIGURES, words),
    }
    return Outgoing(COMPARISON_FILE, text, document, meanings)


def _paths(document: Mapping[str, Any]) -> Iterator[str]:
    for key, value in document.items():
        yield key
        if isinstance(value, Mapping):
            yield from (f"{key}.{path}" for path in _paths(value))


def _words_of(table: Mapping[str, Any]) -> Iterator[str]:
    """The parts of its columns' names, and the scores that its rows name."""
    columns = table["columns"].split(",")
    yield from (word for column in columns for word in column.split("."))
    if "metric" in columns:
        yield from (row[columns.index("metric")] for row in csv.reader(table["rows"]))


def _held(meanings: Mapping[str, str], held: set[str]) -> dict[str, str]:
    return {key: meaning for key, meaning in meanings.items() if key in held}
