"""The progress report that the prep cube hands to MedPerf."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any


class Stage(IntEnum):
    FAILED = -1
    CHECKED = 1
    PREPARED = 2


def report_document(stages: Mapping[str, Stage]) -> dict[str, Any]:
    """MedPerf reads it as a table, so it has no scalar, and sends only the shares of `status`."""
    return {
        "status": {case: stage.value for case, stage in stages.items()},
        "status_name": {case: stage.name.lower() for case, stage in stages.items()},
    }
