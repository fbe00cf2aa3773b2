"""An audit's history: each case in its order, with the running evidence that the cases changed."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

from annotated_types import Ge, Gt, Lt, MinLen

from segrely.schemas.records import Count, Positive, Record, one_of
from segrely.schemas.results.calibration import SignalBaseline
from segrely.schemas.results.run_records import SiteTest

HISTORY_FILE, HISTORY_RECORD, EARLIER = "history.csv", "history.json", "earlier"
# The chance that a stream of unchanged cases ever raises the alarm.
SITE_FALSE_ALARMS = 0.05
# Only a patient's first case is tested. The other roles say why a case is not.
ROLES = TESTED, REPEAT, OF_TRAINING, OF_CALIBRATION, BEFORE_CHANGE = (
    *("tested", "repeat", "training", "calibration", "before_change"),
)


@dataclass(frozen=True)
class Entry:
    """A case's row, which never changes once it is written."""

    case: str
    patient: str
    # Of its scans, so that it is known under another name, and a new scan under its name is not.
    checksum: Count | None
    # The run that first predicted it.
    batch: Positive
    # None is infinite, as for an empty mask.
    signal: Annotated[float, Ge(0)] | None
    role: Annotated[str, one_of(*ROLES)]
    evidence: Annotated[float, Ge(0)]
    alarm: bool


@dataclass(frozen=True)
class Period:
    """The cases in their order, as tested against one baseline."""

    signal: str
    false_alarms: Annotated[float, Gt(0), Lt(1)]
    # Without one, the first cases serve.
    baseline: SignalBaseline | None
    entries: tuple[Entry, ...] = ()
    # The test that first found the masks less stable. Later looks are stricter, so it is kept.
    less_stable: SiteTest | None = None

    @property
    def limit(self) -> float:
        """The evidence that raises the alarm."""
        return 1 / self.false_alarms

    @property
    def baseline_patients(self) -> int:
        """How many patients the first case is ranked among."""
        return sum(case.is_ranked for case in self.baseline.cases) if self.baseline else 0

    @property
    def alarm_at(self) -> int | None:
        """The order, from 1, of the case that raised the alarm."""
        return next((n for n, entry in enumerate(self.entries, start=1) if entry.alarm), None)

    @property
    def tested(self) -> list[Entry]:
        """The entries that bear on the evidence."""
        return [entry for entry in self.entries if entry.role == TESTED]

    @property
    def latest(self) -> dict[str, Entry]:
        """Each case's last entry. One whose scans were replaced has several."""
        return {entry.case: entry for entry in self.entries}


@dataclass(frozen=True)
class History(Record):
    """history.json: an audit's running test against each baseline that it has had."""

    FORMAT = "history"
    periods: Annotated[tuple[Period, ...], MinLen(1)]
    # The index of the period that history.csv shows.
    current: Count

    @property
    def period(self) -> Period:
        """The current period."""
        return self.periods[self.current]

    def with_period(self, period: Period) -> Self:
        """The history with this in place of its current period."""
        at = self.current
        return replace(self, periods=(*self.periods[:at], period, *self.periods[at + 1 :]))
