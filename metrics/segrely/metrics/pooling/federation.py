"""All that is pooled from many sites' results."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array
from segrely.core.runtime.seeds import random_stream
from segrely.metrics.pooling.combining import Stack, pooled_tree, site_variances
from segrely.metrics.pooling.judging import Judgement, judge_federation
from segrely.metrics.pooling.raters import pooled_raters
from segrely.metrics.pooling.reading import Cells, SiteFile
from segrely.metrics.pooling.subgroups import pooled_subgroups
from segrely.metrics.statistics.intervals import leave_one_out
from segrely.metrics.statistics.significance import criteria_of, ranking, ranks
from segrely.metrics.summaries.describe import ALL_REGIONS, records
from segrely.schemas.cohort.training import UNKNOWN, known_count
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictors import primary
from segrely.schemas.results.metrics import JUDGED_SIGNALS
from segrely.schemas.results.sections import ALL_SITES, COMPARISON_SECTIONS, RESULT_SECTIONS
from segrely.schemas.study import Study

_RANKING_DRAWS = 2000
_SETTINGS = ("members", "passes", "mirroring", "average", "postprocessed")
_SITE_METRICS = ("dice", "hd95", "ece", "auroc")


@dataclass(frozen=True, eq=False)
class Federation:
    """The pooled results of all models at all sites."""

    # The part of `pooled.yaml` after its head.
    document: dict[str, Any]
    # A row for each model, site, condition, region and main metric of the primary predictor.
    by_site: pd.DataFrame
    # By model.
    judgements: dict[str, Judgement]
    # By model and site, the counts of `cohort`.
    cohorts: dict[str, dict[str, Mapping[str, int | None]]]
    # By model, a row for each level that the study lists.
    subgroups: dict[str, pd.DataFrame]
    # By model, the rows of `raters.csv`.
    raters: dict[str, pd.DataFrame]


def pool_results(
    results: Sequence[SiteFile],
    comparisons: Mapping[str, Cells],
    study: Study,
    *,
    failed: Sequence[tuple[str, str]] = (),
) -> Federation:
    """Pool, judge and rank. `comparisons` are by site, with the models' names in their places.

    `failed` holds the site and model of each run that is known to have broken off.
    """
    sites = list(dict.fromkeys([*(result.site for result in results), *comparisons]))
    models, judgements, site_rows, criteria = {}, {}, [], {}
    incomplete, subgroups = _absences(results, failed), {}
    raters = {}
    for model in dict.fromkeys(result.model for result in results):
        own = {result.site: result for result in results if result.model == model}
        given = [own[site].sections if site in own else {} for site in sites]
        stacks = {
            name: Stack(section, [each.get(name) for each in given], study.task)
            for name, section in RESULT_SECTIONS.items()
        }
        trees = {name: pooled_tree(stack, sites) for name, stack in stacks.items()}
        models[model] = _about(list(own.values())) | trees
        predictor = primary(trees["scores"])
        submitted = [own[site].predictor if site in own else predictor for site in sites]
        in_order = [own[site] for site in sites if site in own]
        judgements[model] = judge_federation(in_order, study, is_whole=model not in incomplete)
        subgroups[model] = pooled_subgroups(
            stacks["subgroups"], in_order, study, is_whole=model not in incomplete
        )
        raters[model] = pooled_raters(
            stacks["raters"], trees["raters"], sites, judgements[model].raters, study.regions
        )
        site_rows.append(_site_table(stacks, predictor, study, sites).assign(model=model))
        criteria[model] = _criteria(stacks["scores"], submitted, study.regions)
    compared = {}
    if comparisons:
        by_site = [comparisons.get(site) for site in sites]
        differences = Stack(COMPARISON_SECTIONS["differences"], by_site, study.task)
        compared = pooled_tree(differences, sites)
    ranked = [result for result in results if result.model not in incomplete]
    document = {
        "sites": sites,
        "verdicts": [row for each in judgements.values() for row in _overall(each.verdicts)],
        "paper_verdicts": [row for each in judgements.values() for row in _overall(each.paper)],
        "silent_failures": [row for each in judgements.values() for row in each.silent_failures],
        "unjudged_falls": [row for each in judgements.values() for row in each.unjudged_falls],
        "ranking": _ranking(criteria, incomplete, sites, _unlike_sites(ranked), study.regions),
    }
    if len(models) == 1:
        document["scores"] = next(iter(models.values()))["scores"]
    document |= {"models": models, "comparisons": compared}
    cohorts = {name: {r.site: r.cohort for r in results if r.model == name} for name in models}
    table = pd.concat(site_rows) if site_rows else pd.DataFrame()
    return Federation(document, table, judgements, cohorts, subgroups, raters)


def _overall(verdicts: pd.DataFrame) -> list[dict[str, Any]]:
    """The federation's rows, without their empty cells."""
    rows = records(verdicts[verdicts["site"] == ALL_SITES].drop(columns="site"))
    return [{k: v for k, v in row.items() if v != "" and not pd.isna(v)} for row in rows]


def _absences(
    results: Sequence[SiteFile], failed: Sequence[tuple[str, str]]
) -> dict[str, list[str]]:
    """By model, the sites where it failed, or has no scores though another model has."""
    scored = {(each.site, each.model) for each in results if each.cohort["patients"]}
    sites = dict.fromkeys(each.site for each in results if each.cohort["patients"])
    lacking = {
        model: [site for site in sites if (site, model) not in scored]
        + [site for site, name in failed if name == model and site not in sites]
        for model in dict.fromkeys(each.model for each in results)
    }
    return {model: own for model, own in lacking.items() if own}


def _about(results: Sequence[SiteFile]) -> dict[str, Any]:
    """`inference` lists each way in which the model ran, so more than one is a mismatch."""
    settings: list[Any] = []
    for result in results:
        own = result.inference and {k: v for k, v in result.inference.items() if k in _SETTINGS}
        settings += [] if own in settings else [own]
    counts = dict.fromkeys(name for result in results for name in result.cohort)
    cohort: dict[str, Any] = {
        name: sum(known_count(r.cohort.get(name)) for r in results) for name in counts
    }
    # Before version 3, a 0 also stood for unknown.
    if any(r.cohort.get("seen_in_training") == UNKNOWN or r.format_version < 3 for r in results):
        cohort["seen_in_training"] = cohort.get("seen_in_training") or UNKNOWN
    return {"sites": [result.site for result in results], "inference": settings, "cohort": cohort}


def _site_table(
    stacks: Mapping[str, Stack], predictor: str, study: Study, sites: Sequence[str]
) -> pd.DataFrame:
    """Each site's main cells. `without_it` is the random-effects mean of the other sites."""
    conditions = [condition.name for condition in study.conditions]
    places = itertools.product(conditions, study.regions, _SITE_METRICS)
    cells = {place: stacks["scores"].with_intervals((predictor, *place)) for place in places}
    for condition in conditions:
        total = stacks["scores_all_regions"].with_intervals((predictor, condition, "dice"))
        cells[condition, ALL_REGIONS, "dice"] = total
    for condition in conditions[1:]:
        change = stacks["change"].with_intervals((predictor, condition, ALL_REGIONS, "dice"))
        cells[condition, ALL_REGIONS, "dice_change"] = change
        for signal in (*JUDGED_SIGNALS, *JUDGED_SIGNALS.values()):
            rise = stacks["rise"].with_intervals((predictor, condition, ALL_REGIONS, signal))
            renamed = {f"mean{end}": rise[f"percent{end}"] for end in ("", "_low", "_high")}
            cells[condition, ALL_REGIONS, f"{signal}_rise"] = change | rise | renamed
    fields = ("n", "mean", "mean_low", "mean_high", "usual_low", "usual_high", "sd", "se")
    values = {name: np.column_stack([cell[name] for cell in cells.values()]) for name in fields}
    with np.errstate(divide="ignore", invalid="ignore"):
        without = leave_one_out(values["mean"], site_variances(values))
    without[:, [metric.endswith("_rise") for *_, metric in cells]] = np.nan
    keys = [(site, *place) for site in sites for place in cells]
    table = pd.DataFrame(keys, columns=["site", "condition", "region", "metric"])
    numbers = {name: values[name].ravel() for name in fields[:4]} | {"without_it": without.ravel()}
    numbers |= {name: values[name].ravel() for name in fields[4:6]}
    return table.assign(**numbers).astype({"n": "Int64"})


def _criteria(
    scores: Stack, submitted: Sequence[str], regions: Sequence[str]
) -> list[dict[str, Array]]:
    criteria = []
    for region, metric in criteria_of(regions):
        cells = {name: scores.at((name, CLEAN.name, region, metric)) for name in set(submitted)}
        by_site = [(cells[name], site) for site, name in enumerate(submitted)]
        criteria.append({k: np.array([c[k][site] for c, site in by_site]) for k in ("n", "mean")})
    return criteria


def _unlike_sites(results: Sequence[SiteFile]) -> list[str]:
    """Those that scored their models on different cases, by the counts or the check."""
    seen: dict[tuple[str, str], set[int]] = defaultdict(set)
    for result in results:
        marks = {name: result.cohort[name] for name in ("cases", "patients")}
        for name, value in (marks | {"check": result.cohort_check}).items():
            seen[result.site, name] |= set() if value is None else {value}
    return list(dict.fromkeys(site for (site, _), values in seen.items() if len(values) > 1))


def _ranking(
    criteria: Mapping[str, list[dict[str, Array]]],
    incomplete: dict[str, list[str]],
    sites: Sequence[str],
    unlike: list[str],
    regions: Sequence[str],
) -> dict[str, Any]:
    """Of the models with scores from every site, since the site that one lacks may be its worst.

    A site counts only if it scored them on the same cases, since some cases are harder.
    """
    if len(criteria) < 2:
        return {}
    found: dict[str, Any] = {"sites": 0, "lacking": [], "different_cases": unlike}
    found |= {"incomplete": incomplete, "models": []}
    if not (criteria := {name: own for name, own in criteria.items() if name not in incomplete}):
        return found
    n, means = (
        np.array([[cell[name] for cell in cells] for cells in criteria.values()]).transpose(2, 0, 1)
        for name in ("n", "mean")
    )
    # A region that a site withheld for one model, as too rare, counts there for none.
    is_withheld = np.isnan(n).any(axis=1, keepdims=True)
    n, means = np.where(is_withheld, 0, n), np.where(is_withheld, np.nan, means)
    is_whole = ~is_withheld.all(axis=(1, 2))
    is_common = is_whole & np.array([site not in unlike for site in sites])
    lacking = [site for site, whole in zip(sites, is_whole, strict=True) if not whole]
    found |= {"sites": int(is_common.sum()), "lacking": lacking}
    if not is_common.any():
        return found
    n, means, count = n[is_common], means[is_common], int(is_common.sum())

    def pooled(weights: Array) -> Array:
        sums, counts = (
            np.einsum("...s,smc->...mc", weights, x) for x in (np.nan_to_num(n * means), n)
        )
        return np.asarray(np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0))

    draws = _RANKING_DRAWS if count > 1 else 0
    drawn = random_stream(0, "ranking").multinomial(count, [1 / count] * count, draws)
    overall = pooled(np.ones(count))
    found["models"] = ranking(list(criteria), overall, pooled(drawn.astype(float)), regions)
    firsts = dict(zip(criteria, (ranks(means) == 1).sum(axis=0).tolist(), strict=True))
    for row in found["models"]:
        row["first_at_sites"] = firsts[row["model"]]
    if count > 1:
        is_same = (ranks(pooled(1 - np.eye(count))) == ranks(overall)).all(axis=1)
        common = (site for site in sites if site not in (*lacking, *unlike))
        found["changes_without"] = [s for s, same in zip(common, is_same, strict=True) if not same]
    return found
