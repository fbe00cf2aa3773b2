"""Reading and writing records, which are checked against the JSON Schemas in `json/`."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import resources
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import jsonschema_rs
import yaml
from jsonschema import Draft202012Validator, ValidationError
from jsonschema.exceptions import best_match

from segrely.core.errors import InputError
from segrely.core.runtime.files import MOST_TEXT_BYTES, parse_json, read_text, write_atomically
from segrely.core.runtime.resources import without_cycle_search
from segrely.core.task.brats import BRATS
from segrely.core.task.descriptions import task_in_field
from segrely.schemas.conditions import NAME_SCHEMAS
from segrely.schemas.predictors import PATTERN
from segrely.schemas.records import FORMAT_VERSION, Record, adapter_of

# MERGED bounded_yaml:
# Parsing YAML within limits, so that no file can exhaust time or memory.

MAX_DEPTH, MAX_VALUE_LENGTH = 32, 4096
_BYTES_PER_VALUE = 8
_WRITE_PLAINLY = (
    "Write `key: value` lines, indented with spaces, and put quotes around a value that starts "
    "with * or {."
)
_TYPOGRAPHY = str.maketrans(
    {"\u00a0": " ", "\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'"}
)

_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_Base):  # type: ignore[misc]
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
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
def parse_yaml(path: Path, most_bytes: int) -> Any:
    # Word processors and web pages put these in place of plain spaces and quotes.
    text = read_text(path, most_bytes).translate(_TYPOGRAPHY)
    # YAML forbids the tabs that editors indent with.
    text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(), text)
    try:
        _require_bounded(text, path, most_bytes)
        return yaml.load(text, _Loader)
    # A tag such as !!bool on the wrong text fails inside PyYAML in any of these ways.
    except (
        yaml.YAMLError,
        ArithmeticError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
    ) as e:
        said = " ".join(str(e).replace('in "<unicode string>",', "at").split())
        cause = f"it is not valid YAML: {said[:300]}"
        raise InputError(path, cause, _WRITE_PLAINLY) from e


def _require_bounded(text: str, path: Path, most_bytes: int) -> None:
    """Add up the size that the document has once its aliases are expanded, without building it."""
    size = 0
    sizes_of_anchors: dict[str | None, int] = {}
    enclosing: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        before = size
        if isinstance(event, yaml.AliasEvent):
            size += sizes_of_anchors.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            if len(event.value) > MAX_VALUE_LENGTH:
                raise _over(path, f"a value is over the limit of {MAX_VALUE_LENGTH} characters")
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
            raise _over(path, f"it is nested beyond the limit of {MAX_DEPTH} levels")
        if size > most_bytes:
            raise _over(
                path, f"its values and aliases expand beyond the limit of {most_bytes:,} bytes"
            )


def _over(path: Path, cause: str) -> InputError:
    return InputError(path, f"{cause}.", "Write the settings out plainly, one `key: value` a line.")


MAX_SETTINGS_BYTES, MAX_RESULTS_BYTES = 2**18, 2**24

AnyRecord = TypeVar("AnyRecord", bound=Record)


def read_settings(path: Path, kind: type[Record]) -> dict[str, Any]:
    """The keys that a person typed, checked."""
    document = _respelled(parse_yaml(path, MAX_SETTINGS_BYTES), schema_of(kind.FORMAT), path)
    return validate({} if document is None else document, kind.FORMAT, path)


def read_record(path: Path, kind: type[AnyRecord], most_bytes: int = MOST_TEXT_BYTES) -> AnyRecord:
    if kind.IS_USER_WRITTEN:
        return record_of(read_settings(path, kind), kind, path)
    document = parse_json(path, most_bytes=most_bytes, fix="Run the step that wrote it again.")
    return record_of(validate(document, kind.FORMAT, path), kind, path)


def record_of(document: Mapping[str, Any], kind: type[AnyRecord], source: Path | str) -> AnyRecord:
    """`document` has passed its schema, whose bounds let NaN through."""
    from pydantic import ValidationError as RecordError

    try:
        record: AnyRecord = adapter_of(kind).validate_python(document)
    except RecordError as error:
        first = error.errors()[0]
        cause = f"at {'.'.join(map(str, first['loc']))}: {first['msg']}."
        raise InputError(source, cause, "Give an ordinary number there.") from error
    return record


def _respelled(value: Any, schema: Any, path: Path) -> Any:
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
    return next((name for name in known if re.sub("[-_]", "", str(name)) == plain), word)


def write_record(path: Path, record: Record) -> None:
    write_atomically(path, json_text(record))


def json_text(record: Record) -> str:
    document = validate_large(record.as_document(), record.FORMAT, record.FORMAT)
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def yaml_text(record: Record) -> str:
    """Unlike JSON's, these floats are all read back as floats by MedPerf's YAML parser."""
    document = validate(record.as_document(), record.FORMAT, record.FORMAT)
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=None)


def validate(document: Any, schema: str, source: Path | str) -> dict[str, Any]:
    version = document.get("format_version") if isinstance(document, dict) else None
    declared = schema_of(schema).get("properties", {}).get("format_version", {})
    newest = max(declared.get("enum", [FORMAT_VERSION]))
    if isinstance(version, int) and version > newest:
        raise InputError(
            source,
            f"it has format_version {version}; this segrely reads up to {newest}.",
            "Upgrade segrely.",
        )
    error = best_match(
        islice(
            Draft202012Validator(schema_of(schema, _regions_in(document))).iter_errors(document),
            100,
        )
    )
    if error is not None:
        place = ".".join(map(str, error.absolute_path)) or "the top level"
        # The message starts with the value, which may be the whole file.
        said = error.message if len(error.message) < 300 else f"…{error.message[-300:]}"
        raise InputError(source, f"at {place[:300]}: {said}.", _fix_for(error))
    return dict(document)


def validate_large(document: Any, schema: str, source: Path | str) -> dict[str, Any]:
    """`validate` for large documents: it would take minutes to pass a federation's results."""
    if _fast_validator(schema, _regions_in(document)).is_valid(document):
        return dict(document)
    return validate(document, schema, source)


@cache
def _fast_validator(schema: str, regions: tuple[str, ...]) -> Any:
    return jsonschema_rs.Draft202012Validator(schema_of(schema, regions))


def _regions_in(document: Any) -> tuple[str, ...]:
    """Those of the task in the head of a file of results."""
    study = document.get("study") if isinstance(document, dict) else None
    given = study.get("task") if isinstance(study, dict) else None
    return task_in_field(given, "study.task").regions


def _fix_for(error: ValidationError) -> str:
    if error.instance is None:
        return "That key has no value. Give it one, or remove the line."
    if error.validator == "pattern" and error.validator_value == PATTERN:
        return (
            "Use single, ensemble, single_mirrored, ensemble_mirrored, tta or dropout. The last "
            "two may end in a number of passes from 2 to 64, as in tta-8."
        )
    if error.validator == "enum" and isinstance(error.validator_value, list):
        listed = map(str, error.validator_value)
        if close := difflib.get_close_matches(str(error.instance)[:100].lower(), listed, 1):
            return f"Did you mean {close[0]!r}?"
    if error.validator == "type" and error.validator_value == "array":
        return "Write a list in brackets, such as [first, second]."
    if error.validator != "additionalProperties" or not isinstance(error.schema, dict):
        return "Correct that entry; docs/files.md and docs/cohorts.md describe each format."
    known = list(error.schema.get("properties", ()))
    for key in islice(error.instance, 100):  # type: ignore[arg-type]
        if key not in known and (close := difflib.get_close_matches(str(key).lower(), known, 1)):
            return f"Did you mean {close[0]!r} for {key!r}?"
    return f"Use only the keys {', '.join(known)}."


@cache
def schema_of(name: str, regions: tuple[str, ...] = BRATS.regions) -> Any:
    schema = json.loads((resources.files("segrely.schemas") / f"json/{name}.json").read_bytes())
    if "$defs" in schema:
        schema["$defs"] |= NAME_SCHEMAS  # So that a new corruption needs no new file.
        schema["$defs"]["region"] = {"enum": [*regions, "all"]}
    return schema
