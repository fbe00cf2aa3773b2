"""Recognising DICOM, which must be converted before segrely can read it."""

from collections.abc import Iterable
from pathlib import Path

CONVERT = (
    "Convert it to NIfTI with dcm2niix, then align the four scans and strip the skull. The FeTS "
    "tool and BrainLes preprocessing each do the last two."
)
_PREAMBLE_BYTES = 128


def starts_as_dicom(head: bytes) -> bool:
    return head[_PREAMBLE_BYTES:].startswith(b"DICM")


def dicom_folders(files: Iterable[Path]) -> list[Path]:
    """The folders in which one of `files` is DICOM."""
    found: dict[Path, None] = {}
    for path in files:
        if path.parent not in found and _is_dicom(path):
            found[path.parent] = None
    return list(found)


def _is_dicom(path: Path) -> bool:
    ending = path.suffix.lower().lstrip(".")
    if ending in ("dcm", "dicom", "ima"):
        return True
    # Scanners also name files by a number, or by a dotted identifier.
    if (ending and not ending.isdigit()) or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return starts_as_dicom(file.read(_PREAMBLE_BYTES + 4))
    except OSError:
        return False
