"""The pooled cells of one section, from all sites' cells in one go."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

from segrely.core.image.volume import Array
from segrely.core.task.task import Task
from segrely.metrics.pooling.reading import Cells
from segrely.metrics.statistics import intervals, subgroups
from segrely.metrics.statistics.significance import holm, sign_test_p
from segrely.metrics.summaries import missing_predictions
from segrely.schemas.results import sections
from segrely.schemas.results.metrics import HISTOGRAM_EDGES, largest_values
from segrely.schemas.results.sections import RARE_REGIONS, WITHHELD, Place, Section, put
from segrely.schemas.results.submission import COUNTS

Fields = dict[str, Array]
_COUNTS = (*COUNTS, "sites", "voxels", "correct", "compared")
_SUBGROUPS = ("population", "group")
_ESTIMATES = (
    *("mean", "low", "high", "prediction_low", "prediction_high"),
    *("leave_one_out_low", "leave_one_out_high"),
)


class Stack:
    """One section over all sites. Arrays are (site, place, ...), and NaN where there is nothing."""

    def __init__(self, section: Section, by_site: Sequence[Cells | None], task: Task) -> None:
        self.section, self._task, self._largest = section, task, largest_values(task)
        self.is_partial = np.array([cells is not None and cells.is_partial for cells in by_site])
        given = [cells for cells in by_site if cells is not None]
        self.places = list(dict.fromkeys(place for cells in given for place in cells.places))
        self.index = {place: number for number, place in enumerate(self.places)}
        shape = len(by_site), len(self.places)
        self.values = {
            name: np.full((*shape, *each.shape[1:]), np.nan)
            for name, each in given[0].values.items()
        }
        self.is_lacking, self.is_absent = np.ones(shape, bool), np.ones(shape, bool)
        for site, cells in enumerate(by_site):
            if cells is not None:
                is_alike = cells.places == self.places
                at = slice(None) if is_alike else [self.index[place] for place in cells.places]
                for name, each in cells.values.items():
                    self.values[name][site, at] = each
                self.is_lacking[site] = False
                self.is_lacking[site, at], self.is_absent[site, at] = cells.is_lacking, False
        n = self.values["n"]
        patients = self.values.get("patients", n)
        self.values["patients"] = np.where(np.isnan(patients), n, patients)
        if "sd" in self.values:
            plain = self.values["sd"] / np.sqrt(np.maximum(n, 1))
            self.values["se"] = np.where(self.values["patients"] == n, plain, self.values["se"])

    def largest(self, place: Place) -> float:
        """The bound of that cell's values, or NaN."""
        return self._largest.get(place[-1], math.nan) if self.section.holds_scores else math.nan

    def worst(self) -> Array:
        """By place, a pair's least favourable value. Without a metric it is a loss of Dice."""
        if "metric" not in self.section.levels:
            return np.ones(len(self.places))
        metrics = [place[-1] for place in self.places]
        return np.array([missing_predictions.worst_difference(m, self._task) for m in metrics])

    def at(self, place: Place) -> dict[str, Array]:
        """Each field by site; all NaN if no site has that cell."""
        if place not in self.index:
            return {name: np.full(len(each), np.nan) for name, each in self.values.items()}
        return {name: each[:, self.index[place]] for name, each in self.values.items()}

    def with_intervals(self, place: Place) -> dict[str, Array]:
        """`at`, with intervals from the moments: a submission has none of its own."""
        cell, main = self.at(place), self.section.fields[0]
        is_rise, largest = self.section.pooling == sections.RATIO, np.array(self.largest(place))
        ends = {main: intervals.rise_ends(cell) if is_rise else intervals.mean_ends(cell, largest)}
        ends["usual"] = ends[main] if is_rise else intervals.usual_ends(cell, largest)
        for name, (low, high) in ends.items():
            cell |= {f"{name}_low": low, f"{name}_high": high}
        return cell


def pooled_tree(stack: Stack, sites: Sequence[str]) -> dict[str, Any]:
    """Pool each cell of a section. It counts the sites that it covers, and names the others."""
    tree: dict[str, Any] = {}
    if not stack.places:
        return tree
    with np.errstate(divide="ignore", invalid="ignore"):
        fields, random = _POOLERS[stack.section.pooling](stack)
    if "wins" in fields:
        fields["p_holm"] = _holm_by_condition(stack, fields["p"])
    is_lacking = stack.is_lacking | _absent_without_cause(stack)
    if RARE_REGIONS in stack.values:
        is_lacking |= stack.values[RARE_REGIONS] > 0
        fields[RARE_REGIONS] = _if_any(stack.values[RARE_REGIONS])
    columns, random_columns = ({k: v.tolist() for k, v in e.items()} for e in (fields, random))
    for number, place in enumerate(stack.places):
        cell = _cell(columns, number)
        if "histogram" in cell:
            cell["approximate_median"] = _approximate_median(cell["histogram"], place[-1])
        if cell["sites"] > 1 and (estimates := _cell(random_columns, number)):
            cell["random_effects"] = estimates
        if lacking := np.flatnonzero(is_lacking[:, number]).tolist():
            cell["lacking"] = [sites[site] for site in lacking]
        if (main := stack.section.fields[0]) not in cell:
            is_withheld = np.isnan(stack.values["n"][~stack.is_absent[:, number], number]).any()
            cell |= {main: None, "reason": WITHHELD if is_withheld else "undefined"}
        put(tree, place, cell)
    return tree


def _approximate_median(histogram: Sequence[int], metric: str) -> float:
    """The median, interpolated within its bin, and so wrong by up to that bin's width."""
    counts, edges = np.array(histogram), HISTOGRAM_EDGES[metric]
    ends = np.cumsum(counts)
    middle = int(np.searchsorted(ends, ends[-1] / 2))
    share = 1 - (ends[middle] - ends[-1] / 2) / counts[middle]
    return float(edges[middle] + share * (edges[middle + 1] - edges[middle]))


def site_variances(values: Mapping[str, Array]) -> Array:
    """The variance of each site's mean. One without a spread borrows that of all sites."""
    n = _counts(values["n"], values["mean"])
    within = np.nansum((n - 1) * values["sd"] ** 2, axis=0) / np.maximum(n - 1, 0).sum(axis=0)
    squares = n * (values["mean"] - _mean(values["mean"], n)) ** 2
    between = np.nansum(squares, axis=0) / n.sum(axis=0)
    borrowed = np.fmax(np.where(within > 1e-24, within, between), 1e-24) / n
    return np.where(n > 0, np.where(values["se"] > 1e-12, values["se"] ** 2, borrowed), np.nan)


def _absent_without_cause(stack: Stack) -> Array:
    """A site need not have every subgroup, nor errors of every kind, but it must have the maps."""
    is_subgroups = stack.section.levels[0] in _SUBGROUPS
    if stack.section.pooling != sections.WEIGHTED and not is_subgroups:
        return stack.is_absent
    firsts, absent = np.array([place[0] for place in stack.places]), stack.is_absent.copy()
    for own in (firsts == name for name in np.unique(firsts)):
        has_none = absent[:, own].all(axis=1, keepdims=True)
        absent[:, own] &= ~has_none if is_subgroups else has_none | stack.is_partial[:, None]
    return absent


def _moments(stack: Stack) -> tuple[Fields, Fields]:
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
    if stack.section.holds_scores:
        fields |= _bounded_ends(stack, n, fields)
    if "missing" in values:
        fields["missing"] = _if_any(values["missing"])
    if "missing" in values and not stack.section.holds_scores:
        fields["worst_case"] = missing_predictions.worst_mean(fields, stack.worst())
    if "harmed" in values:
        # Unknown if any site that counts did not send it.
        harmed = np.where(n > 0, values["harmed"], 0).sum(axis=0)
        fields["harmed"] = np.where(total > 0, harmed, np.nan)
    if "histogram" in values:
        histogram = np.nansum(values["histogram"], axis=0)
        has_all = (histogram.sum(axis=1) == total) & (total > 0)
        has_all &= [place[-1] in HISTOGRAM_EDGES for place in stack.places]
        fields["histogram"] = np.where(has_all[:, None], histogram, np.nan)
    random = intervals.random_effects(values["mean"], variances)
    if "wins" in values:
        wins, losses = (np.nansum(values[name], axis=0) for name in ("wins", "losses"))
        p = np.where(total > 0, sign_test_p(wins, losses), np.nan)
        fields |= {"wins": wins, "losses": losses, "p": p}
    else:
        del random["p"]
    return fields, random


@np.errstate(divide="ignore", invalid="ignore")
def spread_of_patients(values: Mapping[str, Array], n: Array, pooled: Fields) -> Array:
    """The SD between all sites' patients, from each site's `values` and count `n`."""
    own, patients = values["patients"], pooled["patients"]
    within = np.nan_to_num((own - 1) * own * values["se"] ** 2)
    squares = (n / own) ** 2 * (within + own * (values["mean"] - pooled["mean"]) ** 2)
    return np.asarray(np.sqrt(np.nansum(squares, axis=0) / (patients - 1)) * patients / pooled["n"])


def _bounded_ends(stack: Stack, n: Array, pooled: Fields) -> Fields:
    """The usual interval, and Gaffke's where a score has bounds, as of one site with them all."""
    patients, sd = pooled["patients"], spread_of_patients(stack.values, n, pooled)
    largest = np.array([stack.largest(place) for place in stack.places])
    ends = intervals.gaffke_ends_by_moments(patients, pooled["mean"], sd, largest)
    usual = intervals.usual_ends(pooled | {"se": sd / np.sqrt(patients)}, largest)
    low, high = np.where(np.isnan(largest), usual, ends)
    return {"mean_low": low, "mean_high": high, "usual_low": usual[0], "usual_high": usual[1]}


def _bins(stack: Stack) -> tuple[Fields, Fields]:
    values = stack.values
    totals = {name: np.nansum(values[name], axis=0) for name in stack.section.lists}
    gaps = np.abs(totals["confidence"] - totals["correct"]).sum(axis=1)
    sizes = _sizes(_counts(values["n"], values["ece"]))
    missing = np.nansum(values["lost"], axis=0)
    ece = (gaps + missing) / (totals["voxels"].sum(axis=1) + missing)
    return sizes | {"ece": ece, **totals}, {}


def _ratio(stack: Stack) -> tuple[Fields, Fields]:
    """The ratio of the two pooled means, with the delta method on its logarithm."""
    values = stack.values
    counts = [_counts(values[f"{side}n"], values[f"{side}mean"]) for side in ("", "clean_")]
    above, below = _mean(values["mean"], counts[0]), _mean(values["clean_mean"], counts[1])
    shares = counts[0] / counts[0].sum(axis=0) / above, counts[1] / counts[1].sum(axis=0) / below
    variances = intervals.variance_of_difference(values, *shares)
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
    limits = [missing_predictions.SIGNAL_LIMITS.get(place[-1], math.nan) for place in stack.places]
    means = fields | {"mean": above, "clean_mean": below}
    fields["worst_case"] = missing_predictions.worst_rise(means, np.array(limits))
    logs = np.log(values["mean"] / values["clean_mean"])
    own = intervals.variance_of_difference(values, 1 / values["mean"], 1 / values["clean_mean"])
    random = intervals.random_effects(np.where(np.isfinite(logs), logs, np.nan), own.clip(1e-12))
    return fields, _transformed(random, lambda each: 100 * np.expm1(each.clip(max=100)))


def _weighted(stack: Stack) -> tuple[Fields, Fields]:
    values = stack.values
    main = values[stack.section.fields[0]]
    fields = _sizes(_counts(values["n"], main if main.ndim == 2 else main[..., 0]))
    for name, (preferred, *others) in stack.section.weights.items():
        weights = values[preferred]
        for other in others:
            weights = np.where(np.isnan(weights), values[other], weights)
        weights = weights if values[name].ndim == 2 else weights[..., None]
        fields[name] = _mean(values[name], _counts(weights, values[name]))
    return fields, {}


def _correlation(stack: Stack) -> tuple[Fields, Fields]:
    """Within-site correlations, averaged as Fisher's z."""
    values = stack.values
    z = np.arctanh(values["rho"].clip(-0.9999, 0.9999))
    weights = _counts(values["n"] - 3 - values["controls"], z) / intervals.RANK_VARIANCE
    mean, margin = _mean(z, weights), stats.norm.ppf(0.975) / np.sqrt(weights.sum(axis=0))
    ends = {"rho": mean, "rho_low": mean - margin, "rho_high": mean + margin}
    fields = _sizes(_counts(values["n"], z)) | {name: np.tanh(each) for name, each in ends.items()}
    return fields, _transformed(intervals.random_effects(z, 1 / weights), np.tanh)


def _contrasts(stack: Stack) -> tuple[Fields, Fields]:
    return subgroups.within_sites(stack.values), {}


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
    if patients is not None:
        sizes["patients"] = np.where(n > 0, patients, 0).sum(axis=0)
    return sizes


def _margin(variances: Array, patients: Array) -> Array:
    """Half the 95% interval of a sum over these sites, with Satterthwaite's degrees of freedom."""
    total = np.nansum(variances, axis=0)
    freedom = total**2 / np.nansum(variances**2 / np.maximum(patients - 1, 1), axis=0)
    margin = np.where(total > 0, stats.t.ppf(0.975, freedom) * np.sqrt(total), 0)
    return np.where(np.isnan(variances).all(axis=0), np.nan, margin)


def _holm_by_condition(stack: Stack, p: Array) -> Array:
    conditions = np.array(
        [place[stack.section.levels.index("condition")] for place in stack.places]
    )
    adjusted = np.full(p.shape, np.nan)
    for condition in np.unique(conditions):
        adjusted[conditions == condition] = holm(p[conditions == condition])
    return adjusted


def _cell(columns: Mapping[str, list[Any]], number: int) -> dict[str, Any]:
    cell: dict[str, Any] = {}
    for name, column in columns.items():
        value, kind = column[number], int if name in _COUNTS else float
        if isinstance(value, list):
            cell |= {name: list(map(kind, value))} if all(map(math.isfinite, value)) else {}
        elif math.isfinite(value):
            cell[name] = kind(value)
    return cell


_POOLERS = {
    sections.MOMENTS: _moments,
    sections.BINS: _bins,
    sections.CONTRASTS: _contrasts,
    sections.RATIO: _ratio,
    sections.WEIGHTED: _weighted,
    sections.CORRELATION: _correlation,
}
