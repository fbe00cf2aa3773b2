"""How many patients it would take, in words and tables, for every report that has intervals."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.statistics.settling import MORE_PATIENTS, REMEDIES, TOO_MANY_PATIENTS, Need
from segrely.metrics.statistics.sizes import BOUNDED, MOST, to_halve
from segrely.metrics.summaries import halving
from segrely.metrics.summaries.audit import Mean
from segrely.metrics.summaries.describe import ALL_REGIONS, records
from segrely.report.common.rendering import Cell, Table
from segrely.report.common.view import CHANGE, RISE, ResultsView, Row, Verdicts, cell_at, rows_where
from segrely.report.common.wording import FEW_REGIONS, UNDEFINED, level_title
from segrely.schemas.conditions import CLEAN
from segrely.schemas.ladders import climbs
from segrely.schemas.results.metrics import JUDGED_SIGNALS
from segrely.schemas.results.raters import DELTA
from segrely.schemas.results.sections import (
    ALL_SITES,
    COMPARISON_SECTIONS,
    DEFAULT_MODEL,
    SIZES_FILE,
    THIS_SITE,
)
from segrely.schemas.tables import as_cell

_TOO_MANY = f"over {MOST:,}"
_HALVING, _SETTLING = "To halve a 95% interval", "To settle an unclear answer"
_REMEDIES = {
    REMEDIES[rule.TOO_FEW_PATIENTS]: "At least {fewest} patients with this figure, to begin with",
    REMEDIES[rule.MISSING_MASKS]: "The missing masks",
    REMEDIES[rule.MISSING_SITES]: "The missing sites' results",
    REMEDIES[rule.NOT_MEASURED]: "{signal}",
    REMEDIES[rule.EMPTY_MASKS]: "A look at the masks that went empty",
    REMEDIES[rule.AT_SOME_SITES]: "More patients at the sites where Dice fell",
}
_SIGNALS = {
    rule.FELL: "Scores under that corruption",
    rule.DISAGREEMENT_NOTICED: "Two or more members, and their disagreement",
}
# Of any other cause, a card's own words already say what is lacking.
_IN_A_CARD = {
    TOO_MANY_PATIENTS: f"To settle it would take {_TOO_MANY} patients.",
    REMEDIES[rule.NOT_MEASURED]: "More patients cannot stand in for what was not measured.",
    REMEDIES[rule.AT_SOME_SITES]: "It takes more patients at the sites where Dice fell.",
}
_QUESTIONS = {
    rule.FELL: "Did Dice fall",
    rule.UNCERTAINTY_NOTICED: "Did uncertainty rise",
    rule.DISAGREEMENT_NOTICED: "Did disagreement rise",
    rule.SILENT_FAILURE: "Did it fail silently",
}
_BETWEEN_SITES = "on some site's clean scans, against the other sites"
_MOST_SUBGROUPS, _OF_PATIENTS = 60, (MORE_PATIENTS, TOO_MANY_PATIENTS)
# Differences are sent with four digits.
_MIRRORED = 1e-4
_CHANGE = "dice_change"
_FIGURES = {
    "dice": "Dice, {}",
    _CHANGE: "Change in Dice under {}",
    "uncertainty_rise": "Rise in uncertainty under {}",
    "disagreement_rise": "Rise in disagreement under {}",
    DELTA: "The gap to the raters, {}",
    halving.DICE_DIFFERENCE: "Difference in Dice, {}",
}
_INTERVALS = {BOUNDED: "the bounded interval", halving.TYPICAL_SITE: "a typical site"}


class Plan(NamedTuple):
    """The sizes that one model, or the pairs of models, would take."""

    # Its name on a page that may show several models.
    model: str
    halving: Table
    settling: Table
    # All its rows of `sample_sizes.csv`.
    rows: pd.DataFrame


def to_settle(rows: Iterable[Row]) -> str:
    """The few words on what would settle the unclear ones of these answers, if they need any."""
    unclear = [row for row in rows if row["settled_by"]]
    known = [int(r["patients_to_settle"]) for r in unclear if r["settled_by"] == MORE_PATIENTS]
    if not known:
        causes = {row["settled_by"] for row in unclear}
        return _IN_A_CARD.get(causes.pop(), "") if len(causes) == 1 else ""
    if len(known) < len(unclear):
        return f"About {min(known):,} patients in all would likely settle one, but not each."
    span = " to ".join(f"{size:,}" for size in sorted({min(known), max(known)}))
    # NaN, where any has no bound.
    worst = float(np.max([row["patients_at_worst"] for row in unclear]))
    bound = f" ({worst:,.0f} at worst)" * (worst > max(known))
    which = "each" if unclear[1:] else "it"
    return f"About {span} patients in all would likely settle {which}{bound}."


def need_in(row: Row, prefix: str) -> Row:
    """The need in a row's columns that start so, as `to_settle` takes it."""
    return {name: row.get(prefix + name, math.nan) for name in Need._fields}


def plan_of(view: ResultsView, verdicts: Verdicts) -> Plan:
    """That of one model's submitted mask. The page shows the intervals of its first screen."""
    table = halving.halving_table(_intervals(view))
    rows = records(table)
    # Where the figure of all regions is withheld, the first region's stands in.
    places = [(row["figure"], row["of"]) for row in rows if row["figure"] == "dice"][:1]
    places.append((DELTA, ALL_REGIONS))
    shown = [row for row in rows if (row["figure"], row["of"]) in places]
    if changes := [row for row in rows if row["figure"] == _CHANGE]:
        falls = (verdicts.falls[row["of"]] for row in changes)
        worst = min(falls, key=lambda row: (row["answer"] != rule.YES, row["estimate"]))
        effects = (row for row in rows if row["figure"].endswith(("_change", "_rise")))
        shown += [r for r in effects if (r["of"], r["unit"]) == (worst["condition"], "patients")]
    settling = _settling_table(_asked(view, verdicts), verdicts.fewest_patients)
    return Plan(view.name, _halving_table(_HALVING, shown), settling, table)


def plan_of_pairs(tests: Sequence[Row], ranked: Sequence[str]) -> Plan:
    """That of the paired tests between models, on clean scans. The page shows the two best."""
    table = halving.pairs_table([test for test in tests if test["condition"] == CLEAN.name])
    rows, best = records(table), {halving.pair_name(a, b) for a in ranked[:2] for b in ranked[:2]}
    pair = min((row["model"] for row in rows), key=lambda name: name not in best, default="")
    rows = [row for row in rows if row["model"] == pair]
    regions = list(dict.fromkeys(row["of"] for row in rows))[:FEW_REGIONS]
    shown = [row for row in rows if row["of"] in regions]
    unclear = [
        _need_cells(f"Does Dice differ in {row['of']}?", row["patients_to_settle"], math.nan)
        for row in shown
        if row["unclear"]
    ]
    settling = _needs_table(f"{_SETTLING} on {pair}", unclear)
    return Plan("", _halving_table(f"{_HALVING} of {pair}", shown), settling, table)


def of_stability(means: Iterable[Mean]) -> str:
    """An audit's sentence on the widest of its means' intervals. Empty with too few patients."""
    if not (known := [each for each in means if each.patients >= rule.FEWEST_PATIENTS]):
        return ""
    own = max(known, key=lambda each: each.high - each.low)
    figures = np.array([[own.value], [own.sd], [own.patients]])
    size = to_halve(BOUNDED, *figures, of_sites=False)[0].item()
    return f"To halve the widest interval of all regions would take {_about(size)} patients in all."


def pooled_tests(comparisons: Mapping[str, Any]) -> list[Row]:
    """The rows for `plan_of_pairs`, from the tree of `pooled.yaml`."""
    section = COMPARISON_SECTIONS["differences"]
    return [
        cell_at({**test, **dict(zip(section.levels, place, strict=True))})
        for place, test in section.cells(comparisons)
    ]


def files_of(plans: Iterable[Plan]) -> dict[str, bytes]:
    """The content of `sample_sizes.csv` by its name, unless it would be empty."""
    if not (tables := [plan.rows for plan in plans if len(plan.rows)]):
        return {}
    table = pd.concat(tables)
    table = table.assign(**{name: table[name].map(as_cell) for name in ("model", "of")})
    return {SIZES_FILE: table.to_csv(index=False, lineterminator="\n").encode()}


def _intervals(view: ResultsView) -> Iterator[halving.Shown]:
    """Dice, ECE and the gap to the raters on clean scans, and each corruption's effects."""
    model = view.name or DEFAULT_MODEL
    for metric in ("dice", "ece"):
        for region in (ALL_REGIONS, *view.task.regions):
            yield from halving.of_score(model, metric, region, view.score(region, metric))
    for gap in _gaps(view):
        ends = {"mean_low": gap["low"], "mean_high": gap["high"]}
        yield from halving.of_difference(model, DELTA, gap["region"], cell_at({**gap, **ends}))
    for name in view.corruptions:
        place = view.primary, name, ALL_REGIONS
        yield from halving.of_difference(model, _CHANGE, name, view.look_up(CHANGE, *place, "dice"))
        for signal, metric in JUDGED_SIGNALS.items():
            rise = view.look_up(RISE, *place, metric)
            yield from halving.of_rise(model, f"{signal}_rise", name, rise)


def _gaps(view: ResultsView) -> list[Row]:
    """By region, the submitted mask's gap to the raters on clean scans."""
    whose = {"site": ALL_SITES} if view.is_pooled else {"predictor": view.primary}
    return [*records(rows_where(view.raters, **whose, condition=CLEAN.name, metric=DELTA))]


def _asked(view: ResultsView, verdicts: Verdicts) -> Iterator[tuple[str, str, Row]]:
    """Each answer of a report: its question, the question's end, and its need."""
    limits = verdicts.judgement.limits
    titles = {ladder.name: ladder.title for ladder in limits.ladders}
    if climbs(rung for ladder in limits.ladders for rung in ladder.rungs):
        own = rows_where(limits.table, site=ALL_SITES if view.is_pooled else THIS_SITE)
        for row in records(own.drop_duplicates("ladder")):
            yield "Does it break", f"under {titles[row['ladder']]}", need_in(row, "breaks_")
        for row in records(own[own["reason"] != rule.NOT_MEASURED]):
            where = f"under {titles[row['ladder']]}"
            yield f"Is {row['signal']} blind", where, need_in(row, "blind_")
    for question, words in _QUESTIONS.items():
        for name, verdict in verdicts.rows[question].items():
            yield words, _BETWEEN_SITES if name == CLEAN.name else f"under {name}", verdict
    # Where raters or subgroups lack more than patients, their own parts say what.
    for gap in _gaps(view):
        is_distinct = gap["region"] == ALL_REGIONS or view.task.regions[1:]
        if is_distinct and gap["settled_by"] in _OF_PATIENTS:
            yield "Is it as close as a rater", f"in {_region(gap['region'])}", gap
    levels = [each for each in each_question_once(view) if each["settled_by"] in _OF_PATIENTS]
    for level in levels[:_MOST_SUBGROUPS]:
        yield "Does Dice differ", f"for {level_title(level['factor'], level['level'])}", level


def each_question_once(view: ResultsView) -> list[Row]:
    """The tested levels. Two that are each other's others ask one thing, which either settles."""
    by_factor: dict[str, list[Row]] = defaultdict(list)
    for row in records(view.subgroups):
        if not math.isnan(row["p"]):
            sites = (
                f"counting only the {row.get('sites')} of {view.site_count} sites that compared it"
            )
            by_factor[row["factor"]].append(row | {"note": sites * is_of_some_sites(view, row)})

    def remaining(row: Row) -> float:
        size = row["patients_to_settle"]
        return (math.inf if math.isnan(size) else size) if row["answer"] == rule.UNCLEAR else 0

    found: list[Row] = []
    for rows in by_factor.values():
        is_pair = len(rows) == 2 and abs(rows[0]["difference"] + rows[1]["difference"]) < _MIRRORED
        found += [min(rows, key=lambda row: (remaining(row), row["p"]))] if is_pair else rows
    return found


def is_of_some_sites(view: ResultsView, level: Row) -> bool:
    """Whether some of a federation's sites did not compare that level."""
    return bool(level.get("sites", 1) < view.site_count)


def _settling_table(asked: Iterable[tuple[str, str, Row]], fewest: int) -> Table:
    """Each unclear answer, with what would settle it."""
    rows: dict[tuple[str, ...], list[Cell]] = {}
    for words, where, row in asked:
        if remedy := _REMEDIES.get(row["settled_by"]):
            # Whatever else lacks does so under many corruptions alike, so it is said once.
            name = f"{words}?" if (words, remedy) in rows else f"{words} {where}?"
            signal = _SIGNALS.get(row.get("question", ""), "The model's probabilities")
            said = remedy.format(fewest=fewest, signal=signal)
            rows[words, remedy] = [[name], [said], [UNDEFINED]]
        elif row["settled_by"]:
            sizes = row["patients_to_settle"], row["patients_at_worst"]
            rows[words, where] = _need_cells(f"{words} {where}?", *sizes, row.get("note", ""))
    return _needs_table(_SETTLING, list(rows.values()))


def _needs_table(title: str, rows: Sequence[Sequence[Cell]]) -> Table:
    return Table(title, ["", "It would likely take", "At worst"], rows)


def _need_cells(question: str, likely: float, worst: float, note: str = "") -> list[Cell]:
    at_worst = "no size is sure" if math.isnan(worst) else _about(worst)
    return [[question], [f"{_about(likely)} patients", *filter(None, [note])], [at_worst]]


def _halving_table(title: str, rows: Sequence[Row]) -> Table:
    def cells(row: Row) -> list[Cell]:
        name = _FIGURES[row["figure"]].format(_region(row["of"]))
        kind = _INTERVALS.get(row["interval"], "the usual interval" * (row["figure"] == "dice"))
        ends = dict.fromkeys(_count(row[f"to_halve_{end}"]) for end in ("low", "high"))
        needs_sites = row["i2"] > halving.MOST_I2_TO_HALVE
        return [
            [name, *filter(None, [kind])],
            [f"{row['size']:,} {row['unit']}"],
            [f"{_about(row['to_halve'])} {row['unit']}"]
            + ["these differ, so more patients at them would not do"] * needs_sites,
            [" to ".join(ends)],
        ]

    return Table(title, ["", "It has", "It would take", "Likely range"], [*map(cells, rows)])


def _region(name: str) -> str:
    return "all regions" if name == ALL_REGIONS else name


def _count(size: float) -> str:
    return f"{int(size):,}" if math.isfinite(size) else _TOO_MANY


def _about(size: float) -> str:
    return "about " * math.isfinite(size) + _count(size)
