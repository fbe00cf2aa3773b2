"""JSON with arrays in it, as compressed bytes. Unlike a pickle, it can run no code."""

import json
import math
from typing import Any

import numpy as np
from isal import isal_zlib

_ARRAY = "$array"
_LENGTH_BYTES = 8


def packed(tree: Any) -> bytes:
    buffers: list[bytes] = []

    def stand_in(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        buffers.append(value.tobytes())
        return {_ARRAY: [value.dtype.str, value.shape]}

    text = json.dumps(tree, default=stand_in).encode()
    return isal_zlib.compress(b"".join([len(text).to_bytes(_LENGTH_BYTES), text, *buffers]), 1)


def unpacked(content: bytes) -> Any:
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
