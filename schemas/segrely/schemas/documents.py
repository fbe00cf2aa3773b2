"""Reading and writing records, which are checked against the JSON Schemas in `json/`."""

import difflib
import json
import math
import re
from collections.abc import Iterable, Mapping
from functools import cache, reduce
from importlib import resources
from operator import getitem
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from jsonschema_rs import Draft202012Validator, ValidationError
from jsonschema_rs import ValidationErrorKind as Kind

from segrely.core.errors import InputError
from segrely.core.runtime.files import MOST_TEXT_BYTES, parse_json, read_text, write_atomically
from segrely.core.runtime.resources import without_cycle_search
from segrely.core.task.descriptions import task_in_field
from segrely.schemas.conditions import NAME_SCHEMAS
from segrely.schemas.predictors import PATTERN
from segrely.schemas.records import FORMAT_VERSION, Record, adapter_of

MAX_DEPTH, MAX_VALUE_LENGTH = 32, 4096
_BYTES_PER_VALUE = 8
_WRITE_PLAINLY = (
    "Write `key: value` lines, indented with spaces, and put quotes around a value that starts "
    "with * or {."
)
_TYPOGRAPHY = str.maketrans("\u00a0\u201c\u201d\u2018\u2019", " \"\"''")

# JSON lacks these numbers. Each stand-in meets the same bounds, and is no integer.
_STAND_INS = {"nan": 0.5000000123, "inf": 1e15 + 0.5, "-inf": -1e15 - 0.25}
# A tag such as !!bool on the wrong text fails inside PyYAML in any of these ways.
_DAMAGE = (yaml.YAMLError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)

_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

MAX_SETTINGS_BYTES, MAX_RESULTS_BYTES = 2**18, 2**24

AnyRecord = TypeVar("AnyRecord", bound=Record)


class _Loader(_Base):  # type: ignore[misc]
    """A safe loader that refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """Build a mapping, and refuse a key that is given twice."""
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{name} is given twice", key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        """PyYAML would read 010 as eight."""
        return int(node.value) if node.value.isdigit() else super().construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)


@without_cycle_search()
def parse_yaml(path: Path, most_bytes: int, *, is_user_written: bool = False) -> Any:
    """Parse a YAML file within limits, so that none can exhaust time or memory."""
    text = read_text(path, most_bytes)
    if is_user_written:
        # Word processors and web pages put these in place of plain spaces and quotes.
        text = text.translate(_TYPOGRAPHY)
        # YAML forbids the tabs that editors indent with.
        text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(), text)
    try:
        if excess := _excess(text, most_bytes):
            fix = "Write the settings out plainly, one `key: value` a line."
            raise InputError(path, excess, fix)
        return yaml.load(text, _Loader)
    except _DAMAGE as error:
        said = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InputError(path, f"it is not valid YAML: {said[:300]}", _WRITE_PLAINLY) from error


def _excess(text: str, most_bytes: int) -> str:
    """The limit that the document passes once its aliases are expanded, without building it."""
    size = 0
    sizes_of_anchors: dict[str | None, int] = {}
    enclosing: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        before = size
        if isinstance(event, yaml.AliasEvent):
            size += sizes_of_anchors.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            if len(event.value) > MAX_VALUE_LENGTH:
                return f"a value is over the limit of {MAX_VALUE_LENGTH} characters."
            size += max(len(event.value), _BYTES_PER_VALUE)
            sizes_of_anchors[event.anchor] = size - before
        elif isinstance(event, yaml.CollectionStartEvent):
            size += _BYTES_PER_VALUE
            enclosing.append((event.anchor, before))
            # Until it ends, an alias of it would lie inside it, and expand without end.
            sizes_of_anchors[event.anchor] = most_bytes
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = enclosing.pop()
            sizes_of_anchors[anchor] = size - start
        if len(enclosing) > MAX_DEPTH:
            return f"it is nested beyond the limit of {MAX_DEPTH} levels."
        if size > most_bytes:
            return f"its values and aliases expand beyond the limit of {most_bytes:,} bytes."
    return ""


def read_settings(path: Path, kind: type[Record]) -> dict[str, Any]:
    """The keys that a person typed, checked."""
    return checked_settings(parse_yaml(path, MAX_SETTINGS_BYTES, is_user_written=True), kind, path)


def checked_settings(typed: Any, kind: type[Record], source: Path | str) -> dict[str, Any]:
    """Typed keys as the schema spells them, checked."""
    document = _respelled(typed, schema_of(kind.FORMAT), source)
    return validate({} if document is None else document, kind.FORMAT, source)


def read_record(path: Path, kind: type[AnyRecord], most_bytes: int = MOST_TEXT_BYTES) -> AnyRecord:
    """Read a record's file, checked against its schema."""
    if kind.IS_USER_WRITTEN:
        return record_of(read_settings(path, kind), kind, path)
    document = parse_json(path, most_bytes=most_bytes, fix="Run the step that wrote it again.")
    return record_of(validate(document, kind.FORMAT, path), kind, path)


def record_of(document: Mapping[str, Any], kind: type[AnyRecord], source: Path | str) -> AnyRecord:
    """Build a record from a document that has passed its schema, whose bounds let NaN through."""
    from pydantic import ValidationError as RecordError

    try:
        return cast(AnyRecord, adapter_of(kind).validate_python(document))
    except RecordError as error:
        first = error.errors()[0]
        cause = f"at {'.'.join(map(str, first['loc']))}: {first['msg']}."
        raise InputError(source, cause, "Give an ordinary number there.") from error


def _respelled(value: Any, schema: Any, path: Path | str) -> Any:
    """Keys and listed values as the schema spells them, whatever their letter case or hyphens."""
    if isinstance(value, list):
        return [_respelled(item, schema.get("items", {}), path) for item in value]
    if isinstance(value, str):
        if schema.get("type") == "integer" and re.fullmatch(r"[0-9]{1,18}", value):
            return int(value)
        if schema.get("type") == "number" and re.fullmatch(r"[0-9]{0,18}\.?[0-9]{1,18}", value):
            return float(value)
        if schema.get("type") == "boolean":
            return {"true": True, "false": False}.get(value.lower(), value)
        return value.lower() if "pattern" in schema else _among(value, schema.get("enum", ()))
    if not isinstance(value, dict):
        return value
    known, respelled = schema.get("properties", {}), {}
    for key, item in value.items():
        if (name := _among(str(key) if type(key) is int else key, known)) in respelled:
            raise InputError(path, f"{name} is given twice.", "Keep one.")
        respelled[name] = _respelled(item, known.get(name, {}), path)
    return respelled


def _among(word: object, known: Iterable[object]) -> object:
    plain = re.sub(r"[-_ ]", "", str(word).lower())
    return next((name for name in known if re.sub("[-_]", "", str(name).lower()) == plain), word)


def write_record(path: Path, record: Record) -> None:
    """Write a record as JSON."""
    write_atomically(path, json_text(record))


def json_text(record: Record) -> str:
    """A record as JSON, checked against its schema."""
    document = validate_large(record.as_document(), record.FORMAT, record.FORMAT)
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def yaml_text(record: Record) -> str:
    """A record as YAML, whose floats, unlike JSON's, MedPerf's parser all reads back as floats."""
    document = validate(record.as_document(), record.FORMAT, record.FORMAT)
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=None)


def validate(document: Any, schema: str, source: Path | str) -> dict[str, Any]:
    """Give back a document that fits the schema of that name, or explain a fault in it."""
    version = document.get("format_version") if isinstance(document, dict) else None
    declared = schema_of(schema).get("properties", {}).get("format_version", {})
    newest = max(declared.get("enum", [FORMAT_VERSION]))
    if isinstance(version, int) and version > newest:
        cause = f"it has format_version {version}; this segrely reads up to {newest}."
        raise InputError(source, cause, "Upgrade segrely.")
    try:
        _validator(schema, _regions_in(document)).validate(_as_json(document))
    except ValidationError as error:
        place = ".".join(map(str, error.instance_path)) or "the top level"
        # The message starts with the value, which may be the whole file.
        said = said if len(said := _in_words(error)) < 300 else f"…{said[-300:]}"
        raise InputError(source, f"at {place[:300]}: {said}.", _fix_for(error, schema)) from None
    return dict(document)


def validate_large(document: Any, schema: str, source: Path | str) -> dict[str, Any]:
    """`validate` for large documents, which are copied only to explain a fault."""
    if _validator(schema, _regions_in(document)).is_valid(document):
        return dict(document)
    return validate(document, schema, source)


@cache
def _validator(schema: str, regions: tuple[str, ...]) -> Draft202012Validator:
    return Draft202012Validator(schema_of(schema, regions))


def _as_json(value: Any, depth: int = MAX_DEPTH) -> Any:
    """A copy that the validator can read. What JSON lacks, such as a date, becomes an object."""
    if isinstance(value, dict) and depth:
        keys = (_as_json(key) if isinstance(key, str) else f"{key} (no text)" for key in value)
        return dict(zip(keys, (_as_json(each, depth - 1) for each in value.values()), strict=True))
    if isinstance(value, list) and depth:
        return [_as_json(each, depth - 1) for each in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else _STAND_INS[str(value)]
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    is_plain = value is None or isinstance(value, int)
    return value if is_plain else {type(value).__name__: [str(value)]}


def _in_words(error: ValidationError) -> str:
    """The validator's message, with all the choices, which it would cut short."""
    kind, said = error.kind, error.message
    if isinstance(kind, Kind.PropertyNames):
        return _in_words(kind.error)
    if isinstance(kind, Kind.AnyOf):
        return ", or ".join(_in_words(errors[0]) for errors in kind.context)
    if isinstance(kind, Kind.Enum):
        said = f"{error.instance!r} is not one of {kind.options}"
    for name, number in _STAND_INS.items():
        said = said.replace(str(number), name)
    return said


def _regions_in(document: Any) -> tuple[str, ...]:
    """Those of the task in the head of a file of results."""
    study = document.get("study") if isinstance(document, dict) else None
    given = study.get("task") if isinstance(study, dict) else None
    return task_in_field(given, "study.task").regions


def _fix_for(error: ValidationError, schema: str) -> str:
    if isinstance(kind := error.kind, Kind.PropertyNames):
        return _fix_for(kind.error, schema)
    if error.instance is None:
        return "That key has no value. Give it one, or remove the line."
    if isinstance(kind, Kind.Pattern) and kind.pattern == PATTERN:
        return (
            "Use single, ensemble, single_mirrored, ensemble_mirrored, tta or dropout. The last "
            "two may end in a number of passes from 2 to 64, as in tta-8."
        )
    if isinstance(kind, Kind.Enum):
        listed = map(str, kind.options)
        if close := difflib.get_close_matches(str(error.instance)[:100].lower(), listed, 1):
            return f"Did you mean {close[0]!r}?"
    if isinstance(kind, Kind.Type) and error.instance_path[:1] == ["factors"]:
        return "Give each column its levels or edges, as in factors: {sex: [f, m], age: [40, 65]}."
    if isinstance(kind, Kind.Type) and kind.types == ["array"]:
        return "Write a list in brackets, such as [first, second]."
    if not isinstance(kind, Kind.AdditionalProperties):
        if schema == "card":
            return "Correct that entry; docs/other-models.md describes each key."
        return "Correct that entry; docs/files.md and docs/cohorts.md describe each format."
    known = list(reduce(getitem, error.schema_path[:-1], schema_of(schema))["properties"])
    for key in kind.unexpected[:100]:
        if close := difflib.get_close_matches(key.lower(), known, 1):
            return f"Did you mean {close[0]!r} for {key!r}?"
    return f"Use only the keys {', '.join(known)}."


@cache
def schema_of(name: str, regions: tuple[str, ...] = ()) -> Any:
    """Load the JSON Schema of that name, for a task with these regions."""
    schema = json.loads((resources.files("segrely.schemas") / f"json/{name}.json").read_bytes())
    if "$defs" in schema:
        schema["$defs"] |= NAME_SCHEMAS  # So that a new corruption needs no new file.
        schema["$defs"]["region"] = {"enum": [*regions, "all"]}
    return schema
