"""Records of finished work, by which a run goes on where an earlier one stopped."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segrely.core.errors import InputError
from segrely.core.runtime.files import parse_json, write_atomically
from segrely.core.runtime.fingerprints import fingerprint


@dataclass(frozen=True)
class Receipt:
    """For one unit of work, whose `inputs` are a fingerprint and whose `outputs` are files.

    Its seal covers both and the values, so it is void once any of them is changed, lost or cut
    short, as a power failure may do to a file that was already renamed.
    """

    path: Path
    inputs: str
    outputs: Sequence[Path]

    def write(self, values: Any) -> None:
        """Call this after the outputs are written. JSON must be able to hold `values`."""
        document = {"format_version": 1, "seal": self._seal(values), "values": values}
        write_atomically(self.path, json.dumps(document))

    def read(self) -> Any:
        """The values, or None if the work must be done again."""
        try:
            document = parse_json(self.path, fix="")
            return (
                document["values"] if document["seal"] == self._seal(document["values"]) else None
            )
        except (InputError, KeyError, TypeError):
            return None

    def _seal(self, values: Any) -> str:
        return fingerprint(self.outputs, self.inputs, values)
