#!/usr/bin/env python
"""How often the 95% intervals hold the true mean, and how often the paired tests cry wolf."""

import numpy as np

from segrely.metrics.statistics.bootstrap import mean_intervals
from segrely.metrics.statistics.significance import sign_test_p, wilcoxon_p
from segrely.metrics.summaries.describe import Cell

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


def coverage(name, size, cohorts):
    (mean, draw), random = DISTRIBUTIONS[name], np.random.RandomState(size)
    low, high = np.transpose(
        mean_intervals([(draw(random, size), np.arange(size)) for _ in range(cohorts)])
    )
    return float(np.mean((low <= mean) & (mean <= high)))


def false_positives(size, scans, cohorts):
    """Two equally good models, on patients whose `scans` repeat scans are nearly alike."""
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
        print(
            f"| {distribution} |",
            *(f"{100 * coverage(distribution, n, 5000):.1f} |" for n in SIZES),
        )
    rates = [false_positives(n, 2, 5000) for n in SIZES]
    for test in rates[0]:
        print(f"| {test} |", *(f"{100 * rate[test]:.1f} |" for rate in rates))
