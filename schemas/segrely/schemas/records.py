"""How data is serialised: as records, each defined once by a dataclass, or as packed arrays.

pydantic reads and writes it, and gives its JSON Schema: see scripts/write_schemas.py. It is
imported only then, so that `score` starts without it.
"""

import json
import math
from typing import Annotated, Any, ClassVar

import numpy as np
from annotated_types import Ge
from isal import isal_zlib

FORMAT_VERSION = 1
_adapters: dict[type, Any] = {}
_ARRAY = "$array"
_LENGTH_BYTES = 8


class Keywords:
    """In `Annotated`, keywords for a field's JSON Schema. With `alone`, they are all of it."""

    def __init__(self, *, alone: bool = False, **keywords: Any) -> None:
        self._alone, self._keywords = alone, keywords

    def __get_pydantic_json_schema__(self, core: Any, handler: Any) -> Any:
        return ({} if self._alone else handler(core)) | self._keywords


class NotInFiles:
    """In `Annotated`, keeps a field out of the JSON Schema, so that no file can set it."""

    def __get_pydantic_json_schema__(self, core: Any, handler: Any) -> Any:
        from pydantic_core import PydanticOmit

        raise PydanticOmit


def one_of(*values: object) -> Keywords:
    """In `Annotated`, allows only these values."""
    return Keywords(alone=True, enum=list(values))


Count = Annotated[int, Ge(0)]
Positive = Annotated[int, Ge(1)]
Sha256 = Annotated[str, Keywords(pattern="^[0-9a-f]{64}$")]
SchemeName = Annotated[str | None, Keywords(type=["string", "null"], maxLength=200)]


class Record:
    """A file's content. `FORMAT` names its schema, whose title is the docstring's first line."""

    FORMAT: ClassVar[str]
    # People type it, so any key may be left out or spelled loosely.
    IS_USER_WRITTEN: ClassVar[bool] = False
    # The fields of version 2. Empty ones are left out, and a file without any is of version 1.
    LATER: ClassVar[tuple[str, ...]] = ()

    def as_document(self) -> dict[str, Any]:
        """The fields, after the lowest format version that holds them."""
        fields = self.as_fields()
        return {"format_version": FORMAT_VERSION + any(map(fields.get, self.LATER)), **fields}

    def as_fields(self) -> dict[str, Any]:
        """The fields as JSON's types."""
        fields = adapter_of(type(self)).dump_python(self, mode="json", warnings=False)
        return {name: value for name, value in fields.items() if value or name not in self.LATER}


def adapter_of(kind: Any) -> Any:
    """pydantic's reader and writer of a type, built once."""
    from pydantic import TypeAdapter

    if kind not in _adapters:
        _adapters[kind] = TypeAdapter(kind)
    return _adapters[kind]


def packed(tree: Any) -> bytes:
    """Compress JSON with arrays in it. Unlike a pickle, it can run no code."""
    buffers: list[bytes] = []

    def stand_in(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        buffers.append(value.tobytes())
        return {_ARRAY: [value.dtype.str, value.shape]}

    text = json.dumps(tree, default=stand_in).encode()
    return isal_zlib.compress(b"".join([len(text).to_bytes(_LENGTH_BYTES), text, *buffers]), 1)


def unpacked(content: bytes) -> Any:
    """Read back what `packed` gave."""
    raw = isal_zlib.decompress(content)
    start = _LENGTH_BYTES + int.from_bytes(raw[:_LENGTH_BYTES])

    def restored(mapping: dict[str, Any]) -> Any:
        nonlocal start
        if _ARRAY not in mapping:
            return mapping
        kind, shape = np.dtype(mapping[_ARRAY][0]), mapping[_ARRAY][1]
        array = np.frombuffer(raw, kind, math.prod(shape), start)
        start += array.nbytes
        return array.reshape(shape)

    return json.loads(raw[_LENGTH_BYTES:start], object_hook=restored)
