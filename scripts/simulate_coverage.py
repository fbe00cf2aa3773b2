#!/usr/bin/env python
"""How often the 95% intervals hold the true mean, and how often the paired tests cry wolf."""

import numpy as np
from scipy import stats

from segrely.core.task.brats import BRATS
from segrely.metrics.statistics.intervals import gaffke_ends_by_moments
from segrely.metrics.statistics.significance import sign_test_p, wilcoxon_p
from segrely.metrics.summaries.describe import Cell, bounded_intervals
from segrely.schemas.results.metrics import largest_values

SIZES = (5, 11, 30, 60, 100, 271)
# Each one's true mean, and how to draw from it. The first two have the paper's mean and median.
DISTRIBUTIONS = {
    "Dice, as the paper's WT": (6.5 / 7.05, lambda r, n: r.beta(6.5, 0.55, n)),
    "Dice, as the paper's ET": (2.9 / 3.35, lambda r, n: r.beta(2.9, 0.45, n)),
    "Dice, with 3% outright failures": (
        0.97 * 18 / 19.1 + 0.03 * 0.35,
        lambda r, n: np.where(r.uniform(size=n) < 0.03, r.uniform(0, 0.7, n), r.beta(18, 1.1, n)),
    ),
    "HD95, with 1.5% penalties of 374 mm": (
        0.985 * np.exp(1) + 0.015 * 374,
        lambda r, n: np.where(r.uniform(size=n) < 0.015, 374, r.lognormal(0.5, 1, n)),
    ),
}

# The same draws as HD95 with penalties. The mean of a capped lognormal has a closed form.
_CAP = np.log(50) - 0.5
DISTRIBUTIONS["HD95, the same, capped at 50 mm"] = (
    0.985 * (np.exp(1) * stats.norm.cdf(_CAP - 1) + 50 * stats.norm.sf(_CAP)) + 0.015 * 50,
    lambda r, n: np.minimum(DISTRIBUTIONS["HD95, with 1.5% penalties of 374 mm"][1](r, n), 50),
)


def coverage(name, size, cohorts):
    """The share of intervals that hold the mean, and their width: at a site, and from moments."""
    (mean, draw), random = DISTRIBUTIONS[name], np.random.RandomState(size)
    metric = "hd95_capped" if "capped" in name else name.partition(",")[0].lower()
    largest = largest_values(BRATS)[metric]
    values = np.array([draw(random, size) for _ in range(cohorts)])
    moments = np.full(cohorts, size), values.mean(axis=1), values.std(axis=1, ddof=1)
    at_site = bounded_intervals([(each, np.arange(size)) for each in values], largest)
    ends = {
        "at a site": np.transpose(at_site),
        "from moments": gaffke_ends_by_moments(*moments, largest),
    }
    return {
        method: (float(np.mean((low <= mean) & (mean <= high))), float(np.mean(high - low)))
        for method, (low, high) in ends.items()
    }


def at_worst(size, usual):
    """From moments, where all score `usual` but some fail whole, at the least favourable rate.

    Gives the exact share of intervals that hold the mean, and of low ends that lie above it.
    """
    failed, rates = np.arange(size + 1), np.linspace(0.002, 0.5, 2000)[:, None]
    sd = usual * np.sqrt(failed * (size - failed) / size / (size - 1))
    low, high = gaffke_ends_by_moments(np.array(size), usual * (1 - failed / size), sd, np.ones(1))
    mean, chances = usual * (1 - rates), stats.binom.pmf(failed, size, rates)
    held = (chances * ((low <= mean) & (mean <= high))).sum(axis=1)
    return held.min(), (chances * (low > mean)).sum(axis=1).max()


def false_positives(size, scans, cohorts):
    """How often each test tells two equal models apart, on `scans` alike scans a patient."""
    random, patients = np.random.RandomState(size), np.repeat(np.arange(size), scans)
    found = {"Wilcoxon": [], "sign test": []}
    for _ in range(cohorts):
        first, second = random.beta(6.5, 0.55, (2, size))
        differences = (first - second)[patients] + random.normal(0, 0.005, patients.size)
        means = Cell({}, differences, patients, np.arange(patients.size)).patient_means()
        found["Wilcoxon"].append(wilcoxon_p(means))
        found["sign test"].append(sign_test_p((means > 0).sum(), (means < 0).sum()))
    return {name: float(np.mean(np.array(p) < 0.05)) for name, p in found.items()}


if __name__ == "__main__":
    print("| Patients |", " | ".join(map(str, SIZES)), "|")
    for distribution in DISTRIBUTIONS:
        found = [coverage(distribution, n, 5000) for n in SIZES]
        for method in found[0]:
            cells = (f"{100 * each[method][0]:.1f} ({each[method][1]:.3g}) |" for each in found)
            print(f"| {distribution}, {method} |", *cells)
    held, above = np.transpose([at_worst(n, usual) for n in SIZES for usual in (0.82, 0.95)])
    print(f"At worst, from moments: {held.min():.1%} hold, and {above.max():.1%} lie above.")
    rates = [false_positives(n, 2, 5000) for n in SIZES]
    for test in rates[0]:
        print(f"| {test} |", *(f"{100 * rate[test]:.1f} |" for rate in rates))
