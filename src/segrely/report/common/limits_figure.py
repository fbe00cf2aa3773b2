"""The figure of the breaking points and blind ranges, at a site and across sites."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from segrely.metrics.pooling.limits import AT_FIRST, BETWEEN, NOT_REACHED
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.statistics.breaking import BLIND, BREAK_IN_DICE, SPARED, VANISHED, WARNS
from segrely.metrics.summaries.describe import records
from segrely.report.common.drawing import BLUE, RED, Drawn
from segrely.report.common.limits import LimitsView, signal_in_words
from segrely.report.common.view import Row, Verdicts, rows_where
from segrely.report.common.wording import UNDEFINED, capitalised, number, places_apart
from segrely.schemas.conditions import CORRUPTION_KINDS
from segrely.schemas.ladders import Ladder

_DARK, _CALM, _UNSURE = "#2B3440", "#E6EBF0", "#FCE9B0"
# By state, the colours of a box and of its text.
_LOOKS = {
    rule.NONE_SEEN: (_CALM, "black"),
    SPARED: (_CALM, "black"),
    rule.YES: (_DARK, "white"),
    WARNS: (BLUE, "white"),
    BLIND: (RED, "white"),
    rule.UNCLEAR: (_UNSURE, "black"),
    VANISHED: (_UNSURE, "black"),
}
_LEGEND = {
    f"Dice within {BREAK_IN_DICE}": _CALM,
    "Broken": _DARK,
    "The signal warns": BLUE,
    "Blind: broken, no warning": RED,
    "Unclear": _UNSURE,
}
# In the distance between two rungs, and between two lines.
_BOX_WIDTH, _BOX_HEIGHT, _JOINT_HEIGHT, _BEYOND = 0.62, 0.84, 0.34, 0.45
_INCHES_A_LINE, _MOST_RUNGS_WITH_NUMBERS, _MOST_LETTERS = 0.205, 9, 18
_CAPTION = (
    "Each corruption grows from left to right. The diamond is the breaking point, where the mean "
    f"Dice has fallen by {BREAK_IN_DICE}, with its 95% interval; an arrow is an end beyond the "
    "tested levels. Boxes give the change in Dice. Yellow is no reassurance: colours allow for the "
    "number of levels, so with few patients even a large fall may be unclear."
)
_OF_SIGNALS = (
    " A signal's boxes give its rise near the prediction. Red is the blind range: there it is "
    "established that the model is broken, and that the signal rose by under "
    f"{rule.NOTABLE_RISE_PERCENT:g}%."
)
_OF_SITES = (
    " Diamonds and numbers are those of all cases, and a ring is one site's breaking point. A star "
    "marks a colour that rests on some sites, and not on the number."
)


def limits_figure(verdicts: Verdicts) -> Drawn | None:
    """Each ladder's rungs, breaking point and signals. Only a study that climbs has it."""
    if not (view := LimitsView(verdicts)).is_drawn:
        return None
    has_sites = bool(view.rows(of_sites=True))
    lines = 3.7 + has_sites + len(view.signals)
    height = lines * len(view.ladders)
    figure = Figure(figsize=(10, 0.5 + _INCHES_A_LINE * height), layout="constrained")
    axes = figure.subplots()
    most = max(len(ladder.rungs) for ladder in view.ladders.values())
    axes.set(xlim=(-0.5 - 0.27 * most, 1.52 * most - 0.5), ylim=(height - 1.1, -0.7))
    axes.set_axis_off()
    for place, row in enumerate(view.rows()):
        _Block(axes, view, row, place * lines, most).draw()
    shown = [item for item in _LEGEND.items() if view.signals or item[1] not in (BLUE, RED)]
    handles: list[Any] = [Patch(color=colour, label=label) for label, colour in shown]
    handles.append(Line2D([], [], marker="D", color=_DARK, label="Breaking point"))
    layout: dict[str, Any] = {"loc": "outside upper center", "columnspacing": 1.3}
    figure.legend(handles=handles, ncols=len(handles), frameon=False, fontsize=9.5, **layout)
    caption = _CAPTION + _OF_SIGNALS * bool(view.signals) + _OF_SITES * has_sites
    return caption, view.limits.rungs, figure


class _Block:
    """The lines of one ladder, from `top` down. Its rungs stand at 0, 1, 2 and so on."""

    def __init__(self, axes: Axes, view: LimitsView, row: Row, top: float, most: int) -> None:
        self._axes, self._view, self._row, self._top, self._most = axes, view, row, top, most
        self._ladder: Ladder = view.ladder(row)
        self._steps = rows_where(view.limits.rungs, ladder=row["ladder"])
        self._last = len(self._ladder.rungs) - 1

    def draw(self) -> None:
        """Draw the levels, Dice, the breaking points, and then each signal."""
        ladder, line = self._ladder, self._top
        unit = CORRUPTION_KINDS[ladder.kind].level_label
        self._label(line, capitalised(ladder.title), f"Level: {unit}", is_head=True)
        for place, level in enumerate(ladder.levels):
            self._text(place, line, f"{level:g}", weight="bold")
        steps = records(self._steps.drop_duplicates("level"))
        self._boxes(line + 1, [s["broken"] for s in steps], list(map(_dice_text, steps)))
        self._label(line + 1, "Dice", "")
        self._point(line := line + 2)
        if sites := [r for r in self._view.rows(of_sites=True) if r["ladder"] == ladder.name]:
            self._sites(line := line + 1, sites)
        for signal in self._view.signals:
            self._signal(line := line + 1, signal)
        if self._row["break_found"] == BETWEEN:
            ends = self._top + 1, line + _BOX_HEIGHT / 2
            self._axes.vlines(self._estimate(self._row), *ends, _DARK, "dotted", lw=1, zorder=0.5)

    def _point(self, line: float) -> None:
        row, axes = self._row, self._axes
        self._label(line, "Breaks", capitalised(self._view.point(row)))
        mild, severe = self._view.ends(row)
        if mild == row["last_level"]:
            axes.plot(self._last + _BEYOND, line, ">", color=_DARK, ms=6)
        else:
            start = -_BEYOND if math.isnan(mild) else self._place(mild)
            end = self._last + _BEYOND if math.isnan(severe) else self._place(severe)
            axes.plot([start, end], [line] * 2, color=_DARK, linewidth=1.6)
            for place, level, arrow in ((start, mild, "<"), (end, severe, ">")):
                axes.plot(place, line, arrow if math.isnan(level) else "|", color=_DARK, ms=6)
        if row["break_found"] == BETWEEN:
            axes.plot(self._estimate(row), line, "D", color=_DARK, mec="white", ms=8)

    def _sites(self, line: float, sites: list[Row]) -> None:
        places = np.array([self._estimate(row) for row in sites])
        look: dict[str, Any] = {"color": _DARK, "mfc": "none", "ms": 6}
        sides = places < 0, (places >= 0) & (places <= self._last), places > self._last
        for marker, chosen in zip("<o>", sides, strict=True):
            self._axes.plot(places[chosen], np.full(chosen.sum(), line), marker, **look)
        words = ""
        if (places <= self._last).any():
            first = sites[int(np.nanargmin(places))]
            name = " ".join(first["site"].split())
            name = name if len(name) <= _MOST_LETTERS else f"{name[: _MOST_LETTERS - 1]}…"
            where = self._view.point(first, interval=False).replace("the first level, ", "")
            tied = int((places == np.nanmin(places)).sum())
            words = f"First {f'{tied} sites' if tied > 1 else name}, {where}"
        self._label(line, "Each site", words)

    def _signal(self, line: float, signal: str) -> None:
        steps = records(rows_where(self._steps, signal=signal))
        row = next(r for r in self._view.rows(signal) if r["ladder"] == self._ladder.name)
        self._boxes(line, [step["state"] for step in steps], list(map(_rise_text, steps)))
        doubt = ["may be blind"] * (row["blind"] == rule.UNCLEAR)
        words = capitalised("; ".join([*signal_in_words(row), *doubt]))
        self._label(line, capitalised(signal), words, RED if row["blind"] == rule.YES else "black")

    def _boxes(self, line: float, states: list[str], texts: list[str]) -> None:
        """A box for each rung. Between two, only what both share is drawn as known."""
        colours = [_LOOKS[state][0] for state in states]
        shapes, faces = [], []
        for place, (before, after) in enumerate(pairwise(colours)):
            shapes.append(Rectangle((place, line - _JOINT_HEIGHT / 2), 1, _JOINT_HEIGHT))
            faces.append(before if before == after else _UNSURE)
        for place, (state, text) in enumerate(zip(states, texts, strict=True)):
            corner = place - _BOX_WIDTH / 2, line - _BOX_HEIGHT / 2
            shapes.append(Rectangle(corner, _BOX_WIDTH, _BOX_HEIGHT))
            if self._most <= _MOST_RUNGS_WITH_NUMBERS:
                self._text(place, line, text, color=_LOOKS[state][1], size=8.5)
        boxes = PatchCollection(shapes, facecolors=[*faces, *colours], linewidths=0)
        self._axes.add_collection(boxes, autolim=False)

    def _label(
        self, line: float, left: str, right: str, colour: str = "black", *, is_head: bool = False
    ) -> None:
        start, weight = self._axes.get_xlim()[0], "bold" if is_head else "normal"
        self._text(start + 0.03 * self._most * (not is_head), line, left, ha="left", weight=weight)
        self._text(self._most - 0.4, line, right, ha="left", color="0.4" if is_head else colour)

    def _text(self, x: float, y: float, text: str, **look: Any) -> None:
        if text:
            usual: dict[str, Any] = {"ha": "center", "va": "center_baseline", "size": 9.5}
            self._axes.text(x, y, text, parse_math=False, **(usual | look))

    def _estimate(self, row: Row) -> float:
        """Where a breaking point is drawn. One beyond the tested levels lies just outside them."""
        beyond = {AT_FIRST: -_BEYOND, NOT_REACHED: self._last + _BEYOND}
        return beyond.get(row["break_found"]) or self._place(row["break_level"])

    def _place(self, level: float) -> float:
        doses = self._ladder.dose(self._ladder.levels)
        return float(np.interp(self._ladder.dose(np.array(level)), doses, np.arange(len(doses))))


def _dice_text(step: Row) -> str:
    change = step["dice_change"]
    text = number(change, places_apart([change], [-BREAK_IN_DICE], 2), signed=abs(change) >= 0.005)
    return text + "*" * bool(step["broken_at_some_sites"])


def _rise_text(step: Row) -> str:
    if step["state"] == VANISHED:
        return "empty"
    if math.isnan(rise := step["rise"]):
        return UNDEFINED
    places = places_apart([rise], [rule.NOTABLE_RISE_PERCENT], 0)
    star = "*" * (step["at_some_sites"] and step["state"] in (WARNS, BLIND))
    return number(rise, places, signed=abs(rise) >= 0.5, unit="%") + star
