"""`sample_sizes.csv`: how many patients, or sites, would halve each of a report's intervals."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from segrely.metrics.statistics import sizes
from segrely.metrics.statistics.verdicts import FEWEST_PATIENTS

PATIENTS, SITES = "patients", "sites"
TYPICAL_SITE, DICE_DIFFERENCE = "typical_site", "dice_difference"
_SIZES = ("to_halve", "to_halve_low", "to_halve_high")
_FOUND = ("width", *_SIZES, "width_then")
COLUMNS = ("model", "figure", "of", "interval", "unit", "size", *_FOUND, "i2")
# However many patients the same sites add, an interval keeps the square root of I² of its width.
MOST_I2_TO_HALVE = 0.25

Row = Mapping[str, Any]


class Shown(NamedTuple):
    """An interval that a report shows. `low` and `high` are Student's, even for a bounded one."""

    model: str
    figure: str
    # Its region, corruption or the like.
    of: str
    # One of those in `sizes`.
    shape: str
    estimate: float
    low: float
    high: float
    size: float
    # That of a bounded interval. A site's rests on each patient's score, and not on the moments.
    width: float = math.nan
    unit: str = PATIENTS
    i2: float = math.nan


def halving_table(intervals: Iterable[Shown]) -> pd.DataFrame:
    """A row with `COLUMNS` for each interval that has a width. Absurd sizes are left empty."""
    fewest = {PATIENTS: FEWEST_PATIENTS, SITES: 2}
    known = [e for e in intervals if e.size >= fewest[e.unit] and 1e-9 < e.high - e.low < math.inf]
    table = pd.DataFrame(known, columns=list(Shown._fields))
    found = np.full((5, len(table)), np.nan)
    for (shape, unit), rows in table.groupby(["shape", "unit"]).indices.items():
        estimate, low, high, now, shown = np.array([known[row][4:9] for row in rows], float).T
        sd = sizes.spread_behind(shape, estimate, low, high, now)
        needed = sizes.to_halve(shape, estimate, sd, now, of_sites=unit == SITES)
        needed[np.isinf(needed)] = np.nan
        widths = sizes.width_at(shape, estimate, sd, np.array([now, needed[0]]))
        widths *= np.where(np.isnan(shown), 1, shown / widths[0])
        found[:, rows] = [widths[0], *needed, widths[1]]
    named = table["shape"].where(table["shape"] == sizes.BOUNDED, sizes.USUAL)
    table["interval"] = named.where(table["unit"] == PATIENTS, TYPICAL_SITE)
    table = table.assign(**dict(zip(_FOUND, found, strict=True)))
    return table[list(COLUMNS)].astype(dict.fromkeys(("size", *_SIZES), "Int64"))


def of_score(model: str, figure: str, of: str, cell: Row) -> Iterator[Shown]:
    """The intervals of a mean score from 0 to 1, from a site's row or a pooled cell."""
    usual = Shown(model, figure, of, sizes.USUAL, *_figures(cell, "mean", "usual"))
    _, low, high, _ = _figures(cell, "mean", "mean")
    yield from (usual, usual._replace(shape=sizes.BOUNDED, width=high - low))
    yield from _of_typical_site(usual, cell)


def of_difference(model: str, figure: str, of: str, cell: Row) -> Iterator[Shown]:
    """The same for a mean change or difference."""
    yield (usual := Shown(model, figure, of, sizes.DIFFERENCE, *_figures(cell, "mean", "mean")))
    yield from _of_typical_site(usual, cell)


def of_rise(model: str, figure: str, of: str, cell: Row) -> Iterator[Shown]:
    """The same for a rise in percent."""
    yield (usual := Shown(model, figure, of, sizes.RISE, *_figures(cell, "percent", "percent")))
    yield from _of_typical_site(usual, cell)


def pairs_table(tests: Sequence[Row]) -> pd.DataFrame:
    """The table of Dice, from all paired tests of models on clean scans.

    A difference that is not established is `unclear`, and gets its `patients_to_settle`.
    """
    own = (test for test in tests if test["metric"] == "dice")
    dice = {(pair_name(test["first"], test["second"]), test["region"]): test for test in own}
    table = halving_table(
        each
        for (pair, region), test in dice.items()
        for each in of_difference(pair, DICE_DIFFERENCE, region, test)
    )
    rows = [dice[place] for place in zip(table["model"], table["of"], strict=True)]
    p, p_holm, now = (np.array([r[key] for r in rows], float) for key in ("p", "p_holm", PATIENTS))
    is_open = (p_holm > sizes.PAIRED_LEVEL) & (table["unit"] == PATIENTS).to_numpy()
    others = sum(test["p_holm"] > sizes.PAIRED_LEVEL for test in tests)
    needed = np.full(len(table), np.nan)
    needed[is_open] = sizes.to_tell_apart(p[is_open], now[is_open], others)
    needed[np.isinf(needed)] = np.nan
    return table.assign(unclear=is_open, patients_to_settle=pd.array(needed, "Int64"))


def pair_name(first: str, second: str) -> str:
    """What stands for the model in the row of a difference between two."""
    return f"{first} minus {second}"


def _of_typical_site(usual: Shown, cell: Row) -> Iterator[Shown]:
    if isinstance(fit := cell.get("random_effects"), Mapping):
        mean, low, high, i2 = (fit.get(name, math.nan) for name in ("mean", "low", "high", "i2"))
        yield Shown(*usual[:4], mean, low, high, cell[SITES], unit=SITES, i2=i2)


def _figures(cell: Row, field: str, ends: str) -> tuple[float, float, float, float]:
    estimate, low, high = (
        cell.get(name, math.nan) for name in (field, f"{ends}_low", f"{ends}_high")
    )
    return estimate, low, high, cell.get(PATIENTS, 0)
