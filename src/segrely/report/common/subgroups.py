"""For whom a model fails: the card, table and figure of a site's report and a federation's."""

import math
from collections.abc import Sequence

import pandas as pd

from segrely.core.errors import listed
from segrely.metrics.statistics import subgroups as rule
from segrely.metrics.statistics import verdicts
from segrely.metrics.summaries.describe import records
from segrely.report.common.drawing import BLUE, RED, Drawn, panels
from segrely.report.common.rendering import Cell, Finding, Table
from segrely.report.common.sizes import each_question_once, is_of_some_sites, to_settle
from segrely.report.common.view import ResultsView, Row
from segrely.report.common.wording import (
    ANSWERS,
    UNDEFINED,
    as_a_model,
    counted,
    level_title,
    number,
    p_value,
    places_apart,
)

_QUESTION = "For whom does it fail?"
_NO_CAUSE = "A difference is no proof of cause."
_NAMED, _MOST_DRAWN, _MOST_LISTED, _MOST_LETTERS = 3, 24, 60, 44
_ESTABLISHED = (verdicts.YES, verdicts.SLIGHTLY)
# By the prefix of its columns: a score's name, and the sign of a difference for the worse.
_SCORES = {"": ("Dice", rule.WORSE["dice"]), "ece_": ("ECE", rule.WORSE["ece"])}
_WHY_NOT = {
    verdicts.TOO_FEW_PATIENTS: f"under {verdicts.FEWEST_PATIENTS} patients on a side",
    rule.NO_OTHER_LEVEL: "no other level beside it",
    rule.NOT_SENT: "no site sent it",
}


def is_shown(view: ResultsView) -> bool:
    """Whether the study lists a factor, or some column divides the cohort."""
    table = view.subgroups
    return not table.empty and bool(view.study.listed_factors or table["others"].any())


def names_in(view: ResultsView) -> list[str]:
    """The users' own words, which a page must not put into the task's."""
    return [*view.subgroups["factor"], *view.subgroups["level"]] if len(view.subgroups) else []


def card(view: ResultsView) -> Finding:
    """The first screen's answer. It names a level only where its difference is established."""
    rows = records(view.subgroups)
    if not (tested := [row for row in rows if not math.isnan(row["p"])]):
        return Finding(_QUESTION, ANSWERS[verdicts.UNCLEAR], _why_untested(view, rows))
    within = " at the same site" * view.is_pooled
    named = {prefix: _to_name(tested, prefix) for prefix in _SCORES}
    if not any(named.values()):
        return _none_named(view, tested, within)
    said: list[str] = []
    told: list[Row] = []
    for prefix, own in named.items():
        # Calibration mostly follows Dice, so what Dice has named is not said again.
        new = [row for row in own if not prefix or all(row is not each for each in named[""])]
        most = 1 if prefix and named[""] else _NAMED
        if parts := [_difference(row, prefix) for row in new[:most]]:
            told += new
            opening = "" if said else f"Against the other patients{within}, "
            more = listed([_title(row) for row in new[most:]], _NAMED)
            more = more and f". It also differs for {more}"
            said.append(f"{opening}{_SCORES[prefix][0]} is {'; '.join(parts)}{more}.")
    prefix = next(prefix for prefix, own in named.items() if own)
    first = named[prefix][0]
    if first[f"{prefix}answer"] == verdicts.SLIGHTLY:
        answer = ANSWERS[verdicts.SLIGHTLY]
    else:
        how = ("Better", "Worse")[_is_worse(first, prefix)] + " calibrated" * bool(prefix)
        answer = f"{how} for {_title(first)}"
    return Finding(_QUESTION, answer, " ".join([*said, *_of_some_sites(view, told), _NO_CAUSE]))


def _of_some_sites(view: ResultsView, rows: Sequence[Row]) -> list[str]:
    """The sentence, if any, on those of these levels that not every site compared."""
    if not (partial := [row for row in rows if is_of_some_sites(view, row)]):
        return []
    counts = sorted({row["sites"] for row in partial})
    span = " to ".join(map(str, dict.fromkeys((counts[0], counts[-1]))))
    which = listed([_title(row) for row in partial], _NAMED)
    if rows[1:] and len(partial) == len(rows):
        which = "each of these subgroups"
    return [f"Only {span} of the {view.site_count} sites compared {which}."]


def _to_name(rows: Sequence[Row], prefix: str) -> list[Row]:
    """The established levels: each factor's worst before any second, and the surest harm first.

    A level that does better is named only if none does worse, which would say the same again.
    """
    for answer in _ESTABLISHED:
        found = [row for row in rows if row[f"{prefix}answer"] == answer]
        if found := [row for row in found if _is_worse(row, prefix)] or found:
            found.sort(key=lambda row: -min(abs(row[prefix + end]) for end in ("low", "high")))
            factors = [row["factor"] for row in found]
            order = sorted(range(len(found)), key=lambda at: factors[:at].count(factors[at]))
            return [found[at] for at in order]
    return []


def _is_worse(row: Row, prefix: str) -> bool:
    return bool(row[f"{prefix}difference"] * _SCORES[prefix][1] > 0)


def _difference(row: Row, prefix: str) -> str:
    sign, way = (-1, "lower") if row[f"{prefix}difference"] < 0 else (1, "higher")
    size, *ends = (sign * row[prefix + name] for name in ("difference", "low", "high"))
    places = places_apart([size, abs(min(ends))], [0, rule.NOTABLE], 2 + bool(prefix))
    interval = " to ".join(number(end, places) for end in sorted(ends))
    return f"{number(size, places)} {way} for {_title(row)} ({interval})"


def _none_named(view: ResultsView, tested: Sequence[Row], within: str) -> Finding:
    answer = verdicts.overall([row["answer"] for row in tested])
    factors = counted(len({row["factor"] for row in tested}), "factor")
    said = f"Allowing for {factors}, no subgroup clearly differs from the other patients{within}."
    said = " ".join([said, *_of_some_sites(view, tested)])
    if answer == verdicts.NONE_SEEN:
        said += f" In each that could be compared, Dice is within {rule.NOTABLE} of theirs."
    elif any(row["reason"] in (verdicts.MISSING_MASKS, verdicts.MISSING_SITES) for row in tested):
        said += " Results are missing, and may be its worst, so it gets no favourable answer."
    else:
        # Of two levels, one may have been withheld. A gain of the other is then its loss.
        worst = min(max(abs(row[end]) for row in tested for end in ("low", "high")), 1)
        size = number(worst, places_apart([worst], [rule.NOTABLE], 2))
        said += f" A difference in Dice of up to {size} is not ruled out. "
        asked = each_question_once(view)
        said += to_settle(asked)
        if any(row["note"] and row["patients_to_settle"] > 0 for row in asked):
            said += " That counts the patients of the comparing sites only."
    return Finding(_QUESTION, ANSWERS[answer], said.strip())


def _why_untested(view: ResultsView, rows: Sequence[Row]) -> str:
    reasons = {row["reason"] for row in rows}
    if verdicts.TOO_FEW_PATIENTS in reasons:
        return f"No subgroup has {verdicts.FEWEST_PATIENTS} patients and as many others to compare."
    if not view.is_pooled:
        return "All cases with a value are of one subgroup, so there is nothing to compare."
    if rule.NO_OTHER_LEVEL in reasons:
        return (
            "No site sent a subgroup beside other patients of its own. Between sites, a subgroup "
            "cannot be told from its site."
        )
    return (
        "No site sent a subgroup. They were too small, or the sites lack these columns, or should "
        "evaluate again with this version."
    )


def _title(row: Row) -> str:
    title = level_title(row["factor"], row["level"])
    return title if len(title) <= _MOST_LETTERS else f"{title[: _MOST_LETTERS - 1]}…"


def _chosen(table: pd.DataFrame, most: int) -> pd.DataFrame:
    """At most so many rows, those of the least p, in the table's order."""
    least = table[["p", "ece_p"]].min(axis=1)
    return table.loc[least.sort_values(kind="stable").index[:most]].sort_index()


def table(view: ResultsView) -> Table:
    """Each level's mean scores, and their differences from the other patients'."""
    shown = _chosen(view.subgroups, _MOST_LISTED)
    scores = [prefix for prefix in _SCORES if not prefix or shown["ece"].notna().any()]
    rows: list[list[Cell]] = []
    for row in records(shown):
        sites = [f"compared at {counted(row['sites'], 'site')}"] if row.get("sites") else []
        cells = [cell for prefix in scores for cell in _cells(row, prefix)]
        patients = [str(row["patients"] or UNDEFINED), *sites]
        rows.append([[level_title(row["factor"], row["level"])], patients, *cells])
    names = [_SCORES[prefix][0] for prefix in scores]
    header = [text for n in names for text in (n, f"{n} less the others'", f"Does {n} differ?")]
    title = f"The {as_a_model(view.primary)} by subgroup, on clean scans and over all regions"
    if len(shown) < len(view.subgroups):
        title += f": the {len(shown)} of {len(view.subgroups)} that differ most clearly"
    return Table(title, ["Subgroup", "Patients", *header], rows)


def _cells(row: Row, prefix: str) -> list[Cell]:
    mean = [number(row[prefix.rstrip("_") or "dice"], 3)]
    size, *ends = (row[prefix + name] for name in ("difference", "low", "high"))
    if math.isnan(p := row[f"{prefix}p_holm"]):
        why = _WHY_NOT.get(row[f"{prefix}reason"], "not measured")
        return [mean, [number(size, 3, signed=True)], ["Not tested", why]]
    places = places_apart([abs(size)], [rule.NOTABLE], 3)
    interval = " to ".join(number(end, places, signed=True) for end in ends)
    answer = [ANSWERS[row[f"{prefix}answer"]], f"corrected p {p_value(p)}"]
    return [mean, [number(size, places, signed=True), interval], answer]


def forest(view: ResultsView) -> Drawn | None:
    """Each tested level's differences with their intervals, filled where they are established."""
    if view.subgroups.empty or (tested := view.subgroups.dropna(subset="p")).empty:
        return None
    data = _chosen(tested, _MOST_DRAWN)
    scores = [prefix for prefix in _SCORES if data[f"{prefix}p"].notna().any()]
    titles = [f"{_SCORES[p][0]}: {('right', 'left')[_SCORES[p][1] < 0]} is worse" for p in scores]
    figure, all_axes = panels(titles, "", height=1.1 + 0.26 * len(data))
    # A gap parts one factor from the next.
    places = pd.Series(range(len(data)), data.index) + 0.5 * pd.factorize(data["factor"])[0]
    for prefix, axes in zip(scores, all_axes, strict=True):
        axes.axvline(0, color="0.5", linewidth=1)
        is_established = data[f"{prefix}answer"].isin(_ESTABLISHED)
        is_worse = is_established & (data[f"{prefix}difference"] * _SCORES[prefix][1] > 0)
        kinds = is_worse, is_established & ~is_worse, ~is_established
        for chosen, colour, face in zip(
            kinds, (RED, BLUE, BLUE), (RED, BLUE, "white"), strict=True
        ):
            own, at = data[chosen], places[chosen]
            axes.hlines(at, own[f"{prefix}low"], own[f"{prefix}high"], colour)
            axes.plot(own[f"{prefix}difference"], at, "o", color=colour, mfc=face)
        axes.set_xlabel("difference from the other patients")
        axes.locator_params(axis="x", nbins=6)
    labels = [f"{_title(row)} ({row['patients']})" for row in records(data)]
    all_axes[0].set_yticks(places, labels, parse_math=False)
    all_axes[0].set_ylim(places.max() + 0.7, -0.7)
    caption = (
        f"Each subgroup, with its number of patients, against the others"
        f"{' at the same site' * view.is_pooled}. Bars are 95% intervals. Filled points stay "
        "established after the correction for all subgroups, and the red ones are worse."
    )
    if len(data) < len(tested):
        caption += f" Of {len(tested)}, the {len(data)} that differ most clearly are drawn."
    return caption, data, figure


def methods(views: Sequence[ResultsView]) -> str:
    """The sentences for a paper's methods. Empty if no level was tested."""
    tables = [view.subgroups.dropna(subset="p") for view in views if len(view.subgroups)]
    if not (factors := list(dict.fromkeys(name for own in tables for name in own["factor"]))):
        return ""
    return (
        f"Each level of {listed(factors, 20)} was compared with the other patients on clean data"
        + (len(views[0].task.regions) > 1) * ", with a term for each region"
        + views[0].is_pooled * ", within each site and then weighted by the patients on both sides"
        + ". Intervals invert a t test in which each side has its own variance, which follows its "
        "mean as in Wilson's interval, and the error is at least Student's. Holm's correction "
        f"covered all levels, at {rule.LEVEL * rule.SHARES['dice']:.0%} for Dice and "
        f"{rule.LEVEL * rule.SHARES['ece']:.0%} for calibration, with {rule.SHARE_OF_WORSE:.0%} of "
        f"each on the worse side. For a loss of Dice in a level of under {rule.LARGE} patients, "
        "the corrected test drew on all patients' variance, with an allowance for skew."
    )
