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
from segrely.metrics.summaries.describe import ALL_REGIONS, records
from segrely.report.tables import Cell, Table
from segrely.report.view import CHANGE, RISE, Figures
from segrely.report.wording import (
    UNDEFINED,
    condition_in_words,
    counted,
    number,
    percent,
    places_apart,
    predictor_name,
)
from segrely.schemas.conditions import CLEAN, KINDS, parse_condition
from segrely.schemas.metrics import JUDGED_SIGNALS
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
# A standard error is sent with three digits.
_SENT_PRECISION = 0.005
_FALL, _HARM = rule.NOTABLE_FALL_IN_DICE, rule.HARM_IN_DICE
_RISE = f"{rule.NOTABLE_RISE_PERCENT:g}%"
_SIGNALS = dict(zip(NOTICED, ("uncertainty", "disagreement"), strict=True))
_NEEDS = {
    NOTICED[0]: "That needs the model's probabilities near its prediction.",
    NOTICED[1]: "That needs two or more members, and their disagreement near the prediction.",
}
_LACKS = {
    rule.MISSING_MASKS: "Masks are missing, and may be its worst, so it gets no favourable answer.",
    rule.MISSING_SITES: "A site is missing, and may be its worst, so it gets no favourable answer.",
}

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Finding:
    question: str
    answer: str
    summary: str
    # The corruptions under which Dice fell, which say more than a yes.
    where: str = ""


class Findings:
    """Of the rows of one `site`, which may be the federation. `view` holds the page's tables."""

    def __init__(
        self, judgement: Judgement, site: str, min_cases: int, view: Figures | None = None
    ) -> None:
        self._view = view
        self._judgement, self._is_pooled = judgement, site == ALL_SITES
        self._rows, self._paper = (
            _by_question(t, site) for t in (judgement.verdicts, judgement.paper)
        )
        self._fewest = max(min_cases, rule.FEWEST_PATIENTS)
        self._sites = set(judgement.verdicts["site"]) - {ALL_SITES}
        self._falls = self._rows[FELL]
        self._harmful = _answered(self._falls, YES)

    @property
    def silence(self) -> str:
        """The answer to whether it failed silently anywhere."""
        return _overall(self._rows[SILENT_FAILURE])

    @property
    def silent_sites(self) -> list[str]:
        """The worst first."""
        return _sites_of(self._judgement.silent_failures)

    @property
    def unjudged_sites(self) -> list[str]:
        """Those where Dice fell, and nothing shows whether it noticed. The worst first."""
        return _sites_of(self._judgement.unjudged_falls)

    def advice(self) -> dict[str, str]:
        """The step that follows if confidence is not shown to notice every fall, by its title."""
        confidence, disagreement = map(self._noticed, NOTICED)
        if confidence in (YES, None):
            return {}
        step = "Do not take high confidence as a sign of a good mask."
        return {
            "Distrust confidence": step
            + " Disagreement noticed every clear fall." * (disagreement == YES)
        }

    def _noticed(self, question: str) -> str | None:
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
            return f"No fall of {_FALL} in {whose[FELL]} Dice is established to test it."
        said = [f"{whose[FELL]} Dice clearly fell under {len(harmful)} of {total}."]
        for question in signals:
            tally = _tally([self._paper[question][name] for name in harmful])
            said.append(f"{whose[question]} {_SIGNALS[question]} {tally}.")
        return " ".join(each[0].upper() + each[1:] for each in said)

    def table(self) -> Table:
        """Every answer, with its estimate."""

        def cell(row: Row) -> Cell:
            is_lacking = row["reason"] == rule.NOT_MEASURED and row["question"] in NOTICED
            answer = NOT_MEASURED if is_lacking else ANSWERS[row["answer"]]
            reason = "" if is_lacking else row["reason"].replace("_", " ")
            effect = self._effect(row) if row["question"] != SILENT_FAILURE else ""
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
                said += [
                    f"That is established under {listed(self._harmful, 3)} for single sites, and "
                    "not for all cases together."
                ]
            else:
                said += [
                    f"The worst is {_under(worst)}, with a change of {self._effect(worst)}.",
                    (worst["harmed"] >= 0) * f"There, {_harm(worst)}.",
                ]
            said += [f"Under {len(unclear)} more, a fall is unclear."] * bool(unclear)
        elif answer == UNCLEAR:
            said = [
                self._why_unclear([falls[name] for name in unclear])
                or f"Allowing for {total}, a fall of {_FALL} is established under none, and not "
                f"ruled out under {len(unclear)}."
            ]
            if not math.isnan(worst["estimate"]):
                change = f"with a change of {self._effect(worst)}"
                said += [f"{dice} did least well under {_under(worst)}, {change}."]
                absent = [name for name, row in falls.items() if math.isnan(row["estimate"])]
                said += [f"There is no figure under {listed(absent, 3)}."] * bool(absent)
        else:
            slight = len(_answered(falls, SLIGHTLY))
            said = [
                f"{dice} fell under {slight} of {total}, by an estimated {_FALL} at most."
                if slight
                else f"On average, {_whose(worst)} Dice held to within {_FALL} under {total}."
            ]
        if answer != YES and not any(row["reason"] in _LACKS for row in falls.values()):
            said += [_harm_at_most(list(falls.values()))]
        if rare := max(row[RARE_REGIONS] for row in falls.values()):
            said += [f"It leaves out {'up to ' * self._is_pooled}{counted(rare, 'rare region')}."]
        return Finding(question, ANSWERS[answer], " ".join(filter(None, said)), self._where())

    def _where(self) -> str:
        """The kinds of the harmful corruptions, the worst first. Empty without any."""
        rows = sorted((self._falls[name] for name in self._harmful), key=_severity)
        kinds = [*dict.fromkeys(KINDS[parse_condition(r["condition"]).kind].in_words for r in rows)]
        if len(kinds) > 2:
            kinds = [kinds[0], f"{len(kinds) - 1} other kinds"]
        return f"Under {' and '.join(kinds)}" * bool(kinds)

    def _effect(self, row: Row) -> str:
        """The estimate and its interval. Empty without one."""
        is_rise = row["question"] in NOTICED
        places, unit, notable = (1, "%", rule.NOTABLE_RISE_PERCENT) if is_rise else (3, "", -_FALL)
        # A fall of 0.0096 is no fall of 0.010, and one that is established is none of 0.000.
        limits = {YES: [], SLIGHTLY: [notable, 0], NONE_SEEN: [notable]}.get(row["answer"], [])
        values = self._unrounded(row)
        places = places_apart(values if row["answer"] == NONE_SEEN else values[:1], limits, places)
        value, low, high = (number(each, places, signed=True, unit=unit) for each in values)
        return "" if value == UNDEFINED else value + f" ({low} to {high})" * (low != UNDEFINED)

    def _unrounded(self, row: Row) -> list[float]:
        """A verdict rests on figures as they are sent, and to print those would round twice.

        So the tables' stand in, unless they are others: a sent one may be coarse, or lack a region.
        """
        judged = [row[name] for name in ("estimate", "low", "high")]
        if self._view is None:
            return judged
        kind, metric, field = (
            (RISE, JUDGED_SIGNALS[_SIGNALS[row["question"]]], "percent")
            if row["question"] in NOTICED
            else (CHANGE, "dice", "mean")
        )
        cell = self._view.look_up(kind, row["predictor"], row["condition"], ALL_REGIONS, metric)
        exact = [cell[field + end] for end in ("", "_low", "_high")]
        slack = _SENT_PRECISION * (max(map(abs, judged)) + (kind == RISE))
        is_same = all(abs(a - b) <= slack for a, b in zip(exact, judged, strict=True))
        return exact if is_same else judged

    def _silence(self) -> Finding:
        rows = self._rows[SILENT_FAILURE]
        answer, silent, said = self.silence, _answered(rows, YES), []
        if names := listed([name for name in silent if name != CLEAN.name], 3):
            is_local = any(rows[name]["reason"] == AT_SOME_SITES for name in silent)
            under = "At some sites, under" if is_local else "Under"
            said += [f"{under} {names}, Dice fell and uncertainty did not rise by {_RISE}."]
        if CLEAN.name in silent:
            said += [f"Some site did worse than the rest, with under {_RISE} more uncertainty."]
        if sites := self.silent_sites:
            said += [f"It is established at {listed(sites, SITES_NAMED)}."]
        elif silent and self._is_pooled:
            said += ["That is established for all cases together, and for no single site."]
        unclear = _answered(rows, UNCLEAR)
        why = self._why_unclear([rows[name] for name in unclear])
        unnoticed = [name for name in unclear if name in self._harmful]
        # Of one site, this would repeat the sentence before it.
        unjudged = listed(self.unjudged_sites, SITES_NAMED) if len(self._sites) != 1 else ""
        if why in _LACKS.values():
            said += [why]
        elif unnoticed:
            names = listed(unnoticed, 3)
            said += [
                f"Under {names} it fell, and no rise of {_RISE} in uncertainty is established."
            ]
        elif answer == UNCLEAR and not unjudged:
            said += [
                why or f"None is established, but one is not ruled out under {_listed(unclear)}."
            ]
        elif answer == NONE_SEEN:
            said += ["Each time, either the mean Dice held or uncertainty rose."]
        if unjudged and answer != YES:
            said += [f"At {unjudged}, Dice is clearly lower, and whether it noticed is unclear."]
        return Finding("Did it fail silently?", ANSWERS[answer], " ".join(said))

    def _notice(self, question: str) -> Finding:
        rows, worst = self._rows[question], self._worst()["condition"]
        asked = "Did its confidence notice?"
        if question == NOTICED[1]:
            is_ensemble = all(kind_of(p) == ENSEMBLE for p in rows[worst]["predictor"].split("/"))
            asked = f"Did {'the ensemble' if is_ensemble else 'the model'}'s disagreement notice?"
        if all(row["reason"] == rule.NOT_MEASURED for row in rows.values()):
            unsent = "No site sent this signal near the prediction."
            return Finding(asked, NOT_MEASURED, unsent if self._is_pooled else _NEEDS[question])
        effect = self._effect(rows[worst])
        among = ", over all sites" * (rows[worst]["reason"] == AT_SOME_SITES)
        said = [effect and f"Under {worst}{among}, {_SIGNALS[question]} changed by {effect}."]
        harmful = [rows[name] for name in self._harmful]
        answers = [row["answer"] for row in harmful]
        if question == NOTICED[0] and CLEAN.name in _answered(self._rows[SILENT_FAILURE], YES):
            answers.append(NONE_SEEN)
            said.append("It missed that some site did worse than the rest.")
        if not answers:
            if why := self._why_unclear(list(rows.values())):
                return Finding(asked, ANSWERS[UNCLEAR], why)
            untested = f"No fall of {_FALL} is established that it should notice."
            return Finding(asked, NOT_TESTED, f"{untested} {said[0]}".strip())
        words = ANSWERS[answer := rule.overall_notice(answers)]
        if answer == YES and UNCLEAR in answers:
            words += f", for {answers.count(YES)} of {len(answers)}"
        if harmful:
            is_local = any(r["reason"] == AT_SOME_SITES and r["answer"] != UNCLEAR for r in harmful)
            opening = "At the sites where Dice fell, " * is_local + _SIGNALS[question]
            tally = f"{opening[0].upper()}{opening[1:]} {_tally(harmful)}."
            said.insert(0, (answer == UNCLEAR) * self._why_unclear(harmful) or tally)
        return Finding(asked, words, " ".join(filter(None, said)))

    def _worst(self) -> Row:
        """Of the harmful corruptions, if there are any."""
        return min((self._falls[name] for name in self._harmful or self._falls), key=_severity)

    def _why_unclear(self, rows: Sequence[Row]) -> str:
        """The reason that all these unclear answers share, if there is one."""
        reasons = {row["reason"] for row in rows}
        if lacks := reasons & _LACKS.keys():
            return _LACKS[min(lacks)]
        return {
            rule.TOO_FEW_PATIENTS: (
                f"Fewer than {self._fewest} patients have figures to compare: too few to tell."
            ),
            rule.EMPTY_MASKS: "Masks went empty, and an empty mask has no signal near it.",
            AT_SOME_SITES: "The sites differ, so there is no one answer.",
        }.get(reasons.pop() if len(reasons) == 1 else "", "")


def _by_question(table: pd.DataFrame, site: str) -> dict[str, dict[str, Row]]:
    """And then by condition."""
    rows = records(table[table["site"] == site])
    return {q: {r["condition"]: r for r in rows if r["question"] == q} for q in rule.QUESTIONS}


def _sites_of(falls: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(r["site"] for r in sorted(falls, key=lambda r: r["dice_change"])))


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


def _severity(row: Row) -> tuple[bool, bool, float]:
    """Least for the worst fall."""
    return row["reason"] == AT_SOME_SITES, math.isnan(row["estimate"]), row["estimate"]


def _harm(row: Row) -> str:
    return f"{row['harmed']} of {counted(row['patients'], 'patient')} lost over {_HARM} of Dice"


def _harm_at_most(rows: Sequence[Row]) -> str:
    if not (rows := [row for row in rows if row["harmed"] >= 0]):
        return ""
    most = max(rows, key=lambda row: (row["harmed"], row["harmed_high"]))
    rate = max(row["harmed_high"] for row in rows)
    bound = f"{math.ceil(1000 * rate) / 10:g}%" if rate < 0.1 else percent(rate)
    opening = "Under any one, at most " * bool(most["harmed"] and rows[1:])
    return f"{opening}{_harm(most)}; a rate of {bound} is not ruled out."


def _tally(rows: Sequence[Row]) -> str:
    answers = [row["answer"] for row in rows]
    words = {
        YES: "clearly rose",
        SLIGHTLY: "rose only slightly",
        NONE_SEEN: f"did not rise by {_RISE}",
        UNCLEAR: "is unclear",
    }
    parts = [f"{said} under {answers.count(a)}" for a, said in words.items() if a in answers]
    parts[0] += f" of {counted(len(rows), 'harmful corruption')}"
    return ", and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))
