"""Parsing YAML within limits, so that no file can exhaust time or memory."""

import re
from pathlib import Path
from typing import Any

import yaml

from segrely.core.errors import InputError
from segrely.core.runtime.allocator import without_cycle_search
from segrely.core.runtime.files import read_text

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
