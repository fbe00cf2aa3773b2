"""The table of how many patients, or sites, would halve each of a report's main intervals."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from segrely.metrics.pooling.combining import Stack, pooled_tree
from segrely.metrics.pooling.reading import SiteFile
from segrely.metrics.statistics import sizes
from segrely.metrics.summaries.describe import ALL_REGIONS, records
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictors import primary
from segrely.schemas.results.metrics import JUDGED_SIGNALS
from segrely.schemas.results.sections import RESULT_SECTIONS
from segrely.schemas.study import Study

PATIENTS, SITES = "patients", "sites"
TYPICAL_SITE = "typical_site"
DICE_CHANGE, DICE_DIFFERENCE = "dice_change", "dice_difference"
_SIZES = ("to_halve", "to_halve_low", "to_halve_high")
COLUMNS = ("model", "figure", "of", "interval", "unit", "size", "width", *_SIZES, "width_then")

Tree = Mapping[str, Any]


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
    unit: str = PATIENTS


def halving_table(intervals: Iterable[Shown]) -> pd.DataFrame:
    """A row with `COLUMNS` for each interval that has a width. Absurd sizes are left empty."""
    known = [each for each in intervals if each.size > 1 and math.isfinite(each.high - each.low)]
    table = pd.DataFrame(known, columns=list(Shown._fields))
    found = np.full((5, len(table)), np.nan)
    for (shape, unit), rows in table.groupby(["shape", "unit"]).indices.items():
        estimate, low, high, now = np.array([known[row][4:8] for row in rows], float).T
        sd = sizes.spread_behind(shape, estimate, low, high, now)
        needed = sizes.to_halve(shape, estimate, sd, now, of_sites=unit == SITES)
        needed[np.isinf(needed)] = np.nan
        widths = sizes.width_at(shape, estimate, sd, np.array([now, needed[0]]))
        found[:, rows] = [widths[0], *needed, widths[1]]
    named = table["shape"].where(table["shape"] == sizes.BOUNDED, sizes.USUAL)
    table["interval"] = named.where(table["unit"] == PATIENTS, TYPICAL_SITE)
    table = table.assign(**dict(zip(COLUMNS[-5:], found, strict=True)))
    table = table.loc[table["width"] > 1e-9, list(COLUMNS)].reset_index(drop=True)
    return table.astype(dict.fromkeys(("size", *_SIZES), "Int64"))


def intervals_of_site(result: SiteFile, study: Study) -> Iterator[Shown]:
    """Those of a site's report, from what it sends, as if it were pooled alone."""
    trees = {
        name: pooled_tree(Stack(RESULT_SECTIONS[name], [cells], study.task), [result.site])
        for name, cells in result.sections.items()
    }
    return intervals_of_model(result.model, trees, study)


def intervals_of_model(model: str, trees: Mapping[str, Tree], study: Study) -> Iterator[Shown]:
    """Those of the submitted mask: Dice and ECE on clean scans, and each corruption's effects."""
    predictor = primary(trees["scores"])
    for metric in ("dice", "ece"):
        cells = {ALL_REGIONS: _at(trees["scores_all_regions"], predictor, CLEAN.name, metric)}
        cells |= {r: _at(trees["scores"], predictor, CLEAN.name, r, metric) for r in study.regions}
        for region, cell in cells.items():
            for shape in (sizes.USUAL, sizes.BOUNDED):
                yield Shown(model, metric, region, shape, *_figures(cell, "mean", "usual"))
            yield _of_typical_site(model, metric, region, sizes.USUAL, cell)
    for name in (condition.name for condition in study.conditions if condition != CLEAN):
        change = _at(trees["change"], predictor, name, ALL_REGIONS, "dice")
        yield Shown(model, DICE_CHANGE, name, sizes.DIFFERENCE, *_figures(change, "mean"))
        for signal, metric in JUDGED_SIGNALS.items():
            rise = _at(trees["rise"], predictor, name, ALL_REGIONS, metric)
            yield Shown(model, f"{signal}_rise", name, sizes.RISE, *_figures(rise, "percent"))


def intervals_of_tests(tests: pd.DataFrame) -> Iterator[Shown]:
    """Those of the differences in Dice between models on clean scans, at one site."""
    for row in records(tests[(tests["condition"] == CLEAN.name) & (tests["metric"] == "dice")]):
        pair, figures = pair_name(row["first"], row["second"]), _figures(row, "mean")
        yield Shown(pair, DICE_DIFFERENCE, row["region"], sizes.DIFFERENCE, *figures)


def intervals_of_comparisons(compared: Tree) -> Iterator[Shown]:
    """The same across sites, from the tree of pooled comparisons."""
    for first, seconds in compared.items():
        for second, tree in seconds.items():
            for region, cells in _at(tree, CLEAN.name).items():
                names = pair_name(first, second), DICE_DIFFERENCE, region, sizes.DIFFERENCE
                yield Shown(*names, *_figures(_at(cells, "dice"), "mean"))
                yield _of_typical_site(*names, _at(cells, "dice"))


def pair_name(first: str, second: str) -> str:
    """What stands for the model in the row of a difference between two."""
    return f"{first} minus {second}"


def _of_typical_site(model: str, figure: str, of: str, shape: str, cell: Tree) -> Shown:
    mean, low, high = (
        _at(cell, "random_effects").get(k, math.nan) for k in ("mean", "low", "high")
    )
    return Shown(model, figure, of, shape, mean, low, high, cell.get(SITES, 0), SITES)


def _figures(cell: Tree, field: str, ends: str = "") -> tuple[float, float, float, float]:
    low, high = (cell.get(f"{ends or field}_{end}", math.nan) for end in ("low", "high"))
    return cell.get(field, math.nan), low, high, cell.get(PATIENTS, 0)


def _at(tree: Tree, *place: str) -> Tree:
    for key in place:
        tree = tree.get(key, {})
    return tree
