"""Breaking points and blind ranges in words, for a site and a federation alike."""

import math
from collections.abc import Sequence

from segrely.core.errors import listed
from segrely.metrics.pooling.limits import AT_FIRST, BETWEEN, NOT_REACHED, SIGNALS
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.statistics.breaking import BREAK_IN_DICE
from segrely.metrics.summaries.describe import records
from segrely.report.common.rendering import Cell, Finding, Table
from segrely.report.common.sizes import need_in, to_settle
from segrely.report.common.view import Row, Verdicts
from segrely.report.common.wording import ANSWERS, UNDEFINED, capitalised, counted
from segrely.schemas.conditions import CORRUPTION_KINDS, parse_condition
from segrely.schemas.ladders import Ladder, climbs
from segrely.schemas.results.sections import ALL_SITES, RARE_REGIONS, THIS_SITE

# For a paper's methods. The second sentence needs a signal.
LIMITS_METHOD = (
    f"The breaking point is the level at which the mean Dice had first fallen by {BREAK_IN_DICE}, "
    "interpolated between the tested levels; its interval spans the levels at which the change's "
    "own interval allows that fall.",
    "A level counted as blind if the same tests showed both a larger fall and a signal's rise of "
    f"under {rule.NOTABLE_RISE_PERCENT:g}%.",
)
_MOST_NAMED, _MOST_SITES_IN_A_TABLE = 3, 30
_LACKS = {
    rule.MISSING_MASKS: "Masks are missing, and may be its worst, so it may break sooner.",
    rule.MISSING_SITES: "A site is missing, and may be its worst, so it may break sooner.",
}


class LimitsView:
    """Look-ups into the limits of a site alone, or of a federation and its sites."""

    def __init__(self, verdicts: Verdicts) -> None:
        self.limits, self.verdicts = verdicts.judgement.limits, verdicts
        self.ladders = {ladder.name: ladder for ladder in self.limits.ladders}
        self.climbs = climbs(rung for each in self.limits.ladders for rung in each.rungs)
        site, rows = ALL_SITES if verdicts.is_pooled else THIS_SITE, records(self.limits.table)
        self._own = [row for row in rows if row["site"] == site]
        self._of_sites = [row for row in rows if row["site"] != site and row["patients"] > 0]
        if len({row["site"] for row in self._of_sites}) < 2:
            self._of_sites = []
        states = self.limits.rungs.get("state")
        is_measured = (
            () if states is None else self.limits.rungs["signal"][states != rule.NOT_MEASURED]
        )
        self.signals = list(dict.fromkeys(is_measured))
        self.is_drawn = self.climbs and bool(self.limits.rungs["dice_change"].notna().any())

    def rows(self, signal: str = SIGNALS[rule.NOTICED[0]], *, of_sites: bool = False) -> list[Row]:
        """A signal's row for each ladder, or for each ladder of each of several sites."""
        return [r for r in (self._of_sites if of_sites else self._own) if r["signal"] == signal]

    def ladder(self, row: Row) -> Ladder:
        """The ladder that a row is of."""
        return self.ladders[row["ladder"]]

    def point(self, row: Row, *, interval: bool = True) -> str:
        """Where the model breaks, as in "at 0.93 (0.81 to 1.12)". Nothing is extrapolated."""
        first, last = f"{row['first_level']:g}", f"{row['last_level']:g}"
        mild, severe = self.ends(row)
        start = f"before {first}" if math.isnan(mild) else level_text(mild)
        end = f"beyond {last}" if math.isnan(severe) else level_text(severe)
        if row["break_found"] == BETWEEN:
            return f"at {level_text(row['break_level'])}" + f" ({start} to {end})" * interval
        if row["break_found"] == AT_FIRST:
            later = f" (or later, to {end})" * (interval and severe != row["first_level"])
            return f"already at the first level, {first}{later}"
        if row["break_found"] != NOT_REACHED:
            return "at an unknown level" if math.isnan(severe) else f"by {end} at the latest"
        if mild == row["last_level"]:
            return f"not up to the last level, {last}"
        return f"not seen up to {last}" + f" (possible from {start})" * interval

    def ends(self, row: Row) -> tuple[float, float]:
        """The mild and the severe end of a breaking point's interval. An open one is NaN."""
        low, high = row["break_low"], row["break_high"]
        return (high, low) if self.ladder(row).descends else (low, high)


def level_text(level: float) -> str:
    """An estimated level, to about the digits that its interval allows."""
    return f"{level:.{3 if 1 <= level < 10 else 2}g}" if level < 100 else f"{level:.0f}"


def blind_span(row: Row) -> str:
    """The first unbroken run of levels at which a signal is blind."""
    first, last = row["blind_from"], row["blind_to"]
    return f"at {first:g}" if first == last else f"from {first:g} to {last:g}"


def signal_in_words(row: Row) -> list[str]:
    """What one signal does along one ladder, in a few short parts."""
    notices, stops = row["notices_at"], row["stops_noticing_at"]
    said = [f"blind {blind_span(row)}"] * (row["blind"] == rule.YES)
    if math.isnan(notices):
        return [*said, "no warning due" if row["blind"] == rule.NONE_SEEN else "no warning shown"]
    is_early = row["breaks"] == rule.YES and _is_within(
        notices, row["first_level"], row["holds_to"]
    )
    said.append(f"warns {'in time, ' * is_early}from {notices:g}")
    return said + [f"stops at {stops:g}"] * (not math.isnan(stops))


def breaking_cards(verdicts: Verdicts, fall: Finding) -> list[Finding]:
    """The findings of where the model breaks. In a study that climbs, a `fall` is no news."""
    if not (view := LimitsView(verdicts)).climbs:
        return [fall]
    rows, question = view.rows(), f"Did Dice fall by {BREAK_IN_DICE}?"
    answer = rule.overall([row["breaks"] for row in rows])
    if rows[0]["reason"] == rule.TOO_FEW_PATIENTS:
        return [fall]
    said = [*_points(view), _LACKS.get(rows[0]["reason"], ""), _frail_sites(view)]
    said += [to_settle(need_in(row, "breaks_") for row in rows)] * (answer == rule.UNCLEAR)
    kinds = {view.ladder(row).kind for row in rows}
    broken = dict.fromkeys(view.ladder(row).kind for row in rows if row["breaks"] == rule.YES)
    where = " and ".join(CORRUPTION_KINDS[kind].in_words for kind in broken)
    if len(broken) > 2:
        where = f"{len(broken)} of {len(kinds)} kinds of corruption"
    rungs = {rung for ladder in view.ladders.values() for rung in ladder.rungs}
    says_all = broken and all(parse_condition(c).first_draw in rungs for c in verdicts.harmful)
    if says_all and (rare := max(row[RARE_REGIONS] for row in verdicts.falls.values())):
        said.append(f"It leaves out up to {counted(rare, 'rare region')}.")
    detail = " ".join(filter(None, said))
    card = Finding(question, ANSWERS[answer], detail, where=where and f"Under {where}")
    return [card] if says_all else [card, fall]


def blind_cards(verdicts: Verdicts) -> list[Finding]:
    """The finding of whether there is a blind range, in a study that climbs and has a signal."""
    view = LimitsView(verdicts)
    if not (view.climbs and view.signals) or view.rows()[0]["reason"] == rule.TOO_FEW_PATIENTS:
        return []
    answers = {s: rule.overall([row["blind"] for row in view.rows(s)]) for s in view.signals}
    words = ANSWERS[rule.overall(list(answers.values()))]
    if 0 < len(blind := [s for s in answers if answers[s] == rule.YES]) < len(answers):
        words += f", for {blind[0]}"
    said = " ".join(_blindness(view, signal, answer) for signal, answer in answers.items())
    if len(answers) > 1 and set(answers.values()) == {rule.NONE_SEEN}:
        said = _blindness(view, "both signals", rule.NONE_SEEN)
    return [Finding("Is there a blind range?", words, said)]


def limits_table(view: LimitsView) -> Table:
    """Each ladder's breaking point and signals, with those of each site if there are not many."""
    of_sites = view.rows(of_sites=True)
    is_few = len(of_sites) <= _MOST_SITES_IN_A_TABLE * len(view.ladders)
    lines: list[tuple[Row, ...]] = []
    for is_site in (False, True)[: 1 + is_few]:
        signals = (view.rows(signal, of_sites=is_site) for signal in view.signals)
        lines += zip(view.rows(of_sites=is_site), *signals, strict=True)
    rows = [
        [
            [capitalised(view.ladder(row).title), *_whose(row, bool(of_sites))],
            [ANSWERS[row["breaks"]]],
            view.point(row).replace(" (", "\n(").split("\n"),
            *map(_signal_cell, signals),
        ]
        for row, *signals in sorted(lines, key=lambda own: [*view.ladders].index(own[0]["ladder"]))
    ]
    header = ["Corruption", "It breaks", f"Dice has fallen by {BREAK_IN_DICE}"]
    header += [f"Blind range of {signal}" for signal in view.signals]
    return Table("Breaking points of the submitted mask, over all regions", header, rows)


def _whose(row: Row, has_sites: bool) -> list[str]:
    return ["all sites" if row["site"] == ALL_SITES else row["site"]] * has_sites


def _signal_cell(row: Row) -> Cell:
    if row["reason"] == rule.NOT_MEASURED:
        return [UNDEFINED]
    return [ANSWERS[row["blind"]], *signal_in_words(row)]


def _is_within(level: float, one: float, other: float) -> bool:
    return one <= level <= other or other <= level <= one


def _points(view: LimitsView) -> list[str]:
    """A sentence each for the ladders where the mean Dice breaks, holds, or may do either."""
    falls, unproven, holds, unsure = [], [], [], []
    for row in view.rows():
        title, (mild, severe) = view.ladder(row).title, view.ends(row)
        if mild == row["last_level"]:
            holds.append(f"{title} ({mild:g})")
        elif row["break_found"] in (BETWEEN, AT_FIRST) or not math.isnan(severe):
            falls.append(f"{title} {view.point(row)}")
            unproven += [title] * (row["breaks"] != rule.YES)
        else:
            unsure.append(title)
    mean = "The mean Dice" + " of all cases" * bool(view.rows(of_sites=True))
    return [
        bool(falls) * f"{mean} has fallen by {BREAK_IN_DICE} under {'; '.join(falls)}.",
        bool(unproven)
        * f"Allowing for the many levels, that is not established under {', '.join(unproven)}.",
        bool(holds) * f"{'It' if falls else mean} holds to the last level of {', '.join(holds)}.",
        bool(unsure) * f"Under {', '.join(unsure)}, a break is neither seen nor ruled out.",
    ]


def _frail_sites(view: LimitsView) -> str:
    """The sites that are shown to be broken at a level where the mean of all cases is not."""
    if not (rows := view.rows(of_sites=True)):
        return ""
    if not (frail := [row for row in rows if row["named_frail"]]):
        return "Single sites may break sooner, as the figure shows."
    ladders = listed(list(dict.fromkeys(view.ladder(row).title for row in frail)), _MOST_NAMED)
    return f"It clearly breaks sooner at {_sites(frail)}, under {ladders}."


def _blindness(view: LimitsView, signal: str, answer: str) -> str:
    if answer == rule.NONE_SEEN:
        return f"At each tested level, either Dice held within {BREAK_IN_DICE} or {signal} warned."
    rows = view.rows(signal)
    if answer == rule.UNCLEAR:
        unclear = [view.ladder(row).title for row in rows if row["blind"] == rule.UNCLEAR]
        under = listed(unclear, _MOST_NAMED)
        said = f"That it breaks and {signal} gives no warning is not ruled out under {under}."
        return f"{said} {to_settle(need_in(row, 'blind_') for row in rows)}".strip()
    spans = [f"{view.ladder(r).title} {blind_span(r)}" for r in rows if r["blind"] == rule.YES]
    named = [row for row in view.rows(signal, of_sites=True) if row["named_blind"]]
    where = f" That is established at {_sites(named)}." if named else ""
    return f"It is broken, and {signal} gives no warning, under {'; '.join(spans)}.{where}"


def _sites(rows: Sequence[Row]) -> str:
    return listed(list(dict.fromkeys(row["site"] for row in rows)), _MOST_NAMED)
