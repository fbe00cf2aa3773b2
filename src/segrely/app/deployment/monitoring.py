"""The running test for drift as `audit`, `apply` and `flag` share it, and its files."""

import logging
import shutil
from collections.abc import Mapping
from functools import partial
from itertools import count
from pathlib import Path

from segrely.app.deployment.new_predictions import signal_and_status
from segrely.app.origins import checksums_in
from segrely.app.pipeline.arrivals import read_places
from segrely.core.errors import InputError
from segrely.core.runtime.files import parse_json, write_atomically, writing
from segrely.core.runtime.workers import map_cases
from segrely.metrics.recalibration.drift import Arrival, continued
from segrely.report.audit.history import alarm_in_words
from segrely.schemas.documents import record_of, validate, write_record
from segrely.schemas.predictions.folder import DISAGREEMENT, PROBABILITY, PredictionFolder
from segrely.schemas.records import FORMAT_VERSION
from segrely.schemas.results.calibration import SignalBaseline
from segrely.schemas.results.history import (
    EARLIER,
    HISTORY_FILE,
    HISTORY_RECORD,
    SITE_FALSE_ALARMS,
    History,
    Period,
)
from segrely.schemas.results.run_records import PREDICTIONS
from segrely.schemas.tables import table_text

_COLUMNS = ("case", "order", "evidence", "alarm", "batch", "signal", "role", "format_version")
_MOST_BYTES = 2**27
_RESTORE = f"Restore it from a backup. To start a new history, move it and {HISTORY_FILE} away."

log = logging.getLogger(__name__)


def read_history(audit: Path) -> History | None:
    """Read the history in an audit's folder. The table is only a copy for people."""
    if not (path := audit / HISTORY_RECORD).exists():
        if (audit / HISTORY_FILE).exists():
            cause = f"{HISTORY_RECORD} is not beside it, so its test could not go on."
            fix = "Restore that file. To start a new history, move this one away."
            raise InputError(audit / HISTORY_FILE, cause, fix)
        return None
    document = parse_json(path, most_bytes=_MOST_BYTES, fix=_RESTORE)
    history = record_of(validate(document, History.FORMAT, path), History, path)
    if history.current >= len(history.periods):
        raise InputError(path, "it is damaged.", _RESTORE)
    return history


def require_same_rate(audit: Path, history: History | None, false_alarms: float) -> None:
    """Stop at another rate, since a limit that is chosen after the evidence bounds nothing."""
    if history and (own := history.period.false_alarms) != false_alarms:
        raise InputError(
            audit / HISTORY_FILE,
            f"its test runs at {own:g} false alarms, and a running test cannot change its rate.",
            f"Give --site-false-alarms {own:g}, or choose another output folder.",
        )


def signal_to_test(folder: PredictionFolder, baseline: SignalBaseline | None) -> str:
    """The baseline's signal, or else the first that the predictions offer."""
    has_spread = (folder.predictors[0], DISAGREEMENT) in folder.kinds
    return baseline.signal if baseline else "disagreement" if has_spread else "uncertainty"


def arrivals_of(
    root: Path,
    folder: PredictionFolder,
    signals: Mapping[str, float],
    patients: Mapping[str, str] | None = None,
) -> list[Arrival]:
    """The cases that have these `signals`, with their places in the stream."""
    checksums = checksums_in(root)
    return [
        Arrival(
            case,
            (patients or {}).get(case, place.patient),
            signals[case],
            place.batch,
            place.day,
            checksums.get(case),
            case in folder.seen_in_training,
        )
        for case, place in read_places(root, signals, folder.task).items()
    ]


def period_of(
    root: Path,
    folder: PredictionFolder,
    baseline: SignalBaseline | None,
    workers: int | None,
    known: Mapping[str, Mapping[str, float]] | None = None,
) -> Period | None:
    """Test a folder of predictions as an audit would, going on from that of which it is part.

    `known` has the cases' values of the signals that have been read. None if it has no signal.
    """
    audit = root.resolve().parent
    is_audited = root.resolve().name == PREDICTIONS and (audit / HISTORY_RECORD).exists()
    history = read_history(audit) if is_audited else None
    signal = signal_to_test(folder, baseline)
    needed = DISAGREEMENT if signal == "disagreement" else PROBABILITY
    if (folder.predictors[0], needed) not in folder.kinds:
        log.warning("%s: without maps of %s, it cannot be tested for drift.", root, needed)
        return history.period if history else None
    if (signals := (known or {}).get(signal)) is None:
        cases, read = folder.expected_samples(), partial(signal_and_status, folder, signal)
        found = map_cases("Testing for drift", read, cases, workers)
        signals = {case: value for case, (value, _) in zip(cases, found, strict=True)}
    rate = history.period.false_alarms if history else SITE_FALSE_ALARMS
    period = advanced(history, arrivals_of(root, folder, signals), signal, baseline, rate).period
    if period.alarm_at:
        log.warning("%s `segrely audit` says which cases to label.", alarm_in_words(period))
    return period


def advanced(
    history: History | None,
    arrivals: list[Arrival],
    signal: str,
    baseline: SignalBaseline | None,
    false_alarms: float,
) -> History:
    """Go on with the history, and say what became of a baseline that is not the last one."""
    new = continued(history, arrivals, signal, baseline, false_alarms)
    if history and new.current != history.current:
        log.warning(
            "The baseline or the model's signals have changed, so the test for drift is now that "
            "of history %d. An audit keeps the others under %s/.",
            *(new.current + 1, EARLIER),
        )
    if baseline and new.period.baseline != baseline:
        log.warning(
            "The alarm stays, as this calibration has patients from before the change. "
            "Calibrate on the audit's sample alone."
        )
    return new


def keep_earlier(audit: Path, earlier: History | None, history: History) -> None:
    """Keep the table of a period that has ended."""
    if earlier and earlier.current != history.current:
        number = earlier.current + 1
        write_atomically(audit / EARLIER / f"history-{number}.csv", _text(earlier.period))


def write_history(audit: Path, history: History) -> None:
    """Write the record, and then its table. A table that someone has saved again is kept too."""
    write_record(audit / HISTORY_RECORD, history)
    path, texts = audit / HISTORY_FILE, [_text(period).encode() for period in history.periods]
    if path.exists() and not any(text.startswith(path.read_bytes()) for text in texts):
        copies = (audit / EARLIER / f"history-edited-{number}.csv" for number in count(1))
        with writing(copy := next(each for each in copies if not each.exists())):
            shutil.move(path, copy)
        log.warning("%s was changed, and is written anew. Yours is now %s.", path, copy)
    write_atomically(path, texts[history.current])


def _text(period: Period) -> str:
    rows = (
        vars(entry) | {"order": order, "format_version": FORMAT_VERSION}
        for order, entry in enumerate(period.entries, start=1)
    )
    return table_text(_COLUMNS, rows)
