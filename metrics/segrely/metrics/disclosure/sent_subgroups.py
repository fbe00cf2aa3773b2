"""Which levels of the study's factors leave a site, and with which figures.

A level's mean over all regions shares its values with the means of regions, populations and other
factors. So all sums of the submitted masks' clean scores are judged together, value by value.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array, Mask
from segrely.metrics.disclosure.case_scores import CaseScores, rounded_up
from segrely.metrics.disclosure.coarsening import NEGLIGIBLE, SOLVABLE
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
        # Where a model fails whole, a mean and a spread give the one or two on whom it does not.
        is_inside = own.is_secret[_RUN] & (own.exact[_RUN] > 0) & (own.exact[_RUN] < 1)
        needs.append((is_telling & is_inside, min(least, SOLVABLE + 1)))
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


def _ties_between_regions(scores: CaseScores, metric: str, shown: list[Mask]) -> list[Sums]:
    """For each pair of regions, the sum over the cases in which their scores differ.

    Nested regions are often one mask. Two cells of a level may then differ in one patient alone.
    """
    values, is_secret = scores.values_of(_RUN, metric).values, scores.of(metric).is_secret[_RUN]
    found, patients = [], scores.patients
    for first, second in itertools.combinations((int(each.argmax()) for each in shown), 2):
        apart = np.nan_to_num(values[first]) - np.nan_to_num(values[second])
        apart = np.abs(apart) * (is_secret[first] | is_secret[second])
        differs = apart > NEGLIGIBLE * apart.max()
        if patients.count(is_secret[first] & is_secret[second] & ~differs) > SOLVABLE:
            found.append(Sums(patients.numbers, min(patients.min_cases, SOLVABLE + 1), differs))
            found[-1].add(differs)
    return found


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
    ties = _ties_between_regions(scores, metric, [*shown.values()])

    def admit_by_region(factor: str, level: str) -> None:
        own = factors.rows(factor, level)
        if any(sums.judge(own) == UNSAFE for sums in ties):
            return
        for sums in ties:
            sums.add(own)
        for region, chosen in shown.items():
            if (chosen & ledger.is_fine).any() and ledger.admits(chosen & own):
                found.by_region.add((subset_name(factor, level), region))

    in_order = list(factors.in_detail())
    for factor, level in in_order:
        if factor == POPULATION:
            admit_by_region(factor, level)
    has_value = (~np.isnan(scores.of(metric).exact[_RUN]) & ledger.regions).any(axis=0)
    for listed in study.listed_factors:
        # Those without a level are no other level. But to leave out a few would isolate them.
        is_known = ~factors.rows(listed.name, "")
        is_apart = ledger.admits(ledger.regions & is_known)
        if not is_apart and scores.patients.count(has_value & ~is_known) >= study.min_cases:
            continue
        for level in (level for factor, level in in_order if factor == listed.name):
            own = factors.rows(listed.name, level)
            has_others = scores.patients.count(has_value & is_known & ~own) >= study.min_cases
            may_leave = level in listed.levels and (is_apart or has_others)
            if may_leave and ledger.admits(ledger.regions & own):
                found.others[listed.name, level] = ~own & is_known if is_apart else ~own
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
                for name, side in (("se", own), ("others_se", others)):
                    step = scores.of(metric).step / (~np.isnan(values[:, side])).sum()
                    cell[name] = rounded_up(cell[name], step)
            if cell["n"]:
                names = {"group": sent_name(factor, level), "metric": metric}
                rows.append(names | cell | {RARE_REGIONS: int((~regions).sum())})
    return pd.DataFrame(rows)


def _has_lone_parts(scores: CaseScores, metric: str, values: Array, *sides: Mask) -> bool:
    """Whether an exact error would tell of a few patients, whom it weighs unlike all others.

    They have repeat scans, scans on both sides, other regions than the rest, or both a score that
    anyone knows and a secret one.
    """
    patients, is_defined = scores.patients, ~np.isnan(values)
    scans = [patients.sums(is_defined.any(axis=0) & side) for side in sides]
    odd = [*(each > 1 for each in scans), (scans[0] > 0) & (scans[1] > 0)]
    for has, side in itertools.product((is_defined, ~is_defined & is_defined.any(axis=0)), sides):
        odd += list(patients.sums(has & side) > 0)
    is_secret = scores.of(metric).is_secret[_RUN]
    kinds = [patients.sums(is_defined & kind).any(axis=0) for kind in (is_secret, ~is_secret)]
    is_coarse = (scores.of(metric).alone.is_coarse[_RUN] & is_defined.any(axis=1)).any()
    has_few = any(0 < each.sum() < patients.min_cases for each in odd)
    return patients.min_cases > 1 and bool(has_few or is_coarse or (kinds[0] & kinds[1]).any())
