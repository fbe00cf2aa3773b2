#!/usr/bin/env python
"""How often the verdicts make a false claim, and how often they find a true one.

It draws patients, and hands their moments to the rule that the reports use. With results folders,
it also resamples their patients.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.statistics.verdicts import FELL, NOTICED, SILENT_FAILURE, SLIGHTLY, YES
from segrely.schemas.predictors import primary

SITES, PATIENTS, CORRUPTIONS = (1, 10, 30), (10, 30, 100), 11
SIGNAL = "uncertainty_near_prediction"
THREE = np.arange(CORRUPTIONS) < 3


def made_up(random, sites, patients, *, fall=0.0, sd=0.03, rise=0.0, tails=None, link=0.0):
    """Clean Dice, and by corruption its change and the signal after and before.

    Arrays are (site, corruption, patient). `fall` and `rise` broadcast to the first two. `link`
    is the correlation between a patient's fall and a lower signal, which is the hardest kind.
    """
    shape = sites, CORRUPTIONS, patients
    noise = random.standard_normal(shape)
    if tails:
        noise = random.standard_t(tails, shape) * np.sqrt(1 - 2 / tails)
    before = np.broadcast_to(random.lognormal(-2.2, 0.2, (sites, 1, patients)), shape)
    spread = link * noise + np.sqrt(1 - link**2) * random.standard_normal(shape)
    factor = (1 + np.asarray(rise)[..., None]) * np.exp(0.15 * spread - 0.15**2 / 2)
    change = sd * noise - np.asarray(fall)[..., None]
    return random.beta(8, 2, (sites, 1, patients)), change, before * factor, before


def resampled(real, random, sites, patients, *, rise=None):
    """Whole patients of `real`. Without `rise` their changes are centred.

    With it the changes stay, and each corruption's signal is scaled to that true rise.
    """
    dice, change, after, before = real
    if rise is None:
        change = change - change.mean(axis=1, keepdims=True)
    else:
        after = after * (1 + rise) * (before.mean(axis=1) / after.mean(axis=1))[:, None]
    drawn = random.integers(dice.shape[1], size=(sites, patients))
    return [each[:, drawn].transpose(1, 0, 2) for each in (dice, change, after, before)]


def patients_of(folders):
    """Each one's means over the regions, for the submitted mask, as (corruption, patient)."""
    cases = pd.concat(
        pd.read_csv(folder / "local/cases.csv").assign(site=str(folder)) for folder in folders
    )
    cases = cases[cases["predictor"] == primary(cases["predictor"])]
    means = cases.groupby(["site", "patient", "condition"])[["dice", SIGNAL]].mean()
    means = means.unstack("condition").dropna()
    dice, signal = (means[name].drop(columns="clean").to_numpy().T for name in ("dice", SIGNAL))
    clean_dice, before = (means[name, "clean"].to_numpy()[None] for name in ("dice", SIGNAL))
    return clean_dice, dice - clean_dice, signal, np.broadcast_to(before, signal.shape)


def moments(after, before=None):
    """The moments that a site would send of these patients, who are the last axis."""
    count = after.shape[-1]
    n = np.full(after.shape[:-1], float(count))
    found = {"n": n, "patients": n, "mean": after.mean(axis=-1)}
    found["se"] = after.std(axis=-1, ddof=1) / np.sqrt(count)
    if before is not None:
        clean = moments(before)
        products = (after - found["mean"][..., None]) * (before - clean["mean"][..., None])
        found |= {"clean_mean": clean["mean"], "clean_se": clean["se"]}
        found["covariance"] = products.sum(axis=-1) / (count - 1) / count
    return found


def claims(dice, change, after, before):
    """By question, where the pooled report claims it: on clean scans, and by corruption."""
    effects = {FELL: moments(change)} | dict.fromkeys(NOTICED, moments(after, before))
    baselines = {FELL: moments(dice[:, 0])} | dict.fromkeys(NOTICED, moments(before[:, 0]))
    figures = rule.SiteMoments(effects, baselines, np.zeros(len(dice), bool))
    overall, by_site = rule.federation_verdicts(figures, rule.site_verdicts(figures))
    return {
        name: np.isin(by_site[name].answer, (YES, SLIGHTLY)).any(axis=0)
        | np.isin(["", *overall[name].answer], (YES, SLIGHTLY))
        for name in (FELL, SILENT_FAILURE)
    }


def rates(draw, sites, patients, runs, where=slice(None)):
    """By question, the share of runs that claim it in any of the conditions `where`."""
    random = np.random.default_rng([sites, patients])
    found = [claims(*draw(random, sites, patients)) for _ in range(runs)]
    return {name: np.mean([each[name][where].any() for each in found]) for name in found[0]}


def at_one_site(random, sites, patients):
    """Draw patients of whom one site's fall under the first corruption."""
    fall = np.zeros((sites, CORRUPTIONS))
    fall[0, 0] = 0.05
    return made_up(random, sites, patients, fall=fall, sd=0.05)


def at_every_site(random, sites, patients):
    """Draw patients who all fall under the first corruption."""
    return made_up(random, sites, patients, fall=0.05 * (np.arange(CORRUPTIONS) == 0), sd=0.05)


def noticed_at_some_sites(random, sites, patients):
    """Draw patients with three noticed falls at every tenth site."""
    only = np.zeros((sites, CORRUPTIONS))
    only[::10] = THREE
    return made_up(random, sites, patients, fall=0.2 * only, rise=0.2 * only)


# Each with the questions to which any yes is false.
NULLS = {
    "No effect": (made_up, (FELL, SILENT_FAILURE)),
    "No effect, heavy tails": (partial(made_up, tails=3), (FELL, SILENT_FAILURE)),
    "Three falls, each with a rise of 20%": (
        partial(made_up, fall=0.1 * THREE, rise=0.2 * THREE),
        (SILENT_FAILURE,),
    ),
    "The same at only a tenth of the sites": (noticed_at_some_sites, (SILENT_FAILURE,)),
    "Eleven falls, each with a rise of exactly 10%": (
        partial(made_up, fall=0.1, rise=0.1),
        (SILENT_FAILURE,),
    ),
    "The same with falls of 0.01, in the patients who grow surer": (
        partial(made_up, fall=0.01, rise=0.1, link=0.7),
        (SILENT_FAILURE,),
    ),
}


def real_nulls(folders):
    """Scenarios as in `NULLS`, from the patients of these results folders."""
    real = partial(resampled, patients_of(folders))
    return {
        "Real changes, centred": (real, (FELL, SILENT_FAILURE)),
        "Real falls, rises scaled to 20%": (partial(real, rise=0.2), (SILENT_FAILURE,)),
        "Real falls, rises scaled to exactly 10%": (partial(real, rise=0.1), (SILENT_FAILURE,)),
    }


def print_table(corner, rows, sizes):
    """Print Markdown. `rows` give by name, for each number of sites, the shares at `sizes`."""
    print(f"\n| {corner}; {' / '.join(map(str, sizes))} patients a site |", end="")
    print(*(f" {count} site{'s' * (count > 1)} |" for count in SITES), sep="")
    print("|---" * (len(SITES) + 1) + "|")
    for name, row in rows:
        cells = (" / ".join(f"{100 * share:.1f}" for share in cell) for cell in row)
        print(f"| {name} |", *(f"{cell} |" for cell in cells), flush=True)


def rows_of(scenarios, sizes, runs, where=slice(None)):
    """A row for each scenario and question, as `print_table` takes them."""
    for name, (draw, questions) in scenarios.items():
        found = [[rates(draw, sites, n, runs, where) for n in sizes] for sites in SITES]
        for question in questions:
            words = "a fall" if question == FELL else "a silent failure"
            yield f"{name}: {words}", [[each[question] for each in cell] for cell in found]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="*", type=Path, help="folders of one study, to resample")
    parser.add_argument("--runs", type=int, default=1000, help="for each cell")
    options = parser.parse_args()
    nulls = real_nulls(options.results) if options.results else NULLS
    print_table("Runs with a false claim, %", rows_of(nulls, PATIENTS, options.runs), PATIENTS)
    if not options.results:
        sizes, both = (10, 20, 40, 100), (FELL, SILENT_FAILURE)
        true = {"At one site": (at_one_site, both), "At every site": (at_every_site, both)}
        print_table("Runs that find it, %", rows_of(true, sizes, options.runs, slice(1, 2)), sizes)
