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
from segrely.schemas.conditions import CLEAN
from segrely.schemas.study import Study

_SIGNALS = ("uncertainty", "disagreement")
_METRICS = ("dice", *_SIGNALS)
Row = dict[str, float]


def quiet_falls(
    stacks: Mapping[str, Stack],
    predictor: str,
    study: Study,
    sites: Sequence[str],
    missing: Sequence[int],
) -> Iterator[dict[str, Any]]:
    """Clear falls whose `uncertainty_percent` is small, or None if the site did not send it.

    A corruption is judged against the site's clean scans, and those against the other sites.
    `missing` counts each site's missing predictions.
    """
    regions = ALL_REGIONS, study.regions[0]
    for condition in (each.name for each in study.conditions):
        effects = {m: _effects(stacks, (predictor, condition), regions, m) for m in _METRICS}
        for number, site in enumerate(sites):
            change = effects["dice"](number)
            if fall_verdict({"missing": missing[number]} | change) != YES:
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
        overall = stacks["scores_all_regions"].at((*place, metric))
        cells = [overall, stacks["scores"].at((*place, regions[1], metric))]
    else:
        stack = stacks["change" if metric == "dice" else "rise"]
        cells = [stack.with_intervals((*place, region, metric)) for region in regions]

    def at_site(site: int) -> Row:
        for cell in cells:
            own = {name: float(values[site]) for name, values in cell.items() if values.ndim == 1}
            if not math.isnan((effect := _against_others(cell, site) if is_clean else own)[main]):
                break
        return effect

    return at_site


def _against_others(cell: Mapping[str, Array], site: int) -> Row:
    """The site's mean against that of all other cases, as a difference and as a rise."""
    others = ~np.isnan(cell["mean"] + cell["se"]) & (np.arange(cell["mean"].size) != site)
    own, difference, margin, ratio, factor = float(cell["mean"][site]), *[math.nan] * 4
    patients = [float(cell["patients"][site]), float(cell["patients"][others].sum())]
    if others.any() and not math.isnan(own):
        shares = cell["n"][others] / cell["n"][others].sum()
        rest = float(shares @ cell["mean"][others])
        variances = [
            float(cell["se"][site] ** 2),
            float(((shares * cell["se"][others]) ** 2).sum()),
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
