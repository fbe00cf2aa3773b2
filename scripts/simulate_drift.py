#!/usr/bin/env python
"""How often and how soon the test for drift raises its alarm, and whether labelling mends it.

Without arguments, the streams are of made-up signals. Given the results of a study at one site and
then at others, it calibrates on the first, and streams the others' cases in random orders.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from segrely.app.federation.local_results import read_local
from segrely.metrics.decisions.warning import cuts_of, fewest_for, quantile, sample_signals
from segrely.metrics.recalibration import drift, stress
from segrely.metrics.recalibration.fitting import fit_region
from segrely.metrics.recalibration.losses import losses_by_region
from segrely.metrics.recalibration.martingale import ranks_among_earlier, running_evidence
from segrely.metrics.statistics.significance import precedence_test
from segrely.schemas.results.calibration import ALPHA, BOUNDS, COUNTS_FILE, read_counts
from segrely.schemas.results.history import SITE_FALSE_ALARMS

SAMPLE = 20


def alarms(values: np.ndarray, first: int, random: np.random.Generator) -> np.ndarray:
    """Each stream's number of the case that raises the alarm, or infinity."""
    ranks = ranks_among_earlier(values, random.random(values.shape), first)
    is_over = running_evidence(ranks, first) >= 1 / SITE_FALSE_ALARMS
    return np.where(is_over.any(axis=1), is_over.argmax(axis=1) + 1, np.inf)


def false_alarms(draws: int, random: np.random.Generator) -> None:
    print("Streams of 1,000 unchanged patients that ever raise the alarm, in %:")
    for first, has_ties in ((0, False), (9, False), (20, False), (100, False), (20, True)):
        values = random.normal(size=(draws, first + 1000))
        # Four values in all, and one mask in six is empty.
        values = np.where(values > 1, np.inf, values.round().clip(-1)) if has_ties else values
        share = 100 * np.isfinite(alarms(values, first, random)).mean()
        print(f"  baseline of {first}{', with ties' * has_ties}: {share:.1f}")


def delays(draws: int, random: np.random.Generator) -> None:
    print("\nMedian patients from a change to its alarm (% found within 200), by the shift in SD:")
    table = defaultdict(dict)
    for first, unchanged in ((20, 0), (20, 100), (20, 500), (0, 20), (0, 500)):
        for shift in (1, 2, 3, -2):
            values = random.normal(size=(draws, first + unchanged + 200))
            values[:, first + unchanged :] += shift
            late = alarms(values, first, random) - unchanged
            late = late[late > 0]
            cell = f"{np.median(late):g} ({100 * np.isfinite(late).mean():.0f})"
            table[shift][f"baseline of {first}, then {unchanged} unchanged"] = cell
    print(pd.DataFrame(table).to_string())


def selection(draws: int, random: np.random.Generator) -> None:
    """The shortfall of Dice falls with the signal, as it does where sure masks are overrated."""
    values = random.normal(size=(draws, 20 + 200)) + np.repeat([0, 1.5], [20, 200])
    scores = -0.8 * values[:, 20:] + 0.6 * random.normal(size=(draws, 200))
    at, held = alarms(values, 20, random), defaultdict(list)
    count = fewest_for(ALPHA)
    for own, signals, alarm in zip(scores, values[:, 20:], at, strict=True):
        if alarm <= 100:
            end = max(int(alarm), count)
            labelled = {
                "the first after the alarm": own[int(alarm) :][:count],
                "the last up to the alarm": own[end - count : end],
                "the most suspect of 30": own[np.argsort(-signals[:30])[:count]],
            }
            for rule, chosen in labelled.items():
                held[rule].append(np.mean(own[120:] <= quantile(chosen, ALPHA)))
    print(f"\nLater patients whose floor holds, in %, by which {count} are labelled:")
    for rule, shares in held.items():
        error = 100 * np.std(shares) / np.sqrt(len(shares))
        print(f"  {rule}: {100 * np.mean(shares):.1f} ± {error:.1f}")


def stability(draws: int, random: np.random.Generator) -> None:
    print("\nSites that get the sign of less stable masks, in %, with 20 patients a month:")
    for shift in (0, -1):
        values = random.normal(size=(draws, 20 + 240)) + np.repeat([0, shift], [20, 240])
        cuts = [{cut.rank: cut.value for cut in cuts_of(own[:20])} for own in values]
        signs = np.zeros((12, draws), bool)
        for look in range(1, 13):
            pairs = zip(cuts, values[:, 20 : 20 * (look + 1)], strict=True)
            found = np.array([precedence_test(edges, 20, own).p for edges, own in pairs])
            signs[look - 1] = found <= SITE_FALSE_ALARMS / (look * (look + 1))
        first, ever = 100 * signs[0].mean(), 100 * signs.any(axis=0).mean()
        print(f"  shifted by {shift} SD: {first:.1f} in the first month, {ever:.1f} within a year")


class Site:
    """A site's clean cases, with the losses of each."""

    def __init__(self, folder: Path) -> None:
        results = read_local(folder)
        task = results.sent.study.task
        counts = read_counts(results.local / COUNTS_FILE, results.cases["case"], len(task.regions))
        samples = sample_signals(results.cases).query("condition == 'clean'")
        self.samples, self.unit = samples.set_index("case").loc[counts.cases], counts.unit
        each = np.arange(len(counts.cases))
        losses = losses_by_region(counts.under("clean"), counts.voxel_mm3, each, counts.unit, task)
        self.losses = losses[task.regions[0]]

    def coverage(self, fitted: object, cases: np.ndarray) -> list[float]:
        choices = stress.for_all(fitted, self.unit, len(cases))
        found = stress.trial(self.losses.of(cases), choices, self.unit)
        return [100 * found[f"{name}_coverage"] for name in BOUNDS]


def real(source: Site, site: Site, draws: int, random: np.random.Generator) -> None:
    baseline = drift.fit_signal_baseline(source.samples.reset_index(), ["clean"])
    patients, signals = site.samples["patient"].to_numpy(), site.samples[baseline.signal].to_numpy()
    found, mended, asked = [], [], []
    for _ in range(draws):
        # The lots follow from the names, so new names give a new order.
        salt = random.integers(2**62)
        arrivals = [
            drift.Arrival(f"{salt}-{n}", patient, signal, checksum=n)
            for n, (patient, signal) in enumerate(zip(patients, signals, strict=True))
        ]
        test = baseline.signal, baseline, SITE_FALSE_ALARMS
        found.append(drift.continued(None, arrivals, *test).period.alarm_at or np.inf)
        # One patient is kept back, as next month's.
        is_next = patients == random.choice(np.unique(patients))
        now = [each for each in arrivals if not is_next[each.checksum]]
        numbers = {each.case: each.checksum for each in now}
        labelled = drift.after_alarm(drift.continued(None, now, *test).period, numbers)[:SAMPLE]
        if len(labelled) >= fewest_for(ALPHA):
            own = site.losses.of(np.array([numbers[case] for case in labelled]))
            mended.append(site.coverage(fit_region(own, site.unit, ALPHA), np.flatnonzero(is_next)))
            asked.append(len(labelled))
    found = np.array(found)
    print(f"  {baseline.signal}: median alarm at case {np.median(found):g}; ", end="")
    print(f"{100 * np.mean(found <= 6):.0f}% within 6; {100 * np.isinf(found).mean():.1f}% never")
    print(f"  {100 * len(asked) / draws:.0f}% left enough to label, a median {np.median(asked):g}")
    before = site.coverage(fit_region(source.losses, site.unit, ALPHA), np.arange(len(signals)))
    rows = {
        "first site's calibration": before,
        "after labelling": np.mean(mended, axis=0),
        "its standard error": np.std(mended, axis=0) / np.sqrt(len(mended)),
    }
    print(pd.DataFrame(rows, index=BOUNDS).T.round(1).to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="*", type=Path)
    parser.add_argument("--draws", type=int, default=2000)
    options, random = parser.parse_args(), np.random.default_rng(0)
    if not options.results:
        false_alarms(options.draws, random)
        delays(options.draws // 4, random)
        selection(options.draws, random)
        stability(options.draws, random)
    for folder in options.results[1:]:
        print(f"{folder.name}, with the coverage of the first region's bounds in %:")
        real(Site(options.results[0]), Site(folder), options.draws, random)


if __name__ == "__main__":
    main()
