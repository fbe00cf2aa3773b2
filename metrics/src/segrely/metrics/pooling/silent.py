"""Where a model fails silently: its Dice clearly falls, and its confidence does not notice."""

import math
from collections.abc import Iterator, Mapping, Sequence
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

_SIGNALS = ("uncertainty", "disagreement")
Row = dict[str, float]


def quiet_falls(
    stacks: Mapping[str, Stack], predictor: str, conditions: Sequence[str], sites: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Clear falls whose `uncertainty_percent` is small, or None if the site did not send it.

    A corruption is judged against the site's clean scans, and those against the other sites.
    """
    for condition in conditions:
        for number, site in enumerate(sites):
            change = _effect(stacks, (predictor, condition), "dice", number)
            if fall_verdict(change) != YES:
                continue
            row: dict[str, Any] = {"site": site, "condition": condition}
            row["dice_change"] = change["mean"]
            for name in _SIGNALS:
                rise = _effect(stacks, (predictor, condition), name, number)
                is_known = not math.isnan(rise["percent"])
                row[f"{name}_percent"] = rise["percent"] if is_known else None
                row[f"{name}_noticed"] = rise_verdict(rise) if is_known else None
            if (row["uncertainty_percent"] or 0) < NOTABLE_RISE_PERCENT:
                yield row


def _effect(stacks: Mapping[str, Stack], place: tuple[str, str], metric: str, site: int) -> Row:
    """Over all regions or, where the site withheld that, in the whole tumour."""
    is_dice = metric == "dice"
    for region in (ALL_REGIONS, "WT"):
        if place[1] != CLEAN.name:
            cell = stacks["change" if is_dice else "rise"].at((*place, region, metric))
            effect = {name: float(values[site]) for name, values in cell.items()}
        elif region == ALL_REGIONS:
            effect = _against_others(stacks["scores_all_regions"].at((*place, metric)), site)
        else:
            effect = _against_others(stacks["scores"].at((*place, region, metric)), site)
        if not math.isnan(effect["mean" if is_dice else "percent"]):
            break
    return effect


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
