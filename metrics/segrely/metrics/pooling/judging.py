"""From what sites send to the tables of verdicts. A site's own goes the same way, alone."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array
from segrely.metrics.pooling.limit_needs import with_needs
from segrely.metrics.pooling.limits import Limits, limits_of
from segrely.metrics.pooling.raters import rater_answers
from segrely.metrics.pooling.reading import SiteFile, cells_of
from segrely.metrics.statistics import settling
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.statistics.intervals import share_ends
from segrely.metrics.statistics.settling import Need
from segrely.metrics.statistics.verdicts import FELL, NOTICED, SILENT_FAILURE, YES, Verdicts
from segrely.metrics.summaries.describe import ALL_REGIONS
from segrely.metrics.summaries.raters import judged_regions
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictors import SINGLE
from segrely.schemas.results import sections
from segrely.schemas.results.metrics import JUDGED_SIGNALS
from segrely.schemas.results.raters import DELTA
from segrely.schemas.results.sections import ALL_SITES, RARE_REGIONS, THIS_SITE, Place
from segrely.schemas.results.submission import TABLES, cells_in
from segrely.schemas.study import Study

COLUMNS = (
    *("site", "model", "condition", "question", "answer", "estimate", "low", "high", "p_holm"),
    *("patients", "harmed", "harmed_low", "harmed_high", "predictor", RARE_REGIONS, "reason"),
    *Need._fields,
)
_COUNTS = ("n", "patients", "harmed", RARE_REGIONS)
_FIELDS = (
    *(*_COUNTS, "missing", "vanished"),
    *("mean", "sd", "se", "clean_mean", "clean_se", "covariance"),
)

Row = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Judgement:
    """The verdicts on one model, in tables that have `COLUMNS`."""

    verdicts: pd.DataFrame
    # The paper's question, in the same form, for the site alone or the federation as a whole.
    paper: pd.DataFrame
    # The sites' falls that survive the correction over sites: the silent ones, and those where
    # it cannot be told whether the model noticed.
    silent_failures: Sequence[Row] = ()
    unjudged_falls: Sequence[Row] = ()
    limits: Limits = field(default_factory=Limits)
    # Whether it is as close to the raters as they are to each other. These have other columns.
    raters: pd.DataFrame = field(default_factory=pd.DataFrame)


def judge_site(submission: Mapping[str, Any], study: Study) -> Judgement:
    """The verdicts of one site, from the content of its `submission.yaml`."""
    cells = cells_in(submission)
    arrays = {
        name: cells_of(sections.RESULT_SECTIONS[name], cells[name], len(study.budgets))
        for name in ("scores", "scores_all_regions", "baseline", "change", "rise", "raters")
    }
    head = sections.head_of(study, submission["synthetic"])
    own = SiteFile("", THIS_SITE, sections.DEFAULT_MODEL, head, arrays, submission["cohort"])
    sent, paper = (_Sent([own], study, is_papers=each) for each in (False, True))
    verdicts = rule.site_verdicts(sent.figures)
    return Judgement(
        _table(sent.own_rows(verdicts)),
        _table(paper.own_rows(rule.site_verdicts(paper.figures))),
        limits=with_needs(
            limits_of(study.conditions, [own], sent.figures, verdicts), study, sent.figures
        ),
        raters=_of_raters([own], study),
    )


def judge_federation(results: Sequence[SiteFile], study: Study, *, is_whole: bool) -> Judgement:
    """The verdicts on one model. It is not whole if it lacks a site that another model has."""
    sent, paper = (_Sent(results, study, is_papers=each) for each in (False, True))
    own = rule.site_verdicts(sent.figures)
    overall, by_site = rule.federation_verdicts(sent.figures, own, is_whole=is_whole)
    rows = list(sent.own_rows(own))
    rows += sent.between_sites(by_site, is_whole=is_whole)
    rows += sent.overall_rows(overall)
    papers = rule.site_verdicts(paper.figures)
    papers_overall, _ = rule.federation_verdicts(paper.figures, papers, is_whole=is_whole)
    falls = list(sent.falls(own, by_site))
    limits = limits_of(study.conditions, results, sent.figures, own, overall, is_whole=is_whole)
    return Judgement(
        _table(rows),
        _table(paper.overall_rows(papers_overall)),
        [row for answer, row in falls if answer == YES],
        [row for answer, row in falls if answer == rule.UNCLEAR],
        limits=with_needs(limits, study, sent.figures, is_whole=is_whole),
        raters=_of_raters(results, study, is_whole=is_whole),
    )


def _of_raters(results: Sequence[SiteFile], study: Study, *, is_whole: bool = True) -> pd.DataFrame:
    places = [(region, DELTA) for region in judged_regions(study.regions)]
    gaps = _stacked(_as_sent(result, "raters", places) for result in results)
    has_missing = np.array([bool(result.cohort["missing_predictions"]) for result in results])
    submitted = {result.site: result.predictor for result in results}
    return rater_answers(submitted, gaps, has_missing, study.regions, is_whole=is_whole)


class _Sent:
    """The figures that the rule takes, from one model's results."""

    def __init__(self, results: Sequence[SiteFile], study: Study, *, is_papers: bool) -> None:
        self.results, self.conditions = results, [c.name for c in study.conditions if c != CLEAN]
        signals = JUDGED_SIGNALS if is_papers else JUDGED_SIGNALS.values()
        metrics = dict(zip((FELL, *NOTICED), ("dice", *signals), strict=True))
        submitted = [result.predictor for result in results]
        lone = [_single_in(result) for result in results] if is_papers else submitted
        # The paper sets one network's confidence against the ensemble's disagreement.
        self.predictors = dict.fromkeys(rule.QUESTIONS, lone) | {NOTICED[1]: submitted}
        effects = {
            question: _stacked(
                _effects(result, predictor, self.conditions, metric)
                for result, predictor in zip(results, self.predictors[question], strict=True)
            )
            for question, metric in metrics.items()
        }
        # Sites compare over all regions only if they sent like ones, and else in the first.
        for region in (ALL_REGIONS, study.regions[0]):
            baselines = {
                question: _stacked(_baseline(result, region, metric) for result in results)
                for question, metric in metrics.items()
            }
            is_sent = [bool(result.cohort["patients"]) for result in results]
            is_whole = not np.isnan([each["n"][is_sent] for each in baselines.values()]).any()
            if is_whole and not _have_unlike_regions(results, study.regions, baselines[FELL]["se"]):
                break
        self._regions_left_out = (len(study.regions) - 1) * (region != ALL_REGIONS)
        if is_papers:  # It compares no sites.
            baselines = {q: {k: v * np.nan for k, v in own.items()} for q, own in baselines.items()}
        has_missing = np.array([bool(result.cohort["missing_predictions"]) for result in results])
        self.figures = rule.SiteMoments(effects, baselines, has_missing)

    def _rows(
        self, site: str, verdicts: Verdicts, needs: Mapping[str, Need], among: Sequence[int]
    ) -> Iterator[Row]:
        """A row for each corruption and question. `among` are the sites that they rest on."""
        columns = {}
        for question, verdict in verdicts.items():
            cells = self.figures.effects[FELL if question == SILENT_FAILURE else question]
            is_counted = cells["patients"][among] > (len(among) > 1)
            harmed = np.where(is_counted, cells["harmed"][among], 0).sum(axis=0)
            harmed = np.where(is_counted.any(axis=0), harmed, np.nan)
            low, high = share_ends(harmed, verdict.patients)
            rare = np.nan_to_num(cells[RARE_REGIONS][among]).max(axis=0)
            found = {"harmed": harmed, "harmed_low": low, "harmed_high": high, RARE_REGIONS: rare}
            found |= needs[question]._asdict()
            columns[question] = {k: v.tolist() for k, v in (vars(verdict) | found).items()}
        for number, condition in enumerate(self.conditions):
            for question in rule.QUESTIONS:
                values = {name: column[number] for name, column in columns[question].items()}
                yield self._keys(site, condition, question, among) | values

    def own_rows(self, own: Verdicts) -> Iterator[Row]:
        """Each site's rows, from its own verdicts."""
        needs = settling.site_needs(self.figures, own)
        for n, result in enumerate(self.results):
            its_needs = {q: Need(*(part[n] for part in each)) for q, each in needs.items()}
            yield from self._rows(result.site, {q: v.at(n) for q, v in own.items()}, its_needs, [n])

    def overall_rows(self, overall: Verdicts) -> Iterator[Row]:
        """The federation's rows."""
        needs = settling.federation_needs(self.figures, overall)
        return self._rows(ALL_SITES, overall, needs, range(len(self.results)))

    def between_sites(self, by_site: Verdicts, *, is_whole: bool) -> Iterator[Row]:
        """Whether any site's own scans fail silently, with the estimate of the worst such site."""
        silent = by_site[SILENT_FAILURE]
        if not (sites := np.flatnonzero(~np.isnan(silent.estimate[:, 0])).tolist()):
            return
        lacks = rule.MISSING_SITES * (not is_whole)
        lacks = rule.MISSING_MASKS if self.figures.has_missing.any() else lacks
        answer, reason = rule.at_any_site(silent.answer[sites, 0], silent.reason[sites, 0], lacks)
        alike = [site for site in sites if silent.answer[site, 0] == answer] or sites
        worst = min(alike, key=lambda site: silent.estimate[site, 0])
        values = {name: each.item() for name, each in vars(silent.at(worst, 0)).items()}
        values["patients"] = self.figures.baselines[FELL]["patients"][worst]
        keys = self._keys(ALL_SITES, CLEAN.name, SILENT_FAILURE, sites)
        values |= {"answer": answer, "reason": reason, RARE_REGIONS: self._regions_left_out}
        need = settling.need_between_sites(self.figures, by_site, answer, reason)
        yield keys | values | {name: each.item() for name, each in need._asdict().items()}

    def falls(self, own: Verdicts, by_site: Verdicts) -> Iterator[tuple[str, Row]]:
        """Each fall that survives the correction over sites, and whether it was silent."""
        for column, site in np.argwhere(by_site[FELL].answer.T == YES).tolist():
            result, condition = self.results[site], (CLEAN.name, *self.conditions)[column]
            row: Row = {"model": result.model, "site": result.site, "condition": condition}
            row["dice_change"] = by_site[FELL].estimate[site, column].item()
            for signal, question in zip(JUDGED_SIGNALS, NOTICED, strict=True):
                verdict = by_site[question]
                rise = verdict.estimate[site, column].item()
                answers, at = (own[question], column - 1) if column else (verdict, 0)
                answer = answers.answer[site, at]
                row[f"{signal}_percent"] = None if math.isnan(rise) else rise
                row[question] = str(answer) if verdict.patients[site, column] > 0 else None
            silent = by_site[SILENT_FAILURE].answer[site, column]
            yield rule.NONE_SEEN if row[NOTICED[0]] == YES else silent, row

    def _keys(self, site: str, condition: str, question: str, among: Sequence[int]) -> Row:
        predictors = dict.fromkeys(self.predictors[question][number] for number in among)
        names = site, self.results[0].model, condition, question
        return dict(zip(COLUMNS, names, strict=False)) | {"predictor": "/".join(predictors)}


def _table(rows: Iterable[Row]) -> pd.DataFrame:
    table = pd.DataFrame(list(rows), columns=list(COLUMNS))
    return table.astype(dict.fromkeys((*_COUNTS[1:], *Need._fields[:2]), "Int64"))


def _single_in(result: SiteFile) -> str:
    has_single = any(place[0] == SINGLE for place in result.sections["change"].places)
    return SINGLE if has_single and result.cohort["patients"] else result.predictor


def _effects(result: SiteFile, predictor: str, conditions: Sequence[str], metric: str) -> Array:
    places = [(predictor, condition, ALL_REGIONS, metric) for condition in conditions]
    if metric in JUDGED_SIGNALS.values():
        return _as_sent(result, "rise_near_prediction", places)
    return _as_sent(result, "change" if metric == "dice" else "rise", places)


def _baseline(result: SiteFile, region: str, metric: str) -> Array:
    """A site's figures on clean scans. Before version 3, the scores stand in."""
    if result.format_version >= 3:
        table, place = "baseline", [region]
    elif region == ALL_REGIONS:
        table, place = "all_regions", [CLEAN.name]
    else:
        table, place = "accuracy", [CLEAN.name, region]
    return np.asarray(_as_sent(result, table, [(result.predictor, *place, metric)])[0])


@np.errstate(divide="ignore", invalid="ignore")
def _have_unlike_regions(results: Sequence[SiteFile], regions: Sequence[str], se: Array) -> bool:
    """Whether its mix of regions alone would notably set a site apart, by more than its `se`.

    Sites contour different organs, and one would be accused for having the hard ones.
    """
    cells = _stacked(
        _as_sent(own, "accuracy", [(own.predictor, CLEAN.name, each, "dice") for each in regions])
        for own in results
    )
    n = np.nan_to_num(cells["n"])
    usual = np.nan_to_num(np.nansum(n * cells["mean"], axis=0) / n.sum(axis=0))
    own, others = (each @ usual / each.sum(axis=1) for each in (n, n.sum(axis=0) - n))
    return bool((np.abs(own - others) > np.maximum(se, rule.NOTABLE_FALL_IN_DICE)).any())


def _as_sent(result: SiteFile, table_name: str, places: Sequence[Place]) -> Array:
    """(place, field), rounded as in a submission, whichever file the result came in."""
    table, found = TABLES[table_name], np.full((len(places), len(_FIELDS)), np.nan)
    if result.cohort["patients"] is None:
        return found
    cells = result.sections[table.section_name]
    # Before version 3, changes count missing masks as falls.
    is_distorted = result.format_version < 3 and result.cohort["missing_predictions"]
    index = {} if is_distorted else cells.index
    for row, place in zip(found, places, strict=True):
        cell = dict.fromkeys(_FIELDS, math.nan) | {"n": 0.0}
        if place in index:
            sent = (name for name in _FIELDS if name in cells.values)
            cell |= {name: float(cells.values[name][index[place]]) for name in sent}
        cell = table.as_sent(cell, place[-1])
        if math.isnan(cell["patients"]):
            cell |= {"patients": cell["n"], "se": cell["sd"] / math.sqrt(max(cell["n"], 1))}
        row[:] = list(cell.values())
    return found


def _stacked(by_site: Iterable[Array]) -> dict[str, Array]:
    return dict(zip(_FIELDS, np.moveaxis(np.array(list(by_site)), -1, 0), strict=True))
