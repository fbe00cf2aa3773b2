"""The running test for drift in words, and the figure of its history."""

from collections import Counter
from typing import Any

from matplotlib.ticker import MaxNLocator

from segrely.metrics.recalibration.martingale import most_evidence
from segrely.report.common.drawing import BLUE, RED, data_uri, legend_above, panels, saved
from segrely.report.common.rendering import Finding
from segrely.report.common.wording import WARNING_NAMES, counted
from segrely.schemas.results.history import (
    BEFORE_CHANGE,
    OF_CALIBRATION,
    OF_TRAINING,
    REPEAT,
    TESTED,
    Period,
)

DRIFT = "drift: the cases have changed, so there is no bound until new ones are labelled"
SUPERSEDED = "no bound: it came before the cases that this calibration is for"
NEAR_ALARM = "no guarantee: it came in one batch with the case that raised the alarm"
_QUESTION = "Have the cases changed?"
_UNTESTED = {
    REPEAT: "of patients who were tested before",
    OF_TRAINING: "of patients whom the model was trained on",
    OF_CALIBRATION: "of patients in the calibration",
    BEFORE_CHANGE: "from before the change that this baseline answers",
}
_MOST_DOTS, _MOST_BATCH_LINES, _MOST_DRAWN = 150, 36, 1000


def drift_notes(period: Period | None) -> dict[str, str]:
    """By case, what the test does to its bounds. Only those with `NEAR_ALARM` keep them."""
    if period is None:
        return {}
    alarmed = period.entries[period.alarm_at - 1].batch if period.alarm_at else None
    notes = {}
    for case, entry in period.latest.items():
        near = NEAR_ALARM * (entry.batch == alarmed)
        notes[case] = DRIFT if entry.alarm else SUPERSEDED if entry.role == BEFORE_CHANGE else near
    return {case: note for case, note in notes.items() if note}


def without_bounds(period: Period | None) -> set[str]:
    """The cases that get no bound."""
    return {case for case, note in drift_notes(period).items() if note != NEAR_ALARM}


def alarm_in_words(period: Period) -> str:
    """Where the alarm was raised, and what it costs."""
    assert period.alarm_at
    case, count = period.entries[period.alarm_at - 1].case, len(period.entries)
    return (
        f"The test for drift raised its alarm at {case}, number {period.alarm_at} of {count}. "
        "From there on, no case gets a bound."
    )


def baseline_in_words(period: Period) -> str:
    """What the first case is ranked among."""
    if period.baseline is None:
        return "the first cases audited"
    return f"the calibration's {counted(period.baseline_patients, 'patient')}"


def drift_finding(period: Period) -> Finding:
    """The audit's card on its running test."""
    name, tested = WARNING_NAMES[period.signal], len(period.tested)
    if period.alarm_at:
        detail = (
            f"{name} is no longer like that of {baseline_in_words(period)}. "
            f"{alarm_in_words(period)} The test detects change, not harm."
        )
        sign = f"the cases have changed (drift), with an alarm at number {period.alarm_at}"
        return Finding(_QUESTION, "Yes: drift", detail, sign=sign)
    if not has_power(period):
        why = f"No alarm is possible yet, with {counted(tested, 'new patient')} to test."
        return Finding(_QUESTION, "Not tested", why)
    detail = (
        f"{name} is not clearly unlike that of {baseline_in_words(period)}. After "
        f"{counted(tested, 'patient')}, the evidence is {period.entries[-1].evidence:.2g}, and an "
        f"alarm needs {period.limit:.3g}. The test can miss a silent failure."
    )
    if period.baseline is None:
        detail += " It cannot tell whether the model ever suited these cases."
    return Finding(_QUESTION, "No alarm", detail)


def has_power(period: Period) -> bool:
    """Whether the most extreme order of the tested cases would have raised the alarm."""
    return most_evidence(len(period.tested), period.baseline_patients) >= period.limit


def untested_in_words(period: Period) -> list[str]:
    """How many cases bear on no evidence, and why."""
    counts = Counter(entry.role for entry in period.entries)
    return [f"{counted(counts[r], 'case')} {why}" for r, why in _UNTESTED.items() if counts[r]]


def history_figure(period: Period) -> str:
    """The evidence and the signal by each case's order, as an image's address."""
    name = WARNING_NAMES[period.signal]
    figure, (left, right) = panels(["Evidence of a change", name], "", share_y=False)
    entries = list(enumerate(period.entries, start=1))
    dot = "." if len(entries) <= _MOST_DOTS else ""
    # Far above the limit, nothing more is learnt.
    evidence = [1.0, *(min(entry.evidence, _MOST_DRAWN * period.limit) for entry in period.entries)]
    left.plot(evidence, color=BLUE, marker=dot, markevery=slice(1, None))
    left.axhline(period.limit, color=RED, linestyle="--", label=f"Limit: {period.limit:.3g}")
    left.set_yscale("log")
    left.set_ylim(min(*evidence, 0.2) / 1.5, max(*evidence, period.limit) * 3)
    for is_tested, label, color in ((True, "Tested", BLUE), (False, "Not tested", "0.7")):
        own = [(n, e.signal) for n, e in entries if (e.role == TESTED) == is_tested]
        if points := [point for point in own if point[1] is not None]:
            right.plot(*zip(*points, strict=True), ".", color=color, label=label)
    if empty := [order for order, entry in entries if entry.signal is None]:
        at_top: dict[str, Any] = {"transform": right.get_xaxis_transform(), "clip_on": False}
        right.plot(empty, [1] * len(empty), "^", color="0.3", label="Nothing found", **at_top)
    if period.baseline and (known := [c.signal for c in period.baseline.cases if c.signal]):
        right.axhspan(min(known), max(known), color=BLUE, alpha=0.12, lw=0, label="Calibration")
    starts = [n for n, entry in entries[1:] if entry.batch != period.entries[n - 2].batch]
    for axes in (left, right):
        for start in starts[-_MOST_BATCH_LINES:]:
            axes.axvline(start - 0.5, color="0.6", linestyle=":", label="Next batch")
        if period.alarm_at:
            span = period.alarm_at - 0.5, len(entries) + 0.5
            axes.axvspan(*span, color=RED, alpha=0.1, lw=0, label="Alarm")
        axes.set(xlabel="Case, in the order of the history", xlim=(0, len(entries) + 0.5))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend_above(figure)
    return data_uri(saved(figure, "png", dpi=160), "png")
