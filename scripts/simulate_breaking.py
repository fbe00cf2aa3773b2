#!/usr/bin/env python
"""How often a breaking point's interval holds the truth, and a blind range is claimed.

It draws patients on five ladders whose six levels double, and hands their moments to the code that
the reports use. The true curves are smooth, and break anywhere between the third and fourth level.
"""

import argparse
import runpy
from pathlib import Path

import numpy as np
from scipy import special

from segrely.metrics.statistics import breaking
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.statistics.breaking import BLIND, BREAK_IN_DICE, WARNS
from segrely.metrics.statistics.verdicts import FELL, NOTICED

moments = runpy.run_path(str(Path(__file__).with_name("simulate_verdicts.py")))["moments"]
DOSES, LADDERS, PATIENTS = 2.0 ** np.arange(6), 5, (10, 30, 100)
COLUMNS = np.arange(LADDERS * DOSES.size).reshape(LADDERS, -1)


def gradual(curve):
    """Patients who follow `curve` of the dose over the breaking point, each more or less."""

    def falls(random, doses, patients):
        frailty = random.lognormal(-0.125, 0.5, (*doses.shape[:2], 1, patients))
        return BREAK_IN_DICE * curve(doses)[..., None] * frailty

    return falls


def collapsing(random, doses, patients):
    """Patients who lose 0.5 at once, each at a dose of their own, and nothing before."""
    own = random.normal(-0.6 * special.ndtri(0.1), 0.6, (*doses.shape[:2], 1, patients))
    return 0.5 * (np.log(doses)[..., None] > own)


LINEAR, SQUARE = gradual(lambda x: x), gradual(lambda x: np.minimum(x**2, 10))
CURVES = {
    "In a straight line": LINEAR,
    "As the square of the level": SQUARE,
    "It levels off at 0.07": gradual(lambda x: 1.4 * (1 - (0.4 / 1.4) ** x)),
    "It peaks at 0.1, and recovers": gradual(lambda x: np.interp(x, [0, 2, 6], [0, 2, 0])),
    "As the eighth power": gradual(lambda x: np.minimum(x**8, 10)),
    "A cliff: as the sixteenth": gradual(lambda x: np.minimum(x**16, 10)),
    "Single patients collapse": collapsing,
}
# The patients' falls, and the signal's true rise by the dose over the breaking point.
NEVER_BLIND = {
    "The rise reaches 10% just where it breaks": (SQUARE, lambda x: 0.1 * np.minimum(x, 5)),
    "Large falls, with rises of exactly 10%": (SQUARE, lambda x: 0.1 + 0 * x),
    "Falls of exactly 0.05, without a rise": (gradual(np.ones_like), lambda x: 0 * x),
}
TRULY_BLIND = SQUARE, lambda x: 0.3 * (x > 4)


def drawn(random, truth, sites, patients, falls, rise=np.zeros_like):
    """The figures of sites whose ladders break at `truth`, which is (site or 1, ladder)."""
    doses = np.broadcast_to(DOSES / truth[..., None], (sites, LADDERS, DOSES.size))
    shape = sites, COLUMNS.size, patients
    change = random.normal(0, 0.01, shape) - falls(random, doses, patients).reshape(shape)
    before = np.broadcast_to(random.lognormal(-2.2, 0.2, (sites, 1, patients)), shape)
    factor = (1 + rise(doses)).reshape(sites, -1, 1) * random.lognormal(-(0.15**2) / 2, 0.15, shape)
    effects = {FELL: moments(change)} | dict.fromkeys(NOTICED, moments(before * factor, before))
    baselines = dict.fromkeys(effects, moments(before[:, 0]))
    return rule.SiteMoments(effects, baselines, np.zeros(sites, bool))


def runs_of(runs, sites, patients, *scenario):
    """Yield the true breaking points and the findings, with a row for each run."""
    random = np.random.default_rng([sites, patients])
    truths = 4 * 2 ** random.uniform(size=(runs, LADDERS))
    if sites == 1:  # Sites are judged each alone, so all runs go at once.
        figures = drawn(random, truths, runs, patients, *scenario)
        yield truths, breaking.site_rungs(figures, rule.site_verdicts(figures))
        return
    for truth in truths[:, None]:
        figures = drawn(random, truth, sites, patients, *scenario)
        own = rule.site_verdicts(figures)
        overall, _ = rule.federation_verdicts(figures, own)
        rungs = breaking.site_rungs(figures, own)
        yield truth, breaking.federation_rungs(figures, overall, rungs)[0]


def coverage(runs, sites, patients, falls):
    """The share of intervals that hold the true breaking point."""
    held = []
    for truths, rungs in runs_of(runs, sites, patients, falls):
        for truth, columns in zip(truths.T, COLUMNS, strict=True):
            point = breaking.breaking_point(rungs, columns, DOSES)
            held.append((point.mild <= truth) & (truth <= point.severe))
    return np.mean(held)


def blind_share(runs, sites, patients, *scenario):
    """The share of runs that claim a blind range on any ladder."""
    found = runs_of(runs, sites, patients, *scenario)
    return np.mean([(rungs.signals[NOTICED[0]] == BLIND).any(axis=1) for _, rungs in found])


def naive_share(runs, sites, patients, *scenario):
    """The same, if any level that seems broken before the first warning were called blind."""
    found = []
    for _, rungs in runs_of(runs, sites, patients, *scenario):
        has_warned = np.cumsum(rungs.signals[NOTICED[0]][:, COLUMNS] == WARNS, axis=2) > 0
        found.append(((rungs.change[:, COLUMNS] <= -BREAK_IN_DICE) & ~has_warned).any(axis=(1, 2)))
    return np.mean(found)


def print_row(name, measure, runs, *scenario):
    """Print a row of Markdown: one site at `PATIENTS`, and then ten sites of ten."""
    alone = " / ".join(f"{100 * measure(runs, 1, n, *scenario):.1f}" for n in PATIENTS)
    print(f"| {name} | {alone} | {100 * measure(runs // 5, 10, 10, *scenario):.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="a fifth of them for ten sites")
    count = parser.parse_args().runs
    head = f"| One site of {' / '.join(map(str, PATIENTS))} | Ten sites of 10 |\n|---|---|---|"
    print(f"| Intervals that hold the truth, % {head}")
    for title, curve in CURVES.items():
        print_row(title, coverage, count, curve)
    print(f"\n| Runs that claim a blind range, % {head}")
    for title, null in NEVER_BLIND.items():
        print_row(title, blind_share, count, *null)
    print_row("The first, by the plain gap", naive_share, count, *next(iter(NEVER_BLIND.values())))
    print_row("No rise up to four times the breaking point", blind_share, count, *TRULY_BLIND)
