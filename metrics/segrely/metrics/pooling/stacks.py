"""Sites' cells as arrays. A thousand results fit in memory so, and are pooled in one go."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from segrely.core.image.volume import Array, Mask
from segrely.core.task.task import Task
from segrely.metrics.case.records import BIN_ROWS, FIRST_BIN
from segrely.metrics.decisions.strata import REVIEW_COSTS
from segrely.metrics.scores.reliability import BINS
from segrely.metrics.statistics.intervals import mean_ends, rise_ends, usual_ends
from segrely.metrics.summaries.missing_predictions import worst_difference
from segrely.schemas.predictors import primary
from segrely.schemas.results.metrics import HISTOGRAM_BINS, largest_values
from segrely.schemas.results.sections import RATIO, RESULTS_VERSION, Place, Section

# One copy of each place, which all results share.
_PLACES: dict[Place, Place] = {}


@dataclass(frozen=True, eq=False)
class Cells:
    """One section of one file: a row for each place, and in `values` an array for each field."""

    places: list[Place]
    values: Mapping[str, Array]
    # Withheld, or null for want of a map. Undefined values are no loss.
    is_lacking: Mask
    # From a submission, which leaves out cells that the site has.
    is_partial: bool = False

    @cached_property
    def index(self) -> dict[Place, int]:
        return {place: number for number, place in enumerate(self.places)}


def cells_of(
    section: Section, tree: Mapping[str, Any], budgets: int, *, is_partial: bool = False
) -> Cells:
    """The tree has passed its schema. Raises ValueError if its numbers cannot be right."""
    found = list(section.cells(tree))
    cells = [cell for _, cell in found]
    numbers = ("n", *section.numbers)
    table = np.array([[cell.get(name) for name in numbers] for cell in cells], float)
    values = dict(zip(numbers, table.reshape(len(cells), len(numbers)).T, strict=True))
    for name in section.lists:
        blank = [math.nan] * _width(section, name, budgets)
        rows = [cell.get(name) or blank for cell in cells]
        if any(len(row) != len(blank) for row in rows):
            raise ValueError(f"each {name} must hold {len(blank)} numbers")
        values[name] = np.array(rows, float).reshape(len(cells), len(blank))
    if any(np.isinf(each).any() for each in values.values()):
        raise ValueError("it holds an infinite number")
    if "sd" in values:
        is_spread = (values["n"] > 1) & ~np.isnan(values["mean"])
        if not (values["sd"][is_spread] >= 0).all():
            raise ValueError("a mean of several values has no SD")
    is_lacking = np.array([cell.get("reason", "undefined") != "undefined" for cell in cells], bool)
    return Cells(
        [_PLACES.setdefault(place, place) for place, _ in found], values, is_lacking, is_partial
    )


def _width(section: Section, name: str, budgets: int) -> int:
    fixed = {"histogram": HISTOGRAM_BINS, **dict.fromkeys(BIN_ROWS, BINS - FIRST_BIN)}
    return fixed.get(name, len(REVIEW_COSTS) if "miss_cost" in section.levels else budgets)


@dataclass(frozen=True, eq=False)
class SiteResult:
    """One model's result at one site."""

    site: str
    model: str
    cohort: Mapping[str, int | None]
    inference: Mapping[str, Any] | None
    sections: Mapping[str, Cells]
    # Equal for the same references. Version 1 has none.
    cohort_check: int | None = None
    format_version: int = RESULTS_VERSION

    @property
    def predictor(self) -> str:
        """The one whose mask the model submitted."""
        return primary(place[0] for place in self.sections["scores"].places)

    @property
    def has_penalised_effects(self) -> bool:
        """Whether its changes count missing masks as falls, as before version 3."""
        return self.format_version < 3 and bool(self.cohort["missing_predictions"])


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

    def worst(self, place: Place) -> float:
        """The least favourable value of an effect's pair. Without a metric it is a loss of Dice."""
        return worst_difference(place[-1], self._task) if "metric" in self.section.levels else 1

    def at(self, place: Place) -> dict[str, Array]:
        """Each field by site; all NaN if no site has that cell."""
        if place not in self.index:
            return {name: np.full(len(each), np.nan) for name, each in self.values.items()}
        return {name: each[:, self.index[place]] for name, each in self.values.items()}

    def with_intervals(self, place: Place) -> dict[str, Array]:
        """`at`, with intervals from the moments: a submission has none of its own."""
        cell, main = self.at(place), self.section.fields[0]
        is_rise, largest = self.section.pooling == RATIO, np.array(self.largest(place))
        ends = {main: rise_ends(cell) if is_rise else mean_ends(cell, largest)}
        ends["usual"] = ends[main] if is_rise else usual_ends(cell, largest)
        for name, (low, high) in ends.items():
            cell |= {f"{name}_low": low, f"{name}_high": high}
        return cell
