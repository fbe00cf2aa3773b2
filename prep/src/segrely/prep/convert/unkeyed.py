"""Ridding a stored cohort of digests, which anyone can compute from a guessed path or ID.

Its cases stay finished, and all that a person has edited stays as it is.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from segrely.core.errors import InputError
from segrely.core.runtime.files import parse_json, read_text, write_atomically
from segrely.core.runtime.fingerprints import fingerprint
from segrely.core.runtime.receipts import Receipt
from segrely.prep.convert.key import Key
from segrely.prep.convert.series import CODE
from segrely.schemas.conversion import CONVERSION_FILE

# In a receipt: the keyed form of a seal that was made from digests.
_FORMER_SEAL = "former_seal"


def replace_digests(texts: Iterable[Path], receipts: Iterable[Path], key: Key) -> None:
    """In `texts`, and in each receipt with the record beside it. After a kill it can go on."""
    for receipt in receipts:
        record = receipt.with_name(CONVERSION_FILE)
        if (text := _translated(record, key.codes)) is None:
            continue
        # Without a readable receipt, the case is converted again.
        with suppress(InputError, KeyError, TypeError):
            seal = key.keyed(parse_json(receipt, fix="")["seal"])
            write_atomically(receipt, json.dumps({"format_version": 1, _FORMER_SEAL: seal}))
        write_atomically(record, text)
    for path in texts:
        if (text := _translated(path, key.codes)) is not None:
            write_atomically(path, text)


def was_finished(receipt: Receipt, unkeyed_inputs: str, key: Key, scratch: Path) -> bool:
    """Whether its former seal holds. That covers the record as it was, with its digests."""
    (record,) = (path for path in receipt.outputs if path.name == CONVERSION_FILE)
    try:
        former = parse_json(receipt.path, fix="")[_FORMER_SEAL]
    except (InputError, KeyError, TypeError):
        return False
    digests = {code: digest for digest, code in key.codes.items()}
    write_atomically(as_it_was := scratch / record.name, _translated(record, digests) or "")
    outputs = [as_it_was if path == record else path for path in receipt.outputs]
    return bool(former == key.keyed(fingerprint(outputs, unkeyed_inputs, record.parent.name)))


def _translated(path: Path, codes: Mapping[str, str]) -> str | None:
    """None if the file holds none of them."""
    text = read_text(path) if path.is_file() else ""
    changed = re.sub(CODE, lambda found: codes.get(found[0].lower(), found[0]), text, flags=re.I)
    return None if changed == text else changed
