"""The deferral tables of a site, from its cases' statistics. One case is in memory at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from segrely.core.image.probability_codes import FRACTION_STEPS
from segrely.core.image.volume import Array
from segrely.metrics.decisions import deferral_statistics, strata
from segrely.metrics.decisions.deferral_statistics import (
    CASE,
    DEFERRAL,
    EACH_CASE,
    JOINT,
    LEARNED,
    LEVELS,
    MEAN,
    MEASURES,
    MISSING,
    NO_SIGNAL,
    PATCH,
    RAW,
    SCORES,
    SITE,
    TOTALS,
    UNITS,
    VOXEL,
    DeferralStatistics,
    Key,
    SampleStatistics,
    Units,
    errors_and_the_rest,
    feature,
    measures,
    review,
)
from segrely.metrics.scores.reliability import UNCERTAINTY

# A case's patient, and its statistics. A patient's cases come together.
CaseStatistics = tuple[str, SampleStatistics]
Row = dict[str, Any]
# Per table: the columns of a statistic's key, those of its rows, and that of its positions.
_LAYOUTS: dict[str, tuple[Sequence[str], Sequence[str], str | None]] = {
    DEFERRAL: (("signal", "policy", "unit", "domain"), MEASURES, "budget"),
    strata.STRATA: (("signal", "stratum"), ("capture",), "budget"),
    strata.ERROR_SHARES: (("stratum",), ("share",), None),
    strata.CHOW: (("domain", "miss_cost"), ("deferred", "capture", "err"), "review_cost"),
    strata.SENSITIVITY: (("signal", "factor", "setting"), ("value",), None),
}


@dataclass
class _Sum:
    """A running total over cases, with their patients."""

    total: Any = 0
    n: int = 0
    patients: set[str] = field(default_factory=set)

    def add(self, values: Array, patient: str) -> None:
        """Add one case."""
        self.total, self.n = self.total + values, self.n + 1
        self.patients.add(patient)


@dataclass
class _Cell:
    """The totals of one predictor and region under one condition."""

    means: dict[Key, _Sum] = field(default_factory=lambda: defaultdict(_Sum))
    totals: _Sum = field(default_factory=_Sum)
    missing: _Sum = field(default_factory=_Sum)
    # By domain, of the cases that have errors in it. No other case adds to a capture.
    with_errors: dict[str, _Sum] = field(default_factory=lambda: defaultdict(_Sum))
    # By (domain, signal): the voxels and errors at each 16-bit level.
    levels: dict[Key, Array] = field(default_factory=dict)
    # By (domain, unit), and then also by (signal, policy): a piece for each case.
    units: dict[Key, list[Array]] = field(default_factory=lambda: defaultdict(list))
    scores: dict[Key, list[Array]] = field(default_factory=lambda: defaultdict(list))
    # By (domain, unit, signal): each fold's training table.
    training: dict[Key, Array] = field(default_factory=dict)

    def add(self, statistics: DeferralStatistics, patient: str, fold: int | None) -> None:
        """Add one case. With its fold, it also trains the learned policy."""
        if (MISSING,) in statistics:
            self.missing.add(statistics[MISSING,], patient)
            return
        self.totals.add(statistics[TOTALS,], patient)
        for (kind, *key), values in statistics.items():
            if kind == MEAN:
                self.means[*key,].add(values, patient)
            elif kind == LEVELS:
                if tuple(key) not in self.levels:
                    self.levels[*key,] = np.zeros((2, FRACTION_STEPS + 1), np.int64)
                counts = np.cumsum(values[0], dtype=np.intp)
                for row, found in zip(self.levels[*key,], values[1:], strict=True):
                    row[counts] += found
            elif kind == UNITS and key[1] != PATCH:
                if key[1] == CASE and values[1].any():
                    self.with_errors[key[0]].add(values, patient)
                owners = np.full(values.shape[1], len(self.totals.patients))
                self.units[*key,].append(np.vstack([values, owners]))
            elif kind == SCORES and key[1] != PATCH:
                self.scores[*key,].append(values.copy())
        for place, features, units in _learnable(statistics) if fold is not None else ():
            table = deferral_statistics.training_table(features, units.voxels, units.errors)
            if place not in self.training:
                self.training[place] = np.zeros((deferral_statistics.FOLDS, *table.shape))
            self.training[place][fold] += table

    def with_missing(self, found: _Sum) -> int:
        """Count a sum's patients, and those with a missing prediction."""
        return len(found.patients | self.missing.patients)

    def add_learned(
        self,
        statistics: DeferralStatistics,
        patient: str,
        weights: Mapping[Key, Array],
        budgets: Sequence[float],
    ) -> None:
        """Rank one case by the weights that were fitted without its fold."""
        for (domain, unit, signal), features, units in _learnable(statistics):
            logits = deferral_statistics.error_logits(weights[domain, unit, signal], features)
            if unit not in (VOXEL, PATCH):
                self.scores[domain, unit, signal, LEARNED].append(logits)
            elif statistics[TOTALS,][0]:
                outcome = measures(*review(logits, units, budgets), *statistics[TOTALS,])
                self.means[DEFERRAL, signal, LEARNED, unit, domain].add(outcome, patient)


def deferral_tables(
    read: Callable[[str], Iterable[CaseStatistics]],
    conditions: Sequence[str],
    budgets: Sequence[float],
    folds: Mapping[str, int] | None,
) -> dict[str, pd.DataFrame]:
    """Make the tables from each condition's statistics. With `folds`, a policy is learned."""
    frames = defaultdict(list)
    for condition in conditions:
        cells: dict[tuple[str, str], _Cell] = defaultdict(_Cell)
        for patient, by_cell in read(condition):
            for place, statistics in by_cell.items():
                cells[place].add(statistics, patient, folds[patient] if folds else None)
        if folds:
            fitted = {
                place: {
                    key: deferral_statistics.cross_fitted(tables)
                    for key, tables in cell.training.items()
                }
                for place, cell in cells.items()
            }
            for patient, by_cell in read(condition):
                for place, statistics in by_cell.items():
                    weights = {key: each[folds[patient]] for key, each in fitted[place].items()}
                    cells[place].add_learned(statistics, patient, weights, budgets)
        rows = defaultdict(list)
        for (predictor, region), cell in cells.items():
            keys = {"condition": condition, "predictor": predictor, "region": region}
            signals = sorted({signal for _, signal in cell.levels})
            for table, row in (*_mean_rows(cell, budgets), *_site_rows(cell, budgets)):
                if "domain" in row:
                    row["patients_with_errors"] = cell.with_missing(cell.with_errors[row["domain"]])
                for signal in signals if row.get("signal") == NO_SIGNAL else [row.get("signal")]:
                    rows[table].append(keys | row | ({"signal": signal} if signal else {}))
        for table, found in rows.items():
            frames[table].append(pd.DataFrame(found))
    return {name: _sorted(name, frames[name]) for name in _LAYOUTS}


def patient_folds(label_free: Mapping[str, Sequence[float]]) -> dict[str, int] | None:
    """Deal patients into folds, by values that depend on neither names nor references."""
    order = sorted(label_free, key=lambda patient: tuple(label_free[patient]))
    folds = {patient: place % deferral_statistics.FOLDS for place, patient in enumerate(order)}
    return folds if len(order) > 1 else None


def _learnable(statistics: DeferralStatistics) -> Iterator[tuple[Key, Array, Units]]:
    """By (domain, unit, signal), the units' two features."""
    for (kind, *key), values in statistics.items():
        if kind == JOINT:
            features = deferral_statistics.features_of_bins(np.cumsum(values[0], dtype=np.intp))
            yield (key[0], VOXEL, key[1]), features, _units(VOXEL, *values[1:].astype(np.intp))
        elif kind == SCORES and key[3] == RAW:
            domain, unit, signal, _ = key
            u = statistics[SCORES, domain, unit, UNCERTAINTY, RAW]
            features = np.stack([feature(signal, values), feature(UNCERTAINTY, u)])
            yield (domain, unit, signal), features, _units(unit, *statistics[UNITS, domain, unit])


def _units(unit: str, voxels: Array, errors: Array) -> Units:
    return Units(np.ones(voxels.size) if unit == CASE else voxels, voxels, errors)


def _mean_rows(cell: _Cell, budgets: Sequence[float]) -> Iterator[tuple[str, Row]]:
    for (table, *key), found in cell.means.items():
        names, fields, position = _LAYOUTS[table]
        shared: Row = dict(zip(names, key, strict=True))
        shared |= {"n": found.n, "patients": len(found.patients)}
        shared |= {"scope": EACH_CASE} if table == DEFERRAL else {}
        places = strata.REVIEW_COSTS if table == strata.CHOW else budgets
        total = found.total
        if table != strata.ERROR_SHARES and cell.missing.n:
            worst = cell.missing.n * np.array([[name in ("risk", "deferred")] for name in fields])
            total = total + (cell.missing.total if strata.FIX_RATE in key else worst)
            shared |= {"n": found.n + cell.missing.n, "patients": cell.with_missing(found)}
        for place, means in zip(places, (total / shared["n"]).T.tolist(), strict=False):
            row = shared | dict(zip(fields, means, strict=True))
            yield table, row | ({position: place} if position else {})


def _site_rows(cell: _Cell, budgets: Sequence[float]) -> Iterator[tuple[str, Row]]:
    if not cell.totals.n:
        return
    errors, voxels = map(int, cell.totals.total + cell.missing.total)
    n = cell.totals.n + cell.missing.n
    shared = {"scope": SITE, "n": n, "patients": cell.with_missing(cell.totals), "errors": errors}
    for key, scores, units, owners in _site_rankings(cell) if errors else ():
        outcome = measures(*review(scores, units, budgets), errors, voxels)
        for budget, values in zip(budgets, outcome.T.tolist(), strict=True):
            row = shared | dict(zip(_LAYOUTS[DEFERRAL][0], key, strict=True)) | {"budget": budget}
            if owners is not None:
                row["patients_deferred"] = _patients_deferred(scores, units, owners, budget)
            yield DEFERRAL, row | dict(zip(MEASURES, values, strict=True))


def _site_rankings(cell: _Cell) -> Iterator[tuple[Key, Array, Units, Array | None]]:
    """By (signal, policy, unit, domain): the scores, the units, and each unit's patient."""
    for (domain, signal), (voxels, errors) in cell.levels.items():
        used = np.flatnonzero(voxels)
        yield (signal, RAW, VOXEL, domain), used, _units(VOXEL, voxels[used], errors[used]), None
        if signal == UNCERTAINTY:
            units = errors_and_the_rest(errors.sum(), voxels.sum())
            for policy, scores in units.bounds().items():
                yield (NO_SIGNAL, policy, VOXEL, domain), scores, units, None
    for (domain, unit), pieces in cell.units.items():
        voxels, errors, owners = np.hstack(pieces)
        units = _units(unit, voxels, errors)
        rankings: dict[Key, Array] = {(NO_SIGNAL, p): s for p, s in units.bounds().items()}
        for key, by_case in cell.scores.items():
            rankings |= {key[2:]: np.concatenate(by_case)} if key[:2] == (domain, unit) else {}
        for key, scores in rankings.items():
            yield (*key, unit, domain), scores, units, owners


def _patients_deferred(scores: Array, units: Units, owners: Array, budget: float) -> int:
    """Count the patients with an error in a unit that is deferred, wholly or in part."""
    if not scores.size:
        return 0
    order = np.argsort(scores)[::-1]
    spent = np.cumsum(units.costs[order])
    cut = scores[order[np.searchsorted(spent, budget * spent[-1])]]
    return int(np.unique(owners[(scores >= cut) & (units.errors > 0)]).size)


def _sorted(name: str, frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    names, fields, position = _LAYOUTS[name]
    keys = ["condition", "predictor", "region", *names, *(["scope"] if name == DEFERRAL else [])]
    keys += [position] if position else []
    counts = ["n", "patients", *(["errors", "patients_deferred"] if name == DEFERRAL else [])]
    counts += ["patients_with_errors"] if "domain" in names else []
    table = pd.concat(frames) if frames else pd.DataFrame()
    table = table.reindex(columns=[*keys, *fields, *counts])
    return table.astype(dict.fromkeys(counts, "Int64")).sort_values(keys, ignore_index=True)
