"""Where a model fails silently: its Dice clearly falls, and its confidence does not notice."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from segrely.core.volume import Array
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


def silent_failures(
    stacks: Mapping[str, Stack], predictor: str, conditions: Sequence[str], sites: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """A corruption is judged against the site's clean scans, and those against the other sites."""
    for condition in conditions:
        for number, site in enumerate(sites):
            change, rises = _effects(stacks, predictor, condition, number)
            doubt = rises["uncertainty"]
            is_flat = rise_verdict(doubt) != YES and doubt["percent"] < NOTABLE_RISE_PERCENT
            if fall_verdict(change) == YES and is_flat:
                row: dict[str, Any] = {"site": site, "condition": condition}
                row["dice_change"] = change["mean"]
                for name, rise in rises.items():
                    is_known = not math.isnan(rise["percent"])
                    row[f"{name}_percent"] = rise["percent"] if is_known else None
                    row[f"{name}_noticed"] = rise_verdict(rise) if is_known else None
                yield row


def _effects(
    stacks: Mapping[str, Stack], predictor: str, condition: str, site: int
) -> tuple[Row, dict[str, Row]]:
    if condition == CLEAN.name:
        cells = {
            m: stacks["scores_all_regions"].at((predictor, condition, m))
            for m in ("dice", *_SIGNALS)
        }
        return _against_others(cells["dice"], site)[0], {
            name: _against_others(cells[name], site)[1] for name in _SIGNALS
        }

    def own(section: str, metric: str) -> Row:
        found = stacks[section].at((predictor, condition, ALL_REGIONS, metric))
        return {name: float(values[site]) for name, values in found.items()}

    return own("change", "dice"), {name: own("rise", name) for name in _SIGNALS}


def _against_others(cell: Mapping[str, Array], site: int) -> tuple[Row, Row]:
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
    size = {"patients": min(patients)}
    return (
        size
        | {"mean": difference, "mean_low": difference - margin, "mean_high": difference + margin},
        size
        | {"percent": 100 * (ratio - 1)}
        | {"percent_low": 100 * (ratio / factor - 1), "percent_high": 100 * (ratio * factor - 1)},
    )
