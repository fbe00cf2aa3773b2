"""Which levels of the study's factors leave a site, and with which figures.

A level's mean over all regions shares its values with the means of regions, populations and other
factors. So all sums of the submitted masks' clean scores are judged together, value by value.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array, Mask
from segrely.metrics.disclosure.case_scores import CaseScores, rounded_up
from segrely.metrics.disclosure.isolation import KNOWN, UNSAFE, Sums
from segrely.metrics.statistics.subgroups import SHARES
from segrely.metrics.summaries.subgroups import contrast
from segrely.schemas.factors import POPULATION, sent_name, subset_name
from segrely.schemas.results.sections import RARE_REGIONS
from segrely.schemas.results.submission import MOST_REGIONS_IN_FULL
from segrely.schemas.study import Study

# The run of the submitted predictor on clean scans.
_RUN = 0


@dataclass
class Release:
    """What may leave of one score."""

    # Lets a further sum over (region, case) leave, if it isolates nobody beside all these.
    admits: Callable[[Mask], bool]
    # Whether each region's own mean leaves, and none is coarse.
    is_exact: bool
    # By factor and level, the cases that it is compared with.
    others: dict[tuple[str, str], Mask] = field(default_factory=dict)
    # The subsets and regions whose own means may leave too.
    by_region: set[tuple[str, str]] = field(default_factory=set)


class _Ledger:
    """The sums of one score that leave. A mask is of (region, case)."""

    def __init__(self, scores: CaseScores, metric: str, shown: list[Mask]) -> None:
        own, self.regions = scores.of(metric), _common_regions(scores, metric)
        is_defined = ~np.isnan(own.exact[_RUN]) & self.regions
        is_telling = is_defined & scores.is_telling(_RUN)
        self.is_fine = ~own.alone.is_coarse[_RUN][:, None] & self.regions
        least = scores.patients.min_cases
        # Known scores hide nobody. Those of missed or invented regions may make up only half.
        needs = [(is_telling, least), (is_telling & self.is_fine, least), (is_defined, least)]
        needs.append((is_telling & own.is_secret[_RUN], math.ceil(least / 2)))
        patients = np.broadcast_to(scores.patients.numbers, is_defined.shape)
        distinct: dict[bytes, Sums] = {}
        for among, count in needs:
            distinct.setdefault(among.tobytes(), Sums(patients, count, among))
        self._all = list(distinct.values())
        self._telling, self._fine = (distinct[among.tobytes()] for among, _ in needs[:2])
        for chosen in _sent_anyway(scores, self.regions, shown):
            for sums in self._all:
                sums.add(chosen)

    def admits(self, chosen: Mask) -> bool:
        """Let that sum leave, unless it would isolate a few patients, or undo a coarse cell."""
        told = {}
        for sums in self._all:
            told[sums] = sums.judge(chosen)
            if told[sums] == UNSAFE:
                return False
        if told[self._fine] == KNOWN != told[self._telling]:
            return False
        for sums in (sums for sums in self._all if told[sums] != KNOWN):
            sums.add(chosen)
        return True


def _common_regions(scores: CaseScores, metric: str) -> Mask:
    """(region, 1): those whose own mean leaves. Any other could be found by subtraction."""
    is_rare = scores.rare_in(scores.of(metric).exact[_RUN], [_RUN], metric)
    return np.asarray(~is_rare & ~scores.shows_the_missing[_RUN])[:, None]


def _sent_anyway(scores: CaseScores, regions: Mask, shown: list[Mask]) -> Iterator[Mask]:
    """Each region's sum, and that of the cases with a mask under some other condition.

    A change, taken from the scores under a corruption, gives the clean sum of its complete pairs.
    """
    everyone = np.ones(scores.is_missing.shape[1:], bool)
    for region in np.flatnonzero(regions):
        yield everyone & (np.arange(len(regions)) == region)[:, None]
    pairs = {}
    for run in np.flatnonzero(scores.is_missing.any(axis=(1, 2))):
        is_hidden = scores.shows_the_missing[run][:, None] & regions
        for chosen in (each for each in (*shown, regions) if not (each & is_hidden).any()):
            has_mask = ~scores.is_missing[run] & chosen
            pairs[has_mask.tobytes()] = has_mask
    yield from pairs.values()


def release_of(scores: CaseScores, study: Study, metric: str) -> Release:
    """Admit the populations first, then each level over all regions, and last those by region."""
    count = len(study.regions)
    names = study.regions if count <= MOST_REGIONS_IN_FULL else study.regions[:1]
    shown = {name: (np.array(study.regions) == name)[:, None] for name in names}
    ledger, factors = _Ledger(scores, metric, [*shown.values()]), scores.factors
    found = Release(ledger.admits, bool(ledger.is_fine.all()))

    def admit_by_region(factor: str, level: str) -> None:
        for region, chosen in shown.items():
            if (chosen & ledger.is_fine).any() and ledger.admits(
                chosen & factors.rows(factor, level)
            ):
                found.by_region.add((subset_name(factor, level), region))

    in_order = list(factors.in_detail())
    for factor, level in in_order:
        if factor == POPULATION:
            admit_by_region(factor, level)
    has_value = (~np.isnan(scores.of(metric).exact[_RUN]) & ledger.regions).any(axis=0)
    for listed in study.listed_factors:
        levels = [each for each in in_order if each[0] == listed.name and each[1] in listed.levels]
        is_known = ~factors.rows(listed.name, "")
        # Those without a level are no other level. But to leave out a few would isolate them.
        compared = is_known if ledger.admits(ledger.regions & is_known) else np.ones_like(is_known)
        if scores.patients.count(has_value & compared & ~is_known) >= study.min_cases:
            continue
        for factor, level in levels:
            own = factors.rows(factor, level)
            others = has_value & is_known & ~own
            is_mostly_blank = scores.patients.count(others) < study.min_cases and not (
                np.array_equal(compared, is_known)
            )
            if not is_mostly_blank and ledger.admits(ledger.regions & own):
                found.others[factor, level] = compared & ~own
    for each in found.others:
        admit_by_region(*each)
    return found


def sent_contrasts(scores: CaseScores, study: Study) -> pd.DataFrame:
    """The rows of the section `subgroups`. A level that is withheld has none."""
    rows, patients = [], scores.patients
    for metric in SHARES:
        regions = _common_regions(scores, metric)
        values = np.where(regions, scores.values_of(_RUN, metric).values, np.nan)
        for (factor, level), others in release_of(scores, study, metric).others.items():
            own = scores.factors.rows(factor, level)
            cell = contrast(values, patients.numbers, own, others)
            if "se" in cell and _has_lone_parts(scores, metric, values, own, others):
                fewest = min((~np.isnan(values[:, side])).sum() for side in (own, others))
                cell["se"] = rounded_up(cell["se"], scores.of(metric).step / fewest)
            if cell["n"]:
                names = {"group": sent_name(factor, level), "metric": metric}
                rows.append(names | cell | {RARE_REGIONS: int((~regions).sum())})
    return pd.DataFrame(rows)


def _has_lone_parts(scores: CaseScores, metric: str, values: Array, *sides: Mask) -> bool:
    """Whether an exact error would tell of a few patients, whom it weighs unlike all others.

    They have repeat scans, scans on both sides, or both a score that anyone knows and a secret one.
    """
    patients, is_defined = scores.patients, ~np.isnan(values)
    scans = [patients.sums(is_defined.any(axis=0) & side) for side in sides]
    odd = [*(each > 1 for each in scans), (scans[0] > 0) & (scans[1] > 0)]
    is_secret = scores.of(metric).is_secret[_RUN]
    kinds = [patients.sums(is_defined & kind).any(axis=0) for kind in (is_secret, ~is_secret)]
    is_coarse = (scores.of(metric).alone.is_coarse[_RUN] & is_defined.any(axis=1)).any()
    has_few = any(0 < each.sum() < patients.min_cases for each in odd)
    return patients.min_cases > 1 and bool(has_few or is_coarse or (kinds[0] & kinds[1]).any())
