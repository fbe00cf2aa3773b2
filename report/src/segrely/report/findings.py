"""The verdicts in words, the same for a site and for a federation. Nothing is decided here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from segrely.core.errors import listed
from segrely.metrics.pooling.judging import Judgement
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.statistics.verdicts import (
    AT_SOME_SITES,
    FELL,
    IN_PART,
    NONE_SEEN,
    NOTICED,
    SILENT_FAILURE,
    SLIGHTLY,
    UNCLEAR,
    YES,
)
from segrely.metrics.summaries.describe import records
from segrely.report.tables import Cell, Table
from segrely.report.wording import (
    UNDEFINED,
    condition_in_words,
    counted,
    number,
    percent,
    predictor_name,
)
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictors import ENSEMBLE, kind_of
from segrely.schemas.results import ALL_SITES
from segrely.schemas.sections import RARE_REGIONS

NOT_MEASURED, NOT_TESTED = "Not measured", "Not tested"
ANSWERS = {
    YES: "Yes",
    IN_PART: "In part",
    SLIGHTLY: "Only slightly",
    NONE_SEEN: "None seen",
    UNCLEAR: "Unclear",
}
SITES_NAMED = 3
_FALL, _HARM = rule.NOTABLE_FALL_IN_DICE, rule.HARM_IN_DICE
_RISE = f"{rule.NOTABLE_RISE_PERCENT:g}%"
_SIGNALS = dict(zip(NOTICED, ("uncertainty", "disagreement"), strict=True))
_NEEDS = {
    NOTICED[0]: "That needs the model's probabilities near its prediction.",
    NOTICED[1]: "That needs two or more members, and their disagreement near the prediction.",
}
_MISSING = "Masks are missing, and may be the model's worst, so it gets no favourable answer."

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Finding:
    question: str
    answer: str
    summary: str


class Findings:
    """Of the rows of one `site`, which may be the federation."""

    def __init__(self, judgement: Judgement, site: str, min_cases: int) -> None:
        self._judgement, self._is_pooled = judgement, site == ALL_SITES
        self._rows, self._paper = (
            _by_question(t, site) for t in (judgement.verdicts, judgement.paper)
        )
        self._fewest = max(min_cases, rule.FEWEST_PATIENTS)
        self._falls = self._rows[FELL]
        self._harmful = _answered(self._falls, YES)

    @property
    def silent_sites(self) -> list[str]:
        """The worst first."""
        rows = sorted(self._judgement.silent_failures, key=lambda row: row["dice_change"])
        return list(dict.fromkeys(row["site"] for row in rows))

    def noticed(self, question: str) -> str | None:
        """Whether a signal noticed every harmful corruption. None without any, or without it."""
        rows = [self._rows[question][name] for name in self._harmful]
        if all(row["reason"] == rule.NOT_MEASURED for row in rows):
            return None
        answers = [row["answer"] for row in rows]
        return YES if set(answers) == {YES} else rule.overall([a for a in answers if a != YES])

    def breaking(self) -> list[Finding]:
        """Whether it fell, and whether silently."""
        return [self._fall(), *([self._silence()] if self._rows[SILENT_FAILURE] else [])]

    def knowing(self) -> list[Finding]:
        """Whether each signal noticed. Empty without corruptions."""
        return [self._notice(question) for question in NOTICED if self._falls]

    def papers(self) -> str:
        """The paper's question, with its own predictors and signals. Empty if it has none."""
        falls = self._paper[FELL]
        signals = [q for q in NOTICED if any(r["patients"] > 0 for r in self._paper[q].values())]
        if not signals:
            return ""
        whose = {q: _whose(next(iter(self._paper[q].values()))) for q in (FELL, *signals)}
        total = counted(len(falls), "corruption")
        if not (harmful := _answered(falls, YES)):
            return f"No fall in {whose[FELL]} Dice is established, so it has not been tested."
        parts = [
            f"{whose[q]} {_SIGNALS[q]} {_tally([self._paper[q][name] for name in harmful])}"
            for q in signals
        ]
        opening = f"{whose[FELL].capitalize()} Dice clearly fell under {len(harmful)} of {total}."
        return f"{opening} Of these, {'; '.join(parts)}."

    def table(self) -> Table:
        """Every answer, with its estimate."""

        def cell(row: Row) -> Cell:
            is_lacking = row["reason"] == rule.NOT_MEASURED and row["question"] in NOTICED
            answer = NOT_MEASURED if is_lacking else ANSWERS[row["answer"]]
            reason = "" if is_lacking else row["reason"].replace("_", " ")
            effect = _effect(row) if row["question"] != SILENT_FAILURE else ""
            return [answer, *filter(None, (effect, reason))]

        def harmed(row: Row) -> Cell:
            if math.isnan(row["harmed"]):
                return [UNDEFINED]
            span = f"{percent(row['harmed_low'])} to {percent(row['harmed_high'])}"
            return [f"{row['harmed']} of {row['patients']}", span]

        rows = [
            [
                [name],
                cell(fall),
                harmed(fall),
                *(cell(self._rows[q][name]) for q in rule.QUESTIONS[1:]),
            ]
            for name, fall in self._falls.items()
        ]
        header = ["Condition", "Dice fell", f"Patients who lost over {_HARM}"]
        header += ["Uncertainty noticed", "Disagreement noticed", "Silent failure"]
        return Table(
            "The answers by corruption, for the submitted mask over all regions", header, rows
        )

    def _fall(self) -> Finding:
        question, falls = "Did accuracy fall?", self._falls
        if not falls:
            summary = "This study has clean scans only. The preset 'standard' adds corruptions."
            return Finding(question, NOT_MEASURED, summary)
        answer, total = _overall(falls), counted(len(falls), "corruption")
        worst, unclear = self._worst(), _answered(falls, UNCLEAR)
        dice = f"{_whose(worst).capitalize()} Dice"
        if answer == YES:
            said = [f"{dice} clearly fell under {len(self._harmful)} of {total}."]
            if worst["reason"] == AT_SOME_SITES:
                said += ["That is established for single sites, and not for all cases together."]
            else:
                said += [
                    f"The worst is {_under(worst)}: {_effect(worst)}.",
                    _harm(worst, "There, "),
                ]
            said += [f"Under {len(unclear)} more it cannot be told."] * bool(unclear)
        elif answer == UNCLEAR:
            said = [
                self._why_unclear([falls[name] for name in unclear])
                or f"Allowing for {total}, no fall is established. Under {len(unclear)}, one of "
                f"{_FALL} is not ruled out."
            ]
            if not math.isnan(worst["estimate"]):
                said += [f"{dice} did least well under {_under(worst)}: {_effect(worst)}."]
        else:
            slight = len(_answered(falls, SLIGHTLY))
            said = [
                f"{dice} fell under {slight} of {total}, each time by less than {_FALL}."
                if slight
                else f"On average, {_whose(worst)} Dice held to within {_FALL} under {total}."
            ]
        if answer != YES:
            most = max(falls.values(), key=lambda row: (row["harmed_high"] > 0, row["harmed_high"]))
            said += [_harm(most, "Under any one, at most " if most["harmed"] else "", rate=True)]
        if rare := max(row[RARE_REGIONS] for row in falls.values()):
            said += [f"It leaves out {'up to ' * self._is_pooled}{counted(rare, 'rare region')}."]
        return Finding(question, ANSWERS[answer], " ".join(filter(None, said)))

    def _silence(self) -> Finding:
        rows = self._rows[SILENT_FAILURE]
        answer, silent, said = _overall(rows), _answered(rows, YES), []
        if corruptions := [name for name in silent if name != CLEAN.name]:
            said += [
                f"Under {listed(corruptions, 3)}, Dice fell and uncertainty rose by under {_RISE}."
            ]
        if CLEAN.name in silent:
            said += ["Some site's own scans did worse than the rest, with no more uncertainty."]
        if sites := self.silent_sites:
            said += [f"It is established at {listed(sites, SITES_NAMED)}."]
        elif silent and self._is_pooled:
            said += ["That is established for all cases together, and for no single site."]
        unclear = _answered(rows, UNCLEAR)
        if unnoticed := [name for name in unclear if name in self._harmful]:
            said += [
                f"Under {listed(unnoticed, 3)} it fell, and nothing shows that the model noticed."
                if rows[unnoticed[0]]["reason"] != rule.MISSING_MASKS
                else _MISSING
            ]
        elif answer == UNCLEAR:
            said += [
                self._why_unclear([rows[name] for name in unclear])
                or f"None is established, but one is not ruled out under {_listed(unclear)}."
            ]
        elif answer == NONE_SEEN:
            said += ["Each time, either the mean Dice held or uncertainty rose."]
        return Finding("Did it fail silently?", ANSWERS[answer], " ".join(said))

    def _notice(self, question: str) -> Finding:
        rows, worst = self._rows[question], self._worst()["condition"]
        asked = "Did its confidence notice?"
        if question == NOTICED[1]:
            is_ensemble = all(kind_of(p) == ENSEMBLE for p in rows[worst]["predictor"].split("/"))
            asked = f"Did {'the ensemble' if is_ensemble else 'the model'}'s disagreement notice?"
        if all(row["reason"] == rule.NOT_MEASURED for row in rows.values()):
            return Finding(asked, NOT_MEASURED, _NEEDS[question])
        effect = _effect(rows[worst])
        moved = effect and f" Under {worst}: {effect}."
        if not self._harmful:
            if why := self._why_unclear(list(rows.values())):
                return Finding(asked, ANSWERS[UNCLEAR], why)
            return Finding(
                asked, NOT_TESTED, f"No fall is established that it should notice.{moved}"
            )
        harmful = [rows[name] for name in self._harmful]
        answer = rule.overall_notice(answers := [row["answer"] for row in harmful])
        words = ANSWERS[answer]
        if answer == YES and UNCLEAR in answers:
            words += f", for {answers.count(YES)} of {len(answers)}"
        why = self._why_unclear(harmful) if answer == UNCLEAR else ""
        total = counted(len(harmful), "harmful corruption")
        tally = f"Of {total}, {_SIGNALS[question]} {_tally(harmful)}."
        return Finding(asked, words, (why or tally) + moved)

    def _worst(self) -> Row:
        """Of the harmful corruptions, if there are any."""
        rows = [self._falls[name] for name in self._harmful or self._falls]
        return min(
            rows,
            key=lambda r: (r["reason"] == AT_SOME_SITES, math.isnan(r["estimate"]), r["estimate"]),
        )

    def _why_unclear(self, rows: Sequence[Row]) -> str:
        """The reason that all these unclear answers share, if there is one."""
        reasons = {row["reason"] for row in rows}
        if rule.MISSING_MASKS in reasons:
            return _MISSING if not self._is_pooled else _MISSING.replace("Masks", "Masks or sites")
        return {
            rule.TOO_FEW_PATIENTS: f"An answer needs the figures of {self._fewest} patients.",
            AT_SOME_SITES: "Single sites disagree with all cases together.",
        }.get(reasons.pop() if len(reasons) == 1 else "", "")


def _by_question(table: pd.DataFrame, site: str) -> dict[str, dict[str, Row]]:
    """And then by condition."""
    rows = records(table[table["site"] == site])
    return {q: {r["condition"]: r for r in rows if r["question"] == q} for q in rule.QUESTIONS}


def _answered(rows: Mapping[str, Row], answer: str) -> list[str]:
    return [condition for condition, row in rows.items() if row["answer"] == answer]


def _overall(rows: Mapping[str, Row]) -> str:
    return rule.overall([row["answer"] for row in rows.values()])


def _whose(row: Row) -> str:
    return "the model's" if "/" in row["predictor"] else f"the {predictor_name(row['predictor'])}'s"


def _under(row: Row) -> str:
    return condition_in_words(row["condition"])


def _listed(conditions: Sequence[str]) -> str:
    return listed([name.replace(CLEAN.name, "some site's own scans") for name in conditions], 3)


def _effect(row: Row) -> str:
    """The estimate and its interval. Empty without one."""
    places, unit = (0, "%") if row["question"] in NOTICED else (3, "")
    places += bool(unit) and abs(row["estimate"]) < 20
    value, low, high = (
        number(row[name], places, signed=True, unit=unit) for name in ("estimate", "low", "high")
    )
    return "" if value == UNDEFINED else value + f" ({low} to {high})" * (low != UNDEFINED)


def _harm(row: Row, opening: str, *, rate: bool = False) -> str:
    if math.isnan(row["harmed"]):
        return ""
    said = f"{opening}{row['harmed']} of {counted(row['patients'], 'patient')} lost over {_HARM}"
    bound = f"{math.ceil(1000 * row['harmed_high']) / 10:g}%" if row["harmed_high"] < 0.1 else ""
    return (
        said + f"; a rate of {bound or percent(row['harmed_high'])} is not ruled out" * rate + "."
    )


def _tally(rows: Sequence[Row]) -> str:
    answers = [row["answer"] for row in rows]
    words = {
        YES: "clearly noticed",
        SLIGHTLY: "rose only slightly under",
        NONE_SEEN: f"did not rise by {_RISE} under",
        UNCLEAR: "is unclear under",
    }
    parts = [f"{said} {answers.count(each)}" for each, said in words.items() if each in answers]
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))
