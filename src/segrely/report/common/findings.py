"""A report's opening cards in words, for a site and a federation alike. Nothing is decided here."""

import math
from collections.abc import Iterable, Mapping, Sequence

from segrely.core.errors import listed
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.summaries.describe import ALL_REGIONS
from segrely.report.common.limits import blind_cards, breaking_cards
from segrely.report.common.rendering import Finding
from segrely.report.common.sizes import to_settle
from segrely.report.common.tables import judged_effect
from segrely.report.common.view import SIGNALS, ResultsView, Row, Verdicts, answered
from segrely.report.common.wording import (
    ANSWERS,
    as_a_model,
    capitalised,
    condition_in_words,
    counted,
    interval,
    number,
    percent,
)
from segrely.schemas.conditions import CLEAN, CORRUPTION_KINDS, parse_condition
from segrely.schemas.predictors import ENSEMBLE, kind_of
from segrely.schemas.results.sections import ALL_SITES, RARE_REGIONS

NOT_MEASURED, NOT_TESTED = "Not measured", "Not tested"
SITES_NAMED = 3
_FALL, _HARM = rule.NOTABLE_FALL_IN_DICE, rule.HARM_IN_DICE
_RISE = f"{rule.NOTABLE_RISE_PERCENT:g}%"
_NEEDS = {
    rule.NOTICED[0]: "That needs the model's probabilities near its prediction.",
    rule.NOTICED[1]: "That needs two or more members, and their disagreement near the prediction.",
}
_LACKS = {
    rule.MISSING_MASKS: "Masks are missing, and may be its worst, so it gets no favourable answer.",
    rule.MISSING_SITES: "A site is missing, and may be its worst, so it gets no favourable answer.",
}


def accuracy(view: ResultsView, question: str, sentences: Sequence[str]) -> Finding:
    """The card of Dice over all regions on clean scans, which ends in `sentences`."""
    cell = view.score(ALL_REGIONS, "dice")
    if math.isnan(cell["mean"]):
        return Finding(question, "Not known", " ".join(sentences))
    meaning = (
        f"That is the {as_a_model(view.primary)}'s overlap with the reference on clean scans, "
        "over all regions, where 1 is perfect."
    )
    if usual := interval(cell, "usual", 2):
        # A pooled bounded interval is approximated from moments, so it differs from a site's.
        meaning += (
            f" The usual 95% interval is {usual}. Allowing for failures too rare to have shown, "
            f"it is {'about ' * view.is_pooled}{interval(cell, 'mean', 2)}."
        )
    return Finding(question, f"Dice {number(cell['mean'], 2)}", " ".join([meaning, *sentences]))


def breaking(verdicts: Verdicts) -> list[Finding]:
    """The cards of whether and where accuracy fell, and whether silently."""
    silence = [_silence(verdicts)] if verdicts.rows[rule.SILENT_FAILURE] else []
    return [*breaking_cards(verdicts, _fall(verdicts)), *silence]


def knowing(verdicts: Verdicts) -> list[Finding]:
    """The cards of whether each signal noticed a fall. Empty without corruptions."""
    noticed = [_notice(verdicts, question) for question in rule.NOTICED if verdicts.falls]
    return [*blind_cards(verdicts), *noticed]


def to_do(steps: Mapping[str, str]) -> Finding:
    """The card of the next steps, given by their titles with the most pressing first."""
    return Finding("What should I do next?", next(iter(steps)), steps=list(steps.values()))


def advice(verdicts: Verdicts) -> dict[str, str]:
    """The step that follows if confidence is not shown to notice every fall, by its title."""
    confidence, disagreement = (
        [verdicts.rows[q][name] for name in verdicts.harmful] for q in rule.NOTICED
    )
    if _is_unmeasured(confidence) or all(row["answer"] == rule.YES for row in confidence):
        return {}
    step = "Do not take high confidence as a sign of a good mask."
    if not _is_unmeasured(disagreement) and all(row["answer"] == rule.YES for row in disagreement):
        step += " Disagreement noticed every clear fall"
        step += ", over the sites together." if verdicts.is_pooled else "."
    return {"Distrust confidence": step}


def papers_answer(verdicts: Verdicts) -> str:
    """The answer to the paper's question, by its own predictors and signals. Empty without them."""
    rows = verdicts.papers_rows
    falls = rows[rule.FELL]
    signals = [q for q in rule.NOTICED if any(r["patients"] > 0 for r in rows[q].values())]
    if not signals:
        return ""
    whose = {q: _whose(next(iter(rows[q].values()))) for q in (rule.FELL, *signals)}
    total = counted(len(falls), "corruption")
    if not (harmful := answered(falls, rule.YES)):
        return f"No fall of {_FALL} in {whose[rule.FELL]} Dice is established to test it."
    said = [f"{whose[rule.FELL]} Dice clearly fell under {len(harmful)} of {total}."]
    for question in signals:
        tally = _tally([rows[question][name] for name in harmful])
        said.append(f"{whose[question]} {SIGNALS[question]} {tally}.")
    return " ".join(map(capitalised, said))


def _fall(verdicts: Verdicts) -> Finding:
    question, falls = "Did accuracy fall?", verdicts.falls
    if not falls:
        detail = "This study has clean scans only. The preset 'standard' adds corruptions."
        return Finding(question, NOT_MEASURED, detail)
    answer = rule.overall([row["answer"] for row in falls.values()])
    total = counted(len(falls), "corruption")
    worst, unclear = _worst(verdicts), answered(falls, rule.UNCLEAR)
    dice = f"{_whose(worst).capitalize()} Dice"
    if answer == rule.YES:
        said = [f"{dice} clearly fell under {len(verdicts.harmful)} of {total}."]
        if worst["reason"] == rule.AT_SOME_SITES:
            said += [
                f"That is established under {listed(verdicts.harmful, 3)} for single sites, and "
                "not for all cases together."
            ]
        else:
            said += [
                f"The worst is {_under(worst)}, with a change of {judged_effect(verdicts, worst)}.",
                (worst["harmed"] >= 0) * f"There, {_harm(worst)}.",
            ]
        said += [f"Under {len(unclear)} more, a fall is unclear."] * bool(unclear)
    elif answer == rule.UNCLEAR:
        said = [
            _why_unclear(verdicts, [falls[name] for name in unclear])
            or f"Allowing for {total}, a fall of {_FALL} is established under none, and not "
            f"ruled out under {len(unclear)}.",
            to_settle(falls.values()),
        ]
        if not math.isnan(worst["estimate"]):
            change = f"with a change of {judged_effect(verdicts, worst)}"
            said += [f"{dice} did least well under {_under(worst)}, {change}."]
            said += [_despite_interval(verdicts, worst)]
            absent = [name for name, row in falls.items() if math.isnan(row["estimate"])]
            said += [f"There is no figure under {listed(absent, 3)}."] * bool(absent)
    else:
        slight = len(answered(falls, rule.SLIGHTLY))
        said = [
            f"{dice} fell under {slight} of {total}, by an estimated {_FALL} at most."
            if slight
            else f"On average, {_whose(worst)} Dice held to within {_FALL} under {total}."
        ]
    if answer != rule.YES and not any(row["reason"] in _LACKS for row in falls.values()):
        said += [_harm_at_most(list(falls.values()))]
    if rare := max(row[RARE_REGIONS] for row in falls.values()):
        said += [f"It leaves out {'up to ' * verdicts.is_pooled}{counted(rare, 'rare region')}."]
    detail = " ".join(filter(None, said))
    return Finding(question, ANSWERS[answer], detail, where=_where(verdicts))


def _where(verdicts: Verdicts) -> str:
    """The kinds of the harmful corruptions, the worst first. Empty without any."""
    rows = sorted((verdicts.falls[name] for name in verdicts.harmful), key=_severity)
    kinds = [
        *dict.fromkeys(
            CORRUPTION_KINDS[parse_condition(r["condition"]).kind].in_words for r in rows
        )
    ]
    if len(kinds) > 2:
        kinds = [kinds[0], f"{len(kinds) - 1} other kinds"]
    return f"Under {' and '.join(kinds)}" * bool(kinds)


def _silence(verdicts: Verdicts) -> Finding:
    rows = verdicts.rows[rule.SILENT_FAILURE]
    answer, silent, said = verdicts.silence, answered(rows, rule.YES), []
    if names := listed([name for name in silent if name != CLEAN.name], 3):
        is_local = any(rows[name]["reason"] == rule.AT_SOME_SITES for name in silent)
        under = "At some sites, under" if is_local else "Under"
        said += [f"{under} {names}, Dice fell and uncertainty did not rise by {_RISE}."]
    if CLEAN.name in silent:
        said += [f"Some site did worse than the rest, with under {_RISE} more uncertainty."]
    if sites := verdicts.silent_sites:
        said += [f"It is established at {listed(sites, SITES_NAMED)}."]
    elif silent and verdicts.is_pooled:
        said += ["That is established for all cases together, and for no single site."]
    unclear = answered(rows, rule.UNCLEAR)
    why = _why_unclear(verdicts, [rows[name] for name in unclear])
    unnoticed = [name for name in unclear if name in verdicts.harmful]
    is_one_site = len(set(verdicts.judgement.verdicts["site"]) - {ALL_SITES}) == 1
    # Of one site, this would repeat the sentence before it.
    unjudged = "" if is_one_site else listed(verdicts.unjudged_sites, SITES_NAMED)
    if why in _LACKS.values():
        said += [why]
    elif unnoticed:
        names = listed(unnoticed, 3)
        said += [f"Under {names} it fell, and no rise of {_RISE} in uncertainty is established."]
    elif answer == rule.UNCLEAR and not unjudged:
        said += [why or f"None is established, but one is not ruled out under {_listed(unclear)}."]
    elif answer == rule.NONE_SEEN:
        held = f"the mean Dice held within {rule.NOTABLE_FALL_IN_DICE}"
        said += [f"Each time, either {held} or uncertainty rose."]
    if unjudged and answer != rule.YES:
        is_clean = {row["condition"] == CLEAN.name for row in verdicts.judgement.unjudged_falls}
        ways = "under some corruption", "than at the other sites"
        than = " " + " or ".join(ways[each] for each in sorted(is_clean))
        said += [f"At {unjudged}, Dice is clearly lower{than}, and whether it noticed is unclear."]
    if answer == rule.UNCLEAR:
        said += filter(None, [to_settle(rows[name] for name in unnoticed or unclear)])
    return Finding("Did it fail silently?", ANSWERS[answer], " ".join(said))


def _notice(verdicts: Verdicts, question: str) -> Finding:
    rows, worst = verdicts.rows[question], _worst(verdicts)["condition"]
    asked = "Did its confidence notice?"
    if question == rule.NOTICED[1]:
        is_ensemble = all(kind_of(p) == ENSEMBLE for p in rows[worst]["predictor"].split("/"))
        asked = f"Did {'the ensemble' if is_ensemble else 'the model'}'s disagreement notice?"
    if _is_unmeasured(rows.values()):
        unsent = "No site sent this signal near the prediction."
        return Finding(asked, NOT_MEASURED, unsent if verdicts.is_pooled else _NEEDS[question])
    effect = judged_effect(verdicts, rows[worst])
    among = ", over all sites" * (rows[worst]["reason"] == rule.AT_SOME_SITES)
    said = [effect and f"Under {worst}{among}, {SIGNALS[question]} changed by {effect}."]
    harmful = [rows[name] for name in verdicts.harmful]
    answers = [row["answer"] for row in harmful]
    if question == rule.NOTICED[0] and CLEAN.name in answered(
        verdicts.rows[rule.SILENT_FAILURE], rule.YES
    ):
        answers.append(rule.NONE_SEEN)
        said.append("It missed that some site did worse than the rest.")
    if not answers:
        if why := _why_unclear(verdicts, list(rows.values())):
            return Finding(asked, ANSWERS[rule.UNCLEAR], why)
        untested = f"No fall of {_FALL} is established that it should notice."
        return Finding(asked, NOT_TESTED, f"{untested} {said[0]}".strip())
    words = ANSWERS[answer := rule.overall_notice(answers)]
    if answer == rule.YES and rule.UNCLEAR in answers:
        words += f", for {answers.count(rule.YES)} of {len(answers)}"
    if answer == rule.UNCLEAR:
        said.insert(1, _despite_interval(verdicts, rows[worst]))
    if harmful:
        is_local = any(
            r["reason"] == rule.AT_SOME_SITES and r["answer"] != rule.UNCLEAR for r in harmful
        )
        opening = "At the sites where Dice fell, " * is_local + SIGNALS[question]
        tally = f"{capitalised(opening)} {_tally(harmful)}."
        said.insert(0, (answer == rule.UNCLEAR) * _why_unclear(verdicts, harmful) or tally)
        said += [to_settle(harmful)] * (answer == rule.UNCLEAR)
    return Finding(asked, words, " ".join(filter(None, said)))


def _worst(verdicts: Verdicts) -> Row:
    """The verdict on the largest fall, of the harmful corruptions if there are any."""
    return min((verdicts.falls[name] for name in verdicts.harmful or verdicts.falls), key=_severity)


def _why_unclear(verdicts: Verdicts, rows: Sequence[Row]) -> str:
    """The reason that all these unclear answers share, if there is one."""
    reasons = {row["reason"] for row in rows}
    if lacks := reasons & _LACKS.keys():
        return _LACKS[min(lacks)]
    return {
        rule.TOO_FEW_PATIENTS: (
            f"Fewer than {verdicts.fewest_patients} patients have figures to compare: "
            "too few to tell."
        ),
        rule.EMPTY_MASKS: "Masks went empty, and an empty mask has no signal near it.",
        rule.AT_SOME_SITES: "The sites differ, so there is no one answer.",
    }.get(reasons.pop() if len(reasons) == 1 else "", "")


def _despite_interval(verdicts: Verdicts, row: Row) -> str:
    """Why an answer is unclear though its interval excludes 0. Empty for any other."""
    is_corrected = len(verdicts.falls) > 1 or verdicts.is_pooled
    is_unexplained = row["answer"] == rule.UNCLEAR and not row["reason"]
    _, low, high = verdicts.unrounded(row)
    if not (is_corrected and is_unexplained and (low > 0 or high < 0)):
        return ""
    return "That interval excludes 0, but only until it is corrected for several tests."


def _is_unmeasured(rows: Iterable[Row]) -> bool:
    return all(row["reason"] == rule.NOT_MEASURED for row in rows)


def _whose(row: Row) -> str:
    return "the model's" if "/" in row["predictor"] else f"the {as_a_model(row['predictor'])}'s"


def _under(row: Row) -> str:
    return condition_in_words(row["condition"])


def _listed(conditions: Sequence[str]) -> str:
    between_sites = "the comparison of the sites' clean scans"
    return listed([name.replace(CLEAN.name, between_sites) for name in conditions], 3)


def _severity(row: Row) -> tuple[bool, bool, float]:
    """The key that sorts the worst fall first."""
    return row["reason"] == rule.AT_SOME_SITES, math.isnan(row["estimate"]), row["estimate"]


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
        rule.YES: "clearly rose",
        rule.SLIGHTLY: "rose only slightly",
        rule.NONE_SEEN: f"did not rise by {_RISE}",
        rule.UNCLEAR: "is unclear",
    }
    parts = [f"{said} under {answers.count(a)}" for a, said in words.items() if a in answers]
    parts[0] += f" of {counted(len(rows), 'harmful corruption')}"
    return ", and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))
