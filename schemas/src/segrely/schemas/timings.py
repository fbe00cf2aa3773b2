"""`timings.json`. It is a file of its own, so that all others are the same in each run."""

import logging
from pathlib import Path

from segrely.core.runtime.timing import StageTimes
from segrely.schemas.documents import FORMAT_VERSION, write_json

TIMINGS_FILE = "timings.json"

log = logging.getLogger(__name__)


def record_timings(folder: Path | None, times: StageTimes) -> None:
    log.info("Time per stage, summed over the workers: %s", times)
    if folder is not None:
        document = {"format_version": FORMAT_VERSION, **times.as_document()}
        write_json(folder / TIMINGS_FILE, document, "timings")
