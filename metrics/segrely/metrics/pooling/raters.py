"""The raters' figures over many sites, and the answers that `raters.csv` gives beside them."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array, Mask
from segrely.metrics.pooling.combining import Stack, site_variances, spread_of_patients
from segrely.metrics.statistics.closeness import closeness
from segrely.metrics.statistics.intervals import Fields
from segrely.metrics.statistics.verdicts import FEWEST_PATIENTS, TOO_FEW_PATIENTS
from segrely.metrics.summaries.raters import judged_regions, with_intervals
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results.raters import DELTA
from segrely.schemas.results.sections import ALL_SITES, WITHHELD

_KEYS = ["site", "predictor", "condition", "region", "metric"]
_FIELDS = ("n", "patients", "mean", "sd", "se", "harmed")


def rater_answers(
    predictors: Mapping[str, str],
    gaps: Fields,
    has_missing: Mask,
    regions: Sequence[str],
    *,
    is_whole: bool = True,
) -> pd.DataFrame:
    """Each site's answers and the federation's, from `gaps` by site and judged region.

    `predictors` are by site. `among_sites` is a site's `further`, corrected for all sites too.
    """
    own, overall, among = closeness(gaps, has_missing, is_whole=is_whole)
    columns = {k: np.vstack([v, vars(overall)[k]]).ravel() for k, v in vars(own).items()}
    columns["among_sites"] = np.append(among, [""] * among.shape[1])
    places = itertools.product([*predictors, ALL_SITES], judged_regions(regions))
    table = pd.DataFrame(places, columns=["site", "region"]).assign(**columns)
    table = table.astype({"patients_to_settle": "Int64", "patients_at_worst": "Int64"})
    submitted = table["site"].map({**predictors, ALL_SITES: _joined(predictors)})
    table = table.assign(predictor=submitted, condition=CLEAN.name, metric=DELTA)
    return _with_lone_region(table, regions)


def site_raters(table: pd.DataFrame, answers: pd.DataFrame, min_cases: int) -> pd.DataFrame:
    """A site's own `raters.csv`: its exact figures, with the answers from those that it sends."""
    if table.empty:
        return table
    own = answers[answers["site"] != ALL_SITES].drop(columns=["site", "among_sites"])
    table = table.merge(own, "left", _KEYS[1:])
    is_enough = table["patients"] >= max(min_cases, FEWEST_PATIENTS)
    is_withheld = is_enough & (table["reason"] == TOO_FEW_PATIENTS)
    return table.assign(reason=table["reason"].mask(is_withheld, WITHHELD))


def pooled_raters(
    stack: Stack,
    tree: Mapping[str, Any],
    sites: Sequence[str],
    answers: pd.DataFrame,
    regions: Sequence[str],
) -> pd.DataFrame:
    """One model's rows of `POOLED/raters.csv`. `sites` are in the stack's order."""
    rows, judged = [], answers.drop_duplicates("site").set_index("site")["predictor"]
    for number, (region, metric) in enumerate(stack.places):
        named, cell = {"region": region, "metric": metric}, tree[region][metric]
        by_site = stack.at((region, metric))
        whole = {name: cell.get(name) for name in _FIELDS} | {"se": _error(by_site, cell)}
        if metric == DELTA:  # Its answer is for these sites. A Dice is pooled as any score is.
            whole |= {"low": cell.get("mean_low"), "high": cell.get("mean_high")}
            whole |= {"se": _error_within_sites(by_site), "wald_se": whole["se"]}
        rows.append({"site": ALL_SITES, **named, **whole})
        for at, site in enumerate(sites):
            if not stack.is_absent[at, number]:
                rows.append({"site": site, **named, **{k: by_site[k][at] for k in _FIELDS}})
    if not rows:
        return pd.DataFrame()
    numbers = *_FIELDS, "low", "high", "wald_se"
    table = pd.DataFrame(rows, columns=["site", "region", "metric", *numbers])
    table = table.astype(dict.fromkeys(numbers, float))
    table["wald_se"] = table["wald_se"].fillna(table["se"]).where(table["metric"] == DELTA)
    table = table.assign(predictor=table["site"].map(judged), condition=CLEAN.name)
    table = with_intervals(table[[*_KEYS, *table.columns.drop(_KEYS)]].copy())
    return _with_lone_region(table, regions).merge(answers, "left", _KEYS)


def of_all_models(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """`POOLED/raters.csv`, from each model's rows."""
    if not (parts := [own.assign(model=name) for name, own in tables.items() if len(own)]):
        return pd.DataFrame()
    table = pd.concat(parts)
    return table[["site", "model", *table.columns.drop(["site", "model"])]]


def _error(by_site: Fields, pooled: Mapping[str, Any]) -> float:
    """The standard error as of one cohort with all sites' patients, which FDA's tool would get."""
    if pooled["patients"] < 2:
        return np.nan
    fields = {name: np.array(pooled[name], float) for name in ("n", "patients", "mean")}
    spread: Array = spread_of_patients(by_site, np.nan_to_num(by_site["n"]), fields)
    return float(spread / np.sqrt(fields["patients"]))


@np.errstate(divide="ignore", invalid="ignore")
def _error_within_sites(by_site: Fields) -> float:
    """The standard error of the pooled mean, if each site keeps its share of the cases."""
    n = np.where(np.isnan(by_site["mean"]), 0, np.nan_to_num(by_site["n"]))
    return float(np.sqrt(np.nansum(n**2 * site_variances(by_site))) / n.sum())


def _joined(predictors: Mapping[str, str]) -> str:
    return "/".join(dict.fromkeys(predictors.values()))


def _with_lone_region(table: pd.DataFrame, regions: Sequence[str]) -> pd.DataFrame:
    """A task's only region is sent once, as all regions."""
    if regions[1:]:
        return table
    return pd.concat([table.assign(region=regions[0]), table], ignore_index=True)
