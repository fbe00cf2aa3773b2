"""How many patients it would take, in words and tables, for every report that has intervals."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pandas as pd

from segrely.metrics.pooling import halving
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.statistics.settling import MORE_PATIENTS, REMEDIES, TOO_MANY_PATIENTS
from segrely.metrics.statistics.sizes import BOUNDED, CHANCE, MOST
from segrely.metrics.summaries.describe import ALL_REGIONS, records
from segrely.report.common.rendering import Cell, Table
from segrely.report.common.view import Row, Verdicts, rows_where
from segrely.report.common.wording import FEW_REGIONS, UNDEFINED, percent
from segrely.schemas.conditions import CLEAN

STATED_CHANCE = percent(CHANCE)
_TOO_MANY = f"over {MOST:,}"
_HALVING = "To halve a 95% interval"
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
_FIGURES = {
    "dice": "Dice, {}",
    halving.DICE_CHANGE: "Change in Dice under {}",
    "uncertainty_rise": "Rise in uncertainty under {}",
    "disagreement_rise": "Rise in disagreement under {}",
    halving.DICE_DIFFERENCE: "Difference in Dice, {}",
}
_INTERVALS = {BOUNDED: "the bounded interval", halving.TYPICAL_SITE: "a typical site"}


class Planned(NamedTuple):
    """What a page shows of the sizes that one model, or a pair, would take."""

    model: str
    halving: Table
    settling: Table


def to_settle(rows: Iterable[Row]) -> str:
    """The few words on what would settle the unclear ones of these answers, if they need any."""
    unclear = [row for row in rows if row["settled_by"]]
    known = [int(r["patients_to_settle"]) for r in unclear if r["settled_by"] == MORE_PATIENTS]
    if not known:
        causes = {row["settled_by"] for row in unclear}
        return _IN_A_CARD.get(causes.pop(), "") if len(causes) == 1 else ""
    if len(known) < len(unclear):
        return f"About {min(known):,} patients would likely settle one, but not all."
    span = " to ".join(f"{size:,}" for size in sorted({min(known), max(known)}))
    return f"About {span} patients would likely settle {'each' if unclear[1:] else 'it'}."


def tables_of(verdicts: Verdicts, model: str = "") -> Planned:
    """The tables of one model, which has a name where a page may show several."""
    return Planned(model, _of_first_screen(verdicts), _settling_table(verdicts))


def tables_of_pairs(table: pd.DataFrame, ranked: Sequence[str]) -> Planned:
    """The table of the difference between the two best models, in the first few regions."""
    rows, best = records(table), {halving.pair_name(a, b) for a in ranked[:2] for b in ranked[:2]}
    pair = min((row["model"] for row in rows), key=lambda name: name not in best, default="")
    rows = [row for row in rows if row["model"] == pair]
    regions = list(dict.fromkeys(row["of"] for row in rows))[:FEW_REGIONS]
    shown = [row for row in rows if row["of"] in regions]
    return Planned("", _halving_table(f"{_HALVING} of {pair}", shown), Table("", (), ()))


def _settling_table(verdicts: Verdicts) -> Table:
    """Each unclear answer, with what would settle it."""
    asked = [
        (f"{words} {'at some site' if name == CLEAN.name else f'under {name}'}?", row)
        for question, words in _QUESTIONS.items()
        for name, row in verdicts.rows[question].items()
    ]
    rows: dict[tuple[str, ...], list[Cell]] = {}
    for question, row in asked:
        if remedy := _REMEDIES.get(row["settled_by"]):
            # Whatever else lacks does so under many corruptions alike, so it is said once.
            key = row["question"], remedy
            name = f"{_QUESTIONS[row['question']]}?" if key in rows else question
            signal = _SIGNALS.get(row["question"], "The model's probabilities")
            remedy = remedy.format(fewest=verdicts.fewest_patients, signal=signal)
            rows[key] = [[name], [remedy], [UNDEFINED]]
        elif row["settled_by"]:
            worst = row["patients_at_worst"]
            is_open = row["question"] == rule.SILENT_FAILURE
            rows[question,] = [
                [question],
                [f"{_about(row['patients_to_settle'])} patients"],
                ["no limit" if is_open else _about(worst)],
            ]
    header = ["", "It would likely take", "At worst"]
    return Table("To settle an unclear answer", header, list(rows.values()))


def _of_first_screen(verdicts: Verdicts) -> Table:
    """The intervals of a report's first screen, with the size that would halve each."""
    table = verdicts.judgement.halving
    dice = rows_where(table, figure="dice")
    # Where the figure of all regions is withheld, the first region's stands in.
    shown = [rows_where(dice, of=region) for region in dice["of"][:1]]
    if changes := [row for row in verdicts.falls.values() if not math.isnan(row["estimate"])]:
        harmful = [row for row in changes if row["answer"] == rule.YES]
        worst = min(harmful or changes, key=lambda row: row["estimate"])
        effects = table[table["figure"].str.endswith(("_change", "_rise"))]
        shown.append(rows_where(effects, of=worst["condition"]))
    return _halving_table(_HALVING, [r for part in shown for r in records(part)])


def _halving_table(title: str, rows: Sequence[Row]) -> Table:
    def cells(row: Row) -> list[Cell]:
        name = _FIGURES[row["figure"]].format(
            "all regions" if row["of"] == ALL_REGIONS else row["of"]
        )
        kind = _INTERVALS.get(row["interval"], "the usual interval" * (row["figure"] == "dice"))
        ends = dict.fromkeys(_count(row[f"to_halve_{end}"]) for end in ("low", "high"))
        return [
            [name, *filter(None, [kind])],
            [f"{row['size']:,} {row['unit']}"],
            [f"{_about(row['to_halve'])} {row['unit']}"],
            [" to ".join(ends)],
        ]

    return Table(title, ["", "It has", "It would take", "Likely range"], [*map(cells, rows)])


def _count(size: float) -> str:
    return _TOO_MANY if math.isnan(size) else f"{int(size):,}"


def _about(size: float) -> str:
    return "about " * (not math.isnan(size)) + _count(size)
