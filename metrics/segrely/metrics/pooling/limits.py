"""`limits.csv`: each ladder's breaking point and blind range, at each site and across them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array, Mask
from segrely.metrics.pooling.reading import SiteFile
from segrely.metrics.statistics import breaking
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.statistics.breaking import BLIND, WARNS, Rungs, first_of
from segrely.metrics.statistics.verdicts import FELL, NONE_SEEN, NOTICED, UNCLEAR, YES, Verdicts
from segrely.schemas.conditions import CLEAN, Condition
from segrely.schemas.ladders import Ladder, ladders_of
from segrely.schemas.results.metrics import JUDGED_SIGNALS
from segrely.schemas.results.sections import ALL_SITES

# Where the estimate of a breaking point lies. Only the first has a level.
BETWEEN, AT_FIRST = "between_levels", "at_first_level"
NOT_REACHED, UNKNOWN = "not_reached", "unknown"
SIGNALS = dict(zip(NOTICED, JUDGED_SIGNALS, strict=True))


@dataclass(frozen=True, eq=False)
class Limits:
    """One model's limits. All is empty for a study without a ladder."""

    ladders: Sequence[Ladder] = ()
    # A row for each site, ladder and signal.
    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    # For the site alone or the federation as a whole: a row for each rung and signal.
    rungs: pd.DataFrame = field(default_factory=pd.DataFrame)


@dataclass(frozen=True, eq=False)
class _Judged:
    """The findings at `sites`, with the verdicts that they rest on."""

    sites: Sequence[str]
    rungs: Rungs
    verdicts: Verdicts
    # What the model left out, where it did.
    lacks: str = rule.MISSING_MASKS

    def of(self, question: str, name: str, columns: Array) -> Array:
        """One field of a verdict, as (site, rung)."""
        return np.asarray(np.atleast_2d(getattr(self.verdicts[question], name))[:, columns])


def limits_of(
    conditions: Sequence[Condition],
    results: Sequence[SiteFile],
    figures: rule.SiteMoments,
    own: Verdicts,
    overall: Verdicts | None = None,
    *,
    is_whole: bool = True,
) -> Limits:
    """One model's limits, from each site's `own` verdicts. With `overall`, the federation's too."""
    corruptions = [each for each in conditions if each != CLEAN]
    places = {
        ladder: np.array([*map(corruptions.index, ladder.rungs)])
        for ladder in ladders_of(conditions)
    }
    if not places:
        return Limits()
    shown = _Judged([each.site for each in results], breaking.site_rungs(figures, own), own)
    parts = [part for each in places.items() for part in _rows(shown, *each)]
    table = pd.concat(parts).sort_index(kind="stable")
    if overall is not None:
        rungs, is_broken, is_blind = breaking.federation_rungs(
            figures, overall, shown.rungs, is_whole=is_whole
        )
        lacks = rule.MISSING_MASKS if figures.has_missing.any() else rule.MISSING_SITES
        shown = _Judged([ALL_SITES], rungs, overall, lacks)
        parts = [part for each in places.items() for part in _rows(shown, *each)]
        table = pd.concat([table.assign(**_named(places, rungs, is_broken, is_blind)), *parts])
    table.insert(1, "model", results[0].model)
    steps = [step for each in places.items() for step in _steps(shown, *each)]
    return Limits(list(places), table.reset_index(drop=True), pd.concat(steps, ignore_index=True))


def _rows(judged: _Judged, ladder: Ladder, columns: Array) -> Iterator[pd.DataFrame]:
    """For each signal, a table with a row for each site."""
    rungs, levels = judged.rungs, np.append(ladder.levels, np.nan)
    broken, count = rungs.broken[:, columns], len(columns)
    answers = [(broken == YES).any(axis=1), (broken == NONE_SEEN).all(axis=1)]
    patients = np.nan_to_num(judged.of(FELL, "patients", columns)).max(axis=1)
    head = {
        "site": judged.sites,
        "ladder": ladder.name,
        "first_level": levels[0],
        "last_level": levels[count - 1],
        "patients": pd.array(np.where(patients > 0, patients, np.nan), "Int64"),
        "breaks": np.select(answers, [YES, NONE_SEEN], UNCLEAR),
        **_point(rungs, ladder, columns),
        "holds_to": levels[first_of(broken != NONE_SEEN) - 1],
        "broken_at": levels[first_of(broken == YES)],
    }
    for question, signal in SIGNALS.items():
        states = rungs.signals[question][:, columns]
        warns, is_blind = first_of(states == WARNS), states == BLIND
        stops = rungs.is_quiet[question][:, columns] & (np.arange(count) > warns[:, None])
        start = first_of(is_blind)
        end = first_of(~is_blind & (np.arange(count) > start[:, None]))
        blind = breaking.blind_range(states)
        causes = {
            judged.lacks: rungs.is_partial[:, 0],
            rule.TOO_FEW_PATIENTS: np.isnan(rungs.change[:, columns]).all(axis=1),
            rule.NOT_MEASURED: states[:, 0] == rule.NOT_MEASURED,
            rule.EMPTY_MASKS: (states == breaking.VANISHED).any(axis=1) & (blind == UNCLEAR),
        }
        found = {
            "signal": signal,
            "notices_at": levels[warns],
            "stops_noticing_at": levels[first_of(stops)],
            "blind": blind,
            "blind_from": levels[start],
            "blind_to": np.where(blind == YES, levels[end - 1], np.nan),
            "blind_levels": is_blind.sum(axis=1),
            "reason": np.select(list(causes.values()), list(causes), ""),
        }
        yield pd.DataFrame(head | found)


def _point(rungs: Rungs, ladder: Ladder, columns: Array) -> dict[str, Array]:
    """The breaking point in levels. An end beyond the tested ones is left open."""
    doses = ladder.dose(ladder.levels)
    estimate, mild, severe = breaking.breaking_point(rungs, columns, doses)

    def level(dose: Array) -> Array:
        found = ladder.level(np.where((dose > 0) & (dose < np.inf), dose, np.nan))
        # So that a rung's level comes back as it was given.
        return np.array([float(f"{each:.6g}") for each in found])

    ends = level(mild.clip(max=doses[-1])), level(severe)
    cases = [np.isnan(estimate), estimate == 0, estimate == np.inf]
    return {
        "break_found": np.select(cases, [UNKNOWN, AT_FIRST, NOT_REACHED], BETWEEN),
        "break_level": level(estimate),
        "break_low": ends[ladder.descends],
        "break_high": ends[not ladder.descends],
    }


def _named(
    places: Mapping[Ladder, Array], overall: Rungs, is_broken: Mask, is_blind: Mapping[str, Mask]
) -> dict[str, Any]:
    """What survives the correction over sites, in the order of the sites' rows."""
    sooner, blind = [], []
    for ladder, columns in places.items():
        doses = ladder.dose(ladder.levels)
        mean = breaking.breaking_point(overall, columns, doses).estimate
        sooner += [(is_broken[:, columns] & (doses < mean)).any(axis=1)] * len(SIGNALS)
        blind += [is_blind[question][:, columns].any(axis=1) for question in SIGNALS]
    found = {"named_frail": sooner, "named_blind": blind}
    return {name: pd.array(np.array(own).T.ravel(), "boolean") for name, own in found.items()}


def _steps(judged: _Judged, ladder: Ladder, columns: Array) -> Iterator[pd.DataFrame]:
    """For each signal, a table with a row for each rung of the only site."""
    rungs = judged.rungs
    for question, signal in SIGNALS.items():
        yield pd.DataFrame(
            {
                "ladder": ladder.name,
                "level": ladder.levels,
                "dice_change": rungs.change[0, columns],
                "broken": rungs.broken[0, columns],
                "broken_at_some_sites": rungs.is_local[FELL][0, columns],
                "signal": signal,
                "rise": judged.of(question, "estimate", columns)[0],
                "state": rungs.signals[question][0, columns],
                "at_some_sites": rungs.is_local[question][0, columns],
            }
        )
