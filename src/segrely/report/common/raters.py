"""The part of a report that sets a model against the raters, at a site and pooled alike."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from segrely.core.errors import listed
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.statistics.closeness import IN_SOME_REGIONS
from segrely.metrics.statistics.intervals import share_ends
from segrely.metrics.summaries.describe import ALL_REGIONS, records
from segrely.report.common.rendering import Cell, Finding, Table
from segrely.report.common.sizes import to_settle
from segrely.report.common.view import ResultsView, Row, rows_where
from segrely.report.common.wording import (
    UNDEFINED,
    as_a_model,
    counted,
    number,
    percent,
    places_apart,
    region_name,
    region_title,
)
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results import raters as names
from segrely.schemas.results.raters import BETWEEN, DELTA, WITH_ALL, WITH_FIRST, WITH_FURTHER
from segrely.schemas.results.sections import ALL_SITES, WITHHELD

QUESTION = "As close as a second rater?"
_GAP, _NAMED = rule.NOTABLE_FALL_IN_DICE, 3
_ANSWERS = {
    rule.YES: "No",
    rule.SLIGHTLY: "Not quite",
    rule.NONE_SEEN: "No gap seen",
    rule.UNCLEAR: "Unclear",
}
HEADINGS = {
    BETWEEN: "Dice between raters",
    WITH_ALL: "Model with the raters",
    WITH_FIRST: "With the first",
    WITH_FURTHER: "With the others",
}
_REASONS = {
    rule.MISSING_MASKS: "Masks are missing, so it gets no favourable answer.",
    rule.MISSING_SITES: "A site is missing, so it gets no favourable answer.",
    rule.AT_SOME_SITES: "The sites differ, so there is no one answer.",
    rule.NOT_MEASURED: "No rater marked anything, and neither did the model.",
    IN_SOME_REGIONS: "The regions differ, so there is no one answer.",
    WITHHELD: "The figure could single out patients, so it is neither sent nor judged.",
}
_SMALL_GAP = f"A gap of {_GAP} is ruled out, but a smaller one is not."
_FRAIL = f"That lies below 0, but one more patient with a gap of {rule.HARM_IN_DICE} would undo it."
# Below the first, agreement is a low bar. Above the second, two masks were hardly drawn apart.
_POOR_DICE, _SUSPECT_DICE = 0.5, 0.99


class RatersPart:
    """One model's figures against the raters, in words and tables. Nothing is decided here."""

    def __init__(self, view: ResultsView, copies: int = 0) -> None:
        """`copies` counts the masks that were left out as such."""
        self._view, self._copies, table = view, copies, view.raters
        self._own = table if view.is_pooled else rows_where(table, predictor=view.primary)
        rows = records(rows_where(self._own, condition=CLEAN.name))
        self._rows = {(r.get("site", ALL_SITES), r["region"], r["metric"]): r for r in rows}
        self._sites = [s for s in dict.fromkeys(key[0] for key in self._rows) if s != ALL_SITES]
        self.has_sites = len(self._sites) > 1

    def __bool__(self) -> bool:
        return bool(self._rows or self._copies)

    @property
    def finding(self) -> Finding:
        """The answer for the first screen."""
        if not self._rows:
            return Finding(QUESTION, "Not measured", "Each further mask is a copy of the first.")
        gap, answer = self._row(DELTA), _answer(self._row(DELTA))
        regions = [r for r in self._view.task.regions if self._view.task.regions[1:]]
        failing = [r for r in regions if self._row(DELTA, r)["further"] == rule.YES]
        said = [self._figures()]
        if failing and gap["further"] != rule.YES:
            answer = f"No, for {len(failing)} of {len(regions)} regions"
        elif gap["further"] == rule.UNCLEAR:
            said.append(self._why_unclear(gap))
        elif gap["further"] == rule.NONE_SEEN and not gap["as_close"]:
            said.append(_FRAIL if gap["high"] < 0 else _SMALL_GAP)
        if failing:
            said.append(f"It is further from them in {self._listed(failing)}.")
        if sites := [s for s in self._sites if self._is_named(s)]:
            said.append(f"It is further from them at {listed(sites, _NAMED)}.")
        if gap["further"] == rule.NONE_SEEN:
            said += [self._unjudged(regions), self._outliers()]
        said += self._doubts()
        if self._copies:
            said.append(f"{counted(self._copies, 'mask')} left out as copied.")
        return Finding(QUESTION, answer, " ".join(filter(None, said)))

    @property
    def notices(self) -> list[str]:
        """What makes the comparison less than it seems."""
        said = self._doubts()
        if self._copies:
            said.append(
                f"Left out as a copy of another rater's: {counted(self._copies, 'mask')}. The "
                "column rater_copies of cases.csv tells where."
            )
        if withheld := [s for s in self._sites if math.isnan(self._row(DELTA, site=s)["n"])]:
            said.append(
                f"These figures lack {listed(withheld)}, where they could single out patients."
            )
        return said

    @property
    def rare_failures(self) -> str:
        """What the mean gap and its usual interval can hide."""
        low, high = (self._row(DELTA)[f"bounded_{end}"] for end in ("low", "high"))
        if math.isnan(low):
            return self._outliers()
        return (
            f"{self._outliers()} Allowing for failures too rare to have shown, the mean gap lies "
            f"between {number(low, 2, signed=True)} and {number(high, 2, signed=True)}."
        )

    def _outliers(self) -> str:
        gap = self._row(DELTA)
        if not (gap["harmed"] >= 0 and gap["patients"] > 0):
            return ""
        _, most = share_ends(np.array(gap["harmed"]), np.array(gap["patients"]))
        among = f"{gap['harmed']} of {counted(gap['patients'], 'patient')}"
        return (
            f"The gap is over {rule.HARM_IN_DICE} in {among}; a rate of {percent(float(most))} is "
            "not ruled out."
        )

    @property
    def tables(self) -> list[Table]:
        """By region, and then by site or else by rater and by corruption."""
        regions = self._view.task.regions
        places = {"All regions": (ALL_REGIONS, ALL_SITES)}
        for region in regions if regions[1:] else ():
            places[region_title(region, self._view.task)] = region, ALL_SITES
        title = f"The {as_a_model(self._view.primary)} and the raters, on clean scans"
        found = [self._table(title, "Region", places)]
        if self._view.is_pooled:
            by_site = {site: (ALL_REGIONS, site) for site in self._sites}
            return [*found, self._table("The same by site, over all regions", "Site", by_site)]
        return [*found, self._each_rater()]

    @property
    def under_corruptions(self) -> Table:
        """A site's gap under each corruption. The raters drew on the clean scans."""
        rows = records(rows_where(self._own, region=ALL_REGIONS))
        cells = {(row["condition"], row["metric"]): row for row in rows}
        lines = [
            [[name], _cell(cells[name, WITH_ALL]), _cell(cells[name, DELTA])]
            for name in self._view.corruptions
            if (name, DELTA) in cells
        ]
        return Table(
            "The gap by condition, over all regions",
            ["Condition", HEADINGS[WITH_ALL], "Gap ↓"],
            lines,
        )

    def _row(self, metric: str, region: str = ALL_REGIONS, site: str = ALL_SITES) -> Row:
        return self._rows.get((site, region, metric)) or defaultdict(lambda: math.nan)

    def _figures(self) -> str:
        gap, between = self._row(DELTA), self._row(BETWEEN)
        if math.isnan(gap["mean"]):
            return ""
        value, *ends = _cell(gap)
        who = counted(gap["patients"], "patient") + self._repeats()
        found = value + "".join(f" ({each})" for each in ends)
        # Some sites may have sent the gap alone.
        if between["n"] != gap["n"]:
            return (
                f"In {who}, the raters' Dice with each other less the model's with them is {found}."
            )
        return (
            f"In {who}, the raters' Dice with each other is {number(between['mean'], 3)}, and the "
            f"model's with them {number(self._row(WITH_ALL)['mean'], 3)}: a gap of {found}."
        )

    def _repeats(self) -> str:
        """Where patients have several scans, the mean is not that of the patients."""
        gap, regions = self._row(DELTA), self._view.task.regions
        if not regions[1:]:
            return f", as the mean of their {gap['n']} scans" if gap["n"] > gap["patients"] else ""
        own = (self._row(DELTA, region) for region in regions)
        has_repeats = any(row["n"] > row["patients"] for row in own)
        has_repeats |= gap["n"] > gap["patients"] * len(regions)
        return ", as the mean of all their scans" if has_repeats else ""

    def _why_unclear(self, gap: Row) -> str:
        if gap["reason"] == rule.TOO_FEW_PATIENTS:
            fewest = max(self._view.study.min_cases, rule.FEWEST_PATIENTS)
            if self._view.is_pooled:
                return f"No site could send figures of {fewest} patients with a second rater."
            return f"An answer needs {fewest} patients with a second rater."
        if gap["low"] > 0:
            usual = "That interval excludes 0, but only until it is corrected for several tests."
        else:
            usual = f"A gap of {_GAP} is neither established nor ruled out."
        return _REASONS.get(gap["reason"]) or f"{usual} {to_settle([gap])}".strip()

    def _unjudged(self, regions: Sequence[str]) -> str:
        """A site's own figures may show what its submission cannot."""
        doubtful = [r for r in regions if self._row(DELTA, r)["low"] > 0]
        return f"It may be further in {self._listed(doubtful)}." * bool(doubtful)

    def _doubts(self) -> list[str]:
        said = []
        if self._row(BETWEEN)["mean"] < _POOR_DICE:
            said.append("These raters agree poorly, so matching them says little.")
        pairs = BETWEEN, WITH_FURTHER, *names.WITH_RATER.values(), *names.OF_PAIR.values()
        if any(self._row(name)["mean"] > _SUSPECT_DICE for name in pairs):
            said.append(
                f"Some masks agree to over {_SUSPECT_DICE}, so one may be an edit of the other."
            )
        return said

    def _is_named(self, site: str) -> bool:
        """Only a site whose gap survives the correction for all sites."""
        regions = ALL_REGIONS, *self._view.task.regions
        return any(self._row(DELTA, r, site)["among_sites"] == rule.YES for r in regions)

    def _listed(self, regions: Sequence[str]) -> str:
        return listed([region_name(region, self._view.task) for region in regions], _NAMED)

    def _table(self, title: str, heading: str, places: dict[str, tuple[str, str]]) -> Table:
        rows = []
        for name, place in places.items():
            if "metric" not in (gap := self._row(DELTA, *place)):
                continue
            cells = [_cell(self._row(metric, *place), gap["patients"]) for metric in HEADINGS]
            count = str(gap["patients"]) if gap["patients"] > 0 else UNDEFINED
            rows.append([[name], [count], *cells, _cell(gap), [_answer(gap)]])
        return Table(title, [heading, "Patients", *HEADINGS.values(), "Gap ↓", "As close?"], rows)

    def _each_rater(self) -> Table:
        """Empty for two raters, of whom the first table says all."""
        raters = [n for n, name in names.WITH_RATER.items() if self._row(name)["n"] > 0]
        patients = self._row(DELTA)["patients"]

        def pair(first: int, second: int) -> Cell:
            name = names.OF_PAIR.get((min(first, second), max(first, second)))
            return _cell(self._row(name), patients) if name else [""]

        rows = [
            [
                [f"Rater {a}"],
                _cell(self._row(names.WITH_RATER[a]), patients),
                *(pair(a, b) for b in raters),
            ]
            for a in raters
        ]
        header = ["Dice", "Model", *(f"Rater {each}" for each in raters)]
        return Table("Each with each, over all regions", header, rows if raters[2:] else [])


def methods(views: Sequence[ResultsView]) -> str:
    """The sentences for a paper's methods. Empty without a second rater."""
    return any(len(view.raters) for view in views) * (
        "Where a case had two or more raters, the model's mean Dice with them was subtracted from "
        "their mean Dice with each other, as in FDA's seg-agreement. Two empty masks had a Dice of "
        "1, and a region that nobody marked was left out. The model counted as no further from the "
        "raters than they were from each other only if Student's 95% interval over patients lay "
        f"wholly below zero, and stayed so with one more patient with a gap of {rule.HARM_IN_DICE}."
    )


def copies_in(cases: pd.DataFrame) -> int:
    """How many of a cohort's masks repeat another rater's."""
    return int(cases.drop_duplicates("case")[names.COPIES].sum()) if names.COPIES in cases else 0


def _answer(gap: Row) -> str:
    if (gap["further"], gap["reason"]) == (rule.YES, rule.AT_SOME_SITES):
        return "Not at every site"
    return "Yes" if gap["as_close"] is True else _ANSWERS.get(gap["further"], UNDEFINED)


def _cell(row: Row, patients: float = math.nan) -> Cell:
    """A mean and its interval. One that rests on fewer than `patients` says so."""
    is_gap, values = row["metric"] == DELTA, [row[name] for name in ("mean", "low", "high")]
    known = [value for value in values if not math.isnan(value)]
    places = places_apart(known, [0, _GAP] if is_gap else [], 3)
    mean, low, high = (number(value, places, signed=is_gap) for value in values)
    lines = [mean, *[f"{low} to {high}"] * (len(known) == len(values))]
    return lines + [f"of {counted(row['patients'], 'patient')}"] * (0 < row["patients"] < patients)
