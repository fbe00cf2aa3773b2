"""What an audit's folder keeps of its calibrations: the last one, and the earlier ones' bounds."""

import logging
import shutil
from itertools import count
from pathlib import Path

from segrely.app.deployment.apply import BY_REGION, NOTES_FILE, RANGES_FILE
from segrely.app.deployment.monitoring import read_history
from segrely.core.errors import InputError
from segrely.core.runtime.files import write_atomically, writing
from segrely.schemas.results.calibration import CALIBRATION_FILE, INNER, OUTER
from segrely.schemas.results.history import EARLIER, History
from segrely.schemas.results.run_records import CALIBRATED

# Outside the journal's entries, so that no interrupted run leaves the folder without it.
_COPY = f".{CALIBRATION_FILE}"
_BOUNDS = (INNER, OUTER, BY_REGION, RANGES_FILE)

log = logging.getLogger(__name__)


def calibration_to_use(audit: Path, given: Path | None) -> Path | None:
    """The given calibration, or else the one that the folder last used."""
    if given:
        return given
    if (audit / _COPY).exists():
        log.info("Going on with the calibration that was last used, kept as %s.", audit / _COPY)
        return audit / _COPY
    if _has_bounds(audit) or ((history := read_history(audit)) and history.period.baseline):
        raise InputError(
            audit,
            "it was audited with a calibration, of which it has no copy. Without that, its cases "
            "would have no ranges, and no inner or outer masks.",
            "Give that --calibration again, or choose another output folder.",
        )
    return None


def calibration_bytes(source: Path) -> bytes:
    """The file of a calibration, which may be given by its folder."""
    return (source / CALIBRATION_FILE if source.is_dir() else source).read_bytes()


def keep_calibration(audit: Path, text: bytes, earlier: History | None, history: History) -> None:
    """Copy this calibration in. The bounds of another one, or of an ended period, move aside."""
    last = (audit / _COPY).read_bytes() if (audit / _COPY).exists() else None
    has_ended = earlier is not None and earlier.current != history.current
    if _has_bounds(audit) and (has_ended or last != text):
        numbers = count(earlier.current + 1 if earlier else 1)
        places = (audit / EARLIER / f"{CALIBRATED}-{number}" for number in numbers)
        place = next(each for each in places if not each.exists())
        for name in (NOTES_FILE, *_BOUNDS):
            if (path := audit / CALIBRATED / name).exists():
                with writing(place / name):
                    shutil.move(path, place / name)
        if last is not None:
            write_atomically(place / CALIBRATION_FILE, last)
        log.info("The earlier ranges, and inner and outer masks, are now in %s.", place)
    if last != text:
        write_atomically(audit / _COPY, text)


def earlier_bounds(audit: Path) -> list[str]:
    """The tables of ranges that were moved aside, as links from the audit's page."""
    tables = (audit / EARLIER).glob(f"{CALIBRATED}-*/{RANGES_FILE}")
    return sorted(path.relative_to(audit).as_posix() for path in tables)


def _has_bounds(audit: Path) -> bool:
    return any((audit / CALIBRATED / name).exists() for name in _BOUNDS)
