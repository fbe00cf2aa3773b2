"""The pooled cells of one section."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import stats

from segrely.core.image.volume import Array
from segrely.metrics.pooling.stacks import Stack
from segrely.metrics.statistics.intervals import (
    RANK_VARIANCE,
    gaffke_ends_by_moments,
    random_effects,
    usual_ends,
    variance_of_difference,
)
from segrely.metrics.statistics.significance import holm, sign_test_p
from segrely.metrics.summaries.missing_predictions import SIGNAL_LIMITS, worst_mean, worst_rise
from segrely.schemas.results.metrics import HISTOGRAM_EDGES
from segrely.schemas.results.sections import (
    BINS,
    CORRELATION,
    MOMENTS,
    RARE_REGIONS,
    RATIO,
    WEIGHTED,
    WITHHELD,
    Section,
    put,
)
from segrely.schemas.results.submission import COUNTS

Fields = dict[str, Array]
_RANDOM = "random_effects"
_COUNTS = (*COUNTS, "sites", "voxels", "correct")
_SUBGROUPS = ("population", "group")
_ESTIMATES = (
    *("mean", "low", "high", "prediction_low", "prediction_high"),
    *("leave_one_out_low", "leave_one_out_high"),
)


def pooled_tree(stack: Stack, sites: Sequence[str]) -> dict[str, Any]:
    """Each cell says how many sites it covers, and names those that it lacks."""
    tree: dict[str, Any] = {}
    section = stack.section
    if not stack.places:
        return tree
    with np.errstate(divide="ignore", invalid="ignore"):
        fields, random = _POOLERS[section.pooling](section, stack)
    if "wins" in fields:
        fields["p_holm"] = _holm_by_condition(section, stack, fields["p"])
    is_lacking = stack.is_lacking | _absent_without_cause(section, stack)
    if RARE_REGIONS in stack.values:
        is_lacking |= stack.values[RARE_REGIONS] > 0
        fields[RARE_REGIONS] = _if_any(stack.values[RARE_REGIONS])
    columns, random_columns = _as_lists(fields), _as_lists(random)
    for number, place in enumerate(stack.places):
        cell = _cell(columns, number)
        if "histogram" in cell:
            cell["approximate_median"] = approximate_median(cell["histogram"], place[-1])
        if cell["sites"] > 1 and (estimates := _cell(random_columns, number)):
            cell[_RANDOM] = estimates
        if lacking := np.flatnonzero(is_lacking[:, number]).tolist():
            cell["lacking"] = [sites[site] for site in lacking]
        if section.fields[0] not in cell:
            is_withheld = np.isnan(stack.values["n"][~stack.is_absent[:, number], number]).any()
            cell |= {section.fields[0]: None, "reason": WITHHELD if is_withheld else "undefined"}
        put(tree, place, cell)
    return tree


def approximate_median(histogram: Sequence[int], metric: str) -> float:
    """Interpolated within its bin, so wrong by up to that bin's width."""
    counts, edges = np.array(histogram), HISTOGRAM_EDGES[metric]
    ends = np.cumsum(counts)
    middle = int(np.searchsorted(ends, ends[-1] / 2))
    share = 1 - (ends[middle] - ends[-1] / 2) / counts[middle]
    return float(edges[middle] + share * (edges[middle + 1] - edges[middle]))


def site_variances(values: Mapping[str, Array]) -> Array:
    """Of each site's mean. One that has no spread of its own borrows that of all sites."""
    n = _counts(values["n"], values["mean"])
    within = np.nansum((n - 1) * values["sd"] ** 2, axis=0) / np.maximum(n - 1, 0).sum(axis=0)
    between = np.nansum(n * (values["mean"] - _mean(values["mean"], n)) ** 2, axis=0) / n.sum(
        axis=0
    )
    borrowed = np.fmax(np.where(within > 1e-24, within, between), 1e-24) / n
    return np.where(n > 0, np.where(values["se"] > 1e-12, values["se"] ** 2, borrowed), np.nan)


def _absent_without_cause(section: Section, stack: Stack) -> Array:
    """A site need not have every subgroup, nor errors of every kind, but it must have the maps."""
    is_subgroups = section.levels[0] in _SUBGROUPS
    if section.pooling != WEIGHTED and not is_subgroups:
        return stack.is_absent
    firsts, absent = np.array([place[0] for place in stack.places]), stack.is_absent.copy()
    for own in (firsts == name for name in np.unique(firsts)):
        has_none = absent[:, own].all(axis=1, keepdims=True)
        absent[:, own] &= ~has_none if is_subgroups else has_none | stack.is_partial[:, None]
    return absent


def _moments(section: Section, stack: Stack) -> tuple[Fields, Fields]:
    values = stack.values
    n = _counts(values["n"], values["mean"])
    total, mean = n.sum(axis=0), _mean(values["mean"], n)
    squares = np.nansum((n - 1) * values["sd"] ** 2, axis=0)
    squares += np.nansum(n * (values["mean"] - mean) ** 2, axis=0)
    variances = site_variances(values)
    margin = _margin((n / total) ** 2 * variances, values["patients"])
    fields = _sizes(n, values["patients"]) | {"mean": mean}
    fields["sd"] = np.where(total > 1, np.sqrt(squares / (total - 1)), np.nan)
    margin = np.where(fields["patients"] > 1, np.where(squares > 0, margin, 0), np.nan)
    fields |= {"mean_low": mean - margin, "mean_high": mean + margin}
    if section.holds_scores:
        fields |= _bounded_ends(stack, n, fields)
    if "missing" in values:
        fields["missing"] = _if_any(values["missing"])
    if "missing" in values and not section.holds_scores:
        fields["worst_case"] = worst_mean(fields, np.array([*map(stack.worst, stack.places)]))
    if "harmed" in values:
        # Unknown if any site that counts did not send it.
        harmed = np.where(n > 0, values["harmed"], 0).sum(axis=0)
        fields["harmed"] = np.where(total > 0, harmed, np.nan)
    if "histogram" in values:
        histogram = np.nansum(values["histogram"], axis=0)
        has_all = (histogram.sum(axis=1) == total) & (total > 0)
        has_all &= [place[-1] in HISTOGRAM_EDGES for place in stack.places]
        fields["histogram"] = np.where(has_all[:, None], histogram, np.nan)
    random = random_effects(values["mean"], variances)
    if "wins" in values:
        wins, losses = (np.nansum(values[name], axis=0) for name in ("wins", "losses"))
        p = np.where(total > 0, sign_test_p(wins, losses), np.nan)
        fields |= {"wins": wins, "losses": losses, "p": p}
    else:
        del random["p"]
    return fields, random


def _bounded_ends(stack: Stack, n: Array, pooled: Fields) -> Fields:
    """The usual interval, and Gaffke's where a score has bounds, as of one site with them all."""
    values, patients = stack.values, pooled["patients"]
    own = values["patients"]
    within = np.nan_to_num((own - 1) * own * values["se"] ** 2)
    squares = (n / own) ** 2 * (within + own * (values["mean"] - pooled["mean"]) ** 2)
    sd = np.sqrt(np.nansum(squares, axis=0) / (patients - 1)) * patients / pooled["n"]
    largest = np.array([stack.largest(place) for place in stack.places])
    ends = gaffke_ends_by_moments(patients, pooled["mean"], sd, largest)
    usual = usual_ends(pooled | {"se": sd / np.sqrt(patients)}, largest)
    return {
        "mean_low": np.where(np.isnan(largest), usual[0], ends[0]),
        "mean_high": np.where(np.isnan(largest), usual[1], ends[1]),
        "usual_low": usual[0],
        "usual_high": usual[1],
    }


def _bins(section: Section, stack: Stack) -> tuple[Fields, Fields]:
    values = stack.values
    totals = {name: np.nansum(values[name], axis=0) for name in section.lists}
    gaps = np.abs(totals["confidence"] - totals["correct"]).sum(axis=1)
    sizes = _sizes(_counts(values["n"], values["ece"]))
    lost = np.nansum(values["lost"], axis=0)
    return sizes | {"ece": (gaps + lost) / (totals["voxels"].sum(axis=1) + lost), **totals}, {}


def _ratio(section: Section, stack: Stack) -> tuple[Fields, Fields]:
    """The ratio of the two pooled means, with the delta method on its logarithm."""
    values = stack.values
    counts = [_counts(values[f"{side}n"], values[f"{side}mean"]) for side in ("", "clean_")]
    above, below = _mean(values["mean"], counts[0]), _mean(values["clean_mean"], counts[1])
    log_variance = partial(variance_of_difference, values)
    shares = counts[0] / counts[0].sum(axis=0) / above, counts[1] / counts[1].sum(axis=0) / below
    variances = log_variance(*shares)
    # A site without a variance of its own is taken to vary as the others do.
    known = np.where(np.isnan(variances), 0, counts[0]).sum(axis=0) / counts[0].sum(axis=0)
    margin = _margin(variances / known, values["patients"])
    ratio = np.where(below > 0, above / below, np.nan)
    fields = _sizes(counts[0], values["patients"]) | {"percent": 100 * (ratio - 1)}
    fields |= {
        f"percent_{end}": 100 * (ratio * np.exp(sign * margin) - 1)
        for end, sign in (("low", -1), ("high", 1))
    }
    fields["missing"] = _if_any(values["missing"])
    limits = np.array([SIGNAL_LIMITS.get(place[-1], math.nan) for place in stack.places])
    fields["worst_case"] = worst_rise(fields | {"mean": above, "clean_mean": below}, limits)
    logs = np.log(values["mean"] / values["clean_mean"])
    own = np.maximum(log_variance(1 / values["mean"], 1 / values["clean_mean"]), 1e-12)
    random = random_effects(np.where(np.isfinite(logs), logs, np.nan), own)
    return fields, _transformed(random, lambda each: 100 * np.expm1(each.clip(max=100)))


def _weighted(section: Section, stack: Stack) -> tuple[Fields, Fields]:
    values = stack.values
    main = values[section.fields[0]]
    fields = _sizes(_counts(values["n"], main if main.ndim == 2 else main[..., 0]))
    for name, (preferred, *others) in section.weights.items():
        weights = values[preferred]
        for other in others:
            weights = np.where(np.isnan(weights), values[other], weights)
        weights = weights if values[name].ndim == 2 else weights[..., None]
        fields[name] = _mean(values[name], _counts(weights, values[name]))
    return fields, {}


def _correlation(section: Section, stack: Stack) -> tuple[Fields, Fields]:
    """Within-site correlations, averaged as Fisher's z."""
    values = stack.values
    z = np.arctanh(values["rho"].clip(-0.9999, 0.9999))
    weights = _counts(values["n"] - 3 - values["controls"], z) / RANK_VARIANCE
    mean, margin = _mean(z, weights), stats.norm.ppf(0.975) / np.sqrt(weights.sum(axis=0))
    ends = {"rho": mean, "rho_low": mean - margin, "rho_high": mean + margin}
    fields = _sizes(_counts(values["n"], z)) | {name: np.tanh(each) for name, each in ends.items()}
    return fields, _transformed(random_effects(z, 1 / weights), np.tanh)


def _transformed(random: Fields, back: Callable[[Array], Array]) -> Fields:
    """`tau` stays on the scale of the analysis."""
    return {name: back(each) if name in _ESTIMATES else each for name, each in random.items()}


def _counts(counts: Array, values: Array) -> Array:
    return np.where(np.isnan(counts + values), 0, counts)


def _if_any(counts: Array) -> Array:
    """Their sum over the sites, or NaN, which no cell holds, for 0."""
    total = np.nansum(counts, axis=0)
    return np.where(total > 0, total, np.nan)


def _mean(values: Array, weights: Array) -> Array:
    return np.asarray(np.nansum(values * weights, axis=0) / weights.sum(axis=0))


def _sizes(n: Array, patients: Array | None = None) -> Fields:
    sizes = {"n": n.sum(axis=0), "sites": (n > 0).sum(axis=0)}
    return (
        sizes
        if patients is None
        else sizes | {"patients": np.where(n > 0, patients, 0).sum(axis=0)}
    )


def _margin(variances: Array, patients: Array) -> Array:
    """Half the 95% interval of a sum over these sites, with Satterthwaite's degrees of freedom."""
    total = np.nansum(variances, axis=0)
    freedom = total**2 / np.nansum(variances**2 / np.maximum(patients - 1, 1), axis=0)
    margin = np.where(total > 0, stats.t.ppf(0.975, freedom) * np.sqrt(total), 0)
    return np.where(np.isnan(variances).all(axis=0), np.nan, margin)


def _holm_by_condition(section: Section, stack: Stack, p: Array) -> Array:
    conditions = np.array([place[section.levels.index("condition")] for place in stack.places])
    adjusted = np.full(p.shape, np.nan)
    for condition in np.unique(conditions):
        adjusted[conditions == condition] = holm(p[conditions == condition])
    return adjusted


def _as_lists(fields: Fields) -> dict[str, list[Any]]:
    return {name: values.tolist() for name, values in fields.items()}


def _cell(columns: Mapping[str, list[Any]], number: int) -> dict[str, Any]:
    cell: dict[str, Any] = {}
    for name, column in columns.items():
        value, kind = column[number], int if name in _COUNTS else float
        if isinstance(value, list):
            cell |= {name: list(map(kind, value))} if all(map(math.isfinite, value)) else {}
        elif math.isfinite(value):
            cell[name] = kind(value)
    return cell


_POOLERS: dict[str, Callable[[Section, Stack], tuple[Fields, Fields]]] = {
    MOMENTS: _moments,
    BINS: _bins,
    RATIO: _ratio,
    WEIGHTED: _weighted,
    CORRELATION: _correlation,
}
