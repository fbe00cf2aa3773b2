"""Where a model fails silently: its Dice clearly falls, and its confidence does not notice."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from segrely.core.image.volume import Array
from segrely.metrics.pooling.stacks import Stack
from segrely.metrics.statistics.verdicts import (
    NOTABLE_RISE_PERCENT,
    YES,
    fall_verdict,
    rise_verdict,
)
from segrely.metrics.summaries.describe import ALL_REGIONS
from segrely.metrics.summaries.gap import welch_margin
from segrely.metrics.summaries.omissions import SIGNAL_LIMITS
from segrely.schemas.conditions import CLEAN
from segrely.schemas.study import Study

_SIGNALS = ("uncertainty", "disagreement")
_METRICS = ("dice", *_SIGNALS)
Row = dict[str, float]


def quiet_falls(
    stacks: Mapping[str, Stack], predictors: Sequence[str], study: Study, sites: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Clear falls whose `uncertainty_percent` is small, or None if the site did not send it.

    A corruption is judged against the site's clean scans, and those against the other sites.
    `predictors` are those of the masks that the model submitted at each site.
    """
    regions = ALL_REGIONS, study.regions[0]
    for condition in (each.name for each in study.conditions):
        by_predictor = {
            name: {m: _effects(stacks, (name, condition), regions, m) for m in _METRICS}
            for name in set(predictors)
        }
        for number, site in enumerate(sites):
            effects = by_predictor[predictors[number]]
            if fall_verdict(change := effects["dice"](number)) != YES:
                continue
            row: dict[str, Any] = {"site": site, "condition": condition}
            row["dice_change"] = change["mean"]
            for name in _SIGNALS:
                rise = effects[name](number)
                is_known = not math.isnan(rise["percent"])
                row[f"{name}_percent"] = rise["percent"] if is_known else None
                row[f"{name}_noticed"] = rise_verdict(rise) if is_known else None
            if (row["uncertainty_percent"] or 0) < NOTABLE_RISE_PERCENT:
                yield row


def _effects(
    stacks: Mapping[str, Stack], place: tuple[str, str], regions: tuple[str, str], metric: str
) -> Callable[[int], Row]:
    """A site's, over all regions or, where it withheld that, in the first region."""
    main, is_clean = "mean" if metric == "dice" else "percent", place[1] == CLEAN.name
    if is_clean:
        places = {"scores_all_regions": place, "scores": (*place, regions[1])}
        cells = [
            stacks[name].at((*at, metric)) | {"missing": stacks[name].at((*at, "dice"))["missing"]}
            for name, at in places.items()
        ]
        cells = [cell | _as_baseline(cell, SIGNAL_LIMITS.get(metric, 1)) for cell in cells]
    else:
        stack = stacks["change" if metric == "dice" else "rise"]
        cells = [stack.with_intervals((*place, region, metric)) for region in regions]

    def at_site(site: int) -> Row:
        for cell in cells:
            own = {name: float(values[site]) for name, values in cell.items() if values.ndim == 1}
            effect = own | _against_others(cell, site) if is_clean else own
            if not math.isnan(effect[main]):
                break
        return effect

    return at_site


def _as_baseline(cell: Mapping[str, Array], best: float) -> dict[str, Array]:
    """Each site's mean and its error, with `best` for the 0 that a missing prediction scored."""
    n, mean, sd, missing = cell["n"], cell["mean"], cell["sd"], np.nan_to_num(cell["missing"])
    with np.errstate(divide="ignore", invalid="ignore"):
        raised = mean + best * missing / n
        squares = (n - 1) * sd**2 + n * (mean**2 - raised**2) + missing * best**2
        scale = np.sqrt(squares.clip(min=0) / (n - 1)) / sd
    se = cell["se"] * np.where((missing > 0) & (sd > 0), scale, 1)
    return {"baseline": np.where(missing, raised, mean), "baseline_se": se}


def _against_others(cell: Mapping[str, Array], site: int) -> Row:
    """The site's mean against that of all other cases, as a difference and as a rise."""
    others = ~np.isnan(cell["mean"] + cell["se"]) & (np.arange(cell["mean"].size) != site)
    own, difference, margin, ratio, factor = float(cell["mean"][site]), *[math.nan] * 4
    patients = [float(cell["patients"][site]), float(cell["patients"][others].sum())]
    if others.any() and not math.isnan(own):
        shares = cell["n"][others] / cell["n"][others].sum()
        rest = float(shares @ cell["baseline"][others])
        variances = [
            float(cell["se"][site] ** 2),
            float(((shares * cell["baseline_se"][others]) ** 2).sum()),
        ]
        difference, margin = own - rest, welch_margin(variances, patients)
        if own > 0 and rest > 0:
            relative = [variances[0] / own**2, variances[1] / rest**2]
            ratio, factor = own / rest, math.exp(min(welch_margin(relative, patients), 100))
    return {
        "patients": min(patients),
        **{"mean": difference, "mean_low": difference - margin, "mean_high": difference + margin},
        "percent": 100 * (ratio - 1),
        **{"percent_low": 100 * (ratio / factor - 1), "percent_high": 100 * (ratio * factor - 1)},
    }
